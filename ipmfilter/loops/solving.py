"""`solve`: the converged answer, from all rows at once."""

import functools
from typing import Any

import jax
import optax

from ipmfilter.checks import require_count
from ipmfilter.loops.diagnosis import status_of
from ipmfilter.loops.job import prepare
from ipmfilter.loops.optax_learner import update_filter
from ipmfilter.loops.rounding import Doubts
from ipmfilter.loops.scan import FitResult, Loop, judged, shaped
from ipmfilter.model.inputs import with_float_inputs
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Packed
from ipmfilter.model.linearise import Batch, Model
from ipmfilter.optimizers.adapter import Solve, as_transformation
from ipmfilter.options import Options
from ipmfilter.sharding import sharing_sums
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
    job = prepare(optimizer, model, params, None, None, 1)
    if job.options is None and not filter_states(jax.eval_shape(optimizer.init, params)):
        raise TypeError("solve() needs a filter, such as ekf(). Run other optimizers with fit().")
    rows = job.rows(params, None, x, y, weights)
    iterations = None if iterations is None else require_count("iterations", iterations)
    program = functools.partial(_solve, iterations=iterations)
    with sharing_sums(y, params):
        result = job.run(program, params, None, rows.arrays)[0]
    warn_of(result.status, result.skipped)
    return rows.returned(result)


@functools.partial(jax.jit, static_argnames=("loop", "iterations"))
def _solve(
    loop: Loop,
    options: Options | None,
    packed: Packed,
    params: PyTree,
    state: None,
    arrays: Any,
    probed: Any,
    iterations: int | None,
) -> tuple[FitResult, Doubts]:
    optimizer = loop.optimizer.value if options is None else as_transformation(options)
    x, y, weights = arrays
    batch = Batch(loop.model, with_float_inputs(loop.model, params, x), y, weights)
    _, solved, predictions = update_filter(
        optimizer, params, optimizer.init(params), batch, Solve(iterations)
    )
    own, predictions = only_filter_state(solved), shaped(predictions, y, packed)
    params = Layout(params, own.mean).params_from(own.mean)  # start + update would lose digits
    status = status_of(params, solved, None, None, own.skipped)
    result = FitResult(
        params, solved, predictions, own.last_log_evidence, own.skipped, None, status
    )
    return judged(loop, result, arrays, probed)
