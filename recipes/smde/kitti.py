"""KITTI raw: split lists, calibration, and ground truth from laser scans or improved maps."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import files
from common.errors import UserError

from .camera import NIANTIC_CAMERA, Camera, kitti_camera
from .frame import Frame, Truth, read_depth_file, require_small_map
from .lists import read_list

log = logging.getLogger(__name__)

Calibration = Mapping[str, np.ndarray]
_FILES = {
    "calib_cam_to_cam.txt": {"P_rect_02": 12, "P_rect_03": 12, "R_rect_00": 9, "S_rect_02": 2},
    "calib_velo_to_cam.txt": {"R": 9, "T": 3},
}
# The toolbox's correction of the 0.54 m baseline. An image's width tells its day.
_BASELINE_BY_WIDTH = {1242: 0.9982, 1241: 0.9848, 1238: 0.9847, 1226: 0.9765, 1224: 1.0144}
_SIDES = {"l": True, "left": True, "2": True, "r": False, "right": False, "3": False}
_MOST_SCAN_BYTES = 100_000_000  # fifty times a real one
# The 28 drives that the frames of Eigen's test list come from.
_EIGEN_TEST = {
    "2011_09_26": "2 9 13 20 23 27 29 36 46 48 52 56 59 64 84 86 93 96 101 106 117",
    "2011_09_28": "2",
    "2011_09_29": "71",
    "2011_09_30": "16 18 27",
    "2011_10_03": "27 47",
}
TEST_DRIVES = frozenset(
    f"{day}_drive_{drive.zfill(4)}_sync"
    for day, drives in _EIGEN_TEST.items()
    for drive in drives.split()
)


def is_kitti(root: Path) -> bool:
    return any(root.glob("*/*_drive_*_sync"))


@dataclass(frozen=True)
class Kitti:
    root: Path
    camera_rule: str = "fixed"
    improved: Path | None = None
    frame_stride: int = 1

    def read_splits(
        self, lists: Mapping[str, Path], train_on_test_drives: bool = False
    ) -> dict[str, list[Frame]]:
        if self.improved and not self.improved.is_dir():
            raise UserError(f"--improved_truth {self.improved}: no such folder")
        if lists:
            return {split: list(self._listed(path, split)) for split, path in lists.items()}

        splits: dict[str, list[Frame]] = {}
        found = self.root.glob("*/*_sync/image_02/data/[0-9]*.*")
        for picture in sorted(path for path in found if path.stem.isdecimal()):
            drive = picture.parents[2].relative_to(self.root)
            split = "test" if drive.name in TEST_DRIVES and not train_on_test_drives else "train"
            frame = self._frame(drive.as_posix(), int(picture.stem), True, str(picture), False)
            splits.setdefault(split, []).append(dataclasses.replace(frame, unlisted=True))

        if train_on_test_drives:
            log.warning(
                "no split lists, so every frame counts as training data, "
                "Eigen's test drives included"
            )
        else:
            tested = len(splits.get("test", []))
            log.warning(
                f"no split lists, so the test split is all {tested} frame(s) of Eigen's test drives"
            )
        return splits

    def _listed(self, path: Path, split: str) -> Iterator[Frame]:
        for where, line in read_list(path):
            words = [word for word in re.split(r"""[\s,;"']+""", line) if word]
            if len(words) != 3 or not words[1].isdecimal() or words[2].lower() not in _SIDES:
                raise UserError(
                    f"{where}: expected `<date>/<drive> <frame> <l or r>`, but found `{line}`"
                )
            drive = words[0].strip("/").removeprefix("./")
            if not re.fullmatch(r"[^/]+/[^/]+", drive):
                raise UserError(f"{where}: `{words[0]}` is not of the form <date>/<drive>")
            is_left = _SIDES[words[2].lower()]
            yield self._frame(drive, int(words[1]), is_left, where, eigen_test=split == "test")

    def _frame(self, drive: str, number: int, is_left: bool, where: str, eigen_test: bool) -> Frame:
        folder = self.root / drive
        own, other = (2, 3) if is_left else (3, 2)
        suffix = _suffix(folder / f"image_0{own}" / "data")

        def image(camera: int, offset: int = 0) -> Path:
            return folder / f"image_0{camera}" / "data" / f"{number + offset:010d}{suffix}"

        try:
            camera = _camera(folder.parent, self.camera_rule)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        return Frame(
            name=f"{folder.name}_{number:010d}_{'l' if is_left else 'r'}",
            where=where,
            image=image(own),
            camera=camera,
            other=image(other),
            is_left=is_left,
            previous=image(own, -self.frame_stride),
            next=image(own, self.frame_stride),
            truth=self._truth(drive, number, own, eigen_test),
            protocol="kitti",
            sequence=drive,
        )

    def _truth(self, drive: str, number: int, camera: int, eigen_test: bool) -> Truth:
        folder = self.root / drive
        if self.improved:
            maps = _improved_parent(self.improved, drive) / folder.name / "proj_depth/groundtruth"
            return Truth(maps / f"image_0{camera}" / f"{number:010d}.png", read_depth_file)

        # Published figures on the Eigen test list take the scanner's forward coordinate for depth.
        reader = functools.partial(_read_scan, camera=camera, forward=eigen_test)
        scan = folder / "velodyne_points" / "data" / f"{number:010d}.bin"
        calibration = _calibration_files(folder.parent)
        return Truth(scan, reader, also_from=(*calibration, f"{camera} {eigen_test}"))


