"""Arrays that are split over devices. Rows are gathered, and large sums over them shared out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from ipmfilter.control import in_groups, is_traced

Axes = tuple[str, ...]

#: The mesh and the axes that the rows of the current call came split over, if any.
_split = jax.make_user_context(None)


def whole(tree: Any) -> Any:
    """Each array in full on every device, where its type says otherwise or other hosts hold it."""

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        sharding = jax.typeof(leaf).sharding
        if any(sharding.spec):
            return jax.sharding.reshard(leaf, NamedSharding(sharding.mesh, PartitionSpec()))
        if is_traced(leaf) or leaf.is_fully_addressable or leaf.is_fully_replicated:
            return leaf
        assert isinstance(leaf.sharding, NamedSharding)
        return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))

    return jax.tree.map(gather, tree)


def sharded_like(value: Array, model: Any) -> Array:
    sharding = jax.typeof(model).sharding
    return jax.sharding.reshard(value, sharding) if any(sharding.spec) else value


def _varying(tree: Any) -> set[str]:
    traced = filter(is_traced, jax.tree.leaves(tree))
    return {axis for leaf in traced for axis in jax.typeof(leaf).manual_axis_type.varying}


def row_axes(rows: Any, params: Any) -> Axes:
    """The axes of a `shard_map` along which rows differ and parameters do not.

    Those rows are all one problem's, just as `grad` would sum over them.
    """
    names = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(name for name in names if name in _varying(rows) - _varying(params))


def all_rows(rows: Any, axes: Axes) -> Any:
    def gather(leaf: Any) -> Array:
        alike = tuple(set(axes) - _varying(leaf))
        return lax.all_gather(
            lax.pcast(leaf, alike, to="varying"), axes, tiled=True, to="invarying"
        )

    return whole(jax.tree.map(gather, rows) if axes else rows)


def own_rows(rows: Array, axes: Axes) -> Array:
    if not axes:
        return rows
    count = len(rows) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(rows, lax.axis_index(axes) * count, count)


def sharing_sums(target: Any, params: Any) -> Any:
    """A context in which `summed` uses the devices that hold this call's targets."""
    split: Any = None
    if axes := row_axes(target, params):
        split = None, axes
    elif isinstance(target, jax.Array) and any((sharding := jax.typeof(target).sharding).spec[:1]):
        names = sharding.spec[0]
        split = sharding.mesh, names if isinstance(names, tuple) else (names,)
    return _split(split)


def summed(function: Callable[..., Array], shared: Array, *rows: Array) -> Array:
    """`function(shared, *rows)`, a sum over gathered rows to which rows of zeros add nothing."""
    if _split.value is None:
        return function(shared, *rows)
    mesh, axes = _split.value

    def in_shares(shared: Array, *rows: Array) -> Array:
        shares = in_groups(rows, -(-len(rows[0]) // lax.axis_size(axes)))
        number, last = lax.axis_index(axes), len(shares[0]) - 1
        part = function(shared, *(field[jnp.minimum(number, last)] for field in shares))
        return lax.psum(jnp.where(number <= last, part, 0), axes)

    if mesh is None:
        return in_shares(shared, *rows)
    whole = PartitionSpec()
    return jax.shard_map(in_shares, mesh=mesh, in_specs=whole, out_specs=whole)(shared, *rows)
