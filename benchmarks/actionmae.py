"""ActionMAE's workloads: ResNet-34 on RGB, depth and infrared, for 16 frames of 224 pixels."""

from __future__ import annotations

from typing import Any

import torch

from .workload import Work, place


def _model_and_clip(device: torch.device, compiled: bool) -> tuple[Any, dict[str, torch.Tensor]]:
    from recipes.actionmae.catalog import NTU
    from recipes.actionmae.config import ActionMaeConfig
    from recipes.actionmae.model import ActionMae

    model = place(ActionMae(ActionMaeConfig(NTU[:60], ("rgb", "depth", "ir"))), device, compiled)
    clip = {name: torch.randn(1, 16, 3, 224, 224, device=device) for name in model.encoders}
    return model, clip


def actionmae_train(device: torch.device, compiled: bool = False) -> Work:
    from recipes.actionmae.loss import action_loss

    model, clip = _model_and_clip(device, compiled)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    kept, label = torch.tensor([[2, 0]], device=device), torch.tensor([7], device=device)

    def step() -> None:
        action_loss(model(clip, kept=kept), label)["loss"].mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def actionmae_eval(device: torch.device, compiled: bool = False) -> Work:
    model, clip = _model_and_clip(device, compiled)
    model.eval()
    return torch.no_grad()(lambda: model.subsets(model.encode(clip), list(clip)))


WORKLOADS = {work.__name__: work for work in (actionmae_train, actionmae_eval)}
