"""Any options, wrapper, batch size and messy design: every way to call gives the batch answer."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ipmfilter
from ipmfilter import ekf, fit, fit_stream, kalman, posterior, solve
from tests.support import by_update

ROWS, SIZE = 150, 7
DRAWS = int(os.environ.get("DRAWS", 10))
WRAPPERS = {
    "bare": lambda make, options: make(**options),
    "chain": lambda make, options: optax.chain(make(**options), optax.identity()),
    "inject": lambda make, options: optax.inject_hyperparams(make, ("penalty",))(**options),
}


class Case(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    options: dict
    precision: float  # of the prior, however it is spelled


def design(random, kind):
    x = np.column_stack([np.ones(ROWS), random.normal(size=(ROWS, SIZE - 1))])
    if kind == "collinear":
        x[:, 3] = 0.3 * x[:, 1] - 1.7 * x[:, 2]
    elif kind == "one-hot":  # all the dummies beside an intercept, and the last category is late
        x[:, 1:5] = np.eye(4)[
            np.where(np.arange(ROWS) < 100, random.integers(3, size=ROWS), np.arange(ROWS) % 4)
        ]
    elif kind == "offset":
        x[:, 1], x[:, 2] = 2020 + random.integers(8, size=ROWS), 300 + 5 * x[:, 2]
    elif kind == "sorted":
        x[:, 1:3] = np.linspace(0, 3, ROWS)[:, None] ** [1, 2]
    return x * 10.0 ** random.integers(-3, 4, SIZE)


def draw(random):
    x = design(random, random.choice(["plain", "collinear", "one-hot", "offset", "sorted"]))
    std = 10.0 ** random.integers(-2, 3)
    weights = random.uniform(0.2, 5, ROWS) if random.random() < 0.4 else None
    noise = random.normal(size=ROWS) / np.sqrt(1 if weights is None else weights)
    y = std * (x @ (5 * random.normal(size=SIZE) / np.abs(x).max(0)) + noise)
    if random.random() < 0.5:
        y[random.random(ROWS) < 0.15] = np.nan
    precision = (30 * std / np.abs(x).max(0).min()) ** -2
    spelling = [
        {},
        {},
        {"prior_var": 1 / precision},
        {"prior_cov": np.eye(SIZE) / precision},
        {"penalty": lambda p: precision * jnp.sum(p**2) / 2},
    ][random.integers(5)]
    options = {**spelling, **({"noise_var": std**2} if random.random() < 0.5 else {})}
    if random.random() < 0.3 and "penalty" not in options:
        options["forgetting"] = 0.99
    if random.random() < 0.3:
        options["outlier_threshold"] = 6.0
        y[random.integers(ROWS)] = 1e3 * std
    return Case(x, y, weights, options, precision * bool(spelling))


def oracle(case, noise_var):
    """The fitted values and their variances, by a float64 SVD, and the classical λ."""
    x, y, _, options, precision = case
    kept = np.isfinite(y) & (y < np.nanmax(y) if "outlier_threshold" in options else True)
    ages = options.get("forgetting", 1.0) ** np.arange(ROWS)[::-1]
    weights = (ages * (1 if case.weights is None else case.weights))[kept]
    scale, prior = np.abs(x).max(0), (precision * ages[0]) ** 0.5 * np.eye(SIZE)
    amplitude = np.sqrt(weights / noise_var)
    inverse = np.linalg.pinv(np.vstack([x[kept] * amplitude[:, None], prior]) / scale, 1e-12)
    hat = (x / scale) @ inverse
    fitted = hat[:, : kept.sum()] @ (y[kept] * amplitude)
    variances = np.sum(hat**2, axis=1)
    spare = np.sum(ages[kept] * (1 - variances[kept] * amplitude**2))
    return fitted, variances, weights @ (y - fitted)[kept] ** 2 / spare


def every_way(optimizer, case, batch_size, epochs):
    (x, y, weights, _, _), start = case, jnp.zeros(SIZE)
    run = lambda y: fit(
        optimizer, jnp.dot, start, x, y, weights=weights, batch_size=batch_size, epochs=epochs
    )
    fields = [x, y] + [weights] * (weights is not None)
    stream = zip(*(np.split(field, [60, 100, 103]) for field in fields), strict=True)
    return {
        "fit": run(y)[:2],
        "vmap": jax.tree.map(lambda leaf: leaf[1], jax.vmap(run)(np.stack([y[::-1], y]))[:2]),
        "update": by_update(optimizer, x, y, batch_size, weights=weights),
        "fit_stream": fit_stream(optimizer, jnp.dot, start, stream, progress=False)[:2],
        "solve": solve(optimizer, jnp.dot, start, x, y, weights=weights)[:2],
    }


@pytest.mark.parametrize("seed", range(DRAWS))
def test_every_call_gives_the_float64_batch_answer(seed):
    random = np.random.default_rng(seed)
    case, wrapper = draw(random), random.choice(list(WRAPPERS))
    optimizer = WRAPPERS[wrapper]([kalman, ekf][random.integers(2)], case.options)
    ways = every_way(
        optimizer, case, int(random.choice([1, 10, 50, 150])), int(random.choice([1, 1, 3]))
    )
    for way, (params, state) in ways.items():
        post, label = posterior(state, params), f"{way}, {wrapper}, {case.options}"
        fitted, variances, noise_var = oracle(case, float(post.noise_var))
        guess = post.predict(jnp.dot, case.x, elapsed=0)
        assert_allclose((guess.mean - fitted) / np.sqrt(variances), 0, atol=0.05, err_msg=label)
        assert_allclose(guess.model_std, np.sqrt(variances), rtol=0.02, err_msg=label)
        if "noise_var" not in case.options:  # under forgetting, the degrees of freedom are rough
            rtol = 0.15 if "forgetting" in case.options else 0.02
            assert_allclose(post.noise_var, noise_var, rtol=rtol, err_msg=label)
        assert state_of(state).outliers >= ("outlier_threshold" in case.options)


def state_of(state):
    return ipmfilter.state.only_filter_state(state)
