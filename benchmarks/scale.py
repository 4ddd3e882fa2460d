"""Large models, a small CNN, and the step sizes that `ipm` tolerates."""

import resource
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import ipmfilter
from benchmarks.report import Page
from ipmfilter.experiments.networks import init_network, network
from ipmfilter.experiments.reproduce import new_figure

KEY = jax.random.key(0)
INPUTS = 98


def million() -> list[Any]:
    x = np.random.default_rng(0).normal(size=(1500, INPUTS)).astype(np.float32)
    y = np.tanh(x[:, 0]) + x[:, 1] - x[:, 2]
    start = init_network(KEY, INPUTS, 10_000)
    optimizer = ipmfilter.ekf(covariance=ipmfilter.low_rank(10))
    result = ipmfilter.fit(optimizer, network, start, x[:500], y[:500], batch_size=2)
    errors = (
        np.sqrt(np.mean((network(p, x[500:]) - y[500:]) ** 2)) for p in (start, result.params)
    )
    return [*errors, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]


def step_time(optimizer: Any, units: int, exact: bool) -> float:
    def step(params: Any, state: Any, x: Any, y: Any) -> Any:
        if exact:
            updates, state = optimizer.update(
                None, state, params, predict_fn=lambda p: network(p, x), target=y
            )
        else:
            updates, state = optimizer.update(
                jax.grad(lambda p: (network(p, x) - y) ** 2)(params), state
            )
        return optax.apply_updates(params, updates), state

    params, jitted = init_network(KEY, INPUTS, units), jax.jit(step, donate_argnums=(0, 1))
    carry, times = (params, optimizer.init(params)), []
    for row in jax.random.normal(KEY, (100, INPUTS)):
        target, start = jax.block_until_ready(row[0]), time.perf_counter()
        carry = jax.block_until_ready(jitted(*carry, row, target))
        times.append(time.perf_counter() - start)
    return float(np.median(times[70:])) * 1e3


def step_times() -> Iterator[list[Any]]:
    forms = ipmfilter.diagonal(), ipmfilter.low_rank(10)
    for units in 100, 1000, 10_000:
        adam = step_time(optax.adam(1e-3), units, False)
        diagonal, low_rank = (
            step_time(ipmfilter.ekf(covariance=form), units, True) for form in forms
        )
        yield [units * (INPUTS + 2) + 1, adam, diagonal, diagonal / adam, low_rank]


def cnn(params: Any, image: Any) -> Any:
    """Eight 3×3 filters, 2×2 pooling and a linear layer: 810 parameters."""
    maps = jax.lax.conv(image.reshape(1, 1, 8, 8), params["filters"], (1, 1), "VALID")[0]
    pooled = jax.nn.relu(maps + params["levels"][:, None, None]).reshape(8, 3, 2, 3, 2).max((2, 4))
    return pooled.ravel() @ params["weights"] + params["bias"]


def digits() -> Iterator[list[Any]]:
    x, y = datasets.load_digits(return_X_y=True)
    x, classes = x / 16, ipmfilter.categorical()

    def error(optimizer: Any, batch_size: int, seed: int) -> float:
        test, train = np.split(np.random.default_rng(seed).permutation(len(y)), [450])
        first, second = jax.random.split(jax.random.key(seed))
        start = {
            "filters": jax.random.normal(first, (8, 1, 3, 3)) / 3,
            "levels": jnp.zeros(8),
            "weights": jax.random.normal(second, (72, 10)) / 72**0.5,
            "bias": jnp.zeros(10),
        }
        learned = ipmfilter.fit(
            optimizer, cnn, start, x[train], y[train], batch_size=batch_size, likelihood=classes
        ).params
        return float(np.mean(jax.vmap(cnn, (None, 0))(learned, x[test]).argmax(1) != y[test]))

    mean_error = lambda *settings: np.mean([error(*settings, seed) for seed in range(3)])
    adam = min(
        (mean_error(optax.adam(rate), size), rate, size)
        for rate in (3e-3, 1e-2, 3e-2)
        for size in (1, 4, 16)
    )
    yield [f"Adam, best of 9: rate {adam[1]:g}, batches of {adam[2]}", f"{adam[0]:.1%}"]
    forms = {
        "full": None,
        "block_diagonal()": ipmfilter.block_diagonal(),
        "low_rank(10)": ipmfilter.low_rank(10),
        "diagonal()": ipmfilter.diagonal(),
    }
    for name, form in forms.items():
        yield [
            f"`ekf`, {name}, batches of 4",
            f"{mean_error(ipmfilter.ekf(likelihood=classes, covariance=form), 4):.1%}",
        ]


def step_sizes(logistic: bool, rows: int) -> Any:
    likelihood = ipmfilter.bernoulli() if logistic else None

    def run(key: Any, method: str, step: Any) -> Any:
        keys = jax.random.split(key, 3)
        truth, x = jax.random.normal(keys[0], (5,)), jax.random.normal(keys[1], (rows, 5))
        y = (
            jax.random.bernoulli(keys[2], jax.nn.sigmoid(x @ truth))
            if logistic
            else x @ truth + 0.1 * jax.random.normal(keys[2], (rows,))
        )
        rate = lambda k: step / (1 + k / 10)
        if method == "SGD":
            optimizer = ipmfilter.sgd(lambda k: rate(k) * (2 if logistic else 1))
        else:
            optimizer = optax.inject_hyperparams(ipmfilter.ipm)(
                prior_var=rate, likelihood=likelihood
            )
        learned = ipmfilter.fit(
            optimizer, jnp.dot, jnp.zeros(5), x, y, likelihood=likelihood
        ).params
        return {"relative error": jnp.linalg.norm(learned - truth) / jnp.linalg.norm(truth)}

    return ipmfilter.sweep(
        run, 8, {"method": ["IPM", "SGD"], "step": np.logspace(-1, 5, 7)}, progress=False
    )


def main() -> None:
    page = Page("scale", "Large models, classification and step sizes", "scale")
    page.text(
        "## A million parameters\n\nAn MLP with `low_rank(10)`, after 500 rows. Memory is the "
        "whole process's peak."
    )
    page.table(["test RMSE before", "after", "GiB"], [million()])
    page.text("Milliseconds for one row, in a jitted step with donated buffers.")
    page.table(["parameters", "Adam", "`diagonal()`", "× Adam", "`low_rank(10)`"], step_times())
    page.text("## A CNN on scikit-learn's digits\n\nTest error after one pass, over three splits.")
    page.table(["optimizer", "error"], digits())

    page.text(
        "## Step sizes\n\nThe parameters' median relative error, with step γ / (1 + k/10). The "
        "figure shows the longer runs."
    )
    figure, axes = new_figure(2)
    rows = []
    for ax, name in zip(axes, ("linear", "logistic"), strict=True):
        for count in 20_000, 1_000_000:
            result = step_sizes(name == "logistic", count)
            medians = result.quantiles([0.5])["relative error"][0]
            rows += [
                [name, count, method, *values]
                for method, values in zip(result.axes["method"], medians, strict=True)
            ]
        result.plot(ax=ax).set(title=name, xscale="log", yscale="log", xlabel="γ", ylim=(1e-4, 1e3))
    page.table(
        ["problem", "rows", "method", *(f"γ={step:g}" for step in result.axes["step"])], rows
    )
    page.figure(figure, "Error against step size")
    page.save()


if __name__ == "__main__":
    main()
