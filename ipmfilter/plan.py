"""What follows from the options and the model's structure, worked out while tracing."""

import dataclasses
from typing import Any, Literal

import jax

from ipmfilter.model.affinity import Affinity
from ipmfilter.model.layout import Layout
from ipmfilter.model.linearise import Problem
from ipmfilter.options import Options

_MOST_LEAVES_PROBED = 32
_NETWORK_PARAMETERS = 40


@dataclasses.dataclass(frozen=True)
class Plan:
    """Static, so it selects the compiled program.

    Attributes:
        guarded: the model is affine only as seen from its start; see `model.affinity`.
        exact: the model is affine, the likelihood Gaussian, and V full. The belief then holds
            all that the rows say, however they are grouped.
        network: a nonlinear model with a weight matrix or many parameters. Nobody reads those
            one by one, or expects them to converge.
        safeguards: a row that a plain step would overshoot is expanded at its own mode.
        noise: "pooled" weighs all rows alike and scales V afterwards, which needs an exact
            belief. "running" weighs each row by the estimate so far.
        prior: "diffuse" is none at all. The last two are defaults scaled from the data.
        revisits: rows may have been seen in an earlier epoch.
        calibrated: the caller knows that a default prior has stopped following the rows.
        defers: the caller holds V open over a run of steps, and reviews it afterwards.
    """

    affine: bool
    guarded: bool
    exact: bool
    network: bool
    iterations: int
    safeguards: bool
    noise: Literal["given", "pooled", "running", "none"]
    prior: Literal["given", "diffuse", "by_feature", "by_leaf"]
    linear_leaves: tuple[bool, ...]
    sizes: tuple[int, ...]
    row_shape: tuple[int, ...]
    revisits: bool = True
    calibrated: bool = False
    defers: bool = False

    @property
    def linearises_at_zero(self) -> bool:
        """An affine model's targets keep their digits there, however wild the mean gets."""
        return self.exact or self.prior in ("diffuse", "by_feature")


def is_network(layout: Layout) -> bool:
    has_matrix = any(sum(n > 1 for n in leaf.shape) > 1 for leaf in jax.tree.leaves(layout.mean))
    return has_matrix or layout.size > _NETWORK_PARAMETERS


def make_plan(options: Options, form: Any, problem: Problem, layout: Layout) -> Plan:
    predict, leaves = problem.predict, range(len(layout.sizes))
    affinity = None if predict is None else Affinity(predict, layout)
    affine = options.needs_affine if affinity is None else affinity.holds()
    if options.needs_affine and not affine:
        raise ValueError(
            f"{options.name}() needs a model that is affine in its trainable parameters, and this "
            "one curves or steps with them. Use ekf(), or freeze the other leaves with `trainable`."
        )
    exact = options.is_gaussian and form.exact and affine

    prior: Any = "given" if options.has_prior else "by_feature" if affine else "by_leaf"
    # Softmax never determines its parameters, and many classes are nearly always separable.
    if prior == "by_feature" and form.exact and not options.likelihood.has_classes:
        prior = "diffuse"
    linear = (False,) * len(leaves)
    if prior == "by_leaf" and affinity and len(leaves) <= _MOST_LEAVES_PROBED:
        linear = tuple(affinity.holds([leaf]) for leaf in leaves)

    noise: Any = "given" if options.is_gaussian else "none"
    if options.learns_noise:
        noise = "pooled" if exact else "running"
    one_step = predict is None or prior == "diffuse" or (options.is_gaussian and affine)
    return Plan(
        affine=affine,
        guarded=affine and affinity is not None and not affinity.holds(guards=False),
        exact=exact,
        network=not affine and (is_network(layout) or not predict),
        iterations=1 if one_step else options.iterations or options.default_iterations,
        safeguards=not options.is_gaussian
        and (prior == "diffuse" or (form.learns and options.iterations is None)),
        noise=noise,
        prior=prior,
        linear_leaves=linear,
        sizes=layout.sizes,
        row_shape=problem.row_shape,
    )
