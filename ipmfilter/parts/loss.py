"""A loss in place of a model. The residual is the root of its height above a floor.

The floor is zero until that proves false, as it does for a negative log density: the loss passes
it, or stalls on it with its gradient intact. Near a false floor the residual's slope is unbounded
and V collapses, so the filter then starts again where it is.
"""

import jax.numpy as jnp
from jax import Array

from ipmfilter.control import divide, only_if, squared_norm
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.options import Options
from ipmfilter.parts.initial import initial_state
from ipmfilter.state import FilterState

# A floor below zero is a guess: this share of the loss below it, until the loss comes this near.
_GAP, _MARGIN = 1 / 3, 0.1
# A stall: the loss is under this share of the first, and the slope is as much steeper than ever.
_STALL = 1e-3


def height(
    options: Options, state: FilterState, layout: Layout, value: Array, grads: PyTree
) -> tuple[FilterState, Array]:
    """`state.loss_range` holds the floor, the first loss's size, and the largest squared slope."""
    floor, size, steepest = state.loss_range
    value = jnp.asarray(value, floor.dtype)
    slope = divide(squared_norm(layout.flatten(grads)), value)
    finite = jnp.isfinite(value + slope)
    size = jnp.where((size == 0) & finite, jnp.abs(value), size)
    steepest = jnp.where(finite & (value > _STALL * size), jnp.maximum(steepest, slope), steepest)
    stalls = (floor == 0) & (slope * _STALL > steepest)
    passed = finite & (stalls | (value < floor * (1 - _MARGIN)))

    def afresh(state: FilterState) -> FilterState:
        kept = {name: getattr(state, name) for name in ("mean", "steps", "rows", "skipped")}
        return initial_state(options, layout.params)._replace(**kept)

    state = only_if(passed & (floor == 0), afresh, state)
    floor = jnp.where(passed, value - _GAP * jnp.maximum(size, -value), floor)
    return state._replace(loss_range=jnp.stack([floor, size, steepest])), value - floor
