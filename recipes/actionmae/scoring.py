"""From a model's probabilities to rows, scores, a baseline, tables and pictures."""

from __future__ import annotations

import dataclasses
import functools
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

from . import motion
from .clip import NONE, Clip
from .contract import SubsetScores
from .data import ClipDataset, collate
from .neighbours import Answers, nearest_neighbours
from .pictures import confusion_matrix, filmstrip
from .sensors import subsets_of

Row = dict[str, Any]
_TOP = 5


def likeliest(probabilities: Tensor, classes: Sequence[str]) -> Row:
    """Return a clip's `label`, its `probability` and the `top5`, from probabilities [C]."""
    pairs = zip(classes, probabilities.tolist(), strict=True)
    top = sorted(pairs, key=lambda pair: -pair[1])[:_TOP]
    label, probability = top[0]
    return {"label": label, "probability": probability, "top5": dict(top)}


def prediction(dataset: ClipDataset, index: int, probabilities: Tensor) -> Row:
    """Return a clip's row. In a clip in which nothing moves there is no action."""
    clip, decoder = dataset.clips[index], dataset.decoder
    answer = likeliest(probabilities, decoder.config.classes)
    if answer["label"] != NONE and motion.is_still(clip, decoder):
        answer |= {"label": NONE, "probability": None}
    return {"clip": clip.name, **answer, "modalities": list(clip.streams)}


def caption(row: Mapping[str, Any]) -> str:
    if row["probability"] is None:
        return f"{row['label']} (no action was found)"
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

        # A subset is scored on the clips that have any of its modalities.
        clips = [self.dataset.clips[index] for index in outputs]
        scored = np.array(
            [[not c.streams.keys().isdisjoint(names) for names in subsets.values()] for c in clips]
        )
        ranked[~scored] = metrics.UNSCORED
        scores = metrics.accuracy(ranked, labels, list(subsets))
        main = "top1_mean" if config.model == "actionmae" else "top1"

        # The model's own losses
        subset_losses, losses = None, {}
        if all("losses" in output for output in outputs.values()):
            each = np.array([output["losses"] for output in outputs.values()])
            subset_losses = (each * scored[..., None]).sum(0) / scored.sum(0).clip(1)[:, None]
            label, mask = subset_losses[scored.any(0)].mean(0).tolist()
            losses = {"loss": label + mask, "label_loss": label, "mask_loss": mask}

        # The baseline is the better of two simple answers.
        own = _numbered((clip.label for clip in self.training), config.classes)
        stored = _numbered(Counter(run.provenance.baseline or {}).elements(), config.classes)
        known, baseline_name = fitted(own, stored, lambda: labels, "commonest class")
        baseline = metrics.commonest(known, labels, list(subsets), scored)

        by_subset = metrics.per_subset(scores, subset_losses, subsets)
        nearest = None
        if self.neighbours is not None:
            nearest = self.neighbours.ranked[list(outputs)]
            nearest[~scored] = metrics.UNSCORED
            theirs = metrics.accuracy(nearest, labels, list(subsets))
            for row, their_row in zip(
                by_subset, metrics.per_subset(theirs, None, subsets), strict=True
            ):
                row["nearest_neighbour"] = their_row["top1"]
            if theirs[main] >= baseline[main]:
                baseline, baseline_name = theirs, self.neighbours.name

        tables = {
            "Subsets": by_subset,
            "Subjects": metrics.per_subject(
                ranked, labels, [clip.subject for clip in clips], subsets, nearest
            ),
            "Classes": metrics.per_class(ranked, labels, config.classes, subsets),
        }

        # The rows and the pictures
        rows = {index: self._row(index, outputs[index], subsets) for index in outputs}
        counts = metrics.confusion(ranked[:, -1, 0], labels, len(config.classes))
        matrix = confusion_matrix(counts, config.classes)
        legend = "rows: true; columns: predicted"
        pictures = [Picture("Confusion matrix", ", ".join(modalities), legend, matrix)]
        if run.is_main:
            pictures += self._examples(run, rows)

        return Evaluation(
            samples=len(rows),
            metrics=scores,
            main=main,
            higher_is_better=True,
            baseline=baseline,
            baseline_name=baseline_name,
            split=self.split,
            losses=losses,
            predictions=list(rows.values()),
            pictures=pictures,
            protocol=self.protocol,
            tables={heading: table for heading, table in tables.items() if table},
        )

    @functools.cached_property
    def neighbours(self) -> Answers | None:
        return nearest_neighbours(self.dataset, self.training)

    def _row(self, index: int, output: Row, subsets: Mapping[str, Sequence[str]]) -> Row:
        clip, classes = self.dataset.clips[index], self.dataset.decoder.config.classes
        best = [classes[ranking[0]] for ranking in output["ranked"]]
        row = {
            "clip": clip.name,
            "label": best[-1],
            "probability": output["probability"],
            "true_label": classes[self.dataset.labels[index]],
            "by_subset": {
                name: label
                for (name, modalities), label in zip(subsets.items(), best, strict=True)
                if not clip.streams.keys().isdisjoint(modalities)
            },
        }
        return row | ({"subject": clip.subject} if clip.subject else {})

    def _examples(self, run: Run, rows: Mapping[int, Row]) -> list[Picture]:
        """The worst clips are the most confident mistakes. A saved picture is named in its row."""
        dataset = dataclasses.replace(self.dataset, modalities=(), features=None)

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
