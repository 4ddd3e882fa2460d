"""A metric that does not learn, which makes the filter the incremental proximal method."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from ipmfilter.control import matvec, rarely, root_or_zero, vecmat
from ipmfilter.covariance import gram
from ipmfilter.covariance.rows import Rows, Seen

# Up to this gain, normal equations with one refinement are as accurate as QR, and far faster.
_LARGEST_GAIN = 1e4
_CHOLESKY_FROM = 64


def ridge(matrix: Array, target: Array) -> Array:
    """argmin ‖target - matrix u‖² + ‖u‖², through the smaller of its two systems."""
    count, dimension = matrix.shape
    if count == 1:
        return matrix[0] * (target[0] / (1 + jnp.sum(matrix**2)))
    identity = jnp.eye(min(count, dimension), dtype=matrix.dtype)
    if count >= dimension:
        basis, upper = jnp.linalg.qr(jnp.concatenate([matrix, identity]))
        return solve_triangular(upper, target @ basis[:count])

    def by_qr() -> Array:
        basis, upper = jnp.linalg.qr(jnp.concatenate([matrix.T, identity]))
        return basis[:dimension] @ solve_triangular(upper, target, trans=1)

    def by_cholesky() -> Array:
        factor = gram.cholesky(identity + gram.gram(matrix)), True
        rough = cho_solve(factor, target)
        left_over = target - rough - matvec(matrix, vecmat(rough, matrix))
        return vecmat(rough + cho_solve(factor, left_over), matrix)

    if dimension < _CHOLESKY_FROM:
        return by_qr()
    return rarely(~(jnp.sum(matrix**2) < _LARGEST_GAIN), by_qr, by_cholesky)


class Fixed(NamedTuple):
    """V = rootᵀ root for ever, or I when there is no root."""

    root: Array | None

    def whiten(self, vectors: Array) -> Array:
        return vectors if self.root is None else vectors @ self.root.T

    def colour(self, vectors: Array) -> Array:
        return vectors if self.root is None else vectors @ self.root

    def variances(self) -> Array | float:
        return 1.0 if self.root is None else jnp.sum(self.root**2, axis=0)

    def absorb(self, rows: Rows) -> tuple["Fixed", Array, Seen]:
        whitened = self.whiten(rows.jacobian)
        variance = jnp.sum(whitened**2, axis=-1)
        weight = rows.kept_weight(rows.residual, variance)
        amplitude = root_or_zero(weight)
        matrix = (amplitude[..., None] * whitened).reshape(weight.size, -1)
        shift = self.colour(ridge(matrix, (amplitude * rows.residual).ravel()))
        return self, shift, Seen(jnp.zeros_like(weight), rows.residual, variance, weight)
