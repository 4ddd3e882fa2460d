"""The optax face of the filter: the ways to call `update`, and what each wrong call is told."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ipmfilter.batch import solution
from ipmfilter.blocks import learn_batch
from ipmfilter.checks import as_array, as_inputs, require, row_count
from ipmfilter.control import is_traced, only_if, saturating_add
from ipmfilter.model import linearise
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Gaussian, Likelihood
from ipmfilter.model.linearise import Batch, Problem
from ipmfilter.options import Options
from ipmfilter.parts import dynamics, first_batch, loss, penalty, prior
from ipmfilter.parts.initial import initial_state
from ipmfilter.plan import Plan, make_plan
from ipmfilter.state import FilterState

_BOTH_WAYS = (
    "Call update(None, state, params, predict_fn=f, target=y), "
    "or update(grads, state, params, value=loss)."
)


#: The keyword by which `fit` and `solve` reach a filter inside any wrappers.
REQUEST = "ipmfilter_request"


class Solve(NamedTuple):
    iterations: int | None


class Finish(NamedTuple):
    is_due: Array | bool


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
        check_state(state)
        layout = Layout(params, state.mean)
        mean, given = layout.current(), layout.flatten(params)
        if state.sent is not None:  # after a diffuse start, an update can cancel all their digits
            own = jnp.where(given == state.sent, layout.flatten(state.mean), mean)
            mean = jax.lax.stop_gradient(own) + (mean - jax.lax.stop_gradient(mean))
        state, room = state._replace(mean=mean, predictions=None), state.predictions
        state = dynamics.follow(options, state, layout)
        value = extra.get("value")
        if (
            not passes_model(extra)
            and updates is not None
            and value is not None
            and not jnp.ndim(value)
        ):
            state, extra["value"] = loss.height(options, state, layout, value, updates)
        noise_shape = () if options.learns_noise else state.noise.variance.shape
        problem = read_call(
            options.name, updates, layout, extra, options.likelihood, options.jacobian, noise_shape
        )
        if problem.predict is None and (options.iterations or 1) > 1:
            raise ValueError(
                "`iterations` relinearises the model, which a loss and its gradient cannot do. "
                "Pass predict_fn= and target=, or leave `iterations` out."
            )
        plan, request = make_plan(options, state.covariance, problem, layout), extra.get(REQUEST)
        if isinstance(request, Solve):
            state, predictions, _ = solution.solve(
                options, plan, state, problem, layout, request.iterations
            )
        elif isinstance(request, Finish):
            state, predictions = finish(options, plan, state, layout, request.is_due), room
        else:
            state, predictions = learn(options, plan, state, problem, layout, state.steps)
        updates = layout.updates(state.mean - given)
        return updates, state._replace(
            mean=layout.unflatten(state.mean),
            sent=None if state.sent is None else given + layout.flatten(updates),
            steps=saturating_add(state.steps, int(not isinstance(request, Finish))),
            predictions=None if room is None else predictions,
        )

    transformation = Filter(init, update)
    transformation.options = options
    return transformation


def check_state(state: Any) -> None:
    if not isinstance(state, FilterState):
        raise TypeError(
            f"`state` must come from this optimizer; got a {type(state).__name__}. To open a "
            "checkpoint, of this version or an earlier one, use migrate(saved, optimizer, params)."
        )


def learn(
    options: Options, plan: Plan, state: FilterState, problem: Problem, layout: Layout, steps: Array
) -> tuple[FilterState, Array]:
    """One batch, for a state whose mean is flat. Also returns its predictions."""

    def filter_step(state: FilterState) -> tuple[FilterState, Array]:
        state = prior.enter(options, plan, state, layout)
        state, predictions = learn_batch(options, plan, state, problem, layout, steps)
        return prior.leave(plan, state), predictions

    if not may_solve(options, plan, state):
        return filter_step(state._replace(status=jnp.zeros_like(state.status)))
    solve = lambda state: solution.solve(options, plan, state, problem, layout)[::2]
    return first_batch.step(state, problem, filter_step, solve)


def may_solve(options: Options, plan: Plan, state: FilterState) -> bool:
    return state.first_batch is not None and not (plan.affine and options.is_gaussian)


def finish(
    options: Options, plan: Plan, state: FilterState, layout: Layout, is_due: Array | bool
) -> FilterState:
    """Brings the prior and the penalty up to date after a run's last row."""
    if not penalty.is_needed(options, plan):
        return state

    def refresh(state: FilterState) -> FilterState:
        state = prior.enter(options, plan, state, layout)
        return prior.leave(plan, penalty.refresh(options, plan, state, layout))

    return only_if(is_due & ~first_batch.is_solved(state), refresh, state)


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
    if target.ndim == 0 or (np.prod(noise_shape) > 1 and len(noise_shape) == target.ndim):
        target = target[None]
    weights = _checked_weights(extra.get("weights"), target)
    weights = None if weights is None else jnp.asarray(weights, layout.dtype)
    return linearise.from_function(predict_fn, target, weights, layout, likelihood, mode)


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
    weights = _checked_weights(batch.weights, y)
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
    batch = checked_batch(batch, layout.params, likelihood)
    batch = batch._replace(x=linearise.with_float_inputs(batch.model, layout.params, batch.x))
    return linearise.from_batch(batch, layout, likelihood, mode)
