"""Priors scaled from the data, for the filters that cannot start without one.

A linearisation holds only nearby, a partial V cannot be diffuse, and softmax has no best fit.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipmfilter.control import at_times, divide, only_if, root_or_zero
from ipmfilter.covariance.form import pseudo_observe
from ipmfilter.model.layout import Layout
from ipmfilter.model.likelihoods import Gaussian
from ipmfilter.model.rows import Rows
from ipmfilter.options import Options
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

# An affine model's prior standard deviations, for a feature's effect over its range.
_GAUSSIAN_WIDTH = 100.0  # in noise standard deviations
_LINK_WIDTH = 60.0  # in logits or log rates, shared among the features
_JUMP = 2.0  # a feature must outgrow its scale by this factor before the prior follows
_OFFSET_RANGES = 4.0  # a feature is offset when its size is more than this many ranges
_LEAST_RANGE = 1e-3  # of a feature's size; under it, the feature is an intercept

# A nonlinear model's: no parameter may move the output by more than this, in the targets' size.
_LARGEST_EFFECT = 2.0
CALIBRATION_ROWS = 64
_SHORT_VECTOR = 8  # may hold the parameters of a curve, each in its own unit

# Over the epochs, the prior moves to this many times the variance that the data favours:
# a little wider fits networks better, and much wider leaves a GLM's estimate unbiased.
_NONLINEAR_SLACK, _LINK_SLACK = 3.0, 1000.0
_NOISY = 0.5  # a network gets no slack where this share of the targets' variance is noise
_LARGEST_CHANGE = 4.0  # of a precision, in one epoch


class Calibration(NamedTuple):
    magnitude: Array  # (d,): the typical size of each parameter's leaf at the start
    reach: Array  # (d,): the largest |h|
    least: Array  # (d,): the smallest of any row's largest |h|
    scale: Array  # the size of the first rows' targets
    rows: Array  # how many rows that covers
    sums: Array  # (3,): of 1, y and y² over a network's first rows
    slack: Array  # 0 keeps the prior as it is between epochs


def uncalibrated(layout: Layout) -> Calibration:
    magnitude = jnp.concatenate([_magnitude(leaf) for leaf in jax.tree.leaves(layout.mean)])
    scale, slack = (jnp.zeros((), layout.dtype) for _ in range(2))
    reach, least = jnp.zeros_like(magnitude), jnp.full_like(magnitude, jnp.finfo(layout.dtype).max)
    return Calibration(
        magnitude, reach, least, scale, jnp.zeros((), jnp.int32), jnp.zeros(3, layout.dtype), slack
    )


def _magnitude(leaf: Array) -> Array:
    typical = root_or_zero(jnp.sum(leaf**2) / max(leaf.size, 1))
    fan_in = max(math.prod(leaf.shape[:-1]), 1)
    typical = jnp.where(typical > 0, typical, fan_in**-0.5)
    if leaf.ndim == 1 and leaf.size <= _SHORT_VECTOR:
        return jnp.where(leaf != 0, jnp.minimum(typical, 5 * jnp.abs(leaf)), typical)
    return jnp.full(leaf.size, typical)


def calibrate(
    options: Options, plan: Plan, state: FilterState, rows: Rows, sizes: Array
) -> FilterState:
    """Fits the prior to these rows. `sizes` are the squares of their targets and residuals."""
    if plan.prior == "by_feature":
        return _follow_features(options, state, rows)
    scaled = lambda _: _scale_leaves(options, plan, state, _trusted(options, state, rows), sizes)
    known = state.prior.unit, state.prior.calibration
    unit, calibration = at_times(is_young(state), scaled, known)
    return state._replace(prior=state.prior._replace(unit=unit, calibration=calibration))


def is_young(state: FilterState) -> Array:
    """Whether a nonlinear model's prior still follows the rows."""
    return state.prior.calibration.rows < CALIBRATION_ROWS


