"""A table with a row for each frame.

It has `image`, and any of `right`, `previous`, `next`, `depth`, `camera` and `sequence`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common import files
from common.errors import UserError
from common.samples import digest, refuse
from common.tables import read_records, warn_of_lookalikes

from .camera import CAMERA_FILES, Camera, read_camera, stated_depth_scale, states_only_depth_scale
from .frame import Frame, picture_size
from .truth import own_truth

_FILES = ("image", "left", "right", "previous", "next", "depth", "camera")


class _Entry(NamedTuple):
    where: str
    name: str
    paths: dict[str, Path]  # by column


def read_frames(
    source: str, camera: str | None, stride: int, scratch: Path, raw: bool = True
) -> dict[str, list[Frame]]:
    """Return the frames by split. A sequence is the rows of one `sequence`, or else one folder."""
    table = Path(source).expanduser()
    folder = table if table.is_dir() else table.parent
    beside = next((folder / name for name in CAMERA_FILES if (folder / name).is_file()), None)
    default_camera = Path(camera).expanduser() if camera else beside

    sequences: dict[tuple[str, str], list[_Entry]] = defaultdict(list)
    for number, (where, split, cells) in enumerate(read_records(source, _FILES[:2]), 1):
        if number == 1:
            warn_of_lookalikes(cells, [*_FILES[2:], "sequence"], source)
        paths = {name: _file(cells[name], folder, scratch) for name in _FILES if cells.get(name)}
        column = "image" if "image" in paths else "left"
        if column not in paths:
            refuse(UserError(f"{where}: `image` must name a file"))
            continue
        paths["image"] = paths[column]

        cell = cells[column]
        name = cell.replace("\\", "/") if isinstance(cell, str) else f"row_{number}"
        sequence = files.composed(str(cells.get("sequence") or Path(name).parent))
        sequences[split or "train", sequence].append(_Entry(where, name, paths))

    splits: dict[str, list[Frame]] = defaultdict(list)
    for (split, sequence), entries in sequences.items():
        splits[split] += _frames(entries, sequence, default_camera, stride, raw)
    return dict(splits)


def _frames(
    entries: list[_Entry], sequence: str, default_camera: Path | None, stride: int, raw: bool
) -> list[Frame]:
    """Without `previous` and `next`, a frame's neighbours are the rows `stride` away."""
    names_neighbours = any(entry.paths.keys() & {"previous", "next"} for entry in entries)

    def neighbour(column: str, index: int, offset: int) -> Path | None:
        if names_neighbours:
            return entries[index].paths.get(column)
        if 0 <= index + offset < len(entries):
            return entries[index + offset].paths["image"]
        return None

    @functools.cache
    def camera_of(path: Path) -> Camera | None:
        if states_only_depth_scale(path):
            return None
        for entry in entries:
            if entry.paths.get("camera", path) != path:
                continue
            size = _size(entry.paths["image"])
            if size:  # the frames' check reports a damaged image, and can also skip it
                return read_camera(path, size, raw)
        return None

    scale_in = functools.cache(stated_depth_scale)
    frames = []
    for index, (where, name, paths) in enumerate(entries):
        camera_file = paths.get("camera") or default_camera
        frame = Frame(
            name=name,
            where=where,
            image=paths["image"],
            camera=camera_of(camera_file) if camera_file else None,
            other=paths.get("right"),
            previous=neighbour("previous", index, -stride),
            next=neighbour("next", index, stride),
            truth=own_truth(paths["depth"], scale_in(camera_file)) if "depth" in paths else None,
            sequence=sequence,
        )
        frames.append(frame)
    return frames


def _size(picture: Path) -> tuple[int, int] | None:
    with suppress(UserError):
        return picture_size(picture)
    return None


def _file(cell: Any, folder: Path, scratch: Path) -> Path:
    """Return the path that a cell names. An image inside the table is written out."""
    if not isinstance(cell, dict) or not cell.get("bytes"):
        name = cell.get("path") if isinstance(cell, dict) else cell
        return files.spelled(folder / str(name).strip().replace("\\", "/"))
    path = scratch / (digest([cell["bytes"]]) + (Path(cell.get("path") or "").suffix or ".png"))
    if not path.is_file():
        with files.atomic(path) as draft:
            draft.write_bytes(cell["bytes"])
    return path
