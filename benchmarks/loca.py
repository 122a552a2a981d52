"""LOCA's workloads, at 512 pixels."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .workload import Work, place


def _loca(device: torch.device, compiled: bool) -> tuple[nn.Module, Tensor, Tensor]:
    from recipes.loca.model import Loca, LocaConfig

    model = place(Loca(LocaConfig()), device, compiled)
    model.backbone.requires_grad_(False)
    images = torch.randn(1, 3, 512, 512, device=device)
    boxes = [[20.0, 30, 80, 100], [200, 210, 260, 270], [400, 90, 470, 150]]
    return model, images, torch.tensor([boxes], device=device)


def loca_train(device: torch.device, compiled: bool = False) -> Work:
    from recipes.loca.loss import counting_loss, squared_errors

    model, images, boxes = _loca(device, compiled)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)
    target = torch.rand(1, 1, 512, 512, device=device) / 5000

    def step() -> None:
        errors = squared_errors(model(images, boxes, auxiliary=True), target)
        counting_loss(errors, target.sum(), 0.3)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(trainable, 0.2)
        optimizer.step()
        optimizer.zero_grad()

    return step


def loca_predict(device: torch.device, compiled: bool = False) -> Work:
    model, images, boxes = _loca(device, compiled)
    model.eval()
    return torch.no_grad()(lambda: model(images, boxes))


WORKLOADS = {work.__name__: work for work in (loca_train, loca_predict)}
