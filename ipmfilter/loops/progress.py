"""`fit` under a progress bar: the same rows, fed in pieces."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from ipmfilter.loops.feeding import Feeder
from ipmfilter.loops.job import Job
from ipmfilter.loops.scan import FitResult, visiting_order
from ipmfilter.model.layout import PyTree
from ipmfilter.model.linearise import Batch
from ipmfilter.state import filter_states

_PROGRESS_PIECES = 100


def fit_with_progress(
    job: Job, params: PyTree, state: PyTree, data: Batch, key: Array | None
) -> FitResult:
    loop, feeder = job.loop, Feeder(job.with_loop(epochs=1, draws=None), params, state)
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
                feeder.begin_epoch()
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
    sample = first_epoch[-1][1].predictions
    predictions = np.full((visits, *sample.shape[1:]), np.nan, sample.dtype)
    for places, own in first_epoch:
        predictions[places] = own.predictions
    return result._replace(
        predictions=predictions if predictions.dtype == np.float64 else jnp.asarray(predictions),
        log_evidence=sum(own.log_evidence for _, own in first_epoch),
        skipped=sum(own.skipped for _, own in first_epoch),
        history=jax.tree.map(lambda *parts: jnp.concatenate(parts), *histories),
    )
