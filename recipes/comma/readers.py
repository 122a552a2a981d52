"""Narrated videos as their owners ship them. The layout is recognised from the files that are there."""

from __future__ import annotations

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import files
from common.delimited import read_delimited, to_number
from common.errors import UserError
from common.pickles import read_plain_pickle
from common.samples import check_all
from common.split_names import split_named, splits_of_cells, splits_of_paths
from common.tables import Row, is_table, read_table
from common.video import is_video

from .captions import CAPTION_SUFFIXES, WHOLE, Caption, seconds, timed
from .library import Segment, Split, Video, rival_of

log = logging.getLogger(__name__)

HOWTO_LIST, HOWTO_CLIPS = "howto100m_videos.csv", "training_clips.pkl"
YOUCOOK_LABELS, YOUCOOK_QUERIES = "youcookii_annotations_trainval.json", "validation_youcook.csv"
INTERACTION_SEGMENTS, INTERACTION_BOXES = (
    "final_dataset_segments.pkl",
    "final_dataset_annotations.pkl",
)
MSRVTT_TEST = "msrvtt_test.csv"
_PREFERRED = (".mp4", ".mkv", ".webm")
_CORNERS = ("x1", "y1", "x2", "y2")

Splits = dict[str, Split]


def read_dataset(
    source: str, video_root: str | None, caption_root: str | None, skip_bad: bool
) -> Splits:
    """Return each split that the data has. Data without splits is all "train". No video is opened."""
    path = Path(source).expanduser()
    root = path.parent if path.is_file() else path
    videos = _folder(video_root, "--video_root")
    benchmarks: dict[tuple[str, ...], Callable[[], Splits]] = {
        (HOWTO_LIST,): lambda: _read_howto(root, videos, _folder(caption_root, "--caption_root")),
        (YOUCOOK_LABELS, YOUCOOK_QUERIES, INTERACTION_SEGMENTS): lambda: _read_youcook(
            root, _finder(videos or root)
        ),
        (MSRVTT_TEST,): lambda: _read_msrvtt(root, _finder(videos or root)),
        ("val_1.json", "train_modified.json", "train.json"): lambda: _read_activitynet(
            root, _finder(videos or root)
        ),
    }
    for names, read in benchmarks.items():
        if (
            path.name in names[:2]
            if path.is_file()
            else any((root / name).is_file() for name in names)
        ):
            splits = read()
            for split in splits.values():
                split.layout = "howto100m" if HOWTO_LIST in names else "benchmark"
            break
    else:
        if is_table(source):
            rows = read_table(source, ("video_path", "file_name", "path"), image_column="video")
            splits = _read_rows(list(rows), videos, skip_bad)
        elif path.is_dir():
            splits = _read_folder(path, skip_bad)
        else:
            raise UserError(
                f"{source}: {'not a folder or a table' if path.exists() else 'no such file or folder'}"
            )
    if not (found := {name: split for name, split in splits.items() if split.videos}):
        raise UserError(
            f"{source}: no narrated videos found; docs/narration_grounding.md shows the layouts"
        )
    return found


def _folder(given: str | None, option: str) -> Path | None:
    if given is not None and not Path(given).expanduser().is_dir():
        raise UserError(f"{option} {given}: no such folder")
    return None if given is None else Path(given).expanduser()


def _finder(root: Path) -> Callable[[str], Path]:
    """Return a function from a video's id to its file, in whichever folder below `root` and whichever format."""
    found = [path for path in files.walk(root) if is_video(path)]
    found.sort(
        key=lambda path: (*_PREFERRED, path.suffix.lower()).index(path.suffix.lower()), reverse=True
    )
    by_id = {path.stem: path for path in found}
    return lambda name: (
        by_id.get(name) or by_id.get(name.removeprefix("v_")) or root / f"{name}.mp4"
    )


