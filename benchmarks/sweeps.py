"""`sweep` on the papers' experiment: against rivals, with more seeds, and on more devices."""

import argparse
import functools
import json
import os
import resource
import subprocess
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import ipmfilter
from benchmarks import peers
from benchmarks.drivers import free_port
from benchmarks.report import Page, time_compiled, versioned
from benchmarks.speed import ours
from ipmfilter.experiments.paper import ROWS, STEPS, sigmoid

NOISE = 0.05
METHODS = {
    "`fit`": ours,
    "hand scan": peers.hand_scan,
    "dynamax": peers.dynamax,
    "cuthbert": peers.cuthbert,
}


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


class Job(NamedTuple):
    seeds: int = 100_000
    devices: int = 1
    processes: int = 1
    one_core: bool = False


def worker(job: Job, rank: int, port: int) -> None:
    if job.one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    jax.config.update("jax_num_cpu_devices", job.devices)
    if job.processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, job.processes, rank, coordinator_bind_address=address)
    seconds = time_sweep(ours, job.seeds)
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))


def time_sweep(method: Any, seeds: int) -> float:
    start = time.perf_counter()
    ipmfilter.sweep(functools.partial(experiment, method), seeds, progress=False)
    return time.perf_counter() - start


def launch(job: Job) -> list[Any]:
    port, program = free_port(), [sys.executable, "-m", "benchmarks.sweeps", "--worker"]
    workers = [
        subprocess.Popen([*program, json.dumps([job, rank, port])], stdout=subprocess.PIPE)
        for rank in range(job.processes)
    ]
    seconds, memory = max(json.loads(w.communicate()[0].splitlines()[-1]) for w in workers)
    cores = "1" if job.one_core else "all"
    return [*job[:3], cores, seconds, job.seeds / seconds, memory]


def compare(name: str) -> list[Any]:
    method = METHODS[name]
    run = jax.vmap(functools.partial(experiment, method))
    timings = {n: time_compiled(run, jax.random.split(jax.random.key(1), n)) for n in (512, 4096)}
    rate, compiling = max((n / t.seconds, t.compile_seconds) for n, t in timings.items())
    seeds = Job().seeds
    return [name, rate, seeds / (compiling + seeds / rate), seeds / time_sweep(method, seeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    if settings := parser.parse_args().worker:
        worker(Job(*settings[0]), *settings[1:])
        return
    # These run before this process claims a device.
    launched = [launch(Job(seeds)) for seeds in (25_000, 50_000, 100_000, 200_000)]
    if jax.default_backend() == "cpu":
        alone = [Job(one_core=True)] if hasattr(os, "sched_setaffinity") else []
        launched += map(launch, [*alone, Job(devices=2), Job(processes=2)])
    page = Page(versioned("sweeps"), "Sweeps", "sweeps")
    page.text(
        "The EKF on the papers' right panel, 2,000 steps a seed. Times of `sweep` include "
        "compilation, and memory is a whole process's peak."
    )
    page.table(
        ["seeds", "devices a process", "processes", "cores", "seconds", "seeds a second", "GiB"],
        launched,
    )
    page.text(
        "Seeds a second for each method. `vmap` by hand takes the better of 512 and 4,096 seeds "
        "a call. The last two columns spread one compilation over 100,000 seeds."
    )
    page.table(
        ["method", "`vmap`, compiled before", "`vmap` by hand", "inside `sweep`"],
        map(compare, METHODS),
    )
    page.save()


if __name__ == "__main__":
    main()
