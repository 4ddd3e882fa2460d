"""The terms of the cost that are not data: a penalty, and a prior beside pooled noise.

V holds a quadratic in their place. It goes stale: a penalty's expansion as the mean moves, and
under pooled noise both, because V is in units of a λ that keeps changing. `refresh` swaps it for
the current one, which is a Newton step on the whole cost.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ipmfilter.control import divide, only_if, root_or_zero
from ipmfilter.covariance.form import times
from ipmfilter.kernels.diffuse import tolerance
from ipmfilter.kernels.least_squares import rows_of
from ipmfilter.kernels.observations import Observations
from ipmfilter.model.layout import Layout
from ipmfilter.options import Options
from ipmfilter.parts import noise
from ipmfilter.parts.prior import Prior
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

_NEWTON_STEPS, _HALVINGS = 4, 12
_NOISE_ROUNDS = 12
# Taking away more of a precision than this at once would cancel.
_LARGEST_DROP = 1e-3
# The counts of rows at which a refresh is due. They thin out as λ settles, and the late ones fall
# between blocks.
LATE_MARKS = tuple(128 * n for n in (*range(1, 7), 8, 10, 12, *(16 * 4**k for k in range(10))))
_MARKS = np.unique(np.r_[1.25 ** np.arange(22) - 1, LATE_MARKS].astype(np.int32))


class Held(NamedTuple):
    """The quadratic that V holds, in its units and around the prior's origin."""

    curvature: Array  # (d,) or (d, d)
    slope: Array  # (d,)
    level: Array  # (d,): the λ that it is weighed for, over the noise's `variance`
    lasting: Array  # what drift has left of the start

    def slope_at(self, offset: Array) -> Array:
        return self.slope + apply(self.curvature, offset)

    def rise(self, offset: Array, shift: Array) -> Array:
        """Twice its growth over a shift, by parameter."""
        return 2 * shift * self.slope_at(offset + shift / 2)

    def scaled(self, curvature: Array | float, slope: Array | float) -> "Held":
        """Each factor is a number, or one a parameter."""
        return self._replace(curvature=weighed(self.curvature, curvature), slope=self.slope * slope)

    def plus(self, curvature: Array, slope: Array, offset: Array) -> "Held":
        """Adds a quadratic, given its slope at `offset`."""
        return self._replace(
            curvature=self.curvature + _like(self.curvature, curvature),
            slope=self.slope + slope - apply(curvature, offset),
        )


def apply(curvature: Array, vector: Array) -> Array:
    return curvature @ vector if curvature.ndim == 2 else curvature * vector


def weighed(curvature: Array, factor: Any) -> Array:
    if curvature.ndim == 1 or not jnp.ndim(factor):
        return curvature * factor
    return curvature * jnp.outer(root_or_zero(factor), root_or_zero(factor))


def as_matrix(curvature: Array) -> Array:
    return jnp.diag(curvature) if curvature.ndim == 1 else curvature


def _like(model: Array, curvature: Array) -> Array:
    return as_matrix(curvature) if model.ndim == 2 else curvature


def initial_held(options: Options, prior: Prior, form: Any) -> Held | None:
    pools = options.has_prior and options.learns_noise and form.exact
    if options.penalty is None and not pools:
        return None
    curvature = jnp.copy(prior.information()) * float(options.has_prior)
    if options.penalty is not None and form.exact:
        curvature = as_matrix(curvature)
    zeros = jnp.zeros_like(prior.unit)
    return Held(curvature, zeros, zeros + 1, jnp.ones((), zeros.dtype))


def is_needed(options: Options, plan: Plan) -> bool:
    return options.penalty is not None or (plan.noise == "pooled" and options.has_prior)


def refreshes_by_row(options: Options, plan: Plan) -> bool:
    """Where the rows' grouping must not matter, or where nothing else determines θ at first."""
    return is_needed(options, plan) and (plan.exact or plan.prior == "diffuse")


