"""Arrays that are split over devices. The filter takes rows in order, so it gathers them."""

from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from ipmfilter.control import is_traced

Axes = tuple[str, ...]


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
