"""The state before any row."""

import jax
import jax.numpy as jnp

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
        last_log_evidence=jnp.zeros((), layout.dtype),
        **{name: jnp.zeros((), jnp.int32) for name in counters.split()},
    )
    return state._replace(
        mean=layout.mean, first_batch=first_batch.initial_first_batch(options, state)
    )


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
