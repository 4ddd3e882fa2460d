"""The full covariance, as a dense square root."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import matvec, root_or_zero, scan_where_positive, vecmat
from ipmfilter.covariance import gram, lanes
from ipmfilter.covariance.form import Covariance
from ipmfilter.covariance.reflection import absorb_in_turn, reflect
from ipmfilter.covariance.roots import Deferred, Eager, Root
from ipmfilter.covariance.rows import Rows, Seen

# Bounds on hᵀVh / λ, and on how much of it the block's earlier rows may cancel.
_LARGEST_BLOCK_GAIN = 1e4
_LARGEST_CANCELLATION = 300.0
_LANES_UP_TO = 20
_REPACKED_BELOW = 128
DEFERRED_FROM = 256

_Pinned = tuple[Array, Array]  # the root and the offsets


class Full(NamedTuple):
    """V = rootᵀ root."""

    root: Array

    def whiten(self, vectors: Array) -> Array:
        if vectors.size == len(self.root):
            return matvec(self.root, vectors.ravel()).reshape(vectors.shape)
        if len(self.root) < _REPACKED_BELOW:
            return vectors @ self.root.T
        # In this order a CPU repacks the vectors for its kernel, and not the far larger root.
        return jnp.moveaxis(lax.optimization_barrier(jnp.inner(self.root, vectors)), 0, -1)

    def colour(self, vectors: Array) -> Array:
        return vecmat(vectors, self.root) if vectors.ndim == 1 else vectors @ self.root

    def variances(self) -> Array:
        return jnp.sum(self.root**2, axis=0)

    def inflate(self, factor: Array) -> "Full":
        return Full(self.root * jnp.broadcast_to(jnp.sqrt(factor), self.root.shape))

    def absorb(self, rows: Rows) -> tuple["Full", Array, Seen]:
        growth = rows.growth()
        if rows.weight.size > 4 and len(self.root) >= DEFERRED_FROM:
            waiting = Deferred.open(self.root, rows.weight.size)
            waiting, shift, seen = absorb_in_turn(waiting, rows, growth)
            return Full(waiting.close()).inflate(growth[-1]), shift, seen
        (root,), shift, seen = absorb_in_turn(Eager(self.root), rows, growth)
        return Full(root).inflate(growth[-1]), shift, seen

    def shortcut(self, rows: Rows) -> tuple[Array, Callable[[], tuple["Full", Array, Seen]]]:
        """Whether matrix products would match `absorb` on these rows, and how to finish them."""
        count, outputs, dimension = rows.jacobian.shape
        whitened = self.whiten(rows.jacobian.reshape(-1, dimension))
        if uses_lanes(dimension, outputs) and count > 2 * lanes.LANE_LENGTH:
            ran = lanes.run_lanes(whitened, rows)
            seen, sound = ran.seen, ran.sound

            def finish() -> tuple[Full, Array, Seen]:
                root = jnp.linalg.cholesky(ran.covariance).T @ self.root
                return Full(root), self.colour(ran.shift), seen
        else:
            block = gram.factor_block(gram.gram(whitened), rows, largest_gain=_LARGEST_BLOCK_GAIN)
            seen, pivots = block.seen, jnp.diag(block.lower) ** 2
            sound = jnp.all(jnp.diag(block.innovations) <= _LARGEST_CANCELLATION * pivots)

            def finish() -> tuple[Full, Array, Seen]:
                spread = self.colour(whitened)
                downdate = block.downdate(jnp.eye(len(pivots), dtype=pivots.dtype))
                root = gram.subtract_product(self.root, whitened, downdate @ spread)
                shift = vecmat(block.coefficients, spread)
                return Full(root).inflate(rows.growth()[-1]), shift, seen

        # Both guess the outliers beforehand, and the block leaves out rows of high gain.
        guessed_right = seen.weight == rows.kept_weight(seen.innovation, seen.variance)
        return sound & jnp.all(guessed_right), finish

    def absorb_by_qr(self, rows: Rows, weight: Array) -> tuple["Full", Array]:
        """The form and shift after many rows, whose order then cannot cost digits.

        Row by row, a wide prior passes through nearly singular states on the way.
        """
        dimension = len(self.root)
        amplitude = root_or_zero(weight).ravel()
        whitened = self.whiten(rows.jacobian.reshape(-1, dimension)) * amplitude[:, None]
        identity = jnp.eye(dimension, dtype=amplitude.dtype)
        basis, upper = jnp.linalg.qr(jnp.concatenate([whitened, identity]))
        learned = Full(gram.solve_lower(upper.T, self.root))
        return learned, learned.colour((amplitude * rows.residual.ravel()) @ basis[:-dimension])

    def add_variance(self, variance: Array) -> "Full":
        stacked = jnp.concatenate([self.root, jnp.diag(_root_with_gradient(variance))])
        return Full(jnp.linalg.qr(stacked, mode="r"))

    def add_precision(self, precision: Array) -> "Full":
        """Takes a dense matrix too."""
        weighted = self.root @ precision if precision.ndim == 2 else self.root * precision[None]
        return self.add_whitened_precision(weighted @ self.root.T)

    def add_whitened_precision(self, precision: Array) -> "Full":
        total = (
            precision
            + gram.rounding_margin(precision)
            + jnp.eye(len(precision), dtype=precision.dtype)
        )
        return Full(gram.solve_lower(gram.cholesky(total), self.root))

    def pin(self, amplitude: Array, offset: Array) -> tuple["Full", Array, Array]:
        """Observes offset_j = 0 with precision amplitude_j², at O(d²) for each that is not zero.

        Returns the new form, the new offsets, and each squared standardised innovation.
        Pinned entries are written directly, so they stay exact at any amplitude.
        """
        size = len(offset)

        def observe(belief: _Pinned, index: Array, weight: Array) -> tuple[_Pinned, Array]:
            root, offset = belief
            column, away = root[:, index], offset[index]
            spread = 1 + weight * jnp.sum(column**2)
            (turned,), gain, pivot = reflect(Eager(root), column, weight)
            column = jnp.where((jnp.arange(size) == pivot) | (weight == 0), turned[:, index], 0)
            moved = (offset - gain * away).at[index].set(away / spread)
            return (turned.at[:, index].set(column), moved), weight / spread * away**2

        (root, offset), costs = scan_where_positive(observe, (self.root, offset), amplitude**2)
        return Full(root), offset, costs


class Streaming(NamedTuple):
    """A `Full` in the middle of a run of single rows, its reflections still waiting."""

    waiting: Root
    growth: Array

    def absorb(self, rows: Rows) -> tuple["Streaming", Array, Seen]:
        growth = self.growth * rows.growth()
        waiting, shift, seen = absorb_in_turn(self.waiting, rows, growth)
        return Streaming(waiting, growth[-1]), shift, seen

    def close(self) -> Full:
        return Full(self.waiting.close()).inflate(self.growth)


def _root_with_gradient(variance: Array) -> Array:
    return jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))


def uses_lanes(dimension: int, outputs: int) -> bool:
    return dimension <= _LANES_UP_TO and outputs == 1


def block_rows(dimension: int, outputs: int) -> int:
    """How many rows `shortcut` takes at its best."""
    if uses_lanes(dimension, outputs):
        return 64 * lanes.LANE_LENGTH
    observations = 32 if dimension < 384 else 64 if dimension < 1536 else 128
    return max(1, observations // outputs)


@dataclasses.dataclass(frozen=True)
class FullCovariance(Covariance):
    max_bytes: int

    def identity(self, sizes: Sequence[int], dtype: Any) -> Full:
        dimension = sum(sizes)
        needed = dimension**2 * jnp.dtype(dtype).itemsize
        if needed > self.max_bytes:
            raise ValueError(
                f"A full covariance of {dimension:,} parameters takes {needed / 2**30:,.1f} GiB, "
                f"past the limit of {self.max_bytes / 2**30:,.1f} GiB. Pass covariance="
                "low_rank(10), block_diagonal() or diagonal(), freeze leaves with `trainable`, "
                "or raise the limit with covariance=full(max_bytes=...)."
            )
        return Full(jnp.eye(dimension, dtype=dtype))


def full(*, max_bytes: int = 2**30) -> Covariance:
    """Every pair of parameters: exact, with O(d²) memory and time a row. The default.

    Args:
        max_bytes: `init` refuses a larger V. 1 GiB holds 16,384 float32 parameters.
            A step needs up to three more arrays of that size.
    """
    return FullCovariance(max_bytes)
