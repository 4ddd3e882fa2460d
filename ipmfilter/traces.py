"""What the trace of a user's function holds."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, check_jaxpr

OWN_DERIVATIVE = "custom_jvp_call", "custom_vjp_call"


def detached(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function on copies of the NumPy arrays that it closes over.

    While any trace holds such an array, JAX reuses that conversion of it, with or without x64.
    """

    def run(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
        check_jaxpr(program.jaxpr)  # a TypeError, if a trace of the user's holds one
        copies = [one if isinstance(one, jax.Array) else np.array(one) for one in program.consts]
        outputs = jax.core.eval_jaxpr(program.jaxpr, copies)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return run


def programs(value: Any) -> Iterator[Any]:
    if isinstance(value, ClosedJaxpr | Jaxpr):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from programs(item)


def operations(program: Any, skipping: tuple[str, ...] = ()) -> Iterator[Any]:
    """All of a trace's operations, nested ones too, but for those inside the named ones."""
    for operation in program.eqns:
        yield operation
        if operation.primitive.name not in skipping:
            for inner in programs(list(operation.params.values())):
                yield from operations(inner, skipping)


def is_reversible(program: Any) -> bool:
    """Whether reverse mode is sure to work. It may not pass through a `while_loop`."""
    return all(one.primitive.name != "while" for one in operations(program, OWN_DERIVATIVE))


def is_forward_differentiable(program: Any) -> bool:
    """Forward mode cannot pass through a `custom_vjp`, or its derivative."""
    names = (one.primitive.name for one in operations(program, ("custom_jvp_call",)))
    return not {"custom_vjp_call", "custom_lin"} & set(names)


def constants(program: Any) -> Iterator[Any]:
    """The arrays that a trace closes over."""
    yield from getattr(program, "consts", ())
    yield from (atom.val for atom in program.jaxpr.outvars if isinstance(atom, Literal))
    for operation in operations(program):
        yield from (atom.val for atom in operation.invars if isinstance(atom, Literal))
        for inner in programs(list(operation.params.values())):
            yield from getattr(inner, "consts", ())
