"""From `--data` to frames by split, whichever layout it has."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from common.errors import UserError, first_line
from common.samples import hold_out, require_split
from common.tables import is_table
from common.weights import looks_like_hub_id

from .benchmarks import find_reader
from .footage import Footage
from .frame import Frame
from .kitti import Kitti, is_kitti
from .table import read_frames

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Reading:
    """depth_estimation.py explains each entry."""

    split: str | None = None
    extra_data: Sequence[str] = ()
    train_list: str | None = None
    val_list: str | None = None
    test_list: str | None = None
    val_size: float = 0.1
    camera: str | None = None
    frame_stride: int = 1
    kitti_camera: str = "fixed"
    improved_truth: str | None = None


def read_splits(source: str, how: Reading, scratch: Path, training: bool) -> dict[str, list[Frame]]:
    """Return unchecked frames by split. Without a validation split, one is held out of the training frames."""
    lists = {split: Path(path).expanduser() for split in SPLITS if (path := getattr(how, f"{split}_list"))}
    splits = _read(source, how, lists, scratch)
    if training:
        require_split(splits, "train", source)
    if "train" in splits and "val" not in splits and (training or "test" in splits or how.split == "val"):
        splits["train"], splits["val"] = _hold_out(splits["train"], how.val_size)
    for extra in how.extra_data if training else ():
        more = _read(extra, how, {}, scratch)
        if "train" not in more:
            raise UserError(f"--extra_data {extra} has no train split")
        splits["train"] += more["train"]
    log.info(f"data: {', '.join(f'{len(frames)} {split}' for split, frames in splits.items())} from {source}")
    if training and (seen := {frame.image for frame in splits["train"]} & {frame.image for frame in splits["val"]}):
        log.warning(f"{len(seen)} validation frame(s) are also trained on: their scores say nothing about new scenes")
    return splits


def read_inputs(source: str, right: str | None, camera: str | None, scratch: Path) -> list[Frame]:
    """Return the frames of a picture, video, folder or table, with the right views that `right` or the data gives."""
    if is_table(source):
        return [frame for frames in read_frames(source, camera, 1, scratch).values() for frame in frames]
    path = Path(source).expanduser()
    root = path if path.is_dir() else path.parent
    return Footage(scratch, camera).read(path, root, Path(right).expanduser() if right else None)


def _read(source: str, how: Reading, lists: dict[str, Path], scratch: Path) -> dict[str, list[Frame]]:
    root = _fetch(source)
    beside = {split: path for split in SPLITS if (path := root / f"{split}_list.txt").is_file()}
    if is_table(str(root)) or (not Path(source).expanduser().exists() and any(root.rglob("*.parquet"))):
        splits = read_frames(source, how.camera, how.frame_stride, scratch)
    elif is_kitti(root):
        improved = Path(how.improved_truth).expanduser() if how.improved_truth else None
        splits = Kitti(root, how.kitti_camera, improved, how.frame_stride).read_splits(beside | lists)
    elif reader := find_reader(root):
        splits = reader(root, beside | lists)
    elif lists:
        raise UserError(f"{source} is not laid out as a benchmark, so split lists do not apply; use train/ and val/")
    else:
        splits = Footage(scratch, how.camera, how.frame_stride).read_splits(root)
    if not any(splits.values()):
        raise UserError(f"{source}: holds no pictures where its layout should have them")
    return splits


def _fetch(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path
    if not looks_like_hub_id(source):
        raise UserError(f"{source}: no such file or folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, repo_type="dataset"))
    except Exception as error:  # its HTTP client's errors have no common base
        raise UserError(f"{source}: not a local path, and the Hub did not give it ({first_line(error)})") from None


def _hold_out(frames: list[Frame], size: float) -> tuple[list[Frame], list[Frame]]:
    """Hold out whole sequences, or the end of the only one: frames next to each other are nearly the same."""
    if len({frame.sequence for frame in frames}) > 1:
        return hold_out(frames, size, lambda frame: frame.sequence)
    count = max(2, round(size * len(frames) if size < 1 else size))
    if count >= len(frames):
        raise UserError(f"--val_size {size:g} leaves none of the {len(frames)} frame(s) for training")
    return frames[:-count], frames[-count:]
