"""Finding clips: in a benchmark, in a folder per class, or in a table with a column per modality."""

from __future__ import annotations

import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.errors import UserError
from common.images import is_image
from common.samples import digest
from common.tables import is_table, read_records, split_named
from common.video import is_video

from .benchmarks import NTU_ID, is_clip_folder, read_benchmark
from .clip import Clip, Collection, Stream
from .config import MODALITY_WORDS, in_order, modality_named
from .streams import ARRAY_SUFFIXES, natural

log = logging.getLogger(__name__)

_TABLE_NAMES = ("clips.csv", "metadata.csv", "metadata.jsonl")
_PICKLED = re.compile(rf"{NTU_ID.pattern}\.skeleton\.npy")
_TAGGED = re.compile(rf"(?:(.*)[-_. ])?({'|'.join(MODALITY_WORDS)})", re.IGNORECASE)


def read_collection(source: str, protocol: str, labelled: bool, wanted: Sequence[str] = ()) -> Collection:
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
    paths = list(_search(path, set())) if path.is_dir() else [path]
    found = read_benchmark(paths, protocol) or _read_folder(path, paths, labelled, untagged)
    if not found.clips:
        hint = "docs/action_recognition.md shows the layouts that are read"
        if any(_PICKLED.fullmatch(file.name) for file in paths):
            hint = "`.skeleton.npy` files are pickles, so use the `.skeleton` text files"
        raise UserError(f"{source}: no clips found; {'; '.join(found.notes) or hint}")
    for note in found.notes:
        log.warning(note)
    return found


def read_excluded(source: str) -> set[str]:
    """Return the ids in the list of NTU clips whose skeletons are missing."""
    ids = {match[0] for match in NTU_ID.finditer(files.read_text(Path(source).expanduser()).upper())}
    if not ids:
        raise UserError(f"{source}: holds no clip ids such as S001C002P003R002A013")
    return ids


def _search(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield every file that may be a stream, and every folder that holds frames and no such file."""
    if is_clip_folder(folder):
        yield folder
        return
    above, entries, found = seen | {folder.resolve()}, files.visible(folder), False
    for path in entries:
        inside: Iterable[Path] = []
        if path.is_dir():
            passed_over = path.resolve() in above or (path / ".lock").is_file()  # a loop of links, or a run's output
            inside = [] if passed_over else _search(path, above)
        elif is_video(path) or path.suffix.lower() in (".skeleton", *ARRAY_SUFFIXES):
            inside = [path]
        for stream in inside:
            found = True
            yield stream
    if not found and any(map(is_image, entries)):
        yield folder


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
    clips: dict[str, Clip] = {}
    strays = []
    for path, (modality, parts) in parsed.items():
        if path.suffix.lower() in ARRAY_SUFFIXES and not modality and untagged == "rgb" and path != root:
            continue  # any kind of numbers might be in there
        name, split = "/".join(parts) or root.stem, next(filter(None, map(split_named, parts[:-1])), None)
        classes = [part for part in parts[:-1] if not split_named(part)]
        if labelled and not classes:
            strays.append(path)
            continue
        clip = clips.setdefault(name, Clip(name, str(root / name), {}, classes[0] if labelled else None, split))
        modality = modality or untagged
        if (first := clip.streams.setdefault(modality, Stream(path)).path) != path:
            raise UserError(f"{first} and {path} are both the {modality} of the clip {name}")
    notes = [f"ignored {len(strays)} clip(s) outside any class's folder, such as {path}" for path in strays[:1]]
    return Collection([clips[name] for name in sorted(clips, key=natural)], _classes(clips.values()), notes=notes)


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
                streams[modality] = Stream(_file_of(cell, path if path.is_dir() else path.parent, where, column))
        label, name, subject = (
            next((_text(values[key]) for key in keys if values.get(key) not in (None, "")), None)
            for keys in (("label", "class", "action"), ("id", "clip", "name"), ("subject", "performer", "group"))
        )
        if labelled and not values.keys() & {"label", "class", "action"}:
            raise UserError(f"{source}: no `label` column among {', '.join(values)}")
        if name is None:
            cells = (c for key, c in values.items() if modality_named(key) or key in ("video", "file_name"))
            name = next((cell for cell in cells if cell and isinstance(cell, str)), f"row_{len(clips) + 1}")
        clips.append(Clip(name, where, streams, label if labelled else None, split, subject))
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
        except (TypeError, ValueError):
            raise UserError(f"{where}: `{column}` must name a file, or hold a video or an array") from None
        content, suffix = buffer.getvalue(), ".npy"
    import datasets

    path = Path(datasets.config.HF_DATASETS_CACHE, "clips", digest([content]) + suffix)
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = files.partial(path.with_suffix(f".{os.getpid()}"))
        draft.write_bytes(content)
        try:
            os.link(draft, path)  # unlike a rename, this leaves alone a copy that another process is reading
        except OSError:
            if not path.is_file():
                draft.replace(path)
        draft.unlink(missing_ok=True)
    return path


def _text(value: Any) -> str:
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def _classes(clips: Iterable[Clip]) -> tuple[str, ...]:
    names = sorted({clip.label for clip in clips if clip.label}, key=lambda name: (natural(name), name))
    for first, second in pairwise(names):
        if natural(first) == natural(second):
            log.warning(f"`{first}` and `{second}` count as two classes")
    return tuple(names)
