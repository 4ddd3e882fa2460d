"""The one step of `ipm`, `kalman` and `ekf`: linearise, weigh, condition.

    θ ← argmin  -log p(y | g(u)) + ½ (u - θ)ᵀ V⁻¹ (u - θ)

They differ in whether V learns, how it is stored, and how often g is linearised.
Here `state.mean` is flat.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter import lockout, noise, prior, upkeep
from ipmfilter.condition import Belief, ceiling_for, condition, discounts
from ipmfilter.control import divide, rarely, saturating_add
from ipmfilter.covariance.full import Full, Streaming
from ipmfilter.covariance.rows import Seen
from ipmfilter.epochs import add_doubt, first_epoch
from ipmfilter.layout import Layout, PyTree, trainable_part
from ipmfilter.linearise import Problem
from ipmfilter.options import Options
from ipmfilter.penalty import initial_surrogate
from ipmfilter.plan import Plan
from ipmfilter.relinearise import Solution, relinearise
from ipmfilter.state import FilterState
from ipmfilter.weigh import Weighed, follow_features, weigh

_CURVE_ATTEMPTS = 3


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
    counters = "steps rows skipped outliers support"
    return FilterState(
        mean=layout.mean,
        covariance=form,
        prior=start,
        noise=noise.initial_noise(options, layout, isinstance(form, Full)),
        likelihood=options.likelihood,
        energy=jnp.zeros(layout.size, layout.dtype) if options.forgetting is not None else None,
        surrogate=None
        if options.penalty is None
        else initial_surrogate(form, layout.size, layout.dtype),
        epoch=first_epoch(
            layout.current(),
            isinstance(form, Full) and options.is_static and not options.is_gaussian,
        ),
        last_log_evidence=jnp.zeros((), layout.dtype),
        **{name: jnp.zeros((), jnp.int32) for name in counters.split()},
    )


@jax.default_matmul_precision("highest")
def step(
    options: Options, plan: Plan, state: FilterState, problem: Problem, layout: Layout, steps: Array
) -> Outcome:
    """Learns from one batch. `steps` is where a schedule is read: one count, or one a row."""
    once = functools.partial(_step_once, options, plan, problem, layout, steps)
    if plan.determined and plan.prior == "by_leaf":
        return _fit_curve(once, state, problem.data.target.shape)
    return once(state)


def _fit_curve(
    once: Callable[[FilterState], Outcome], state: FilterState, shape: tuple[int, ...]
) -> Outcome:
    """A first batch has no prior, so it may start again from its own solution.

    That sheds what a poor start had fixed: the scales, the rounding errors, and which rows
    were broken.
    """

    def attempt(last: Outcome, number: Array) -> tuple[Outcome, None]:
        def run() -> Outcome:
            start = prior.centred_at(state, lax.stop_gradient(last.state.mean))
            outcome = once(optax.tree.where(restarts, start, state))
            return outcome._replace(
                predictions=optax.tree.where(restarts, last.predictions, outcome.predictions)
            )

        restarts = (number > 0) & (state.rows == 0)
        due = restarts | (number == 0)
        return optax.tree.where(due, rarely(due, run, lambda: last), last), None

    blank = Outcome(state, jnp.zeros(shape, state.mean.dtype))
    return lax.scan(attempt, blank, jnp.arange(_CURVE_ATTEMPTS))[0]


def _step_once(
    options: Options, plan: Plan, problem: Problem, layout: Layout, steps: Array, state: FilterState
) -> Outcome:
    if options.covariance is None and options.prior_var is not None:  # the metric may be scheduled
        state = state._replace(prior=state.prior._replace(unit=prior.given_unit(options, layout)))
    drift = None
    if options.process_var is not None:
        drift = prior.per_parameter("process_var", options.process_var, layout)

    first = problem.linearise(state.mean)
    if plan.prior == "by_feature":
        state = follow_features(options, plan, state, first, problem.data, steps)
        first = first._replace(outputs=problem.linearise(state.mean).outputs)
    state, weighed = weigh(options, plan, state, first, problem.data, steps)
    solution = None
    if plan.iterations > 1:
        learned, rows, solution = relinearise(plan, state, weighed, problem, drift)
        state, weighed = state._replace(noise=learned), weighed._replace(rows=rows)
    rows_before = state.rows
    state, corrections = _learn(options, plan, state, weighed, solution, drift)
    state = upkeep.when_due(options, plan, state, layout, rows_before)

    predictions = first.outputs.reshape(len(first.outputs), -1)
    if plan.exact:
        predictions = predictions + corrections
    if problem.data.finite_inputs is not None:
        predictions = jnp.where(problem.data.finite_inputs[:, None], predictions, jnp.nan)
    return Outcome(state, predictions)


@functools.partial(jax.jit, static_argnames="plan")
def _learn(
    options: Options,
    plan: Plan,
    state: FilterState,
    weighed: Weighed,
    solution: Solution | None,
    drift: Array | None,
) -> tuple[FilterState, Array]:
    """Conditions on the rows and keeps the books. A `solution` overrides the linear shift."""
    rows, unit = weighed.rows, state.prior.unit
    drift = None if drift is None else divide(drift, unit**2)
    belief = Belief(state.covariance, state.energy)
    belief, shift, seen = condition(
        belief, rows, drift, ceiling_for(plan.exact), options.fading_rows
    )
    fade, ages = discounts(rows)

    learned, evidence = state.noise, _log_evidence(plan, seen, weighed)
    if plan.noise == "pooled":
        learned, marginal = noise.learn_pooled(learned, seen, weighed.share, fade, ages)
        evidence += marginal
    elif plan.noise == "running" and not plan.determined:
        learned = noise.learn_running(learned, seen, weighed.share, fade, weighed.floor)

    state = state._replace(
        mean=state.mean
        + unit
        * (shift if solution is None else jnp.where(solution.is_used, solution.shift, shift)),
        covariance=belief.form,
        energy=belief.energy,
        prior=state.prior._replace(faded=state.prior.faded * fade),
        surrogate=jax.tree.map(lambda part: part * fade, state.surrogate),
        noise=learned,
        rows=saturating_add(state.rows, weighed.arrived),
        last_log_evidence=evidence,
    )
    if plan.anchors:
        state = state._replace(epoch=add_doubt(state.epoch, seen))
    if options.outlier_threshold is not None:
        state = lockout.tally(options, state, seen, weighed.importance > 0)
        if not isinstance(belief.form, Streaming):
            state = lockout.recover(state)
    return state, seen.correction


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
