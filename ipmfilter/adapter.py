"""The optax face of the filter: the ways to call `update`, and what each wrong call is told."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ipmfilter import linearise
from ipmfilter.checks import as_array, as_inputs, require, row_count
from ipmfilter.control import is_traced, saturating_add
from ipmfilter.layout import Layout, PyTree
from ipmfilter.likelihoods import Gaussian, Likelihood
from ipmfilter.linearise import Batch, Data, Problem
from ipmfilter.options import Options
from ipmfilter.plan import make_plan
from ipmfilter.state import FilterState
from ipmfilter.step import initial_state, step

_BOTH_WAYS = (
    "Call update(None, state, params, predict_fn=f, target=y), "
    "or update(grads, state, params, value=loss)."
)


class Filter(optax.GradientTransformationExtraArgs):
    """An optax transformation that shows `fit` its options."""

    options: Options


def as_transformation(options: Options) -> Filter:
    def init(params: PyTree) -> FilterState:
        return initial_state(options, params)

    def update(
        updates: PyTree, state: FilterState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, FilterState]:
        if params is None:
            raise ValueError(f"{options.name}() needs `params`. {_BOTH_WAYS}")
        layout = Layout(params, state.mean)
        problem = read_call(
            options.name,
            updates,
            layout,
            extra,
            options.likelihood,
            options.jacobian,
            state.noise.variance.shape if not options.learns_noise else (),
        )
        if problem.predict is None and (options.iterations or 1) > 1:
            raise ValueError(
                "`iterations` relinearises the model, which a loss and its gradient cannot do. "
                "Pass predict_fn= and target=, or leave `iterations` out."
            )
        plan = make_plan(options, state, problem, layout)
        before = layout.current()
        state = step(options, plan, state._replace(mean=before), problem, layout, state.steps).state
        updates = layout.updates(state.mean - layout.flatten(params))
        return updates, state._replace(
            mean=layout.unflatten(state.mean), steps=saturating_add(state.steps, 1)
        )

    transformation = Filter(init, update)
    transformation.options = options
    return transformation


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
    """The problem that a call of `update` poses. Keywords for other transformations pass by."""
    predict_fn, target, batch = extra.get("predict_fn"), extra.get("target"), extra.get("batch")
    if not passes_model(extra):
        if target is not None and grads is None:
            raise ValueError(f"{name}() got `target` without `predict_fn`. {_BOTH_WAYS}")
        return _read_loss(name, grads, extra.get("value"), layout, likelihood)
    if jax.tree.leaves(grads):
        raise ValueError(
            f"{name}() got gradients and a model to differentiate, so a clip or a weight decay "
            "applied to the gradients would be lost. Pass None for the gradients and put such "
            "transformations after the filter, or pass value=loss instead of the model."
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
        raise ValueError(f"`predict_fn` must be a function, and come with `target`. {_BOTH_WAYS}")
    target = as_array("target", target)
    if not target.size:
        raise ValueError(f"`target` is empty: it has shape {target.shape}. Skip empty batches.")
    one_row = target.ndim == 0 or (math.prod(noise_shape) > 1 and len(noise_shape) == target.ndim)
    return linearise.from_function(predict_fn, target, one_row, layout, likelihood, mode)


def _read_loss(
    name: str, grads: PyTree, value: Any, layout: Layout, likelihood: Likelihood
) -> Problem:
    if value is None or grads is None:
        raise ValueError(
            f"{name}() needs a model, or gradients with their loss. {_BOTH_WAYS} In a loop that "
            "passes gradients alone, such as Flax's TrainState, use gradient_filter()."
        )
    if not isinstance(likelihood, Gaussian):
        raise ValueError("`likelihood` needs predict_fn= and target=. With value=, leave it out.")
    if jnp.ndim(value):
        raise ValueError(f"`value` must be one number, the loss; got shape {jnp.shape(value)}.")
    if not isinstance(value, jax.core.Tracer) and value < 0:
        raise ValueError(
            f"`value` is {value}, but its square root is the residual. Use a loss that is not "
            "negative."
        )
    return linearise.from_loss(grads, value, layout)


def checked_batch(batch: Batch, params: PyTree, likelihood: Likelihood) -> Batch:
    """The batch as arrays that fit each other and the model."""
    x, y = as_inputs("x", batch.x), as_array("y", batch.y)
    count = row_count(x)
    if y.shape[:1] != (count,) or not y.size:
        raise ValueError(
            f"`x` has {count} rows and `y` has shape {y.shape}. Give one target a row, and at "
            "least one row."
        )
    weights = None if batch.weights is None else as_array("weights", batch.weights)
    if weights is not None and weights.shape != (count,):
        raise ValueError(f"`weights` must have shape ({count},), one a row; got {weights.shape}.")
    require("weights", _needed(weights, y), lambda w: w >= 0, "finite and not negative")
    if type(likelihood).is_valid is not Likelihood.is_valid:
        row = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), x)
        output = jax.eval_shape(lambda: batch.model(params, row))
        linearise.check_targets(
            y, linearise.outputs_a_target(output, y.shape[1:], likelihood), likelihood
        )
    return batch._replace(x=x, y=y, weights=weights)


def _needed(weights: Any, y: Any) -> Any:
    """The weights without those that are missing along with their row's targets."""
    if weights is None or is_traced((weights, y)):
        return weights
    weights = np.asarray(weights, float)
    no_target = np.isnan(np.asarray(y, float)).reshape(len(y), -1).all(axis=1)
    return weights[~(no_target & np.isnan(weights))]


def batch_data(batch: Batch, dtype: Any) -> tuple[PyTree, Data]:
    """The inputs, made finite, and the rest of a checked batch."""
    inputs, finite = linearise.finite_rows(batch.x)
    target = jnp.asarray(batch.y, dtype).reshape(len(batch.y), -1)
    weights: Array | None = None if batch.weights is None else jnp.asarray(batch.weights, dtype)
    present = None if batch.present is None else jnp.asarray(batch.present, bool)
    return inputs, Data(target, weights, present, finite)


def _read_batch(batch: Batch, layout: Layout, likelihood: Likelihood, mode: str) -> Problem:
    batch = checked_batch(batch, layout.params, likelihood)
    batch = batch._replace(x=linearise.with_float_inputs(batch.model, layout.params, batch.x))
    inputs, data = batch_data(batch, layout.dtype)
    return linearise.from_rows(
        batch.model, inputs, data, batch.y.shape[1:], layout, likelihood, mode
    )
