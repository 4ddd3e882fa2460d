"""A second look at an exact filter's first rows, which came too early to be judged.

An outlier among them is learned, and then hides itself: it inflates λ, or makes the good rows
look bad. So they are kept, and filtered again from several starting rows. The start of greatest
evidence tells the outliers, and the filter begins again without them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter.control import divide, only_if
from ipmfilter.model.rows import Rows
from ipmfilter.options import Options
from ipmfilter.parts import noise
from ipmfilter.state import FilterState

_SPARE_OBSERVATIONS, _STARTS = 16, 4


class FirstRows(NamedTuple):
    table: Array  # an observation a line: Jacobian, output, target, weight, and its row's number
    length: Array  # in rows
    is_open: Array


def no_rows(unit: Array) -> FirstRows:
    table = jnp.zeros((2 * len(unit) + _SPARE_OBSERVATIONS, len(unit) + 4), unit.dtype)
    return FirstRows(table, jnp.zeros((), jnp.int32), jnp.array(True))


def closed(state: FilterState) -> FilterState:
    if state.robustness is None or state.robustness.first_rows is None:
        return state
    return _holding(state, state.robustness.first_rows._replace(is_open=jnp.array(False)))


def _holding(state: FilterState, first_rows: FirstRows | None) -> FilterState:
    return state._replace(robustness=state.robustness._replace(first_rows=first_rows))


def review(
    options: Options, state: FilterState, row: Rows, is_locked: Array, replay: Callable[[Rows], Any]
) -> FilterState:
    """Keeps a row that was just learned. Looks again once the table is full, or on a lock-out.

    `replay` filters rows from the initial state, and returns the state and the innovations.
    """
    (table, count, is_open), outputs = state.robustness.first_rows, row.target.shape[1]
    capacity = len(table) // outputs
    if capacity < _STARTS:
        return closed(state)
    keeps = is_open & jnp.any(row.weight > 0)
    fields = (
        row.outputs[0, :, 0],
        row.target[0],
        row.weight[0],
        jnp.full_like(row.weight[0], state.rows),
    )
    lines = jnp.column_stack([row.jacobian[0, :, 0], *fields])
    places = jnp.where(keeps, count * outputs + jnp.arange(outputs, dtype=jnp.int32), len(table))
    table, count = table.at[places].set(lines, mode="drop"), count + jnp.int32(keeps)
    due = keeps & ((count == capacity) | is_locked)
    lines = table[: capacity * outputs].reshape(capacity, outputs, -1)

    bare = _holding(state, None)
    bare = only_if(due, lambda live: _second_look(options, live, lines, count, replay), bare)
    changed = jnp.any(bare.robustness.run != state.robustness.run)
    return _holding(bare, FirstRows(table, count, is_open & (count < capacity) & (changed | ~due)))


def _second_look(
    options: Options, live: FilterState, lines: Array, count: Array, replay: Callable[[Rows], Any]
) -> FilterState:
    places, numbers = jnp.arange(len(lines), dtype=jnp.int32), lines[:, 0, -1]
    elapsed = jnp.where(places < count, jnp.diff(numbers, prepend=0), 0)
    outputs, target, weight = (lines[..., column] for column in (-4, -3, -2))
    share = jnp.ones_like(elapsed)[:, None]
    rows = Rows(outputs[..., None], lines[:, :, None, :-4], target, weight, elapsed, share)

    def one_start(last: tuple, turn: Array) -> tuple[tuple, None]:
        """The turn after the last start is the final run: in order, without the outliers."""
        _, best, best_turn, outliers = last
        order = jnp.where(places < count, (places + turn * count // _STARTS) % count, places)
        offered = rows._replace(weight=jnp.where(outliers & (turn == _STARTS), 0, weight))
        state, seen = replay(jax.tree.map(lambda field: field[order], offered))
        rejected = (weight[order] > 0) & (seen.weight == 0)
        # An outlier counts as a draw from a Cauchy distribution as wide as its prediction.
        ratio = (
            noise.by_output(noise.ratios(state)[0], target.shape[1])[None]
            if options.learns_noise
            else 1
        )
        width = (
            ratio * (divide(jnp.ones_like(weight), weight[order], 1) + seen.variance)
            + jnp.finfo(weight.dtype).tiny
        )
        cauchy = -jnp.log(jnp.pi * (width + seen.innovation**2) / jnp.sqrt(width))
        score = state.last_log_evidence + jnp.sum(jnp.where(rejected, cauchy, 0))
        score += jnp.where(turn == 0, options.outlier_threshold**2 / 2, 0)  # the benefit of doubt
        better = (turn < _STARTS) & (score > best)
        candidate = lax.stop_gradient(score), turn, jnp.zeros_like(rejected).at[order].set(rejected)
        state = state._replace(outliers=jnp.sum(rejected, dtype=jnp.int32))
        return (state, *optax.tree.where(better, candidate, (best, best_turn, outliers))), None

    start = live, jnp.full((), -jnp.inf, weight.dtype), jnp.int32(0), weight < 0
    (state, _, turn, _), _ = lax.scan(one_start, start, jnp.arange(_STARTS + 1, dtype=jnp.int32))
    return optax.tree.where(
        turn > 0, state._replace(rows=live.rows, last_log_evidence=live.last_log_evidence), live
    )
