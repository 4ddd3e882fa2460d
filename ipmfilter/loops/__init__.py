"""Loops over an optimizer: arrays and streams."""
