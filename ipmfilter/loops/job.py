"""From a call of `fit` or `solve` to its compiled program: the keys, and the precision."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ipmfilter import digits, sharding
from ipmfilter.checks import require_count, require_model
from ipmfilter.control import is_eager, is_traced, runs_side_by_side
from ipmfilter.fingerprint import Keyed, fingerprint
from ipmfilter.float64 import in_float64, may_widen
from ipmfilter.frames import merged_schema, schema_of
from ipmfilter.loops.optax_learner import gradient_update, no_gradients
from ipmfilter.loops.rounding import Doubts, rows_to_probe
from ipmfilter.loops.scan import FitResult, Loop
from ipmfilter.magnitudes import is_rounded, needs_float64, without_wraparound
from ipmfilter.model.inputs import keyed_model, row_like
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Gaussian, Likelihood, Packed, pack
from ipmfilter.model.linearise import Batch, Model
from ipmfilter.optimizers.adapter import REQUEST, Describe, options_of
from ipmfilter.optimizers.calls import checked_batch
from ipmfilter.options import Options
from ipmfilter.parts.initial import blank_state, require_filter_state
from ipmfilter.state import filter_states, with_schema

#: Takes the loop, the options, the likelihood, the parameters, the state, (x, y, weights), and
#: the rows to probe for rounding errors.
Program = Callable[..., tuple[FitResult, Doubts]]


class Given(NamedTuple):
    """A call's rows."""

    arrays: tuple[PyTree, Any, Any]  # x, y and weights, checked and gathered
    schema: np.ndarray
    axes: sharding.Axes

    def returned(self, result: FitResult, by_row: bool = True) -> FitResult:
        predictions = sharding.own_rows(result.predictions, self.axes if by_row else ())
        return result._replace(
            state=with_schema(result.state, self.schema), predictions=predictions
        )


class Job(NamedTuple):
    loop: Loop
    options: Options | None  # of a bare filter
    packed: Packed

    def with_loop(self, **changes: Any) -> "Job":
        return self._replace(loop=dataclasses.replace(self.loop, **changes))

    def rows(self, params: PyTree, state: PyTree, x: Any, y: Any, weights: Any = None) -> Given:
        batch = Batch(self.loop.model, x, y, weights)
        arrays = checked_batch(batch, params, self.packed.unpack())[1:4]
        schema, axes = schema_of(x, y, arrays[0]), sharding.row_axes(arrays, params)
        for own in filter_states(state):
            merged_schema(own.schema, schema)
        if axes and runs_side_by_side(arrays) > 1:
            raise ValueError(
                "Inside shard_map, the devices' rows are one problem's, so the runs of this vmap "
                "would be mixed. For independent runs use sweep(), or pass check_vma=False."
            )
        return Given(sharding.all_rows(arrays, axes), schema, axes)

    def run(
        self, program: Program, params: PyTree, state: PyTree, arrays: Any
    ) -> tuple[FitResult, bool]:
        """In float64 if float32 will not do. Also tells whether that was wanted and impossible."""
        if digits.is_wide(state) or not may_widen(params):
            return self.run_in_precision_of(program, params, state, arrays), False

        judges, result = is_eager((self.options, params, state, arrays)), None
        if not self._needs_float64(params, *arrays[:2]):
            result, doubts = self._as_given(program, params, state, arrays, judges)
            if not _is_doubted(doubts, arrays):
                return result, False
        if digits.can_be_widened(state):
            try:
                return self._in_float64(program, params, state, arrays), False
            except TypeError:  # the model insists on float32, or raises this again below
                pass
        return result or self._as_given(program, params, state, arrays, judges)[0], True

    def _needs_float64(self, params: PyTree, x: PyTree, y: Any) -> bool:
        """Integers that reach the model as they are, such as keys, lose nothing."""
        if not needs_float64(x, y):
            return False
        pairs = zip(*map(jax.tree.leaves, (x, row_like(self.loop.model, params, x))), strict=True)
        changed = [a for a, row in pairs if row.dtype.kind == "f" or without_wraparound(a) is not a]
        return needs_float64(changed, y)

    def run_in_precision_of(
        self, program: Program, params: PyTree, state: PyTree, arrays: Any
    ) -> FitResult:
        if digits.is_wide(state):
            return self._in_float64(program, params, state, arrays)
        return self._as_given(program, params, state, arrays)[0]

    def _as_given(
        self, program: Program, params: PyTree, state: PyTree, arrays: Any, judges: bool = False
    ) -> tuple[FitResult, Doubts]:
        arrays = without_wraparound(arrays)
        probed = rows_to_probe(arrays[1]) if judges else None
        result, doubts = program(*self._keyed(params, state, arrays), params, state, arrays, probed)
        if result.log_evidence is None:  # set here, or `debug_nans` would stop the program
            result = result._replace(log_evidence=np.float32(np.nan))
        return result, doubts

    def _in_float64(
        self, program: Program, params: PyTree, state: PyTree, arrays: Any
    ) -> FitResult:
        def run(params: PyTree, state: PyTree, arrays: Any, options: Options | None) -> FitResult:
            job, state = self._replace(options=options), digits.opened(state)
            result = job._as_given(program, digits.promoted_params(params, state), state, arrays)[0]
            params = optax.tree.cast_like(result.params, params)
            return result._replace(params=params, state=digits.closed(result.state))

        return in_float64(run, params, state, arrays, self.options)

    def _keyed(self, params: PyTree, state: PyTree, arrays: Any) -> "Job":
        loop, options, (x, y, _) = self.loop, self.options, arrays
        model, outputs = keyed_model(loop.model, params, x, self.packed, y.shape[1:])
        optimizer: Any = loop.optimizer if options is None else None
        if options is not None:
            options = options.keyed(params, outputs)
        if state is None and (options is None or loop.record is not None):
            state = (
                blank_state(options, params) if options else jax.eval_shape(optimizer.init, params)
            )
        if options is None:
            optimizer = Keyed(optimizer, _optimizer_key(optimizer, params, state, outputs))
        record = loop.record and fingerprint(loop.record, params, state).keying(loop.record)
        return self._replace(options=options).with_loop(
            model=model, optimizer=optimizer, record=record
        )


