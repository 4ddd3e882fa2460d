"""States saved in format 1 still open, and still mean the same.

Never replace a file in `states/`. `posteriors.npz` holds what the version that wrote them read
from each.
"""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization, traverse_util

import ipmfilter
from ipmfilter import ekf, migrate, posterior
from tests.support import ROOT, by_fit, regression, tanh_model

FOLDER = ROOT / "tests" / "states"
OPTIMIZERS = {
    "sgd": ipmfilter.sgd(0.1),
    "ipm": ipmfilter.ipm(prior_cov=np.eye(4) + 0.5),
    "kalman": ipmfilter.kalman(forgetting=0.99),
    "ekf": ekf(penalty=lambda p: p @ p),
    "ekf_logistic": ekf(likelihood=ipmfilter.bernoulli()),
    "ekf_blocks": ekf(covariance=ipmfilter.block_diagonal(2)),
    "ekf_low_rank": ekf(covariance=ipmfilter.low_rank(2), likelihood=ipmfilter.bernoulli()),
    "ekf_diagonal": ekf(covariance=ipmfilter.diagonal(), noise_var=0.1, prior_var=1.0),
    "gradient_filter": ipmfilter.gradient_filter(),
}


def learn(name, seed, start=None, state=None):
    x, y = regression(20, 4, seed)
    return by_fit(
        OPTIMIZERS[name],
        x,
        y > 0,
        2,
        jnp.dot if name == "kalman" else tanh_model,
        start,
        state=state,
    )


def released(name):
    """The saved state as a nested dict, its parameters, and where they were 20 rows later."""
    saved = dict(np.load(FOLDER / f"{name}.npz"))
    params, later = saved.pop("params"), saved.pop("params_after_resuming")
    paths = {
        tuple(path.replace("[", ".").replace("]", "").split(".")[1:]): leaf
        for path, leaf in saved.items()
    }
    return traverse_util.unflatten_dict(paths), params, later


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_released_state_opens_to_the_same_posterior_and_resumes(name):
    saved, params, later = released(name)
    state = migrate(saved, OPTIMIZERS[name], params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, OPTIMIZERS[name].init(params))
    assert (state.steps, state.skipped) == (saved["steps"], saved["skipped"])
    expected = np.load(FOLDER / "posteriors.npz")
    if name in expected:
        post = posterior(state, params)
        np.testing.assert_allclose(post.covariance(), expected[name], rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(post.noise_var, expected[f"{name}_noise_var"], rtol=1e-4)
    np.testing.assert_allclose(learn(name, 1, params, state)[0], later, atol=1e-3)


@pytest.mark.parametrize("library", ["orbax", "flax"])
def test_migrate_reads_what_checkpointers_return_in_either_format(library, tmp_path):
    def round_trip(tree, name):
        if library == "flax":
            return serialization.msgpack_restore(serialization.to_bytes(tree))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, tree)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / name)

    bare, (saved, params, _) = OPTIMIZERS["ekf_blocks"], released("ekf_blocks")
    chained, trace = optax.chain(bare, optax.trace(0.5)), optax.TraceState(jnp.arange(4.0))
    state = migrate(round_trip((saved, trace), "old"), chained, params)
    chex.assert_trees_all_equal(state, (migrate(saved, bare, params), trace))
    chex.assert_trees_all_equal(migrate(round_trip(state, "new"), chained, params), state)


def test_a_state_that_does_not_fit_is_refused():
    saved, params, _ = released("kalman")
    with pytest.raises(ValueError, match="shape.*mean"):
        migrate(saved, OPTIMIZERS["kalman"], params[:3])
    with pytest.raises(ValueError, match="no entry"):
        migrate({"state": saved}, OPTIMIZERS["kalman"], params)
    with pytest.raises(ValueError, match="upgrade"):
        migrate({**saved, "format": 99}, OPTIMIZERS["kalman"], params)
