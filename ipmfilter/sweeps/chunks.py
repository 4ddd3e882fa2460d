"""A chunk of runs: sized to fit memory, and spread over every device or core."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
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


def _shares(mesh: Mesh) -> int:
    return 1 if mesh.explicit_axes else mesh.size


def mesh_context(arrays: Iterable[Any]) -> AbstractContextManager:
    """Leaves a mesh of explicit axes, unless one of these arrays is tied to it."""
    meshes = (jax.typeof(one).sharding.mesh for one in arrays if isinstance(one, jax.Array))
    if not jax.sharding.get_abstract_mesh().explicit_axes or any(m.explicit_axes for m in meshes):
        return nullcontext()
    return jax.set_mesh(None)


def compile_chunks(run: Any, count: int, most: int | None, max_bytes: int, in_turn: bool) -> Chunks:
    """For `count` runs in all, with at most `most` runs and `max_bytes` on a device at once."""
    mesh, calls = jax.sharding.get_mesh(), _free_cores()
    if mesh.empty:
        mesh = Mesh(np.array(jax.devices()), "runs")
    else:  # the user's arrays are tied to it, and other threads would not see it
        calls = 1
    devices = _shares(mesh)
    if most is None:
        most = calls * _CORE_RUNS if jax.default_backend() == "cpu" else _ACCELERATOR_RUNS
    chunks = -(-count // (most * devices))
    at_once = -(-count // (chunks * devices))
    calls = min(calls, at_once)
    each = min(-(-at_once // calls), most // calls)
    while True:
        program = _compile(run, each, mesh, in_turn)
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


def _compile(run: Any, each: int, mesh: Mesh, in_turn: bool) -> Any:
    split, everywhere = PartitionSpec(mesh.axis_names), PartitionSpec()

    def run_all(indices: Array) -> dict[str, Array]:
        # Unwrapped, so that `fit` sees the `vmap` and lays its arrays out for it.
        one = run.__wrapped__
        return jax.lax.map(one, indices) if in_turn else jax.vmap(one)(indices)

    def chunk(start: Array, last: Array) -> dict[str, Array]:
        indices = jnp.minimum(start + jnp.arange(each * _shares(mesh), dtype=jnp.int32), last)
        if mesh.explicit_axes:  # `shard_map` cannot close over its arrays, so each device does all
            return run_all(indices)
        settings: Any = {"mesh": mesh, "in_specs": split, "out_specs": split, "check_vma": False}
        return jax.shard_map(run_all, **settings)(indices)

    program = jax.jit(chunk, out_shardings=NamedSharding(mesh, everywhere))
    return program.lower(np.int32(0), np.int32(0)).compile()
