"""`solve`: the converged answer, from all rows at once."""

import functools
from typing import Any

import jax
import optax

from ipmfilter.checks import require_count
from ipmfilter.control import MaybeNone
from ipmfilter.loops.diagnosis import status_of
from ipmfilter.loops.fitting import prepare
from ipmfilter.loops.optax_learner import update_filter
from ipmfilter.loops.scan import FitResult, Loop, shaped
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.linearise import Batch, Model, with_float_inputs
from ipmfilter.optimizers.adapter import REQUEST, Solve, as_transformation, checked_batch
from ipmfilter.options import Options
from ipmfilter.state import filter_states, only_filter_state
from ipmfilter.status import warn_of


def solve(
    optimizer: optax.GradientTransformation,
    model: Model,
    params: PyTree,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    iterations: int | None = None,
) -> FitResult:
    """The converged batch answer of a filter's problem: a curve fit, a GLM, or a network.

    It reads the rows in chunks, so it needs O(d²) memory beyond the data. It works eagerly and
    under `jit`, `vmap` and `grad`. The result's `predictions` are the fitted values, and its
    state can go on in `fit`.

    Args:
        optimizer: `ekf` or `kalman`, whose options state the problem.
        model: as in `fit`.
        params: where to start.
        x: as in `fit`.
        y: as in `fit`.
        weights: as in `fit`.
        iterations: the most Levenberg-Marquardt steps; 2,000 by default, and 500 for a network.

    Example:
        >>> import ipmfilter, jax.numpy as jnp
        >>> t = jnp.linspace(0, 4, 50)
        >>> decay = lambda p, t: p[0] * jnp.exp(-p[1] * t)
        >>> result = solve(ipmfilter.ekf(), decay, jnp.ones(2), t, 300 * jnp.exp(-0.7 * t))
        >>> print(f"{result.params[0]:.1f} {result.params[1]:.3f} {result.status}")
        300.0 0.700 0
    """
    loop, options, packed = prepare(optimizer, model, params, None, None, 1)
    if options is None and not filter_states(jax.eval_shape(optimizer.init, params)):
        raise TypeError("solve() needs a filter, such as ekf(). Run other optimizers with fit().")
    data = checked_batch(Batch(model, x, y, weights), params, packed.unpack())
    iterations = None if iterations is None else require_count("iterations", iterations)
    result = _solve(loop, iterations, options, params, data[1:4])
    warn_of(result.status, result.skipped)
    return result


@functools.partial(jax.jit, static_argnames=("loop", "iterations"))
def _solve(
    loop: Loop, iterations: int | None, options: Options | MaybeNone, params: PyTree, arrays: Any
) -> FitResult:
    optimizer = optax.with_extra_args_support(loop.optimizer or as_transformation(options))
    x, y, weights = arrays
    batch = Batch(loop.model, with_float_inputs(loop.model, params, x), y, weights)
    request = {REQUEST: Solve(iterations)}
    _, state, predictions = update_filter(
        optimizer.update, params, optimizer.init(params), batch, **request
    )
    own = only_filter_state(state)
    params = Layout(params, own.mean).params_from(own.mean)  # start + update would lose digits
    status = status_of(params, state, None, None, own.skipped)
    return FitResult(
        params,
        state,
        shaped(predictions, y, own.likelihood),
        own.last_log_evidence,
        own.skipped,
        None,
        status,
    )
