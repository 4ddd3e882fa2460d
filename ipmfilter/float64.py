"""Work in float64, whatever JAX's setting, eagerly or inside the user's transformations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from ipmfilter.control import T, is_eager, is_traced
from ipmfilter.frames import unshared
from ipmfilter.model.layout import PyTree


def may_widen(params: PyTree) -> bool:
    """Half precision is a choice of few digits, and float64 has them all."""
    numbers = (
        leaf
        for leaf in jax.tree.leaves(params)
        if isinstance(leaf, float) or hasattr(leaf, "dtype")
    )
    dtypes = [jnp.result_type(leaf) for leaf in numbers]
    return jnp.float32 in dtypes and jnp.float64 not in dtypes


def in_float64(function: Callable[..., T], params: PyTree, *others: Any) -> T:
    """`function(params, *others)` with x64 on. The parameters keep the dtypes they have outside.

    Where x64 is off outside, float64 results come as NumPy arrays, whose arithmetic keeps their
    digits; or rounded, if they are traced. A TypeError means that this work cannot be done so.
    """
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)
    call = functools.partial(function, params, *unshared(others))
    if jax.config.jax_enable_x64:
        return call()
    if is_eager((params, others)):
        with jax.enable_x64():
            results = call()
        if not is_traced(results):  # as they are if the function closes over a tracer
            is_long = lambda leaf: has_dtype(leaf, np.float64) or has_dtype(leaf, np.int64)
            return jax.tree.map(lambda leaf: np.asarray(leaf) if is_long(leaf) else leaf, results)
    return _traced_in_float64(lambda: narrowed(_cast(call(), np.int64, np.int32)))


def _traced_in_float64(function: Callable[[], T]) -> T:
    """JAX differentiates, batches and lowers a trace after the scope has ended, and would fail.

    So the work, and its derivative, enter the trace as programs that are lowered already.
    """
    with jax.enable_x64():
        program, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr, fixed = program.jaxpr, [None if is_traced(one) else one for one in program.consts]
    inputs = {place: one for place, one in enumerate(program.consts) if is_traced(one)}

    def evaluate(inputs: dict[int, Any]) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, list((dict(enumerate(fixed)) | inputs).values()))

    def pull_back(inputs: dict[int, Any], cotangents: dict[int, Any]) -> dict[int, Any]:
        moved = lambda floats: _floats(dict(enumerate(evaluate(inputs | floats))))
        return jax.vjp(moved, _floats(inputs))[1](cotangents)[0]

    def backward(inputs: dict[int, Any], cotangents: list[Any]) -> tuple[dict[int, Any]]:
        arguments = inputs, _floats(dict(enumerate(cotangents)))
        return (dict.fromkeys(inputs) | _lowered(pull_back, *arguments)(*arguments),)

    forward = _lowered(evaluate, inputs)
    run = jax.custom_vjp(forward)
    run.defvjp(lambda inputs: (forward(inputs), inputs), backward)
    return jax.tree.unflatten(jax.tree.structure(shapes), run(inputs))


def _lowered(function: Callable[..., T], *examples: Any) -> Callable[..., T]:
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(jnp.shape(a), a.dtype, weak_type=jax.typeof(a).weak_type),
        examples,
    )
    try:
        with jax.enable_x64():
            return sequential_vmap(jax.export.export(jax.jit(function))(*shapes).call)
    except NotImplementedError as error:  # a callback
        raise TypeError("Under jit, this model needs jax.enable_x64() for float64.") from error


def _floats(arrays: dict[int, Any]) -> dict[int, Any]:
    return {key: a for key, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)}


def _cast(tree: Any, old: Any, new: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, new) if has_dtype(leaf, old) else leaf, tree)


def has_dtype(leaf: Any, dtype: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype == dtype


def promoted(tree: Any) -> Any:
    return _cast(tree, np.float32, np.float64)


def narrowed(tree: Any) -> Any:
    return _cast(tree, np.float64, np.float32)
