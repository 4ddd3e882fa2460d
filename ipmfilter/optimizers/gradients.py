"""A filter for loops that pass nothing but gradients."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter.control import divide, root_or_zero, saturating_add, squared_norm
from ipmfilter.covariance.diagonal import diagonal
from ipmfilter.covariance.form import Covariance, checked_covariance, times
from ipmfilter.covariance.full import full
from ipmfilter.kernels.observations import Observations
from ipmfilter.model.layout import Layout, PyTree, is_placeholder, trainable_part
from ipmfilter.optimizers.calls import passes_model, refuse_unread

_FULL_UP_TO = 1024
_MOMENTUM = 0.9
_MEMORY = 100  # steps, of the running sizes
# How fast the step length follows the gradients' agreement; faster until they start to shrink.
_ADAPTATION, _HASTE = 0.02, 0.2
# In units of ‖θ₀‖, and of that plus the distance travelled.
_FIRST_STEP, _LONGEST_STEP = 0.05, 0.3
# A gradient that grows this much within the first steps shows that they were far too long.
_OVERSHOOT, _FIRST_STEPS = 20.0, 8


class GradientFilterState(NamedTuple):
    covariance: Any
    momentum: Array  # of the scaled gradients ĝ
    travelled: Array  # the sum of all steps
    start_size: Array  # ‖θ₀‖
    length: Array  # of a step, before momentum averages it
    gradient_size: Array  # the running root mean square of ‖g‖
    peak_size: Array  # its largest value
    direction_size: Array  # the running root mean square of ‖Vĝ‖
    reversals: Array  # gradients that opposed the momentum
    steps: Array
    skipped: Array


def gradient_filter(
    *, covariance: Covariance | None = None
) -> optax.GradientTransformationExtraArgs:
    """A stand-in for `optax.adam` that needs no learning rate. Its V is no posterior.

        ĝ = g / rms‖g‖        V⁻¹ += ĝ ĝᵀ        θ -= r V m / rms‖Vĝ‖

    Here m is a running mean of ĝ. The length r grows while gradients agree with m and shrinks
    when they do not. No step is longer than a falling share of the distance travelled.
    A gradient that is not finite is skipped, and counted in `state.skipped`.

    Args:
        covariance: by default `full()` up to 1,024 parameters, and `diagonal()` beyond.
            The diagonal form steps with √V.

    Example:
        >>> import ipmfilter
        >>> x = jnp.linspace(-1, 1, 64)
        >>> fitted = ipmfilter.fit(gradient_filter(), jnp.dot, 0.0, x, 5000 * x, epochs=100)
        >>> print(f"{fitted.params:.0f}")
        5000
    """
    checked_covariance(covariance, full())

    def init(params: PyTree) -> GradientFilterState:
        if is_placeholder(params):
            return GradientFilterState._make(0 for _ in GradientFilterState._fields)
        layout = Layout(params, trainable_part(params))
        chosen = covariance or (full() if layout.size <= _FULL_UP_TO else diagonal())
        flat = layout.current()
        size = _norm(flat)
        size = jnp.where(size > 0, size, 1)
        return GradientFilterState(
            covariance=chosen.identity(layout.sizes, layout.dtype),
            momentum=jnp.zeros_like(flat),
            travelled=jnp.zeros_like(flat),
            start_size=size,
            length=_FIRST_STEP * size,
            gradient_size=jnp.zeros_like(size),
            peak_size=jnp.zeros_like(size),
            direction_size=jnp.zeros_like(size),
            reversals=jnp.int32(0),
            steps=jnp.int32(0),
            skipped=jnp.int32(0),
        )

    def update(
        updates: PyTree, state: GradientFilterState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GradientFilterState]:
        if updates is None or passes_model(extra):
            raise ValueError("gradient_filter() takes gradients. To pass a model, use ekf().")
        refuse_unread("gradient_filter", extra)
        layout = Layout(updates, trainable_part(updates))
        step, state = _step(layout.current().astype(state.momentum.dtype), state)
        return layout.updates(step.astype(layout.dtype)), state

    return optax.GradientTransformationExtraArgs(init, update)


def _norm(vector: Array) -> Array:
    return root_or_zero(squared_norm(vector))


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
    size = largest * _norm(divide(gradient, largest))
    broken = ~jnp.isfinite(size)
    growth = divide(size, state.gradient_size)
    overshot = ~broken & (state.steps < _FIRST_STEPS) & (growth > _OVERSHOOT)

    ignored = broken | overshot | (size == 0)
    step, new = _advance(jnp.where(ignored, 0, gradient), jnp.where(ignored, 0, size), state)
    step = jnp.where(overshot, -state.travelled, jnp.where(ignored, 0, step))
    shrink = jnp.where(overshot, divide(jnp.ones_like(growth), growth), 1)
    new = new._replace(
        **{
            name: jnp.where(ignored, getattr(state, name), getattr(new, name))
            for name in _SMALL_FIELDS
        }
    )
    return step, new._replace(
        travelled=state.travelled + step,
        start_size=state.start_size * shrink,
        length=new.length * shrink,
        steps=saturating_add(state.steps, (~broken & (size > 0)).astype(jnp.int32)),
        skipped=saturating_add(state.skipped, broken.astype(jnp.int32)),
    )


# A zero gradient leaves V as it is, so only these need restoring.
_SMALL_FIELDS = "momentum", "length", "gradient_size", "peak_size", "direction_size"


def _advance(
    gradient: Array, size: Array, state: GradientFilterState
) -> tuple[Array, GradientFilterState]:
    gradient_size = _running_rms(state.gradient_size, size, state.steps)
    scaled, one = divide(gradient, gradient_size), jnp.ones((1, 1), size.dtype)
    form = state.covariance.condition(Observations(scaled[None, None], one, one))[0]
    # Blind to correlations, a diagonal V itself would overcorrect.
    precondition = (
        functools.partial(times, form) if getattr(form, "correlates", True) else form.colour
    )
    direction, before = precondition(jnp.stack([scaled, state.momentum]))
    direction_size = _running_rms(state.direction_size, _norm(direction), state.steps)

    agreement = divide(
        scaled @ before, root_or_zero((scaled @ direction) * (state.momentum @ before))
    )
    peak_size = jnp.maximum(state.peak_size, gradient_size)
    unsolved = divide(gradient_size, peak_size)
    length = state.length * jnp.exp((_ADAPTATION + _HASTE * unsolved**8) * agreement)
    step = -length * divide(_MOMENTUM * before + (1 - _MOMENTUM) * direction, direction_size)

    reversals = saturating_add(state.reversals, (scaled @ state.momentum < 0).astype(jnp.int32))
    reach = state.start_size + _norm(state.travelled)
    longest = _LONGEST_STEP * reach * root_or_zero(unsolved / (reversals + 1).astype(size.dtype))
    cut = jnp.clip(divide(longest, _norm(step), 1), 1e-10, 1)
    return step * cut, state._replace(
        covariance=form,
        momentum=_MOMENTUM * state.momentum + (1 - _MOMENTUM) * scaled,
        length=length * cut**0.1,
        gradient_size=gradient_size,
        peak_size=peak_size,
        direction_size=direction_size,
        reversals=reversals,
    )
