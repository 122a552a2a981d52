"""Grounding datasets as their owners ship them. The layout is recognised from the files."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from common import files
from common.errors import UserError
from common.images import images_among
from common.tables import is_table

from ..query import Query
from .index import find_indexes, read_index
from .layout import Layout, Splits
from .refs import PLACES, find_refs, read_refs
from .table import find_tables, read_rows, read_tables, row_phrases

__all__ = ["COCO_BENCHMARKS", "Layout", "Splits", "find_datasets", "read_dataset", "read_inputs"]

# Their evaluation images are COCO's training images.
COCO_BENCHMARKS = ("refcoco", "unc", "unc+", "gref", "gref_umd")


def read_dataset(source: str, layout: Layout) -> Splits:
    """Return the unchecked queries of each split. Data without splits is all "train"."""
    path = Path(source).expanduser()
    if is_table(source):
        splits = read_tables([source], layout)
    elif not path.exists():
        raise UserError(f"{source}: no such file or folder")
    elif path.is_dir():
        splits = _read_folder(path, layout)
    elif path.suffix == ".pth":
        splits = read_index([path], path.parent, layout)
    elif path.suffix == ".p":
        splits = read_refs(path, layout)
    else:
        raise UserError(f"{source}: not a table, index or refs file")

    if not any(splits.values()):
        raise UserError(
            f"{source}: no dataset found; docs/visual_grounding.md shows the layouts that are read"
        )
    return {split: queries for split, queries in splits.items() if queries}


def read_inputs(source: str, phrases: Sequence[str], layout: Layout) -> list[Query]:
    """Return unlabelled queries: each of `phrases` on each image, or else a table's own phrases."""
    if is_table(source):
        return _table_inputs(source, phrases, layout)

    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"{source}: no such file or folder")
    if not phrases:
        raise UserError(
            'say what to find with --phrase "...", or give --input a table with a `phrase` column'
        )

    images = {path.name: path}
    if path.is_dir():
        found = images_among(files.walk(path))
        images = {file.relative_to(path).as_posix(): file for file in found}
    if not images:
        raise UserError(f"{source}: no images in this folder")
    return [
        Query(name, file, str(file), phrase) for name, file in images.items() for phrase in phrases
    ]


def find_datasets(root: Path) -> dict[str, list[Path]]:
    """Return the files of each dataset that --dataset can name. Index files outrank refs."""
    found = find_indexes(root)
    for name, file in find_refs(root).items():
        found.setdefault(name, [file])
    return found


def _table_inputs(source: str, phrases: Sequence[str], layout: Layout) -> list[Query]:
    queries = []
    for row, query in read_rows(source, layout):
        for phrase in phrases or row_phrases(row):
            queries.append(dataclasses.replace(query, phrase=phrase))
    if phrases:  # an image with several rows is asked once
        return list({(query.image, query.phrase): query for query in queries}.values())
    return queries


def _read_folder(root: Path, layout: Layout) -> Splits:
    """Named datasets come first, then a lone refs file, then tables."""
    datasets = find_datasets(root)
    if datasets:
        paths = datasets[_choose(list(datasets), layout.dataset, root)]
        if paths[0].suffix == ".p":
            return read_refs(paths[0], layout)
        return read_index(paths, root, layout)

    refs = sorted(root.glob("refs(*).p"))
    if len(refs) > 1:
        names = " and ".join(file.name for file in refs)
        raise UserError(f"{root} holds {names}: give --data one of these files")
    if refs:
        return read_refs(refs[0], layout)

    tables = find_tables(root)
    if layout.dataset and not tables:
        needed = [f"{layout.dataset}_train.pth"]
        if layout.dataset in PLACES:
            needed.append(PLACES[layout.dataset])
        raise UserError(
            f"{root}: --dataset {layout.dataset} needs {' or '.join(needed)}, which is a separate "
            "download from the images; docs/visual_grounding.md shows where it goes"
        )
    return read_tables([str(file) for file in tables], layout)


def _choose(names: list[str], asked: str | None, root: Path) -> str:
    if asked in names:
        return str(asked)
    if not asked and len(names) == 1:
        return names[0]
    missing = f"has no {asked}; it " if asked else ""
    raise UserError(f"{root} {missing}holds {', '.join(names)}: choose with --dataset")
