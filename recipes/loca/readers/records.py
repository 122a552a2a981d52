"""What every format's reader returns."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.images import ImageSource
from common.split_names import splits_of_paths


@dataclass
class Boxed:
    """An image in which every object has a box and a class. `Scene` explains the fields."""

    name: str
    image: ImageSource
    where: str
    boxes: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    size: tuple[int, int] | None = None
    problem: str | None = None
    official: bool = False
    group: str = ""


# "train", "val" or "test" -> its `Scene`s or `Boxed`s
Splits = dict[str, list[Any]]


def by_folders(items: list[Any], source: Path) -> Splits:
    """Divide images by the split folders in their names, such as images/test/."""
    marked = splits_of_paths([item.name for item in items], source)
    splits: Splits = defaultdict(list)
    for item, split in zip(items, marked, strict=True):
        splits[split or "train"].append(item)
    return splits
