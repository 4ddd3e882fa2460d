"""How θ's past grows less sure: a random walk, forgetting, and a ceiling on what that widens."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import divide, only_if, root_or_zero
from ipmfilter.covariance.form import pseudo_observe
from ipmfilter.kernels.observations import Innovations, Observations
from ipmfilter.model.layout import Layout
from ipmfilter.options import Options
from ipmfilter.parts import noise
from ipmfilter.parts.prior import per_parameter
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

# Ceilings over a prior's variance. A linearisation is trusted only about as far as its prior.
_EXACT_CEILING, _APPROXIMATE_CEILING = 1e6, 16.0
_LINK_CEILING = 1e3  # on the variance of a feature's typical effect on a logit or log rate
_DEPTH = 100.0  # how far below its ceiling a variance is put back
# A variance that has outgrown its low-water mark by this factor is no longer excited. The mark
# rises at this power of the forgetting rate, which a growing collinearity stays under.
_UNEXCITED, _MARK_RATE = 1e3, 0.25


class Dynamics(NamedTuple):
    process_var: Array | None  # (d,)
    forgetting: Array | None
    # These tell a direction that the data has left from one that is only ill-conditioned.
    norms: Array | None = None  # (d,): of the weighted design's columns
    mark: Array | None = None  # (d,): each variance's recent low

    def unmarked(self, widened: Array | bool) -> "Dynamics":
        """For when V has widened for another reason than forgetting."""
        return self if self.mark is None else self._replace(mark=jnp.where(widened, 0, self.mark))

    def decay(self, elapsed: Array) -> Array | None:
        if self.forgetting is None:
            return None
        return jnp.minimum(-jnp.log(self.forgetting) * elapsed, 30)


def initial_dynamics(options: Options, layout: Layout) -> Dynamics:
    process_var = options.process_var
    if process_var is not None:
        process_var = per_parameter("process_var", process_var, layout)
    if options.forgetting is None:
        return Dynamics(process_var, None)
    norms, mark = (jnp.zeros(layout.size, layout.dtype) for _ in range(2))
    return Dynamics(process_var, jnp.array(options.forgetting, layout.dtype), norms, mark)


def follow(options: Options, state: FilterState, layout: Layout) -> FilterState:
    """Takes the optimizer's current settings, which may be scheduled."""
    return state._replace(
        dynamics=Dynamics(*initial_dynamics(options, layout)[:2], *state.dynamics[2:])
    )


def drift_variance(state: FilterState) -> Array:
    """`process_var` in the form's units. Pooled noise has none until λ is known."""
    scale = noise.ratios(state)[1]
    return divide(
        state.dynamics.process_var, state.prior.unit**2 * jnp.where(jnp.isinf(scale), 0, scale)
    )


def drift(state: FilterState, elapsed: Array) -> FilterState:
    """The random walk before one row."""
    if state.dynamics.process_var is None:
        return state
    variance, held = drift_variance(state) * elapsed, state.held
    if state.dynamics.forgetting is not None:  # which follows, and must not widen the drift
        variance *= jnp.exp(-state.dynamics.decay(elapsed))
    if held is not None:
        before = state.covariance.variances()
        left = jnp.min(jnp.where(before > 0, divide(before, before + variance), 1))
        held = held.scaled(left, left)._replace(lasting=held.lasting * left)
    return state._replace(covariance=state.covariance.add_variance(variance), held=held)


def forget(
    plan: Plan, state: FilterState, rows: Observations, seen: Innovations, weight: Array
) -> FilterState:
    """Ages all but V, which the measurement update ages."""
    if rows.decay is None:
        return state
    fade, own = rows.fade(), state.dynamics
    if plan.affine:
        rise = jnp.exp(jnp.minimum(_MARK_RATE * jnp.sum(rows.decay), 30))
        own = own._replace(norms=rows.column_norms(own.norms, weight), mark=own.mark * rise)
    if seen.diffuse is not None:
        own = own.unmarked(jnp.any(seen.diffuse > 0))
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
    variances, (_, forgetting, norms, mark) = lax.stop_gradient(
        (state.covariance.variances(), state.dynamics)
    )
    ceiling, depth = jnp.full_like(variances, jnp.inf), _DEPTH
    if not plan.linearises_at_zero:
        ceiling, depth = jnp.full_like(variances, _APPROXIMATE_CEILING), _APPROXIMATE_CEILING
    elif plan.prior == "given":
        ceiling = jnp.full_like(variances, _EXACT_CEILING)
    if plan.affine:
        # Past this many rows' noise, rounding errors would pass for information.
        rows = min(0.01 / float(jnp.finfo(variances.dtype).eps), 1e8)
        rows = rows if options.is_gaussian else _LINK_CEILING
        typical = norms**2 * (1 - forgetting)
        mark = jnp.where(mark > 0, jnp.minimum(mark, variances), variances)
        unexcited = jnp.maximum(
            divide(jnp.full_like(typical, rows), typical, jnp.inf), _UNEXCITED * mark
        )
        ceiling = jnp.minimum(ceiling, unexcited)

    def unwind(belief: tuple[Any, Array]) -> tuple[Any, Array]:
        high = variances > ceiling * depth**-0.5  # those close to it go along, so this is seldom
        amplitude = root_or_zero(jnp.where(high, depth / ceiling, 0))
        form = pseudo_observe(belief[0], amplitude, jnp.zeros_like(amplitude))[0]
        lowered = lax.stop_gradient(form.variances()) * depth ** (1 - _MARK_RATE) / _UNEXCITED
        return form, jnp.where(high, jnp.minimum(mark, lowered), mark)

    form, mark = only_if(jnp.any(variances > ceiling), unwind, (state.covariance, mark))
    return state._replace(covariance=form, dynamics=state.dynamics._replace(mark=mark))
