"""Least squares on whole matrices, by QR."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from ipmfilter.control import divide, matvec, norm, rarely, root_or_zero, vecmat
from ipmfilter.kernels import gram, precision
from ipmfilter.kernels.diffuse import tolerance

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


def triangle(*blocks: Array) -> Array:
    """The information root of stacked rows."""
    return jnp.linalg.qr(jnp.concatenate(blocks), mode="r")


def _by_qr(root: Array, rows: Array) -> Array:
    return triangle(rows, root)[: len(root)]


@jax.custom_jvp
def with_rows(root: Array, rows: Array) -> Array:
    """An information root [R | q], of shape (d, d + 1), after more rows [M | r]."""
    if len(rows) < len(root) or len(root) < _CHOLESKY_FROM:
        return _by_qr(root, rows)
    sound, finish = precision.onto_root(root, rows)
    return rarely(~sound, lambda: _by_qr(root, rows), finish)


# An unsound try holds infinities, which would spoil even the derivative of the other branch.
with_rows.defjvp(lambda primals, tangents: jax.jvp(_by_qr, primals, tangents))


def dependent_columns(matrix: Array) -> Array:
    """Which columns the earlier ones explain, to within rounding."""
    matrix, size = lax.stop_gradient(matrix), matrix.shape[1]
    # Without damping, one dependent column's rounding errors would spoil the later pivots.
    damping = tolerance(matrix) * jnp.eye(size, dtype=matrix.dtype)
    upper = triangle(divide(matrix, norm(matrix, axis=0)[None]), damping)
    return jnp.sum(solve_triangular(upper, damping) ** 2, axis=0) > 0.5


def invert(matrix: Array, target: Array, free: Array) -> tuple[Array, Array, Array]:
    """Least squares with the `free` parameters held still.

    Returns the root of V as `kernels.diffuse` lays it out, the solution, and half the log
    determinant of the information.
    """
    held = jnp.diag(free.astype(matrix.dtype))
    basis, upper = jnp.linalg.qr(jnp.concatenate([jnp.where(free[None], 0, matrix), held]))
    right = basis[: len(matrix)].T @ jnp.column_stack([matrix, target])
    solved = jnp.where(free[:, None], 0, solve_triangular(upper, right)).T
    finite = jnp.where(
        free[None], 0, solve_triangular(upper, jnp.eye(len(held), dtype=held.dtype)).T
    )
    root = jnp.where(free[:, None], held - solved[:-1], finite)
    return root, solved[-1], jnp.sum(jnp.log(jnp.abs(jnp.diag(upper))))


def rows_of(information: Array) -> Array:
    """Rows whose Gram matrix is the positive part of a symmetric matrix. Not differentiable."""
    information = lax.stop_gradient(information)
    scale = root_or_zero(jnp.diag(information))
    values, vectors = jnp.linalg.eigh(divide(divide(information, scale[None]), scale[:, None]))
    values = jnp.where(values > tolerance(values) * values[-1], values, 0)
    return jnp.sqrt(values)[:, None] * vectors.T * scale[None]
