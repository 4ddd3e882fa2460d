"""Whether a run's result is an answer: the checks behind `result.status`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.batch.objective import Objective
from ipmfilter.batch.search import is_separated, search
from ipmfilter.control import divide, norm, rarely, root_or_zero, squared_norm
from ipmfilter.covariance.full import full
from ipmfilter.kernels import gram
from ipmfilter.model.affinity import Affinity
from ipmfilter.model.layout import Layout, PyTree
from ipmfilter.model.likelihoods import Gaussian
from ipmfilter.model.linearise import Batch, Problem, from_batch
from ipmfilter.model.rows import screened_rows
from ipmfilter.options import checked_options
from ipmfilter.parts import first_batch, noise, separation, solver
from ipmfilter.parts.penalty import Held, as_matrix
from ipmfilter.parts.prior import may_be_diffuse
from ipmfilter.plan import is_network, make_plan
from ipmfilter.state import FilterState, filter_states, flat_filter_state
from ipmfilter.status import Status

SAMPLE_ROWS, _SCREENED_ROWS = 2048, 64
# Shares of a curve's squared error that a better fit may remove: always, and at the most.
_NOTICEABLE, _TOLERATED = 0.2, 0.5
_UNSURE, _SEARCH_STEPS = 0.3, 100  # a logit's variance; and steps to tell whether it is bounded


@jax.default_matmul_precision("highest")
def status_of(
    params: PyTree,
    state: PyTree,
    earlier: PyTree,
    data: Batch | None,
    skipped: Array,
    is_whole: bool = True,
) -> Array:
    """`earlier` is the state that the run resumed. `data` is its rows, or a sample of them."""
    status = Status.SKIPPED_ROWS.where(skipped > 0)
    if len(filter_states(state)) != 1:
        return status
    own = flat_filter_state(state, params)
    restarts = 0 if earlier is None else filter_states(earlier)[0].restarts
    status |= own.status | Status.RESTARTED.where(own.restarts > restarts)
    status |= Status.ILL_CONDITIONED.where(~jnp.all(jnp.isfinite(own.mean)) & (skipped == 0))
    form = own.covariance
    if may_be_diffuse(own.prior, form):
        few = own.observations < len(form.free)
        status |= Status.UNDETERMINED.where(jnp.any(form.free) & few)
    if own.opposed is not None:
        status |= Status.SEPARATED.where(separation.by_one_parameter(own.opposed))
    return status if data is None else status | _against_data(params, state, data, is_whole, status)


def needs_data(params: PyTree, state: PyTree, data: Batch) -> bool:
    """Whether this is a curve or a GLM with constant θ, whose result is checked against rows."""
    found = filter_states(state)
    if len(found) != 1 or not found[0].covariance.exact or jax.tree.leaves(found[0].dynamics):
        return False
    likelihood, layout = found[0].likelihood.unpack(), Layout(params, found[0].mean)
    is_gaussian = isinstance(likelihood, Gaussian)
    if is_network(layout) if is_gaussian else found[0].opposed is None or likelihood.has_classes:
        return False
    row = jax.tree.map(lambda leaf: jnp.asarray(leaf[0]), data.x)
    return Affinity(lambda p: data.model(p, row), layout).holds() != is_gaussian


def _against_data(
    params: PyTree, wrapped: PyTree, data: Batch, is_whole: bool, status: Array
) -> Array | int:
    """Rows in sorted order can lead a filter astray, with error bars that are too narrow."""
    if not needs_data(params, wrapped, data):
        return 0
    state = flat_filter_state(wrapped, params)
    layout = Layout(params, filter_states(wrapped)[0].mean)
    problem = from_batch(data, layout, state.likelihood.unpack(), "auto")
    is_glm, count = state.opposed is not None, len(data.y)
    separated = _separated(state, problem, layout) if is_glm and is_whole else False
    if state.robustness is not None or count < 4 * layout.size + 8:
        return Status.SEPARATED.where(separated)

    def is_far(size: int, bound: float, share: float) -> Array:
        """Sampling alone would let a step remove about d rows' worth of what is left."""
        stride = -(-count // size)
        removable, squares, rows = _next_step(
            state, problem.take(lambda leaf: leaf[::stride]), stride
        )
        left = (squares - removable) / (rows - layout.size)
        if is_glm:
            return removable > bound * jnp.maximum(left, 1)
        return removable > jnp.clip(bound * left, share * squares, _TOLERATED * squares)

    far = confirmed = lambda: is_far(SAMPLE_ROWS, 5 * layout.size + 40, _NOTICEABLE)
    if not is_glm and count > _SCREENED_ROWS:  # most fits are healthy, and a few rows show that
        suspect = is_far(_SCREENED_ROWS, 3 * layout.size + 22, 0)
        far = lambda: suspect & rarely(suspect, confirmed, lambda: suspect)
    judged = ~(separated | first_batch.is_solved(state) | (status & int(Status.SEPARATED) > 0))
    return Status.SEPARATED.where(separated) | Status.NOT_CONVERGED.where(judged & far())


def _separated(state: FilterState, problem: Problem, layout: Layout) -> Array:
    """Searches for the best fit, if some output is unsure enough that there may be none."""
    options = checked_options("ekf", covariance=full(), likelihood=state.likelihood.unpack())
    plan = make_plan(options, state.covariance, problem, layout)
    objective = Objective(options, plan, state._replace(mean=0 * state.mean), problem, layout)

    def visit(largest: Array, piece: Problem) -> tuple[Array, None]:
        jacobian = piece.linearise(state.mean).jacobian[:, :, 0] * state.prior.unit[None, None]
        return jnp.fmax(largest, jnp.nanmax(squared_norm(state.covariance.whiten(jacobian)))), None

    unsure = problem.scan(visit, jnp.zeros((), layout.dtype), objective.chunk_rows)[0] > _UNSURE
    judge = lambda: is_separated(lax.stop_gradient(search(objective, _SEARCH_STEPS)))
    return unsure & rarely(unsure, judge, lambda: jnp.array(False))


def _next_step(state: FilterState, sample: Problem, stride: int) -> tuple[Array, Array, Array]:
    """What a Gauss-Newton step promises to remove, of what squared error, over how many rows."""
    likelihood, prior = state.likelihood.unpack(), state.prior
    rows = screened_rows(likelihood, sample.linearise(state.mean), sample.data)[0]
    if isinstance(likelihood, Gaussian):
        variance = noise.of_outputs(state.noise, state.noise.variance, rows.target.shape[1])
        rows = rows._replace(weight=divide(rows.weight, variance[None]))
    _, _, matrix, residual = solver.local_model(
        rows.weight, rows.expand(likelihood, rows.outputs, prior.unit)
    )
    information, slope = matrix.T @ matrix, residual @ matrix
    held = state.held
    if held is None and prior.calibration is None:
        held = Held(prior.information(), 0 * slope, 0 * slope + 1, prior.faded)
    if held is not None:  # a given prior or a penalty may hold the fit back, as it was asked to
        information += as_matrix(held.curvature) / stride
        slope -= held.slope_at(prior.offset(state.mean)) / stride
    scale = divide(jnp.ones_like(slope), root_or_zero(jnp.diag(information)))
    damped = information * jnp.outer(scale, scale) + 1e-5 * jnp.eye(len(slope), dtype=slope.dtype)
    removable = squared_norm(
        gram.solve_lower(gram.cholesky(damped), (slope * scale)[:, None])[:, 0]
    )
    # Exact data leaves only rounding errors, and any share of those may be removable.
    count = jnp.maximum(jnp.sum(rows.weight > 0), 1).astype(slope.dtype)
    target = (rows.target * root_or_zero(rows.weight)).ravel()
    margin = 1e-4 * jnp.var(target) * count + 1e-10 * norm(target) ** 2
    return removable, squared_norm(residual) + margin, count
