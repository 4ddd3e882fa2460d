"""Nonlinear least squares and its kin, by Levenberg-Marquardt.

The cost is a negative log likelihood plus ‖u‖²/2, for a prior in whitened coordinates u, or
without that term for no prior. A step is taken only if it does not raise the cost. The search
ends when a step promises less than the cost's rounding error.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter.control import divide, is_traced, matvec, norm, root_or_zero, vecmat
from ipmfilter.kernels.least_squares import dependent_columns, ridge
from ipmfilter.kernels.observations import Observations
from ipmfilter.traces import is_forward_differentiable

# So few steps need not converge, so derivatives follow the steps instead of the optimum.
_UNROLLED_UP_TO = 5
_DENSE_TANGENTS_UP_TO = 64
_LARGEST_TURN, _LARGEST_COLLAPSE, _LARGEST_DAMPING = 0.75, 1e-2, 1e30


class Local(NamedTuple):
    """The data's cost near a point: about `cost` - rᵀW s + ‖W s‖²/2 after a step s."""

    cost: Array
    rounding: Array  # the sum of the sizes of the cost's terms
    matrix: Array  # W
    residual: Array  # r


Expand = Callable[[Array], Local]
# From a point and a step to the outputs' second derivative along it, like `Local.residual`.
Bend = Callable[[Array, Array], Array]


class Search(NamedTuple):
    point: Array
    local: Local
    scale: Array  # how strongly each coordinate is damped
    still: Array | bool  # which coordinates do not move
    damping: Array
    boost: Array
    steps: Array
    done: Array


def local_model(log_probs: Array, whitened: Observations) -> Local:
    amplitude = root_or_zero(whitened.weight)
    matrix = (amplitude[..., None] * whitened.jacobian).reshape(amplitude.size, -1)
    residual = (amplitude * whitened.residual).ravel()
    return Local(-jnp.sum(log_probs), jnp.sum(jnp.abs(log_probs)), matrix, residual)


def minimise(expand: Expand, start: Array, iterations: int) -> Array:
    """The minimiser under the prior, after at most `iterations` trial steps. Differentiable."""
    state, advance = _begin(expand, start, True), functools.partial(_advance, expand, True)
    if not is_traced(state):  # a Python loop spares an eager call a compilation
        while not state.done and state.steps < iterations:
            state = advance(state)
        return state.point
    if iterations <= _UNROLLED_UP_TO:
        return lax.scan(lambda s, _: (advance(s), None), state, length=iterations)[0].point

    def slope(point: Array) -> Array:
        local = expand(point)
        return point - vecmat(local.residual, local.matrix)

    find = lambda *_: search(expand, start, iterations, True).point
    return lax.custom_root(slope, start, find, _solve_tangent)


def search(
    expand: Expand,
    start: Array,
    iterations: Array | int,
    has_prior: bool,
    bend: Bend | None = None,
    is_affine: bool = False,
) -> Search:
    """With `bend`, steps follow a curved valley (geodesic acceleration: Transtrum and Sethna 2012).

    With no prior, an affine model's dependent columns are held still.
    """
    state = _begin(expand, start, has_prior)
    if is_affine and not has_prior:
        state = state._replace(still=dependent_columns(state.local.matrix))
    unfinished = lambda state: ~state.done & (state.steps < iterations)
    return lax.while_loop(
        unfinished, functools.partial(_advance, expand, has_prior, bend=bend), state
    )


def evaluable(hessian: Callable[[Array], Array], like: Array) -> Callable[[Array], Array]:
    """Through a `custom_vjp` only the transpose can be evaluated, and that is the same matrix."""
    if is_forward_differentiable(jax.make_jaxpr(hessian)(like)):
        return hessian
    return lambda vector: jax.linear_transpose(hessian, like)(vector)[0]


