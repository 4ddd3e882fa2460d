"""Where to linearise, when the mean before the row is not good enough."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.control import rarely, squared_norm
from ipmfilter.kernels import gram
from ipmfilter.kernels.least_squares import ridge
from ipmfilter.kernels.observations import Observations
from ipmfilter.model.likelihoods import Likelihood
from ipmfilter.model.linearise import Problem
from ipmfilter.model.rows import Rows
from ipmfilter.options import Options
from ipmfilter.parts import dynamics, robustness, solver
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

# In logits or log rates: how far a plain step may move one, the variance from which its
# prediction is too vague to expand at, and the variance of a typical one.
_LARGEST_MOVE, _VAGUE, _TYPICAL = 4.0, 4.0, 10.0
_MODE_ITERATIONS = 50


def relinearise(
    options: Options, plan: Plan, state: FilterState, rows: Rows, problem: Problem
) -> tuple[Array, Rows]:
    """Solves a batch's proximal problem. Returns the solution, and the rows linearised there."""
    form, unit, likelihood = state.covariance, state.prior.unit, options.likelihood
    linear = rows.expand(likelihood, rows.outputs, unit)._replace(
        gate=robustness.gate(options, plan, state, rows), decay=state.dynamics.decay(rows.elapsed)
    )
    if linear.decay is not None:
        form = form.inflate(jnp.exp(jnp.minimum(jnp.sum(linear.decay), math.log(1e6))))
    if options.drifts:
        form = form.add_variance(dynamics.drift_variance(state) * jnp.sum(rows.elapsed))
    weight = rows.weight * linear.ages()
    if linear.gate is not None:  # outliers are judged once, before they can bend the solution
        kept = linear.kept_weight(linear.residual, squared_norm(form.whiten(linear.jacobian))) > 0
        rows = rows._replace(gate=jnp.where(kept, jnp.inf, -1.0))
        weight = jnp.where(kept, weight, 0)

    def rows_at(point: Array) -> Rows:
        outputs, jacobian = problem.linearise(state.mean + unit * form.colour(point))
        used = (weight > 0)[..., None]
        jacobian = jnp.where(used[..., None], jacobian, rows.jacobian)
        return rows._replace(outputs=jnp.where(used, outputs, rows.outputs), jacobian=jacobian)

    def expand(point: Array) -> solver.Local:
        there = rows_at(point)._replace(weight=weight)
        linear = there.expand(likelihood, there.outputs, unit)
        whitened = linear._replace(jacobian=form.whiten(linear.jacobian))
        return solver.local_model(there.log_probs(likelihood, there.outputs), whitened)

    point = solver.minimise(expand, jnp.zeros_like(unit), plan.iterations)
    return state.mean + unit * form.colour(point), rows_at(point)


def overshoots(plan: Plan, rows: Observations, innovation: Array, variance: Array) -> Array:
    """Whether a plain step would leave the range where the likelihood's expansion holds."""
    gain = rows.weight * variance
    move = jnp.maximum(jnp.abs(innovation) * gain / (1 + gain), jnp.abs(rows.residual - innovation))
    # A precise row, such as a large count, needs a closer expansion.
    safe = move * jnp.maximum(rows.weight, 1) ** 0.25 <= _LARGEST_MOVE
    if plan.prior == "diffuse":
        safe &= variance <= _VAGUE
    return jnp.any(~safe & (rows.weight != 0))


def expansion_point(
    likelihood: Likelihood,
    plan: Plan,
    state: FilterState,
    row: Rows,
    outputs: Array,
    may_move: Array,
) -> Array:
    """One row's predicted `outputs`; or, if a plain step would overshoot, their posterior mode."""
    form, unit = state.covariance, state.prior.unit
    plain = row.expand(likelihood, outputs, unit)
    unsafe = overshoots(plan, plain, plain.residual, squared_norm(form.whiten(plain.jacobian)))
    unknown = jnp.zeros(outputs.shape[1], bool)
    if plan.prior == "diffuse":
        unknown = rarely(
            jnp.any(form.free), lambda: form.undetermined(plain.jacobian[0]), lambda: unknown
        )
    needed = may_move & (unsafe | jnp.any(unknown))

    def mode(mean: Array, jacobian: Array, target: Array, weight: Array, unknown: Array) -> Array:
        products = gram.gram(form.whiten(jacobian * unit[None]))
        identity = jnp.eye(len(products), dtype=products.dtype)
        root = gram.cholesky(products + gram.rounding_margin(products) + 1e-12 * identity)
        mean, root = jnp.where(unknown, 0, mean), jnp.where(unknown, _TYPICAL**0.5 * identity, root)
        one = row._replace(
            jacobian=root[None, None], target=target[None, None], weight=weight[None, None]
        )

        def expand(point: Array) -> solver.Local:
            there = (mean + root @ point)[None, None]
            linear = one.expand(likelihood, there, jnp.ones_like(point))
            return solver.local_model(one.log_probs(likelihood, there), linear)

        # A wild prediction can overflow the likelihood, so the search starts nearer to zero.
        start = -ridge(root / _TYPICAL**0.5, mean / _TYPICAL**0.5)
        point = solver.minimise(expand, jax.lax.stop_gradient(start), _MODE_ITERATIONS)
        if plan.prior != "diffuse":
            return mean + root @ point
        # With no prior, the mode of a saturated row runs off, and the row would count for nothing.
        left = root[0, 0] ** 2 / (1 + jnp.sum(expand(point).matrix ** 2))
        return (mean + root @ point) / jnp.sqrt(1 + left / _TYPICAL)

    def modes() -> Array:
        found = jax.vmap(mode)(outputs[0], row.jacobian[0], row.target[0], row.weight[0], unknown)
        return jnp.where(needed, found[None], outputs)

    return rarely(needed, modes, lambda: outputs)
