"""Problems and drivers that several test files share."""

import contextlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipmfilter
from benchmarks.drivers import by_update

UNIT = {"noise_var": 1.0, "prior_var": 1.0}
TOY_X, TOY_Y = np.array([[1.0, 0], [0, 1], [1, 1]]), np.array([1.0, 2, 3])
TOY_MEAN, TOY_COV = np.array([0.875, 1.375]), np.array([[3, -1], [-1, 3]]) / 8
ROOT = Path(__file__).parents[1]


def reference_data(name):
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.exists():
        pytest.skip(f"the public {name} data is not beside the project")
    return folder


def run_together(*commands):
    """Runs each module with its arguments in a process of its own. Returns the exit codes."""
    start = lambda command: subprocess.Popen([sys.executable, "-m", *map(str, command)], cwd=ROOT)
    workers = [start(command) for command in commands]
    try:
        return [worker.wait(400) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


@contextlib.contextmanager
def compilations():
    names = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def tanh_model(theta, x):
    return jnp.tanh(theta @ x)


def regression(rows, size, seed=0, noise=1.0, scales=1.0):
    random = np.random.default_rng(seed)
    x = (random.normal(size=(rows, size)) * scales).astype(np.float32).astype(float)
    y = x @ (random.normal(size=size) / scales) + noise * random.normal(size=rows)
    return x, y.astype(np.float32).astype(float)


def by_fit(optimizer, x, y, batch_size=1, model=jnp.dot, start=None, **settings):
    params = jnp.zeros(np.shape(x)[1]) if start is None else start
    result = ipmfilter.fit(optimizer, model, params, x, y, batch_size=batch_size, **settings)
    return result.params, result.state


def belief(params, state):
    return np.asarray(params, float), np.asarray(
        ipmfilter.posterior(state, params).covariance(), float
    )


def assert_belief(got, expected, sds=0.01, spread=0.005):
    """Means within `sds` posterior standard deviations, covariances within `spread` of them."""
    std = np.sqrt(np.diag(expected[1]))
    np.testing.assert_allclose((got[0] - expected[0]) / std, 0, atol=sds)
    np.testing.assert_allclose((got[1] - expected[1]) / np.outer(std, std), 0, atol=2 * spread)


every_way = pytest.mark.parametrize(
    ("drive", "batch_size"),
    [(by_update, 1), (by_update, 11), (by_fit, 1)],
    ids=["update", "update-batches", "fit"],
)
