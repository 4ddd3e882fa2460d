"""The contract of a covariance form."""

import abc
from collections.abc import Sequence
from typing import Any, Protocol, Self

from jax import Array

from ipmfilter.kernels.observations import Innovations, Observations


class Form(Protocol):
    """V = FᵀF, stored in some way, as a `NamedTuple` of arrays.

    Parameters are measured in prior standard deviations, so every form starts at V = I.

    A form also declares two class attributes. `exact`: it holds all of V, so that the filter of a
    linear model is exact. `learns`: V changes with the data.
    """

    def whiten(self, vectors: Array) -> Array:
        """Fh for each h along the last axis."""

    def colour(self, vectors: Array) -> Array:
        """Fᵀu for each u along the last axis."""

    def variances(self) -> Array:
        """The diagonal of V."""

    def condition(self, rows: Observations) -> tuple[Self, Array, Innovations]:
        """The measurement update. Returns the new form and the shift of the mean."""

    def inflate(self, factor: Array) -> Self:
        """V times a number, or with each parameter's variance times its own factor."""

    def add_variance(self, variance: Array) -> Self:
        """V + diag(variance)."""

    def add_precision(self, precision: Array) -> Self:
        """The inverse of V⁻¹ + diag(precision). Entries may be negative."""


def times(form: Form, vector: Array) -> Array:
    """V times a vector."""
    return form.colour(form.whiten(vector))


def pseudo_observe(form: Any, amplitude: Array, offset: Array) -> tuple[Any, Array]:
    """Observes each offset to be zero, with precision amplitude². Returns the new offsets too."""
    if form.exact:
        return form.pseudo_observe(amplitude, offset)
    form = form.add_precision(amplitude**2)
    return form, offset - times(form, amplitude**2 * offset)


class Covariance(abc.ABC):
    """A choice of form: what the `covariance` option takes. Subclasses are frozen dataclasses."""

    @abc.abstractmethod
    def identity(self, sizes: Sequence[int], dtype: Any) -> Form:
        """V = I for leaves of the given sizes."""


def checked_covariance(covariance: Any, default: Covariance) -> Covariance:
    if covariance is not None and not isinstance(covariance, Covariance):
        raise TypeError(
            "`covariance` must be full(), block_diagonal(), low_rank(rank) or diagonal(), "
            f"with the parentheses; got {covariance!r}."
        )
    return covariance or default
