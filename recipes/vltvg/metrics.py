"""Grounding accuracy, as an `evaluate` metric that needs no download."""

from __future__ import annotations

from collections.abc import Sequence

import datasets
import evaluate
import torch
from torch import Tensor

from common.splits import fitted

from .boxes import overlap
from .data import mean_box
from .query import Query

THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)


class BoxAccuracy(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        box = datasets.List(datasets.Value("float64"))
        return evaluate.MetricInfo(
            description=(
                "The fraction of boxes (x1, y1, x2, y2) whose IoU is strictly above a threshold, "
                "and mean IoU."
            ),
            citation="",
            features=datasets.Features({"predictions": box, "references": box}),
        )

    def _compute(
        self, predictions: list[list[float]], references: list[list[float]]
    ) -> dict[str, float]:
        boxes = torch.tensor(list(predictions), dtype=torch.float64)
        truths = torch.tensor(list(references), dtype=torch.float64)
        iou, _ = overlap(boxes, truths)
        accuracies = {
            f"accuracy_{threshold}": float((iou > threshold).double().mean())
            for threshold in THRESHOLDS
        }
        return accuracies | {"mean_iou": float(iou.mean())}


def box_accuracy(boxes: Tensor, truths: Tensor) -> dict[str, float]:
    """Score boxes [N, 4] against the ground truth [N, 4]."""
    metric = BoxAccuracy(keep_in_memory=True)
    return dict(metric.compute(predictions=boxes.tolist(), references=truths.tolist()))


def best_baseline(
    queries: Sequence[Query], own: list[float] | None, stored: list[float] | None
) -> tuple[dict[str, float], str]:
    """Return the scores and name of the better constant answer: a mean box or the whole image.

    `own` is the mean box of this data's training split, and `stored` that of the model's.
    """
    mean, mean_name = fitted(own, stored, lambda: mean_box(queries), "mean box")
    guesses = {mean_name: mean, "whole image": [0.0, 0.0, 1.0, 1.0]}

    truths = torch.tensor([query.box for query in queries], dtype=torch.float64)
    sizes = torch.tensor([query.size for query in queries]).tile(2)
    scores = {
        name: box_accuracy(torch.tensor(guess, dtype=torch.float64) * sizes, truths)
        for name, guess in guesses.items()
    }
    best = max(scores, key=lambda name: (scores[name]["accuracy_0.5"], scores[name]["mean_iou"]))
    return scores[best], best
