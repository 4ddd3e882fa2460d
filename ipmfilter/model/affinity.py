"""Whether a model is affine in its parameters, read off its trace.

Each value is constant, affine or curved in the chosen inputs. An operation keeps a value affine
if it has a derivative, and that does not depend on the point. So a step function is curved.

Some affine functions hold *guards*: `jnp.interp` tests for ties and NaN, and a batched `cond`
stops the gradient of the branch not taken. A user's guard may mask the parameters that start at
zero, so such a model is affine as seen from its start only.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from ipmfilter.fingerprint import Keyed, describe_operation
from ipmfilter.model.layout import Layout, PyTree

_CONSTANT, _AFFINE, _TIE, _STOPPED, _CURVED = range(5)
Rule = Callable[[Any, list[int]], list[int]]


class Affinity:
    """Tests on one trace of a model."""

    def __init__(self, predict: Callable[[PyTree], Any], layout: Layout):
        self.program = jax.make_jaxpr(lambda mean: predict(layout.params_from(mean)))(layout.mean)
        self.leaves = range(len(layout.sizes))

    def holds(self, leaves: Sequence[int] | None = None, *, guards: bool = True) -> bool:
        """Whether the model is affine in these trainable leaves together; by default in all."""
        kinds = [_AFFINE if i in (leaves or self.leaves) else _CONSTANT for i in self.leaves]
        return max(_follow(self.program, kinds, _past_guards if guards else _strictly)) <= _AFFINE


def _strictly(operation: Any, kinds: list[int]) -> list[int]:
    return _through(operation, kinds, _strictly)


def _past_guards(operation: Any, kinds: list[int]) -> list[int]:
    name, worst = operation.primitive.name, max(kinds)
    if name == "jit":
        return _through(operation, kinds, _past_guards)
    if name in ("eq", "ne", "is_finite") and worst == _AFFINE:
        return [_TIE]
    if name in ("and", "or", "not", "broadcast_in_dim") and worst == _TIE:
        return [_CONSTANT if name == "and" and _CONSTANT in kinds else _TIE]
    if name == "stop_gradient" and worst == _AFFINE:
        return [_STOPPED]
    if name == "select_n" and (
        kinds == [_CONSTANT, _STOPPED, _AFFINE] or kinds[0] == _TIE and max(kinds[1:]) == _AFFINE
    ):
        return [_AFFINE]
    return _through(operation, [k if k <= _AFFINE else _CURVED for k in kinds], _past_guards)


def _follow(program: Any, inputs: list[int], rule: Rule) -> list[int]:
    """The outputs' kinds, from the inputs'."""
    program = getattr(program, "jaxpr", program)
    known = dict(zip(program.invars, inputs, strict=True))
    kind = lambda atom: _CONSTANT if isinstance(atom, Literal) else known.get(atom, _CONSTANT)
    for operation in program.eqns:
        kinds = [kind(atom) for atom in operation.invars]
        if not any(kinds):
            continue
        mutable = [a for a in operation.invars if not isinstance(a.aval, jax.core.ShapedArray)]
        if mutable:
            known.update(dict.fromkeys([*mutable, *operation.outvars], _CURVED))
        elif operation.outvars:
            known.update(zip(operation.outvars, rule(operation, kinds), strict=True))
    return [kind(atom) for atom in program.outvars]


def _through(operation: Any, kinds: list[int], rule: Rule) -> list[int]:
    name, settings = operation.primitive.name, operation.params
    inner, curved = list(jaxprs_in_params(settings)), [_CURVED] * len(operation.outvars)
    if name == "cond":
        branches = [_follow(branch, kinds[1:], rule) for branch in inner]
        return curved if kinds[0] else [max(column) for column in zip(*branches, strict=True)]
    if name == "while":
        tested, first = settings["cond_nconsts"], len(kinds) - len(operation.outvars)
        ends = _iterate(settings["body_jaxpr"], kinds[tested:], first - tested, len(curved), rule)
        stops = _follow(settings["cond_jaxpr"], kinds[:tested] + ends, rule)
        return curved if stops[0] else ends
    if name == "scan":  # what is stacked has one more axis outside the loop
        unstacked = lambda outer, own: sum(
            a.aval.ndim == b.aval.ndim for a, b in zip(outer, own, strict=True)
        )
        carried = unstacked(operation.outvars, inner[0].outvars)
        first = unstacked(operation.invars, inner[0].invars) - carried
        return _iterate(inner[0], kinds, first, carried, rule)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        try:
            return _follow(inner[0], kinds, rule)
        except (NotImplementedError, ValueError):  # a callback: only its own rule can tell
            return curved if _CURVED in kinds else _by_derivative(operation, tuple(kinds))
    if name in ("jit", "closed_call", "remat2", "shard_map"):
        return _follow(inner[0], kinds, rule)
    if _CURVED in kinds:
        return curved
    return _by_known_derivative(Keyed(operation, describe_operation(operation)), tuple(kinds))


def _iterate(body: Any, kinds: list[int], first: int, count: int, rule: Rule) -> list[int]:
    """The kinds of a loop's outputs. It carries `count` of its inputs, from the `first`."""
    while True:
        outputs, before = _follow(body, kinds, rule), kinds[first : first + count]
        after = [max(pair) for pair in zip(before, outputs, strict=False)]
        if after == before:
            return after + outputs[count:]
        kinds = kinds[:first] + after + kinds[first + count :]


@functools.lru_cache(1024)
def _by_known_derivative(operation: Keyed, kinds: tuple[int, ...]) -> list[int]:
    return _by_derivative(operation.value, kinds)


def _by_derivative(operation: Any, kinds: tuple[int, ...]) -> list[int]:
    primitive, moving = operation.primitive, [i for i, kind in enumerate(kinds) if kind]
    smooth = [
        i for i, v in enumerate(operation.outvars) if jnp.issubdtype(v.aval.dtype, jnp.inexact)
    ]

    def pull_back(inputs: list[Any], cotangents: list[Any]) -> Any:
        def apply(*moved: Any) -> list[Any]:
            values = dict(enumerate(inputs)) | dict(zip(moving, moved, strict=True))
            outputs = primitive.bind(
                *values.values(), **primitive.get_bind_params(operation.params)
            )
            return [jax.tree.leaves(outputs)[i] for i in smooth]

        return jax.vjp(apply, *(inputs[i] for i in moving))[1](cotangents)

    outputs = [_CURVED] * len(operation.outvars)
    shapes = [v.aval for v in operation.invars], [operation.outvars[i].aval for i in smooth]
    derivative = jax.make_jaxpr(pull_back)(*shapes)
    spread = lambda inner, kinds: [_AFFINE] * len(inner.outvars)
    reads = lambda chosen: any(
        _follow(derivative, [i in chosen for i in range(len(kinds) + len(smooth))], spread)
    )
    if not reads(moving):
        for place, output in enumerate(smooth, len(kinds)):
            outputs[output] = _AFFINE if reads([place]) else _CURVED
    return outputs
