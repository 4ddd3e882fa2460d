"""The papers' experiments, a demonstration on real data, and the command line."""
