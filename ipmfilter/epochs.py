"""Passing over the same rows again without counting them again.

Between epochs the data's share of the belief is scaled by a factor ρ. In the next epoch each
row has weight 1 - ρ. So every row weighs exactly 1 at the end of each epoch, and a stale
linearisation fades geometrically.

A generalised linear model that has nearly settled expands all rows of a pass at one point
instead, with ρ near 0. Each pass is then a Newton step, whatever the order of the rows.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ipmfilter import noise, prior
from ipmfilter.control import divide, rarely, saturating_add
from ipmfilter.covariance.fixed import Fixed
from ipmfilter.covariance.form import times
from ipmfilter.covariance.full import Full
from ipmfilter.covariance.rows import Seen
from ipmfilter.layout import Layout, PyTree
from ipmfilter.state import Anchor, Epoch, FilterState, map_filter_states, only_filter_state

# How far one epoch may move a default prior's precision.
_LARGEST_CHANGE = 4.0
# Newton's method is trusted while the logits or log rates are this sure, as a mean square.
# Separable classes never are: it would ignore their saturated rows, and overshoot.
_SETTLED = 4.0
_KEPT_BY_NEWTON = 0.01


def kept_after(epochs: Array) -> Array:
    """ρ. It grows, so that early passes are soon forgotten and late ones average out."""
    return epochs / (epochs + 6)


def first_epoch(mean: Array, may_anchor: bool) -> Epoch:
    number, start, end = (jnp.zeros((), jnp.int32) for _ in range(3))
    anchor = Anchor(jnp.copy(mean), jnp.zeros(2, mean.dtype), jnp.array(False))
    return Epoch(number, start, end, jnp.ones((), mean.dtype), anchor if may_anchor else None)


def add_doubt(epoch: Epoch, seen: Seen) -> Epoch:
    assert epoch.anchor is not None
    observed = (seen.weight > 0).astype(seen.variance.dtype)
    more = lax.stop_gradient(jnp.stack([jnp.sum(observed * seen.variance), jnp.sum(observed)]))
    return epoch._replace(anchor=epoch.anchor._replace(doubt=epoch.anchor.doubt + more))


def next_epoch(state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
    """Tells a filter that the rows it has seen are about to come again.

    Call it between the epochs of your own loop; `fit(epochs=...)` does so itself.

    Returns:
        The state and the parameters to go on from.
    """
    return restart(state, params, None)


def flat_filter_state(state: PyTree, params: PyTree) -> FilterState:
    found = only_filter_state(state)
    return found._replace(mean=Layout(params, found.mean).current())


def restart(state: PyTree, params: PyTree, start: FilterState | None) -> tuple[PyTree, PyTree]:
    """`next_epoch` for the rows seen since `start`, whose mean is flat."""
    layout = Layout(params, only_filter_state(state).mean)
    flat = begin_epoch(flat_filter_state(state, params), start, layout.sizes)
    new = flat._replace(mean=layout.unflatten(flat.mean))
    return map_filter_states(lambda _: new, state), layout.params_at(flat.mean)


@functools.partial(jax.jit, static_argnames="sizes")
@jax.default_matmul_precision("highest")
def begin_epoch(
    state: FilterState, start: FilterState | None, sizes: tuple[int, ...]
) -> FilterState:
    if isinstance(state.covariance, Fixed):
        return state
    began, number = state.epoch.start, state.epoch.number + 1
    kept, anchor = kept_after(number.astype(state.mean.dtype)), state.epoch.anchor
    if anchor is not None:
        anchor = _next_anchor(state, anchor)
        kept = jnp.where(anchor.is_used, _KEPT_BY_NEWTON, kept)
    # Forgetting will fade the kept part again, and the rows must make up for that.
    faded = state.prior.faded if start is None else divide(state.prior.faded, start.prior.faded)
    share = 1 - kept * faded
    fresh = functools.partial(_toward_prior, state, kept, sizes)
    if start is None:
        new = fresh()
    else:
        began = jnp.maximum(began, start.rows)
        new = lax.cond(start.rows > 0, lambda: _toward(state, kept, share, start), fresh)
    end = saturating_add(state.rows, state.rows - began)
    new = new._replace(epoch=Epoch(number, jnp.copy(state.rows), end, share, anchor))
    # Called before any row, as at the top of a loop, it changes nothing.
    return optax.tree.where(state.rows > began, new, state)


def _next_anchor(state: FilterState, last: Anchor) -> Anchor:
    """Anchors the next pass if both the doubt and the last pass's move are small."""

    def is_settled() -> Array:
        moved = lax.stop_gradient(divide(state.mean - last.point, state.prior.unit))
        whitened = jnp.linalg.solve(lax.stop_gradient(state.covariance.root).T, moved)
        variance = divide(last.doubt[0], last.doubt[1], jnp.inf)
        # A Newton pass starts from a widened V, which raised the average by this factor.
        variance /= jnp.where(last.is_used, -math.log(_KEPT_BY_NEWTON), 1)
        return variance * jnp.maximum(jnp.mean(whitened**2), 1) < _SETTLED

    # A network gathers no doubt, and is spared the O(d³) solve.
    settled = rarely(last.doubt[1] > 0, is_settled, lambda: jnp.array(False))
    return Anchor(state.mean, jnp.zeros_like(last.doubt), settled)


