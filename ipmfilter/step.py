"""The one step of `ipm`, `kalman` and `ekf`: linearise, weigh, condition.

    θ ← argmin  -log p(y | g(u)) + ½ (u - θ)ᵀ V⁻¹ (u - θ)

They differ in whether V learns, how it is stored, and how often g is linearised.
Here `state.mean` is flat.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter import lockout, noise, prior, solver, upkeep
from ipmfilter.condition import Belief, ceiling_for, condition, discounts
from ipmfilter.control import divide, matvec, saturating_add
from ipmfilter.covariance.full import Full, Streaming
from ipmfilter.covariance.rows import Rows, Seen
from ipmfilter.layout import Layout, PyTree, trainable_part
from ipmfilter.linearise import Linearisation, Problem
from ipmfilter.options import Options
from ipmfilter.penalty import initial_surrogate
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState, Noise
from ipmfilter.weigh import Clock, Weighed, as_rows, weigh


class Outcome(NamedTuple):
    state: FilterState
    predictions: Array  # (n, outputs a row), each made before its row was learned


def initial_state(options: Options, params: PyTree) -> FilterState:
    flags, structure = options.trainable
    trainable = structure.unflatten(flags)
    layout = Layout(params, jax.tree.map(jnp.copy, trainable_part(params, trainable)))
    start = prior.initial_prior(options, layout)
    form = prior.initial_form(options, start, layout)
    if options.process_var is not None:
        prior.per_parameter("process_var", options.process_var, layout)
    counters = "steps rows skipped outliers support epoch_start revisits_end"
    return FilterState(
        mean=layout.mean,
        covariance=form,
        prior=start,
        noise=noise.initial_noise(options, layout, isinstance(form, Full)),
        likelihood=options.likelihood,
        energy=jnp.zeros(layout.size, layout.dtype) if options.forgetting is not None else None,
        surrogate=None if options.penalty is None else initial_surrogate(form, layout.size, layout.dtype),
        last_log_evidence=jnp.zeros((), layout.dtype),
        **{name: jnp.zeros((), jnp.int32) for name in counters.split()},
    )


@jax.default_matmul_precision("highest")
def step(options: Options, plan: Plan, state: FilterState, problem: Problem, layout: Layout, clock: Clock) -> Outcome:
    """Learns from one batch. The caller counts `steps`."""
    if options.covariance is None and options.prior_var is not None:  # the metric may be scheduled
        state = state._replace(prior=state.prior._replace(unit=prior.given_unit(options, layout)))
    drift = None
    if options.process_var is not None:
        drift = prior.per_parameter("process_var", options.process_var, layout)

    first = problem.linearise(state.mean)
    state, weighed = weigh(options, plan, state, first, problem.data, clock)
    solution = None
    if plan.iterations > 1:
        state, weighed, solution = _iterate(plan, state, weighed, problem, drift)
    rows_before = state.rows
    state, corrections = _learn(options, plan, state, weighed, solution, drift)
    state = upkeep.when_due(options, plan, state, layout, rows_before)

    predictions = first.outputs.reshape(len(first.outputs), -1)
    if plan.exact:
        predictions = predictions + corrections
    if problem.data.finite_inputs is not None:
        predictions = jnp.where(problem.data.finite_inputs[:, None], predictions, jnp.nan)
    return Outcome(state, predictions)


def _iterate(plan: Plan, state: FilterState, weighed: Weighed, problem: Problem, drift: Array | None) -> tuple[FilterState, Weighed, Array]:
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
            return solver.local_model(log_probs, rows.weight.ravel(), whitened, rows.residual.ravel())

        return solver.solve(expand, start, plan.iterations)

    point = jnp.zeros_like(unit)
    if plan.determined and plan.noise == "running":
        # The residuals at a solution tell λ, which resets the balance with the prior.
        def solve_and_learn(_: int, last: tuple[Array, Array, Noise]) -> tuple[Array, Array, Noise]:
            point = solve(last[1], last[0])
            there, fitted = rows_at(form.colour(point), importance)[1], len(unit) * (state.rows == 0)
            learned, ratio = noise.learn_determined(state.noise, there, fitted, weighed.floor)
            return point, importance / ratio[None], learned

        start = point, importance, state.noise
        point, importance, learned = lax.fori_loop(0, 3, solve_and_learn, start)
        state = state._replace(noise=learned)
    else:
        point = solve(importance, point)

    shift = form.colour(point)
    there = rows_at(shift, importance)[1]
    there = there._replace(residual=there.residual + matvec(there.jacobian, shift), decay=rows.decay, drifts=rows.drifts)
    return state, weighed._replace(rows=there), shift


@functools.partial(jax.jit, static_argnames="plan")
def _learn(options: Options, plan: Plan, state: FilterState, weighed: Weighed, solution: Array | None, drift: Array | None) -> tuple[FilterState, Array]:
    """Conditions on the rows and keeps the books. A `solution` overrides the linear shift."""
    rows, unit = weighed.rows, state.prior.unit
    drift = None if drift is None else divide(drift, unit**2)
    belief = Belief(state.covariance, state.energy)
    belief, shift, seen = condition(belief, rows, drift, ceiling_for(plan.exact), options.fading_rows)
    fade, ages = discounts(rows)

    learned, evidence = state.noise, _log_evidence(plan, seen, weighed)
    if plan.noise == "pooled":
        learned, marginal = noise.learn_pooled(learned, seen, weighed.share, fade, ages)
        evidence += marginal
    elif plan.noise == "running" and not plan.determined:
        learned = noise.learn_running(learned, seen, weighed.share, fade, weighed.floor)

    state = state._replace(
        mean=state.mean + unit * (shift if solution is None else solution),
        covariance=belief.form,
        energy=belief.energy,
        prior=state.prior._replace(faded=state.prior.faded * fade),
        surrogate=jax.tree.map(lambda part: part * fade, state.surrogate),
        noise=learned,
        rows=saturating_add(state.rows, weighed.count),
        last_log_evidence=evidence,
    )
    if options.outlier_threshold is not None:
        kept = jnp.sum(seen.weight > 0, dtype=jnp.int32)
        dropped = jnp.sum(weighed.importance > 0, dtype=jnp.int32) - kept
        support = saturating_add(state.support, kept) - dropped
        state = state._replace(outliers=saturating_add(state.outliers, dropped), support=support)
        if not isinstance(belief.form, Streaming):
            state = lockout.recover(state)
    return state, seen.correction + weighed.moved


def _log_evidence(plan: Plan, seen: Seen, weighed: Weighed) -> Array:
    if plan.noise == "none":
        return weighed.log_prob
    observed = seen.weight > 0
    weight = jnp.where(observed, seen.weight, 1)
    spread = 1 + weight * seen.variance
    cost = jnp.log(spread / weight)
    if plan.noise != "pooled":
        cost += math.log(2 * math.pi) + weight * seen.innovation**2 / spread
    return -0.5 * jnp.sum(jnp.where(observed, cost, 0))
