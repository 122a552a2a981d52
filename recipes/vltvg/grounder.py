"""What evaluation and prediction ask of a model: from images and phrases to scored boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from . import data, pictures
from .boxes import Detections, to_canvas
from .inference import answer
from .loss import grounding_loss
from .model import Vltvg
from .query import Query


@dataclass
class Found:
    """What a model found for one phrase on one image, on the CPU."""

    number: int  # of the query
    boxes: Tensor  # [K, 4] as x1, y1, x2, y2 in the image's pixels: at least one, the best first
    scores: Tensor | None  # [K], or None from a model that always gives one box and no confidence

    for_losses: dict[str, Any] = field(default_factory=dict)  # JSON values for `Grounder.losses`
    for_drawing: Any = None  # maps for `Grounder.draw`

    def best(self) -> dict[str, Any]:
        """Return the entries of a row of predictions.jsonl."""
        row: dict[str, Any] = {"box": self.boxes[0].tolist()}
        if self.scores is not None:
            row["score"] = float(self.scores[0])
        return row

    def kept(self, top: int | None, threshold: float | None) -> Found:
        """Return the boxes that --top and --threshold ask for, which may be none."""
        if self.scores is None:
            return self
        boxes, scores = Detections(self.boxes, self.scores).best(top, threshold)
        return replace(self, boxes=boxes, scores=scores)

    def listed(self) -> dict[str, Any]:
        """Return the entries that a row of a prediction gains from a model with scores."""
        if self.scores is None:
            return {}
        boxes = self.boxes.tolist()
        return {"box": boxes[0] if boxes else None, "boxes": boxes, "scores": self.scores.tolist()}


def summarise(row: Mapping[str, Any]) -> str:
    """Return a predicted row's answer, for the log."""
    if row["box"] is None:
        return f"not found (the best score is {row['score']:.2g})"

    summary = str([round(value) for value in row["box"]])
    if "score" in row:
        summary += f", score {row['score']:.2g}"
    if len(row.get("boxes", ())) > 1:
        summary += f", and {len(row['boxes']) - 1} more"
    return summary


class Grounder:
    """One kind of model's preprocessing and decoding. It must provide `dataset` and `find`."""

    def dataset(self, queries: list[Query]) -> data.ImageSet:
        """Return checked queries as this model's inputs: a sample for each image."""
        raise NotImplementedError

    def find(
        self, model: Any, batch: Any, queries: Sequence[Query], for_drawing: bool = False
    ) -> Iterator[Found]:
        """Answer each phrase in a batch of `dataset(queries)`, with `run.evaluating`'s model."""
        raise NotImplementedError

    def recall(
        self, model: Any, dataset: data.ImageSet, number: int, best: Mapping[str, Any]
    ) -> Found:
        """Return enough to draw a query that was answered with `best`."""
        scores = torch.tensor([best["score"]]) if "score" in best else None
        return Found(number, torch.tensor([best["box"]]), scores)

    def draw(self, query: Query, found: Found) -> Image.Image:
        return pictures.draw_boxes(query, found.boxes, found.scores)

    def losses(
        self, queries: Sequence[Query], kept: Sequence[Mapping[str, Any]]
    ) -> dict[str, float]:
        """Return the model's own losses on a split, from each query's `for_losses`."""
        return {}


@dataclass
class VltvgGrounder(Grounder):
    model: Vltvg  # for its tokenizer and config only: in training its weights may be sharded
    l1_weight: float
    giou_weight: float

    def dataset(self, queries: list[Query]) -> data.ImageSet:
        return data.PictureSet(queries, self.model)

    def find(
        self, model: Vltvg, batch: Any, queries: Sequence[Query], for_drawing: bool = False
    ) -> Iterator[Found]:
        for one in answer(model, batch, queries, attention=for_drawing):
            on_canvas = {"region": one.region.tolist(), "box": one.canvas_box.tolist()}
            yield Found(one.number, one.boxes[-1:], None, for_losses=on_canvas, for_drawing=one)

    def recall(
        self, model: Vltvg, dataset: data.ImageSet, number: int, best: Mapping[str, Any]
    ) -> Found:
        """Answer again, with the maps that the picture shows."""
        batch = dataset.collate([dataset.sample([number])])
        (found,) = self.find(model, batch, dataset.queries, for_drawing=True)
        return found

    def draw(self, query: Query, found: Found) -> Image.Image:
        return pictures.explain(query, found.for_drawing, self.model.config.image_size)

    def losses(
        self, queries: Sequence[Query], kept: Sequence[Mapping[str, Any]]
    ) -> dict[str, float]:
        truths = torch.tensor([query.box for query in queries], dtype=torch.float64)
        sizes = torch.tensor([query.size for query in queries])
        regions = torch.tensor([entry["region"] for entry in kept])
        target = to_canvas(truths, sizes, regions, self.model.config.image_size)

        last_stage = torch.tensor([[entry["box"] for entry in kept]])
        terms = grounding_loss(last_stage, target, self.l1_weight, self.giou_weight)
        return {name: float(terms[name]) for name in ("loss", "l1", "giou")}