def _discounted(state: FilterState, kept: Array) -> FilterState:
    scaled = jax.tree.map(
        lambda array: array * kept,
        (state.noise.totals, state.noise.remainder, state.energy, state.surrogate),
    )
    totals, remainder, energy, surrogate = scaled
    return state._replace(
        covariance=state.covariance.inflate(1 / kept),
        noise=state.noise._replace(totals=totals, remainder=remainder),
        energy=energy,
        surrogate=surrogate,
    )


def _toward_prior(state: FilterState, kept: Array, sizes: tuple[int, ...]) -> FilterState:
    known = state.prior
    precision = known.precision
    if known.calibration is not None:
        slack = known.calibration.slack
        change = jnp.maximum(slack, _LARGEST_CHANGE)
        wanted = divide(_likeliest_precision(state, sizes), slack, precision)
        precision = jnp.clip(wanted, precision / change, precision * change)
    held = known.held * precision / known.precision
    amount = held - kept * known.faded * known.held
    state = _pulled(_discounted(state, kept), prior.offset(state), amount, known.dense)
    faded = jnp.ones_like(known.faded)
    return state._replace(prior=known._replace(precision=precision, held=held, faded=faded))


def _toward(state: FilterState, kept: Array, share: Array, start: FilterState) -> FilterState:
    """What was known at `start` plays the prior's part, so that older data keeps its weight."""
    unit = state.prior.unit
    then = start.covariance.inflate(
        jnp.where(start.prior.unit > 0, divide(start.prior.unit, unit, 1), 1) ** 2
    )
    away = divide(state.mean - start.mean, unit)
    if isinstance(then, Full):
        new = _pulled(_discounted(state, kept), away, jnp.full_like(unit, share), then)
    else:
        new = _pulled(_discounted(state, kept), away, share / then.variances(), None)
    totals, surrogate = jax.tree.map(
        lambda now, earlier: now + share * earlier,
        (new.noise.totals, new.surrogate),
        (start.noise.totals, start.surrogate),
    )
    held = kept * state.prior.held + (1 - kept) * start.prior.held
    return new._replace(
        noise=new.noise._replace(totals=totals),
        surrogate=surrogate,
        prior=new.prior._replace(held=held, faded=start.prior.faded),
    )


def _pulled(state: FilterState, away: Array, amount: Array, shape: Full | None) -> FilterState:
    """Adds `amount` times the precision of `shape`, or of I, around the point `away` back."""
    if shape is None:
        form, after = prior.pull(state.covariance, amount, away)
        force = amount * away
    else:
        inverse = jnp.linalg.inv(shape.root) * jnp.sqrt(amount)[:, None]
        whitened = state.covariance.root @ inverse
        form = state.covariance.add_whitened_precision(whitened @ whitened.T)
        force = inverse @ (away @ inverse)
        after = away - times(form, force)
    state = state._replace(mean=state.mean + (after - away) * state.prior.unit, covariance=form)
    if state.noise.feeds is None:
        return state
    return state._replace(noise=noise.add_parameter_costs(state.noise, force * after))


def _likeliest_precision(state: FilterState, sizes: tuple[int, ...]) -> Array:
    """MacKay's fixed point for each leaf: parameters resolved, over squared distance moved."""
    known = state.prior
    resolved = jnp.clip(1 - known.held * known.faded * state.covariance.variances(), 0, 1)
    moved = prior.offset(state) ** 2
    bounds = np.cumsum(sizes)[:-1]
    leaves = zip(jnp.split(resolved, bounds), jnp.split(moved, bounds), strict=True)
    return jnp.concatenate(
        [jnp.full_like(r, (jnp.sum(r) + 1) / (jnp.sum(m) + 1)) for r, m in leaves]
    )
