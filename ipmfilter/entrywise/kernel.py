"""A step's graph as a loop over time.

All arrays here have their entries flat, and runs last. One that all runs share has a block of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.entrywise.graph import Evaluator, Graph, storage

RUNS_A_BLOCK = 128  # the threads of a warpgroup

Numbers = list[list[int]]  # for each array, its entries' nodes
#: From the turn, the carried vectors and a reader of that turn's items, to the next and outputs.
Turn = Callable[[list[Array], Callable[[int, int], Array]], tuple[list[Array], list[Array]]]


class Step(NamedTuple):
    """(fixed, carried, items) to (following, stacked)."""

    graph: Graph
    fixed: Numbers
    carried: Numbers
    items: Numbers
    following: Numbers
    stacked: Numbers

    def shapes(self, turns: int, runs: int, given: Sequence[Array]) -> list[Any]:
        """Of the final carry and the stacked outputs."""
        carry = given[len(self.fixed) :][: len(self.carried)]
        kinds = (self.graph.nodes[numbers[0]].dtype for numbers in self.stacked)
        return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in carry] + [
            jax.ShapeDtypeStruct((turns, len(numbers), runs), storage(kind))
            for numbers, kind in zip(self.stacked, kinds, strict=True)
        ]


def _looped(
    step: Step, evaluate: Evaluator, read: Callable[[int, int], Array], loop: Callable[..., Any]
) -> list[list[Array]]:
    """The final carry. `loop(turn, start)` repeats a `Turn`, and keeps its outputs."""
    join = lambda arrays: [number for numbers in arrays for number in numbers]
    pairs = zip(join(step.carried), join(step.following), strict=True)
    changes = {old: new for old, new in pairs if old != new}
    outputs = [*changes.values(), *join(step.stacked)]
    needed = {*step.graph.needed_by(outputs), *join(step.carried)}

    def load(arrays: Numbers, read: Callable[[int, int], Array]) -> dict[int, Array]:
        found = {
            number: read(which, place)
            for which, numbers in enumerate(arrays)
            for place, number in enumerate(numbers)
            if number in needed
        }
        return evaluate.restored(found, found.values())

    def turn(carry: list[Array], read: Callable[[int, int], Array]) -> tuple[list, list]:
        inside = known | evaluate.restored(changes, carry) | load(step.items, read)
        following = evaluate.stored(evaluate(inside, list(changes.values())))
        return following, [evaluate.stored(evaluate(inside, one)) for one in step.stacked]

    known = load(step.fixed + step.carried, read)
    known |= evaluate.restored(
        changes, loop(turn, evaluate.stored(map(known.__getitem__, changes)))
    )
    return [evaluate.stored(map(known.__getitem__, numbers)) for numbers in step.carried]


def in_xla(step: Step, runs: int, *given: Array) -> list[Array]:
    """For any device, though far slower than `vmap`."""
    arrays = [jnp.tile(array, runs // array.shape[-1]) for array in given]
    items = arrays[len(step.fixed) + len(step.carried) :]
    stacked: list[Array] = []

    def loop(turn: Turn, start: list[Array]) -> list[Array]:
        def advance(carry: list[Array], item: Any) -> Any:
            return turn(carry, lambda which, place: item[which][place])

        end, outputs = lax.scan(advance, start, items)
        stacked.extend(jnp.stack(entries, axis=1) for entries in outputs)
        return end

    evaluate = Evaluator(step.graph, runs, lambda same: same)
    final = _looped(step, evaluate, lambda which, place: arrays[which][place], loop)
    return [*map(jnp.stack, final), *stacked]


def in_one_kernel(step: Step, runs: int, *arrays: Array) -> list[Array]:
    """With the state in registers. The runs are a multiple of `RUNS_A_BLOCK`."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu as gpu

    layout = gpu.Layout.WG_STRIDED((RUNS_A_BLOCK,), vec_size=1)
    evaluate = Evaluator(step.graph, RUNS_A_BLOCK, lambda array: gpu.layout_cast(array, layout))
    turns = len(arrays[-1])

    def kernel(*refs: Any) -> None:
        items = refs[len(step.fixed) + len(step.carried) : len(arrays)]
        finals, stacks = (
            refs[len(arrays) :][: len(step.carried)],
            refs[len(arrays) :][len(step.carried) :],
        )
        mine = pallas.ds(lax.axis_index("block") * RUNS_A_BLOCK, RUNS_A_BLOCK)

        def read(ref: Any, *index: Any) -> Array:
            index += (mine if ref.shape[-1] == runs else pallas.ds(0, RUNS_A_BLOCK),)
            where: Any = (ref.at[index],)
            if jax.__version_info__ < (0, 11, 2):
                where = ref, index
            return gpu.load(*where, layout=layout, optimized=False)

        def item(time: Array | int) -> list[list[Array]]:
            return [[read(ref, time, place) for place in range(ref.shape[1])] for ref in items]

        def write(refs: Any, values: Any, *index: Any) -> None:
            for ref, entries in zip(refs, values, strict=True):
                for place, entry in enumerate(entries):
                    ref[(*index, place, mine)] = entry

        def loop(turn: Turn, start: list[Array]) -> list[Array]:
            def advance(time: Array, last: Any) -> Any:
                following = item(jnp.minimum(time + 1, turns - 1))  # arrives during this turn
                carry, outputs = turn(last[0], lambda which, place: last[1][which][place])
                write(stacks, outputs, time)
                return carry, following

            return lax.fori_loop(0, turns, advance, (start, item(0)))[0]

        write(finals, _looped(step, evaluate, lambda which, place: read(refs[which], place), loop))

    grid: Any = {"grid": (runs // RUNS_A_BLOCK,), "grid_names": ("block",)}
    # JAX 0.12's default would infer the layouts that are stated here, and take five times as long.
    lanes = gpu.CompilerParams(lowering_semantics=gpu.LoweringSemantics.Lane)
    shapes = step.shapes(turns, runs, arrays)
    return list(gpu.kernel(kernel, out_type=shapes, compiler_params=lanes, **grid)(*arrays))
