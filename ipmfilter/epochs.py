"""Passing over the same rows again without counting them again.

Between epochs the data's share of the belief is scaled by `KEPT`. In the next epoch each row
has weight 1 - `KEPT`. So every row weighs exactly 1 at the end of each epoch, and a stale
linearisation fades geometrically.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipmfilter import noise, prior
from ipmfilter.control import divide, saturating_add
from ipmfilter.covariance.fixed import Fixed
from ipmfilter.covariance.form import times
from ipmfilter.covariance.full import Full
from ipmfilter.layout import Layout, PyTree
from ipmfilter.likelihoods import Gaussian
from ipmfilter.state import FilterState, map_filter_states, only_filter_state

KEPT = 0.3
# How far one epoch may move a default prior's precision.
_LARGEST_CHANGE = 4.0
_LINK_SLACK = 30.0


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


@jax.jit(static_argnames="sizes")
@jax.default_matmul_precision("highest")
def begin_epoch(state: FilterState, start: FilterState | None, sizes: tuple[int, ...]) -> FilterState:
    if isinstance(state.covariance, Fixed):
        return state
    began = state.epoch_start
    if start is None:
        state = _toward_prior(state, sizes)
    else:
        began = jnp.maximum(began, start.rows)
        state = lax.cond(start.rows > 0, lambda: _toward(state, start), lambda: _toward_prior(state, sizes))
    return state._replace(
        epoch_start=jnp.copy(state.rows), revisits_end=saturating_add(state.rows, state.rows - began)
    )


def _discounted(state: FilterState) -> FilterState:
    scaled = jax.tree.map(
        lambda array: array * KEPT,
        (state.noise.totals, state.noise.remainder, state.energy, state.surrogate),
    )
    totals, remainder, energy, surrogate = scaled
    return state._replace(
        covariance=state.covariance.inflate(jnp.asarray(1 / KEPT, state.mean.dtype)),
        noise=state.noise._replace(totals=totals, remainder=remainder),
        energy=energy,
        surrogate=surrogate,
    )


def _toward_prior(state: FilterState, sizes: tuple[int, ...]) -> FilterState:
    known = state.prior
    precision = known.precision
    if known.calibration is not None:
        precision = jnp.where(known.calibration.is_flat, precision, _likeliest_precision(state, sizes))
    held = known.held * precision / known.precision
    amount = held - KEPT * known.faded * known.held
    state = _pulled(_discounted(state), prior.offset(state), amount, known.dense)
    faded = jnp.ones_like(known.faded)
    return state._replace(prior=known._replace(precision=precision, held=held, faded=faded))


def _toward(state: FilterState, start: FilterState) -> FilterState:
    """What was known at `start` plays the prior's part, so that older data keeps its weight."""
    unit = state.prior.unit
    then = start.covariance.inflate(jnp.where(start.prior.unit > 0, divide(start.prior.unit, unit, 1), 1) ** 2)
    away = divide(state.mean - start.mean, unit)
    if isinstance(then, Full):
        new = _pulled(_discounted(state), away, jnp.full_like(unit, 1 - KEPT), then)
    else:
        new = _pulled(_discounted(state), away, (1 - KEPT) / then.variances(), None)
    totals, surrogate = jax.tree.map(
        lambda now, earlier: now + (1 - KEPT) * earlier,
        (new.noise.totals, new.surrogate),
        (start.noise.totals, start.surrogate),
    )
    held = KEPT * state.prior.held + (1 - KEPT) * start.prior.held
    return new._replace(
        noise=new.noise._replace(totals=totals), surrogate=surrogate, prior=new.prior._replace(held=held)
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
    best = jnp.concatenate([jnp.full_like(r, (jnp.sum(r) + 1) / (jnp.sum(m) + 1)) for r, m in leaves])
    if not isinstance(state.likelihood, Gaussian):
        best = best / _LINK_SLACK
    return jnp.clip(best, known.precision / _LARGEST_CHANGE, known.precision * _LARGEST_CHANGE)
