"""The recursion as the papers print it. It defines what every other kernel must compute.

The library does not run it, because its subtraction cancels in floating point. The tests hold
each faster kernel to it in float64.
"""

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.kernels.observations import Innovations, Observations


def condition(covariance: Array, rows: Observations) -> tuple[Array, Array, Innovations]:
    """Returns the new V, the shift of θ, and the innovations."""

    def observe(belief: tuple[Array, Array], one: Observations) -> tuple[tuple, tuple]:
        (theta, v), h = belief, one.jacobian
        e, variance = one.residual - h @ theta, h @ v @ h
        weight = one.kept_weight(e, variance)  # 1 / λ
        gain = v @ h * weight / (1 + weight * variance)
        return (theta + gain * e, v - jnp.outer(gain, h @ v)), (e, variance, weight)

    def learn_row(belief: tuple[Array, Array], row: Observations) -> tuple[tuple, Innovations]:
        theta, v = belief
        v = v if row.decay is None else v * jnp.exp(row.decay)
        belief, seen = lax.scan(observe, (theta, v), row._replace(decay=None))
        return belief, Innovations(row.jacobian @ theta, *seen)

    (shift, covariance), seen = lax.scan(learn_row, (0 * covariance[0], covariance), rows)
    return covariance, shift, seen
