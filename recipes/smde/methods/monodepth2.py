"""Monodepth2 (Godard, Mac Aodha, Firman and Brostow, ICCV 2019): from video, pairs, or both."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture not in ARCHITECTURES:
            raise UserError(f"Monodepth2's encoder must be one of {', '.join(ARCHITECTURES)}")
        if min(self.height, self.width) <= 32:
            raise UserError("height and width must be above 32")
        if self.supervision not in SOURCES:
            raise UserError(f"supervision must be one of {', '.join(SOURCES)}")
        if not 0 < self.min_depth < self.max_depth:
            raise UserError("min_depth must be above 0 and below max_depth")


def photometric_loss(
    method: Monodepth2, plan: Plan, model: nn.Module, batch: Batch, epoch: int
) -> Terms:
    """Rebuild the image from its other views, by its depth and the camera's motion.

    `model` is `method` as prepared for the hardware. Only it may run the network.
    """
    neighbours = {name: batch[f"{name}_aug"] for name in method.needs().sources if name != "other"}
    outputs = model(batch["image_aug"], stage="depth", **neighbours)
    return photometric_terms(method, plan, outputs, batch)


def photometric_terms(
    method: Monodepth2, plan: Plan, outputs: dict[str, Any], batch: Batch
) -> Terms:
    """Return the weighted loss of the network's `sigmoids` and `motions`."""
    niantic = method.config.variant == "niantic"
    target = batch["image"]

    # One warp for each source view. The step to a pair's other camera is known.
    motions = dict(outputs["motions"])
    if method.unit == "metres":
        motions["other"] = sideways_motion(batch["baseline"] / method.depth_scale)
    epsilon = 1e-7 if niantic else 1e-8
    warps = [
        Warp(batch[name], batch["intrinsics"], motion, epsilon) for name, motion in motions.items()
    ]

    error_of = ColourError(target)
    unwarped = [error_of(warp.source) for warp in warps] if plan.automask else []

    terms: Terms = {}
    photometric = []
    smoothness = []
    for scale, sigmoid in enumerate(outputs["sigmoids"]):
        # Every scale's depth rebuilds the image at full size.
        enlarged = sigmoid
        if scale > 0:
            enlarged = F.interpolate(sigmoid, target.shape[-2:], mode="bilinear")
        depth = method.to_depth(enlarged)
        rebuilt = [warp(depth) for warp in warps]
        error = _over_sources([error_of(image) for image in rebuilt], plan)

        # Pixels that match best without any warp are static, or move with the camera.
        if plan.automask:
            still = _over_sources([_with_noise(plain, plan.tie_noise) for plain in unwarped], plan)
            kept = error < still
            error = torch.where(kept, error, still if niantic else 0.0)
            if scale == 0:
                terms |= mask_statistics("photometric", error, kept)
                show(batch, "mask", mask=kept)

        if scale == 0:
            difference = (rebuilt[-1][:1] - target[:1]).mean(1, keepdim=True)
            show(batch, "depth", depth=depth)
            show(batch, "rgb", rebuilt=rebuilt[-1])
            show(batch, "signed", difference=difference)
            show(batch, "error", error=error)

        # A scale's warps keep more for the backward pass than the decoder does,
        # so that part of the pass is done at once.
        geometry = [tensor for warp in warps for tensor in (warp.rays, warp.origin)]
        photometric.append(differentiated(error.mean(), [depth, *geometry]))

        image = batch[f"image_{scale}"] if scale > 0 else target
        smoothness.append(edge_smoothness(sigmoid, image, not niantic))

    # Niantic averages the scales, and the toolbox adds them.
    weight = 1 / SCALES if niantic else 1
    terms["photometric"] = weight * torch.stack(photometric).sum()
    attenuated = [term / 2**scale for scale, term in enumerate(smoothness)]
    terms["smoothness"] = weight * torch.stack(attenuated).sum()

    batch["by_scale"] = {
        "photometric": torch.stack(photometric).detach(),
        "smoothness": torch.stack(smoothness).detach(),
    }
    return weighted(terms, plan.weights)


def _over_sources(errors: list[Tensor], plan: Plan) -> Tensor:
    """Join the sources' errors [B, 1, H, W]. The minimum skips a view that hides the pixel."""
    if plan.min_reprojection:
        return functools.reduce(torch.minimum, errors)
    return torch.stack(errors).mean(0)


def _with_noise(error: Tensor, deviation: float) -> Tensor:
    if not deviation:
        return error
    return error.add(torch.randn_like(error), alpha=deviation)


class Monodepth2(DepthModel):
    config: Monodepth2Config

    model_type = "monodepth2"
    config_class = Monodepth2Config
    paper = "Monodepth2"
    default_backbone = "resnet18"
    plan_settings = frozenset({"automask", "min_reprojection", "tie_noise"})
    loss_weights: ClassVar = {"photometric": 1.0, "smoothness": 0.001}

    def __init__(self, config: Monodepth2Config) -> None:
        super().__init__()
        self.config = config
        tiny = config.architecture == "tiny"

        encoder = ResNetEncoder(config.architecture)
        widths = (8, 16, 16, 32, 64) if tiny else (16, 32, 64, 128, 256)
        self.encoder = encoder
        self.decoder = SkipDecoder(encoder.channels, widths, SCALES)

        if config.supervision != "stereo":
            width = 32 if tiny else 256
            self.pose_encoder = ResNetEncoder(config.architecture, frames=2)
            self.pose_head = nn.Sequential(
                Conv(encoder.channels[-1], width, 1),
                nn.ReLU(inplace=True),
                Conv(width, width, 3, padding=1),
                nn.ReLU(inplace=True),
                Conv(width, width, 3, padding=1),
                nn.ReLU(inplace=True),
                nn.Conv2d(width, 12, 1),  # released weights have twelve outputs; six are used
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
        in_order = [source, target] if source_is_earlier else [target, source]
        pair = torch.cat(in_order, 1)
        if self.config.variant == "niantic":
            pair = _normalise(pair)
        else:  # the toolbox's released pose networks were trained on raw pixels
            pair = pair.to(memory_format=torch.channels_last)

        features = self.pose_encoder(pair)[-1]
        vector = 0.01 * self.pose_head(features).float().mean((2, 3))[:, :6]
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
        everything = Group("all", list(self.parameters()), plan.lr_drops)
        return [Stage([everything], functools.partial(photometric_loss, self, plan))]

    @classmethod
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
        return architecture_of(tensors, source), trunk_of(tensors)

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        state = self.encoder.state_dict()
        counters = {name: state[name] for name in state if name.endswith("num_batches_tracked")}
        complete = counters | dict(tensors)  # older files have no counters
        load_strictly(self.encoder, complete, source)
        if self.config.supervision == "stereo":
            return

        # The pose encoder sees two frames. The toolbox leaves its first layer random.
        if self.config.variant == "niantic":
            stem = tensors["conv1.weight"].repeat(1, 2, 1, 1) / 2
        else:
            stem = self.pose_encoder.conv1.weight.detach()
        load_strictly(self.pose_encoder, complete | {"conv1.weight": stem}, source)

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
        if niantic:
            facts |= {"variant": "niantic", "camera": NIANTIC_CAMERA}
        return ours, facts


def _normalise(image: Tensor) -> Tensor:
    # Released weights depend on one mean and deviation for all channels.
    return ((image - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)


MODEL = Monodepth2
