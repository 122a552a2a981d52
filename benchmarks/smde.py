"""The depth recipe's workloads, at 192x640."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from .workload import Work, place

if TYPE_CHECKING:
    from recipes.smde.model import DepthModel

SIZE = 192, 640


def _training(model: DepthModel, batch_size: int, device: torch.device, compiled: bool) -> Work:
    """One iteration of the recipe's loop with every stage begun."""
    from recipes.smde.loss import Perceptual
    from recipes.smde.stages import Plan

    needs, camera = place(model, device, compiled).needs(), model.config.camera
    views = [name + suffix for name in ("image", *needs.sources) for suffix in ("", "_aug")]
    batch = {
        name: F.interpolate(torch.rand(batch_size, 3, 24, 80), SIZE, mode="bilinear")
        for name in views
    }
    batch |= {
        f"image_{scale}": F.avg_pool2d(batch["image"], 2**scale)
        for scale in range(1, needs.pyramid + 1)
    }
    batch["intrinsics"] = camera.matrix(*SIZE).repeat(batch_size, 1, 1)
    batch["baseline"] = torch.full((batch_size,), -0.54)
    batch["focal_baseline"] = torch.full((batch_size,), model.focal_baseline)
    batch = {name: value.to(device) for name, value in batch.items()}
    perceptual = Perceptual().to(device) if Perceptual.TERMS[0] in model.loss_weights else None
    stages = [
        (stage, stage.optimizer(1e-4, 0.9))
        for stage in model.stages(Plan(model.loss_weights, perceptual))
    ]

    def step() -> None:
        shared = dict(batch)
        for stage, optimizer in stages:
            stage.loss(model, shared, 1)["loss"].backward()
            optimizer.step()
            model.zero_grad()

    return step


def monodepth2_train(device: torch.device, compiled: bool = False) -> Work:
    from recipes.smde.methods.monodepth2 import Monodepth2, Monodepth2Config

    return _training(Monodepth2(Monodepth2Config(supervision="mono+stereo")), 2, device, compiled)


def monodepth2_predict(device: torch.device, compiled: bool = False) -> Work:
    from recipes.smde.methods.monodepth2 import Monodepth2, Monodepth2Config

    model = place(Monodepth2(Monodepth2Config(supervision="stereo")), device, compiled).eval()
    images = torch.rand(2, 3, *SIZE, device=device)
    return torch.no_grad()(lambda: model(images))


def tio_train(device: torch.device, compiled: bool = False) -> Work:
    from recipes.smde.methods.tio_depth import TioDepth
    from recipes.smde.volume import VolumeConfig

    return _training(TioDepth(VolumeConfig()), 1, device, compiled)


WORKLOADS = {work.__name__: work for work in (monodepth2_train, monodepth2_predict, tio_train)}
