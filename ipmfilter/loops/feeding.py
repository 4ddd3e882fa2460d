"""Feeding the compiled loop from Python, for streams and progress bars."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipmfilter import digits
from ipmfilter.control import is_eager
from ipmfilter.frames import merged_schema, no_schema
from ipmfilter.loops.diagnosis import SAMPLE_ROWS, needs_data, status_of
from ipmfilter.loops.job import Job
from ipmfilter.loops.rounding import Doubts
from ipmfilter.loops.scan import FitResult, Loop, judged, run
from ipmfilter.model.inputs import with_float_inputs
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Packed
from ipmfilter.model.linearise import Batch
from ipmfilter.options import Options
from ipmfilter.parts.epochs import next_epoch
from ipmfilter.state import filter_states, with_schema

_KEPT_BYTES, _PIECE_BYTES = 2**22, 2**10  # in all; and what a piece takes beyond its arrays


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

    def __init__(self, job: Job, params: PyTree, state: PyTree, *, whole_batches: bool = False):
        if not is_eager((params, state)):
            raise ValueError(
                "A stream or a progress bar cannot run under jit, vmap or grad. Use plain `fit`."
            )
        self.job, self.whole_batches = job, whole_batches
        self.earlier, self.sample, self.samples = state, Sample(), False
        state = job.loop.optimizer.init(params) if state is None else state
        # Strong types, as the loop returns them, or the second piece would compile again.
        strong = lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf))
        params, state = jax.tree.map(strong, (params, state))
        self.start = self.result = FitResult(params, state, None, np.float64(0), np.int64(0))
        self.capacity, self.schema = 0, no_schema()
        self.first: Any = None
        self.latest: Any = None
        #: The pieces since the start, while they are few, in case float32 proves too narrow.
        self.pieces: list[tuple[Job, Any, int]] | None = []

    def feed(self, batch: Batch, schema: np.ndarray | None = None) -> FitResult:
        if schema is not None and np.any(schema != self.schema):
            self.schema = merged_schema(self.schema, schema)
            self.result = self.result._replace(state=with_schema(self.result.state, schema))
        count = len(batch.y)
        if count > self.capacity:
            self.capacity = max(2 * self.capacity, count)
        if self.whole_batches:
            self.job = self.job.with_loop(batch_size=self.capacity)
        places = np.minimum(np.arange(self.capacity), count - 1)
        self.latest = jax.tree.map(lambda leaf: np.asarray(leaf)[places], batch[1:4])
        if self.first is None:
            self.first, (params, state) = self.latest, self.start[:2]
            row = jax.tree.map(lambda leaf: leaf[:1], self.first[0])
            row = batch._replace(x=with_float_inputs(batch.model, params, row))
            self.samples = self.earlier is None and needs_data(params, state, row)
        self.sample.add(self.latest if self.samples else (None, None, None), count)

        before, (own, is_too_narrow) = self.result, self._run(self.job, self.latest, count)
        if self.pieces is not None:
            self.pieces.append((self.job, self.latest, count))
            if is_too_narrow and not digits.can_be_widened(before.state):
                own = self._again_in_float64(self.pieces) or own
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.latest)) + _PIECE_BYTES
            if is_too_narrow or size * len(self.pieces) > _KEPT_BYTES:
                self.pieces = None
        return own._replace(predictions=np.asarray(own.predictions)[:count])

    def _run(
        self, job: Job, arrays: Any, count: int, final: bool = False
    ) -> tuple[FitResult, bool]:
        so_far, program = self.result, functools.partial(run, filled=count, final=final)
        own, is_too_narrow = job.run(program, so_far.params, so_far.state, arrays)
        evidence = so_far.log_evidence + float(own.log_evidence)
        self.result = FitResult(*own[:2], None, evidence, so_far.skipped + int(own.skipped))
        return own, is_too_narrow

    def _again_in_float64(self, pieces: list[tuple[Job, Any, int]]) -> FitResult | None:
        if not digits.can_be_widened(self.start.state):
            return None
        with jax.enable_x64():
            state = digits.closed(digits.opened(with_schema(self.start.state, self.schema)))
        narrow, self.result = self.result, self.start._replace(state=state)
        try:
            return [self._run(*piece)[0] for piece in pieces][-1]
        except BaseException as error:
            self.result = narrow
            if not isinstance(error, TypeError):  # as in `Job.run`
                raise
        return None

    def begin_epoch(self) -> None:
        state, params = next_epoch(self.result.state, self.result.params, self.earlier)
        self.result, self.pieces = self.result._replace(params=params, state=state), None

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
            self._run(self.job, self.latest, 0, final=True)
        params, state, _, _, skipped, _, _ = self.result
        ends = jax.tree.map(lambda *parts: np.concatenate(parts), self.first[:2], self.latest[:2])
        program = functools.partial(
            _diagnose,
            rows=self.sample.rows() if self.samples else None,
            earlier=self.earlier,
            skipped=int(skipped),
            is_whole=self.sample.stride == 1,
        )
        status = self.job.run_in_precision_of(program, params, state, (*ends, None)).status
        return self.result._replace(status=status)


@functools.partial(jax.jit, static_argnames=("loop", "is_whole"))
def _diagnose(
    loop: Loop,
    options: Options | None,
    packed: Packed,
    params: PyTree,
    state: PyTree,
    ends: Any,
    probed: None,
    *,
    rows: Any,
    earlier: PyTree,
    skipped: int,
    is_whole: bool,
) -> tuple[FitResult, Doubts]:
    """The status of a whole stream, from its first and last pieces and a sample of its `rows`."""
    data = rows and Batch(loop.model, with_float_inputs(loop.model, params, rows[0]), *rows[1:])
    status = status_of(params, state, earlier, data, skipped, is_whole)
    return judged(loop, FitResult(params, state, None, None, skipped, None, status), ends, probed)
