"""Finding clips: in a benchmark, in a folder per class, or in a table with a column per modality."""

from __future__ import annotations

import dataclasses
import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.errors import UserError
from common.files import natural
from common.samples import digest
from common.split_names import split_named, splits_of_paths
from common.tables import is_table, read_records

from . import demo
from .arrays import ARRAY_SUFFIXES
from .benchmarks import NTU_ID, is_named_as_benchmark, read_benchmark
from .clip import Clip, Collection, Stream
from .config import MODALITY_WORDS, in_order, modality_named
from .search import Search

log = logging.getLogger(__name__)

_TABLE_NAMES = ("clips.csv", "metadata.csv", "metadata.jsonl")
_PICKLED = re.compile(rf"{NTU_ID.pattern}\.skeleton\.npy")
_TAGGED = re.compile(rf"(?:(.*)[-_. ])?({'|'.join(MODALITY_WORDS)})", re.IGNORECASE)


def read_collection(
    source: str, protocol: str, labelled: bool, wanted: Sequence[str] = ()
) -> Collection:
    """Return the clips of `source`.

    A stream whose name tells no modality is RGB, unless only one modality is `wanted` and no name tells that one.
    """
    only = in_order(wanted)
    untagged = only[0] if len(only) == 1 else "rgb"
    path = Path(source).expanduser()
    table = next((str(path / name) for name in _TABLE_NAMES if (path / name).is_file()), source)
    if is_table(table):
        return _read_table(table, labelled, untagged)
    if not path.exists():
        raise UserError(f"{source}: no such file or folder")
    path = Path(os.path.abspath(path))  # noqa: PTH100 (a link's own name may be what tells the clip)
    search = Search(path)
    found = read_benchmark(search.streams, protocol)
    if found is None:
        found = _read_folder(path, search.streams, labelled, untagged)
    elif labelled:
        found = _with_marked_splits(found, path)
    else:
        # Arrays beside a benchmark are its other sensors, but any further video is an input too.
        rest = [
            p
            for p in search.streams
            if not is_named_as_benchmark(p) and p.suffix.lower() not in ARRAY_SUFFIXES
        ]
        found = dataclasses.replace(
            found, clips=found.clips + _read_folder(path, rest, labelled, untagged).clips
        )

    if not found.clips:
        hint = "docs/action_recognition.md shows the layouts that are read"
        if any(_PICKLED.fullmatch(file.name) for file in search.streams):
            hint = "`.skeleton.npy` files are pickles, so use the `.skeleton` text files"
        raise UserError(f"{source}: no clips found; {'; '.join(found.notes) or hint}")
    for note in [*found.notes, *_passed_over(search, found)]:
        log.warning(note)
    return found


def read_excluded(source: str) -> set[str]:
    """Return the ids in the list of NTU clips whose skeletons are missing."""
    ids = {
        match[0] for match in NTU_ID.finditer(files.read_text(Path(source).expanduser()).upper())
    }
    if not ids:
        raise UserError(f"{source}: holds no clip ids such as S001C002P003R002A013")
    return ids


def _passed_over(search: Search, found: Collection) -> list[str]:
    used = {stream.path for clip in found.clips for stream in clip.streams.values()}
    kinds = {
        "file(s) or folder(s) that belong to no clip": [
            path for path in search.streams if path not in used
        ],
        "file(s) that are neither a video, an array, a skeleton nor a clip's frame": search.others,
        "link(s) to a folder that is read under another name": search.repeats,
    }
    return [
        f"passed over {len(paths)} {kind}, such as {paths[0].relative_to(search.root)}"
        for kind, paths in kinds.items()
        if paths
    ]


def _with_marked_splits(found: Collection, root: Path) -> Collection:
    """Folders such as train/ and test/ outrank a benchmark's official split."""
    paths = [
        stream.path.relative_to(root).as_posix()
        for clip in found.clips
        for stream in clip.streams.values()
    ]
    marks = iter(splits_of_paths(paths, root))
    marked = []
    for clip in found.clips:
        splits = {next(marks) for _ in clip.streams} - {None}
        if len(splits) > 1:
            raise UserError(
                f"{root}: the files of {clip.name} are in the folders of different splits"
            )
        marked.append(dataclasses.replace(clip, split=splits.pop()) if splits else clip)
    if marked == found.clips:
        return found
    note = f"the folders' names give the splits, which are not the official ones ({found.protocol})"
    return dataclasses.replace(found, clips=marked, protocol="", notes=[*found.notes, note])


def _parse(root: Path, path: Path) -> tuple[str | None, list[str]]:
    """Return the modality that a stream's path tells, and its other parts."""
    parts = list(path.relative_to(root).parts or [root.name])
    parts[-1] = parts[-1] if path.is_dir() else path.stem
    modality = next(filter(None, map(modality_named, [*parts[::-1], root.name])), None)
    if (tag := _TAGGED.fullmatch(parts[-1])) and tag[1]:
        parts[-1], modality = tag[1], modality_named(tag[2])
    if path.suffix.lower() == ".skeleton":
        modality = "skeleton"
    return modality, [_text(part) for part in parts if not modality_named(part)]