def passes_mark(first: Array, last: Array) -> Array:
    """Whether a refresh is due before one of these rows."""
    return jnp.any((first <= _MARKS) & (last >= _MARKS))


def before_rows(
    options: Options, plan: Plan, state: FilterState, layout: Layout, elapsed: Array
) -> FilterState:
    if not refreshes_by_row(options, plan):
        return state
    due = passes_mark(state.rows, state.rows) & jnp.any(elapsed > 0)
    return only_if(due, lambda state: refresh(options, plan, state, layout), state)


def flat_penalty(options: Options, layout: Layout) -> Callable[[Array], Array]:
    def cost(flat: Array) -> Array:
        value = jnp.asarray(options.penalty(layout.params_at(flat)), layout.dtype)
        if value.ndim:
            raise ValueError(f"`penalty` must return one number; got shape {value.shape}. Sum it.")
        return value

    return cost


def curvature_of(cost: Callable[[Array], Array], point: Array, dense: bool) -> Array:
    """The Hessian where the cost is convex; its row sums for a form that is not full."""
    if not dense:
        return jnp.maximum(jax.jvp(jax.grad(cost), (point,), (jnp.ones_like(point),))[1], 0)
    hessian = jax.hessian(cost)(point)
    convex = jnp.diag(hessian) > 0
    return jnp.where(convex[:, None] & convex[None], hessian, 0)


def moved(
    state: FilterState, form: Any, held: Held | None, slope: Array, shift: Array
) -> FilterState:
    """The state after a quadratic of this `slope` was added to the cost, and its minimum found."""
    offset = state.prior.offset(state.mean)
    squares = slope * shift - (0 if held is None else held.rise(offset, shift))
    mean = state.mean + state.prior.unit * shift
    return state._replace(mean=mean, covariance=form, held=held, noise=state.noise.charged(squares))


@jax.default_matmul_precision("highest")
def refresh(options: Options, plan: Plan, state: FilterState, layout: Layout) -> FilterState:
    def newton_step(state: FilterState, _: None) -> tuple[FilterState, None]:
        new = _newton_step(options, plan, state, layout)
        finite = jnp.isfinite(jnp.sum(new.mean + new.held.slope))
        return optax.tree.where(finite, new, state), None

    return lax.scan(newton_step, state, length=1 if options.penalty is None else _NEWTON_STEPS)[0]


def _newton_step(options: Options, plan: Plan, state: FilterState, layout: Layout) -> FilterState:
    prior, lasting, offset = state.prior, state.held.lasting, state.prior.offset(state.mean)
    zeros = jnp.zeros_like(offset)
    information = prior.information() * (prior.faded * lasting * float(options.has_prior))
    stiffness, force = jnp.zeros_like(state.held.curvature), zeros
    if options.penalty is not None:
        whole = flat_penalty(options, layout)
        cost = lambda shift: lasting * whole(state.mean + prior.unit * shift)
        stiffness, force = curvature_of(cost, zeros, stiffness.ndim == 2), jax.grad(cost)(zeros)
    opened = _open(state, stiffness) if plan.prior == "diffuse" else state

    def swap(level: Array) -> FilterState:
        own = weighed(information, level)
        change = weighed(stiffness, level) + _like(stiffness, own) - opened.held.curvature
        slope = level * force + apply(own, offset) - opened.held.slope_at(offset)
        form = opened.covariance.add_precision(change)
        shift = -times(form, slope)
        if options.penalty is not None:
            modelled = force @ shift, shift @ apply(stiffness, shift)
            length = _step_length(
                lambda t: cost(t * shift), modelled, slope @ shift / jnp.mean(level)
            )
            slope, shift = length * slope, length * shift
        held = opened.held.plus(change, slope, offset)._replace(level=level)
        return moved(opened, form, held, slope, shift)

    return _balance(opened, swap) if plan.noise == "pooled" else swap(state.held.level)


