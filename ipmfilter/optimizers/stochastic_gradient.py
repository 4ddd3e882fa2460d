"""The papers' stochastic gradient step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter.checks import require
from ipmfilter.control import saturating_add
from ipmfilter.model.layout import Layout, PyTree, is_placeholder, trainable_part
from ipmfilter.model.likelihoods import Gaussian
from ipmfilter.model.rows import screened_rows
from ipmfilter.optimizers.calls import passes_model, read_call, refuse_unread


class SgdState(NamedTuple):
    steps: Array
    skipped: Array


def sgd(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """θ += γ h e, averaged over a batch: a filter whose covariance γ is tuned by hand.

    With `value=loss`, h e is -∇loss / 2, as for the other filters. Gradients that come alone
    are followed as they are, like `optax.sgd`.

    Args:
        learning_rate: γ, a number or an optax schedule.

    Example:
        >>> opt, params = sgd(0.25), jnp.zeros(2)
        >>> model = lambda p: p @ jnp.array([1.0, 2.0])
        >>> opt.update(None, opt.init(params), params, predict_fn=model, target=1.0)[0]
        Array([0.25, 0.5 ], dtype=float32)
    """
    if not callable(learning_rate):
        require("learning_rate", learning_rate, lambda v: v >= 0, "a schedule, or not negative")

    def init(params: PyTree) -> SgdState:
        if not is_placeholder(params):
            trainable_part(params)
        return SgdState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def update(
        updates: PyTree, state: SgdState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, SgdState]:
        refuse_unread("sgd", extra)
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        if passes_model(extra) or updates is None:
            if params is None:
                raise ValueError("sgd() needs gradients, or `params` with predict_fn= and target=.")
            direction, skipped = _from_model(updates, params, extra)
        else:
            finite = jax.tree.reduce(
                jnp.logical_and,
                jax.tree.map(lambda g: jnp.isfinite(g).all(), updates),
                jnp.bool_(True),
            )
            factor = -1.0 if extra.get("value") is None else -0.5
            direction = jax.tree.map(lambda g: jnp.where(finite, factor * g, 0), updates)
            skipped = (~finite).astype(jnp.int32)
        updates = jax.tree.map(lambda leaf: (rate * leaf).astype(leaf.dtype), direction)
        return updates, SgdState(
            saturating_add(state.steps, 1), saturating_add(state.skipped, skipped)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _from_model(grads: PyTree, params: PyTree, extra: dict[str, Any]) -> tuple[PyTree, Array]:
    layout = Layout(params, trainable_part(params))
    problem = read_call("sgd", grads, layout, extra, Gaussian())
    rows, broken = screened_rows(Gaussian(), problem.linearise(layout.current()), problem.data)
    errors = rows.weight * (rows.target - rows.outputs[..., 0])
    total = jnp.sum(errors[..., None] * rows.jacobian[:, :, 0], axis=(0, 1))
    observed = ~jnp.isnan(problem.data.target) & (~broken & (rows.elapsed > 0))[:, None]
    count = jnp.maximum(jnp.sum(jnp.any(observed, axis=1)), 1).astype(layout.dtype)
    return layout.updates(total / count), jnp.sum(broken, dtype=jnp.int32)
