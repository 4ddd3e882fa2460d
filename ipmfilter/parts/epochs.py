"""Passing over the same rows again without counting them again.

Between epochs the repeated rows' share of the belief is scaled by a factor ρ. In the next epoch
each has weight 1 - ρ. So every row weighs exactly 1 at the end of each epoch, and a stale
linearisation fades geometrically.

A generalised linear model that has nearly settled expands all rows of a pass at one point
instead, with ρ near 0. Each pass is then a Newton step, whatever the order of the rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter import digits
from ipmfilter.control import divide, rarely, saturating_add
from ipmfilter.covariance.form import times
from ipmfilter.float64 import in_float64
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.rows import Rows
from ipmfilter.parts import first_rows, penalty
from ipmfilter.parts.default_prior import reconsidered
from ipmfilter.plan import Plan
from ipmfilter.state import (
    FilterState,
    flat_filter_state,
    map_filter_states,
    only_filter_state,
    unboxed,
)

# Newton's method is trusted while the logits or log rates are this sure, as a mean square.
# Separable classes never are: it would ignore their saturated rows, and overshoot.
_SETTLED = 4.0
_KEPT_BY_NEWTON = 0.01


class Newton(NamedTuple):
    point: Array  # (d,): θ when this pass began
    weight: Array  # the sum of this pass's precisions; zero unless the model is affine
    is_used: Array


class Epoch(NamedTuple):
    number: Array  # of passes completed over the current rows
    start: Array  # `rows` when this pass began
    end: Array  # rows before this count were seen in an earlier pass
    share: Array  # the weight of such a row
    newton: Newton | None


def first_epoch(mean: Array, may_be_glm: bool) -> Epoch:
    number, start, end = (jnp.zeros((), jnp.int32) for _ in range(3))
    newton = Newton(jnp.copy(mean), jnp.zeros((), mean.dtype), jnp.array(False))
    return Epoch(number, start, end, jnp.ones((), mean.dtype), newton if may_be_glm else None)


def weigh(plan: Plan, state: FilterState, rows: Rows) -> Rows:
    if not plan.revisits:
        return rows
    again = jnp.arange(len(rows.target), dtype=jnp.int32) < state.epoch.end - state.rows
    share = jnp.where(again, state.epoch.share, 1)[:, None]
    return rows._replace(weight=rows.weight * share, share=share)


def newton_point(plan: Plan, state: FilterState) -> tuple[Array, Array]:
    """Where to expand the next rows' likelihood, and whether that is part of a Newton step."""
    if state.epoch.newton is None or not (plan.affine and plan.revisits and plan.safeguards):
        return state.mean, jnp.array(False)
    is_used = state.epoch.newton.is_used & (state.rows < state.epoch.end)
    return jnp.where(is_used, state.epoch.newton.point, state.mean), is_used


def tally(plan: Plan, epoch: Epoch, weight: Array) -> Epoch:
    if epoch.newton is None or not (plan.affine and plan.safeguards):
        return epoch
    total = epoch.newton.weight + lax.stop_gradient(jnp.sum(weight))
    return epoch._replace(newton=epoch.newton._replace(weight=total))


def next_epoch(state: PyTree, params: PyTree, since: PyTree = None) -> tuple[PyTree, PyTree]:
    """Tells a filter that the rows it has seen are about to come again.

    Call it between the epochs of your own loop; `fit(epochs=...)` does so itself.

    Args:
        state: the optimizer's state.
        params: the parameters.
        since: the state from before the repeated rows, so that earlier data keeps its weight.

    Returns:
        The state and the parameters to go on from.
    """
    structure = jax.tree.structure((state, params))
    state, params, since = unboxed((state, params, since))
    if digits.is_wide(state):
        ends = in_float64(_next_epoch_in_float64, params, state, since)
    else:
        ends = _next_epoch(params, state, since)
    return jax.tree.unflatten(structure, jax.tree.leaves(ends))


def _next_epoch_in_float64(params: PyTree, state: PyTree, since: PyTree) -> tuple[PyTree, PyTree]:
    state, params = _next_epoch(params, *digits.opened((state, since)))
    return digits.closed(state), params


def _next_epoch(params: PyTree, state: PyTree, since: PyTree) -> tuple[PyTree, PyTree]:
    layout = Layout(params, only_filter_state(state).mean)
    if since is not None:
        since = flat_filter_state(since, layout.params_from(only_filter_state(since).mean))
    flat = begin_epoch(flat_filter_state(state, params), since, layout.sizes)
    new = flat._replace(mean=layout.unflatten(flat.mean))
    return map_filter_states(lambda _: new, state), layout.params_at(flat.mean)


