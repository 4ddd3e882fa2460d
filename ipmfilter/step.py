"""The one step of `ipm`, `kalman` and `ekf`: predict, linearise, reweight, condition.

    θ ← argmin  -log p(y | g(u)) + ½ (u - θ)ᵀ V⁻¹ (u - θ)

They differ in whether V learns, how it is stored, and how often g is linearised. Here the step
takes one row; `blocks` takes many at once, to the same effect. `state.mean` is flat, and the
state is between `prior.enter` and `prior.leave`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.control import saturating_add
from ipmfilter.kernels.observations import Innovations, Observations, by_outputs
from ipmfilter.model.layout import Layout
from ipmfilter.model.rows import Rows
from ipmfilter.options import Options
from ipmfilter.parts import default_prior, dynamics, epochs, iteration, noise, penalty, robustness
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

_MOST_OUTPUTS, _OUTPUTS_A_PART = 128, 32


class Setting(NamedTuple):
    """What the rows of one step have in common."""

    options: Options
    plan: Plan
    layout: Layout
    point: Array  # where the model was linearised

    def outputs(self, rows: Rows, mean: Array) -> Array:
        return rows.outputs if mean is self.point else rows.outputs_after(mean - self.point)


def step(
    setting: Setting, state: FilterState, row: Rows, around: Array, may_move: Array
) -> tuple[FilterState, Observations, Innovations, Array]:
    """Learns from one row. Also returns what it observed, and the row's prediction.

    The likelihood is expanded at the parameters `around`, or nearer its mode if it `may_move`.
    """
    options, plan, layout, _ = setting

    # Predict. Forgetting is cheapest inside the measurement update.
    state = penalty.before_rows(options, plan, state, layout, row.elapsed)
    state = dynamics.drift(state, row.elapsed[0]) if options.drifts else state
    prediction = setting.outputs(row, state.mean)

    # Linearise the likelihood. The model was linearised once for the batch.
    point: Any = None if options.is_gaussian else setting.outputs(row, around)
    if plan.safeguards:
        mode = iteration.expansion_point(options.likelihood, plan, state, row, prediction, may_move)
        point = jnp.where(may_move, mode, point)

    # Reweight, and condition.
    form, unit = state.covariance, state.prior.unit
    if plan.prior == "diffuse":
        linear = observations(setting, state, row, row.outputs, point)
        form, mean, seen = form.condition(linear, state.mean / unit)
        update, scored = (form, mean * unit, seen), point
    else:
        linear = observations(setting, state, row, prediction, point)
        form, shift, seen = _condition(form, linear)
        update, scored = (form, state.mean + unit * shift, seen), prediction
    return keep_books(setting, state, row, scored, linear, update), linear, seen, prediction


def observations(
    setting: Setting, state: FilterState, rows: Rows, outputs: Array, around: Array | None
) -> Observations:
    options = setting.options
    return rows.expand(options.likelihood, outputs, state.prior.unit, around)._replace(
        gate=robustness.gate(options, setting.plan, state, rows),
        decay=state.dynamics.decay(rows.elapsed),
    )


def _condition(form: Any, rows: Observations) -> tuple[Any, Array, Innovations]:
    """A partial V factors a row's outputs together, so it takes a long row in parts."""
    if form.exact or not form.learns or rows.weight.shape[1] <= _MOST_OUTPUTS:
        return form.condition(rows)
    form = form if rows.decay is None else form.inflate(rows.growth()[0])
    return by_outputs(type(form).condition, _OUTPUTS_A_PART)(form, rows._replace(decay=None))


def keep_books(
    setting: Setting,
    state: FilterState,
    rows: Rows,
    outputs: Array,
    linear: Observations,
    update: tuple[Any, Array, Innovations],
) -> FilterState:
    """Takes the new belief, and tells each part what was observed."""
    options, plan, (form, mean, seen) = setting.options, setting.plan, update
    # A saturated row has no curvature, and still tells how large its features are.
    weight = (
        seen.weight if options.is_gaussian else jnp.repeat(rows.weight, rows.outputs.shape[-1], 1)
    )
    state = dynamics.forget(plan, state, linear, weight)
    if plan.noise == "none":
        evidence = jnp.sum(rows.log_probs(options.likelihood, outputs))
    else:
        evidence = noise.log_evidence(seen, plan.noise == "pooled")
    if plan.noise == "pooled":
        learned, _, marginal = noise.learn_pooled(state, linear, seen, rows.share)
        if state.held is not None:  # its share of the innovations is no noise
            before, after = state.prior.offset(state.mean), state.prior.offset(mean)
            learned = learned.charged(-state.held.rise(before, after - before))
        state, evidence = state._replace(noise=learned), evidence + marginal
    return robustness.tally(state, linear, seen)._replace(
        mean=mean,
        covariance=form,
        epoch=epochs.tally(plan, state.epoch, seen.weight),
        rows=saturating_add(state.rows, jnp.sum(rows.elapsed > 0, dtype=jnp.int32)),
        observations=saturating_add(state.observations, jnp.sum(seen.weight > 0, dtype=jnp.int32)),
        last_log_evidence=state.last_log_evidence + evidence,
    )


def review(
    options: Options,
    plan: Plan,
    state: FilterState,
    rows: Observations | None = None,
    seen: Innovations | None = None,
) -> FilterState:
    """Catches a filter that has locked itself out, or wound up."""
    if not state.covariance.learns:
        return state
    return dynamics.stop_windup(options, plan, robustness.recover(plan, state, rows, seen))


@functools.partial(jax.jit, static_argnames="plan")
def reweight(
    options: Options, plan: Plan, state: FilterState, rows: Rows, outputs: Array, steps: Array
) -> tuple[FilterState, Rows, Array]:
    """Weighs a batch's rows by λ and the epoch, and fits a default prior to them.

    Also returns the least λ that rounding errors allow.
    """
    sizes = (rows.target**2 + (rows.target - outputs[..., 0]) ** 2) / 2
    sizes = jnp.where(rows.weight > 0, sizes, 0)
    floor = (8 * jnp.finfo(sizes.dtype).eps) ** 2 * jnp.max(sizes * rows.weight)
    if plan.prior == "by_feature":  # until that prior is tightened, the outputs can be wild
        sizes = rows.target**2
    learned, rows = noise.weigh(options, plan, state, rows, sizes, steps)
    state = state._replace(noise=learned)
    if plan.prior in ("by_feature", "by_leaf") and not plan.calibrated:
        state = default_prior.calibrate(options, plan, state, rows, sizes)
    return state, epochs.weigh(plan, state, rows), floor
