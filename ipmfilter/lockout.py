"""Recovery for a filter that calls most of its data outliers.

A bad row among the first cannot be judged, and once learned it makes every good row look bad.
"""

import jax
import jax.numpy as jnp

from ipmfilter.control import divide, rarely
from ipmfilter.covariance.fixed import Fixed
from ipmfilter.state import FilterState

_MARGIN = 16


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
        return jax.tree.map(lambda new, old: jnp.where(locked, new, old), fresh, state)

    return rarely(locked, restart, lambda: state)
