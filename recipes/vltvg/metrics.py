"""Grounding accuracy, as an `evaluate` metric that needs no download."""

from __future__ import annotations

import datasets
import evaluate
import torch
from torch import Tensor

from .boxes import overlap

THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)


class BoxAccuracy(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        box = datasets.List(datasets.Value("float64"))
        return evaluate.MetricInfo(
            description="The share of boxes (x1, y1, x2, y2) whose IoU is strictly above a threshold, and mean IoU.",
            citation="",
            features=datasets.Features({"predictions": box, "references": box}),
        )

    def _compute(
        self, predictions: list[list[float]], references: list[list[float]]
    ) -> dict[str, float]:
        iou, _ = overlap(
            *(torch.tensor(list(boxes), dtype=torch.float64) for boxes in (predictions, references))
        )
        accuracies = {
            f"accuracy_{threshold}": float((iou > threshold).double().mean())
            for threshold in THRESHOLDS
        }
        return accuracies | {"mean_iou": float(iou.mean())}


def box_accuracy(boxes: Tensor, truths: Tensor) -> dict[str, float]:
    """Score boxes [N, 4] against truths [N, 4]."""
    return dict(
        BoxAccuracy(keep_in_memory=True).compute(
            predictions=boxes.tolist(), references=truths.tolist()
        )
    )
