"""Loop turns and branches in the programs for a GPU. It needs no GPU, and times nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from benchmarks import peers, workloads
from benchmarks.report import Page
from benchmarks.speed import NAMES, ours
from ipmfilter.backend import shaped_for

WORK = [
    ("linear", 4, 1_000_000),
    ("linear", 64, 200_000),
    ("linear", 256, 50_000),
    ("linear", 1024, 20_000),
    ("mlp", 51, 2000),
    ("mlp", 501, 2000),
    ("large", 501, 8192),
    ("sweep", 4, 500),
]
TURN, BRANCH = np.eye(2, dtype=np.int32)


def lowered_for_cuda(function: Callable[..., Any], *arguments: Any) -> str:
    unstable = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    with shaped_for("gpu"):
        export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=unstable)
        return export(*arguments).mlir_module()


def turns_and_branches(function: Callable[..., Any], *arguments: Any) -> np.ndarray:
    """Of the program for a GPU, when it runs on these arguments."""
    with shaped_for("gpu"):
        program = jax.make_jaxpr(function)(*arguments)
        return np.asarray(jax.jit(lambda *leaves: _counted(program, leaves)[1])(*arguments))


def _counted(program: Any, arguments: Sequence[Any]) -> tuple[list[Any], Any]:
    jaxpr, total = getattr(program, "jaxpr", program), 0 * TURN
    known = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))
    read = lambda atom: atom.val if isinstance(atom, Literal) else known[atom]
    for equation in jaxpr.eqns:
        outputs, count = _equation(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, outputs, strict=True))
        total = total + count
    return [jnp.asarray(read(atom), atom.aval.dtype) for atom in jaxpr.outvars], jnp.asarray(total)


def _equation(equation: Any, inputs: list[Any]) -> tuple[Sequence[Any], Any]:
    name, options = equation.primitive.name, equation.params
    if name == "scan":
        return _scan(equation, inputs)
    if name == "while":
        raise NotImplementedError("a loop of unknown length")
    # A choice of platform is made when the program is lowered. CUDA's side holds no loop.
    if name == "cond" and options.get("branches_platforms") is None:
        branches = [functools.partial(_counted, branch) for branch in options["branches"]]
        outputs, count = lax.switch(inputs[0], branches, inputs[1:])
        return outputs, count + BRANCH
    for key in "jaxpr", "call_jaxpr", "call":
        if key in options:
            return _counted(options[key], inputs)
    with equation.ctx.manager:
        outputs = equation.primitive.bind(*inputs, **options)
    return outputs if equation.primitive.multiple_results else [outputs], 0


def _scan(equation: Any, inputs: list[Any]) -> tuple[Sequence[Any], Any]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    whole = lambda *sides: sum(a.aval.ndim == b.aval.ndim for a, b in zip(*sides, strict=True))
    given = whole(equation.invars, body.jaxpr.invars)
    carried = whole(equation.outvars, body.jaxpr.outvars)

    def turn(carry: list[Any], items: list[Any]) -> Any:
        outputs, count = _counted(body, [*inputs[: given - carried], *carry, *items])
        return outputs[:carried], (outputs[carried:], count)

    start, reverse = inputs[given - carried : given], equation.params["reverse"]
    carry, (stacked, counts) = lax.scan(turn, start, inputs[given:], length, reverse)
    turns = length // (equation.params["unroll"] or length)
    return [*carry, *stacked], jnp.sum(counts, axis=0) + TURN * turns * (turns > 1)


def main() -> None:
    page = Page("programs", "Loop turns and branches on a GPU", "programs")
    page.text(
        "On a GPU, a turn of a loop or a branch costs microseconds whatever it holds. These are "
        "counts for each 1,000 rows (of each seed, in a sweep), in the program that `fit` lowers "
        "for CUDA, as it runs on the speed benchmark's data. They are no timings. *Defaults* has "
        "no prior and learns the noise."
    )

    def row(kind: str, size: int, rows: int) -> list[Any]:
        work, counts = workloads.make(kind, size, rows, seeds=8), []
        defaults = functools.partial(ours, noise_var=None, prior_var=None)
        for run in ours, defaults, peers.hand_scan:
            one = functools.partial(run, work.model, work.start, batch_size=work.batch_size)
            whole = jax.vmap(one) if kind == "sweep" else one
            lowered_for_cuda(whole, work.x, work.y)
            counts += list(turns_and_branches(whole, work.x, work.y) * 1000 / rows)
        jax.clear_caches()
        return [NAMES[kind], size, f"{rows:,}", *counts[:-1]]

    header = ["turns", "branches", "defaults: turns", "defaults: branches", "hand scan: turns"]
    page.table(["work", "d", "rows", *header], (row(*work) for work in WORK))
    page.save()


if __name__ == "__main__":
    main()
