"""The `<dataset>_<split>.pth` lists of TransVG, ReSC and VLTVG."""

from __future__ import annotations

from pathlib import Path

from common.annotations.record import BoxFormat
from common.errors import UserError
from common.pickles import read_plain_pickle
from common.split_names import split_named

from ..query import Query
from .layout import MORE_SPLITS, ImageFinder, Layout, Splits, choose_box_format, labelled

_FOLDERS = (".", "split", "split/data", "data")
_BOX_FORMATS: dict[str, BoxFormat] = {
    "unc": "xywh",
    "unc+": "xywh",
    "gref": "xywh",
    "gref_umd": "xywh",
    "referit": "xyxy",
    "flickr": "xyxy",
}
_ROW = "(image, mask, box, phrase, attributes) or (image, box, phrase)"


def find_indexes(root: Path) -> dict[str, list[Path]]:
    """Return each dataset's files, from the first folder that has any of them."""
    found: dict[str, list[Path]] = {}
    for inner in _FOLDERS:
        folder = root / inner
        for file in sorted([*folder.glob("[!.]*_*.pth"), *folder.glob("*/[!.]*_*.pth")]):
            dataset, _, split = file.stem.rpartition("_")
            if not split_named(split, MORE_SPLITS):
                continue
            paths = found.setdefault(dataset, [file])
            if file.parent == paths[0].parent and file not in paths:
                paths.append(file)
    return found


def read_index(paths: list[Path], root: Path, layout: Layout) -> Splits:
    splits: Splits = {}
    for path in paths:
        dataset, _, split = path.stem.rpartition("_")
        splits[split_named(split, MORE_SPLITS) or "train"] = _read_file(path, dataset, root, layout)
    return splits


def _read_file(path: Path, dataset: str, root: Path, layout: Layout) -> list[Query]:
    box_format = choose_box_format(_BOX_FORMATS.get(dataset), layout, str(path))
    benchmark = dataset if dataset in _BOX_FORMATS else ""
    rows = read_plain_pickle(path)
    if not isinstance(rows, list):
        raise UserError(f"{path}: expected a list of {_ROW}")

    images = ImageFinder([root, *path.resolve().parents[:4]], layout)
    queries = []
    for number, row in enumerate(rows, 1):
        where = f"{path}, row {number}"
        match row:
            case (str(name), box, str(phrase)) | (str(name), _, box, str(phrase), _):
                query = Query(name, images.find(name), where, phrase, benchmark=benchmark)
                queries.append(labelled(query, box, box_format, layout))
            case _:
                queries.append(Query("", path, where, problem=f"{where}: expected {_ROW}"))
    return queries
