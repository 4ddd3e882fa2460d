"""A chunk of runs: sized to fit memory, and spread over every device or core."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

# Runs a core or an accelerator takes at once. A core is fastest while they stay in its cache.
_CORE_RUNS, _ACCELERATOR_RUNS = 512, 32_768


class Chunks(NamedTuple):
    program: Callable[[Any, Any], dict[str, Array]]
    runs_a_call: int
    calls: int  # side by side, each from its own thread

    @property
    def size(self) -> int:
        return self.runs_a_call * self.calls

    def run(self, start: int, stop: int) -> dict[str, np.ndarray]:
        def call(first: int) -> dict[str, np.ndarray]:
            return jax.device_get(self.program(np.int32(first), np.int32(stop - 1)))

        firsts = range(start, stop, self.runs_a_call)
        with ThreadPoolExecutor(self.calls) as pool:
            others = pool.map(call, firsts[1:])
            parts = [call(start), *others]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: stop - start], *parts)


def _free_cores() -> int:
    """XLA spreads a program's small kernels over cores poorly, so each core gets its own call.

    With several devices, calls in flight together could deadlock in their collectives.
    """
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_chunks(run: Any, count: int, most: int | None, max_bytes: int) -> Chunks:
    """For `count` runs in all, with at most `most` runs and `max_bytes` on a device at once."""
    devices, calls = jax.device_count(), _free_cores()
    if most is None:
        most = calls * _CORE_RUNS if jax.default_backend() == "cpu" else _ACCELERATOR_RUNS
    chunks = -(-count // (most * devices))
    at_once = -(-count // (chunks * devices))
    calls = min(calls, at_once)
    each = min(-(-at_once // calls), most // calls)
    while True:
        program = _compile(run, each)
        memory = program.memory_analysis()
        needed = 0 if memory is None else memory.temp_size_in_bytes + memory.output_size_in_bytes
        if needed * calls <= max_bytes or (each == 1 and needed <= max_bytes):
            return Chunks(program, each * devices, min(calls, max_bytes // max(needed, 1)))
        if each == 1:
            raise ValueError(
                f"One run needs {needed:,} bytes, more than max_bytes={max_bytes:,}. Raise "
                "`max_bytes`."
            )
        each = max(1, int(0.9 * each * max_bytes / (needed * calls)))


def _compile(run: Any, each: int) -> Any:
    def on_one_device(start: Array, last: Array) -> dict[str, Array]:
        first = start + jax.lax.axis_index("runs") * each
        indices = jnp.minimum(first + jnp.arange(each, dtype=jnp.int32), last)
        # Unwrapped, so that `fit` sees the `vmap` and lays its arrays out for it.
        return jax.vmap(run.__wrapped__)(indices)

    mesh = Mesh(np.array(jax.devices()), "runs")
    sharded = jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec("runs"),
        check_vma=False,
    )
    everywhere = NamedSharding(mesh, PartitionSpec())
    return jax.jit(sharded, out_shardings=everywhere).lower(np.int32(0), np.int32(0)).compile()
