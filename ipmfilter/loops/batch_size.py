"""What `batch_size="auto"` means. Large batches are cheap, but each is linearised only once."""

import math
from typing import Any

import jax

from ipmfilter.backend import is_cpu
from ipmfilter.loops.job import Job
from ipmfilter.model.layout import PyTree
from ipmfilter.parts.initial import blank_state
from ipmfilter.state import filter_states

_MODEST, _LARGE = 32, 2048  # rows
_STEPS_A_PASS, _STEPS_IN_ALL = 8, 64  # with fewer, a network learns less from each pass


def automatic_batch_size(job: Job, params: PyTree, y: Any) -> int:
    loop, options = job.loop, job.options
    rows, outputs = loop.draws or len(y), math.prod(y.shape[1:])
    most = max(1, rows // _STEPS_A_PASS)
    modest = min(_MODEST, most)
    blank = blank_state(options, params) if options else jax.eval_shape(loop.optimizer.init, params)
    for state in filter_states(blank)[:1]:
        if state.dynamics.forgetting is not None or state.dynamics.process_var is not None:
            return 1  # a moving model is followed best row by row
        if state.covariance.exact and state.covariance.learns:
            dimension = state.prior.unit.size
            large = min(most, rows * loop.epochs // _STEPS_IN_ALL, max(dimension, _LARGE))
            # A CPU gains nothing until a batch outweighs the factorisation that ends it.
            if large * outputs >= dimension or not is_cpu():
                return max(modest, large)
    return modest
