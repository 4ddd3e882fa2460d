"""How `fit` drives a bare filter: directly, by its fastest path."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.backend import is_cpu
from ipmfilter.blocks import learn_batch
from ipmfilter.control import rarely, recomputed, saturating_add
from ipmfilter.covariance.full import Streaming
from ipmfilter.entrywise import scan as entrywise
from ipmfilter.kernels.roots import Deferred
from ipmfilter.loops.learner import Report, grouped
from ipmfilter.loops.pace import choose_pace
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.linearise import Batch, batch_data, from_batch
from ipmfilter.optimizers import adapter
from ipmfilter.options import Options
from ipmfilter.parts import default_prior, epochs, prior
from ipmfilter.parts.initial import resumed_state
from ipmfilter.plan import Plan, make_plan
from ipmfilter.state import FilterState
from ipmfilter.step import review

_UNROLL = 4  # steps in a turn of an accelerator's loop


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
        self.data, self.batch_size = data, batch_size
        state = resumed_state(options, state, self.layout) if resumed else state
        self.carry = state._replace(mean=self.layout.current())
        self.since = self.carry if resumed else None

        problem = from_batch(data, self.layout, options.likelihood, options.jacobian)
        plan = make_plan(options, state.covariance, problem, self.layout)
        self.pace = choose_pace(
            options, plan, self.carry, batch_size, problem.outputs, most_rows, runs
        )
        self.plan = dataclasses.replace(
            plan, revisits=revisits, defers=self.pace.open_root is not None
        )
        self.step_rows, self.step_multiple = self.pace.step_rows, self.pace.steps_a_review

    def segment(self, carry: FilterState, rows: Batch) -> tuple[FilterState, Report]:
        options, plan, layout, total = self.options, self.plan, self.layout, len(rows.y)
        count = total if rows.present is None else jnp.sum(rows.present, dtype=jnp.int32)
        updates = None
        if options.schedule is not None:
            updates = carry.steps + jnp.minimum(jnp.arange(total), count - 1) // self.batch_size
        may_solve = adapter.may_solve(options, plan, carry)

        def one_step(plan: Plan, state: FilterState, item: Any) -> tuple[FilterState, Any]:
            fields, prepared, updates = item
            problem = from_batch(
                Batch(rows.model, *fields), layout, options.likelihood, options.jacobian, prepared
            )
            steps = state.steps if updates is None else updates
            state, predictions = (adapter.learn if may_solve else learn_batch)(
                options, plan, state, problem, layout, steps
            )
            return state, (predictions, state.last_log_evidence)

        steps = grouped((rows[1:], batch_data(rows, layout.dtype), updates), self.step_rows)
        deferring = functools.partial(self._run_of_steps, one_step)
        state = (
            carry
            if may_solve
            else prior.enter(options, plan, carry._replace(status=0 * carry.status), layout)
        )
        if self.step_multiple > 1:
            state, outputs = lax.scan(
                recomputed(deferring), state, grouped(steps, self.step_multiple)
            )
        elif plan.defers:
            state, outputs = deferring(state, steps)
        else:
            scan: Any = entrywise.scan if self.pace.in_one_kernel else lax.scan
            state, outputs = scan(recomputed(functools.partial(one_step, plan)), state, steps)
        state = state if may_solve else prior.leave(plan, state)
        state = state._replace(steps=saturating_add(carry.steps, -(-count // self.batch_size)))
        return state, Report(
            outputs[0].reshape(total, -1), jnp.sum(outputs[1]), state.skipped - carry.skipped
        )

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

        def run(plan: Plan, unroll: int) -> tuple[FilterState, Any]:
            step = recomputed(functools.partial(one_step, plan))

            def advance(state: FilterState, item: Any) -> tuple[FilterState, Any]:
                state, outputs = step(with_matrix(state, constant), item)
                return with_matrix(state, None), outputs

            return lax.scan(advance, with_matrix(state, None), items, unroll=unroll)

        noise, form = state.noise, Streaming(opened, jnp.ones((), self.layout.dtype))
        state = state._replace(
            covariance=form, noise=noise.narrowed(math.prod(self.plan.row_shape))
        )
        if is_cpu():
            state, outputs = run(self.plan, 1)
        else:  # every small kernel counts, so one branch stands for those of all the steps
            settled = dataclasses.replace(self.plan, calibrated=self.plan.prior == "by_leaf")
            young = settled.calibrated and default_prior.is_young(state)
            state, outputs = rarely(young, lambda: run(self.plan, 1), lambda: run(settled, _UNROLL))
        form = with_matrix(state, constant).covariance.close()
        state = state._replace(covariance=form, noise=state.noise.widened(noise))
        return review(self.options, self.plan, state), outputs

    def next_epoch(self, carry: FilterState) -> FilterState:
        return epochs.begin_epoch(carry, self.since, self.layout.sizes)

    def finish(self, carry: FilterState, final: Array | bool) -> FilterState:
        return adapter.finish(self.options, self.plan, carry, self.layout, final)

    def view(self, carry: FilterState) -> tuple[PyTree, FilterState]:
        return self.layout.params_at(carry.mean), carry._replace(
            mean=self.layout.unflatten(carry.mean), sent=None if carry.sent is None else carry.mean
        )
