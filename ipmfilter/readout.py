"""What a user reads from a state."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter import noise
from ipmfilter.checks import as_inputs, hashable, require_count
from ipmfilter.control import divide, root_or_zero
from ipmfilter.layout import Layout, PyTree
from ipmfilter.likelihoods import Gaussian
from ipmfilter.linearise import Model, row_jacobian, with_float_inputs
from ipmfilter.state import FilterState, only_filter_state

# Jacobian entries that `predict` holds at once.
_PREDICT_ENTRIES = 2**19
_LARGEST_DENSE_BYTES = 2**32


class Prediction(NamedTuple):
    """The predictive distribution of each row's observation.

    Attributes:
        mean: for `bernoulli` and `categorical`, probabilities; for `poisson`, rates.
        std: with the observation's own noise.
        model_std: the share that comes from doubt about the parameters.
    """

    mean: Array
    std: Array
    model_std: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior:
    """N(θ, V). Frozen leaves have no spread, and a parameter that no data or prior has
    touched has infinite spread.

    Attributes:
        mean: θ, like the parameters.
    """

    mean: PyTree
    _state: FilterState

    @property
    def noise_var(self) -> Array:
        """λ as given, or as learned for the first output. `predict` has every output's."""
        variance = _scales(self._state, self.mean)[0]
        return variance if self._state.noise.totals is None else variance[0]

    def std(self) -> PyTree:
        """Each parameter's standard deviation, like the parameters."""
        layout, unit = _units(self._state, self.mean)
        return layout.zero_where_frozen(
            unit * root_or_zero(jnp.asarray(self._state.covariance.variances(), unit.dtype))
        )

    @jax.default_matmul_precision("highest")
    def covariance(self) -> Array:
        """V as a dense matrix over all the parameters, in `ravel_pytree` order."""
        layout, unit = _units(self._state, self.mean)
        size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(self.mean))
        if size**2 * unit.dtype.itemsize > _LARGEST_DENSE_BYTES:
            raise ValueError(
                f"A dense covariance of {size:,} parameters is past the limit of 4 GiB. "
                "Use std(), sample() or predict(), which need no dense matrix."
            )
        root = self._state.covariance.colour(jnp.eye(layout.size, dtype=unit.dtype))
        scaled = root.T @ root
        matrix = jnp.where(
            (scaled == 0) & jnp.isinf(jnp.outer(unit, unit)), 0, scaled * unit[:, None] * unit[None]
        )
        if size == layout.size:
            return matrix
        where = layout.trainable_positions()
        return jnp.zeros((size, size), matrix.dtype).at[jnp.ix_(where, where)].set(matrix)

    @jax.default_matmul_precision("highest")
    def sample(self, key: Array, n: int) -> PyTree:
        """`n` draws, like the parameters with one more axis in front."""
        layout, unit = _units(self._state, self.mean)
        draws = jax.random.normal(key, (require_count("n", n), layout.size), unit.dtype)
        flat = layout.current()[None] + self._state.covariance.colour(draws) * unit[None]
        return jax.vmap(layout.params_at)(flat)

    def predict(self, model: Model, xs: Any) -> Prediction:
        """Predicts each row of `xs` with `model(params, one_row)`, linearised at the mean."""
        return _predict(self, hashable(model), as_inputs("xs", xs))


def posterior(state: PyTree, params: PyTree) -> Posterior:
    """The belief held by the one filter in `state`, which may be a chain's or a wrapper's.

    Example:
        >>> import ipmfilter
        >>> opt = ipmfilter.kalman(noise_var=1.0, prior_var=1.0)
        >>> result = ipmfilter.fit(opt, jnp.dot, jnp.zeros(2), [[1, 0], [0, 1], [1, 1]], [1, 2, 3])
        >>> guess = ipmfilter.posterior(result.state, result.params).predict(jnp.dot, [[1, 1]])
        >>> print(f"{guess.mean[0]:.2f} ± {guess.std[0]:.2f}")
        2.25 ± 1.22
    """
    found = only_filter_state(state)
    Layout(params, found.mean)
    return Posterior(params, found)


@jax.jit
@jax.default_matmul_precision("highest")
def _scales(state: FilterState, params: PyTree) -> tuple[Array, Array]:
    """λ, and each parameter's unit, once pooled noise is accounted for."""
    prior, variance = state.prior, state.noise.variance
    unit = prior.unit
    if state.noise.feeds is not None:
        ratio, scale = noise.pooled_ratios(
            state._replace(mean=Layout(params, state.mean).current())
        )
        variance, unit = variance * ratio, unit * root_or_zero(scale)
    if prior.calibration is not None:
        unit = jnp.where(prior.unit > 0, unit, jnp.inf)
    if state.noise.totals is not None:
        # An output that has had no target of its own gets the others' average.
        known = state.noise.totals[1] > 0
        average = divide(
            jnp.sum(jnp.where(known, variance, 0)), jnp.sum(known).astype(unit.dtype), jnp.inf
        )
        variance = jnp.where(known, variance, average)
    return variance, unit


def _units(state: FilterState, params: PyTree) -> tuple[Layout, Array]:
    return Layout(params, state.mean), _scales(state, params)[1]


@functools.partial(jax.jit, static_argnames="model")
@jax.default_matmul_precision("highest")
def _predict(belief: Posterior, model: Model, inputs: PyTree) -> Prediction:
    state, likelihood = belief._state, belief._state.likelihood
    layout, (variance, unit) = Layout(belief.mean, state.mean), _scales(state, belief.mean)
    inputs = with_float_inputs(model, belief.mean, inputs)
    first = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), inputs)
    output = jax.eval_shape(lambda row: model(belief.mean, row), first)
    if state.noise.totals is not None:
        variance = noise.by_output(variance, output.size).reshape(output.shape)
    elif variance.size == output.size:
        variance = variance.reshape(output.shape)
    unknown, flat = jnp.isinf(unit), layout.current()
    linearise = row_jacobian(model, first, output.size, layout, "auto")

    def predict_row(row: PyTree) -> Prediction:
        value, jacobian = linearise(flat, row)
        whitened = state.covariance.whiten(jacobian * jnp.where(unknown, 0, unit)[None])
        if isinstance(likelihood, Gaussian):
            mean, own = value, jnp.broadcast_to(variance, output.shape).ravel()
            doubt = jnp.sum(whitened**2, axis=1)
        elif likelihood.has_classes:
            groups = whitened.reshape(-1, output.shape[-1], layout.size)
            joint = groups @ groups.transpose(0, 2, 1)
            mean, doubt, own = jax.vmap(likelihood.predictive)(
                value.reshape(len(groups), -1), joint
            )
        else:
            mean, doubt, own = jax.vmap(likelihood.predictive)(value, jnp.sum(whitened**2, axis=1))
        if isinstance(likelihood, Gaussian) and state.prior.calibration is not None:
            doubt = jnp.where(jnp.any((jacobian != 0) & unknown[None], axis=1), jnp.inf, doubt)
        fields = mean, root_or_zero(doubt + own), root_or_zero(doubt)
        return Prediction(*(field.reshape(output.shape) for field in fields))

    rows = max(1, _PREDICT_ENTRIES // (max(layout.size, 64) * output.size))
    return lax.map(predict_row, inputs, batch_size=rows)
