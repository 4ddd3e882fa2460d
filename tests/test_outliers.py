"""An outlier leaves no trace, and a lasting change is followed."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ipmfilter import Status, diagonal, ekf, fit, kalman, solve
from tests.support import assert_belief, belief, by_fit, by_update, regression

OPTIONS = {"defaults": {}, "given-noise": {"noise_var": 0.01}, "given-prior": {"prior_var": 100.0}}


def corrupted(rows, where):
    x, y = regression(300, 3, noise=0.1)
    clean = np.where(np.isin(np.arange(300), rows), np.nan, y)
    if where == "target":
        y[rows] = 300
    else:
        x[rows, 1] = 1e7
    return x, y, clean


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("where", ["target", "input"])
def test_wherever_it_comes_the_answer_is_the_clean_one(name, where):
    for rows in [0], [1], [3], [4], [7], [2, 12], [150]:
        x, y, clean = corrupted(rows, where)
        result = fit(kalman(**OPTIONS[name], outlier_threshold=4), jnp.dot, jnp.zeros(3), x, y)
        assert_belief(
            belief(*result[:2]), belief(*by_fit(kalman(**OPTIONS[name]), x, clean)), 0.02, 0.01
        )
        assert (result.state.outliers, result.status) == (len(rows), 0)


@pytest.mark.parametrize("where", ["target", "input"])
def test_update_and_solve_agree(where):
    x, y, clean = corrupted([0, 40, 41, 200], where)
    optimizer, expected = kalman(outlier_threshold=4), belief(*by_fit(kalman(), x, clean))
    assert_belief(belief(*by_update(optimizer, x, y, 10)), expected)
    assert_belief(belief(*solve(optimizer, jnp.dot, jnp.zeros(3), x, y)[:2]), expected)


def test_a_corrupt_input_does_not_scale_a_default_prior():
    x, y, clean = corrupted([150], "input")
    options = {"covariance": diagonal(), "noise_var": 0.01}
    assert_allclose(
        by_fit(kalman(**options, outlier_threshold=6), x, y)[0],
        by_fit(kalman(**options), x, clean)[0],
        atol=0.01,
    )


@pytest.mark.parametrize("noise_var", [None, 4.0])
def test_a_tenth_of_a_curve_may_be_outliers(noise_var):
    random, t = np.random.default_rng(0), np.linspace(0, 6, 120)
    model = lambda p, t: p[0] * jnp.exp(-p[1] * t) + p[2]
    y, spiked = model([500, 0.9, 30], t) + 2 * random.normal(size=120), np.arange(120) % 10 == 3
    run = lambda y, **options: solve(
        ekf(noise_var=noise_var, **options), model, jnp.array([100.0, 0.3, 0]), t, y
    )
    got = run(y + 3000 * spiked, outlier_threshold=4)
    assert_belief(belief(*got[:2]), belief(*run(np.where(spiked, np.nan, y))[:2]))
    assert got.state.outliers == 12


@pytest.mark.parametrize(
    "options", [{}, {"noise_var": 1.0}, {"forgetting": 0.99}, {"process_var": 1e-3}], ids=str
)
@pytest.mark.parametrize("jump", [15, 1e4])
def test_a_lasting_change_is_followed_within_thirty_rows(options, jump):
    x, y = regression(2200, 3)
    x[:, 0], optimizer = 1, kalman(**options, outlier_threshold=4)
    y = (
        x @ [1, 2, 3]
        + np.random.default_rng(1).normal(size=2200)
        + jump * (np.arange(2200) >= 2000)
    )
    with pytest.warns(RuntimeWarning, match="restarted"):
        result = fit(optimizer, jnp.dot, jnp.zeros(3), x, y)
    assert (
        np.std((result.predictions - y)[2030:]) < 1.25
        and np.abs(result.predictions - y)[2030:].max() < 5
    )
    assert result.status == Status.RESTARTED
    assert_belief(belief(*by_update(optimizer, x, y)), belief(*result[:2]), 0.01 + 1e-5 * jump)


def test_a_burst_is_no_lasting_change():
    x, y, clean = corrupted(list(range(100, 115)), "target")
    assert_belief(
        belief(*by_fit(kalman(outlier_threshold=4), x, y)), belief(*by_fit(kalman(), x, clean))
    )


@pytest.mark.filterwarnings("ignore:The filter restarted")
def test_a_category_whose_first_row_is_corrupt_is_not_locked_out():
    time = np.arange(1000)
    x = np.column_stack([np.ones(1000), (time >= 500) & (time % 5 == 0)])
    y = x @ [1, 2] + 0.1 * np.random.default_rng(0).normal(size=1000) + 50 * (time == 500)
    assert_allclose(by_fit(kalman(outlier_threshold=4), x, y)[0], [1, 2], atol=0.04)
