"""Which fast path `fit` takes. The choice follows from static shapes and options."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from ipmfilter.backend import is_cpu
from ipmfilter.entrywise import scan as entrywise
from ipmfilter.grouping import grouping
from ipmfilter.kernels.roots import Deferred, Eager, Root, Unrolled
from ipmfilter.options import Options
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

_DEFERRED_FROM, _DEFERRED_ON_ACCELERATORS_FROM = 256, 2048  # where the root leaves the cache
_OBSERVATIONS_A_REVIEW = 32
_MANY_RUNS = 256
_UNROLLED_RUNS = 64
_UNROLLED_UP_TO = 8


class Pace(NamedTuple):
    """How rows are grouped.

    Attributes:
        step_rows: more than the batch size where that leaves the answer unchanged.
        open_root: how the root is held over a run of small steps, if not as a `Full`.
        steps_a_review: the length of such a run. After it, waiting reflections are applied, and
            wind-up and lock-outs are checked. `grad` stores one run at a time.
        in_one_kernel: the steps of all runs go to `entrywise.scan`.
    """

    step_rows: int
    open_root: Callable[[Array], Root] | None = None
    steps_a_review: int = 1
    in_one_kernel: bool = False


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
    # These parts factor matrices at times, which a thread of its own cannot.
    factors = options.drifts or judges or options.forgetting is not None or state.held is not None
    # A few long series of a linear model are quicker with no loop over rows.
    by_rows = runs >= min(most_rows // 32, _MANY_RUNS) if plan.exact else batch_size == 1
    if by_rows and runs > 1 and not factors and entrywise.is_suitable(size, state.mean.dtype):
        return Pace(1, in_one_kernel=True)
    if options.drifts or not state.covariance.exact:
        return Pace(batch_size)
    if plan.exact:
        sizes = grouping(options, plan, state.covariance, outputs, most_rows).sizes
        return Pace(_rows_a_step(sizes, most_rows, runs))
    needs_matrix = options.penalty is not None or plan.iterations > 1 or plan.safeguards
    if needs_matrix or plan.affine or batch_size * outputs >= 8:
        return Pace(batch_size)

    most_steps = max(1, min(_OBSERVATIONS_A_REVIEW // outputs, options.fading_rows) // batch_size)
    total = -(-most_rows // batch_size)
    steps = -(-total // -(-total // most_steps))  # runs of equal length leave little padding
    needs_review = judges or options.forgetting is not None
    unrolls = is_cpu() and runs >= _UNROLLED_RUNS and size <= _UNROLLED_UP_TO
    if unrolls and not needs_review:
        return Pace(batch_size, Unrolled.open)
    if steps < 2:
        return Pace(batch_size)
    if size >= (_DEFERRED_FROM if is_cpu() else _DEFERRED_ON_ACCELERATORS_FROM):
        waiting = functools.partial(Deferred.open, capacity=steps * batch_size * outputs)
        return Pace(batch_size, waiting, steps)
    return Pace(batch_size, Unrolled.open if unrolls else Eager, steps)


def _rows_a_step(sizes: tuple[int, ...], most_rows: int, runs: int) -> int:
    """Whole blocks of the second size, in steps that leave little padding."""
    if len(sizes) == 1 or is_cpu():
        return min(sizes[0], most_rows)
    longest = max(sizes[0] // runs, sizes[-1])  # side by side, the runs share the memory
    unit = next(size for size in sizes[1:] if size <= longest)
    steps = -(-most_rows // (longest // unit * unit))
    return min(-(-most_rows // (steps * unit)) * unit, most_rows)
