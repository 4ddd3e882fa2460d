"""Between a pytree of parameters and the flat vector that the filter works on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ipmfilter.sharding import sharded_like, whole

PyTree = Any


def is_none(node: Any) -> bool:
    return node is None


def is_placeholder(params: PyTree) -> bool:
    """What `optax.tree_map_params` hands to `init`, to find the state's copies of them."""
    return type(params).__module__.startswith("optax") and not jax.tree.leaves(params)


def expand_prefix(name: str, prefix: PyTree, params: PyTree) -> PyTree:
    try:
        return jax.tree.broadcast(prefix, params)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"`{name}` must be one value or a pytree prefix of the parameters. It has structure "
            f"{jax.tree.structure(prefix)}, and the parameters have {jax.tree.structure(params)}."
        ) from error


def trainable_part(params: PyTree, trainable: PyTree = True) -> PyTree:
    """The parameters in the filter's precision, with None for each frozen leaf."""

    def select(path: Any, leaf: Any, learns: Any) -> Array | None:
        if not learns:
            return None
        numeric = isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)
        if not numeric or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            kind = jnp.result_type(leaf) if numeric else type(leaf).__name__
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {kind}, but the filter learns real floats. "
                "Cast the leaf to float, or freeze it with `trainable`."
            )
        return jnp.asarray(whole(leaf))

    flags = expand_prefix("trainable", trainable, params)
    chosen = jax.tree.map_with_path(select, params, flags)
    if not sum(leaf.size for leaf in jax.tree.leaves(chosen)):
        raise ValueError(
            "There is nothing to learn: `params` is empty, or `trainable` is all False."
        )
    wide = any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(chosen))
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float64 if wide else jnp.float32), chosen)


class Layout:
    """Where each trainable leaf of `params` lies in the flat vector.

    `mean` is the state's copy of θ: like `params`, with None for frozen leaves.
    """

    def __init__(self, params: PyTree, mean: PyTree):
        self.params, self.mean = params, whole(mean)
        try:
            pairs = jax.tree.leaves(self._map(lambda kept, leaf: kept.shape == jnp.shape(leaf)))
        except (ValueError, TypeError):
            pairs = [False]
        if not all(pairs):
            raise ValueError(
                f"`params` has shapes {jax.tree.map(jnp.shape, params)}, but the state was made "
                f"for {jax.tree.map(jnp.shape, mean)}. Call `init` on these parameters."
            )
        flat, self.unflatten = ravel_pytree(self.mean)
        self.size, self.dtype = flat.size, flat.dtype
        self.sizes = tuple(leaf.size for leaf in jax.tree.leaves(mean))
        narrow = self._map(lambda kept, leaf: jnp.result_type(leaf) != kept.dtype)
        self.rounds = any(jax.tree.leaves(narrow))

    def _map(self, function: Any, tree: PyTree = None, frozen: Any = lambda leaf: None) -> PyTree:
        def apply(kept: Array | None, leaf: Any) -> Any:
            return frozen(leaf) if kept is None else function(kept, leaf)

        return jax.tree.map(
            apply, self.mean if tree is None else tree, self.params, is_leaf=is_none
        )

    def current(self) -> Array:
        """θ, flat. The parameters decide; the state adds only digits that their dtype lacks."""

        def reconcile(kept: Array, leaf: Any) -> Array:
            given = jnp.asarray(whole(leaf), kept.dtype)
            if jnp.result_type(leaf) == kept.dtype:
                return given
            info = jnp.finfo(jnp.result_type(leaf))
            spacing = float(info.eps) * jnp.maximum(jnp.abs(given), float(info.tiny))
            return jnp.where(jnp.abs(kept - given) <= spacing, kept, given)

        return ravel_pytree(self._map(reconcile))[0]

    def flatten(self, tree: PyTree) -> Array:
        """The trainable leaves of a tree like `params`, broadcast to their shapes."""

        def pick(kept: Array | None, leaf: Any) -> Array | None:
            if kept is None:
                return None
            return jnp.broadcast_to(jnp.asarray(whole(leaf), kept.dtype), kept.shape)

        return ravel_pytree(jax.tree.map(pick, self.mean, tree, is_leaf=is_none))[0]

    def trainable_positions(self) -> np.ndarray:
        """Where the trainable parameters lie among all of them, in `ravel_pytree` order."""
        flags = self._map(
            lambda kept, _: np.ones(kept.size, bool),
            frozen=lambda tree: jax.tree.map(lambda leaf: np.zeros(np.size(leaf), bool), tree),
        )
        return np.flatnonzero(np.concatenate(jax.tree.leaves(flags)))

    def params_at(self, flat: Array) -> PyTree:
        return self.params_from(self.unflatten(flat))

    def params_from(self, mean: PyTree) -> PyTree:
        return self._map(_cast_like, mean, frozen=lambda leaf: leaf)

    def zero_where_frozen(self, flat: Array) -> PyTree:
        """A tree like `params`, in the filter's precision."""
        return self._map(lambda kept, _: kept, self.unflatten(flat), frozen=_zeros)

    def updates(self, flat: Array) -> PyTree:
        return self._map(_cast_like, self.unflatten(flat), frozen=_zeros)


def _cast_like(value: Array, leaf: Any) -> Array:
    return sharded_like(value.astype(jnp.result_type(leaf)), leaf)


def _zeros(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, tree)
