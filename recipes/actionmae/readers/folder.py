"""A folder per class. Parts of a path may name a split and a modality, in any order."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from common.errors import UserError
from common.files import natural
from common.split_names import split_named, splits_of_paths

from ..arrays import ARRAY_SUFFIXES
from ..benchmarks import NTU_ID
from ..clip import Clip, Collection, Stream
from ..config import MODALITY_WORDS, modality_named
from .names import as_name, classes_of

PICKLED = re.compile(rf"{NTU_ID.pattern}\.skeleton\.npy")  # the authors' skeletons, never read
_TAGGED = re.compile(rf"(?:(.*)[-_. ])?({'|'.join(MODALITY_WORDS)})", re.IGNORECASE)


def read_folder(root: Path, paths: Sequence[Path], labelled: bool, untagged: str) -> Collection:
    streams = _identify(root, paths, untagged)
    in_folders = [name for _, name, _ in streams if "/" in name and labelled]
    splits = dict(zip(in_folders, splits_of_paths(in_folders, root), strict=True))
    labels, notes = _labels(in_folders)

    clips: dict[str, Clip] = {}
    strays = []
    for path, name, modality in streams:
        if labelled and name not in labels:
            strays.append(name)
            continue
        if name not in clips:
            clips[name] = Clip(name, str(root / name), {}, labels.get(name), splits.get(name))
        first = clips[name].streams.setdefault(modality, Stream(path)).path
        if first != path:
            raise UserError(f"{first} and {path} are both the {modality} of the clip {name}")

    if strays:
        notes.append(
            f"ignored {len(strays)} clip(s) outside any class's folder, such as {strays[0]}"
        )
    in_order = [clips[name] for name in sorted(clips, key=natural)]
    return Collection(in_order, classes_of(in_order), notes=notes)


def _identify(root: Path, paths: Sequence[Path], untagged: str) -> list[tuple[Path, str, str]]:
    """Return each usable path with its clip's name and its modality."""
    parsed = {path: _parse(root, path) for path in paths if not PICKLED.fullmatch(path.name)}
    if any(modality == untagged for modality, _ in parsed.values()):
        untagged = "rgb"

    streams = []
    for path, (modality, name) in parsed.items():
        # Any kind of numbers might be in an array that names no modality.
        is_array = path.suffix.lower() in ARRAY_SUFFIXES
        if modality is None and untagged == "rgb" and is_array and path != root:
            continue
        streams.append((path, name, modality or untagged))
    return streams


def _parse(root: Path, path: Path) -> tuple[str | None, str]:
    """Return the modality that a stream's path tells, and its other parts as its clip's name."""
    parts = list(path.relative_to(root).parts or [root.name])
    if not path.is_dir():
        parts[-1] = path.stem

    # The innermost part that is a modality's name counts, unless the file has a tag: `a_depth.mkv`.
    named = map(modality_named, [*reversed(parts), root.name])
    modality = next(filter(None, named), None)
    tag = _TAGGED.fullmatch(parts[-1])
    if tag and tag[1]:
        parts[-1] = tag[1]
        modality = modality_named(tag[2])
    if path.suffix.lower() == ".skeleton":
        modality = "skeleton"

    name = "/".join(as_name(part) for part in parts if not modality_named(part))
    return modality, name or root.stem


def _labels(names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return each clip's class, which is its first folder that names no split, and notes."""
    folders = {name: name.split("/")[:-1] for name in names}
    wrapper = _wrapper(folders.values())

    labels, unclear = {}, []
    for name, parts in folders.items():
        candidates = [part for part in parts if not split_named(part)]
        if candidates[: len(wrapper)] == wrapper and len(candidates) > len(wrapper):
            candidates = candidates[len(wrapper) :]
        if candidates:
            labels[name] = candidates[0]
        if len(candidates) > 1:
            unclear.append(name)

    if not unclear:
        return labels, []
    note = (
        f"{len(unclear)} clip(s) are in several folders, and the first is taken as the class: "
        f"{labels[unclear[0]]} for {unclear[0]}"
    )
    return labels, [note]


def _wrapper(folders: Iterable[list[str]]) -> list[str]:
    """Return the folders that hold all the splits, as `videos` in videos/train/wave/ does."""
    above_splits = [
        takewhile(lambda part: not split_named(part), parts)
        for parts in folders
        if any(map(split_named, parts))
    ]
    levels = zip(*above_splits, strict=False)
    return [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
