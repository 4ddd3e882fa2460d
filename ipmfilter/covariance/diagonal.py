"""One variance a parameter."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ipmfilter.covariance import gram
from ipmfilter.covariance.form import Covariance
from ipmfilter.covariance.rows import Rows, Seen


class Diagonal(NamedTuple):
    """V = diag(std²)."""

    std: Array

    def whiten(self, vectors: Array) -> Array:
        return vectors * jnp.broadcast_to(self.std, vectors.shape)

    def colour(self, vectors: Array) -> Array:
        return self.whiten(vectors)

    def variances(self) -> Array:
        return self.std**2

    def inflate(self, factor: Array) -> "Diagonal":
        return Diagonal(self.std * jnp.sqrt(factor))

    def add_variance(self, variance: Array) -> "Diagonal":
        return Diagonal(jnp.sqrt(self.std**2 + variance))

    def add_precision(self, precision: Array) -> "Diagonal":
        return Diagonal(self.std / jnp.sqrt(1 + precision * self.std**2))

    def absorb(self, rows: Rows) -> tuple["Diagonal", Array, Seen]:
        whitened = self.whiten(rows.jacobian.reshape(-1, len(self.std)))
        block = gram.factor_block(whitened, rows)
        explained = jnp.sum(gram.product(block.decorrelate, whitened) ** 2, axis=0)
        # The variance if all other parameters were known: a floor that rounding cannot cross.
        alone = 1 / (1 + jnp.sum((block.amplitude[:, None] * whitened) ** 2, axis=0))
        left = jnp.maximum(1 - explained, alone) * rows.growth()[-1]
        return Diagonal(self.std * jnp.sqrt(left)), self.colour(block.whitened_shift()), block.seen


@dataclasses.dataclass(frozen=True)
class DiagonalCovariance(Covariance):
    def identity(self, sizes: Sequence[int], dtype: Any) -> Diagonal:
        return Diagonal(jnp.ones(sum(sizes), dtype))


def diagonal() -> Covariance:
    """One variance a parameter: O(d) memory and time a row.

    All parameters share one innovation variance, so correlated features cannot overshoot.
    """
    return DiagonalCovariance()
