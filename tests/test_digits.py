"""Data keeps its digits: float64 answers wherever float32 cannot give them, and only there."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import statsmodels.api as sm
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ipmfilter
from ipmfilter import Batch, Status, ekf, fit, fit_stream, kalman, posterior, solve
from ipmfilter.loops.scan import FitResult

START = jnp.zeros(2)
K = np.arange(600.0)
NOISE = np.random.default_rng(0).normal(size=600)
SECONDS, LEVEL = 1.7e9 + K, 20 + 0.01 * K + 0.1 * NOISE
YEARS = np.random.default_rng(1).uniform(1990, 2020, 600)


def line(p, t):
    return p[0] + p[1] * t


def streamed(optimizer, model, start, x, y, pieces=6):
    batches = zip(np.array_split(x, pieces), np.array_split(y, pieces), strict=True)
    return fit_stream(optimizer, model, start, batches, progress=False)


def wrapped(optimizer, *problem):
    return fit(optax.chain(optimizer), *problem, batch_size=100)


def wave(p, t):
    return p[0] + p[1] * jnp.sin(2 * jnp.pi * (t % 60) / 60)


def assert_least_squares(result, model, x, y, design, column=1):
    """`design` is well conditioned, and shares that column's coefficient with the model."""
    peer, post = sm.OLS(y, design).fit(), posterior(result.state, result.params)
    assert result.params.dtype == np.float32 and result.status == 0
    assert_allclose(post.mean[column], peer.params[column], atol=0.02 * peer.bse[column], rtol=0)
    assert_allclose(post.std()[column], peer.bse[column], rtol=5e-3)
    guess, spread = post.predict(model, x[:9]), peer.get_prediction(design[:9]).se_mean
    assert_allclose((guess.mean - peer.fittedvalues[:9]) / spread, 0, atol=0.05)
    assert_allclose(guess.model_std, spread, rtol=5e-3)


def phase_problem(t):
    design = sm.add_constant(np.sin(2 * np.pi * (t % 60) / 60))
    return wave, t, design @ [1, 2] + 0.1 * NOISE, design


