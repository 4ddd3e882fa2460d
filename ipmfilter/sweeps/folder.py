"""A sweep's checkpoint folder: a fingerprint, and one file for each finished chunk."""

import os
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

Outputs = dict[str, np.ndarray]


class Folder:
    """Only the first process touches the disk, so hosts need no shared file system."""

    def __init__(self, path: str | Path, fingerprint: str):
        self.path, self.fingerprint = Path(path), fingerprint
        if not self._in_first_process(self._claim):
            raise ValueError(
                f"{self.path} holds something other than this sweep: the function, its data, the "
                "seeds, the grid or JAX's version differ. Use an empty folder, or delete this one."
            )

    def _in_first_process(self, action: Callable[[], int]) -> int:
        """Every process gets its result, or an error, so that none is left waiting."""
        if jax.process_count() == 1:
            return action()
        result = -1
        try:
            result = action() if jax.process_index() == 0 else 0
        finally:
            result = int(multihost_utils.broadcast_one_to_all(np.int32(result)))
        if result < 0:
            raise OSError(f"The first process could not use {self.path}. See its error.")
        return result

    def _claim(self) -> bool:
        self.path.mkdir(parents=True, exist_ok=True)
        mark = self.path / f"sweep-{self.fingerprint}"
        if not any(self.path.iterdir()):
            mark.touch()
        return mark.exists()

    def _chunk(self, variant: int, start: int) -> Path:
        """Two sweeps may claim an empty folder at once, so the name tells whose chunk it is."""
        return self.path / f"chunk-{self.fingerprint[:16]}-{variant}-{start}.npz"

    def save(self, variant: int, start: int, outputs: Outputs) -> None:
        def write() -> bool:
            partial = self.path / f"partial-{uuid.uuid4().hex}"
            try:
                with partial.open("xb") as file:
                    np.savez(file, *outputs.values())
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self._chunk(variant, start))
            finally:
                partial.unlink(missing_ok=True)
            return True

        self._in_first_process(write)

    def _read(self, variant: int, start: int) -> list[np.ndarray]:
        """Nothing if the chunk is missing, cut short, or fails its checksum."""
        try:
            with self._chunk(variant, start).open("rb") as file, np.load(file) as saved:
                return list(saved.values())
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return []

    def load_into(self, variant: int, outputs: Outputs) -> int:
        """Fills in the runs that are done, and returns their number."""

        def load() -> int:
            done = 0
            while len(parts := self._read(variant, done)) == len(outputs):
                for array, part in zip(outputs.values(), parts, strict=True):
                    array[done : done + len(part)] = part
                done += len(part)
            return done

        done = self._in_first_process(load)
        if done and jax.process_count() > 1:
            for array in outputs.values():
                array[:done] = multihost_utils.broadcast_one_to_all(array[:done])
        return done
