"""The papers' identities, and each fast path against the printed recursion."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import ipmfilter
from ipmfilter import ekf, fit, ipm, kalman, sgd
from tests import oracles
from tests.support import (
    UNIT,
    assert_belief,
    belief,
    by_fit,
    by_update,
    every_way,
    regression,
    tanh_model,
)  # fmt: skip


@every_way
@pytest.mark.parametrize("preset", [kalman, ekf])
def test_a_linear_model_gives_the_batch_posterior(preset, drive, batch_size):
    x, y = regression(150, 5)
    got = belief(*drive(preset(noise_var=0.5, prior_var=3.0), x, y, batch_size))
    assert_belief(got, oracles.batch_posterior(x, y, 0.5, 3.0), 1e-3, 1e-4)


def test_kalman_with_v_frozen_at_identity_is_ipm():
    x, y = regression(6, 3)
    optimizer, theta = kalman(noise_var=0.3, prior_var=1.0), jnp.zeros(3)
    closed_form = np.zeros(3)
    for row, target in zip(x, y, strict=True):
        fresh = optimizer.init(theta)
        theta += optimizer.update(
            None, fresh, theta, predict_fn=lambda p, r=row: p @ r, target=target
        )[0]
        closed_form += row * (target - row @ closed_form) / (0.3 + row @ row)
    assert_allclose(by_fit(ipm(noise_var=0.3), x, y)[0], theta, atol=1e-5)
    assert_allclose(theta, closed_form, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "size", "scale"), [(2, 5, 1), (200, 5, 1), (60, 70, 1), (20, 70, 1000)]
)
def test_ipm_takes_one_joint_proximal_step_on_a_batch(rows, size, scale):
    x, y = regression(rows, size, scales=scale)
    assert_allclose(by_fit(ipm(), x, y, rows)[0], oracles.batch_posterior(x, y)[0], atol=1e-5)


@pytest.mark.parametrize(
    "optimizer", [ekf(**UNIT), ipm(iterations=1), sgd(0.1)], ids=["ekf", "ipm", "sgd"]
)
def test_the_value_form_equals_the_exact_form_on_one_squared_error(optimizer):
    x, y = regression(8, 3)
    theta = jnp.full(3, 0.1)
    state = optimizer.init(theta)
    for row, target in zip(x, y, strict=True):
        loss, grads = jax.value_and_grad(lambda p, r=row, t=target: (t - tanh_model(p, r)) ** 2)(
            theta
        )
        updates, state = optimizer.update(grads, state, theta, value=loss)
        theta += updates
    exact, _ = by_update(optimizer, x, y, model=tanh_model, start=jnp.full(3, 0.1))
    assert_allclose(theta, exact, atol=2e-5)


@pytest.mark.parametrize("size", [3, 40], ids=["lanes", "blocks"])
@pytest.mark.parametrize(
    "options", [{}, {"forgetting": 0.995}, {"outlier_threshold": 3.5}], ids=str
)
def test_kalman_returns_each_rows_prediction_and_the_evidence(size, options):
    x, y = regression(4999, size)
    y[7::50], y[300::170] = np.nan, 40.0
    result = fit(kalman(**UNIT, **options), jnp.dot, jnp.zeros(size), x, y)
    *expected, predictions, evidence = oracles.textbook(
        oracles.linear, np.zeros(size), x, y,
        forgetting=options.get("forgetting", 1.0),
        threshold=options.get("outlier_threshold", np.inf),
    )  # fmt: skip
    assert_belief(belief(result.params, result.state), expected)
    assert_allclose(result.predictions, predictions, atol=2e-3)
    assert_allclose(result.log_evidence, evidence, rtol=1e-4)


@pytest.mark.parametrize(
    ("size", "runs"),
    [(4, 0), (40, 0), (260, 0), (3, 64)],
    ids=["small", "eager", "deferred", "unrolled"],
)
@pytest.mark.parametrize("forgetting", [None, 0.999])
def test_ekf_follows_the_printed_recursion(size, runs, forgetting):
    x, y = regression(203, size)
    x, y = x / size**0.5, np.tanh(y / size**0.5)
    optimizer = ekf(noise_var=0.2, prior_var=0.5, forgetting=forgetting)
    run = lambda y: fit(optimizer, tanh_model, jnp.zeros(size), x, y)
    result = jax.tree.map(lambda a: a[5], jax.vmap(run)(np.tile(y, (runs, 1)))) if runs else run(y)
    *expected, predictions, evidence = oracles.textbook(
        oracles.tanh_of_linear, np.zeros(size), x, y, 0.2, 0.5, forgetting or 1.0
    )
    assert_belief(belief(result.params, result.state), expected, 1e-3, 1e-3)
    assert_allclose(result.predictions, predictions, atol=1e-4)
    assert_allclose(result.log_evidence, evidence, rtol=1e-4)


@pytest.mark.parametrize("mode", ["auto", "forward", "reverse"])
def test_vector_outputs_with_their_own_noise(mode):
    random = np.random.default_rng(0)
    x, y, noise = random.normal(size=(60, 3, 2)), random.normal(size=(60, 3)), np.array([0.1, 1, 4])
    optimizer = kalman(noise_var=noise, prior_var=2.0, jacobian=mode)
    result = fit(optimizer, lambda p, rows: rows @ p, jnp.zeros(2), x, y)
    upto = lambda n: oracles.batch_posterior(
        x[:n].reshape(-1, 2), y[:n].ravel(), np.tile(noise, n), 2.0
    )
    assert_belief(belief(result.params, result.state), upto(60), 1e-3)
    assert_allclose(result.predictions, [x[n] @ upto(n)[0] for n in range(60)], atol=1e-4)


@pytest.mark.parametrize("noise_var", [1e-3, 0.05, 10.0])
def test_the_inner_solver_finds_the_proximal_point_and_never_raises_its_cost(float64, noise_var):
    row, start = np.array([2.0, -1, 0.5]), np.array([1.0, -0.2, 0.3])
    cost = lambda u: (-0.4 - np.tanh(u @ row)) ** 2 / noise_var + np.sum((u - start) ** 2)

    def after(iterations):
        optimizer = ipm(noise_var=noise_var, iterations=iterations)
        call = {"predict_fn": lambda p: tanh_model(p, row), "target": -0.4}
        return start + np.asarray(optimizer.update(None, optimizer.init(start), start, **call)[0])

    costs = [cost(start)] + [cost(after(n)) for n in (2, 3, 5, 9, None)]
    assert np.all(np.diff(costs) <= 1e-12)
    # The optimum lies along the row, where the cost's slope is zero.
    value = lambda t: np.tanh((start + t * row) @ row)
    length = brentq(lambda t: (0.4 + value(t)) * (1 - value(t) ** 2) / noise_var + t, -0.7, 0)
    assert_allclose(after(None), start + length * row, atol=1e-7)


def test_iterating_counts_the_observation_once():
    row = np.array([[1.0, 0.5]])
    theta, state = by_fit(
        ekf(noise_var=0.1, prior_var=1.0, iterations=30), row, [0.8], model=tanh_model
    )
    slope = oracles.tanh_of_linear(np.asarray(theta), row[0])[1]
    assert_allclose(
        belief(theta, state)[1], np.linalg.inv(np.eye(2) + np.outer(slope, slope) / 0.1), atol=1e-5
    )


def test_sgd_is_the_papers_step_and_follows_a_schedule():
    x, y = regression(20, 3)
    expected = np.zeros(3)
    for step, (row, target) in enumerate(zip(x, y, strict=True)):
        expected += 0.2 / (1 + step) * row * (target - row @ expected)
    for drive in by_fit, by_update:
        assert_allclose(drive(sgd(lambda step: 0.2 / (1 + step)), x, y)[0], expected, atol=1e-5)
    assert_allclose(sgd(0.1).update(jnp.ones(2), sgd(0.1).init(jnp.ones(2)))[0], -0.1)


def test_the_filter_goes_on_from_projected_parameters():
    optimizer = optax.chain(kalman(**UNIT), optax.keep_params_nonnegative())
    theta, state = by_update(optimizer, [[1.0], [1.0]], [-4.0, 3.0])
    assert_allclose(theta, [1.0], atol=1e-6)  # from 0, not -2, with gain 1/3
    assert_allclose(ipmfilter.posterior(state, theta).std(), [3**-0.5], rtol=1e-6)


DIFFERENTIATED = {
    "kalman": lambda v: (kalman(noise_var=v, prior_var=2 * v, forgetting=1 - v / 50), jnp.dot),
    "least-squares": lambda v: (kalman(), jnp.dot),
    "ekf": lambda v: (ekf(noise_var=v, prior_var=0.5, process_var=v / 100), tanh_model),
    "deferred": lambda v: (ekf(noise_var=v, prior_var=0.01), tanh_model),
    "unrolled-solver": lambda v: (ekf(noise_var=v, prior_var=0.5, iterations=3), tanh_model),
    "implicit-solver": lambda v: (ipm(noise_var=4 * v), tanh_model),
}


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients_of_fit_match_finite_differences(float64, name):
    size = 260 if name == "deferred" else 2
    x, y = regression(80, size)

    def loss(shift):
        optimizer, model = DIFFERENTIATED[name](0.5 + shift[0])
        result = fit(
            optimizer,
            model,
            jnp.full(size, 0.2 / size) + shift[1],
            x + shift[2],
            np.tanh(y) * (1 + shift[3]),
        )
        return jnp.sum(result.params**2) + (name != "least-squares") * result.log_evidence / 80

    both = jax.jit(jax.value_and_grad(loss))
    differences = [(both(step)[0] - both(-step)[0]) / 2e-4 for step in 1e-4 * np.eye(4)]
    assert_allclose(both(np.zeros(4))[1], differences, rtol=2e-3, atol=2e-4)
