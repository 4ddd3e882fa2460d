"""How `fit` drives an optimizer: a filter directly, anything else through `update`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ipmfilter import epochs, lockout, upkeep
from ipmfilter.adapter import batch_data
from ipmfilter.condition import Belief, best_rows, ceiling_for, stop_windup
from ipmfilter.control import rarely, saturating_add
from ipmfilter.covariance.full import DEFERRED_FROM, Full, Streaming
from ipmfilter.covariance.roots import Deferred, Unrolled
from ipmfilter.layout import Layout, PyTree
from ipmfilter.likelihoods import Likelihood
from ipmfilter.linearise import Batch, Data, Problem, from_rows, outputs_a_target
from ipmfilter.options import Options
from ipmfilter.plan import make_plan
from ipmfilter.state import FilterState, filter_states, only_filter_state
from ipmfilter.step import step

# Observations whose reflections are applied together.
_DEFERRED = 16
_UNROLLED_RUNS = 64
_UNROLLED_UP_TO = 8


class Report(NamedTuple):
    predictions: Array  # (steps, rows a step, outputs a row)
    log_evidence: Array
    skipped: Array


class Learner(Protocol):
    #: Rows a step, and the number that a segment's steps must be a multiple of.
    step_rows: int
    step_multiple: int
    carry: Any

    def segment(self, carry: Any, rows: Batch) -> tuple[Any, Report]:
        """Learns from consecutive steps' rows, padded at the end."""

    def next_epoch(self, carry: Any) -> Any: ...

    def finish(self, carry: Any, final: Array | bool) -> Any: ...

    def view(self, carry: Any) -> tuple[PyTree, PyTree]:
        """The parameters and the optimizer's state."""


def _grouped(tree: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, size, *leaf.shape[1:]), tree)


