"""How θ's past grows less sure: a random walk, forgetting, and a ceiling on what that widens."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import MaybeNone, divide, only_if, root_or_zero
from ipmfilter.covariance.form import pseudo_observe
from ipmfilter.kernels.observations import Observations
from ipmfilter.model.layout import Layout
from ipmfilter.options import Options
from ipmfilter.parts import noise
from ipmfilter.parts.prior import per_parameter
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

# Ceilings over a prior's variance. A linearisation is trusted only about as far as its prior.
_EXACT_CEILING, _APPROXIMATE_CEILING = 1e6, 16.0
_ROUGH_CEILING = 1e3  # on a feature's typical effect, in λ or squared logits, unless all is exact
_DEPTH = 100.0  # how far below its ceiling a variance is put back
# A variance that has outgrown its low-water mark by this factor is no longer excited. While it
# stays near, the mark rises at this power of the forgetting rate, to follow a growing collinearity.
_UNEXCITED, _NEAR, _MARK_RATE = 1e3, 4.0, 0.25


class Dynamics(NamedTuple):
    process_var: Array | MaybeNone  # (d,)
    forgetting: Array | MaybeNone
    # These tell a direction that the data has left from one that is only ill-conditioned.
    norms: Array | MaybeNone = None  # (d,): of the weighted design's columns
    mark: Array | MaybeNone = None  # (d,): each variance's recent low
    expected: Array | MaybeNone = None  # (d,): the most that forgetting alone has made of it

    def decay(self, elapsed: Array) -> Array | MaybeNone:
        if self.forgetting is None:
            return None
        return jnp.minimum(-jnp.log(self.forgetting) * elapsed, 30)


def initial_dynamics(options: Options, layout: Layout) -> Dynamics:
    process_var = options.process_var
    if process_var is not None:
        process_var = per_parameter("process_var", process_var, layout)
    if options.forgetting is None:
        return Dynamics(process_var, None)
    vectors = (jnp.zeros(layout.size, layout.dtype) for _ in range(3))
    return Dynamics(process_var, jnp.array(options.forgetting, layout.dtype), *vectors)


def drift_variance(state: FilterState) -> Array:
    """`process_var` in the form's units. Pooled noise has none until λ is known."""
    scale = noise.ratios(state)[1]
    return divide(
        state.dynamics.process_var, state.prior.unit**2 * jnp.where(jnp.isinf(scale), 0, scale)
    )


def drift(state: FilterState, elapsed: Array) -> FilterState:
    """The random walk before one row."""
    variance, held = drift_variance(state) * elapsed, state.held
    if state.dynamics.forgetting is not None:  # which follows, and must not widen the drift
        variance *= jnp.exp(-state.dynamics.decay(elapsed))
    if held is not None:
        before = state.covariance.variances()
        left = jnp.min(jnp.where(before > 0, divide(before, before + variance), 1))
        held = held.scaled(left, left)._replace(lasting=held.lasting * left)
    return state._replace(covariance=state.covariance.add_variance(variance), held=held)


def forget(plan: Plan, state: FilterState, rows: Observations, weight: Array) -> FilterState:
    """Ages all but V, which the measurement update ages."""
    if rows.decay is None:
        return state
    fade, own = rows.fade(), state.dynamics
    if plan.affine:
        growth = lax.stop_gradient(jnp.exp(jnp.minimum(jnp.sum(rows.decay), 30)))
        norms = rows.column_norms(own.norms, weight)
        mark = jnp.where(own.expected < _NEAR * own.mark, own.mark * growth**_MARK_RATE, own.mark)
        own = own._replace(norms=norms, mark=mark, expected=own.expected * growth)
    held = None if state.held is None else state.held.scaled(fade, fade)
    prior = state.prior._replace(faded=state.prior.faded * fade)
    return state._replace(prior=prior, held=held, dynamics=own)


def stop_windup(options: Options, plan: Plan, state: FilterState) -> FilterState:
    """Bounds the variances that forgetting widens and no data narrows. The mean stays.

    Nothing happens below the ceiling, so excited directions follow exponential weighting
    exactly. Above it, a parameter is observed at its current value.
    """
    if options.forgetting is None:
        return state
    variances, (_, forgetting, norms, mark, expected) = lax.stop_gradient(
        (state.covariance.variances(), state.dynamics)
    )
    ceiling, depth = jnp.full_like(variances, jnp.inf), _DEPTH
    if not plan.linearises_at_zero:
        ceiling, depth = jnp.full_like(variances, _APPROXIMATE_CEILING), _APPROXIMATE_CEILING
    elif plan.prior == "given":
        ceiling = jnp.full_like(variances, _EXACT_CEILING)
    elif plan.prior == "by_feature":  # a feature that no row has had keeps its prior
        ceiling = jnp.where(norms > 0, ceiling, _DEPTH)
    if plan.affine:
        # Past this many rows' noise, rounding errors would pass for information.
        rows = min(0.01 / float(jnp.finfo(variances.dtype).eps), 1e8)
        rows = rows if plan.exact else _ROUGH_CEILING
        typical = norms**2 * (1 - forgetting)
        # A new direction, a restart or a new epoch widens V too, and that is no wind-up.
        mark = jnp.minimum(
            mark + jnp.where(variances > 1.1 * expected, variances - expected, 0), variances
        )
        # A partial V can wind up while it is excited, so the mark does not raise its ceiling.
        unexcited = _UNEXCITED * mark if state.covariance.exact else 0
        ceiling = jnp.minimum(ceiling, jnp.maximum(divide(rows, typical, jnp.inf), unexcited))

    def unwind(form: Any) -> Any:
        high = variances > ceiling * depth**-0.5  # those close to it go along, so this is seldom
        amplitude = root_or_zero(jnp.where(high, depth / ceiling, 0))
        return pseudo_observe(form, amplitude, jnp.zeros_like(amplitude))[0]

    form = only_if(jnp.any(variances > ceiling), unwind, state.covariance)
    return state._replace(
        covariance=form, dynamics=state.dynamics._replace(mark=mark, expected=variances)
    )
