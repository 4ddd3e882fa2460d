"""Running a sweep: in chunks that fit memory, sharded over every device."""

import functools
import hashlib
import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm.auto import tqdm

from ipmfilter.checks import require_count, require_key
from ipmfilter.sweeps.folder import Folder
from ipmfilter.sweeps.result import SweepResult

# Runs a device takes at once. A CPU is fastest while they stay in its cache.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 32_768

Run = Callable[[Array], dict[str, Array]]


def sweep(
    function: Callable[..., Any],
    seeds: int,
    grid: Mapping[str, Any] | None = None,
    *,
    key: Array | None = None,
    max_bytes: int = 2**30,
    chunk_size: int | None = None,
    checkpoint: str | Path | None = None,
    progress: bool = True,
) -> SweepResult:
    """Calls `function(key, **settings)` for every seed at every point of a grid.

    Seed i gets `jax.random.fold_in(key, i)` at every setting, so comparisons are paired.
    After `jax.distributed.initialize`, call it in every process; each gets the whole result.

    Args:
        function: returns an array, or a dict of arrays. It runs under `jit` and `vmap`.
        seeds: how many.
        grid: each setting's values. A list of numbers is traced, so all share one compilation.
            A dict from labels to anything, such as optimizers, compiles once an entry.
        key: where the seeds come from; `jax.random.key(0)` by default.
        max_bytes: the working memory that a chunk of runs may take on each device.
        chunk_size: the most runs on a device at once.
        checkpoint: a folder where finished chunks are kept. The same call resumes from it.
        progress: shows a tqdm bar.

    Example:
        >>> def spread(key, scale):
        ...     return jnp.std(scale * jax.random.normal(key, (1000,)))
        >>> result = sweep(spread, 100, {"scale": [1.0, 3.0]}, progress=False)
        >>> result.quantiles([0.5])["value"].round(1).tolist()
        [[1.0, 3.0]]
    """
    seeds, max_bytes = require_count("seeds", seeds), require_count("max_bytes", max_bytes)
    most = _CPU_CHUNK if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK
    most = most if chunk_size is None else require_count("chunk_size", chunk_size)
    key = jax.random.key(0) if key is None else require_key(key)
    axes, traced, choices = _read_grid(grid or {})
    shape = (*map(len, traced.values()), seeds)
    count = math.prod(shape)
    if count >= 2**31:
        raise ValueError(f"A sweep of {count:,} runs is past the limit of 2³¹. Split it by `key`.")

    variants = [
        dict(zip(choices, one, strict=True)) for one in itertools.product(*choices.values())
    ]
    runs = [jax.jit(functools.partial(_one_run, function, key, traced, shape, v)) for v in variants]
    outputs = _output_shapes(runs, axes)
    values = {n: np.empty((len(runs), count, *s.shape), s.dtype) for n, s in outputs.items()}
    folder = None if checkpoint is None else Folder(checkpoint, _fingerprint(runs, axes, seeds))

    with tqdm(
        total=count * len(runs), unit="run", disable=not progress or jax.process_index() > 0
    ) as bar:
        for variant, run in enumerate(runs):
            own = {name: array[variant] for name, array in values.items()}
            done = 0 if folder is None else folder.load_into(variant, own)
            bar.update(done)
            if done == count:
                continue
            chunk, size = _compile(run, count - done, most, max_bytes)
            for start in range(done, count, size):
                stop = min(start + size, count)
                for name, part in chunk(np.int32(start), np.int32(count - 1)).items():
                    own[name][start:stop] = np.asarray(part)[: stop - start]
                if folder is not None:
                    folder.save(
                        variant, start, {name: array[start:stop] for name, array in own.items()}
                    )
                bar.update(stop - start)

    stored = [*choices, *traced]
    order = [stored.index(name) for name in axes]
    for name, array in values.items():
        array = array.reshape(*map(len, choices.values()), *shape, *array.shape[2:])
        values[name] = np.moveaxis(array, order, list(range(len(order))))
    return SweepResult(axes | {"seed": list(range(seeds))}, values)


