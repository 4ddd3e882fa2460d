"""States that keep float64 digits beside float32 parameters.

Outside x64's scope, checkpointers and `jit` would round float64 arrays. So a *wide* state has
float32 arrays like any other, and their float64 values as raw bits in its field `digits`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipmfilter.control import is_traced
from ipmfilter.float64 import has_dtype, narrowed, promoted
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.state import FilterState, filter_states, map_filter_states

_MARK = 3  # the entry of `schema` that is set in a wide state


def is_wide(state: PyTree) -> bool:
    for own in filter_states(state):
        if own.digits is None and not is_traced(own.schema) and np.asarray(own.schema)[_MARK]:
            raise ValueError(
                "This state needed float64, and has lost its `digits`. Restore the checkpoint with "
                "no target, and pass that to migrate(saved, optimizer, params)."
            )
    return any(own.digits is not None for own in filter_states(state))


def can_be_widened(state: PyTree) -> bool:
    """float64 would take the rounding errors in a direction of infinite variance for data."""
    forms = (own.covariance for own in filter_states(state) if own.sent is not None)
    return not is_traced(state) and all(
        np.count_nonzero(np.asarray(form.root)[free := np.asarray(form.free)]) == free.sum()
        for form in forms
    )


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
            if not has_dtype(leaf, np.float32):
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
        exact = [leaf.ravel() for leaf in jax.tree.leaves(own) if has_dtype(leaf, np.float64)]
        bits = lax.bitcast_convert_type(lax.stop_gradient(jnp.concatenate(exact)), jnp.uint32)
        return own._replace(digits=bits, schema=own.schema.at[_MARK].set(1))

    return narrowed(map_filter_states(with_digits, state))