def _is_doubted(doubts: Doubts, arrays: Any) -> bool:
    if is_traced(doubts):
        return False
    arithmetic, data = map(np.asarray, doubts)
    return bool(arithmetic or data and is_rounded(arrays[:2]))


def _optimizer_key(optimizer: Any, params: PyTree, state: PyTree, outputs: tuple[int, ...]) -> Any:
    if filter_states(state):  # a filter's step is slow to trace, so it only describes itself
        request, update = Describe(outputs, []), optax.with_extra_args_support(optimizer).update
        probe = lambda _, params, state: update(
            no_gradients(params, state), state, params, **{REQUEST: request}
        )
        try:
            return optimizer, fingerprint(probe, (), params, state), tuple(request.keys)
        except (TypeError, ValueError) as error:
            error.add_note("In a chain, what comes before a filter gets None for its gradients.")
            raise

    def step(_: Any, params: PyTree, state: PyTree) -> Any:
        loss = lambda params: optax.tree.norm(params, squared=True)
        updates = gradient_update(optimizer, params, state, params, loss(params), loss)
        return optimizer.init(params), updates

    return fingerprint(step, (), params, state)


def prepare(
    optimizer: Any,
    model: Model,
    params: PyTree,
    state: PyTree,
    likelihood: Likelihood | None,
    batch_size: Any,
) -> Job:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must be an optax optimizer, such as ekf(); got {optimizer!r}."
        )
    options = options_of(optimizer)
    if options is None:
        found = filter_states(jax.eval_shape(optimizer.init, params) if state is None else state)
        own = found[0].likelihood if found else None
        if own is not None and own.arrays and state is None:  # these are only their shapes
            own = filter_states(optimizer.init(params))[0].likelihood
    else:
        own = options.packed
        if state is not None:
            require_filter_state(state)
    if own is not None and likelihood is not None and type(own) is not type(pack(likelihood)):
        raise ValueError("A filter has its own likelihood. Pass `likelihood` to it, not to `fit`.")
    loop = Loop(optimizer, require_model(model), require_count("batch_size", batch_size))
    return Job(loop, options, own or pack(likelihood or Gaussian()))
