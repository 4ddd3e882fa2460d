"""Conditioning on a block of rows at once, through the Cholesky factor of its innovations."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ipmfilter.backend import is_cpu
from ipmfilter.control import matmul, matvec, root_or_zero, squared_norm, vecmat
from ipmfilter.kernels.observations import Innovations, Observations

_UNTHREADED_ENTRIES = 512
# Bounds on hᵀVh / λ, and on how much of it a block's earlier rows may cancel.
LARGEST_GAIN, _LARGEST_CANCELLATION = 1e4, 300.0


def cholesky(matrix: Array) -> Array:
    if matrix.shape[-1] == 1:
        return jnp.sqrt(matrix)
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def solve_lower(lower: Array, right: Array, transposed: bool = False) -> Array:
    if len(lower) == 1:
        return right / lower
    solve = functools.partial(solve_triangular, lower, lower=True, trans=int(transposed))
    size, columns = right.shape
    # In JAX 0.10 a batch of solves waits for free threads, which several CPU devices leave none of.
    is_small = size <= 64 and columns <= 64 and right.size > _UNTHREADED_ENTRIES
    if not (is_small and is_cpu() and jax.device_count() == 1):
        return solve(right)
    # On larger systems OpenBLAS starts threads, which then spin and slow XLA's own for a while.
    width = _UNTHREADED_ENTRIES // size
    pieces = jnp.pad(right, ((0, 0), (0, -columns % width))).reshape(size, -1, width)
    lowers = lax.broadcast(lower, pieces.shape[1:2])
    solved = solve_triangular(lowers, pieces.swapaxes(0, 1), lower=True, trans=int(transposed))
    return solved.swapaxes(0, 1).reshape(size, -1)[:, :columns]


def subtract_product(matrix: Array, lefts: Array, rights: Array) -> Array:
    """matrix - leftsᵀ rights. The transpose is made first, for a faster kernel on CPUs."""
    return matrix - matmul(lax.optimization_barrier(lefts.T) if is_cpu() else lefts.T, rights)


def gram(vectors: Array) -> Array:
    if len(vectors) == 1:
        return squared_norm(vectors)[None]
    return matmul(vectors, vectors.T)


def product(square: Array, vectors: Array) -> Array:
    return square * vectors if len(square) == 1 else square @ vectors


def rounding_margin(matrix: Array) -> Array:
    """A diagonal the size of a Gram matrix's rounding errors, which keeps it definite."""
    size = len(matrix)
    return jnp.diag(jnp.abs(jnp.diag(matrix)) * (size - 1) ** 0.5 * 4 * jnp.finfo(matrix.dtype).eps)


class Block(NamedTuple):
    """m = n·k observations, factored. W is the matrix whose rows are their Fh."""

    amplitude: Array  # (m,): A, the roots of the weights, forgetting included
    innovations: Array  # (m, m): I + A W Wᵀ A
    lower: Array  # (m, m): its Cholesky factor L
    decorrelate: Array  # (m, m): L⁻¹A
    coefficients: Array  # (m,): the mean shifts by Fᵀ Wᵀ coefficients
    seen: Innovations

    def is_sound(self) -> Array:
        pivots = jnp.diag(self.lower) ** 2
        return jnp.all(jnp.diag(self.innovations) <= _LARGEST_CANCELLATION * pivots)

    def downdate(self, noise_root: Array) -> Array:
        """M such that F - Wᵀ M W F is the new root, under noise of the given Cholesky factor."""
        inner = solve_lower(self.lower + noise_root, self.decorrelate, transposed=True)
        return self.amplitude[:, None] * inner


def factor_block(
    products: Array, rows: Observations, *, largest_gain: float | None = None
) -> Block:
    """Factors rows, given `products` = W Wᵀ.

    Outliers are judged by the predictions made before the block. Observations whose
    hᵀVh / λ passes `largest_gain` are left out; with no such bound a rounding margin is added.
    """
    count, outputs = shape = rows.weight.shape
    growth = jnp.repeat(rows.growth(), outputs)
    before = jnp.diag(products)
    weight = rows.kept_weight(rows.residual, (before * growth).reshape(shape)).ravel()
    if largest_gain is not None:
        weight = jnp.where(weight * growth * before <= largest_gain, weight, 0)
    amplitude = root_or_zero(weight * growth)

    signal = products * jnp.outer(amplitude, amplitude)
    innovations = signal + jnp.eye(len(signal), dtype=signal.dtype)
    if largest_gain is None:
        innovations += rounding_margin(signal)
    lower = cholesky(innovations)
    decorrelate = solve_lower(lower, jnp.diag(amplitude))
    standardised = matvec(decorrelate, rows.residual.ravel())

    # Entry (i, j): how far a unit innovation j moves the later prediction i.
    influence = jnp.tril(products @ decorrelate.T, -1)
    moved = correction = matvec(influence, standardised)
    if outputs > 1:
        row = jnp.repeat(jnp.arange(count), outputs)
        correction = matvec(jnp.where(row[:, None] > row[None], influence, 0), standardised)
    variance = jnp.maximum(before - jnp.sum(influence**2, axis=1), 0) * growth
    fields = correction, rows.residual.ravel() - moved, variance, weight
    seen = Innovations(*(field.reshape(shape) for field in fields))
    coefficients = vecmat(standardised, decorrelate)
    return Block(amplitude, innovations, lower, decorrelate, coefficients, seen)
