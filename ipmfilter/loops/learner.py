"""What the compiled loop asks of an optimizer."""

from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from ipmfilter.model.layout import PyTree
from ipmfilter.model.linearise import Batch


class Report(NamedTuple):
    predictions: Array  # (steps, rows a step, outputs a row)
    log_evidence: Array
    skipped: Array


class Learner(Protocol):
    #: Rows a step, and the number that a segment's steps must be a multiple of.
    step_rows: int
    step_multiple: int
    carry: Any

    def segment(self, carry: Any, rows: Batch) -> tuple[Any, Report]:
        """Learns from consecutive steps' rows, padded at the end."""

    def next_epoch(self, carry: Any) -> Any: ...

    def finish(self, carry: Any, final: Array | bool) -> Any: ...

    def view(self, carry: Any) -> tuple[PyTree, PyTree]:
        """The parameters and the optimizer's state."""


def grouped(tree: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), tree)
