"""Answers computed independently, in float64 NumPy."""

import numpy as np


def batch_posterior(x, y, noise_var=1.0, prior_var=1.0, weights=1.0, start=0.0):
    """Mean and covariance of Bayesian linear regression, by QR. An infinite prior is allowed."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    amplitude = np.sqrt(np.broadcast_to(np.divide(weights, noise_var), y.shape))
    prior = np.diag(np.broadcast_to(np.asarray(prior_var, float) ** -0.5, x.shape[1]))
    basis, upper = np.linalg.qr(np.vstack([x * amplitude[:, None], prior]))
    root = np.linalg.inv(upper)
    right = np.concatenate([y * amplitude, prior @ np.broadcast_to(start, x.shape[1])])
    return root @ (basis.T @ right), root @ root.T


def textbook(
    linearise, theta, x, y, noise_var=1.0, prior_var=1.0, forgetting=1.0, threshold=np.inf
):
    """The recursion as the papers print it: mean, covariance, predictions and log evidence."""
    theta = np.array(theta, float)
    cov, predictions, evidence = prior_var * np.eye(len(theta)), [], 0.0
    for row, target in zip(x, y, strict=True):
        cov = (cov + cov.T) / 2 / forgetting
        value, slope = linearise(theta, row)
        predictions.append(value)
        spread = noise_var + slope @ cov @ slope
        if abs(target - value) <= threshold * np.sqrt(spread):
            gain = cov @ slope / spread
            theta, cov = theta + gain * (target - value), cov - np.outer(gain, gain) * spread
            evidence -= (np.log(2 * np.pi * spread) + (target - value) ** 2 / spread) / 2
    return theta, cov, np.array(predictions), evidence


def linear(theta, row):
    return theta @ row, row


def tanh_of_linear(theta, row):
    value = np.tanh(theta @ row)
    return value, (1 - value**2) * row
