"""Wrong calls name their cause and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import ipmfilter
from ipmfilter import ekf, fit, kalman
from tests.support import TOY_X, TOY_Y, tanh_model

THETA = jnp.zeros(2)
EXACT = {"predict_fn": lambda p: TOY_X @ p, "target": TOY_Y}


def update(optimizer, grads=None, params=THETA, **extra):
    return optimizer.update(grads, optimizer.init(THETA), params, **extra)


def toy_fit(optimizer=None, model=jnp.dot, x=TOY_X, y=TOY_Y, **settings):
    return fit(optimizer or kalman(), model, THETA, x, y, **settings)


def masked():
    params = {"a": THETA, "b": THETA}
    optimizer = optax.masked(ekf(), {"a": True, "b": False})
    optimizer.update({"a": None, "b": None}, optimizer.init(params), params, **EXACT)


WRONG = {
    "noise_var.*positive": lambda: ekf(noise_var=0.0),
    "prior_var.*not negative": lambda: ekf(prior_var={"a": -1.0}),
    r"forgetting.*\(0, 1\]": lambda: ekf(forgetting=1.1),
    "iterations.*whole number": lambda: ekf(iterations=0),
    "static_args": lambda: jax.jit(lambda n: ekf(iterations=n))(3),
    "not both": lambda: ekf(prior_var=1.0, prior_cov=np.eye(2)),
    "positive definite": lambda: ekf(prior_cov=[[1, 2], [2, 1]]),
    "prior_cov.*2 trainable": lambda: ekf(prior_cov=np.eye(3)).init(THETA),
    "prior_var.*prefix": lambda: ekf(prior_var={"a": 1.0}).init(THETA),
    "covariance.*parentheses": lambda: ekf(covariance=ipmfilter.diagonal),
    "likelihood.*parentheses": lambda: ekf(likelihood="poisson"),
    "Gaussian likelihood only": lambda: ekf(likelihood=ipmfilter.poisson(), noise_var=1.0),
    r"params\['w'\] is int32": lambda: ekf().init({"w": jnp.array([0, 0])}),
    "nothing to learn": lambda: ekf(trainable=False).init(THETA),
    r"Use ekf\(\)": lambda: toy_fit(model=tanh_model),
    "weight decay": lambda: update(ekf(), THETA, **EXACT),
    "gradient_filter": lambda: update(ekf(), THETA),
    "needs `params`": lambda: update(ekf(), params=None, **EXACT),
    "come with `target`": lambda: update(ekf(), predict_fn=jnp.sum),
    "rare class": lambda: ekf(likelihood=ipmfilter.bernoulli(), outlier_threshold=4),
    "use migrate": lambda: kalman().update(None, {"mean": THETA}, THETA, **EXACT),
    "needs a filter": lambda: ipmfilter.solve(optax.adam(0.1), jnp.dot, THETA, TOY_X, TOY_Y),
    "no batch answer": lambda: ipmfilter.solve(
        kalman(process_var=1.0), jnp.dot, THETA, TOY_X, TOY_Y
    ),
    "elapsed.*not negative": lambda: ipmfilter.posterior(*toy_fit()[1::-1]).predict(
        jnp.dot, TOY_X, elapsed=-1
    ),
    "relinearises": lambda: update(ekf(iterations=3), THETA, value=1.0),
    "state was made for": lambda: update(ekf(), params=jnp.zeros(3), **EXACT),
    r"\(3, 2\).*\(3,\)": lambda: update(ekf(), predict_fn=lambda p: TOY_X * p[None], target=TOY_Y),
    "trainable=": masked,
    "noise_var.*weights": lambda: toy_fit(kalman(noise_var=np.ones(3))),
    "3 rows.*shape \\(2,\\)": lambda: toy_fit(y=TOY_Y[:2]),
    "Encode text": lambda: toy_fit(x=pd.DataFrame({"a": ["u", "v", "w"], "b": [1, 2, 3]})),
    "weights.*not negative": lambda: toy_fit(weights=[1, -1, 1]),
    r"jax.random.key\(3\)": lambda: toy_fit(key=3),
    "pass a `key`": lambda: toy_fit(draws=5),
    "map labels of -1": lambda: toy_fit(ekf(likelihood=ipmfilter.bernoulli()), y=[1, -1, 1]),
    "no posterior": lambda: ipmfilter.posterior(optax.adam(0.1).init(THETA), THETA),
    "held no rows": lambda: ipmfilter.fit_stream(kalman(), jnp.dot, THETA, [], progress=False),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_call_says_what_to_do(message):
    with pytest.raises((ValueError, TypeError), match=message):
        WRONG[message]()


OTHER_OPTIONS = {
    "noise_var": 1.0,
    "prior_var": 1.0,
    "prior_cov": np.eye(2),
    "forgetting": 0.9,
    "process_var": 0.1,
    "outlier_threshold": 4,
    "likelihood": ipmfilter.poisson(),
    "covariance": ipmfilter.diagonal(),
    "trainable": [True, False],
    "penalty": lambda p: p[0] ** 2,
}


@pytest.mark.parametrize("name", OTHER_OPTIONS)
def test_an_option_that_would_be_dropped_is_named(name):
    option, params = {name: OTHER_OPTIONS[name]}, [jnp.zeros(()), jnp.zeros(())]
    batch = ipmfilter.Batch(lambda p, t: p[0] + p[1] * t, np.arange(3.0), np.ones(3))
    for first, second in (ekf(), ekf(**option)), (ekf(**option), ekf()):
        with pytest.raises(ValueError, match=f"another `{name}`"):
            second.update(None, first.init(params), params, batch=batch)
        with pytest.raises(ValueError, match=f"another `{name}`"):
            fit(second, batch.model, params, batch.x, batch.y, state=first.init(params))
    with pytest.raises(ValueError, match=f"`{name}` is an option of the optimizer"):
        ekf().update(None, ekf().init(params), params, batch=batch, **option)


@pytest.mark.parametrize("optimizer", [ekf(), ipmfilter.sgd(0.1), ipmfilter.gradient_filter()])
def test_weights_beside_a_loss_are_refused(optimizer):
    with pytest.raises(ValueError, match="`weights` only beside `predict_fn`"):
        optimizer.update(1.0, optimizer.init(1.0), 1.0, value=1.0, weights=np.ones(3))
