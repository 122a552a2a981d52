"""From images with objects of several classes to scenes that count one thing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from common import files
from common.annotations import Annotated, Mark, Splits
from common.errors import UserError

from ..scene import Scene


def to_scenes(
    splits: Splits, asked: str | None, trained_on: str | None, source: str
) -> dict[str, list[Scene]]:
    """Return scenes that count one class, all classes together, or each class in turn."""
    marks = [mark for records in splits.values() for record in records for mark in record.marks]
    are_plain_dots = not any(mark.label or mark.box for mark in marks)
    labels = [] if are_plain_dots else [mark.label for mark in marks]
    category = choose_category(labels, asked, trained_on, source)
    has_several = len(set(labels)) > 1

    def scenes_of(record: Annotated) -> list[Scene]:
        chosen = [category if labels else ""]
        if category == "each":
            chosen = _classes(record.marks) or [""]
        return [to_scene(record, label, has_several) for label in chosen]

    return {
        split: [scene for record in records for scene in scenes_of(record)]
        for split, records in splits.items()
    }


def choose_category(
    labels: Iterable[str], asked: str | None, trained_on: str | None, source: str
) -> str:
    totals = Counter(labels)
    asked = asked and files.composed(asked)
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


def to_scene(record: Annotated, label: str, name_class: bool = False) -> Scene:
    """Return the scene of one class, or of "all", whose objects then come class by class."""
    wanted = _classes(record.marks) if label == "all" else [label]
    marks = [mark for name in wanted for mark in record.marks if mark.label == name]
    examples = [mark for mark in record.examples if label in ("all", mark.label) or not mark.label]

    assert record.image is not None
    return Scene(
        record.name,
        record.image,
        f"{record.where}, class {label}" if name_class else record.where,
        points=np.reshape([mark.point for mark in marks], (-1, 2)),
        boxes=np.reshape([mark.box for mark in examples + marks if mark.box], (-1, 4)),
        category=label,
        size=record.size,
        problem=record.problem,
        official=record.official,
        group=record.group,
    )


def _classes(marks: Iterable[Mark]) -> list[str]:
    return list(dict.fromkeys(mark.label for mark in marks))
