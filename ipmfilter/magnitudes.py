"""What the data's sizes say of float32, before any model is fitted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipmfilter.control import is_traced
from ipmfilter.frames import spaced_rows

#: float32 holds every whole number up to this one.
WHOLE_NUMBERS = 2**24
_LARGEST_OFFSET = 1e3  # of a column, in units of its range
_FEW, _UNSEEN_RANGE = 8, 100.0  # the range assumed of a column with few values
_SQUARABLE = 1e16  # sums of squares need this much room, up or down
_CORRUPT = 1e19  # float32 skips such a cell
_SAMPLE_ROWS = 64


def needs_float64(x: Any, y: Any = None) -> bool:
    """Whether the data's own sizes rule float32 out. Floats on a device have no digits to save."""
    for leaf, is_input in [(a, True) for a in jax.tree.leaves(x)] + [(y, False)] * (y is not None):
        if is_traced(leaf) or not leaf.size:
            continue
        if jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize >= 4:
            leaf = np.asarray(leaf)
            if leaf.max() > WHOLE_NUMBERS or leaf.min() < -WHOLE_NUMBERS:
                return True
        elif leaf.dtype != np.float64 and not (isinstance(leaf, np.ndarray) and leaf.dtype == "f"):
            continue
        sample = _sample(leaf)
        if _is_out_of_range(sample):
            return True
        sample[np.abs(sample) > _CORRUPT] = np.nan
        # A model may take large inputs from each other, or use their last digits, as of times.
        large = np.sum((np.abs(sample) > WHOLE_NUMBERS) & _is_rounded(sample), axis=0)
        if _is_offset(sample) or is_input and np.any(large > len(sample) / 4):
            return True
    return False


def _sample(leaf: Any) -> np.ndarray:
    leaf = np.asarray(leaf)
    if leaf.ndim == 1 and 0 < np.count_nonzero(gaps := np.isnan(leaf)) < len(leaf):
        leaf = leaf[~gaps]
    return spaced_rows(leaf, _SAMPLE_ROWS).astype(float)


def _is_rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.abs(values - values.astype(np.float32)) > 0


def _is_out_of_range(values: np.ndarray) -> bool:
    """Whether some column's unit is too large or small to square. One huge value is no unit."""
    sizes = np.where(np.isfinite(values), np.abs(values), np.nan)
    least = np.fmin.reduce(np.where(sizes > _SQUARABLE, sizes, np.nan))
    largest = np.fmax.reduce(sizes)
    huge = (np.sum(sizes > _SQUARABLE, axis=0) > len(sizes) / 2) & (least < largest)
    return bool(np.any(huge | (largest > 0) & (largest < 1 / _SQUARABLE)))


def _is_offset(values: np.ndarray) -> bool:
    """Whether some column is far from zero. A few values do not tell how wide it will be."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    changes = np.sum(np.abs(np.diff(values, axis=0)) > 0, axis=0)
    span = np.where(changes >= _FEW, high - low, np.fmax(high - low, _UNSEEN_RANGE))
    return bool(np.any(np.maximum(-low, high) > _LARGEST_OFFSET * span))


def is_rounded(arrays: Any) -> bool:
    """Whether float32 drops digits of the data."""
    numbers = (leaf for leaf in jax.tree.leaves(arrays) if jnp.issubdtype(leaf.dtype, jnp.number))
    wide = (leaf for leaf in numbers if leaf.dtype.itemsize > 4)
    return any(np.any(_is_rounded(_sample(leaf))) for leaf in wide)


def without_wraparound(arrays: Any) -> Any:
    """Integers past JAX's range as floats."""

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "iu":
            return leaf
        narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return leaf if np.array_equal(leaf, leaf.astype(narrow)) else leaf.astype(float)

    return jax.tree.map(convert, arrays)
