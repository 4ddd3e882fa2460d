"""The step over a batch: in blocks of rows where a fast kernel gives the same, else row by row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter.control import matvec, only_if, rarely, saturating_add
from ipmfilter.grouping import JACOBIAN_ENTRIES, Grouping, grouping
from ipmfilter.kernels.observations import Attempt, Innovations, Observations, scan_in_blocks
from ipmfilter.model.layout import Layout
from ipmfilter.model.linearise import Problem
from ipmfilter.model.rows import Rows, can_be_squared, screened_rows
from ipmfilter.options import Options
from ipmfilter.parts import (
    dynamics,
    epochs,
    first_rows,
    iteration,
    noise,
    penalty,
    robustness,
    separation,
    start,
)
from ipmfilter.parts.initial import before_any_row
from ipmfilter.plan import Plan
from ipmfilter.stages import in_stages
from ipmfilter.state import FilterState
from ipmfilter.step import Setting, keep_books, observations, review, reweight, step


class Learned(NamedTuple):
    innovations: Innovations
    predictions: Array  # (n, outputs a row), each made before its row was learned


class Try(NamedTuple):
    sound: Any
    finish: Callable[[], tuple[FilterState, Learned]]
    may_move: Array  # as in `step`, should the rows be taken in turn instead


@jax.default_matmul_precision("highest")
def learn_batch(
    options: Options, plan: Plan, state: FilterState, problem: Problem, layout: Layout, steps: Array
) -> tuple[FilterState, Array]:
    """Learns from one batch, and returns its predictions.

    `steps` is where a schedule is read: one count, or one a row.
    """
    mean = state.mean
    point = jnp.zeros_like(mean) if plan.linearises_at_zero else mean

    def learn_piece(state: FilterState, piece: Problem, steps: Array) -> tuple[FilterState, Array]:
        is_first = state.mean is point
        if plan.guarded and plan.linearises_at_zero:
            local = piece.linearise(state.prior.origin)
            local = local._replace(
                outputs=local.outputs - matvec(local.jacobian, state.prior.origin)
            )
        else:
            local = piece.linearise(point)
        if plan.linearises_at_zero:  # or a mean that is not finite would go unnoticed
            local = local._replace(outputs=local.outputs + 0 * jnp.max(mean))
        rows, broken = screened_rows(options.likelihood, local, piece.data)
        state = state._replace(
            skipped=saturating_add(state.skipped, jnp.sum(broken, dtype=jnp.int32)),
            noise=state.noise.weighted_by(piece.data.weights, rows.weight),
        )
        predictions = Setting(options, plan, layout, point).outputs(rows, mean)
        state, rows, floor = reweight(options, plan, state, rows, predictions, steps)
        there = None if is_first else point  # None spares the rows a move by zero
        if plan.iterations > 1:
            there, rows = iteration.relinearise(options, plan, state, rows, piece)
        own = None if options.penalty is None else layout.params
        state, learned = _learn(options, plan, state, rows, there, floor, own, layout.mean)

        predictions = learned.predictions if plan.exact else predictions
        defined = jnp.all(can_be_squared(local), axis=1)
        if piece.data.finite_inputs is not None:
            defined &= piece.data.finite_inputs
        return state, jnp.where(defined[:, None], predictions.reshape(len(defined), -1), jnp.nan)

    size = count = len(problem.data.target)
    if plan.iterations == 1 and state.covariance.learns:
        size = max(1, JACOBIAN_ENTRIES // (problem.outputs * layout.size))
    state = state._replace(last_log_evidence=jnp.zeros_like(state.last_log_evidence))
    return problem.scan(learn_piece, state, size, jnp.broadcast_to(steps, (count,)))


@functools.partial(jax.jit, static_argnames="plan")
def _learn(
    options: Options,
    plan: Plan,
    state: FilterState,
    rows: Rows,
    point: Array | None,
    floor: Array,
    params: Any,
    like: Any,
) -> tuple[FilterState, Learned]:
    layout, before = Layout(like if params is None else params, like), state.rows
    setting = Setting(options, plan, layout, state.mean if point is None else point)
    state, learned = _in_blocks(setting, state, rows)
    if plan.iterations > 1:
        state = state._replace(mean=setting.point)
    if plan.noise == "running":
        estimate = noise.learn_running(
            state, learned.innovations, rows.share, options.forgetting, floor
        )
        state = state._replace(noise=estimate)
    if plan.prior == "diffuse" and state.opposed is not None:
        state = state._replace(opposed=separation.tally(options.likelihood, state.opposed, rows))
    if options.penalty is not None or (plan.revisits and penalty.is_needed(options, plan)):
        due = (before < state.epoch.end) & (state.rows >= state.epoch.end)
        if options.penalty is not None:
            period = max(layout.size, 32) if state.covariance.exact else 32  # O(d²) a row
            due |= penalty.passes_mark(before, state.rows - 1)
            due |= state.rows // period > before // period
        state = only_if(due, lambda state: penalty.refresh(options, plan, state, layout), state)
    return start.finish(plan, state, rows, before), learned


def _by_rows(
    setting: Setting, state: FilterState, rows: Rows, around: Array, may_move: Array
) -> tuple[FilterState, Learned]:
    options, plan, layout, _ = setting

    def replay(rows: Rows) -> tuple[FilterState, Innovations]:
        def again(state: FilterState, row: Rows) -> tuple[FilterState, Innovations]:
            state, _, seen, _ = step(setting, state, row, around, may_move)
            return dynamics.stop_windup(options, plan, state), seen

        return scan_in_blocks(again, before_any_row(options, state, layout.sizes), rows, 1)

    def one_row(state: FilterState, row: Rows) -> tuple[FilterState, Learned]:
        state, linear, seen, prediction = step(setting, state, row, around, may_move)
        if plan.exact and state.robustness is not None:
            state = first_rows.review(options, state, row, robustness.is_locked(state), replay)
        state = state if plan.defers else review(options, plan, state, linear, seen)
        return state, Learned(seen, prediction.reshape(1, -1))

    return (
        one_row(state, rows) if len(rows.target) == 1 else scan_in_blocks(one_row, state, rows, 1)
    )


def _in_blocks(setting: Setting, state: FilterState, rows: Rows) -> tuple[FilterState, Learned]:
    count, outputs = len(rows.target), rows.outputs[0].size
    sizes = grouping(setting.options, setting.plan, state.covariance, outputs, count)
    if count <= sizes.sizes[0] or not state.covariance.learns:
        return _block(setting, sizes, state, rows)
    return scan_in_blocks(functools.partial(_block, setting, sizes), state, rows, sizes.sizes[0])


def _block(
    setting: Setting, sizes: Grouping, state: FilterState, rows: Rows
) -> tuple[FilterState, Learned]:
    """Tries the fast kernels. Whenever one might differ from the rows in turn, it takes fewer."""
    plan, form, count = setting.plan, state.covariance, len(rows.target)
    around, is_newton = epochs.newton_point(plan, state)
    around = around if plan.safeguards else setting.point
    if count <= sizes.by_rows:
        return _by_rows(setting, state, rows, around, ~is_newton)

    tries = functools.partial(_tries, setting, sizes, around, is_newton)
    if smaller := tuple(size for size in sizes.sizes[1:] if size < count):
        breaks = penalty.LATE_MARKS if penalty.refreshes_by_row(setting.options, plan) else ()
        learn = functools.partial(_block, setting, sizes._replace(sizes=smaller, in_sum=False))
        first = lambda state, rows: tries(state, rows)[0]()[:2]
        return in_stages(first, learn, smaller[0], breaks, state, rows, _blank(plan, rows))

    def attempt(first: Callable[[], Try], *others: Any) -> tuple[FilterState, Learned]:
        sound, quickly, may_move = first()

        def slowly() -> tuple[FilterState, Learned]:
            if others:
                return attempt(*others)
            in_turn = _by_rows(setting, state, rows, around, may_move)
            # Under `vmap` sound runs come here too, and a partial V depends on the grouping.
            return in_turn if form.exact else optax.tree.where(sound, quickly(), in_turn)

        return quickly() if sound is True else rarely(~sound, slowly, quickly)

    return attempt(*tries(state, rows))


def _blank(plan: Plan, rows: Rows) -> Learned:
    zeros = jnp.zeros_like(rows.outputs).reshape(len(rows.target), -1)
    diffuse = zeros if plan.prior == "diffuse" else None
    return Learned(Innovations(zeros, zeros, zeros, zeros, diffuse), zeros)


def _tries(
    setting: Setting,
    sizes: Grouping,
    around: Array,
    is_newton: Array,
    state: FilterState,
    rows: Rows,
) -> list[Callable[[], Try]]:
    """One for each kernel that may take the whole block."""
    options, plan, layout, _ = setting
    state = penalty.before_rows(options, plan, state, layout, rows.elapsed)
    form, outputs = state.covariance, setting.outputs(rows, state.mean)
    point = None if options.is_gaussian or around is state.mean else setting.outputs(rows, around)
    linear = observations(setting, state, rows, outputs, point)

    def whole(linear: Observations) -> Attempt:
        new, shift, seen = form.condition(linear)
        return Attempt(True, seen, lambda: (new, shift))

    def attempt(kernel: Callable[[Observations], Attempt]) -> Try:
        sound, seen, finish = kernel(linear)
        if form.exact:
            sound &= _is_uneventful(setting, state, rows, linear, seen)
        if sizes.in_sum and plan.noise == "running":  # gaps may have left a small batch
            sound &= jnp.sum(linear.weight > 0) >= noise.large_batch(layout.size)
        may_move = jnp.array(False)
        if plan.safeguards:
            may_move = ~is_newton & (
                iteration.overshoots(plan, linear, seen.innovation, seen.variance)
                | jnp.logical_not(sound)
            )
            sound &= ~may_move

        def quickly() -> tuple[FilterState, Learned]:
            new, shift = finish()
            update = new, state.mean + state.prior.unit * shift, seen
            after = keep_books(setting, state, rows, outputs, linear, update)
            predictions = outputs.reshape(seen.correction.shape) + seen.correction
            return review(options, plan, after, linear, seen), Learned(seen, predictions)

        return Try(sound, quickly, may_move)

    kernels = form.block_kernels(sizes.chunk) if form.exact else [whole]
    kernels = [form.attempt_in_sum] if sizes.in_sum else kernels
    return [functools.partial(attempt, kernel) for kernel in kernels[: None if plan.exact else 1]]


def _is_uneventful(
    setting: Setting, state: FilterState, rows: Rows, linear: Observations, seen: Innovations
) -> Array:
    """Whether the block guessed the outliers right, and no part has work to do inside it."""
    options, plan, _, _ = setting
    quiet = jnp.array(True)
    if state.robustness is not None:
        quiet = ~robustness.may_restart(state, linear, seen)
        if plan.exact:
            quiet &= ~state.robustness.first_rows.is_open
        if plan.noise == "pooled":
            totals = noise.learn_pooled(state, linear, seen, rows.share).before
            linear = linear._replace(gate=robustness.gate(options, plan, state, rows, totals))
    if penalty.refreshes_by_row(options, plan):
        last = state.rows + jnp.sum(rows.elapsed > 0, dtype=jnp.int32) - 1
        quiet &= ~penalty.passes_mark(state.rows + jnp.int32(jnp.any(rows.elapsed > 0)), last)
    kept = jnp.where(
        seen.is_finite() | (seen.weight == 0),
        linear.kept_weight(seen.innovation, seen.variance),
        linear.weight,
    )
    return quiet & jnp.all(seen.weight == kept)
