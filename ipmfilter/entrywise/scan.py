"""`lax.scan` that becomes one GPU kernel under `vmap`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from ipmfilter import backend
from ipmfilter.entrywise import kernel
from ipmfilter.entrywise.graph import BOOL, FLOAT, INT, Graph, UnsupportedError, storage
from ipmfilter.entrywise.interpreter import Interpreter, flat

_MOST_PARAMETERS = 10
_MOST_COPIED = 2**26  # entries, to fill a block with runs that share their rows or are few


def is_suitable(parameters: int, dtype: Any) -> bool:
    return parameters <= _MOST_PARAMETERS and dtype == FLOAT and backend.runs_mosaic_gpu()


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

    def side_by_side(runs: int, own: Any, *arguments: list[Array]) -> list[Array]:
        if not any(jax.tree.leaves(own)):
            return plain(*arguments)
        vmapped = jax.vmap(plain, jax.tree.map(lambda is_own: 0 if is_own else None, own))
        pairs = zip(arguments[2], own[2], strict=True)
        widened = sum(array.size for array, is_own in pairs if not is_own) * kernel.RUNS_A_BLOCK
        widened += sum(array.size for array in arguments[2]) * (kernel.RUNS_A_BLOCK // runs)
        if widened > _MOST_COPIED:
            return vmapped(*arguments)
        return _in_kernel(step, kept, jax.eval_shape(vmapped, *arguments), own, arguments)

    whole = jax.custom_jvp(_batchable(side_by_side, 1, jax.tree.map(lambda _: False, arguments)))
    whole.defjvp(functools.partial(_plain_derivative, plain), symbolic_zeros=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), whole(*arguments))


def _plain_derivative(plain: Callable[..., list[Array]], primals: Any, tangents: Any) -> Any:
    leaves, structure = jax.tree.flatten(primals)
    slopes = dict(enumerate(jax.tree.leaves(tangents)))
    moving = {n: slope for n, slope in slopes.items() if not isinstance(slope, SymbolicZero)}

    def of_moving(moved: dict[int, Array]) -> list[Array]:
        return plain(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

    outputs, changes = jax.jvp(of_moving, ({n: leaves[n] for n in moving},), (moving,))
    # `vmap` must find each output to differ between runs, as it does from the kernel.
    tie = jnp.any(jnp.concatenate([leaf.ravel()[:1] != leaf.ravel()[:1] for leaf in leaves]))
    return [lax.select(tie, output, output) for output in outputs], changes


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
    step: kernel.Step, kept: list[bool], shapes: Any, own: Any, arguments: Any
) -> list[Array]:
    runs, (fixed, carry, items) = len(shapes[0]), arguments
    widen = lambda array, is_own, size: array if is_own else lax.broadcast(array, (size,))
    carry = [widen(*pair, runs) for pair in zip(carry, own[1], strict=True)]

    def runs_last(array: Array, is_own: bool, leading: int) -> Array:
        """What all runs share is copied for one block of them only."""
        array = widen(array, is_own, 1)
        array = array.reshape(*array.shape[:leading], -1).astype(storage(array.dtype))
        padding = [(0, 0)] * leading + [(0, -len(array) % kernel.RUNS_A_BLOCK)]
        return jnp.pad(jnp.moveaxis(array, 0, -1), padding, mode="edge")

    arrays = zip(
        fixed + carry + items,
        own[0] + [True] * len(carry) + own[2],
        [1] * len(fixed + carry) + [2] * len(items),
        strict=True,
    )
    width = runs + -runs % kernel.RUNS_A_BLOCK
    results = iter(
        lax.platform_dependent(
            *(runs_last(*one) for one, wanted in zip(arrays, kept, strict=True) if wanted),
            cuda=functools.partial(kernel.in_one_kernel, step, width),
            default=functools.partial(kernel.in_xla, step, width),
        )
    )

    def runs_first(like: Any) -> Array:
        array = jnp.moveaxis(next(results)[..., :runs], -1, 0)
        return array.reshape(like.shape).astype(like.dtype)

    pairs = zip(carry, kept[len(fixed) :], strict=False)
    ends = [runs_first(array) if wanted else array for array, wanted in pairs]
    return ends + [runs_first(like) for like in shapes[len(carry) :]]


def _batchable(function: Callable[..., list[Array]], runs: int, own: Any) -> Callable[..., Any]:
    """`function(runs, own, *arguments)`, where each further `vmap` adds to the runs.

    The arrays that `own` marks have a first axis of runs. If any has, so have the outputs.
    """
    batchable = custom_vmap(functools.partial(function, runs, own))
    inner = (runs,) if any(jax.tree.leaves(own)) else ()

    @batchable.def_vmap
    def merged(size: int, batched: Any, *arguments: Any) -> tuple[list[Array], list[bool]]:
        def join(array: Array, is_own: bool, is_batched: bool) -> Array:
            if not (is_own or is_batched):
                return array
            shape = array.shape[is_own + is_batched :]
            array = array.reshape(size if is_batched else 1, runs if is_own else 1, *shape)
            return jnp.broadcast_to(array, (size, runs, *shape)).reshape(size * runs, *shape)

        whole = _batchable(function, size * runs, jax.tree.map(operator.or_, own, tuple(batched)))
        outputs = whole(*jax.tree.map(join, arguments, own, tuple(batched)))
        return [one.reshape(size, *inner, *one.shape[1:]) for one in outputs], [True] * len(outputs)

    return batchable
