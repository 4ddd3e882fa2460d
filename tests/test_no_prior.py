"""With no prior, the start is exactly diffuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special

from ipmfilter import bernoulli, categorical, ekf, fit, kalman, poisson, posterior
from tests import oracles
from tests.support import assert_belief, belief, by_fit, by_update, every_way, regression


def calendar(rows, seed=0):
    """Every hour's and every season's dummy, a temperature in kelvin, and an intercept."""
    random, time = np.random.default_rng(seed), np.arange(rows)
    hour, season = time % 24, time * 4 // rows
    x = np.column_stack(
        [np.eye(24)[hour], np.eye(4)[season], 280 + 9 * random.random(rows), np.ones(rows)]
    )
    return x, 200 + 50 * np.sin(hour) + 30 * season + 2 * x[:, -2] + 10 * random.normal(size=rows)


@every_way
@pytest.mark.parametrize("forgetting", [None, 0.995])
def test_what_dummies_determine_is_right_and_the_rest_is_infinite(drive, batch_size, forgetting):
    x, y = calendar(6000)
    params, state = drive(kalman(noise_var=100.0, forgetting=forgetting), x, y, batch_size)
    post, weights = posterior(state, params), (forgetting or 1) ** np.arange(6000)[::-1]
    # The last season alone, since forgetting has all but dropped the others.
    rows, columns = (
        (slice(4500, None), np.r_[:24, 28]) if forgetting else (slice(None), np.r_[:24, 25:29])
    )
    mean, cov = oracles.batch_posterior(x[rows, columns], y[rows], 100, np.inf, weights[rows])
    recent, guess = x[-48:, columns], post.predict(jnp.dot, x[-48:], elapsed=0)
    assert_allclose(guess.mean, recent @ mean, atol=0.05)
    assert_allclose(guess.model_std**2, np.sum(recent @ cov * recent, axis=1), rtol=0.01)
    assert np.isinf(post.std()).tolist() == [True] * 28 + [False, True]
    assert np.isinf(post.predict(jnp.dot, np.eye(30)[:1]).std)


@pytest.mark.parametrize("forgetting", [None, 0.99, 0.9])
def test_a_new_season_is_predicted_from_the_others(forgetting):
    x, y = calendar(20_000)
    result = fit(kalman(forgetting=forgetting), jnp.dot, jnp.zeros(30), x, y)
    errors = np.abs(result.predictions - y)[100:]
    assert errors.max() < 1000 and np.median(errors) < 12 and result.status == 0


@pytest.mark.parametrize("size", [40, 300], ids=["by-rows", "by-blocks"])
def test_many_collinear_columns_and_the_evidence(size):
    x, y = regression(3 * size, size)
    spare, exact = 2 * size, sm.OLS(y, x).fit()
    evidence = (
        special.gammaln(spare / 2)
        - spare / 2 * np.log(np.pi * exact.ssr)
        - np.linalg.slogdet(x.T @ x)[1] / 2
    )
    assert_allclose(fit(kalman(), jnp.dot, jnp.zeros(size), x, y).log_evidence, evidence, rtol=1e-4)
    x[:, -9:] = x[:, :20] @ np.random.default_rng(1).normal(size=(20, 9))
    exact, result = sm.OLS(y, x[:, :-9]).fit(), fit(kalman(), jnp.dot, jnp.zeros(size), x, y)
    post = posterior(result.state, result.params)
    assert_allclose(x @ result.params, exact.fittedvalues, atol=0.02)
    assert_allclose(post.std()[20:-9], exact.bse[20:], rtol=0.005)
    assert np.all(np.isinf(post.std()[:20]))


@pytest.mark.parametrize("drive", [by_fit, by_update])
@pytest.mark.parametrize("cell", [1e9, 1e-16], ids=["huge", "tiny"])
def test_one_extreme_cell_costs_no_digits(drive, cell):
    x, y = regression(400, 3)
    x[:50, 2], x[20, 2] = 0, cell
    forgetting = 0.8 if cell > 1 else None
    weights = (forgetting or 1) ** np.arange(400)[::-1]
    got = belief(*drive(kalman(noise_var=1.0, forgetting=forgetting), x, y))
    assert_belief(got, oracles.batch_posterior(x, y, 1, np.inf, weights))


def test_features_in_any_unit():
    x, y = regression(100, 3)
    units, exact = np.array([1e-21, 1, 1e15]), sm.OLS(y, x).fit()
    params, state = by_fit(kalman(), x * units, y)
    assert_allclose(
        [params * units, posterior(state, params).std() * units],
        [exact.params, exact.bse],
        rtol=1e-3,
    )


def test_an_ill_conditioned_direction_goes_on_forgetting():
    random, time = np.random.default_rng(0), np.arange(6000.0)
    x, y = (
        np.column_stack([np.ones(6000), time]),
        np.abs(time - 3000) / 10 + random.normal(size=6000),
    )
    expected = oracles.batch_posterior(x, y, 1, np.inf, 0.98 ** time[::-1])
    assert_belief(belief(*by_fit(kalman(noise_var=1.0, forgetting=0.98), x, y)), expected, 0.05)


def test_drift_beside_collinear_columns_matches_a_wide_float64_prior():
    x, y = regression(200, 3)
    x[:, 2], drift = x[:, 0] - x[:, 1], np.array([0.01, 0.0, 0.02])
    mean, cov, expected = np.zeros(3), 1e8 * np.eye(3), []
    for row, target in zip(x, y, strict=True):
        cov = cov + np.diag(drift)
        gain = cov @ row / (1 + row @ cov @ row)
        expected.append(row @ mean)
        mean, cov = mean + gain * (target - row @ mean), cov - np.outer(gain, row @ cov)
    result = fit(kalman(noise_var=1.0, process_var=drift), jnp.dot, jnp.zeros(3), x, y)
    assert_allclose(result.predictions[2:], expected[2:], atol=1e-3)


def test_one_logistic_pass_over_an_offset_feature():
    random = np.random.default_rng(3)
    x = np.column_stack([np.ones(1500), random.integers(1990, 2000, 1500)])
    y = 0.3 * (x[:, 1] - 1994) + random.logistic(size=1500) > 0
    exact = sm.Logit(y, x).fit(disp=False)
    assert_belief(
        belief(*by_fit(ekf(likelihood=bernoulli()), x, y)),
        (exact.params, exact.cov_params()),
        0.3,
        0.05,
    )
    logits = fit(
        ekf(likelihood=categorical()), lambda p, row: row @ p, jnp.zeros((2, 2)), x, y, batch_size=8
    ).params
    assert abs(logits[1, 1] - logits[1, 0] - exact.params[1]) < exact.bse[1]


def test_poisson_with_all_dummies_converges_over_epochs():
    x, rate = calendar(3000)
    y = np.random.default_rng(0).poisson(rate / 10)
    result = fit(ekf(likelihood=poisson()), jnp.dot, jnp.zeros(30), x, y, batch_size=16, epochs=4)
    exact = sm.GLM(y, x[:, np.r_[:24, 25:29]], sm.families.Poisson()).fit()
    assert_allclose(x @ np.asarray(result.params, float), np.log(exact.mu), atol=1e-3)


def test_a_huge_input_that_agrees_with_a_logistic_model_changes_nothing():
    x, logit = regression(1500, 2, seed=4, noise=0)
    y = logit + np.random.default_rng(0).logistic(size=1500) > 0
    clean = by_fit(ekf(likelihood=bernoulli()), x, y)[0]
    x[700] *= 1e4
    y[700] = logit[700] > 0
    assert_allclose(by_fit(ekf(likelihood=bernoulli()), x, y)[0], clean, atol=0.02)


def test_runs_side_by_side_have_their_own_free_directions():
    x, y = regression(300, 4)
    designs = np.stack([x, x * [1, 1, 1, 0], x[:, [0, 1, 2, 0]]])
    run = lambda x: fit(kalman(), jnp.dot, jnp.zeros(4), x, y).params
    for design, params in zip(designs, jax.vmap(run)(designs), strict=True):
        assert_allclose(design @ params, design @ np.linalg.lstsq(design, y)[0], atol=1e-4)
