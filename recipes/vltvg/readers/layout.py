"""What all formats share: the user's hints, reading a box, and finding an image."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from common import files
from common.annotations.columns import parse_box, settled_format
from common.annotations.record import BoxFormat
from common.errors import UserError

from ..query import Query

Splits = dict[str, list[Query]]

MORE_SPLITS = ("trainval", "testA", "testB")
_IMAGE_FOLDERS = (
    ".",
    "images",
    "train2014",
    "coco/train2014",
    "images/mscoco/images/train2014",
    "other/images/mscoco/images/train2014",
    "referit/images",
    "flickr30k-images",
    "flickr30k_images",
    "Flickr30k/flickr30k-images",
    "Flickr30k/flickr30k_images",
)


@dataclass(frozen=True)
class Layout:
    """What the files cannot say themselves. visual_grounding.py explains each entry."""

    dataset: str | None = None
    image_root: str | None = None
    box_format: BoxFormat | None = None
    relative_boxes: bool = False


def choose_box_format(implied: BoxFormat | None, layout: Layout, source: str) -> BoxFormat:
    return settled_format(implied, layout.box_format, source)


def labelled(query: Query, box: Any, box_format: BoxFormat, layout: Layout) -> Query:
    """Return the query with its box, or with the `problem` that reading the box met."""
    try:
        parsed = parse_box(box, box_format, query.where)
    except UserError as error:
        return dataclasses.replace(query, problem=str(error))
    return dataclasses.replace(query, box=parsed, relative=layout.relative_boxes)


class ImageFinder:
    """Looks for a name under --image_root, or else near the labels, in the benchmarks' folders."""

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
        # Hub tables say coco/train2014/NAME, and people may have only train2014.
        # Any other folder in a name is kept, as it tells namesakes apart.
        short = PurePosixPath(name).name if "train2014/" in name else name
        for folder in self.folders:
            for file in map(files.spelled, (folder / name, folder / short)):
                if files.is_file(file):
                    return file
        return self.roots[0] / name
