"""A chunked parallel scan: thousands of rows of a few parameters at once.

In coordinates where V = I, the rows are dealt into consecutive lanes. A running sum of the
lanes' Gram matrices gives the belief at the start of each. The lanes then advance side by
side, which only serves to recover each row's prediction. Normal equations are sound here
because the caller accepts the result only while they stay well conditioned.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.kernels.observations import Innovations, Observations

LANE_LENGTH = 32
LARGEST_CONDITION = 3e3


class Lanes(NamedTuple):
    covariance: Array  # (d, d), whitened
    shift: Array  # (d,), whitened
    seen: Innovations
    sound: Array


def run_lanes(whitened: Array, rows: Observations, idle: Array | None) -> Lanes:
    """Filters single-output rows whose whitened Jacobians are `whitened`, of shape (n, d).

    Its `idle` columns are zero, and do not count toward the condition number.
    """
    count, dimension = whitened.shape
    lanes = -(-count // LANE_LENGTH)
    dtype = whitened.dtype

    def deal(field: Array) -> Array:
        padding = [(0, lanes * LANE_LENGTH - count)] + [(0, 0)] * (field.ndim - 1)
        return jnp.pad(field, padding).reshape(lanes, LANE_LENGTH, *field.shape[1:])

    before = jnp.sum(whitened**2, axis=1, keepdims=True)
    weight = rows.kept_weight(rows.residual, before)
    moderate = jnp.all(weight * before <= LARGEST_CONDITION)
    vectors, weights = jnp.where(moderate, deal(whitened), 0), deal(weight[:, 0])
    residuals = deal(rows.residual[:, 0])

    # carried[c, l]: what is left of lane l when lane c starts. The prior comes first.
    carried = jnp.tri(lanes + 1, dtype=dtype)
    aged, growth, widest = weights, None, jnp.ones((), dtype)
    if rows.decay is not None:
        decay = deal(rows.decay)
        later = decay @ jnp.tri(LANE_LENGTH, k=-1, dtype=dtype)
        ends = carried[:, 1:] @ jnp.sum(decay, axis=1)
        carried *= jnp.exp(jnp.minimum(ends[None] - ends[:, None], 0))
        aged, growth = weights * jnp.exp(-later), jnp.exp(decay).T
        widest = jnp.exp(jnp.max(jnp.sum(decay, axis=1)))

    extended = jnp.concatenate([vectors, residuals[..., None]], axis=2)
    sums = jnp.einsum("lti,ltj->lij", vectors * aged[..., None], extended)
    prior = jnp.eye(dimension, dimension + 1, dtype=dtype)[None]
    normal = jnp.einsum("cl,lij->ijc", carried, jnp.concatenate([prior, sums]))
    if idle is not None:
        typical = 1e-6 + jnp.trace(normal[:, :-1]) / dimension
        normal += jnp.where(idle[:, None], prior[0], 0)[..., None] * typical[None, None]
    beliefs = _invert(normal)

    def advance(belief: Array, row: Any) -> tuple[Array, Any]:
        vector, residual, weight, widen = row
        products = jnp.sum(belief * vector[:, None], axis=0)
        spread, moved = products[:-1], products[-1]
        if widen is not None:
            spread = spread * widen[None]
            is_covariance = jnp.arange(dimension + 1)[:, None] < dimension
            belief *= jnp.where(is_covariance, widen[None], 1)[None]
        variance = jnp.maximum(jnp.sum(spread * vector, axis=0), 0)
        gain = spread * (weight / (1 + weight * variance))[None]
        change = jnp.concatenate([spread, (moved - residual)[None]])
        return belief - gain[:, None] * change[None], (moved, variance)

    dealt = vectors.transpose(1, 2, 0), residuals.T, weights.T, growth
    _, (moved, variance) = lax.scan(advance, beliefs[..., :-1], dealt)
    moved, variance = (field.T.reshape(-1, 1)[:count] for field in (moved, variance))

    precision, covariance = jnp.trace(normal[:, :-1]), jnp.diagonal(beliefs[:, :-1])
    condition = jnp.max(precision[1:] * jnp.max(covariance, axis=1)[:-1])
    condition = jnp.maximum(condition, precision[-1] * jnp.max(covariance[-1])) * widest
    sound = moderate & (condition <= LARGEST_CONDITION) & jnp.all(covariance > 0)
    seen = Innovations(moved, rows.residual - moved, variance, weight)
    return Lanes(beliefs[:, :-1, -1], beliefs[:, -1, -1], seen, sound)


def _invert(normal: Array) -> Array:
    """[A | b] to [A⁻¹ | A⁻¹b] by Gauss-Jordan elimination, over the last axis at once."""
    dimension = len(normal)
    floor = jnp.trace(normal[:, :-1]) / (10 * LARGEST_CONDITION) + 1e-6

    def eliminate(matrix: Array, index: Array) -> tuple[Array, None]:
        in_row = (jnp.arange(dimension) == index)[:, None, None]
        in_column = (jnp.arange(dimension + 1) == index)[None, :, None]
        pivot = jnp.maximum(matrix[index, index], floor)
        row = jnp.where(in_column, 1, matrix[index][None]) / pivot[None, None]
        rest = jnp.where(in_column, 0, matrix) - matrix[:, index][:, None] * row
        return jnp.where(in_row, row, rest), None

    inverse, _ = lax.scan(eliminate, normal, jnp.arange(dimension))
    # A system too weak to trust gets a negative diagonal, which the caller rejects.
    strong = jnp.max(jnp.diagonal(inverse[:, :-1]), axis=1) * floor < 0.5
    return jnp.where(strong[None, None], inverse, -1)
