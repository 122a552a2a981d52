"""Grounding datasets as their owners ship them. The layout is recognised from the files that are there."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from common import files
from common.delimited import to_number
from common.errors import UserError
from common.images import is_image
from common.pickles import read_plain_pickle
from common.split_names import split_named
from common.tables import TABLE_SUFFIXES, Row, is_table, read_table

from .query import Box, BoxFormat, Query, corners

log = logging.getLogger(__name__)

Splits = dict[str, list[Query]]

COCO_BENCHMARKS = (
    "refcoco",
    "unc",
    "unc+",
    "gref",
    "gref_umd",
)  # their evaluation images are COCO's training images

_MORE_SPLITS = ("trainval", "testA", "testB")
_INDEX_FORMATS: dict[str, BoxFormat] = {
    **dict.fromkeys(("unc", "unc+", "gref", "gref_umd"), "xywh"),
    **dict.fromkeys(("referit", "flickr"), "xyxy"),
}
_INDEX_FOLDERS = (".", "split", "split/data", "data")
_REFS = {
    "unc": "refcoco/refs(unc).p",
    "unc+": "refcoco+/refs(unc).p",
    "gref": "refcocog/refs(google).p",
    "gref_umd": "refcocog/refs(umd).p",
}
_IMAGE_FOLDERS = (
    *(".", "images", "train2014", "coco/train2014", "images/mscoco/images/train2014"),
    *("other/images/mscoco/images/train2014", "referit/images"),
    *(f"{parent}flickr30k{mark}images" for parent in ("", "Flickr30k/") for mark in "-_"),
)

_IMAGE_COLUMNS = ("image_path", "file_name", "filename", "image_file")
_PHRASE_COLUMNS = (
    "phrase",
    "phrases",
    "expression",
    "captions",
    "answer",
    "sentences",
    "sentence",
    "caption",
    "text",
)
_BOX_COLUMNS: dict[tuple[str, ...], BoxFormat] = {
    ("x1", "y1", "x2", "y2"): "xyxy",
    ("xmin", "ymin", "xmax", "ymax"): "xyxy",
    ("x_min", "y_min", "x_max", "y_max"): "xyxy",
    ("left", "top", "right", "bottom"): "xyxy",
    **{("cx", "cy", *sides): "cxcywh" for sides in (("w", "h"), ("width", "height"))},
    **{
        (*start, *sides): "xywh"
        for start in (("x", "y"), ("left", "top"))
        for sides in (("w", "h"), ("width", "height"))
    },
    **{(f"{stem}_xyxy",): "xyxy" for stem in ("box", "bbox")},
    **{(f"{stem}_xywh",): "xywh" for stem in ("box", "bbox")},
    **{(f"{stem}_cxcywh",): "cxcywh" for stem in ("box", "bbox")},
}
# Both families of RefCOCO copies on the Hub call their box `bbox`. Their other columns tell them apart.
_HUB_FORMATS: dict[tuple[str, ...], BoxFormat] = {
    ("ref_id", "ann_id", "sent_ids", "captions"): "xyxy",  # jxu124
    ("question_id", "answer", "segmentation", "iscrowd"): "xywh",  # lmms-lab
}


@dataclass(frozen=True)
class Layout:
    """What the files cannot say themselves. visual_grounding.py explains each entry."""

    dataset: str | None = None
    image_root: str | None = None
    box_format: BoxFormat | None = None
    relative_boxes: bool = False


def read_dataset(source: str, layout: Layout) -> Splits:
    """Return the unchecked queries of each split that the data has. Data without splits is all "train"."""
    path = Path(source).expanduser()
    if is_table(source):
        splits = _read_tables([source], layout)
    elif path.is_dir():
        splits = _read_folder(path, layout)
    elif path.is_file() and path.suffix == ".pth":
        splits = _read_index([path], path.parent, layout)
    elif path.is_file() and path.suffix == ".p":
        splits = _read_refs(path, layout)
    else:
        raise UserError(
            f"{source}: {'not a table, index or refs file' if path.exists() else 'no such file or folder'}"
        )
    if not any(splits.values()):
        raise UserError(
            f"{source}: no dataset found; docs/visual_grounding.md shows the layouts that are read"
        )
    return {split: queries for split, queries in splits.items() if queries}


def read_inputs(source: str, phrases: Sequence[str], layout: Layout) -> list[Query]:
    """Return unlabelled queries: each of `phrases` on a picture, a folder or a table, or else a table's own."""
    path = Path(source).expanduser()
    if is_table(source):
        queries = []
        for row, picture in _rows(source, layout):
            queries += [
                dataclasses.replace(picture, phrase=phrase)
                for phrase in phrases or _row_phrases(row)
            ]
        return list({(q.image, q.phrase): q for q in queries}.values()) if phrases else queries
    if not path.exists():
        raise UserError(f"{source}: no such file or folder")
    if not phrases:
        raise UserError(
            'say what to find with --phrase "...", or give --input a table with a `phrase` column'
        )
    pictures = (
        {f.relative_to(path).as_posix(): f for f in files.walk(path) if is_image(f)}
        if path.is_dir()
        else {}
    )
    if path.is_dir() and not pictures:
        raise UserError(f"{source}: no images in this folder")
    return [
        Query(name, file, str(file), phrase)
        for name, file in (pictures or {path.name: path}).items()
        for phrase in phrases
    ]


