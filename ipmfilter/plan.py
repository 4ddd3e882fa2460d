"""The choices that follow from the options and the model's structure, made while tracing."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from ipmfilter.covariance.full import Full
from ipmfilter.layout import Layout, PyTree
from ipmfilter.linearise import Problem
from ipmfilter.options import Options
from ipmfilter.state import FilterState

_MOST_LEAVES_PROBED = 32
_IPM_ITERATIONS = 100
_RESCUE_ITERATIONS = 20


@dataclasses.dataclass(frozen=True)
class Plan:
    """Static, so it selects the compiled program.

    Attributes:
        exact: the model is affine, the likelihood Gaussian, and V full.
        rescues: the iterations run only when the plain step would overshoot.
        noise: "pooled" weighs all rows alike and scales V afterwards, which is exact for
            least squares. "running" weighs each row by the estimate so far.
        prior: how a default prior finds its scale.
        determined: one iterated batch pins down all parameters, as in a curve fit.
        relaxes: the stand-in for no prior is loosened once data holds the parameters.
        anchors: a generalised linear model, whose later epochs may be Newton steps.
        revisits: rows may have been seen in an earlier epoch.
    """

    exact: bool
    iterations: int
    rescues: bool
    noise: Literal["given", "pooled", "running", "none"]
    prior: Literal["given", "by_feature", "by_leaf"]
    linear_leaves: tuple[bool, ...]
    sizes: tuple[int, ...]
    row_shape: tuple[int, ...]
    determined: bool
    relaxes: bool
    anchors: bool
    revisits: bool = True


def make_plan(options: Options, state: FilterState, problem: Problem, layout: Layout) -> Plan:
    predict, leaves = problem.predict, range(len(layout.sizes))

    @functools.cache
    def affine() -> bool:
        if predict is None:
            return options.name == "kalman"
        return _is_affine(predict, layout, leaves)

    if options.name == "kalman" and not affine():
        raise ValueError(
            "kalman() needs a model that is affine in its trainable parameters, and this one's "
            "derivative depends on them. Use ekf(), or freeze the other leaves with `trainable`."
        )
    if predict is None or (options.is_gaussian and affine()):
        iterations = 1
    elif options.name == "ipm":
        iterations = options.iterations or _IPM_ITERATIONS
    else:
        iterations = options.iterations or (1 if options.is_gaussian else _RESCUE_ITERATIONS)
    rescues = options.name == "ekf" and options.iterations is None and not options.is_gaussian
    exact = options.is_gaussian and isinstance(state.covariance, Full) and affine()

    noise: Any = "given" if options.is_gaussian else "none"
    if options.learns_noise:
        noise = "pooled" if exact and state.noise.feeds is not None else "running"
    prior: Any = "given" if options.has_prior else "by_feature" if affine() else "by_leaf"
    linear = (False,) * len(leaves)
    if prior == "by_leaf" and predict and len(leaves) <= _MOST_LEAVES_PROBED:
        linear = tuple(_is_affine(predict, layout, [leaf]) for leaf in leaves)
    determined = options.is_gaussian and iterations >= 10 and problem.data.target.size > layout.size
    static = options.is_static and options.penalty is None
    return Plan(
        exact=exact,
        iterations=iterations,
        rescues=rescues,
        noise=noise,
        prior=prior,
        linear_leaves=linear,
        sizes=layout.sizes,
        row_shape=problem.row_shape,
        determined=determined,
        relaxes=exact and prior == "by_feature" and static and layout.dtype == jnp.float64,
        anchors=state.epoch.anchor is not None and rescues and affine(),
    )


def _is_affine(predict: Callable[[PyTree], Any], layout: Layout, chosen: Sequence[int]) -> bool:
    """Whether the model is affine in the chosen leaves together.

    Nothing is computed: `vmap` tells from the trace whether a derivative depends on its point.
    """
    leaves, structure = jax.tree.flatten(layout.mean)

    def at(moving: dict[int, Array]) -> Array:
        mean = jax.tree.unflatten(
            structure, [moving.get(index, leaf) for index, leaf in enumerate(leaves)]
        )
        return jnp.asarray(predict(layout.params_from(mean)), layout.dtype)

    def slopes(moving: dict[int, Array]) -> dict[int, Array]:
        value, pullback = jax.vjp(at, moving)
        return pullback(jnp.ones(value.shape, value.dtype))[0]

    points = {i: jax.ShapeDtypeStruct((1, *leaves[i].shape), layout.dtype) for i in chosen}
    try:
        jax.eval_shape(jax.vmap(slopes, out_axes=None), points)
    except ValueError:
        return False
    return True
