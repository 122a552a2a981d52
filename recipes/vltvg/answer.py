"""What `locate` gives a Python caller, whatever the method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from common.errors import UserError
from common.given import GivenImage, Images, for_each_image
from common.pretrained import Pretrained

from .phrases import is_empty

Scored = tuple[Tensor, Tensor | None]  # boxes [N, 4] and their scores [N], if the model has any


class Located(list[float]):
    """One phrase's answer. It unpacks as the best box, `x1, y1, x2, y2`, and is empty if none."""

    def __init__(self, image: GivenImage, phrase: str, boxes: Tensor, scores: Tensor | None):
        super().__init__(boxes[:1].flatten().tolist())
        self.image = image
        self.phrase = phrase
        self.boxes = boxes  # [N, 4] in the image's pixels, the best first
        self.scores = scores  # [N] from 0 to 1; None from VLTVG, which always gives one box

    @property
    def box(self) -> list[float] | None:
        return list(self) or None

    @property
    def score(self) -> float | None:
        return float(self.scores[0]) if self and self.scores is not None else None

    def plot(self) -> Image.Image:
        """Return the image with the boxes, under the phrase."""
        return ByPhrase({self.phrase: self}).plot()

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each box, as in objects.csv."""
        row = {"image": self.image.name, "phrase": self.phrase, "boxes": self.boxes.tolist()}
        if self.scores is not None:
            row["scores"] = self.scores.tolist()
        return box_rows(row)


class ByPhrase(dict[str, Located]):
    """The answers to several phrases about one image."""

    def plot(self) -> Image.Image:
        from .pictures import draw_phrases  # it needs the model, which needs this file

        image = next(iter(self.values())).image.open()
        return draw_phrases(image, {key: (one.boxes, one.scores) for key, one in self.items()})

    def rows(self) -> list[dict[str, Any]]:
        return [row for located in self.values() for row in located.rows()]


def box_rows(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a flat row for each box of a row of predictions.jsonl."""
    rows = []
    for rank, box in enumerate(row["boxes"] if "boxes" in row else [row["box"]]):
        corners = dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))
        score = {"score": row["scores"][rank]} if "scores" in row else {}
        rows.append({"image": row["image"], "phrase": row["phrase"], **corners, **score})
    return rows


def locate_each(
    model: Pretrained,
    images: Images,
    phrases: str | Sequence[str],
    find: Callable[[Image.Image, list[str]], Sequence[Scored]],
) -> Any:
    """Return a `Located` for one phrase and a `ByPhrase` for a list; for several images, a list."""
    asked = [phrases] if isinstance(phrases, str) else list(phrases)
    if not all(isinstance(phrase, str) for phrase in asked):
        raise UserError("a phrase must be text")
    if not asked or any(map(is_empty, asked)):
        raise UserError("the phrase is empty")

    def answer(given: GivenImage) -> Located | ByPhrase:
        found = zip(asked, find(given.open(), asked), strict=True)
        answers = ByPhrase({phrase: Located(given, phrase, *scored) for phrase, scored in found})
        return answers[phrases] if isinstance(phrases, str) else answers

    return for_each_image(model, images, answer)
