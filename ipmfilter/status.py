"""What a result says when it has no right answer to give."""

import enum
import warnings

import jax.numpy as jnp
from jax import Array

from ipmfilter.control import is_traced


class Status(enum.IntFlag):
    """The flags in `result.status`, which is 0 when all is well.

    Test one with `result.status & Status.SEPARATED`, or read all with `Status(int(result.status))`.

    Attributes:
        NOT_CONVERGED: a curve or a generalised linear model is still far from its best fit.
        UNDETERMINED: there are fewer observations than parameters and no prior, or the data
            does not determine a curve's parameters.
        SEPARATED: the likelihood grows for ever along some direction.
        ILL_CONDITIONED: rounding spoils the answer: the data had lost digits before the call, or
            its columns are nearly dependent.
        SKIPPED_ROWS: broken rows were left out.
        RESTARTED: a long run of outliers was taken for a lasting change.
    """

    NOT_CONVERGED = 1
    UNDETERMINED = 2
    SEPARATED = 4
    ILL_CONDITIONED = 8
    SKIPPED_ROWS = 16
    RESTARTED = 32

    def where(self, holds: Array | bool) -> Array:
        return jnp.where(holds, int(self), 0).astype(jnp.int32)


_ADVICE = {
    Status.NOT_CONVERGED: "The fit has not converged, so do not trust it or its error bars. After "
    "a pass of a filter, use solve(), or ekf(iterations=100) with batch_size=len(y), or pass "
    "`key` and more `epochs`. After one of the first two, start nearer the answer.",
    Status.UNDETERMINED: "The data does not determine all parameters, so some have infinite "
    "spread. Give more rows or a `prior_var`; for a curve, start nearer the answer.",
    Status.SEPARATED: "The outcomes are separated: the likelihood grows for ever along some "
    "direction, so no best fit exists. Give a `prior_var` or a `penalty`.",
    Status.ILL_CONDITIONED: "The problem is ill-conditioned: rounding spoils the answer. The data "
    "may have lost digits to float32 before this call: pass it as NumPy's float64 or integers. "
    "Otherwise its columns are nearly dependent: centre them.",
    Status.SKIPPED_ROWS: "Skipped {rows} whose inputs, target, prediction or Jacobian were not "
    "finite. `result.skipped` holds the count.",
    Status.RESTARTED: "The filter restarted: it took a long run of outliers for a lasting change, "
    "and dropped what it knew of the parameters concerned. If a sensor was stuck, set its "
    "targets to NaN.",
}


def warn_of(status: Array, skipped: Array) -> None:
    """Warns the caller of the function that calls this, unless the status is traced."""
    if is_traced((status, skipped)):
        return
    rows = f"{int(skipped)} row{'s' * (int(skipped) > 1)}"
    for flag in Status(int(status)):
        warnings.warn(_ADVICE[flag].format(rows=rows), RuntimeWarning, stacklevel=3)
