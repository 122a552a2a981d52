"""report.html, one file with curves, scores beside the baseline and pictures; contact sheets."""

from __future__ import annotations

import base64
import io
import math
import os
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image, ImageDraw, ImageFont, ImageOps

from .. import files
from ..errors import printable
from ..monitor import read_metrics
from ..results import Evaluation, Picture

_WIDTH, _HEIGHT, _MOST_POINTS = 400, 180, 600
_SCATTER_SIDE = 300


def write_report(
    folder: Path,
    title: str,
    options: Mapping[str, Any],
    result: Evaluation | None,
    pictures: Sequence[Picture],
    model: Mapping[str, str] | None = None,
    warnings: Sequence[str] = (),
) -> Path:
    rows = read_metrics(folder)
    charts = [_chart(rows, "train", "loss"), _chart(rows, "train", "lr")]
    if result:
        shown = ["loss", *dict.fromkeys([result.main, *result.metrics])][
            :10
        ]  # the table has them all
        charts += [_chart(rows, "eval", name, result.baseline.get(name)) for name in shown]
    sections: dict[str, list[dict[str, str]]] = {}
    for picture in pictures:
        entry = {"name": picture.name, "caption": picture.caption, "source": _embed(picture.image)}
        sections.setdefault(picture.section, []).append(entry)
    environment = jinja2.Environment(autoescape=True)
    environment.filters["unplaced"] = _unplacing(options)
    page = environment.from_string(
        Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    ).render(
        title=title,
        result=result,
        charts=[chart for chart in charts if chart],
        scatter=_scatter(result.scatter) if result else None,
        sections=sections,
        options=options,
        model=model or {},
        warnings=warnings,
    )
    files.write_text(folder / "report.html", page)
    return folder / "report.html"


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


def _chart(
    rows: list[dict[str, Any]], split: str, name: str, baseline: float | None = None
) -> dict[str, Any] | None:
    points = [
        (row["step"], row[name])
        for row in rows
        if row["split"] == split and math.isfinite(row.get(name, math.nan))
    ]
    if not points:
        return None
    points = points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1]
    values = [value for _, value in points] + ([] if baseline is None else [baseline])
    low, high, last_step = min(values), max(values), points[-1][0]

    def height(value: float) -> float:
        return round(_HEIGHT * ((high - value) / (high - low) if high > low else 0.5), 1)

    return {
        "title": f"{split} {name}",
        "points": [
            (round(_WIDTH * step / max(last_step, 1), 1), height(value)) for step, value in points
        ],
        "baseline": None if baseline is None else height(baseline),
        "low": low,
        "high": high,
        "last_step": last_step,
    }


def _scatter(samples: Sequence[tuple[str, float, float]]) -> dict[str, Any] | None:
    """Return the plot of predicted against true values. Both axes have one range."""
    finite = [sample for sample in samples if math.isfinite(sample[1] + sample[2])]
    if not finite:
        return None
    values = [value for _, true, predicted in finite for value in (true, predicted)]
    low = min(0, *values)
    high = max(low + 1, *values)

    # Of very many samples, show the worst and some from all over.
    finite.sort(key=lambda sample: -abs(sample[2] - sample[1]))
    stride = math.ceil(len(finite) / _MOST_POINTS)
    shown = finite[:100] + finite[100::stride]

    def place(value: float) -> float:
        return round(_SCATTER_SIDE * (value - low) / (high - low), 1)

    dots = [
        {
            "x": place(true),
            "y": _SCATTER_SIDE - place(predicted),
            "name": name,
            "values": f"true {true:.6g}, predicted {predicted:.6g}",
        }
        for name, true, predicted in shown
    ]
    return {"dots": dots, "low": low, "high": high, "samples": len(finite)}


def _embed(image: Image.Image) -> str:
    small, buffer = image.convert("RGB"), io.BytesIO()
    small.thumbnail((900, 900))
    small.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
