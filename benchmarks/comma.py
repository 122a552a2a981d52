"""CoMMA's workloads, at the paper's sizes."""

from __future__ import annotations

import torch
from torch import Tensor

from .workload import Work, place


def _step(device: torch.device, compiled: bool, batch: int, update: bool, **clips: Tensor) -> Work:
    from recipes.comma.loss import share_out
    from recipes.comma.model import NarrationConfig, NarrationModel

    model = place(NarrationModel(NarrationConfig()), device, compiled)
    model.freeze(video=True, words=True, norms=True)
    optimizer = torch.optim.AdamW(model.train().head.parameters(), 1e-4, fused=True)
    tokens = torch.randint(1, 66_250, (batch, 20), device=device)

    def step() -> None:
        embeddings = model(tokens, tokens > 0, **clips)[:2]
        (share,) = share_out([embeddings], [tokens > 0], model.head.score, lambda rows: rows)
        share.loss(*embeddings).backward()
        if update:
            optimizer.step()
        optimizer.zero_grad()

    return step


def comma_train(device: torch.device, compiled: bool = False) -> Work:
    video = torch.randint(256, (8, 16, 224, 224, 3), dtype=torch.uint8, device=device)
    return _step(device, compiled, 8, True, video=video)


def comma_head(device: torch.device, batch: int = 16, compiled: bool = False) -> Work:
    return _step(
        device, compiled, batch, False, grid=torch.rand(batch, 2, 7, 7, 1024, device=device)
    )


WORKLOADS = {work.__name__: work for work in (comma_train, comma_head)}
