"""A long block that its kernel cannot take whole, in stages that grow.

A filter's first rows change its belief too much for one factorisation. Each later stage starts
from a belief that holds a fair share of its own information, and usually needs one try.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import in_groups, rarely, scan_where, ungrouped
from ipmfilter.model.rows import Rows

State = TypeVar("State")
_GROWTH = 16


def in_stages(
    attempt: Callable[[State, Rows], tuple[Array, Callable[[], tuple[State, Any]]]],
    smaller: Callable[[State, Rows], tuple[State, Any]],
    size: int,
    breaks: Iterable[int],
    state: State,
    rows: Rows,
    blank: Any,
) -> tuple[State, Any]:
    """`attempt` says whether it is sound, and how to finish. `smaller` takes any `size` rows.

    Both give each row an output, and `blank` has the shapes of those. A stage ends at each of the
    `breaks`, which count rows.
    """
    count = len(rows.target)
    blocks, places = -(-count // size), jnp.arange(count, dtype=jnp.int32) // size

    def stage(last: tuple[State, Any, Array], aim: Array, end: Array) -> Any:
        """Tries the blocks from `done` up to `aim`, or else takes those up to `end` in turn."""
        state, outputs, done = last
        inside = (places >= done) & (places < aim)
        chosen = rows._replace(
            weight=jnp.where(inside[:, None], rows.weight, 0),
            elapsed=jnp.where(inside, rows.elapsed, 0),
        )
        sound, finish = attempt(state, chosen)

        def in_turn() -> tuple[State, Any, Array]:
            numbers = jnp.arange(blocks, dtype=jnp.int32)
            skipped = jax.tree.map(lambda field: field[:size], blank)
            wanted = (numbers >= done) & (numbers < end)
            new, found = scan_where(smaller, state, in_groups(rows, size), wanted, skipped)
            return new, ungrouped(found, count), end

        state, found, reached = rarely(~sound, in_turn, lambda: (*finish(), aim))
        later = lambda new, old: jnp.where((places >= done)[:, None], new, old)
        return state, jax.tree.map(later, found, outputs), reached

    def advance(last: Any, ends: tuple[Array, Array]) -> tuple[Any, None]:
        return rarely(last[2] < blocks, lambda: stage(last, *ends), lambda: last), None

    marked = {row // size for row in breaks if row % size == 0}
    ends = sorted(end for end in marked | {_GROWTH**n for n in range(8)} if end < blocks)
    aims = [blocks, *ends[1:], blocks]  # the first try is at the whole
    stages = jnp.array(aims, jnp.int32), jnp.array([*ends, blocks], jnp.int32)
    return lax.scan(advance, (state, blank, jnp.int32(0)), stages)[0][:2]
