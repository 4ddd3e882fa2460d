"""Inputs that break other filters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import ipmfilter
from ipmfilter import ekf, fit, ipm, kalman, posterior
from tests import oracles
from tests.support import (
    TOY_COV,
    TOY_MEAN,
    TOY_X,
    TOY_Y,
    UNIT,
    assert_belief,
    belief,
    by_fit,
    by_update,
    every_way,
    regression,
    tanh_model,
)  # fmt: skip

pytestmark = pytest.mark.optimised

CLOSED_FORMS = {
    "cancellation": (1.0, 1e8, [[1.0], [1]], [1.0, 3], [2], [[0.5]]),
    "repeated-rows": (1.0, 1e8, [[1.0, 1], [1, 1], [1, -1]], [1.0, 3, 0], [1, 1], TOY_COV),
    "tiny-units": (1e-12, 1e-12, TOY_X, TOY_Y * 1e-6, TOY_MEAN * 1e-6, TOY_COV * 1e-12),
    "missing-target": (1.0, 1.0, TOY_X, [1, np.nan, 3], [1, 1], [[0.4, -0.2], [-0.2, 0.6]]),
}


@every_way
@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms(name, drive, batch_size):
    noise_var, prior_var, x, y, *expected = CLOSED_FORMS[name]
    got = belief(*drive(kalman(noise_var=noise_var, prior_var=prior_var), x, y, batch_size))
    assert_belief(got, [np.array(part) for part in expected], 1e-4, 1e-4)


@every_way
def test_a_quiet_spell_does_not_wind_up(drive, batch_size):
    x, y = (
        np.vstack([np.zeros((8000, 2)), np.tile(TOY_X, (100, 1))]),
        np.r_[np.zeros(8000), np.tile(TOY_Y, 100)],
    )
    assert_allclose(drive(kalman(**UNIT, forgetting=0.9), x, y, batch_size)[0], [1, 2], atol=1e-4)


@every_way
@pytest.mark.parametrize("size", [4, 20])
def test_forgetting_is_exponentially_weighted_least_squares(drive, batch_size, size):
    x, y = regression(3000, size)
    expected = oracles.batch_posterior(x, y, prior_var=np.inf, weights=0.9 ** np.arange(3000)[::-1])
    assert_belief(belief(*drive(kalman(**UNIT, forgetting=0.9), x, y, batch_size)), expected)


@pytest.mark.parametrize("options", [UNIT, {}], ids=["given", "defaults"])
@pytest.mark.parametrize("drive", [by_fit, by_update])
def test_dead_and_duplicated_features_stay_bounded_and_the_rest_is_tracked(options, drive):
    random, rows = np.random.default_rng(0), 200_000
    live, sleeper = random.normal(size=(2, rows))
    sleeper[:-300] = 0
    x = np.column_stack([live, live, np.ones(rows), sleeper, np.zeros(rows)])
    y = np.sin(np.arange(rows) / 5000) * live + 1 + 3 * sleeper + 0.1 * random.normal(size=rows)
    theta, _ = drive(kalman(**options, forgetting=0.95), x, y)
    recent = slice(-2000, None)
    mean, _ = oracles.batch_posterior(
        x[recent, 1:4], y[recent], prior_var=np.inf, weights=0.95 ** np.arange(2000)[::-1]
    )
    assert_allclose([theta[0] + theta[1], theta[2], theta[3]], mean, atol=5e-3)
    assert np.max(np.abs(theta)) < 100


@pytest.mark.filterwarnings("ignore:Skipped")
@every_way
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_broken_row_is_skipped_and_costs_no_other(drive, batch_size, bad):
    x, y = np.insert(TOY_X, 1, [bad, 1], axis=0), np.insert(TOY_Y, 1, 5)
    theta, state = drive(kalman(**UNIT), x, y, batch_size)
    assert_belief(belief(theta, state), (TOY_MEAN, TOY_COV), 1e-5, 1e-5)
    assert state.skipped == 1


def test_an_eager_fit_says_what_it_skipped():
    model = lambda p, x: p[0] * jnp.log(x[0] + p[1] ** 2)
    with pytest.warns(RuntimeWarning, match="Skipped 2 rows"):
        result = fit(
            ekf(**UNIT),
            model,
            jnp.ones(2),
            [[1.0], [-9], [np.nan], [2]],
            [1, 1, 1, 1],
            batch_size=4,
        )
    assert_allclose(
        result.params,
        by_fit(ekf(**UNIT), [[1.0], [2]], [1, 1], 2, model, jnp.ones(2))[0],
        rtol=1e-6,
    )


def test_one_bad_seed_spoils_no_other():
    x, y = regression(300, 3)
    starts = jnp.array([[0.0, 0, 0], [np.nan, 0, 0]])
    together = jax.vmap(lambda start: fit(kalman(**UNIT), jnp.dot, start, x, y))(starts)
    assert_allclose(together.params[0], oracles.batch_posterior(x, y)[0], atol=1e-5)
    assert together.skipped.tolist() == [0, 300]


def test_a_missing_output_costs_no_other_output():
    y = np.array([[1.0, np.nan], [3, 4]])
    theta, _ = by_fit(kalman(**UNIT), np.ones((2, 2)), y, model=jnp.multiply)
    assert_allclose(theta, [4 / 3, 2], rtol=1e-6)


@every_way
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_float32_statistics(drive, batch_size, dtype):
    start = {"narrow": jnp.zeros((), dtype), "wide": jnp.zeros(())}
    model = lambda p, x: p["narrow"] * x[0] + 0 * p["wide"]
    params, state = drive(
        kalman(**UNIT), np.ones((2000, 1)), np.repeat([1.0, 2], 1000), batch_size, model, start
    )
    assert (params["narrow"].dtype, params["wide"].dtype) == (dtype, jnp.float32)
    assert state.mean["narrow"].dtype == jnp.float32
    assert abs(float(params["narrow"]) - 1.5) < 0.01


@every_way
def test_a_frozen_leaf_takes_no_room(drive, batch_size):
    optimizer = kalman(**UNIT, trainable={"a": True, "b": False})
    model = lambda p, x: p["a"] * x[0] + p["b"] * x[1]
    params, state = drive(
        optimizer, TOY_X, TOY_Y, batch_size, model, {"a": jnp.zeros(()), "b": jnp.ones(())}
    )
    assert_allclose([params["a"], params["b"]], [1, 1], rtol=1e-6)
    assert state.covariance.root.shape == (1, 1)
    assert_allclose(posterior(state, params).covariance(), [[1 / 3, 0], [0, 0]], rtol=1e-6)


@every_way
@pytest.mark.parametrize("options", [UNIT, {}], ids=["given", "defaults"])
def test_an_outlier_loses_its_weight(drive, batch_size, options):
    theta, state = drive(
        kalman(**options, outlier_threshold=4),
        np.ones((101, 1)),
        np.r_[np.ones(100), 1e6],
        batch_size,
    )
    assert abs(theta[0] - 0.995) < 0.006
    assert state.outliers == 1


def test_a_long_history_does_not_lock_out_a_change_under_forgetting():
    x, y = regression(6000, 3, noise=0.01)
    x[:2000], y[:2000] = 0, 0
    y[5000:] *= -1
    with pytest.warns(RuntimeWarning, match="restarted"):
        theta, _ = by_fit(kalman(noise_var=1e-4, forgetting=0.99, outlier_threshold=4), x, y)
    assert_allclose(theta, np.linalg.lstsq(x[5000:], y[5000:])[0], atol=0.01)


def test_a_row_without_a_target_needs_no_weight():
    targets, weights = [1.0, np.nan, 3.0], [1.0, np.nan, 3.0]
    result = fit(kalman(), jnp.dot, 0.0, np.ones(3), targets, weights=weights)
    assert result.skipped == 0 and result.params == pytest.approx(2.5)


def test_a_negative_weight_is_refused_whatever_the_targets():
    weights = np.array([1.0, -1.0])
    run = lambda y: fit(kalman(), jnp.dot, 0.0, np.ones(2), y, weights=weights)
    for call in run, jax.jit(run):
        with pytest.raises(ValueError, match="weights"):
            call(np.array([1.0, np.nan]))


def test_an_outlier_in_the_first_row_does_not_lock_out_the_rest():
    x, y = regression(3000, 3)
    clean = oracles.batch_posterior(x, y)[0]
    y[0] = 1e5
    assert_allclose(by_fit(kalman(noise_var=1.0, outlier_threshold=4), x, y)[0], clean, atol=0.02)


@pytest.mark.parametrize("optimizer", [kalman(**UNIT), ekf(), ipm()], ids=["kalman", "ekf", "ipm"])
def test_flat_rows_change_nothing_and_keep_gradients_finite(optimizer):
    model = jnp.dot if optimizer.update.options.name == "kalman" else tanh_model
    run = lambda x, y: fit(optimizer, model, jnp.full(2, 0.5), x, y).params
    assert_allclose(run(np.zeros((3, 2)), TOY_Y), 0.5)
    x = np.vstack([np.zeros((2, 2)), TOY_X, [[np.nan, 0]]])
    grads = jax.jit(jax.grad(lambda x, y: run(x, y).sum(), (0, 1)))(
        x, np.array([0, 1, 0.1, np.nan, 0.3, 1])
    )
    assert all(np.isfinite(g).all() and np.any(g != 0) for g in grads)


@pytest.mark.parametrize("size", [3, 30, 300])
@pytest.mark.parametrize("drive", [by_fit, by_update])
def test_float32_is_right_on_correlated_features_in_raw_units(size, drive):
    scales = np.logspace(-2, 5, size)
    x, y = regression(2003, size, scales=scales)
    x = (x + 3 * scales).astype(np.float32).astype(float)
    got = belief(*drive(ekf(noise_var=1.0, prior_var=1e4), x, y))
    assert_belief(got, oracles.batch_posterior(x, y, 1.0, 1e4), 0.05, 0.01)


@pytest.mark.parametrize("drive", [by_fit, by_update])
def test_five_million_float32_rows_do_not_drift(drive):
    x, y = regression(5_000_000, 3, scales=np.array([0.01, 1, 1e5]))
    got = belief(*drive(kalman(noise_var=1.0, prior_var=1e4), x, y))
    assert_belief(got, oracles.batch_posterior(x, y, 1.0, 1e4), 0.5, 0.01)


def awkward_designs():
    t = np.linspace(0, 1, 400)
    return {
        "units": regression(400, 4, scales=np.array([1e-9, 1e-3, 1e4, 1e12]))[0],
        "sorted-cubic": np.vander(10 * t, 4),
        "bumps": np.exp(-(((t[:, None] - np.linspace(0, 1, 4)) / 0.1) ** 2)),
        "one-hot": np.eye(4)[(t * 3.99).astype(int)],
    }


@every_way
@pytest.mark.parametrize("name", awkward_designs())
def test_no_prior_gives_least_squares_and_its_standard_errors(name, drive, batch_size):
    x = awkward_designs()[name]
    scale = np.abs(x).max(0)
    y = x @ (50 / scale) + np.random.default_rng(1).normal(size=400)
    exact = sm.OLS(y, x / scale).fit()
    expected = exact.params / scale, exact.cov_params() / np.outer(scale, scale)
    assert_belief(belief(*drive(kalman(), x, y, batch_size)), expected, 0.02)


def test_a_dense_prior_and_row_weights():
    x, y = regression(90, 3)
    prior, weights = np.array([[2, 1, 0], [1, 2, 0.5], [0, 0.5, 0.3]]), np.arange(90) % 4
    cov = np.linalg.inv(np.linalg.inv(prior) + x.T @ (weights[:, None] * x) / 30)
    for epochs in 1, 3:
        got = belief(
            *by_fit(kalman(noise_var=30.0, prior_cov=prior), x, y, weights=weights, epochs=epochs)
        )
        assert_belief(got, (cov @ x.T @ (weights * y) / 30, cov), 1e-3, 1e-4)


@every_way
def test_process_var_matches_a_time_varying_regression(drive, batch_size):
    x, y = regression(200, 2)
    y[40:45], drift = np.nan, np.array([0.02, 0.0])
    model = sm.tsa.statespace.MLEModel(y, k_states=2)
    model["design"], model["obs_cov"], model["state_cov"] = x.T[None], [[0.7]], np.diag(drift)
    model["transition"] = model["selection"] = np.eye(2)
    model.initialize_known(np.zeros(2), np.diag(3 + drift))
    exact = model.ssm.filter()
    optimizer = kalman(noise_var=0.7, prior_var=3.0, process_var=drift)
    expected = exact.filtered_state[:, -1], exact.filtered_state_cov[..., -1]
    assert_belief(belief(*drive(optimizer, x, y, batch_size)), expected, 1e-3, 1e-3)
    assert_allclose(fit(optimizer, jnp.dot, jnp.zeros(2), x, y).log_evidence, exact.llf, rtol=1e-5)


def test_process_var_matches_the_local_level_model_of_the_nile():
    flow = sm.datasets.nile.load_pandas().data["volume"]
    model = sm.tsa.UnobservedComponents(flow, "local level", use_exact_diffuse=True)
    result = fit(kalman(noise_var=15099.0, process_var=1469.1), jnp.dot, 0.0, np.ones(100), flow)
    assert_allclose(
        result.predictions[1:], model.filter([15099.0, 1469.1]).forecasts[0, 1:], rtol=1e-5
    )


def test_memory_does_not_grow_with_the_rows():
    def temporary(rows):
        run = jax.jit(lambda x, y: fit(kalman(**UNIT), jnp.dot, jnp.zeros(200), x, y))
        shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, 200), (rows,)))
        return run.lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary(1_000_003) < 8e6 + 3 * 4 * 1_000_003


def test_memory_is_linear_in_a_rows_outputs():
    def temporary(optimizer, model, start, x, y):
        run = jax.jit(lambda x, y: fit(optimizer, model, start, x, y, batch_size=32).params)
        return run.lower(jnp.ones(x), jnp.ones(y)).compile().memory_analysis().temp_size_in_bytes

    classifier = ekf(likelihood=ipmfilter.categorical(), covariance=ipmfilter.diagonal())
    assert (
        temporary(classifier, lambda p, row: row @ p, jnp.zeros((100, 1000)), (64, 100), 64) < 2e9
    )
    assert temporary(kalman(), jnp.inner, jnp.zeros(3), (20, 20_000, 3), (20, 20_000)) < 1e8


def test_a_batch_too_large_to_hold_is_learned_in_pieces(monkeypatch):
    monkeypatch.setattr(ipmfilter.blocks, "JACOBIAN_ENTRIES", 40)
    x, y = regression(47, 5)
    optimizer, start = ekf(noise_var=2.0, prior_var=0.1), jnp.full(5, 0.1)
    slopes = x * (1 - np.tanh(x @ start) ** 2)[:, None]
    mean, cov = oracles.batch_posterior(slopes, y - np.tanh(x @ start), 2.0, 0.1)
    for drive in by_fit, by_update:
        got = jax.jit(lambda y, drive=drive: drive(optimizer, x, y, 47, tanh_model, start))(y)
        assert_belief(belief(*got), (start + mean, cov))


@pytest.mark.parametrize("size", [100, 300])
def test_grad_does_not_store_a_matrix_for_each_row(size):
    def evidence(noise_var, x, y):
        optimizer = ekf(noise_var=noise_var, prior_var=1.0)
        return fit(optimizer, tanh_model, jnp.zeros(size), x, y).log_evidence

    program = jax.jit(jax.grad(evidence)).lower(1.0, *regression(2000, size)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 200 * 4 * size**2


def test_matrix_products_ask_for_full_precision_on_accelerators():
    x, y = regression(100, 40)

    def run(x, y):
        result = fit(ekf(), tanh_model, jnp.zeros(40), x, y, batch_size=10, epochs=2)
        return posterior(result.state, result.params).predict(tanh_model, x)

    text = jax.jit(run).trace(x, y).lower(lowering_platforms=("tpu",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_covariance_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match=r"1,000,000 parameters takes 3,725.3 GiB.*low_rank"):
        ekf().init(jnp.zeros(1_000_000))
    with pytest.raises(ValueError, match="max_bytes"):
        ekf(covariance=ipmfilter.full(max_bytes=100)).init(jnp.zeros(6))


@pytest.mark.parametrize(("rows", "centres", "sharpness"), [(3000, 6, 2), (300, 25, 3)])
def test_features_that_grow_from_almost_nothing_between_blocks(rows, centres, sharpness):
    t = np.linspace(0, 10, rows)
    x = np.exp(-sharpness * (t[:, None] - np.linspace(0, 10, centres)) ** 2)
    y = np.sin(t) + 0.1 * np.random.default_rng(0).normal(size=rows)
    exact = sm.OLS(y, x).fit()
    assert_belief(belief(*by_fit(kalman(), x, y)), (exact.params, exact.cov_params()), 0.05)


def test_weights_that_span_many_decades():
    x, y = regression(300, 3)
    weights = np.exp(-0.5 * (x[:, 1] / 0.3) ** 2)
    exact = sm.WLS(y, x, weights).fit()
    got = belief(*by_fit(kalman(), x, y, weights=weights))
    assert_belief(got, (exact.params, exact.cov_params()), 0.02, 0.01)
