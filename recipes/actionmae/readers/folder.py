"""A folder per class. Parts of a path may name a split and a modality, in any order."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from common.errors import UserError
from common.files import natural
from common.split_names import split_named, splits_of_paths

from .. import formats
from ..arrays import ARRAY_SUFFIXES
from ..benchmarks import NTU_ID
from ..clip import Clip, Collection, Stream
from ..sensors import IMAGE_KINDS, MODALITY_WORDS, modality_named
from .names import as_name, classes_of
from .wanted import Wanted

PICKLED = re.compile(rf"{NTU_ID.pattern}\.skeleton\.npy")  # the authors' skeletons, never read
_LAST_WORD = re.compile(r"(.+)[-_. /]([^\W\d_]{3,})")
_MOST_FOUND_NAMES = 8


def read_folder(root: Path, paths: Sequence[Path], labelled: bool, wanted: Wanted) -> Collection:
    paths = [path for path in paths if not PICKLED.fullmatch(path.name)]
    found_names = _sensors_in_names(root, paths, wanted) if labelled else []
    streams = _identify(root, paths, labelled, wanted, [*wanted.own_names, *found_names])
    in_folders = [name for _, name, _ in streams if "/" in name and labelled]
    splits = dict(zip(in_folders, splits_of_paths(in_folders, root), strict=True))
    labels, notes = _labels(in_folders)
    if found_names and not wanted.names:
        notes.append(
            f"going by the files' names, the sensors include {' and '.join(found_names)}; "
            "--modalities names the right ones"
        )

    clips: dict[str, Clip] = {}
    strays = []
    for path, name, modality in streams:
        if labelled and name not in labels:
            strays.append(name)
            continue
        if name not in clips:
            where = str(root if root.is_file() else root / name)
            clips[name] = Clip(name, where, {}, labels.get(name), splits.get(name))
        first = clips[name].streams.setdefault(modality, Stream(path)).path
        if first != path:
            raise UserError(f"{first} and {path} are both the {modality} of the clip {name}")

    if strays:
        notes.append(
            f"ignored {len(strays)} clip(s) outside any class's folder, such as {strays[0]}"
        )
    in_order = [clips[name] for name in sorted(clips, key=natural)]
    return Collection(in_order, classes_of(in_order), notes=notes)


def _identify(
    root: Path, paths: Sequence[Path], labelled: bool, wanted: Wanted, own: Sequence[str]
) -> list[tuple[Path, str, str]]:
    """Return each usable path with its clip's name and its modality."""

    def fits(path: Path, modality: str) -> bool:
        kind = wanted.kind(modality)
        # Among training files, an array of the wrong shape is an error and no other sensor.
        is_trusted = labelled and path.suffix.lower() in ARRAY_SUFFIXES
        return kind is None or is_trusted or formats.may_be(path, kind)

    parsed = {path: _parse(root, path, own, fits) for path in paths}
    named = {modality for modality, _ in parsed.values() if modality}

    streams = []
    for path, (modality, name) in parsed.items():
        if modality is None and (path == root or not _holds_numbers(path)):
            modality = wanted.sensor_for(path, named) or _damaged_as(path, wanted)
        elif modality is None and formats.kind_of(path):
            # Numbers that no wanted sensor takes might be anything, and are passed over.
            modality = wanted.sensor_for(path, named)
            if wanted.names and modality not in wanted.names:
                continue
        elif modality is None and path.suffix.lower() in ARRAY_SUFFIXES and len(wanted.names) == 1:
            modality = wanted.sensor_for(path, named)
        if modality:
            streams.append((path, name, modality))
    return streams


def _holds_numbers(path: Path) -> bool:
    return path.suffix.lower() in (*ARRAY_SUFFIXES, *formats.SIGNAL_SUFFIXES)


def _damaged_as(path: Path, wanted: Wanted) -> str:
    """Return a sensor whose reader will say what is wrong with a file."""
    signals = [name for name in wanted.names if wanted.kind(name) not in IMAGE_KINDS]
    return signals[0] if signals and _holds_numbers(path) else "rgb"


def _parse(
    root: Path, path: Path, own: Sequence[str], fits: Callable[[Path, str], bool]
) -> tuple[str | None, str]:
    """Return the modality that a stream's path tells, and its other parts as its clip's name."""
    parts = list(path.relative_to(root).parts or [root.name])
    if not path.is_dir():
        parts[-1] = path.stem

    # The innermost part that is a modality's name counts, unless the file has a tag: `a_depth.mkv`.
    # Neither counts if the file cannot hold that modality.
    tag = re.fullmatch(rf"(.+?)[-_. ]({'|'.join((*MODALITY_WORDS, *own))})", parts[-1], re.I)
    if tag and modality_named(parts[-1], own) is None and fits(path, _sensor(tag[2], own)):
        parts[-1] = tag[1]
        modality: str | None = _sensor(tag[2], own)
    else:
        named = (modality_named(part, own) for part in [*reversed(parts), root.name])
        modality = next((name for name in named if name and fits(path, name)), None)
    if path.suffix.lower() == ".skeleton" and modality not in own:
        modality = "skeleton"

    name = "/".join(as_name(part) for part in parts if not modality_named(part, own))
    return modality, name or root.stem


def _sensor(word: str, own: Sequence[str]) -> str:
    return modality_named(word, own) or word.lower()


def _sensors_in_names(root: Path, paths: Sequence[Path], wanted: Wanted) -> list[str]:
    """Return the words that tell one clip's files apart, as in `a_wrist.csv` and `a_thigh.csv`.

    Videos such as `a_left.mp4` and `a_right.mp4` are two clips, unless the user names a camera.
    """
    if wanted.names and not wanted.own_names:
        return []

    words_of = defaultdict(list)  # a clip's name -> the last word of each of its files
    candidates = set()
    for path in paths:
        modality, name = _parse(root, path, wanted.own_names, lambda path, modality: True)
        match = None if modality else _LAST_WORD.fullmatch(name)
        folders = [part for part in match[1].split("/") if not split_named(part)] if match else []
        if match and len(folders) > 1:  # a class, and a clip
            name, modality = match[1], match[2].lower()
            if wanted.own_names or _holds_numbers(path):
                candidates.add(modality)
        words_of[name].append(modality)

    everywhere = Counter(word for words in words_of.values() for word in words)
    shared = Counter(word for words in words_of.values() if len(words) > 1 for word in words)
    least = max(2, len(words_of) / 4)
    found = [word for word in candidates if shared[word] >= max(least, everywhere[word] / 2)]
    return sorted(found) if len(found) <= _MOST_FOUND_NAMES else []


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
