"""The noise variance λ: given, or learned as squared errors over degrees of freedom.

An exact filter *pools*: it weighs all rows alike and scales V by λ afterwards. That is the
normal-inverse-gamma filter of West and Harrison (1997, chapter 4), discounted by forgetting.
Any other filter's errors include its own approximation, which shrinks as it learns. It weighs
each row by the *running* estimate, and favours recent rows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import MaybeNone, divide, saturating_add, squared_norm
from ipmfilter.kernels.observations import Innovations, Observations
from ipmfilter.model.layout import Layout
from ipmfilter.model.rows import Rows
from ipmfilter.options import Options
from ipmfilter.plan import Plan
from ipmfilter.state import FilterState

# A state is made before the model is known, so it has room for this many outputs.
# A model with more shares one variance among them all.
SLOTS = 32
# A running estimate weighs observation t by t to this power, which buries the early errors.
_RECENCY = 2.0
_FAR_BELOW, _GUESS_LASTS = 100.0, 5.0
_LEAST_LARGE_BATCH = 48  # observations


class Noise(NamedTuple):
    """One slot an output. λ is `variance` times the squares over the degrees of freedom."""

    variance: Array  # what rows are weighed by; zero until known
    weight: Array  # the mean of the weights that were given
    weighted: Array  # how many observations had one
    # (4, slots): squared errors, observations, parameters fitted, and observations given up.
    totals: Array | MaybeNone = None
    remainder: Array | MaybeNone = None  # what rounding dropped from the totals
    feeds: Array | MaybeNone = None  # (slots, d): the outputs that each parameter moves, if pooled

    def weighted_by(self, weights: Array | None, observed: Array) -> "Noise":
        if weights is None:
            return self
        count = jnp.sum(observed > 0, dtype=jnp.int32)
        weighted = saturating_add(self.weighted, count)
        total = jnp.sum(jnp.where(observed > 0, weights[:, None], 0))
        share = divide(*(n.astype(total.dtype) for n in (count, weighted)))
        mean = self.weight + share * (divide(total, count.astype(total.dtype)) - self.weight)
        return self._replace(weight=mean, weighted=weighted)

    def narrowed(self, outputs: int) -> "Noise":
        """A running estimate's slots in use. Over many runs, the others would fill the cache."""
        if self.totals is None:
            return self
        used = slots_used(outputs)
        return self._replace(variance=self.variance[:used], totals=self.totals[:, :used])

    def widened(self, like: "Noise") -> "Noise":
        if self.totals is None:
            return self
        variance, totals = put(like.variance, self.variance), put(like.totals, self.totals)
        return self._replace(variance=variance, totals=totals)

    def shares(self) -> Array:
        feeds = self.feeds.astype(self.variance.dtype)
        return feeds / jnp.maximum(jnp.sum(feeds, axis=0, keepdims=True), 1)

    def added(self, increments: Array, fade: Array | float = 1.0) -> "Noise":
        """Compensated sums, so that the ten-millionth float32 row still counts."""
        used = increments.shape[1]
        old, more = self.totals[:, :used] * fade, increments + self.remainder[:, :used] * fade
        new = old + more
        return self._replace(
            totals=put(self.totals, new), remainder=put(self.remainder, more - (new - old))
        )

    def charged(self, squares: Array) -> "Noise":
        """Adds squared errors, given for each parameter, to the outputs concerned."""
        if self.feeds is None:
            return self
        counted = 1 - divide(self.totals[3], self.totals[3] + moments(self.totals)[1])
        return self.added(jnp.zeros_like(self.totals).at[0].set(self.shares() @ squares * counted))


def initial_noise(options: Options, layout: Layout, may_pool: bool) -> Noise:
    dtype = layout.dtype
    weights = jnp.zeros((), dtype), jnp.zeros((), jnp.int32)
    if not options.learns_noise:
        return Noise(jnp.array(options.noise_at(0) if options.is_gaussian else 1, dtype), *weights)
    totals, remainder = (jnp.zeros((4, SLOTS), dtype) for _ in range(2))
    feeds = jnp.zeros((SLOTS, layout.size), bool) if may_pool else None
    return Noise(jnp.zeros(SLOTS, dtype), *weights, totals, remainder, feeds)


def mean_weight(state: FilterState) -> Array:
    """Of the observations so far. Those that were given none count as 1."""
    counts = jnp.stack([state.noise.weighted, state.observations + state.outliers]).astype(
        state.noise.weight.dtype
    )
    given = jnp.minimum(divide(*counts), 1)
    return given * state.noise.weight + (1 - given)