def _read_grid(
    grid: Mapping[str, Any],
) -> tuple[dict[str, list[Any]], dict[str, np.ndarray], dict[str, list[Any]]]:
    """Every axis's labels; the values of those that are traced; and of those that are not."""
    axes, traced, choices = {}, {}, {}
    for name, values in grid.items():
        if name in ("seed", "diverged"):
            raise ValueError(f"The name {name!r} is taken. Call the setting something else.")
        values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"grid[{name!r}] must be a list or a dict of values; got {values!r}.")
        axes[name] = labels = [v.item() if getattr(v, "shape", None) == () else v for v in values]
        if isinstance(values, Mapping):
            choices[name] = list(values.values())
        elif all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in labels):
            traced[name] = np.asarray(labels)
        elif all(isinstance(v, str | numbers.Real | None) for v in labels):
            choices[name] = labels
        else:
            raise TypeError(f"grid[{name!r}] holds objects. Give them labels: pass a dict.")
    return axes, traced, choices


def _one_run(
    function: Callable[..., Any],
    key: Array,
    traced: dict[str, np.ndarray],
    shape: tuple[int, ...],
    chosen: dict[str, Any],
    index: Array,
) -> dict[str, Array]:
    *places, seed = jnp.unravel_index(index, shape)
    settings = {name: jnp.asarray(traced[name])[i] for name, i in zip(traced, places, strict=True)}
    returned = function(jax.random.fold_in(key, seed), **settings, **chosen)
    outputs = {}
    for path, leaf in jax.tree.leaves_with_path(returned):
        leaf = jnp.asarray(leaf)
        if jnp.issubdtype(leaf.dtype, jnp.floating):  # NumPy's files hold no bfloat16
            leaf = leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32))
        outputs[jax.tree_util.keystr(path, simple=True, separator=".") or "value"] = leaf
    return outputs


def _output_shapes(runs: list[Any], axes: dict[str, list[Any]]) -> dict[str, Any]:
    first, *others = (run.eval_shape(np.int32(0)) for run in runs)
    describe = functools.partial(jax.tree.map, lambda leaf: (leaf.shape, leaf.dtype.name))
    for other in others:
        if describe(other) != describe(first):
            raise ValueError(
                f"Every run must return the same shapes; got {describe(first)} and "
                f"{describe(other)}."
            )
    if not first or first.keys() & {*axes, "seed", "diverged"}:
        raise ValueError(
            "`function` must return arrays, named unlike the settings, 'seed' and 'diverged'; "
            f"got {list(first)}."
        )
    return first


def _fingerprint(runs: list[Any], axes: dict[str, list[Any]], seeds: int) -> str:
    """The programs hold the key, the grid's numbers and all data that the function closes over."""
    digest = hashlib.sha256(repr((axes, seeds)).encode())
    for run in runs:
        digest.update(run.lower(np.int32(0)).as_text().encode())
    return digest.hexdigest()


def _compile(run: Any, count: int, most: int, max_bytes: int) -> tuple[Any, int]:
    """A program for one chunk of runs, and the chunk's size over all devices."""
    devices = jax.device_count()
    mesh = Mesh(np.array(jax.devices()), "runs")
    everywhere = NamedSharding(mesh, PartitionSpec())
    chunks = -(-count // (most * devices))
    each = -(-count // (chunks * devices))
    while True:

        def on_one_device(start: Array, last: Array, each: int = each) -> dict[str, Array]:
            first = start + jax.lax.axis_index("runs") * each
            # Unwrapped, so that `fit` sees the `vmap` and lays its arrays out for it.
            return jax.vmap(run.__wrapped__)(
                jnp.minimum(first + jnp.arange(each, dtype=jnp.int32), last)
            )

        sharded = jax.shard_map(
            on_one_device,
            mesh=mesh,
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec("runs"),
            check_vma=False,
        )
        program = (
            jax.jit(sharded, out_shardings=everywhere).lower(np.int32(0), np.int32(0)).compile()
        )
        memory = program.memory_analysis()
        needed = 0 if memory is None else memory.temp_size_in_bytes + memory.output_size_in_bytes
        if needed <= max_bytes:
            return program, each * devices
        if each == 1:
            raise ValueError(
                f"One run needs {needed:,} bytes, more than max_bytes={max_bytes:,}. Raise "
                "`max_bytes`."
            )
        each = max(1, int(0.9 * each * max_bytes / needed))
