"""The prior, and the units in which the covariance form measures the parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.control import MaybeNone, divide, root_or_zero
from ipmfilter.covariance.diffuse import Diffuse
from ipmfilter.covariance.fixed import Fixed
from ipmfilter.covariance.full import Full
from ipmfilter.model.layout import Layout, expand_prefix
from ipmfilter.options import Options
from ipmfilter.parts.default_prior import Calibration, uncalibrated
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState


class Prior(NamedTuple):
    origin: Array  # (d,): θ₀
    unit: Array  # (d,): V = diag(unit) form diag(unit); zero until a default is scaled
    precision: Array  # (d,), in those units; zero for no prior
    dense: Full | None  # `prior_cov`, in those units
    faded: Array  # what forgetting has left of it
    calibration: Calibration | MaybeNone  # None when the prior is given

    def offset(self, mean: Array) -> Array:
        return divide(mean - self.origin, self.unit)

    def information(self) -> Array:
        """The precision, as a vector or a dense matrix."""
        if self.dense is None:
            return self.precision
        root = self.dense.information_root()
        return root.T @ root


def initial_prior(options: Options, layout: Layout) -> Prior:
    unit, dense = jnp.zeros(layout.size, layout.dtype), None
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
    calibration = None if options.has_prior else uncalibrated(layout)
    faded = jnp.ones((), layout.dtype)
    return Prior(jnp.copy(layout.current()), unit, jnp.ones_like(unit), dense, faded, calibration)


def initial_form(options: Options, prior: Prior, sizes: tuple[int, ...]) -> Any:
    dense = None if prior.dense is None else jnp.copy(prior.dense.root)
    if options.covariance is None:
        return Fixed(dense)
    form: Any = options.covariance.identity(sizes, prior.unit.dtype)
    if dense is not None and not form.exact:
        raise ValueError(
            "`prior_cov` needs the full covariance. With another form use `prior_var`."
        )
    if dense is not None:
        return Full(dense)
    return Diffuse.of(form.root, True) if may_be_diffuse(prior, form) else form


def may_be_diffuse(prior: Prior, form: Any) -> bool:
    """A state is made before its model is known, so it has room for a diffuse start."""
    return prior.calibration is not None and form.exact


def enter(options: Options, plan: Plan, state: FilterState, layout: Layout) -> FilterState:
    """Fits a state to its model, before any number of steps. `leave` restores its structure."""
    prior, form = state.prior, state.covariance
    if plan.prior == "diffuse":
        unit = jnp.where(prior.unit > 0, prior.unit, 1)
        return state._replace(prior=prior._replace(unit=unit, precision=0 * prior.precision))
    if not form.learns and options.prior_var is not None:  # the metric may be scheduled
        return state._replace(prior=prior._replace(unit=given_unit(options, layout)))
    return state._replace(covariance=Full(form.root)) if may_be_diffuse(prior, form) else state


def leave(plan: Plan, state: FilterState) -> FilterState:
    if plan.prior == "diffuse" or not may_be_diffuse(state.prior, state.covariance):
        return state
    return state._replace(covariance=Diffuse.of(state.covariance.root, False))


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
