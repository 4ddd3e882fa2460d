"""Feeding the compiled loop from Python, for streams and progress bars."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from ipmfilter.control import is_traced
from ipmfilter.loops.diagnosis import SAMPLE_ROWS, needs_data, status_of
from ipmfilter.loops.scan import FitResult, Loop, run, visiting_order
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Packed
from ipmfilter.model.linearise import Batch, with_float_inputs
from ipmfilter.options import Options
from ipmfilter.parts.epochs import next_epoch
from ipmfilter.state import filter_states

_PROGRESS_PIECES = 100


class Sample:
    """Evenly spaced rows of a stream of any length, for the checks behind `status`."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.seen, self.stride = 0, 1

    def add(self, arrays: Any, count: int) -> None:
        x, y, weights = arrays
        chosen = np.arange(-self.seen % self.stride, count, self.stride)
        weights = np.ones(count, np.float32) if weights is None else weights
        self.parts.append(jax.tree.map(lambda leaf: leaf[chosen], (x, y, weights)))
        self.seen += count
        while self.seen > self.stride * SAMPLE_ROWS:
            self.parts = [jax.tree.map(lambda leaf: leaf[::2], self.rows())]
            self.stride = 2 * self.stride
        if len(self.parts) > 64:
            self.parts = [self.rows()]

    def rows(self) -> Any:
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.parts)


class Feeder:
    """Runs the compiled loop on one piece of data after another, padded to one size."""

    def __init__(
        self,
        optimizer: Any,
        loop: Loop,
        options: Options | None,
        packed: Packed,
        params: PyTree,
        state: PyTree,
        *,
        whole_batches: bool = False,
    ):
        if is_traced((params, state, jnp.zeros(()))):
            raise ValueError(
                "A stream or a progress bar cannot run under jit, vmap or grad. Use plain `fit`."
            )
        self.earlier, self.sample, self.samples = state, Sample(), False
        state = optimizer.init(params) if state is None else state
        # Strong types, as the loop returns them, or the second piece would compile again.
        params, state = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), (params, state)
        )
        self.result = FitResult(params, state, None, np.float64(0), np.int64(0))
        self.loop = loop
        self.options = options
        self.packed = packed
        self.whole_batches = whole_batches
        self.capacity, self.latest = 0, None

    def feed(self, batch: Batch) -> FitResult:
        count = len(batch.y)
        self.capacity = max(self.capacity, count)
        if self.whole_batches:
            self.loop = dataclasses.replace(self.loop, batch_size=self.capacity)
        places = np.minimum(np.arange(self.capacity), count - 1)
        self.latest = jax.tree.map(lambda leaf: np.asarray(leaf)[places], batch[1:4])
        if not self.sample.seen and self.earlier is None:
            inputs = with_float_inputs(batch.model, self.result.params, self.latest[0])
            self.samples = needs_data(*self.result[:2], batch._replace(x=inputs))
        self.sample.add(self.latest if self.samples else (None, None, None), count)
        own = self._run(count, final=False)
        return own._replace(predictions=np.asarray(own.predictions)[:count])

    def _run(self, count: int, *, final: bool) -> FitResult:
        so_far = self.result
        own = run(
            self.loop,
            self.options,
            self.packed,
            so_far.params,
            so_far.state,
            self.latest,
            None,
            count,
            final,
        )
        evidence = so_far.log_evidence + float(own.log_evidence)
        skipped = so_far.skipped + int(own.skipped)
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
        if self.latest is None:
            return self.result
        if any(own.held is not None for own in filter_states(self.result.state)):
            self._run(0, final=True)
        params, state, _, _, skipped, _, _ = self.result
        rows = self.sample.rows() if self.samples else None
        return self.result._replace(
            status=_status(
                self.loop.model,
                params,
                state,
                self.earlier,
                rows,
                int(skipped),
                self.sample.stride == 1,
            )
        )


@functools.partial(jax.jit, static_argnames=("model", "is_whole"))
def _status(
    model: Any,
    params: PyTree,
    state: PyTree,
    earlier: PyTree,
    rows: Any,
    skipped: int,
    is_whole: bool,
) -> Array:
    data = (
        None if rows is None else Batch(model, with_float_inputs(model, params, rows[0]), *rows[1:])
    )
    return status_of(params, state, earlier, data, skipped, is_whole)


def fit_with_progress(
    optimizer: Any,
    loop: Loop,
    options: Options | None,
    packed: Packed,
    params: PyTree,
    state: PyTree,
    data: Batch,
    key: Array | None,
) -> FitResult:
    feeder = Feeder(
        optimizer, dataclasses.replace(loop, epochs=1, draws=None), options, packed, params, state
    )
    has_filter = bool(filter_states(feeder.result.state))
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
                state, params = next_epoch(
                    feeder.result.state, feeder.result.params, feeder.earlier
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
