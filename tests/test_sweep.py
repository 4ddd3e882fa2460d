import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ipmfilter
from benchmarks.drivers import free_port
from ipmfilter.sweeps.folder import Folder
from tests import sweep_worker
from tests.support import ROOT, run_together


def draw(key, scale=1.0, shape=jnp.sin):
    value = jax.random.normal(key)
    return {"point": scale * shape(value), "curve": scale * value * jnp.arange(3.0)}


def sweep(*arguments, **settings):
    return ipmfilter.sweep(*arguments, progress=False, **settings)


def test_axes_follow_the_grid_and_seeds_are_paired():
    result = sweep(draw, 5, {"scale": np.array([1, 10]), "shape": {"sin": jnp.sin, "cos": jnp.cos}})
    assert result.axes == {"scale": [1, 10], "shape": ["sin", "cos"], "seed": [0, 1, 2, 3, 4]}
    expected = draw(jax.random.fold_in(jax.random.key(0), 3), 10, jnp.cos)["point"]
    assert_allclose(result["point"][1, 1, 3], expected, rtol=1e-6)
    assert_allclose(result.select(shape="cos", scale=[10])["point"][0, 3], expected, rtol=1e-6)
    frame = result.to_pandas().set_index(["scale", "shape", "seed"])
    assert_allclose(frame.loc[(10, "cos", 3), "point"], expected, rtol=1e-6)
    assert_allclose(result.quantiles([0.5])["curve"][0], np.median(result["curve"], axis=2))


def test_a_seed_does_not_depend_on_chunks_or_on_other_seeds():
    expected = sweep_worker.learn(jax.random.fold_in(jax.random.key(0), 36), 3.0)
    whole = sweep_worker.run()
    assert_allclose(whole[2, 36], expected, atol=1e-5)
    assert_allclose(sweep_worker.run(chunk_size=7), whole, atol=1e-5)


def test_diverged_runs_are_counted_ranked_worst_and_shown():
    result = sweep(
        lambda key, edge: jnp.log(jax.random.uniform(key) - edge), 200, {"edge": [0, 0.3]}
    )
    lost = result.diverged.sum(1)
    assert lost[0] == 0 and 40 < lost[1] < 80
    summary = result.summary()
    assert summary["diverged"].tolist() == lost.tolist() and np.isinf(summary["value_q90"][1])
    assert f"{lost[1]} of 400 diverged" in result.plot().get_legend().get_texts()[0].get_text()


def test_chunks_shrink_to_fit_the_budget(tmp_path):
    heavy = lambda key: jnp.sort(jax.random.normal(key, (10_000,)))[17]
    assert_array_equal(
        sweep(heavy, 60, max_bytes=10**6, checkpoint=tmp_path)["value"], sweep(heavy, 60)["value"]
    )
    assert len(list(tmp_path.glob("chunk-*"))) >= 3
    with pytest.raises(ValueError, match="Raise `max_bytes`"):
        sweep(heavy, 60, max_bytes=1000)


@pytest.mark.parametrize(("cores", "expected"), [(1, [0, 5, 10, 10]), (2, [0, 4, 8, 8, 14])])
def test_a_killed_sweep_resumes_and_another_sweep_is_refused(
    tmp_path, monkeypatch, cores, expected
):
    monkeypatch.setattr("ipmfilter.sweeps.chunks._free_cores", lambda: cores)
    save, starts = Folder.save, []

    def die_once(self, variant, start, outputs):
        starts.append(start)
        if len(starts) == 3:
            raise KeyboardInterrupt
        save(self, variant, start, outputs)

    monkeypatch.setattr(Folder, "save", die_once)
    with pytest.raises(KeyboardInterrupt):
        sweep(draw, 20, chunk_size=5, checkpoint=tmp_path)
    resumed = sweep(draw, 20, chunk_size=10, checkpoint=tmp_path)
    assert starts == expected
    assert_allclose(resumed["curve"], sweep(draw, 20)["curve"], rtol=1e-6)
    for function, seeds in (draw, 21), (lambda key: draw(key, 2.0), 20):
        with pytest.raises(ValueError, match="other than this sweep"):
            sweep(function, seeds, checkpoint=tmp_path)


