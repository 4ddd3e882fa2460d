"""What a filter carries from step to step. Plain named tuples of arrays, for any checkpointer."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.control import MaybeNone
from ipmfilter.frames import merged_schema
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Packed

if TYPE_CHECKING:
    from ipmfilter.parts.dynamics import Dynamics
    from ipmfilter.parts.epochs import Epoch
    from ipmfilter.parts.first_batch import FirstBatch
    from ipmfilter.parts.noise import Noise
    from ipmfilter.parts.penalty import Held
    from ipmfilter.parts.prior import Prior
    from ipmfilter.parts.robustness import Robustness

#: Raise it with any change to the fields below or to their meaning, and extend `migrate`.
FORMAT = 2


class FilterState(NamedTuple):
    """The state of `ipm`, `kalman` and `ekf`. Read θ and V from it with `posterior`.

    Attributes:
        format: the number of this layout. `migrate` opens the earlier ones.
        mean: θ, like the parameters, in at least float32, with None for frozen leaves.
        covariance: V, in units of `prior.unit`.
        steps: calls of `update`.
        rows: rows passed.
        observations: targets learned from.
        skipped: rows left out because something in them was not finite, or not a valid target.
        outliers: observations left out by `outlier_threshold`.
        restarts: how often a run of outliers was taken for a lasting change.
        last_log_evidence: the latest step's share of the log evidence.
    """

    format: Array
    mean: PyTree
    covariance: Any
    likelihood: Packed
    prior: "Prior"
    held: "Held | MaybeNone"
    noise: "Noise"
    dynamics: "Dynamics"
    robustness: "Robustness | MaybeNone"
    epoch: "Epoch"
    first_batch: "FirstBatch | MaybeNone"
    information: Array | None  # see `parts.start`
    opposed: Array | None  # see `parts.separation`
    sent: Array | None  # (d,): what the last `updates` make of the parameters, rounding included
    loss_range: Array  # see `parts.loss`
    schema: Array  # see `frames.schema_of`
    steps: Array
    rows: Array
    observations: Array
    skipped: Array
    outliers: Array
    restarts: Array
    status: Array  # the flags of a batch solution, until other rows come
    last_log_evidence: Array
    digits: Array | None = None  # see `digits`
    predictions: Array | MaybeNone = None  # room that `fit` lends to a wrapped filter for one step


def _is_filter(node: Any) -> bool:
    return isinstance(node, FilterState)


def filter_states(state: PyTree) -> list[FilterState]:
    """The filters' states inside chains and wrappers."""
    return [node for node in jax.tree.leaves(state, is_leaf=_is_filter) if _is_filter(node)]


def only_filter_state(state: PyTree) -> FilterState:
    found = filter_states(state)
    if len(found) != 1:
        raise ValueError(
            f"`state` must hold the state of exactly one ipm, kalman or ekf; found {len(found)}. "
            "Other optimizers have no posterior. With several filters, pass one's own state."
        )
    return found[0]


def unboxed(tree: PyTree) -> PyTree:
    """Flax NNX keeps each array of a state, and each parameter, in a variable."""
    boxes = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    is_box = lambda node: isinstance(node, boxes)
    return jax.tree.map(lambda n: jax.tree.leaves(n)[0] if is_box(n) else n, tree, is_leaf=is_box)


def with_schema(state: PyTree, schema: Any) -> PyTree:
    remember = lambda own: own._replace(schema=jnp.asarray(merged_schema(own.schema, schema)))
    return map_filter_states(remember, state)


def flat_filter_state(state: PyTree, params: PyTree) -> FilterState:
    """The one filter's state, with θ flat as the step and its parts take it."""
    found = only_filter_state(state)
    return found._replace(mean=Layout(params, found.mean).current())


def map_filter_states(function: Callable[[FilterState], FilterState], state: PyTree) -> PyTree:
    return jax.tree.map(lambda n: function(n) if _is_filter(n) else n, state, is_leaf=_is_filter)
