"""A table with a row for each clip and a column for each modality."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fsspec.utils import atomic_write

from common import files
from common.errors import UserError
from common.samples import digest
from common.tables import read_records

from .. import demo
from ..benchmarks import NTU_ID
from ..clip import Clip, Collection, Stream
from ..config import MODALITY_WORDS, modality_named
from .names import as_name, classes_of

_UNTAGGED_COLUMNS = "video", "file_name"
_LABEL_COLUMNS = "label", "class", "action"
_NAME_COLUMNS = "id", "clip", "name"
_SUBJECT_COLUMNS = "subject", "performer", "group"


def read_clip_table(source: str, labelled: bool, untagged: str) -> Collection:
    path = Path(source).expanduser()
    folder = path if path.is_dir() else path.parent

    clips: list[Clip] = []
    for where, split, cells in read_records(source, [*MODALITY_WORDS, *_UNTAGGED_COLUMNS]):
        streams = _streams(cells, folder, where, untagged)
        if labelled and cells.keys().isdisjoint(_LABEL_COLUMNS):
            raise UserError(f"{source}: no `label` column among {', '.join(cells)}")
        label = _first_text(cells, _LABEL_COLUMNS) if labelled else None

        name = _first_text(cells, _NAME_COLUMNS)
        if name is None:
            name = _first_path(cells) or f"row_{len(clips) + 1}"
        clips.append(Clip(name, where, streams, label, split, _first_text(cells, _SUBJECT_COLUMNS)))

    if clips and all(NTU_ID.fullmatch(clip.name) and clip.label in demo.CLASSES for clip in clips):
        return Collection(clips, classes_of(clips), "stretch")  # the demo stands in for a benchmark
    return Collection(clips, classes_of(clips))


def _streams(
    cells: Mapping[str, Any], folder: Path, where: str, untagged: str
) -> dict[str, Stream]:
    if untagged in map(modality_named, cells):  # it has a column of its own
        untagged = "rgb"

    streams = {}
    for column, cell in cells.items():
        modality = untagged if column in _UNTAGGED_COLUMNS else modality_named(column)
        if not modality or not cell:
            continue
        if modality in streams:
            raise UserError(f"{where}: two columns give the {modality}")
        streams[modality] = Stream(_file_of(cell, folder, where, column))
    return streams


def _first_text(cells: Mapping[str, Any], columns: Sequence[str]) -> str | None:
    for column in columns:
        if cells.get(column) not in (None, ""):
            return as_name(cells[column])
    return None


def _first_path(cells: Mapping[str, Any]) -> str | None:
    for column, cell in cells.items():
        is_stream = modality_named(column) or column in _UNTAGGED_COLUMNS
        if is_stream and cell and isinstance(cell, str):
            return cell
    return None


def _file_of(cell: Any, folder: Path, where: str, column: str) -> Path:
    """Return the path that a cell names. A video or array in the table itself is written out."""
    if isinstance(cell, dict) and not cell.get("bytes"):
        cell = cell.get("path")
    if isinstance(cell, str):
        return files.spelled(folder / Path(cell.strip().replace("\\", "/")).expanduser())
    if isinstance(cell, dict):
        return _written_out(cell["bytes"], Path(cell.get("path") or "").suffix or ".mp4")

    buffer = io.BytesIO()
    try:
        np.save(buffer, np.array(cell, np.float32))
    except (TypeError, ValueError, OverflowError):
        raise UserError(
            f"{where}: `{column}` must name a file, or hold a video or an array"
        ) from None
    return _written_out(buffer.getvalue(), ".npy")


def _written_out(content: bytes, suffix: str) -> Path:
    """Return a file of this content in the cache of `datasets`, for the decoders.

    Processes that write it at once replace each other's copy, with the same bytes. That moves the
    file's times, but fingerprints and the frame cache go by content.
    """
    import datasets

    path = Path(datasets.config.HF_DATASETS_CACHE, "clips", digest([content]) + suffix)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(str(path)) as file:
            file.write(content)
            # The file starts private, but users may share this cache.
            os.fchmod(file.fileno(), path.parent.stat().st_mode & 0o666)
    return path
