"""`lax.scan` that becomes one GPU kernel under `vmap`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ipmfilter import backend
from ipmfilter.entrywise import kernel
from ipmfilter.entrywise.graph import BOOL, FLOAT, INT, Graph, UnsupportedError, storage
from ipmfilter.entrywise.interpreter import Interpreter, flat

_FEWEST_RUNS, _MOST_PARAMETERS = 2, 10


def is_suitable(runs: int, parameters: int, dtype: Any) -> bool:
    small = parameters <= _MOST_PARAMETERS and dtype == FLOAT
    return runs >= _FEWEST_RUNS and small and backend.runs_mosaic_gpu()


def scan(body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, items: Any) -> tuple[Any, Any]:
    """A step that has no graph, and any derivative, get the plain scan."""
    carry = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), carry)
    item = jax.tree.map(lambda leaf: leaf[0], items)
    program, shapes = jax.make_jaxpr(body, return_shape=True)(carry, item)
    arguments = list(map(jnp.asarray, program.consts)), *map(jax.tree.leaves, (carry, items))
    try:
        step, kept = _step_of(program.jaxpr, *map(len, arguments[:2]))
    except UnsupportedError:
        return lax.scan(body, carry, items)

    def plain(fixed: list[Array], carry: list[Array], items: list[Array]) -> list[Array]:
        def advance(carry: list[Array], item: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs = jax.core.eval_jaxpr(program.jaxpr, fixed, *carry, *item)
            return outputs[: len(carry)], outputs[len(carry) :]

        carry, stacked = lax.scan(advance, carry, items)
        return [*carry, *stacked]

    def side_by_side(*arguments: list[Array]) -> list[Array]:
        return _in_kernel(step, kept, jax.eval_shape(jax.vmap(plain), *arguments), *arguments)

    batching = custom_vmap(plain)
    batching.def_vmap(functools.partial(_over_runs, _merging(side_by_side)))
    whole = jax.custom_jvp(batching)
    whole.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return jax.tree.unflatten(jax.tree.structure(shapes), whole(*arguments))


def _step_of(jaxpr: Any, fixed: int, carried: int) -> tuple[kernel.Step, list[bool]]:
    """The step on the arrays that it reads or changes, and which arrays those are."""
    graph, atoms = Graph(), [*jaxpr.constvars, *jaxpr.invars]
    if any(atom.aval.manual_axis_type.varying or any(atom.aval.sharding.spec) for atom in atoms):
        raise UnsupportedError("arrays that are split over devices")
    if sum(atom.aval.size for atom in atoms) > 2**13:
        raise UnsupportedError("large arrays")
    given = [graph.inputs(atom.aval) for atom in atoms]
    found = Interpreter(graph).run(jaxpr, given[fixed:], given[:fixed])
    inputs, outputs = ([flat([array]) for array in arrays] for arrays in (given, found))

    changed = [old != new for old, new in zip(inputs[fixed:], outputs[:carried], strict=False)]
    results = [new for new, wanted in zip(outputs, changed, strict=False) if wanted]
    needed = set(graph.needed_by(sum(results + outputs[carried:], [])))
    if any(graph.nodes[number].dtype not in (FLOAT, INT, BOOL) for number in needed):
        raise UnsupportedError("numbers that are not 32 bits wide")
    kept = [not needed.isdisjoint(numbers) for numbers in inputs]
    for place, wanted in enumerate(changed):
        kept[fixed + place] |= wanted
    some = lambda arrays, start: [one for place, one in enumerate(arrays, start) if kept[place]]
    end = fixed + carried
    step = kernel.Step(
        graph,
        fixed=some(inputs[:fixed], 0),
        carried=some(inputs[fixed:end], fixed),
        items=some(inputs[end:], end),
        following=some(outputs[:carried], fixed),
        stacked=outputs[carried:],
    )
    if not (step.items and all(step.stacked)):
        raise UnsupportedError("a step with no data, or with an empty output")
    return step, kept


def _in_kernel(
    step: kernel.Step, kept: list[bool], shapes: Any, fixed: Any, carry: Any, items: Any
) -> list[Array]:
    runs = len(items[0])

    def runs_last(array: Array, leading: int) -> Array:
        array = array.reshape(*array.shape[:leading], -1).astype(storage(array.dtype))
        padding = [(0, 0)] * leading + [(0, -runs % kernel.RUNS_A_BLOCK)]
        return jnp.pad(jnp.moveaxis(array, 0, -1), padding, mode="edge")

    arrays = [(array, 1) for array in fixed + carry] + [(array, 2) for array in items]
    results = iter(
        lax.platform_dependent(
            *(runs_last(*one) for one, wanted in zip(arrays, kept, strict=True) if wanted),
            cuda=functools.partial(kernel.in_one_kernel, step),
            default=functools.partial(kernel.in_xla, step),
        )
    )

    def runs_first(like: Any) -> Array:
        array = jnp.moveaxis(next(results)[..., :runs], -1, 0)
        return array.reshape(like.shape).astype(like.dtype)

    pairs = zip(carry, kept[len(fixed) :], strict=False)
    ends = [runs_first(array) if wanted else array for array, wanted in pairs]
    return ends + [runs_first(like) for like in shapes[len(carry) :]]


def _over_runs(function: Any, size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
    spread = lambda array, is_own: array if is_own else lax.broadcast(array, (size,))
    outputs = function(*jax.tree.map(spread, arguments, tuple(batched)))
    return outputs, [True] * len(outputs)


def _merging(function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Under another `vmap`, both axes are runs."""
    merging = custom_vmap(function)

    def merged(*arguments: Any) -> list[Array]:
        outer, inner = arguments[-1][0].shape[:2]
        join = lambda array: array.reshape(outer * inner, *array.shape[2:])
        outputs = merging(*jax.tree.map(join, arguments))
        return [array.reshape(outer, inner, *array.shape[1:]) for array in outputs]

    merging.def_vmap(functools.partial(_over_runs, merged))
    return merging
