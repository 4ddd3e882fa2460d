"""A first batch that may be all the data, as in a curve fit.

An iterated filter solves it as `solve` would. Whether more rows follow shows only later. If
they do, and the batch alone had left the curve vague, the filter goes on from the belief that
an ordinary step had given.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter.control import rarely
from ipmfilter.model.linearise import Problem
from ipmfilter.options import Options
from ipmfilter.state import FilterState

SOLVES_FROM = 10  # iterations
_BELIEF = "mean", "covariance", "prior", "held", "noise"


class FirstBatch(NamedTuple):
    rows: Array  # zero once others have come
    is_vague: Array
    fallback: dict[str, Any]


def _belief(state: FilterState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in _BELIEF}


def initial_first_batch(options: Options, state: FilterState) -> FirstBatch | None:
    if (options.iterations or 1) < SOLVES_FROM or options.drifts or not state.covariance.learns:
        return None
    return FirstBatch(jnp.int32(0), jnp.array(False), jax.tree.map(jnp.copy, _belief(state)))


def is_solved(state: FilterState) -> Array:
    return jnp.array(False) if state.first_batch is None else state.first_batch.rows > 0


def step(
    state: FilterState,
    problem: Problem,
    filter_step: Callable[[FilterState], tuple[FilterState, Array]],
    solve: Callable[[FilterState], tuple[FilterState, Array]],
) -> tuple[FilterState, Array]:
    """`filter_step` also returns its predictions, and `solve` whether its answer is vague."""
    first, (target, _, present, _) = state.first_batch, problem.data
    present = jnp.ones(len(target), bool) if present is None else present
    arrived = jnp.sum(present, dtype=jnp.int32)
    repeats = (first.rows == arrived) & (state.epoch.end - state.rows == arrived)
    enough = jnp.sum(present[:, None] & ~jnp.isnan(target)) > len(state.mean)
    is_whole = enough & ((state.rows == 0) | repeats)
    goes_on = ~is_whole & (arrived > 0)

    state = state._replace(first_batch=None, status=jnp.where(goes_on, 0, state.status))
    start = state._replace(
        **optax.tree.where(goes_on & first.is_vague, first.fallback, _belief(state))
    )
    solved, is_vague = state, jnp.array(False)
    if target.size > len(state.mean):
        solved, is_vague = rarely(is_whole, lambda: solve(state), lambda: (state, is_vague))
    saves = is_whole & is_vague & (state.rows == 0)
    outputs = problem.linearise(state.mean).outputs.reshape(len(target), -1)
    filtered, predictions = rarely(
        ~is_whole | saves, lambda: filter_step(start), lambda: (start, outputs)
    )

    first = FirstBatch(
        jnp.where(is_whole, arrived, jnp.where(goes_on, 0, first.rows)),
        saves | (first.is_vague & ~goes_on),
        optax.tree.where(saves, _belief(filtered), first.fallback),
    )
    state, predictions = optax.tree.where(is_whole, (solved, outputs), (filtered, predictions))
    return state._replace(first_batch=first), predictions
