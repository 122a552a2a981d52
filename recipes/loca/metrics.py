"""Counting errors, as an `evaluate` metric that needs no download."""

from __future__ import annotations

import datasets
import evaluate
import numpy as np


class CountErrors(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Mean absolute and root mean squared error of unrounded counts.",
            citation="",
            features=datasets.Features(
                {name: datasets.Value("float64") for name in ("predictions", "references")}
            ),
        )

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        errors = np.subtract(predictions, references)
        return {
            "mae": float(np.abs(errors).mean()),
            "rmse": float(np.sqrt(np.square(errors).mean())),
        }


def count_errors(predictions: list[float], references: list[float]) -> dict[str, float]:
    scores: dict[str, float] = CountErrors(keep_in_memory=True).compute(
        predictions=predictions, references=references
    )
    return scores
