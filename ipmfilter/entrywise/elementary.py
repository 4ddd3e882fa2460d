"""The operations that the GPU's kernel compiler has, and others in terms of those."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _not(x: Array) -> Array:
    """JAX 0.12 cannot lower its own for a vector of flags."""
    return x.astype(jnp.int32) == 0 if x.dtype == bool else -1 - x


#: By a primitive's name: how to fold constants, and how to compute.
NATIVE: dict[str, tuple[Callable[..., Any], Callable[..., Array]]] = {
    "abs": (np.abs, lax.abs),
    "add": (np.add, lax.add),
    "and": (np.bitwise_and, lax.bitwise_and),
    "cos": (np.cos, lax.cos),
    "eq": (np.equal, lax.eq),
    "exp": (np.exp, lax.exp),
    "ge": (np.greater_equal, lax.ge),
    "gt": (np.greater, lax.gt),
    "le": (np.less_equal, lax.le),
    "log": (np.log, lax.log),
    "lt": (np.less, lax.lt),
    "max": (np.maximum, lax.max),
    "min": (np.minimum, lax.min),
    "mul": (np.multiply, lax.mul),
    "ne": (np.not_equal, lax.ne),
    "neg": (np.negative, lax.neg),
    "not": (np.invert, _not),
    "or": (np.bitwise_or, lax.bitwise_or),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lax.rsqrt),
    "sin": (np.sin, lax.sin),
    "sub": (np.subtract, lax.sub),
    "tanh": (np.tanh, lax.tanh),
    "where": (np.where, lax.select),
}


def _sqrt(x: Array) -> Array:
    inverse = lax.rsqrt(x)
    rough = x * inverse
    return jnp.where((x == 0) | (x == jnp.inf), x, rough + (x - rough * rough) * inverse / 2)


def _div(x: Array, y: Array) -> Array:
    """The compiler's own division branches, which keeps a thread from overlapping its work."""
    root = lax.rsqrt(jnp.abs(y))
    signed = jnp.where(lax.rsqrt(y) >= 0, root, -root)  # true to the sign of a zero
    rough = x * signed * root
    refined = rough + (x - rough * y) * signed * root
    return jnp.where(refined == refined, refined, rough)


def _log1p(x: Array) -> Array:
    """A series in x / (2 + x) near zero. Compilers simplify the usual (1 + x) - 1 away."""
    s = x / (2 + x)
    series = 2 * sum(s**power / power for power in (9, 7, 5, 3, 1))
    return jnp.where(jnp.abs(x) < 0.3, series, jnp.log(1 + x))


def _expm1(x: Array) -> Array:
    half = jnp.tanh(x / 2)
    return jnp.where(jnp.abs(x) < 1, 2 * half / (1 - half), jnp.exp(x) - 1)


def _pow(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    whole = y.astype(jnp.int32)
    sign = jnp.where(whole.astype(x.dtype) != y, jnp.nan, jnp.where(whole & 1 == 1, -1.0, 1.0))
    size = jnp.exp(y * jnp.log(jnp.abs(x)))
    return jnp.where((y == 0) | (x == 1), 1, jnp.where(x < 0, sign * size, size))


def _integer_pow(x: Array, y: int) -> Array:
    power = functools.reduce(jnp.multiply, [x] * abs(y), jnp.ones_like(x))
    return power if y >= 0 else 1 / power


STAND_INS: dict[str, Callable[..., Array]] = {
    "add_any": jnp.add,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "div": _div,
    "expm1": _expm1,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "pow": _pow,
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "sqrt": _sqrt,
    "square": lambda x: x * x,
}
