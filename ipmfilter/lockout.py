"""Recovery for a filter that calls most of its data outliers.

A bad row among the first cannot be judged, and once learned it makes every good row look bad.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter.control import divide, rarely, saturating_add
from ipmfilter.covariance.fixed import Fixed
from ipmfilter.covariance.rows import Seen
from ipmfilter.options import Options
from ipmfilter.state import FilterState

_MARGIN = 16


def settled_support(options: Options, size: int) -> Array | int:
    """The support from which λ is known well enough to judge many rows at once."""
    enough = 2 * size + 64
    return enough if options.forgetting is None else jnp.minimum(enough, _memory(options) // 2)


def _memory(options: Options) -> Array:
    return (1 / jnp.maximum(1 - options.forgetting, 1e-7)).astype(jnp.int32)


def tally(options: Options, state: FilterState, seen: Seen, offered: Array) -> FilterState:
    """Counts the observations that were accepted and rejected."""
    dropped = jnp.sum(offered & (seen.weight == 0), dtype=jnp.int32)
    # Silence, where h = 0, says nothing for the filter.
    kept = jnp.sum(seen.weight * seen.variance > 0, dtype=jnp.int32)
    support = saturating_add(state.support, kept) - dropped
    if options.forgetting is not None:  # nor do rows that it has forgotten
        support = jnp.minimum(support, _memory(options) * min(seen.weight.shape[1], 100))
    outliers = saturating_add(state.outliers, dropped)
    return state._replace(outliers=outliers, support=support)


def recover(state: FilterState) -> FilterState:
    """Goes back to the prior once more observations have been rejected than accepted."""
    if isinstance(state.covariance, Fixed):
        return state
    locked = state.support < -_MARGIN

    def restart() -> FilterState:
        form, ones = state.covariance, jnp.ones_like(state.mean)
        # Scaling each variance up to the prior's would keep stale correlations.
        form = form.inflate(divide(ones * 1e-6, form.variances(), 1)).add_variance(ones)
        totals, remainder, surrogate = jax.tree.map(
            jnp.zeros_like, (state.noise.totals, state.noise.remainder, state.surrogate)
        )
        variance = state.noise.variance * (state.noise.totals is None)
        fresh = state._replace(
            mean=state.prior.origin,
            covariance=form,
            prior=state.prior._replace(held=ones, precision=ones, faded=ones[0]),
            noise=state.noise._replace(variance=variance, totals=totals, remainder=remainder),
            surrogate=surrogate,
            support=jnp.zeros_like(state.support),
        )
        return optax.tree.where(locked, fresh, state)

    return rarely(locked, restart, lambda: state)