def _read_folder(root: Path, layout: Layout) -> Splits:
    """Index files come first, then the original release, then tables."""
    found: dict[str, list[Path]] = defaultdict(list)
    for folder in (root / inner for inner in _INDEX_FOLDERS):
        for file in sorted([*folder.glob("[!.]*_*.pth"), *folder.glob("*/[!.]*_*.pth")]):
            name, _, split = file.stem.rpartition("_")
            if split_named(split, _MORE_SPLITS) and (
                not found[name] or found[name][0].parent == file.parent
            ):
                found[name] += [file] if file not in found[name] else []
    for name, place in _REFS.items():
        # The folder may be the release's own, or hold it.
        for file in (root / place, root.resolve().parent / place):
            if name not in found and file.is_file() and root.resolve() in file.resolve().parents:
                found[name] = [file]
    if not found and (refs := sorted(root.glob("refs(*).p"))):
        if len(refs) > 1:
            raise UserError(
                f"{root} holds {' and '.join(file.name for file in refs)}: give --data one of these files"
            )
        return _read_refs(refs[0], layout)
    if not found:
        tables = [
            f for inner in (root, root / "data") if inner.is_dir() for f in files.visible(inner)
        ]
        tables = [file for file in tables if file.suffix.lower() in TABLE_SUFFIXES]
        named = [file for file in tables if _split_of_file(file)]
        if not named and len(tables) > 1:
            raise UserError(
                f"{root} holds several tables, none named for a split: give --data one of them"
            )
        for file in sorted(set(tables) - set(named)) if named else []:
            log.warning(f"passed over {file}, whose name is no split's")
        return _read_tables([str(file) for file in named or tables], layout)
    if layout.dataset not in found and (layout.dataset or len(found) > 1):
        missing = f"has no {layout.dataset}; it " if layout.dataset else ""
        raise UserError(f"{root} {missing}holds {', '.join(found)}: choose with --dataset")
    chosen = found[layout.dataset or next(iter(found))]
    return (
        _read_refs(chosen[0], layout)
        if chosen[0].suffix == ".p"
        else _read_index(chosen, root, layout)
    )


def _read_index(paths: list[Path], root: Path, layout: Layout) -> Splits:
    """The `<dataset>_<split>.pth` lists of TransVG, ReSC and VLTVG."""
    splits: Splits = {}
    for path in paths:
        dataset, _, split = path.stem.rpartition("_")
        box_format = _box_format(_INDEX_FORMATS.get(dataset), layout, str(path))
        rows, benchmark = read_plain_pickle(path), dataset if dataset in _INDEX_FORMATS else ""
        if not isinstance(rows, list):
            raise UserError(
                f"{path}: expected a list of (image, mask, box, phrase, attributes) or (image, box, phrase)"
            )
        images = _ImageFinder([root, *path.resolve().parents[:4]], layout)
        queries = splits[split_named(split, _MORE_SPLITS) or "train"] = []
        for number, row in enumerate(rows, 1):
            where = f"{path}, row {number}"
            match row:
                case (str(name), box, str(phrase)) | (str(name), _, box, str(phrase), _):
                    query = Query(name, images.find(name), where, phrase, benchmark=benchmark)
                    queries.append(_labelled(query, box, box_format, layout))
                case _:
                    problem = f"{where}: expected (image, mask, box, phrase, attributes) or (image, box, phrase)"
                    queries.append(Query("", path, where, problem=problem))
    return splits


