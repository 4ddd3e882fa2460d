"""The problems that the speed benchmark times. All have prior N(θ₀, I) and unit noise."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

INPUTS = 8


class Workload(NamedTuple):
    kind: str
    model: Callable[[Array, Array], Array]
    start: Array
    x: Array  # for a sweep, with a leading axis of seeds
    y: Array
    batch_size: int = 1

    @property
    def rows(self) -> int:
        return self.y.size

    def head(self, rows: int) -> "Workload":
        """The first rows of each run."""
        if self.kind == "sweep":
            return self._replace(x=self.x[:, :rows], y=self.y[:, :rows])
        return self._replace(x=self.x[:rows], y=self.y[:rows])


def mlp(theta: Array, x: Array) -> Array:
    """One tanh layer on 8 inputs: d = 10 units + 1."""
    units = len(theta) // (INPUTS + 2)
    weights, bias, output, level = jnp.split(theta, np.cumsum([INPUTS * units, units, units]))
    return jnp.tanh(x @ weights.reshape(INPUTS, units) + bias) @ output + level[0]


def sigmoid(theta: Array, x: Array) -> Array:
    return jax.nn.sigmoid(theta @ x)


def make(kind: str, size: int, rows: int, seeds: int = 1000, dtype: Any = np.float32) -> Workload:
    """`kind` is linear, mlp, batched or large (an MLP in batches of 32 or 512), or sweep."""
    random = np.random.default_rng(size)
    start, noise = np.zeros(size), random.normal(size=(seeds, rows) if kind == "sweep" else rows)
    if kind == "linear":
        x = random.standard_normal((rows, size), dtype)
        model, y = jnp.dot, x @ random.standard_normal(size, dtype) + noise
    elif kind == "sweep":
        x = random.standard_normal((seeds, rows, size), dtype)
        model, y = sigmoid, 1 / (1 + np.exp(-x @ random.normal(size=size))) + 0.3 * noise
    else:
        x = random.standard_normal((rows, INPUTS), dtype)
        model, y = mlp, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + noise
        start = random.normal(size=size) / size**0.25 / 2
    arrays = (jnp.asarray(array, dtype) for array in (start, x, y))
    return Workload(kind, model, *arrays, {"batched": 32, "large": 512}.get(kind, 1))
