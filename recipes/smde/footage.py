"""A user's own recordings: left and right folders, folders of frames, and video files."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from common import files
from common.errors import UserError
from common.images import is_image
from common.samples import settle_problems
from common.split_names import split_named, splits_of_paths
from common.video import is_video

from . import videos
from .camera import CAMERA_FILES, Camera, read_camera
from .frame import Frame, Truth, picture_size, read_depth_file


@dataclass(frozen=True)
class Footage:
    scratch: (
        Path | None
    )  # videos are unpacked here to be read in any order; without it, they are read in order
    camera: str | None = None
    frame_stride: int = 1
    skip_bad: bool = False
    playback: videos.Playback = field(default_factory=videos.Playback)

    def read_splits(self, root: Path) -> dict[str, list[Frame]]:
        frames = self.read(root, root)
        sequences = list(dict.fromkeys(frame.sequence for frame in frames))
        marked = dict(zip(sequences, _splits_of(sequences, root), strict=True))

        splits: dict[str, list[Frame]] = {}
        for frame in frames:
            splits.setdefault(marked[frame.sequence] or "train", []).append(frame)
        return splits

    def read(self, source: Path, root: Path, right: Path | None = None) -> list[Frame]:
        """Return the frames of a picture, a video, or every sequence in a folder."""
        for path in (source, right):
            if path and not path.exists():
                raise UserError(f"{path}: no such file or folder")
        sequences = _pairs(source, right) if right or not source.is_dir() else _sequences(source)
        depths_in = functools.cache(_depth_files)  # many videos may share a folder

        frames: list[Frame] = []
        damaged: list[UserError] = []
        for left, other in sequences:
            try:
                frames += self._sequence(left, other, root, depths_in)
            except videos.DamagedVideo as error:
                damaged.append(UserError(str(error)))
        settle_problems(damaged, len(frames) + len(damaged), self.skip_bad)
        if not frames:
            raise UserError(f"{source}: no pictures or videos in this folder")
        return frames

    def _sequence(
        self,
        left: Path,
        right: Path | None,
        root: Path,
        depths_in: Callable[[Path], dict[str, Path]],
    ) -> Iterator[Frame]:
        pictures = self._pictures(left)
        if not pictures:
            return
        others = (
            _partners(pictures, self._pictures(right), right) if right else [None] * len(pictures)
        )
        home = left if left.is_dir() and left.name.lower() != "left" else left.parent
        depths = depths_in(home) or _depths_beside_left(home, root)
        camera, stride = self._camera(home, root, pictures), self.frame_stride
        sequence = (
            left.relative_to(root) if left != root else Path(left.name if left.is_file() else "")
        )
        gaps = _gaps(pictures)
        shared = functools.partial(Frame, sequence=sequence.as_posix(), open=self.playback)

        def neighbour(index: int, other: int) -> Path | None:
            if not 0 <= other < len(pictures):
                return None
            return next(
                (gaps[i] for i in range(min(index, other), max(index, other)) if i in gaps),
                pictures[other],
            )

        for index, (picture, other) in enumerate(zip(pictures, others, strict=True)):
            name, where = (
                (sequence if picture == left else sequence / picture.name).as_posix(),
                str(picture),
            )
            if is_video(left):
                name, where = (
                    f"{sequence.with_suffix('').as_posix()}_{picture.name}",
                    f"{left}, frame {index}",
                )
            truth = Truth(depths[picture.stem], read_depth_file) if picture.stem in depths else None
            before, after = neighbour(index, index - stride), neighbour(index, index + stride)
            yield shared(name, where, picture, camera, other, True, before, after, truth)

    def _pictures(self, source: Path) -> list[Path]:
        if source.is_dir():
            return sorted(
                filter(is_image, files.visible(source)), key=lambda path: files.natural(path.name)
            )
        if not is_video(source):
            return [source]
        if self.scratch is None:
            return videos.list_frames(source)
        return self._pictures(videos.unpack(source, self.scratch))

    def _camera(self, home: Path, root: Path, pictures: list[Path]) -> Camera | None:
        """Return the camera of --camera, or else of the nearest camera file between the sequence and the root."""
        folders = [home, *(folder for folder in home.parents if folder.is_relative_to(root))]
        found = (
            folder / name
            for folder in folders
            for name in CAMERA_FILES
            if (folder / name).is_file()
        )
        path = Path(self.camera).expanduser() if self.camera else next(found, None)
        if path is None:
            return None
        if video := videos.video_of(pictures[0]):
            return read_camera(path, videos.describe(video)["size"])
        for (
            picture
        ) in pictures:  # a damaged one is reported by the frames' check, which can also skip it
            try:
                size = picture_size(picture)
            except UserError:
                continue
            return read_camera(path, size)
        return None


def _splits_of(sequences: Sequence[str], root: Path) -> list[str | None]:
    """Return the split that each sequence's folders mark, or else its name, if videos are named train and the like."""
    video_names = {split_named(Path(name).stem) for name in sequences if is_video(Path(name))}
    named_videos = "train" in video_names and not video_names.isdisjoint({"val", "test"})

    paths = []
    for name in sequences:
        if not is_video(Path(name)):
            paths.append(f"{name}/")
        else:
            paths.append(f"{Path(name).with_suffix('')}/" if named_videos else name)
    return splits_of_paths(["a picture" if path == "./" else path for path in paths], root)


def _sequences(folder: Path) -> Iterator[tuple[Path, Path | None]]:
    left, right, depth = (_child(folder, name) for name in ("left", "right", "depth"))
    if right and not left:
        raise UserError(f"{right}: there is no `left` beside it")
    yield from _pairs(left, right) if left else [(folder, None)]
    for path in files.visible(folder):
        if path in (left, right, depth):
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
    return _maps_in(_child(home, "depth"))


def _depths_beside_left(home: Path, root: Path) -> dict[str, Path]:
    """Return the truth of `left/test/`, which is in `depth/test/`."""
    left = next(
        (above for above in home.parents if above.name.lower() == "left" and root in above.parents),
        None,
    )
    if left is None or not any(map(split_named, home.relative_to(left).parts)):
        return {}
    depth = _child(left.parent, "depth")
    return _maps_in(depth and depth / home.relative_to(left))


def _maps_in(folder: Path | None) -> dict[str, Path]:
    return {path.stem: path for path in _listing(folder) if path.suffix.lower() in (".png", ".npy")}


def _child(folder: Path, name: str) -> Path | None:
    return next(
        (
            p
            for p in files.visible(folder)
            if p.stem.lower() == name and (p.is_dir() or is_video(p))
        ),
        None,
    )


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
        raise UserError(
            f"{source}: its {len(rights)} picture(s) match the {len(lefts)} left ones in no name or count"
        )
    return list(rights)


def _gaps(pictures: list[Path]) -> dict[int, Path]:
    """Where frames are numbered in even steps, map the index before each gap to the file that is missing."""
    matches = [m for path in pictures if (m := re.fullmatch(r"(.*?)(\d+)(\D*)", path.name))]
    steps = [int(after[2]) - int(before[2]) for before, after in pairwise(matches)]
    if len(matches) < len(pictures) or not steps:
        return {}
    usual, count = Counter(steps).most_common(1)[0]
    return {
        index: pictures[index].with_name(
            f"{match[1]}{int(match[2]) + usual:0{len(match[2])}d}{match[3]}"
        )
        for index, (match, step) in enumerate(zip(matches, steps, strict=False))
        if 2 * count > len(steps) and step > 1.5 * usual > 0
    }
