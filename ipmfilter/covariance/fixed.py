"""A metric that does not learn, which makes the filter the incremental proximal method."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ipmfilter.control import root_or_zero
from ipmfilter.kernels.least_squares import ridge
from ipmfilter.kernels.observations import Innovations, Observations


class Fixed(NamedTuple):
    """V = rootᵀ root for ever, or I when there is no root."""

    root: Array | None
    exact, learns = False, False  # type: ignore[misc]

    def whiten(self, vectors: Array) -> Array:
        return vectors if self.root is None else vectors @ self.root.T

    def colour(self, vectors: Array) -> Array:
        return vectors if self.root is None else vectors @ self.root

    def variances(self) -> Array | float:
        return 1.0 if self.root is None else jnp.sum(self.root**2, axis=0)

    def condition(self, rows: Observations) -> tuple["Fixed", Array, Innovations]:
        whitened = self.whiten(rows.jacobian)
        variance = jnp.sum(whitened**2, axis=-1)
        weight = rows.kept_weight(rows.residual, variance)
        amplitude = root_or_zero(weight)
        matrix = (amplitude[..., None] * whitened).reshape(weight.size, -1)
        shift = self.colour(ridge(matrix, (amplitude * rows.residual).ravel()))
        return self, shift, Innovations(jnp.zeros_like(weight), rows.residual, variance, weight)
