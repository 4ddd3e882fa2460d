"""Feeding the compiled loop from Python, for streams and progress bars."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from ipmfilter import epochs as epoch_rules
from ipmfilter.control import is_traced
from ipmfilter.layout import PyTree
from ipmfilter.linearise import Batch
from ipmfilter.loops.scan import FitResult, Loop, run, visiting_order
from ipmfilter.options import Options
from ipmfilter.state import filter_states

_PROGRESS_PIECES = 100


class Feeder:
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


def fit_with_progress(
    optimizer: Any,
    loop: Loop,
    options: Options | None,
    params: PyTree,
    state: PyTree,
    data: Batch,
    key: Array | None,
) -> FitResult:
    feeder = Feeder(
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
