"""Whether a likelihood with no prior grows for ever along some direction."""

import jax.numpy as jnp
from jax import Array

from ipmfilter.model.likelihoods import Likelihood
from ipmfilter.model.rows import Rows


def opposes(likelihood: Likelihood, rows: Rows, direction: Array) -> Array:
    """Which rows grow less likely as their outputs go to infinity. `direction` is (n, t, ...)."""
    log_probs = lambda output: rows.log_probs(likelihood, jnp.full_like(rows.outputs, output))
    floor = log_probs(0.0) - 1e-3 * rows.weight
    up, down = (
        jnp.expand_dims(~(log_probs(far) >= floor), range(2, direction.ndim))
        for far in (1e20, -1e20)
    )
    return ((direction > 0) & up) | ((direction < 0) & down)


def tally(likelihood: Likelihood, opposed: Array, rows: Rows) -> Array:
    """(3, d): whether any row opposes each parameter's rise, opposes its fall, or bears on it."""
    slopes = jnp.where(rows.weight[..., None] > 0, rows.jacobian[:, :, 0], 0)
    verdicts = opposes(likelihood, rows, slopes), opposes(likelihood, rows, -slopes), slopes != 0
    return opposed | jnp.any(jnp.stack(verdicts), axis=(1, 2))


def by_one_parameter(opposed: Array) -> Array:
    return jnp.any(opposed[2] & ~(opposed[0] & opposed[1]))
