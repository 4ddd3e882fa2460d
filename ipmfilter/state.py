"""What a filter carries from step to step. Plain named tuples of arrays, for any checkpointer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from ipmfilter.covariance.full import Full
from ipmfilter.layout import PyTree
from ipmfilter.likelihoods import Likelihood


class Prior(NamedTuple):
    """The prior, and the units in which the covariance form measures the parameters."""

    origin: Array  # (d,): θ₀
    unit: Array  # (d,): V = diag(unit) form diag(unit); zero until a feature is first seen
    precision: Array  # (d,): the prior's precision, in those units
    held: Array  # (d,): how much of it the form holds, before `faded`
    faded: Array  # what forgetting has left of the prior
    dense: Full | None  # `prior_cov`
    calibration: "Calibration | None"


class Calibration(NamedTuple):
    """What a default prior is scaled from."""

    magnitude: Array  # (d,): the typical size of each parameter's leaf at the start
    reach: Array  # (d,): the largest |h| of the first rows
    scale: Array  # the size of their targets
    rows: Array  # how many rows these cover
    slack: Array  # epochs aim at this many times the likeliest prior variance; 0 leaves it


class Noise(NamedTuple):
    """λ, and the sums that it is learned from: one slot an output."""

    variance: Array  # what rows are weighted by; zero until known
    totals: Array | None  # (2, slots): squared errors and degrees of freedom
    remainder: Array | None  # what rounding dropped from the totals
    feeds: Array | None  # (slots, d): which outputs each parameter has moved


class Surrogate(NamedTuple):
    """The quadratic that stands for the penalty inside the filter."""

    curvature: Array  # (d,) or (d, d)
    slope: Array  # (d,), at the prior's origin


class Epoch(NamedTuple):
    """Where a run of several passes stands."""

    number: Array
    start: Array  # `rows` when this pass began
    end: Array  # rows before this count were seen in an earlier pass
    share: Array  # the weight of such a row
    anchor: "Anchor | None"


class Anchor(NamedTuple):
    """Where a pass of a generalised linear model may expand the likelihood of all its rows."""

    point: Array  # (d,): θ when this pass began
    doubt: Array  # (2,): this pass's sum of hᵀVh, and its terms; zero unless the model is affine
    is_used: Array


class FilterState(NamedTuple):
    """The state of `ipm`, `kalman` and `ekf`. Read θ and V from it with `posterior`.

    Attributes:
        mean: θ, like the parameters, in at least float32, with None for frozen leaves.
        covariance: V, in units of `prior.unit`.
        steps: calls of `update`.
        rows: rows passed.
        skipped: rows left out because something in them was not finite, or not a valid target.
        outliers: observations left out by `outlier_threshold`.
        last_log_evidence: the latest step's share of the log evidence.
    """

    mean: PyTree
    covariance: Any
    prior: Prior
    noise: Noise
    likelihood: Likelihood
    energy: Array | None  # (d,): the diagonal of the information that forgetting has left
    surrogate: Surrogate | None
    steps: Array
    rows: Array
    skipped: Array
    outliers: Array
    support: Array  # observations accepted less those rejected, under `outlier_threshold`
    epoch: Epoch
    last_log_evidence: Array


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


def map_filter_states(function: Callable[[FilterState], FilterState], state: PyTree) -> PyTree:
    return jax.tree.map(lambda n: function(n) if _is_filter(n) else n, state, is_leaf=_is_filter)
