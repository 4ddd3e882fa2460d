"""How a model's output explains a target."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.special import gammaln

from ipmfilter.control import root_or_zero
from ipmfilter.fingerprint import fingerprint

_LEAST_CURVATURE = 1e-10
_LARGEST_LOGIT = 15.0


class Likelihood:
    """Base class. A subclass gives `log_prob` and `moments`, both element by element.

    Its settings are plain attributes. Those that are arrays may be traced.

    Example:
        >>> class Exponential(Likelihood):  # the output is the log of the mean
        ...     def log_prob(self, output, target):
        ...         return -output - target * jnp.exp(-output)
        ...     def moments(self, output):
        ...         return jnp.exp(output), jnp.exp(2 * output)
    """

    #: Whether outputs have one more axis than targets.
    has_classes = False
    #: The valid targets, in words.
    support = "finite"
    #: Whether an observation can be too many standard deviations off.
    has_outliers = True
    #: How large an output can plausibly be, which scales a network's default prior.
    largest_output = 5.0

    def log_prob(self, output: Array, target: Array) -> Array:
        """The log density of `target`."""
        raise NotImplementedError(f"{type(self).__name__} must define log_prob(output, target).")

    def moments(self, output: Array) -> tuple[Array, Array]:
        """The mean and the variance of the target."""
        raise NotImplementedError(f"{type(self).__name__} must define moments(output).")

    def loss(self, output: Array, target: Array) -> Array:
        """What an optimizer that is not a filter minimises."""
        return -self.log_prob(output, target)

    def is_valid(self, target: Array, classes: int) -> Array:
        """Which targets can occur."""
        return jnp.isfinite(target)

    def as_gaussian(
        self, output: Array, target: Array, jacobian: Array
    ) -> tuple[Array, Array, Array]:
        """Jacobian, residual and precision of a Gaussian with this slope and curvature."""
        slope = jax.grad(lambda point: jnp.sum(self.log_prob(point, target)))
        score, bend = jax.jvp(slope, (output,), (jnp.ones_like(output),))
        precision = jnp.maximum(-bend, _LEAST_CURVATURE)
        return jacobian, score / precision, precision

    def predictive(self, output: Array, covariance: Array) -> tuple[Array, Array, Array]:
        """For one uncertain output: the target's mean, the model's variance, and the noise's."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(48)
        points = output + root_or_zero(covariance) * jnp.asarray(nodes, output.dtype)
        return self._average(points, jnp.asarray(weights / weights.sum(), output.dtype))

    def _average(self, points: Array, weights: Array) -> tuple[Array, Array, Array]:
        means, variances = self.moments(points)
        mean = weights @ means
        return mean, weights @ (means - mean[None]) ** 2, weights @ variances


class Packed(NamedTuple):
    """A likelihood as a named tuple of its arrays, which `jit` and any checkpointer accept.

    Its class and its other settings are part of the type. So they select the compiled program.
    """

    arrays: tuple[Any, ...]

    def unpack(self) -> Likelihood:
        raise NotImplementedError


