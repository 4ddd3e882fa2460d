"""One variance a parameter."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ipmfilter.control import vecmat
from ipmfilter.covariance.form import Covariance
from ipmfilter.kernels import gram
from ipmfilter.kernels.observations import Innovations, Observations


class Diagonal(NamedTuple):
    """V = diag(variance)."""

    variance: Array
    exact, learns, correlates = False, True, False  # type: ignore[misc]

    def whiten(self, vectors: Array) -> Array:
        return vectors * jnp.broadcast_to(jnp.sqrt(self.variance), vectors.shape)

    def colour(self, vectors: Array) -> Array:
        return self.whiten(vectors)

    def variances(self) -> Array:
        return self.variance

    def inflate(self, factor: Array) -> "Diagonal":
        return Diagonal(self.variance * factor)

    def add_variance(self, variance: Array) -> "Diagonal":
        return Diagonal(self.variance + variance)

    def add_precision(self, precision: Array) -> "Diagonal":
        return Diagonal(self.variance / (1 + precision * self.variance))

    def condition(self, rows: Observations) -> tuple["Diagonal", Array, Innovations]:
        jacobian = rows.jacobian.reshape(-1, len(self.variance))
        block = gram.factor_block(jnp.inner(jacobian * self.variance[None], jacobian), rows)
        explained = self.variance * jnp.sum(gram.product(block.decorrelate, jacobian) ** 2, axis=0)
        # No more can be learned than all the rows together hold: a floor against rounding.
        least = 1 / jnp.trace(block.innovations)
        form = self.inflate(jnp.maximum(1 - explained, least) * rows.growth()[-1])
        return form, self.variance * vecmat(block.coefficients, jacobian), block.seen


@dataclasses.dataclass(frozen=True)
class DiagonalCovariance(Covariance):
    def identity(self, sizes: Sequence[int], dtype: Any) -> Diagonal:
        return Diagonal(jnp.ones(sum(sizes), dtype))


def diagonal() -> Covariance:
    """One variance a parameter: O(d) memory and time a row.

    All parameters share one innovation variance, so correlated features cannot overshoot.
    """
    return DiagonalCovariance()
