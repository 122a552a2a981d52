"""A user's own recordings: left and right folders, folders of frames, and video files."""

from __future__ import annotations

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from common import files
from common.errors import UserError
from common.images import is_image
from common.samples import digest
from common.tables import split_named
from common.video import is_video, read_frames

from .camera import CAMERA_FILES, Camera, read_camera
from .frame import Frame, Truth, picture_size, read_depth_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Footage:
    scratch: Path  # videos are unpacked here, because training reads their frames in random order
    camera: str | None = None
    frame_stride: int = 1

    def read_splits(self, root: Path) -> dict[str, list[Frame]]:
        parts = {split_named(p.name): p for p in files.visible(root) if p.is_dir()} if root.is_dir() else {}
        folders = {split: path for split, path in parts.items() if split} or {"train": root}
        return {split: self.read(folder, root) for split, folder in folders.items()}

    def read(self, source: Path, root: Path, right: Path | None = None) -> list[Frame]:
        """Return the frames of a picture, a video, or every sequence in a folder."""
        for path in (source, right):
            if path and not path.exists():
                raise UserError(f"{path}: no such file or folder")
        sequences = _pairs(source, right) if right or not source.is_dir() else _sequences(source)
        depths_in = functools.cache(_depth_files)  # many videos may share a folder
        frames = [frame for left, other in sequences for frame in self._sequence(left, other, root, depths_in)]
        if not frames:
            raise UserError(f"{source}: no pictures or videos in this folder")
        return frames

    def _sequence(
        self, left: Path, right: Path | None, root: Path, depths_in: Callable[[Path], dict[str, Path]]
    ) -> Iterator[Frame]:
        pictures = self._pictures(left)
        if not pictures:
            return
        others = _partners(pictures, self._pictures(right), right) if right else [None] * len(pictures)
        home = left if left.is_dir() and left.name.lower() != "left" else left.parent
        depths, camera, stride = depths_in(home), self._camera(home, root, pictures), self.frame_stride
        sequence = left.relative_to(root) if left != root else Path(left.name if left.is_file() else "")
        gaps = _gaps(pictures)

        def neighbour(index: int, other: int) -> Path | None:
            if not 0 <= other < len(pictures):
                return None
            return next((gaps[i] for i in range(min(index, other), max(index, other)) if i in gaps), pictures[other])

        for index, (picture, other) in enumerate(zip(pictures, others, strict=True)):
            name, where = (sequence if picture == left else sequence / picture.name).as_posix(), str(picture)
            if is_video(left):
                name, where = f"{sequence.with_suffix('').as_posix()}_{picture.name}", f"{left}, frame {index}"
            truth = Truth(depths[picture.stem], read_depth_file) if picture.stem in depths else None
            before, after = neighbour(index, index - stride), neighbour(index, index + stride)
            yield Frame(name, where, picture, camera, other, True, before, after, truth, sequence=sequence.as_posix())

    def _pictures(self, source: Path) -> list[Path]:
        if source.is_dir():
            return sorted((path for path in files.visible(source) if is_image(path)), key=_natural)
        if not is_video(source):
            return [source]
        status = source.stat()
        folder = self.scratch / digest([str(source.resolve()), str((status.st_size, status.st_mtime_ns))])
        if not folder.is_dir():
            log.info(f"unpacking {source} into {folder}")
            with files.atomic(folder) as draft:
                draft.mkdir()
                for number, image in enumerate(read_frames(source)):
                    image.save(draft / f"{number:06d}.jpg", quality=95, subsampling=0)
        return self._pictures(folder)

    def _camera(self, home: Path, root: Path, pictures: list[Path]) -> Camera | None:
        """Return the camera of --camera, or else of the nearest camera file between the sequence and the root."""
        folders = [home, *(folder for folder in home.parents if folder.is_relative_to(root))]
        found = (folder / name for folder in folders for name in CAMERA_FILES if (folder / name).is_file())
        path = Path(self.camera).expanduser() if self.camera else next(found, None)
        if path is None:
            return None
        for picture in pictures:  # a damaged one is reported by the frames' check, which can also skip it
            try:
                size = picture_size(picture)
            except UserError:
                continue
            return read_camera(path, size)
        return None


def _sequences(folder: Path) -> Iterator[tuple[Path, Path | None]]:
    left, right, depth = (_child(folder, name) for name in ("left", "right", "depth"))
    if right and not left:
        raise UserError(f"{right}: there is no `left` beside it")
    yield from _pairs(left, right) if left else [(folder, None)]
    for path in files.visible(folder):
        if path in (left, right, depth) or (path / ".lock").exists():  # a run's own output
            continue
        if path.is_dir():
            yield from _sequences(path)
        elif is_video(path):
            yield path, None


def _pairs(left: Path, right: Path | None) -> Iterator[tuple[Path, Path | None]]:
    """Yield a left and right folder, and the videos and folders of the same name within them."""
    yield left, right
    depth = _child(left, "depth") if left.is_dir() else None
    for path in _listing(left):
        if is_video(path) or (path.is_dir() and path != depth):
            if right and not (right / path.name).exists():
                raise UserError(f"{path}: its right view is missing ({right / path.name})")
            yield from _pairs(path, right and right / path.name)


def _depth_files(home: Path) -> dict[str, Path]:
    return {p.stem: p for p in _listing(_child(home, "depth")) if p.suffix.lower() in (".png", ".npy")}


def _child(folder: Path, name: str) -> Path | None:
    return next((p for p in files.visible(folder) if p.stem.lower() == name and (p.is_dir() or is_video(p))), None)


def _listing(folder: Path | None) -> list[Path]:
    return files.visible(folder) if folder and folder.is_dir() else []


def _partners(lefts: list[Path], rights: list[Path], source: Path) -> list[Path | None]:
    """Pair by name, apart from the words left and right; if no names match, by order."""

    def key(path: Path) -> str:
        return re.sub("left|right", "", path.stem.lower())

    by_name = {key(path): path for path in rights}
    if any(key(path) in by_name for path in lefts):
        return [by_name.get(key(path), source / path.name) for path in lefts]
    if len(lefts) != len(rights):
        raise UserError(f"{source}: its {len(rights)} picture(s) match the {len(lefts)} left ones in no name or count")
    return list(rights)


def _gaps(pictures: list[Path]) -> dict[int, Path]:
    """Where frames are numbered in even steps, map the index before each gap to the file that is missing."""
    matches = [m for path in pictures if (m := re.fullmatch(r"(.*?)(\d+)(\D*)", path.name))]
    steps = [int(after[2]) - int(before[2]) for before, after in pairwise(matches)]
    if len(matches) < len(pictures) or not steps:
        return {}
    usual, count = Counter(steps).most_common(1)[0]
    return {
        index: pictures[index].with_name(f"{match[1]}{int(match[2]) + usual:0{len(match[2])}d}{match[3]}")
        for index, (match, step) in enumerate(zip(matches, steps, strict=False))
        if 2 * count > len(steps) and step > 1.5 * usual > 0
    }


def _natural(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]
