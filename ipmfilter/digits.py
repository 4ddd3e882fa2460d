"""float64 where float32 would lose the answer, whatever JAX's setting.

Such work runs in a scope where x64 is on, with the parameters promoted. Outside, checkpointers
and `jit` would round float64 arrays. So a *wide* state has float32 arrays like any other, and
their float64 values as raw bits in its field `digits`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from ipmfilter.control import T, is_eager, is_traced
from ipmfilter.frames import spaced_rows, unshared
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.state import FilterState, filter_states, map_filter_states

#: float32 holds every whole number up to this one.
WHOLE_NUMBERS = 2**24
_LARGEST_OFFSET = 1e3  # of a column, in units of its range
_FEW, _UNSEEN_RANGE = 8, 100.0  # the range assumed of a column with few values
_SQUARABLE = 1e16  # sums of squares need this much room, up or down
_CORRUPT = 1e19  # float32 skips such a cell
_SAMPLE_ROWS = 64
_MARK = 3  # the entry of `schema` that is set in a wide state


def needs_float64(x: Any, y: Any = None) -> bool:
    """Whether the data's own sizes rule float32 out. Floats on a device have no digits to save."""
    for leaf, is_input in [(a, True) for a in jax.tree.leaves(x)] + [(y, False)] * (y is not None):
        if is_traced(leaf) or not leaf.size:
            continue
        if jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize >= 4:
            leaf = np.asarray(leaf)
            if leaf.max() > WHOLE_NUMBERS or leaf.min() < -WHOLE_NUMBERS:
                return True
        elif leaf.dtype != np.float64 and not (isinstance(leaf, np.ndarray) and leaf.dtype == "f"):
            continue
        sample = _sample(leaf)
        if _is_out_of_range(sample):
            return True
        sample[np.abs(sample) > _CORRUPT] = np.nan
        # A model may take large inputs from each other, or use their last digits, as of times.
        large = np.sum((np.abs(sample) > WHOLE_NUMBERS) & _is_rounded(sample), axis=0)
        if is_offset(sample) or is_input and np.any(large > len(sample) / 4):
            return True
    return False


def _sample(leaf: Any) -> np.ndarray:
    leaf = np.asarray(leaf)
    if leaf.ndim == 1 and 0 < np.count_nonzero(gaps := np.isnan(leaf)) < len(leaf):
        leaf = leaf[~gaps]
    return spaced_rows(leaf, _SAMPLE_ROWS).astype(float)


def _is_rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.abs(values - values.astype(np.float32)) > 0


def _is_out_of_range(values: np.ndarray) -> bool:
    """Whether some column's unit is too large or small to square. One huge value is no unit."""
    sizes = np.where(np.isfinite(values), np.abs(values), np.nan)
    least, largest = (
        np.fmin.reduce(np.where(sizes > _SQUARABLE, sizes, np.nan)),
        np.fmax.reduce(sizes),
    )
    huge = (np.sum(sizes > _SQUARABLE, axis=0) > len(sizes) / 2) & (least < largest)
    return bool(np.any(huge | (largest > 0) & (largest < 1 / _SQUARABLE)))


