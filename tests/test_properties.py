"""What must hold for any data. Shapes are fixed, so that examples share their compilations."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ipmfilter import ekf, fit, kalman
from tests.support import assert_belief, belief, by_fit, regression, tanh_model

seeds = st.integers(0, 2**31)
decades = lambda low, high: st.floats(low, high).map(lambda power: 10**power)


@given(seeds, decades(-8, 12), decades(-8, 4))
def test_v_stays_positive_semidefinite(seed, prior_var, noise_var):
    x, y = regression(100, 4, seed)
    x[:, 3] = x[:, 2] * (1 + 1e-6)
    _, cov = belief(
        *by_fit(
            ekf(noise_var=noise_var, prior_var=prior_var, forgetting=0.9), x, y, model=tanh_model
        )
    )
    assert np.linalg.eigvalsh(cov)[0] >= -1e-6 * np.max(cov)


@given(
    seeds,
    st.sampled_from([1, 7, 100]),
    st.sampled_from([{}, {"prior_var": 0.05}, {"noise_var": 2.0}]),
)
def test_order_and_batch_size_do_not_change_a_linear_answer(seed, batch_size, options):
    x, y = regression(100, 4, seed)
    shuffled = by_fit(kalman(**options), x, y, batch_size, key=jax.random.key(seed))
    assert_belief(belief(*shuffled), belief(*by_fit(kalman(**options), x, y)))


@given(seeds, st.lists(decades(-6, 6), min_size=4, max_size=4), decades(-6, 6))
def test_a_change_of_units_only_rescales_the_answer(seed, units, target_unit):
    x, y = regression(100, 4, seed)
    mean, cov = belief(*by_fit(kalman(), x, y))
    factor = target_unit / np.array(units)
    assert_belief(
        belief(*by_fit(kalman(), x * units, y * target_unit)),
        (mean * factor, cov * np.outer(factor, factor)),
    )


@given(seeds, st.booleans())
def test_resuming_equals_not_stopping(seed, linear):
    x, y = regression(100, 4, seed)
    optimizer, model = (kalman(forgetting=0.98), jnp.dot) if linear else (ekf(), tanh_model)
    y = y if linear else np.tanh(y)
    whole = fit(optimizer, model, jnp.zeros(4), x, y)
    first = fit(optimizer, model, jnp.zeros(4), x[:30], y[:30])
    second = fit(optimizer, model, first.params, x[30:], y[30:], state=first.state)
    assert_belief(belief(second.params, second.state), belief(whole.params, whole.state))
    assert_allclose(second.predictions, whole.predictions[30:], atol=1e-3)
    assert (second.state.steps, second.state.rows) == (100, 100)
