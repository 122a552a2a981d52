"""What an evaluation hands back, and the files made from it."""

from __future__ import annotations

import functools
import io
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from . import files
from .images import ImageSource, size_on_disk

_LONGEST = 2048  # pixels of a picture's side
_EXAMPLES = 6  # pictures in each section of a report
_BLOCK = 4096  # the bytes that the smallest file takes on a disk


@dataclass
class Picture:
    section: str  # the report's heading, such as "Samples" or "Worst"
    name: str
    caption: str
    image: Image.Image


@dataclass
class Evaluation:
    """The scores of a whole split. The first process's copy is the one that counts."""

    samples: int
    metrics: dict[str, float]
    main: str  # the headline metric, which picks `best/`
    higher_is_better: bool
    baseline: dict[str, float]  # the same metrics for a trivial predictor
    baseline_name: str
    split: str = "val"
    losses: dict[str, float] = field(default_factory=dict)
    # name -> the metric that picks `best_<name>/`
    outputs: dict[str, str] = field(default_factory=dict)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    # Apart from `metrics`, which are the same in every run.
    timings: dict[str, float] = field(default_factory=dict)
    protocol: str = ""  # how the scores were taken, where a benchmark has several ways
    # heading -> rows, such as one per class
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # Each sample's name, true value and predicted value, which the report plots.
    scatter: list[tuple[str, float, float]] = field(default_factory=list)

    def summary(self) -> str:
        return (
            f"{self.main} {self.metrics[self.main]:.4g} on {self.samples} {self.split} samples; "
            f"baseline ({self.baseline_name}) {self.baseline[self.main]:.4g}"
        ) + (f"; protocol: {self.protocol}" if self.protocol else "")

    def as_json(self) -> dict[str, Any]:
        keys = (
            "split",
            "samples",
            "metrics",
            "main",
            "higher_is_better",
            "baseline",
            "baseline_name",
            "losses",
        )
        optional = [key for key in ("protocol", "timings", "tables") if getattr(self, key)]
        return {key: getattr(self, key) for key in (*keys, *optional)}

    def improve(self, best: dict[str, dict[str, float]], step: int) -> list[str]:
        """Enter this into the table of best scores, and return the export folders that it wins."""
        won = []
        for folder, metric in {
            "best": self.main,
            **{f"best_{k}": v for k, v in self.outputs.items()},
        }.items():
            score, sign = float(self.metrics[metric]), 1 if self.higher_is_better else -1
            if math.isfinite(score) and (
                folder not in best or sign * score > sign * best[folder]["score"]
            ):
                best[folder] = {"step": step, "score": score}
                won.append(folder)
        return won


def example_pictures(
    badness: Mapping[int, float], draw: Callable[[int], tuple[str, str, Image.Image]]
) -> list[Picture]:
    """Return a report's pictures: some from all over the samples, and the worst.

    `badness` has every sample's index; one whose value is 0 or less is right, and never among the
    worst. `draw(index)` gives a name, a caption and an image, and is called once for a sample.
    """
    stride = max(1, math.ceil(len(badness) / _EXAMPLES))
    wrong = [index for index in badness if badness[index] > 0]
    wrong.sort(key=lambda index: -badness[index])
    sections = {"Samples": list(badness)[::stride], "Worst": wrong[:_EXAMPLES]}

    draw_once = functools.cache(draw)
    return [
        Picture(section, *draw_once(index))
        for section, indices in sections.items()
        for index in indices
    ]


def save_picture(
    folder: Path,
    number: int,
    name: str,
    image: Image.Image,
    budget: ImageSource | int | None = None,
) -> str:
    """Write a JPEG under `folder/pictures` and return its path from `folder`.

    `number` keeps names apart. `budget` is the input that it shows, or a number of bytes: the
    picture is shrunk until it is no larger than that.
    """
    if budget is not None and not isinstance(budget, int):
        budget = size_on_disk(budget)
    most = math.inf if budget is None else max(budget, _BLOCK)
    image = for_viewing(image).convert("RGB")
    while True:
        image.save(encoded := io.BytesIO(), "JPEG", quality=85, optimize=True)
        if encoded.tell() <= most:
            break
        image = _shrunk(image, 0.9 * math.sqrt(most / encoded.tell()))

    relative = f"pictures/{file_stem(number, name)}.jpg"
    with files.atomic(folder / relative) as draft:
        draft.write_bytes(encoded.getvalue())
    return relative


def file_stem(number: int, name: str) -> str:
    """Return the stem of a sample's files. File systems limit a name's bytes, not its letters."""
    stem = re.sub(r"[^\w.-]+", "_", Path(name).stem)[:60].encode()[:120].decode(errors="ignore")
    return f"{number:05d}_{stem}"


def for_viewing(image: Image.Image, longest: int = _LONGEST) -> Image.Image:
    """Return an image at its own size, or shrunk to the largest that pictures are drawn at."""
    return _shrunk(image, longest / max(image.size)) if max(image.size) > longest else image


def _shrunk(image: Image.Image, factor: float) -> Image.Image:
    return image.resize(
        (max(1, int(image.width * factor)), max(1, int(image.height * factor))), reducing_gap=2
    )
