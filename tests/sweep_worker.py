"""One process of a sweep over several: sweep_worker.py PORT RANK PROCESSES DEVICES FOLDER."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import ipmfilter


def learn(key, noise_var):
    x = jax.random.normal(key, (40, 2))
    optimizer = ipmfilter.ekf(noise_var=noise_var, prior_var=1.0)
    model = lambda p, row: jnp.tanh(p @ row)
    return ipmfilter.fit(optimizer, model, jnp.zeros(2), x, jnp.tanh(x[:, 0])).params


def run(**settings):
    return ipmfilter.sweep(learn, 37, {"noise_var": [0.1, 1, 3]}, progress=False, **settings)[
        "value"
    ]


if __name__ == "__main__":
    port, rank, processes, devices = map(int, sys.argv[1:5])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if processes > 1:
        jax.distributed.initialize(
            f"127.0.0.1:{port}", processes, rank, coordinator_bind_address=f"127.0.0.1:{port}"
        )
    assert jax.device_count() == processes * devices
    first, resumed = (run(chunk_size=8, checkpoint=f"{sys.argv[5]}/folder{rank}") for _ in range(2))
    np.save(f"{sys.argv[5]}/result{rank}.npy", [first, resumed])
