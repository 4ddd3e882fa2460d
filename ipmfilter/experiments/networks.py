"""A network with one hidden layer, for the demonstration and the benchmarks."""

import jax
import jax.numpy as jnp
from jax import Array


def init_network(key: Array, inputs: int, units: int = 50) -> dict[str, Array]:
    first, second = jax.random.split(key)
    return {
        "hidden": jax.random.normal(first, (inputs, units)) / inputs**0.5,
        "hidden_bias": jnp.zeros(units),
        "output": jax.random.normal(second, (units,)) / units**0.5,
        "output_bias": jnp.zeros(()),
    }


def network(params: dict[str, Array], x: Array) -> Array:
    hidden = jax.nn.elu(x @ params["hidden"] + params["hidden_bias"])
    return hidden @ params["output"] + params["output_bias"]
