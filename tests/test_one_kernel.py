"""Small models under `vmap`, with the whole time loop in one GPU kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import ipmfilter
from benchmarks.programs import lowered_for_cuda
from ipmfilter import ekf, fit
from ipmfilter.backend import shaped_for
from ipmfilter.entrywise import kernel
from ipmfilter.entrywise.elementary import STAND_INS
from ipmfilter.entrywise.scan import scan
from tests.support import tanh_model

KERNEL = "mosaic_gpu"
random = np.random.default_rng(0)
X = np.float32(random.normal(size=(6, 40, 2)) + np.array([0, 0.5]))
Y = np.float32(np.tanh(X @ [0.5, -0.3]) + 0.05 * random.normal(size=(6, 40)))
Y[1, 7], X[2, 9, 0] = np.nan, np.inf


def seeds(optimizer, model=tanh_model):
    def run(x, y):
        result = fit(optimizer, model, jnp.zeros(2), x, y)
        return result.params, result.predictions, result.skipped, result.status

    return jax.vmap(run)


def assert_same_on_both(run, *arguments, atol=2e-4):
    with shaped_for("gpu"):
        got = jax.jit(run)(*arguments)
    with shaped_for("cpu"):
        expected = jax.jit(run)(*arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol), got, expected)


@pytest.mark.parametrize("name", ["sgd", "ipm", "kalman", "ekf"])
def test_default_options_get_the_kernel_and_the_same_answer(name):
    optimizer = ipmfilter.sgd(0.1) if name == "sgd" else getattr(ipmfilter, name)()
    run = seeds(optimizer, jnp.dot if name == "kalman" else tanh_model)
    assert KERNEL in lowered_for_cuda(run, X, Y)
    assert_same_on_both(run, X, Y)


def test_a_model_that_the_kernel_cannot_take_gets_the_same_answer():
    empty = seeds(ipmfilter.sgd(0.1), lambda p, x: p @ x + p[:0] @ x[:0])
    assert KERNEL not in lowered_for_cuda(empty, X, Y)
    run = seeds(ekf(), lambda p, x: lax.erf(p @ x))
    assert KERNEL not in lowered_for_cuda(run, X, Y)
    assert_same_on_both(run, X, Y)


def test_a_gradient_gets_the_same_answer():
    loss = lambda noise: jnp.sum(seeds(ekf(noise_var=noise, prior_var=1.0))(X[3:], Y[3:])[0] ** 2)
    assert_same_on_both(jax.value_and_grad(loss), 0.5)


def test_derivatives_of_a_plain_optimizer_beside_data_that_has_none():
    x = np.abs(X[3:]) * (np.arange(40) != 3)[:, None].astype(np.float32)
    loss = lambda rate: seeds(ipmfilter.sgd(rate), lambda p, x: p @ jnp.sqrt(x))(x, Y[3:])[0].sum()
    assert_same_on_both(lambda rate: (jax.grad(loss)(rate), jax.jacfwd(loss)(rate)), 0.1)


def test_rows_that_the_runs_share_are_not_copied_for_each():
    def run(rate):
        return fit(ipmfilter.sgd(rate), jnp.dot, jnp.zeros(2), X[0], Y[0]).params

    rates = np.linspace(0, 0.1, 300, dtype=np.float32)
    assert "40x2x128xf32" in lowered_for_cuda(jax.vmap(run), rates)
    assert_same_on_both(jax.vmap(run), rates)


def test_a_sweep_over_seeds_and_a_grid():
    def run(key, noise):
        y = Y[0] + 0.1 * jax.random.normal(key, (40,))
        return fit(ekf(noise_var=noise), tanh_model, jnp.zeros(2), X[0], y).params

    def swept(device):
        with shaped_for(device):
            return ipmfilter.sweep(run, 3, grid={"noise": [0.1, 1.0]}, progress=False)["value"]

    assert_allclose(swept("gpu"), swept("cpu"), atol=1e-5)
    nested = jax.vmap(jax.vmap(run, (0, None)), (None, 0))
    assert KERNEL in lowered_for_cuda(nested, jax.random.split(jax.random.key(0)), jnp.ones(3))


def test_the_kernel_itself_under_the_interpreter(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu

    if not hasattr(mosaic_gpu, "force_gpu_interpret_mode"):
        pytest.skip("this JAX cannot interpret a GPU kernel")

    def step(carry, item):
        total, count = carry
        total = lax.while_loop(lambda t: jnp.max(t) > 1, lambda t: t / 2, total + jnp.tanh(item))
        return (total, count + (item[0] > 0)), (
            total @ item + jnp.asarray(X[0, 0]) @ item,
            item[1] < 0,
        )

    many = np.tile(X[:, :4], (22, 1, 1))  # two blocks of runs
    run = lambda scan: jax.vmap(lambda items: scan(step, (jnp.zeros(2), 0), items))(many)
    monkeypatch.setattr(kernel, "in_xla", kernel.in_one_kernel)
    with mosaic_gpu.force_gpu_interpret_mode():
        got = run(scan)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), got, run(lax.scan))


@pytest.mark.parametrize("name", ["expm1", "log1p", "logistic", "sign", "sqrt"])
def test_a_stand_in_is_as_accurate_as_the_function(name):
    sizes = np.r_[0, np.geomspace(1e-20, 60, 2000), np.inf]
    x = np.float32(np.r_[sizes, -sizes])
    exact = {"logistic": lambda x: 1 / (1 + np.exp(-x))}.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        assert_allclose(jax.jit(STAND_INS[name])(x), exact(np.float64(x)), rtol=1e-6)


def test_the_stand_in_for_division_is_within_rounding():
    sizes = np.r_[0, np.geomspace(1e-15, 1e15, 300), 1, np.inf, np.nan]
    x, y = np.float32(np.meshgrid(np.r_[sizes, -sizes], np.r_[sizes, -sizes]))
    with np.errstate(all="ignore"):
        assert_allclose(jax.jit(STAND_INS["div"])(x, y), np.float64(x) / y, rtol=1.3e-7)
