"""Finding clips: in a benchmark, a folder per class, or a table with a column per modality."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from common import files
from common.errors import UserError
from common.split_names import splits_of_paths
from common.tables import is_table

from .. import formats
from ..arrays import ARRAY_SUFFIXES
from ..benchmarks import NTU_ID, is_named_as_benchmark, read_benchmark
from ..clip import Collection
from ..search import Search
from ..sensors import Kind, in_order
from .folder import PICKLED, read_folder
from .table import read_clip_table
from .wanted import Wanted

log = logging.getLogger(__name__)

_TABLE_NAMES = ("clips.csv", "metadata.csv", "metadata.jsonl")


def read_collection(
    source: str,
    protocol: str,
    labelled: bool,
    wanted: Sequence[str] = (),
    kinds: Mapping[str, Kind] | None = None,
) -> Collection:
    """Return the clips of `source`.

    A file whose name tells no sensor goes to the `wanted` one that its content fits. `kinds` has
    those of the user's own sensors, where they are known.
    """
    sensors = Wanted(in_order(wanted), kinds or {})

    path = Path(source).expanduser()
    table = next((str(path / name) for name in _TABLE_NAMES if (path / name).is_file()), source)
    is_one_clip = not labelled and path.is_file() and formats.kind_of(path) is not None
    if not is_one_clip and is_table(table):
        return read_clip_table(table, labelled, sensors)
    if not path.exists():
        raise UserError(f"{source}: no such file or folder")

    # Links stay unresolved, as a link's own name may be what tells the clip.
    search = Search(Path(os.path.abspath(path)))  # noqa: PTH100
    found = _read_files(search, protocol, labelled, sensors)
    if not found.clips:
        hint = "docs/action_recognition.md shows the layouts that are read"
        if any(PICKLED.fullmatch(file.name) for file in search.streams):
            hint = "`.skeleton.npy` files are pickles, so use the `.skeleton` text files"
        raise UserError(f"{source}: no clips found; {'; '.join(found.notes) or hint}")

    for note in found.notes:
        log.warning(note)
    _warn_of_unused(search, found)
    return found


def read_excluded(source: str) -> set[str]:
    """Return the ids in the list of NTU clips whose skeletons are missing."""
    text = files.read_text(Path(source).expanduser())
    ids = {match[0] for match in NTU_ID.finditer(text.upper())}
    if not ids:
        raise UserError(f"{source}: holds no clip ids such as S001C002P003R002A013")
    return ids


def _read_files(search: Search, protocol: str, labelled: bool, wanted: Wanted) -> Collection:
    benchmark = read_benchmark(search.streams, protocol)
    if benchmark is None:
        return read_folder(search.root, search.streams, labelled, wanted)
    if labelled:
        return _with_marked_splits(benchmark, search.root)

    # Arrays beside a benchmark are its other sensors, but any further video is an input too.
    rest = [
        path
        for path in search.streams
        if not is_named_as_benchmark(path) and path.suffix.lower() not in ARRAY_SUFFIXES
    ]
    further = read_folder(search.root, rest, labelled, wanted)
    return dataclasses.replace(benchmark, clips=benchmark.clips + further.clips)


def _warn_of_unused(search: Search, found: Collection) -> None:
    def warn(paths: Sequence[Path], kind: str) -> None:
        if paths:
            example = paths[0].relative_to(search.root)
            log.warning(f"passed over {len(paths)} {kind}, such as {example}")

    used = {stream.path for clip in found.clips for stream in clip.streams.values()}
    unused = [path for path in search.streams if path not in used]
    warn(unused, "file(s) or folder(s) that belong to no clip")
    warn(search.others, "file(s) that are in no format of a sensor")
    warn(search.repeats, "link(s) to a folder that is read under another name")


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
