"""Outliers: a gate on the innovations, and a restart when it stays shut."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.control import MaybeNone, divide, only_if, saturating_add
from ipmfilter.kernels.observations import Innovations, Observations
from ipmfilter.model.rows import Rows
from ipmfilter.options import Options
from ipmfilter.parts import noise
from ipmfilter.parts.first_rows import FirstRows, no_rows
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

# So many outliers in a row, among the rows that a parameter bears on, are a lasting change.
_LONGEST_RUN = 20
_WINDOW = 8  # rows; any run that a block could complete fills one
# A restart widens V until those rows are a hundredth of a standard deviation off.
_WIDENING = 1e4


class Robustness(NamedTuple):
    run: Array  # (d,): the outliers since each parameter last learned
    first_rows: FirstRows | MaybeNone


def initial_robustness(options: Options, form: Any, unit: Array) -> Robustness | None:
    if options.outlier_threshold is None:
        return None
    first_rows = no_rows(unit) if form.exact and options.is_gaussian else None
    return Robustness(jnp.zeros(len(unit), jnp.int32), first_rows)


def student_bound(threshold: Array, spare: Array) -> Array:
    """The t² with `spare` degrees of freedom that is as rare as `threshold` (Wallace 1959)."""
    safe = jnp.maximum(spare, 0.5)
    exponent = (threshold * (8 * safe + 3) / (8 * safe + 1)) ** 2 / safe
    return jnp.where(spare > 0.5, safe * jnp.expm1(jnp.minimum(exponent, 60)), jnp.inf)


def gate(
    options: Options, plan: Plan, state: FilterState, rows: Rows, totals: Array | None = None
) -> Array | None:
    """The largest squared standardised innovation to keep. `totals` are those of `noise.Pooled`."""
    if options.outlier_threshold is None or rows.gate is not None:
        return rows.gate
    if plan.noise != "pooled":
        return jnp.broadcast_to(options.outlier_threshold**2 * rows.share, rows.weight.shape)
    totals = jax.lax.stop_gradient(state.noise.totals[:, None] if totals is None else totals)
    squares, spare = (noise.by_output(part, rows.weight.shape[1]) for part in noise.moments(totals))
    rounding = (8 * jnp.finfo(squares.dtype).eps * rows.target) ** 2 * rows.weight
    ratio = jnp.maximum(divide(squares, spare) * rows.share, rounding)
    return jnp.where(spare > 0.5, student_bound(options.outlier_threshold, spare) * ratio, jnp.inf)


def _verdicts(rows: Observations, seen: Innovations) -> tuple[Array, Array]:
    """For each row and parameter, whether the row taught it, or would have but was left out."""
    touched = lambda chosen: jnp.any(chosen[..., None] & (rows.jacobian != 0), axis=1)
    accepted = touched(seen.weight > 0)
    return accepted, touched(rows.weight > 0) & ~accepted


def tally(state: FilterState, rows: Observations, seen: Innovations) -> FilterState:
    if state.robustness is None:
        return state
    accepted, rejected = _verdicts(rows, seen)
    places = jnp.arange(len(accepted))[:, None]
    last = jnp.max(jnp.where(accepted, places, -1), axis=0)
    run = jnp.sum(rejected & (places > last[None]), axis=0, dtype=jnp.int32)
    run = saturating_add(jnp.where(last < 0, state.robustness.run, 0), run)
    dropped = jnp.sum((rows.weight > 0) & (seen.weight == 0), dtype=jnp.int32)
    return state._replace(
        robustness=state.robustness._replace(run=run),
        outliers=saturating_add(state.outliers, dropped),
    )


def may_restart(state: FilterState, rows: Observations, seen: Innovations) -> Array:
    """Whether some row of a block could end too long a run."""
    windows = lambda a: jnp.pad(a, ((0, -len(a) % _WINDOW), (0, 0))).reshape(
        -1, _WINDOW, a.shape[1]
    )
    accepted, rejected = map(windows, _verdicts(rows, seen))
    run, shut = state.robustness.run, jnp.any(rejected, axis=1) & ~jnp.any(accepted, axis=1)
    enough = run + jnp.sum(rejected, axis=(0, 1), dtype=jnp.int32) >= _LONGEST_RUN
    return jnp.any(enough & ((run > _LONGEST_RUN - _WINDOW) | jnp.any(shut, axis=0)))


def is_locked(state: FilterState) -> Array:
    return jnp.any(state.robustness.run >= _LONGEST_RUN)


def recover(
    plan: Plan, state: FilterState, rows: Observations | MaybeNone, seen: Innovations | MaybeNone
) -> FilterState:
    """Restarts the parameters whose run is too long, from where they are."""
    if state.robustness is None or not state.covariance.learns:
        return state
    run = state.robustness.run
    stuck = run >= _LONGEST_RUN

    def restart(belief: tuple[Any, Any, noise.Noise]) -> tuple:
        variance = jnp.ones_like(state.mean)  # the prior's
        if plan.linearises_at_zero:
            weight = jnp.where(seen.weight > 0, 0, rows.weight)
            error = jnp.max(divide(weight * seen.innovation**2, rows.gate, jnp.inf))
            squares = jnp.max(weight[..., None] * rows.jacobian**2, axis=(0, 1))
            variance = jax.lax.stop_gradient(divide(_WIDENING * jnp.clip(error, 1, 1e12), squares))
        return _widened(*belief, jnp.where(stuck, variance, 0))

    form, held, learned = only_if(
        jnp.any(stuck), restart, (state.covariance, state.held, state.noise)
    )
    return state._replace(
        covariance=form,
        held=held,
        noise=learned,
        robustness=state.robustness._replace(run=jnp.where(stuck, 0, run)),
        restarts=saturating_add(state.restarts, jnp.any(stuck).astype(jnp.int32)),
    )


def _widened(form: Any, held: Any, learned: noise.Noise, variance: Array) -> tuple:
    """Adds variance to some parameters. Outputs that rest on them learn their noise anew."""
    stuck = (variance > 0).astype(variance.dtype)
    held = None if held is None else held.scaled(1 - stuck, 1 - stuck)
    if learned.totals is not None:
        pooled = learned.feeds is not None and jnp.any(learned.feeds)
        shares = jnp.zeros((noise.SLOTS, 1)) if learned.feeds is None else learned.shares()
        fitted = jnp.sum(shares * stuck[None], axis=1).astype(variance.dtype)
        anew = jnp.where(pooled, 2 * fitted > jnp.sum(shares, axis=1), jnp.mean(stuck) > 0.5)
        learned = learned._replace(
            variance=jnp.where(anew & ~jnp.asarray(pooled), 0, learned.variance),
            totals=jnp.where(
                anew[None], jnp.zeros_like(learned.totals).at[2].set(fitted), learned.totals
            ),
            remainder=jnp.where(anew[None], 0, learned.remainder),
        )
    return form.add_variance(variance), held, learned
