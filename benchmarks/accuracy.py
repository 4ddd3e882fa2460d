"""Certified accuracy, float32 accuracy and forgetting, beside other libraries."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import statsmodels.api as sm
from sklearn import datasets, linear_model

import ipmfilter
from benchmarks import nist, peers
from benchmarks.drivers import by_update
from benchmarks.report import Page


def linear_digits(case: nist.Certified) -> list[Any]:
    x, y, start = case.x, case.y, jnp.zeros(case.x.shape[1])
    wide = ipmfilter.kalman(noise_var=1.0, prior_var=1e30)
    estimates = [
        ipmfilter.fit(ipmfilter.kalman(), jnp.dot, start, x, y).params,
        by_update(ipmfilter.kalman(), x, y)[0],
        ipmfilter.solve(ipmfilter.kalman(), jnp.dot, start, x, y).params,
        ipmfilter.fit(wide, jnp.dot, start, x, y).params,
        by_update(wide, x, y)[0],
        peers.dynamax(jnp.dot, start, jnp.asarray(x), jnp.asarray(y), 1e30)[1],
        peers.cuthbert(jnp.dot, start, x, y, 1e30)[1],
        peers.padasip(x, y, 1e30)[1],
        sm.RecursiveLS(y, x).fit().params,
    ]
    digits = [nist.qr_digits(case), *(nist.digits(estimate, case.values) for estimate in estimates)]
    return [case.name, *(f"{count:.1f}" for count in digits)]


def float32_errors(size: int, rows: int) -> list[Any]:
    random, scales = np.random.default_rng(size), np.logspace(-2, 5, size)
    x = ((random.normal(size=(rows, size)) + 1) * scales).astype(np.float32)
    y = (x @ (random.normal(size=size) / scales) + random.normal(size=rows)).astype(np.float32)
    unit = x / scales
    cov = np.linalg.inv(unit.T @ unit + np.diag(1e-4 / scales**2))
    mean, std = cov @ (unit.T @ y) / scales, np.sqrt(np.diag(cov)) / scales
    optimizer, start, cells = ipmfilter.kalman(noise_var=1.0, prior_var=1e4), jnp.zeros(size), []
    off = lambda theta: np.max(np.abs(theta - mean) / std)
    for theta, state in (
        ipmfilter.fit(optimizer, jnp.dot, start, x, y)[:2],
        by_update(optimizer, x, y),
    ):
        cells += [
            off(theta),
            f"{np.max(np.abs(ipmfilter.posterior(state, theta).std() / std - 1)):.3%}",
        ]
    rivals = peers.hand_scan, peers.dynamax, peers.cuthbert
    return [
        size,
        rows,
        *cells,
        *(off(peer(jnp.dot, start, jnp.asarray(x), jnp.asarray(y), 1e4)[1]) for peer in rivals),
    ]


def glm_errors(name: str) -> list[Any]:
    data = getattr(sm.datasets, name).load_pandas()
    x = sm.add_constant(data.exog).to_numpy(float)
    y = np.asarray({"anes96": data.data.get("vote"), "fair": data.endog > 0}.get(name, data.endog))
    family, likelihood = sm.families.Binomial(), ipmfilter.bernoulli()
    if y.max() > 1:
        family, likelihood = sm.families.Poisson(), ipmfilter.poisson()
    exact, cells = sm.GLM(y, x, family=family).fit(), []
    optimizer, start = ipmfilter.ekf(likelihood=likelihood), jnp.zeros(x.shape[1])
    for order in np.arange(len(y)), np.argsort(y, kind="stable"):
        theta, state = ipmfilter.fit(optimizer, jnp.dot, start, x[order], y[order], epochs=5)[:2]
        cells += [
            f"{np.max(np.abs(theta - exact.params) / exact.bse):.3f}",
            f"{np.max(np.abs(ipmfilter.posterior(state, theta).std() / exact.bse - 1)):.1%}",
        ]
    return [name, type(likelihood).__name__, len(y), *cells]


def ten_classes() -> list[str]:
    x, y = datasets.load_digits(return_X_y=True)
    model, start = lambda p, row: row @ p[0] + p[1], (jnp.zeros((64, 10)), jnp.zeros(10))
    optimizer, scores = ipmfilter.ekf(likelihood=ipmfilter.categorical()), []
    for seed in range(5):
        test, train = np.split(np.random.default_rng(seed).permutation(len(y)), [500])
        theta = ipmfilter.fit(optimizer, model, start, x[train], y[train], batch_size=8).params
        batch = linear_model.LogisticRegressionCV(cv=3, max_iter=300).fit(x[train] / 16, y[train])
        right = model(theta, x[test]).argmax(1) == y[test]
        scores.append([np.mean(right), batch.score(x[test] / 16, y[test])])
    return [f"{score:.1%}" for score in np.mean(scores, axis=0)]


def streams(folder: Path) -> Iterator[list[Any]]:
    power = pd.read_csv(folder / "elec2.csv").to_numpy(float)
    labels = power[1:, -1]
    features = np.column_stack([np.ones(len(labels)), power[1:, :-1], power[:-1, -1]])
    right = lambda guess, edge=0.5: (
        f"{np.mean((guess > edge) == labels):.1%}" if np.isfinite(guess).all() else "NaN"
    )
    flow, heat = pd.read_csv(folder / "daisy_exchanger.csv")[["q", "th"]].to_numpy().T
    lags = np.column_stack(
        [np.ones(len(heat) - 3)] + [s[3 - k : len(s) - k] for s in (heat, flow) for k in (1, 2, 3)]
    )
    error = lambda guess: np.sqrt(np.mean((guess - heat[3:])[100:] ** 2))
    run = lambda optimizer, x, y: (
        ipmfilter.fit(optimizer, jnp.dot, jnp.zeros(x.shape[1]), x, y).predictions
    )

    yield ["repeat the last value", right(power[:-1, -1]), None, None, error(heat[2:-1]), None]
    for forgetting in 1.0, 0.999, 0.99, 0.95:
        linear = ipmfilter.kalman(forgetting=forgetting)
        logistic = ipmfilter.ekf(forgetting=forgetting, likelihood=ipmfilter.bernoulli())
        yield [
            f"forgetting {forgetting}",
            right(run(linear, features, labels)),
            right(run(logistic, features, labels), 0),
            right(peers.padasip(features, labels, 1e4, forgetting)[0]),
            error(run(linear, lags, heat[3:])),
            error(peers.padasip(lags, heat[3:], 1e4, forgetting)[0]),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    data = parser.parse_args().data
    warnings.simplefilter("ignore")  # the rivals overflow
    page = Page("accuracy", "Accuracy", "accuracy DATA")
    with jax.enable_x64():
        page.text(
            "## NIST linear sets\n\nCorrect digits of the worst parameter, in float64. A prior "
            "variance of 1e30 stands for none where one is needed."
        )
        header = [
            "set",
            "batch QR",
            "`kalman()`, `fit`",
            "`kalman()`, `update`",
            "`kalman()`, `solve`",
            "1e30, `fit`",
            "1e30, `update`",
            "dynamax",
            "cuthbert",
            "padasip",
            "statsmodels",
        ]
        page.table(
            header, (linear_digits(nist.read(p)) for p in sorted(data.glob("nist/linear/*.dat")))
        )

        page.text(
            "## NIST nonlinear sets\n\n`solve` with `ekf()` in float64. A set is "
            "solved with 4 digits in the parameters and 2 in their standard deviations."
        )
        cases = [nist.read(path) for path in sorted(data.glob("nist/nonlinear/*.dat"))]
        missed = {
            start: [
                c.name
                for c in cases
                if min(np.subtract(nist.nonlinear_digits(c, start), (4, 2))) < 0
            ]
            for start in (1, 2)
        }
        page.table(
            ["start", "solved", "missed"],
            (
                [s, f"{len(cases) - len(m)} of {len(cases)}", ", ".join(m) or None]
                for s, m in missed.items()
            ),
        )

    page.text(
        "## float32 in raw units\n\nCorrelated features on scales from 0.01 to 1e5, with prior "
        "variance 1e4. The worst mean's distance from the float64 batch answer, in posterior "
        "standard deviations, and the worst standard deviation's error."
    )
    header = [
        "d",
        "rows",
        "`fit` mean",
        "`fit` std",
        "`update` mean",
        "`update` std",
        "hand scan mean",
        "dynamax mean",
        "cuthbert mean",
    ]
    page.table(
        header,
        (float32_errors(*case) for case in ((3, 2003), (30, 2003), (300, 1003), (3, 5_000_000))),
    )

    page.text(
        "## Generalised linear models\n\nFive passes of `ekf`, row by row, on statsmodels' data "
        "sets in raw units. The worst mean's distance from its GLM, in standard errors, and the "
        "worst standard error's error; with rows as given, and sorted by their target."
    )
    page.table(
        ["set", "likelihood", "rows", "mean", "std", "sorted, mean", "sorted, std"],
        map(glm_errors, ("anes96", "fair", "spector", "randhie", "cpunish")),
    )
    page.text("Test accuracy of a linear model on scikit-learn's digits, over five splits.")
    page.table(["`ekf`, one pass", "batch logistic regression, cross-validated"], [ten_classes()])

    page.text(
        "## Forgetting on real streams\n\nOne-step-ahead accuracy on Elec2 (Harries 1999), with "
        "the last label as a feature, and RMSE on DaISy's heat exchanger, with three lags of "
        "input and output. ipmfilter runs in float32, and padasip in float64."
    )
    page.table(
        [
            "",
            "Elec2 `kalman`",
            "Elec2 logistic `ekf`",
            "Elec2 padasip",
            "exchanger `kalman`",
            "exchanger padasip",
        ],
        streams(data / "stream"),
    )
    page.save()


if __name__ == "__main__":
    main()
