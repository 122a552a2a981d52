"""The VLTVG workloads: the paper's ResNet-50 model on its 640-pixel canvas."""

from __future__ import annotations

from typing import Any

import torch

from .workload import Work, place

_PHRASE_LENGTHS = (4, 9, 5, 6, 5, 7, 5)  # in tokens; RefCOCO's mean is about 6


def _batch(pictures: int, phrases: int, device: torch.device) -> dict[str, Any]:
    mask = torch.arange(max(_PHRASE_LENGTHS)) < torch.tensor(_PHRASE_LENGTHS[:phrases])[:, None]
    channels_last = torch.randint(256, (pictures, 640, 640, 3), dtype=torch.uint8)
    inputs = {
        "images": channels_last.permute(0, 3, 1, 2),
        "regions": torch.tensor([[80, 0, 480, 640]] * pictures),
        "tokens": torch.randint(1000, 20000, mask.shape) * mask,
        "token_mask": mask,
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def _training(device: torch.device, compiled: bool, frozen: bool) -> Work:
    from recipes.vltvg.groups import PRETRAINED
    from recipes.vltvg.loss import grounding_loss
    from recipes.vltvg.model import Vltvg, VltvgConfig

    model = place(Vltvg(VltvgConfig()), device, compiled).train()
    for name in ("conv1", "layer1"):
        model.backbone.get_submodule(name).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    inputs, target = _batch(2, 2, device), torch.tensor([[0.4, 0.5, 0.3, 0.2]] * 2, device=device)

    def step() -> None:
        boxes = model(**inputs, frozen=PRETRAINED if frozen else ())
        grounding_loss(boxes, target, 5, 2)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def vltvg_train(device: torch.device, compiled: bool = False) -> Work:
    return _training(device, compiled, frozen=False)


def vltvg_frozen(device: torch.device, compiled: bool = False) -> Work:
    return _training(device, compiled, frozen=True)


def vltvg_eval(device: torch.device, compiled: bool = False) -> Work:
    from recipes.vltvg.model import Vltvg, VltvgConfig

    model, inputs = place(Vltvg(VltvgConfig()), device, compiled).eval(), _batch(1, 7, device)
    sources, mask = torch.zeros(7, dtype=torch.long, device=device), inputs["token_mask"]

    @torch.no_grad()
    def work() -> object:
        cells = model.encode(inputs["images"], inputs["regions"])
        return model.ground(cells.select(sources), model.read(inputs["tokens"], mask), mask)

    return work


WORKLOADS = {work.__name__: work for work in (vltvg_train, vltvg_frozen, vltvg_eval)}
