"""How many rows each kernel takes at once. It follows from the backend and from static shapes."""

from typing import Any, NamedTuple

from ipmfilter.backend import is_cpu
from ipmfilter.covariance.full import block_rows, uses_lanes
from ipmfilter.options import Options
from ipmfilter.parts import noise
from ipmfilter.plan import Plan

JACOBIAN_ENTRIES = 2**24  # the most that are held at once, unless one row has more
_PARTIAL_BLOCK, _SUMMED_FROM = 32, 48  # in observations
_LONG, _SHORT = 2048, 128  # in rows


class Grouping(NamedTuple):
    """A block that its kernel cannot take is tried in blocks of the next size, and then by rows."""

    sizes: tuple[int, ...]
    in_sum: bool = False  # the first size's kernel need not tell its rows apart


def grouping(options: Options, plan: Plan, form: Any, outputs: int, count: int) -> Grouping:
    """For `count` rows of so many `outputs` each."""
    dimension = sum(plan.sizes)
    if options.drifts:
        return Grouping((1,))
    if not form.exact:
        return Grouping((max(1, min(_PARTIAL_BLOCK // outputs, options.fading_rows)),))
    small = min(block_rows(dimension, outputs), options.fading_rows)
    is_narrow = uses_lanes(dimension, outputs)
    # Here a block's end is part of the method, so it is the same on every backend.
    if plan.safeguards or (options.forgetting is not None and not plan.exact):
        return Grouping((_LONG if is_narrow else small,))
    if _sums_suffice(options, plan, outputs) and count * outputs >= max(
        dimension / 2, _SUMMED_FROM
    ):
        return Grouping((count, small), in_sum=True)
    if is_cpu():
        return Grouping((_LONG, _SHORT) if is_narrow else (small,))
    longest = JACOBIAN_ENTRIES // (outputs * max(dimension, outputs, 32))
    larger = sorted({longest, min(longest, _LONG)}, reverse=True)
    return Grouping((*(size for size in larger if size > small), small))


def _sums_suffice(options: Options, plan: Plan, outputs: int) -> bool:
    """An exact filter predicts each row in its turn. A gate or a λ of its own tells it apart."""
    shares_noise = plan.noise != "running" or noise.slots_used(outputs) == 1
    return shares_noise and not plan.exact and options.outlier_threshold is None
