"""Keys for compiled programs: what a function computes, whichever object it is.

`jit` goes by identity, so it misses that a function reads a changed variable, and it compiles an
inline lambda anew at each call.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from ipmfilter.traces import OWN_DERIVATIVE, detached, is_reversible, operations, programs

_LARGEST_READ = 2**16  # bytes; a larger JAX array is known by identity, since it cannot change


class Keyed:
    """Stands for `value`, and equals whatever has the same `key`."""

    def __init__(self, value: Any, key: Hashable):
        self.value: Any = value.value if isinstance(value, Keyed) else value
        self.key, self._hash = key, hash(key)

    def __call__(self, *arguments: Any) -> Any:
        return self.value(*arguments)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and self.key == other.key


class Fingerprint(NamedTuple):
    description: Hashable
    reads_numpy: bool

    def keying(self, function: Callable[..., Any], *more: Hashable) -> Keyed:
        return Keyed(detached(function) if self.reads_numpy else function, (self, *more))


def fingerprint(function: Callable[..., Any], *examples: Any) -> Fingerprint:
    """Of the function on arguments like these, and of its derivative in the first."""
    program, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
    key = _describe(program), jax.tree.structure(shapes)
    reads_numpy = not all(isinstance(one, jax.Array) for one in program.consts)
    has_rules = any(one.primitive.name in OWN_DERIVATIVE for one in operations(program))
    if not (has_rules and is_reversible(program) and jax.tree.leaves(examples[0])):
        return Fingerprint(key, reads_numpy)

    def floats(*arguments: Any) -> list[Any]:
        outputs = jax.tree.leaves(function(*arguments))
        return [leaf for leaf in outputs if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]

    def derivative(first: Any, *others: Any) -> Any:
        value, pullback = jax.vjp(lambda first: floats(first, *others), first)
        return pullback(value)

    return Fingerprint((key, _describe(jax.make_jaxpr(derivative)(*examples))), reads_numpy)


def digest(array: Any) -> bytes:
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            array = jax.random.key_data(array)
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).digest()


def describe_operation(operation: Any) -> Hashable:
    settings = operation.params
    if operation.primitive.name.startswith("custom_"):  # its rules are new objects in each trace
        settings = {name: list(programs(value)) for name, value in settings.items()}
    shapes = tuple(atom.aval for atom in operation.invars)
    return operation.primitive, shapes, _describe(list(settings.items()))


def _describe(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, np.ndarray):
        return _describe_array(value)
    if not isinstance(value, ClosedJaxpr | Jaxpr):
        return value if isinstance(value, Hashable) else Keyed(value, id(value))

    program, numbers = getattr(value, "jaxpr", value), {}  # type: ignore[var-annotated]

    def names(atoms: Any) -> tuple:
        return tuple(
            _describe_array(a.val)
            if isinstance(a, Literal)
            else numbers.setdefault(a, len(numbers))
            for a in atoms
        )

    return (
        tuple(map(_describe_array, getattr(value, "consts", ()))),
        names([*program.constvars, *program.invars]),
        tuple((describe_operation(e), names(e.invars), names(e.outvars)) for e in program.eqns),
        names(program.outvars),
    )


def _describe_array(array: Any) -> Any:
    if isinstance(array, jax.core.Tracer) or (
        isinstance(array, jax.Array)
        and (array.nbytes > _LARGEST_READ or not array.is_fully_addressable)
    ):
        return Keyed(array, id(array))
    return np.shape(array), getattr(array, "dtype", type(array)), digest(array)
