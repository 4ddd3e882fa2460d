"""The full covariance of a filter with no prior, whose variance may be infinite."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ipmfilter.control import divide, matmul, norm, rarely, root_or_zero
from ipmfilter.covariance.full import Full
from ipmfilter.kernels import diffuse
from ipmfilter.kernels.observations import Attempt, Innovations, Observations, transposed

_OPENS_BLOCKS_FROM = 128
_LARGEST_AMPLIFICATION = 1e3  # of rounding errors in N, however far forgetting has widened F
# Shares of the rank test's bound: up to which a block may pass, and from which it corrects n.
_SAFE_EXCESS, _NOTICEABLE_EXCESS = 0.5, 0.02


class Diffuse(NamedTuple):
    """V = FᵀF + ∞ · NᵀN, with N in the `free` rows of `root` and F in the others.

    The methods of a form act on F. `kernels.diffuse` has the method.
    """

    root: Array
    free: Array
    norms: Array  # of the weighted design's columns
    ignored: Array  # see `kernels.diffuse.Belief`
    exact, learns = True, True  # type: ignore[misc]

    @classmethod
    def of(cls, root: Array, is_free: bool) -> "Diffuse":
        size = len(root)
        return cls(
            root,
            jnp.full(size, is_free),
            jnp.zeros(size, root.dtype),
            jnp.zeros((2, size), root.dtype),
        )

    @property
    def finite(self) -> Full:
        return Full(jnp.where(self.free[:, None], 0, self.root))

    def _with_finite(self, form: Full) -> "Diffuse":
        return self._replace(root=jnp.where(self.free[:, None], self.root, form.root))

    def _masked(self, vectors: Array) -> Array:
        return jnp.where(jnp.broadcast_to(self.free, vectors.shape), 0, vectors)

    def whiten(self, vectors: Array) -> Array:
        return self._masked(Full(self.root).whiten(vectors))

    def colour(self, vectors: Array) -> Array:
        return Full(self.root).colour(self._masked(vectors))

    def variances(self) -> Array:
        return self.finite.variances()

    def stds(self) -> Array:
        return norm(self.finite.root, axis=0)

    def undetermined(self, vectors: Array) -> Array:
        """For each row h of a matrix, whether hᵀθ has infinite variance."""
        vectors = divide(vectors, norm(vectors)[:, None])
        whitened = Full(self.root).whiten(vectors)
        return jnp.any(diffuse.excess(*self[:3], vectors, whitened) > 1, axis=1)

    def undetermined_parameters(self) -> Array:
        stds = jnp.minimum(self.stds(), divide(_LARGEST_AMPLIFICATION, self.norms, jnp.inf))
        level = diffuse.rounding_level(self.root, self.norms)[:, None] * stds[None]
        return jnp.any(self.free[:, None] & (jnp.abs(self.root) > level), axis=0)

    def inflate(self, factor: Array) -> "Diffuse":
        return self._with_finite(Full(self.root).inflate(factor))

    def add_variance(self, variance: Array) -> "Diffuse":
        # A free parameter's drift is, up to its infinite direction, a drift of the others.
        identity = jnp.eye(len(variance), dtype=variance.dtype)
        along = self._masked(jnp.where(self.free[:, None], self.root, identity))
        filled = jnp.where(self.free[:, None], identity, self.root)
        stacked = jnp.concatenate([filled, root_or_zero(variance)[:, None] * along])
        return self._with_finite(Full(self._masked(jnp.linalg.qr(stacked, mode="r"))))

    def add_precision(self, precision: Array) -> "Diffuse":
        return self._with_finite(self.finite.add_precision(precision))

    def add_whitened_precision(self, precision: Array) -> "Diffuse":
        return self._with_finite(self.finite.add_whitened_precision(precision))

    def pseudo_observe(self, amplitude: Array, offset: Array) -> tuple["Diffuse", Array]:
        form, offset = self.finite.pseudo_observe(amplitude, offset)
        return self._with_finite(form), offset

    def information_root(self) -> Array:
        scaled = self.root * jnp.where(self.norms > 0, self.norms, 1)[None]
        sizes = lax.stop_gradient(norm(scaled))[:, None]  # pivoting needs rows of like size
        return jnp.where(self.free[:, None], 0, Full(self.root / sizes).information_root() / sizes)

    def condition(self, row: Observations, mean: Array) -> tuple["Diffuse", Array, Innovations]:
        """Takes one row whose residuals are measured from zero, and returns the new mean.

        A mean that fits a few rows exactly can be so large that a shift of it would cancel.
        """
        form = self
        if row.decay is not None:
            norms = row.column_norms(self.norms, jnp.where(row.weight > 0, 1e-30, 0))
            form = self.inflate(row.growth()[0])._replace(norms=norms)
        singles, start = transposed(row._replace(decay=None)), diffuse.Belief(*form, mean)
        belief, seen = lax.scan(diffuse.observe, start, singles)
        return Diffuse(*belief[:4]), belief.mean, transposed(seen)

    def block_kernels(self, chunk: int | None = None) -> list[Callable[[Observations], Attempt]]:
        opening = [self._opening_block] * (len(self.root) >= _OPENS_BLOCKS_FROM)
        return [lambda rows: self._finite_block(rows, chunk), *opening]

    def _finite_block(self, rows: Observations, chunk: int | None) -> Attempt:
        jacobian = rows.jacobian.reshape(rows.weight.size, -1)
        whitened = Full(self.root).whiten(jacobian)
        attempt = Full(self.root).attempt(rows, self._masked(whitened), chunk, self.free)
        seen = attempt.innovations

        def against_free() -> tuple[Array, Array]:
            weight, slight = seen.weight.ravel(), jnp.where(self.free[None], whitened, 0)
            sums = jnp.stack([(weight * seen.innovation.ravel()) @ slight, weight @ slight**2])
            excess = jnp.where(
                rows.weight.reshape(-1, 1) > 0, diffuse.excess(*self[:3], jacobian, whitened), 0
            )
            return jnp.max(excess), lax.stop_gradient(sums)

        nothing = jnp.zeros((), jacobian.dtype), jnp.zeros_like(self.ignored)
        excess, ignored = rarely(jnp.any(self.free), against_free, lambda: nothing)

        def finish() -> tuple[Diffuse, Array]:
            full, shift = attempt.finish()
            form = Diffuse(
                full.root,
                self.free,
                rows.column_norms(self.norms, seen.weight),
                self.ignored + ignored,
            )

            def corrected() -> Array:
                errors = jnp.where(self.free[None], whitened, 0)
                errors *= (seen.weight * rows.ages()).reshape(-1, 1)
                return full.root - matmul(errors.T, form.colour(form.whiten(jacobian)))

            root = rarely(excess > _NOTICEABLE_EXCESS, corrected, lambda: full.root)
            return form._replace(root=root), shift

        seen = seen._replace(diffuse=jnp.zeros_like(seen.weight))
        return Attempt(attempt.sound & (excess < _SAFE_EXCESS), seen, finish)

    def _opening_block(self, rows: Observations) -> Attempt:
        whitened = Full(self.root).whiten(rows.jacobian.reshape(rows.weight.size, -1))
        norms = rows.column_norms(self.norms, rows.weight)
        attempt = diffuse.open_block(self.root, self.free, norms, rows, whitened)

        def finish() -> tuple[Diffuse, Array]:
            (root, free), shift = attempt.finish()
            # Rounding leaves traces where only a free parameter's own row may have an entry.
            identity = jnp.eye(len(root), dtype=root.dtype)
            form = Diffuse(jnp.where(free[None], identity, root), free, norms, 0 * self.ignored)
            return form.inflate(rows.growth()[-1]), shift

        return attempt._replace(finish=finish)
