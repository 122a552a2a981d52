"""report.html, one file with curves, scores beside the baseline and pictures; contact sheets."""

from __future__ import annotations

import base64
import io
import math
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from .. import files
from ..errors import printable
from ..monitor import read_metrics
from ..results import Evaluation, Picture
from ..spreadsheets import flat
from .charts import curve_of, curves, render, scatter

_MOST_ROWS = 200_000  # in the page's table; predictions.csv has them all
_MOST_METRICS = 9  # with a curve; the table has them all


@dataclass
class Page:
    title: str
    facts: Mapping[str, Any]  # the run, its data, weights and date, and what the model remembers
    options: Mapping[str, Any]
    warnings: Sequence[str] = ()
    unfinished: str = ""


def write_report(
    folder: Path,
    page: Page,
    result: Evaluation | None,
    pictures: Sequence[Picture],
    samples: Iterable[Mapping[str, Any]] = (),
) -> None:
    rows = read_metrics(folder)
    plotted = [("train", "loss"), ("train", "lr")]
    if result:
        metrics = list(dict.fromkeys([result.main, *result.metrics]))[:_MOST_METRICS]
        plotted += [("eval", name) for name in ("loss", *metrics)]
    baselines = result.baseline if result else {}
    charts = [
        curves(f"{split} {name}", {"": curve_of(rows, split, name)}, baselines.get(name))
        for split, name in plotted
    ]

    sections: dict[str, list[dict[str, str]]] = {}
    for picture in pictures:
        entry = {"name": picture.name, "caption": picture.caption, "source": _embed(picture.image)}
        sections.setdefault(picture.section, []).append(entry)

    unplaced = _unplacing(page.options)
    text = render(
        "report.html",
        unplaced=unplaced,
        page=page,
        result=result,
        charts=[chart for chart in charts if chart],
        scatter=scatter(
            [(unplaced(name), *pair) for name, *pair in result.scatter] if result else []
        ),
        sections=sections,
        table=_table(samples, unplaced),
    )
    files.write_text(folder / "report.html", text)


def _table(samples: Iterable[Mapping[str, Any]], unplaced: Callable[[Any], str]) -> dict[str, Any]:
    """Return the samples as columns and lists of cells, which the page's script sorts."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return float(f"{value:.6g}") if math.isfinite(value) else None
        return unplaced(value) if isinstance(value, str) and "/" in value else value

    rows = list(map(flat, islice(samples, _MOST_ROWS + 1)))
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[cell(row.get(name)) for name in columns] for row in rows[:_MOST_ROWS]]
    return {"columns": columns, "rows": cells, "cut": len(rows) > _MOST_ROWS}


def contact_sheet(pictures: Sequence[Picture]) -> Image.Image:
    """Return the pictures on a grid, each above its split, name and caption."""
    from matplotlib import font_manager

    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12)
    first = pictures[0].image
    width = 280 if first.width < 1.6 * first.height else 560
    height, columns = min(400, max(40, width * first.height // first.width)), 1120 // width
    sheet = Image.new(
        "RGB", ((width + 8) * columns, (height + 56) * math.ceil(len(pictures) / columns)), "white"
    )
    for number, picture in enumerate(pictures):
        cell = Image.new("RGB", (width, height + 52), "white")
        cell.paste(ImageOps.pad(picture.image.convert("RGB"), (width, height), color="white"))
        lines = [
            f"{picture.section}: {picture.name}",
            *textwrap.wrap(picture.caption, width // 7, max_lines=2),
        ]
        ImageDraw.Draw(cell).text(
            (0, height + 2), "\n".join(lines).encode(errors="replace").decode(), "black", font
        )
        sheet.paste(
            cell, (4 + (width + 8) * (number % columns), 4 + (height + 56) * (number // columns))
        )
    return sheet


def _unplacing(options: Mapping[str, Any]) -> Callable[[Any], str]:
    """Return a function that cuts absolute paths to their last names: people pass reports on."""
    words = [
        word
        for value in options.values()
        for word in (value if isinstance(value, list) else [value])
    ]
    texts = [word for word in words if isinstance(word, str) and len(word) < 4096]
    given = [os.path.expanduser(word) for word in texts]  # noqa: PTH111
    # The folders that we know of may have spaces, which end any other path.
    paths = [path for path in (*map(Path, given), Path.cwd()) if path.is_absolute()]
    known = {str(folder) for path in paths for folder in (path, *path.parents)}
    folders = "|".join(re.escape(folder) for folder in sorted(known - {"/"}, key=len, reverse=True))
    pattern = re.compile(
        rf"(?<![\w:/.])(?:(?:{folders or '~'}|~|[A-Za-z]:)(?=/))?(?:/[^\s/]+)*/(?=[^\s/])"
    )

    def unplaced(value: Any) -> str:
        if isinstance(value, str) and value in words and value.startswith(("/", "~")):
            return Path(value).name
        return pattern.sub("", printable(str(value)))

    return unplaced


def _embed(image: Image.Image) -> str:
    small, buffer = image.convert("RGB"), io.BytesIO()
    small.thumbnail((900, 900))
    small.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
