"""A user's own recordings: left and right folders, folders of frames, and video files."""

from __future__ import annotations

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from common import files
from common.errors import UserError
from common.images import images_among
from common.samples import settle_problems
from common.split_names import split_named, splits_of_paths
from common.video import is_video

from . import videos
from .camera import CAMERA_FILES, Camera, read_camera, stated_depth_scale, states_only_depth_scale
from .frame import Frame, picture_size
from .truth import own_truth

log = logging.getLogger(__name__)

_VIEW_FOLDERS = ("left", "rgb", "color", "colour", "images", "image", "frames")
_DEPTH_FOLDERS = ("depth", "depths")
_KIND_WORD = re.compile(r"[-_.]?(left|rgb|colou?r|image|depth)[-_.]?")


@dataclass(frozen=True)
class Footage:
    scratch: Path | None  # videos are unpacked here; without it, they must be read in order
    camera: str | None = None
    frame_stride: int = 1
    skip_bad: bool = False
    raw: bool = True  # or else the images are undistorted and rectified already
    playback: videos.Playback = field(default_factory=videos.Playback)
    has_depth_unit: bool = False  # whether an option states it

    def read_splits(self, root: Path) -> dict[str, list[Frame]]:
        frames = self.read(root, root)
        if root.is_dir():
            _warn_of_unused_depth(root, frames)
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
        others = self._right_views(left, images, right)

        # The camera file and `depth/` are beside `left/`, or else among the images.
        home = left if left.is_dir() and left.name.lower() != "left" else left.parent
        camera_file = self._camera_file(home, root)
        camera = self._camera(camera_file, images)
        depth_scale = stated_depth_scale(camera_file)
        depths = depths_in(home)
        if not depths:  # an RGB-D recorder's maps count once their unit is known
            has_unit = self.has_depth_unit or depth_scale is not None
            beside = _depths_beside_view(home, root).items()
            depths = {name: path for name, path in beside if has_unit or path.suffix == ".npy"}
        gaps = _gaps(images)

        sequence = left.relative_to(root)
        if left == root and left.is_file():
            sequence = Path(left.name)

        for index, (image, other) in enumerate(zip(images, others, strict=True)):
            if right and other is None:
                continue
            if is_video(left):
                name = f"{sequence.with_suffix('').as_posix()}_{image.name}"
                where = f"{left}, frame {index}"
            else:
                name = (sequence if image == left else sequence / image.name).as_posix()
                where = str(image)

            depth = depths.get(files.composed(image.stem)) or depths.get(_without_kind(image))
            yield Frame(
                name=name,
                where=where,
                image=image,
                camera=camera,
                other=other,
                previous=_neighbour(images, gaps, index, index - self.frame_stride),
                next=_neighbour(images, gaps, index, index + self.frame_stride),
                truth=own_truth(depth, depth_scale) if depth else None,
                sequence=sequence.as_posix(),
                open=self.playback,
            )

    def _images(self, source: Path) -> list[Path]:
        if source.is_dir():
            return files.in_order(images_among(files.visible(source)))
        if not is_video(source):
            return [source]
        if self.scratch is None:
            return videos.list_frames(source)
        return self._images(videos.unpack(source, self.scratch))

    def _right_views(self, left: Path, images: list[Path], right: Path | None) -> list[Path | None]:
        """Return each image's partner. A video's frame has none where the other video skips one."""
        if right is None:
            return [None] * len(images)
        rights = self._images(right)
        if not (is_video(left) and is_video(right)):
            return _partners(images, rights, right)
        numbers = videos.paired_by_time(left, right)
        return [None if number is None else rights[number] for number in numbers]

    def _camera_file(self, home: Path, root: Path) -> Path | None:
        """Return --camera, or else the nearest camera file up to the root."""
        folders = [home, *(folder for folder in home.parents if folder.is_relative_to(root))]
        candidates = (folder / name for folder in folders for name in CAMERA_FILES)
        nearest = next((path for path in candidates if path.is_file()), None)
        return Path(self.camera).expanduser() if self.camera else nearest

    def _camera(self, path: Path | None, images: list[Path]) -> Camera | None:
        if path is None or states_only_depth_scale(path):
            return None

        video = videos.video_of(images[0])
        if video:
            return read_camera(path, videos.describe(video)["size"], self.raw)
        for image in images:
            try:
                size = picture_size(image)
            except UserError:  # the frames' check reports it, and can also skip it
                continue
            return read_camera(path, size, self.raw)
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
    left, right = _child(folder, "left"), _child(folder, "right")
    depth = _child(folder, *_DEPTH_FOLDERS)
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
    depth = _child(left, *_DEPTH_FOLDERS) if left.is_dir() else None
    for path in _listing(left):
        if is_video(path) or (path.is_dir() and path != depth):
            if right and not files.spelled(right / path.name).exists():
                raise UserError(f"{path}: its right view is missing ({right / path.name})")
            yield from _pairs(path, right and files.spelled(right / path.name))


def _depth_files(home: Path) -> dict[str, Path]:
    return _maps_in(_child(home, *_DEPTH_FOLDERS))


def _depths_beside_view(home: Path, root: Path) -> dict[str, Path]:
    """Return the truth of `rgb/`, which is in `depth/`, or of `left/test/`, in `depth/test/`."""
    inside = [folder for folder in (home, *home.parents) if root in folder.parents]
    view = next((folder for folder in inside if folder.name.lower() in _VIEW_FOLDERS), None)
    if view is None:
        return {}
    depth = _child(view.parent, *_DEPTH_FOLDERS)
    return _maps_in(depth and depth / home.relative_to(view))


def _maps_in(folder: Path | None) -> dict[str, Path]:
    maps = [path for path in _listing(folder) if path.suffix.lower() in (".png", ".npy")]
    by_number = {_without_kind(path): path for path in maps}
    return by_number | {files.composed(path.stem): path for path in maps}


def _without_kind(path: Path) -> str:
    """`rgb_007.png` and `007_depth.png` both give 007."""
    return _KIND_WORD.sub("", files.composed(path.stem).lower())


def _warn_of_unused_depth(root: Path, frames: Sequence[Frame]) -> None:
    used = {frame.truth.path for frame in frames if frame.truth}
    unused = [
        path
        for path in files.walk(root)
        if path not in used
        and any(name.lower() in _DEPTH_FOLDERS for name in path.parts[len(root.parts) : -1])
    ]
    if unused:
        log.warning(
            f"{len(unused)} depth file(s) are not used, such as {unused[0]}; "
            "ground truth is a .npy file in metres with its image's name, or such a PNG "
            "whose unit is stated, as --depth_scale 1000 does for millimetres"
        )


def _child(folder: Path, *names: str) -> Path | None:
    """Return the folder or video of one of these names, in any case."""
    for path in files.visible(folder):
        if path.stem.lower() in names and (path.is_dir() or is_video(path)):
            return path
    return None


def _listing(folder: Path | None) -> list[Path]:
    return files.visible(folder) if folder and folder.is_dir() else []


def _partners(lefts: list[Path], rights: list[Path], source: Path) -> list[Path | None]:
    """Pair by name, apart from the words left and right; if no names match, by order."""

    def key(path: Path) -> str:
        return re.sub("left|right", "", files.composed(path.stem).lower())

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

    if any(re.search(r"\d\.$", prefix) for prefix, _, _ in names):  # the fractions of times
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
