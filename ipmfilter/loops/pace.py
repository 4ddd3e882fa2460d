"""Which fast path `fit` takes. The choice follows from static shapes and options."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from ipmfilter.blocks import block_size
from ipmfilter.kernels.roots import Deferred, Eager, Root, Unrolled
from ipmfilter.options import Options
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

_DEFERRED_FROM = 256
_OBSERVATIONS_A_REVIEW = 32
_UNROLLED_RUNS = 64
_UNROLLED_UP_TO = 8


class Pace(NamedTuple):
    """How rows are grouped.

    Attributes:
        step_rows: more than the batch size where that leaves the answer unchanged.
        open_root: how the root is held over a run of small steps, if not as a `Full`.
        steps_a_review: the length of such a run. After it, waiting reflections are applied, and
            wind-up and lock-outs are checked. `grad` stores one run at a time.
    """

    step_rows: int
    open_root: Callable[[Array], Root] | None = None
    steps_a_review: int = 1


def choose_pace(
    options: Options,
    plan: Plan,
    state: FilterState,
    batch_size: int,
    outputs: int,
    most_rows: int,
    runs: int,
) -> Pace:
    size, judges = len(state.mean), options.outlier_threshold is not None
    if options.drifts or not state.covariance.exact:
        return Pace(batch_size)
    if plan.exact:
        return Pace(min(block_size(options, state.covariance, size, outputs), most_rows))
    needs_matrix = options.penalty is not None or plan.iterations > 1 or plan.safeguards
    if needs_matrix or plan.affine or batch_size * outputs >= 8:
        return Pace(batch_size)

    most_steps = max(1, min(_OBSERVATIONS_A_REVIEW // outputs, options.fading_rows) // batch_size)
    total = -(-most_rows // batch_size)
    steps = -(-total // -(-total // most_steps))  # runs of equal length leave little padding
    needs_review = judges or options.forgetting is not None
    unrolls = runs >= _UNROLLED_RUNS and size <= _UNROLLED_UP_TO
    if unrolls and not needs_review:
        return Pace(batch_size, Unrolled.open)
    if steps < 2:
        return Pace(batch_size)
    if size >= _DEFERRED_FROM:
        waiting = functools.partial(Deferred.open, capacity=steps * batch_size * outputs)
        return Pace(batch_size, waiting, steps)
    return Pace(batch_size, Unrolled.open if unrolls else Eager, steps)
