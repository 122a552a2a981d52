"""From images with boxes of several classes to scenes that count one thing."""

from __future__ import annotations

from collections import Counter

import numpy as np

from common.errors import UserError

from ..scene import Scene, centres, to_array
from .records import Boxed, Splits


def to_scenes(
    splits: Splits, asked: str | None, trained_on: str | None, source: str
) -> dict[str, list[Scene]]:
    """Return scenes that count one class, all classes together, or each class in turn."""
    totals: Counter[str] = Counter()
    for items in splits.values():
        for item in items:
            if isinstance(item, Boxed):
                totals.update({label: len(boxes) for label, boxes in item.boxes.items()})
    category = _choose(totals, asked, trained_on, source)

    def scenes_of(item: Scene | Boxed) -> list[Scene]:
        if isinstance(item, Scene):
            return [item]
        labels = [category]
        if category == "each":
            labels = list(item.boxes) or [""]
        return [_scene(item, label, name_class=len(totals) > 1) for label in labels]

    return {
        split: [scene for item in items for scene in scenes_of(item)]
        for split, items in splits.items()
    }


def _choose(totals: Counter[str], asked: str | None, trained_on: str | None, source: str) -> str:
    choices = (*totals, "all", "each")
    ranked = totals.most_common(20)
    commonest = ranked[0][0] if ranked else ""
    listing = ", ".join(f"{label or 'unnamed'} {count}" for label, count in ranked) or "none"

    if asked is None:
        if trained_on and trained_on in choices:
            return trained_on
        if len(totals) > 1:
            raise UserError(
                f"{source} has several classes ({listing}); "
                "choose with --category NAME, all or each"
            )
        return commonest
    if asked in choices:
        return asked
    if asked == "commonest":
        return commonest
    raise UserError(f"{source}: no class is named {asked}; its classes are {listing}")


def _scene(item: Boxed, label: str, name_class: bool) -> Scene:
    chosen = [box for name, boxes in item.boxes.items() if label in (name, "all") for box in boxes]
    where = f"{item.where}, class {label}" if name_class else item.where
    problem = item.problem
    try:
        boxes = to_array(chosen, 4, where, "boxes")
    except UserError as error:
        boxes = np.zeros((0, 4))
        problem = str(error)
    return Scene(
        item.name,
        item.image,
        where,
        points=centres(boxes),
        boxes=boxes,
        category=label,
        size=item.size,
        problem=problem,
        official=item.official,
        group=item.group,
    )
