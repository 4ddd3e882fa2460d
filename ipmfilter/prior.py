"""The prior: given, or scaled from the data so that it suits any units."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ipmfilter.control import divide, rarely, root_or_zero
from ipmfilter.covariance.fixed import Fixed
from ipmfilter.covariance.form import times
from ipmfilter.covariance.full import Full
from ipmfilter.layout import Layout, expand_prefix
from ipmfilter.likelihoods import Gaussian
from ipmfilter.options import Options
from ipmfilter.plan import Plan
from ipmfilter.state import Calibration, FilterState, Prior

# Default prior standard deviations of a linear model, for a feature's effect at its largest.
_APPROXIMATE_WIDTH = 100.0  # in noise standard deviations, where V is not full
_LINK_WIDTH = 60.0  # in logits or log rates, shared among the features
# A feature must outgrow its scale by this factor before the prior follows.
_JUMP = 2.0

# Default prior standard deviations of a nonlinear model.
_INNER_WIDTH = 1.0  # times the leaf's size at the start
_LARGEST_EFFECT = 2.0  # of any one parameter, over the targets' size
_CALIBRATION_ROWS = 64
_SHORT_VECTOR = 8  # may hold the parameters of a curve, each in its own unit

# Over the epochs, a default prior moves to this many times the variance that the data favours:
# a little wider fits networks better, and much wider leaves a GLM's estimate unbiased.
_NONLINEAR_SLACK = 3.0
_LINK_SLACK = 1000.0


def initial_prior(options: Options, layout: Layout) -> Prior:
    ones = jnp.ones(layout.size, layout.dtype)
    unit, dense, calibration = jnp.zeros_like(ones), None, None
    if options.prior_cov is not None:
        if options.prior_cov.shape != (layout.size, layout.size):
            raise ValueError(
                f"`prior_cov` has shape {options.prior_cov.shape}, but there are {layout.size} "
                "trainable parameters. Give one row and column each, in ravel_pytree order."
            )
        matrix = jnp.asarray(options.prior_cov, layout.dtype)
        unit = jnp.sqrt(jnp.diag(matrix))
        dense = Full(jnp.linalg.cholesky(matrix / unit[:, None] / unit[None]).T)
    elif options.prior_var is not None:
        unit = given_unit(options, layout)
    else:
        magnitude = jnp.concatenate([_magnitude(leaf) for leaf in jax.tree.leaves(layout.mean)])
        zero = jnp.zeros((), layout.dtype)
        calibration = Calibration(
            magnitude, jnp.zeros_like(ones), zero, jnp.zeros((), jnp.int32), jnp.zeros_like(zero)
        )
    faded = jnp.ones((), layout.dtype)
    return Prior(jnp.copy(layout.current()), unit, ones, jnp.copy(ones), faded, dense, calibration)


def given_unit(options: Options, layout: Layout) -> Array:
    return root_or_zero(per_parameter("prior_var", options.prior_var, layout))


def per_parameter(name: str, prefix: Any, layout: Layout) -> Array:
    if isinstance(prefix, list) and not isinstance(layout.params, list):
        prefix = jnp.asarray(prefix)
    expanded = expand_prefix(name, prefix, layout.params)
    try:
        return layout.flatten(expanded)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"`{name}` has shapes {jax.tree.map(jnp.shape, prefix)}, which do not broadcast to the "
            f"parameters' {jax.tree.map(jnp.shape, layout.params)}. For a matrix use `prior_cov`."
        ) from error


def _magnitude(leaf: Array) -> Array:
    typical = root_or_zero(jnp.sum(leaf**2) / max(leaf.size, 1))
    fan_in = max(math.prod(leaf.shape[:-1]), 1)
    typical = jnp.where(typical > 0, typical, fan_in**-0.5)
    if leaf.ndim == 1 and leaf.size <= _SHORT_VECTOR:
        return jnp.where(leaf != 0, jnp.minimum(typical, 5 * jnp.abs(leaf)), typical)
    return jnp.full(leaf.size, typical)


def centred_at(state: FilterState, point: Array) -> FilterState:
    """A state that has seen no rows, as if `point` had been its start."""
    known = state.prior.calibration
    assert known is not None
    known = known._replace(magnitude=jnp.where(point != 0, jnp.abs(point), known.magnitude))
    return state._replace(mean=point, prior=state.prior._replace(origin=point, calibration=known))


def offset(state: FilterState) -> Array:
    """θ - θ₀ in the form's units."""
    return divide(state.mean - state.prior.origin, state.prior.unit)


def pull(form: Any, precision: Array, offset: Array) -> tuple[Any, Array]:
    """Adds precision around the point that the mean is `offset` from. Returns the new offset."""
    form = form.add_precision(precision)
    return form, offset - times(form, precision * offset)


def pin(form: Any, amplitude: Array, offset: Array) -> tuple[Any, Array, Array]:
    """`pull` for precisions `amplitude`² of any size. Also returns what each one cost."""
    if isinstance(form, Full):
        return form.pin(amplitude, offset)
    return *pull(form, amplitude**2, offset), jnp.zeros_like(offset)


def feature_width(options: Options, plan: Plan, dtype: Any) -> float:
    if plan.exact:
        # Wide enough to leave no trace in the answer, yet narrow enough that rounding errors
        # in collinear features are not mistaken for information.
        return 2e10 if dtype == jnp.float64 else 2e4
    if options.is_gaussian:
        return _APPROXIMATE_WIDTH
    return float(np.clip(_LINK_WIDTH / math.sqrt(sum(plan.sizes)), 1, 10))


