"""LOCA behind the methods' contract."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device

from .. import data
from ..loss import counting_loss, squared_errors
from ..model import Exemplars, Loca
from ..scene import Scene
from .base import Count, Method


class LocaMethod(Method):
    def __init__(self, model: Loca, aux_weight: float) -> None:
        self.model = model
        self.aux_weight = aux_weight
        self.exemplars = 0 if model.config.zero_shot else model.config.num_exemplars

    def inputs(self, scenes: list[Scene], shared: Sequence[Scene], labelled: bool) -> data.Inputs:
        shown = self.exemplars if labelled else None
        if shared or not self.exemplars:
            shown = 0
        dataset = data.CountingDataset(scenes, self.model.config, shown, labelled=labelled)
        return data.Inputs(scenes, dataset.__getitem__)

    def describe(self, model: Loca, shared: Sequence[Scene]) -> Exemplars | None:
        return data.describe(model, shared, model.head.output.weight.device)

    def count(self, model: Loca, samples: list[Any], shared: Exemplars | None) -> list[Count]:
        batch = send_to_device(data.collate(samples), model.head.output.weight.device)
        maps = model(**batch["inputs"], exemplars=shared, auxiliary="target" in batch)
        totals = maps[:, 0].sum((1, 2)).tolist()
        counts = list(map(Count, totals, maps[:, 0]))
        if "target" in batch:
            errors = squared_errors(maps, batch["target"]).tolist()
            for count, its_errors in zip(counts, errors, strict=True):
                count.errors = its_errors
        return counts

    def losses(self, errors: list[list[float]], objects: float) -> dict[str, float]:
        terms = counting_loss(torch.tensor(errors), torch.tensor(objects), self.aux_weight)
        return {name: float(value) for name, value in terms.items()}

    def parameter_groups(self, lr: float, backbone_lr: float, pretrained: bool) -> list[Any]:
        """Freeze what is not to be trained, and return the optimizer's groups."""
        backbone = self.model.backbone
        backbone.requires_grad_(backbone_lr > 0)
        if pretrained and self.model.config.architecture != "tiny":
            backbone.conv1.requires_grad_(False)
            backbone.get_submodule("layer1").requires_grad_(False)

        named = self.model.named_parameters()
        counter = [parameter for name, parameter in named if not name.startswith("backbone.")]
        return [
            {"name": "counter", "params": counter, "lr": lr},
            {"name": "backbone", "params": list(backbone.parameters()), "lr": backbone_lr},
        ]
