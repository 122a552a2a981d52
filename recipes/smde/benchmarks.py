"""KITTI Stereo 2015, Cityscapes, NYUv2, Make3D and Middlebury, each as its owners ship it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from common import files
from common.errors import UserError, first_line
from common.images import open_image

from .camera import Camera, kitti_camera
from .frame import Frame, Truth, opened_map, picture_size, read_depth_file
from .lists import read_list

Lists = Mapping[str, Path]
Splits = dict[str, list[Frame]]


def find_reader(root: Path) -> Callable[[Path, Lists], Splits] | None:
    marks = {
        "training/disp_occ_0": _kitti2015,
        "leftImg8bit": _cityscapes,
        "*.h5": _nyu,
        "Gridlaserdata": _make3d,
        **dict.fromkeys(
            ("disp2.p?[gm]", "*/disp2.p?[gm]", "disp0*.pfm", "*/disp0*.pfm"), _middlebury
        ),
    }
    return next((reader for pattern, reader in marks.items() if any(root.glob(pattern))), None)


def _entries(
    lists: Lists, found: Iterable[Path], line_of: Callable[[Path], str]
) -> dict[str, list[tuple[str, str]]]:
    """Return the lists' lines by split. Without lists, all that was found is the test split."""
    if lists:
        return {split: read_list(path) for split, path in lists.items()}
    visible = sorted(path for path in found if not path.name.startswith("."))
    return {"test": [(str(path), line_of(path)) for path in visible]}


def _kitti2015(root: Path, lists: Lists) -> Splits:
    def frame(where: str, line: str) -> Frame:
        left, right, truth = (
            root / "training" / part / f"{line}.png"
            for part in ("image_2", "image_3", "disp_occ_0")
        )
        camera = kitti_camera(picture_size(left)) if left.is_file() else None
        disparity = Truth(truth, read_depth_file, is_disparity=True, focal_baseline=0.54 * 721.54)
        return Frame(
            line, where, left, camera, right, truth=disparity, protocol="kitti2015", sequence=line
        )

    entries = _entries(lists, root.glob("training/disp_occ_0/*.png"), lambda path: path.stem)
    return {split: [frame(*entry) for entry in lines] for split, lines in entries.items()}


def _cityscapes(root: Path, lists: Lists) -> Splits:
    def frame(where: str, line: str, number: int | None) -> Frame:
        def sibling(kind: str, suffix: str = ".png") -> Path:
            return (root / line.replace("leftImg8bit", kind)).with_suffix(suffix)

        path = sibling("camera", ".json")
        calibration = files.read_json(path)
        try:
            fx, fy, cx, cy = (
                float(calibration["intrinsic"][key]) for key in ("fx", "fy", "u0", "v0")
            )
            baseline = float(calibration["extrinsic"]["baseline"])
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{path}: needs intrinsic.fx, fy, u0 and v0, and extrinsic.baseline"
            ) from None
        reader = functools.partial(_cityscapes_depth, focal_baseline=fx * baseline)
        truth = Truth(sibling("disparity"), reader, also_from=(path,))
        if number is not None and (root / "gt_depths").is_dir():
            truth = Truth(root / "gt_depths" / f"{number:03d}_depth.npy", _manydepth_depth)
        return Frame(
            Path(line).stem,
            where,
            root / line,
            Camera.from_pixels(fx, fy, cx, cy, (2048, 768), baseline),
            sibling("rightImg8bit"),
            truth=truth,
            protocol="cityscapes",
            sequence=Path(line).parent.name,
            open=_without_bonnet,
            always_jitter=True,
        )

    entries = {split: read_list(path) for split, path in lists.items()}
    for split, parts in {"train": "train*", "val": "val", "test": "test"}.items():
        found = sorted(root.glob(f"leftImg8bit/{parts}/*/[!.]*_leftImg8bit.png"))
        if found and split not in entries:
            entries[split] = [(str(path), path.relative_to(root).as_posix()) for path in found]
    if "test" not in lists and "test" in entries and (root / "gt_depths").is_dir():
        # These maps are numbered by a list's lines, so no other order can be scored.
        del entries["test"]
    return {
        split: [
            frame(*entry, number if split == "test" else None) for number, entry in enumerate(lines)
        ]
        for split, lines in entries.items()
    }


