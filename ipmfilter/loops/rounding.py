"""What rounding may have done to a result, judged on a few of its rows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipmfilter import readout
from ipmfilter.control import divide, norm, root_or_zero, squared_norm
from ipmfilter.frames import spaced_rows
from ipmfilter.magnitudes import WHOLE_NUMBERS
from ipmfilter.model.affinity import Affinity
from ipmfilter.model.inputs import with_float_inputs
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.linearise import Batch, from_batch
from ipmfilter.model.rows import screened_rows
from ipmfilter.parts import noise
from ipmfilter.parts.prior import may_be_diffuse
from ipmfilter.plan import is_network
from ipmfilter.state import FilterState, filter_states, flat_filter_state
from ipmfilter.status import Status

_SAMPLE_ROWS, _SAMPLE_ENTRIES = 16, 2**18
_EPS = float(jnp.finfo(jnp.float32).eps)
# Rounding moves the mean by about ε times the condition number, in standard deviations.
_LARGEST_ROUNDING = 5e-3
_SIGNIFICANT = 50.0  # a χ² of one degree of freedom
# Data is spoiled once its spacing is this share of a column's range, or of the weakest direction.
_COARSE, _COARSE_DIRECTION = 1e-2, 5e-2
# How far rounding may move the fit, in standard errors; and a Jacobian, as a share of its size.
_LARGEST_SHIFT, _LARGEST_TURN = 0.3, 1e-3


class Doubts(NamedTuple):
    """Whether float64 might give another answer."""

    arithmetic: Array | bool = False
    data: Array | bool = False  # if the data has more digits than float32


def status_of_rounding(params: PyTree, state: PyTree, x: PyTree, y: Array) -> Array:
    """`x` and `y` are as the call got them."""
    *inputs, target = map(jnp.asarray, spaced_rows([*jax.tree.leaves(x), y], _SAMPLE_ROWS))
    spoiled = _is_coarse(target, len(target) >= _SAMPLE_ROWS // 2)
    for leaf in inputs:
        spoiled |= _is_coarse(leaf, False)
    if len(filter_states(state)) == 1:
        own = flat_filter_state(state, params)
        if may_be_diffuse(own.prior, own.covariance):
            inexact = [~jnp.all(_is_whole(leaf)) for leaf in inputs if leaf.dtype == jnp.float32]
            spoiled |= _is_ill_conditioned(own, jnp.any(jnp.array(inexact, bool)))
    return Status.ILL_CONDITIONED.where(spoiled)


def _is_whole(values: Array) -> Array:
    exact = (values == jnp.floor(values)) & (jnp.abs(values) <= WHOLE_NUMBERS)
    return exact | ~jnp.isfinite(values)


def _is_coarse(values: Array, must_vary: bool) -> Array:
    """Whether some column has few float32 values left in its range. Integers become floats too."""
    if values.dtype != jnp.float32 and (values.dtype.itemsize != 4 or jax.config.jax_enable_x64):
        return jnp.array(False)
    values = jax.lax.stop_gradient(values).astype(jnp.float32)
    low, high = jnp.nanmin(values, axis=0), jnp.nanmax(values, axis=0)
    spacing, span = _EPS * jnp.maximum(-low, high), high - low
    # A small constant may jitter by a few roundings, as a sum of shares does.
    varies = (span > 4 * spacing) | (spacing > 2) & ((span > 0) | must_vary)
    rounded = ~jnp.all(_is_whole(values), axis=0)
    return jnp.any(varies & rounded & (spacing > _COARSE * span))


def _is_ill_conditioned(state: FilterState, is_float32: Array) -> Array:
    """Whether some columns are nearly dependent; or were taken to be, though the targets differ."""
    form, mark, eps = state.covariance, state.dynamics.mark, jnp.finfo(state.mean.dtype).eps
    # A direction that forgetting has left is unsure, and not ill-conditioned.
    condition = jnp.max((form.stds() if mark is None else jnp.sqrt(mark)) * form.norms)
    ratio = 1.0 if state.noise.totals is None else jnp.max(noise.ratios(state)[1])
    rounding = squared_norm(16 * eps * divide(state.mean, state.prior.unit) * form.norms)
    explained = jnp.max(divide(form.ignored[0] ** 2, form.ignored[1]))
    return (
        (eps * condition > _LARGEST_ROUNDING)
        | is_float32 & (_EPS * condition > _COARSE_DIRECTION)
        | (explained > _SIGNIFICANT * ratio + rounding)
    )


def rows_to_probe(y: Any) -> np.ndarray:
    """The places of some rows that have a target, for `doubts`."""
    observed = np.flatnonzero(np.isfinite(np.asarray(y).reshape(len(y), -1)).any(axis=1))
    return np.resize(spaced_rows(observed, _SAMPLE_ROWS), _SAMPLE_ROWS).astype(np.int32)


@jax.default_matmul_precision("highest")
def doubts(params: PyTree, wrapped: PyTree, data: Batch, places: Array, status: Array) -> Doubts:
    """Of a float32 run. A network or a partial V is rougher than any rounding."""
    flagged, found = status & int(Status.ILL_CONDITIONED) > 0, filter_states(wrapped)
    if len(found) != 1 or not found[0].covariance.exact:
        return Doubts(flagged)
    state, layout = flat_filter_state(wrapped, params), Layout(params, found[0].mean)
    places = spaced_rows(places, max(_SAMPLE_ENTRIES // (data.y[0].size * layout.size), 1))
    x, y, weights = jax.tree.map(lambda a: a.at[places].get(mode="promise_in_bounds"), data[1:4])
    x, likelihood = with_float_inputs(data.model, params, x), state.likelihood.unpack()
    problem = lambda x: from_batch(Batch(data.model, x, y, weights), layout, likelihood, "auto")
    exact = problem(x)
    assert exact.predict is not None
    if likelihood.has_classes or is_network(layout) and not Affinity(exact.predict, layout).holds():
        return Doubts(flagged)

    rows, nudged = (
        screened_rows(likelihood, one.linearise(state.mean), one.data)[0]
        for one in (exact, problem(jax.tree.map(_next_float, x)))
    )
    variance = noise.of_outputs(state.noise, readout.scales(state)[0], rows.target.shape[1])
    weight = rows.expand(likelihood, rows.outputs, state.prior.unit).weight
    weight /= jnp.maximum(variance, jnp.finfo(variance.dtype).tiny ** 0.9)[None]
    amplitude = root_or_zero(weight / jnp.sum(weight > 0).astype(weight.dtype))[..., None]
    typical = lambda a: norm((amplitude * a.reshape(*weight.shape, -1)).reshape(weight.size, -1), 0)

    seen = state.observations.astype(weight.dtype)
    if state.dynamics.forgetting is not None:
        seen = jnp.minimum(seen, 1 / (1 - state.dynamics.forgetting))
    slopes = typical(rows.jacobian)
    error = typical(nudged.outputs - rows.outputs)[0]
    error += _EPS * jnp.maximum(typical(rows.outputs)[0], norm(slopes * state.mean))
    shifts = error * jnp.sqrt(jnp.maximum(seen, 100)) > _LARGEST_SHIFT
    turns = jnp.any(typical(nudged.jacobian - rows.jacobian) > _LARGEST_TURN * slopes)

    flagged |= state.status & int(Status.NOT_CONVERGED | Status.UNDETERMINED) > 0
    if state.prior.calibration is None:  # a given prior hides the condition number from `status`
        condition = jnp.sqrt(seen) * jnp.max(readout.stds(state) * slopes)
        return Doubts(flagged | (_EPS * condition > _LARGEST_ROUNDING), shifts | turns)
    # Dummies and constants are exactly dependent. Other columns may only be nearly so.
    sizes = jnp.abs(rows.jacobian).reshape(-1, layout.size)
    is_dummy = jnp.all((sizes == 0) | (sizes == jnp.max(sizes, axis=0, keepdims=True)), axis=0)
    aliased = jnp.any(state.covariance.undetermined_parameters() & ~is_dummy)
    return Doubts(flagged, shifts | turns | aliased & (state.observations >= layout.size))


def _next_float(leaf: Array) -> Array:
    """Each entry up or down, so that the moves do not cancel in a difference."""
    if leaf.dtype != jnp.float32:
        return leaf
    toward = np.random.default_rng(0).choice(np.array([-np.inf, np.inf], np.float32), leaf.shape)
    return jnp.where(_is_whole(leaf), leaf, jnp.nextafter(leaf, toward))
