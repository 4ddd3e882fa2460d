"""The papers' figures and table."""

from pathlib import Path
from typing import Any

import numpy as np

from ipmfilter.checks import optional_module
from ipmfilter.experiments import paper
from ipmfilter.sweeps.result import SweepResult

_METHODS = ["EKF", "SGD", "IPM"]
_STEPS = np.arange(paper.RECORD_EVERY, paper.STEPS + 1, paper.RECORD_EVERY)


def new_figure(columns: int = 1) -> tuple[Any, Any]:
    figures = optional_module("matplotlib.figure", "plot")
    figure = figures.Figure(figsize=(5 * columns + 0.5, 3.6), dpi=110, layout="constrained")
    return figure, figure.subplots(1, columns)


def _draw(ax: Any, result: SweepResult, methods: list[str], panel: paper.Panel, top: float) -> None:
    result.select(method=methods).plot("cost", x=_STEPS, ax=ax)
    best = float(np.median(result["best"]))
    ax.axhline(best, color="black", linestyle=":", linewidth=1, label="true parameters")
    title = f"d = {panel.dimension}, data noise {panel.data_noise:g}, λ = {panel.noise_var:g}"
    ax.set(title=title, ylabel="‖Y − g(θ)‖", ylim=(0.95 * best, top * best), xlim=(0, paper.STEPS))
    ax.legend(loc="upper right")


def reproduce(out: Path, seeds: int) -> None:
    """Writes four PNG files to `out`, and prints the levels beside the published ones."""
    figures = {
        "panels": new_figure(2),
        "d21": new_figure(),
        "naive": new_figure(),
        "noise": new_figure(),
    }
    out.mkdir(parents=True, exist_ok=True)
    small = paper.compare(list(paper.PANELS[:2]), [*_METHODS, "naive"], seeds)
    large = paper.compare(list(paper.PANELS[2:]), _METHODS, seeds)

    print(f"Cost over steps 1001-2000, median of {seeds} seeds. Bands in the figures: 10% to 90%.")
    print(f"{'panel':7}{'method':8}{'here':>7}{'published':>11}{'final/true':>12}{'diverged':>10}")
    axes = [*figures["panels"][1], figures["d21"][1]]
    for ax, panel, (result, rate) in zip(axes, paper.PANELS, small + large, strict=True):
        _draw(ax, result, _METHODS, panel, 1.7)
        for method in _METHODS:
            runs = result.select(method=method)
            level, excess = np.median(paper.late_cost(runs["cost"])), np.median(runs["excess"])
            tuned = f"  step {rate:g} / (1 + k/100)" if method == "SGD" else ""
            print(
                f"{panel.name:7}{method:8}{level:7.2f}{panel.published.get(method, '-'):>11}"
                f"{excess:12.2f}{runs.diverged.sum():10}{tuned}"
            )

    _draw(figures["naive"][1], small[1][0], ["EKF", "naive"], paper.PANELS[1], 4)
    ax = paper.against_noise(min(seeds, 32)).plot("excess", ax=figures["noise"][1])
    ax.set(
        xscale="log",
        xlabel="λ",
        ylabel="final cost / cost at the true parameters",
        title="d = 4, data noise 0.05",
    )
    for name, (figure, _) in figures.items():
        figure.savefig(out / f"{name}.png")
    print(f"Wrote {', '.join(f'{name}.png' for name in figures)} to {out}")
