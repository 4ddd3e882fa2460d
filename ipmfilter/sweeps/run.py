"""`sweep`: from a grid of settings to runs, and from their outputs to a result."""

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
from tqdm.auto import tqdm

from ipmfilter.checks import require_count, require_key
from ipmfilter.fingerprint import digest
from ipmfilter.sharding import whole
from ipmfilter.sweeps.chunks import compile_chunks, mesh_context
from ipmfilter.sweeps.folder import Folder
from ipmfilter.sweeps.result import SweepResult
from ipmfilter.traces import constants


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
    most = None if chunk_size is None else require_count("chunk_size", chunk_size)
    key = jax.random.key(0, impl="threefry2x32") if key is None else require_key(key)
    seed = np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)  # tied to no mesh
    in_turn = "rbg" in str(seed[1])  # `vmap` would draw from the first key alone
    axes, traced, choices = _read_grid(grid or {})
    shape = (*map(len, traced.values()), seeds)
    count = math.prod(shape)
    if count >= 2**31:
        raise ValueError(f"A sweep of {count:,} runs is past the limit of 2³¹. Split it by `key`.")

    variants = [
        dict(zip(choices, one, strict=True)) for one in itertools.product(*choices.values())
    ]
    runs = [
        jax.jit(functools.partial(_one_run, function, seed, traced, shape, v)) for v in variants
    ]
    outputs = _output_shapes(runs, axes)
    values = {n: np.empty((len(runs), count, *s.shape), s.dtype) for n, s in outputs.items()}
    folder = None if checkpoint is None else Folder(checkpoint, _fingerprint(runs, axes, seeds))

    arrays = (array for run in runs for array in constants(run.trace(np.int32(0)).jaxpr))
    quiet = not progress or jax.process_index() > 0
    with mesh_context(arrays), tqdm(total=count * len(runs), unit="run", disable=quiet) as bar:
        for variant, run in enumerate(runs):
            own = {name: array[variant] for name, array in values.items()}
            done = 0 if folder is None else folder.load_into(variant, own)
            bar.update(done)
            if done == count:
                continue
            chunks = compile_chunks(run, count - done, most, max_bytes, in_turn)
            for start in range(done, count, chunks.size):
                stop = min(start + chunks.size, count)
                parts = chunks.run(start, stop)
                for name, part in parts.items():
                    own[name][start:stop] = part
                if folder is not None:
                    folder.save(variant, start, parts)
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
        elif _can_be_traced(labels):
            traced[name] = np.asarray(labels)
        elif all(isinstance(v, str | numbers.Real | None) for v in labels):
            choices[name] = labels
        else:
            raise TypeError(f"grid[{name!r}] holds objects. Give them labels: pass a dict.")
    return axes, traced, choices


def _can_be_traced(labels: list[Any]) -> bool:
    """Whether these are numbers that JAX's dtypes hold, and tell well apart."""
    if not all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in labels):
        return False
    exact = np.asarray(labels)
    if exact.dtype == object:
        return False
    exact = np.unique(exact[np.isfinite(exact)])
    with np.errstate(over="ignore"):
        narrow = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
    if np.array_equal(narrow, exact) or exact.dtype.kind in "iu":
        return np.array_equal(narrow, exact)
    error, gaps = np.abs(narrow - exact), np.diff(exact, prepend=-np.inf, append=np.inf)
    room = np.minimum(np.minimum(gaps[1:], gaps[:-1]) / 50, 1e-6 * np.abs(exact))
    is_round = np.array([float(str(one)) for one in narrow]) == exact  # such as 1e12
    return not np.any((error > room) | (error > 0) & (exact % 1 == 0) & ~is_round)


def _one_run(
    function: Callable[..., Any],
    seed: tuple[Any, Any],
    traced: dict[str, np.ndarray],
    shape: tuple[int, ...],
    chosen: dict[str, Any],
    index: Array,
) -> dict[str, Array]:
    key = jax.random.wrap_key_data(seed[0], impl=seed[1])
    *places, number = jnp.unravel_index(index, shape)
    settings = {name: jnp.asarray(traced[name])[i] for name, i in zip(traced, places, strict=True)}
    returned = function(jax.random.fold_in(key, number), **settings, **chosen)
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
    total = hashlib.sha256(repr((axes, seeds)).encode())
    for run in runs:
        traced = run.trace(np.int32(0))
        total.update(traced.lower().as_text().encode())
        for array in constants(traced.jaxpr):  # the text may leave large ones out
            total.update(digest(whole(array)))
    return total.hexdigest()
