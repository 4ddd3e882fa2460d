"""Occasional O(d³) corrections, spaced so that they add O(d²) a row."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter import noise, penalty, prior
from ipmfilter.control import rarely
from ipmfilter.layout import Layout
from ipmfilter.options import Options
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

_ROUNDS = 4
# What is left of a stand-in for no prior, after this many rows a parameter.
_RELAXED, _RELAXED_AFTER = 1e-4, 4


def _rebalances(plan: Plan) -> bool:
    return plan.relaxes or (plan.noise == "pooled" and plan.prior == "given")


def is_needed(options: Options, plan: Plan) -> bool:
    return options.penalty is not None or _rebalances(plan)


def when_due(
    options: Options, plan: Plan, state: FilterState, layout: Layout, rows_before: Array
) -> FilterState:
    """Runs each time the count of rows has grown by a quarter, and periodically for a penalty."""
    if not is_needed(options, plan):
        return state
    counts = jnp.stack([rows_before, state.rows])
    marks = jnp.floor(jnp.log1p(counts.astype(state.mean.dtype)) / jnp.log(1.25))
    if options.penalty is not None:
        marks += (counts // penalty.refresh_period(state)).astype(marks.dtype)
    due = marks[1] > marks[0]
    return rarely(due, lambda: run(options, plan, state, layout), lambda: state)


@jax.default_matmul_precision("highest")
def run(options: Options, plan: Plan, state: FilterState, layout: Layout) -> FilterState:
    cost = options.penalty
    if cost is None:
        return _rebalance(state, plan.relaxes) if _rebalances(plan) else state
    width = prior.feature_width(options, plan, layout.dtype) if plan.prior == "by_feature" else None

    def flat_cost(flat: Array) -> Array:
        value = jnp.asarray(cost(layout.params_at(flat)), layout.dtype)
        if value.ndim:
            raise ValueError(f"`penalty` must return one number; got shape {value.shape}. Sum it.")
        return value

    def one_round(state: FilterState, _: None) -> tuple[FilterState, None]:
        return penalty.refresh(state, flat_cost, width), None

    return lax.scan(one_round, state, length=_ROUNDS)[0]


@functools.partial(jax.jit, static_argnames="relaxes")
def _rebalance(state: FilterState, relaxes: bool) -> FilterState:
    """Changes how much of the prior the form holds.

    With pooled noise, a given prior must scale with λ. A stand-in for no prior keeps the first
    rows well conditioned, and is then relaxed so that it leaves no bias.
    """

    def one_round(state: FilterState, _: None) -> tuple[FilterState, None]:
        known, before = state.prior, prior.offset(state)
        if relaxes:
            wanted = jnp.where(state.rows >= _RELAXED_AFTER * len(before), _RELAXED, known.held)
        else:
            wanted = jnp.maximum(noise.pooled_ratios(state)[1], jnp.finfo(before.dtype).eps ** 1.5)
        # Removing nearly all of a precision at once would cancel.
        held = jnp.maximum(wanted, known.held / 100)
        change = (held - known.held) * known.faded
        form, after = prior.pull(state.covariance, change, before)
        learned = state.noise
        if learned.feeds is not None:
            learned = noise.add_parameter_costs(learned, change * before * after)
        return state._replace(
            mean=state.mean + (after - before) * known.unit,
            covariance=form,
            prior=known._replace(held=held),
            noise=learned,
        ), None

    return lax.scan(one_round, state, length=_ROUNDS)[0]
