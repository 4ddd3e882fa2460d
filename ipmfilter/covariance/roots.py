"""Three ways to hold the square root F while reflections are applied. They differ in speed only."""

import functools
import operator
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import FUSED_LENGTH, matvec, squared_norm, vecmat
from ipmfilter.covariance.gram import subtract_product


class Root(Protocol):
    def times(self, vector: Array) -> Any: ...

    def transposed_times(self, vector: Any) -> Any: ...

    def row(self, index: Array) -> Any: ...

    def squared_length(self, vector: Any) -> Array: ...

    def largest(self, vector: Any) -> tuple[Array, Array]:
        """The index and the value of the entry of greatest size."""

    def replace(self, left: Any, right: Any, index: Array, row: Any, swap: Array) -> Self:
        """F - left rightᵀ, with `row` in place of row `index` if `swap`."""

    def close(self) -> Array:
        """F as a matrix."""


def _largest(vector: Array) -> tuple[Array, Array]:
    index = jnp.argmax(jnp.abs(vector))
    if len(vector) > FUSED_LENGTH:
        return index, lax.dynamic_index_in_dim(
            vector, index, keepdims=False, allow_negative_indices=False
        )
    return index, jnp.sum(jnp.where(jnp.arange(len(vector)) == index, vector, 0))


def _row(matrix: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(
        matrix, index, axis, keepdims=False, allow_negative_indices=False
    )


class Eager(NamedTuple):
    """A matrix that every reflection rewrites."""

    root: Array

    def close(self) -> Array:
        return self.root

    def squared_length(self, vector: Array) -> Array:
        return squared_norm(vector)

    def largest(self, vector: Array) -> tuple[Array, Array]:
        return _largest(vector)

    def times(self, vector: Array) -> Array:
        return matvec(self.root, vector)

    def transposed_times(self, vector: Array) -> Array:
        return vecmat(vector, self.root)

    def row(self, index: Array) -> Array:
        if len(self.root) > FUSED_LENGTH:
            # A gather: after a slice, JAX 0.10 would copy the root instead of updating it in place.
            places = index * len(self.root) + jnp.arange(len(self.root))
            return self.root.ravel().at[places].get(mode="promise_in_bounds")
        return jnp.sum(jnp.where(self._is_row(index), self.root, 0), axis=0)

    def replace(self, left: Array, right: Array, index: Array, row: Array, swap: Array) -> Self:
        rest = self.root - jnp.outer(left, right)
        return self._replace(root=jnp.where(self._is_row(index) & swap, row[None], rest))

    def _is_row(self, index: Array) -> Array:
        return (jnp.arange(len(self.root)) == index)[:, None]


class Deferred(NamedTuple):
    """F = diag(kept) root - leftsᵀ rights. Reflections wait, to be applied in one matrix product.

    Each takes two slots: one for the turn, and one for the row that it replaces.
    """

    root: Array
    kept: Array
    lefts: Array
    rights: Array
    used: Array

    @classmethod
    def open(cls, root: Array, capacity: int) -> Self:
        empty = jnp.zeros((2 * capacity, len(root)), root.dtype)
        return cls(root, jnp.ones_like(root[0]), empty, empty, jnp.zeros((), jnp.int32))

    def close(self) -> Array:
        return subtract_product(self.kept[:, None] * self.root, self.lefts, self.rights)

    def squared_length(self, vector: Array) -> Array:
        return squared_norm(vector)

    def largest(self, vector: Array) -> tuple[Array, Array]:
        return _largest(vector)

    def times(self, vector: Array) -> Array:
        return self.kept * matvec(self.root, vector) - vecmat(
            matvec(self.rights, vector), self.lefts
        )

    def transposed_times(self, vector: Array) -> Array:
        return vecmat(self.kept * vector, self.root) - vecmat(
            matvec(self.lefts, vector), self.rights
        )

    def row(self, index: Array) -> Array:
        own = _row(self.kept, index) * _row(self.root, index)
        return own - vecmat(_row(self.lefts, index, 1), self.rights)

    def replace(self, left: Array, right: Array, index: Array, row: Array, swap: Array) -> Self:
        put = functools.partial(
            lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False
        )
        replaced = (jnp.arange(len(left)) == index) & swap
        slot = jnp.arange(len(self.lefts))[:, None] - self.used
        lefts = jnp.where(slot == 0, left[None], self.lefts)
        return self._replace(
            kept=jnp.where(replaced, 0, self.kept),
            lefts=jnp.where(replaced[None], -(slot == 1).astype(left.dtype), lefts),
            rights=put(self.rights, jnp.stack([right, row]), self.used),
            used=self.used + 2,
        )


Entries = tuple[Array, ...]


def _dot(first: Entries, second: Entries) -> Array:
    return functools.reduce(operator.add, map(operator.mul, first, second))


class Unrolled(NamedTuple):
    """One array an entry. Under `vmap`, the runs then lie along the axis that is vectorised."""

    rows: tuple[Entries, ...]

    @classmethod
    def open(cls, root: Array) -> Self:
        return cls(tuple(tuple(row) for row in root))

    def close(self) -> Array:
        return jnp.asarray(self.rows)

    def times(self, vector: Array) -> Entries:
        entries = lax.optimization_barrier(tuple(vector))
        return lax.optimization_barrier(tuple(_dot(row, entries) for row in self.rows))

    def transposed_times(self, vector: Entries) -> Entries:
        return tuple(_dot(column, vector) for column in zip(*self.rows, strict=True))

    def row(self, index: Array) -> Entries:
        return tuple(lax.select_n(index, *column) for column in zip(*self.rows, strict=True))

    def squared_length(self, vector: Entries) -> Array:
        return _dot(vector, vector)

    def largest(self, vector: Entries) -> tuple[Array, Array]:
        index, lead = jnp.int32(0), vector[0]
        for place, entry in enumerate(vector[1:], 1):
            larger = jnp.abs(entry) > jnp.abs(lead)
            index, lead = jnp.where(larger, place, index), jnp.where(larger, entry, lead)
        return lax.optimization_barrier((index, lead))

    def replace(
        self, left: Entries, right: Entries, index: Array, row: Entries, swap: Array
    ) -> Self:
        index, right, row = lax.optimization_barrier((jnp.where(swap, index, -1), right, row))

        def entry(i: int, j: int) -> Array:
            return jnp.where(index == i, row[j], self.rows[i][j] - left[i] * right[j])

        places = range(len(left))
        return self._replace(rows=tuple(tuple(entry(i, j) for j in places) for i in places))
