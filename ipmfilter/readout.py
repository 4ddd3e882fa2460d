"""What a user reads from a state."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter import digits, sharding
from ipmfilter.checks import require, require_count, require_model
from ipmfilter.control import Function, divide, rarely, root_or_zero
from ipmfilter.fingerprint import fingerprint
from ipmfilter.float64 import in_float64, may_widen, promoted
from ipmfilter.frames import (
    as_array,
    as_inputs,
    check_row_axis,
    merged_schema,
    row_count,
    schema_of,
)
from ipmfilter.magnitudes import needs_float64, without_wraparound
from ipmfilter.model.inputs import row_like, with_float_inputs
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Gaussian
from ipmfilter.model.linearise import Model, row_jacobian
from ipmfilter.parts import noise
from ipmfilter.parts.prior import may_be_diffuse
from ipmfilter.state import FilterState, only_filter_state, unboxed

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


def _with_all_digits(method: Function) -> Function:
    @functools.wraps(method)
    def run(self: "Posterior", *arguments: Any, **keywords: Any) -> Any:
        if not digits.is_wide(self._state):
            return method(self, *arguments, **keywords)

        def wide(params: PyTree, state: FilterState, *arguments: Any) -> Any:
            state = digits.opened(state)
            belief = Posterior(digits.promoted_params(params, state), state)
            return method(belief, *arguments, **keywords)

        return in_float64(wide, self.mean, self._state, *arguments)

    return cast(Function, run)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior:
    """N(θ, V). Frozen leaves have no spread, and a parameter that no data or prior has
    determined has infinite spread.

    Attributes:
        mean: θ, like the parameters. If the filter needed float64, this and all other results
            keep it.
    """

    mean: PyTree
    _state: FilterState

    @property
    @_with_all_digits
    def noise_var(self) -> Array:
        """λ as given, or as learned for the first output. `predict` has every output's."""
        variance = scales(self._state)[0]
        return variance if self._state.noise.totals is None else variance[0]

    @_with_all_digits
    def std(self) -> PyTree:
        """Each parameter's standard deviation, like the parameters."""
        return Layout(self.mean, self._state.mean).zero_where_frozen(stds(self._state))

    @_with_all_digits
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
        unknown = jnp.isinf(stds(self._state))
        root = jnp.where(unknown[None], 0, root * unit[None])
        matrix = root.T @ root + jnp.diag(jnp.where(unknown, jnp.inf, 0))
        if size == layout.size:
            return matrix
        where = layout.trainable_positions()
        return jnp.zeros((size, size), matrix.dtype).at[jnp.ix_(where, where)].set(matrix)

    @_with_all_digits
    @jax.default_matmul_precision("highest")
    def sample(self, key: Array, n: int) -> PyTree:
        """`n` draws, like the parameters with one more axis in front."""
        layout, unit = _units(self._state, self.mean)
        draws = jax.random.normal(key, (require_count("n", n), layout.size), unit.dtype)
        moves = self._state.covariance.colour(draws) * unit[None]
        flat = layout.current()[None] + jnp.where(
            jnp.isinf(stds(self._state))[None], draws * jnp.inf, moves
        )
        return jax.vmap(layout.params_at)(flat)

    @_with_all_digits
    def predict(
        self, model: Model, xs: Any, *, elapsed: Any = 1, weights: Any = None
    ) -> Prediction:
        """Predicts each row of `xs` with `model(params, one_row)`, linearised at the mean.

        Args:
            model: as in `fit`.
            xs: the inputs, with rows along the first axis.
            elapsed: how far past the last row to forecast, drift and forgetting included. One
                number, or one a row.
            weights: as in `fit`. By default, the mean of those learned from.
        """
        inputs, model = sharding.whole(as_inputs("xs", xs)), require_model(model)
        merged_schema(self._state.schema, schema_of(xs, None, inputs))
        check_row_axis(self._state.schema, inputs)
        elapsed = _one_a_row("elapsed", elapsed, row_count(inputs))
        weights = None if weights is None else _one_a_row("weights", weights, row_count(inputs))
        if may_widen(self.mean) and needs_float64(inputs):
            # The belief stays in float32, and only the model gets the inputs' digits.
            wide = lambda params, row: model(*promoted((params, row)))
            run = lambda params, state, *rows: _keyed_predict(Posterior(params, state), wide, *rows)
            with contextlib.suppress(TypeError):  # unless the model insists on float32
                return in_float64(run, self.mean, self._state, inputs, elapsed, weights)
        return _keyed_predict(self, model, inputs, elapsed, weights)


def _keyed_predict(belief: Posterior, model: Model, inputs: PyTree, *per_row: Any) -> Prediction:
    inputs, packed = without_wraparound(inputs), belief._state.likelihood

    def moments(params: PyTree, row: PyTree, packed: Any) -> Any:
        output = model(params, row)
        return output if isinstance(packed.unpack(), Gaussian) else packed.unpack().moments(output)

    key = fingerprint(moments, belief.mean, row_like(model, belief.mean, inputs), packed)
    return _predict(belief, key.keying(model), inputs, *per_row)


