"""The measurement update when there is no prior: an exact diffuse start (Koopman 1997).

A parameter is *free* while the rows so far cannot tell it from the others. Its row of the root
then holds a direction n of infinite variance, with 1 in its own place and 0 for the other free
parameters, and its mean stays where it began. The other rows are a root of V's finite part.

An observation with hᵀn ≠ 0 is fitted exactly, and makes one such row finite. Any other gets the
usual update, which also corrects n as it would a mean, so that n's rounding errors do not grow.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ipmfilter.control import divide, matvec, rarely, root_or_zero, squared_norm
from ipmfilter.kernels.gram import subtract_product
from ipmfilter.kernels.observations import Attempt, Innovations, Observations
from ipmfilter.kernels.reflection import reflect
from ipmfilter.kernels.roots import Eager

# Past this hᵀVh / λ, an update cancels so many digits that it is refined. Each round gains a
# float's worth of them.
_REFINED_FROM, _REFINEMENTS = 1e7, 3


class Belief(NamedTuple):
    root: Array
    free: Array  # (d,)
    norms: Array  # (d,): of the weighted design's columns
    ignored: Array  # (2, d): Σ s e and Σ s² of each direction, over the s = hᵀn taken for rounding
    mean: Array


def tolerance(like: Array) -> float:
    """Below this share of the terms that cancel in it, hᵀn is taken for rounding error."""
    return float(jnp.finfo(like.dtype).eps) * (122 + 2 * math.sqrt(like.shape[-1]))


def rounding_level(root: Array, sizes: Array) -> Array:
    """The error to expect in each row's product with a vector whose entries have these sizes."""
    root, sizes = lax.stop_gradient((root, sizes))
    own = jnp.where(sizes > 0, sizes, 1)  # keeps the squares in range
    terms = jnp.sum((root * sizes[None] * (1 / own)[:, None]) ** 2, axis=1)
    return tolerance(root) * own * jnp.sqrt(terms) + float(jnp.finfo(root.dtype).tiny) ** 0.8


def excess(root: Array, free: Array, norms: Array, rows: Array, whitened: Array) -> Array:
    """|hᵀn| over its rounding error, for each row h and each direction n. Above 1 it is real.

    n is off by the rounding errors of the rows that it was found from. They reach hᵀn in
    proportion to √hᵀVh, as their noise reaches the prediction.
    """
    leverage = root_or_zero(squared_norm(jnp.where(free[None], 0, whitened)))
    level = leverage[:, None] * rounding_level(root, norms)[None] + tolerance(root) * jnp.abs(rows)
    return lax.stop_gradient(jnp.where(free[None], divide(jnp.abs(whitened), level), 0))