def follow_features(state: FilterState, reach: Array, width: float) -> tuple[FilterState, Array]:
    """Keeps each prior standard deviation near `width` over its feature's largest size.

    Also returns the squared error that tightening the prior added, for each parameter.
    """
    reach = lax.stop_gradient(reach)
    prior = state.prior
    assert prior.calibration is not None
    reach = jnp.where(reach > width * 1e-30, reach, 0)
    growth = reach * prior.unit / width
    grown = growth > _JUMP
    unit = jnp.where(
        grown | (prior.unit == 0), divide(jnp.asarray(width, reach.dtype), reach), prior.unit
    )

    def tighten() -> tuple[Any, Array, Array]:
        # Past the cap, the earlier rows have no bearing on the parameter anyway.
        factor = jnp.where(grown, jnp.minimum(growth, 1e12), 1)
        before = offset(state)
        amplitude = root_or_zero((factor**2 - 1) * prior.held)
        form, after, costs = pin(state.covariance, amplitude, before)
        mean = jnp.where(
            grown, prior.origin + after * factor * unit, state.mean + (after - before) * unit
        )
        return form.inflate(factor**2), mean, costs

    unchanged = state.covariance, state.mean, jnp.zeros_like(unit)
    form, mean, costs = rarely(jnp.any(grown), tighten, lambda: unchanged)
    calibration = prior.calibration._replace(
        slack=jnp.asarray(0 if isinstance(state.likelihood, Gaussian) else _LINK_SLACK, unit.dtype)
    )
    prior = prior._replace(unit=unit, calibration=calibration)
    return state._replace(mean=mean, covariance=form, prior=prior), costs


def calibrate_leaves(
    options: Options,
    plan: Plan,
    prior: Prior,
    slopes: Callable[[], Array],
    sizes: Array,
    count: Array,
) -> Prior:
    """Scales a nonlinear model's prior from its first rows.

    A leaf that enters linearly may explain the whole target. Any other stays within about its
    own starting size, where its linearisation can be trusted.

    Args:
        slopes: gives |h| as (n, targets a row, outputs a target, d), zero where unobserved.
        sizes: the squared size of each target and residual, zero likewise.
        count: how many rows were observed.
    """
    known = prior.calibration
    assert known is not None

    def update() -> tuple[Array, Calibration]:
        steep = slopes()
        reach = jnp.maximum(known.reach, jnp.max(steep, axis=(0, 1, 2)))
        scale = jnp.maximum(known.scale, jnp.sqrt(divide(jnp.sum(sizes), jnp.sum(sizes > 0))))
        reach, scale = lax.stop_gradient((reach, scale))
        unit = _INNER_WIDTH * known.magnitude
        effect = jnp.full_like(scale, options.likelihood.largest_output)
        if options.is_gaussian:
            effect = jnp.where(scale > 0, scale, 1)
            unit = _inner_units(plan, unit, reach, effect)
        unit = _with_outer_units(plan, unit, reach, effect * math.sqrt(math.prod(steep.shape[1:3])))
        flat = plan.determined & (known.rows == 0)
        slack = jnp.where(flat, 0, _NONLINEAR_SLACK).astype(scale.dtype)
        if plan.determined:
            wide = float(jnp.finfo(unit.dtype).eps) ** -0.6 * jnp.maximum(
                known.magnitude, divide(scale, reach)
            )
            unit = jnp.where(flat, wide, unit)
        rows = jnp.where(flat, _CALIBRATION_ROWS, known.rows + jnp.where(scale > 0, count, 0))
        new = unit, Calibration(known.magnitude, reach, scale, rows.astype(jnp.int32), slack)
        return optax.tree.where(young, new, (prior.unit, known))

    young = known.rows < _CALIBRATION_ROWS
    unit, calibration = rarely(young, update, lambda: (prior.unit, known))
    return prior._replace(unit=unit, calibration=calibration)


def _inner_units(plan: Plan, inner: Array, reach: Array, scale: Array) -> Array:
    if not any(plan.linear_leaves):
        inner *= jnp.maximum(1, divide(scale, jnp.linalg.norm(inner * reach)))
    return jnp.minimum(inner, divide(_LARGEST_EFFECT * scale, reach, jnp.inf))


def _with_outer_units(plan: Plan, inner: Array, reach: Array, effect: Array) -> Array:
    bounds = np.cumsum(plan.sizes)[:-1]
    parts = zip(plan.linear_leaves, jnp.split(inner, bounds), jnp.split(reach, bounds), strict=True)
    return jnp.concatenate(
        [
            divide(effect, jnp.linalg.norm(part), unit) if linear else unit
            for linear, unit, part in parts
        ]
    )


def initial_form(options: Options, prior: Prior, layout: Layout) -> Any:
    dense = None if prior.dense is None else jnp.copy(prior.dense.root)
    if options.covariance is None:
        return Fixed(dense)
    form = options.covariance.identity(layout.sizes, layout.dtype)
    if dense is None:
        return form
    if not isinstance(form, Full):
        raise ValueError(
            "`prior_cov` needs the full covariance. With another form use `prior_var`."
        )
    return Full(dense)
