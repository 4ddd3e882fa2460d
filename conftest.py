"""Settings shared by the tests and the examples in docstrings."""

import os

os.environ.setdefault("MPLBACKEND", "Agg")
