"""The full covariance, as a dense square root."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.backend import is_cpu
from ipmfilter.control import matmul, matvec, scan_where, vecmat
from ipmfilter.covariance.form import Covariance
from ipmfilter.kernels import gram, lanes, precision, reflection
from ipmfilter.kernels.observations import Attempt, Innovations, Observations
from ipmfilter.kernels.roots import Eager, Root
from ipmfilter.sharding import summed

_LANES_UP_TO = 20  # parameters
LANES_BEYOND = 2 * lanes.LANE_LENGTH  # rows
_REPACKED_BELOW = 128


class Full(NamedTuple):
    """V = rootᵀ root."""

    root: Array
    exact, learns = True, True  # type: ignore[misc]

    def whiten(self, vectors: Array) -> Array:
        if vectors.size == len(self.root):
            return matvec(self.root, vectors.ravel()).reshape(vectors.shape)
        if len(self.root) < _REPACKED_BELOW or not is_cpu():
            return matmul(vectors, self.root.T)
        # In this order a CPU repacks the vectors for its kernel, and not the far larger root.
        return jnp.moveaxis(lax.optimization_barrier(jnp.inner(self.root, vectors)), 0, -1)

    def colour(self, vectors: Array) -> Array:
        return vecmat(vectors, self.root) if vectors.ndim == 1 else matmul(vectors, self.root)

    def variances(self) -> Array:
        return jnp.sum(self.root**2, axis=0)

    def inflate(self, factor: Array) -> "Full":
        return Full(self.root * jnp.broadcast_to(jnp.sqrt(factor), self.root.shape))

    def condition(self, row: Observations) -> tuple["Full", Array, Innovations]:
        """Takes a single row. Blocks go to `block_kernels`."""
        growth = row.growth()[0]
        (root,), shift, seen = reflection.condition(Eager(self.root), row, growth)
        return Full(root) if row.decay is None else Full(root).inflate(growth), shift, seen

    def block_kernels(self, chunk: int | None = None) -> list[Callable[[Observations], Attempt]]:
        whiten = lambda rows: self.whiten(rows.jacobian.reshape(rows.weight.size, -1))
        return [lambda rows: self.attempt(rows, whiten(rows), chunk)]

    def attempt_in_sum(self, rows: Observations) -> Attempt:
        """For rows that need no turn of their own; see `precision.in_sum`."""
        jacobian = rows.jacobian.reshape(rows.weight.size, -1)
        fields = jacobian, rows.residual.ravel(), rows.weight.ravel()

        def normal_equations(root: Array, jacobian: Array, *others: Array) -> Array:
            return precision.normal_equations(Full(root).whiten(jacobian), *others)

        sums = summed(normal_equations, self.root, *fields)
        return self._factored(precision.in_sum(sums, rows, self.colour))

    def _factored(
        self, found: precision.Factored, kept: Callable[[Array], "Full"] | None = None
    ) -> Attempt:
        def finish() -> tuple[Full, Array]:
            return (kept or Full)(gram.solve_lower(found.lower, self.root)), self.colour(
                found.shift
            )

        return Attempt(found.sound, found.seen, finish)

    def attempt(
        self, rows: Observations, whitened: Array, chunk: int | None, idle: Array | None = None
    ) -> Attempt:
        """A block by matrix products, with no loop if it is given a `chunk` of so many rows.

        The root's `idle` rows see nothing, and stay as they are.
        """
        count, outputs, dimension = rows.jacobian.shape

        def keeping_idle(root: Array) -> Full:
            return Full(root if idle is None else jnp.where(idle[:, None], self.root, root))

        if chunk is not None and count > chunk:
            return self._factored(precision.in_chunks(whitened, rows, idle, chunk), keeping_idle)
        if chunk is None and uses_lanes(dimension, outputs) and count > LANES_BEYOND:
            ran = lanes.run_lanes(whitened, rows, idle)
            turned = lambda: keeping_idle(jnp.linalg.cholesky(ran.covariance).T @ self.root)
            return Attempt(ran.sound, ran.seen, lambda: (turned(), self.colour(ran.shift)))

        block = gram.factor_block(gram.gram(whitened), rows, largest_gain=gram.LARGEST_GAIN)

        def finish() -> tuple[Full, Array]:
            coloured = self.colour(whitened)
            downdate = block.downdate(jnp.eye(len(whitened), dtype=whitened.dtype))
            form = Full(gram.subtract_product(self.root, whitened, matmul(downdate, coloured)))
            if rows.decay is not None:
                form = keeping_idle(form.inflate(rows.growth()[-1]).root)
            return form, vecmat(block.coefficients, coloured)

        return Attempt(block.is_sound(), block.seen, finish)

    def information_root(self) -> Array:
        """G such that V⁻¹ = GᵀG."""
        return jnp.linalg.inv(self.root).T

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

    def pseudo_observe(self, amplitude: Array, offset: Array) -> tuple["Full", Array]:
        """O(d²) for each amplitude that is not zero, and exact however large it is."""
        places = jnp.arange(len(offset))

        def observe(belief: tuple[Array, Array], item: Any) -> tuple[tuple[Array, Array], None]:
            (root, offset), (index, weight) = belief, item
            column, away = root[:, index], offset[index]
            (turned,), gain, pivot = reflection.reflect(Eager(root), column, weight)
            moved = (offset - gain * away).at[index].set(away / (1 + weight * jnp.sum(column**2)))
            column = jnp.where((places == pivot) | (weight == 0), turned[:, index], 0)
            return (turned.at[:, index].set(column), moved), None

        order = jnp.argsort(amplitude**2 <= 0)
        weights = amplitude[order] ** 2
        (root, offset), _ = scan_where(observe, (self.root, offset), (order, weights), weights > 0)
        return Full(root), offset


class Streaming(NamedTuple):
    """A `Full` in the middle of a run of single rows, its reflections still waiting."""

    waiting: Root
    growth: Array
    exact, learns = True, True  # type: ignore[misc]

    def whiten(self, vectors: Array) -> Array:
        return self.close().whiten(vectors)

    def condition(self, row: Observations) -> tuple["Streaming", Array, Innovations]:
        growth = self.growth * row.growth()[0]
        waiting, shift, seen = reflection.condition(self.waiting, row, growth)
        return Streaming(waiting, growth), shift, seen

    def close(self) -> Full:
        return Full(self.waiting.close()).inflate(self.growth)


def _root_with_gradient(variance: Array) -> Array:
    return jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny))


def uses_lanes(dimension: int, outputs: int) -> bool:
    return dimension <= _LANES_UP_TO and outputs == 1


def block_rows(dimension: int, outputs: int) -> int:
    """How many rows `gram.factor_block` takes at its best."""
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
            A step needs up to three more arrays of that size, and large batches up to 1 GiB.
    """
    return FullCovariance(max_bytes)
