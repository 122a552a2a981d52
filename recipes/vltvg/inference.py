"""VLTVG's answers to a batch of phrases, about images that are each encoded once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .boxes import to_picture
from .model import Vltvg
from .query import Query

_PHRASES_AT_ONCE = 64  # an image may come with any number of them


class Answer(NamedTuple):
    """What each stage made of one query, on the CPU. The last stage's box is the prediction."""

    number: int  # of the query
    region: Tensor  # [4], the image's top, left, height and width on the canvas
    canvas_box: Tensor  # [4], the last stage's cx, cy, w, h in fractions of the canvas
    boxes: Tensor  # [stages, 4] as x1, y1, x2, y2 in the image's pixels
    verification: Tensor  # [H, W], over the canvas
    attention: Tensor | None  # [stages, H, W]


def answer(
    model: Vltvg, batch: dict[str, Any], queries: Sequence[Query], attention: bool = False
) -> Iterator[Answer]:
    """Yield an answer for each phrase of a collated batch of a `PictureSet` of `queries`."""
    device = model.pixel_mean.device
    inputs = {name: tensor.to(device) for name, tensor in batch["inputs"].items()}
    cells = model.encode(inputs["images"], inputs["regions"])

    for start in range(0, len(batch["indices"]), _PHRASES_AT_ONCE):
        chunk = slice(start, start + _PHRASES_AT_ONCE)
        sources = batch["sources"][chunk]  # each phrase's image
        token_mask = inputs["token_mask"][chunk]
        words = model.read(inputs["tokens"][chunk], token_mask)
        found = model.ground(cells.select(sources), words, token_mask, attention)

        # From fractions of the canvas to each image's pixels
        numbers = batch["indices"][chunk].tolist()
        sizes = torch.tensor([queries[number].size for number in numbers])
        regions = inputs["regions"][sources].cpu()
        fractions = found.boxes.cpu()
        boxes = to_picture(fractions, sizes, regions, model.config.image_size)

        verification = found.verification.cpu()
        looks = None if found.attention is None else found.attention.cpu()
        for position, number in enumerate(numbers):
            yield Answer(
                number=number,
                region=regions[position],
                canvas_box=fractions[-1, position],
                boxes=boxes[:, position],
                verification=verification[position],
                attention=None if looks is None else looks[:, position],
            )
