"""Finishing an exact filter's start by QR, for the last digits of float64.

Row by row, V passes through nearly singular states, and each costs a share of a standard
deviation that only certified results would show. An information root does not mind the order.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ipmfilter.control import norm, only_if, root_or_zero
from ipmfilter.kernels import gram
from ipmfilter.kernels.least_squares import triangle
from ipmfilter.model.rows import Rows
from ipmfilter.options import Options
from ipmfilter.parts.prior import Prior
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

_MOST_PARAMETERS, _ROWS = 64, 256
# A larger difference is no rounding error: the user has moved the parameters, say.
_LARGEST_CORRECTION = 1e-2


def initial_information(options: Options, prior: Prior, form: Any, held: Any) -> Array | None:
    """[R | q] such that the cost is ‖R u - q‖², with u the offset from the prior's origin."""
    size, dtype = len(prior.unit), prior.unit.dtype
    plain = options.is_static and options.outlier_threshold is None and held is None
    if not (plain and form.exact and options.is_gaussian and dtype == jnp.float64):
        return None
    if size > _MOST_PARAMETERS:
        return None
    root = form.information_root() if options.has_prior else jnp.zeros((size, size), dtype)
    return jnp.pad(root, (0, 1))


def finish(plan: Plan, state: FilterState, rows: Rows, rows_before: Array) -> FilterState:
    """Corrects the value of the belief. Its derivative stays the recursion's."""
    if state.information is None or not plan.exact:
        return state
    prior = state.prior

    def correct(belief: tuple) -> tuple:
        information, form, mean = belief
        residual = rows.target - rows.outputs_after(prior.origin)[..., 0]
        lines = jnp.concatenate(
            [rows.jacobian[:, :, 0] * prior.unit[None, None], residual[..., None]], 2
        )
        lines = (root_or_zero(rows.weight)[..., None] * lines).reshape(-1, len(information))
        stacked = lax.stop_gradient(jnp.concatenate([information, lines]))
        information = triangle(stacked)
        upper = information[:-1, :-1]
        offset = solve_triangular(upper, information[:-1, -1])
        again = triangle(stacked.at[:, -1].add(-stacked[:, :-1] @ offset))  # iterative refinement
        solution = prior.origin + prior.unit * (offset + solve_triangular(upper, again[:-1, -1]))
        whitened = form.whiten(upper)
        lower = gram.cholesky(lax.stop_gradient(whitened.T @ whitened))
        error = norm(upper @ (prior.offset(solution) - prior.offset(mean)))
        near = (
            jnp.max(jnp.abs(lower - jnp.eye(len(lower), dtype=lower.dtype))) < _LARGEST_CORRECTION
        )
        near &= error <= _LARGEST_CORRECTION * jnp.abs(information[-1, -1]) + 1e-9 * norm(
            information[:, -1]
        )
        lower = jnp.where(near, lower, jnp.eye(len(lower), dtype=lower.dtype))
        mean += lax.stop_gradient(jnp.where(near, solution - mean, 0))
        return information, form._replace(root=gram.solve_lower(lower, form.root)), mean

    young = (rows_before < _ROWS) & (state.epoch.number == 0)
    information, form, mean = only_if(
        young, correct, (state.information, state.covariance, state.mean)
    )
    return state._replace(information=information, covariance=form, mean=mean)
