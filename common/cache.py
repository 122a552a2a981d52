"""Costly arrays, kept on disk. Any number of processes, threads and runs may share one folder."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import files
from .errors import UserError, first_line
from .samples import digest


def stamp(paths: Iterable[Path]) -> str:
    """Return a version that changes when one of these files is rewritten, added or removed."""
    parts = []
    for path in paths:
        try:
            status = path.stat()
        except FileNotFoundError:
            raise UserError(f"{path}: no such file") from None
        except OSError as error:
            raise UserError(f"{path}: {first_line(error)}") from None
        parts.append(f"{path.name} {status.st_size} {status.st_mtime_ns}")
    return digest(parts)


@dataclass(frozen=True)
class ArrayCache:
    folder: Path | None  # None keeps nothing

    def get(self, key: str, version: str, build: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array stored for `key` and `version`, or else store and return `build()`."""
        found = self.find(key, version)
        return self.put(key, version, build()) if found is None else found

    def find(self, key: str, version: str) -> np.ndarray | None:
        """Return a stored array, or None if it is absent, of another version or cut short.

        It is mapped, so only the parts in use are read. Writing to it leaves the file as it is.
        """
        if self.folder is None:
            return None
        try:
            return np.asarray(files.map_array(_place(self.folder, key, version), "c"))
        except (OSError, ValueError, EOFError):
            return None

    def put(self, key: str, version: str, array: np.ndarray) -> np.ndarray:
        """Store and return `array`, in place of the key's other versions.

        `key` names the source and every setting that the array depends on; `version` is the
        source's `stamp`.
        """
        if self.folder is None:
            return array
        path = _place(self.folder, key, version)
        # Others may be writing the same entry.
        draft = files.partial(path.with_suffix(f".{secrets.token_hex(8)}"))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    np.save(file, array, allow_pickle=False)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            for stale in set(path.parent.glob(f"{digest([key])}-*.npy")) - {path}:
                stale.unlink(missing_ok=True)
        except OSError as error:
            # Not a UserError, which --skip_bad_samples would take for the fault of one sample.
            raise OSError(
                error.errno or 5,
                f"the cache could not be written ({first_line(error)})",
                str(self.folder),
            ) from None
        return array


def _place(folder: Path, key: str, version: str) -> Path:
    name = digest([key])
    return folder / name[:2] / f"{name}-{digest([version])}.npy"
