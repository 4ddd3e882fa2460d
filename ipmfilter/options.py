"""The options of a filter, checked once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipmfilter.checks import require, require_count
from ipmfilter.control import MaybeNone, is_traced
from ipmfilter.covariance.form import Covariance
from ipmfilter.fingerprint import fingerprint
from ipmfilter.frames import as_array, unshared
from ipmfilter.model.layout import PyTree
from ipmfilter.model.likelihoods import Gaussian, Likelihood, Packed, likelihood_key, pack

_NUMBERS = "noise_var prior_var prior_cov forgetting process_var outlier_threshold packed"
_STRUCTURE = """name needs_affine default_iterations schedule iterations covariance penalty jacobian
trainable fading_rows drifts computes"""

# Forgetting may widen V this much between two checks for wind-up.
_LARGEST_GROWTH = 100.0


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=_NUMBERS.split(), meta_fields=_STRUCTURE.split()
)
@dataclasses.dataclass(frozen=True)
class Options:
    """A pytree whose leaves are the numeric settings, so that new values compile nothing."""

    name: str  # for messages only
    needs_affine: bool
    default_iterations: int
    noise_var: Any
    schedule: Callable[[Any], Any] | None
    prior_var: PyTree
    prior_cov: Any
    forgetting: Any
    process_var: PyTree
    outlier_threshold: Any
    packed: Packed
    iterations: int | None
    covariance: Covariance | MaybeNone  # None keeps V fixed
    penalty: Callable[[PyTree], Any] | MaybeNone
    jacobian: str
    trainable: tuple[tuple[Any, ...], Any]  # flattened, to be hashable
    fading_rows: int  # the most rows between two checks for wind-up
    drifts: bool  # False where `process_var` is known to be zero
    computes: Hashable = None  # see `keyed`

    @property
    def likelihood(self) -> Likelihood:
        return self.packed.unpack()

    @property
    def is_gaussian(self) -> bool:
        return isinstance(self.likelihood, Gaussian)

    @property
    def learns_noise(self) -> bool:
        return self.is_gaussian and self.noise_var is None and self.schedule is None

    @property
    def is_static(self) -> bool:
        """Whether θ is taken to stay the same over the rows."""
        return self.forgetting is None and not self.drifts

    @property
    def has_prior(self) -> bool:
        return self.prior_var is not None or self.prior_cov is not None

    def keyed(self, params: PyTree, outputs: tuple[int, ...]) -> "Options":
        """With the user's functions known by what they compute. `outputs` is as in `Rows`."""
        step = jax.ShapeDtypeStruct((), jnp.int32)
        keys = {
            name: fingerprint(function, example).keying(function)
            for name, example in (("penalty", params), ("schedule", step))
            if (function := getattr(self, name)) is not None
        }
        computes = tuple(keys.values()), likelihood_key(self.packed, outputs)
        return dataclasses.replace(self, **keys, computes=computes)  # type: ignore[arg-type]

    def noise_at(self, step: Any) -> jax.Array:
        return jnp.asarray(self.noise_var if self.schedule is None else self.schedule(step))