def _read_folder(root: Path, paths: Sequence[Path], labelled: bool, untagged: str) -> Collection:
    """A path's parts may name a split and a modality, in any order. What remains is the class and the clip."""
    parsed = {path: _parse(root, path) for path in paths if not _PICKLED.fullmatch(path.name)}
    if any(modality == untagged for modality, _ in parsed.values()):
        untagged = "rgb"
    if untagged == "rgb":  # any kind of numbers might be in an array that names no modality
        unknown = {
            path for path in parsed if path.suffix.lower() in ARRAY_SUFFIXES and path != root
        }
        parsed = {path: entry for path, entry in parsed.items() if entry[0] or path not in unknown}

    names = {path: "/".join(parts) or root.stem for path, (_, parts) in parsed.items()}
    in_folders = [name for name in names.values() if "/" in name and labelled]
    splits = dict(zip(in_folders, splits_of_paths(in_folders, root), strict=True))
    labels, notes = _labels(in_folders)

    clips: dict[str, Clip] = {}
    strays = []
    for path, name in names.items():
        if labelled and name not in labels:
            strays.append(name)
            continue
        clip = clips.setdefault(
            name, Clip(name, str(root / name), {}, labels.get(name), splits.get(name))
        )
        modality = parsed[path][0] or untagged
        if (first := clip.streams.setdefault(modality, Stream(path)).path) != path:
            raise UserError(f"{first} and {path} are both the {modality} of the clip {name}")
    notes += [
        f"ignored {len(strays)} clip(s) outside any class's folder, such as {name}"
        for name in strays[:1]
    ]
    return Collection(
        [clips[name] for name in sorted(clips, key=natural)], _classes(clips.values()), notes=notes
    )


def _labels(names: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the class of each clip that has one, and notes. It is the first folder that names no split."""
    folders = {name: name.split("/")[:-1] for name in names}
    above = {
        name: list(takewhile(lambda part: not split_named(part), parts))
        for name, parts in folders.items()
    }
    marked = [name for name in names if above[name] != folders[name]]

    # A folder that holds all the splits, as in videos/train/wave/, is no class.
    levels = zip(*(above[name] for name in marked), strict=False)
    wrapper = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]

    labels, unclear = {}, []
    for name, parts in folders.items():
        candidates = [part for part in parts if not split_named(part)]
        if candidates[: len(wrapper)] == wrapper and len(candidates) > len(wrapper):
            candidates = candidates[len(wrapper) :]
        if candidates:
            labels[name] = candidates[0]
        if len(candidates) > 1:
            unclear.append(name)
    notes = [
        f"{len(unclear)} clip(s) are in several folders, and the first is taken as the class: {labels[name]} for {name}"
        for name in unclear[:1]
    ]
    return labels, notes


def _read_table(source: str, labelled: bool, untagged: str) -> Collection:
    path = Path(source).expanduser()
    clips: list[Clip] = []
    for where, split, values in read_records(source, [*MODALITY_WORDS, "video", "file_name"]):
        streams, plain = {}, "rgb" if untagged in map(modality_named, values) else untagged
        for column, cell in values.items():
            modality = plain if column in ("video", "file_name") else modality_named(column)
            if modality in streams and cell:
                raise UserError(f"{where}: two columns give the {modality}")
            if modality and cell:
                streams[modality] = Stream(
                    _file_of(cell, path if path.is_dir() else path.parent, where, column)
                )
        label, name, subject = (
            next((_text(values[key]) for key in keys if values.get(key) not in (None, "")), None)
            for keys in (
                ("label", "class", "action"),
                ("id", "clip", "name"),
                ("subject", "performer", "group"),
            )
        )
        if labelled and not values.keys() & {"label", "class", "action"}:
            raise UserError(f"{source}: no `label` column among {', '.join(values)}")
        if name is None:
            cells = (
                c
                for key, c in values.items()
                if modality_named(key) or key in ("video", "file_name")
            )
            name = next(
                (cell for cell in cells if cell and isinstance(cell, str)), f"row_{len(clips) + 1}"
            )
        clips.append(Clip(name, where, streams, label if labelled else None, split, subject))
    if clips and all(NTU_ID.fullmatch(clip.name) and clip.label in demo.CLASSES for clip in clips):
        return Collection(clips, _classes(clips), "stretch")  # the demo stands in for a benchmark
    return Collection(clips, _classes(clips))


def _file_of(cell: Any, folder: Path, where: str, column: str) -> Path:
    """Return the path that a cell names. A video or array inside the table is written out, for the decoders."""
    if isinstance(cell, dict) and not cell.get("bytes"):
        cell = cell.get("path")
    if isinstance(cell, str):
        return files.spelled(folder / Path(cell.strip().replace("\\", "/")).expanduser())
    if isinstance(cell, dict):
        content, suffix = cell["bytes"], Path(cell.get("path") or "").suffix or ".mp4"
    else:
        try:
            np.save(buffer := io.BytesIO(), np.array(cell, np.float32))
        except (TypeError, ValueError, OverflowError):
            raise UserError(
                f"{where}: `{column}` must name a file, or hold a video or an array"
            ) from None
        content, suffix = buffer.getvalue(), ".npy"
    import datasets

    path = Path(datasets.config.HF_DATASETS_CACHE, "clips", digest([content]) + suffix)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = files.partial(path.with_suffix(f".{os.getpid()}"))
        draft.write_bytes(content)
        try:
            os.link(
                draft, path
            )  # unlike a rename, this leaves alone a copy that another process is reading
        except OSError:
            if not path.is_file():
                draft.replace(path)
        draft.unlink(missing_ok=True)
    return path


def _text(value: Any) -> str:
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def _classes(clips: Iterable[Clip]) -> tuple[str, ...]:
    names = sorted(
        {clip.label for clip in clips if clip.label}, key=lambda name: (natural(name), name)
    )
    for first, second in pairwise(names):
        if natural(first) == natural(second):
            log.warning(f"`{first}` and `{second}` count as two classes")
    return tuple(names)
