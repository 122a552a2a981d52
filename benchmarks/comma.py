"""CoMMA's workloads, at the paper's sizes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def _step(device: torch.device, batch: int, update: bool, **clips: Tensor) -> Callable[[], object]:
    from recipes.comma.loss import share_out
    from recipes.comma.model import NarrationConfig, NarrationModel

    model = NarrationModel(NarrationConfig()).to(device)
    model.freeze(video=True, words=True, norms=True)
    optimizer = torch.optim.AdamW(model.train().head.parameters(), 1e-4, fused=True)
    tokens = torch.randint(1, 66_250, (batch, 20), device=device)

    def step() -> None:
        codes = model(tokens, tokens > 0, **clips)[:2]
        (share,) = share_out([codes], [tokens > 0], model.head.score, lambda rows: rows)
        share.loss(*codes).backward()
        if update:
            optimizer.step()
        optimizer.zero_grad()

    return step


def comma_train(device: torch.device) -> Callable[[], object]:
    return _step(device, 8, True, video=torch.randint(256, (8, 16, 224, 224, 3), dtype=torch.uint8, device=device))


def comma_head(device: torch.device, batch: int = 16) -> Callable[[], object]:
    return _step(device, batch, False, grid=torch.rand(batch, 2, 7, 7, 1024, device=device))


WORKLOADS = {work.__name__: work for work in (comma_train, comma_head)}
