"""Checks of settings and data, with messages that name the argument and the remedy."""

import importlib
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipmfilter.control import is_traced


def require_count(name: str, value: Any) -> int:
    if is_traced(value):
        raise TypeError(
            f"`{name}` shapes the compiled program, so it cannot be traced. Pass a Python int; "
            f"with optax.inject_hyperparams, add static_args=('{name}',)."
        )
    if isinstance(value, jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a whole number, at least 1; got {value!r}.")
    return int(value)


def require_key(key: Any) -> Any:
    if isinstance(key, numbers.Integral):
        raise TypeError(f"`key` must be a JAX key: pass jax.random.key({key}).")
    return key


def require(name: str, value: Any, holds: Callable[[np.ndarray], Any], wanted: str) -> None:
    """Checks every number in `value`, unless it is traced."""
    for leaf in jax.tree.leaves(value):
        if is_traced(leaf):
            continue
        try:
            array = np.asarray(leaf, dtype=float)
        except (TypeError, ValueError):
            raise TypeError(f"`{name}` must be {wanted}; got {leaf!r}.") from None
        bad = ~(np.isfinite(array) & holds(array))
        if bad.any():
            raise ValueError(f"`{name}` must be {wanted}; got {array[bad].flat[0]}.")


def as_array(name: str, value: Any) -> Any:
    """Numbers from NumPy, pandas or lists. None and pandas' NA become NaN."""
    if isinstance(value, jax.Array) or is_traced(value):
        return jnp.asarray(value)
    try:
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        if array.dtype.kind in "USmMc":
            raise TypeError(f"found dtype {array.dtype}")
        if array.dtype == object and hasattr(value, "to_numpy"):
            array = value.astype("Float64").to_numpy(dtype=float, na_value=np.nan)
        elif array.dtype == object:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a rectangular array of real numbers ({error}). "
            "Encode text, categories and dates as numbers first."
        ) from None
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu" and array.size and narrow != array.dtype:
        limits = np.iinfo(narrow)
        if array.max() > limits.max or array.min() < limits.min:  # JAX would wrap these around
            array = array.astype(float)
    return array


def as_inputs(name: str, value: Any) -> Any:
    """An array, or a dict or tuple of arrays, with rows along the first axis."""
    inputs = jax.tree.map(
        lambda leaf: as_array(name, leaf), value, is_leaf=lambda node: isinstance(node, list)
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"`{name}` must hold arrays with one row an example, all of the same length; "
            f"got shapes {shapes}. For a single row pass `{name}[None]`."
        )
    return inputs


def row_count(inputs: Any) -> int:
    return len(jax.tree.leaves(inputs)[0])


def hashable(model: Any) -> Any:
    """The model as a key for compiled programs. One that cannot be hashed compiles each time."""
    if not callable(model):
        raise TypeError(f"`model` must be a function model(params, one_row); got {model!r}.")
    try:
        hash(model)
    except TypeError:
        return lambda params, row: model(params, row)
    return model


def optional_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"This needs {name.split('.')[0]}, from ipmfilter's `{extra}` extra. "
            f'In the project folder, run: pip install ".[{extra}]"'
        ) from error