@functools.partial(jax.jit, static_argnames="sizes")
@jax.default_matmul_precision("highest")
def begin_epoch(
    state: FilterState, since: FilterState | None, sizes: tuple[int, ...]
) -> FilterState:
    if not state.covariance.learns:
        return state
    began, number, faded = state.epoch.start, state.epoch.number + 1, state.prior.faded
    if since is not None:
        number = jnp.where(since.rows >= began, 1, number)
        began, faded = jnp.maximum(began, since.rows), divide(faded, since.prior.faded)
    # ρ grows, so that early passes are soon forgotten and late ones average out.
    kept, newton = number.astype(faded.dtype) / (number + 6).astype(faded.dtype), state.epoch.newton
    if newton is not None:
        newton = Newton(state.mean, jnp.zeros_like(newton.weight), _is_settled(state, newton))
        kept = jnp.where(newton.is_used, _KEPT_BY_NEWTON, kept)
    share = 1 - kept * faded  # forgetting will fade the kept part again
    fresh = functools.partial(_toward_prior, state, kept, sizes)
    new = (
        fresh()
        if since is None
        else lax.cond(since.rows > 0, lambda: _toward(state, kept, share, since), fresh)
    )
    end = saturating_add(state.rows, state.rows - began)
    new = first_rows.closed(
        new._replace(epoch=Epoch(number, jnp.copy(state.rows), end, share, newton))
    )
    # Called before any row, as at the top of a loop, it changes nothing.
    return optax.tree.where(state.rows > began, new, state)


def _is_settled(state: FilterState, last: Newton) -> Array:
    """Whether both the outputs' variance and the last pass's move are small, on average."""

    def judge() -> Array:
        form, moved = lax.stop_gradient(
            (state.covariance, divide(state.mean - last.point, state.prior.unit))
        )
        squares = jnp.sum((form.information_root() @ moved) ** 2)
        return (
            jnp.maximum(squares, jnp.sum(form.variances() > 0, dtype=squares.dtype))
            < _SETTLED * last.weight / state.epoch.share
        )

    # A network gathers no weight, and is spared the O(d³) inverse.
    return rarely(last.weight > 0, judge, lambda: jnp.array(False))


def _discounted(state: FilterState, kept: Array) -> FilterState:
    learned = state.noise
    if learned.totals is not None:  # the parameters fitted stay as many
        factors = jnp.stack([kept, kept, jnp.ones_like(kept), kept])[:, None]
        learned = learned._replace(
            totals=learned.totals * factors, remainder=learned.remainder * factors
        )
    held = None if state.held is None else state.held.scaled(kept, kept)
    return state._replace(covariance=state.covariance.inflate(1 / kept), noise=learned, held=held)


def _toward_prior(state: FilterState, kept: Array, sizes: tuple[int, ...]) -> FilterState:
    old, new = state.prior, _discounted(state, kept)
    origin, precision = reconsidered(state, sizes)
    prior = old._replace(origin=origin, precision=precision, faded=jnp.ones_like(old.faded))
    curvature, held = prior.information() - kept * old.faded * old.information(), new.held
    offset, recentred = old.offset(state.mean), old.offset(origin)
    if held is not None and old.calibration is None:
        curvature = penalty.weighed(curvature, held.level)
        held = held.plus(curvature, penalty.apply(curvature, offset), offset)
    form = new.covariance.add_precision(curvature)
    slope = penalty.apply(curvature, offset) - precision * recentred
    new = penalty.moved(new, form, held, slope, -times(form, slope))
    return new._replace(
        prior=prior, held=None if held is None else held._replace(slope=held.slope_at(recentred))
    )


def _toward(state: FilterState, kept: Array, share: Array, since: FilterState) -> FilterState:
    """What was known `since` plays the prior's part."""
    new, unit = _discounted(state, kept), state.prior.unit
    rescale = jnp.where(since.prior.unit > 0, divide(unit, since.prior.unit, 1), 1)
    away = divide(state.mean - since.mean, unit)
    if new.covariance.exact:
        root = jnp.sqrt(share) * since.covariance.information_root() * rescale[None]
        whitened = new.covariance.whiten(root)
        form = new.covariance.add_whitened_precision(whitened.T @ whitened)
        slope = (root @ away) @ root
    else:
        precision = share * rescale**2 / since.covariance.variances()
        form, slope = new.covariance.add_precision(precision), precision * away

    held, learned, squares = new.held, new.noise, slope * away
    if held is not None:
        then = since.held.scaled(share, share)
        held = held.plus(then.curvature, then.slope, 0 * away)
        squares -= then.rise(state.prior.offset(since.mean), away)
    if learned.totals is not None:
        learned = learned.added(share * since.noise.totals.at[2].set(0)).charged(squares)
    new = penalty.moved(new._replace(noise=learned), form, held, slope, -times(form, slope))
    return new._replace(prior=new.prior._replace(faded=since.prior.faded))
