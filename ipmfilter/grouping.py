"""How many rows each kernel takes at once. It follows from the backend and from static shapes."""

from typing import Any, NamedTuple

from ipmfilter.backend import is_cpu
from ipmfilter.covariance.full import LANES_BEYOND, block_rows, uses_lanes
from ipmfilter.options import Options
from ipmfilter.parts import noise
from ipmfilter.plan import Plan

JACOBIAN_ENTRIES = 2**24  # the most that are held at once, unless one row has more
_BLOCKS_FROM, _PARTIAL_BLOCK = 8, 32  # in observations
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 1024  # likewise
_LONG = 2048  # rows


class Grouping(NamedTuple):
    """A block that its kernel cannot take is tried in blocks of the next size, and then by rows."""

    sizes: tuple[int, ...]
    by_rows: int = 1  # so few rows are taken in turn, with no try
    in_sum: bool = False  # the first size's kernel need not tell its rows apart
    chunk: int | None = None  # the rows that `precision.in_chunks` factors together, if it is used


def grouping(options: Options, plan: Plan, form: Any, outputs: int, count: int) -> Grouping:
    """For `count` rows of so many `outputs` each."""
    if options.drifts:
        return Grouping((1,))
    if not form.exact:
        return Grouping((max(1, min(_PARTIAL_BLOCK // outputs, options.fading_rows)),))
    dimension, few = sum(plan.sizes), max(1, (_BLOCKS_FROM - 1) // outputs)
    small = min(block_rows(dimension, outputs), options.fading_rows)
    has_lanes = uses_lanes(dimension, outputs)
    # Here a block's end is part of the method, so it is the same on every backend.
    if plan.safeguards or (options.forgetting is not None and not plan.exact):
        return Grouping((_LONG if has_lanes else small,), few)
    is_large = count * outputs >= noise.large_batch(dimension)
    if is_large and _sums_suffice(options, plan, outputs):
        return Grouping((count, small), few, in_sum=True)
    if not is_cpu():
        return _with_no_loop(options, dimension, outputs, small)._replace(by_rows=few)
    if not has_lanes:
        return Grouping((small,), few)
    if count <= LANES_BEYOND:
        return Grouping((_LONG,), few)
    return Grouping((_LONG, 32), 32)  # narrow rows are quick, and another kernel slow to compile


def _with_no_loop(options: Options, dimension: int, outputs: int, small: int) -> Grouping:
    observations = min(max(dimension, _SHORTEST_CHUNK), _LONGEST_CHUNK)
    chunk = longest = max(min(observations // outputs, options.fading_rows), small)
    if dimension <= 2 * _LONGEST_CHUNK:  # each chunk holds several matrices as large as V
        a_chunk = max(dimension, chunk * outputs) ** 2
        longest *= max(1, JACOBIAN_ENTRIES // a_chunk)
    larger = sorted({longest, min(longest, _LONG)}, reverse=True)
    return Grouping((*(size for size in larger if size > small), small), chunk=chunk)


def _sums_suffice(options: Options, plan: Plan, outputs: int) -> bool:
    """An exact filter predicts each row in its turn. A gate or a λ of its own tells it apart."""
    shares_noise = plan.noise != "running" or noise.slots_used(outputs) == 1
    return shares_noise and not plan.exact and options.outlier_threshold is None
