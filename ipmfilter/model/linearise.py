"""A batch of data and the model that explains it, as outputs and Jacobians of flat parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipmfilter.backend import is_cpu
from ipmfilter.control import is_traced, matvec, rarely, recomputed
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Likelihood
from ipmfilter.traces import is_forward_differentiable, is_reversible

Model = Callable[[PyTree, Any], Any]

# Past this size, isolating a broken row of a `predict_fn` by forward mode would take too long.
_LARGEST_FORWARD_RETRY = 50_000
_SMALL_MODEL = 64


class Batch(NamedTuple):
    """Independent rows, for `update(None, state, params, batch=Batch(model, x, y))`.

    Unlike a `predict_fn`, this tells the filter that rows do not interact, so all their
    Jacobians take one backward pass.

    Attributes:
        model: `model(params, one_row)`.
        x: an array, or a dict or tuple of arrays, with rows along the first axis.
        y: the targets. NaN means not observed.
        weights: one number a row, which multiplies its precision.
        present: False for padding, which neither teaches nor ages anything.
    """

    model: Model
    x: PyTree
    y: Any
    weights: Any = None
    present: Any = None


class Data(NamedTuple):
    target: Array  # (n, targets a row)
    weights: Array | None = None  # (n,)
    present: Array | None = None  # (n,)
    finite_inputs: Array | None = None  # (n,)


class Linearisation(NamedTuple):
    outputs: Array  # (n, targets a row, outputs a target)
    jacobian: Array  # (n, targets a row, outputs a target, d)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Rows of data, and the model as a function of the flat parameters."""

    data: Data
    row_shape: tuple[int, ...]  # of one row's target
    classes: int  # outputs a target
    linearise: Callable[[Array], Linearisation]
    predict: Callable[[PyTree], Any] | None  # None when only a loss and its gradient are known
    take: Callable[[Callable[[Array], Array]], "Problem"]  # the rows that a function selects
    schema: np.ndarray | None = None  # see `frames.schema_of`

    @property
    def outputs(self) -> int:
        """Of one row."""
        return self.data.target.shape[1] * self.classes

    def scan(self, visit: Callable[..., Any], carry: Any, size: int, *per_row: Any) -> Any:
        """Scans `visit(carry, problem, *per_row)` over pieces of `size` rows, copying no others."""
        count = len(self.data.target)
        if count <= size:
            return visit(carry, self, *per_row)
        pieces = -(-count // size)
        size = -(-count // pieces)

        def advance(carry: Any, start: Array) -> Any:
            places = start + jnp.arange(size)
            select = lambda leaf: leaf.at[places].get(mode="clip", indices_are_sorted=True)
            piece, present = self.take(select), places < count
            if piece.data.present is not None:
                present &= piece.data.present
            piece = dataclasses.replace(piece, data=piece.data._replace(present=present))
            return visit(carry, piece, *jax.tree.map(select, per_row))

        carry, outputs = lax.scan(recomputed(advance), carry, jnp.arange(pieces) * size)
        return carry, jax.tree.map(lambda f: f.reshape(-1, *f.shape[2:])[:count], outputs)


def outputs_a_target(output: Any, target_shape: tuple[int, ...], likelihood: Likelihood) -> int:
    """Checks that a prediction fits the target. Axes of length 1 may differ."""
    if not hasattr(output, "shape"):
        raise TypeError(f"The model must return one array; got {jax.tree.structure(output)}.")
    shape, classes = output.shape, 1
    if likelihood.has_classes and shape:
        *shape, classes = shape
    fits = [n for n in shape if n != 1] == [n for n in target_shape if n != 1]
    if not fits or (likelihood.has_classes and classes < 2):
        remedy = ": reshape one of them"
        if likelihood.has_classes:
            remedy = " plus a last axis of logits: pass integer labels"
        elif output.shape[:-1] == target_shape:
            remedy += ", or for class labels pass likelihood=categorical()"
        raise ValueError(
            f"The prediction has shape {output.shape} and the target has shape {target_shape}. "
            f"The prediction must have the target's shape{remedy}."
        )
    return classes


def check_targets(target: Any, classes: int, likelihood: Likelihood) -> None:
    """Refuses finite targets that the likelihood cannot produce, unless they are traced."""
    if is_traced(target) or type(likelihood).is_valid is Likelihood.is_valid:
        return
    with jax.ensure_compile_time_eval():
        values = np.asarray(target, float).ravel()
        values = values[np.isfinite(values)]
        invalid = values[~np.asarray(likelihood.is_valid(jnp.asarray(values), classes))]
    if invalid.size:
        logits = f" ({classes} logits)" if likelihood.has_classes else ""
        raise ValueError(
            f"Targets of {type(likelihood).__name__} must be {likelihood.support}{logits}; "
            f"got {invalid[0]:g}. Recode them, or use NaN for not observed."
        )


def finite_rows(inputs: PyTree) -> tuple[PyTree, Array]:
    """The inputs with ones for NaN and infinity, to keep gradients finite; and the good rows."""
    finite = jax.tree.map(jnp.isfinite, inputs)
    good = [leaf.all(axis=tuple(range(1, leaf.ndim))) for leaf in jax.tree.leaves(finite)]
    cleaned = jax.tree.map(lambda x, ok: jnp.where(ok, x, jnp.ones_like(x)), inputs, finite)
    return cleaned, jax.tree.reduce(jnp.logical_and, good)


def _params_at(layout: Layout, flat: Array) -> PyTree:
    mean = layout.unflatten(flat)
    if len(layout.sizes) > 1 and layout.size > _SMALL_MODEL and is_cpu():
        # Fused into their concatenation, the leaves' gradients would not be vectorised.
        mean = lax.optimization_barrier(mean)
    return layout.params_from(mean)


def _jacobian(function: Callable[[Array], Array], point: Array, mode: str) -> tuple[Array, Array]:
    """A function's flat value and its Jacobian."""

    def twice(flat: Array) -> tuple[Array, Array]:
        value = function(flat).ravel()
        return value, value

    if mode == "forward":
        jacobian, value = jax.jacfwd(twice, has_aux=True)(point)
        return value, jacobian
    value, pullback = jax.vjp(lambda flat: function(flat).ravel(), point)
    if value.size == 1:
        return value, pullback(jnp.ones_like(value))[0][None]
    return value, jax.vmap(pullback)(jnp.eye(value.size, dtype=value.dtype))[0]


def _trace(function: Callable[[Array], Array], layout: Layout) -> Any:
    return jax.make_jaxpr(function)(jax.ShapeDtypeStruct((layout.size,), layout.dtype))


def _reverses(function: Callable[[Array], Array], layout: Layout) -> bool:
    """A `while_loop` is no obstacle if the parameters do not enter it."""
    try:
        _trace(jax.grad(lambda flat: jnp.sum(function(flat))), layout)
    except ValueError:
        return False
    return True


def _mode(choice: str, outputs: int, function: Callable[[Array], Array], layout: Layout) -> str:
    if choice != "auto":
        return choice
    program = _trace(function, layout)
    prefers = layout.size < outputs or not (is_reversible(program) or _reverses(function, layout))
    return "forward" if prefers and is_forward_differentiable(program) else "reverse"


def _unrounded(value: Array, jacobian: Array, flat: Array, layout: Layout) -> Array:
    """The value at θ itself, where the model saw it in a narrower dtype."""
    if not layout.rounds:
        return value
    return value + matvec(
        jacobian, lax.stop_gradient(flat - layout.flatten(layout.params_at(flat)))
    )


def row_jacobian(
    model: Model, example: PyTree, outputs: int, layout: Layout, choice: str
) -> Callable[[Array, PyTree], tuple[Array, Array]]:
    """A function from θ and one row like `example` to the row's flat outputs and Jacobian."""

    def of_row(row: PyTree) -> Callable[[Array], Array]:
        return lambda flat: jnp.asarray(model(_params_at(layout, flat), row), layout.dtype)

    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), example)
    mode = _mode(choice, outputs, of_row(blank), layout)

    def linearise(flat: Array, row: PyTree) -> tuple[Array, Array]:
        value, jacobian = _jacobian(of_row(row), flat, mode)
        return _unrounded(value, jacobian, flat, layout), jacobian

    return linearise


