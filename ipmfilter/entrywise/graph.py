"""A computation as a graph of operations on single numbers.

With each number then a vector over runs, it needs elementwise operations only. An array here is
a NumPy array of node numbers, so moving its entries about costs nothing.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipmfilter.entrywise.elementary import NATIVE

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(bool)
_MOST_NODES = 30_000
_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge"}


class UnsupportedError(Exception):
    """The function has an operation, a dtype or a size that no graph can take."""


class Loop(NamedTuple):
    """While `goes_on` holds in a run, its `carried` inputs take the values of `following`."""

    carried: tuple[int, ...]
    first: tuple[int, ...]
    following: tuple[int, ...]
    goes_on: int


class Node(NamedTuple):
    operation: str  # one of `NATIVE`, or "input", "constant", "convert" or "loop"
    operands: tuple[int, ...]
    dtype: np.dtype
    value: Any = None  # an input's number; a constant's bytes; a loop and which result of it


class Graph:
    """Nodes in the order of evaluation. Equal ones are shared, and constant ones folded."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            if len(self.nodes) == _MOST_NODES:
                raise UnsupportedError("too many operations")
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def inputs(self, like: Any) -> np.ndarray:
        new = lambda: self.add(Node("input", (), like.dtype, len(self.nodes)))
        return np.array([new() for _ in range(like.size)], int).reshape(like.shape)

    def constant(self, value: Any, dtype: Any = None) -> np.ndarray:
        value = np.asarray(value, dtype)
        numbers = [self.add(Node("constant", (), value.dtype, v.tobytes())) for v in value.flat]
        return np.array(numbers, int).reshape(value.shape)

    def value(self, number: int) -> Any:
        """Of a constant; otherwise None."""
        node = self.nodes[number]
        return np.frombuffer(node.value, node.dtype)[0] if node.operation == "constant" else None

    def apply(self, operation: str, *operands: np.ndarray, dtype: Any = None) -> np.ndarray:
        arrays = np.broadcast_arrays(*operands)
        entries = zip(*(array.ravel().tolist() for array in arrays), strict=True)
        numbers = [self._entry(operation, group, dtype) for group in entries]
        return np.array(numbers, int).reshape(arrays[0].shape)

    def _entry(self, operation: str, operands: tuple[int, ...], dtype: Any) -> int:
        own = self.nodes[operands[-1]].dtype
        dtype = BOOL if operation in _PREDICATES else own if dtype is None else dtype
        values = [self.value(operand) for operand in operands]
        if operation == "convert" and dtype == own:
            return operands[0]
        if operation == "where" and (values[0] is not None or operands[1] == operands[2]):
            return operands[1 if values[0] else 2]
        if all(value is not None for value in values):
            with np.errstate(all="ignore"):
                result = values[0] if operation == "convert" else NATIVE[operation][0](*values)
                return int(self.constant(np.asarray(result).astype(dtype)))
        is_logical = operation in ("and", "or") and dtype == BOOL
        if is_logical or operation in ("add", "mul"):
            for value, known, other in zip(values, operands, operands[::-1], strict=True):
                if value is not None and value == (operation in ("mul", "and")):
                    return other
                if value is not None and is_logical:
                    return known
        return self.add(Node(operation, operands, dtype))

    def needed_by(self, outputs: Iterable[int], known: Container[int] | None = None) -> list[int]:
        """In the order of evaluation. Given those that are `known`, loops are not looked into."""
        needed, waiting = set(), list(outputs)
        while waiting:
            number = waiting.pop()
            if number in needed or (known is not None and number in known):
                continue
            needed.add(number)
            operation, operands, _, value = self.nodes[number]
            waiting += operands
            if operation == "loop" and known is None:
                waiting += [*value[0].following, value[0].goes_on]
        return sorted(needed)


class Evaluator(NamedTuple):
    """Computes nodes, each as a vector over some runs."""

    graph: Graph
    runs: int
    # Gives each thread its own entry. A loop must carry such vectors, and in JAX 0.10 a choice
    # between bare constants loses its sign.
    laid_out: Callable[[Array], Array]

    def __call__(self, known: dict[int, Array], outputs: Sequence[int]) -> list[Array]:
        """Adds to what is `known`."""
        for number in self.graph.needed_by(outputs, known):
            operation, operands, dtype, value = self.graph.nodes[number]
            arrays = [known[operand] for operand in operands]
            if operation == "constant":
                full = lax.full((self.runs,), self.graph.value(number), storage(dtype))
                known[number] = converted(self.laid_out(full), dtype)
            elif operation == "convert":
                known[number] = converted(arrays[0], dtype)
            elif operation != "loop":
                known[number] = NATIVE[operation][1](*arrays)
            else:
                if value[0] not in known:
                    known[value[0]] = self._run(known, value[0])  # type: ignore[assignment]
                known[number] = known[value[0]][value[1]]
        return [known[number] for number in outputs]

    def stored(self, arrays: Iterable[Array]) -> list[Array]:
        return [self.laid_out(converted(one, storage(one.dtype))) for one in arrays]

    def restored(self, numbers: Iterable[int], arrays: Iterable[Array]) -> dict[int, Array]:
        pairs = zip(numbers, arrays, strict=True)
        return {number: converted(one, self.graph.nodes[number].dtype) for number, one in pairs}

    def _run(self, known: dict[int, Array], loop: Loop) -> list[Array]:
        def turn(last: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            inside = known | self.restored(loop.carried, last[1])
            return checked(self(inside, loop.following))

        def checked(values: list[Array]) -> tuple[Array, list[Array]]:
            (goes_on,) = self(known | dict(zip(loop.carried, values, strict=True)), [loop.goes_on])
            return jnp.max(self.laid_out(converted(goes_on, FLOAT))), self.stored(values)

        _, ends = lax.while_loop(lambda last: last[0] > 0, turn, checked(self(known, loop.first)))
        return list(self.restored(loop.carried, ends).values())


def storage(dtype: Any) -> np.dtype:
    return INT if dtype == BOOL else dtype


def converted(array: Array, dtype: Any) -> Array:
    if array.dtype == dtype:
        return array
    if array.dtype == BOOL:
        return array.astype(INT).astype(dtype)
    return lax.ne(array, lax.full_like(array, 0)) if dtype == BOOL else array.astype(dtype)
