"""Clips that are stored as numbers, in `.npy` and `.mat` files."""

from __future__ import annotations

import io
import math
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from common import files
from common.errors import UserError, first_line

ARRAY_SUFFIXES = (".npy", ".mat")
_MAT_VARIABLES = {
    "depth": "d_depth",
    "skeleton": "d_skel",
    "inertial": "d_iner",
}  # UTD-MHAD's names
_MOST_IN_MAT = 64_000_000  # numbers; such a file can only be read whole


def open_array(path: Path, modality: str) -> np.ndarray:
    """Return a file's numbers, frames first. Those of a `.npy` stay on the disk until used."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        is_npy = path.suffix.lower() == ".npy"
        array = files.map_array(path) if is_npy else _read_mat(path, modality)
        if array.dtype.kind not in "iuf":
            raise ValueError(f"it holds {array.dtype}")
    except UserError:
        raise
    except Exception as error:  # a file cut short fails in many ways
        raise UserError(f"{path}: not a readable array of numbers ({first_line(error)})") from None
    return array


def array_frames(
    array: np.ndarray, path: Path, modality: str, wanted: Collection[int] | None = None
) -> Iterator[np.ndarray]:
    """Yield each frame, or the `wanted` ones: depth [H, W] as it is, and the others in uint8."""
    is_grey = array.ndim == 3 or array.shape[3:] == (1,)
    if not array.size or not (is_grey or (array.shape[3:] == (3,) and array.dtype == np.uint8)):
        raise UserError(
            f"{path}: expected frames x height x width numbers, or the same x 3 in uint8, "
            f"but found {list(array.shape)} of {array.dtype}"
        )
    shape = array.shape[1:3] if is_grey else array.shape[1:]
    if modality == "depth" or array.dtype == np.uint8:
        yield from (frame.reshape(shape) for frame in _one_by_one(array, path, wanted))
        return

    peak = max(float(_brightness(frame).max()) for frame in _one_by_one(array, path))
    for frame in _one_by_one(array, path, wanted):
        yield np.rint(_brightness(frame) * (255 / (peak or 1))).astype(np.uint8).reshape(shape)


def _brightness(frame: np.ndarray) -> np.ndarray:
    return np.asarray(np.nan_to_num(frame, posinf=0).clip(0))


def _one_by_one(
    array: np.ndarray, path: Path, wanted: Collection[int] | None = None
) -> Iterator[np.ndarray]:
    indices = [index for index in sorted(wanted or range(len(array))) if index < len(array)]
    if not (isinstance(array, np.memmap) and array.flags.c_contiguous):
        yield from (np.asarray(array[index]) for index in indices)
        return
    # Pages that are read through the mapping would stay in the process's memory.
    with path.open("rb") as file:
        for index in indices:
            file.seek(array.offset + index * array[0].nbytes)
            yield np.fromfile(file, array.dtype, array[0].size).reshape(array.shape[1:])


def _read_mat(path: Path, modality: str) -> np.ndarray:
    from scipy.io import loadmat, whosmat

    content = files.read_bytes(path, 8 * _MOST_IN_MAT)
    shapes = {name: shape for name, shape, _ in whosmat(io.BytesIO(content))}
    name = next(iter(shapes)) if len(shapes) == 1 else _MAT_VARIABLES.get(modality, modality)
    if not modality and shapes:  # its sensor is not known yet
        name = max(shapes, key=lambda name: math.prod(shapes[name]))
    if name not in shapes:
        raise ValueError(f"it has no variable `{name}`")
    if math.prod(shapes[name]) > _MOST_IN_MAT:
        raise UserError(
            f"{path}: `{name}` is past the limit of {_MOST_IN_MAT:,} numbers in a .mat; "
            "save it as .npy"
        )
    variable = loadmat(io.BytesIO(content), variable_names=[name])[name]
    if variable.ndim == 2 and modality not in ("rgb", "depth", "ir", "skeleton"):
        return np.asarray(variable.T if len(variable) == 1 else variable)  # a time series
    return np.moveaxis(np.atleast_3d(variable), -1, 0)  # MATLAB drops the last axis of one frame
