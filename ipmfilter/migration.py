"""Opening checkpoints of every released state format."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ipmfilter.control import norm
from ipmfilter.covariance.diffuse import Diffuse
from ipmfilter.kernels.least_squares import triangle
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.parts import first_rows, noise, penalty
from ipmfilter.parts.prior import may_be_diffuse
from ipmfilter.state import FORMAT, FilterState

_LARGEST_CONDITION = 1e3


def migrate(saved: Any, optimizer: optax.GradientTransformation, params: PyTree) -> PyTree:
    """A current state from a checkpointed one, of this version or any earlier.

    Args:
        saved: the optimizer's state as the nested dict that Orbax or
            `flax.serialization.msgpack_restore` returns when it is given no target.
        optimizer: the optimizer, with the options and wrappers that it had.
        params: the parameters that were saved with it.
    """

    def restore(path: tuple, blank: Any) -> Any:
        if not isinstance(blank, FilterState):
            return _like(blank, saved, path)
        own = _entry(saved, path)
        number = int(own.get("format", 1)) if isinstance(own, Mapping) else None
        if number == FORMAT:
            bits = own.get("digits")
            if bits is not None:
                blank = blank._replace(digits=jnp.asarray(bits, jnp.uint32), information=None)
            return _like(blank, saved, path)
        if number != 1:
            raise ValueError(
                f"`saved` is no state of format 1 to {FORMAT}. Pass the nested dict of the "
                "optimizer's state; if a later version wrote it, upgrade ipmfilter."
            )
        return _from_format_1(own, blank, params)

    is_filter = lambda node: isinstance(node, FilterState)
    return jax.tree.map_with_path(restore, optimizer.init(params), is_leaf=is_filter)


def _entry(saved: Any, path: tuple) -> Any:
    for key in path:
        name = key if isinstance(key, str) else jax.tree_util.keystr((key,), simple=True)
        if isinstance(saved, list | tuple):
            saved = {str(index): item for index, item in enumerate(saved)}
        saved = (
            {str(k): v for k, v in saved.items()}.get(name) if isinstance(saved, Mapping) else None
        )
        if saved is None:
            raise ValueError(
                f"`saved` has no entry '{name}'. Pass the nested dict of the optimizer's state "
                "alone, and an optimizer with the options and wrappers that it was saved with."
            )
    return saved


def _like(blank: PyTree, saved: Any, path: tuple) -> PyTree:
    def read(inner: tuple, leaf: Array) -> Array:
        value = jnp.asarray(_entry(saved, (*path, *inner)), jnp.result_type(leaf))
        if value.shape != jnp.shape(leaf):
            name = ".".join(str(key).strip(".") for key in (*path, *inner))
            raise ValueError(
                f"`saved` has shape {value.shape} at {name}, where this optimizer and these "
                f"parameters need {jnp.shape(leaf)}. Pass those that it was saved with."
            )
        return value

    return jax.tree.map_with_path(read, blank)


@jax.default_matmul_precision("highest")
def _from_format_1(saved: Mapping, blank: FilterState, params: PyTree) -> FilterState:
    """Format 1 had a wide stand-in for no prior. What it holds stays, as if it were data."""
    read = lambda like, path: _like(like, saved, tuple(path.split(".")))
    fields = lambda part, path, names: {
        name: read(getattr(part, name), f"{path}{name}") for name in names.split()
    }
    state = blank._replace(
        **fields(blank, "", "mean steps rows skipped outliers last_log_evidence")
    )
    prior = blank.prior._replace(
        **fields(blank.prior, "prior.", "origin unit precision faded dense")
    )
    if prior.calibration is not None:
        known = prior.calibration._replace(
            **fields(prior.calibration, "prior.calibration.", "magnitude reach scale rows slack")
        )
        prior = prior._replace(calibration=known._replace(least=0 * known.least))
    if may_be_diffuse(prior, blank.covariance):
        form = _diffuse(read(blank.covariance.root, "covariance.root"), prior.unit == 0)
    else:
        form = read(blank.covariance, "covariance")
    epoch = blank.epoch._replace(**fields(blank.epoch, "epoch.", "number start end share"))
    if epoch.newton is not None and saved["epoch"].get("anchor"):
        epoch = epoch._replace(
            newton=epoch.newton._replace(**fields(epoch.newton, "epoch.anchor.", "point is_used"))
        )
    state = state._replace(
        prior=prior, covariance=form, epoch=epoch, observations=state.rows - state.skipped
    )
    if state.opposed is not None:  # the rows are gone, so none is suspected
        state = state._replace(opposed=jnp.broadcast_to(prior.unit > 0, state.opposed.shape))
    if state.dynamics.norms is not None:
        state = state._replace(
            dynamics=state.dynamics._replace(norms=jnp.sqrt(read(prior.unit, "energy")))
        )

    held, level = blank.held, read(prior.unit, "prior.held")
    if held is not None and prior.calibration is None:
        held = held.scaled(level * prior.faded, 1.0)._replace(level=level)
    if saved.get("surrogate"):
        curvature, slope = (
            read(like, f"surrogate.{name}")
            for name, like in (("curvature", held.curvature), ("slope", held.slope))
        )
        held = held.plus(penalty.weighed(curvature, prior.unit**2), slope * prior.unit, 0 * slope)
    learned = blank.noise._replace(variance=read(blank.noise.variance, "noise.variance"))
    state = state._replace(held=held, noise=learned)
    if learned.totals is not None:
        offset = prior.offset(Layout(params, state.mean).current())
        state = state._replace(
            noise=_noise_from_format_1(
                read, saved["noise"].get("feeds") is not None, state, level, offset
            )
        )
    return jax.lax.cond(state.rows > 0, first_rows.closed, lambda same: same, state)


def _diffuse(root: Array, unseen: Array) -> Diffuse:
    """The same V, with infinite variance for the parameters that no row has touched."""
    if jnp.any(unseen):  # the others' root must lie in their own rows
        root = triangle(jnp.where(unseen[None], 0, root), jnp.diag(unseen))
        root = jnp.where(unseen[None] | unseen[:, None], jnp.diag(unseen), root)
    # The stand-in made collinear columns look ill-conditioned, which is no cause for alarm.
    norms = jnp.minimum(norm(jnp.linalg.inv(root)), _LARGEST_CONDITION / norm(root, axis=0))
    return Diffuse.of(root, False)._replace(free=unseen, norms=jnp.where(unseen, 0, norms))


def _noise_from_format_1(
    read: Any, has_feeds: bool, state: FilterState, level: Array, offset: Array
) -> noise.Noise:
    """Its squares included the prior's, and its count the parameters fitted."""
    learned, prior = state.noise, state.prior
    squares, count = read(learned.totals[:2], "noise.totals") + read(
        learned.totals[:2], "noise.remainder"
    )
    totals = jnp.stack([count, count, 0 * count, 0 * count])
    if not has_feeds:
        return learned._replace(totals=totals)
    learned = learned._replace(feeds=read(learned.feeds, "noise.feeds"))
    shares, held = learned.shares(), level * prior.faded
    resolved = (
        jnp.clip(1 - held * state.covariance.variances(), 0, 1) * prior.faded * (prior.unit > 0)
    )
    pooled = jnp.stack([squares - shares @ (held * offset**2), count, shares @ resolved, 0 * count])
    return learned._replace(totals=jnp.where(jnp.any(learned.feeds), pooled, totals))
