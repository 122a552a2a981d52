"""Retrieval and the pointing game, as `evaluate` metrics that need no download."""

from __future__ import annotations

from collections.abc import Sequence

import datasets
import evaluate
import numpy as np

_RECALLS = (1, 5, 10)


class Retrieval(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Recall at 1, 5 and 10, and the median rank, from each query's rank.",
            citation="",
            features=datasets.Features({"predictions": datasets.Value("int64")}),
        )

    def _compute(self, predictions: list[int]) -> dict[str, float]:
        recalls = {
            f"recall_at_{k}": float(np.mean(np.less_equal(predictions, k))) for k in _RECALLS
        }
        return recalls | {"median_rank": float(np.median(predictions))}


class Pointing(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        numbers = datasets.List(datasets.Value("float64"))
        return evaluate.MetricInfo(
            description="The fraction of points x, y in their box x1, y1, x2, y2, edges included.",
            citation="",
            features=datasets.Features({"predictions": numbers, "references": numbers}),
        )

    def _compute(
        self, predictions: list[list[float]], references: list[list[float]]
    ) -> dict[str, float]:
        return {"accuracy": float(hits(predictions, references).mean())}


def hits(points: Sequence[Sequence[float]], boxes: Sequence[Sequence[float]]) -> np.ndarray:
    places, corners = np.asarray(points), np.asarray(boxes)
    return np.asarray(((corners[:, :2] <= places) & (places <= corners[:, 2:])).all(1))


def pointing_accuracy(points: Sequence[Sequence[float]], boxes: Sequence[Sequence[float]]) -> float:
    scores = Pointing(keep_in_memory=True).compute(
        predictions=list(map(list, points)), references=list(map(list, boxes))
    )
    return float(scores["accuracy"])


def ranks(scores: np.ndarray, targets: Sequence[int]) -> np.ndarray:
    """Return each query's rank from 1, given scores [queries, clips]. Ties count against it."""
    own = scores[np.arange(len(scores)), targets]
    counted: np.ndarray = counts_ahead(scores, own[:, None]).sum(1)
    return counted


def counts_ahead(scores: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Return where a score adds to the rank of a clip that scored `own`. Ties and NaNs do."""
    return np.asarray(~(scores < own))


def retrieval(query_ranks: np.ndarray) -> dict[str, float]:
    scores: dict[str, float] = Retrieval(keep_in_memory=True).compute(
        predictions=query_ranks.tolist()
    )
    return scores


def chance(clips: int) -> dict[str, float]:
    """Return what a random order scores on average."""
    recalls = {f"recall_at_{k}": min(1.0, k / clips) for k in _RECALLS}
    return recalls | {"median_rank": (clips + 1) / 2}
