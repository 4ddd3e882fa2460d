"""The converged answer of a filter's problem, from all its rows at once."""
