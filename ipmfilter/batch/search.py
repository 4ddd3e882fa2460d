"""Rounds of Levenberg-Marquardt, between estimates of λ and of which rows to leave out."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.batch.objective import Assessment, Belief, Objective
from ipmfilter.control import divide, root_or_zero
from ipmfilter.parts import noise, solver
from ipmfilter.parts.robustness import student_bound

_ROUNDS = 40
_NETWORK_ROUND = 25  # steps; its λ falls as it learns
_TRIMMED = 0.75  # the quantile of errors and of leverage past which a robust start drops rows
_MEDIAN_TO_STD = 1.4826


class Round(NamedTuple):
    """A minimum of the cost for one `std` of the noise and one set of `kept` rows."""

    point: Array
    std: Array  # (slots,)
    kept: Array  # (n, t)
    belief: Belief
    look: Assessment


def search(objective: Objective, iterations: int) -> Round:
    """With outliers, the better of two starts: from all rows, and from the typical ones."""
    start, std, least_std, kept = objective.start()
    run = functools.partial(_rounds, objective, (start, std, kept), least_std, iterations)
    threshold = objective.options.outlier_threshold
    if threshold is None:
        return run(jnp.array(False))
    ends = lax.map(run, jnp.array([False, True]))
    usable = (objective.weight > 0) & jnp.all(ends.look.usable, axis=0)
    stds = noise.by_output(ends.std, usable.shape[1])[:, None]
    scales = jax.vmap(lambda end: _robust_std(objective, end, usable, least_std))(ends) * stds
    errors = jnp.minimum(ends.look.error * stds / jnp.min(scales, axis=0)[None], threshold)
    best = jnp.argmin(jnp.sum(jnp.where(usable[None], errors**2, 0), axis=(1, 2)))
    return jax.tree.map(lambda field: field[best], ends)


def is_separated(end: Round) -> Array:
    """Whether only rows of almost no curvature bound some direction."""
    return jnp.sum(jnp.where(end.kept, end.look.saturated, 0)) > 0.5


def _rounds(
    objective: Objective, start: tuple, least_std: Array, iterations: int, trims: Array
) -> Round:
    """Round 0 takes no step. It finds the broken rows, and what a robust start `trims`."""
    options, plan = objective.options, objective.plan
    tolerance = float(jnp.finfo(least_std.dtype).eps) ** 0.5
    anneals = plan.network and objective.has_prior and options.learns_noise
    budget = _NETWORK_ROUND if anneals else iterations

    @jax.jit
    def minimise(point: Array, std: Array, kept: Array, steps: Array) -> tuple[Round, Array]:
        expand = functools.partial(objective.expand, std, kept)
        bend = None if plan.affine else lambda point, step: expand(point, step).residual
        found = solver.search(expand, point, steps, objective.has_prior, bend, plan.affine)
        belief = objective.belief(found.local, found.point)
        return Round(
            found.point, std, kept, belief, objective.assess(found.point, std, belief)
        ), found.steps

    def advance(carry: tuple) -> tuple:
        last, std, kept, number, used, _ = carry
        allowed = jnp.where(number == 0, 0, jnp.minimum(budget, iterations - used))
        end, steps = minimise(last.point, std, kept, allowed)
        new_std, new_kept = _revised(objective, end, least_std, number == 0, trims)
        settled = jnp.all(jnp.abs(new_std / std - 1) <= tolerance) & jnp.all(new_kept == kept)
        spent = (used + steps >= iterations) | (number >= max(_ROUNDS, iterations // budget))
        return (
            end,
            new_std,
            new_kept,
            number + 1,
            used + steps,
            (number > 0) & settled & (steps < 3) | spent,
        )

    zero = jnp.int32(0)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(minimise, *start, zero)[0])
    first: Any = blank._replace(point=start[0]), *start[1:], zero, zero, jnp.array(False)
    return lax.while_loop(lambda carry: ~carry[-1], advance, first)[0]


def _revised(
    objective: Objective, end: Round, least_std: Array, is_first: Array, trims: Array
) -> tuple[Array, Array]:
    """The noise and the rows for the next round."""
    options, look, offered = objective.options, end.look, objective.weight > 0
    usable = offered & jnp.all(look.usable | ~offered, axis=1, keepdims=True)
    squares, count, fitted = objective.totals(look.error, look.leverage, end.kept)
    std, spare = end.std, count - fitted
    if options.learns_noise:
        estimate = jnp.maximum(std * root_or_zero(divide(squares, spare, 1)), least_std)
        std = jnp.where(~is_first & (objective.has_prior | (spare > 0.5)), estimate, std)
    if options.outlier_threshold is None:
        return std, usable

    bound = options.outlier_threshold**2
    if options.learns_noise:  # a median is worth about a third of the rows
        bound = noise.by_output(
            student_bound(options.outlier_threshold, spare / 3), usable.shape[1]
        )[None]
    bound *= _robust_std(objective, end, usable, least_std) ** 2
    inliers = look.error**2 <= bound * (1 + jnp.where(end.kept, 0, look.leverage / objective.ages))
    typical = lambda values: values <= _quantile(values, usable, _TRIMMED)
    return std, usable & jnp.where(
        is_first, ~trims | typical(look.error) & typical(look.leverage), inliers
    )


def _robust_std(objective: Objective, end: Round, usable: Array, least_std: Array) -> Array:
    """The errors' scale by their median. A given λ is only a bound, as outliers may bend a fit."""
    least = noise.by_output(least_std / end.std, usable.shape[1])[None]
    return jnp.maximum(_MEDIAN_TO_STD * _quantile(end.look.error, usable, 0.5), least)


def _quantile(values: Array, chosen: Array, share: float) -> Array:
    """For each slot of the noise."""
    outputs = values.shape[1]
    values = jnp.where(chosen, values, jnp.nan).reshape(-1, noise.slots_used(outputs))
    return noise.by_output(jnp.nan_to_num(jnp.nanquantile(values, share, axis=0)), outputs)[None]
