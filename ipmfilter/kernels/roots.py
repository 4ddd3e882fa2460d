"""Three ways to hold the square root F while reflections are applied. They differ in speed only."""

import functools
import operator
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.backend import is_cpu
from ipmfilter.control import FUSED_LENGTH, computed_once, matvec, squared_norm, vecmat
from ipmfilter.kernels.gram import subtract_product


class Pivot(NamedTuple):
    """The row that a reflection singles out."""

    row: Array
    left: Array  # stands in for that row's entry of the left vector
    factor: Array  # scales the row afterwards

    def spread(self, left: Array, rows: Array | int) -> tuple[Array, Array]:
        """The left vector's entry and the factor, for the given rows."""
        chosen = self.row == rows
        return jnp.where(chosen, self.left, left), jnp.where(chosen, self.factor, 1)


class Root(Protocol):
    def times(self, vector: Array) -> Any: ...

    def transposed_times(self, vector: Any) -> Any: ...

    def row(self, index: Array) -> Any: ...

    def squared_length(self, vector: Any) -> Array: ...

    def largest(self, vector: Any) -> tuple[Array, Array]:
        """The index and the value of the entry of greatest size."""

    def turn(self, left: Any, right: Any, pivot: Pivot) -> Self:
        """F - left rightᵀ, with the pivot row then scaled."""

    def close(self) -> Array:
        """F as a matrix."""


def _largest(vector: Array) -> tuple[Array, Array]:
    sizes, places = jnp.abs(vector), jnp.arange(len(vector))
    if len(vector) <= FUSED_LENGTH or not is_cpu():
        index = jnp.argmax(sizes)
        return index, jnp.sum(jnp.where(places == index, vector, 0))
    # Unlike argmax, this is vectorised. The margin allows for kernels that round differently.
    index = jnp.max(jnp.where(sizes >= 0.999 * jnp.max(sizes), places, 0))
    return index, _row(vector, index)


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
        if len(self.root) > FUSED_LENGTH and not is_cpu():
            return _row(self.root, index)
        if len(self.root) > FUSED_LENGTH:
            # A gather: after a slice, JAX 0.10 would copy the root instead of updating it in place.
            places = index * len(self.root) + jnp.arange(len(self.root))
            return self.root.ravel().at[places].get(mode="promise_in_bounds")
        chosen = jnp.arange(len(self.root)) == index
        return jnp.sum(jnp.where(chosen[:, None], self.root, 0), axis=0)

    def turn(self, left: Array, right: Array, pivot: Pivot) -> Self:
        left, factors = pivot.spread(left, jnp.arange(len(left)))
        if not is_cpu():  # fused with a read of another row, the update could not be in place
            left, right, factors = computed_once((left, right, factors))
        return self._replace(root=(self.root - jnp.outer(left, right)) * factors[:, None])


class Deferred(NamedTuple):
    """F = diag(kept) root - leftsᵀ rights. Reflections wait for one matrix product."""

    root: Array
    kept: Array
    lefts: Array
    rights: Array
    used: Array

    @classmethod
    def open(cls, root: Array, capacity: int) -> Self:
        empty = jnp.zeros((capacity, len(root)), root.dtype)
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

    def turn(self, left: Array, right: Array, pivot: Pivot) -> Self:
        left, factors = pivot.spread(left, jnp.arange(len(left)))
        is_next = (jnp.arange(len(self.lefts), dtype=jnp.int32) == self.used)[:, None]
        return self._replace(
            kept=self.kept * factors,
            lefts=jnp.where(is_next, left[None], self.lefts) * factors[None],
            rights=lax.dynamic_update_index_in_dim(
                self.rights, right, self.used, 0, allow_negative_indices=False
            ),
            used=self.used + 1,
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
        entries = computed_once(tuple(vector))
        return computed_once(tuple(_dot(row, entries) for row in self.rows))

    def transposed_times(self, vector: Entries) -> Entries:
        return tuple(_dot(column, vector) for column in zip(*self.rows, strict=True))

    def row(self, index: Array) -> Entries:
        chosen = self.rows[0]
        for place, row in enumerate(self.rows[1:], 1):
            pairs = zip(row, chosen, strict=True)
            chosen = tuple(jnp.where(index == place, new, old) for new, old in pairs)
        return chosen

    def squared_length(self, vector: Entries) -> Array:
        return computed_once(_dot(vector, vector))

    def largest(self, vector: Entries) -> tuple[Array, Array]:
        index, lead = jnp.zeros_like(vector[0]), vector[0]  # a float, for `computed_once`
        for place, entry in enumerate(vector[1:], 1):
            larger = jnp.abs(entry) > jnp.abs(lead)
            index, lead = jnp.where(larger, place, index), jnp.where(larger, entry, lead)
        return computed_once((index, lead))

    def turn(self, left: Entries, right: Entries, pivot: Pivot) -> Self:
        pivot = Pivot(pivot.row, *computed_once(pivot[1:]))

        def turned(index: int) -> Entries:
            own, factor = pivot.spread(left[index], index)
            pairs = zip(self.rows[index], right, strict=True)
            return tuple((entry - own * other) * factor for entry, other in pairs)

        return self._replace(rows=tuple(map(turned, range(len(left)))))
