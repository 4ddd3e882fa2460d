"""The rivals, each with its leanest settings.

Each takes a model, a start, x, y and the two variances. It returns the one-step-ahead
predictions and the final mean.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Model = Callable[[Array, Array], Array]


def is_installed(name: str) -> bool:
    return importlib.util.find_spec({"cuthbert": "cuthbertlib"}.get(name, name)) is not None


def hand_scan(
    model: Model, start: Array, x: Array, y: Array, prior_var: float = 1.0, batch_size: int = 1
) -> tuple[Array, Array, Array]:
    """The printed recursion: quick, and numerically unsafe. It also returns V."""
    linearise = jax.value_and_grad(model)

    def row_step(belief: Any, row: Any) -> Any:
        theta, cov = belief
        value, slope = linearise(theta, row[0])
        spread = cov @ slope
        gain = spread / (1 + slope @ spread)
        return (theta + gain * (row[1] - value), cov - jnp.outer(gain, spread)), value

    def batch_step(belief: Any, rows: Any) -> Any:
        theta, cov = belief
        values, slopes = jax.vmap(linearise, (None, 0))(theta, rows[0])
        spread = slopes @ cov
        gain = jax.scipy.linalg.solve(
            spread @ slopes.T + jnp.eye(batch_size), spread, assume_a="pos"
        )
        return (theta + (rows[1] - values) @ gain, cov - gain.T @ spread), values

    step, rows = (row_step, (x, y)) if batch_size == 1 else (batch_step, _batches(x, y, batch_size))
    (theta, cov), predictions = lax.scan(step, (start, prior_var * jnp.eye(len(start))), rows)
    return predictions.ravel(), theta, cov


def _batches(x: Array, y: Array, size: int) -> tuple[Array, Array]:
    count = len(y) // size
    return x[: count * size].reshape(count, size, -1), y[: count * size].reshape(count, size)


def _from_means(predict: Model, start: Array, means: Array, x: Array) -> tuple[Array, Array]:
    return jax.vmap(predict)(jnp.concatenate([start[None], means[:-1]]), x).ravel(), means[-1]


def dynamax(
    model: Model, start: Array, x: Array, y: Array, prior_var: float = 1.0, batch_size: int = 1
) -> tuple[Array, Array]:
    precision = jax.config.jax_default_matmul_precision
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    # The import changes this setting, which slows every rival on a CPU.
    jax.config.update("jax_default_matmul_precision", precision)

    x, y = _batches(x, y, batch_size)
    predict, identity = jax.vmap(model, (None, 0)), jnp.eye(len(start))
    emit = lambda theta, rows: predict(theta, rows.reshape(batch_size, -1))
    system = ParamsNLGSSM(
        start, prior_var * identity, lambda theta, _: theta, 0 * identity, emit, jnp.eye(batch_size)
    )
    filtered = extended_kalman_filter(
        system, y, x.reshape(len(y), -1), output_fields=["filtered_means"]
    )
    return _from_means(predict, start, filtered.filtered_means, x)


def cuthbert(
    model: Model, start: Array, x: Array, y: Array, prior_var: float = 1.0, batch_size: int = 1
) -> tuple[Array, Array]:
    """Its square-root update alone: static parameters need no prediction step."""
    from cuthbertlib.kalman.filtering import update

    x, y = _batches(x, y, batch_size)

    def step(belief: Any, rows: Any) -> Any:
        theta, root = belief
        values, slopes = jax.vmap(jax.value_and_grad(model), (None, 0))(theta, rows[0])
        return update(theta, root, slopes, values - slopes @ theta, jnp.eye(batch_size), rows[1])[
            0
        ], values

    (theta, _), predictions = lax.scan(step, (start, prior_var**0.5 * jnp.eye(len(start))), (x, y))
    return predictions.ravel(), theta


def padasip(
    x: np.ndarray, y: np.ndarray, prior_var: float = 1.0, forgetting: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    from padasip.filters import FilterRLS

    rls = FilterRLS(x.shape[1], mu=forgetting, eps=1 / prior_var, w="zeros")
    return rls.run(y, x)[0], rls.w


def river(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, None]:
    from river.linear_model import BayesianLinearRegression

    learner, predictions = BayesianLinearRegression(), []
    for values, target in zip(x.tolist(), y.tolist(), strict=True):
        row = dict(enumerate(values))
        predictions.append(learner.predict_one(row))
        learner.learn_one(row, target)
    return np.array(predictions), None


def bayesianbandits(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, None]:
    from bayesianbandits import NormalRegressor

    learner, predictions = NormalRegressor(alpha=1.0, beta=1.0), []
    for index in range(len(y)):
        predictions.append(learner.predict(x[index : index + 1])[0])
        learner.partial_fit(x[index : index + 1], y[index : index + 1])
    return np.array(predictions), None


def statsmodels(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The state-space filter under `RecursiveLS`, storing only its forecasts."""
    from statsmodels.tsa.statespace import kalman_filter

    size = x.shape[1]
    system = kalman_filter.KalmanFilter(1, size, k_posdef=1)
    system.bind(np.ascontiguousarray(y[:, None]))
    system["design"], system["obs_cov"], system["transition"] = x.T[None], [[1.0]], np.eye(size)
    system.initialize_known(np.zeros(size), np.eye(size))
    lean = kalman_filter.MEMORY_CONSERVE & ~kalman_filter.MEMORY_NO_FORECAST_MEAN
    result = system.filter(conserve_memory=lean)
    return result.forecasts[0], result.filtered_state[:, -1]
