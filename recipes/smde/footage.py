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
    scratch: Path | None  # videos are unpacked here; without it, they must be read in order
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
        """Return the frames of an image, a video, or every sequence in a folder."""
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
            raise UserError(f"{source}: no images or videos in this folder")
        return frames

    def _sequence(
        self,
        left: Path,
        right: Path | None,
        root: Path,
        depths_in: Callable[[Path], dict[str, Path]],
    ) -> Iterator[Frame]:
        """Yield the frames of one folder, video or image."""
        images = self._images(left)
        if not images:
            return
        others = _partners(images, self._images(right), right) if right else [None] * len(images)

        # The camera file and `depth/` are beside `left/`, or else among the images.
        home = left if left.is_dir() and left.name.lower() != "left" else left.parent
        depths = depths_in(home) or _depths_beside_left(home, root)
        camera = self._camera(home, root, images)
        gaps = _gaps(images)

        sequence = left.relative_to(root)
        if left == root and left.is_file():
            sequence = Path(left.name)

        for index, (image, other) in enumerate(zip(images, others, strict=True)):
            if is_video(left):
                name = f"{sequence.with_suffix('').as_posix()}_{image.name}"
                where = f"{left}, frame {index}"
            else:
                name = (sequence if image == left else sequence / image.name).as_posix()
                where = str(image)

            yield Frame(
                name=name,
                where=where,
                image=image,
                camera=camera,
                other=other,
                previous=_neighbour(images, gaps, index, index - self.frame_stride),
                next=_neighbour(images, gaps, index, index + self.frame_stride),
                truth=Truth(depths[image.stem], read_depth_file) if image.stem in depths else None,
                sequence=sequence.as_posix(),
                open=self.playback,
            )

    def _images(self, source: Path) -> list[Path]:
        if source.is_dir():
            images = filter(is_image, files.visible(source))
            return sorted(images, key=lambda path: files.natural(path.name))
        if not is_video(source):
            return [source]
        if self.scratch is None:
            return videos.list_frames(source)
        return self._images(videos.unpack(source, self.scratch))

    def _camera(self, home: Path, root: Path, images: list[Path]) -> Camera | None:
        """Return the camera of --camera, or else of the nearest camera file up to the root."""
        folders = [home, *(folder for folder in home.parents if folder.is_relative_to(root))]
        candidates = (folder / name for folder in folders for name in CAMERA_FILES)
        nearest = next((path for path in candidates if path.is_file()), None)
        path = Path(self.camera).expanduser() if self.camera else nearest
        if path is None:
            return None

        video = videos.video_of(images[0])
        if video:
            return read_camera(path, videos.describe(video)["size"])
        for image in images:
            try:
                size = picture_size(image)
            except UserError:  # the frames' check reports it, and can also skip it
                continue
            return read_camera(path, size)
        return None


def _neighbour(images: list[Path], gaps: dict[int, Path], index: int, other: int) -> Path | None:
    """Return the image at `other`, or else the first file that is missing on the way there."""
    if not 0 <= other < len(images):
        return None
    for between in range(min(index, other), max(index, other)):
        if between in gaps:
            return gaps[between]
    return images[other]


def _splits_of(sequences: Sequence[str], root: Path) -> list[str | None]:
    """Return the split that each sequence's folders mark, or a video's name such as train.mp4."""
    video_names = {split_named(Path(name).stem) for name in sequences if is_video(Path(name))}
    named_videos = "train" in video_names and not video_names.isdisjoint({"val", "test"})

    paths = []
    for name in sequences:
        if not is_video(Path(name)):
            paths.append(f"{name}/")
        else:
            paths.append(f"{Path(name).with_suffix('')}/" if named_videos else name)
    return splits_of_paths(["an image" if path == "./" else path for path in paths], root)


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
    """Return the folder or video of that name, in any case."""
    for path in files.visible(folder):
        if path.stem.lower() == name and (path.is_dir() or is_video(path)):
            return path
    return None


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
            f"{source}: its {len(rights)} image(s) match the {len(lefts)} left ones "
            "in no name or count"
        )
    return list(rights)


def _gaps(images: list[Path]) -> dict[int, Path]:
    """Where frames are numbered in even steps, map the index before a gap to the missing file."""
    matches = [re.fullmatch(r"(.*?)(\d+)(\D*)", path.name) for path in images]
    names = [match.groups() for match in matches if match]
    if len(names) < len(images) or len(names) < 2:
        return {}

    numbers = [int(digits) for _, digits, _ in names]
    steps = [after - before for before, after in pairwise(numbers)]
    usual, count = Counter(steps).most_common(1)[0]
    if usual <= 0 or 2 * count <= len(steps):  # the steps are not even
        return {}

    gaps = {}
    for index, step in enumerate(steps):
        if step > 1.5 * usual:
            prefix, digits, suffix = names[index]
            missing = str(numbers[index] + usual).zfill(len(digits))
            gaps[index] = images[index].with_name(prefix + missing + suffix)
    return gaps
