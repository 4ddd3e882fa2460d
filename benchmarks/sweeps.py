"""`sweep` on the papers' experiment: against rivals, with more seeds, and on more devices."""

import argparse
import functools
import json
import resource
import socket
import subprocess
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp

import ipmfilter
from benchmarks import peers
from benchmarks.report import Page, time_compiled, versioned
from benchmarks.speed import ours
from ipmfilter.experiments.paper import ROWS, STEPS, sigmoid

NOISE = 0.05


def experiment(method: Any, key: jax.Array) -> jax.Array:
    """The right panel. All seeds share the data; each has its own start and draws."""
    keys = jax.random.split(jax.random.key(0), 3)
    truth, x = jax.random.normal(keys[0], (4,)), jax.random.normal(keys[1], (ROWS, 3))
    y = jax.vmap(sigmoid, (None, 0))(truth, x) + NOISE**0.5 * jax.random.normal(keys[2], (ROWS,))
    first, second = jax.random.split(key)
    drawn = jax.random.randint(second, (STEPS,), 0, ROWS)
    final = method(
        sigmoid, jax.random.normal(first, (4,)), x[drawn], y[drawn], prior_var=1 / NOISE
    )[1]
    return jnp.linalg.norm(getattr(final, "params", final) - truth)


def worker(seeds: int, devices: int, processes: int, rank: int, port: int) -> None:
    jax.config.update("jax_num_cpu_devices", devices)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
    start = time.perf_counter()
    ipmfilter.sweep(functools.partial(experiment, ours), seeds, progress=False)
    print(
        json.dumps(
            [
                time.perf_counter() - start,
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
            ]
        )
    )


def launch(seeds: int, devices: int = 1, processes: int = 1) -> list[Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    commands = (
        [
            sys.executable,
            "-m",
            "benchmarks.sweeps",
            "--worker",
            *map(str, (seeds, devices, processes, rank, port)),
        ]
        for rank in range(processes)
    )
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    seconds, memory = max(json.loads(w.communicate()[0].splitlines()[-1]) for w in workers)
    return [seeds, devices, processes, seconds, seeds / seconds, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", type=int, nargs=5, help=argparse.SUPPRESS)
    if settings := parser.parse_args().worker:
        worker(*settings)
        return
    layouts = [(25_000,), (50_000,), (100_000,)]
    launched = [launch(*layout) for layout in layouts]  # before this process claims a device
    if jax.default_backend() == "cpu":
        launched += [launch(100_000, 2), launch(100_000, 1, 2)]
    page = Page(versioned("sweeps"), "Sweeps", "sweeps")
    page.text(
        "The EKF on the papers' right panel, 2,000 steps a seed. Times of `sweep` include "
        "compilation, and memory is a whole process's peak."
    )
    page.table(
        ["seeds", "devices a process", "processes", "seconds", "seeds a second", "GiB"], launched
    )
    page.text("`vmap` by hand, without compilation, at the better of 512 and 4,096 seeds.")

    def rate(method: Any) -> float:
        run = jax.vmap(functools.partial(experiment, method))
        return max(
            n / time_compiled(run, jax.random.split(jax.random.key(1), n)).seconds
            for n in (512, 4096)
        )

    methods = {
        "`fit`": ours,
        "hand scan": peers.hand_scan,
        "dynamax": peers.dynamax,
        "cuthbert": peers.cuthbert,
    }
    page.table(
        ["method", "seeds a second"], ([name, rate(method)] for name, method in methods.items())
    )
    page.save()


if __name__ == "__main__":
    main()