def _without_bonnet(path: Path) -> Image.Image:
    image = open_image(path)
    return image.crop((0, 0, image.width, image.height * 3 // 4))


def _manydepth_depth(path: Path) -> np.ndarray:
    return read_depth_file(path)[:768]


def _cityscapes_depth(path: Path, focal_baseline: float) -> np.ndarray:
    disparity = read_depth_file(path)[:768] - 1 / 256
    return np.where(disparity > 0, focal_baseline / disparity.clip(1e-6), 0)


def _nyu(root: Path, lists: Lists) -> Splits:
    def frame(where: str, line: str) -> Frame:
        truth = Truth(root / line, functools.partial(_nyu_array, key="depth"))
        return Frame(line, where, root / line, truth=truth, protocol="nyu", open=_nyu_picture)

    entries = _entries(lists, root.glob("*.h5"), lambda path: path.name)
    return {split: [frame(*entry) for entry in lines] for split, lines in entries.items()}


def _nyu_array(path: Path, key: str) -> np.ndarray:
    import h5py

    try:
        with h5py.File(path) as file:
            return np.asarray(file[key][..., 44:471, 40:601])
    except (OSError, KeyError, ValueError) as error:
        raise UserError(
            f"{path}: not an HDF5 file with `rgb` and `depth` ({first_line(error)})"
        ) from None


def _nyu_picture(path: Path) -> Image.Image:
    return Image.fromarray(_nyu_array(path, "rgb").transpose(1, 2, 0))


def _make3d(root: Path, lists: Lists) -> Splits:
    def frame(where: str, line: str) -> Frame:
        image = root / "Test134" / f"img-{line}.jpg"
        truth = Truth(root / "Gridlaserdata" / f"depth_sph_corr-{line}.mat", _make3d_depth)
        nearest = Image.Resampling.NEAREST
        return Frame(
            image.name,
            where,
            image,
            truth=truth,
            protocol="make3d",
            open=_make3d_picture,
            resample=nearest,
        )

    entries = _entries(
        lists, root.glob("Test134/img-*.jpg"), lambda path: path.stem.removeprefix("img-")
    )
    return {split: [frame(*entry) for entry in lines] for split, lines in entries.items()}


def _make3d_picture(path: Path) -> Image.Image:
    image = open_image(path)
    return image.crop((0, 710, image.width, 1562))


def _make3d_depth(path: Path) -> np.ndarray:
    from scipy.io import loadmat, matlab

    try:
        return np.asarray(loadmat(path)["Position3DGrid"][17:38, :, 3])
    except matlab.MatReadError as error:
        raise ValueError(error) from None


def _middlebury(root: Path, lists: Lists) -> Splits:
    def frame(where: str, line: str) -> Frame:
        scene = root / line
        if old := next(scene.glob("disp2.p?[gm]"), None):
            left, right = (
                scene / f"im{view}{'.png' if old.suffix == '.png' else '.ppm'}" for view in (2, 6)
            )
            truth = Truth(old, _middlebury2003_disparity, is_disparity=True)
        else:
            left, right = scene / "im0.png", scene / "im1.png"
            name = "disp0GT.pfm" if (scene / "disp0GT.pfm").is_file() else "disp0.pfm"
            truth = Truth(scene / name, _pfm, is_disparity=True)
        return Frame(
            scene.resolve().name, where, left, other=right, truth=truth, protocol="middlebury"
        )

    found = [*root.glob("disp*"), *root.glob("*/disp*")]
    scenes = {path.parent for path in found if re.match(r"disp(2|0|0GT)\.", path.name)}
    entries = _entries(lists, scenes, lambda path: str(path.relative_to(root)))
    return {split: [frame(*entry) for entry in lines] for split, lines in entries.items()}


def _middlebury2003_disparity(path: Path) -> np.ndarray:
    with opened_map(path) as image:  # at every size, values are in pixels of the full width of 1800
        return np.asarray(image.convert("L")) * (image.width / 1800)


def _pfm(path: Path) -> np.ndarray:
    with opened_map(path) as image:
        return np.asarray(image)
