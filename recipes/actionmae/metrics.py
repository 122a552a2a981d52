"""Top-1 and top-5 for every subset of modalities, as an `evaluate` metric, and for each class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np

from common.files import natural

UNSCORED = -1  # a clip's ranking under a subset of which it has no modality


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
        ranked = np.array(predictions)
        hits = ranked == np.array(references)[:, None, None]
        clips = (ranked[..., 0] != UNSCORED).sum(0)
        scored = np.flatnonzero(clips)
        top1 = hits[:, scored, 0].sum(0) / clips[scored]
        top5 = hits[:, scored].any(2).sum(0) / clips[scored]

        scores = {"top1": top1[-1], "top5": top5[-1], "top1_mean": top1.mean()}
        for name, values in {"top1": top1, "top5": top5}.items():
            pairs = zip(scored.tolist(), values, strict=True)
            scores |= {f"{name}_{subsets[number]}": value for number, value in pairs}
        return {name: float(score) for name, score in scores.items()}


def accuracy(ranked: np.ndarray, labels: Sequence[int], subsets: Sequence[str]) -> dict[str, float]:
    """Score `ranked` [clips, subsets, 5], likeliest first. The last subset is the whole set."""
    metric = SubsetAccuracy(keep_in_memory=True)
    scores: dict[str, float] = metric.compute(
        predictions=ranked.tolist(), references=labels, subsets=subsets
    )
    return scores


def commonest(
    known: Sequence[int],
    labels: Sequence[int],
    subsets: Sequence[str],
    scored: np.ndarray | None = None,
) -> dict[str, float]:
    """Score always naming the commonest of the `known` labels, where `scored` [clips, subsets]."""
    ranking = [label for label, _ in Counter(sorted(known)).most_common(5)]
    ranked = np.tile(ranking, (len(labels), len(subsets), 1))
    if scored is not None:
        ranked[~scored] = UNSCORED
    return accuracy(ranked, labels, subsets)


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
        if f"top1_{name}" not in scores:  # no clip has any of them
            continue
        row = {
            "modalities": " + ".join(modalities),
            "top1": scores[f"top1_{name}"],
            "top5": scores[f"top5_{name}"],
        }
        if losses is not None:
            row["label_loss"], row["mask_loss"] = losses[number].tolist()
        rows.append(row)
    return rows


def per_subject(
    ranked: np.ndarray,
    labels: Sequence[int],
    subjects: Sequence[str | None],
    subsets: Mapping[str, Sequence[str]],
    baseline: np.ndarray | None = None,
) -> list[dict[str, Any]]:
    """Return a row for each known subject. `baseline` is ranked as the model's answers are."""
    truth = np.array(labels)
    rows = []
    for subject in sorted(set(filter(None, subjects)), key=lambda name: (natural(name), name)):
        own = np.array([other == subject for other in subjects])
        hits = ranked[own] == truth[own, None, None]
        row = {"subject": subject, "clips": len(hits), "top1": float(hits[:, -1, 0].mean())}
        row |= _from_each_alone(ranked[own], hits, subsets)
        if baseline is not None:
            row["nearest_neighbour"] = float((baseline[own, -1, 0] == truth[own]).mean())
        rows.append(row)
    return rows


def _from_each_alone(
    ranked: np.ndarray, hits: np.ndarray, subsets: Mapping[str, Sequence[str]]
) -> dict[str, float | None]:
    scores = {}
    for column, (name, modalities) in enumerate(subsets.items()):
        if len(modalities) == 1:
            own = hits[ranked[:, column, 0] != UNSCORED, column, 0]
            scores[f"top1_{name}"] = float(own.mean()) if len(own) else None
    return scores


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
        row |= _from_each_alone(own, hits, subsets)

        mistakes = Counter(label for label in own[:, -1, 0].tolist() if label != number)
        row["mistaken_for"] = classes[mistakes.most_common(1)[0][0]] if mistakes else None
        rows.append(row)
    return rows
