"""Many runs of a small step in one GPU kernel, with a thread for each run."""
