"""`fit` for arrays, and `fit_stream` for data that arrives in pieces."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm.auto import tqdm

from ipmfilter import epochs as epoch_rules
from ipmfilter.adapter import Filter, checked_batch
from ipmfilter.checks import hashable, require_count, require_key
from ipmfilter.control import is_traced, runs_side_by_side
from ipmfilter.layout import PyTree
from ipmfilter.likelihoods import Gaussian, Likelihood
from ipmfilter.linearise import Batch, Model
from ipmfilter.loops.scan import FitResult, Loop, run, visiting_order
from ipmfilter.options import Options
from ipmfilter.state import FilterState, filter_states

_PROGRESS_PIECES = 100


def fit(
    optimizer: optax.GradientTransformation,
    model: Model,
    params: PyTree,
    x: Any,
    y: Any,
    *,
    batch_size: int = 1,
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
        batch_size: rows a step. A last, shorter batch is kept.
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
    loop, options = _prepare(optimizer, model, params, state, likelihood, batch_size)
    if record is not None and record_every is None:
        raise ValueError("`record` needs `record_every`, the number of steps between records.")
    if draws is not None and (key is None or epochs != 1):
        raise ValueError("`draws` samples rows at random: pass a `key`, and leave `epochs` at 1.")
    require_key(key)
    loop = dataclasses.replace(
        loop,
        epochs=require_count("epochs", epochs),
        draws=None if draws is None else require_count("draws", draws),
        record_every=None if record_every is None else require_count("record_every", record_every),
        record=None if record_every is None else record or _parameters,
    )
    data = checked_batch(Batch(model, x, y, weights), params, loop.likelihood)
    loop = dataclasses.replace(
        loop, runs=runs_side_by_side((options, params, state, data[1:], key))
    )
    if progress:
        result = _fit_with_progress(optimizer, loop, options, params, state, data, key)
    else:
        result = run(loop, options, params, state, data[1:4], key)
    _warn_of_skipped(result.skipped)
    return result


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

    It compiles once, and again only for a batch longer than any before. Ctrl-C returns what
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
        >>> import ipmfilter
        >>> days = [([[1, 0], [0, 1]], [1, 2]), ([[1, 1]], [3])]
        >>> result = fit_stream(ipmfilter.kalman(), jnp.dot, jnp.zeros(2), days, progress=False)
        >>> print(f"{result.params[1]:.3f}")
        2.000
    """
    loop, options = _prepare(optimizer, model, params, state, likelihood, batch_size or 1)
    feeder = _Feeder(optimizer, loop, options, params, state, whole_batches=batch_size is None)

    def feed_all() -> None:
        for batch in tqdm(batches, unit="batch") if progress else batches:
            if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                raise TypeError(f"Each batch must be (x, y) or (x, y, weights); got {type(batch)}.")
            if np.shape(batch[1])[:1] != (0,):
                own = feeder.feed(checked_batch(Batch(model, *batch), params, loop.likelihood))
                if on_batch is not None:
                    on_batch(own)
        if not feeder.capacity:
            raise ValueError("`batches` held no rows. An iterator can be used only once.")

    result = feeder.guard(feed_all)
    _warn_of_skipped(result.skipped)
    return result


def _parameters(params: PyTree, state: PyTree) -> PyTree:
    return params


def _prepare(
    optimizer: Any,
    model: Model,
    params: PyTree,
    state: PyTree,
    likelihood: Likelihood | None,
    batch_size: int,
) -> tuple[Loop, Options | None]:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an optax optimizer, such as ekf(); got {optimizer!r}."
        )
    options = optimizer.options if isinstance(optimizer, Filter) else None
    if options is None:
        found = filter_states(jax.eval_shape(optimizer.init, params) if state is None else state)
        own = found[0].likelihood if found else None
    elif state is None or isinstance(state, FilterState):
        own = options.likelihood
    else:
        raise TypeError(f"`state` must come from this optimizer; got a {type(state).__name__}.")
    if own is not None and likelihood is not None and type(own) is not type(likelihood):
        raise ValueError("A filter has its own likelihood. Pass `likelihood` to it, not to `fit`.")
    chosen = next(one for one in (own, likelihood, Gaussian()) if one is not None)
    static = optimizer if options is None else None
    size = require_count("batch_size", batch_size)
    return Loop(static, hashable(model), chosen, type(chosen), size), options


def _warn_of_skipped(skipped: Array) -> None:
    if not is_traced(skipped) and (count := int(skipped)):
        warnings.warn(
            f"Skipped {count} row{'s' * (count > 1)} whose inputs, target, prediction or "
            "Jacobian were not finite. `result.skipped` holds the count.",
            RuntimeWarning,
            stacklevel=3,
        )