def slots_used(outputs: int) -> int:
    return outputs if outputs <= SLOTS else 1


def by_slot(values: Array) -> Array:
    """Sums the last axis, of outputs, over those that share a slot. Flags are joined by "or"."""
    join = jnp.any if values.dtype == bool else jnp.sum
    return values if values.shape[-1] <= SLOTS else join(values, axis=-1, keepdims=True)


def by_output(values: Array, outputs: int) -> Array:
    return jnp.broadcast_to(values[..., : slots_used(outputs)], (*values.shape[:-1], outputs))


def of_outputs(noise: Noise, variance: Array, outputs: int) -> Array:
    """One λ an output, from an array like `noise.variance`."""
    return (
        jnp.resize(variance, (outputs,)) if noise.totals is None else by_output(variance, outputs)
    )


def put(old: Array, new: Array) -> Array:
    return old.at[tuple(map(slice, new.shape))].set(new.astype(old.dtype))


def given(
    options: Options, plan: Plan, steps: Array, targets: int, dtype: jnp.dtype
) -> tuple[Array, Array]:
    """λ as it was passed, and as (rows or 1, targets). `steps` is where a schedule is read."""
    steps = jnp.atleast_1d(steps)[: None if options.schedule is not None else 1]
    values = jax.vmap(options.noise_at)(steps).astype(dtype)
    try:
        variance = jax.vmap(lambda one: jnp.broadcast_to(one, plan.row_shape))(values)
    except ValueError:
        raise ValueError(
            f"`noise_var` has shape {values.shape[1:]}, but one row's target has shape "
            f"{plan.row_shape}. Give one number, or one an output; weigh rows with `weights`."
        ) from None
    return values[-1], variance.reshape(-1, targets)


def weigh(
    options: Options, plan: Plan, state: FilterState, rows: Rows, sizes: Array, steps: Array
) -> tuple[Noise, Rows]:
    """Divides the rows' weights by λ. `sizes` are the squares of their targets and residuals."""
    noise, targets = state.noise, rows.target.shape[1]
    if plan.noise == "none":
        return noise, rows
    if plan.noise == "given":
        latest, variance = given(options, plan, steps, targets, sizes.dtype)
        return noise._replace(variance=latest), rows._replace(weight=rows.weight / variance)
    if plan.noise == "running":  # at first the noise is taken to be as large as the targets
        sums = by_slot(jnp.sum(sizes * rows.weight, axis=0))
        guess = divide(sums, by_slot(jnp.sum((rows.weight > 0).astype(sums.dtype), axis=0)))
    else:
        guess = jnp.broadcast_to(_reference_variance(state, rows), (slots_used(targets),))
        moves = by_slot(
            jnp.any((rows.weight[..., None, None] > 0) & (rows.jacobian != 0), (0, 2)).T
        )
        noise = noise._replace(feeds=put(noise.feeds, noise.feeds[: len(guess)] | moves.T))
    known = noise.variance[: len(guess)]
    variance = jnp.where(known > 0, known, guess)
    weight = divide(rows.weight, by_output(variance, targets)[None])
    return noise._replace(variance=put(noise.variance, variance)), rows._replace(weight=weight)


def _reference_variance(state: FilterState, rows: Rows) -> Array:
    """Any value serves a pool. Beside a prior it is λ's first guess, and a low one is safest."""
    if state.held is None:
        return jnp.ones((), rows.weight.dtype)
    first = jnp.argmax(jnp.any(rows.weight > 0, axis=1))
    row = jax.tree.map(lambda field: field[first], rows)
    error = jnp.max(row.weight * (row.target - row.outputs_after(state.mean)[:, 0]) ** 2)
    reach = jnp.max(row.weight * squared_norm(row.jacobian[:, 0] * state.prior.unit[None]))
    guess = jnp.where(error > 0, error, jnp.where(reach > 0, reach, 1)) / 100
    earlier = jnp.max(state.noise.variance)
    return jnp.where(earlier > 0, earlier, jnp.where(jnp.any(row.weight > 0), guess, 0))


def moments(totals: Array, guess: Array | None = None) -> tuple[Array, Array]:
    """The squares and the degrees of freedom. A `guess` of their ratio stands in for two."""
    squares, spare = jnp.maximum(totals[0], 0), jnp.maximum(totals[1] - totals[2], 0)
    if guess is None:
        return squares, spare
    guess = jnp.broadcast_to(guess[: squares.shape[-1]], squares.shape)
    return squares + jnp.maximum(2 - spare, 0) * guess, jnp.maximum(spare, 2)