def _trusted(options: Options, state: FilterState, rows: Rows) -> Rows:
    """The rows without outliers, which would leave their scale in the prior."""
    if options.outlier_threshold is None:
        return rows
    linear = rows.expand(options.likelihood, rows.outputs, state.prior.unit)
    linear = linear._replace(gate=options.outlier_threshold**2)
    variance = jnp.sum(state.covariance.whiten(linear.jacobian) ** 2, axis=-1)
    unscaled = jnp.any((rows.jacobian != 0) & (state.prior.unit == 0)[None, None, None], (2, 3))
    kept = unscaled | (linear.kept_weight(linear.residual, variance) > 0)
    return rows._replace(weight=jnp.where(kept, rows.weight, 0))


def _slopes(rows: Rows) -> Array:
    return jnp.where(rows.weight[..., None, None] > 0, jnp.abs(rows.jacobian), 0)


def _follow_features(options: Options, state: FilterState, rows: Rows) -> FilterState:
    """Keeps each standard deviation near a width over its feature's size. It may move the mean."""
    prior, known = state.prior, state.prior.calibration
    rows = _trusted(options, state, rows._replace(outputs=rows.outputs_after(state.mean)))
    steepest = jnp.max(_slopes(rows), axis=(1, 2))
    reach, width = jnp.max(steepest, axis=0), _GAUSSIAN_WIDTH
    if options.is_gaussian:
        most = jnp.max(rows.weight)
        lightest = jnp.min(jnp.where(rows.weight > 0, rows.weight, most))
        reach *= root_or_zero(jnp.maximum(lightest, 1e-4 * most))
    else:
        width = float(np.clip(_LINK_WIDTH / math.sqrt(len(reach)), 1, 10))
        known = known._replace(slack=jnp.full_like(known.slack, _LINK_SLACK))
    if state.covariance.exact:  # a feature's offset then costs only a wider intercept
        taught = jnp.any(rows.weight > 0, axis=1, keepdims=True)
        least = jnp.min(jnp.where(taught, steepest, known.least[None]), axis=0)
        known = known._replace(
            reach=jnp.maximum(known.reach, reach), least=jnp.minimum(known.least, least)
        )
        varies = known.reach - known.least > _LEAST_RANGE * known.reach
        shares = divide(known.reach - known.least, known.reach) * _OFFSET_RANGES
        shares = jnp.where(varies, jnp.minimum(shares, 1), 1)
        constant = jnp.where(jnp.any(varies), jnp.min(shares), _LEAST_RANGE)
        reach = known.reach * jnp.where(varies, shares, constant)

    reach = jnp.where(reach > width * 1e-30, reach, 0)
    growth = reach * prior.unit / width
    grown = growth > _JUMP
    unit = jnp.where(
        grown | (prior.unit == 0), divide(jnp.full_like(reach, width), reach), prior.unit
    )

    def tighten(belief: tuple) -> tuple:
        # Past the cap, the earlier rows have no bearing on the parameter anyway.
        factor = jnp.where(grown, jnp.minimum(growth, 1e12 if belief[0].exact else 1e3), 1)
        before, amplitude = prior.offset(belief[1]), root_or_zero((factor**2 - 1) * prior.precision)
        form, after = pseudo_observe(belief[0], amplitude, before)
        mean = jnp.where(
            grown, prior.origin + after * factor * unit, belief[1] + (after - before) * unit
        )
        held = None if belief[2] is None else belief[2].scaled(factor**-2, 1 / factor)
        return form.inflate(factor**2), mean, held

    form, mean, held = only_if(jnp.any(grown), tighten, (state.covariance, state.mean, state.held))
    prior = prior._replace(unit=unit, calibration=known)
    return state._replace(mean=mean, covariance=form, held=held, prior=prior)