def is_offset(values: np.ndarray) -> bool:
    """Whether some column is far from zero. A few values do not tell how wide it will be."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    changes = np.sum(np.abs(np.diff(values, axis=0)) > 0, axis=0)
    span = np.where(changes >= _FEW, high - low, np.fmax(high - low, _UNSEEN_RANGE))
    return bool(np.any(np.maximum(-low, high) > _LARGEST_OFFSET * span))


def is_rounded(arrays: Any) -> bool:
    """Whether float32 drops digits of the data."""
    wide = (leaf for leaf in jax.tree.leaves(arrays) if leaf.dtype.itemsize > 4)
    return any(np.any(_is_rounded(_sample(leaf))) for leaf in wide)


def is_wide(state: PyTree) -> bool:
    for own in filter_states(state):
        if own.digits is None and not is_traced(own.schema) and np.asarray(own.schema)[_MARK]:
            raise ValueError(
                "This state needed float64, and has lost its `digits`. Restore the checkpoint with "
                "no target, and pass that to migrate(saved, optimizer, params)."
            )
    return any(own.digits is not None for own in filter_states(state))


def may_widen(params: PyTree) -> bool:
    """Half precision is a choice of few digits, and float64 has them all."""
    leaves = (
        leaf for leaf in jax.tree.leaves(params) if np.isscalar(leaf) or hasattr(leaf, "dtype")
    )
    dtypes = {np.dtype(jax.dtypes.canonicalize_dtype(jnp.result_type(leaf))) for leaf in leaves}
    return np.dtype("float32") in dtypes and np.dtype("float64") not in dtypes


def can_be_widened(state: PyTree) -> bool:
    """float64 would take the rounding errors in a direction of infinite variance for data."""
    forms = (own.covariance for own in filter_states(state) if own.sent is not None)
    return not is_traced(state) and all(
        np.count_nonzero(np.asarray(form.root)[free := np.asarray(form.free)]) == free.sum()
        for form in forms
    )


def in_float64(function: Callable[..., T], params: PyTree, *others: Any) -> T:
    """`function(params, *others)` with x64 on. The parameters keep the dtypes they have outside.

    Where x64 is off outside, float64 results come as NumPy arrays, whose arithmetic keeps their
    digits; or rounded, if they are traced. A TypeError means that this work cannot be done so.
    """
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)
    call = functools.partial(function, params, *unshared(others))
    if jax.config.jax_enable_x64:
        return call()
    if not is_eager((params, others)):
        return _traced_in_float64(
            lambda: _cast(_cast(call(), np.float64, np.float32), np.int64, np.int32)
        )
    with jax.enable_x64():
        results = call()
    is_long = lambda leaf: getattr(leaf, "dtype", None) in (np.float64, np.int64)
    return jax.tree.map(lambda a: np.asarray(a) if is_long(a) and not is_traced(a) else a, results)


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
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=jax.typeof(a).weak_type),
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
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, new) if _has(leaf, old) else leaf, tree)


def _has(leaf: Any, dtype: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype == dtype


def promoted(tree: Any) -> Any:
    return _cast(tree, np.float32, np.float64)


def promoted_params(params: PyTree, opened_state: PyTree) -> PyTree:
    """With the digits that the state has kept for them."""
    found = filter_states(opened_state)
    if len(found) != 1:
        return promoted(params)
    mean = found[0].mean
    return Layout(promoted(params), mean).params_at(Layout(params, mean).current())


@jax.jit
def opened(state: PyTree) -> PyTree:
    """Any state in float64."""

    def with_digits(own: FilterState) -> FilterState:
        if own.digits is None:
            return own
        exact, start = lax.bitcast_convert_type(jnp.asarray(own.digits), jnp.float64), 0

        def restore(leaf: Any) -> Any:
            nonlocal start
            if not _has(leaf, np.float32):
                return leaf
            value, start = exact[start : start + leaf.size].reshape(leaf.shape), start + leaf.size
            # The float32 array decides, in case the user has edited it, and carries the gradient.
            change = jnp.where(jnp.isfinite(leaf), leaf - lax.stop_gradient(leaf), 0)
            return jnp.where(
                value.astype(leaf.dtype) == leaf, value + promoted(change), promoted(leaf)
            )

        return jax.tree.map(restore, own._replace(digits=None, schema=own.schema.at[_MARK].set(0)))

    return promoted(map_filter_states(with_digits, state))


@jax.jit
def closed(state: PyTree) -> PyTree:
    """A state in the float32 structure that `init` gives, in which filters keep their digits."""

    def with_digits(own: FilterState) -> FilterState:
        own = own._replace(information=None)
        exact = [leaf.ravel() for leaf in jax.tree.leaves(own) if _has(leaf, np.float64)]
        bits = lax.bitcast_convert_type(lax.stop_gradient(jnp.concatenate(exact)), jnp.uint32)
        return own._replace(digits=bits, schema=own.schema.at[_MARK].set(1))

    return _cast(map_filter_states(with_digits, state), np.float64, np.float32)


def without_wraparound(arrays: Any) -> Any:
    """Integers past JAX's range as floats."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "iu":
            return leaf
        narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return leaf if np.array_equal(leaf, leaf.astype(narrow)) else leaf.astype(float)

    return jax.tree.map(convert, arrays)
