"""A filter for loops that pass nothing but gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter.control import divide, root_or_zero, saturating_add, squared_norm
from ipmfilter.covariance.diagonal import diagonal
from ipmfilter.covariance.form import Covariance, checked_covariance, times
from ipmfilter.covariance.full import full
from ipmfilter.covariance.rows import Rows
from ipmfilter.layout import Layout, PyTree, trainable_part

_FULL_UP_TO = 1024
_MOMENTUM = 0.9
_MEMORY = 100
_INFORMATION = 1.0
_ADAPTATION = 0.3
_FIRST_STEP = 0.01
_LONGEST_STEP = 0.3


class GradientFilterState(NamedTuple):
    covariance: Any
    momentum: Array  # of the scaled gradients
    travelled: Array  # the sum of all steps
    start_size: Array  # ‖θ₀‖
    gradient_size: Array  # running root mean square of ‖g‖
    direction_size: Array  # and of ‖Vĝ‖
    length: Array  # of a step
    steps: Array
    skipped: Array


def gradient_filter(
    *, covariance: Covariance | None = None
) -> optax.GradientTransformationExtraArgs:
    """DOC"""

    def init(params: PyTree) -> GradientFilterState:
        layout = Layout(params, trainable_part(params))
        default = full() if layout.size <= _FULL_UP_TO else diagonal()
        form = checked_covariance(covariance, default).identity(layout.sizes, layout.dtype)
        flat = layout.current()
        size = root_or_zero(squared_norm(flat))
        size = jnp.where(size > 0, size, 1)
        vectors = (jnp.zeros_like(flat) for _ in range(2))
        sizes = (jnp.zeros_like(size) for _ in range(2))
        counters = (jnp.zeros((), jnp.int32) for _ in range(2))
        return GradientFilterState(form, *vectors, size, *sizes, _FIRST_STEP * size, *counters)

    def update(
        updates: PyTree, state: GradientFilterState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GradientFilterState]:
        if updates is None or extra.get("predict_fn") is not None:
            raise ValueError("gradient_filter() takes gradients. To pass a model, use ekf().")
        layout = Layout(updates, trainable_part(updates))
        step, state = _step(layout.current(), state)
        return layout.updates(step), state

    return optax.GradientTransformationExtraArgs(init, update)


def _running_rms(old: Array, new: Array, steps: Array) -> Array:
    rate = 1 / jnp.minimum(steps + 1, _MEMORY).astype(old.dtype)
    larger = jnp.maximum(old, new)  # squares of gradients can leave float32's range
    return larger * root_or_zero(
        (1 - rate) * divide(old, larger) ** 2 + rate * divide(new, larger) ** 2
    )


@jax.jit
@jax.default_matmul_precision("highest")
def _step(gradient: Array, state: GradientFilterState) -> tuple[Array, GradientFilterState]:
    largest = jnp.max(jnp.abs(gradient))
    finite = jnp.isfinite(largest)
    gradient, largest = jnp.where(finite, gradient, 0), jnp.where(finite, largest, 0)
    size = largest * root_or_zero(squared_norm(divide(gradient, largest)))
    gradient_size = _running_rms(state.gradient_size, size, state.steps)
    scaled = divide(gradient, gradient_size)

    one = jnp.ones((1, 1), gradient.dtype)
    form, gain, seen = state.covariance.absorb(Rows(scaled[None, None], one, _INFORMATION * one))
    direction = gain / _INFORMATION
    direction_size = _running_rms(
        state.direction_size, root_or_zero(squared_norm(direction)), state.steps
    )
    before = times(form, state.momentum)
    agreement = divide(
        scaled @ before, root_or_zero((scaled @ direction) * (state.momentum @ before))
    )
    reach = state.start_size + root_or_zero(squared_norm(state.travelled))
    length = jnp.minimum(state.length * jnp.exp(_ADAPTATION * agreement), _LONGEST_STEP * reach)
    step = -length * divide(_MOMENTUM * before + (1 - _MOMENTUM) * direction, direction_size)

    momentum = _MOMENTUM * state.momentum + (1 - _MOMENTUM) * scaled
    new = GradientFilterState(
        form,
        momentum,
        state.travelled + step,
        state.start_size,
        gradient_size,
        direction_size,
        length,
        saturating_add(state.steps, 1),
        saturating_add(state.skipped, (~finite).astype(jnp.int32)),
    )
    return jnp.where(finite, step, 0), new
