"""From the end of the search to a filter's state, with its status and its evidence."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.batch.objective import Belief, Objective
from ipmfilter.batch.search import Round, is_separated, search
from ipmfilter.control import divide, norm, root_or_zero, saturating_add
from ipmfilter.covariance.full import Full, full
from ipmfilter.model.layout import Layout
from ipmfilter.model.linearise import Problem
from ipmfilter.model.rows import screen
from ipmfilter.options import Options
from ipmfilter.parts import default_prior, first_rows, noise, penalty, solver
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState
from ipmfilter.status import Status

_ITERATIONS, _NETWORK_ITERATIONS = 2000, 500
_CONVERGED = 1e-2  # the squared length of the next step, in standard deviations


@jax.default_matmul_precision("highest")
def solve(
    options: Options,
    plan: Plan,
    state: FilterState,
    problem: Problem,
    layout: Layout,
    iterations: int | None = None,
) -> tuple[FilterState, Array, Array]:
    """Returns the state at the solution, the outputs there, and whether it is vague."""
    if options.drifts:
        raise ValueError(
            "Under `process_var` each row has its own parameters, so there is no batch answer. "
            "Use fit()."
        )
    if not state.covariance.exact:
        jax.eval_shape(lambda: full().identity(plan.sizes, layout.dtype))  # refuses too large a V
    objective, data = Objective(options, plan, state, problem, layout), problem.data
    default = max(_NETWORK_ITERATIONS if plan.network else _ITERATIONS, options.iterations or 1)
    end = lax.stop_gradient(search(objective, iterations or default))
    scale = (
        root_or_zero(jnp.where(end.kept, objective.weight, 0))
        / noise.by_output(end.std, end.kept.shape[1])[None]
    )
    target = jnp.where(end.kept, data.target, 0)
    size = norm((scale * target).ravel())
    status, point = _verdict(objective, end, lax.stop_gradient(size))

    # From here on all is differentiable: the point by the implicit function theorem.
    slope = functools.partial(objective.slope, end.std, end.kept)
    point = lax.custom_root(
        slope, point, lambda _, found: found, functools.partial(_solve_tangent, end.belief)
    )
    mean = objective.mean(point)
    belief = objective.belief(objective.expand(end.std, end.kept, point), point)
    outputs = objective.outputs(mean)
    error = scale * (target - jnp.where(end.kept, outputs[..., 0], 0))
    totals = objective.totals(divide(error, jnp.sqrt(objective.ages)), end.look.leverage, end.kept)

    # Vague: some parameter is known less well than its own size, and than would change the fit.
    sizes = jnp.stack([mean, state.prior.origin, divide(belief.unit * size, belief.form.norms)])
    is_vague = jnp.any(2 * belief.unit * belief.form.stds() > jnp.max(jnp.abs(sizes), axis=0))
    broken = screen(options.likelihood, data, problem.classes, end.look.usable)[1]
    count = functools.partial(jnp.sum, dtype=jnp.int32)
    state = _with_belief(objective, end, mean, belief, totals)._replace(
        rows=saturating_add(state.rows, count(objective.present)),
        observations=count(end.kept),
        skipped=saturating_add(state.skipped, count(broken)),
        outliers=count((objective.weight > 0) & ~broken[:, None] & ~end.kept),
        status=status,
        last_log_evidence=_log_evidence(objective, belief, scale, totals),
    )
    return (
        state,
        outputs.reshape(len(outputs), -1),
        (status != 0) | is_vague & (not objective.has_prior),
    )


def _verdict(objective: Objective, end: Round, size: Array) -> tuple[Array, Array]:
    """The status, and the point after a last step for the digits that costs cannot tell apart."""
    plan, belief, eps = objective.plan, end.belief, 16 * jnp.finfo(size.dtype).eps
    converged = belief.decrement <= _CONVERGED + (eps * size) ** 2 + eps * belief.rounding
    separated = is_separated(end) & (not (objective.options.is_gaussian or objective.has_prior))
    status = Status.SEPARATED.where(separated)
    if not plan.network:
        status |= Status.NOT_CONVERGED.where(~converged & ~separated)
        status |= Status.UNDETERMINED.where(jnp.any(belief.form.free) & (not plan.affine))
    steps = converged & ~separated & (plan.affine | (belief.decrement < _CONVERGED**2))
    return status, end.point + jnp.where(steps, belief.step, 0)


def _solve_tangent(belief: Belief, hessian: Callable[[Array], Array], right: Array) -> Array:
    """Solves with the exact Hessian, whitened by V so that it is near the identity."""
    basis = belief.form.finite.root * belief.unit[None]
    whitened = basis @ jax.vmap(solver.evaluable(hessian, right))(basis).T
    whitened += jnp.diag(belief.form.free.astype(right.dtype))
    return jnp.linalg.solve(whitened, basis @ right) @ basis


def _log_evidence(objective: Objective, belief: Belief, scale: Array, totals: Array) -> Array:
    """Laplace's approximation, which for a linear model is the sum that `fit` gives."""
    evidence, log_tau = belief.log_integral, math.log(2 * math.pi)
    if not objective.has_prior:
        evidence += jnp.sum(~belief.form.free).astype(evidence.dtype) * log_tau / 2
    if objective.options.is_gaussian:
        evidence += jnp.sum(
            jnp.where(scale > 0, jnp.log(jnp.where(scale > 0, scale, 1)) - log_tau / 2, 0)
        )
    if objective.options.learns_noise and not objective.has_prior:  # λ is integrated out
        squares, spare = noise.moments(totals)
        evidence += jnp.sum(
            noise.log_student(0 * spare, 0 * spare, squares, spare)
            + (squares + spare * log_tau) / 2
        )
    return evidence