def batch_data(batch: Batch, dtype: Any) -> tuple[PyTree, Data]:
    """The inputs, made finite, and the rest of a checked batch."""
    inputs, finite = finite_rows(batch.x)
    target = jnp.asarray(batch.y, dtype).reshape(len(batch.y), -1)
    weights = None if batch.weights is None else jnp.asarray(batch.weights, dtype)
    present = None if batch.present is None else jnp.asarray(batch.present, bool)
    return inputs, Data(target, weights, present, finite)


def from_batch(
    batch: Batch,
    layout: Layout,
    likelihood: Likelihood,
    mode: str,
    prepared: tuple[PyTree, Data] | None = None,
) -> Problem:
    """Independent rows: each is differentiated on its own. `prepared` is their `batch_data`."""
    model, row_shape = batch.model, batch.y.shape[1:]
    inputs, data = prepared or batch_data(batch, layout.dtype)
    count, targets = data.target.shape
    first = jax.tree.map(lambda leaf: leaf[0], inputs)
    output = jax.eval_shape(lambda row: model(layout.params, row), first)
    shape = count, targets, outputs_a_target(output, row_shape, likelihood)
    one = row_jacobian(model, first, output.size, layout, mode)

    def linearise(flat: Array) -> Linearisation:
        value, jacobian = one(flat, first) if count == 1 else jax.vmap(one, (None, 0))(flat, inputs)
        return Linearisation(value.reshape(shape), jacobian.reshape(*shape, -1))

    def take(select: Callable[[Array], Array]) -> Problem:
        rows = jax.tree.map(lambda leaf: select(jnp.asarray(leaf)), batch[1:])
        return from_batch(Batch(model, *rows), layout, likelihood, mode)

    return Problem(data, row_shape, shape[2], linearise, lambda params: model(params, first), take)


