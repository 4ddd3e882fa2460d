"""The state before any row, and the check that a later one came from the same options."""

from typing import Any

import jax
import jax.numpy as jnp

from ipmfilter.frames import no_schema
from ipmfilter.model.layout import Layout, PyTree, trainable_part
from ipmfilter.options import Options
from ipmfilter.parts import dynamics, epochs, first_batch, noise, penalty, prior, robustness, start
from ipmfilter.state import FORMAT, FilterState


def initial_state(options: Options, params: PyTree) -> FilterState:
    flags, structure = options.trainable
    layout = Layout(
        params, jax.tree.map(jnp.copy, trainable_part(params, structure.unflatten(flags)))
    )
    own = prior.initial_prior(options, layout)
    form = prior.initial_form(options, own, layout.sizes)
    held = penalty.initial_held(options, own, form)
    may_be_glm = form.exact and options.is_static and not options.is_gaussian
    may_separate = may_be_glm and not options.has_prior and options.penalty is None
    counters = "steps rows observations skipped outliers restarts status"
    state = FilterState(
        format=jnp.int32(FORMAT),
        mean=layout.current(),
        covariance=form,
        likelihood=jax.tree.map(jnp.array, options.packed),
        prior=own,
        held=held,
        noise=noise.initial_noise(options, layout, form.exact),
        dynamics=dynamics.initial_dynamics(options, layout),
        robustness=robustness.initial_robustness(options, form, own.unit),
        epoch=epochs.first_epoch(layout.current(), may_be_glm),
        first_batch=None,
        information=start.initial_information(options, own, form, held),
        opposed=jnp.zeros((3, layout.size), bool) if may_separate else None,
        sent=jnp.copy(own.origin) if prior.may_be_diffuse(own, form) else None,
        loss_range=jnp.zeros(3, layout.dtype),
        schema=jnp.asarray(no_schema()),
        last_log_evidence=jnp.zeros((), layout.dtype),
        **{name: jnp.zeros((), jnp.int32) for name in counters.split()},
    )
    return state._replace(
        mean=layout.mean, first_batch=first_batch.initial_first_batch(options, state)
    )


#: The state before any row, as shapes.
blank_state = jax.jit(initial_state).eval_shape


def require_filter_state(state: Any) -> None:
    if not isinstance(state, FilterState):
        raise TypeError(
            f"`state` must come from this optimizer; got a {type(state).__name__}. To open a "
            "checkpoint, of this version or an earlier one, use migrate(saved, optimizer, params)."
        )


def _traces_of_options(state: FilterState) -> dict[str, Any]:
    """What each option does to the structure of a state."""
    shapes = lambda part: jax.tree.map(lambda leaf: leaf.shape, part)
    return {
        "trainable": jax.tree.structure(state.mean),
        "likelihood": type(state.likelihood.unpack()).__qualname__,
        "noise_var": state.noise.totals is None,
        "prior_cov": state.prior.dense is None,
        "prior_var": state.prior.calibration is None,
        "covariance": (type(state.covariance), shapes(state.covariance)),
        "forgetting": state.dynamics.forgetting is None,
        "process_var": state.dynamics.process_var is None,
        "outlier_threshold": state.robustness is None,
        "penalty": shapes(state.held),
    }


def resumed_state(options: Options, state: FilterState, layout: Layout) -> FilterState:
    """Takes the optimizer's current numbers, which may be scheduled. Refuses other options."""
    wanted = _traces_of_options(blank_state(options, layout.params))
    for name, found in _traces_of_options(state).items():
        if found != wanted[name]:
            raise ValueError(
                f"The state was made with another `{name}` than this {options.name}() has. Resume "
                "with the same options, or start from `init`. An option's number may change, so "
                "forgetting=1 or process_var=0 leaves room to turn those on later."
            )
    own = dynamics.initial_dynamics(options, layout)
    own = state.dynamics._replace(process_var=own.process_var, forgetting=own.forgetting)
    return state._replace(dynamics=own, likelihood=jax.tree.map(jnp.array, options.packed))


def before_any_row(options: Options, state: FilterState, sizes: tuple[int, ...]) -> FilterState:
    """An exact filter taken back to its prior, for `first_rows` to replay them."""
    own = state.prior._replace(faded=jnp.ones_like(state.prior.faded))
    form = prior.initial_form(options, own, sizes)
    zeros = lambda tree: jax.tree.map(jnp.zeros_like, tree)
    return state._replace(
        mean=own.origin,
        covariance=form,
        prior=own,
        held=penalty.initial_held(options, own, form),
        noise=state.noise._replace(
            totals=zeros(state.noise.totals), remainder=zeros(state.noise.remainder)
        ),
        dynamics=dynamics.Dynamics(*state.dynamics[:2], *zeros(state.dynamics[2:])),
        robustness=robustness.Robustness(zeros(state.robustness.run), None),
        rows=zeros(state.rows),
        observations=zeros(state.rows),
        last_log_evidence=zeros(state.last_log_evidence),
    )