class _Feeder:
    """Runs the compiled loop on one piece of data after another, padded to one size."""

    def __init__(
        self,
        optimizer: Any,
        loop: Loop,
        options: Options | None,
        params: PyTree,
        state: PyTree,
        *,
        whole_batches: bool = False,
    ):
        if is_traced((params, state, jnp.zeros(()))):
            raise ValueError(
                "A stream or a progress bar cannot run under jit, vmap or grad. Use plain `fit`."
            )
        state = optimizer.init(params) if state is None else state
        # Strong types, as the loop returns them, or the second piece would compile again.
        params, state = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), (params, state)
        )
        self.result = FitResult(params, state, None, np.float64(0), np.int64(0))
        self.loop, self.options, self.whole_batches = loop, options, whole_batches
        self.capacity, self.latest = 0, None

    def feed(self, batch: Batch) -> FitResult:
        count = len(batch.y)
        self.capacity = max(self.capacity, count)
        if self.whole_batches:
            self.loop = dataclasses.replace(self.loop, batch_size=self.capacity)
        places = np.minimum(np.arange(self.capacity), count - 1)
        self.latest = jax.tree.map(lambda leaf: np.asarray(leaf)[places], batch[1:4])
        own = self._run(count, final=False)
        return own._replace(predictions=np.asarray(own.predictions)[:count])

    def _run(self, count: int, *, final: bool) -> FitResult:
        so_far = self.result
        own = run(
            self.loop, self.options, so_far.params, so_far.state, self.latest, None, count, final
        )
        evidence, skipped = (
            so_far.log_evidence + float(own.log_evidence),
            so_far.skipped + int(own.skipped),
        )
        self.result = FitResult(own.params, own.state, None, evidence, skipped)
        return own

    def guard(self, feed_all: Callable[[], None]) -> FitResult:
        """Runs `feed_all`, and loses nothing if it stops early."""
        try:
            feed_all()
        except KeyboardInterrupt:
            warnings.warn(
                "Interrupted: returning what was learned so far.", RuntimeWarning, stacklevel=3
            )
        except Exception as error:
            error.result = self.result  # type: ignore[attr-defined]
            error.add_note("What was learned so far is this error's attribute `result`.")
            raise
        if self.latest is not None and self.options is not None:
            self._run(0, final=True)
        return self.result


def _fit_with_progress(
    optimizer: Any,
    loop: Loop,
    options: Options | None,
    params: PyTree,
    state: PyTree,
    data: Batch,
    key: Array | None,
) -> FitResult:
    feeder = _Feeder(
        optimizer, dataclasses.replace(loop, epochs=1, draws=None), options, params, state
    )
    has_filter = bool(filter_states(feeder.result.state))
    start = epoch_rules.flat_filter_state(feeder.result.state, params) if has_filter else None
    arrays = jax.tree.map(np.asarray, data[1:4])
    visits, stride = loop.draws or len(data.y), loop.batch_size * (loop.record_every or 1)
    length = stride * -(-visits * loop.epochs // (stride * _PROGRESS_PIECES))
    pieces = [(epoch, first) for epoch in range(loop.epochs) for first in range(0, visits, length)]
    first_epoch: list[tuple[np.ndarray, FitResult]] = []
    histories = []

    def feed_all() -> None:
        order = np.arange(visits)
        for epoch, first in tqdm(pieces, unit="piece"):
            if first == 0 and key is not None:
                order = np.asarray(visiting_order(key, epoch, len(data.y), loop.draws))
            if first == 0 and epoch and has_filter:
                state, params = epoch_rules.restart(
                    feeder.result.state, feeder.result.params, start
                )
                feeder.result = feeder.result._replace(params=params, state=state)
            rows = order[first : first + length]
            own = feeder.feed(
                Batch(loop.model, *jax.tree.map(lambda leaf, rows=rows: leaf[rows], arrays))
            )
            records = -(-len(rows) // stride)
            histories.append(jax.tree.map(lambda leaf, n=records: leaf[:n], own.history))
            if epoch == 0:
                places = rows if loop.draws is None else first + np.arange(len(rows))
                first_epoch.append((places, own._replace(params=None, state=None, history=None)))

    result = feeder.guard(feed_all)
    if not first_epoch:
        return result
    sample = first_epoch[0][1].predictions
    predictions = np.full((visits, *sample.shape[1:]), np.nan, sample.dtype)
    for places, own in first_epoch:
        predictions[places] = own.predictions
    return result._replace(
        predictions=jnp.asarray(predictions),
        log_evidence=sum(own.log_evidence for _, own in first_epoch),
        skipped=sum(own.skipped for _, own in first_epoch),
        history=jax.tree.map(lambda *parts: jnp.concatenate(parts), *histories),
    )