def _scale_leaves(
    options: Options, plan: Plan, state: FilterState, rows: Rows, sizes: Array
) -> tuple[Array, Calibration]:
    """A leaf that enters linearly may explain the whole target.

    Any other stays within about its own starting size, where its linearisation can be trusted.
    """
    known, sizes = state.prior.calibration, jnp.where(rows.weight > 0, sizes, 0)
    reach = jnp.maximum(known.reach, jnp.max(_slopes(rows), axis=(0, 1, 2)))
    count = jnp.sum(sizes > 0, dtype=sizes.dtype)
    scale = jnp.maximum(known.scale, root_or_zero(divide(jnp.sum(sizes), count)))
    length = lambda vector: root_or_zero(jnp.sum(vector**2))
    inner, effect = known.magnitude, jnp.full_like(scale, options.likelihood.largest_output)
    if options.is_gaussian:
        effect = jnp.where(scale > 0, scale, 1)
        if not any(plan.linear_leaves):
            inner *= jnp.maximum(1, divide(effect, length(inner * reach)))
        inner = jnp.minimum(inner, divide(_LARGEST_EFFECT * effect, reach, jnp.inf))
    effect *= math.sqrt(rows.outputs[0].size)
    leaves = zip(
        plan.linear_leaves, _split(inner, plan.sizes), _split(reach, plan.sizes), strict=True
    )
    units = [divide(effect, length(part), own) if linear else own for linear, own, part in leaves]
    taught = jnp.sum(jnp.any(rows.weight > 0, axis=1) & (scale > 0), dtype=jnp.int32)
    slack, counted = jnp.full_like(scale, _NONLINEAR_SLACK), (rows.weight > 0) & plan.network
    powers = jnp.stack([jnp.ones_like(sizes), rows.target, rows.target**2])
    known = known._replace(sums=known.sums + jnp.sum(powers, axis=(1, 2), where=counted[None]))
    return jnp.concatenate(units), known._replace(
        reach=reach, scale=scale, rows=known.rows + taught, slack=slack
    )


def _split(vector: Array, sizes: tuple[int, ...]) -> list[Array]:
    return jnp.split(vector, np.cumsum(sizes)[:-1])


def reconsidered(state: FilterState, sizes: tuple[int, ...]) -> tuple[Array, Array]:
    """The origin and the precision for the next epoch: a step toward greater evidence.

    Each leaf's precision heads for its resolved parameters over its squared move (MacKay 1992).
    The noisier a network's targets, the less slack it gets, and the more of its random start is
    shrunk away, as far as the data agrees.
    """
    prior, known = state.prior, state.prior.calibration
    if known is None:
        return prior.origin, prior.precision
    resolved = jnp.clip(1 - prior.precision * prior.faded * state.covariance.variances(), 0, 1)
    vectors = resolved, prior.offset(state.mean), divide(prior.origin, prior.unit)
    likeliest, shrink = [], []
    for share, move, origin in zip(*(_split(vector, sizes) for vector in vectors), strict=True):
        likeliest.append(jnp.full_like(share, (jnp.sum(share) + 1) / (move @ move + 1)))
        shrink.append(
            jnp.full_like(share, jnp.clip(1 + divide(move @ origin, share @ origin**2), 0.5, 1))
        )

    count, total, squares = known.sums
    noisy = jnp.zeros_like(count)
    if isinstance(state.likelihood.unpack(), Gaussian):
        spread = divide(squares - divide(total**2, count), count)
        noisy = jnp.minimum(divide(jnp.max(state.noise.variance), _NOISY * spread), 1)
    change = jnp.maximum(known.slack, _LARGEST_CHANGE)
    slack = jnp.where(known.slack > 0, jnp.maximum(known.slack, 1) ** (1 - noisy), 0)
    wanted = divide(jnp.concatenate(likeliest), slack, prior.precision)
    origin = prior.origin * jnp.concatenate(shrink) ** jnp.where(known.slack > 0, noisy, 0)
    return origin, jnp.clip(wanted, prior.precision / change, prior.precision * change)
