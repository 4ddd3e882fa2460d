"""The optax face of the filter."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter import digits
from ipmfilter.batch import solution
from ipmfilter.blocks import learn_batch
from ipmfilter.control import is_eager, only_if, saturating_add
from ipmfilter.float64 import in_float64, may_widen, promoted
from ipmfilter.frames import as_array, as_inputs
from ipmfilter.magnitudes import needs_float64
from ipmfilter.model.layout import Layout, PyTree, is_placeholder
from ipmfilter.model.linearise import Batch, Problem
from ipmfilter.optimizers.calls import BOTH_WAYS, passes_model, read_call
from ipmfilter.options import Options
from ipmfilter.parts import first_batch, loss, penalty, prior
from ipmfilter.parts.initial import initial_state, require_filter_state, resumed_state
from ipmfilter.plan import Plan, make_plan
from ipmfilter.sharding import sharing_sums
from ipmfilter.state import FilterState, with_schema
from ipmfilter.traces import detached

#: The keyword by which `fit` and `solve` reach a filter inside any wrappers.
REQUEST = "ipmfilter_request"


class Learn(NamedTuple):
    pass


class Solve(NamedTuple):
    iterations: int | None


class Finish(NamedTuple):
    is_due: Array | bool


class Describe(NamedTuple):
    outputs: tuple[int, ...]
    keys: list[Any]  # gets what the filter's own functions compute


class _Update:
    """`update` as an object, which shows `fit` its options even after a pytree was rebuilt."""

    def __init__(self, options: Options):
        self.options = options

    def __call__(
        self, updates: PyTree, state: FilterState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, FilterState]:
        options, request = self.options, extra.get(REQUEST)
        if params is None:
            raise ValueError(f"{options.name}() needs `params`. {BOTH_WAYS}")
        require_filter_state(state)
        if isinstance(request, Describe):
            request.keys.append(options.keyed(params, request.outputs).computes)
            return optax.tree.zeros_like(params), state
        updates = updates if request is None else None

        def wide(
            params: PyTree, state: FilterState, options: Options
        ) -> tuple[PyTree, FilterState]:
            step, new = _update(
                options, updates, digits.opened(state), params, _detached(extra), True
            )
            return step, digits.closed(new)

        if digits.is_wide(state):
            return in_float64(wide, params, state, options)
        if request is None and _widens(state, params, extra):
            with contextlib.suppress(TypeError):  # unless the model insists on float32
                return in_float64(wide, params, state, options)
        if request is not None:
            return _update(options, updates, state, params, extra, False)
        batch = extra.get("batch")
        with sharing_sums(batch.y if isinstance(batch, Batch) else extra.get("target"), params):
            return _update(options, updates, state, params, extra, False)


def _widens(state: FilterState, params: PyTree, extra: dict[str, Any]) -> bool:
    """Only in an eager call: a traced loop needs a state whose structure stays the same."""
    if not (passes_model(extra) and is_eager((state, params)) and may_widen(params)):
        return False
    if isinstance(batch := extra.get("batch"), Batch):
        x, y = as_inputs("x", batch.x), as_array("y", batch.y)
    else:
        x, y = None, as_array("target", extra.get("target"))
    return needs_float64(x, y.reshape(y.shape or 1)) and digits.can_be_widened(state)


def _detached(extra: dict[str, Any]) -> dict[str, Any]:
    if callable(predict_fn := extra.get("predict_fn")):
        extra = extra | {"predict_fn": detached(predict_fn)}
    if isinstance(batch := extra.get("batch"), Batch):
        extra = extra | {"batch": batch._replace(model=detached(batch.model))}
    return extra


def as_transformation(options: Options) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> FilterState:
        if is_placeholder(params):
            return FilterState._make(params if n == "mean" else 0 for n in FilterState._fields)
        return initial_state(options, params)

    return optax.GradientTransformationExtraArgs(init, _Update(options))


def options_of(optimizer: Any) -> Options | None:
    """None unless it is a bare filter."""
    return optimizer.update.options if isinstance(optimizer.update, _Update) else None


def _update(
    options: Options,
    grads: PyTree,
    state: FilterState,
    params: PyTree,
    extra: dict[str, Any],
    is_wide: bool,
) -> tuple[PyTree, FilterState]:
    layout = outer = Layout(params, state.mean)
    mean, given = layout.current(), layout.flatten(params)
    if state.sent is not None:  # after a diffuse start, an update can cancel all their digits
        own = jnp.where(given == state.sent, layout.flatten(layout.mean), mean)
        mean = jax.lax.stop_gradient(own) + (mean - jax.lax.stop_gradient(mean))
    if is_wide:
        layout = Layout(Layout(promoted(params), state.mean).params_at(mean), state.mean)
    room, request, value = state.predictions, extra.get(REQUEST), extra.get("value")
    state = resumed_state(options, state, layout)._replace(mean=mean, predictions=None)
    if not (passes_model(extra) or grads is None or value is None or jnp.ndim(value)):
        state, extra["value"] = loss.height(options, state, layout, value, grads)

    noise_shape = () if options.learns_noise else state.noise.variance.shape
    problem = read_call(
        options.name, grads, layout, extra, options.likelihood, options.jacobian, noise_shape
    )
    if problem.schema is not None:
        state = with_schema(state, problem.schema)
    if problem.predict is None and (options.iterations or 1) > 1:
        raise ValueError(
            "`iterations` relinearises the model, which a loss and its gradient cannot do. "
            "Pass predict_fn= and target=, or leave `iterations` out."
        )
    options = options.keyed(layout.params, (problem.data.target.shape[1], problem.classes))
    plan = make_plan(options, state.covariance, problem, layout)
    if isinstance(request, Solve):
        state, predictions, _ = solution.solve(
            options, plan, state, problem, layout, request.iterations
        )
    elif isinstance(request, Finish):
        state, predictions = finish(options, plan, state, layout, request.is_due), room
    else:
        state, predictions = learn(options, plan, state, problem, layout, state.steps)

    updates = outer.updates(state.mean - given)
    if state.sent is not None:
        state = state._replace(sent=outer.flatten(outer.params_at(given + outer.flatten(updates))))
    return updates, state._replace(
        mean=layout.unflatten(state.mean),
        steps=saturating_add(state.steps, int(not isinstance(request, Finish))),
        predictions=None if room is None else predictions,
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
