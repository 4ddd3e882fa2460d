"""Data frames give the answer of their numbers, or a message that names the cause."""

import datetime
import decimal

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from ipmfilter import Batch, fit, fit_stream, kalman, posterior, solve
from tests.support import regression

X, Y = regression(12, 2)
START, DAYS = jnp.zeros(2), [datetime.datetime(2020, 1, day) for day in range(1, 13)]
libraries = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])


def in_order(frame, names):
    return frame({name: X[:, "ab".index(name)] for name in names})


@libraries
@pytest.mark.parametrize("run", [fit, solve])
def test_columns_in_another_order_are_refused(frame, run):
    params, state, *_ = run(kalman(), jnp.dot, START, in_order(frame, "ab"), Y)
    post, swapped = posterior(state, params), in_order(frame, "ba")
    assert_allclose(post.predict(jnp.dot, in_order(frame, "ab")).mean, X @ params, atol=1e-5)
    assert_allclose(post.predict(jnp.dot, X).mean, X @ params, atol=1e-5)
    for call in (
        lambda: post.predict(jnp.dot, swapped),
        lambda: fit(kalman(), jnp.dot, params, swapped, Y, state=state),
        lambda: fit_stream(kalman(), jnp.dot, params, [(swapped, Y)], state=state),
        lambda: kalman().update(None, state, params, batch=Batch(jnp.dot, swapped, Y)),
    ):
        with pytest.raises(ValueError, match="columns of the inputs.*another order"):
            call()


@libraries
@pytest.mark.parametrize("optimizer", [kalman(), optax.sgd(0.1)], ids=["filter", "other"])
def test_a_stream_whose_columns_change_stops_and_loses_nothing(frame, optimizer):
    first, swapped = in_order(frame, "ab"), in_order(frame, "ba")
    with pytest.raises(ValueError, match="columns of the targets") as caught:
        fit_stream(optimizer, jnp.multiply, START, [(X, first), (X, swapped)], progress=False)
    expected = fit(optimizer, jnp.multiply, START, X, X, batch_size=12).params
    assert_allclose(caught.value.result.params, expected, rtol=1e-5)


NOT_NUMBERS = {
    "pandas-text": pd.Series(["north", "south"] * 6),
    "pandas-category": pd.Series(["north", "south"] * 6, dtype="category"),
    "pandas-date": pd.Series(DAYS),
    "pandas-zoned": pd.Series(DAYS).dt.tz_localize("UTC"),
    "pandas-duration": pd.Series(DAYS).diff(),
    "polars-text": pl.Series(["north", "south"] * 6),
    "polars-category": pl.Series(["north", "south"] * 6, dtype=pl.Categorical),
    "polars-date": pl.Series(DAYS).dt.date(),
    "polars-duration": pl.Series(DAYS).diff(),
}


@pytest.mark.parametrize("name", NOT_NUMBERS)
def test_a_column_that_is_no_number_is_named(name):
    columns = {"size": X[:, 0], "odd": NOT_NUMBERS[name]}
    for x in columns, (pd.DataFrame if name.startswith("pandas") else pl.DataFrame)(columns):
        with pytest.raises(TypeError, match=r"x\['odd'\]` must be"):
            fit(kalman(), jnp.dot, START, x, Y)


FLAGS = [None, *(X[1:, 1] > 0).tolist()]
COUNTS = [None if flag is None else int(flag) for flag in FLAGS]
NULLABLE = {
    "pandas-integer": pd.Series(COUNTS, dtype="Int64"),
    "pandas-boolean": pd.Series(FLAGS, dtype="boolean"),
    "pandas-category": pd.Series(COUNTS, dtype="category"),
    "polars-integer": pl.Series(COUNTS),
    "polars-boolean": pl.Series(FLAGS),
    "polars-decimal": pl.Series([None, *map(decimal.Decimal, COUNTS[1:])]),
}


@pytest.mark.parametrize("name", NULLABLE)
def test_a_null_is_a_gap(name):
    column, frame = NULLABLE[name], pd.DataFrame if name.startswith("pandas") else pl.DataFrame
    clean = np.array(COUNTS[1:], float)
    as_target = fit(kalman(), jnp.dot, START, X, column).params
    assert_allclose(as_target, np.linalg.lstsq(X[1:], clean)[0], rtol=1e-4)
    with pytest.warns(RuntimeWarning, match="Skipped 1 row"):
        as_input = fit(kalman(), jnp.dot, START, frame({"a": X[:, 0], "b": column}), Y).params
    assert_allclose(as_input, np.linalg.lstsq(np.c_[X[1:, 0], clean], Y[1:])[0], rtol=1e-4)


def test_one_row_without_its_axis_is_refused():
    params, state, *_ = fit(kalman(), jnp.dot, START, X, Y)
    with pytest.raises(ValueError, match=r"xs\[None\]"):
        posterior(state, params).predict(jnp.dot, X[0])
