"""Curve fits in raw units, against SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from ipmfilter import ekf, fit, fit_stream
from tests.support import assert_belief, belief, by_fit


def test_a_curve_fit_in_raw_units_matches_scipy():
    t = np.linspace(0, 5e4, 60)
    y = 3e5 * np.exp(-t / 1e4) + 2e4 + 3e3 * np.random.default_rng(0).normal(size=60)
    start = np.array([1e5, 3e-4, 0.0])
    expected = optimize.curve_fit(lambda t, a, b, c: a * np.exp(-b * t) + c, t, y, start)
    model = lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2]
    for epochs in 1, 8:
        got = belief(*by_fit(ekf(iterations=100), t, y, 60, model, start, epochs=epochs))
        assert_belief(got, expected, 0.02)


def test_a_curve_whose_parameters_share_a_vector_but_no_unit_row_by_row():
    t = np.linspace(0, 100, 200)
    y = 300 * np.exp(-0.05 * t) + 20 + 2 * np.random.default_rng(0).normal(size=200)
    model = lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2]
    theta, _ = by_fit(ekf(), t, y, 1, model, jnp.array([200, 0.03, 0]), epochs=5)
    assert_allclose(theta, [300, 0.05, 20], rtol=0.05)


@pytest.mark.parametrize("start", [(1.0, 1.0), (1.0, 1e-5)], ids=str)
def test_a_start_that_is_decades_off_leaves_no_trace(start):
    dose = np.geomspace(1e-6, 1e-3, 40)
    rate = 250 * dose / (4e-5 + dose) + 4 * np.random.default_rng(0).normal(size=40)
    expected = optimize.curve_fit(
        lambda s, top, half: top * s / (half + s), dose, rate, (200, 3e-5)
    )
    model = lambda p, s: p[0] * s / (p[1] + s)
    got = belief(*by_fit(ekf(iterations=100), dose, rate, 40, model, jnp.array(start)))
    assert_belief(got, expected, 0.02)


def growth_curve():
    t = np.linspace(0, 60, 120)
    y = 9e3 * special.expit(0.25 * (t - 30)) + 100 * np.random.default_rng(0).normal(size=120)
    model = lambda p, t: p[0] / (1 + jnp.exp(-p[1] * (t - p[2])))
    return t, y, model, jnp.array([5e3, 0.1, 20])


def test_small_batches_of_sorted_rows_are_not_taken_for_the_whole_curve():
    t, y, model, start = growth_curve()
    theta, _ = by_fit(ekf(iterations=100), t, y, 8, model, start, epochs=10)
    assert_allclose(theta, [9e3, 0.25, 30], rtol=0.03)


def test_a_fit_that_has_not_converged_says_so():
    t, y, model, start = growth_curve()
    with pytest.warns(RuntimeWarning, match="not converged.*iterations=100"):
        by_fit(ekf(), t, y, 1, model, start)


def test_an_exact_fit_raises_no_alarm():
    line = lambda p, t: p[0] + p[1] * t
    for level in 0.0, 3.3:
        theta, _ = by_fit(ekf(), np.linspace(0, 4, 60), np.full(60, level), 1, line, jnp.ones(2))
        assert_allclose(theta, [level, 0], atol=1e-4)


def test_a_stream_of_one_batch_is_a_curve_fit():
    t, y, model, start = growth_curve()
    result = fit_stream(ekf(iterations=100), model, start, [(t, y)], progress=False)
    curve = lambda t, top, rate, middle: top * special.expit(rate * (t - middle))
    assert_belief(belief(*result[:2]), optimize.curve_fit(curve, t, y, start.tolist()), 0.02)


def test_a_level_that_starts_tiny_is_free_to_grow():
    x = np.random.default_rng(0).normal(size=1000)
    y = np.tanh(2 * x) + 5 + 0.05 * np.random.default_rng(1).normal(size=1000)
    model = lambda p, x: p[0] * jnp.tanh(p[1] * x) + p[2]
    theta = fit(ekf(), model, (1.0, 1.0, 1e-6), x, y).params
    assert_allclose(theta, [1, 2, 5], rtol=0.05)
