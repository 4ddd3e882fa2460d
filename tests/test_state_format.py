"""States saved by version 0.1.0 still open, and still mean the same.

`python -m tests.test_state_format` saves those that have no file yet. Never replace one.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipmfilter
from ipmfilter import ekf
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


def named_leaves(state):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_released_state_opens_whole_and_resumes(name):
    saved = dict(np.load(FOLDER / f"{name}.npz"))
    params, expected = saved.pop("params"), saved.pop("params_after_resuming")
    blank = OPTIMIZERS[name].init(jnp.zeros(4))
    describe = lambda leaves: {path: (leaf.shape, leaf.dtype) for path, leaf in leaves.items()}
    assert describe(saved) == describe(named_leaves(blank))
    state = jax.tree.structure(blank).unflatten([saved[path] for path in named_leaves(blank)])
    np.testing.assert_allclose(learn(name, 1, params, state)[0], expected, atol=1e-3)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in OPTIMIZERS:
        if not (FOLDER / f"{name}.npz").exists():
            params, state = learn(name, 0)
            after = learn(name, 1, params, state)[0]
            np.savez_compressed(
                FOLDER / name, params=params, params_after_resuming=after, **named_leaves(state)
            )
