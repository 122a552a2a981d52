"""Charts as plain values, and the templates that draw them as SVG in a page that stands alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

Point = tuple[float, float]
_MOST_POINTS = 400  # of one curve
_MOST_DOTS = 600


@dataclass
class Axis:
    """From values to `length` pixels, with round ticks that span the values."""

    ticks: list[float]
    length: int

    @classmethod
    def over(cls, values: Sequence[float], length: int, whole: bool = False) -> Axis:
        low, high = min(values), max(values)
        span = high - low
        if span <= 1e-4 * abs(high):  # the ticks' labels would all read the same
            span = abs(high) or 1
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
        if whole:
            step = max(step, 1)

        first = math.floor(low / step + 1e-9)
        last = max(first + 1, math.ceil(high / step - 1e-9))
        return cls([number * step for number in range(first, last + 1)], length)

    def place(self, value: float) -> float:
        return round(self.length * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)


def curve_of(rows: Iterable[Mapping[str, Any]], split: str, name: str) -> list[Point]:
    """Return the steps and values of one column of metrics.jsonl."""
    return [
        (row["step"], row[name])
        for row in rows
        if row["split"] == split and math.isfinite(row.get(name, math.nan))
    ]


def curves(
    title: str, lines: Mapping[str, Sequence[Point]], baseline: float | None = None
) -> dict[str, Any] | None:
    """Return a chart of named curves over the steps, or None if none has a point."""
    thinned = {
        name: points[:: -math.ceil(len(points) / _MOST_POINTS) or -1][::-1]
        for name, points in lines.items()
    }
    points = [point for line in thinned.values() for point in line]
    if not points:
        return None

    values = [value for _, value in points]
    if baseline is not None and not math.isfinite(baseline):
        baseline = None
    if baseline is not None:
        values.append(baseline)
    return {
        "title": title,
        "lines": thinned,
        "baseline": baseline,
        "x": Axis.over([0, *(step for step, _ in points)], 400, whole=True),
        "y": Axis.over(values, 200),
    }


def scatter(samples: Sequence[Any]) -> dict[str, Any] | None:
    """Return the plot of (name, true, predicted) values. Both axes have one range."""
    finite = [sample for sample in samples if math.isfinite(sample[1] + sample[2])]
    if not finite:
        return None
    values = [value for _, true, predicted in finite for value in (true, predicted)]

    # Of very many samples, show the worst and some from all over.
    finite.sort(key=lambda sample: -abs(sample[2] - sample[1]))
    shown = finite[:100] + finite[100 :: math.ceil(len(finite) / _MOST_DOTS)]
    return {"dots": shown, "axis": Axis.over([0, 1, *values], 300), "samples": len(finite)}


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
