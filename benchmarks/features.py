"""What each option and interface costs beside the plain `fit`."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipmfilter
from benchmarks import workloads
from benchmarks.drivers import by_update
from benchmarks.report import Page, time_compiled, versioned
from benchmarks.speed import ours, rows_for, time_jax
from benchmarks.workloads import Workload

CASES = ("linear", 4), ("linear", 100), ("mlp", 51), ("mlp", 501), ("batched", 501)


def time_update(optimizer: optax.GradientTransformationExtraArgs, work: Workload) -> float:
    """Seconds a row of a Python loop over a jitted step with donated buffers."""
    predict = jax.vmap(work.model, (None, 0))

    def step(theta: Any, state: Any, x: Any, y: Any) -> Any:
        updates, state = optimizer.update(
            None, state, theta, predict_fn=lambda p: predict(p, x), target=y
        )
        return optax.apply_updates(theta, updates), state

    size, jitted = work.batch_size, jax.jit(step, donate_argnums=(0, 1))
    batches = [
        (work.x[i * size : (i + 1) * size], work.y[i * size : (i + 1) * size]) for i in range(100)
    ]
    carry, times = (jnp.copy(work.start), optimizer.init(work.start)), []
    for _ in range(5):
        start = time.perf_counter()
        for batch in batches:
            carry = jitted(*carry, *batch)
        jax.block_until_ready(carry)
        times.append(time.perf_counter() - start)
    return min(times) / (100 * size)


def measure(kind: str, size: int) -> dict[str, float]:
    work = workloads.make(kind, size, rows_for(kind, size))
    model, start, x, y = work.model, work.start, work.x, work.y
    unit = {"noise_var": 1.0, "prior_var": 1.0}

    def fitting(optimizer: Any, targets: Any = y) -> float:
        run = lambda x, y: ipmfilter.fit(optimizer, model, start, x, y, batch_size=work.batch_size)
        return time_compiled(run, x, targets).seconds / len(y)

    spiked = y.at[::97].add(50.0)
    learned = ours(model, start, x, y, work.batch_size)[1]
    predict = lambda result, x: ipmfilter.posterior(result.state, result.params).predict(model, x)
    evidence = lambda v, x, y: (
        ours(model, start, x, y, work.batch_size, noise_var=v)[1].log_evidence
    )
    scanned = lambda x, y: by_update(ipmfilter.ekf(**unit), x, y, work.batch_size, model, start)
    solving = lambda x, y: ipmfilter.solve(ipmfilter.ekf(), model, start, x, y, iterations=10)
    times = {
        "plain": time_jax(ours, work).seconds,
        "no prior, learned noise": time_jax(ours, work, noise_var=None, prior_var=None).seconds,
        "a prior, learned noise": time_jax(ours, work, noise_var=None).seconds,
        "`solve`, at most 10 steps": time_compiled(solving, x, y).seconds / len(y),
        "`forgetting=0.999`": time_jax(ours, work, forgetting=0.999).seconds,
        "`outlier_threshold=4`, 1% outliers": time_jax(
            ours, work._replace(y=spiked), outlier_threshold=4
        ).seconds,
        "10% of targets missing": time_jax(ours, work._replace(y=y.at[::10].set(np.nan))).seconds,
        "`ipm()`": fitting(ipmfilter.ipm()),
        "`posterior.predict`": time_compiled(predict, learned, x).seconds / len(y),
        "`grad` of `fit`": time_compiled(jax.grad(evidence), 1.0, x, y).seconds / len(y),
        "`update` in a `lax.scan`": time_compiled(scanned, x, y).seconds / len(y),
        "`update` in a Python loop": time_update(ipmfilter.ekf(**unit), work),
    }
    with jax.enable_x64():
        times["float64"] = time_jax(
            ours, workloads.make(kind, size, len(y), dtype=np.float64)
        ).seconds
    jax.clear_caches()
    return times


def likelihood_row(name: str, size: int) -> list[Any]:
    work = workloads.make("batched", size, 4003)
    model, y, likelihood = work.model, work.y, None
    if name == "categorical":
        model, y = (
            lambda p, x: work.model(p, x) * jnp.arange(-1.0, 2),
            jnp.digitize(y, jnp.array([-0.5, 0.5])),
        )
    elif name != "gaussian":
        y = y > 0 if name == "bernoulli" else jnp.round(jnp.abs(y))
    likelihood = None if name == "gaussian" else getattr(ipmfilter, name)()
    optimizer = ipmfilter.ekf(likelihood=likelihood, prior_var=0.1)
    runs = (
        lambda x, y, b=b: ipmfilter.fit(optimizer, model, work.start, x, y, batch_size=b)
        for b in (1, 32)
    )
    return [name, *(time_compiled(run, work.x, y).seconds / len(y) * 1e6 for run in runs)]


def main() -> None:
    page = Page(versioned("features"), "The cost of each feature", "features")
    page.text("The first row is in microseconds a row. The others are multiples of it.")
    columns = [measure(*case) for case in CASES]
    rows = (
        [name, *(c[name] * 1e6 if name == "plain" else c[name] / c["plain"] for c in columns)]
        for name in columns[0]
    )
    page.table(["", *(f"{kind}, d={size}" for kind, size in CASES)], rows)

    page.text(
        "Likelihoods on an MLP with 201 parameters, in microseconds a row. The categorical has 3 "
        "classes."
    )
    names = "gaussian", "bernoulli", "poisson", "categorical"
    page.table(
        ["likelihood", "row by row", "batches of 32"], (likelihood_row(name, 201) for name in names)
    )

    def growth(rows: int) -> list[Any]:
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, 100), (rows,))]
        run = lambda x, y, v=1.0: ours(jnp.dot, jnp.zeros(100), x, y, noise_var=v)[1].log_evidence
        start = time.perf_counter()
        forward = jax.jit(run).lower(*shapes).compile()
        seconds = time.perf_counter() - start
        backward = jax.jit(jax.grad(run, 2)).lower(*shapes, 1.0).compile()
        return [
            rows,
            seconds,
            *(p.memory_analysis().temp_size_in_bytes / 2**20 for p in (forward, backward)),
        ]

    page.text(
        "`kalman` at d=100 as the rows grow. Memory is XLA's working memory, beyond inputs and "
        "outputs."
    )
    page.table(
        ["rows", "compile s", "MiB", "MiB under `grad`"], map(growth, (10_003, 100_003, 1_000_003))
    )
    page.save()


if __name__ == "__main__":
    main()
