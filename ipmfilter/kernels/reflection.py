"""The Kalman update for one observation, on a square root of V.

The papers' recursion is, with λ = 1 / weight,

    θ += V h e / (λ + hᵀVh)        V -= V h hᵀ V / (λ + hᵀVh)

and its subtraction cancels whenever an observation is informative. Here V = FᵀF. A
Householder reflection leaves FᵀF as it is and turns F so that a single row sees h. The
update then only scales that row. Choosing the row that already sees most of h keeps
small rows from being swamped by large ones, however wide the prior is.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import unbiased_quotient, unbiased_root
from ipmfilter.kernels.observations import Innovations, Observations, by_outputs
from ipmfilter.kernels.roots import Pivot, Root

SomeRoot = TypeVar("SomeRoot", bound=Root)


def reflect(root: SomeRoot, whitened: Any, weight: Array) -> tuple[SomeRoot, Array, Array]:
    """Conditions on an observation h, given `whitened` = Fh.

    Returns the new root, the gain Vh / (λ + hᵀVh), and the row that was scaled.
    """
    variance = root.squared_length(whitened)
    spread = 1 + weight * variance
    informative = weight * variance > 0
    pivot, lead = root.largest(whitened)
    length = unbiased_root(jnp.where(variance > 0, variance, 1))
    length = jnp.where(lead < 0, -length, length)

    # A mirror that is too long or too short by an ulp would scale V a little at every row.
    seeing = jax.tree.map(lambda x: unbiased_quotient(x, length), root.transposed_times(whitened))
    reflected = lambda new, old: unbiased_quotient(
        jnp.where(informative, new + old, 0), length + lead
    )
    mirror = jax.tree.map(reflected, seeing, root.row(pivot))
    # Near 1, rsqrt's rounding leans one way, which would add up over millions of rows.
    slight = 1 - weight * variance / (spread + jnp.sqrt(spread))
    shrink = jnp.where(spread < 2, slight, lax.rsqrt(spread))
    gain = jnp.asarray(seeing) * (weight * length / spread)
    return root.turn(whitened, mirror, Pivot(pivot, length + lead, shrink)), gain, pivot


def condition(
    root: SomeRoot, row: Observations, growth: Array
) -> tuple[SomeRoot, Array, Innovations]:
    """Conditions on one row, an output at a time.

    Forgetting is left out of the root: the row counts `growth` times more instead.
    """

    def observe(root: SomeRoot, one: Observations) -> tuple[SomeRoot, Array, Innovations]:
        whitened = root.times(one.jacobian[0, 0])
        variance = root.squared_length(whitened)[None, None] * growth
        weight = one.kept_weight(one.residual, variance)
        root, gain, _ = reflect(root, whitened, weight[0, 0] * growth)
        seen = Innovations(jnp.zeros_like(weight), one.residual, variance, weight)
        return root, gain * one.residual[0, 0], seen

    return by_outputs(observe, 1)(root, row._replace(decay=None))
