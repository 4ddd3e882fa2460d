"""Checks of settings, with messages that name the argument and the remedy."""

import importlib
import numbers
from collections.abc import Callable
from typing import Any

import jax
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


def require_model(model: Any) -> Any:
    if not callable(model):
        raise TypeError(f"`model` must be a function model(params, one_row); got {model!r}.")
    return model


def optional_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"This needs {name.split('.')[0]}, from ipmfilter's `{extra}` extra. "
            f'In the project folder, run: pip install ".[{extra}]"'
        ) from error
