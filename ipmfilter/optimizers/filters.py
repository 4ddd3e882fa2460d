"""The named filters: presets over one step."""

from collections.abc import Callable
from typing import Any, Literal

import optax

from ipmfilter.covariance.form import Covariance, checked_covariance
from ipmfilter.covariance.full import full
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Gaussian, Likelihood
from ipmfilter.optimizers.adapter import as_transformation
from ipmfilter.options import checked_options

JacobianMode = Literal["auto", "forward", "reverse"]


def ipm(
    *,
    noise_var: Any = None,
    prior_var: PyTree = None,
    prior_cov: Any = None,
    iterations: int | None = None,
    outlier_threshold: Any = None,
    likelihood: Likelihood | None = None,
    trainable: PyTree = None,
    jacobian: JacobianMode = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The incremental proximal method: a filter whose V does not learn.

        θ ← argmin (y - g(u))² / λ + (u - θ)ᵀ V₀⁻¹ (u - θ)

    A linear model takes one exact step. Otherwise a solver that never raises this cost runs
    until a step promises less than the cost's rounding error. With another likelihood this is
    implicit SGD with step size `prior_var`.

    Args:
        noise_var: λ; 1 by default. A number, one an output, or a schedule.
        prior_var: the metric V₀; 1 by default. A number or a pytree prefix.
        prior_cov: a dense metric instead.
        iterations: the most inner steps; 100 by default. 1 takes the linearised step.
        outlier_threshold: as in `ekf`.
        likelihood: as in `ekf`.
        trainable: as in `ekf`.
        jacobian: as in `ekf`.

    Example:
        >>> import ipmfilter, jax.numpy as jnp
        >>> x, y = [[1, 0], [0, 1], [1, 1]], [1, 2, 3]
        >>> ipmfilter.fit(ipmfilter.ipm(), jnp.dot, jnp.zeros(2), x, y).params
        Array([1. , 1.5], dtype=float32)

    References:
        Akyildiz, Elvira, Fernandez-Bes and Miguez, On the Relationship between Online
        Optimizers and Recursive Filters, 2016.
    """
    gaussian = likelihood is None or isinstance(likelihood, Gaussian)
    options = checked_options(
        "ipm",
        default_iterations=100,
        covariance=None,
        noise_var=1.0 if noise_var is None and gaussian else noise_var,
        prior_var=1.0 if prior_var is None and prior_cov is None else prior_var,
        prior_cov=prior_cov,
        iterations=iterations,
        outlier_threshold=outlier_threshold,
        likelihood=likelihood,
        trainable=trainable,
        jacobian=jacobian,
    )
    return as_transformation(options)


def kalman(
    *,
    noise_var: Any = None,
    prior_var: PyTree = None,
    prior_cov: Any = None,
    forgetting: Any = None,
    process_var: PyTree = None,
    outlier_threshold: Any = None,
    covariance: Covariance | None = None,
    trainable: PyTree = None,
    penalty: Callable[[PyTree], Any] | None = None,
    jacobian: JacobianMode = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The Kalman filter, for models that are affine in their parameters.

        θ += V x e / (λ + xᵀVx)        V -= V x xᵀ V / (λ + xᵀVx)

    It is exact at any batch size. With no arguments it gives ordinary least squares and its
    standard errors, in any units, from an exact diffuse start. The options are those of `ekf`.

    Example:
        >>> import ipmfilter, jax.numpy as jnp
        >>> x, y = [[1, 0], [0, 1], [1, 1]], [1, 2, 3]
        >>> opt = ipmfilter.kalman(noise_var=1.0, prior_var=1.0)
        >>> print(ipmfilter.fit(opt, jnp.dot, jnp.zeros(2), x, y).params.round(3))
        [0.875... 1.375...]
    """
    options = checked_options(
        "kalman",
        needs_affine=True,
        covariance=checked_covariance(covariance, full()),
        noise_var=noise_var,
        prior_var=prior_var,
        prior_cov=prior_cov,
        forgetting=forgetting,
        process_var=process_var,
        outlier_threshold=outlier_threshold,
        penalty=penalty,
        trainable=trainable,
        jacobian=jacobian,
    )
    return as_transformation(options)


def ekf(
    *,
    noise_var: Any = None,
    prior_var: PyTree = None,
    prior_cov: Any = None,
    iterations: int | None = None,
    forgetting: Any = None,
    process_var: PyTree = None,
    outlier_threshold: Any = None,
    likelihood: Likelihood | None = None,
    covariance: Covariance | None = None,
    trainable: PyTree = None,
    penalty: Callable[[PyTree], Any] | None = None,
    jacobian: JacobianMode = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The extended Kalman filter, for any differentiable model g, with h = ∇g(θ).

        θ += V h e / (λ + hᵀVh)        V -= V h hᵀ V / (λ + hᵀVh)

    Args:
        noise_var: λ. A number, one an output, or a schedule of the update count.
            Left out, it is learned: for each output, or as one number past 32 outputs.
        prior_var: V₀ around the starting parameters, as a number or a pytree prefix.
            Left out, an affine model has no prior, and any other a default scaled from the data.
        prior_cov: a dense V₀ instead, over the trainable parameters in `ravel_pytree` order.
        iterations: the most inner steps. Above 1 the model is relinearised, and the
            observation still counts once. By default there is one step; with another
            likelihood, a row that it would overshoot is expanded at its own mode. From 10 up,
            a first batch with more targets than parameters gets the answer of `solve`.
        forgetting: the weight in (0, 1] that is left after each row of age.
        process_var: random-walk variance added before each row, as a number or a pytree
            prefix. With the full covariance it costs O(d³) a row.
        outlier_threshold: an observation this many predictive standard deviations off is
            left out, and counted in `state.outliers`. Not for class labels.
        likelihood: Gaussian by default; or `bernoulli()`, `categorical()`, `poisson()`.
        covariance: `full()` by default; or `block_diagonal()`, `low_rank(rank)`, `diagonal()`.
        trainable: a pytree prefix of booleans. Frozen leaves take no room in V.
        penalty: a smooth function of the parameters, added once to the negative log
            likelihood of all rows.
        jacobian: "forward" or "reverse" mode. "auto" takes forward when there are more
            outputs than parameters.

    Example:
        >>> import ipmfilter, jax.numpy as jnp
        >>> t = jnp.linspace(0, 4, 50)
        >>> decay = lambda p, t: p[0] * jnp.exp(-p[1] * t)
        >>> opt = ipmfilter.ekf(iterations=100)
        >>> y = 300 * jnp.exp(-0.7 * t)
        >>> p = ipmfilter.fit(opt, decay, jnp.ones(2), t, y, batch_size=50).params
        >>> print(f"{p[0]:.1f} {p[1]:.3f}")
        300.0 0.700
    """
    options = checked_options(
        "ekf",
        covariance=checked_covariance(covariance, full()),
        noise_var=noise_var,
        prior_var=prior_var,
        prior_cov=prior_cov,
        iterations=iterations,
        forgetting=forgetting,
        process_var=process_var,
        outlier_threshold=outlier_threshold,
        likelihood=likelihood,
        penalty=penalty,
        trainable=trainable,
        jacobian=jacobian,
    )
    return as_transformation(options)
