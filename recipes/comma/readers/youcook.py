"""YouCook2, its published list for retrieval, and the boxes of YouCook2-Interactions."""

from __future__ import annotations

import logging
from collections import defaultdict
from pathlib import Path

from common import files
from common.delimited import read_delimited
from common.pickles import read_plain_pickle
from common.split_names import split_named

from ..captions import Caption, timed
from ..library import Segment, Split, Splits, Video, rival_of
from .shared import Finder, expecting, video_finder

log = logging.getLogger(__name__)

LABELS = "youcookii_annotations_trainval.json"
QUERIES = "validation_youcook.csv"
SEGMENTS = "final_dataset_segments.pkl"
BOXES = "final_dataset_annotations.pkl"


def read(root: Path, videos: Path) -> Splits:
    find = video_finder(videos)
    has_boxes = (root / SEGMENTS).is_file()
    splits: Splits = defaultdict(Split)

    described = {}
    if has_boxes or (root / LABELS).is_file():
        for name, split, captions in _read_labels(root / LABELS):
            described[name] = captions
            splits[split].videos.append(Video.of(name, find(name), captions))

    if (root / QUERIES).is_file():
        splits["val"].videos = _read_queries(root / QUERIES, find)
    if has_boxes:
        splits["val"].segments = _read_interactions(root, described, find)
    return splits


def _read_labels(path: Path) -> list[tuple[str, str, list[Caption]]]:
    """Return the id, the split and the captions of each video that has any."""
    with expecting(path, "`database`, with a record for each video"):
        records = list(files.read_json(path)["database"].items())

    found = []
    for name, record in records:
        where = f"{path}, video {name}"
        with expecting(where, "`subset`, and `annotations` of `segment` and `sentence`"):
            captions = [
                timed(note["segment"][0], note["segment"][1], note["sentence"], where)
                for note in record["annotations"]
            ]
            if captions:
                found.append((name, split_named(record["subset"]) or "test", captions))
    return found


def _read_queries(path: Path, find: Finder) -> list[Video]:
    queries = defaultdict(list)
    for where, row in read_delimited(path, "video_id"):
        caption = timed(row.get("start"), row.get("end"), row.get("text"), where)
        queries[str(row["video_id"])].append(caption)
    return [Video.of(name, find(name), captions) for name, captions in queries.items()]


def _read_interactions(
    root: Path, described: dict[str, list[Caption]], find: Finder
) -> list[Segment]:
    listing = root / SEGMENTS
    with expecting(listing, "tuples of a video's id, a start and an end"):
        entries = [(str(name), float(start)) for name, start, _ in read_plain_pickle(listing)]
    labels = read_plain_pickle(root / BOXES)

    segments = []
    for name, start in entries:
        captions = described.get(name, [])
        caption = next((caption for caption in captions if caption.start == start), None)
        if caption is None:
            log.warning(
                f"skipped {listing}: video {name} has no segment at {start:g} s in {LABELS}"
            )
            continue

        marks = {}
        where = f"{root / BOXES}, video {name}"
        with expecting(where, "a box of four numbers for each labelled second"):
            for label, box in labels.get(name, {}).items():
                if max(1, start) <= int(label) <= caption.end:
                    x1, y1, x2, y2 = map(float, box)
                    marks[int(label) - 1.0] = [x1, y1, x2, y2]  # labels count frames from 1

        if marks:
            rival = rival_of(caption, captions)
            times, boxes = list(marks), list(marks.values())
            segment = Segment(name, find(name), caption, rival, times, boxes, interactions=True)
            segments.append(segment)

    if len(segments) < len(entries):
        log.warning(
            f"{len(entries) - len(segments)} of the {len(entries)} segments in {listing} "
            "have no sentence or no box"
        )
    return segments