def _read_refs(path: Path, layout: Layout) -> Splits:
    """The original release: `refs(*).p` names annotations of the COCO-style `instances.json` beside it."""
    listing, box_format = path.with_name("instances.json"), _box_format("xywh", layout, str(path))
    instances, refs = files.read_json(listing), read_plain_pickle(path)
    try:
        names = {image["id"]: image["file_name"] for image in instances["images"]}
        boxes = {annotation["id"]: annotation["bbox"] for annotation in instances["annotations"]}
    except (KeyError, TypeError):
        raise UserError(
            f"{listing}: expected `images` with id and file_name, `annotations` with id and bbox"
        ) from None
    if not isinstance(refs, list):
        raise UserError(f"{path}: expected a list of refs")
    images = _ImageFinder(path.resolve().parents[:2], layout)
    splits: Splits = defaultdict(list)
    for number, ref in enumerate(refs, 1):
        where = f"{path}, row {number}"
        try:
            split, phrases = (
                str(ref["split"]),
                [str(sentence["sent"]) for sentence in ref["sentences"]],
            )
            name, box = names.get(ref["image_id"]), boxes.get(ref["ann_id"])
        except (KeyError, TypeError):
            raise UserError(
                f"{where}: a ref needs split, image_id, ann_id, and sentences with `sent`"
            ) from None
        if name is None or box is None:
            problem = f"{where}: {listing.name} lacks image {ref['image_id']} or annotation {ref['ann_id']}"
            query = Query("", path, where, problem=problem)
        else:
            query = _labelled(
                Query(name, images.find(name), where, benchmark="refcoco"), box, box_format, layout
            )
        splits[split_named(split, _MORE_SPLITS) or split] += [
            dataclasses.replace(query, phrase=p) for p in phrases
        ]
    return splits


def _read_tables(sources: list[str], layout: Layout) -> Splits:
    splits: Splits = defaultdict(list)
    for source in sources:
        columns: tuple[str, ...] = ()
        default_split = (Path(source).is_file() and _split_of_file(Path(source))) or "train"
        for row, picture in _rows(source, layout):
            if not columns:
                columns, box_format = _box_columns(row, layout, source)
            if any(row.values.keys() >= set(marks) for marks in _HUB_FORMATS):
                picture = dataclasses.replace(picture, benchmark="refcoco")
            cells = [row.values.get(column) for column in columns]
            query = _labelled(picture, cells if len(cells) > 1 else cells[0], box_format, layout)
            splits[row.split or default_split] += [
                dataclasses.replace(query, phrase=p) for p in _row_phrases(row)
            ]
    return splits


def _split_of_file(path: Path) -> str | None:
    """`train.csv`, `birds_val.jsonl` and `testA-00000-of-00002.parquet` all name a split."""
    named = (split_named(word, _MORE_SPLITS) for word in re.split(r"[\W_]+", path.stem))
    return next(filter(None, named), None)


def _rows(source: str, layout: Layout) -> Iterator[tuple[Row, Query]]:
    path = Path(source).expanduser()
    folder = path.parent if path.is_file() else path if path.is_dir() else Path()
    images = _ImageFinder(
        [folder, folder.parent] if folder.name == "data" else [folder], layout
    )  # as on the Hub
    for row in read_table(source, _IMAGE_COLUMNS, _MORE_SPLITS):
        if isinstance(row.image, Path):
            yield row, Query(row.name, images.find(row.name), row.where)
        else:
            yield row, Query(str(row.values.get("file_name") or row.name), row.image, row.where)


