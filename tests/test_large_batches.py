"""Batches that are summed in a few large products, and `batch_size="auto"`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from ipmfilter import ekf, fit, grouping, kalman, solve
from ipmfilter.backend import shaped_for
from ipmfilter.experiments.networks import init_network, network
from tests import oracles
from tests.support import assert_belief, belief, regression, tanh_model


@pytest.mark.parametrize("prior_var", [0.1, 1e7], ids=["summed", "too wide to sum"])
def test_one_large_batch_is_the_posterior_of_its_linearisation(prior_var):
    x, y = regression(600, 24)
    x, start = x + x[:, :1], jnp.full(24, 0.01)
    slopes = x * (1 - np.tanh(x @ start) ** 2)[:, None]
    mean, cov = oracles.batch_posterior(slopes, y - np.tanh(x @ start), 2.0, prior_var)
    optimizer = ekf(noise_var=2.0, prior_var=prior_var)
    result = jax.jit(lambda: fit(optimizer, tanh_model, start, x, y, batch_size=600))()
    assert_belief(belief(result.params, result.state), (start + mean, cov))


def test_summing_changes_neither_the_learned_noise_nor_the_evidence(float64, monkeypatch):
    x, y = regression(500, 24, noise=0.3)
    y, weights = np.where(np.arange(500) % 9, np.tanh(y / 5), np.nan), 1.0 + np.arange(500) % 3

    def run():
        jax.clear_caches()
        start = jnp.full(24, 0.01)
        settings = {"weights": weights, "batch_size": 120, "epochs": 2}
        result = jax.jit(lambda: fit(ekf(), tanh_model, start, x, y, **settings))()
        return result.params, result.state.noise.variance, result.log_evidence

    summed = run()
    monkeypatch.setattr(grouping, "_sums_suffice", lambda *_: False)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-8), summed, run())


def test_solve_sums_the_chunks_of_a_wide_collinear_design():
    x, y = regression(7000, 64)
    x[:, 0], x[:, 1], x[:, 2], x[:, 3] = 1, x[:, 2] > 0, x[:, 2] <= 0, 0
    x[:, 4] *= np.arange(7000) > 5000
    result = solve(kalman(), jnp.dot, jnp.zeros(64), np.float32(x), np.float32(y))
    assert result.status == 0
    assert_allclose(result.predictions, x @ np.linalg.lstsq(x, y)[0], atol=2e-4)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("rows", [150, 8000])
def test_automatic_batches_learn_as_well_as_small_ones(rows, device):
    x = np.float32(np.random.default_rng(0).normal(size=(rows + 500, 2)))
    truth = np.sin(2 * x[:, 0]) + x[:, 0] * x[:, 1] / 2
    y = truth + 0.1 * np.random.default_rng(1).normal(size=len(x))

    def error(batch_size):
        start = init_network(jax.random.key(0), 2)
        result = fit(ekf(), network, start, x[:rows], y[:rows], batch_size=batch_size, epochs=6)
        return np.sqrt(np.mean((network(result.params, x[rows:]) - y[rows:]) ** 2))

    with shaped_for(device):
        automatic = error("auto")
    assert automatic < 1.25 * error(16)


def test_automatic_batches_are_the_same_under_a_wrapper_and_suit_other_optimizers():
    x, y = regression(5000, 3)

    def steps(optimizer, rows=5000):
        run = lambda: fit(
            optimizer,
            tanh_model,
            jnp.zeros(3),
            x[:rows],
            y[:rows],
            batch_size="auto",
            record_every=1,
        )
        return len(jax.eval_shape(run).history)

    assert steps(ekf()) == steps(optax.chain(ekf())) == 65
    assert steps(ekf(forgetting=0.99)) == 5000 and steps(ekf(), 3) == 3
    assert steps(optax.adam(0.01)) == 157
    with pytest.raises(ValueError, match="batch_size"):
        fit(ekf(), tanh_model, jnp.zeros(3), x, y, batch_size="large")
