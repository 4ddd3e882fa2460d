"""The iterated step: a batch's proximal problem, posed for the solver."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter import noise, solver
from ipmfilter.condition import discounts
from ipmfilter.control import divide, matvec, rarely, squared_norm, vecmat
from ipmfilter.covariance.rows import Rows
from ipmfilter.linearise import Linearisation, Problem
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState, Noise
from ipmfilter.weigh import Weighed, as_rows

# A plain step may move a logit or a log rate this far.
_LARGEST_MOVE = 4.0


class Solution(NamedTuple):
    shift: Array
    is_used: Array


def relinearise(
    plan: Plan, state: FilterState, weighed: Weighed, problem: Problem, drift: Array | None
) -> tuple[Noise, Rows, Solution]:
    """Returns λ, the rows linearised at the solution, and the solution."""
    if not plan.rescues:
        return _iterate(plan, state, weighed, problem, drift)
    rows = weighed.rows
    whitened = state.covariance.whiten(rows.jacobian)
    gain, force = rows.weight * squared_norm(whitened), rows.weight * rows.residual
    move = jnp.abs(rows.residual) * gain / (1 + gain)
    if len(gain) > 1:  # rows may push the same way
        push = vecmat((force / (1 + len(gain) * gain)).ravel(), whitened.reshape(gain.size, -1))
        move = jnp.maximum(move, jnp.abs(matvec(whitened, push)))
    # A precise row, such as a large count, needs a closer linearisation.
    overshoots = jnp.any(move * jnp.maximum(rows.weight, 1) ** 0.25 > _LARGEST_MOVE)
    if weighed.anchored is not None:
        overshoots &= ~weighed.anchored
    plain = state.noise, rows, Solution(jnp.zeros_like(state.mean), jnp.asarray(False))

    def rescue() -> tuple[Noise, Rows, Solution]:
        iterated = _iterate(plan, state, weighed, problem, drift)
        return optax.tree.where(overshoots, iterated, plain)

    return rarely(overshoots, rescue, lambda: plain)


def _iterate(
    plan: Plan, state: FilterState, weighed: Weighed, problem: Problem, drift: Array | None
) -> tuple[Noise, Rows, Solution]:
    """Solves the proximal problem, and linearises the rows at its solution."""
    form, unit, likelihood = state.covariance, state.prior.unit, state.likelihood
    rows = weighed.rows
    if rows.decay is not None:
        form = form.inflate(jnp.exp(jnp.minimum(jnp.sum(rows.decay), math.log(1e6))))
    if drift is not None and rows.drifts is not None:
        form = form.add_variance(divide(drift, unit**2) * jnp.sum(rows.drifts))
    importance = weighed.importance
    if rows.gate is not None:  # outliers are judged once, before they can bend the solution
        kept = rows.kept_weight(rows.residual, jnp.sum(form.whiten(rows.jacobian) ** 2, axis=-1))
        importance = jnp.where(kept > 0, importance, 0)
    ages = discounts(rows)[1]

    def rows_at(shift: Array, importance: Array) -> tuple[Linearisation, Rows]:
        local = problem.linearise(state.mean + unit * shift)
        return local, as_rows(likelihood, local, weighed.target, importance, unit)

    def solve(importance: Array, start: Array) -> Array:
        def expand(point: Array) -> solver.Local:
            local, rows = rows_at(form.colour(point), importance * ages)
            outputs = jnp.where(importance[..., None] > 0, local.outputs, 0)
            outputs = outputs if likelihood.has_classes else outputs[..., 0]
            log_probs = importance * ages * likelihood.log_prob(outputs, weighed.target)
            whitened = form.whiten(rows.jacobian.reshape(-1, len(unit)))
            return solver.local_model(
                log_probs, rows.weight.ravel(), whitened, rows.residual.ravel()
            )

        return solver.solve(expand, start, plan.iterations)

    point = jnp.zeros_like(unit)
    if plan.determined and plan.noise == "running":
        # The residuals at a solution tell λ, which resets the balance with the prior.
        def solve_and_learn(_: int, last: tuple[Array, Array, Noise]) -> tuple[Array, Array, Noise]:
            point = solve(last[1], last[0])
            there, fitted = (
                rows_at(form.colour(point), importance)[1],
                len(unit) * ((state.rows == 0) | (state.rows < state.epoch.end)),
            )
            learned, ratio = noise.learn_determined(
                state.noise, there, fitted, weighed.share, weighed.floor
            )
            return point, importance / ratio[None], learned

        start = point, importance, state.noise
        point, importance, learned = lax.fori_loop(0, 3, solve_and_learn, start)
    else:
        point, learned = solve(importance, point), state.noise

    shift = form.colour(point)
    there = rows_at(shift, importance)[1].moved_by(-shift)
    open_gate = None if rows.gate is None else jnp.full_like(rows.gate, jnp.inf)
    there = there._replace(gate=open_gate, decay=rows.decay, drifts=rows.drifts)
    return learned, there, Solution(shift, jnp.asarray(True))
