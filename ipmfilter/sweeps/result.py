"""A sweep's results, with named axes."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipmfilter.checks import optional_module


@dataclasses.dataclass(frozen=True, repr=False)
class SweepResult:
    """Every run's outputs.

    Attributes:
        axes: each setting's values in the grid's order, and last "seed".
        values: one NumPy array an output, whose leading axes are `axes`. A function that returns
            a bare array has one output, "value".
    """

    axes: dict[str, list[Any]]
    values: dict[str, np.ndarray]

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.values:
            raise KeyError(f"No output is named {name!r}. There are {list(self.values)}.")
        return self.values[name]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}: {len(labels)}" for name, labels in self.axes.items())
        lost = f"{self.diverged.sum()} of {self.diverged.size} runs diverged"
        return f"SweepResult({sizes}; outputs {list(self.values)}; {lost})"

    @property
    def diverged(self) -> np.ndarray:
        """For each run, whether any of its outputs is not finite."""
        shape = [len(labels) for labels in self.axes.values()]
        finite = [np.isfinite(array).reshape(*shape, -1).all(-1) for array in self.values.values()]
        return ~np.logical_and.reduce(finite)

    def select(self, **labels: Any) -> "SweepResult":
        """The runs at one value of a setting, which drops its axis, or at a list of values."""
        axes, values = dict(self.axes), self.values
        for name, wanted in labels.items():
            known, several = self._settings.get(name, []), isinstance(wanted, list)
            if any(label not in known for label in (wanted if several else [wanted])):
                raise KeyError(f"No setting {name}={wanted!r}. The settings are {self._settings}.")
            places = [known.index(label) for label in wanted] if several else known.index(wanted)
            axis = list(axes).index(name)
            values = {key: np.take(array, places, axis) for key, array in values.items()}
            axes = {k: wanted if k == name else v for k, v in axes.items() if several or k != name}
        return SweepResult(axes, values)

    def quantiles(
        self, q: Sequence[float] = (0.1, 0.5, 0.9), *, worst: float = np.inf
    ) -> dict[str, np.ndarray]:
        """Quantiles over seeds, along a new first axis.

        A value that is not finite is not dropped: it counts as `worst`. Pass `-np.inf` for
        outputs where more is better.
        """
        seed_axis = len(self.axes) - 1

        def of(array: np.ndarray) -> np.ndarray:
            ranked = np.where(np.isfinite(array), array, worst)
            low, high = (np.quantile(ranked, q, seed_axis, method=m) for m in ("lower", "higher"))
            with np.errstate(invalid="ignore"):
                between = np.quantile(ranked, q, seed_axis)
            return np.where(low == high, low, np.where(np.isfinite(between), between, worst))

        return {name: of(array) for name, array in self.values.items()}

    def to_pandas(self) -> Any:
        """One row a run, with a column for each axis and output, and `diverged`."""
        columns = self.values | {"diverged": self.diverged}
        return _frame(self.axes, columns)

    def summary(self, q: Sequence[float] = (0.1, 0.5, 0.9), *, worst: float = np.inf) -> Any:
        """A data frame with one row a setting: the quantiles, and how many runs diverged."""
        columns = {
            f"{name}_q{100 * level:g}": part
            for name, parts in self.quantiles(q, worst=worst).items()
            for level, part in zip(q, parts, strict=True)
        }
        return _frame(self._settings, columns | {"diverged": self.diverged.sum(-1)})

    def plot(
        self,
        name: str | None = None,
        *,
        x: Any = None,
        band: tuple[float, float] = (0.1, 0.9),
        worst: float = np.inf,
        ax: Any = None,
    ) -> Any:
        """Draws the median and a band over seeds. The legend counts the runs that diverged.

        Args:
            name: the output; the first by default.
            x: for an output that is a number, the setting to plot against; the last by default.
                For a curve, the positions of its points.
            band: the quantiles at the band's edges.
            worst: as in `quantiles`.
            ax: matplotlib axes to draw on.
        """
        name = name or next(iter(self.values))
        settings, array = self._settings, self[name]
        levels = SweepResult(self.axes, {name: array}).quantiles(
            (band[0], 0.5, band[1]), worst=worst
        )[name]
        diverged = self.diverged
        if array.ndim == len(self.axes) + 1:
            positions, label = np.arange(array.shape[-1]) if x is None else x, "step"
        elif array.ndim == len(self.axes) and settings and (x is None or x in settings):
            label = x or list(settings)[-1]
            place = list(settings).index(label)
            levels, diverged = np.moveaxis(levels, place + 1, -1), np.moveaxis(diverged, place, -1)
            positions = settings.pop(label)
        else:
            raise ValueError(
                f"plot() draws a curve, or a number against one of the settings {list(settings)}. "
                f"Each run's {name!r} has shape {array.shape[len(self.axes) :]}, and x is {x!r}."
            )
        ax = ax or optional_module("matplotlib.pyplot", "plot").subplots()[1]
        for index in np.ndindex(*map(len, settings.values())):
            parts = [
                _label(key, labels[i])
                for (key, labels), i in zip(settings.items(), index, strict=True)
            ]
            if lost := diverged[index].sum():
                parts.append(f"{lost} of {diverged[index].size} diverged")
            low, median, high = levels[(slice(None), *index)]
            (line,) = ax.plot(positions, median, label=", ".join(parts) or name)
            ax.fill_between(positions, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set(xlabel=label, ylabel=name)
        ax.legend()
        return ax

    @property
    def _settings(self) -> dict[str, list[Any]]:
        return {name: labels for name, labels in self.axes.items() if name != "seed"}


def _label(setting: str, value: Any) -> str:
    return value if isinstance(value, str) else f"{setting}={value}"


def _frame(axes: dict[str, list[Any]], columns: dict[str, np.ndarray]) -> Any:
    pandas = optional_module("pandas", "pandas")
    frame = pandas.DataFrame(list(itertools.product(*axes.values())), columns=list(axes))
    for name, array in columns.items():
        rows = np.reshape(array, (len(frame), *np.shape(array)[len(axes) :]))
        frame[name] = rows if rows.ndim == 1 else list(rows)
    return frame
