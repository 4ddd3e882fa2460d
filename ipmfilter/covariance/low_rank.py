"""Diagonal plus low-rank precision (Chang et al. 2023)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.checks import require_count
from ipmfilter.covariance import gram
from ipmfilter.covariance.form import Covariance, Form
from ipmfilter.covariance.full import full
from ipmfilter.covariance.rows import Rows, Seen


class LowRank(NamedTuple):
    """V⁻¹ = diag(diagonal) + factorᵀ factor."""

    diagonal: Array  # (d,)
    factor: Array  # (rank, d)

    def _root(self) -> tuple[Array, Array, Array]:
        """s, U and M of the root F = (I - Uᵀ M U) diag(s)."""
        std = lax.rsqrt(self.diagonal)
        scaled = self.factor * std[None]
        identity = jnp.eye(len(scaled), dtype=scaled.dtype)
        products = gram.gram(scaled)
        lower = gram.cholesky(identity + products + gram.rounding_margin(products))
        inverse = gram.solve_lower(lower, identity)
        return std, scaled, gram.solve_lower(lower + identity, inverse, transposed=True)

    def whiten(self, vectors: Array) -> Array:
        std, scaled, mixing = self._root()
        vectors = vectors * jnp.broadcast_to(std, vectors.shape)
        return vectors - ((vectors @ scaled.T) @ mixing.T) @ scaled

    def colour(self, vectors: Array) -> Array:
        std, scaled, mixing = self._root()
        turned = vectors - ((vectors @ scaled.T) @ mixing) @ scaled
        return turned * jnp.broadcast_to(std, vectors.shape)

    def variances(self) -> Array:
        scaled = self.factor * lax.rsqrt(self.diagonal)[None]
        products = gram.gram(scaled)
        identity = jnp.eye(len(scaled), dtype=scaled.dtype)
        lower = gram.cholesky(identity + products + gram.rounding_margin(products))
        explained = jnp.sum((gram.solve_lower(lower, identity) @ scaled) ** 2, axis=0)
        return jnp.maximum(1 - explained, 1 / (1 + jnp.sum(scaled**2, axis=0))) / self.diagonal

    def inflate(self, factor: Array) -> "LowRank":
        shrink = jnp.broadcast_to(lax.rsqrt(factor), self.factor.shape)
        return LowRank(self.diagonal / factor, self.factor * shrink)

    def add_precision(self, precision: Array) -> "LowRank":
        return self._replace(diagonal=self.diagonal + precision)

    def add_variance(self, variance: Array) -> "LowRank":
        """Exact, by the Woodbury identity."""
        kept = 1 / (1 + variance * self.diagonal)
        inner = (self.factor * (variance * kept)[None]) @ self.factor.T
        lower = gram.cholesky(
            jnp.eye(len(inner), dtype=inner.dtype) + inner + gram.rounding_margin(inner)
        )
        return LowRank(self.diagonal * kept, gram.solve_lower(lower, self.factor * kept[None]))

    def absorb(self, rows: Rows) -> tuple["LowRank", Array, Seen]:
        jacobian = rows.jacobian.reshape(-1, len(self.diagonal))
        block = gram.factor_block(self.whiten(jacobian), rows)
        stacked = jnp.concatenate([self.factor, block.amplitude[:, None] * jacobian])
        dropped_count = len(jacobian)
        turn = _principal_turn(gram.gram(stacked * lax.rsqrt(self.diagonal)[None]), dropped_count)
        turned = turn.T @ stacked
        diagonal = self.diagonal + jnp.sum(turned[:dropped_count] ** 2, axis=0)
        form = LowRank(diagonal, turned[dropped_count:]).inflate(rows.growth()[-1])
        return form, self.colour(block.whitened_shift()), block.seen


@jax.custom_jvp
def _eigenvectors(products: Array, dropped: Array) -> Array:
    return jnp.linalg.eigh(products)[1]


@_eigenvectors.defjvp
def _eigenvectors_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    # Turns within the kept or the dropped set change nothing, and their rates can be infinite.
    products, dropped = primals
    values, vectors = jnp.linalg.eigh(products)
    gap = values[None] - values[:, None]
    resolved = jnp.abs(gap) > 10 * jnp.finfo(gap.dtype).eps * values[-1]
    across = (dropped[None] != dropped[:, None]) & resolved
    rates = jnp.where(across, 1 / jnp.where(across, gap, 1), 0)
    return vectors, vectors @ (rates * (vectors.T @ tangents[0] @ vectors))


def _principal_turn(products: Array, dropped_count: int) -> Array:
    """Eigenvectors of a Gram matrix, weakest first."""
    return _eigenvectors(products, jnp.arange(len(products)) < dropped_count)


@dataclasses.dataclass(frozen=True)
class LowRankCovariance(Covariance):
    rank: int

    def identity(self, sizes: Sequence[int], dtype: Any) -> Form:
        dimension = sum(sizes)
        if self.rank >= dimension:
            return full().identity(sizes, dtype)
        return LowRank(jnp.ones(dimension, dtype), jnp.zeros((self.rank, dimension), dtype))


def low_rank(rank: int) -> Covariance:
    """The `rank` best-known directions, and a diagonal for the rest: O(d·rank) memory.

    After each batch the precision is cut back to its strongest directions, and the diagonal
    of what was cut is kept. With `rank` ≥ d nothing is cut, and the full form is used.
    """
    return LowRankCovariance(require_count("rank", rank))