def observe(belief: Belief, one: Observations) -> tuple[Belief, Innovations]:
    """Conditions on one observation, whose residual is measured from a mean of zero."""
    root, free, norms, ignored, mean = belief
    h, target = one.jacobian[0], one.residual[0]
    whitened, amplitude = matvec(root, h), root_or_zero(one.weight[0])
    error = target - jnp.sum(h * mean)
    finite = jnp.where(free, 0, whitened)
    # A feature can grow so much in one row that hᵀVh would overflow.
    largest = float(jnp.finfo(root.dtype).max) ** 0.45
    cut = largest / jnp.maximum(jnp.max(jnp.abs(finite)) * jnp.maximum(amplitude, 1), largest)
    finite, variance = finite * cut, squared_norm(finite * cut)
    weight = one.kept_weight(error * cut, variance)[0]
    places = jnp.arange(len(h))

    def usual() -> tuple[Array, Array, Array, Array]:
        (turned,), gain, _ = reflect(Eager(root), finite, weight)
        return turned, free, mean + gain * (error * cut), jnp.zeros_like(error)

    def general() -> tuple[Array, Array, Array, Array]:
        sizes = amplitude * (jnp.abs(h) + jnp.sqrt(variance) / cut * norms)
        ratio = jnp.where(free, amplitude * jnp.abs(whitened) / rounding_level(root, sizes), 0)
        # Rounding must not choose among equals, or kernels would free different parameters.
        chosen = jnp.argmax(ratio >= 0.9 * jnp.max(ratio))
        opens = jnp.max(ratio) > 1
        lead = jnp.where(opens, whitened[chosen], 1)
        (turned,), gain, pivot = reflect(Eager(root), finite, jnp.where(opens, 0, weight))
        gain = jnp.where(opens, root[chosen] / lead, gain * cut)
        turned -= jnp.outer(jnp.where(free | opens, whitened, 0), gain)
        is_pivot = places == jnp.where(opens, chosen, pivot)
        fitted = gain / jnp.where(opens, amplitude, 1)
        turned = jnp.where((opens & is_pivot)[:, None], fitted[None], turned)

        def refine(_: Any, last: tuple[Array, Array]) -> tuple[Array, Array]:
            """Now no row but the pivot sees h, and the mean fits the target."""
            along = jnp.where(cancels, gain, 0)
            left = jnp.where(is_pivot, 0, matvec(last[0], h))
            return last[0] - jnp.outer(left, along), last[1] + along * (aim - jnp.sum(h * last[1]))

        cancels = jnp.where(opens, one.weight[0], weight) * variance > _REFINED_FROM
        aim = target - jnp.where(opens, 0, error * cut**2 / (1 + weight * variance))
        rough = turned, mean + gain * error
        turned, moved = rarely(
            cancels, lambda: lax.fori_loop(0, _REFINEMENTS, refine, rough), lambda: rough
        )
        return turned, free & ~(opens & is_pivot), moved, jnp.where(opens, jnp.abs(lead), 0)

    unusual = jnp.any(free) | (weight * variance > _REFINED_FROM)
    root, free, mean, diffuse = rarely(unusual, general, usual)
    weight = jnp.where(diffuse > 0, one.weight[0], weight)
    norms = jnp.hypot(*lax.stop_gradient((norms, root_or_zero(weight) * h)))
    slight = jnp.where(free, whitened, 0)
    more = jnp.stack([slight * error, slight**2]) * (weight / (1 + weight * variance))
    ignored = jnp.where(diffuse > 0, 0, ignored + lax.stop_gradient(more))
    fields = jnp.zeros_like(error), error * cut, variance, weight, diffuse
    return Belief(root, free, norms, ignored, mean), Innovations(*(field[None] for field in fields))


def open_block(
    root: Array, free: Array, norms: Array, rows: Observations, whitened: Array
) -> Attempt:
    """A block whose observations all meet new directions, by one LU factorisation.

    `norms` include the block. Its `finish` gives the root and the free parameters.
    """
    count, outputs = shape = rows.weight.shape
    amplitude = root_or_zero(rows.weight * rows.growth()[:, None]).ravel()
    level = rounding_level(root, norms)
    scaled = jnp.where(free[None], whitened / level[None], 0) * amplitude[:, None]
    factors, _, order = lax.linalg.lu(lax.stop_gradient(scaled).T)
    chosen, pivots = order[: len(amplitude)], jnp.abs(jnp.diag(factors))
    # Each pivot is held against the leverage that its row has once the earlier ones are fitted.
    steps = jnp.triu(factors[: len(chosen)]).T
    finite = jnp.where(free[None], 0, whitened) * amplitude[:, None]
    both = jnp.concatenate([finite, jnp.eye(len(chosen), dtype=root.dtype)], axis=1)
    sound = jnp.all(pivots > 0) & (
        jnp.max(squared_norm(solve_triangular(steps, both, lower=True))) < 0.1
    )

    square = jnp.where(sound, whitened[:, chosen], jnp.eye(len(chosen), dtype=root.dtype))
    # Again with gradients. The columns are in pivot order now, so only a tie could swap them.
    size = lax.stop_gradient(jnp.where(sound, level[chosen], 1))
    factors, _, order = lax.linalg.lu((square / size[None]).T)
    sound &= jnp.all(order == jnp.arange(len(order), dtype=order.dtype))
    lower, upper = jnp.triu(factors).T, jnp.tril(factors, -1).T
    coefficients = solve_triangular(lower, rows.residual.ravel(), lower=True)
    row = jnp.repeat(jnp.arange(count), outputs)
    correction = jnp.where(row[:, None] > row[None], lower, 0) @ coefficients

    def finish() -> tuple[tuple[Array, Array], Array]:
        gains = solve_triangular(upper, root[chosen] / size[:, None], trans=1, unit_diagonal=True)
        gains = solve_triangular(lower, gains, trans=1, lower=True)
        new = (
            subtract_product(root, whitened, gains)
            .at[chosen]
            .set(divide(gains, amplitude[:, None]))
        )
        return (new, free.at[chosen].set(False)), rows.residual.ravel() @ gains

    lead = jnp.diag(lower)
    fields = correction, lead * coefficients, 0 * lead, rows.weight, jnp.abs(lead) * size
    return Attempt(sound, Innovations(*(field.reshape(shape) for field in fields)), finish)
