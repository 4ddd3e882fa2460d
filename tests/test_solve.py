"""`solve` gives the converged batch answer, and `status` says when there is none."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special

from ipmfilter import (
    Status,
    bernoulli,
    categorical,
    diagonal,
    ekf,
    fit,
    fit_stream,
    kalman,
    poisson,
    posterior,
    solve,
)
from tests import oracles
from tests.support import assert_belief, belief, by_fit, by_update, regression
from tests.test_curves import growth_curve

decay = lambda p, t: p[0] * jnp.exp(-p[1] * t)


@pytest.mark.parametrize(
    "options", [{}, {"prior_var": 1e6, "noise_var": 1e4}], ids=["defaults", "given"]
)
def test_the_curve_fit_recipe_is_solve_however_it_is_called(options):
    t, y, model, start = growth_curve()
    expected, optimizer = solve(ekf(**options), model, start, t, y), ekf(iterations=100, **options)
    assert_allclose(expected.predictions, model(expected.params, t), rtol=1e-5)
    for got in (
        by_fit(optax.chain(optimizer), t, y, 120, model, start),
        by_update(optimizer, t, y, 120, model, start),
    ):
        assert_belief(belief(*got), belief(*expected[:2]), 1e-3, 1e-3)


def test_small_batches_of_a_curve_do_not_depend_on_the_call():
    t, y, model, start = growth_curve()
    optimizer = ekf(iterations=100)
    expected = by_update(optimizer, t, y, 8, model, start)[0]
    for wrapped in optimizer, optax.chain(optimizer):
        run = jax.jit(lambda y, wrapped=wrapped: by_fit(wrapped, t, y, 8, model, start)[0])
        assert_allclose(run(y), expected, rtol=2e-3)


@pytest.mark.parametrize("unit", [1e-21, 1e23])
def test_a_curve_in_units_too_extreme_to_square(unit):
    t = np.linspace(0, 5, 80)
    y = np.exp(-t) + 0.01 * np.random.default_rng(0).normal(size=80)
    values, cov = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, y)
    result = solve(ekf(), decay, jnp.array([3 * unit, 0.4]), t, y * unit)
    got = np.array([result.params, posterior(result.state, result.params).std()], float) / [unit, 1]
    assert_allclose(got, [values, np.sqrt(np.diag(cov))], rtol=1e-3)


def test_a_row_whose_derivative_is_nan_still_counts():
    x = np.repeat([0, 0.1, 0.5, 1, 3], 4)
    power = lambda p, x: p[0] + (x / p[1]) ** p[2]
    y = power([2, 0.3, 0.6], x) + 0.05 * np.random.default_rng(0).normal(size=20)
    expected = optimize.curve_fit(lambda x, *p: power(p, x), x, y, [1, 1, 1])
    assert_belief(belief(*solve(ekf(), power, jnp.ones(3), x, y)[:2]), expected, 0.02)


def test_generalised_linear_models_match_statsmodels():
    data = sm.datasets.anes96.load_pandas()
    x, votes, party = sm.add_constant(data.exog).to_numpy(), data.data["vote"], data.endog
    for likelihood, exact in (bernoulli(), sm.Logit(votes, x)), (poisson(), sm.Poisson(party, x)):
        result, fitted = (
            solve(ekf(likelihood=likelihood), jnp.dot, jnp.zeros(6), x, exact.endog),
            exact.fit(disp=False),
        )
        assert_belief(
            belief(*result[:2]),
            (fitted.params.to_numpy(), fitted.cov_params().to_numpy()),
            1e-3,
            1e-3,
        )
    result = solve(
        ekf(likelihood=categorical()), lambda p, row: row @ p, jnp.zeros((6, 7)), x, party
    )
    assert_allclose(
        special.softmax(result.predictions, 1),
        sm.MNLogit(party, x).fit(disp=False).predict(),
        atol=1e-4,
    )


def test_a_physics_informed_network_with_fewer_rows_than_parameters():
    def field(p, t):
        return jnp.tanh(t * p["inner"] + p["shift"]) @ p["outer"] + p["level"]

    def model(p, row):  # -u'' = π² sin πt inside, and u = 0 on the boundary
        return jnp.where(row[1] > 0, field(p, row[0]), -jax.hessian(field, 1)(p, row[0]))

    inner, outer = jax.random.normal(jax.random.key(0), (2, 30))
    start = {"inner": inner, "shift": jnp.zeros(30), "outer": outer / 30**0.5, "level": 0.0}
    t, edge = np.r_[np.linspace(0, 1, 32), 0, 1], np.arange(34) >= 32
    result = solve(
        ekf(), model, start, np.column_stack([t, edge]), np.pi**2 * np.sin(np.pi * t) * ~edge
    )
    grid = jnp.linspace(0, 1, 200)
    assert_allclose(
        jax.vmap(field, (None, 0))(result.params, grid), np.sin(np.pi * grid), atol=1e-3
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"prior_var": 0.1}, {"penalty": lambda p: 5 * p @ p}],
    ids=["none", "prior", "penalty"],
)
def test_a_filter_goes_on_from_a_solution(options):
    (x, y), optimizer = regression(120, 3), kalman(**options)
    first = solve(optimizer, jnp.dot, jnp.zeros(3), x[:50], y[:50])
    resumed = by_fit(optimizer, x[50:], y[50:], start=first.params, state=first.state)
    assert_belief(belief(*resumed), belief(*by_fit(optimizer, x, y)))


def test_forgetting_fades_the_prior_as_it_does_in_the_filter():
    (x, y), ages = regression(40, 3), 0.9 ** np.arange(40)[::-1]
    result = solve(
        kalman(noise_var=1.0, prior_var=0.01, forgetting=0.9), jnp.dot, jnp.zeros(3), x, y
    )
    assert_belief(belief(*result[:2]), oracles.batch_posterior(x, y, 1, 0.01 / 0.9**40, ages))


def test_a_partial_form_gets_the_exact_mean_and_variances():
    x, y = regression(100, 3)
    mean, cov = oracles.batch_posterior(x + 1, y)
    got = belief(
        *solve(
            kalman(noise_var=1.0, prior_var=1.0, covariance=diagonal()),
            jnp.dot,
            jnp.zeros(3),
            x + 1,
            y,
        )[:2]
    )
    assert_belief(got, (mean, np.diag(np.diag(cov))))


def test_memory_holds_no_jacobian_of_all_the_rows():
    model = lambda p, t: jnp.tanh(t * p[:50]) @ p[50:]
    run = jax.jit(lambda t, y: solve(ekf(), model, jnp.linspace(0, 1, 100), t, y).params)
    rows = jax.ShapeDtypeStruct((1_000_000,), jnp.float32)
    assert run.lower(rows, rows).compile().memory_analysis().temp_size_in_bytes < 4e6 * 100 / 4


def logistic(x, y, run=fit, **settings):
    return run(ekf(likelihood=bernoulli()), jnp.dot, jnp.zeros(x.shape[1]), x, y, **settings)


def streamed(optimizer, model, start, x, y):
    batches = zip(np.array_split(x, 5), np.array_split(y, 5), strict=True)
    return fit_stream(optimizer, model, start, batches, batch_size=1, progress=False)


X = np.column_stack([np.ones(200), regression(200, 2)[0]])
DUMMIES = np.column_stack([np.ones(200), np.eye(3)[np.arange(200) % 3, 1:]])
T, Y, GROWTH, START = growth_curve()
WRONG = {
    "sorted-curve": (Status.NOT_CONVERGED, lambda run: run(ekf(), GROWTH, START, T, Y)),
    "too-few-rows": (
        Status.UNDETERMINED,
        lambda run: run(kalman(), jnp.dot, jnp.zeros(9), *regression(5, 9)),
    ),
    "separable": (Status.SEPARATED, lambda run: logistic(X, X.sum(1) > 0, run)),
    "a-category-never-succeeds": (
        Status.SEPARATED,
        lambda run: logistic(DUMMIES, (X[:, 1] > 0) & (np.arange(200) % 3 > 0), run),
    ),
    "broken-row": (
        Status.SKIPPED_ROWS,
        lambda run: run(kalman(), jnp.dot, jnp.zeros(3), np.where(X > 2, np.nan, X), X[:, 1]),
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_result_with_no_right_answer_is_flagged(name):
    flag, call = WRONG[name]
    assert jax.jit(lambda: call(fit).status)() == flag
    for run in [streamed] + [solve] * (flag != Status.NOT_CONVERGED):
        with pytest.warns(RuntimeWarning):
            assert call(run).status == flag


@pytest.mark.parametrize("offset", [6e4, 1e6], ids=["nearly-collinear", "taken-for-collinear"])
@pytest.mark.parametrize("run", [fit, solve])
def test_traced_data_that_is_too_much_for_float32_is_flagged(run, offset):
    status = jax.jit(lambda x, y: run(kalman(), jnp.dot, jnp.zeros(2), x, y).status)
    assert status(X[:, :2] + [0, offset], X[:, 1] + 0.1 * X[:, 2]) == Status.ILL_CONDITIONED


def test_a_solve_that_stops_short_or_cannot_tell_its_parameters_apart_is_flagged():
    with pytest.warns(RuntimeWarning, match="not converged"):
        assert solve(ekf(), GROWTH, START, T, Y, iterations=1).status == Status.NOT_CONVERGED
    with pytest.warns(RuntimeWarning, match="does not determine"):
        result = solve(ekf(), lambda p, t: p[0] * p[1] * t, jnp.ones(2), T, Y)
    assert np.all(np.isinf(posterior(result.state, result.params).std()))


def test_healthy_fits_raise_no_alarm():
    random = np.random.default_rng(0)
    t, x = random.uniform(0, 4, (64, 300)), random.normal(size=(64, 300, 3))
    y = 5 * np.exp(-t) * (1 + 0.1 * random.normal(size=t.shape))
    labels = x.sum(-1) - 2 + random.logistic(size=t.shape) > 0
    start = jnp.array([4.0, 0.8])
    curves = jax.vmap(lambda t, y: fit(ekf(), decay, start, t, y, epochs=3))(t, y)
    near = np.max(np.abs(curves.params / np.array([5, 1]) - 1), axis=1) < 0.1
    assert near.sum() > 55 and np.array_equal(curves.status == 0, near)
    assert not np.any(jax.vmap(lambda x, y: logistic(x, y).status)(x, labels))


@pytest.mark.parametrize(
    "option",
    [{"prior_cov": np.diag(START**2)}, {"penalty": lambda p: jnp.sum((p / START - 1) ** 2)}],
    ids=["prior_cov", "penalty"],
)
def test_convergence_is_checked_beside_a_prior_or_a_penalty(option):
    status = jax.jit(lambda t, y: fit(ekf(**option), GROWTH, START, t, y).status)
    assert status(T, Y) == Status.NOT_CONVERGED
    best = solve(ekf(), GROWTH, START, T, Y).params
    assert fit(ekf(**option), GROWTH, best, T, Y, key=jax.random.key(0), epochs=5).status == 0
