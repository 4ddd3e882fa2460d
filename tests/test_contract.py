"""What every optimizer, covariance form and likelihood must do."""

import contextlib
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ipmfilter
from ipmfilter import ekf, fit, ipm, kalman, posterior
from tests import oracles
from tests.support import UNIT, assert_belief, belief, by_fit, regression

FORMS = {
    "full": ipmfilter.full(),
    "blocks": ipmfilter.block_diagonal(4),
    "low_rank": ipmfilter.low_rank(3),
    "diagonal": ipmfilter.diagonal(),
}
LIKELIHOODS = {
    "gaussian": None,
    "bernoulli": ipmfilter.bernoulli(),
    "categorical": ipmfilter.categorical(),
    "poisson": ipmfilter.poisson(),
}
CASES = {
    "sgd-gaussian": ipmfilter.sgd(0.05),
    "kalman-gaussian": kalman(),
    **{
        f"gradient_filter-{f}-gaussian": ipmfilter.gradient_filter(covariance=FORMS[f])
        for f in FORMS
    },
    **{f"ipm-{name}": ipm(prior_var=0.01, likelihood=LIKELIHOODS[name]) for name in LIKELIHOODS},
    **{
        f"ekf-{form}-{name}": ekf(
            covariance=FORMS[form], likelihood=LIKELIHOODS[name], forgetting=0.999
        )
        for row, form in enumerate(FORMS)
        for column, name in enumerate(LIKELIHOODS)
        if row == 0 or column in (0, row)  # each form meets two likelihoods, the full one all
    },
}


@contextlib.contextmanager
def strictly():
    gc.freeze()  # the search for leaks reads the whole heap after each trace
    with (
        contextlib.ExitStack() as stack,
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
        jax.checking_leaks(),
    ):
        stack.callback(gc.unfreeze)
        yield


def model(params, row):
    return row @ params["weights"] + params["bias"]


def problem(likelihood):
    random = np.random.default_rng(0)
    x, truth = random.normal(size=(1500, 3)), np.array([[0.8, -0.6], [-0.5, 0.4], [0.0, 0.7]])
    outputs = x @ truth
    y = {
        "gaussian": outputs + 0.3 * random.normal(size=outputs.shape),
        "bernoulli": outputs + random.logistic(size=outputs.shape) > 0,
        "categorical": np.argmax(outputs + random.gumbel(size=outputs.shape), axis=1),
        "poisson": random.poisson(np.exp(outputs)),
    }[likelihood]
    return x, y, truth


@pytest.mark.parametrize("name", CASES)
def test_steady_state_one_trace_vmap_grad_and_convergence(name):
    optimizer, (x, y, truth) = CASES[name], problem(name.split("-")[-1])
    start = {"weights": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}

    def run(scale):
        result = fit(optimizer, model, start, x * scale, y, batch_size=5)
        return jnp.sum(result.params["weights"] ** 2), result._replace(log_evidence=None)

    chex.clear_trace_counter()
    both = jax.jit(jax.vmap(jax.grad(chex.assert_max_traces(run, 1), has_aux=True)))
    with strictly():
        both(jnp.array([3.0, 0.5]))
        slopes, results = both(jnp.array([1.0, 2.0]))
    assert np.all(np.isfinite(slopes))
    first = jax.tree.map(lambda leaf: leaf[0], results)
    chex.assert_trees_all_equal_shapes_and_dtypes(first.state, optimizer.init(start))
    for scale, weights in zip((1, 2), results.params["weights"], strict=True):
        error = scale * weights - truth
        error = error[:, 0] - error[:, 1] if name.endswith("categorical") else error
        assert np.max(np.abs(error)) < (0.5 if name.startswith("ipm") else 0.3)


@pytest.mark.parametrize(
    "optimizer",
    [
        kalman(prior_var=1.0, outlier_threshold=4),
        ekf(likelihood=LIKELIHOODS["poisson"]),
        optax.sgd(0.01, momentum=0.9),  # Adam's own arithmetic is not strict
    ],
    ids=["kalman", "poisson", "momentum"],
)
def test_eager_calls_under_strict_settings(optimizer):
    (x, y, _), start = problem("poisson"), {"weights": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}
    with strictly():
        result = fit(optimizer, model, start, x, y, batch_size=50, epochs=2)
    assert result.status == 0 and result.params["weights"][0, 0] > 0.3