def _solve_tangent(hessian: Callable[[Array], Array], right: Array) -> Array:
    hessian = evaluable(hessian, right)
    if right.size <= _DENSE_TANGENTS_UP_TO:
        return jnp.linalg.solve(jax.vmap(hessian)(jnp.diag(jnp.ones_like(right))), right)
    return jax.scipy.sparse.linalg.cg(hessian, right, tol=1e-6)[0]


def _begin(expand: Expand, start: Array, has_prior: bool) -> Search:
    local, zero = expand(start), jnp.zeros((), start.dtype)
    scale = _scale(local, has_prior)
    return Search(start, local, scale, False, zero, zero + 2, jnp.int32(0), jnp.bool_(False))


def _scale(local: Local, has_prior: bool) -> Array:
    """Marquardt's scaling, or one for all where only the prior pins down some coordinates."""
    matrix = lax.stop_gradient(local.matrix)
    if not has_prior:
        return norm(matrix, axis=0)
    if len(matrix) < matrix.shape[1]:
        return jnp.full_like(matrix[0], jnp.sqrt(1 + jnp.sum(matrix**2)))
    return jnp.hypot(1, norm(matrix, axis=0))


def _advance(expand: Expand, has_prior: bool, state: Search, bend: Bend | None = None) -> Search:
    point, local, eps = state.point, state.local, jnp.finfo(state.point.dtype).eps
    # The prior and the damping together are one Gaussian around `centre`.
    if has_prior:
        width = lax.rsqrt(1 + (jnp.sqrt(state.damping) * state.scale) ** 2)
    else:
        width = divide(lax.rsqrt(state.damping + eps**2), jnp.where(state.still, 0, state.scale))
    centre = -point * width**2 if has_prior else jnp.zeros_like(point)
    remaining = local.residual - matvec(local.matrix, centre)
    step = centre + width * ridge(local.matrix * width[None], remaining)

    moved = matvec(local.matrix, step)
    prior_change = jnp.sum(step * (point + step / 2)) if has_prior else 0
    promised = jnp.sum(moved * (local.residual - moved / 2)) - prior_change
    trusted, memory = jnp.array(True), 1.0
    if bend is not None:
        turn = -width * ridge(local.matrix * width[None], bend(point, step))
        trusted = norm(state.scale * turn) <= _LARGEST_TURN * norm(state.scale * step)
        step += turn / 2
        prior_change = jnp.sum(step * (point + step / 2)) if has_prior else 0
    trial = expand(point + step)
    gained, scale = local.cost - trial.cost - prior_change, _scale(trial, has_prior)
    if bend is not None:  # this keeps parameters off plateaus, so old scales may be forgotten
        trusted = trusted & jnp.all(scale >= _LARGEST_COLLAPSE * _scale(local, has_prior))
        memory = 0.5
    accepted = trusted & jnp.all(jnp.isfinite(scale)) & jnp.isfinite(gained) & (gained >= 0)

    quality = lax.stop_gradient(jnp.where(accepted & (promised > 0), gained / promised, 0))
    # Nielsen's rule, from a first step without damping.
    eased = state.damping * jnp.maximum(1 / 3, 1 - (2 * quality - 1) ** 3)
    eased = jnp.where((state.damping == 0) & (quality < 0.5), 0.1, eased)
    raised = jnp.where(state.damping == 0, 1e-2, state.damping * state.boost)
    rounding = eps * (local.rounding + (jnp.sum(point**2) / 2 if has_prior else 0))
    point, local, scale = optax.tree.where(
        accepted,
        (point + step, trial, jnp.maximum(memory * state.scale, scale)),
        (point, local, state.scale),
    )
    return Search(
        point,
        local,
        scale,
        state.still,
        damping=jnp.where(accepted, eased, jnp.minimum(raised, 2 * _LARGEST_DAMPING)),
        boost=jnp.where(accepted, 2, state.boost * 2).astype(point.dtype),
        steps=state.steps + 1,
        done=~(promised > rounding) | (state.damping > _LARGEST_DAMPING),
    )