@contextmanager
def _expecting(where: object, what: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise UserError(f"{where}: expected {what}") from None


def _read_howto(root: Path, videos: Path | None, captions: Path | None) -> Splits:
    videos = videos or (root / "videos" if (root / "videos").is_dir() else root)
    captions = captions or next(
        (root / n for n in ("howto100m_csv", "captions", "csv") if (root / n).is_dir()), None
    )
    if captions is None:
        raise UserError(
            f"{root}: no `howto100m_csv` folder of captions; name it with --caption_root"
        )
    listed = {}
    for where, row in read_delimited(root / HOWTO_LIST, "video_path"):
        if not (name := (row["video_path"] or "").replace("\\", "/")):
            raise UserError(f"{where}: video_path is empty")
        listed[name.rpartition("/")[2].partition(".")[0]] = name
    chosen: dict[str, list[float]] = defaultdict(list)
    if (root / HOWTO_CLIPS).is_file():
        with _expecting(root / HOWTO_CLIPS, "tuples from a caption's start to its video's id"):
            for clip in read_plain_pickle(root / HOWTO_CLIPS):
                chosen[str(clip[-1])].append(float(clip[0]))
        listed = {key: listed.get(key, f"{key}.mp4") for key in chosen}
    packed = {name[:-4] for name in os.listdir(videos) if name.endswith(".bcf")}  # noqa: PTH208 (a million names)
    found = [
        Video(
            key,
            f"{videos}/{f'{key}.bcf' if key in packed else name}",
            f"{captions}/{key}.csv",
            clips=len(chosen[key]) if chosen else 0,
            starts=json.dumps(chosen[key]) if chosen else "",
        )
        for key, name in listed.items()
    ]
    return _by_split(found, splits_of_cells(list(listed.values()), root / HOWTO_LIST))


def _by_split(videos: Sequence[Video], names: Sequence[str | None]) -> Splits:
    splits: Splits = defaultdict(Split)
    for video, name in zip(videos, names, strict=True):
        splits[name or "train"].videos.append(video)
    return splits


def _read_youcook(root: Path, find: Callable[[str], Path]) -> Splits:
    splits: Splits = defaultdict(Split)
    labels, described = root / YOUCOOK_LABELS, {}
    if labels.is_file() or (root / INTERACTION_SEGMENTS).is_file():
        with _expecting(labels, "`database`, with a record for each video"):
            records = list(files.read_json(labels)["database"].items())
        for name, record in records:
            with _expecting(
                where := f"{labels}, video {name}",
                "`subset`, and `annotations` of `segment` and `sentence`",
            ):
                notes = record["annotations"]
                described[name] = [
                    timed(note["segment"][0], note["segment"][1], note["sentence"], where)
                    for note in notes
                ]
                if described[name]:
                    split = split_named(record["subset"]) or "test"
                    splits[split].videos.append(Video.of(name, find(name), described[name]))
    if (root / YOUCOOK_QUERIES).is_file():  # the list that published retrieval scores use
        queries = defaultdict(list)
        for where, row in read_delimited(root / YOUCOOK_QUERIES, "video_id"):
            queries[str(row["video_id"])].append(
                timed(row.get("start"), row.get("end"), row.get("text"), where)
            )
        splits["val"].videos = [
            Video.of(name, find(name), captions) for name, captions in queries.items()
        ]
    if (root / INTERACTION_SEGMENTS).is_file():
        splits["val"].segments = _read_interactions(root, described, find)
    return splits


def _read_interactions(
    root: Path, described: dict[str, list[Caption]], find: Callable[[str], Path]
) -> list[Segment]:
    listing, labels = root / INTERACTION_SEGMENTS, root / INTERACTION_BOXES
    with _expecting(listing, "tuples of a video's id, a start and an end"):
        entries = [(str(name), float(start)) for name, start, _ in read_plain_pickle(listing)]
    boxes, segments = read_plain_pickle(labels), []
    for name, start in entries:
        caption = next(
            (caption for caption in described.get(name, []) if caption.start == start), None
        )
        if caption is None:
            log.warning(
                f"skipped {listing}: video {name} has no segment at {start:g} s in {YOUCOOK_LABELS}"
            )
            continue
        with _expecting(
            f"{labels}, video {name}", "a box of four numbers for each labelled second"
        ):
            # Label k is of the frame k - 1, counting from 0.
            marks = {
                int(k) - 1.0: box
                for k, box in boxes.get(name, {}).items()
                if max(1, start) <= int(k) <= caption.end
            }
            corners = [
                [float(x1), float(y1), float(x2), float(y2)] for x1, y1, x2, y2 in marks.values()
            ]
        if marks:
            segments.append(
                Segment(
                    name,
                    find(name),
                    caption,
                    rival_of(caption, described[name]),
                    [*marks],
                    corners,
                    True,
                )
            )
    if len(segments) < len(entries):
        log.warning(
            f"{len(entries) - len(segments)} of the {len(entries)} segments in {listing} have no sentence or no box"
        )
    return segments


def _read_msrvtt(root: Path, find: Callable[[str], Path]) -> Splits:
    captions = defaultdict(list)
    for where, row in read_delimited(root / MSRVTT_TEST, "video_id"):
        captions[str(row["video_id"])].append(timed(0, WHOLE, row.get("sentence"), where))
    return {"test": Split([Video.of(name, find(name), found) for name, found in captions.items()])}


def _read_activitynet(root: Path, find: Callable[[str], Path]) -> Splits:
    splits: Splits = {}
    for split, stems in {
        "train": ("train", "train_modified"),
        "val": ("val_1",),
        "test": ("val_2",),
    }.items():
        if path := next(
            (root / f"{stem}.json" for stem in stems if (root / f"{stem}.json").is_file()), None
        ):
            with _expecting(
                path,
                "ActivityNet Captions' record for each video. If this is a table, give it as --data",
            ):
                records = list(files.read_json(path).items())
            splits[split] = Split()
            for name, record in records:
                with _expecting(
                    where := f"{path}, video {name}", "as many `timestamps` as `sentences`"
                ):
                    pairs = zip(record["timestamps"], record["sentences"], strict=True)
                    # A span that runs backwards is turned round: users cannot be asked to mend a benchmark.
                    captions = [
                        timed(max(0, min(times)), max(times), text, where)
                        for times, text in pairs
                        if text.strip()
                    ]
                splits[split].videos += [Video.of(name, find(name), captions)] if captions else []
    return splits


def _read_folder(root: Path, skip_bad: bool) -> Splits:
    """Videos with their captions beside them: `talk.mp4`, and `talk.srt` or `talk.en.vtt`."""
    found = list(files.walk(root))
    stems = {path.with_suffix("") for path in found if is_video(path)}
    texts: dict[Path, list[tuple[Any, ...]]] = defaultdict(list)
    for path in (path for path in found if path.suffix.lower() in CAPTION_SUFFIXES):
        stem = path.with_suffix("")
        owner = stem if stem in stems else stem.with_suffix("")
        texts[owner].append(
            (
                stem != owner,
                not stem.suffix.startswith(".en"),
                CAPTION_SUFFIXES.index(path.suffix.lower()),
                path,
            )
        )
        if owner not in stems and path.suffix.lower() != ".csv":
            log.warning(f"{path}: there is no video of this name")

    def narrated(path: Path) -> Video:
        if not (choices := texts.get(path.with_suffix(""))):
            raise UserError(
                f"{path}: there is no {', '.join(CAPTION_SUFFIXES)} file of captions beside it"
            )
        return Video(path.relative_to(root).as_posix(), str(path), str(min(choices)[-1])).counted()

    if several := [
        min(choices)[-1] for owner, choices in texts.items() if owner in stems and len(choices) > 1
    ]:
        log.warning(
            f"{len(several)} video(s) have several caption files, of which one is read, such as {several[0]}"
        )

    videos = check_all(list(filter(is_video, found)), narrated, skip_bad)
    return _by_split(videos, splits_of_paths([video.name for video in videos], root))


def _read_rows(rows: Sequence[Row], video_root: Path | None, skip_bad: bool) -> Splits:
    """A row for each sentence: `video`, `text`, and optionally `start, end`, and a box at a `time`."""

    def parse(row: Row) -> tuple[Row, Caption, list[float]]:
        cells = row.values
        text = next(
            (cells[name] for name in ("text", "sentence", "caption", "phrase") if name in cells),
            None,
        )
        if text is None:
            raise UserError(f"{row.where}: no sentence in a `text` column")
        caption = timed(
            cells.get("start") or 0,
            WHOLE if cells.get("end") is None else cells["end"],
            text,
            row.where,
        )
        if all(cells.get(name) is None for name in _CORNERS):
            return row, caption, []
        time = seconds(cells.get("time"), f"{row.where}, time")
        x1, y1, x2, y2 = box = [
            to_number(cells.get(name), f"{row.where}, {name}") for name in _CORNERS
        ]
        if not (x1 < x2 and y1 < y2 and caption.start <= time <= caption.end):
            raise UserError(
                f"{row.where}: a box needs an area, and a time between the row's start and end"
            )
        return row, caption, [time, *box]

    grouped: dict[tuple[str, str, Path], dict[Caption, list[list[float]]]] = defaultdict(dict)
    for row, caption, mark in check_all(rows, parse, skip_bad):
        if not isinstance(row.image, Path):
            raise UserError(f"{row.where}: `video` must name a file")
        path = video_root / row.name if video_root else row.image
        grouped[row.split or "train", row.name, path].setdefault(caption, []).extend(
            [mark] if mark else []
        )
    splits: Splits = defaultdict(Split)
    for (split, name, path), captions in grouped.items():
        splits[split].videos.append(Video.of(name, path, captions))
        for caption, marks in captions.items():
            if marks:
                times, boxes = [mark[0] for mark in marks], [mark[1:] for mark in marks]
                splits[split].segments.append(
                    Segment(name, path, caption, rival_of(caption, [*captions]), times, boxes)
                )
    return splits
