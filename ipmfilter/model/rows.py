"""A linearised batch as weighted rows, and their likelihood as linear observations."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ipmfilter.control import matvec, squared_norm
from ipmfilter.kernels.observations import Observations
from ipmfilter.model.likelihoods import Likelihood
from ipmfilter.model.linearise import Data, Linearisation


class Rows(NamedTuple):
    """n rows of t targets, each explained by c outputs. Whatever was broken is zero."""

    outputs: Array  # (n, t, c), at the linearisation point
    jacobian: Array  # (n, t, c, d)
    target: Array  # (n, t)
    weight: Array  # (n, t): what multiplies each log likelihood; zero where not observed
    elapsed: Array  # (n,): how much each row ages the earlier ones; zero for padding
    share: Array  # (n, 1): the part of its weight that a row gets in this epoch
    gate: Array | None = None  # (n, t): set where the outliers have been judged already

    def outputs_after(self, move: Array) -> Array:
        return self.outputs + matvec(self.jacobian, move)

    def log_probs(self, likelihood: Likelihood, outputs: Array) -> Array:
        outputs = jnp.where(self.weight[..., None] > 0, outputs, 0)
        logits = outputs if likelihood.has_classes else outputs[..., 0]
        return self.weight * likelihood.log_prob(logits, self.target)

    def expand(
        self, likelihood: Likelihood, outputs: Array, unit: Array, around: Array | None = None
    ) -> Observations:
        """Observations of a move, in `unit`s, from where the model gives `outputs`.

        They have the likelihood's slope and curvature at the outputs `around`; by default there.
        """
        count, observed = len(self.target), (self.weight > 0)[..., None]
        point = jnp.where(observed, outputs if around is None else around, 0)
        pick = (lambda a: a) if likelihood.has_classes else (lambda a: a[:, :, 0])
        gaussian = lambda slopes: likelihood.as_gaussian(pick(point), self.target, pick(slopes))
        jacobian, residual, precision = gaussian(self.jacobian)
        if around is not None:
            residual += gaussian(jnp.where(observed, point - outputs, 0)[..., None])[0][..., 0]
        weight = precision.reshape(outputs.shape) * self.weight[..., None]
        jacobian = jacobian.reshape(count, -1, len(unit)) * unit[None, None]
        return Observations(jacobian, residual.reshape(count, -1), weight.reshape(count, -1))


def screen(
    likelihood: Likelihood, data: Data, classes: int, usable: Array | bool = True
) -> tuple[Array, Array]:
    """Which targets are observed in sound rows, and which rows are broken."""
    missing = jnp.isnan(data.target)
    sound = jnp.all(missing | (usable & likelihood.is_valid(data.target, classes)), axis=1)
    if data.finite_inputs is not None:
        sound &= data.finite_inputs
    if data.weights is not None:
        sound &= jnp.all(missing, axis=1) | (jnp.isfinite(data.weights) & (data.weights >= 0))
    present = True if data.present is None else data.present
    return (sound & present)[:, None] & ~missing, ~sound & present


def can_be_squared(local: Linearisation) -> Array:
    return jnp.isfinite(jnp.sum(local.outputs**2 + squared_norm(local.jacobian), axis=-1))


def screened_rows(
    likelihood: Likelihood, local: Linearisation, data: Data, usable: Array | None = None
) -> tuple[Rows, Array]:
    """The rows, and which were broken. A `usable` target's numbers are finite when squared."""
    finite = can_be_squared(local) if usable is None else usable
    usable = finite & jnp.isfinite(data.target**2) if usable is None else usable
    observed, broken = screen(likelihood, data, local.outputs.shape[-1], usable)
    ones = jnp.ones(len(observed), local.outputs.dtype)
    rows = Rows(
        outputs=jnp.where(finite[..., None], local.outputs, 0),
        jacobian=jnp.where(finite[..., None, None], local.jacobian, 0),
        target=jnp.where(observed, data.target, 0),
        weight=jnp.where(observed, (ones if data.weights is None else data.weights)[:, None], 0),
        elapsed=ones if data.present is None else data.present.astype(ones.dtype),
        share=ones[:, None],
    )
    return rows, broken
