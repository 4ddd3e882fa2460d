"""From a linearised batch to weighted linear rows: gaps, broken rows, noise and units."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter import noise, prior
from ipmfilter.control import divide, matvec, saturating_add, squared_norm
from ipmfilter.covariance.rows import Rows
from ipmfilter.likelihoods import Gaussian, Likelihood
from ipmfilter.linearise import Data, Linearisation
from ipmfilter.options import Options
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState


class Weighed(NamedTuple):
    rows: Rows
    target: Array  # (n, targets a row), zero where not observed
    importance: Array  # like `target`: what multiplies each log likelihood
    share: Array | float  # (n, 1): how much of its weight a row gets in this epoch
    arrived: Array | int  # rows that are not padding
    floor: Array  # the least λ that rounding errors allow
    log_prob: Array
    anchored: Array | None  # whether the likelihood was expanded at the epoch's anchor


def screen(
    likelihood: Likelihood, data: Data, classes: int, usable: Array | bool = True
) -> tuple[Array, Array]:
    """Which targets are observed in sound rows, and which rows are broken."""
    missing = jnp.isnan(data.target)
    sound = jnp.all(missing | (usable & likelihood.is_valid(data.target, classes)), axis=1)
    if data.finite_inputs is not None:
        sound &= data.finite_inputs
    if data.weights is not None:
        sound &= jnp.all(missing, axis=1) | (jnp.isfinite(data.weights) & (data.weights >= 0))
    present = True if data.present is None else data.present
    return (sound & present)[:, None] & ~missing, ~sound & present


def _can_be_squared(local: Linearisation, target: Array) -> Array:
    squares = jnp.sum(local.outputs**2 + squared_norm(local.jacobian), axis=-1)
    return jnp.isfinite(squares + target**2)


def as_rows(
    likelihood: Likelihood,
    local: Linearisation,
    target: Array,
    importance: Array,
    unit: Array,
    used: Array | None = None,
) -> Rows:
    """Jacobians are zeroed outside `used`, which defaults to the targets of some importance."""
    count = len(target)
    observed = (importance > 0)[..., None]
    outputs = jnp.where(observed, local.outputs, 0)
    jacobian = jnp.where(observed[..., None] if used is None else used, local.jacobian, 0)
    if not likelihood.has_classes:
        outputs, jacobian = outputs[..., 0], jacobian[..., 0, :]
    jacobian, residual, precision = likelihood.as_gaussian(outputs, target, jacobian)
    weight = precision * (importance[..., None] if likelihood.has_classes else importance)
    jacobian = jacobian.reshape(count, -1, len(unit)) * unit[None, None]
    return Rows(jacobian, residual.reshape(count, -1), weight.reshape(count, -1))


def least_squares_rows(local: Linearisation, data: Data) -> tuple[Rows, Array, Array]:
    """Rows with unit noise, in the parameters' own units; then what `screen` returns."""
    dtype, size = local.jacobian.dtype, local.jacobian.shape[-1]
    observed, broken = screen(Gaussian(), data, 1, _can_be_squared(local, data.target))
    weights = 1 if data.weights is None else data.weights[:, None]
    target, importance = jnp.where(observed, data.target, 0), jnp.where(observed, weights, 0)
    rows = as_rows(Gaussian(), local, target, importance.astype(dtype), jnp.ones(size, dtype))
    return rows, observed, broken


class _Observed(NamedTuple):
    target: Array
    importance: Array
    broken: Array
    # |h|, zero where not observed. A function, so that a rare branch alone pays for it.
    slopes: Callable[[], Array]
    sizes: Array  # the squared size of each target and its residual
    floor: Array
    arrived: Array | int


def _observe(
    options: Options, plan: Plan, state: FilterState, local: Linearisation, data: Data, steps: Array
) -> tuple[FilterState, _Observed]:
    dtype = state.mean.dtype
    usable = _can_be_squared(local, data.target)
    observed, broken = screen(options.likelihood, data, local.outputs.shape[-1], usable)
    importance = observed.astype(dtype)
    if data.weights is not None:
        importance = jnp.where(observed, data.weights[:, None], 0)
        observed = importance > 0
    target = jnp.where(observed, data.target, 0)
    sizes = (target**2 + (target - jnp.where(observed, local.outputs[..., 0], 0)) ** 2) / 2
    slopes = lambda: jnp.where(observed[..., None, None], jnp.abs(local.jacobian), 0)
    arrived = len(target) if data.present is None else jnp.sum(data.present, dtype=jnp.int32)
    state, variance = _noise(
        options, plan, state, steps, sizes * importance, observed, slopes(), arrived
    )
    floor = (8 * jnp.finfo(dtype).eps) ** 2 * jnp.max(sizes * importance)
    return state, _Observed(
        target, divide(importance, variance), broken, slopes, sizes, floor, arrived
    )


