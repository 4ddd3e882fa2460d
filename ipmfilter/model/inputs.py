"""A model's rows in the dtypes that it gets, and its key for compiled programs."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from ipmfilter.fingerprint import Keyed, fingerprint
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Packed, likelihood_key
from ipmfilter.model.linearise import Model, outputs_a_target


def row_like(model: Model, params: PyTree, inputs: PyTree) -> PyTree:
    """The shapes and dtypes of a row as the model gets it."""
    leaves, structure = jax.tree.flatten(inputs)
    narrowed = lambda dtype: jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    leaves = [jax.ShapeDtypeStruct(a.shape[1:], narrowed(a.dtype)) for a in leaves]
    wide = any(getattr(leaf, "dtype", None) == jnp.float64 for leaf in jax.tree.leaves(params))
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not (wide and leaf.dtype == jnp.float32):
            continue
        trial = leaves.copy()
        trial[index] = jax.ShapeDtypeStruct(leaf.shape, jnp.result_type(float))
        try:
            with warnings.catch_warnings(action="error"):
                jax.eval_shape(lambda row: model(params, row), jax.tree.unflatten(structure, trial))
        except (TypeError, ValueError, IndexError, Warning):
            continue
        leaves = trial
    return jax.tree.unflatten(structure, leaves)


def with_float_inputs(model: Model, params: PyTree, inputs: PyTree) -> PyTree:
    """Integers as floats, which cannot wrap around, and floats as wide as the parameters.

    A leaf stays as it is if the model needs that, as it does an index.
    """
    cast = lambda leaf, like: jnp.asarray(leaf, like.dtype)
    return jax.tree.map(cast, inputs, row_like(model, params, inputs))


def keyed_model(
    model: Model, params: PyTree, inputs: PyTree, packed: Packed, row_shape: tuple[int, ...]
) -> tuple[Keyed, tuple[int, int]]:
    """The model, known by what it and its likelihood compute; and (targets, outputs a target)."""
    found = []

    def predict(params: PyTree, row: PyTree) -> Any:
        output = model(params, row)
        found.append(outputs_a_target(output, row_shape, packed.unpack()))
        return output

    key = fingerprint(predict, params, row_like(model, params, inputs))
    outputs = math.prod(row_shape), found[0]
    return key.keying(model, likelihood_key(packed, outputs)), outputs
