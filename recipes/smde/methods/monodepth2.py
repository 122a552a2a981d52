"""Monodepth2 (Godard, Mac Aodha, Firman and Brostow, ICCV 2019): from video, from stereo pairs, or from both."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv
from common.nn.resnet import ARCHITECTURES, architecture_of
from common.weights import load_strictly, rename

from ..camera import NIANTIC_CAMERA
from ..decoders import SkipDecoder
from ..geometry import Warp, rigid_motion, sideways_motion
from ..loss import ColourError, differentiated, edge_smoothness, mask_statistics, weighted
from ..model import DepthConfig, DepthModel, Needs
from ..resnet import ResNetEncoder, trunk_of
from ..stages import Batch, Group, Plan, Stage, Terms, show

SCALES = 4
SOURCES = {
    "mono": ("previous", "next"),
    "stereo": ("other",),
    "mono+stereo": ("previous", "next", "other"),
}

_AUTHORS_NAMES: dict[str, str | None] = {
    r"encoder\.fc\.": None,
    r"^(0\.|encoder/encoder\.)": "encoder.",
    r"^(2\.|pose_encoder/encoder\.)": "pose_encoder.",
    r"\.layers0\.0\.": ".conv1.",
    r"\.layers0\.1\.": ".bn1.",
    r"\.layers1\.1\.": ".layer1.",
    r"\.layers(\d)\.": r".layer\1.",
    r"^(1\._convs|depth/decoder)\.": "decoder.",
    **{
        rf"^decoder\.{k}\.conv\.": f"decoder.{'exits' if k % 2 else 'entries'}.{4 - k // 2}."
        for k in range(10)
    },
    r"^decoder\.1(\d)\.conv\.": r"decoder.heads.\1.",
    **{rf"^(3\.|pose/)net\.{k}\.": f"pose_head.{2 * k}." for k in range(4)},
}


@dataclass(frozen=True)
class Monodepth2Config(DepthConfig):
    architecture: str = "resnet18"
    height: int = 192
    width: int = 640
    supervision: str = "mono"
    variant: str = "niantic"
    min_depth: float = 0.1
    max_depth: float = 100.0

    def rules(self) -> dict[str, bool]:
        return {
            f"Monodepth2's encoder must be one of {', '.join(ARCHITECTURES)}": self.architecture
            in ARCHITECTURES,
            "height and width must be above 32": min(self.height, self.width) > 32,
            f"supervision must be one of {', '.join(SOURCES)}": self.supervision in SOURCES,
            "min_depth must be above 0 and below max_depth": 0 < self.min_depth < self.max_depth,
        }


class Monodepth2(DepthModel):
    model_type, config_class = "monodepth2", Monodepth2Config
    config: Monodepth2Config
    outputs, default_backbone, paper = ("mono",), "resnet18", "Monodepth2"
    loss_weights: ClassVar = {"photometric": 1.0, "smoothness": 0.001}

    def __init__(self, config: Monodepth2Config) -> None:
        super().__init__()
        self.config, tiny = config, config.architecture == "tiny"
        self.encoder = encoder = ResNetEncoder(config.architecture)
        self.decoder = SkipDecoder(
            encoder.channels, (8, 16, 16, 32, 64) if tiny else (16, 32, 64, 128, 256), SCALES
        )
        if config.supervision != "stereo":
            self.pose_encoder, width = (
                ResNetEncoder(config.architecture, frames=2),
                32 if tiny else 256,
            )
            self.pose_head = nn.Sequential(
                *(Conv(encoder.channels[-1], width, 1), nn.ReLU(inplace=True)),
                *(Conv(width, width, 3, padding=1), nn.ReLU(inplace=True)),
                *(Conv(width, width, 3, padding=1), nn.ReLU(inplace=True)),
                nn.Conv2d(
                    width, 12, 1
                ),  # released weights have twelve outputs, of which six are used
            )

    @property
    def depth_scale(self) -> float:
        """Metres in one unit of the network, whose stereo baseline is 0.1 units: 5.4 on KITTI."""
        return (self.config.camera.baseline or 0.1) / 0.1 if self.unit == "metres" else 1.0

    def needs(self) -> Needs:
        chained = self.config.variant == "niantic"
        return Needs(
            SOURCES[self.config.supervision],
            pyramid=SCALES - 1,
            chained_pyramid=chained,
            smallest_side=33,
        )

    def sigmoids(self, image: Tensor, scales: int = SCALES) -> list[Tensor]:
        """[B, 3, H, W] -> [B, 1, H / 2^s, W / 2^s] for each scale s."""
        return self.decoder(self.encoder(_normalise(image)), image.shape[-2:], scales)

    def to_depth(self, sigmoid: Tensor) -> Tensor:
        far, near = 1 / self.config.max_depth, 1 / self.config.min_depth
        return (far + (near - far) * sigmoid).reciprocal()

    def depth(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        return self.depth_scale * self.to_depth(self.sigmoids(image, 1)[0])

    def motion(self, target: Tensor, source: Tensor, source_is_earlier: bool) -> Tensor:
        pair = torch.cat([source, target] if source_is_earlier else [target, source], 1)
        # Released weights depend on this: the toolbox's pose network sees raw pixels.
        pair = (
            _normalise(pair)
            if self.config.variant == "niantic"
            else pair.to(memory_format=torch.channels_last)
        )
        vector = 0.01 * self.pose_head(self.pose_encoder(pair)[-1]).float().mean((2, 3))[:, :6]
        with torch.autocast(vector.device.type, enabled=False):
            return rigid_motion(vector, invert=source_is_earlier)

    def training_pass(
        self, stage: str, image: Tensor, other: Any, **neighbours: Tensor
    ) -> dict[str, Any]:
        # One pass for both pairs would change the batch-norm statistics.
        motions = {
            name: self.motion(image, frame, name == "previous")
            for name, frame in neighbours.items()
        }
        return {"sigmoids": self.sigmoids(image), "motions": motions}

    def stages(self, plan: Plan) -> list[Stage]:
        def loss(model: Any, batch: Batch, epoch: int) -> Terms:
            neighbours = {
                name: batch[f"{name}_aug"] for name in self.needs().sources if name != "other"
            }
            return self.loss(model(batch["image_aug"], stage="depth", **neighbours), batch, plan)

        return [Stage([Group("all", list(self.parameters()), plan.lr_drops)], loss)]

    def loss(self, outputs: dict[str, Any], batch: Batch, plan: Plan) -> Terms:
        niantic, target, motions = (
            self.config.variant == "niantic",
            batch["image"],
            outputs["motions"],
        )
        if self.unit == "metres":
            motions = motions | {"other": sideways_motion(batch["baseline"] / self.depth_scale)}
        warps = [
            Warp(batch[name], batch["intrinsics"], m, 1e-7 if niantic else 1e-8)
            for name, m in motions.items()
        ]
        error_of = ColourError(target)

        def combine(errors: list[Tensor]) -> Tensor:
            return (
                functools.reduce(torch.minimum, errors)
                if plan.min_reprojection
                else torch.stack(errors).mean(0)
            )

        unwarped = [error_of(warp.source) for warp in warps if plan.automask]
        terms: Terms = {}
        photometric, smoothness = [], []
        for scale, sigmoid in enumerate(outputs["sigmoids"]):
            depth = self.to_depth(
                F.interpolate(sigmoid, target.shape[-2:], mode="bilinear") if scale else sigmoid
            )
            rebuilt = [warp(depth) for warp in warps]
            error = combine([error_of(image) for image in rebuilt])
            if (
                plan.automask
            ):  # pixels that match best without any warp are static, or move with the camera
                noisy = [
                    e.add(torch.randn_like(e), alpha=plan.tie_noise) if plan.tie_noise else e
                    for e in unwarped
                ]
                still = combine(noisy)
                kept = error < still
                error = torch.where(kept, error, still if niantic else 0.0)
                if not scale:
                    terms |= mask_statistics("photometric", error, kept)
                    show(batch, "mask", mask=kept)
            if not scale:
                show(batch, "depth", depth=depth)
                show(batch, "rgb", rebuilt=rebuilt[-1])
                show(
                    batch, "signed", difference=(rebuilt[-1][:1] - target[:1]).mean(1, keepdim=True)
                )
                show(batch, "error", error=error)
            # A scale's warps keep more for the backward pass than the decoder does, so that part of it is done here.
            geometry = (tensor for warp in warps for tensor in (warp.rays, warp.origin))
            photometric.append(differentiated(error.mean(), [depth, *geometry]))
            smoothness.append(
                edge_smoothness(sigmoid, batch[f"image_{scale}"] if scale else target, not niantic)
            )
        share = 1 / SCALES if niantic else 1
        terms["photometric"] = share * torch.stack(photometric).sum()
        terms["smoothness"] = (
            share * torch.stack([term / 2**scale for scale, term in enumerate(smoothness)]).sum()
        )
        batch["by_scale"] = {
            "photometric": torch.stack(photometric).detach(),
            "smoothness": torch.stack(smoothness).detach(),
        }
        return weighted(terms, plan.weights)

    @classmethod
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
        return architecture_of(tensors, source), trunk_of(tensors)

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        counters = {
            name: t
            for name, t in self.encoder.state_dict().items()
            if name.endswith("num_batches_tracked")
        }
        load_strictly(self.encoder, counters | dict(tensors), source)
        if self.config.supervision != "stereo":
            doubled = tensors["conv1.weight"].repeat(1, 2, 1, 1) / 2
            stem = (
                doubled
                if self.config.variant == "niantic"
                else self.pose_encoder.conv1.weight.detach()
            )
            load_strictly(
                self.pose_encoder, counters | dict(tensors) | {"conv1.weight": stem}, source
            )

    @classmethod
    def from_authors(
        cls, tensors: Mapping[str, Tensor], source: str | Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        niantic = "encoder/encoder.conv1.weight" in tensors
        if not niantic and "0.layers0.0.weight" not in tensors:
            return None
        ours = rename(tensors, _AUTHORS_NAMES)
        trunk = {name.removeprefix("encoder."): tensor for name, tensor in ours.items()}
        facts: dict[str, Any] = {
            "architecture": architecture_of(trunk, source),
            "variant": "toolbox",
        }
        if not any(name.startswith("pose_") for name in ours):
            facts["supervision"] = "stereo"
        return ours, facts | ({"variant": "niantic", "camera": NIANTIC_CAMERA} if niantic else {})


def _normalise(image: Tensor) -> Tensor:
    # Released weights depend on one mean and deviation for all channels.
    return ((image - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)


MODEL = Monodepth2
