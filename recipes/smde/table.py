"""A table with a row for each frame: `image`, and any of `right`, `previous`, `next`, `depth`, `camera`, `sequence`."""

from __future__ import annotations

import functools
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError
from common.samples import digest, refuse
from common.tables import read_records

from .camera import CAMERA_FILES, Camera, read_camera
from .frame import Frame, Truth, picture_size, read_depth_file

_FILES = ("image", "left", "right", "previous", "next", "depth", "camera")


def read_frames(
    source: str, camera: str | None, stride: int, scratch: Path
) -> dict[str, list[Frame]]:
    """Without `previous` and `next`, neighbours are the rows of one `sequence`, or else one folder, in their order."""
    table = Path(source).expanduser()
    folder = table if table.is_dir() else table.parent
    beside = next((folder / name for name in CAMERA_FILES if (folder / name).is_file()), None)
    sequences: dict[tuple[str, str], list[tuple[str, str, dict[str, Path]]]] = defaultdict(list)
    for number, (where, split, cells) in enumerate(read_records(source, _FILES[:2]), 1):
        paths = {name: _file(cells[name], folder, scratch) for name in _FILES if cells.get(name)}
        column = "image" if "image" in paths else "left"
        if column not in paths:
            refuse(UserError(f"{where}: `image` must name a file"))
            continue
        paths["image"] = paths[column]
        name = (
            cells[column].replace("\\", "/") if isinstance(cells[column], str) else f"row_{number}"
        )
        sequences[split or "train", str(cells.get("sequence") or Path(name).parent)].append(
            (where, name, paths)
        )

    splits: dict[str, list[Frame]] = defaultdict(list)
    for (split, sequence), rows in sequences.items():
        listed = any(paths.keys() & {"previous", "next"} for *_, paths in rows)

        @functools.cache
        def camera_of(path: Path, rows: Any = rows) -> Camera | None:
            for (
                *_,
                paths,
            ) in rows:  # a damaged picture is reported by the frames' check, which can also skip it
                if (size := _size(paths["image"])) and paths.get("camera", path) == path:
                    return read_camera(path, size)
            return None

        for index, (where, name, paths) in enumerate(rows):
            near = (
                rows[at][2]["image"] if 0 <= at < len(rows) else None
                for at in (index - stride, index + stride)
            )
            before, after = (paths.get("previous"), paths.get("next")) if listed else near
            lens = paths.get("camera") or (Path(camera).expanduser() if camera else beside)
            truth = Truth(paths["depth"], read_depth_file) if "depth" in paths else None
            views = (
                paths["image"],
                camera_of(lens) if lens else None,
                paths.get("right"),
                True,
                before,
                after,
            )
            splits[split].append(Frame(name, where, *views, truth, sequence=sequence))
    return dict(splits)


def _size(picture: Path) -> tuple[int, int] | None:
    with suppress(UserError):
        return picture_size(picture)
    return None


def _file(cell: Any, folder: Path, scratch: Path) -> Path:
    """Return the path that a cell names. A picture inside the table is written out."""
    if not isinstance(cell, dict) or not cell.get("bytes"):
        name = cell.get("path") if isinstance(cell, dict) else cell
        return files.spelled(folder / str(name).strip().replace("\\", "/"))
    path = scratch / (digest([cell["bytes"]]) + (Path(cell.get("path") or "").suffix or ".png"))
    if not path.is_file():
        with files.atomic(path) as draft:
            draft.write_bytes(cell["bytes"])
    return path
