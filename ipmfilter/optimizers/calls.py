"""The ways to call `update`, and what each wrong call is told."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipmfilter import sharding
from ipmfilter.checks import require
from ipmfilter.control import is_traced
from ipmfilter.frames import as_array, as_inputs, row_count, schema_of
from ipmfilter.magnitudes import without_wraparound
from ipmfilter.model import linearise
from ipmfilter.model.inputs import with_float_inputs
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Gaussian, Likelihood
from ipmfilter.model.linearise import Batch, Problem

BOTH_WAYS = (
    "Call update(None, state, params, predict_fn=f, target=y), "
    "or update(grads, state, params, value=loss)."
)
_OPTIONS = """noise_var prior_var prior_cov forgetting process_var outlier_threshold likelihood
covariance trainable penalty jacobian iterations"""


def refuse_unread(name: str, extra: dict[str, Any]) -> None:
    """Keywords of ours that this call would drop. Those of other transformations pass by."""
    for option in _OPTIONS.split():
        if extra.get(option) is not None:
            raise ValueError(
                f"`{option}` is an option of the optimizer, and `update` would ignore it. Pass it "
                "when you make the optimizer; to vary it by step, use optax.inject_hyperparams."
            )
    if extra.get("predict_fn") is None:
        for keyword in "weights", "target":
            if extra.get(keyword) is not None and (keyword == "weights" or passes_model(extra)):
                raise ValueError(
                    f"{name}() reads `{keyword}` only beside `predict_fn`. A Batch holds its own, "
                    "and a loss must be weighted before it is differentiated."
                )


def passes_model(extra: dict[str, Any]) -> bool:
    return extra.get("predict_fn") is not None or isinstance(extra.get("batch"), Batch)


def read_call(
    name: str,
    grads: PyTree,
    layout: Layout,
    extra: dict[str, Any],
    likelihood: Likelihood,
    mode: str = "auto",
    noise_shape: tuple[int, ...] = (),
) -> Problem:
    """The problem that a call of `update` poses."""
    refuse_unread(name, extra)
    predict_fn, target, batch = extra.get("predict_fn"), extra.get("target"), extra.get("batch")
    if not passes_model(extra):
        if target is not None and grads is None:
            raise ValueError(f"{name}() got `target` without `predict_fn`. {BOTH_WAYS}")
        return _read_loss(name, grads, extra.get("value"), layout, likelihood)
    if jax.tree.leaves(grads):
        raise ValueError(
            f"{name}() got gradients and a model to differentiate, so a clip or a weight decay "
            "applied to the gradients would be lost. Pass None for the gradients, or value=loss "
            "instead of the model. For weight decay give the filter a `penalty`; to bound its "
            "steps, put the clip after it."
        )
    if any(
        isinstance(node, optax.MaskedNode)
        for node in jax.tree.leaves(
            layout.params, is_leaf=lambda n: isinstance(n, optax.MaskedNode)
        )
    ):
        raise ValueError(
            "optax.partition and optax.masked hide leaves that the model needs. Freeze leaves "
            f"with {name}(trainable=...), or pass gradients and value=loss."
        )
    if isinstance(batch, Batch):
        if predict_fn is not None:
            raise ValueError("Pass `batch` or `predict_fn`, not both.")
        return _read_batch(batch, layout, likelihood, mode)
    if target is None or not callable(predict_fn):
        raise ValueError(f"`predict_fn` must be a function, and come with `target`. {BOTH_WAYS}")
    target = as_array("target", target)
    if not target.size:
        raise ValueError(f"`target` is empty: it has shape {target.shape}. Skip empty batches.")
    if target.ndim == 0 or (np.prod(noise_shape) > 1 and len(noise_shape) == target.ndim):
        target = target[None]
    weights = _checked_weights(sharding.whole(extra.get("weights")), sharding.whole(target))
    axes = sharding.row_axes(target, layout.params)
    target, weights = sharding.all_rows((target, weights), axes)

    def predict(params: PyTree) -> Any:
        output = predict_fn(params)
        return sharding.all_rows(jnp.atleast_1d(output) if axes else output, axes)

    weights = None if weights is None else jnp.asarray(weights, layout.dtype)
    return linearise.from_function(predict, target, weights, layout, likelihood, mode)


def _read_loss(
    name: str, grads: PyTree, value: Any, layout: Layout, likelihood: Likelihood
) -> Problem:
    if value is None or grads is None:
        raise ValueError(
            f"{name}() needs a model, or gradients with their loss. {BOTH_WAYS} In a loop that "
            "passes gradients alone, such as Flax's TrainState, use gradient_filter()."
        )
    if not isinstance(likelihood, Gaussian):
        raise ValueError("`likelihood` needs predict_fn= and target=. With value=, leave it out.")
    if jnp.ndim(value):
        raise ValueError(f"`value` must be one number, the loss; got shape {jnp.shape(value)}.")
    return linearise.from_loss(grads, value, layout)


def checked_batch(batch: Batch, params: PyTree, likelihood: Likelihood) -> Batch:
    """The batch as arrays that fit each other and the model."""
    x, y = sharding.whole((as_inputs("x", batch.x), as_array("y", batch.y)))
    count = row_count(x)
    if y.shape[:1] != (count,) or not y.size:
        raise ValueError(
            f"`x` has {count} rows and `y` has shape {y.shape}. Give one target a row, and at "
            "least one row."
        )
    weights = _checked_weights(sharding.whole(batch.weights), y)
    if type(likelihood).is_valid is not Likelihood.is_valid:
        row = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), x)
        output = jax.eval_shape(lambda: batch.model(params, row))
        linearise.check_targets(
            y, linearise.outputs_a_target(output, y.shape[1:], likelihood), likelihood
        )
    return batch._replace(x=x, y=y, weights=weights)


def _checked_weights(weights: Any, y: Any) -> Any:
    if weights is None:
        return None
    weights = needed = as_array("weights", weights)
    if weights.shape != y.shape[:1]:
        raise ValueError(f"`weights` must have shape ({len(y)},), one a row; got {weights.shape}.")
    if not is_traced((weights, y)):  # a weight may be missing along with its row's targets
        needed, no_target = np.asarray(weights, float), np.isnan(np.asarray(y, float))
        needed = needed[~(no_target.reshape(len(y), -1).all(axis=1) & np.isnan(needed))]
    require("weights", needed, lambda w: w >= 0, "finite and not negative")
    return weights


def _read_batch(batch: Batch, layout: Layout, likelihood: Likelihood, mode: str) -> Problem:
    model, checked = batch.model, checked_batch(batch, layout.params, likelihood)
    x, *others = sharding.all_rows(checked[1:], sharding.row_axes(checked[1:], layout.params))
    x = with_float_inputs(model, layout.params, without_wraparound(x))
    problem = linearise.from_batch(Batch(model, x, *others), layout, likelihood, mode)
    return dataclasses.replace(problem, schema=schema_of(batch.x, batch.y, x))