def _step_length(
    cost: Callable[[Array], Array], modelled: tuple[Array, Array], descent: Array
) -> Array:
    """Along a Newton step, all is a known parabola but the penalty's departure from its model."""
    lengths = 0.5 ** jnp.arange(_HALVINGS, dtype=descent.dtype)
    penalties = lax.map(cost, lengths)
    departure = penalties - lengths * modelled[0] - lengths**2 / 2 * modelled[1]
    costs = departure + (lengths - lengths**2 / 2) * descent
    slack = 8 * jnp.finfo(descent.dtype).eps * (jnp.abs(penalties[0]) + jnp.abs(costs[0]))
    costs = costs.at[0].add(-slack)
    return lengths[jnp.argmin(jnp.where(jnp.isfinite(costs), costs, jnp.inf))]


def _open(state: FilterState, stiffness: Array) -> FilterState:
    """Lets the penalty determine the directions that no data has."""
    form, zeros = state.covariance, jnp.zeros_like(state.mean)
    stiffness = weighed(stiffness, state.held.level)
    along = jnp.sum((form.root @ stiffness) * form.root, axis=1)
    sees = form.free & (along > tolerance(zeros) * (form.root**2 @ jnp.diag(stiffness)))

    def observe(belief: tuple[Any, Held]) -> tuple[Any, Held]:
        rows = rows_of(stiffness)[::-1]
        opened = form.condition(Observations(rows[None], zeros[None], zeros[None] + 1), zeros)[0]
        return opened, belief[1].plus(rows.T @ rows, zeros, state.prior.offset(state.mean))

    form, held = only_if(jnp.any(sees), observe, (form, state.held))
    return state._replace(covariance=form, held=held)


def _balance(state: FilterState, swap: Callable[[Array], FilterState]) -> FilterState:
    """Finds the λ that the fit weighed for it gives back: a peak of the evidence (MacKay 1992).

    There can be two, one of which explains the signal as noise. Given enough rows, the search
    starts below both.
    """
    shares, current = state.noise.shares(), state.held.level
    eps = float(jnp.finfo(current.dtype).eps)
    least = jnp.maximum(current * _LARGEST_DROP, eps**1.5)

    def one_round(last: tuple[FilterState, Array]) -> tuple[FilterState, Array]:
        new = swap(last[1])
        form, curvature = new.covariance, new.held.curvature
        if curvature.ndim == 1:
            from_prior = form.variances() * curvature
        else:
            from_prior = jnp.diag(times(form, curvature))
        fitted = (jnp.sign(form.variances()) - from_prior) * state.prior.faded
        (squares, count, _, lost), fitted = new.noise.totals, shares @ fitted
        # A fit that improves this much cancels the squares' digits, so they count for two rows.
        cancelled = (squares < 10 * eps**0.5 * state.noise.totals[0]) & (count - fitted > 2)
        given_up = jnp.where(cancelled, count - fitted - 2, 0)
        squares = jnp.where(cancelled, jnp.abs(squares) * divide(2.0, count - fitted), squares)
        totals = jnp.stack([squares, count - given_up, fitted, lost + given_up])
        remainder = jnp.where(cancelled[None], 0, new.noise.remainder).at[2].set(0)
        new = new._replace(noise=new.noise._replace(totals=totals, remainder=remainder))
        return new, jnp.maximum(noise.ratios(new)[1], least)

    def until_settled(last: tuple[FilterState, Array], number: Array) -> tuple[tuple, None]:
        unsettled = jnp.any(jnp.abs(last[1] / last[0].held.level - 1) > eps**0.5)
        return only_if((number == 0) | unsettled, one_round, last), None

    ample = (state.noise.totals[1] + state.noise.totals[3] > jnp.sum(shares, axis=1) + 1).astype(
        shares.dtype
    )
    start = jnp.where(ample @ shares > 0.5, least, current)
    return lax.scan(until_settled, (state, start), jnp.arange(_NOISE_ROUNDS))[0][0]
