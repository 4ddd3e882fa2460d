"""Learning λ from the data."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln

from ipmfilter.control import divide
from ipmfilter.covariance.rows import Rows, Seen
from ipmfilter.layout import Layout
from ipmfilter.options import Options
from ipmfilter.prior import offset
from ipmfilter.state import FilterState, Noise

# A state is made before the model is known, so it has room for this many outputs.
# A model with more shares one variance among them all.
SLOTS = 32
# A running estimate weighs observation t by t to this power, which buries the early errors.
_RECENCY = 2.0
_FAR_BELOW, _GUESS_LASTS = 100.0, 5.0


def initial_noise(options: Options, layout: Layout, is_full: bool) -> Noise:
    dtype = layout.dtype
    if not options.is_gaussian:
        return Noise(jnp.ones((), dtype), None, None, None)
    if not options.learns_noise:
        return Noise(jnp.array(options.noise_at(0), dtype), None, None, None)
    # These options are in absolute units, so V could not be scaled afterwards.
    absolute = options.process_var, options.penalty, options.prior_cov
    can_pool = is_full and all(option is None for option in absolute)
    feeds = jnp.zeros((SLOTS, layout.size), bool) if can_pool else None
    return Noise(
        jnp.zeros(SLOTS, dtype), jnp.zeros((2, SLOTS), dtype), jnp.zeros((2, SLOTS), dtype), feeds
    )


def slots_used(outputs: int) -> int:
    return outputs if outputs <= SLOTS else 1


def by_slot(values: Array) -> Array:
    """Sums (n, outputs) over rows, and over outputs that share a slot."""
    sums = jnp.sum(values, axis=0)
    return sums if len(sums) <= SLOTS else jnp.sum(sums, keepdims=True)


def by_output(values: Array, outputs: int) -> Array:
    return jnp.broadcast_to(values[: slots_used(outputs)], (outputs,))


def _put(old: Array, new: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), 0, axis=old.ndim - 1)


def start_running(noise: Noise, sizes: Array, observed: Array) -> Noise:
    """Before any other knowledge, the noise is taken to be as large as the targets."""
    used = slots_used(sizes.shape[1])
    guess = divide(by_slot(sizes), by_slot(observed.astype(sizes.dtype)))
    known = noise.variance[:used]
    return noise._replace(variance=_put(noise.variance, jnp.where(known > 0, known, guess)))


def learn_running(
    noise: Noise, seen: Seen, share: Array | float, fade: Array | float, floor: Array
) -> Noise:
    """λ = Σ r² / Σ (1 - leverage), over the residuals r that are left after learning."""
    assert noise.totals is not None
    used = slots_used(seen.weight.shape[1])
    gain = seen.weight * seen.variance
    # A row from an earlier epoch already has leverage, though less where its Jacobian has moved.
    fresh = jnp.exp(-gain * (1 - share) / share)
    squares = by_slot(seen.weight / share * (seen.innovation / (1 + gain)) ** 2)
    added = by_slot(jnp.where(seen.weight > 0, fresh / (1 + gain), 0))
    variance, counted = noise.variance[:used], noise.totals[1, :used]
    kept = 1 + counted * fade * ((1 + counted) / (1 + counted + added)) ** (
        _RECENCY / (1 + _RECENCY)
    )
    # An average would shed a first guess that is far too large only slowly.
    excess = jnp.clip(_FAR_BELOW * divide(squares, added, 1), 1e-12, 1)
    shed = excess ** (added / (kept + added) * jnp.exp(-counted / _GUESS_LASTS))
    variance = jnp.maximum(
        variance * shed * (kept + squares) / (kept + added), jnp.minimum(floor, variance)
    )
    totals = noise.totals.at[1, :used].set(kept + added - 1)
    return noise._replace(variance=_put(noise.variance, variance), totals=totals)


def learn_determined(
    noise: Noise, rows: Rows, fitted: Array, share: Array | float, floor: Array
) -> tuple[Noise, Array]:
    """λ from the residuals at a solution that used up `fitted` degrees of freedom.

    Also returns the new λ over the old, for each output.
    """
    assert noise.totals is not None
    outputs = rows.weight.shape[1]
    used = slots_used(outputs)
    count = by_slot((rows.weight > 0).astype(floor.dtype))
    spare = jnp.maximum(count * (1 - divide(fitted.astype(floor.dtype), jnp.sum(count))), 0)
    spare *= jnp.mean(share)
    variance, counted = noise.variance[:used], noise.totals[1, :used]
    ratio = divide(counted + by_slot(rows.weight * rows.residual**2), counted + spare, 1)
    ratio = jnp.maximum(ratio, jnp.minimum(divide(floor, variance, 1), 1))
    totals = noise.totals.at[1, :used].add(spare)
    learned = noise._replace(variance=_put(noise.variance, variance * ratio), totals=totals)
    return learned, by_output(ratio, outputs)


def start_pooled(noise: Noise, guess: Array, moves: Array) -> Noise:
    """Fixes the variance that all rows are weighted by. `moves` is (outputs, d)."""
    assert noise.feeds is not None
    moves = moves if len(moves) <= SLOTS else jnp.any(moves, axis=0, keepdims=True)
    feeds = noise.feeds.at[: len(moves)].set(noise.feeds[: len(moves)] | moves)
    variance = jnp.where(noise.variance > 0, noise.variance, lax.stop_gradient(guess))
    return noise._replace(variance=variance, feeds=feeds)


def add_pooled(noise: Noise, squares: Array, counts: Array, fade: Array | float = 1.0) -> Noise:
    """Compensated sums, so that the ten-millionth float32 row still counts."""
    assert noise.totals is not None and noise.remainder is not None
    used = len(squares)
    old = noise.totals[:, :used] * fade
    added = jnp.stack([squares, counts]) + noise.remainder[:, :used] * fade
    new = old + added
    return noise._replace(
        totals=_put(noise.totals, new), remainder=_put(noise.remainder, added - (new - old))
    )


def add_parameter_costs(noise: Noise, costs: Array) -> Noise:
    """Books a change in the prior's share of the squared error to the outputs concerned."""
    squares = _shares(noise) @ costs
    return add_pooled(noise, squares, jnp.zeros_like(squares))


