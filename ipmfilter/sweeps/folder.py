"""A sweep's checkpoint folder: a fingerprint, and one file for each finished chunk."""

from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

Outputs = dict[str, np.ndarray]


class Folder:
    """Only the first process touches the disk, so hosts need no shared file system."""

    def __init__(self, path: str | Path, fingerprint: str):
        self.path, self.in_charge = Path(path), jax.process_index() == 0
        if not _from_first_process(self.in_charge and self._claim(fingerprint)):
            raise ValueError(
                f"{self.path} holds something other than this sweep: the function, its data, the "
                "seeds, the grid or JAX's version differ. Use an empty folder, or delete this one."
            )

    def _claim(self, fingerprint: str) -> bool:
        self.path.mkdir(parents=True, exist_ok=True)
        mark = self.path / f"sweep-{fingerprint}"
        if not any(self.path.iterdir()):
            mark.touch()
        return mark.exists()

    def _chunk(self, variant: int, start: int) -> Path:
        return self.path / f"chunk-{variant}-{start}.npz"

    def save(self, variant: int, start: int, outputs: Outputs) -> None:
        if self.in_charge:
            partial = self.path / "partial.npz"
            np.savez(partial, *outputs.values())
            partial.replace(self._chunk(variant, start))

    def load_into(self, variant: int, outputs: Outputs) -> int:
        """Fills in the runs that are done, and returns their number."""
        done = 0
        while self.in_charge and self._chunk(variant, done).exists():
            with np.load(self._chunk(variant, done)) as saved:
                for array, part in zip(outputs.values(), saved.values(), strict=True):
                    array[done : done + len(part)] = part
            done += len(part)
        done = int(_from_first_process(done))
        if done and jax.process_count() > 1:
            for array in outputs.values():
                array[:done] = multihost_utils.broadcast_one_to_all(array[:done])
        return done


def _from_first_process(value: int) -> int:
    return (
        value if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(np.int32(value))
    )
