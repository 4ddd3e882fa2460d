"""The optax interface, and the named optimizers."""