def from_function(
    predict_fn: Callable[[PyTree], Any],
    target: Any,
    weights: Array | None,
    layout: Layout,
    likelihood: Likelihood,
    mode: str,
) -> Problem:
    """A function of the parameters alone, whose outputs may depend on each other.

    `target` has a leading axis of rows.
    """

    def predict(flat: Array) -> Array:
        return jnp.asarray(predict_fn(_params_at(layout, flat)), layout.dtype)

    output = jax.eval_shape(lambda: predict_fn(layout.params))
    classes = outputs_a_target(output, target.shape, likelihood)
    check_targets(target, classes, likelihood)
    rows = jnp.asarray(target, layout.dtype).reshape(len(target), -1)
    choice, mode = mode, _mode(mode, rows.size * classes, predict, layout)
    can_retry = mode == "reverse" and len(rows) > 1 and layout.size <= _LARGEST_FORWARD_RETRY

    def by_columns(flat: Array) -> Array:
        def column(index: Array) -> Array:
            direction = jax.nn.one_hot(index, layout.size, dtype=layout.dtype)
            return jax.jvp(predict, (flat,), (direction,))[1].ravel()

        return lax.map(column, jnp.arange(layout.size)).T

    def linearise(flat: Array) -> Linearisation:
        value, jacobian = _jacobian(predict, flat, mode)
        if can_retry:
            # Reverse mode spreads one row's NaN to all rows. Forward mode does not.
            spoiled, reverse = ~jnp.isfinite(jnp.sum(jacobian)), jacobian
            retries = is_traced(spoiled) or spoiled
            if retries and is_forward_differentiable(_trace(predict, layout)):
                jacobian = rarely(spoiled, lambda: by_columns(flat), lambda: reverse)
        value, shape = _unrounded(value, jacobian, flat, layout), (*rows.shape, classes)
        return Linearisation(value.reshape(shape), jacobian.reshape(*shape, -1))

    def take(select: Callable[[Array], Array]) -> Problem:
        shape = target.shape + (classes,) * likelihood.has_classes
        some = lambda params: select(jnp.reshape(predict_fn(params), shape))
        own = None if weights is None else select(weights)
        return from_function(some, select(jnp.asarray(target)), own, layout, likelihood, choice)

    return Problem(Data(rows, weights), target.shape[1:], classes, linearise, predict_fn, take)


def from_loss(grads: PyTree, value: Any, layout: Layout) -> Problem:
    """√loss as the one residual: h = ∇f / 2√f, against a target of zero."""
    value = jnp.asarray(value, layout.dtype)
    residual = jnp.sqrt(jnp.where(value == 0, 1, value))
    slope = jnp.where(value == 0, 0, layout.flatten(grads) / (2 * residual))
    output = jnp.where(value == 0, 0, residual)
    start = layout.current()

    def linearise(flat: Array) -> Linearisation:
        moved = output + jnp.sum(slope * (flat - start))
        return Linearisation(moved.reshape(1, 1, 1), slope.reshape(1, 1, 1, -1))

    problem = Problem(
        Data(jnp.zeros((1, 1), layout.dtype)), (), 1, linearise, None, lambda _: problem
    )
    return problem