def learn_pooled(
    noise: Noise, seen: Seen, share: Array | float, fade: Array | float, ages: Array | float
) -> tuple[Noise, Array]:
    """Also returns the log evidence, with λ integrated out. `ages` discounts each row."""
    assert noise.totals is not None
    used = slots_used(seen.weight.shape[1])
    squares = seen.weight * seen.innovation**2 / (1 + seen.weight * seen.variance)
    counts = jnp.where(seen.weight > 0, share, 0).astype(squares.dtype)
    new = add_pooled(noise, by_slot(squares * ages), by_slot(counts * ages), fade)
    before = noise.totals[:, :used]
    after = before + jnp.stack([by_slot(squares), by_slot(counts)])
    return new, _log_marginal(*after) - _log_marginal(*before)


def _log_marginal(squares: Array, count: Array) -> Array:
    known = (squares > 0) & (count > 0)
    squares, count = jnp.where(known, squares, 1), jnp.where(known, count, 1)
    return jnp.sum(jnp.where(known, gammaln(count / 2) - count / 2 * jnp.log(jnp.pi * squares), 0))


def _shares(noise: Noise) -> Array:
    assert noise.feeds is not None
    feeds = noise.feeds.astype(noise.variance.dtype)
    return feeds / jnp.maximum(jnp.sum(feeds, axis=0, keepdims=True), 1)


def rough_ratio(noise: Noise, outputs: int) -> Array:
    """λ over the weighting variance at O(d) cost, or infinity while too few rows say."""
    assert noise.totals is not None
    squares, count = noise.totals
    spare = count - jnp.sum(_shares(noise), axis=1)
    known = (spare >= 6) & (squares > 0)
    # Few degrees of freedom make the tails heavy.
    ratio = divide(squares, spare) * (1 + divide(jnp.full_like(spare, 20), spare))
    return by_output(jnp.where(known, ratio, jnp.inf), outputs)


def pooled_ratios(state: FilterState) -> tuple[Array, Array]:
    """What to multiply the weighting variance by, for each slot, and V by, for each parameter.

    Both are 1 unless the noise is pooled. `state.mean` is flat.
    """
    noise, prior = state.noise, state.prior
    assert noise.totals is not None
    shares, held = _shares(noise), prior.held * prior.faded
    squares = jnp.maximum(noise.totals[0] - shares @ (held * offset(state) ** 2), 0)
    resolved = jnp.clip(1 - held * state.covariance.variances(), 0, 1) * prior.faded
    spare = noise.totals[1] - shares @ resolved
    if prior.calibration is None:
        ratio = (squares + jnp.maximum(2 - spare, 0)) / jnp.maximum(spare, 2)
    else:
        ratio = divide(squares, jnp.where(spare > 0.5, spare, 0), jnp.inf)
    pooled = jnp.any(shares > 0)
    ratio = jnp.where(pooled & (noise.totals[1] > 0), ratio, 1)
    unknown, unfed = jnp.isinf(ratio), prior.held / prior.precision
    scale = jnp.where(unknown, 0, ratio) @ shares
    scale = jnp.where(unknown.astype(scale.dtype) @ shares > 0, jnp.inf, scale)
    return ratio, jnp.where(jnp.any(shares > 0, axis=0), scale, unfed)