def test_a_run_that_needs_a_safeguard_changes_no_other():
    x, y, _ = problem("poisson")
    optimizer = ekf(likelihood=ipmfilter.poisson(), covariance=FORMS["diagonal"], prior_var=0.1)
    start = {"weights": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}
    run = lambda y: fit(optimizer, model, start, x[:64], y, batch_size=8).params["weights"]
    assert_allclose(jax.vmap(run)(np.stack([y[:64], 1000 * y[:64]]))[0], run(y[:64]), atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_the_posterior_agrees_with_its_own_dense_matrix(form):
    x, y = regression(60, 7)
    theta, state = by_fit(kalman(**UNIT, covariance=FORMS[form], process_var=1e-3), x, y, 4)
    learned, (_, cov) = posterior(state, theta), belief(theta, state)
    assert_allclose(learned.std(), np.sqrt(np.diag(cov)), rtol=1e-4)
    guess = learned.predict(jnp.dot, x, elapsed=0)
    assert_allclose(guess.model_std**2, np.sum(x @ cov * x, axis=1), rtol=1e-3)
    assert_allclose(guess.std**2, guess.model_std**2 + 1, rtol=1e-5)
    draws = np.asarray(learned.sample(jax.random.key(0), 40_000))
    assert_belief((draws.mean(0), np.cov(draws.T)), (np.asarray(theta), cov), 0.03, 0.02)


@pytest.mark.parametrize(("rows", "rank"), [(50, 6), (4, 4)], ids=["rank-d", "rank-of-the-data"])
def test_low_rank_is_exact_when_nothing_is_cut(rows, rank):
    x, y = regression(rows, 6)
    got = belief(*by_fit(kalman(**UNIT, covariance=ipmfilter.low_rank(rank)), x, y))
    assert_belief(got, oracles.batch_posterior(x, y), 1e-3, 1e-3)


@pytest.mark.parametrize(("form", "sizes"), [("blocks", [4, 3]), ("diagonal", [1] * 7)])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_blocks_are_the_decoupled_filter(form, sizes, batch_size):
    x, y = regression(40, 7)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    mean, cov = np.zeros(7), np.eye(7)
    for rows in np.split(np.arange(40), 40 // batch_size):
        gain = cov @ x[rows].T @ np.linalg.inv(np.eye(batch_size) + x[rows] @ cov @ x[rows].T)
        mean, cov = (
            mean + gain @ (y[rows] - x[rows] @ mean),
            (cov - gain @ x[rows] @ cov) * (owner[:, None] == owner),
        )
    got = belief(*by_fit(kalman(**UNIT, covariance=FORMS[form]), x, y, batch_size))
    assert_belief(got, (mean, cov), 1e-3, 1e-3)


def test_low_rank_is_exact_across_the_pieces_of_a_long_vector():
    x, y = regression(4, 20_011, scales=0.01)
    theta, state = by_fit(kalman(**UNIT, covariance=ipmfilter.low_rank(4)), x, y, 2)
    gain = np.linalg.solve(np.eye(4) + x @ x.T, x)
    assert_allclose(theta, y @ gain, rtol=1e-3, atol=1e-4)
    assert_allclose(posterior(state, theta).std() ** 2, 1 - np.sum(gain * x, axis=0), atol=1e-6)


@pytest.mark.parametrize("form", ["blocks", "low_rank", "diagonal"])
def test_forms_are_stable_on_correlated_and_dead_features(form):
    x, y = regression(20_000, 30, noise=0.1)
    x = np.column_stack([x[:, :1] + 0.05 * x[:, 1:], np.zeros(len(x))])
    y = x.sum(1) + 0.1 * np.random.default_rng(1).normal(size=len(x))
    result = fit(
        kalman(covariance=FORMS[form], forgetting=0.99), jnp.dot, jnp.zeros(30), x, y, batch_size=4
    )
    assert np.sqrt(np.mean((result.predictions - y)[-2000:] ** 2)) < 0.15


@pytest.mark.parametrize("form", ["low_rank", "diagonal"])
def test_a_million_parameters_need_no_dense_matrix(form):
    def run(x, y):
        result = fit(
            ekf(covariance=FORMS[form]),
            lambda p, row: jnp.tanh(row @ p).sum(),
            jnp.ones((1000, 1000)),
            x,
            y,
        )
        learned = posterior(result.state, result.params)
        return learned.std(), learned.sample(jax.random.key(0), 2)

    compiled = jax.jit(run).lower(jnp.ones((8, 1000)), jnp.ones(8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3e8
