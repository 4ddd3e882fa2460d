"""Control flow and small products that stay cheap under `vmap` and XLA's CPU backend."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ipmfilter.backend import is_cpu

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

#: In `X | MaybeNone`, as in typeshed: the options decide whether it is None, and callers know.
MaybeNone = Any

# Up to this length a fused multiply and sum beats a library call.
FUSED_LENGTH = 16
# From here on, JAX 0.10 would hand that sum to a library that is slow on short rows.
_MANY_ROWS = 256
# To sum longer columns in one go, a GPU may first write out all the terms.
_LONG_COLUMN = 512


@custom_vmap
def _in_any_run(flag: Array) -> Array:
    return flag


@_in_any_run.def_vmap
def _reduce_over_runs(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return _in_any_run(jnp.any(flag)), False


def recomputed(function: Function) -> Function:
    """For a loop's body or a branch: `grad` stores its inputs alone, and runs it again."""
    return cast(Function, jax.checkpoint(function, prevent_cse=False))


def rarely(needed: Array | bool, rare: Callable[[], T], usual: Callable[[], T]) -> T:
    """`lax.cond` that stays a branch under `vmap`, where `cond` would run both sides.

    All runs take `rare` when any needs it, so it must be right for those that do not.
    """
    if not is_traced(needed):
        return rare() if needed else usual()
    # Otherwise `grad` would fill the rare branch's stored values with zeros on every usual step.
    return lax.cond(_in_any_run(needed), recomputed(rare), usual)


def only_if(needed: Array, change: Callable[[T], T], tree: T) -> T:
    """`change(tree)` where it is needed, which is seldom."""
    return rarely(needed, lambda: optax.tree.where(needed, change(tree), tree), lambda: tree)


def at_times(needed: Array, change: Callable[[T], T], tree: T) -> T:
    """`only_if` for a cheap change. An accelerator would wait for the host to pick a branch."""
    if is_cpu():
        return only_if(needed, change, tree)
    return optax.tree.where(needed, change(tree), tree)


def in_groups(rows: T, length: int) -> T:
    """Splits the first axis of each array into groups of `length`, padded with zeros."""

    def split(field: Array) -> Array:
        padding = [(0, -len(field) % length)] + [(0, 0)] * (field.ndim - 1)
        return jnp.pad(field, padding).reshape(-1, length, *field.shape[1:])

    return jax.tree.map(split, rows)


def ungrouped(groups: T, count: int) -> T:
    return jax.tree.map(lambda field: field.reshape(-1, *field.shape[2:])[:count], groups)


def scan_where(
    visit: Callable[[T, Any], tuple[T, Any]], carry: T, items: Any, wanted: Array, blank: Any = None
) -> tuple[T, Any]:
    """`lax.scan` that skips the items which no run wants. Their output is `blank`.

    A branch may copy the carry, or wait for the host, so they are skipped about √n at a time.
    """
    count, group = len(wanted), math.isqrt(len(wanted))

    def fold(step: Callable[[T, Any], Any], blank: Any, carry: T, pairs: Any) -> tuple[T, Any]:
        def skipping(carry: T, pair: Any) -> tuple[T, Any]:
            return rarely(jnp.any(pair[1]), lambda: step(carry, pair), lambda: (carry, blank))

        return lax.scan(skipping, carry, pairs)

    inner = functools.partial(fold, lambda carry, pair: visit(carry, pair[0]), blank)
    blanks = jax.tree.map(lambda field: lax.broadcast(field, (group,)), blank)
    carry, outputs = fold(inner, blanks, carry, in_groups((items, wanted), group))
    return carry, ungrouped(outputs, count)


def runs_side_by_side(tree: Any) -> int:
    """How many runs an enclosing `vmap` is tracing these arrays for; 1 if there is none."""
    sizes = [1]

    @custom_vmap
    def probe(flags: list[Array]) -> list[Array]:
        return flags

    @probe.def_vmap
    def note(size: int, batched: list[list[bool]], flags: list[Array]) -> tuple[Any, Any]:
        sizes.append(size)
        return probe(flags), batched[0]

    traced = [leaf for leaf in jax.tree.leaves(tree) if is_traced(leaf)]
    if traced:
        probe([leaf.ravel()[:1] == leaf.ravel()[:1] for leaf in traced])
    return math.prod(sizes)


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_eager(tree: Any) -> bool:
    """Whether work on these arrays gives values. Under `jit`, even constants are traced."""
    return not is_traced((tree, lax.iota(jnp.int32, 1)))