def _one_a_row(name: str, value: Any, count: int) -> Any:
    value = sharding.whole(as_array(name, value))
    require(name, value, lambda v: v >= 0, "finite and not negative")
    if value.shape not in ((), (count,)):
        raise ValueError(
            f"`{name}` must be one number or have shape ({count},); got {value.shape}."
        )
    return value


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
    found, params = unboxed((only_filter_state(state), params))
    Layout(params, found.mean)  # checks their shapes
    if digits.is_wide(found):
        exact = lambda params, own: digits.promoted_params(params, digits.opened(own))
        params = in_float64(exact, params, found)
    return Posterior(params, found)


@jax.jit
@jax.default_matmul_precision("highest")
def scales(state: FilterState) -> tuple[Array, Array]:
    """λ, and each parameter's unit, once pooled noise is accounted for."""
    prior, variance, unit = state.prior, state.noise.variance, state.prior.unit
    if state.noise.totals is not None:
        ratio, scale = noise.ratios(state)
        variance, unit = variance * ratio, unit * root_or_zero(scale)
        # An output that has had no target of its own gets the others' average.
        known = state.noise.totals[1] > 0
        average = divide(
            jnp.sum(jnp.where(known, variance, 0)), jnp.sum(known).astype(unit.dtype), jnp.inf
        )
        variance = jnp.where(known, variance, average)
    return variance, unit if prior.calibration is None else jnp.where(prior.unit > 0, unit, jnp.inf)


@jax.jit
def stds(state: FilterState) -> Array:
    form, unit = state.covariance, scales(state)[1]
    if not may_be_diffuse(state.prior, form):
        return unit * root_or_zero(jnp.asarray(form.variances(), unit.dtype))
    unknown = form.undetermined_parameters() | jnp.isinf(unit)
    return jnp.where(unknown, jnp.inf, jnp.where(unknown, 0, unit) * form.stds())


def _units(state: FilterState, params: PyTree) -> tuple[Layout, Array]:
    return Layout(params, state.mean), scales(state)[1]


@functools.partial(jax.jit, static_argnames="model")
@jax.default_matmul_precision("highest")
def _predict(
    belief: Posterior, model: Model, inputs: PyTree, elapsed: Array, weights: Any
) -> Prediction:
    state, likelihood = belief._state, belief._state.likelihood.unpack()
    layout, (variance, unit) = Layout(belief.mean, state.mean), scales(state)
    inputs = with_float_inputs(model, belief.mean, inputs)
    first = row_like(model, belief.mean, inputs)
    output = jax.eval_shape(lambda row: model(belief.mean, row), first)
    if state.noise.totals is not None:
        variance = noise.by_output(variance, output.size).reshape(output.shape)
    elif variance.size == output.size:
        variance = variance.reshape(output.shape)
    unknown, flat = jnp.isinf(unit), layout.current()
    linearise = row_jacobian(model, first, output.size, layout, "auto")

    if weights is None:
        weights = noise.mean_weight(state) if isinstance(likelihood, Gaussian) else 1
    per_row = (
        jnp.broadcast_to(jnp.asarray(a, flat.dtype), row_count(inputs)) for a in (elapsed, weights)
    )
    process_var, forgetting = state.dynamics[:2]

    def predict_row(item: tuple[PyTree, Array, Array]) -> Prediction:
        row, elapsed, weight = item
        value, jacobian = linearise(flat, row)
        whitened = state.covariance.whiten(jacobian * jnp.where(unknown, 0, unit)[None])
        if forgetting is not None:
            whitened *= forgetting ** (-elapsed / 2)
        if process_var is not None:
            whitened = jnp.concatenate(
                [whitened, jacobian * root_or_zero(process_var * elapsed)[None]], axis=1
            )
        if isinstance(likelihood, Gaussian):
            mean, own = value, jnp.broadcast_to(variance, output.shape).ravel()
            doubt = jnp.sum(whitened**2, axis=1)
        elif likelihood.has_classes:
            groups = whitened.reshape(-1, output.shape[-1], whitened.shape[1])
            joint = groups @ groups.transpose(0, 2, 1)
            mean, doubt, own = jax.vmap(likelihood.predictive)(
                value.reshape(len(groups), -1), joint
            )
        else:
            mean, doubt, own = jax.vmap(likelihood.predictive)(value, jnp.sum(whitened**2, axis=1))
        if state.prior.calibration is not None and not likelihood.has_classes:
            undetermined = jnp.any((jacobian != 0) & unknown[None], axis=1)
            if state.covariance.exact:
                scaled = jacobian * state.prior.unit[None]
                undetermined |= rarely(
                    jnp.any(state.covariance.free),
                    lambda: state.covariance.undetermined(scaled),
                    lambda: undetermined,
                )
            doubt = jnp.where(undetermined, jnp.inf, doubt)
        fields = mean, root_or_zero(doubt + own / weight), root_or_zero(doubt)
        return Prediction(*(field.reshape(output.shape) for field in fields))

    rows = max(1, _PREDICT_ENTRIES // (max(layout.size, 64) * output.size))
    return lax.map(predict_row, (inputs, *per_row), batch_size=rows)
