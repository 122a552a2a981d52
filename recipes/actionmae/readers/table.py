"""A table with a row for each clip and a column for each modality."""

from __future__ import annotations

import dataclasses
import io
import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from fsspec.utils import atomic_write

from common import files
from common.delimited import to_number
from common.errors import UserError
from common.samples import digest, refuse
from common.tables import read_records, without_splits
from common.video import is_video

from .. import demo
from ..arrays import ARRAY_SUFFIXES
from ..benchmarks import NTU_ID
from ..clip import Clip, Collection, Span, Stream
from ..formats import SIGNAL_SUFFIXES
from ..sensors import MODALITY_WORDS, in_order, modality_named
from ..spans import files_key
from .names import as_name, classes_of
from .wanted import Wanted

log = logging.getLogger(__name__)

_UNTAGGED_COLUMNS = "video", "file_name"
_VAGUE_COLUMNS = "path", "file", "filename", "file_path"  # untagged too, if they name files
_LABEL_COLUMNS = "label", "class", "action"
_NAME_COLUMNS = "id", "clip", "name"
_SUBJECT_COLUMNS = "subject", "performer", "group"
_SPAN_COLUMNS = ("start", "end"), ("start_time", "end_time"), ("start_frame", "end_frame")
_OTHER_COLUMNS = (*_LABEL_COLUMNS, *_NAME_COLUMNS, *_SUBJECT_COLUMNS, *sum(_SPAN_COLUMNS, ()))


def read_clip_table(source: str, labelled: bool, wanted: Wanted) -> Collection:
    path = Path(source).expanduser()
    folder = path if path.is_dir() else path.parent
    known = [*MODALITY_WORDS, *_UNTAGGED_COLUMNS, *wanted.own_names]
    if path.is_file():
        known += _columns_of_files(source, folder, known)

    clips: list[Clip] = []
    unused: dict[str, None] = {}
    for where, split, cells in read_records(source, known):
        if labelled and cells.keys().isdisjoint(_LABEL_COLUMNS):
            raise UserError(f"{source}: no `label` column among {', '.join(cells)}")
        unused |= {column: None for column in cells if column not in (*known, *_OTHER_COLUMNS)}
        of_sensors = {column: cell for column, cell in cells.items() if column in known}
        try:
            streams, span = _streams(of_sensors, folder, where, wanted), _span(cells, where)
        except UserError as error:
            refuse(error)
            continue

        name = _first_text(cells, _NAME_COLUMNS)
        if name is None:
            paths = (cell for cell in of_sensors.values() if cell and isinstance(cell, str))
            name = next(paths, f"row_{len(clips) + 1}")
            name += f", {span.start:g} to {span.end:g}" if span else ""
        label = _first_text(cells, _LABEL_COLUMNS) if labelled else None
        subject = _first_text(cells, _SUBJECT_COLUMNS)
        clips.append(Clip(name, where, streams, label, split, subject, span=span))

    if unused:
        log.warning(f"{path.name}: the column(s) {', '.join(unused)} name no sensor's files")
    if clips and all(NTU_ID.fullmatch(clip.name) and clip.label in demo.CLASSES for clip in clips):
        return Collection(clips, classes_of(clips), "stretch")  # the demo stands in for a benchmark
    return Collection(_by_recording(clips), classes_of(clips))


def _columns_of_files(source: str, folder: Path, known: Sequence[str]) -> list[str]:
    """Return the further columns that are sensors: those with a cell that names a sensor's file."""
    found: list[str] = []
    with suppress(UserError), without_splits():  # the second reading says what is wrong
        for _, _, cells in read_records(source, [*known, *_LABEL_COLUMNS]):
            for column, cell in cells.items():
                if column not in (*known, *found, *_OTHER_COLUMNS) and _names_a_file(cell, folder):
                    found.append(column)
    return found


def _names_a_file(cell: Any, folder: Path) -> bool:
    if not isinstance(cell, str):
        return False
    path = _path_of(cell, folder)
    if is_video(path) or path.suffix.lower() in (*ARRAY_SUFFIXES, *SIGNAL_SUFFIXES):
        return os.path.isfile(path)  # noqa: PTH113 (a cell may be too long for a name)
    return "/" in cell.replace("\\", "/").strip("/") and os.path.isdir(path)  # noqa: PTH112


def _streams(
    cells: Mapping[str, Any], folder: Path, where: str, wanted: Wanted
) -> dict[str, Stream]:
    untagged = (*_UNTAGGED_COLUMNS, *_VAGUE_COLUMNS)
    named = {
        column: modality_named(column) or in_order([column])[0]
        for column in cells
        if column not in untagged or column in wanted.own_names
    }

    streams = {}
    for column, cell in cells.items():
        if not cell:
            continue
        path = _file_of(cell, folder, where, column)
        modality = named.get(column) or wanted.sensor_for(path, named.values()) or "rgb"
        if modality in streams:
            raise UserError(f"{where}: two columns give the {modality}")
        streams[modality] = Stream(path)
    return streams


def _span(cells: Mapping[str, Any], where: str) -> Span | None:
    """An empty start or end is the recording's own."""
    for columns in _SPAN_COLUMNS:
        start, end = (_first_text(cells, [column]) for column in columns)
        if start or end:
            span = Span(
                _moment(start, f"{where}, column {columns[0]}") if start else 0.0,
                _moment(end, f"{where}, column {columns[1]}") if end else math.inf,
                in_seconds="frame" not in columns[0],
            )
            if not 0 <= span.start < span.end:
                raise UserError(
                    f"{where}: expected 0 <= {columns[0]} < {columns[1]}, "
                    f"but found {span.start:g} and {span.end:g}"
                )
            return span
    return None


def _moment(text: str, where: str) -> float:
    """Return a number, or the seconds of a time such as 1:02.5."""
    total = 0.0
    for part in text.split(":"):
        total = 60 * total + to_number(part, where)
    return total


def _by_recording(clips: list[Clip]) -> list[Clip]:
    """Clips of one recording are alike, so they are held out together if there are others."""
    if len({files_key(clip) for clip in clips}) < 2:
        return clips

    def recording(clip: Clip) -> str | None:
        paths = [stream.path for stream in clip.streams.values()]
        return "/".join(min(paths).parts[-shown:]) if clip.span and paths else None

    # Enough of a path to tell the recordings apart, but not where the data happens to lie
    every = {stream.path for clip in clips for stream in clip.streams.values()}
    shown = 1
    while len({path.parts[-shown:] for path in every}) < len(every):
        shown += 1
    return [dataclasses.replace(clip, recording=recording(clip)) for clip in clips]


def _first_text(cells: Mapping[str, Any], columns: Sequence[str]) -> str | None:
    for column in columns:
        if cells.get(column) not in (None, ""):
            return as_name(cells[column])
    return None


def _path_of(cell: str, folder: Path) -> Path:
    return folder / os.path.expanduser(cell.strip().replace("\\", "/"))  # noqa: PTH111


def _file_of(cell: Any, folder: Path, where: str, column: str) -> Path:
    """Return the path that a cell names. A video or array in the table itself is written out."""
    if isinstance(cell, dict) and not cell.get("bytes"):
        cell = cell.get("path")
    if isinstance(cell, str):
        return files.spelled(_path_of(cell, folder))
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
