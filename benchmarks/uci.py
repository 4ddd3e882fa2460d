"""Networks on regression data: error and error bars, against passes and against the clock."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats
from sklearn import datasets

import ipmfilter
from benchmarks.report import Page, best_time
from ipmfilter.experiments.networks import init_network, network
from ipmfilter.experiments.reproduce import new_figure

# MC dropout's RMSE and log likelihood, from the repository yaringal/DropoutUncertaintyExps.
PUBLISHED = {
    "concrete": (4.82, -2.93),
    "energy": (0.54, -1.21),
    "kin8nm": (0.08, 1.14),
    "yacht": (0.67, -1.25),
}
ADAM_RATES, ADAM_BATCHES = (1e-3, 3e-3, 1e-2, 3e-2), (16, 32, 128)
FILTERS = {
    "full": ipmfilter.ekf(),
    "block_diagonal()": ipmfilter.ekf(covariance=ipmfilter.block_diagonal()),
    "low_rank(10)": ipmfilter.ekf(covariance=ipmfilter.low_rank(10)),
    "diagonal()": ipmfilter.ekf(covariance=ipmfilter.diagonal()),
}
RACE_SPLITS = 3


class Split(NamedTuple):
    """Standardised by the training rows. `scale` restores the target's units."""

    number: int
    x: Any
    y: Any
    test_x: Any
    test_y: Any
    scale: float


def split(table: np.ndarray, test: np.ndarray, number: int) -> Split:
    train = np.delete(table, test, axis=0)
    level, scale = train.mean(0), train.std(0)
    train, test = (jnp.asarray((part - level) / scale) for part in (train, table[test]))
    return Split(number, train[:, :-1], train[:, -1], test[:, :-1], test[:, -1], scale[-1])


def published_splits(data: Path, name: str) -> list[Split]:
    table, tests = (
        np.loadtxt(data / f"uci/{name}.txt"),
        np.loadtxt(data / f"uci/{name}_test.txt", int),
    )
    return [split(table, test, number) for number, test in enumerate(tests)]


