"""`fit` for arrays, and `fit_stream` for data that arrives in pieces."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import optax
from jax import Array
from tqdm.auto import tqdm

from ipmfilter.checks import require_count, require_key
from ipmfilter.control import runs_side_by_side
from ipmfilter.loops.batch_size import automatic_batch_size
from ipmfilter.loops.feeding import Feeder
from ipmfilter.loops.job import prepare
from ipmfilter.loops.progress import fit_with_progress
from ipmfilter.loops.scan import FitResult, run
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Likelihood
from ipmfilter.model.linearise import Batch, Model
from ipmfilter.sharding import sharing_sums
from ipmfilter.status import warn_of


def fit(
    optimizer: optax.GradientTransformation,
    model: Model,
    params: PyTree,
    x: Any,
    y: Any,
    *,
    batch_size: int | Literal["auto"] = 1,
    epochs: int = 1,
    key: Array | None = None,
    state: PyTree = None,
    weights: Any = None,
    draws: int | None = None,
    likelihood: Likelihood | None = None,
    record_every: int | None = None,
    record: Callable[[PyTree, PyTree], PyTree] | None = None,
    progress: bool = False,
) -> FitResult:
    """Runs any optax optimizer over the rows of `x` and `y`, in one compiled loop.

    It works eagerly and under `jit`, `vmap` and `grad`.

    Args:
        optimizer: a filter, or any other optax optimizer, which gets the mean loss's gradient.
        model: `model(params, one_row)`.
        params: where to start.
        x: the inputs: an array, a data frame, a list, or a dict or tuple of those.
        y: the targets, one a row. NaN means not observed.
        batch_size: rows a step. A last, shorter batch is kept. "auto" sizes it for the least time
            to a good answer on this backend.
        epochs: passes over the data. A filter still counts each row once.
        key: shuffles the rows, anew each epoch. Without it they go in order.
        state: a state to resume from.
        weights: one number a row, which multiplies its precision.
        draws: samples this many rows with replacement instead, each counted as new data.
        likelihood: the loss of an optimizer that is not a filter; squared error by default.
        record_every: keeps a history, every so many steps and at the end of each epoch.
        record: `record(params, state)` gives what to keep; the parameters by default.
        progress: shows a tqdm bar. Ctrl-C then returns what has been learned.

    Example:
        >>> import ipmfilter
        >>> line = lambda p, x: p["slope"] * x + p["level"]
        >>> start = {"slope": 0.0, "level": 0.0}
        >>> result = fit(ipmfilter.kalman(), line, start, [0, 1, 2, 3], [1, 3, 5, 7])
        >>> print(f"{result.params['slope']:.3f}")
        2.000
    """
    is_auto = isinstance(batch_size, str) and batch_size == "auto"
    job = prepare(optimizer, model, params, state, likelihood, 1 if is_auto else batch_size)
    if record is not None and record_every is None:
        raise ValueError("`record` needs `record_every`, the number of steps between records.")
    if draws is not None and (key is None or epochs != 1):
        raise ValueError("`draws` samples rows at random: pass a `key`, and leave `epochs` at 1.")
    require_key(key)
    job = job.with_loop(
        epochs=require_count("epochs", epochs),
        draws=None if draws is None else require_count("draws", draws),
        record_every=None if record_every is None else require_count("record_every", record_every),
        record=None if record_every is None else record or _parameters,
    )
    rows = job.rows(params, state, x, y, weights)
    job = job.with_loop(runs=runs_side_by_side((job.options, params, state, rows.arrays, key)))
    if is_auto:
        job = job.with_loop(batch_size=automatic_batch_size(job, params, rows.arrays[1]))
    if progress:
        result = fit_with_progress(job, params, state, Batch(model, *rows.arrays), key)
    else:
        with sharing_sums(y, params):
            result = job.run(functools.partial(run, key=key), params, state, rows.arrays)[0]
    warn_of(result.status, result.skipped)
    return rows.returned(result, by_row=draws is None)


def fit_stream(
    optimizer: optax.GradientTransformation,
    model: Model,
    params: PyTree,
    batches: Iterable[tuple[Any, ...]],
    *,
    batch_size: int | None = None,
    state: PyTree = None,
    likelihood: Likelihood | None = None,
    on_batch: Callable[[FitResult], Any] | None = None,
    progress: bool = True,
) -> FitResult:
    """`fit` from an iterator of `(x, y)` or `(x, y, weights)`, in constant memory.

    It compiles once, and again only when the batches have doubled in length. Ctrl-C returns what
    has been learned. Any other error carries that as its attribute `result`.

    Args:
        optimizer: as in `fit`.
        model: as in `fit`.
        params: as in `fit`.
        batches: the data.
        batch_size: rows a step. By default each batch is one step.
        state: as in `fit`.
        likelihood: as in `fit`.
        on_batch: gets each batch's own result, with its predictions. The final result has none.
        progress: shows a tqdm bar.

    Example:
        >>> import ipmfilter, jax.numpy as jnp
        >>> days = [([[1, 0], [0, 1]], [1, 2]), ([[1, 1]], [3])]
        >>> result = fit_stream(ipmfilter.kalman(), jnp.dot, jnp.zeros(2), days, progress=False)
        >>> print(f"{result.params[1]:.3f}")
        2.000
    """
    job = prepare(optimizer, model, params, state, likelihood, batch_size or 1)
    feeder = Feeder(job, params, state, whole_batches=batch_size is None)

    def feed_all() -> None:
        for batch in tqdm(batches, unit="batch") if progress else batches:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise TypeError(f"Each batch must be (x, y) or (x, y, weights); got {type(batch)}.")
            if np.shape(batch[1])[:1] != (0,):
                rows = job.rows(params, None, *batch)
                own = feeder.feed(Batch(model, *rows.arrays), rows.schema)
                if on_batch is not None:
                    on_batch(own)
        if not feeder.capacity:
            raise ValueError("`batches` held no rows. An iterator can be used only once.")

    result = feeder.guard(feed_all)
    warn_of(result.status, result.skipped)
    return result


def _parameters(params: PyTree, state: PyTree) -> PyTree:
    return params