def project_scan(
    points: np.ndarray, calibration: Calibration, camera: int, forward: bool
) -> np.ndarray:
    """Points [N, 4] (forward, left, up, reflectance) -> sparse depth [H, W] for camera 2 or 3."""
    width, height = calibration["S_rect_02"].astype(int)
    points = points[points[:, 0] >= 0, :3].astype(np.float64)

    # From the scanner to the rectified camera, and onto its image
    in_camera = points @ calibration["R"].reshape(3, 3).T + calibration["T"]
    rectified = in_camera @ calibration["R_rect_00"].reshape(3, 3).T
    projection = calibration[f"P_rect_0{camera}"].reshape(3, 4)
    x, y, z = (rectified @ projection[:, :3].T + projection[:, 3]).T
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = np.rint(x / z) - 1  # published figures depend on MATLAB's -1
        rows = np.rint(y / z) - 1

    # Of several points in one pixel, the nearest counts.
    inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    pixels = rows[inside].astype(int), columns[inside].astype(int)
    distances = points[:, 0] if forward else z
    depth = np.full((height, width), np.inf)
    np.minimum.at(depth, pixels, distances[inside])
    return np.nan_to_num(depth, posinf=0).clip(0)


def read_calibration(path: Path) -> Calibration:
    lines = {}
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        key, _, words = line.partition(":")
        lines[key.strip()] = number, words

    values = {}
    for key, count in _FILES[path.name].items():
        if key not in lines:
            raise UserError(f"{path}: has no `{key}`")
        number, words = lines[key]
        try:
            values[key] = np.array(words.split(), dtype=float).reshape(count)
        except ValueError:
            raise UserError(f"{path}, line {number}: {key} needs {count} numbers") from None
    return values


def _read_scan(path: Path, camera: int, forward: bool) -> np.ndarray:
    paths = _calibration_files(path.parents[3])
    calibration = {key: values for file in paths for key, values in read_calibration(file).items()}
    require_small_map(calibration["S_rect_02"].tolist(), paths[0])
    points = np.frombuffer(files.read_bytes(path, _MOST_SCAN_BYTES), np.float32).reshape(-1, 4)
    return project_scan(points, calibration, camera, forward)


@functools.cache
def _calibration_files(day: Path) -> tuple[Path, ...]:
    return tuple(day / name for name in _FILES)


@functools.cache
def _camera(day: Path, rule: str) -> Camera:
    if rule == "niantic":
        return NIANTIC_CAMERA
    calibration = read_calibration(day / "calib_cam_to_cam.txt")
    (width, height), matrix = calibration["S_rect_02"], calibration["P_rect_02"]
    baseline = 0.54 * (1 if rule == "fixed" else _BASELINE_BY_WIDTH.get(int(width), 1))
    if rule == "calibrated":
        return Camera.from_pixels(
            matrix[0], matrix[5], matrix[2], matrix[6], (width, height), baseline
        )
    return kitti_camera((width, height), baseline)


@functools.cache
def _suffix(folder: Path) -> str:
    if not any(folder.glob("[0-9]*.png")) and any(folder.glob("[0-9]*.jpg")):
        return ".jpg"
    return ".png"


@functools.cache
def _improved_parent(root: Path, drive: str) -> Path:
    day, name = drive.split("/")
    return next(
        (root / part for part in ("train", "val", day) if (root / part / name).is_dir()), root
    )
