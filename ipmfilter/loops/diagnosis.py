"""What an eager `fit` warns of."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.adapter import batch_data
from ipmfilter.control import divide, is_traced
from ipmfilter.covariance.fixed import ridge
from ipmfilter.covariance.full import Full
from ipmfilter.layout import Layout, PyTree
from ipmfilter.linearise import Batch, Model, from_rows, with_float_inputs
from ipmfilter.loops.scan import FitResult
from ipmfilter.options import Options
from ipmfilter.weigh import least_squares_rows

# Models up to this size are taken for curves, whose parameters and error bars are read.
_CURVE_PARAMETERS = 12
_SAMPLE_ROWS = 2048
# The share of the squared error that a better fit may still remove.
_TOLERATED = 0.5


def warn_of_skipped(skipped: Array) -> None:
    if not is_traced(skipped) and (count := int(skipped)):
        warnings.warn(
            f"Skipped {count} row{'s' * (count > 1)} whose inputs, target, prediction or "
            "Jacobian were not finite. `result.skipped` holds the count.",
            RuntimeWarning,
            stacklevel=3,
        )


def warn_of_misfit(options: Options, model: Model, result: FitResult, arrays: Any) -> None:
    """Rows in sorted order can lead a filter astray on a curve, with error bars too narrow."""
    state, count = result.state, len(arrays[1])
    asked_for_more = options.has_prior or options.penalty or options.outlier_threshold is not None
    if options.name != "ekf" or asked_for_more or not (options.learns_noise and options.is_static):
        return
    if not isinstance(state.covariance, Full) or is_traced(result):
        return
    size = len(state.prior.unit)
    if size > _CURVE_PARAMETERS or count < 4 * size + 8:
        return
    sample = jax.tree.map(lambda leaf: leaf[:: -(-count // _SAMPLE_ROWS)], arrays)
    share = float(_removable_share(options, model, result.params, state.mean, sample))
    if share > _TOLERATED:
        warnings.warn(
            f"The fit has not converged: a further step promises to remove {share:.0%} of the "
            "squared error, so do not trust its error bars. For a curve fit use "
            "ekf(iterations=100) with batch_size=len(y). Or pass `key` and more `epochs`.",
            RuntimeWarning,
            stacklevel=3,
        )


@functools.partial(jax.jit, static_argnames="model")
@jax.default_matmul_precision("highest")
def _removable_share(
    options: Options, model: Model, params: PyTree, mean: PyTree, arrays: Any
) -> Array:
    """What one Gauss-Newton step promises, over the squared error and a margin for exact data."""
    layout, (x, y, weights) = Layout(params, mean), arrays
    batch = Batch(model, with_float_inputs(model, params, x), y, weights)
    inputs, data = batch_data(batch, layout.dtype)
    likelihood = options.likelihood
    problem = from_rows(model, inputs, data, y.shape[1:], layout, likelihood, options.jacobian)
    rows, observed, _ = least_squares_rows(problem.linearise(layout.current()), data)

    amplitude = jnp.sqrt(rows.weight)
    matrix = (rows.jacobian * amplitude[..., None]).reshape(-1, layout.size)
    matrix = 1e3 * divide(matrix, jnp.linalg.norm(matrix, axis=0, keepdims=True))
    residual = (rows.residual * amplitude).ravel()
    removable = jnp.sum((matrix @ ridge(matrix, residual)) ** 2)
    target = jnp.where(observed, data.target, 0) * amplitude
    margin = 1e-4 * jnp.var(target) * target.size + 1e-10 * jnp.sum(target**2)
    return jnp.where(margin > 0, divide(removable, jnp.sum(residual**2) + margin), 0)