def checked_options(
    name: str,
    *,
    covariance: Covariance | None,
    needs_affine: bool = False,
    default_iterations: int = 1,
    noise_var: Any = None,
    prior_var: PyTree = None,
    prior_cov: Any = None,
    forgetting: Any = None,
    process_var: PyTree = None,
    outlier_threshold: Any = None,
    likelihood: Likelihood | None = None,
    iterations: int | None = None,
    penalty: Callable[[PyTree], Any] | None = None,
    trainable: PyTree = None,
    jacobian: str = "auto",
) -> Options:
    schedule = None
    if callable(noise_var):
        schedule, noise_var = noise_var, None
        require("noise_var", schedule(0), lambda v: v > 0, "a schedule of positive variances")
    elif noise_var is not None:
        noise_var = _as_floats("noise_var", noise_var)
    require("noise_var", noise_var, lambda v: v > 0, "a positive variance")
    require("prior_var", prior_var, lambda v: v >= 0, "finite and not negative (or left out)")
    require("process_var", process_var, lambda v: v >= 0, "a variance, not negative")
    require("forgetting", forgetting, lambda v: (v > 0) & (v <= 1), "in (0, 1], such as 0.999")
    require("outlier_threshold", outlier_threshold, lambda v: v > 0, "positive, such as 4")
    for label, value in ("forgetting", forgetting), ("outlier_threshold", outlier_threshold):
        if np.ndim(value):
            raise ValueError(f"`{label}` must be one number; got shape {np.shape(value)}.")
    if getattr(forgetting, "dtype", None) in (jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"`forgetting` came as {forgetting.dtype}, which cannot hold a number such as 0.999. "
            "With optax.inject_hyperparams, add hyperparam_dtype=jnp.float32."
        )
    if prior_cov is not None:
        prior_cov = _checked_prior_cov(prior_cov, prior_var)

    likelihood = Gaussian() if likelihood is None else likelihood
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"`likelihood` must be bernoulli(), categorical(), poisson() or an instance of your "
            f"own Likelihood, with the parentheses; got {likelihood!r}."
        )
    if not isinstance(likelihood, Gaussian) and (noise_var is not None or schedule is not None):
        raise ValueError("`noise_var` is for the Gaussian likelihood only. Leave it out.")
    if not likelihood.has_outliers and outlier_threshold is not None:
        raise ValueError("A label of a rare class is no outlier. Leave out `outlier_threshold`.")
    if penalty is not None and not callable(penalty):
        raise TypeError(
            f"`penalty` must be a function of the parameters; got {penalty!r}. With "
            "optax.inject_hyperparams, add static_args=('penalty',)."
        )
    if jacobian not in ("auto", "forward", "reverse"):
        raise ValueError(f"`jacobian` must be 'auto', 'forward' or 'reverse'; got {jacobian!r}.")

    flags, structure = jax.tree.flatten(True if trainable is None else trainable)
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(
            f"`trainable` must hold one Python bool a leaf or subtree; got {trainable!r}."
        )

    fading_rows = 2**20
    if is_traced(forgetting):
        fading_rows = 16
    elif forgetting is not None and float(forgetting) < 1:
        rows = math.log(_LARGEST_GROWTH) / -math.log(float(forgetting))
        fading_rows = 2 ** int(math.log2(min(max(rows, 1), 1024)))
    drifts = is_traced(process_var) or any(map(np.any, jax.tree.leaves(process_var)))

    return Options(
        name=name,
        needs_affine=needs_affine,
        default_iterations=default_iterations,
        noise_var=noise_var,
        schedule=schedule,
        prior_var=unshared(prior_var),
        prior_cov=prior_cov,
        forgetting=forgetting,
        process_var=unshared(process_var),
        outlier_threshold=outlier_threshold,
        packed=pack(likelihood),
        iterations=None if iterations is None else require_count("iterations", iterations),
        covariance=covariance,
        penalty=penalty,
        jacobian=jacobian,
        trainable=(tuple(flags), structure),
        fading_rows=fading_rows,
        drifts=drifts,
    )


def _as_floats(name: str, value: Any) -> Any:
    array = as_array(name, value)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def _checked_prior_cov(prior_cov: Any, prior_var: PyTree) -> Any:
    if prior_var is not None:
        raise ValueError("Pass `prior_var` or `prior_cov`, not both.")
    matrix = _as_floats("prior_cov", prior_cov)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"`prior_cov` must be a square matrix; got shape {matrix.shape}. "
            "For variances alone use `prior_var`."
        )
    if not is_traced(matrix):
        values = np.asarray(matrix, float)
        scale = np.sqrt(np.abs(np.outer(np.diag(values), np.diag(values))))
        symmetric = np.all(np.abs(values - values.T) <= 1e-4 * scale) and np.all(scale > 0)
        if not symmetric or np.linalg.eigvalsh(values / scale)[0] <= 0:
            raise ValueError(
                "`prior_cov` must be finite, symmetric and positive definite. "
                "To hold parameters fixed use `trainable`."
            )
    return matrix
