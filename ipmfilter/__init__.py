"""Incremental proximal methods and Kalman filters as optax optimizers."""

from ipmfilter.covariance.blocks import block_diagonal
from ipmfilter.covariance.diagonal import diagonal
from ipmfilter.covariance.full import full
from ipmfilter.covariance.low_rank import low_rank
from ipmfilter.loops.fitting import fit, fit_stream
from ipmfilter.loops.solving import solve
from ipmfilter.migration import migrate
from ipmfilter.model.likelihoods import Likelihood, bernoulli, categorical, poisson
from ipmfilter.model.linearise import Batch
from ipmfilter.optimizers.filters import ekf, ipm, kalman
from ipmfilter.optimizers.gradients import gradient_filter
from ipmfilter.optimizers.stochastic_gradient import sgd
from ipmfilter.parts.epochs import next_epoch
from ipmfilter.readout import posterior
from ipmfilter.status import Status
from ipmfilter.sweeps.run import sweep

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Likelihood",
    "Status",
    "bernoulli",
    "block_diagonal",
    "categorical",
    "diagonal",
    "ekf",
    "fit",
    "fit_stream",
    "full",
    "gradient_filter",
    "ipm",
    "kalman",
    "low_rank",
    "migrate",
    "next_epoch",
    "poisson",
    "posterior",
    "sgd",
    "solve",
    "sweep",
]
