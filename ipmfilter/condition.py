"""Conditioning a covariance form on linear rows, with forgetting and drift between them."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import divide, rarely, root_or_zero
from ipmfilter.covariance.fixed import Fixed
from ipmfilter.covariance.full import Full, Streaming, block_rows, uses_lanes
from ipmfilter.covariance.rows import Absorb, Rows, Seen, in_chunks
from ipmfilter.prior import pin

# Observations a chunk, where no shortcut applies.
_CHUNK = 32


class Belief(NamedTuple):
    form: Any
    energy: Array | None


class Ceiling(NamedTuple):
    """How far forgetting may widen a variance, and what it is then cut to, over the prior's."""

    limit: float
    reset: float


def ceiling_for(exact: bool) -> Ceiling:
    # A linearisation is only trusted about as far as its prior.
    return Ceiling(1e6, 1e4) if exact else Ceiling(16.0, 1.0)


def condition(
    belief: Belief, rows: Rows, drift: Array | None, ceiling: Ceiling, fading_rows: int
) -> tuple[Belief, Array, Seen]:
    """Returns the new belief, the shift of the mean, and how each observation looked."""
    _, outputs, dimension = rows.jacobian.shape

    def settle(
        belief: Belief, rows: Rows, absorbed: tuple[Any, Array, Seen]
    ) -> tuple[Belief, Array, Seen]:
        form, shift, seen = absorbed
        if belief.energy is None:
            return Belief(form, None), shift, seen
        fade, ages = discounts(rows)
        gained = jnp.sum((seen.weight * ages)[..., None] * rows.jacobian**2, axis=(0, 1))
        belief = Belief(form, belief.energy * fade + gained)
        return belief if isinstance(form, Streaming) else stop_windup(belief, ceiling), shift, seen

    def carefully(belief: Belief, rows: Rows) -> tuple[Belief, Array, Seen]:
        form = belief.form
        if drift is not None and rows.drifts is not None:
            # Forgetting follows, and must not widen the drift.
            form = form.add_variance(drift * (rows.drifts[0] / rows.growth()[0]))
        return settle(belief, rows, form.absorb(rows))

    if isinstance(belief.form, Fixed):
        return carefully(belief, rows)
    if drift is not None:
        return in_chunks(carefully, 1)(belief, rows)
    absorb: Absorb[Belief] = in_chunks(carefully, max(1, min(_CHUNK // outputs, fading_rows)))
    if not isinstance(belief.form, Full) or rows.weight.size < 8:
        return absorb(belief, rows)

    def quickly(careful: Absorb[Belief], belief: Belief, rows: Rows) -> tuple[Belief, Array, Seen]:
        sound, finish = belief.form.shortcut(rows)

        def slowly() -> tuple[Belief, Array, Seen]:
            after, shift, seen = careful(belief, rows)
            if (
                rows.decay is None
                and uses_lanes(dimension, outputs)
                and len(rows.weight) > dimension
            ):
                form, shift = belief.form.absorb_by_qr(rows, seen.weight)
                after = after._replace(form=form)
            return after, shift, seen

        return rarely(~sound, slowly, lambda: settle(belief, rows, finish()))

    size = best_rows(dimension, outputs, fading_rows)
    return in_chunks(functools.partial(quickly, absorb), size)(belief, rows)


def best_rows(dimension: int, outputs: int, fading_rows: int) -> int:
    """How many rows a full covariance takes at once."""
    size = block_rows(dimension, outputs)
    return size if uses_lanes(dimension, outputs) else min(size, fading_rows)


def discounts(rows: Rows) -> tuple[Array | float, Array | float]:
    """What forgetting leaves of earlier data after these rows, and of each row, as (n, 1)."""
    if rows.decay is None:
        return 1.0, 1.0
    later = lax.associative_scan(jnp.add, rows.decay, reverse=True)
    return jnp.exp(-later[0]), jnp.exp(rows.decay - later)[:, None]


def stop_windup(belief: Belief, ceiling: Ceiling) -> Belief:
    """Bounds the variances that forgetting widens and no data narrows. The mean stays.

    Nothing happens below the ceiling, so excited directions follow exponential weighting
    exactly. A dead feature's variance is scaled back. Collinear features are observed at their
    current values, which narrows only the direction that the data does not see.
    """
    form, energy = belief
    assert energy is not None
    variances = form.variances()
    # The second term stops where rounding errors would pass for information.
    least_precision = 1 / ceiling.limit + 8 * jnp.finfo(energy.dtype).eps * energy
    excess = variances * least_precision
    wound_up = jnp.max(excess) > 1

    def unwind() -> Any:
        depth = ceiling.limit / ceiling.reset
        # Those close to the ceiling go along, so that this runs seldom.
        high = wound_up & (excess > depth**-0.5)
        dead = variances * energy < 1
        scaled = form.inflate(
            jnp.where(high & dead, divide(jnp.ones_like(excess), excess * depth), 1)
        )
        amplitude = root_or_zero(jnp.where(high & ~dead, least_precision * depth, 0))
        return pin(scaled, lax.stop_gradient(amplitude), jnp.zeros_like(energy))[0]

    return Belief(rarely(wound_up, unwind, lambda: form), energy)