def _with_belief(
    objective: Objective, end: Round, mean: Array, belief: Belief, totals: Array
) -> FilterState:
    """The solution as a filter's state, from which it can go on."""
    options, plan, state = objective.options, objective.plan, objective.state
    (form, unit), std, moves = belief[:2], end.std, end.look.moves
    prior, held, data = state.prior, state.held, objective.problem.data
    learned = state.noise.weighted_by(data.weights, objective.weight)
    if not state.covariance.learns:
        return state._replace(mean=mean)
    covariance: Any = form
    if objective.has_prior:
        root = form.root if prior.dense is None else form.root @ prior.dense.root
        covariance = Full(root) if options.has_prior else form._replace(norms=0 * form.norms)
    else:
        flat = prior.calibration._replace(
            rows=jnp.int32(default_prior.CALIBRATION_ROWS), slack=0 * prior.faded
        )
        prior = prior._replace(unit=unit, precision=0 * prior.precision, calibration=flat)
    if not state.covariance.exact:  # a partial form keeps the variances
        variances = jnp.where(form.free, 1, form.variances())
        covariance = options.covariance.identity(plan.sizes, mean.dtype).inflate(variances)

    if held is not None:
        held, offset = penalty.initial_held(options, prior, covariance), prior.offset(mean)
        assert held is not None
        if options.penalty is not None:
            cost = lambda u: penalty.flat_penalty(options, objective.layout)(
                prior.origin + prior.unit * u
            )
            curvature = penalty.curvature_of(cost, offset, held.curvature.ndim == 2)
            held = held.plus(curvature, jax.grad(cost)(offset), offset)
    if plan.noise == "given":
        learned = learned._replace(
            variance=noise.given(options, plan, state.steps, moves.shape[0], mean.dtype)[0]
        )
    elif options.learns_noise:
        pools = learned.feeds is not None and (plan.affine or not objective.has_prior)
        if pools:
            learned = learned._replace(feeds=noise.put(learned.feeds, noise.by_slot(moves.T).T))
        else:
            totals = jnp.maximum(totals[1] - totals[2], 0)[None] * jnp.array(
                [[1], [1], [0]], totals.dtype
            )
        learned = learned._replace(
            variance=noise.put(learned.variance, std**2), totals=noise.put(learned.totals, totals)
        )
    state = state._replace(mean=mean, covariance=covariance, prior=prior, noise=learned, held=held)
    return first_rows.closed(state)
