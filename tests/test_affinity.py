"""The affine test, which selects the exact filter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from numpy.testing import assert_allclose

from ipmfilter import ekf, fit, kalman
from ipmfilter.model.affinity import Affinity
from ipmfilter.model.layout import Layout
from tests.support import regression

T, MATRIX = np.arange(4, dtype=np.float32), np.eye(4, dtype=np.float32) + 0.1


@jax.custom_vjp
def doubled_outside(p):
    return jax.pure_callback(lambda p: 2 * p, jax.ShapeDtypeStruct(p.shape, p.dtype), p)


doubled_outside.defvjp(lambda p: (doubled_outside(p), None), lambda _, slope: (2 * slope,))


def squared_in_place(p):
    total = jax.new_ref(jnp.zeros(4))
    total[...] += p * p
    return total[...]


AFFINE = {
    "interp": lambda p: jnp.interp(1.5, T, p),
    "piecewise": lambda p: jnp.piecewise(T, [T < 1], [lambda t: p[0] * t, lambda t: p[1]]),
    "polyval": lambda p: jnp.polyval(p, 2.0),
    "convolve": lambda p: jnp.convolve(p, T),
    "fft": lambda p: jnp.fft.irfft(2 * jnp.fft.rfft(p)),
    "solve": lambda p: jnp.linalg.solve(MATRIX, p),
    "sparse": lambda p: sparse.BCOO.fromdense(MATRIX, nse=16) @ p,
    "scan": lambda p: lax.scan(lambda c, t: ((c[0] + 1, c[1] * c[0] + p[0]), c[1]), (0, 0.0), T)[1],
    "while": lambda p: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + p), (0, T))[
        1
    ],
    "cond": lambda p: lax.cond(T[0] > 0, lambda: p, lambda: 2 * p),
    "derivative": lambda p: jax.grad(lambda t: p @ jnp.sin(T * t))(1.0),
    "callback": doubled_outside,
    "unused-curve": lambda p: (jnp.sin(p), p)[1],
}
CURVED = {
    "square": lambda p: p * p,
    "relu": jax.nn.relu,
    "floor": lambda p: p + jnp.floor(p),
    "threshold": lambda p: p[0] + (p[1] < T),
    "tie": lambda p: p + 5.0 * (p != 0),
    "chosen-by-a-tie": lambda p: p + jnp.where(p == 0, 0.0, 5.0),
    "index": lambda p: p + jnp.asarray(T)[p[0].astype(int)],
    "stopped": lambda p: p + lax.stop_gradient(p),
    "knots": lambda p: jnp.interp(1.0, p, T),
    "solve": lambda p: jnp.linalg.solve(MATRIX * p, T),
    "scan": lambda p: lax.scan(lambda total, t: (total * p[0] + t, None), 0.0, T)[0],
    "while": lambda p: lax.while_loop(lambda total: total < 3, lambda total: total + p[0], 0.0),
    "cond": lambda p: lax.cond(p[0] > 0, lambda: p, lambda: 2 * p),
    "reference": squared_in_place,
}


@pytest.mark.parametrize("name", AFFINE)
def test_affine(name):
    assert Affinity(AFFINE[name], Layout(T, T)).holds()


@pytest.mark.parametrize("name", CURVED)
def test_not_affine(name):
    assert not Affinity(CURVED[name], Layout(T, T)).holds()


def test_a_step_is_refused_and_a_models_own_error_gets_through():
    with pytest.raises(ValueError, match="affine"):
        fit(kalman(), lambda p, t: p[0] + (t > p[1]), jnp.zeros(2), T, T)

    @jax.custom_vjp
    def broken(z):
        return z

    def refuse(*_):
        raise ValueError("no slope here")

    broken.defvjp(lambda z: (z, None), refuse)
    with pytest.raises(ValueError, match="no slope here"):
        fit(kalman(), lambda p, t: broken(p * t), 0.0, T, T)


@pytest.mark.parametrize("make", [kalman, ekf])
def test_a_guard_that_masks_zeros_keeps_the_answer(make):
    x, y = regression(50, 3)
    pruned = lambda p, row: row @ jnp.where(p == 0, 0, p)
    got = fit(make(), pruned, jnp.array([1.0, 0, 1]), x, y).params
    assert_allclose(got, np.insert(np.linalg.lstsq(x[:, ::2], y)[0], 1, 0), atol=1e-4)


def test_interpolation_is_least_squares():
    t = np.linspace(0, 3, 20)
    y, basis = 1000 * np.sin(t), np.array([np.interp(t, T, unit) for unit in np.eye(4)]).T
    got = fit(ekf(), lambda p, t: jnp.interp(t, T, p), jnp.zeros(4), t, y).params
    assert_allclose(got, np.linalg.lstsq(basis, y)[0], atol=0.01)
