"""Data as users hold it, as arrays; and the check that its columns are those learned from."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipmfilter.control import is_traced


def as_array(name: str, value: Any) -> Any:
    """Numbers from NumPy, a data frame or lists, with all their digits. A gap becomes NaN."""
    if isinstance(value, jax.Array) or is_traced(value):
        return value if isinstance(value, jax.Array) else jnp.asarray(value)
    names = _column_names(value)
    if names and not all(_is_plain(dtype) for dtype in getattr(value, "dtypes", [None])):
        columns = value.items() if hasattr(value, "items") else ((n, value[n]) for n in names)
        return np.column_stack([as_array(f"{name}[{n!r}]", column) for n, column in columns])
    try:
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        if array.dtype.kind in "USmMc":
            raise TypeError(f"found dtype {array.dtype}")
        if array.dtype == object:
            gaps = np.asarray(value.isna()) if hasattr(value, "isna") else False
            array = np.where(gaps, np.nan, array).astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{name}` must be a rectangular array of real numbers ({error}). "
            "Encode text, categories and dates as numbers first."
        ) from None
    return unshared(array)


def unshared(tree: Any) -> Any:
    """New views of the NumPy arrays, for the reason given in `traces.detached`."""
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def _column_names(value: Any) -> list[Any]:
    """Of an Arrow table, or a frame of pandas or polars."""
    if not hasattr(value, "shape") or len(value.shape) != 2:
        return []
    return list(
        value.column_names if hasattr(value, "num_columns") else getattr(value, "columns", ())
    )


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def as_inputs(name: str, value: Any) -> Any:
    """An array, or a dict or tuple of arrays, with rows along the first axis."""
    convert = lambda path, leaf: as_array(name + jax.tree_util.keystr(path), leaf)
    inputs = jax.tree.map_with_path(convert, value, is_leaf=_is_list)
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            f"`{name}` must hold arrays with one row an example, all of the same length; "
            f"got shapes {shapes}. For a single row pass `{name}[None]`."
        )
    return inputs


def row_count(inputs: Any) -> int:
    return len(jax.tree.leaves(inputs)[0])


def spaced_rows(arrays: Any, most: int) -> Any:
    """Rows from the whole length, by steps of the golden ratio, which no period lines up with."""
    count = row_count(arrays)
    if count <= most:
        return arrays
    places = np.sort(np.arange(most) * (5**0.5 - 1) / 2 % 1 * count).astype(np.int32)
    return jax.tree.map(lambda leaf: leaf[places], arrays)


def _checksum(description: Any) -> int:
    return zlib.crc32(repr(description).encode())


def _names_checksum(value: Any) -> int:
    names = [list(map(str, _column_names(leaf))) for leaf in jax.tree.leaves(value, _is_list)]
    return _checksum(names) if any(len(own) > 1 for own in names) else 0


def no_schema() -> np.ndarray:
    return np.zeros(4, np.uint32)


def schema_of(x: Any, y: Any, inputs: Any) -> np.ndarray:
    """Checksums of the names in `x` and in `y`, and of a row's shape; zero for no names.

    A state holds arrays only, so it cannot hold the names themselves. The last entry is for
    `digits`.
    """
    shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(inputs)]
    return np.array([_names_checksum(x), _names_checksum(y), _checksum(shapes), 0], np.uint32)


def merged_schema(known: Any, given: np.ndarray) -> Any:
    """What to remember of both. Refuses columns other than the known ones."""
    if is_traced(known):
        return jnp.where(given > 0, given, known)
    known = np.asarray(known)
    for name, old, new in zip(("inputs", "targets"), known, given, strict=False):
        if old and new and old != new:
            raise ValueError(
                f"The columns of the {name} are not those learned from, or are in another order. "
                "Select the same columns in the same order. If they are only renamed, pass "
                "`frame.to_numpy()`."
            )
    return np.where(given > 0, given, known)


def check_row_axis(known: Any, inputs: Any) -> None:
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    if not is_traced(known) and np.asarray(known)[2] == _checksum(shapes):
        raise ValueError(
            f"`xs` has shape {shapes[0]}, that of one row learned from. For a single row pass "
            "`xs[None]`; for that many rows of one entry each, `xs[:, None]`."
        )