class FilterLearner:
    """Keeps θ flat, and takes as many rows at once as leaves the answer unchanged."""

    def __init__(
        self,
        options: Options,
        params: PyTree,
        state: FilterState,
        data: Batch,
        batch_size: int,
        most_rows: int,
        *,
        resumed: bool,
        revisits: bool,
        runs: int,
    ):
        self.options, self.layout = options, Layout(params, state.mean)
        self.model, self.row_shape = data.model, data.y.shape[1:]
        self.batch_size = batch_size
        self.carry = state._replace(mean=self.layout.current())
        self.start = self.carry if resumed else None

        sample = data._replace(
            x=jax.tree.map(lambda leaf: leaf[:batch_size], data.x),
            y=data.y[:batch_size],
            weights=None,
        )
        problem = self._problem(*batch_data(sample, self.layout.dtype))
        plan = make_plan(options, state, problem, self.layout)
        self.plan = dataclasses.replace(plan, revisits=revisits)
        outputs = jax.eval_shape(problem.linearise, self.carry.mean).outputs.size // len(sample.y)

        self.step_rows, self.step_multiple, self.starts_slowly = batch_size, 1, False
        self.streams = False
        unrolls = runs >= _UNROLLED_RUNS and self.layout.size <= _UNROLLED_UP_TO
        unrolls &= options.forgetting is None and options.outlier_threshold is None
        plain = options.process_var is None and not upkeep.is_needed(options, plan)
        if plan.exact and plan.noise != "running" and options.process_var is None:
            self.step_rows = min(
                best_rows(self.layout.size, outputs, options.fading_rows), most_rows
            )
            self.starts_slowly = options.outlier_threshold is not None
        elif (
            plain
            and isinstance(state.covariance, Full)
            and (unrolls or self.layout.size >= DEFERRED_FROM)
            and batch_size * outputs < 8
            and plan.iterations == 1
            and plan.prior != "by_feature"
        ):
            self.streams = True
            if not unrolls:
                rows = min(_DEFERRED // outputs, options.fading_rows, most_rows)
                self.step_multiple = max(1, rows // batch_size)
                self.streams = self.step_multiple > 1
        deferred = functools.partial(
            Deferred.open, capacity=self.step_multiple * batch_size * outputs
        )
        self.open_root = Unrolled.open if unrolls else deferred

    def _problem(self, inputs: PyTree, data: Data) -> Problem:
        options = self.options
        return from_rows(
            self.model,
            inputs,
            data,
            self.row_shape,
            self.layout,
            options.likelihood,
            options.jacobian,
        )

    def segment(self, carry: FilterState, rows: Batch) -> tuple[FilterState, Report]:
        total = len(rows.y)
        count = total if rows.present is None else jnp.sum(rows.present, dtype=jnp.int32)
        updates = None
        if self.options.schedule is not None:
            updates = carry.steps + jnp.minimum(jnp.arange(total), count - 1) // self.batch_size

        def one_step(state: FilterState, item: Any) -> tuple[FilterState, tuple[Array, Array]]:
            (inputs, data), updates = item
            steps = state.steps if updates is None else updates
            state, predictions = step(
                self.options, self.plan, state, self._problem(inputs, data), self.layout, steps
            )
            return state, (predictions, state.last_log_evidence)

        @jax.default_matmul_precision("highest")
        def deferring(state: FilterState, items: Any) -> tuple[FilterState, tuple[Array, Array]]:
            state = state._replace(
                covariance=Streaming(
                    self.open_root(state.covariance.root), jnp.ones((), self.layout.dtype)
                )
            )
            state, outputs = lax.scan(one_step, state, items)
            belief = Belief(state.covariance.close(), state.energy)
            if belief.energy is not None:
                belief = stop_windup(belief, ceiling_for(self.plan.exact))
            state = state._replace(covariance=belief.form)
            return state if self.options.outlier_threshold is None else lockout.recover(
                state
            ), outputs

        def in_steps_of(size: int) -> tuple[FilterState, Array, Array]:
            steps = _grouped(items, size)
            if self.step_multiple > 1:
                state, outputs = lax.scan(deferring, carry, _grouped(steps, self.step_multiple))
            elif self.streams:
                state, outputs = deferring(carry, steps)
            else:
                state, outputs = lax.scan(one_step, carry, steps)
            return state, outputs[0].reshape(total, -1), jnp.sum(outputs[1])

        items = batch_data(rows, self.layout.dtype), updates
        usual = functools.partial(in_steps_of, self.step_rows)
        if self.starts_slowly:  # λ and lock-outs are judged between steps, which matters early on
            young = carry.support < 2 * self.layout.size + 64
            state, predictions, evidence = rarely(young, lambda: in_steps_of(1), usual)
        else:
            state, predictions, evidence = usual()
        state = state._replace(steps=saturating_add(carry.steps, -(-count // self.batch_size)))
        return state, Report(predictions, evidence, state.skipped - carry.skipped)

    def next_epoch(self, carry: FilterState) -> FilterState:
        return epochs.begin_epoch(carry, self.start, self.layout.sizes)

    def finish(self, carry: FilterState, final: Array | bool) -> FilterState:
        if not upkeep.is_needed(self.options, self.plan):
            return carry
        settle = lambda: upkeep.run(self.options, self.plan, carry, self.layout)
        return rarely(jnp.asarray(final), settle, lambda: carry)

    def view(self, carry: FilterState) -> tuple[PyTree, FilterState]:
        return self.layout.params_at(carry.mean), carry._replace(
            mean=self.layout.unflatten(carry.mean)
        )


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
        self.update = optax.with_extra_args_support(optimizer).update
        self.model, self.likelihood, self.step_rows = data.model, likelihood, batch_size
        self.carry = params, state
        self.wraps_filter = bool(filter_states(state))
        self.start = (
            epochs.flat_filter_state(state, params) if resumed and self.wraps_filter else None
        )
        self.dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(params))

    def segment(self, carry: Any, rows: Batch) -> tuple[Any, Report]:
        def one_step(carry: Any, item: Any) -> tuple[Any, Report]:
            batch = Batch(self.model, *item)
            learn = self._filter_step if self.wraps_filter else self._gradient_step
            new, report, useful = learn(carry[0], carry[1], batch)
            return jax.tree.map(lambda a, b: jnp.where(useful, a, b), new, carry), report

        carry, report = lax.scan(one_step, carry, _grouped(tuple(rows[1:]), self.step_rows))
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
        predictions = self._predict(params, batch.x, batch.y.shape[1:])
        updates, new = self.update(None, state, params, batch=batch)
        before, after = only_filter_state(state), only_filter_state(new)
        report = Report(predictions, after.last_log_evidence, after.skipped - before.skipped)
        useful = True if batch.present is None else batch.present[0]
        return (optax.apply_updates(params, updates), new), report, useful

    def _gradient_step(
        self, params: PyTree, state: PyTree, batch: Batch
    ) -> tuple[Any, Report, Any]:
        inputs, data = batch_data(batch, self.dtype)
        finite_inputs = data.finite_inputs
        assert finite_inputs is not None
        likelihood, missing = self.likelihood, jnp.isnan(data.target)
        present = jnp.ones(len(missing), bool) if data.present is None else data.present

        def loss(params: PyTree) -> tuple[Array, tuple[Array, Array, Array]]:
            outputs = self._predict(params, inputs, batch.y.shape[1:])
            valid = missing | likelihood.is_valid(data.target, outputs.shape[-1])
            sound = jnp.all(valid, axis=1) & finite_inputs
            observed = (sound & present)[:, None] & ~missing
            logits = outputs if likelihood.has_classes else outputs[..., 0]
            costs = likelihood.loss(logits, jnp.where(observed, data.target, 0))
            costs = jnp.where(observed, costs, 0) * (
                1 if data.weights is None else data.weights[:, None]
            )
            count = jnp.sum(jnp.any(observed, axis=1))
            return jnp.sum(costs) / jnp.maximum(count, 1).astype(self.dtype), (
                outputs,
                sound,
                count,
            )

        (value, (outputs, sound, count)), grads = jax.value_and_grad(loss, has_aux=True)(params)
        value_fn: Callable[[PyTree], Array] = lambda params: loss(params)[0]
        updates, state = self.update(
            grads, state, params, value=value, grad=grads, value_fn=value_fn
        )
        finite = jnp.isfinite(value + optax.tree.norm(grads))
        outputs = jnp.where(finite_inputs[:, None, None], outputs, jnp.nan)
        skipped = jnp.sum(present & ~(sound & finite), dtype=jnp.int32)
        report = Report(outputs, jnp.full((), jnp.nan, self.dtype), skipped)
        return (optax.apply_updates(params, updates), state), report, finite & (count > 0)

    def next_epoch(self, carry: Any) -> Any:
        params, state = carry
        return epochs.restart(state, params, self.start)[::-1] if self.wraps_filter else carry

    def finish(self, carry: Any, final: Array | bool) -> Any:
        return carry

    def view(self, carry: Any) -> tuple[PyTree, PyTree]:
        return carry
