"""Incremental proximal methods and Kalman filters as optax optimizers."""

from ipmfilter.covariance.blocks import block_diagonal
from ipmfilter.covariance.diagonal import diagonal
from ipmfilter.covariance.full import full
from ipmfilter.covariance.low_rank import low_rank
from ipmfilter.epochs import next_epoch
from ipmfilter.gradients import gradient_filter
from ipmfilter.likelihoods import Likelihood, bernoulli, categorical, poisson
from ipmfilter.linearise import Batch
from ipmfilter.loops.fitting import fit, fit_stream
from ipmfilter.optimizers import ekf, ipm, kalman
from ipmfilter.readout import posterior
from ipmfilter.stochastic_gradient import sgd
from ipmfilter.sweeps.run import sweep

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Likelihood",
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
    "next_epoch",
    "poisson",
    "posterior",
    "sgd",
    "sweep",
]
