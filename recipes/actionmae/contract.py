"""What evaluation and prediction ask of a model, and how ActionMAE answers.

A batch is one of `data.collate`: N clips with the same modalities. There are C classes, and S
subsets of the modalities, in the order of `sensors.subsets_of`, which ends with the whole set.
In evaluation a batch may have `present` [N, M], which is false where a clip lacks a modality.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .loss import action_loss
from .model import ActionMae
from .transforms import model_inputs


class SubsetScores(NamedTuple):
    probabilities: Tensor  # [N, S, C]
    losses: Tensor | None = None  # [N, S, 2]: a model's own, of the label and of hidden tokens


class Recogniser(Protocol):
    def classify(self, batch: Mapping[str, Any]) -> Tensor:
        """Return probabilities [N, C], from all the modalities that the batch has."""

    def score_subsets(self, batch: Mapping[str, Any], modalities: Sequence[str]) -> SubsetScores:
        """Classify a labelled batch from each subset of `modalities`."""


@dataclass(frozen=True)
class ActionMaeRecogniser:
    """ActionMAE or its baseline as a `Recogniser`. action_recognition.py explains the settings."""

    model: ActionMae
    released_slots: bool = False
    label_weight: float = 1.0
    mask_weight: float = 1.0
    label_smoothing: float = 0.1

    def classify(self, batch: Mapping[str, Any]) -> Tensor:
        logits: Tensor = self.model(**model_inputs(batch, self.model.config)).logits
        return logits.cpu().float().softmax(1)

    def score_subsets(self, batch: Mapping[str, Any], modalities: Sequence[str]) -> SubsetScores:
        # The encoders run once for all the subsets.
        arguments = model_inputs(batch, self.model.config)
        present = arguments.pop("present", None)
        tokens = self.model.encode(**arguments)
        outputs = self.model.subsets(tokens, modalities, self.released_slots, present).values()
        logits = torch.stack([output.logits for output in outputs], 1)

        # The reconstruction loss needs the true token of every modality.
        has_all = tuple(modalities) == self.model.config.modalities
        weights = self.label_weight, self.mask_weight if has_all else 0, self.label_smoothing
        losses = []
        for output in outputs:
            terms = action_loss(output, batch["label"], *weights)
            losses.append(torch.stack([terms["label_loss"], terms["mask_loss"]], 1))

        return SubsetScores(logits.float().softmax(2), torch.stack(losses, 1))