STEEP = 1e6 * (YEARS - 2005)
PROBLEMS = {
    "seconds": (line, SECONDS, LEVEL, sm.add_constant(K)),
    "offset-target": (line, K, 1e9 + LEVEL, sm.add_constant(K)),
    "precise-target": (line, YEARS - 2005, STEEP + 0.01 * NOISE, sm.add_constant(YEARS - 2005)),
    "integers": phase_problem(1_700_000_000_000 + 7919 * np.arange(600)),
    "years-of-seconds": phase_problem(1e9 + 1e7 * (YEARS - 1990)),
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("run", [fit, streamed, solve, wrapped])
def test_every_loop_gives_the_float64_answer(name, run):
    model, x, y, design = PROBLEMS[name]
    assert_least_squares(run(kalman(), model, START, x, y), model, x, y, design)


@pytest.mark.parametrize("bend", [0, 1], ids=["aliased", "flagged"])
@pytest.mark.parametrize(
    "optimizer", [kalman(), kalman(prior_var=1e24)], ids=["no-prior", "wide-prior"]
)
def test_conditioning_alone_is_a_cause(optimizer, bend):
    x, y = np.vander(YEARS, 4), bend * ((YEARS - 2005) / 15) ** 3 + 0.1 * NOISE
    result = fit(optimizer, jnp.dot, jnp.zeros(4), x, y)
    assert_least_squares(result, jnp.dot, x, y, np.vander(YEARS - 2005, 4), 0)


def test_a_stream_that_proves_too_much_for_float32_keeps_its_dummies_dependent():
    dummies = np.eye(3)[np.arange(600) % 3]
    x = np.column_stack([np.vander(YEARS - 1900, 6), dummies])
    x[:, :6] /= x[:, :6].max(0)
    y = np.sin(YEARS / 4) + dummies @ [1, 2, 3] + 0.1 * NOISE
    result = streamed(kalman(), jnp.dot, jnp.zeros(9), x, y, pieces=150)
    post, peer = posterior(result.state, result.params), sm.OLS(y, x[:, :-1]).fit()
    assert_allclose(post.std()[0], peer.bse[0], rtol=1e-3)
    assert np.all(np.isinf(post.std()[5:]))
    assert_allclose(post.predict(jnp.dot, x).mean, peer.fittedvalues, atol=1e-4)


@settings(max_examples=8)
@given(st.floats(0, 11), st.floats(0, 11), st.floats(-6, 6))
def test_offsets_and_units_change_nothing(input_digits, target_digits, unit):
    x, y = (10**input_digits + K) * 10**unit, 10**target_digits + LEVEL
    result = fit(kalman(), line, START, x, y)
    peer = sm.OLS(y - y[0], sm.add_constant(x - x[0])).fit()
    assert_allclose(result.params[1], peer.params[1], atol=0.3 * peer.bse[1], rtol=0)
    assert_allclose(posterior(result.state, result.params).std()[1], peer.bse[1], rtol=0.01)


def test_ordinary_data_stays_in_float32():
    x = np.column_stack([np.ones(600), np.eye(4)[np.arange(600) % 4], YEARS, 1e5 * NOISE[::-1]])
    for run in fit, streamed, functools.partial(streamed, pieces=300):
        state = run(kalman(), jnp.dot, jnp.zeros(7), x, LEVEL).state
        chex.assert_trees_all_equal_shapes_and_dtypes(state, kalman().init(jnp.zeros(7)))


def test_the_state_keeps_the_digits_through_update_epochs_and_checkpoints(tmp_path):
    optimizer = kalman()
    params, state, *_ = fit(optimizer, line, START, SECONDS[:200], LEVEL[:200])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", pickle.loads(pickle.dumps(state)))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="lost its `digits`"):
            posterior(checkpointer.restore(tmp_path / "state", optimizer.init(START)), params)
        state = ipmfilter.migrate(checkpointer.restore(tmp_path / "state"), optimizer, params)
    state = before = serialization.from_bytes(optimizer.init(START), serialization.to_bytes(state))
    later = Batch(line, SECONDS[200:400], LEVEL[200:400])
    step = jax.jit(lambda state, params: optimizer.update(None, state, params, batch=later))
    for _ in range(2):
        state, params = ipmfilter.next_epoch(state, params, since=before)
        updates, state = step(state, params)
        params = optax.apply_updates(params, updates)
    result = fit(optimizer, line, params, SECONDS[400:], LEVEL[400:], state=state)
    assert_least_squares(result, line, SECONDS, LEVEL, sm.add_constant(K))


def test_under_jit_vmap_and_grad():
    def evidence(noise_var, x):
        return fit(kalman(noise_var=noise_var), line, START, x, LEVEL).log_evidence

    slopes = lambda x: jax.jit(jax.vmap(jax.value_and_grad(lambda v: evidence(v, x))))
    variances = jnp.array([0.02, 0.05])
    assert_allclose(slopes(SECONDS)(variances), slopes(K)(variances), rtol=1e-3)


@pytest.mark.parametrize("run", [fit, solve])
def test_runs_side_by_side(run):
    def forecast(y):
        result = run(kalman(), line, START, SECONDS, y)
        return (
            posterior(result.state, result.params).predict(line, SECONDS[-1:]).mean[0]
            + result.status
        )

    ys = np.float32([LEVEL, 2 * LEVEL])
    expected = [np.polyval(np.polyfit(K, y, 1), K[-1]) for y in ys]
    assert_allclose(jax.vmap(jax.jit(forecast))(ys), expected, rtol=1e-5)
    swept = ipmfilter.sweep(
        lambda key, n: forecast(n * ys[0]), 1, {"n": [1.0, 2.0]}, progress=False
    )
    assert_allclose(swept["value"][:, 0], expected, rtol=1e-5)


def test_an_eager_update_takes_the_digits():
    updates, state = kalman().update(
        None, kalman().init(START), START, batch=Batch(line, SECONDS, LEVEL)
    )
    assert_least_squares(
        FitResult(updates, state, None, 0, 0), line, SECONDS, LEVEL, sm.add_constant(K)
    )


def test_regular_gaps_hide_nothing():
    for y in 1e9 + LEVEL, 1e6 * K + LEVEL:
        result = fit(kalman(), line, START, K, np.where(K % 50 < 49, np.nan, y))
        peer = sm.OLS(y[49::50], sm.add_constant(K[49::50])).fit()
        assert_allclose(posterior(result.state, result.params).std(), peer.bse, rtol=0.01)


@pytest.mark.parametrize("year", [1.7e9, 1e6])
def test_a_difference_of_two_times(year):
    begin = year * (1 + (YEARS - 1990) / 100)
    times = np.column_stack([begin, begin + K * year / 1.7e9])
    duration = lambda p, row: line(p, row[1] - row[0])
    result = fit(kalman(), duration, START, times, LEVEL)
    assert_least_squares(result, duration, times, LEVEL, sm.add_constant(np.diff(times)))


def test_grad_of_a_variance_inside_a_wrapper():
    evidence = lambda v, x: (
        fit(optax.chain(kalman(noise_var=v)), line, START, x, LEVEL, batch_size=600).log_evidence
    )
    assert_allclose(jax.grad(evidence)(0.02, SECONDS), jax.grad(evidence)(0.02, K), rtol=1e-3)


def test_keys_among_the_inputs_need_no_float64():
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(0), 600))
    model = lambda p, row: line(p, row[0]) * jax.random.bernoulli(row[1], 0.99)
    assert fit(kalman(), model, START, (K, keys), LEVEL).state.digits is None


