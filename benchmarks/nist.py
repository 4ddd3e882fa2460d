"""NIST's Statistical Reference Datasets: the files, their models, and correct digits."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin
from scipy.linalg import solve_triangular

import ipmfilter


class Certified(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    values: np.ndarray
    stds: np.ndarray
    starts: np.ndarray


def read(path: Path) -> Certified:
    lines = re.findall(
        r"^\s*[Bb]\d+\s+=?([-+.\deE\s]+)$", "\n".join(path.read_text().splitlines()[:60]), re.M
    )
    table = np.array([line.split() for line in lines], float)
    data = np.loadtxt(path, skiprows=60)
    x, y = data[:, 1:], data[:, 0]
    if path.parent.name == "linear":
        if x.shape[1] > 1:
            x = np.column_stack([np.ones(len(y)), x])
        elif not path.stem.startswith("NoInt"):
            x = x ** np.arange(len(table))
    else:
        x, y = (x, np.log(y)) if path.stem == "Nelson" else (x[:, 0], y)
    return Certified(path.stem, x, y, table[:, -2], table[:, -1], table[:, :-2].T)


def digits(estimate: Any, certified: np.ndarray) -> float:
    """The fewest correct significant digits among the entries."""
    error = np.max(np.abs((np.asarray(estimate) - certified) / certified))
    return float(np.clip(-np.log10(error + 1e-300), 0, 15)) if np.isfinite(error) else 0.0


def _peaks(b: Any, x: Any) -> Any:
    bumps = sum(b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + bumps


def _rational(b: Any, x: Any) -> Any:
    top = (len(b) + 1) // 2
    return jnp.polyval(b[:top][::-1], x) / (1 + x * jnp.polyval(b[top:][::-1], x))


def _seasons(b: Any, x: Any) -> Any:
    cycles = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(c * cos(2 * pi * x / p) + s * sin(2 * pi * x / p) for p, c, s in cycles)


_FAMILIES: dict[str, Callable[[Any, Any], Any]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _seasons,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": _peaks,
    "Hahn1 Kirby2 Thurber": _rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: jnp.sum(b[::2] * exp(-b[1::2] * x)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
MODELS = {name: model for names, model in _FAMILIES.items() for name in names.split()}


def qr_digits(case: Certified) -> float:
    basis, upper = np.linalg.qr(case.x)
    return digits(solve_triangular(upper, basis.T @ case.y), case.values)


def nonlinear_digits(case: Certified, start: int) -> tuple[float, float]:
    """Correct digits of `solve` in the parameters and their standard deviations."""
    begin = jnp.asarray(case.starts[start - 1])
    result = ipmfilter.solve(ipmfilter.ekf(), MODELS[case.name], begin, case.x, case.y)
    stds = ipmfilter.posterior(result.state, result.params).std()
    return digits(result.params, case.values), digits(stds, case.stds)
