"""One noise estimator, whatever the prior, the drift and the gaps; and what it predicts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

from ipmfilter import diagonal, ekf, fit, fit_stream, kalman, posterior, solve
from tests import oracles
from tests.support import assert_belief, belief, by_fit, regression, tanh_model

SPELLINGS = {"prior_var": 1.0, "prior_cov": np.eye(2), "penalty": lambda p: p @ p / 2}


def learned(result):
    return posterior(result.state, result.params)


@pytest.mark.parametrize("level", [0.5, 40.0])
def test_every_spelling_of_a_prior_gives_the_same(level):
    x, y = regression(800, 2, noise=0.2)
    x[:, 0], y = 1, y - x[:, 0] * np.linalg.lstsq(x, y)[0][0] + level
    expected = oracles.batch_posterior(x, y, sm.OLS(y, x).fit().scale)
    results = [
        fit(kalman(**{name: value}), jnp.dot, jnp.zeros(2), x, y)
        for name, value in SPELLINGS.items()
    ]
    for result in results:
        assert_belief(belief(*result[:2]), expected, 0.05, 0.03)
        # Far from the prior, λ starts on the wrong peak, and a penalty is reweighed sooner.
        same = slice(0 if level < 1 else 100, None)
        assert_allclose(result.predictions[same], results[0].predictions[same], atol=0.02)


def test_a_zero_penalty_and_a_vanishing_drift_change_nothing():
    x, y = regression(40, 3)
    for option in {"penalty": lambda p: 0 * p.sum()}, {"process_var": 1e-12}:
        assert_belief(
            belief(*by_fit(kalman(**option), x, y)), belief(*by_fit(kalman(), x, y)), 1e-3, 1e-3
        )


def test_with_fewer_rows_than_parameters_the_noise_has_the_greatest_evidence():
    x, y = regression(60, 80, scales=0.05, noise=1)
    y = x @ np.random.default_rng(2).normal(size=80) + 2 * np.random.default_rng(3).normal(size=60)
    grid = np.geomspace(0.5, 20, 400)
    best = grid[
        np.argmax([stats.multivariate_normal.logpdf(y, cov=x @ x.T + v * np.eye(60)) for v in grid])
    ]
    for run in fit, solve:
        assert_allclose(
            learned(run(kalman(prior_var=1.0), jnp.dot, jnp.zeros(80), x, y)).noise_var,
            best,
            rtol=0.02,
        )


@pytest.mark.parametrize(
    "options", [{"process_var": 0.01}, {"forgetting": 0.9}, {"outlier_threshold": 4}], ids=str
)
def test_an_offset_in_the_target_changes_no_spread(options):
    random = np.random.default_rng(0)
    y = np.cumsum(0.1 * random.normal(size=25)) + 0.5 * random.normal(size=25)
    plain, moved = (
        fit(kalman(**options), jnp.dot, 0.0, np.ones(25), y + offset) for offset in (0, 2000)
    )
    assert_allclose(learned(moved).std(), learned(plain).std(), rtol=1e-3)
    assert_allclose(moved.log_evidence, plain.log_evidence, atol=0.02)


@pytest.mark.parametrize("model", [jnp.dot, tanh_model])
def test_a_gap_of_any_length_keeps_the_noise(model):
    x, y = regression(2200, 2, noise=0.1)
    y[200:], optimizer = np.nan, ekf(forgetting=0.9)
    before, after = (
        learned(fit(optimizer, model, jnp.zeros(2), x[:n], y[:n])) for n in (200, 2200)
    )
    assert_allclose(after.noise_var, before.noise_var, rtol=1e-4)


def test_the_evidence_under_forgetting_is_the_sum_of_student_densities():
    x, y = regression(3000, 2)
    result = fit(kalman(forgetting=0.98), jnp.dot, jnp.zeros(2), x, y)
    head = fit(kalman(forgetting=0.98), jnp.dot, jnp.zeros(2), x[:3], y[:3])
    weights = 0.98 ** np.arange(3)[::-1]
    mean, cov = oracles.batch_posterior(x[:3], y[:3], 1, np.inf, weights)
    squares, spare, evidence = weights @ (y[:3] - x[:3] @ mean) ** 2, 1.0, float(head.log_evidence)
    for row, target in zip(x[3:], y[3:], strict=True):
        cov, squares, spare = (cov + cov.T) / 2 / 0.98, 0.98 * squares, 0.98 * spare
        error, variance = target - row @ mean, 1 + row @ cov @ row
        evidence += stats.t.logpdf(error, spare, scale=np.sqrt(variance * squares / spare))
        gain = cov @ row / variance
        mean, cov = mean + gain * error, cov - np.outer(gain, gain) * variance
        squares, spare = squares + error**2 / variance, spare + 1
    stream = zip(np.split(x, 30), np.split(y, 30), strict=True)
    streamed = fit_stream(kalman(forgetting=0.98), jnp.dot, jnp.zeros(2), stream, progress=False)
    assert_allclose([result.log_evidence, streamed.log_evidence], evidence, rtol=2e-5)


DEFAULT_PRIORS = {
    "diffuse": (fit, lambda v: kalman(process_var=v / 100), jnp.dot),
    "by-feature": (fit, lambda v: kalman(covariance=diagonal()), jnp.dot),
    "by-leaf": (fit, lambda v: ekf(), tanh_model),
    "solve": (solve, lambda v: ekf(), tanh_model),
}


@pytest.mark.parametrize("name", DEFAULT_PRIORS)
def test_the_gradient_of_the_evidence_matches_finite_differences(float64, name):
    (x, y), (run, make, model) = regression(40, 2, noise=0.3), DEFAULT_PRIORS[name]

    @jax.jit
    @jax.value_and_grad
    def both(shift):
        result = run(
            make(0.5 + shift[0]), model, jnp.full(2, 0.1), x + shift[1], np.tanh(y) * (1 + shift[2])
        )
        return result.log_evidence + result.params[0]

    differences = [(both(step)[0] - both(-step)[0]) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert_allclose(both(np.zeros(3))[1], differences, rtol=1e-4, atol=1e-6)


def test_a_forecast_holds_the_drift():
    flow = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
    exact = sm.tsa.UnobservedComponents(flow, "local level", use_exact_diffuse=True).filter(
        [15099.0, 1469.1]
    )
    post = learned(
        fit(kalman(noise_var=15099.0, process_var=1469.1), jnp.dot, 0.0, np.ones(100), flow)
    )
    assert_allclose(
        post.predict(jnp.dot, np.ones(5), elapsed=np.arange(1, 6)).std,
        exact.get_forecast(5).se_mean,
        rtol=1e-4,
    )


def test_predictions_take_the_typical_weight_or_a_given_one():
    (x, y), weights = regression(30, 2), np.linspace(1e3, 9e3, 30)
    post, exact = (
        learned(fit(kalman(), jnp.dot, jnp.zeros(2), x, y, weights=weights)),
        sm.WLS(y, x, weights).fit(),
    )
    for given, used in (None, 5e3), (weights, weights):
        assert_allclose(
            post.predict(jnp.dot, x, weights=given).std,
            exact.get_prediction(x, weights=used).se_obs,
            rtol=1e-3,
        )
