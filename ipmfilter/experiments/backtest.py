"""A backtest of a real series, with calendar dummies, in raw units."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

from ipmfilter.checks import optional_module
from ipmfilter.experiments.reproduce import new_figure
from ipmfilter.loops.fitting import fit
from ipmfilter.optimizers.filters import kalman

_FORGETTING, _WARM_UP = 0.998, 104


def backtest(out: Path) -> None:
    """Forecasts each week's CO₂ at Mauna Loa (Keeling and Whorf) from the weeks before it."""
    series = optional_module("statsmodels.datasets.co2", "demo").load_pandas().data["co2"]
    dates, y, last = series.index[1:], series.to_numpy()[1:], series.ffill().to_numpy()[:-1]
    year = np.asarray(dates.year + dates.day_of_year / 365.25)
    # All twelve months beside an intercept, so the columns are collinear.
    x = np.column_stack([np.ones(len(y)), np.eye(12)[dates.month - 1], year, last])
    forecasts = np.asarray(
        fit(kalman(forgetting=_FORGETTING), jnp.dot, jnp.zeros(15), x, y).predictions
    )

    def refitted(week: int) -> float:
        seen = np.flatnonzero(np.isfinite(y[:week]))
        amplitude = _FORGETTING ** ((week - seen) / 2)
        return (
            x[week, 1:] @ np.linalg.lstsq(x[seen, 1:] * amplitude[:, None], y[seen] * amplitude)[0]
        )

    weeks = np.arange(_WARM_UP, len(y))
    print(f"Weekly CO₂ at Mauna Loa: {len(weeks)} forecasts, each a week ahead. RMSE in ppm:")
    for name, guesses in (
        ("the last reading", last[weeks]),
        ("float64 least squares, each week anew", [refitted(week) for week in weeks.tolist()]),
        (f"kalman(forgetting={_FORGETTING}), float32", forecasts[weeks]),
    ):
        print(f"  {name:38}{np.sqrt(np.nanmean((y[weeks] - guesses) ** 2)):.3f}")

    figure, ax = new_figure()
    ax.plot(year[-260:], y[-260:], "k.", markersize=3, label="observed")
    ax.plot(year[-260:], forecasts[-260:], linewidth=1, label="forecast, a week ahead")
    ax.set(xlabel="year", ylabel="CO₂, ppm", title="The last five years of the backtest")
    ax.legend()
    figure.savefig(out / "co2.png")
    print(f"Wrote co2.png to {out}")