@functools.partial(jax.jit, static_argnames="plan")
def follow_features(
    options: Options, plan: Plan, state: FilterState, local: Linearisation, data: Data, steps: Array
) -> FilterState:
    """Fits an affine model's default prior to this batch, which may move the mean."""
    # Until the prior is tightened, the outputs can be wild.
    state, seen = _observe(
        options, plan, state, local._replace(outputs=jnp.zeros_like(local.outputs)), data, steps
    )
    reach = jnp.max(seen.slopes(), axis=(0, 1, 2))
    if options.is_gaussian:
        most = jnp.max(seen.importance)
        least = jnp.min(jnp.where(seen.importance > 0, seen.importance, most))
        reach *= jnp.sqrt(jax.lax.stop_gradient(jnp.maximum(least, 1e-4 * most)))
    state, costs = prior.follow_features(
        state, reach, prior.feature_width(options, plan, reach.dtype)
    )
    if plan.noise == "pooled":
        state = state._replace(noise=noise.add_parameter_costs(state.noise, costs))
    return state


@functools.partial(jax.jit, static_argnames="plan")
def weigh(
    options: Options, plan: Plan, state: FilterState, local: Linearisation, data: Data, steps: Array
) -> tuple[FilterState, Weighed]:
    likelihood, dtype = options.likelihood, state.mean.dtype
    count, targets = data.target.shape
    state, seen = _observe(options, plan, state, local, data, steps)
    target, importance, broken = seen.target, seen.importance, seen.broken
    present = jnp.ones(count, dtype) if data.present is None else data.present.astype(dtype)
    if plan.prior == "by_leaf":
        taught = jnp.sum(jnp.any(importance > 0, axis=1))
        state = state._replace(
            prior=prior.calibrate_leaves(
                options, plan, state.prior, seen.slopes, seen.sizes, taught
            )
        )

    share: Array | float = 1.0
    if plan.revisits:
        again = jnp.arange(count) < state.epoch.end - state.rows
        share = jnp.where(again, state.epoch.share, 1)[:, None]
    importance *= share
    # Rows without a target still get their prediction.
    used = jnp.isfinite(local.jacobian) & ~broken[:, None, None, None] if plan.exact else None
    anchor, anchored = state.epoch.anchor, None
    if anchor is not None and plan.anchors and plan.revisits:
        anchored = anchor.is_used & again[-1]
        away = jnp.where(anchored, anchor.point - state.mean, 0)
        there = local._replace(outputs=local.outputs + matvec(local.jacobian, away))
        rows = as_rows(likelihood, there, target, importance, state.prior.unit)
        rows = rows.moved_by(-divide(away, state.prior.unit))
    else:
        rows = as_rows(likelihood, local, target, importance, state.prior.unit, used)

    if options.forgetting is not None:
        rows = rows._replace(decay=-jnp.log(options.forgetting).astype(dtype) * present)
    if options.process_var is not None:
        rows = rows._replace(drifts=present)
    if options.outlier_threshold is not None:
        gate = jnp.full((count, targets), options.outlier_threshold**2, dtype) * share
        if plan.noise == "pooled":
            gate *= noise.rough_ratio(state.noise, targets)[None]
        rows = rows._replace(gate=gate)

    log_prob = jnp.zeros((), dtype)
    if plan.noise == "none":
        outputs = jnp.where(importance[..., None] > 0, local.outputs, 0)
        logits = outputs if likelihood.has_classes else outputs[..., 0]
        log_prob = jnp.sum(importance * likelihood.log_prob(logits, target))
    state = state._replace(skipped=saturating_add(state.skipped, jnp.sum(broken, dtype=jnp.int32)))
    return state, Weighed(
        rows, target, importance, share, seen.arrived, seen.floor, log_prob, anchored
    )


def _noise(
    options: Options,
    plan: Plan,
    state: FilterState,
    steps: Array,
    sizes: Array,
    observed: Array,
    slopes: Array,
    arrived: Array | int,
) -> tuple[FilterState, Array]:
    """λ for each target, in a shape that broadcasts to (n, targets a row)."""
    dtype, targets = sizes.dtype, sizes.shape[1]
    if plan.noise == "none":
        return state, jnp.ones((), dtype)
    if plan.noise == "given":
        steps = jnp.atleast_1d(steps)
        steps = steps if options.schedule is not None else steps[:1]
        given = jax.vmap(options.noise_at)(steps).astype(dtype)
        try:
            variance = jax.vmap(lambda one: jnp.broadcast_to(one, plan.row_shape))(given)
        except ValueError:
            raise ValueError(
                f"`noise_var` has shape {given.shape[1:]}, but one row's target has shape "
                f"{plan.row_shape}. Give one number, or one an output; weigh rows with `weights`."
            ) from None
        latest = given[jnp.clip(arrived - 1, 0, len(given) - 1)] if len(given) > 1 else given[0]
        return state._replace(noise=state.noise._replace(variance=latest)), variance.reshape(
            -1, targets
        )

    if plan.noise == "running":
        started = noise.start_running(state.noise, sizes, observed)
    else:
        guess = jnp.ones((), dtype)
        if plan.prior == "given":
            # Too small a guess is mended by adding prior precision, which is always safe.
            spread = jnp.max(jnp.sum((slopes * state.prior.unit[None, None, None]) ** 2, axis=-1))
            guess = 0.01 * jnp.where(jnp.max(sizes) > 0, jnp.max(sizes), spread)
        started = noise.start_pooled(state.noise, guess, jnp.any(slopes > 0, axis=(0, 2)))
    return state._replace(noise=started), noise.by_output(started.variance, targets)[None]
