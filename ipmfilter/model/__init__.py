"""Parameters, data, Jacobians and likelihoods."""
