"""Full blocks along the diagonal: the decoupled EKF (Puskorius and Feldkamp 1991)."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.checks import require_count
from ipmfilter.control import vecmat
from ipmfilter.covariance.form import Covariance, Form
from ipmfilter.covariance.full import Full, full
from ipmfilter.kernels import gram
from ipmfilter.kernels.observations import Innovations, Observations


class Blocks(NamedTuple):
    """Consecutive runs of equal blocks, each run of shape (blocks, size, size)."""

    roots: tuple[Array, ...]
    exact, learns = False, True  # type: ignore[misc]

    def _split(self, vectors: Array) -> list[Array]:
        """(..., d) as one (blocks, ..., size) array a run."""
        pieces, start = [], 0
        for count, size, _ in (root.shape for root in self.roots):
            piece = vectors[..., start : start + count * size]
            pieces.append(jnp.moveaxis(piece.reshape(*vectors.shape[:-1], count, size), -2, 0))
            start += count * size
        return pieces

    def _each(self, method: Callable[[Full, Array], Any], vectors: Array) -> list[Any]:
        pairs = zip(self.roots, self._split(vectors), strict=True)
        return [jax.vmap(method)(Full(root), piece) for root, piece in pairs]

    def _joined(self, method: Callable[[Full, Array], Array], vectors: Array) -> Array:
        pieces = (jnp.moveaxis(piece, 0, -2) for piece in self._each(method, vectors))
        return jnp.concatenate([p.reshape(*vectors.shape[:-1], -1) for p in pieces], axis=-1)

    def _updated(self, method: Callable[[Full, Array], Full], vectors: Array) -> "Blocks":
        return Blocks(tuple(form.root for form in self._each(method, vectors)))

    def whiten(self, vectors: Array) -> Array:
        return self._joined(Full.whiten, vectors)

    def colour(self, vectors: Array) -> Array:
        return self._joined(Full.colour, vectors)

    def variances(self) -> Array:
        return jnp.concatenate([jnp.sum(root**2, axis=1).ravel() for root in self.roots])

    def inflate(self, factor: Array) -> "Blocks":
        if jnp.ndim(factor):
            return self._updated(Full.inflate, factor)
        return Blocks(tuple(root * jnp.sqrt(factor) for root in self.roots))

    def add_variance(self, variance: Array) -> "Blocks":
        return self._updated(Full.add_variance, variance)

    def add_precision(self, precision: Array) -> "Blocks":
        return self._updated(Full.add_precision, precision)

    def condition(self, rows: Observations) -> tuple["Blocks", Array, Innovations]:
        whitened = self.whiten(rows.jacobian.reshape(rows.weight.size, -1))
        block = gram.factor_block(gram.gram(whitened), rows)

        def learn(form: Full, own: Array) -> Full:
            # To one block, the doubt about all the others is noise.
            noise = block.innovations - gram.gram(block.amplitude[:, None] * own)
            floor = jnp.maximum(1 - jnp.diag(noise), 0)
            downdate = block.downdate(gram.cholesky(noise + jnp.diag(floor)))
            return Full(form.root - own.T @ gram.product(downdate, form.colour(own)))

        learned = self._updated(learn, whitened).inflate(rows.growth()[-1])
        return learned, self.colour(vecmat(block.coefficients, whitened)), block.seen


@dataclasses.dataclass(frozen=True)
class BlockCovariance(Covariance):
    max_size: int

    def identity(self, sizes: Sequence[int], dtype: Any) -> Form:
        runs = []
        for leaf in filter(None, sizes):
            count = -(-leaf // self.max_size)
            size, longer = divmod(leaf, count)
            runs += [run for run in ((longer, size + 1), (count - longer, size)) if run[0]]
        if runs == [(1, sum(sizes))]:
            return full().identity(sizes, dtype)
        return Blocks(tuple(jnp.tile(jnp.eye(size, dtype=dtype), (n, 1, 1)) for n, size in runs))


def block_diagonal(max_size: int = 256) -> Covariance:
    """One full block a leaf: O(d·max_size) memory and time a row.

    Args:
        max_size: a larger leaf is split, in flattened order, into near-equal blocks.
    """
    return BlockCovariance(require_count("max_size", max_size))
