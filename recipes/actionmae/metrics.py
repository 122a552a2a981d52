"""Top-1 and top-5 for every subset of modalities, as an `evaluate` metric, and for each class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np


class SubsetAccuracy(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        ranked = datasets.List(datasets.List(datasets.Value("int32")))
        return evaluate.MetricInfo(
            description="Top-1 and top-5 accuracy under each subset of the modalities.",
            citation="",
            features=datasets.Features(
                {"predictions": ranked, "references": datasets.Value("int32")}
            ),
        )

    def _compute(
        self, predictions: list[Any], references: list[int], subsets: Sequence[str]
    ) -> dict[str, float]:
        hits = np.array(predictions) == np.array(references)[:, None, None]
        top1, top5 = hits[..., 0].mean(0), hits.any(2).mean(0)
        scores = {"top1": top1[-1], "top5": top5[-1], "top1_mean": top1.mean()}
        for name, values in {"top1": top1, "top5": top5}.items():
            scores |= {
                f"{name}_{subset}": value for subset, value in zip(subsets, values, strict=True)
            }
        return {name: float(score) for name, score in scores.items()}


def accuracy(ranked: np.ndarray, labels: Sequence[int], subsets: Sequence[str]) -> dict[str, float]:
    """Score `ranked` [clips, subsets, 5], likeliest first. The last subset is the whole set."""
    metric = SubsetAccuracy(keep_in_memory=True)
    scores: dict[str, float] = metric.compute(
        predictions=ranked.tolist(), references=labels, subsets=subsets
    )
    return scores


def commonest(
    known: Sequence[int], labels: Sequence[int], subsets: Sequence[str]
) -> dict[str, float]:
    """Score a predictor that always names the commonest of the `known` labels."""
    ranking = [label for label, _ in Counter(sorted(known)).most_common(5)]
    return accuracy(np.tile(ranking, (len(labels), len(subsets), 1)), labels, subsets)


def confusion(predicted: np.ndarray, labels: Sequence[int], classes: int) -> np.ndarray:
    """Return counts [true class, predicted class]."""
    cells = np.array(labels) * classes + predicted
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def per_subset(
    scores: Mapping[str, float], losses: np.ndarray | None, subsets: Mapping[str, Sequence[str]]
) -> list[dict[str, Any]]:
    """Return a row for each subset, with its two weighted losses from `losses` [subsets, 2]."""
    rows = []
    for number, (name, modalities) in enumerate(subsets.items()):
        row = {
            "modalities": " + ".join(modalities),
            "top1": scores[f"top1_{name}"],
            "top5": scores[f"top5_{name}"],
        }
        if losses is not None:
            row["label_loss"], row["mask_loss"] = losses[number].tolist()
        rows.append(row)
    return rows


def per_class(
    ranked: np.ndarray,
    labels: Sequence[int],
    classes: Sequence[str],
    subsets: Mapping[str, Sequence[str]],
) -> list[dict[str, Any]]:
    """Return a row for each class with clips: its scores from all modalities, and each alone."""
    rows = []
    for number in sorted(set(labels)):
        own = ranked[np.array(labels) == number]  # [clips, subsets, 5]
        hits = own == number
        row: dict[str, Any] = {"number": number + 1, "class": classes[number], "clips": len(own)}
        row["top1"] = float(hits[:, -1, 0].mean())
        row["top5"] = float(hits[:, -1].any(1).mean())
        for column, (name, modalities) in enumerate(subsets.items()):
            if len(modalities) == 1:
                row[f"top1_{name}"] = float(hits[:, column, 0].mean())

        mistakes = Counter(label for label in own[:, -1, 0].tolist() if label != number)
        row["mistaken_for"] = classes[mistakes.most_common(1)[0][0]] if mistakes else None
        rows.append(row)
    return rows
