"""The compiled loop behind `fit`: epochs of segments of steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter.control import recomputed
from ipmfilter.loops.diagnosis import status_of
from ipmfilter.loops.filter_learner import FilterLearner
from ipmfilter.loops.learner import Learner, Report
from ipmfilter.loops.optax_learner import OptaxLearner
from ipmfilter.loops.rounding import Doubts, doubts, status_of_rounding
from ipmfilter.model.inputs import with_float_inputs
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Packed
from ipmfilter.model.linearise import Batch, Model
from ipmfilter.options import Options
from ipmfilter.parts.initial import initial_state
from ipmfilter.state import filter_states

# Only a segment's rows are gathered at once, and `grad` stores only a segment's steps.
_SEGMENT_ROWS = 1024


class FitResult(NamedTuple):
    """What `fit` returns.

    Attributes:
        params: the learned parameters.
        state: the optimizer's state, for `posterior` or to resume.
        predictions: the model's output for each row, made before the row was first learned.
            In the order of `y`, even when shuffled; with `draws`, in the order drawn.
        log_evidence: the sum of those predictions' log densities. NaN without a filter.
        skipped: how many rows of the first epoch were not finite, or had no valid target.
        history: what `record` returned every `record_every` steps, stacked; or None.
        status: `Status` flags, 0 when all is well.
    """

    params: PyTree
    state: PyTree
    predictions: Any
    log_evidence: Any
    skipped: Any
    history: PyTree = None
    status: Any = 0


@dataclasses.dataclass(frozen=True)
class Loop:
    """The settings that shape the compiled program."""

    optimizer: Any  # once keyed, None for a bare filter, which travels as its options
    model: Model
    batch_size: int
    runs: int = 1  # side by side, under `vmap`
    epochs: int = 1
    draws: int | None = None
    record: Callable[[PyTree, PyTree], PyTree] | None = None
    record_every: int | None = None


def visiting_order(
    key: Array | None, epoch: Array | int, count: int, draws: int | None
) -> Array | None:
    if key is None:
        return None
    key = jax.random.fold_in(key, epoch)
    return (
        jax.random.permutation(key, count)
        if draws is None
        else jax.random.randint(key, (draws,), 0, count, jnp.int32)
    )


@functools.partial(jax.jit, static_argnames="loop")
def run(
    loop: Loop,
    options: Options | None,
    packed: Packed,
    params: PyTree,
    state: PyTree,
    arrays: tuple[PyTree, Array, Array | None],
    probed: Array | None,
    key: Array | None = None,
    filled: Array | None = None,
    final: Array | bool = True,
) -> tuple[FitResult, Doubts]:
    """`arrays` is (x, y, weights). Only their first `filled` rows count, if that is given."""
    x, y, weights = arrays
    data = Batch(loop.model, with_float_inputs(loop.model, params, x), y, weights)
    fields = {"x": data.x, "y": y, "weights": weights}
    visits = loop.draws or len(y)
    learner = _learner(loop, options, packed, params, state, data, visits)
    earlier = state

    # A segment ends where a record is due, so it may end with padding.
    group = learner.step_rows * learner.step_multiple
    if loop.record_every is None:
        groups = -(-visits // group)
        segments = -(-groups // max(1, _SEGMENT_ROWS // group))
        stride = -(-groups // segments) * group
    else:
        stride = min(loop.record_every * loop.batch_size, visits)
    segments, length = -(-visits // stride), -(-stride // group) * group
    padded = filled is not None or segments * length > visits

    def take(order: Array | None, start: Array, leaf: Array) -> Array:
        if order is not None or length > stride:
            indices = jnp.minimum(start + jnp.arange(length), visits - 1)
            return leaf.at[indices if order is None else order[indices]].get(
                mode="promise_in_bounds"
            )
        last = (segments - 1) * stride
        tail = jnp.concatenate([leaf[last:], lax.broadcast(leaf[-1], (last + length - visits,))])
        return (
            tail
            if segments == 1
            else jnp.where(start == last, tail, lax.dynamic_slice_in_dim(leaf, start, length))
        )

    def epoch(carry: Any, number: Array) -> tuple[Any, tuple[Report, PyTree]]:
        order = visiting_order(key, number, len(y), loop.draws)

        @recomputed
        def segment(carry: Any, start: Array) -> tuple[Any, tuple[Report, PyTree]]:
            places = start + jnp.arange(length)
            end = jnp.minimum(start + stride, visits if filled is None else filled)
            rows = data._replace(**jax.tree.map(functools.partial(take, order, start), fields))
            carry, report = learner.segment(
                carry, rows._replace(present=places < end if padded else None)
            )
            report = report._replace(predictions=report.predictions.reshape(length, -1)[:stride])
            return carry, (report, loop.record and loop.record(*learner.view(carry)))

        report: Report
        history: PyTree
        carry, (report, history) = lax.scan(segment, carry, jnp.arange(segments) * stride)
        predictions = report.predictions.reshape(segments * stride, -1)[:visits]
        if order is not None and loop.draws is None:
            predictions = (
                jnp.zeros_like(predictions).at[order].set(predictions, unique_indices=True)
            )
        report = Report(predictions, jnp.sum(report.log_evidence), jnp.sum(report.skipped))
        return carry, (report, history)

    if loop.epochs == 1:
        carry, (report, history) = epoch(learner.carry, jnp.int32(0))
    else:
        carry, report, history = _several_epochs(epoch, learner, loop.epochs)

    params, state = learner.view(learner.finish(carry, final))
    predictions = shaped(report.predictions, y, packed)
    whole = data if earlier is None and loop.draws is None else None
    status = status_of(params, state, earlier, whole, report.skipped)
    evidence = report.log_evidence if filter_states(state) else None
    result = FitResult(params, state, predictions, evidence, report.skipped, history, status)
    return judged(loop, result, arrays, probed)


def judged(
    loop: Loop, result: FitResult, arrays: Any, probed: Array | None
) -> tuple[FitResult, Doubts]:
    """Adds what rounding has done to the status. Doubts are sought in the `probed` rows, if any."""
    result = result._replace(status=result.status | status_of_rounding(*result[:2], *arrays[:2]))
    if probed is None:
        return result, Doubts()
    return result, doubts(*result[:2], Batch(loop.model, *arrays), probed, result.status)


def shaped(predictions: Array, y: Array, packed: Packed) -> Array:
    return predictions.reshape(len(predictions), *y.shape[1:], *[-1] * packed.unpack().has_classes)


def _learner(
    loop: Loop,
    options: Options | None,
    packed: Packed,
    params: PyTree,
    state: PyTree,
    data: Batch,
    visits: int,
) -> Learner:
    resumed, batch_size = state is not None, min(loop.batch_size, visits)
    if options is None:
        state = state if resumed else loop.optimizer.value.init(params)
        return OptaxLearner(
            loop.optimizer.value, params, state, data, batch_size, packed.unpack(), resumed=resumed
        )
    state = state if resumed else initial_state(options, params)
    most_rows = min(visits, (loop.record_every or visits) * batch_size)
    revisits = resumed or loop.epochs > 1
    return FilterLearner(
        options,
        params,
        state,
        data,
        batch_size,
        most_rows,
        resumed=resumed,
        revisits=revisits,
        runs=loop.runs,
    )


def _several_epochs(epoch: Any, learner: Learner, epochs: int) -> tuple[Any, Report, PyTree]:
    """Keeps the first epoch's report, and every epoch's history."""

    def advance(before: tuple[Any, Report], number: Array) -> tuple[tuple[Any, Report], PyTree]:
        carry, first = before
        carry = lax.cond(number > 0, learner.next_epoch, lambda same: same, carry)
        carry, (report, history) = epoch(carry, number)
        return (carry, optax.tree.where(number == 0, report, first)), history

    epoch = jax.jit(epoch)  # traced once, for its shapes and for the loop
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(epoch, learner.carry, jnp.int32(0))[1][0])
    (carry, report), history = lax.scan(
        advance, (learner.carry, blank), jnp.arange(epochs, dtype=jnp.int32)
    )
    return carry, report, jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), history)
