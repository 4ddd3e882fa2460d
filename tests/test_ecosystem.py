"""With the real optax, Flax, Equinox and Orbax."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import ipmfilter
from ipmfilter import ekf, fit, gradient_filter, kalman, posterior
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
    tanh_model,
)

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(512, 2)).astype(np.float32)
Y = np.sin(X[:, :1]) * X[:, 1:]
BATCHES = list(zip(np.split(X, 32), np.split(Y, 32), strict=True))
LINEN = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(1)])


def error(predictions):
    return float(np.sqrt(np.mean((predictions - Y) ** 2)) / Y.std())


def test_gradient_filter_replaces_adam_in_a_train_state():
    @jax.jit
    def step(state, x, y):
        loss = lambda p: jnp.mean((state.apply_fn(p, x) - y) ** 2)
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    state = TrainState.create(apply_fn=LINEN.apply, params=LINEN.init(KEY, X), tx=gradient_filter())
    for x, y in BATCHES * 30:
        state = step(state, x, y)
    assert error(LINEN.apply(state.params, X)) < 0.1


def test_fit_takes_a_linen_model():
    result = fit(ekf(), LINEN.apply, LINEN.init(KEY, X), X, Y, batch_size=16, epochs=5)
    assert error(posterior(result.state, result.params).predict(LINEN.apply, X).mean) < 0.1


@pytest.mark.parametrize("form", ["gradients", "value", "exact"])
def test_nnx(form):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag the newest JAX
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 1, rngs=rngs))
    optimizer = nnx.Optimizer(
        model, gradient_filter() if form == "gradients" else ekf(), wrt=nnx.Param
    )

    @nnx.jit
    def step(model, optimizer, x, y):
        if form == "exact":
            graph = nnx.graphdef(model)
            optimizer.update(model, None, predict_fn=lambda p: nnx.merge(graph, p)(x), target=y)
        else:
            loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(x) - y) ** 2))(model)
            optimizer.update(model, grads, value=loss)

    for x, y in BATCHES * (4 if form == "exact" else 25):
        step(model, optimizer, x, y)
    assert error(model(X)) < 0.2


def test_equinox():
    params, rest = eqx.partition(eqx.nn.MLP(2, 1, 16, 1, jnp.tanh, key=KEY), eqx.is_inexact_array)
    model = lambda p, row: eqx.combine(p, rest)(row)
    result = fit(
        ekf(covariance=ipmfilter.block_diagonal()), model, params, X, Y, batch_size=16, epochs=8
    )
    assert error(posterior(result.state, result.params).predict(model, X).mean) < 0.15


@pytest.mark.parametrize(
    "optimizer",
    [
        kalman(**UNIT),
        kalman(),
        ekf(likelihood=ipmfilter.poisson(), covariance=ipmfilter.low_rank(1)),
        gradient_filter(),
    ],
    ids=["kalman", "defaults", "poisson", "gradients"],
)
def test_a_checkpoint_resumes_to_the_same_bits(optimizer, tmp_path):
    saved = dict(zip(("params", "state"), by_fit(optimizer, TOY_X[:2], TOY_Y[:2]), strict=True))
    blank = {"params": jnp.zeros(2), "state": optimizer.init(jnp.zeros(2))}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", blank)
    finish = lambda c: by_fit(optimizer, TOY_X[2:], TOY_Y[2:], start=c["params"], state=c["state"])
    chex.assert_trees_all_equal(finish(restored), finish(saved))
    chex.assert_trees_all_equal(
        serialization.from_bytes(blank, serialization.to_bytes(saved)), saved
    )


@every_way
def test_injected_hyperparameters(drive, batch_size):
    optimizer = optax.inject_hyperparams(kalman)(**UNIT, forgetting=1.0, process_var=0.0)
    assert_belief(
        belief(*drive(optimizer, TOY_X, TOY_Y, batch_size)), (TOY_MEAN, TOY_COV), 1e-4, 1e-4
    )


def test_a_keyword_for_another_member_of_the_chain_passes_by():
    scaled = optax.GradientTransformationExtraArgs(
        optax.init_empty_state,
        lambda updates, state, params, *, factor, **_: (updates * factor, state),
    )
    optimizer, theta = optax.chain(kalman(**UNIT), scaled), jnp.zeros(2)
    call = {"predict_fn": lambda p: TOY_X @ p, "target": TOY_Y, "factor": 2.0, "batch": "foreign"}
    assert_allclose(
        optimizer.update(None, optimizer.init(theta), theta, **call)[0], 2 * TOY_MEAN, rtol=1e-5
    )


WRAPPERS = {
    "partition": lambda o: optax.partition(
        {"own": o, "other": optax.sgd(0.1)}, {"a": "own", "b": "other"}
    ),
    "masked": lambda o: optax.chain(
        optax.masked(o, {"a": True, "b": False}),
        optax.masked(optax.sgd(0.1), {"a": False, "b": True}),
    ),
    "multi_steps": lambda o: optax.MultiSteps(o, 2),
    "if_finite": lambda o: optax.apply_if_finite(o, 3),
    "clipped": lambda o: optax.chain(optax.clip_by_global_norm(100.0), o),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "inner", [gradient_filter(), ekf(noise_var=0.01, prior_var=1.0)], ids=["gradients", "value"]
)
def test_the_gradient_forms_inside_wrappers(wrapper, inner):
    optimizer, params = WRAPPERS[wrapper](inner), {"a": jnp.zeros(2), "b": jnp.zeros(())}
    loss = lambda p: jnp.mean((X @ p["a"] + p["b"] - (X @ jnp.array([1.0, -2]) + 0.5)) ** 2)

    def step(carry, _):
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0], value=value)
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), length=600)
    assert loss(params) < 1e-2


def test_a_donated_covariance_is_updated_in_place():
    optimizer, theta = ekf(**UNIT), jnp.zeros(600)

    def step(theta, state, x, y):
        updates, state = optimizer.update(
            None, state, theta, predict_fn=lambda p: tanh_model(p, x), target=y
        )
        return theta + updates, state

    donating = jax.jit(step, donate_argnums=(0, 1))
    memory = (
        donating.lower(theta, optimizer.init(theta), jnp.ones(600), 1.0).compile().memory_analysis()
    )
    assert memory.alias_size_in_bytes >= 4 * 600**2 > 10 * memory.temp_size_in_bytes
    new, _ = donating(theta, optimizer.init(theta), jnp.ones(600), 1.0)
    assert_allclose(
        new, by_update(optimizer, np.ones((1, 600)), [1.0], model=tanh_model)[0], rtol=1e-5
    )


def test_posterior_and_next_epoch_take_the_state_of_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer, graph = (
        nnx.Optimizer(model, kalman(noise_var=1.0), wrt=nnx.Param),
        nnx.graphdef(model),
    )
    apply = lambda p, x: nnx.merge(graph, p)(x)
    for _ in range(2):
        optimizer.opt_state, params = ipmfilter.next_epoch(optimizer.opt_state, nnx.state(model))
        nnx.update(model, params)
        optimizer.update(model, None, predict_fn=lambda p: apply(p, X[:50]), target=Y[:50])
    design = np.column_stack([np.ones(50), X[:50]])
    post = posterior(optimizer.opt_state, nnx.state(model))
    assert_allclose(post.covariance(), np.linalg.inv(design.T @ design), atol=1e-5)
    fitted = design @ np.linalg.lstsq(design, Y[:50])[0]
    assert_allclose(post.predict(apply, X[:50]).mean, fitted, atol=1e-4)


def test_a_filter_passes_through_filter_jit_and_apply_if_finite():
    run = lambda optimizer: by_fit(optimizer, TOY_X, TOY_Y)
    for got in eqx.filter_jit(run)(kalman(**UNIT)), run(optax.apply_if_finite(kalman(**UNIT), 3)):
        assert_belief(belief(*got), (TOY_MEAN, TOY_COV), 1e-4, 1e-4)


def test_multi_steps_gets_the_loss_and_refuses_a_filters_rows():
    run = lambda optimizer, **more: by_fit(optimizer, X, X[:, 0], **more)[0]
    assert_allclose(
        run(optax.MultiSteps(optax.polyak_sgd(), 1)), run(optax.polyak_sgd()), atol=1e-6
    )
    with pytest.raises(ValueError, match="larger `batch_size`"):
        run(optax.MultiSteps(kalman(), 2))


def test_tree_map_params_finds_the_states_copy_of_the_parameters():
    params = {"a": -jnp.ones(2)}
    for optimizer in ekf(), gradient_filter(), ipmfilter.sgd(0.1):
        state = optimizer.init(params)
        expected = state._replace(mean={"a": jnp.ones(2)}) if hasattr(state, "mean") else state
        chex.assert_trees_all_equal(optax.tree_map_params(optimizer, abs, state), expected)


def test_injected_forgetting_beside_bfloat16_parameters():
    params, make = jnp.zeros(2, jnp.bfloat16), optax.inject_hyperparams
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        make(kalman)(forgetting=0.999).init(params)
    optimizer = make(kalman, hyperparam_dtype=jnp.float32)(forgetting=0.999)
    state = by_fit(optimizer, TOY_X, TOY_Y + [0, 0, 1], start=params)[1]
    assert_allclose(state.inner_state.prior.faded, 0.999**3, rtol=1e-6)


def ode_decay(p, t):
    return odeint(lambda z, _, rate: -rate * z, p[0], jnp.array([0, t]), p[1])[1]


@jax.custom_vjp
def own_exp(z):
    return jnp.exp(z)


own_exp.defvjp(lambda z: (own_exp(z),) * 2, lambda value, slope: (value * slope,))


def looped_decay(p, t):
    step = lambda carry: (carry[0] + 1, carry[1] * jnp.exp(-p[1] * t / 3))
    return jax.lax.while_loop(lambda carry: carry[0] < 3, step, (0, p[0]))[1]


@pytest.mark.parametrize(
    ("model", "jacobian"),
    [
        (ode_decay, "auto"),
        (lambda p, t: p[0] * own_exp(-p[1] * t), "auto"),
        (looped_decay, "forward"),
    ],
    ids=["ode", "custom_vjp", "while_loop"],
)
def test_models_that_have_one_mode_of_derivative(model, jacobian):
    t = np.linspace(0.1, 4, 16, dtype=np.float32)
    y = 3 * np.exp(-0.7 * t) + 0.01 * X[:16, 0]

    def results(model):
        curve = ipmfilter.solve(ekf(jacobian=jacobian), model, jnp.ones(2), t, y)
        optimizer, call = (
            ipmfilter.ipm(jacobian=jacobian),
            lambda p: jax.vmap(model, (None, 0))(p, t),
        )
        step = optimizer.update(
            None, optimizer.init(jnp.ones(2)), jnp.ones(2), predict_fn=call, target=y
        )
        return curve.params, posterior(curve.state, curve.params).predict(model, t).std, step[0]

    expected = results(lambda p, t: p[0] * jnp.exp(-p[1] * t))
    chex.assert_trees_all_close(jax.jit(lambda: results(model))(), expected, rtol=3e-3)


def test_the_advice_on_weight_decay_gives_ridge_regression():
    x, y, decay = X[:64], X[:64] @ np.ones(2), 0.5
    ridge = np.linalg.solve(x.T @ x / 64 + decay / 2 * np.eye(2), x.T @ y / 64)
    penalty = lambda p: 64 * decay / 4 * optax.tree.norm(p, squared=True)
    assert_allclose(by_fit(ekf(noise_var=1.0, penalty=penalty), x, y)[0], ridge, rtol=1e-3)
    before = optax.chain(optax.add_decayed_weights(decay), gradient_filter())
    assert_allclose(by_fit(before, x, y, 64, epochs=300)[0], ridge, rtol=1e-2)
