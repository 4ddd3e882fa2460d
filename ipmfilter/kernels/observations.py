"""What a measurement update is given, and what it reports back."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import MaybeNone, in_groups, matvec, root_or_zero, ungrouped, vecmat

Carry = TypeVar("Carry")


def ages(decay: Array | None) -> Array | float:
    """(n, 1): what forgetting leaves of each row after the last."""
    if decay is None or len(decay) == 1:
        return 1.0
    return jnp.exp(decay - lax.associative_scan(jnp.add, decay, reverse=True))[:, None]


class Observations(NamedTuple):
    """n rows of k linear observations each: residual ~ N(jacobian @ shift, 1 / weight)."""

    jacobian: Array  # (n, k, d)
    residual: Array  # (n, k)
    weight: Array  # (n, k); zero where nothing was observed
    gate: Array | MaybeNone = None  # (n, k); largest squared standardised innovation that is kept
    decay: Array | None = None  # (n,); minus the log of the forgetting before each row

    def growth(self) -> Array:
        """(n,): the factor by which forgetting has widened V when each row arrives."""
        count = len(self.weight)
        if self.decay is None:
            return jnp.ones(count, self.weight.dtype)
        return jnp.exp(matvec(jnp.tri(count, dtype=self.decay.dtype), self.decay))

    def fade(self) -> Array | float:
        """What forgetting leaves of earlier data after these rows."""
        return 1.0 if self.decay is None else jnp.exp(-jnp.sum(self.decay))

    def ages(self) -> Array | float:
        return ages(self.decay)

    def moved_by(self, shift: Array) -> "Observations":
        """The same observations, seen from a mean that has moved."""
        return self._replace(residual=self.residual - matvec(self.jacobian, shift))

    def kept_weight(self, innovation: Array, variance: Array) -> Array:
        """The weights without outliers, given each innovation and the model's variance."""
        if self.gate is None:
            return self.weight
        outlier = self.weight * innovation**2 > self.gate * (1 + self.weight * variance)
        return jnp.where(outlier, 0, self.weight)

    def column_norms(self, earlier: Array, weight: Array) -> Array:
        """The norms of the weighted design's columns, with these rows added.

        A column ages only while it is not zero: a huge cell fades, and a resting category keeps
        its scale.
        """
        earlier, weight, rows = lax.stop_gradient((earlier, weight, self))
        jacobian = rows.jacobian.reshape(weight.size, -1)
        amplitude = root_or_zero(weight * rows.ages()).reshape(-1, 1)
        if rows.decay is not None:
            decay = jnp.where(weight > 0, rows.decay[:, None], 0) / weight.shape[1]
            earlier *= jnp.exp(-vecmat(decay.ravel(), (jacobian != 0).astype(decay.dtype)) / 2)
        if len(jacobian) == 1:
            return jnp.hypot(earlier, amplitude[0] * jacobian[0])
        # In units of the earlier norms the squares stay in range, unless a column grows wildly.
        unit = jnp.where(earlier > 0, earlier, 1)
        squares = vecmat(amplitude[:, 0] ** 2, (jacobian / unit[None]) ** 2)
        return unit * jnp.sqrt(jnp.where(earlier > 0, 1 + squares, squares))


class Innovations(NamedTuple):
    """How each observation looked when its turn came. All fields have shape (n, k)."""

    correction: Array  # how far the earlier rows had moved its prediction
    innovation: Array
    variance: Array  # hᵀVh
    weight: Array  # zero for outliers
    diffuse: Array | None = None  # the root of hᵀV∞h, where it met an undetermined direction

    def is_finite(self) -> Array:
        """Which observations were learned from, and had a prediction of finite variance."""
        learned = self.weight > 0
        return learned if self.diffuse is None else learned & (self.diffuse == 0)


class Attempt(NamedTuple):
    """A fast kernel's try at a block. `finish` gives the new form and the shift of the mean."""

    sound: Array | bool  # whether it equals the rows taken one by one
    innovations: Innovations
    finish: Callable[[], tuple[Any, Array]]


Condition = Callable[[Carry, Observations], tuple[Carry, Array, Innovations]]


def scan_in_blocks(
    visit: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, rows: Any, size: int
) -> tuple[Carry, Any]:
    """Scans over near-equal blocks of at most `size` rows, padded with zeros."""
    count = len(jax.tree.leaves(rows)[0])
    blocks = -(-count // size)
    carry, outputs = lax.scan(visit, carry, in_groups(rows, -(-count // blocks)))
    return carry, ungrouped(outputs, count)


def by_outputs(condition: Condition[Carry], size: int) -> Condition[Carry]:
    """Takes one row's outputs `size` at a time, each group starting where the last ended."""

    def advance(before: tuple[Carry, Array], group: Observations) -> tuple[Any, Innovations]:
        carry, more, seen = condition(before[0], group.moved_by(before[1]))
        return (carry, before[1] + more), seen

    def grouped(carry: Carry, row: Observations) -> tuple[Carry, Array, Innovations]:
        if row.weight.shape[1] <= size:
            return condition(carry, row)
        start = carry, jnp.zeros(row.jacobian.shape[-1], row.jacobian.dtype)
        (carry, shift), seen = scan_in_blocks(advance, start, transposed(row), size)
        seen = transposed(seen)
        # A row's prediction must not profit from its own other outputs.
        return carry, shift, seen._replace(correction=jnp.zeros_like(seen.correction))

    return grouped


def transposed(fields: Any) -> Any:
    """One row of k outputs as k rows of one, or back."""
    return jax.tree.map(lambda field: jnp.swapaxes(field, 0, 1), fields)
