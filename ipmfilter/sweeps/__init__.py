"""Many runs of one function, over seeds and settings."""