@pytest.mark.parametrize(("processes", "devices"), [(1, 4), (2, 1)], ids=["devices", "processes"])
def test_sharding_changes_nothing(tmp_path, processes, devices):
    port = free_port()
    command = lambda rank: ["tests.sweep_worker", port, rank, processes, devices, tmp_path]
    assert run_together(*map(command, range(processes))) == [0] * processes
    expected = sweep_worker.run()
    for rank in range(processes):
        assert_allclose(np.load(tmp_path / f"result{rank}.npy"), [expected, expected], atol=1e-5)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_changed_data_is_refused_and_the_folder_is_left_as_it_was(tmp_path):
    data = np.ones(5000, np.float32)
    nested = lambda key: jax.jit(lambda key: jnp.mean(data * jax.random.normal(key)))(key)
    sweep(nested, 4, checkpoint=tmp_path)
    before, data = contents(tmp_path), np.append(data[1:], np.float32(2))
    with pytest.raises(ValueError, match="other than this sweep"):
        sweep(nested, 4, checkpoint=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:2], lambda b: b[:-40], lambda b: b[:200] + bytes(4) + b[204:]],
    ids=["empty", "stub", "cut-short", "overwritten"],
)
def test_a_damaged_chunk_is_run_again(tmp_path, damage):
    expected = sweep(draw, 20, chunk_size=8, checkpoint=tmp_path)["curve"]
    chunk = sorted(tmp_path.glob("chunk-*"))[0]
    chunk.write_bytes(damage(chunk.read_bytes()))
    assert_array_equal(sweep(draw, 20, chunk_size=8, checkpoint=tmp_path)["curve"], expected)


def test_a_second_writer_in_the_middle_of_a_write(tmp_path, monkeypatch):
    write, expected = np.savez, sweep(draw, 20)["curve"]

    def interrupted(file, *arrays):
        monkeypatch.undo()
        write(file, *arrays)
        assert_allclose(sweep(draw, 20, chunk_size=6, checkpoint=tmp_path)["curve"], expected, 1e-6)

    monkeypatch.setattr(np, "savez", interrupted)
    sweep(draw, 20, chunk_size=10, checkpoint=tmp_path)
    monkeypatch.setattr("ipmfilter.sweeps.run.compile_chunks", None)  # all must come from the disk
    assert_allclose(sweep(draw, 20, checkpoint=tmp_path)["curve"], expected, rtol=1e-6)


KILLED = """
import os, signal, sys, jax, numpy as np, ipmfilter
write, calls = np.savez, []
def die(file, *arrays):
    if calls:
        file.write(b"PK"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)
    calls.append(write(file, *arrays))
np.savez = die
ipmfilter.sweep(jax.random.normal, 20, chunk_size=4, checkpoint=sys.argv[1], progress=False)
"""


def test_a_kill_during_a_write(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=ROOT).returncode == -9
    assert len(list(tmp_path.glob("chunk-*"))) == 1
    resumed = sweep(jax.random.normal, 20, checkpoint=tmp_path)
    assert_allclose(resumed["value"], sweep(jax.random.normal, 20)["value"], rtol=1e-6)


@pytest.mark.parametrize(
    "values", [[10**10, 10**10 + 3], [1.7e9 + 1, 1.7e9 + 4], [2**70, 2**70 + 3]], ids=str
)
def test_grid_values_keep_their_digits(values):
    got = sweep(lambda key, n: 1.0 * (n - values[0]), 1, {"n": [0, *values]})["value"]
    assert_array_equal(got[1:], [[0], [3]])


def test_an_rbg_key_gives_each_seed_its_own_stream():
    key = jax.random.key(0, impl="rbg")
    expected = [draw(jax.random.fold_in(key, seed))["point"] for seed in range(5)]
    got = sweep(draw, 5, {"scale": [1.0, 2.0]}, key=key)["point"]
    assert_allclose(got, np.outer([1, 2], expected), rtol=1e-6)
