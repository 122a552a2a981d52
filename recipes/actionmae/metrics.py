"""Top-1 and top-5 for every subset of modalities, as an `evaluate` metric that needs no download, and by class."""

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
            description="Top-1 and top-5 accuracy, from each clip's likeliest classes under each subset of modalities.",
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
    """Score `ranked` [clips, subsets, 5], the likeliest classes first. The last subset is the whole set."""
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
    return np.bincount(np.array(labels) * classes + predicted, minlength=classes**2).reshape(
        classes, classes
    )


def per_subset(
    scores: Mapping[str, float], losses: np.ndarray, subsets: Mapping[str, Sequence[str]]
) -> list[dict[str, Any]]:
    """Return a row for each subset, with its two weighted losses from `losses` [subsets, 2]."""
    return [
        {
            "modalities": " + ".join(subsets[name]),
            "top1": scores[f"top1_{name}"],
            "top5": scores[f"top5_{name}"],
        }
        | {"label_loss": label_loss, "mask_loss": mask_loss}
        for name, (label_loss, mask_loss) in zip(subsets, losses.tolist(), strict=True)
    ]


def per_class(
    ranked: np.ndarray,
    labels: Sequence[int],
    classes: Sequence[str],
    subsets: Mapping[str, Sequence[str]],
) -> list[dict[str, Any]]:
    """Return a row for each class that has clips: its scores with all modalities, and its top-1 with each alone."""
    rows = []
    for number in sorted(set(labels)):
        own = ranked[np.array(labels) == number]
        hits, mistakes = (
            own == number,
            Counter(label for label in own[:, -1, 0].tolist() if label != number),
        )
        alone = {
            f"top1_{name}": hits[:, i, 0].mean()
            for i, name in enumerate(subsets)
            if len(subsets[name]) == 1
        }
        scores = {"top1": hits[:, -1, 0].mean(), "top5": hits[:, -1].any(1).mean(), **alone}
        rows.append(
            {"number": number + 1, "class": classes[number], "clips": len(own)}
            | {name: float(score) for name, score in scores.items()}
            | {"mistaken_for": classes[mistakes.most_common(1)[0][0]] if mistakes else None}
        )
    return rows
