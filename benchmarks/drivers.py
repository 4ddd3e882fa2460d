"""Ways to run the library that the benchmarks and the tests share."""

import socket
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


def by_update(
    optimizer: Any,
    x: Any,
    y: Any,
    batch_size: int = 1,
    model: Any = jnp.dot,
    start: Any = None,
    weights: Any = None,
) -> Any:
    """A user's own loop around `update`, scanned over the full batches."""
    params = jnp.zeros(np.shape(x)[1]) if start is None else start
    rows = jnp.asarray(x), jnp.asarray(y), None if weights is None else jnp.asarray(weights)

    def step(carry: Any, batch: Any) -> Any:
        params, state = carry
        predict = lambda p: jax.vmap(model, (None, 0))(p, batch[0])
        updates, state = optimizer.update(
            None, state, params, predict_fn=predict, target=batch[1], weights=batch[2]
        )
        return (optax.apply_updates(params, updates), state), None

    full = len(y) // batch_size * batch_size
    batches = jax.tree.map(lambda a: a[:full].reshape(-1, batch_size, *a.shape[1:]), rows)
    carry, _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    if full < len(y):
        carry, _ = step(carry, jax.tree.map(lambda a: a[full:], rows))
    return carry


def free_port() -> int:
    """On the loopback interface, for `jax.distributed`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
