"""Diagonal plus low-rank precision (Chang et al. 2023)."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.backend import is_cpu
from ipmfilter.checks import require_count
from ipmfilter.control import at_times
from ipmfilter.covariance.form import Covariance, Form
from ipmfilter.covariance.full import full
from ipmfilter.kernels import gram
from ipmfilter.kernels.observations import Innovations, Observations

T = TypeVar("T")
_CACHED_ENTRIES = 2**15
_LEAST_DIAGONAL = 1e3  # in last places of the factor's part


class LowRank(NamedTuple):
    """V⁻¹ = diag(diagonal) + factorᵀ factor."""

    diagonal: Array  # (d,)
    factor: Array  # (rank, d)
    exact, learns = False, True  # type: ignore[misc]

    def _root(self) -> tuple[Array, Array, Array]:
        """s, U and M of the root F = (I - Uᵀ M U) diag(s)."""
        std = lax.rsqrt(self.diagonal)
        scaled = self.factor * std[None]
        identity = jnp.eye(len(scaled), dtype=scaled.dtype)
        lower = _lower_root(gram.gram(scaled))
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
        identity = jnp.eye(len(scaled), dtype=scaled.dtype)
        lower = _lower_root(gram.gram(scaled))
        explained = jnp.sum((gram.solve_lower(lower, identity) @ scaled) ** 2, axis=0)
        return jnp.maximum(1 - explained, 1 / (1 + jnp.sum(scaled**2, axis=0))) / self.diagonal

    def inflate(self, factor: Array) -> "LowRank":
        shrink = jnp.broadcast_to(lax.rsqrt(factor), self.factor.shape)
        return LowRank(self.diagonal / factor, self.factor * shrink)

    def _faded(self, growth: Array) -> "LowRank":
        """Where the factor holds all that is learned, nothing refills the diagonal.

        Left to vanish, it would make `condition` cancel all its digits.
        """
        new = self.inflate(growth)
        floor = _LEAST_DIAGONAL * jnp.finfo(growth.dtype).eps * jnp.sum(new.factor**2, axis=0)
        return new._replace(diagonal=jnp.clip(floor, new.diagonal, self.diagonal))

    def add_precision(self, precision: Array) -> "LowRank":
        return self._replace(diagonal=self.diagonal + precision)

    def add_variance(self, variance: Array) -> "LowRank":
        """Exact, by the Woodbury identity."""
        kept = 1 / (1 + variance * self.diagonal)
        lower = _lower_root((self.factor * (variance * kept)[None]) @ self.factor.T)
        return LowRank(self.diagonal * kept, gram.solve_lower(lower, self.factor * kept[None]))

    def condition(self, rows: Observations) -> tuple["LowRank", Array, Innovations]:
        # One Gram matrix serves the gain and the cut, so the long vectors are read few times.
        rank, dimension = self.factor.shape
        jacobian = rows.jacobian.reshape(-1, dimension)
        size = rank + len(jacobian)

        def stacked(factor: Array, span: _Span) -> Array:
            vectors = jnp.concatenate([span.of(factor), span.of(jacobian)])
            return vectors * lax.rsqrt(span.of(self.diagonal))[None]

        add_gram = lambda total, span: total + gram.gram(stacked(self.factor, span))
        products = _over_spans(add_gram, jnp.zeros((size, size), jacobian.dtype), dimension, size)
        shift, amplitude, seen = _retried(functools.partial(_gain, products, rows), products.dtype)

        weights = jnp.concatenate([jnp.ones(rank, amplitude.dtype), amplitude])
        turn = _principal_turn(products * jnp.outer(weights, weights), len(jacobian))
        mixing = jnp.concatenate([shift[None], (turn * weights[:, None]).T])
        growth = rows.growth()[-1]

        def rewrite(last: tuple[LowRank, Array], span: _Span) -> tuple[LowRank, Array]:
            diagonal, turned = span.of(self.diagonal), mixing @ stacked(last[0].factor, span)
            move, dropped, kept = jnp.split(turned, [1, 1 + len(jacobian)])
            part = LowRank(
                diagonal * (1 + jnp.sum(dropped**2, axis=0)), kept * jnp.sqrt(diagonal)[None]
            )
            return jax.tree.map(
                span.put,
                last,
                (
                    part if rows.decay is None else part._faded(growth),
                    move[0] * lax.rsqrt(diagonal),
                ),
            )

        blank = jnp.zeros_like(self.diagonal)
        form, moves = _over_spans(rewrite, (LowRank(blank, self.factor), blank), dimension, size)
        return form, moves, seen


class _Span(NamedTuple):
    """Some consecutive parameters, along the last axis."""

    start: Array | int
    size: int

    def of(self, array: Array) -> Array:
        return lax.dynamic_slice_in_dim(
            array, self.start, self.size, array.ndim - 1, allow_negative_indices=False
        )

    def put(self, array: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(
            array, part, self.start, array.ndim - 1, allow_negative_indices=False
        )


def _over_spans(visit: Callable[[T, _Span], T], carry: T, dimension: int, vectors: int) -> T:
    """Visits all parameters, on a CPU in pieces that stay in its cache."""
    width = max(_CACHED_ENTRIES // vectors, 512)
    if not is_cpu() or dimension < 2 * width:
        return visit(carry, _Span(0, dimension))
    whole = dimension // width - 1
    carry = lax.fori_loop(0, whole, lambda i, carry: visit(carry, _Span(i * width, width)), carry)
    return visit(carry, _Span(whole * width, dimension - whole * width))


def _retried(factor: Callable[[float], T], dtype: Any) -> T:
    """`factor(margin)` with none; or with a wide one, where a device's rounding made that fail."""
    first = factor(0)
    failed = ~jnp.isfinite(sum(map(jnp.sum, jax.tree.leaves(first))))
    return at_times(failed, lambda _: factor(float(jnp.finfo(dtype).eps) ** 0.5), first)


def _cholesky(products: Array, margin: float) -> Array:
    """Of I plus a Gram matrix."""
    diagonal = jnp.diag(1 + margin * jnp.diag(products))
    return gram.cholesky(diagonal + products + gram.rounding_margin(products))


def _lower_root(products: Array) -> Array:
    return _retried(functools.partial(_cholesky, products), products.dtype)


def _gain(products: Array, rows: Observations, margin: float) -> tuple[Array, Array, Innovations]:
    """From the Gram matrix of the factor's rows and the new ones: the shift, in terms of both."""
    rank = len(products) - rows.weight.size
    lower = _cholesky(products[:rank, :rank], margin)
    known = gram.solve_lower(lower, products[:rank, rank:])
    cancelled = (8 * float(jnp.finfo(known.dtype).eps) + margin) * jnp.sum(known**2, axis=0)
    left = products[rank:, rank:] - known.T @ known
    block = gram.factor_block(left + jnp.diag(cancelled + margin * jnp.abs(jnp.diag(left))), rows)
    undone = gram.solve_lower(lower, known @ block.coefficients[:, None], transposed=True)
    return jnp.concatenate([-undone[:, 0], block.coefficients]), block.amplitude, block.seen


@jax.custom_jvp
def _eigenvectors(products: Array, dropped: Array) -> Array:
    # Any turn keeps the precision's diagonal. If the solver fails, the old factor stays.
    vectors = jnp.linalg.eigh(products)[1]
    plain = jnp.roll(jnp.eye(len(vectors), dtype=vectors.dtype), jnp.sum(dropped), axis=1)
    return jnp.where(jnp.isfinite(jnp.sum(vectors)), vectors, plain)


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
