"""Checks that need several devices, which are set before JAX starts.

sharding_worker.py CHECK [PORT RANK FOLDER]: with a port, as one of two processes.
"""

import pathlib
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from numpy.testing import assert_allclose

import ipmfilter
from ipmfilter import Batch, ekf, fit, gradient_filter, kalman, posterior, solve
from tests import sweep_worker

ROWS, WHOLE = jax.P("rows"), jax.P()
random = np.random.default_rng(0)
X = random.normal(size=(64, 4)).astype(np.float32)
Y = (np.tanh(X @ [0.5, -0.3, 0.2, 0]) + 0.05 * random.normal(size=64)).astype(np.float32)
W = random.uniform(0.5, 2, 64).astype(np.float32)
curve = lambda p, row: jnp.tanh(row @ p)


def by_update(optimizer, call):
    def run(p, x, y, w):
        updates, state = optimizer.update(None, optimizer.init(p), p, **call(x, y, w))
        return p + updates, posterior(state, p + updates).std()

    return run


def by_loop(loop, optimizer, model, **settings):
    def run(p, x, y, w):
        result = loop(optimizer, model, p, x, y, weights=w, **settings)
        return result.params, posterior(result.state, result.params).std()

    return run


CALLS = {
    "predict_fn": by_update(
        kalman(), lambda x, y, w: {"predict_fn": lambda p: x @ p, "target": y, "weights": w}
    ),
    "batch": by_update(ekf(), lambda x, y, w: {"batch": Batch(curve, x, y, w)}),
    "fit": by_loop(fit, ekf(), curve, batch_size=16, epochs=2),
    "solve": by_loop(solve, ekf(), curve),
}


def on_one_device(name):
    return np.asarray(jax.jit(CALLS[name])(jnp.zeros(4), X, Y, W))


def train(params):
    optimizer = gradient_filter()
    state, loss = optimizer.init(params), lambda p: jnp.sum((p["a"] - 1) ** 2) + jnp.sin(p["b"])
    for _ in range(3):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        params = optax.apply_updates(params, updates)
    return params


def check_mesh(kind):
    expected, params = {name: on_one_device(name) for name in CALLS}, {"a": X, "b": np.float32(1)}
    trained, swept = jax.jit(train)(params), sweep_worker.run()
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,))):
        p, rows = jnp.zeros(4), jax.device_put((X, Y, W), ROWS)
        for name, call in CALLS.items():
            call = call if name == "solve" else jax.jit(call)
            assert_allclose(call(p, *rows), expected[name], atol=2e-5, err_msg=name)
        post = posterior(kalman(noise_var=1.0, prior_var=1.0).init(p), p)
        spread = post.predict(jnp.dot, rows[0], weights=rows[2]).std
        assert_allclose(spread**2, np.sum(X**2, axis=1) + 1 / W, rtol=1e-5)
        got = jax.jit(train)(jax.device_put(params, {"a": ROWS, "b": WHOLE}))["a"]
        assert_allclose(got, trained["a"], atol=1e-4)
        assert kind == AxisType.Auto or got.sharding.spec[0] == "rows"
        assert_allclose(sweep_worker.run(), swept, atol=1e-5)
        scaled = ipmfilter.sweep(lambda key: jnp.sum(p + 2), 3, progress=False)
        assert_allclose(scaled["value"], 8)


def check_one_sum(split):
    """Each device multiplies its own rows of a large batch, and they add one matrix."""
    x = random.normal(size=(4300, 64)).astype(np.float32) / 8
    arrays = jnp.zeros(64), x, np.tanh(x.sum(1)) + x[:, 0] ** 2, np.ones(4300, np.float32)
    for call in CALLS["batch"], by_loop(fit, ekf(), curve, batch_size=301), CALLS["solve"]:
        program, given = split(call, *arrays)
        lowered = jax.jit(program).lower(*given)
        sums = re.findall(r"all_reduce.*?: \(tensor<(\w+)>", lowered.as_text(), re.DOTALL)
        assert set(sums) == {"64x65xf32"}, sums
        assert_allclose(lowered.compile()(*given), jax.jit(call)(*arrays), atol=1e-4)


def explicit():
    check_mesh(AxisType.Explicit)
    rows = NamedSharding(jax.make_mesh((2,), ("rows",), (AxisType.Explicit,)), ROWS)
    check_one_sum(lambda call, p, *arrays: (call, (p, *jax.device_put(arrays, rows))))


def automatic():
    check_mesh(AxisType.Auto)


def shard_map():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": (WHOLE, ROWS, ROWS, ROWS)}
    for name, call in CALLS.items():
        got = jax.jit(jax.shard_map(call, **specs, out_specs=WHOLE))(jnp.zeros(4), X, Y, W)
        assert_allclose(got, on_one_device(name), atol=2e-5, err_msg=name)

    check_one_sum(lambda call, *arrays: (jax.shard_map(call, **specs, out_specs=WHOLE), arrays))

    forecast = lambda p, x, y, w: fit(ekf(), curve, p, x, y).predictions
    got = jax.jit(jax.shard_map(forecast, **specs, out_specs=ROWS))(jnp.zeros(4), X, Y, W)
    assert_allclose(got, forecast(jnp.zeros(4), X, Y, W), atol=1e-5)

    each = lambda a: train({"a": a, "b": 1.0})["a"]  # each device's share has its own filter
    got = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=ROWS, out_specs=ROWS))(X)
    assert_allclose(got[:32], jax.jit(each)(X[:32]), atol=1e-4)


def two_hosts(folder):
    rank, expected = jax.process_index(), on_one_device("solve")
    for kind in AxisType.Auto, AxisType.Explicit:
        sharding = NamedSharding(jax.make_mesh((2,), ("rows",), (kind,)), ROWS)
        own = (np.split(array, 2)[rank] for array in (X, Y, W))
        rows = [jax.make_array_from_process_local_data(sharding, part) for part in own]
        assert_allclose(CALLS["solve"](np.zeros(4), *rows), expected, atol=2e-5)

    def full_disk(*_):
        raise OSError("No space left on device")

    (folder := pathlib.Path(folder) / str(rank)).mkdir()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="space|first process"):
        patch.setattr(np, "savez", full_disk)
        ipmfilter.sweep(jax.random.normal, 8, chunk_size=2, checkpoint=folder, progress=False)
    assert not list(folder.glob("partial*"))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    if len(sys.argv) == 2:
        jax.config.update("jax_num_cpu_devices", 2)
    else:
        address = f"127.0.0.1:{sys.argv[2]}"
        jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
    globals()[sys.argv[1]](*sys.argv[4:])