def _guess(state: FilterState) -> Array | None:
    """A prior needs some λ before the data gives one: the one that it is weighed for."""
    if state.held is None:
        return None
    shares = state.noise.shares()
    return divide(shares @ state.held.level, jnp.sum(shares, axis=1), 1)


def ratios(state: FilterState) -> tuple[Array, Array]:
    """What to multiply `variance` by, for each slot, and V by, for each parameter.

    Both are 1 unless the noise is pooled, and infinite while the data says nothing of it.
    """
    noise = state.noise
    if noise.feeds is None:
        return jnp.ones_like(noise.variance), jnp.ones_like(state.prior.unit)
    squares, spare = moments(noise.totals, _guess(state))
    shares = noise.shares()
    active = jnp.any(noise.feeds) & ((noise.variance > 0) | (noise.totals[1] > 0))
    unknown = (active & (spare < 0.5)).astype(spare.dtype)
    ratio = jnp.where(active, divide(squares, spare), 1)
    # A parameter that has moved no output yet goes with all of them.
    everywhere = divide(active.astype(spare.dtype), jnp.sum(active, dtype=spare.dtype), 1 / SLOTS)
    shares = jnp.where(jnp.any(noise.feeds, axis=0)[None], shares, everywhere[:, None])
    scale = jnp.where(unknown @ shares > 0, jnp.inf, ratio @ shares)
    return jnp.where(unknown > 0, jnp.inf, ratio), scale


class Pooled(NamedTuple):
    noise: Noise
    before: Array  # (4, n, slots): the totals as each row found them; or only the first row
    log_evidence: Array  # of the errors' sizes, with λ integrated out


def learn_pooled(state: FilterState, rows: Observations, seen: Innovations, share: Array) -> Pooled:
    noise, beside_prior = state.noise, state.held is not None
    gain, finite = seen.weight * seen.variance, seen.is_finite()
    squares = jnp.where(finite, seen.weight * (seen.innovation**2 / (1 + gain)), 0)
    # `penalty.refresh` counts the parameters fitted under a prior. This bridges the rows between.
    fitted = jnp.where(finite, (gain / (1 + gain)) ** 2 if beside_prior else 0 * gain, 1)
    count = jnp.where(seen.weight > 0, share, 0)
    increments = by_slot(jnp.stack([squares, count, count * fitted, jnp.zeros_like(count)]))
    before = noise.totals[:, None, : increments.shape[-1]]

    fades = jnp.ones_like(increments[:1])
    if rows.decay is not None:  # only an observation ages the estimate, so a gap leaves it
        fades = jnp.where(increments[1:2] > 0, jnp.exp(-rows.decay)[None, :, None], 1)
    if rows.decay is None and rows.gate is None and not beside_prior:  # the evidence telescopes
        fades, increments = fades[:, :1], jnp.sum(increments, axis=1, keepdims=True)
    chain = lambda early, late: (early[0] * late[0], early[1] * late[0] + late[1])
    left, sums = lax.associative_scan(chain, (fades, increments), axis=1)
    before = jnp.concatenate([before, (before * left + sums)[:, :-1]], axis=1)

    squares, spare = moments(before * fades, _guess(state))
    more = increments[1]
    if not beside_prior:  # after a restart, the first rows only make up for the parameters
        more = jnp.maximum(
            more - increments[2] - jnp.maximum((before * fades)[2] - (before * fades)[1], 0), 0
        )
    evidence = jnp.sum(log_student(squares, spare, increments[0], more))
    return Pooled(noise.added(sums[:, -1], left[:, -1]), before, evidence)


def log_student(squares: Array, spare: Array, new_squares: Array, count: Array) -> Array:
    """The change in log Γ(ν/2) - (ν/2) log(π S), without the cancellation of a difference."""
    known, total = (squares > 0) & (spare > 0), squares + new_squares
    a, b = jnp.where(known, spare / 2, 1), jnp.where(known, count, spare + count) / 2
    defined = (total > 0) & (b > 0)
    b, total = jnp.where(defined, b, 1), jnp.where(defined, total, 1)
    shrunk = jnp.where(known, a * jnp.log1p(divide(new_squares, squares)), jnp.log(b))
    return jnp.where(defined, _log_gamma_ratio(a, b) - shrunk - b * jnp.log(math.pi * total), 0)


