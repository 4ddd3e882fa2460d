"""A loss in place of a model. The residual is the root of its height above a floor.

The floor is zero until the loss passes it, as a negative log density can. Near a false floor the
residual's slope is unbounded, and V collapses. So the filter then starts again where it is.
"""

import jax.numpy as jnp
from jax import Array

from ipmfilter.control import only_if
from ipmfilter.model.layout import Layout
from ipmfilter.options import Options
from ipmfilter.parts.initial import initial_state
from ipmfilter.state import FilterState


def height(
    options: Options, state: FilterState, layout: Layout, value: Array
) -> tuple[FilterState, Array]:
    """`state.loss_range` holds the floor and the size of the first loss."""
    floor, size = state.loss_range
    value = jnp.asarray(value, floor.dtype)
    size = jnp.where((size == 0) & jnp.isfinite(value), jnp.abs(value), size)
    passed = jnp.isfinite(value) & (value < floor)
    floor = jnp.where(passed, value - jnp.maximum(size, -value), floor)

    def afresh(state: FilterState) -> FilterState:
        kept = {name: getattr(state, name) for name in ("mean", "steps", "rows", "skipped")}
        return initial_state(options, layout.params)._replace(**kept)

    return only_if(passed, afresh, state)._replace(
        loss_range=jnp.stack([floor, size])
    ), value - floor
