"""Reading pickled annotations as plain data. Nothing that a file names is imported or called."""

from __future__ import annotations

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from . import files
from .errors import UserError, first_line

_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C


def read_plain_pickle(path: Path) -> Any:
    """Return the plain values of a `pickle.dump` or `torch.save` file, from Python 2 or 3.

    NumPy's numeric arrays come back as lists, and its scalars as numbers. Any other object is an
    error.
    """
    stream = io.BytesIO(files.read_bytes(path))
    try:
        if stream.getvalue().startswith(b"PK"):
            with zipfile.ZipFile(stream) as archive:
                (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                stream = io.BytesIO(archive.read(member))
        content = _load(stream)
        if isinstance(content, int) and content == _LEGACY_TORCH_MAGIC:
            _version, _system, content = (_load(stream) for _ in range(3))
        return content
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except Exception as error:  # a file cut short fails in many ways
        raise UserError(f"{path}: not a readable pickle ({first_line(error)})") from None


def _load(stream: io.BytesIO) -> Any:
    # The one encoding that keeps Python 2's raw bytes.
    return _PlainUnpickler(stream, encoding="latin-1").load()


class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise UserError(f"holds a NumPy array of {self.dtype}; only numbers are loaded")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(list[Any]):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, raw = state
        self[:] = _from_buffer(raw, dtype, shape or (1,), "F" if fortran else "C")


def _from_buffer(raw: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Any:
    buffer = raw.encode("latin-1") if isinstance(raw, str) else raw
    return np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order).tolist()


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": _Dtype,
            "numpy.ndarray": _Array,
            "numpy._reconstruct": lambda *_: _Array(),
            "numpy._frombuffer": lambda *parts: _from_buffer(*parts),
            "numpy.scalar": lambda dtype, raw: _from_buffer(raw, dtype, (), "C"),
            "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 spells bytes
            "__builtin__.bytes": lambda: b"",
        }
        key = f"{module.partition('.')[0]}.{name}"  # NumPy has moved these between its submodules
        if key not in stand_ins:
            raise UserError(
                f"holds a pickled {module}.{name}; only lists, dicts, text and numbers are loaded"
            )
        return stand_ins[key]
