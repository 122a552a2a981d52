"""From a model's probabilities to rows, scores, a baseline, tables and pictures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from common.results import Evaluation, Picture, example_pictures
from common.run import Run
from common.splits import fitted

from .clip import Clip
from .contract import SubsetScores
from .data import ClipDataset, collate
from .model import subsets_of
from .pictures import confusion_matrix, filmstrip

Row = dict[str, Any]
_TOP = 5


def likeliest(probabilities: Tensor, classes: Sequence[str]) -> Row:
    """Return a clip's `label`, its `probability` and the `top5`, from probabilities [C]."""
    pairs = zip(classes, probabilities.tolist(), strict=True)
    top = sorted(pairs, key=lambda pair: -pair[1])[:_TOP]
    label, probability = top[0]
    return {"label": label, "probability": probability, "top5": dict(top)}


def caption(row: Mapping[str, Any]) -> str:
    return f"{row['label']} ({row['probability']:.2f})"


def rows_of(scores: SubsetScores) -> list[Row]:
    """Return what evaluation keeps of each clip of a batch.

    That is the `ranked` classes [subsets, 5], the `probability` of the first with all modalities,
    and the model's `losses` [subsets, 2] if it has any.
    """
    top = scores.probabilities.topk(min(_TOP, scores.probabilities.shape[-1]))
    pairs = zip(top.indices.tolist(), top.values[:, -1, 0].tolist(), strict=True)
    rows = [{"ranked": ranked, "probability": probability} for ranked, probability in pairs]

    if scores.losses is not None:
        for row, losses in zip(rows, scores.losses.tolist(), strict=True):
            row["losses"] = losses
    return rows


@dataclass(frozen=True)
class Evaluator:
    dataset: ClipDataset
    training: Sequence[Clip]  # which the baseline is fitted to
    split: str
    protocol: str

    def summarise(
        self, run: Run, outputs: Mapping[int, Row], modalities: Sequence[str]
    ) -> Evaluation:
        """`outputs` has `rows_of` each clip, by its index in the dataset."""
        from . import metrics  # `evaluate` takes seconds to import

        config = self.dataset.decoder.config
        subsets = subsets_of(modalities)
        labels = [self.dataset.labels[index] for index in outputs]
        ranked = np.array([output["ranked"] for output in outputs.values()])  # [clips, subsets, 5]
        scores = metrics.accuracy(ranked, labels, list(subsets))

        # The model's own losses
        subset_losses, losses = None, {}
        if all("losses" in output for output in outputs.values()):
            subset_losses = np.array([output["losses"] for output in outputs.values()]).mean(0)
            label, mask = subset_losses.mean(0).tolist()
            losses = {"loss": label + mask, "label_loss": label, "mask_loss": mask}

        # The baseline
        own = _numbered((clip.label for clip in self.training), config.classes)
        stored = _numbered(Counter(run.provenance.baseline or {}).elements(), config.classes)
        known, baseline_name = fitted(own, stored, lambda: labels, "commonest class")

        # The rows and the pictures
        rows = {index: self._row(index, outputs[index], list(subsets)) for index in outputs}
        counts = metrics.confusion(ranked[:, -1, 0], labels, len(config.classes))
        matrix = confusion_matrix(counts, config.classes)
        legend = "rows: true; columns: predicted"
        pictures = [Picture("Confusion matrix", ", ".join(modalities), legend, matrix)]
        if run.is_main:
            pictures += self._examples(run, rows)

        return Evaluation(
            samples=len(rows),
            metrics=scores,
            main="top1_mean" if config.model == "actionmae" else "top1",
            higher_is_better=True,
            baseline=metrics.commonest(known, labels, list(subsets)),
            baseline_name=baseline_name,
            split=self.split,
            losses=losses,
            predictions=list(rows.values()),
            pictures=pictures,
            protocol=self.protocol,
            tables={
                "Subsets": metrics.per_subset(scores, subset_losses, subsets),
                "Classes": metrics.per_class(ranked, labels, config.classes, subsets),
            },
        )

    def _row(self, index: int, output: Row, subsets: Sequence[str]) -> Row:
        classes = self.dataset.decoder.config.classes
        best = [classes[ranking[0]] for ranking in output["ranked"]]
        return {
            "clip": self.dataset.names[index],
            "label": best[-1],
            "probability": output["probability"],
            "true_label": classes[self.dataset.labels[index]],
            "by_subset": dict(zip(subsets, best, strict=True)),
        }

    def _examples(self, run: Run, rows: Mapping[int, Row]) -> list[Picture]:
        """The worst clips are the most confident mistakes. A saved picture is named in its row."""
        dataset = self.dataset

        def draw(index: int) -> tuple[str, str, Image.Image]:
            row = rows[index]
            image = filmstrip(collate([dataset[index]]), dataset.decoder.config)
            if run.draws:
                budget = dataset.bytes_of(index)
                row["picture"] = run.save_picture(index, row["clip"], image, budget)
            return row["clip"], f"{caption(row)}; true: {row['true_label']}", image

        badness = {
            index: row["probability"] if row["label"] != row["true_label"] else 0.0
            for index, row in rows.items()
        }
        return example_pictures(badness, draw)


def _numbered(labels: Iterable[str | None], classes: Sequence[str]) -> list[int] | None:
    numbers = {name: number for number, name in enumerate(classes)}
    return [numbers[label] for label in labels if label in numbers] or None