def other_problems() -> Iterator[tuple[str, list[Split]]]:
    made = {
        "friedman1": datasets.make_friedman1(2000, noise=1.0, random_state=0),
        "friedman3": datasets.make_friedman3(2000, noise=0.05, random_state=0),
        "diabetes": datasets.load_diabetes(return_X_y=True),
    }
    for name, (x, y) in made.items():
        tests = (
            np.random.default_rng(i).permutation(len(y))[: len(y) // 5] for i in range(RACE_SPLITS)
        )
        yield name, [split(np.column_stack([x, y]), test, i) for i, test in enumerate(tests)]


def train(optimizer: Any, data: Split, epochs: int, batch_size: Any = 32) -> Any:
    first, second = jax.random.split(jax.random.key(data.number))
    start = init_network(first, data.x.shape[1])
    return ipmfilter.fit(
        optimizer,
        network,
        start,
        data.x,
        data.y,
        batch_size=batch_size,
        epochs=epochs,
        key=second,
        record_every=len(data.y),
    )


def calibration(name: str, splits: list[Split]) -> list[Any]:
    scores = []
    for data in splits:
        result = train(ipmfilter.ekf(), data, 40)
        guess = ipmfilter.posterior(result.state, result.params).predict(network, data.test_x)
        miss, std = (
            np.asarray(guess.mean - data.test_y) * data.scale,
            np.asarray(guess.std) * data.scale,
        )
        scores.append(
            [
                np.sqrt(np.mean(miss**2)),
                stats.norm.logpdf(miss, 0, std).mean(),
                np.mean(np.abs(miss) < 1.645 * std),
            ]
        )
    (rmse, likelihood, cover), errors = np.mean(scores, axis=0), stats.sem(scores)
    return [
        name,
        f"{rmse:.3g} ± {errors[0]:.2g}",
        PUBLISHED[name][0],
        f"{likelihood:.2f} ± {errors[1]:.2f}",
        PUBLISHED[name][1],
        f"{cover:.1%}",
    ]


def curve(
    optimizer: Any, splits: list[Split], epochs: int, batch_size: Any = 32
) -> tuple[np.ndarray, float]:
    """The mean test RMSE after each pass, and the seconds that a pass takes."""
    errors = []
    for data in splits[:RACE_SPLITS]:
        history = train(optimizer, data, epochs, batch_size).history
        guesses = jax.vmap(network, (0, None))(history, data.test_x)
        errors.append(np.sqrt(np.mean((guesses - data.test_y) ** 2, axis=1)) * data.scale)
    return np.mean(errors, axis=0), best_time(
        functools.partial(train, optimizer, splits[0], epochs, batch_size), 0.3
    ) / epochs


def race(name: str, splits: list[Split], ax: Any) -> Iterator[list[Any]]:
    adams = {
        f"Adam {rate:g}, batches of {size}": curve(optax.adam(rate), splits, 100, size)
        for rate in ADAM_RATES
        for size in ADAM_BATCHES
    }
    best = min(adams, key=lambda label: adams[label][0].min())
    goal, adam_seconds = adams[best][0].min(), (adams[best][0].argmin() + 1) * adams[best][1]
    curves = {
        best: adams[best],
        "gradient_filter()": curve(
            ipmfilter.gradient_filter(), splits, 20 if name == "kin8nm" else 100
        ),
    }
    curves |= {
        label: curve(optimizer, splits, 10)
        for label, optimizer in FILTERS.items()
        if ax or label == "full"
    }
    curves['full, batch_size="auto"'] = curve(FILTERS["full"], splits, 10, "auto")
    for label, (errors, seconds) in curves.items():
        reached = np.flatnonzero(errors <= goal)
        passes = int(reached[0]) + 1 if reached.size else None
        yield [
            name,
            label,
            errors[0],
            errors[9],
            errors.min(),
            seconds * 1e3,
            passes,
            passes and passes * seconds / adam_seconds,
        ]
        if ax:
            ax.loglog(seconds * np.arange(1, len(errors) + 1), errors, label=label)
            ax.set(title=name, xlabel="seconds", ylabel="test RMSE")
    jax.clear_caches()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    data = parser.parse_args().data
    sets = {name: published_splits(data, name) for name in PUBLISHED}
    page = Page("networks", "Networks on regression data", "uci DATA")
    page.text(
        "One hidden layer of 50 ELU units, standardised data, and shuffled batches, of 32 unless "
        "stated."
    )
    page.text(
        "## Error bars\n\n`ekf()` after 40 passes: means and standard errors over the 20 "
        "published splits, beside the published MC-dropout figures, which use ReLU units and a "
        "grid search."
    )
    page.table(
        ["set", "RMSE", "MC dropout", "log likelihood", "MC dropout", "90% intervals cover"],
        (calibration(*item) for item in sets.items()),
    )

    page.text(
        f"## Against Adam\n\nTest RMSE over {RACE_SPLITS} splits. The goal is the least error "
        "that Adam reaches with any of four rates and three batch sizes at any of 100 passes, all "
        "chosen on the test rows. Forms of `ekf` run 10 passes. Times leave out compilation and "
        "Adam's tuning."
    )
    figure, axes = new_figure(4)
    races = [
        *(race(*item, ax) for item, ax in zip(sets.items(), axes, strict=True)),
        *(race(*item, None) for item in other_problems()),
    ]
    page.table(
        [
            "set",
            "optimizer",
            "1 pass",
            "10 passes",
            "least",
            "ms a pass",
            "passes to goal",
            "time to goal, over Adam's",
        ],
        (row for rows in races for row in rows),
    )
    axes[0].legend()
    page.figure(figure, "Error against the clock")
    page.save()


if __name__ == "__main__":
    main()
