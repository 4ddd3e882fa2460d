"""Many rows in a few large products: their precision is summed, and factored once.

In coordinates where V = I that sum is A = I + WᵀW. Normal equations are sound here, because a
result counts only while ‖A‖‖A⁻¹‖ stays small.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import divide, in_groups, matmul, matvec, root_or_zero, ungrouped
from ipmfilter.kernels import gram
from ipmfilter.kernels.observations import Innovations, Observations
from ipmfilter.sharding import summed

LARGEST_CONDITION = 3e3


class Factored(NamedTuple):
    """The whitened covariance is (L Lᵀ)⁻¹."""

    lower: Array  # (d, d): L
    shift: Array  # (d,), whitened
    seen: Innovations
    sound: Array


def normal_equations(whitened: Array, residual: Array, weight: Array) -> Array:
    """[WᵀW | Wᵀr], of shape (d, d + 1)."""
    weighted = whitened.T * weight[None]
    return jnp.column_stack([matmul(weighted, whitened), matvec(weighted, residual)])


def _prior(like: Array) -> Array:
    """[I | 0]."""
    return jnp.eye(len(like), len(like) + 1, dtype=like.dtype)


def _size(normal: Array) -> Array:
    """Rounding errors in A have about this norm, in units of the last place."""
    return jnp.sqrt(jnp.sum(jnp.diag(normal) ** 2))


def _factor(normal: Array, sound: Array) -> tuple[Array, Array]:
    """L and L⁻¹b. An unsound system is replaced, or its NaNs would reach the gradient."""
    normal = jnp.where(sound, normal, _prior(normal))
    lower = gram.cholesky(normal[:, :-1])
    return lower, gram.solve_lower(lower, normal[:, -1:])[:, 0]


def _shift(lower: Array, half: Array) -> Array:
    return gram.solve_lower(lower, half[:, None], transposed=True)[:, 0]


def in_sum(sums: Array, rows: Observations, colour: Callable[[Array], Array]) -> Factored:
    """Takes rows with no gate and no forgetting, given their `normal_equations`.

    No row has a turn of its own, so all get the same share of the evidence.
    """
    normal = sums + _prior(sums)
    sound = _size(normal) <= LARGEST_CONDITION
    lower, half = _factor(normal, sound)
    shift, weight = _shift(lower, half), rows.weight

    count = jnp.sum(weight > 0, dtype=weight.dtype)
    gain = jnp.expm1(divide(2 * jnp.sum(jnp.log(jnp.diag(lower))), count))
    squares = jnp.sum(weight * rows.moved_by(colour(shift)).residual ** 2) + jnp.sum(shift**2)
    innovation = root_or_zero(divide(divide(squares * (1 + gain), count), weight))
    seen = Innovations(jnp.zeros_like(weight), innovation, divide(gain, weight), weight)
    return Factored(lower, shift, seen, sound)


def in_chunks(whitened: Array, rows: Observations, idle: Array | None, length: int) -> Factored:
    """With no loop: a running sum gives the belief before each chunk of `length` rows.

    All chunks then find their rows' predictions at once. The `idle` columns of `whitened` are zero.
    """
    (count, outputs), dimension = rows.weight.shape, whitened.shape[1]
    before = jnp.sum(whitened**2, axis=1).reshape(count, outputs)
    rows = rows._replace(weight=rows.kept_weight(rows.residual, before), gate=None)
    chunks = in_groups(rows._replace(jacobian=whitened.reshape(count, outputs, -1)), length)

    def totals(chunk: Observations) -> tuple[Array, Array]:
        vectors, weight = chunk.jacobian.reshape(-1, dimension), chunk.weight * chunk.ages()
        sums = normal_equations(vectors, chunk.residual.ravel(), weight.ravel())
        return jnp.full((1, 1), chunk.fade(), sums.dtype), sums

    fades, sums = jax.vmap(totals)(chunks)
    identity = _prior(sums[0])
    sums = jnp.concatenate([identity[None], sums])
    if rows.decay is None:
        normals = jnp.cumsum(sums, axis=0)
    else:
        chain = lambda early, late: (early[0] * late[0], early[1] * late[0] + late[1])
        normals = lax.associative_scan(chain, (jnp.concatenate([0 * fades[:1], fades]), sums))[1]
    if idle is not None:
        normals = jnp.where(idle[None, :, None], identity[None], normals)

    sizes = jnp.maximum(jax.vmap(_size)(normals), 1)
    if rows.decay is not None:  # only forgetting can take A below I
        widest = jnp.exp(jnp.sum(rows.decay))
        sizes = jnp.maximum(sizes, jnp.append(sizes[1:], sizes[-1]))
        sizes *= jnp.minimum(jax.vmap(_size_of_inverse)(lax.stop_gradient(normals)), widest)
    sound = jnp.all(sizes <= LARGEST_CONDITION)
    lowers, halves = jax.vmap(_factor, (0, None))(normals, sound)

    def in_turn(chunk: Observations, lower: Array, half: Array) -> tuple[Innovations, Array]:
        vectors = jnp.where(sound, chunk.jacobian.reshape(-1, dimension), 0)
        vectors = gram.solve_lower(lower, vectors.T).T
        moved = matvec(vectors, half).reshape(length, outputs)
        chunk = chunk._replace(residual=chunk.residual - moved)
        block = gram.factor_block(gram.gram(vectors), chunk, largest_gain=gram.LARGEST_GAIN)
        seen = block.seen._replace(correction=block.seen.correction + moved)
        return seen, block.is_sound() & jnp.all(seen.weight == chunk.weight)

    seen, sounds = jax.vmap(in_turn)(chunks, lowers[:-1], halves[:-1])
    shift = _shift(lowers[-1], halves[-1])
    return Factored(lowers[-1], shift, ungrouped(seen, count), sound & jnp.all(sounds))


def onto_root(root: Array, rows: Array) -> tuple[Array, Callable[[], Array]]:
    """Adds `rows` [M | r] to an information root [R | q]: whether that is sound, and how."""

    def whitened_equations(filled: Array, rows: Array) -> Array:
        whitened = gram.solve_lower(filled[:, :-1].T, rows[:, :-1].T).T
        residual = rows[:, -1] - matvec(whitened, filled[:, -1])
        return normal_equations(whitened, residual, jnp.ones_like(residual))

    is_empty = jnp.diag(root) == 0
    filled = root + jnp.where(is_empty[:, None], _prior(root), 0)
    sums = summed(whitened_equations, filled, rows)
    normal = sums + _prior(sums)
    sound = (_size(normal) <= LARGEST_CONDITION) & ~jnp.any(is_empty & (jnp.diag(sums) > 0))

    def finish() -> Array:
        lower, half = _factor(normal, sound)
        return (lower.T @ root).at[:, -1].add(half)

    return sound, finish


def _size_of_inverse(normal: Array) -> Array:
    """NaN where A is not definite."""
    identity = jnp.eye(len(normal), dtype=normal.dtype)
    inverse = gram.solve_lower(gram.cholesky(normal[:, :-1]), identity)
    return jnp.sqrt(jnp.sum(gram.gram(inverse) ** 2))
