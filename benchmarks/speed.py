"""`fit` beside other libraries and a hand-written scan."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ipmfilter
from benchmarks import peers, workloads
from benchmarks.report import Page, Timing, best_time, cell, time_compiled, versioned
from benchmarks.workloads import Workload
from ipmfilter.experiments.reproduce import new_figure

SIZES = {
    "linear": (4, 11, 16, 29, 64, 256, 700, 1024, 2048),
    "mlp": (11, 51, 201, 501, 1001, 2001, 3991),
    "batched": (501, 1001),
    "large": (201, 501),
    "sweep": (2, 4, 8),
}
# On a GPU the rivals' loops take most of the time, so there are fewer sizes.
GPU_SIZES = {
    "linear": (4, 64, 256, 1024),
    "mlp": (51, 501),
    "large": (501,),
    "sweep": (4, 8),
    "wide sweep": (4,),
}
_HAND_ROWS = 200_003
LIBRARIES = "dynamax", "cuthbert", "padasip", "river", "statsmodels", "bayesianbandits"
NAMES = {
    "linear": "kalman",
    "mlp": "ekf, MLP",
    "batched": "ekf, batches of 32",
    "large": "ekf, batches of 512",
    "sweep": "ekf, 1,000 seeds",
    "wide sweep": "ekf, 100,000 seeds",
}


def targets(kind: str, size: int) -> tuple[float, float]:
    """The goals against the fastest library and the hand scan."""
    if jax.default_backend() != "cpu":
        linear = {4: 1000, 64: 300, 256: 100}.get(size, 15)
        return 10, {"linear": linear, "mlp": 0.7, "large": 1.5, "sweep": 8}.get(kind, 5)
    if kind == "large":
        return 10, 3
    if kind == "linear":
        return (5, 0.5) if size < 16 else (10, 1) if size < 256 else (50, 2)
    if kind == "mlp":
        return (3, 0.5) if size < 500 else (50, 1)
    return (100, 2) if kind == "batched" else (10, 1)


def rows_for(kind: str, size: int) -> int:
    if kind == "large":
        return 16 * 512
    if kind == "linear" and jax.default_backend() != "cpu":
        return min(2**20, 2**27 // size) + 3
    rows = {
        "linear": np.clip(2e7 / size**1.3, 6000, 2e5),
        "mlp": np.clip(5e8 / size**2, 1000, 2e4),
        "batched": max(1000, 1e9 / size**2),
    }
    return int(rows.get(kind, 500)) + 3


def ours(model: Any, start: Any, x: Any, y: Any, batch_size: int = 1, **options: Any) -> Any:
    preset = ipmfilter.kalman if model is jnp.dot else ipmfilter.ekf
    optimizer = preset(**{"noise_var": 1.0, "prior_var": 1.0, **options})
    result = ipmfilter.fit(optimizer, model, start, x, y, batch_size=batch_size)
    return result.predictions, result


def time_jax(run: Callable[..., Any], work: Workload, **options: Any) -> Timing:
    one = functools.partial(run, work.model, work.start, batch_size=work.batch_size, **options)
    timing = time_compiled(jax.vmap(one) if work.kind == "sweep" else one, work.x, work.y)
    return timing._replace(seconds=timing.seconds / timing.output[0].size, output=timing.output[0])


def time_libraries(work: Workload) -> dict[str, tuple[float, np.ndarray]]:
    """Seconds a row, and predictions. Most take O(d³) a row, so they get only the first rows."""
    size, runs = len(work.start), work.rows // work.y.shape[-1]
    steps = int(np.clip(1e9 / (size**3 + 3000) / runs, 2, 20_000))
    if jax.default_backend() != "cpu":  # enough to hide the cost of the call
        steps = int(np.clip(steps, 50, 2000))
    short, times = work.head(steps * work.batch_size), {}
    for name in filter(peers.is_installed, LIBRARIES):
        peer = getattr(peers, name)
        if name in LIBRARIES[:2]:
            timing = time_jax(peer, short)
            times[name] = timing.seconds, timing.output
        elif work.kind == "linear":
            rows = {
                "river": int(np.clip(2e8 / size**2, 30, 3000)),
                "bayesianbandits": min(steps, 300),
            }.get(name, min(steps, 5000))
            x, y = (np.asarray(array[:rows], float) for array in (work.x, work.y))
            predictions = peer(x, y)[0]
            times[name] = best_time(functools.partial(peer, x, y), 0.3) / rows, predictions
    return times


def bandwidth(size: int) -> float:
    """Bytes a second at which a chain of products with a vector reads a matrix of this size."""
    chain = lambda matrix, v: jax.lax.fori_loop(0, 32, lambda _, v: matrix @ v, v)
    return 32 * 4 * size**2 / time_compiled(chain, jnp.eye(size), jnp.ones(size)).seconds


def _against_goal(ratio: float, goal: float) -> str | None:
    shown = cell(ratio) if ratio >= goal else f"**{cell(ratio)}**"
    return None if np.isnan(ratio) else f"{shown} ({goal:,g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = SIZES if jax.default_backend() == "cpu" else GPU_SIZES
    parser.add_argument("kinds", nargs="*", default=list(sizes), help=f"some of {list(sizes)}")
    kinds = parser.parse_args().kinds
    if jax.default_backend() != "cpu":  # or the rivals' answers would be rounded
        jax.config.update("jax_default_matmul_precision", "highest")
    square = jnp.ones((2048, 2048))
    peak = (
        2 * 2048**3 / time_compiled(lambda a: jnp.matmul(a, a, precision="highest"), square).seconds
    )
    page = Page(versioned("speed"), "Speed beside other libraries", "speed")
    page.text(
        "Microseconds a row in float32, with unit prior and noise, and each row's prediction "
        "returned. Ratios above 1 favour ipmfilter; a **bold** ratio misses its goal. *Defaults* "
        "has no prior and learns the noise; on a GPU the ratios are for it. *Share* is 6d² "
        "operations a row over the measured "
        f"matrix-product rate, {peak / 1e9:.0f} GFLOP/s; for a large MLP by rows, it is two reads "
        "of the root over the bandwidth measured at that size. *MiB* is XLA's working memory. "
        "*Apart* is the largest difference in any "
        "rival's predictions (the first 256, for a nonlinear model), over the targets' spread."
    )
    ratios: dict[str, list[tuple[int, float, float]]] = {kind: [] for kind in kinds}
    libraries = []

    def row(kind: str, size: int) -> list[Any]:
        seeds = 100_000 if kind == "wide sweep" else 1000
        work = workloads.make(kind.split()[-1], size, rows_for(kind, size), seeds)
        own, hand = time_jax(ours, work), time_jax(peers.hand_scan, work.head(_HAND_ROWS))
        defaults = time_jax(ours, work, noise_var=None, prior_var=None)
        others = time_libraries(work)
        fastest = min(others, key=lambda name: others[name][0], default=None)
        answers = [hand.output, *(predictions for _, predictions in others.values())]
        if kind != "linear":  # a network's path amplifies rounding errors
            answers = [answer[..., :256] for answer in answers]
        apart = max(np.max(np.abs(a - own.output[..., : a.shape[-1]])) for a in answers) / np.std(
            work.y
        )
        assert apart < 0.02, f"the answers differ by {apart} on {kind} {size}"
        rival = np.nan if fastest is None else others[fastest][0]
        judged = own if jax.default_backend() == "cpu" else defaults
        speedups = rival / judged.seconds, hand.seconds / judged.seconds
        ratios[kind].append((size, *speedups))
        times = (others[name][0] * 1e6 if name in others else None for name in LIBRARIES)
        libraries.append([NAMES[kind], size, *times])
        marked = map(_against_goal, speedups, targets(kind, size))
        least = 8 * size**2 / bandwidth(size) if kind == "mlp" else 6 * size**2 / peak
        jax.clear_caches()
        return [
            NAMES[kind],
            size,
            own.seconds * 1e6,
            defaults.seconds * 1e6,
            hand.seconds * 1e6,
            fastest,
            *marked,
            max(own.compile_seconds, defaults.compile_seconds),
            own.temporary_bytes / 2**20,
            None if kind == "mlp" and size < 500 else f"{least / own.seconds:.0%}",
            f"{apart:.0e}",
        ]

    header = [
        "work",
        "d",
        "ipmfilter",
        "defaults",
        "hand scan",
        "fastest library",
        "× library (goal)",
        "× hand (goal)",
        "compile s",
        "MiB",
        "share",
        "apart",
    ]
    page.table(header, (row(kind, size) for kind in kinds for size in sizes[kind]))
    page.table(["work", "d", *LIBRARIES], libraries)

    figure, axes = new_figure(2)
    for column, (ax, rival) in enumerate(
        zip(axes, ("the fastest library", "the hand scan"), strict=True), 1
    ):
        for kind, points in ratios.items():
            ax.loglog([p[0] for p in points], [p[column] for p in points], "o-", label=NAMES[kind])
        ax.axhline(1, color="black", linewidth=1)
        ax.set(xlabel="parameters", ylabel=f"times faster than {rival}")
    axes[0].legend()
    page.figure(figure, "Speed ratios")
    if kinds == list(sizes):
        page.save()


if __name__ == "__main__":
    main()
