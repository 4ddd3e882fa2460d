"""From a traced JAX program to a graph. A branch becomes a choice, and a short scan is unrolled."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ipmfilter.entrywise.elementary import NATIVE, STAND_INS
from ipmfilter.entrywise.graph import BOOL, FLOAT, INT, Graph, Loop, Node, UnsupportedError

Entries = np.ndarray  # of node numbers

_MOST_TURNS = 16
_MOVES = {"broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split"}
_MOVES |= {"squeeze", "stack", "tile", "transpose", "unstack"}
_UNCHANGED = {"copy", "name", "optimization_barrier", "stop_gradient"}
_CALLS = {"closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_CALLS |= {"eval_jaxpr", "jit", "remat2"}
_FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or"}


class Interpreter:
    """`reached` is the node that tells in which runs this part of the program counts."""

    def __init__(self, graph: Graph, reached: Entries | None = None):
        self.graph, self.apply = graph, graph.apply
        self.reached = graph.constant(True) if reached is None else reached

    def run(
        self, program: Any, arguments: Sequence[Entries], consts: Sequence[Entries] | None = None
    ) -> list[Entries]:
        jaxpr = getattr(program, "jaxpr", program)
        if consts is None:
            consts = [self.graph.constant(value) for value in getattr(program, "consts", ())]
        known = dict(zip(jaxpr.constvars, consts, strict=True))
        known.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Entries:
            is_literal = isinstance(atom, Literal)
            return self.graph.constant(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, map(np.asarray, outputs), strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Entries]) -> Sequence[Entries]:
        name, options = equation.primitive.name, equation.params
        if equation.effects or any(
            not isinstance(atom.aval.dtype, np.dtype) for atom in equation.outvars
        ):
            raise UnsupportedError(name)
        if name in _UNCHANGED:
            return inputs
        if name in _CALLS:
            inner = next(options[key] for key in ("jaxpr", "call_jaxpr", "call") if key in options)
            return self.run(inner, inputs)
        if name == "call_hi_primitive":  # such as `custom_root`, from JAX 0.12 on
            expand = functools.partial(equation.primitive.to_lojax, **options)
            return self.run(jax.make_jaxpr(expand)(*(a.aval for a in equation.invars)), inputs)
        if name == "cond":
            return self._branch(options["branches"], inputs[0], inputs[1:])
        if name == "scan":
            return self._scan(equation, inputs)
        if name == "while":
            return self._while(options, inputs)
        return _moved(equation, inputs) if name in _MOVES else [self._array(equation, inputs)]

    def _array(self, equation: Any, inputs: list[Entries]) -> Entries:
        name, options, out = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name == "platform_index":  # every platform's branch computes the same
            return self.graph.constant(len(options["platforms"]) - 1, INT)
        if name == "iota":
            return self.graph.constant(_now(equation))
        if name == "convert_element_type":
            return self.apply("convert", inputs[0], dtype=out.dtype)
        if name == "select_n":
            return self._chosen(inputs[0], inputs[1:])
        if (fold := _FOLDS.get(name.removeprefix("reduce_"))) and "axes" in options:
            parts = _along(inputs[0], options["axes"])
            return functools.reduce(functools.partial(self.apply, fold), parts)
        if name == "argmax":
            return self._argmax(_along(inputs[0], options["axes"]))
        if name == "dot_general":
            return self._product(inputs, options["dimension_numbers"]).reshape(out.shape)
        if name == "dynamic_slice":
            return self._window(inputs[0], inputs[1:], out.shape)
        if name in ("gather", "scatter", "dynamic_update_slice"):
            return self._at_known_places(equation, inputs)
        if name in NATIVE:
            return self.apply(name, *inputs)
        if name not in STAND_INS or (name == "div" and out.dtype != FLOAT):
            raise UnsupportedError(name)
        extra = [options["y"]] if "y" in options else []
        shapes = (jax.ShapeDtypeStruct(out.shape, atom.aval.dtype) for atom in equation.invars)
        return self.run(_stand_in(name, tuple(shapes), *extra), np.broadcast_arrays(*inputs))[0]

    def _chosen(self, index: Entries, choices: Sequence[Entries]) -> Entries:
        """Like `lax.switch`, it clips the index."""
        if index.size and self.graph.nodes[index.flat[0]].dtype == BOOL:
            return self.apply("where", index, choices[1], choices[0])
        chosen = choices[0]
        for place, choice in enumerate(choices[1:], 1):
            chosen = self.apply("where", self._compare("ge", index, place), choice, chosen)
        return chosen

    def _compare(self, how: str, index: Entries, place: int) -> Entries:
        return self.apply(how, self.apply("convert", index, dtype=INT), self._integer(place))

    def _integer(self, value: Any) -> Entries:
        return self.graph.constant(value, INT)

    def _branch(self, branches: Any, index: Entries, inputs: Any) -> list[Entries]:
        if (known := self.graph.value(int(index))) is not None:
            return self.run(branches[known], inputs)
        results = []
        for place, branch in enumerate(branches):
            reached = self.apply("and", self.reached, self._compare("eq", index, place))
            results.append(Interpreter(self.graph, reached).run(branch, inputs))
        return [self._chosen(index, choices) for choices in zip(*results, strict=True)]

    def _scan(self, equation: Any, inputs: list[Entries]) -> list[Entries]:
        options, body = equation.params, equation.params["jaxpr"]
        if not 0 < options["length"] <= _MOST_TURNS:
            raise UnsupportedError(f"a scan of {options['length']} turns")
        # What is scanned over, or stacked, has one more axis outside the body than inside.
        whole = lambda outer, inner: sum(
            a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True)
        )
        given = whole(equation.invars, body.jaxpr.invars)
        carried = whole(equation.outvars, body.jaxpr.outvars)
        fixed, carry, stacked = inputs[: given - carried], inputs[given - carried : given], {}
        for turn in range(options["length"])[:: -1 if options["reverse"] else 1]:
            items = [np.asarray(array[turn]) for array in inputs[given:]]
            outputs = self.run(body, [*fixed, *carry, *items])
            carry, stacked[turn] = outputs[:carried], outputs[carried:]
        return [*carry, *map(np.stack, zip(*(stacked[t] for t in sorted(stacked)), strict=True))]

    def _while(self, options: Any, inputs: list[Entries]) -> list[Entries]:
        split, end = options["cond_nconsts"], options["cond_nconsts"] + options["body_nconsts"]
        body, first = options["body_jaxpr"], inputs[end:]
        carried = [self.graph.inputs(atom.aval) for atom in body.jaxpr.outvars]
        (goes_on,) = self.run(options["cond_jaxpr"], [*inputs[:split], *carried])
        if goes_on.ndim:
            raise UnsupportedError("a loop under an inner vmap")
        goes_on = self.apply("and", self.reached, goes_on)
        turned = Interpreter(self.graph, goes_on).run(body, [*inputs[split:end], *carried])
        following = [self.apply("where", goes_on, *p) for p in zip(turned, carried, strict=True)]
        loop = Loop(tuple(flat(carried)), tuple(flat(first)), tuple(flat(following)), int(goes_on))
        ends = {
            number: self.graph.add(
                Node("loop", loop.first, self.graph.nodes[number].dtype, (loop, place))
            )
            for place, number in enumerate(loop.carried)
        }
        return [np.vectorize(ends.get, otypes=[int])(array) for array in carried]

    def _argmax(self, parts: list[Entries]) -> Entries:
        parts = [self.apply("convert", part, dtype=FLOAT) for part in parts]
        best, index = parts[0], self._integer(np.zeros(parts[0].shape))
        for place, part in enumerate(parts[1:], 1):
            larger = self.apply("gt", part, best)
            best = self.apply("where", larger, part, best)
            index = self.apply("where", larger, self._integer(place), index)
        return index

    def _product(self, factors: list[Entries], dimensions: Any) -> Entries:
        def arranged(array: Entries, summed: Any, batched: Any) -> Entries:
            sizes = (math.prod(array.shape[axis] for axis in axes) for axes in (summed, batched))
            first = np.moveaxis(array, (*summed, *batched), range(len(summed) + len(batched)))
            return first.reshape(*sizes, -1)

        if not all(factor.size for factor in factors):
            raise UnsupportedError("an empty array")
        left, right = map(arranged, factors, *dimensions)
        terms = self.apply("mul", left[..., None], right[:, :, None])
        return functools.reduce(functools.partial(self.apply, "add"), terms)

    def _window(self, array: Entries, starts: list[Entries], shape: tuple[int, ...]) -> Entries:
        for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
            firsts = range(array.shape[axis] - size + 1)
            array = self._chosen(start, [array.take(range(n, n + size), axis) for n in firsts])
        return array

    def _at_known_places(self, equation: Any, inputs: list[Entries]) -> Entries:
        name, arrays = equation.primitive.name, [array.astype(INT) for array in inputs]
        for which in range(2, len(inputs)) if name == "dynamic_update_slice" else [1]:
            places = list(map(self.graph.value, inputs[which].flat))
            if any(place is None for place in places):
                raise UnsupportedError(f"{name} at places that the data decides")
            arrays[which] = np.array(places, INT).reshape(inputs[which].shape)
        moved = _now(equation, *arrays, **{"fill_value": -1} if name == "gather" else {})
        if np.any(moved < 0):
            raise UnsupportedError("an index out of bounds")
        return moved


def flat(arrays: Sequence[Entries]) -> list[int]:
    return [number for array in arrays for number in array.ravel().tolist()]


@functools.cache
def _stand_in(name: str, shapes: tuple[Any, ...], *extra: int) -> Any:
    return jax.make_jaxpr(lambda *arrays: STAND_INS[name](*arrays, *extra))(*shapes)


def _now(equation: Any, *arrays: np.ndarray, **changes: Any) -> Any:
    with jax.ensure_compile_time_eval():
        outputs = equation.primitive.bind(*arrays, **equation.params | changes)
    return jax.tree.map(np.asarray, outputs)


def _moved(equation: Any, inputs: list[Entries]) -> list[Entries]:
    """Moving the nodes' numbers shows where each entry goes. NumPy spares a compilation."""
    name, options, shape = equation.primitive.name, equation.params, equation.outvars[0].aval.shape
    if name == "broadcast_in_dim":
        sizes = dict(zip(options["broadcast_dimensions"], inputs[0].shape, strict=True))
        kept = [sizes.get(axis, 1) for axis in range(len(shape))]
        return [np.broadcast_to(inputs[0].reshape(kept), shape)]
    if name == "squeeze" or (name == "reshape" and options["dimensions"] is None):
        return [inputs[0].reshape(shape)]
    if name == "slice" and options["strides"] is None:
        return [inputs[0][tuple(map(slice, options["start_indices"], options["limit_indices"]))]]
    return jax.tree.leaves(_now(equation, *(array.astype(INT) for array in inputs)))


def _along(array: Entries, axes: Sequence[int]) -> list[Entries]:
    if not array.size:
        raise UnsupportedError("an empty array")
    first = np.moveaxis(array, axes, range(len(axes)))
    return list(map(np.asarray, first.reshape(-1, *first.shape[len(axes) :])))
