"""The cost of all the rows, read a chunk at a time into an information root."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ipmfilter.control import divide, matvec, norm, rarely, root_or_zero, squared_norm
from ipmfilter.covariance.diffuse import Diffuse
from ipmfilter.kernels.least_squares import dependent_columns, invert, rows_of, with_rows
from ipmfilter.kernels.observations import ages
from ipmfilter.model.layout import Layout
from ipmfilter.model.linearise import Linearisation, Problem
from ipmfilter.model.rows import Rows, can_be_squared, screen, screened_rows
from ipmfilter.options import Options
from ipmfilter.parts import default_prior, first_batch, noise, penalty
from ipmfilter.parts.solver import Local, local_model
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState
from ipmfilter.step import reweight

_CHUNK_ENTRIES = 2**17
_LONGEST_FADE = 14.0  # the log of the most that forgetting widens a prior, as in `dynamics`
_PROBE = 0.1  # the share of a step over which its curvature is measured
_SATURATED = 30.0  # a logit's variance that only rows of almost no curvature allow


class Belief(NamedTuple):
    form: Diffuse
    unit: Array  # of the form, in powers of two
    step: Array  # Newton's
    decrement: Array  # that step's squared length, in standard deviations
    rounding: Array  # as in `Local`
    log_integral: Array  # of exp(-cost), by Laplace's method, but for a power of 2π


class Assessment(NamedTuple):
    """How each target looks at a point, as (n, t); and which outputs each parameter moves."""

    usable: Array  # whether its output and derivative are finite
    error: Array  # in noise standard deviations
    leverage: Array  # hᵀVh / λ
    saturated: Array  # the part of that in outputs which the rows hardly bound
    moves: Array  # (t, d)


class Objective:
    """The cost, as a function of whitened coordinates under a prior, and else of θ itself."""

    def __init__(
        self, options: Options, plan: Plan, state: FilterState, problem: Problem, layout: Layout
    ):
        self.options, self.plan, self.problem, self.layout = options, plan, problem, layout
        data, size, dtype = problem.data, layout.size, layout.dtype
        iterates = (options.iterations or 1) >= first_batch.SOLVES_FROM
        needs_prior = not plan.affine and (
            data.target.size <= size or plan.network and not iterates
        )
        self.has_prior = state.covariance.learns and (options.has_prior or needs_prior)
        self.chunk_rows = max(1, max(_CHUNK_ENTRIES // size, 2 * size) // problem.outputs)
        if self.has_prior and not options.has_prior:
            head = problem.take(lambda leaf: leaf[: default_prior.CALIBRATION_ROWS])
            rows = screened_rows(options.likelihood, head.linearise(state.mean), head.data)[0]
            state = state._replace(
                prior=reweight(options, plan, state, rows, rows.outputs, state.steps)[0].prior
            )

        observed = screen(options.likelihood, data, problem.classes)[0]
        self.present = jnp.ones(len(observed), bool) if data.present is None else data.present
        decay = state.dynamics.decay(self.present.astype(dtype))
        self.ages = ages(decay)
        if decay is not None and self.has_prior:  # the filter forgets its prior too
            growth = jnp.exp(jnp.minimum(jnp.sum(decay), _LONGEST_FADE) / 2)
            unit = state.prior.unit * jnp.where(state.rows == 0, growth, 1)
            state = state._replace(prior=state.prior._replace(unit=unit))
        self.state, self.prior = state, state.prior
        #: (n, t): what multiplies each log likelihood, apart from a learned λ.
        given = 1 if data.weights is None else data.weights[:, None]
        self.weight = jnp.where(observed, given, 0).astype(dtype) * self.ages
        if plan.noise == "given":
            self.weight /= noise.given(options, plan, state.steps, observed.shape[1], dtype)[1]

    def start(self) -> tuple[Array, Array, Array, Array]:
        """The point, the noise's std, the least that rounding errors allow, and the finite rows."""
        mean, target = self.state.mean, self.problem.data.target
        errors = target - self.outputs(mean)[..., 0]
        kept, slots = (self.weight > 0) & jnp.isfinite(errors), noise.slots_used(target.shape[1])
        point = (
            self.prior.offset(mean) * float(self.prior.dense is None) if self.has_prior else mean
        )
        if not self.options.learns_noise:
            return point, jnp.ones(slots, mean.dtype), jnp.ones(slots, mean.dtype), kept
        count = jnp.sqrt(noise.by_slot(jnp.sum(kept, axis=0)).astype(mean.dtype))
        error, size = (
            divide(
                norm(jnp.where(kept, values * root_or_zero(self.weight), 0).reshape(-1, slots), 0),
                count,
            )
            for values in (errors, target)
        )
        size = jnp.where(size > 0, size, jnp.where(error > 0, error, 1))
        # Given enough rows, λ starts below both peaks of the evidence, as in `penalty`.
        share = 1e-3 if not self.plan.network and target.size > len(mean) + 1 else 1
        return (
            point,
            share * jnp.maximum(error, 1e-3 * size),
            jnp.finfo(mean.dtype).eps * size,
            kept,
        )

    def mean(self, point: Array) -> Array:
        if not self.has_prior:
            return point
        dense = self.prior.dense
        return self.prior.origin + self.prior.unit * (
            point if dense is None else dense.colour(point)
        )

    def outputs(self, mean: Array) -> Array:
        return self.problem.scan(
            lambda _, piece: (None, piece.linearise(mean).outputs), None, self.chunk_rows
        )[1]

    def penalty(self, point: Array) -> Array:
        return penalty.flat_penalty(self.options, self.layout)(self.mean(point))

    def _rows(self, piece: Problem, point: Array, std: Array, weight: Array) -> tuple[Rows, Array]:
        """A chunk in units of the noise and of the point, and which targets are usable."""
        local = piece.linearise(self.mean(point))
        if not (self.plan.affine or self.plan.network):
            local = _mended(piece, local, self.mean(point))
        finite = jnp.all(jnp.isfinite(local.outputs[..., None] + local.jacobian), axis=(2, 3))
        usable = can_be_squared(local) if self.plan.affine else finite
        rows = screened_rows(self.options.likelihood, local, piece.data, usable)[0]
        rows, jacobian = rows._replace(weight=jnp.where(rows.weight > 0, weight, 0)), rows.jacobian
        if self.has_prior:
            jacobian *= self.prior.unit[None, None, None]
            jacobian = jacobian if self.prior.dense is None else self.prior.dense.whiten(jacobian)
        if self.options.is_gaussian:  # scaled first, so that no unit is too large to square
            std = noise.by_output(std, weight.shape[1])[None]
            errors = jnp.where(rows.weight > 0, rows.target - rows.outputs[..., 0], 0) / std
            rows = rows._replace(outputs=0 * rows.outputs, target=errors)
            jacobian = jacobian / std[..., None, None]
        return rows._replace(jacobian=jacobian), usable

    def _local(self, rows: Rows) -> Local:
        likelihood = self.options.likelihood
        linear = rows.expand(likelihood, rows.outputs, jnp.ones_like(self.state.mean))
        return local_model(rows.log_probs(likelihood, rows.outputs), linear)

    def expand(self, std: Array, kept: Array, point: Array, along: Array | None = None) -> Local:
        """The data's and the penalty's cost near a point.

        Given a step to go `along`, the residual is the outputs' second derivative along it.
        """
        size, zero = len(point), jnp.zeros((), point.dtype)
        stacks = self.problem.outputs * len(kept) > size or self.options.penalty is not None

        def add(total: Local, piece: Problem, weight: Array) -> tuple[Local, None]:
            rows, usable = self._rows(piece, point, std, weight)
            local = self._local(rows)
            if along is not None:
                ahead = self._rows(piece, point + _PROBE * along, std, weight)[0].jacobian
                bend = self._local(rows._replace(jacobian=(ahead - rows.jacobian) / _PROBE)).matrix
                local = local._replace(residual=matvec(bend, along))
            cost = jnp.where(jnp.any((weight > 0) & ~usable), jnp.inf, local.cost)
            local = local._replace(cost=total.cost + cost, rounding=total.rounding + local.rounding)
            return _stacked(local, total) if stacks else local, None

        start = Local(zero, zero, jnp.zeros((size, size), point.dtype), jnp.zeros_like(point))
        total = self.problem.scan(add, start, self.chunk_rows, jnp.where(kept, self.weight, 0))[0]
        if self.options.penalty is None:
            return total
        stiffness = rows_of(penalty.curvature_of(self.penalty, point, True))
        total = _stacked(total._replace(matrix=stiffness, residual=0 * point), total)
        if along is not None:
            return total
        value, slope = jax.value_and_grad(self.penalty)(point)
        upper = total.matrix + jnp.diag((jnp.diag(total.matrix) == 0).astype(point.dtype))
        residual = total.residual - solve_triangular(upper, slope, trans=1)
        return Local(total.cost + value, total.rounding + jnp.abs(value), total.matrix, residual)

    def slope(self, std: Array, kept: Array, point: Array) -> Array:
        def add(total: Array, piece: Problem, weight: Array) -> tuple[Array, None]:
            local = self._local(self._rows(piece, point, std, weight)[0])
            return total - local.residual @ local.matrix, None

        start = point if self.has_prior else jnp.zeros_like(point)
        if self.options.penalty is not None:
            start += jax.grad(self.penalty)(point)
        return self.problem.scan(add, start, self.chunk_rows, jnp.where(kept, self.weight, 0))[0]

    def belief(self, local: Local, point: Array) -> Belief:
        (cost, rounding, matrix, target), ones = local, jnp.ones_like(point)
        if self.has_prior:
            matrix = jnp.concatenate([matrix, jnp.diag(ones)])
            target = jnp.concatenate([target, -point])
            cost += squared_norm(point) / 2
        norms = lax.stop_gradient(norm(matrix, axis=0))
        unit = ones if self.has_prior else 1 / jnp.ldexp(ones, jnp.frexp(norms)[1])
        free = ones < 0 if self.has_prior else dependent_columns(matrix)
        root, step, log_determinant = invert(matrix * unit[None], target, free)
        log_integral = jnp.sum(jnp.where(free, 0, jnp.log(unit))) - log_determinant - cost
        moved = matvec(matrix, unit * step)
        slight = jnp.where(free[None], (matrix * unit[None]) @ root.T, 0)
        ignored = lax.stop_gradient(
            jnp.stack([(target - moved) @ slight, jnp.sum(slight**2, axis=0)])
        )
        decrement = squared_norm(moved)
        return Belief(
            Diffuse(root, free, norms * unit, ignored),
            unit,
            unit * step,
            decrement,
            rounding,
            log_integral,
        )

    def assess(self, point: Array, std: Array, belief: Belief) -> Assessment:
        form, unit = belief.form, belief.unit

        def visit(moves: Array, piece: Problem, weight: Array) -> tuple[Array, tuple]:
            rows, usable = self._rows(piece, point, std, weight)
            local, shape = self._local(rows), rows.outputs.shape
            leverage = squared_norm(form.whiten(local.matrix * unit[None]))
            if self.options.outlier_threshold is not None:
                leverage = jnp.where(
                    form.undetermined(local.matrix * unit[None]), jnp.inf, leverage
                )
            precision = rows.expand(self.options.likelihood, rows.outputs, unit).weight.ravel()
            saturated = jnp.where(leverage * jnp.max(weight) > _SATURATED * precision, leverage, 0)
            sums = (jnp.sum(part.reshape(shape), axis=-1) for part in (leverage, saturated))
            moves |= jnp.any((rows.weight[..., None, None] > 0) & (rows.jacobian != 0), axis=(0, 2))
            return moves, (usable, norm(local.residual.reshape(shape)), *sums)

        none = jnp.zeros((self.weight.shape[1], len(point)), bool)
        moves, (usable, error, leverage, saturated) = self.problem.scan(
            visit, none, self.chunk_rows, self.weight
        )
        return Assessment(usable, divide(error, jnp.sqrt(self.ages)), leverage, saturated, moves)

    def totals(self, error: Array, leverage: Array, kept: Array) -> Array:
        """As in `noise.Noise`."""
        parts = jnp.stack([part * self.ages for part in (error**2, jnp.ones_like(error), leverage)])
        return noise.by_slot(jnp.sum(parts, axis=1, where=kept[None]))


def _stacked(local: Local, earlier: Local) -> Local:
    """With the `earlier` rows too, which are an information root."""
    upper = with_rows(*(jnp.column_stack([one.matrix, one.residual]) for one in (earlier, local)))
    return local._replace(matrix=upper[:, :-1], residual=upper[:, -1])


def _mended(piece: Problem, local: Linearisation, mean: Array) -> Linearisation:
    """Finite differences where autodiff meets 0 · ∞, as at a dose of zero in a power law."""
    spoiled = ~jnp.isfinite(local.jacobian) & jnp.isfinite(local.outputs)[..., None]
    steps = jnp.finfo(mean.dtype).eps ** 0.5 * jnp.where(mean == 0, 1, jnp.abs(mean))

    def mend() -> Array:
        ahead = jax.vmap(lambda move: piece.linearise(mean + move).outputs, out_axes=-1)(
            jnp.diag(steps)
        )
        return jnp.where(spoiled, (ahead - local.outputs[..., None]) / steps, local.jacobian)

    return local._replace(jacobian=rarely(jnp.any(spoiled), mend, lambda: local.jacobian))
