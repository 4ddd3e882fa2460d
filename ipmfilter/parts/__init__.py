"""The parts of the step. Each owns a field of the state."""
