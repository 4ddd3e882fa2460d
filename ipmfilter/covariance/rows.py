"""What every covariance form is given, and what it reports back."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import matvec

Carry = TypeVar("Carry")


class Rows(NamedTuple):
    """n rows of k linear observations each: residual ~ N(jacobian @ shift, 1 / weight)."""

    jacobian: Array  # (n, k, d)
    residual: Array  # (n, k)
    weight: Array  # (n, k); zero where nothing was observed
    gate: Array | None = None  # (n, k); largest squared standardised innovation that is kept
    decay: Array | None = None  # (n,); minus the log of the forgetting before each row
    drifts: Array | None = None  # (n,); 1 where the random walk takes a step before the row

    def growth(self) -> Array:
        """(n,): the factor by which forgetting has widened V when each row arrives."""
        count = len(self.weight)
        if self.decay is None:
            return jnp.ones(count, self.weight.dtype)
        return jnp.exp(matvec(jnp.tri(count, dtype=self.decay.dtype), self.decay))

    def moved_by(self, shift: Array) -> "Rows":
        """The same observations, seen from a mean that has moved."""
        return self._replace(residual=self.residual - matvec(self.jacobian, shift))

    def kept_weight(self, innovation: Array, variance: Array) -> Array:
        """The weights without outliers, given each innovation and the model's variance."""
        if self.gate is None:
            return self.weight
        outlier = self.weight * innovation**2 > self.gate * (1 + self.weight * variance)
        return jnp.where(outlier, 0, self.weight)


class Seen(NamedTuple):
    """How each observation looked when its turn came. All fields have shape (n, k)."""

    correction: Array  # how far the earlier rows had moved its prediction
    innovation: Array
    variance: Array  # hᵀVh
    weight: Array  # zero for outliers


Absorb = Callable[[Carry, Rows], tuple[Carry, Array, Seen]]


def in_chunks(absorb: Absorb[Carry], size: int) -> Absorb[Carry]:
    """Applies `absorb` to `size` rows at a time, each chunk starting where the last ended."""

    def chunked(carry: Carry, rows: Rows) -> tuple[Carry, Array, Seen]:
        count, _, dimension = rows.jacobian.shape
        if count <= size:
            return absorb(carry, rows)
        chunks = -(-count // size)
        length = -(-count // chunks)

        def split(field: Array) -> Array:
            padding = [(0, chunks * length - count)] + [(0, 0)] * (field.ndim - 1)
            return jnp.pad(field, padding).reshape(chunks, length, *field.shape[1:])

        def advance(before: tuple[Carry, Array], chunk: Rows) -> tuple[tuple[Carry, Array], Seen]:
            carry, shift = before
            moved = matvec(chunk.jacobian, shift)
            carry, more, seen = absorb(carry, chunk._replace(residual=chunk.residual - moved))
            return (carry, shift + more), seen._replace(correction=seen.correction + moved)

        start = carry, jnp.zeros(dimension, rows.jacobian.dtype)
        (carry, shift), seen = lax.scan(advance, start, jax.tree.map(split, rows))
        return carry, shift, jax.tree.map(lambda f: f.reshape(chunks * length, -1)[:count], seen)

    return chunked
