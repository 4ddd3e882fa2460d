"""How `fit` drives any other optimizer: through `update`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter.entrywise import scan as entrywise
from ipmfilter.loops.learner import Report, grouped
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Likelihood
from ipmfilter.model.linearise import Batch, batch_data, outputs_a_target
from ipmfilter.model.rows import screen
from ipmfilter.optimizers.adapter import REQUEST, Finish, Learn
from ipmfilter.parts.epochs import next_epoch
from ipmfilter.state import filter_states, map_filter_states, only_filter_state


def _holds(state: PyTree, kind: type) -> bool:
    is_kind = lambda node: isinstance(node, kind)
    return any(map(is_kind, jax.tree.leaves(state, is_leaf=is_kind)))


def no_gradients(params: PyTree, state: PyTree) -> PyTree:
    """What a filter's wrappers get in place of gradients."""
    if _holds(state, optax.MultiStepsState):
        raise ValueError(
            "MultiSteps would drop a filter's rows. Pass a larger `batch_size` instead."
        )
    return optax.tree.zeros_like(params) if _holds(state, optax.ApplyIfFiniteState) else None


def gradient_update(
    optimizer: Any, grads: PyTree, state: PyTree, params: PyTree, value: Array, value_fn: Any
) -> tuple[PyTree, PyTree]:
    """Hands over all that any optax optimizer may ask for."""
    if not isinstance(optimizer, optax.MultiSteps):  # which takes keywords, but does not say so
        optimizer = optax.with_extra_args_support(optimizer)
    return optimizer.update(grads, state, params, value=value, grad=grads, value_fn=value_fn)


def update_filter(
    optimizer: Any, params: PyTree, state: PyTree, batch: Batch, request: Any
) -> tuple[PyTree, PyTree, Array]:
    """One `update` of a filter in any wrappers. Returns its own predictions too."""
    outputs = jax.eval_shape(jax.vmap(lambda row: batch.model(params, row)), batch.x)
    dtype = only_filter_state(state).last_log_evidence.dtype
    room = jnp.zeros((len(batch.y), outputs.size // len(batch.y)), dtype)
    state = map_filter_states(lambda own: own._replace(predictions=room), state)
    updates, state = optax.with_extra_args_support(optimizer).update(
        no_gradients(params, state), state, params, batch=batch, **{REQUEST: request}
    )
    predictions = only_filter_state(state).predictions
    state = map_filter_states(lambda own: own._replace(predictions=None), state)
    return optax.apply_updates(params, updates), state, predictions


class OptaxLearner:
    """Hands a wrapped filter its rows, and any other optimizer the gradient of the mean loss."""

    step_multiple = 1

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        params: PyTree,
        state: PyTree,
        data: Batch,
        batch_size: int,
        likelihood: Likelihood,
        *,
        resumed: bool,
    ):
        self.optimizer = optimizer
        self.model, self.likelihood, self.step_rows = data.model, likelihood, batch_size
        self.carry = params, state
        self.wraps_filter = bool(filter_states(state))
        self.since, self.data = state if resumed else None, data
        wide = any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(params))
        self.dtype = jnp.float64 if wide else jnp.float32
        size = sum(leaf.size for leaf in jax.tree.leaves(params))
        self.scan: Any = entrywise.scan if entrywise.is_suitable(size, self.dtype) else lax.scan

    def segment(self, carry: Any, rows: Batch) -> tuple[Any, Report]:
        def one_step(carry: Any, item: Any) -> tuple[Any, Report]:
            batch = Batch(self.model, *item)
            learn = self._filter_step if self.wraps_filter else self._gradient_step
            new, report, useful = learn(carry[0], carry[1], batch)
            return optax.tree.where(useful, new, carry), report

        carry, report = self.scan(one_step, carry, grouped(tuple(rows[1:]), self.step_rows))
        return carry, Report(
            report.predictions, jnp.sum(report.log_evidence), jnp.sum(report.skipped)
        )

    def _predict(self, params: PyTree, inputs: PyTree, row_shape: tuple[int, ...]) -> Array:
        def one(row: PyTree) -> Array:
            output = self.model(params, row)
            classes = outputs_a_target(output, row_shape, self.likelihood)
            return jnp.asarray(output, self.dtype).reshape(-1, classes)

        return jax.vmap(one)(inputs)

    def _filter_step(self, params: PyTree, state: PyTree, batch: Batch) -> tuple[Any, Report, Any]:
        params, new, predictions = update_filter(self.optimizer, params, state, batch, Learn())
        before, after = only_filter_state(state), only_filter_state(new)
        report = Report(predictions, after.last_log_evidence, after.skipped - before.skipped)
        return (params, new), report, True if batch.present is None else batch.present[0]

    def _gradient_step(
        self, params: PyTree, state: PyTree, batch: Batch
    ) -> tuple[Any, Report, Any]:
        inputs, data = batch_data(batch, self.dtype)
        assert data.finite_inputs is not None
        likelihood, row_shape = self.likelihood, batch.y.shape[1:]
        classes = jax.eval_shape(lambda: self._predict(params, inputs, row_shape)).shape[-1]
        observed, broken = screen(likelihood, data, classes)
        weights = jnp.where(observed, 1 if data.weights is None else data.weights[:, None], 0)
        count = jnp.sum(jnp.any(observed, axis=1), dtype=jnp.int32)

        def loss(params: PyTree) -> tuple[Array, Array]:
            outputs = self._predict(params, inputs, row_shape)
            logits = outputs if likelihood.has_classes else outputs[..., 0]
            costs = likelihood.loss(logits, jnp.where(observed, data.target, 0))
            total = jnp.sum(jnp.where(observed, costs, 0) * weights.astype(self.dtype))
            return total / jnp.maximum(count, 1).astype(self.dtype), outputs

        (value, outputs), grads = jax.value_and_grad(loss, has_aux=True)(params)
        value_fn = lambda params: loss(params)[0]
        updates, state = gradient_update(self.optimizer, grads, state, params, value, value_fn)
        finite = jnp.isfinite(value + optax.tree.norm(grads))
        outputs = jnp.where(data.finite_inputs[:, None, None], outputs, jnp.nan)
        skipped = jnp.sum(broken, dtype=jnp.int32) + jnp.where(finite, 0, count)
        report = Report(outputs, jnp.zeros((), self.dtype), skipped)
        return (optax.apply_updates(params, updates), state), report, finite & (count > 0)

    def next_epoch(self, carry: Any) -> Any:
        params, state = carry
        return next_epoch(state, params, self.since)[::-1] if self.wraps_filter else carry

    def finish(self, carry: Any, final: Array | bool) -> Any:
        """Only the filter takes this step: the wrappers' states and updates are left out."""
        params, state = carry
        if not self.wraps_filter or only_filter_state(state).held is None:
            return carry
        row = Batch(self.model, *jax.tree.map(lambda leaf: leaf[:1], self.data[1:3]))
        new = only_filter_state(update_filter(self.optimizer, params, state, row, Finish(final))[1])
        return Layout(params, new.mean).params_from(new.mean), map_filter_states(
            lambda _: new, state
        )

    def view(self, carry: Any) -> tuple[PyTree, PyTree]:
        return carry
