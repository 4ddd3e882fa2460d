"""Settings shared by the tests and the examples in docstrings."""

import os

import jax
import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU
settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """Most of the suite's time is compilation, and over a third of that is LLVM's optimiser."""
    is_quick = request.node.get_closest_marker("optimised") is None
    is_quick &= jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", is_quick)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()
