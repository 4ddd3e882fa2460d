"""Which kind of device a program is shaped for. It selects kernels, and never the answer."""

import jax

#: `with shaped_for("gpu"):` traces a GPU's kernels on any machine. `jit` keys its cache on it.
shaped_for = jax.make_user_context(None)


def platform() -> str:
    chosen = shaped_for.value or jax.config.jax_default_device or jax.default_backend()
    name = chosen if isinstance(chosen, str) else chosen.platform
    return "gpu" if name in ("cuda", "rocm") else name


def is_cpu() -> bool:
    """Elsewhere a turn of a loop or a branch costs microseconds, and arithmetic almost nothing."""
    return platform() == "cpu"


def runs_mosaic_gpu() -> bool:
    """Pallas's GPU compiler needs an NVIDIA card of compute capability 9 or more."""
    if platform() != "gpu":
        return False
    if jax.default_backend() == "cpu":
        return True
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).split(".")[0]
    return major.isdigit() and int(major) >= 9
