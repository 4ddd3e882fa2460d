"""The Kalman update for one observation, on a square root of V.

The papers' recursion is, with λ = 1 / weight,

    θ += V h e / (λ + hᵀVh)        V -= V h hᵀ V / (λ + hᵀVh)

and its subtraction cancels whenever an observation is informative. Here V = FᵀF. A
Householder reflection leaves FᵀF as it is and turns F so that a single row sees h. The
update then only scales that row. Choosing the row that already sees most of h keeps
small rows from being swamped by large ones, however wide the prior is.
"""

from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import FUSED_LENGTH, divide, matvec, vecmat
from ipmfilter.covariance.rows import Rows, Seen, in_chunks


class Eager(NamedTuple):
    """A root that every reflection rewrites."""

    root: Array

    def times(self, vector: Array) -> Array:
        return matvec(self.root, vector)

    def transposed_times(self, vector: Array) -> Array:
        return vecmat(vector, self.root)

    def row(self, index: Array) -> Array:
        if len(self.root) > FUSED_LENGTH:
            return self.root[index]
        return jnp.sum(jnp.where(self._is_row(index), self.root, 0), axis=0)

    def replace(self, left: Array, right: Array, index: Array, row: Array) -> Self:
        """F - left rightᵀ, with `row` in place of row `index`."""
        rest = self.root - jnp.outer(left, right)
        if len(self.root) > FUSED_LENGTH:
            return self._replace(root=lax.dynamic_update_index_in_dim(rest, row, index, 0))
        return self._replace(root=jnp.where(self._is_row(index), row[None], rest))

    def _is_row(self, index: Array) -> Array:
        return (jnp.arange(len(self.root)) == index)[:, None]


class Deferred(NamedTuple):
    """F = root - leftsᵀ rights: reflections wait, to be applied in one matrix product."""

    root: Array
    lefts: Array
    rights: Array
    used: Array

    @classmethod
    def open(cls, root: Array, capacity: int) -> Self:
        empty = jnp.zeros((capacity, len(root)), root.dtype)
        return cls(root, empty, empty, jnp.zeros((), jnp.int32))

    def close(self) -> Array:
        return self.root - self.lefts.T @ self.rights

    def times(self, vector: Array) -> Array:
        return self.root @ vector - (self.rights @ vector) @ self.lefts

    def transposed_times(self, vector: Array) -> Array:
        return vector @ self.root - (self.lefts @ vector) @ self.rights

    def row(self, index: Array) -> Array:
        return self.root[index] - self.lefts[:, index] @ self.rights

    def replace(self, left: Array, right: Array, index: Array, row: Array) -> Self:
        put = lax.dynamic_update_index_in_dim
        lefts = put(self.lefts, left, self.used, 0)
        return self._replace(
            root=put(self.root, row, index, 0),
            lefts=put(lefts, jnp.zeros_like(lefts[:, 0]), index, 1),
            rights=put(self.rights, right, self.used, 0),
            used=self.used + 1,
        )


Root = TypeVar("Root", Eager, Deferred)


def reflect(root: Root, whitened: Array, weight: Array) -> tuple[Root, Array, Array]:
    """Conditions on an observation h, given `whitened` = Fh.

    Returns the new root, the gain Vh / (λ + hᵀVh), and the row that was scaled.
    """
    variance = jnp.sum(whitened**2)
    informative = (weight != 0) & (variance > 0)
    spread = 1 + weight * variance
    pivot = jnp.argmax(jnp.abs(whitened))
    lead = jnp.sum(jnp.where(jnp.arange(len(whitened)) == pivot, whitened, 0))
    length = jnp.copysign(jnp.sqrt(jnp.where(variance > 0, variance, 1)), lead)

    seeing = root.transposed_times(whitened) / length
    old = root.row(pivot)
    mirror = jnp.where(informative, (seeing + old) / (length + lead), 0)
    new = jnp.where(informative, seeing * lax.rsqrt(spread), old)
    gain = seeing * divide(weight * length, spread)
    return root.replace(whitened, mirror, pivot, new), gain, pivot


def absorb_in_turn(root: Root, rows: Rows, growth: Array) -> tuple[Root, Array, Seen]:
    """Conditions on one observation after another.

    Forgetting is left out of the root: row i counts `growth[i]` times more instead.
    """
    count, outputs, dimension = rows.jacobian.shape

    def absorb_one(root: Root, one: Rows) -> tuple[Root, Array, Seen]:
        assert one.decay is not None
        whitened = root.times(one.jacobian[0, 0])
        variance = (jnp.sum(whitened**2) * one.decay)[None]
        weight = one.kept_weight(one.residual, variance)
        root, gain, _ = reflect(root, whitened, weight[0, 0] * one.decay[0])
        seen = Seen(jnp.zeros_like(weight), one.residual, variance, weight)
        return root, gain * one.residual[0, 0], seen

    def absorb_row(root: Root, row: Rows) -> tuple[Root, Array, Seen]:
        assert row.decay is not None
        singles = jax.tree.map(lambda f: jnp.swapaxes(f, 0, 1), row._replace(decay=None))
        singles = singles._replace(decay=jnp.repeat(row.decay, outputs))
        root, shift, seen = in_chunks(absorb_one, 1)(root, singles)
        seen = jax.tree.map(jnp.transpose, seen)
        # A row's prediction must not profit from its own other outputs.
        return root, shift, seen._replace(correction=jnp.zeros_like(seen.correction))

    return in_chunks(absorb_row, 1)(root, rows._replace(decay=growth, drifts=None))
