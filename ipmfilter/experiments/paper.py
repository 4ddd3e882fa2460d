"""The sigmoid regression of Akyildiz, Elvira, Fernandez-Bes and Miguez.

The papers do not state the number of rows, the inputs, the true parameters, the start, SGD's
step or the cost. Assumed here: 6,000 rows; all of those standard normal; and ‖Y - g(θ)‖₂.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipmfilter.loops.fitting import fit
from ipmfilter.optimizers.filters import ekf, ipm
from ipmfilter.optimizers.stochastic_gradient import sgd
from ipmfilter.sweeps.result import SweepResult
from ipmfilter.sweeps.run import sweep

ROWS, STEPS, RECORD_EVERY = 6000, 2000, 20
SGD_RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)


class Panel(NamedTuple):
    name: str
    dimension: int
    data_noise: float  # λ_tr
    noise_var: float  # λ
    published: dict[str, str]  # the mean cost over steps 1001-2000, read off the figures


PANELS = (
    Panel("left", 4, 0.005, 1.0, {"EKF": "5.53", "SGD": "5.51", "IPM": "5.51"}),
    Panel("right", 4, 0.05, 0.05, {"EKF": "17.27", "SGD": "17.30", "IPM": "19.20"}),
    Panel("d=21", 21, 0.2, 0.2, {"EKF": "34.4", "IPM": "38-50"}),
)


def sigmoid(theta: Array, x: Array) -> Array:
    """g = 1 / (1 + exp(α + βᵀx)). The longer paper flips the sign, which θ's symmetry absorbs."""
    return jax.nn.sigmoid(-(theta[0] + x @ theta[1:]))


def naive_linearisation(theta: Array, x: Array) -> Array:
    """hᵀθ in place of g(θ): the papers' counter-example."""
    return jax.lax.stop_gradient(jax.grad(sigmoid)(theta, x)) @ theta


def run(
    key: Array,
    method: str,
    dimension: int,
    data_noise: Array,
    noise_var: Array,
    rate: Array | float = 1.0,
    every: int = RECORD_EVERY,
) -> dict[str, Array]:
    """One seed's cost along the way, and at the true parameters."""
    keys = jax.random.split(key, 5)
    truth, start = (jax.random.normal(k, (dimension,)) for k in keys[:2])
    x = jax.random.normal(keys[2], (ROWS, dimension - 1))
    predict = jax.vmap(sigmoid, (None, 0))
    y = predict(truth, x) + jnp.sqrt(data_noise) * jax.random.normal(keys[3], (ROWS,))

    def cost(theta: Array, _: object = None) -> Array:
        return jnp.linalg.norm(y - predict(theta, x))

    if method == "SGD":
        optimizer = sgd(lambda step: rate / (1 + step / 100))
    else:
        optimizer = (ipm if method == "IPM" else ekf)(noise_var=noise_var, prior_var=1.0)
    model = naive_linearisation if method == "naive" else sigmoid
    result = fit(
        optimizer, model, start, x, y, key=keys[4], draws=STEPS, record_every=every, record=cost
    )
    return {"cost": result.history, "best": cost(truth), "excess": result.history[-1] / cost(truth)}


def late_cost(costs: np.ndarray) -> np.ndarray:
    """The mean over the second half of the steps."""
    return costs[..., costs.shape[-1] // 2 :].mean(-1)


def compare(panels: list[Panel], methods: list[str], seeds: int) -> list[tuple[SweepResult, float]]:
    """For panels of one dimension: the methods' runs, and SGD's rate, tuned on other seeds."""
    noises, lambdas = jnp.array([(panel.data_noise, panel.noise_var) for panel in panels]).T

    def tune(key: Array, panel: Array, rate: Array) -> Array:
        return run(key, "SGD", panels[0].dimension, noises[panel], lambdas[panel], rate, 200)[
            "cost"
        ]

    numbers = list(range(len(panels)))
    trials = sweep(
        tune, 16, {"panel": numbers, "rate": SGD_RATES}, key=jax.random.key(1), progress=False
    )
    rates = np.array(SGD_RATES)[np.argmin(late_cost(trials["value"]).mean(-1), axis=-1)]

    def tuned(key: Array, panel: Array, method: str) -> dict[str, Array]:
        return run(
            key,
            method,
            panels[0].dimension,
            noises[panel],
            lambdas[panel],
            jnp.asarray(rates)[panel],
        )

    result = sweep(tuned, seeds, {"panel": numbers, "method": methods}, progress=False)
    return [(result.select(panel=number), float(rates[number])) for number in numbers]


def against_noise(seeds: int) -> SweepResult:
    """The right panel's data, over six decades of λ."""
    function = functools.partial(
        run, dimension=4, data_noise=jnp.asarray(PANELS[1].data_noise), every=STEPS
    )
    grid = {"method": ["EKF", "IPM"], "noise_var": np.logspace(-4, 2, 7)}
    return sweep(function, seeds, grid, progress=False)
