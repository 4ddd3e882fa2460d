"""Every kernel against the printed recursion, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from ipmfilter.covariance.diffuse import Diffuse
from ipmfilter.covariance.full import Full, Streaming
from ipmfilter.kernels import precision, reference
from ipmfilter.kernels.observations import Observations, scan_in_blocks
from ipmfilter.kernels.roots import Deferred, Eager, Unrolled
from ipmfilter.parts.noise import log_evidence


def observations(rows, outputs, size, decay):
    random = np.random.default_rng(0)
    weight = random.uniform(0.5, 2, (rows, outputs))
    fields = random.normal(size=(rows, outputs, size)), random.normal(size=weight.shape), weight
    return Observations(*map(jnp.asarray, fields), decay=decay and jnp.full(rows, decay))


def by_rows(form, rows):
    def learn(belief, row):
        form, shift = belief
        form, more, seen = form.condition(row.moved_by(shift))
        return (form, shift + more), seen._replace(correction=row.jacobian @ shift)

    (form, shift), seen = scan_in_blocks(learn, (form, jnp.zeros(rows.jacobian.shape[-1])), rows, 1)
    return form, shift, seen


def streaming(open_root):
    def run(form, rows):
        form, *rest = by_rows(Streaming(open_root(form.root, rows), jnp.ones(())), rows)
        return form.close(), *rest

    return run


def by_block(form, rows, number=0, chunk=None):
    sound, seen, finish = form.block_kernels(chunk)[number](rows)
    assert sound
    return *finish(), seen


KERNELS = {  # and the rows, outputs and parameters that select them
    "reflections": (by_rows, 12, 3, 5),
    "eager": (streaming(lambda root, _: Eager(root)), 12, 2, 20),
    "deferred": (streaming(lambda root, rows: Deferred.open(root, rows.weight.size)), 12, 2, 20),
    "unrolled": (streaming(lambda root, _: Unrolled.open(root)), 12, 1, 3),
    "gram": (by_block, 12, 3, 25),
    "lanes": (by_block, 150, 1, 4),
    "chunks": (functools.partial(by_block, chunk=32), 150, 1, 4),
    "chunks of long rows": (functools.partial(by_block, chunk=13), 50, 3, 40),
}


@pytest.mark.parametrize("decay", [None, 0.01])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_the_printed_recursion(float64, name, decay):
    kernel, *shape = KERNELS[name]
    rows = observations(*shape, decay)
    rows = rows._replace(weight=rows.weight.at[5].set(0))
    root = jnp.eye(shape[2]) + 0.1 * jax.random.normal(jax.random.key(0), (shape[2],) * 2)
    form, shift, seen = kernel(Full(root), rows)
    expected = reference.condition(root.T @ root, rows)
    for got, wanted in zip(
        jax.tree.leaves((form.root.T @ form.root, shift, seen)),
        jax.tree.leaves(expected),
        strict=True,
    ):
        assert_allclose(got, wanted, atol=1e-10)


def test_a_sum_of_precisions_has_the_belief_and_the_evidence_of_the_recursion(float64):
    rows = observations(40, 2, 25, None)
    rows = rows._replace(weight=rows.weight.at[5].set(0))
    root = jnp.eye(25) + 0.1 * jax.random.normal(jax.random.key(0), (25, 25))
    sound, seen, finish = Full(root).attempt_in_sum(rows)
    (form, shift), expected = finish(), reference.condition(root.T @ root, rows)
    assert sound and not Full(1e3 * root).attempt_in_sum(rows).sound
    assert_allclose(form.root.T @ form.root, expected[0], atol=1e-10)
    assert_allclose(shift, expected[1], atol=1e-10)
    assert_allclose(log_evidence(seen, False), log_evidence(expected[2], False), rtol=1e-12)


def test_rows_are_added_to_an_information_root_with_a_dead_column(float64):
    old, new = np.random.default_rng(0).normal(size=(2, 30, 8)) * (np.arange(8) != 2)
    root = np.linalg.qr(old, mode="r")[:7]
    sound, finish = precision.onto_root(jnp.asarray(root), jnp.asarray(new))
    assert sound and not precision.onto_root(jnp.asarray(root), jnp.asarray(new + 1))[0]
    assert_allclose((finish().T @ finish())[:7], (old.T @ old + new.T @ new)[:7], atol=1e-10)


@pytest.mark.parametrize("decay", [None, 0.01])
@pytest.mark.parametrize("by_blocks", [False, True], ids=["rows", "blocks"])
def test_a_diffuse_start_is_the_limit_of_a_wide_prior(float64, by_blocks, decay):
    size = 128
    rows = observations(96, 2, size, decay)
    form, mean, predictions = Diffuse.of(jnp.eye(size), True), jnp.zeros(size), []
    step, length = jax.jit(Diffuse.condition), 16 if by_blocks else 1
    for first in range(0, 96, length):
        block = jax.tree.map(lambda field, first=first: field[first : first + length], rows)
        before = block.jacobian @ mean
        if by_blocks and first != 64:
            form, shift, seen = by_block(form, block.moved_by(mean), int(first < 64))
            mean = mean + shift
            predictions.append(before + seen.correction)
            continue
        for index in range(length):
            row = jax.tree.map(lambda field, index=index: field[index : index + 1], block)
            predictions.append(row.jacobian @ mean)
            form, mean, _ = step(form, row, mean)
    covariance, shift, seen = reference.condition(1e8 * jnp.eye(size), rows)
    assert not form.free.any()
    assert_allclose(form.root.T @ form.root, covariance, atol=1e-4)
    assert_allclose(mean, shift, atol=1e-4)
    assert_allclose(np.concatenate(predictions)[66:], seen.correction[66:], atol=1e-3)
