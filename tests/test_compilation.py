"""Compiled programs are keyed on what functions compute: never stale, and seldom compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ipmfilter
from ipmfilter import ekf, fit, fit_stream, kalman, posterior, solve
from tests.support import compilations, regression

X, Y = regression(40, 2)
START = jnp.zeros(2)


def ridge_solution(alpha=0.0, x=X):
    return np.linalg.solve(x.T @ x + alpha * np.eye(2), x.T @ Y)


def by_update(optimizer, model, start, x, y):
    batch = ipmfilter.Batch(model, x, y)
    return optimizer.update(None, optimizer.init(start), start, batch=batch)


@pytest.mark.parametrize(
    ("run", "wrap"),
    [(fit, lambda o: o), (fit, optax.chain), (solve, lambda o: o), (by_update, lambda o: o)],
    ids=["fit", "wrapped", "solve", "update"],
)
def test_a_model_or_a_penalty_that_reads_a_changed_variable(run, wrap):
    alpha, scales = 1.0, np.ones(2)
    model = lambda p, row: (scales * row) @ p
    optimizer = wrap(kalman(noise_var=1.0, penalty=lambda p: alpha / 2 * p @ p))
    for alpha, scales[1] in (1.0, 1), (50.0, 1), (50.0, 3):
        expected = ridge_solution(alpha, X * scales)
        assert_allclose(run(optimizer, model, START, X, Y)[0], expected, rtol=1e-3)


def test_a_schedule_a_record_and_a_prediction_that_read_one():
    level = 1.0
    optimizer = kalman(noise_var=lambda _: level, prior_var=1.0)
    descent = optax.sgd(lambda _: 1 / level)
    record, model = lambda params, _: level * params, lambda p, row: level * row @ p
    for level in 10.0, 40.0:
        result = fit(optimizer, jnp.dot, START, X, Y, record_every=40, record=record)
        assert_allclose(result.history[0], level * ridge_solution(level), rtol=1e-4)
        guess = posterior(result.state, result.params).predict(model, X).mean
        assert_allclose(guess, level * X @ result.params, atol=1e-4)
        step = fit(descent, jnp.dot, START, X, Y, batch_size=40).params
        assert_allclose(step, 2 * Y @ X / 40 / level, rtol=1e-4)


def test_a_likelihood_or_a_derivative_rule_that_reads_one():
    class Normal(ipmfilter.Likelihood):
        def log_prob(self, output, target):
            return -((output - target) ** 2) / level / 2

    @jax.custom_jvp
    def scaled(z):
        return z

    scaled.defjvp(lambda primals, tangents: (primals[0], level * tangents[0]))
    optimizer, model = ekf(likelihood=Normal(), prior_var=1.0), lambda p, row: scaled(row @ p)
    for level in 1.0, 20.0:
        assert_allclose(fit(optimizer, jnp.dot, START, X, Y).params, ridge_solution(level), 1e-3)
        step = fit(optax.sgd(1.0), model, START, X, Y, batch_size=40).params
        assert_allclose(step, 2 * level * Y @ X / 40, rtol=1e-4)


def test_inline_lambdas_compile_once():
    def work():
        optimizer = ekf(penalty=lambda p: p @ p)
        result = fit(optimizer, lambda p, row: jax.nn.elu(row @ p), START, X, Y, epochs=3)
        posterior(result.state, result.params).predict(lambda p, row: row @ p, X)
        fit(
            optax.adam(0.1),
            lambda p, row: row @ p,
            START,
            X,
            Y,
            record_every=9,
            record=lambda p, _: p[0],
        )

    with compilations() as first:
        work()
    with compilations() as again:
        work()
    assert first and not again


def test_growing_batches_compile_logarithmically():
    x, y = regression(32 * 33 // 2, 2)
    cuts = np.cumsum(np.arange(1, 32))
    batches = zip(np.split(x, cuts), np.split(y, cuts), strict=True)
    with compilations() as names:
        result = fit_stream(kalman(noise_var=1.0, prior_var=1e4), jnp.dot, START, batches)
    assert names.count("jit(run)") == 6
    assert_allclose(result.params, np.linalg.lstsq(x, y)[0], atol=1e-4)


def test_random_keys_may_be_closed_over_or_come_with_the_rows():
    key, x = jax.random.key(0), jnp.linspace(1, 2, 20)
    keys, gain = jax.random.split(key, 20), jax.random.uniform(key)

    def slope(model, x, y):
        return jax.jit(lambda y: ipmfilter.fit(ipmfilter.kalman(), model, 0.0, x, y).params)(y)

    closed = lambda p, row: p * row * jax.random.uniform(key)
    np.testing.assert_allclose(slope(closed, x, 3 * gain * x), 3, rtol=1e-5)
    drawn, y = lambda p, key: p * jax.random.normal(key), 3 * jax.vmap(jax.random.normal)(keys)
    np.testing.assert_allclose(slope(drawn, keys, y), 3, rtol=1e-5)
    np.testing.assert_allclose(
        ipmfilter.fit(ipmfilter.kalman(), drawn, 0.0, keys, y).params, 3, rtol=1e-5
    )