def _row_phrases(row: Row) -> list[str]:
    column = next((name for name in _PHRASE_COLUMNS if name in row.values), None)
    if column is None:
        raise UserError(
            f"{row.where}: no `phrase` column among {', '.join(['image', *row.values])}"
        )
    cell = row.values[column]
    if isinstance(cell, str) and re.fullmatch(
        r"\[\s*['\"{].*\]", cell, re.DOTALL
    ):  # a list, saved in a CSV file
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell)
    entries = [
        entry.get("sent") if isinstance(entry, dict) else entry
        for entry in (cell if isinstance(cell, list) else [cell])
    ]
    return ["" if entry is None else str(entry) for entry in entries] or [""]


def _box_columns(row: Row, layout: Layout, source: str) -> tuple[tuple[str, ...], BoxFormat]:
    for columns, implied in _BOX_COLUMNS.items():
        if row.values.keys() >= set(columns):
            if columns[0] == "x" and layout.box_format == "cxcywh":  # YOLO's names for a centre
                return columns, "cxcywh"
            return columns, _box_format(implied, layout, source)
    for column in ("box", "bbox"):
        if column in row.values:
            known = next(
                (kind for marks, kind in _HUB_FORMATS.items() if row.values.keys() >= set(marks)),
                None,
            )
            return (column,), _box_format(known, layout, source)
    raise UserError(
        f"{source}: no box among the columns {', '.join(['image', *row.values])}; "
        "use x1, y1, x2, y2, or x, y, w, h, or `box` with --box_format"
    )


def _box_format(implied: BoxFormat | None, layout: Layout, source: str) -> BoxFormat:
    if implied and layout.box_format not in (None, implied):
        raise UserError(f"{source} holds {implied} boxes, but --box_format is {layout.box_format}")
    if box_format := implied or layout.box_format:
        return box_format
    raise UserError(
        f"{source}: nothing says what a box's four numbers mean; pass --box_format xyxy, xywh or cxcywh"
    )


def _labelled(query: Query, box: Any, box_format: BoxFormat, layout: Layout) -> Query:
    try:
        return dataclasses.replace(
            query, box=_parse_box(box, box_format, query.where), relative=layout.relative_boxes
        )
    except UserError as error:
        return dataclasses.replace(query, problem=str(error))


def _parse_box(box: Any, box_format: BoxFormat, where: str) -> Box:
    """A box is a list, or text such as `[1, 2, 3, 4]`, `1 2 3 4` or `1,5;2;3;4`."""
    if isinstance(box, str):
        words = re.findall(r"[^\s;\[\]()]+", re.sub(r",\s", " ", box))
        box = words if len(words) == 4 else re.findall(r"[^\s,;\[\]()]+", box)
    if not isinstance(box, list | tuple) or len(box) != 4:
        raise UserError(
            f"{where}: a box needs four numbers, but this is {'empty' if box is None else box}"
        )
    numbers = [
        float(value) if isinstance(value, int | float) else to_number(value, where) for value in box
    ]
    if not all(map(math.isfinite, numbers)):
        raise UserError(f"{where}: the box {numbers} is not finite")
    return corners(numbers, box_format)


class _ImageFinder:
    """Looks for a name under --image_root, or else near the labels, in the folders that the benchmarks use."""

    def __init__(self, near: Sequence[Path], layout: Layout) -> None:
        self.roots = [Path(layout.image_root).expanduser()] if layout.image_root else list(near)
        if not self.roots[0].is_dir():
            raise UserError(f"--image_root {layout.image_root}: no such folder")
        places = (
            root / inner / name
            for root in self.roots
            for inner in (".", "data", "ln_data")
            for name in _IMAGE_FOLDERS
        )
        self.folders = [folder for folder in dict.fromkeys(places) if folder.is_dir()]
        self.find = functools.cache(self._find)

    def _find(self, name: str) -> Path:
        # Hub tables say coco/train2014/NAME, for people who have only train2014. Other folders tell namesakes apart.
        short = PurePosixPath(name).name if "train2014/" in name else name
        for folder in self.folders:
            for file in map(files.spelled, (folder / name, folder / short)):
                if file.is_file():
                    return file
        return self.roots[0] / name
