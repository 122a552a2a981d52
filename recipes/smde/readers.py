"""From `--data` to frames by split, whichever layout it has."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.engine.record import read_record
from common.errors import UserError, first_line
from common.samples import require_split
from common.splits import overlap_is_allowed
from common.tables import is_table
from common.weights import looks_like_hub_id

from .benchmarks import find_reader
from .footage import Footage
from .frame import Frame
from .kitti import Kitti, is_kitti
from .rig import described
from .splits import FrameSplitter
from .table import read_frames
from .truth import require_units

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
    skip_bad_samples: bool = False
    train_on_test_drives: bool = True
    undistort: bool = True
    depth_scale: float | None = 256  # None leaves it to the camera file
    mask: str | None = None
    mode: str = "train"


def read_data(source: str, how: Reading, scratch: Path) -> dict[str, list[Frame]]:
    """Return unchecked frames by the splits that the data marks. Videos unpack into `scratch`."""
    given = {"train": how.train_list, "val": how.val_list, "test": how.test_list}
    lists = {split: Path(path).expanduser() for split, path in given.items() if path}
    return _read(source, how, lists, scratch)


def read_splits(
    source: str,
    how: Reading,
    scratch: Path,
    training: bool,
    main_first: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> dict[str, list[Frame]]:
    """Return unchecked frames as training divides them: with validation, and with --extra_data.

    The processes compare the files together, and all must make the same call.
    """
    extras = {}
    with main_first():  # it unpacks the videos
        splits = read_data(source, how, scratch)
        if "train" in splits:
            extras = {extra: _read(extra, how, {}, scratch) for extra in how.extra_data}
    if training:
        require_split(splits, "train", source)
    for extra, more in extras.items():
        require_split(more, "train", f"--extra_data {extra}")

    splitter = FrameSplitter(next(iter(splits.values())))
    needs_validation = training or "test" in splits or how.split == "val"
    if needs_validation and "train" in splits and "val" not in splits:
        splits["train"], splits["val"] = splitter.hold_out(splits["train"], how.val_size)
    _keep_apart(splits, extras, splitter, source)
    for more in extras.values():
        splits["train"] += more["train"]

    sizes = ", ".join(f"{len(frames)} {split}" for split, frames in splits.items())
    log.info(f"data: {sizes} from {source}")
    if training:
        _warn_of_overlap(splits["train"], splits["val"])
    return splits


def _warn_of_overlap(training: Sequence[Frame], validation: Sequence[Frame]) -> None:
    shared = {frame.image for frame in training} & {frame.image for frame in validation}
    if shared:
        log.warning(
            f"{len(shared)} validation frame(s) are also trained on: "
            "their scores say nothing about new scenes"
        )


def read_inputs(
    source: str,
    right: str | None,
    camera: str | None,
    scratch: Path,
    skip_bad: bool = False,
    in_order: bool = False,
    raw: bool = True,
) -> list[Frame]:
    """Return the frames of an image, video, folder or table, with their right views if any.

    If they will be opened `in_order`, no video is unpacked, and every process must make the call.
    """
    if is_table(source):
        splits = read_frames(source, camera, 1, scratch, raw)
        return [frame for frames in splits.values() for frame in frames]

    path = Path(source).expanduser()
    root = path if path.is_dir() else path.parent
    footage = Footage(None if in_order else scratch, camera, skip_bad=skip_bad, raw=raw)
    return footage.read(path, root, Path(right).expanduser() if right else None)


def trained_on_all_of(source: str, weights: str) -> bool:
    """Return whether an export's run read this KITTI folder without lists, keeping no drive out."""
    root = Path(source).expanduser()
    if not is_kitti(root) or (root / "train_list.txt").is_file():
        return False

    # An export lies in its run's folder, and a checkpoint one level below.
    for folder in Path(weights).expanduser().resolve().parents[:2]:
        record = read_record(folder)
        if record is None:
            continue
        options = record.get("options", {})
        same_data = Path(options.get("data") or "").name == root.resolve().name
        all_drives = options.get("train_on_test_drives", True)  # so it was before the option
        return bool(same_data and all_drives and not options.get("train_list"))
    return False


def _keep_apart(
    splits: dict[str, list[Frame]],
    extras: dict[str, dict[str, list[Frame]]],
    splitter: FrameSplitter,
    source: str,
) -> None:
    """Refuse recordings in two splits, and drop validation frames that training also has."""
    splitter.require_apart(splits, source)
    for extra, more in extras.items():
        FrameSplitter(more["train"]).require_apart(more, extra)
        for split in sorted(splits.keys() - {"train"}):  # no official split excuses this overlap
            FrameSplitter().require_apart(
                {split: splits[split], f"--extra_data {extra}": more["train"]}, source
            )

    if "train" in splits and "val" in splits and not overlap_is_allowed():
        training = [] if splitter.benchmark else list(splits["train"])
        training += [frame for more in extras.values() for frame in more["train"]]
        splits["val"] = splitter.without_twins(splits["val"], training)


def _read(
    source: str, how: Reading, lists: dict[str, Path], scratch: Path
) -> dict[str, list[Frame]]:
    root = _fetch(source)
    from_hub = not Path(source).expanduser().exists()
    beside = {split: root / f"{split}_list.txt" for split in SPLITS}
    all_lists = {split: path for split, path in beside.items() if path.is_file()} | lists

    if is_table(str(root)) or (from_hub and any(root.rglob("*.parquet"))):
        splits = read_frames(source, how.camera, how.frame_stride, scratch, how.undistort)
    elif is_kitti(root):
        improved = Path(how.improved_truth).expanduser() if how.improved_truth else None
        kitti = Kitti(root, how.kitti_camera, improved, how.frame_stride)
        splits = kitti.read_splits(all_lists, how.train_on_test_drives)
    elif reader := find_reader(root):
        splits = reader(root, all_lists)
    elif lists:
        raise UserError(
            f"{source} is not laid out as a benchmark, so split lists do not apply; "
            "use train/ and val/"
        )
    else:
        footage = Footage(
            scratch,
            how.camera,
            how.frame_stride,
            how.skip_bad_samples,
            how.undistort,
            has_depth_unit=how.depth_scale is not None,
        )
        splits = footage.read_splits(root)

    if not any(splits.values()):
        raise UserError(f"{source}: holds no images where its layout should have them")
    if how.mode == "check" and how.depth_scale is None:
        require_units(frame for frames in splits.values() for frame in frames)
    return {
        split: [described(frame, how.depth_scale, how.mask) for frame in frames]
        for split, frames in splits.items()
    }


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
        raise UserError(
            f"{source}: not a local path, and the Hub did not give it ({first_line(error)})"
        ) from None
