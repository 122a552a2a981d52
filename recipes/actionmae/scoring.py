"""From what the model made of each clip to scores, a baseline, tables and pictures."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from common.results import Evaluation, Picture
from common.run import Run
from common.splits import fitted

from .clip import Clip
from .data import ClipDataset, collate
from .model import subsets_of
from .pictures import confusion_matrix, filmstrip

Rows = dict[int, dict[str, Any]]  # by the clip's index in its dataset
_SHOWN = 6  # clips in each section of the report


def summarise(
    run: Run,
    dataset: ClipDataset,
    outputs: Rows,
    modalities: Sequence[str],
    training: Sequence[Clip],
    split: str,
    protocol: str,
) -> Evaluation:
    """Each output has the `ranked` classes [subsets, 5], the first's `probability`, and `losses` [subsets, 2]."""
    from . import metrics  # `evaluate` takes seconds to import

    config, subsets = dataset.decoder.config, subsets_of(modalities)
    labels = [dataset.labels[index] for index in outputs]
    ranked = np.array([output["ranked"] for output in outputs.values()])
    scores = metrics.accuracy(ranked, labels, list(subsets))
    losses = np.array([output["losses"] for output in outputs.values()]).mean(0)
    label_loss, mask_loss = losses.mean(0).tolist()

    own = _numbered((clip.label for clip in training), config.classes)
    stored = _numbered(Counter(run.provenance.baseline or {}).elements(), config.classes)
    known, baseline_name = fitted(own, stored, lambda: labels, "commonest class")

    rows = {index: _row(dataset, index, output, list(subsets)) for index, output in outputs.items()}
    matrix = confusion_matrix(
        metrics.confusion(ranked[:, -1, 0], labels, len(config.classes)), config.classes
    )
    pictures = [
        Picture("Confusion matrix", ", ".join(modalities), "rows: true; columns: predicted", matrix)
    ]
    if run.is_main:
        pictures += _examples(run, dataset, outputs, rows)

    return Evaluation(
        samples=len(rows),
        metrics=scores,
        main="top1_mean" if config.model == "actionmae" else "top1",
        higher_is_better=True,
        baseline=metrics.commonest(known, labels, list(subsets)),
        baseline_name=baseline_name,
        split=split,
        losses={"loss": label_loss + mask_loss, "label_loss": label_loss, "mask_loss": mask_loss},
        predictions=list(rows.values()),
        pictures=pictures,
        protocol=protocol,
        tables={
            "Subsets": metrics.per_subset(scores, losses, subsets),
            "Classes": metrics.per_class(ranked, labels, config.classes, subsets),
        },
    )


def _numbered(labels: Iterable[str | None], classes: Sequence[str]) -> list[int] | None:
    numbers = {name: number for number, name in enumerate(classes)}
    return [numbers[label] for label in labels if label in numbers] or None


def _row(
    dataset: ClipDataset, index: int, output: Mapping[str, Any], subsets: Sequence[str]
) -> dict[str, Any]:
    classes = dataset.decoder.config.classes
    best = [classes[ranking[0]] for ranking in output["ranked"]]
    return {
        "clip": dataset.names[index],
        "label": best[-1],
        "probability": output["probability"],
        "true_label": classes[dataset.labels[index]],
        "by_subset": dict(zip(subsets, best, strict=True)),
    }


def _examples(run: Run, dataset: ClipDataset, outputs: Rows, rows: Rows) -> list[Picture]:
    """Draw clips from all over the split, and those of the highest loss. Their rows get the saved `picture`."""
    spread = list(rows)[:: len(rows) // _SHOWN or 1]
    worst = sorted(rows, key=lambda index: -outputs[index]["losses"][-1][0])
    pictures = []
    for section, indices in {"Samples": spread, "Worst": worst}.items():
        for index in indices[:_SHOWN]:
            row, image = rows[index], filmstrip(collate([dataset[index]]), dataset.decoder.config)
            caption = f"{row['label']} ({row['probability']:.2f}); true: {row['true_label']}"
            pictures.append(Picture(section, row["clip"], caption, image))
            if run.draws:
                row["picture"] = run.save_picture(
                    index, row["clip"], image, dataset.bytes_of(index)
                )
    return pictures
