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

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

#: In `X | MaybeNone`, as in typeshed: the options decide whether it is None, and callers know.
MaybeNone = Any

# Up to this length a fused multiply and sum beats a library call.
FUSED_LENGTH = 16
# From here on, JAX 0.10 would hand that sum to a library that is slow on short rows.
_MANY_ROWS = 256


@custom_vmap
def _in_any_run(flag: Array) -> Array:
    return flag


@_in_any_run.def_vmap
def _reduce_over_runs(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return _in_any_run(jnp.any(flag)), False


def recomputed(function: Function) -> Function:
    """For a loop's body or a branch: `grad` stores its inputs alone, and runs it again."""
    return cast(Function, jax.checkpoint(function, prevent_cse=False))


def rarely(needed: Array, rare: Callable[[], T], usual: Callable[[], T]) -> T:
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


def scan_where_positive(visit: Callable[[T, Array, Array], T], carry: T, values: Array) -> T:
    """Folds `visit(carry, index, value)` over the positive values.

    A branch may copy the carry, so the idle ones are skipped about √n at a time.
    `visit` must change nothing at a value of zero.
    """
    count, group = len(values), math.isqrt(len(values))
    order = jnp.argsort(values <= 0)
    items = [jnp.pad(a, (0, -count % group)).reshape(-1, group) for a in (order, values[order])]

    def fold(step: Callable[..., T], carry: T, *items: Array) -> T:
        def skipping(carry: T, item: Any) -> tuple[T, None]:
            return rarely(jnp.any(item[1] > 0), lambda: step(carry, *item), lambda: carry), None

        return lax.scan(skipping, carry, items)[0]

    return fold(functools.partial(fold, visit), carry, *items)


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
    return jax.tree.map(lambda x: x / jnp.where(jnp.isnan(x), x, 1), tree)


def _vector_product(first: Array, second: Array) -> Array:
    # A CPU always multiplies in full precision. Asking for it there only selects a slow kernel.
    on_cpu = functools.partial(jnp.matmul, precision="default")
    return lax.platform_dependent(first, second, cpu=on_cpu, default=jnp.matmul)


def matvec(matrix: Array, vector: Array) -> Array:
    """Contracts the last axis of `matrix` with `vector`."""
    if vector.size <= FUSED_LENGTH and matrix.size >= _MANY_ROWS * vector.size:
        return functools.reduce(jnp.add, (matrix[..., i] * vector[i] for i in range(vector.size)))
    if vector.size <= FUSED_LENGTH or matrix.size == vector.size:
        return jnp.sum(matrix * lax.broadcast(vector, matrix.shape[:-1]), axis=-1)
    return _vector_product(matrix, vector)


def vecmat(vector: Array, matrix: Array) -> Array:
    if matrix.size <= FUSED_LENGTH**2 or vector.size == 1:
        return jnp.sum(vector[:, None] * matrix, axis=0)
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


def saturating_add(counter: Array, amount: Array | int) -> Array:
    return jnp.minimum(counter, jnp.iinfo(counter.dtype).max - amount).astype(counter.dtype) + (
        jnp.asarray(amount, counter.dtype)
    )
