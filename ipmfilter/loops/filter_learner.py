"""How `fit` drives a bare filter: directly, by its fastest path."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter import epochs, lockout, upkeep
from ipmfilter.adapter import batch_data
from ipmfilter.condition import Belief, ceiling_for, stop_windup
from ipmfilter.control import rarely, recomputed, saturating_add
from ipmfilter.covariance.full import Streaming
from ipmfilter.covariance.roots import Deferred
from ipmfilter.layout import Layout, PyTree
from ipmfilter.linearise import Batch, Data, Problem, from_rows
from ipmfilter.loops.learner import Report, grouped
from ipmfilter.loops.pace import choose_pace
from ipmfilter.options import Options
from ipmfilter.plan import make_plan
from ipmfilter.state import FilterState
from ipmfilter.step import step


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
        representative: bool,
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
        self.plan = dataclasses.replace(
            plan, revisits=revisits, determined=plan.determined and representative
        )
        outputs = jax.eval_shape(problem.linearise, self.carry.mean).outputs.size // len(sample.y)

        self.pace = choose_pace(options, plan, self.carry, batch_size, outputs, most_rows, runs)
        self.step_rows, self.step_multiple = self.pace.step_rows, self.pace.steps_a_review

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

        @recomputed
        def one_step(state: FilterState, item: Any) -> tuple[FilterState, tuple[Array, Array]]:
            (inputs, data), updates = item
            steps = state.steps if updates is None else updates
            state, predictions = step(
                self.options, self.plan, state, self._problem(inputs, data), self.layout, steps
            )
            return state, (predictions, state.last_log_evidence)

        deferring = functools.partial(self._run_of_steps, one_step)

        def in_steps_of(size: int) -> tuple[FilterState, Array, Array]:
            steps = grouped(items, size)
            if self.step_multiple > 1:
                state, outputs = lax.scan(
                    recomputed(deferring), carry, grouped(steps, self.step_multiple)
                )
            elif self.pace.open_root is not None:
                state, outputs = deferring(carry, steps)
            else:
                state, outputs = lax.scan(one_step, carry, steps)
            return state, outputs[0].reshape(total, -1), jnp.sum(outputs[1])

        items = batch_data(rows, self.layout.dtype), updates
        outcome = quick = in_steps_of(self.step_rows)
        if self.pace.judges_in_blocks:  # λ and lock-outs are reviewed only between steps
            young = carry.support < lockout.settled_support(self.options, self.layout.size)
            shaken = quick[0].outliers - carry.outliers > carry.support
            outcome = rarely(young | shaken, lambda: in_steps_of(1), lambda: quick)
        state, predictions, evidence = outcome
        state = state._replace(steps=saturating_add(carry.steps, -(-count // self.batch_size)))
        return state, Report(predictions, evidence, state.skipped - carry.skipped)

    @jax.default_matmul_precision("highest")
    def _run_of_steps(
        self, one_step: Any, state: FilterState, items: Any
    ) -> tuple[FilterState, Any]:
        """Steps on an opened root, and then the review that they put off."""
        assert self.pace.open_root is not None
        opened = self.pace.open_root(state.covariance.root)
        # A matrix that only waits stays out of the carry, or `grad` would store it at each step.
        constant = opened.root if isinstance(opened, Deferred) else None

        def with_matrix(state: FilterState, matrix: Array | None) -> FilterState:
            if constant is None:
                return state
            waiting = state.covariance.waiting._replace(root=matrix)
            return state._replace(covariance=state.covariance._replace(waiting=waiting))

        def advance(state: FilterState, item: Any) -> tuple[FilterState, Any]:
            state, outputs = one_step(with_matrix(state, constant), item)
            return with_matrix(state, None), outputs

        state = state._replace(covariance=Streaming(opened, jnp.ones((), self.layout.dtype)))
        state, outputs = lax.scan(advance, with_matrix(state, None), items)
        belief = Belief(with_matrix(state, constant).covariance.close(), state.energy)
        if belief.energy is not None:
            belief = stop_windup(belief, ceiling_for(self.plan.exact))
        state = state._replace(covariance=belief.form)
        return state if self.options.outlier_threshold is None else lockout.recover(state), outputs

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
