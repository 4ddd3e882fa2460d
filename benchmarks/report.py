"""Timing, and the pages of results that the docs show."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

RESULTS = Path(__file__).parents[1] / "docs" / "results"


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float
    temporary_bytes: int
    output: Any


def best_time(call: Callable[[], Any], budget: float = 0.5) -> float:
    """The least time of as many calls as fit the budget."""
    times: list[float] = []
    while sum(times) < budget and len(times) < 200:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def time_compiled(function: Callable[..., Any], *arguments: Any) -> Timing:
    start = time.perf_counter()
    program = jax.jit(function).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    output = jax.block_until_ready(program(*arguments))
    seconds = best_time(lambda: program(*arguments))
    return Timing(seconds, compile_seconds, program.memory_analysis().temp_size_in_bytes, output)


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return f"{os.cpu_count()} cores of {names[0].split(': ')[1] if names else platform.machine()}"


def versioned(name: str) -> str:
    return f"{name}-{jax.default_backend()}-jax-{jax.__version__.rsplit('.', 1)[0]}"


class Page:
    """A Markdown page that is printed as it grows."""

    def __init__(self, name: str, title: str, command: str):
        self.name, self.lines = name, [f"# {title}"]
        self.text(
            f"Written by `python -m benchmarks.{command}` with JAX {jax.__version__} on "
            f"{hardware()}."
        )

    def _add(self, *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        self.lines += lines

    def text(self, paragraph: str) -> None:
        self._add("", paragraph)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        self._add("", f"| {' | '.join(header)} |", "|" + "---|" * len(header))
        for row in rows:
            self._add(f"| {' | '.join(map(cell, row))} |")

    def figure(self, figure: Any, caption: str, suffix: str = "") -> None:
        RESULTS.mkdir(exist_ok=True)
        figure.savefig(RESULTS / f"{self.name}{suffix}.png", dpi=80)
        self.text(f"![{caption}]({self.name}{suffix}.png)")

    def save(self) -> None:
        RESULTS.mkdir(exist_ok=True)
        (RESULTS / f"{self.name}.md").write_text("\n".join(self.lines) + "\n")


def cell(value: Any) -> str:
    if value is None or isinstance(value, str | int):
        return "–" if value is None else str(value)
    return f"{float(value):,.0f}" if 999.5 <= abs(value) < 1e7 else f"{float(value):.3g}"