def pack(likelihood: Likelihood) -> Packed:
    leaves, structure = jax.tree.flatten(vars(likelihood))
    is_array = lambda leaf: isinstance(leaf, jax.Array | np.ndarray)
    constants: Any = tuple(None if is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
    kind: Any = type(likelihood)
    return _packed_type(kind, structure, constants)(tuple(filter(is_array, leaves)))


@functools.cache
def _packed_type(kind: type[Likelihood], structure: Any, constants: tuple) -> type[Packed]:
    class PackedLikelihood(Packed):
        def unpack(self) -> Likelihood:
            arrays, likelihood = iter(self.arrays), object.__new__(kind)
            leaves = [next(arrays) if constant is None else constant[1] for constant in constants]
            vars(likelihood).update(structure.unflatten(leaves))
            return likelihood

        def __reduce__(self) -> tuple:
            return pack, (self.unpack(),)

    return PackedLikelihood


def likelihood_key(packed: Packed, outputs: tuple[int, ...]) -> Hashable:
    """What a user's likelihood computes on a row's (targets, outputs a target)."""
    if type(packed.unpack()).__module__ == __name__:
        return None

    def methods(output: Array, target: Array, packed: Packed) -> list[Any]:
        own = packed.unpack()
        output = output if own.has_classes else output[..., 0]
        return [own.log_prob(output, target), own.is_valid(target, outputs[1])]

    shapes = (jax.ShapeDtypeStruct((1, *outputs[:n]), jnp.result_type(float)) for n in (2, 1))
    return fingerprint(methods, *shapes, packed)


class Gaussian(Likelihood):
    """Unit variance: the filter divides by λ."""

    def log_prob(self, output: Array, target: Array) -> Array:
        return -0.5 * self.loss(output, target)

    def loss(self, output: Array, target: Array) -> Array:
        return optax.squared_error(output, target)

    def as_gaussian(
        self, output: Array, target: Array, jacobian: Array
    ) -> tuple[Array, Array, Array]:
        return jacobian, target - output, jnp.ones_like(output)


class Bernoulli(Likelihood):
    support = "between 0 and 1 (map labels of -1 to 0)"
    largest_output = _LARGEST_LOGIT
    has_outliers = False

    def log_prob(self, output: Array, target: Array) -> Array:
        return -optax.sigmoid_binary_cross_entropy(output, target)

    def moments(self, output: Array) -> tuple[Array, Array]:
        return jax.nn.sigmoid(output), jax.nn.sigmoid(output) * jax.nn.sigmoid(-output)

    def is_valid(self, target: Array, classes: int) -> Array:
        return (target >= 0) & (target <= 1)

    def as_gaussian(
        self, output: Array, target: Array, jacobian: Array
    ) -> tuple[Array, Array, Array]:
        chance, variance = self.moments(output)
        precision = jnp.maximum(variance, _LEAST_CURVATURE)
        score = target * jax.nn.sigmoid(-output) - (1 - target) * chance  # y - p would cancel
        return jacobian, score / precision, precision


class Poisson(Likelihood):
    support = "counts, at least 0"

    def log_prob(self, output: Array, target: Array) -> Array:
        return target * output - jnp.exp(output) - gammaln(target + 1)

    def moments(self, output: Array) -> tuple[Array, Array]:
        return jnp.exp(output), jnp.exp(output)

    def is_valid(self, target: Array, classes: int) -> Array:
        return (target >= 0) & jnp.isfinite(target)


class Categorical(Likelihood):
    has_classes = True
    support = "whole numbers from 0 to the number of logits minus 1"
    largest_output = _LARGEST_LOGIT
    has_outliers = False

    def log_prob(self, output: Array, target: Array) -> Array:
        return -optax.softmax_cross_entropy_with_integer_labels(output, target.astype(jnp.int32))

    def moments(self, output: Array) -> tuple[Array, Array]:
        chance = jax.nn.softmax(output)
        return chance, chance * (1 - chance)

    def is_valid(self, target: Array, classes: int) -> Array:
        return (target >= 0) & (target < classes) & (target % 1 == 0)

    def as_gaussian(
        self, output: Array, target: Array, jacobian: Array
    ) -> tuple[Array, Array, Array]:
        # The singular curvature diag(p) - ppᵀ is Σ p_c (e_c - p)(e_c - p)ᵀ: one row a class.
        chance = jax.nn.softmax(output)
        centred = jacobian - jnp.sum(chance[..., None] * jacobian, axis=-2, keepdims=True)
        chosen = jax.nn.one_hot(target.astype(jnp.int32), output.shape[-1], dtype=output.dtype)
        precision = jnp.maximum(chance, _LEAST_CURVATURE)
        return centred, (chosen - chance) / precision, precision

    def predictive(self, output: Array, covariance: Array) -> tuple[Array, Array, Array]:
        draws = np.random.default_rng(0).standard_normal((256, len(output)))
        draws = np.concatenate([draws, -draws]) / np.sqrt(np.mean(draws**2, axis=0))
        margin = 1e-5 * jnp.max(jnp.diag(covariance)) + 1e-12
        root = jnp.linalg.cholesky(covariance + margin * jnp.eye(len(output), dtype=output.dtype))
        points = output[None] + jnp.asarray(draws, output.dtype) @ root.T
        return self._average(points, jnp.full(len(draws), 1 / len(draws), output.dtype))


def bernoulli() -> Likelihood:
    """Labels 0 and 1, from logits of the same shape."""
    return Bernoulli()


def categorical() -> Likelihood:
    """Integer labels, from logits with one more axis, the last."""
    return Categorical()


def poisson() -> Likelihood:
    """Counts, from log rates of the same shape."""
    return Poisson()
