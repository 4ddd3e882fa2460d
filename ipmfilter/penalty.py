"""A penalty that counts once, however many rows there are.

The filter holds a quadratic surrogate of the penalty, as if it were part of the prior.
`refresh` swaps it for the expansion at the current mean: a Newton step on the whole objective.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter.control import divide, root_or_zero
from ipmfilter.covariance.form import times
from ipmfilter.covariance.full import Full
from ipmfilter.state import FilterState, Surrogate

_HALVINGS = 12


def initial_surrogate(form: Any, size: int, dtype: Any) -> Surrogate:
    shape = (size, size) if isinstance(form, Full) else (size,)
    return Surrogate(jnp.zeros(shape, dtype), jnp.zeros(size, dtype))


def refresh_period(state: FilterState) -> int:
    """Rows between two refreshes, so that they cost no more than the rows."""
    return max(len(state.mean), 32) if isinstance(state.covariance, Full) else 32


def refresh(
    state: FilterState, penalty: Callable[[Array], Array], width: float | None
) -> FilterState:
    """`width` sets a default prior for parameters that only the penalty has touched."""
    old, mean, prior = state.surrogate, state.mean, state.prior
    assert old is not None
    dense = old.curvature.ndim == 2
    curvature = _curvature(penalty, mean, dense)
    if width is not None:
        stiffness = root_or_zero(jnp.diag(curvature) if dense else curvature)
        fresh = lax.stop_gradient(divide(jnp.full_like(mean, width), stiffness))
        prior = prior._replace(unit=jnp.where(prior.unit > 0, prior.unit, fresh))
    unit = prior.unit
    units = jnp.outer(unit, unit) if dense else unit**2
    curvature = jnp.where(units > 0, curvature, 0)

    def apply(matrix: Array, vector: Array) -> Array:
        return matrix @ vector if dense else matrix * vector

    held_slope = old.slope + apply(old.curvature, mean - prior.origin)
    mismatch = jnp.where(unit > 0, jax.grad(penalty)(mean) - held_slope, 0)
    form = state.covariance.add_precision((curvature - old.curvature) * units)
    step = -unit * times(form, unit * mismatch)

    # Along the step, the data's cost is a known parabola.
    change = mismatch + apply(curvature, step)
    lengths = 0.5 ** jnp.arange(_HALVINGS, dtype=mean.dtype)
    penalties = lax.map(lambda length: penalty(mean + length * step), lengths)
    costs = penalties - lengths * (held_slope @ step) - lengths**2 / 2 * (change @ step)
    slack = 8 * jnp.finfo(mean.dtype).eps * jnp.abs(costs[0])
    costs = jnp.where(jnp.isfinite(costs), costs, jnp.inf).at[0].add(-slack)
    length = lengths[jnp.argmin(jnp.where(jnp.isnan(costs), jnp.inf, costs))]

    mean = mean + length * step
    slope = held_slope + length * change - apply(curvature, mean - prior.origin)
    new = state._replace(
        mean=mean, covariance=form, prior=prior, surrogate=Surrogate(curvature, slope)
    )
    finite = jnp.all(jnp.isfinite(mean)) & jnp.all(jnp.isfinite(slope))
    return optax.tree.where(finite, new, state)


def _curvature(penalty: Callable[[Array], Array], mean: Array, dense: bool) -> Array:
    """The Hessian where the penalty is convex; its row sums for a form that is not full."""
    if not dense:
        return jnp.maximum(jax.jvp(jax.grad(penalty), (mean,), (jnp.ones_like(mean),))[1], 0)
    hessian = jax.hessian(penalty)(mean)
    convex = jnp.diag(hessian) > 0
    return jnp.where(convex[:, None] & convex[None], hessian, 0)
