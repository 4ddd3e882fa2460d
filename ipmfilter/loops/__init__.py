"""Loops over an optimizer: arrays, streams and sweeps."""