def test_a_progress_bar_a_record_and_other_optimizers_get_the_digits_too():
    result = fit(kalman(), line, START, K, 1e9 + LEVEL, progress=True, record_every=300, epochs=2)
    assert_allclose(result.predictions[50:] - 1e9, LEVEL[50:], atol=0.5)
    assert_allclose(result.history[-1], result.params, rtol=1e-6)
    shifted = lambda p, t: line(p, (t - 1.7e9) / 600)
    adam = lambda model, x: fit(optax.adam(0.1), model, START, x, LEVEL)[:2]
    got, expected = adam(shifted, SECONDS), adam(line, K / 600)
    chex.assert_trees_all_equal_dtypes(got, expected)
    assert_allclose(got[0], expected[0], rtol=1e-4)


def test_a_float32_belief_predicts_at_large_times():
    _, t, y, _ = phase_problem(K)
    result = fit(kalman(), wave, START, t, y)
    post = posterior(result.state, result.params)
    assert_allclose(post.predict(wave, 1.8e9 + K).mean, post.predict(wave, K).mean, atol=1e-4)


@pytest.mark.parametrize("name", ["seconds", "offset-target"])
def test_digits_that_were_gone_before_the_call_are_flagged(name):
    _, x, y, _ = PROBLEMS[name]
    traced = jax.jit(lambda x, y: fit(kalman(), line, START, x, y).status)
    assert traced(x, y) & Status.ILL_CONDITIONED
    for run in fit, streamed, solve:
        with pytest.warns(RuntimeWarning, match="lost digits"):
            result = run(kalman(), line, START, np.float32(x), np.float32(y))
        assert result.status == Status.ILL_CONDITIONED


def test_a_model_that_insists_on_float32_is_flagged():
    def narrow(p, t):
        return jax.lax.fori_loop(0, 1, lambda _, total: total + line(p, t), jnp.float32(0))

    with pytest.warns(RuntimeWarning, match="lost digits"):
        assert fit(kalman(), narrow, START, SECONDS, LEVEL).status == Status.ILL_CONDITIONED


def test_a_curve_in_unix_seconds():
    decay = lambda p, t: p[0] * jnp.exp(-p[1] * (t - 1.7e9))
    y = 2 * np.exp(-K / 100) + 0.02 * NOISE
    expected = solve(ekf(), lambda p, k: p[0] * jnp.exp(-p[1] * k), jnp.array([1, 0.02]), K, y)
    got = solve(ekf(), decay, jnp.array([1, 0.02]), SECONDS, y)
    assert_allclose(got.params, expected.params, rtol=1e-4)


def test_a_numpy_array_in_the_model_serves_both_precisions():
    knots = np.array([1990.0, 2020.0])
    model = lambda p, t: jnp.interp(t, knots, p)
    y = 1e6 * (YEARS - 1990) + 0.01 * NOISE
    design = np.column_stack([2020 - YEARS, YEARS - 1990]) / 30
    assert_least_squares(fit(kalman(), model, START, YEARS, y), model, YEARS, y, design)
    assert jax.jit(model)(jnp.array([0.0, 30]), 2000.0) == pytest.approx(10)


@pytest.mark.parametrize(
    "options",
    [
        {"forgetting": 0.99, "outlier_threshold": 5},
        {"prior_var": 1e16, "process_var": 0.0},
        {"penalty": lambda p: p[1] ** 2},
    ],
    ids=["robust", "prior", "penalty"],
)
def test_a_jit_outside_x64_can_lower_every_part(options):
    slope = lambda x: jax.jit(lambda: fit(kalman(**options), line, START, x, LEVEL).params[1])()
    assert_allclose(slope(SECONDS), slope(K), rtol=0.05)
