"""One pass over real data, with error bars, beside Adam."""

from pathlib import Path

import jax
import numpy as np
import optax

from ipmfilter.checks import optional_module
from ipmfilter.experiments.networks import init_network, network
from ipmfilter.experiments.reproduce import new_figure
from ipmfilter.loops.fitting import fit
from ipmfilter.optimizers.filters import ekf
from ipmfilter.readout import posterior

_ADAM_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_TEST_ROWS = 100


def demo(out: Path) -> None:
    """Learns the diabetes data of Efron, Hastie, Johnstone and Tibshirani with a network."""
    x, y = optional_module("sklearn.datasets", "demo").load_diabetes(return_X_y=True)
    figure, ax = new_figure()
    test, train = np.split(np.random.default_rng(0).permutation(len(y)), [_TEST_ROWS])
    level, scale = y[train].mean(), y[train].std()
    x, target = (x - x[train].mean(0)) / x[train].std(0), (y[train] - level) / scale
    start = init_network(jax.random.key(0), x.shape[1])

    def error(params: dict[str, jax.Array]) -> float:
        return float(np.sqrt(np.mean((level + scale * network(params, x[test]) - y[test]) ** 2)))

    result = fit(ekf(), network, start, x[train], target)
    guess = posterior(result.state, result.params).predict(network, x[test])
    mean, width = level + scale * guess.mean, 1.645 * scale * guess.std
    adam = min(
        (error(fit(optax.adam(rate), network, start, x[train], target).params), rate)
        for rate in _ADAM_RATES
    )

    print(f"Diabetes data: one pass over {len(train)} rows, 50 hidden units. Test RMSE:")
    print(f"  the training mean           {np.sqrt(np.mean((y[test] - level) ** 2)):.1f}")
    print(f"  Adam, best of {len(_ADAM_RATES)} on the test {adam[0]:.1f}  (rate {adam[1]:g})")
    print(f"  ekf(), nothing tuned        {error(result.params):.1f}")
    print(
        f"The filter's 90% intervals cover {np.mean(np.abs(mean - y[test]) < width):.0%} of "
        f"{_TEST_ROWS} test rows."
    )

    order, rank = np.argsort(mean), np.arange(_TEST_ROWS)
    ax.errorbar(
        rank, mean[order], width[order], fmt=".", alpha=0.6, label="prediction, 90% interval"
    )
    ax.plot(rank, y[test][order], "k.", label="observed")
    ax.set(
        xlabel="test rows, by prediction",
        ylabel="disease progression",
        title="ekf() after one pass",
    )
    ax.legend()
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "diabetes.png")
    print(f"Wrote diabetes.png to {out}")
