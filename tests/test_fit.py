"""`fit` and `fit_stream` as loops, and data as users hold it."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ipmfilter import ekf, fit, fit_stream, kalman, posterior
from tests import oracles
from tests.support import (
    TOY_MEAN,
    TOY_X,
    TOY_Y,
    UNIT,
    assert_belief,
    belief,
    by_fit,
    by_update,
    compilations,
    regression,
    tanh_model,
)  # fmt: skip

KEY = jax.random.key(0)


@pytest.mark.parametrize("optimizer", [ekf(), optax.adam(0.1)], ids=["ekf", "adam"])
def test_a_second_call_does_not_compile_again(optimizer):
    by_fit(optimizer, TOY_X, TOY_Y, model=tanh_model)
    with compilations() as names:
        by_fit(optimizer, -TOY_X, -TOY_Y, model=tanh_model)
    assert not names


def test_adam_sees_the_mean_loss_of_every_batch_even_the_short_one():
    x, y = regression(23, 3)
    optimizer, theta = optax.adam(0.1), jnp.zeros(3)
    state = optimizer.init(theta)
    for first in range(0, 23, 5):
        rows, targets = x[first : first + 5], y[first : first + 5]
        updates, state = optimizer.update(2 * (rows @ theta - targets) @ rows / len(rows), state)
        theta += updates
    chex.assert_trees_all_close(by_fit(optimizer, x, y, 5), (theta, state), atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda o: o, optax.chain], ids=["bare", "chained"])
def test_fit_equals_a_loop_over_update(wrap):
    x, y = regression(47, 3)
    optimizer = ekf(noise_var=lambda step: 1 + 3 / (1 + step), prior_var=0.3, forgetting=0.97)
    expected = belief(*by_update(optimizer, x, np.tanh(y), 10, tanh_model))
    assert_belief(
        belief(*by_fit(wrap(optimizer), x, np.tanh(y), 10, tanh_model)), expected, 1e-3, 1e-4
    )


def test_a_noise_schedule_counts_steps_inside_blocks():
    x, y = regression(101, 3)
    theta, state = by_fit(kalman(noise_var=lambda step: 1.0 + step, prior_var=1.0), x, y, 4)
    assert_belief(belief(theta, state), oracles.batch_posterior(x, y, 1 + np.arange(101) // 4))
    assert posterior(state, theta).noise_var == state.steps == 26


def test_shuffled_predictions_come_back_in_the_order_of_the_rows():
    x, y = regression(500, 2, noise=1e-3)
    result = fit(kalman(), jnp.dot, jnp.zeros(2), x, y, key=KEY)
    unlearned = np.flatnonzero(np.abs(result.predictions - y) > 0.1)
    assert 1 <= len(unlearned) <= 3 and unlearned.max() > 3


def test_draws_sample_with_replacement():
    result = fit(kalman(noise_var=1.0), jnp.dot, 0.0, [1, 1], [0, 1], key=KEY, draws=2500)
    assert result.predictions.shape == (2500,)
    assert_allclose(posterior(result.state, result.params).std(), 1 / 50, rtol=1e-4)
    assert 0 < abs(result.params - 0.5) < 0.04


def test_history_is_thinned_and_ends_with_the_last_row():
    x, y = regression(50, 2)
    history = fit(kalman(**UNIT), jnp.dot, jnp.zeros(2), x, y, batch_size=3, record_every=7).history
    assert_allclose(
        history, [oracles.batch_posterior(x[:n], y[:n])[0] for n in (21, 42, 50)], atol=1e-5
    )


def test_a_progress_bar_changes_nothing(capsys):
    x, y = regression(130, 3)
    settings = {"batch_size": 4, "epochs": 2, "key": KEY, "record_every": 3}
    plain, shown = (
        fit(ekf(), tanh_model, jnp.zeros(3), x, np.tanh(y), progress=p, **settings)
        for p in (False, True)
    )
    chex.assert_trees_all_close(
        plain._replace(state=None), shown._replace(state=None), atol=1e-4, rtol=1e-4
    )
    assert "100%" in capsys.readouterr().err


def test_a_stream_of_uneven_batches_compiles_once():
    x, y = regression(100, 3)
    batches = ((x[a:b], y[a:b]) for a, b in itertools.pairwise([0, 40, 47, 47, 87, 100]))
    with compilations() as names:
        result = fit_stream(kalman(**UNIT), jnp.dot, jnp.zeros(3), batches)
    assert names.count("jit(run)") == 1
    assert_belief(belief(result.params, result.state), oracles.batch_posterior(x, y))
    assert_allclose(
        result.log_evidence, oracles.textbook(oracles.linear, np.zeros(3), x, y)[3], rtol=1e-5
    )


def test_a_stream_that_stops_early_keeps_what_it_learned():
    def batches(error):
        yield TOY_X, TOY_Y
        raise error

    run = lambda error: fit_stream(
        kalman(**UNIT), jnp.dot, jnp.zeros(2), batches(error), progress=False
    )
    with pytest.warns(RuntimeWarning, match="Interrupted"):
        assert_allclose(run(KeyboardInterrupt).params, TOY_MEAN, rtol=1e-5)
    with pytest.raises(OSError) as caught:
        run(OSError("disk"))
    assert_allclose(caught.value.result.params, TOY_MEAN, rtol=1e-5)


HELD = {
    "lists": ([[1, 0], [0, 1], [1, 1], [5, 5]], [1, 2, 3, None]),
    "frame": (
        pd.DataFrame({"a": [1, 0, 1], "b": [False, True, True]}, index=[7, 3, 5]),
        pd.Series([1, 2, 3], [7, 3, 5]),
    ),
    "nullable": (
        pd.DataFrame([[1, 0], [0, 1], [1, 1], [5, 5]], dtype="Int64"),
        pd.Series([1, 2, 3, pd.NA], dtype="Int64"),
    ),
    "masked": (
        np.vstack([TOY_X, [5, 5]]).astype(np.uint8),
        np.ma.array([1, 2, 3, 99], mask=[0, 0, 0, 1]),
    ),
    "column": (TOY_X, TOY_Y[:, None]),
}


@pytest.mark.parametrize("name", HELD)
def test_data_as_users_hold_it(name):
    theta, state = by_fit(kalman(**UNIT), *HELD[name])
    assert_allclose(theta, TOY_MEAN, rtol=1e-5)
    guess = posterior(state, theta).predict(jnp.dot, [[1, 1]])
    assert_allclose([guess.mean[0], guess.std[0]], [2.25, 1.224745], rtol=1e-5)


def test_integers_do_not_wrap_around_but_still_index():
    inputs = {"year": np.array([2000, 3000]), "group": np.array([0, 1])}
    model = lambda p, row: p[row["group"]] * row["year"] ** 3
    assert_allclose(
        fit(kalman(), model, jnp.zeros(2), inputs, [8e9, 54e9]).params, [1, 2], rtol=1e-5
    )
