"""The proximal problem of a nonlinear model, by Levenberg-Marquardt.

In whitened coordinates u, where θ = θ_k + Fᵀu, the cost is the batch's negative log
likelihood plus ‖u‖²/2. A step is taken only if it does not raise that cost. The search ends
when a step promises less than `TOLERANCE` rounding errors of the cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter.control import is_traced, matvec, root_or_zero, vecmat
from ipmfilter.covariance.fixed import ridge

TOLERANCE = 1.0
# So few steps need not converge, so derivatives follow the steps instead of the optimum.
_UNROLLED_UP_TO = 5
_DENSE_TANGENTS_UP_TO = 64


class Local(NamedTuple):
    """The data's cost near a point: about `cost` - rᵀW s + ‖W s‖²/2 after a step s."""

    cost: Array
    rounding: Array  # the sum of the sizes of the cost's terms
    matrix: Array  # W
    residual: Array  # r


class _Search(NamedTuple):
    point: Array
    local: Local
    scale: Array  # how strongly each coordinate is damped
    damping: Array
    boost: Array
    steps: Array
    done: Array


def solve(expand: Callable[[Array], Local], start: Array, iterations: int) -> Array:
    """The minimiser, after at most `iterations` trial steps from `start`."""

    def begin() -> _Search:
        local, zero = expand(start), jnp.zeros((), start.dtype)
        return _Search(start, local, _scale(local), zero, zero + 2, jnp.int32(0), jnp.bool_(False))

    def unfinished(search: _Search) -> Array:
        return ~search.done & (search.steps < iterations)

    def advance(search: _Search) -> _Search:
        return _advance(expand, search)

    search = begin()
    if not is_traced(search):  # a Python loop spares an eager call a compilation
        while unfinished(search):
            search = advance(search)
        return search.point
    if iterations <= _UNROLLED_UP_TO:
        return lax.scan(lambda s, _: (advance(s), None), search, length=iterations)[0].point

    def slope(point: Array) -> Array:
        local = expand(point)
        return point - vecmat(local.residual, local.matrix)

    def minimise(*_: object) -> Array:
        return lax.while_loop(unfinished, advance, begin()).point

    return lax.custom_root(slope, start, minimise, _solve_tangent)


def _solve_tangent(hessian: Callable[[Array], Array], right: Array) -> Array:
    if right.size <= _DENSE_TANGENTS_UP_TO:
        return jnp.linalg.solve(jax.jacfwd(hessian)(jnp.zeros_like(right)), right)
    return jax.scipy.sparse.linalg.cg(hessian, right, tol=1e-6)[0]


def _scale(local: Local) -> Array:
    """Marquardt's scaling where the data can pin down each coordinate, else one for all."""
    squares = jnp.sum(local.matrix**2, axis=0)
    if len(local.matrix) < len(squares):
        squares = jnp.full_like(squares, jnp.sum(squares))
    return lax.stop_gradient(1 + squares)


def _advance(expand: Callable[[Array], Local], search: _Search) -> _Search:
    point, local = search.point, search.local
    # The prior and the damping together are one Gaussian around `centre`.
    width = lax.rsqrt(1 + search.damping * search.scale)
    centre = -point * width**2
    remaining = local.residual - matvec(local.matrix, centre)
    step = centre + width * ridge(local.matrix * width[None], remaining)

    moved = matvec(local.matrix, step)
    prior_change = jnp.sum(step * (point + step / 2))
    promised = jnp.sum(moved * (local.residual - moved / 2)) - prior_change
    trial = expand(point + step)
    gained = local.cost - trial.cost - prior_change
    usable = jnp.isfinite(jnp.sum(trial.matrix**2)) & jnp.isfinite(gained)
    accepted = usable & (gained >= 0)

    quality = lax.stop_gradient(jnp.where(accepted & (promised > 0), gained / promised, 0))
    # Nielsen's rule, from a first step without damping.
    eased = search.damping * jnp.maximum(1 / 3, 1 - (2 * quality - 1) ** 3)
    eased = jnp.where((search.damping == 0) & (quality < 0.5), 0.1, eased)
    raised = jnp.where(search.damping == 0, 1e-2, search.damping * search.boost)
    rounding = jnp.finfo(point.dtype).eps * (local.rounding + jnp.sum(point**2) / 2)
    point, local, scale = optax.tree.where(
        accepted,
        (point + step, trial, jnp.maximum(search.scale, _scale(trial))),
        (point, local, search.scale),
    )
    return _Search(
        point,
        local,
        scale,
        damping=jnp.where(accepted, eased, jnp.minimum(raised, 1e12)),
        boost=jnp.where(accepted, 2, search.boost * 2).astype(point.dtype),
        steps=search.steps + 1,
        done=~(promised > TOLERANCE * rounding),
    )


def local_model(log_probs: Array, weight: Array, whitened: Array, residual: Array) -> Local:
    """`weight` and `residual` are flat, with one row of `whitened` each."""
    amplitude = root_or_zero(weight)
    cost, rounding = -jnp.sum(log_probs), jnp.sum(jnp.abs(log_probs))
    return Local(cost, rounding, amplitude[:, None] * whitened, amplitude * residual)
