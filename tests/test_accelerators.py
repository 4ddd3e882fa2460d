"""The kernels that a GPU gets, forced on any device, and what its rounding may do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import ipmfilter
from benchmarks.drivers import by_update
from benchmarks.programs import lowered_for_cuda, turns_and_branches
from ipmfilter import ekf, fit, kalman
from ipmfilter.backend import shaped_for
from ipmfilter.kernels import gram
from ipmfilter.kernels.observations import Observations
from tests import oracles
from tests.support import assert_belief, belief, regression, tanh_model


def messy(rows):
    """Offset and collinear columns, a category that starts late, gaps and weights."""
    x, y = regression(rows, 2)
    late = np.arange(rows) > 0.7 * rows
    x = np.column_stack([np.ones(rows), 20 + x[:, 0], x[:, 1], late, ~late])
    y = np.where(np.arange(rows) % 11 == 5, np.nan, y + 3 * late)
    return map(np.float32, (x, y, 1 + np.arange(rows) % 3))


@pytest.mark.parametrize(
    "options", [{}, {"prior_var": 100.0}, {"forgetting": 0.999}], ids=["none", "prior", "forgets"]
)
def test_a_linear_model_with_no_loop_over_rows(options):
    x, y, weights = messy(9001)
    x = x[:, :3] if "forgetting" in options else x
    run = lambda x, y: fit(kalman(**options), jnp.dot, 0 * x[0], x, y, weights=weights)
    with shaped_for("gpu"):
        got = jax.jit(run)(x, y)
    with shaped_for("cpu"), jax.enable_x64():
        expected = jax.jit(run)(np.float64(x), np.float64(y))
        spread = ipmfilter.posterior(expected.state, expected.params).predict(jnp.dot, x[-9:]).std
    assert got.status == 0
    assert_allclose(got.predictions[20:], expected.predictions[20:], atol=2e-3)
    assert_allclose(got.log_evidence, expected.log_evidence, atol=0.05)
    own = ipmfilter.posterior(got.state, got.params).predict(jnp.dot, x[-9:])
    assert_allclose(own.std, spread, rtol=1e-4)


def test_a_long_series_takes_few_turns_and_bounded_memory():
    x, y = map(np.float32, regression(50_000, 3))
    run = lambda x, y: fit(kalman(), jnp.dot, jnp.zeros(3), x, y).params
    assert turns_and_branches(run, x, y).sum() < 250
    assert "cusolver" in lowered_for_cuda(run, x, y)
    with shaped_for("gpu"):
        rows = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in ((10**9, 3), (10**9,)))
        memory = jax.jit(run).lower(*rows).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**30


def test_the_gradient_passes_a_try_that_failed():
    x, y = map(np.float32, regression(150, 2))

    def evidence(forgetting):
        optimizer = kalman(noise_var=1.0, prior_var=1e8, forgetting=forgetting)
        return fit(optimizer, jnp.dot, jnp.zeros(2), x, y).log_evidence

    with shaped_for("gpu"):
        both = jax.jit(jax.value_and_grad(evidence))
        slope = (both(0.951)[0] - both(0.949)[0]) / 0.002
        assert_allclose(both(0.95)[1], slope, rtol=0.01)


def test_a_network_takes_its_rows_with_no_branch_of_their_own():
    x, y = map(np.float32, regression(640, 50))
    run = lambda x, y: fit(ekf(), tanh_model, jnp.full(50, 0.01), x, np.tanh(1) * y).params
    turns, branches = turns_and_branches(run, x, y)
    assert turns < 300 and branches == 640 // 32  # one for each run of steps
    assert "stablehlo.while" in lowered_for_cuda(run, x, y)
    with shaped_for("gpu"):
        got = jax.jit(run)(x[:64], y[:64])
    with shaped_for("cpu"):
        assert_allclose(got, jax.jit(run)(x[:64], y[:64]), atol=1e-3)


def test_a_safeguard_acts_alike_on_every_backend():
    x = np.float32(np.random.default_rng(0).normal(size=(2048, 5)))
    y = np.random.default_rng(1).poisson(np.exp(x[:, 1:4] @ [0.1, 0.2, 0.3]))
    optimizer, found = ekf(likelihood=ipmfilter.poisson(), prior_var=10.0), []
    for device in "cpu", "gpu":
        with shaped_for(device):
            run = lambda x: fit(optimizer, jnp.dot, jnp.zeros(5), x, y, batch_size=1024).params
            found.append(jax.jit(run)(x))
    assert_allclose(*found, atol=1e-5)


@pytest.fixture
def patch(monkeypatch):
    jax.clear_caches()
    yield monkeypatch.setattr
    jax.clear_caches()


@pytest.mark.optimised
@pytest.mark.parametrize("ulps", [-2, 2])
def test_biased_division_and_roots_do_not_add_up(patch, ulps):
    def biased(bind, *arguments, **options):
        result = bind(*arguments, **options)
        if result.dtype != jnp.float32:
            return result
        moved = lax.bitcast_convert_type(result, jnp.int32) + ulps
        is_plain = jnp.isfinite(result) & (result != 0)
        return jnp.where(is_plain, lax.bitcast_convert_type(moved, jnp.float32), result)

    x, y = regression(5_000_000, 3, scales=np.array([0.01, 1, 1e5]))
    for primitive in lax.div_p, lax.sqrt_p, lax.rsqrt_p:
        patch(primitive, "bind", functools.partial(biased, primitive.bind))
    with shaped_for("gpu"):
        got = belief(*by_update(kalman(noise_var=1.0, prior_var=1e4), x, y))
    assert_belief(got, oracles.batch_posterior(x, y, 1.0, 1e4), 0.5, 0.01)


def rough_gram(vectors):
    products = vectors @ vectors.T
    return products * (1 + 1e-5 * jnp.sin(1e4 * jnp.log(jnp.abs(products) + 1e-9)))


def fickle_eigh(matrix, eigh=jnp.linalg.eigh):
    values, vectors = eigh(matrix)
    return values, jnp.where(jnp.sin(1e4 * jnp.log(values[-1])) > 0.99, jnp.nan, vectors)


def test_a_low_rank_form_forgets_steadily_on_a_device_that_rounds_badly(patch):
    patch(gram, "gram", rough_gram)
    patch(jnp.linalg, "eigh", fickle_eigh)
    x, y = regression(20_000, 30)
    x = np.float32(np.column_stack([x[:, :1] + 0.05 * x[:, 1:], np.zeros(len(x))]))
    y = x.sum(1) + 0.1 * np.random.default_rng(1).normal(size=len(x))
    optimizer = kalman(covariance=ipmfilter.low_rank(3), forgetting=0.99)
    with shaped_for("gpu"):
        result = jax.jit(lambda: fit(optimizer, jnp.dot, jnp.zeros(30), x, y, batch_size=4))()
    assert result.skipped == 0
    assert np.sqrt(np.mean((result.predictions - y)[-2000:] ** 2)) < 0.15


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_factorisation_that_fails_leaves_a_low_rank_state_whole(patch, device):
    patch(gram, "gram", rough_gram)
    x, y = regression(16, 8)
    form = ipmfilter.low_rank(3).identity([8], jnp.float32)
    rows = Observations(np.float32(1e3 + x)[:, None], np.float32(y)[:, None], jnp.ones((16, 1)))
    assert np.isnan(gram.factor_block(rough_gram(rows.jacobian[:, 0]), rows).lower).any()
    with shaped_for(device):
        for _ in range(2):
            form, shift, _ = jax.jit(type(form).condition)(form, rows)
    assert np.all(np.isfinite(shift)) and np.all(form.variances() > 0)
