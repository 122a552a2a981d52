"""Counting errors and detection scores, as `evaluate` metrics that need no download."""

from __future__ import annotations

from collections.abc import Sequence

import datasets
import evaluate
import numpy as np


def _features(*names: str) -> datasets.Features:
    return datasets.Features({name: datasets.Value("float64") for name in names})


class CountErrors(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Mean absolute and root mean squared error of unrounded counts.",
            citation="",
            features=_features("predictions", "references"),
        )

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        errors = np.subtract(predictions, references)
        return {
            "mae": float(np.abs(errors).mean()),
            "rmse": float(np.sqrt(np.square(errors).mean())),
        }


def count_errors(predictions: Sequence[float], references: Sequence[float]) -> dict[str, float]:
    metric = CountErrors(keep_in_memory=True)
    return dict(metric.compute(predictions=predictions, references=references))


def count_scores(counts: Sequence[float], truths: Sequence[float]) -> dict[str, float]:
    """Return the errors and the bias, which is positive if too many objects are counted."""
    bias = float(np.subtract(counts, truths).mean())
    return count_errors(counts, truths) | {"bias": bias}


def point_scores(hits: int, found: float, objects: float) -> dict[str, float]:
    """Return precision, recall and F1, from a whole split's matched, found and true points."""
    return {
        "precision": hits / found if found else 0.0,
        "recall": hits / objects if objects else 0.0,
        "f1": 2 * hits / (found + objects) if hits else 0.0,
    }