def _log_gamma_ratio(a: Array, b: Array) -> Array:
    """log Γ(a + b) - log Γ(a), by Stirling's series at a + 6."""
    low, high = a + 6, a + b + 6
    tail = lambda x: (1 / 12 - (1 / 360 - 1 / (1260 * x**2)) / x**2) / x
    series = (low - 0.5) * jnp.log1p(b / low) + b * (jnp.log(high) - 1) + tail(high) - tail(low)
    rising = lambda x: (1 + b / x) * (1 + b / (x + 1)) * (1 + b / (x + 2))
    return series - jnp.log(rising(a)) - jnp.log(rising(a + 3))


def log_evidence(seen: Innovations, pooled: bool) -> Array:
    """Of Gaussian innovations. With `pooled` noise, the part that `learn_pooled` leaves."""
    finite = seen.is_finite()
    weight = jnp.where(finite, seen.weight, 1)
    inflation = 1 + weight * seen.variance
    cost = jnp.log(inflation / weight)
    if not pooled:
        cost += math.log(2 * math.pi) + weight * seen.innovation**2 / inflation
    if seen.diffuse is not None:  # under a flat prior of density 1
        return -jnp.sum(
            jnp.where(finite, cost / 2, jnp.log(jnp.where(seen.diffuse > 0, seen.diffuse, 1)))
        )
    return -0.5 * jnp.sum(jnp.where(finite, cost, 0))


def large_batch(dimension: int) -> int:
    """From so many observations on, running noise takes a batch's rows for its typical row.

    Their order then does not matter, so they can be summed. On smaller batches that fits worse.
    """
    return max(-(-dimension // 2), _LEAST_LARGE_BATCH)


def _as_typical(observed: Array, gain: Array, squares: Array, share: Array) -> list[Array]:
    """Each output's rows get the same values, which keep the batch's evidence."""
    total = lambda values: by_slot(jnp.sum(jnp.where(observed, values, 0), axis=0))
    count = total(jnp.ones_like(gain))
    mean = lambda values: by_output(divide(total(values), count, 1), gain.shape[1])[None]
    typical = jnp.expm1(mean(jnp.log1p(gain)))
    return [typical, mean(squares / (1 + gain)) * (1 + typical), mean(share)]


def learn_running(
    state: FilterState, seen: Innovations, share: Array, forgetting: Array | None, floor: Array
) -> Noise:
    """λ = Σ r² / Σ (1 - leverage), over the residuals r that are left after learning."""
    noise, observed, large = state.noise, seen.weight > 0, large_batch(len(state.mean))
    rows = [seen.weight * seen.variance, seen.weight * seen.innovation**2, share]
    if observed.size >= large:
        pairs = zip(_as_typical(observed, *rows), rows, strict=True)
        rows = [jnp.where(jnp.sum(observed) >= large, typical, own) for typical, own in pairs]
    gain, squares, share = rows
    total = lambda values: by_slot(jnp.sum(jnp.where(observed, values, 0), axis=0))
    # A row from an earlier epoch already has leverage, though less where its Jacobian has moved.
    fresh = jnp.exp(-gain * (1 - share) / share)
    squares, added = total(squares / (1 + gain) / (share * (1 + gain))), total(fresh / (1 + gain))
    variance, counted = noise.variance[: len(added)], noise.totals[0, : len(added)]
    if forgetting is not None:
        counted *= forgetting ** jnp.sum(by_slot(observed), axis=0, dtype=counted.dtype)
    kept = 1 + counted * _power((1 + counted) / (1 + counted + added), _RECENCY / (1 + _RECENCY))
    # An average would shed a first guess that is far too large only slowly.
    excess = jnp.clip(_FAR_BELOW * divide(squares, added, 1), 1e-12, 1)
    shed = _power(excess, added / (kept + added) * jnp.exp(-counted / _GUESS_LASTS))
    variance = jnp.maximum(
        variance * shed * (kept + squares) / (kept + added), jnp.minimum(floor, variance)
    )
    totals = put(noise.totals, jnp.broadcast_to(kept + added - 1, (2, len(added))))
    return noise._replace(variance=put(noise.variance, variance), totals=totals)


def _power(base: Array, exponent: Array | float) -> Array:
    """Unlike `**`, this is vectorised on a CPU."""
    return jnp.exp(exponent * jnp.log(base))
