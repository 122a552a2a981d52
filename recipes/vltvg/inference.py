"""Answering a batch of phrases about pictures that are each encoded once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .boxes import to_picture
from .model import Vltvg
from .query import Query

_PHRASES_AT_ONCE = 64  # a picture may come with any number of them


class Answer(NamedTuple):
    """What the model made of one query, on the CPU."""

    number: int  # of the query
    region: Tensor  # [4], the picture's top, left, height and width on the canvas
    canvas_box: Tensor  # [4], the last stage's cx, cy, w, h in fractions of the canvas
    boxes: (
        Tensor  # [stages, 4] as x1, y1, x2, y2 in the picture's pixels; the last is the prediction
    )
    verification: Tensor  # [H, W], over the canvas
    attention: Tensor | None  # [stages, H, W]


def answer(
    model: Vltvg, batch: dict[str, Any], queries: Sequence[Query], attention: bool = False
) -> Iterator[Answer]:
    """Yield an answer for each phrase of a collated batch of a `PictureSet` of `queries`."""
    inputs = {name: tensor.to(model.pixel_mean.device) for name, tensor in batch["inputs"].items()}
    cells = model.encode(inputs["images"], inputs["regions"])
    columns = batch["indices"], batch["sources"], inputs["tokens"], inputs["token_mask"]
    for indices, sources, tokens, mask in zip(
        *(column.split(_PHRASES_AT_ONCE) for column in columns), strict=True
    ):
        found = model.ground(cells.select(sources), model.read(tokens, mask), mask, attention)
        numbers, regions, fractions = (
            indices.tolist(),
            inputs["regions"][sources].cpu(),
            found.boxes.cpu(),
        )
        sizes = torch.tensor([queries[number].size for number in numbers])
        boxes = to_picture(fractions, sizes, regions, model.config.image_size).unbind(1)
        looks = (
            [None] * len(numbers) if found.attention is None else found.attention.cpu().unbind(1)
        )
        yield from map(
            Answer, numbers, regions, fractions[-1], boxes, found.verification.cpu(), looks
        )