def computed_once(tree: T) -> T:
    """The same floats, kept from being recomputed inside each kernel that reads them.

    On CPUs JAX 0.10 fuses through `optimization_barrier`, but no version repeats a division.
    """
    if not is_cpu():
        return lax.optimization_barrier(tree)
    return jax.tree.map(lambda x: x / jnp.where(jnp.isnan(x), x, 1), tree)


def _vector_product(first: Array, second: Array) -> Array:
    # A CPU always multiplies in full precision. Asking for it there only selects a slow kernel.
    on_cpu = functools.partial(jnp.matmul, precision="default")
    return lax.platform_dependent(first, second, cpu=on_cpu, default=jnp.matmul)


def matmul(first: Array, second: Array) -> Array:
    """A GPU's compiler tunes each matrix product for a second or more. A thin one gains nothing."""
    sizes = sorted((*first.shape, second.shape[1]))
    if is_cpu() or len(sizes) != 3 or sizes[0] > FUSED_LENGTH or sizes[1] > 2 * FUSED_LENGTH:
        return first @ second
    return jnp.sum(first[:, :, None] * second[None], axis=1)


def matvec(matrix: Array, vector: Array) -> Array:
    """Contracts the last axis of `matrix` with `vector`."""
    if is_cpu() and vector.size <= FUSED_LENGTH and matrix.size >= _MANY_ROWS * vector.size:
        return functools.reduce(jnp.add, (matrix[..., i] * vector[i] for i in range(vector.size)))
    if vector.size <= FUSED_LENGTH or matrix.size == vector.size:
        return jnp.sum(matrix * lax.broadcast(vector, matrix.shape[:-1]), axis=-1)
    return _vector_product(matrix, vector)


def vecmat(vector: Array, matrix: Array) -> Array:
    if matrix.size <= FUSED_LENGTH**2 or vector.size == 1:
        return jnp.sum(vector[:, None] * matrix, axis=0)
    if not is_cpu() and len(vector) > _LONG_COLUMN:
        terms = in_groups(vector[:, None] * matrix, 2 * math.isqrt(len(vector)))
        return jnp.sum(lax.optimization_barrier(jnp.sum(terms, axis=1)), axis=0)
    return _vector_product(vector, matrix)


def squared_norm(vectors: Array) -> Array:
    """Along the last axis."""
    if vectors.shape[-1] > 32 and vectors.size == vectors.shape[-1]:
        return _vector_product(vectors.ravel(), vectors.ravel()).reshape(vectors.shape[:-1])
    return jnp.sum(vectors**2, axis=-1)


def norm(vectors: Array, axis: int = -1) -> Array:
    """The Euclidean norm, even where the squares would overflow or vanish."""
    if vectors.shape[axis] == 1:
        return jnp.abs(jnp.squeeze(vectors, axis))
    largest = lax.stop_gradient(jnp.max(jnp.abs(vectors), axis=axis, keepdims=True))
    squares = jnp.sum((vectors / jnp.where(largest > 0, largest, 1)) ** 2, axis=axis)
    return jnp.squeeze(largest, axis) * root_or_zero(squares)


def divide(top: Array | float, bottom: Array, default: Array | float = 0.0) -> Array:
    """`top / bottom`, or `default` where `bottom` is not positive, with finite gradients."""
    defined = bottom > 0
    return jnp.where(defined, top / jnp.where(defined, bottom, 1), default)


def root_or_zero(square: Array) -> Array:
    """A square root whose gradient at zero is zero."""
    zero = square <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, square)))


def unbiased_quotient(top: Array, bottom: Array) -> Array:
    """An accelerator's division may be an ulp or two off, always the same way."""
    rough = top / bottom
    return rough if is_cpu() else rough + (top - rough * bottom) / bottom


def unbiased_root(square: Array) -> Array:
    """Likewise its square root."""
    rough = jnp.sqrt(square)
    return rough if is_cpu() else rough + (square - rough * rough) / (2 * rough)


def saturating_add(counter: Array, amount: Array | int) -> Array:
    return jnp.minimum(counter, jnp.iinfo(counter.dtype).max - amount).astype(counter.dtype) + (
        jnp.asarray(amount, counter.dtype)
    )
