"""Monodepth2 (Godard, Mac Aodha, Firman and Brostow, ICCV 2019): from video, pairs, or both."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones
from common.errors import UserError
from common.nn.convolution import Conv
from common.nn.resnet import ARCHITECTURES, architecture_of
from common.weights import rename

from ..camera import NIANTIC_CAMERA, Camera
from ..decoders import SkipDecoder
from ..encoders import LibraryEncoder
from ..geometry import Warp, rigid_motion, sideways_motion
from ..ground import distance_to_ground
from ..loss import (
    ColourError,
    differentiated,
    edge_smoothness,
    mask_statistics,
    weighted,
    with_noise,
)
from ..model import DepthConfig, DepthModel, Needs
from ..resnet import TOOLBOX_RESNET, ResNetEncoder, load_with_counters, trunk_of
from ..stages import Batch, Group, Plan, Stage, Terms, show
from ..transforms import in_passes, stacked

SCALES = 4
# The views that each part of a supervision, such as mono+stereo, warps.
SOURCES = {"mono": ("previous", "next"), "stereo": ("other",), "depth": (), "auto": ()}
_FOCAL_LR_FACTOR = 10  # at the network's learning rate, it would take thousands of steps to move

NO_POSE = "none"  # the `pose_architecture` of weights that came without their pose network


def decoder_names(theirs: str, entries: str, exits: str) -> dict[str, str | None]:
    """Return the rules that rename the ten blocks of a `SkipDecoder`, numbered as they run."""
    return {
        rf"^{theirs}\.{k}\.conv\.": f"{exits if k % 2 else entries}.{4 - k // 2}."
        for k in range(10)
    }


# The encoder and the pose network, in the toolbox's layout and in Niantic's
TRUNK_NAMES: dict[str, str | None] = {
    r"encoder\.fc\.": None,
    r"^(0\.|encoder/encoder\.)": "encoder.",
    r"^(2\.|pose_encoder/encoder\.)": "pose_encoder.",
    **TOOLBOX_RESNET,
    **{rf"^(3\.|pose/)net\.{k}\.": f"pose_head.{2 * k}." for k in range(4)},
}
DECODER_NAMES: dict[str, str | None] = {
    r"^(1\._convs|depth/decoder)\.": "decoder.",
    **decoder_names("decoder", "decoder.entries", "decoder.exits"),
    r"^decoder\.1(\d)\.conv\.": r"decoder.heads.\1.",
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
    learn_focal: bool = False
    camera_height: float = 0.0
    network: dict[str, Any] | None = None  # describes a network of timm or transformers
    pose_architecture: str | None = None  # of the pose encoder, if a checkpoint has decided it

    ENCODERS: ClassVar[Collection[str]] = ARCHITECTURES
    SUPERVISIONS: ClassVar[Collection[str]] = SOURCES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.network is None and self.architecture not in self.ENCODERS:
            raise UserError(f"this method's encoder must be one of {', '.join(self.ENCODERS)}")
        if min(self.height, self.width) <= 32:
            raise UserError("height and width must be above 32")
        if not self.parts <= SOURCES.keys():
            raise UserError("supervision must be mono, stereo or depth, or several joined by +")
        if not self.parts.issubset(self.SUPERVISIONS):
            known = " or ".join(self.SUPERVISIONS)
            raise UserError(f"this method's supervision is {known}, and not {self.supervision}")
        if self.learn_focal and self.parts != {"mono"}:
            raise UserError("--learn_focal is for training on video alone: --supervision mono")
        if self.min_depth <= 0 or not 0 <= self.far < self.near:
            raise UserError("min_depth must be above 0 and below max_depth")

    @property
    def parts(self) -> set[str]:
        return set(self.supervision.split("+"))

    @property
    def near(self) -> float:
        """The greatest inverse depth."""
        return 1 / self.min_depth

    @property
    def far(self) -> float:
        """The least. A `max_depth` of 0 sets no limit."""
        return 1 / self.max_depth if self.max_depth else 0.0


@dataclass(frozen=True)
class RelativeConfig(Monodepth2Config):
    """Of a method that the toolbox builds on its Monodepth2."""

    variant: str = "toolbox"


def photometric_loss(
    method: Monodepth2, plan: Plan, model: nn.Module, batch: Batch, epoch: int
) -> Terms:
    """Rebuild the image from its other views by its depth, and meet any measured depth.

    `model` is `method` as prepared for the hardware. Only it may run the network.
    """
    neighbours = {name: batch[f"{name}_aug"] for name in method.needs().sources if name != "other"}
    outputs = model(batch["image_aug"], stage="depth", **neighbours)

    terms = photometric_terms(method, plan, outputs, batch) if method.needs().sources else {}
    if "measured" in batch:
        terms["measured"] = measured_loss(method, outputs["sigmoids"], batch)
    if method.learns_focal:
        terms["range"] = range_loss(outputs["sigmoids"])
    terms |= method.further_terms(outputs, batch)
    return weighted({name: term for name, term in terms.items() if name != "loss"}, plan.weights)


def range_loss(sigmoids: list[Tensor]) -> Tensor:
    """Keep each image's mean away from the sigmoid's ends. Video leaves the scale free anyway.

    While the focal length is wrong, a turn explains frames better than parallax does. Depth would
    then run to its limit, and never come back.
    """
    means = torch.stack([sigmoid.mean((1, 2, 3)) for sigmoid in sigmoids]).clamp(min=1e-9).log()
    return (means - means.detach().clamp(math.log(0.1), math.log(0.6))).square().mean()


def measured_loss(method: Monodepth2, sigmoids: list[Tensor], batch: Batch) -> Tensor:
    """The mean error of log depth where it was measured, over images and scales."""
    measured = batch["measured"]
    known = measured > 0
    wanted = (measured / method.depth_scale).clamp(min=1e-6).log()

    errors = []
    for sigmoid in sigmoids:
        depth = method.to_depth(F.interpolate(sigmoid, measured.shape[-2:], mode="bilinear"))
        error = (depth.log() - wanted).abs() * known
        errors.append(error.sum((1, 2, 3)) / known.sum((1, 2, 3)).clamp(min=1))
        if len(errors) == 1:
            show(batch, "depth", depth=depth)
    return torch.stack(errors).mean()


def photometric_terms(
    method: Monodepth2, plan: Plan, outputs: dict[str, Any], batch: Batch
) -> Terms:
    """Return the weighted loss of the network's `sigmoids` and `motions`."""
    niantic = method.config.variant == "niantic"
    target = batch["image"]

    # The warps of the source views. The step to a pair's other camera is known.
    motions = dict(outputs["motions"])
    if "other" in method.needs().sources:
        motions["other"] = sideways_motion(batch["baseline"] / method.depth_scale)
    epsilon = 1e-7 if niantic else 1e-8
    intrinsics = batch["intrinsics"]
    if "zoom" in outputs:  # the learned factor on the focal lengths
        is_focal = F.pad(torch.eye(2, device=target.device), (0, 1, 0, 1))
        intrinsics = intrinsics * outputs["zoom"] ** is_focal
    warps = []
    for names in in_passes(list(motions), target):
        sources = stacked([batch[name] for name in names])
        motion = stacked([motions[name] for name in names])
        warps.append(Warp(sources, stacked([intrinsics] * len(names)), motion, epsilon))

    error_of = ColourError(target)
    unwarped = [error_of(warp.source) for warp in warps if plan.automask]

    terms: Terms = {}
    if "zoom" in outputs:
        terms["focal"] = intrinsics[:, 0, 0].detach().mean() / target.shape[-1]
    photometric = []
    smoothness = []
    for scale, sigmoid in enumerate(outputs["sigmoids"]):
        # Every scale's depth rebuilds the image at full size.
        enlarged = sigmoid
        if sigmoid.shape[-2:] != target.shape[-2:]:
            enlarged = F.interpolate(sigmoid, target.shape[-2:], mode="bilinear")
        depth = method.to_depth(enlarged)
        error, rebuilt = plan.fused(_rebuild)(warps, depth, error_of, plan.min_reprojection)

        # Pixels that match best without any warp are static, or move with the camera.
        if plan.automask:
            noisy = [with_noise(plain, plan.tie_noise) for plain in unwarped]
            still = _over_sources(noisy, len(target), plan.min_reprojection)
            kept = error < still
            error = torch.where(kept, error, still if niantic else 0.0)
            if scale == 0:
                terms |= mask_statistics("photometric", error, kept)
                show(batch, "mask", mask=kept)

        if "usable" in batch:
            error = error * batch["usable"]

        if scale == 0:
            difference = (rebuilt[:1] - target[:1]).mean(1, keepdim=True)
            show(batch, "depth", depth=depth)
            show(batch, "rgb", rebuilt=rebuilt)
            show(batch, "signed", difference=difference)
            show(batch, "error", error=error)

        # A scale's warps keep more for the backward pass than the decoder does,
        # so that part of the pass is done at once.
        geometry = [tensor for warp in warps for tensor in (warp.rays, warp.origin)]
        photometric.append(differentiated(error.mean(), [depth, *geometry]))

        image = target if enlarged is sigmoid else batch[f"image_{scale}"]
        smoothness.append(plan.fused(edge_smoothness)(sigmoid, image, not niantic))

    # Niantic averages the scales, and the toolbox adds them.
    weight = 1 / len(photometric) if niantic else 1
    for name, by_scale in {"photometric": photometric, "smoothness": smoothness}.items():
        parts = [method.scale_weight(name, scale) * term for scale, term in enumerate(by_scale)]
        terms[name] = weight * torch.stack(parts).sum()

    batch["by_scale"] = {
        "photometric": torch.stack(photometric).detach(),
        "smoothness": torch.stack(smoothness).detach(),
    }
    return weighted(terms, plan.weights)


def _rebuild(
    warps: list[Warp], depth: Tensor, error_of: ColourError, takes_minimum: bool
) -> tuple[Tensor, Tensor]:
    """Depth [B, 1, H, W] -> its error over all sources, and the last source as warped."""
    count = len(depth)
    rebuilt = [warp(stacked([depth] * (len(warp.source) // count))) for warp in warps]
    error = _over_sources([error_of(images) for images in rebuilt], count, takes_minimum)
    return error, rebuilt[-1][-count:].detach()


def _over_sources(stacks: list[Tensor], count: int, takes_minimum: bool) -> Tensor:
    """Join the sources' errors [count, 1, H, W]. The minimum skips a view that hides the pixel."""
    errors = [error for stack in stacks for error in stack.split(count)]
    if takes_minimum:
        return functools.reduce(torch.minimum, errors)
    return torch.stack(errors).mean(0)


class Monodepth2(DepthModel):
    config: Monodepth2Config
    decoder: nn.Module
    pose_encoder: nn.Module
    pose_head: nn.Module

    model_type = "monodepth2"
    config_class: ClassVar[type[Monodepth2Config]] = Monodepth2Config
    paper = "Monodepth2"
    default_backbone = "resnet18"
    plan_settings = frozenset({"automask", "min_reprojection", "tie_noise", "mask"})
    loss_weights: ClassVar = {
        "photometric": 1.0,
        "smoothness": 0.001,
        "measured": 1.0,
        "range": 0.1,
    }
    can_learn_focal = True

    takes_any_backbone: ClassVar[bool] = True  # of timm or transformers
    authors_names: ClassVar[Mapping[str, str | None]] = TRUNK_NAMES | DECODER_NAMES
    # Tensors that, together, only this method's checkpoints have in the toolbox's layout
    authors_marks: ClassVar[tuple[str, ...]] = "0.layers0.0.weight", "1._convs.10.conv.weight"

    def __init__(self, config: Monodepth2Config) -> None:
        super().__init__()
        self.config = config
        self.build_depth_network()
        if config.learn_focal:
            self.log_zoom = nn.Parameter(torch.zeros(1))

        if self.has_motion:
            self.build_pose_network()

    def build_depth_network(self) -> None:
        self.decoder = SkipDecoder(self.build_encoder(), self.widths, SCALES)

    def build_encoder(self) -> list[int]:
        """Set `encoder`, and return the channels of its maps."""
        config = self.config
        encoder = (
            LibraryEncoder(config.network) if config.network else ResNetEncoder(config.architecture)
        )
        self.encoder = encoder
        return encoder.channels

    def build_pose_network(self) -> None:
        encoder = ResNetEncoder(self.pose_architecture, frames=2)
        width = 32 if self.is_tiny else 256
        self.pose_encoder = encoder
        self.pose_head = nn.Sequential(
            Conv(encoder.channels[-1], width, 1),
            nn.ReLU(inplace=True),
            Conv(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            Conv(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 12, 1),  # released weights have twelve outputs; six are used
        )
        self.awaits_pose_backbone = self.config.network is None and not self.is_tiny

    @property
    def is_tiny(self) -> bool:
        return self.config.architecture == "tiny"

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the decoder's levels, from the finest."""
        return (8, 16, 16, 32, 64) if self.is_tiny else (16, 32, 64, 128, 256)

    @property
    def pose_architecture(self) -> str:
        """Monodepth2's follows its depth encoder, and its relatives keep to ResNet-18."""
        config = self.config
        if config.pose_architecture:
            return config.pose_architecture
        follows = config.network is None and not isinstance(config, RelativeConfig)
        return config.architecture if follows or self.is_tiny else "resnet18"

    @property
    def has_twin_encoders(self) -> bool:
        return self.encoder.state_dict().keys() == self.pose_encoder.state_dict().keys()

    @property
    def has_motion(self) -> bool:
        return "mono" in self.config.parts and self.config.pose_architecture != NO_POSE

    @property
    def learns_focal(self) -> bool:
        return self.config.learn_focal

    @property
    def camera(self) -> Camera:
        camera = self.config.camera
        zoom = math.exp(self.log_zoom.item()) if self.learns_focal else 1.0
        return dataclasses.replace(camera, fx=zoom * camera.fx, fy=zoom * camera.fy)

    @property
    def unit(self) -> str:
        return "metres" if self.learns_metres or self.config.camera_height else "relative"

    @property
    def depth_scale(self) -> float:
        """Metres in one unit of the network, whose stereo baseline is 0.1 units: 5.4 on KITTI."""
        return (self.config.camera.baseline or 0.1) / 0.1 if self.learns_metres else 1.0

    def needs(self) -> Needs:
        return self.needs_for(pyramid=SCALES - 1)

    def needs_for(self, pyramid: int) -> Needs:
        parts = self.config.parts
        return Needs(
            tuple(view for part, views in SOURCES.items() if part in parts for view in views),
            pyramid=pyramid,
            chained_pyramid=self.config.variant == "niantic",
            crop_multiple=self.config.SIDE_MULTIPLE,
            smallest_side=33,
            measured="depth" in parts,
        )

    def sigmoids(self, image: Tensor, scales: int = SCALES) -> list[Tensor]:
        """[B, 3, H, W] -> [B, 1, H / 2^s, W / 2^s] for each scale s."""
        sigmoids: list[Tensor] = self.decoder(self.encode(image), image.shape[-2:], scales)
        return sigmoids

    def encode(self, image: Tensor) -> list[Tensor]:
        features: list[Tensor] = self.encoder(image if self.config.network else normalise(image))
        return features

    def depth_pass(self, image: Tensor) -> dict[str, Any]:
        """Return the `sigmoids`, and whatever else `further_terms` reads."""
        return {"sigmoids": self.sigmoids(image)}

    def further_terms(self, outputs: dict[str, Any], batch: Batch) -> Terms:
        return {}

    def scale_weight(self, term: str, scale: int) -> float:
        """Return the factor on one sigmoid's `photometric` or `smoothness` term."""
        return 0.5**scale if term == "smoothness" else 1.0

    def to_depth(self, sigmoid: Tensor) -> Tensor:
        far, near = self.config.far, self.config.near
        return (far + (near - far) * sigmoid).reciprocal()

    def depth(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        depth = self.to_depth(self.sigmoids(image, 1)[0])
        return self._metres_per_unit(depth) * depth

    def travel(self, target: Tensor, source: Tensor, source_is_earlier: bool) -> Tensor:
        scale: Tensor | float = self.depth_scale
        if self.config.camera_height:
            scale = self._metres_per_unit(self.to_depth(self.sigmoids(target, 1)[0]))
            scale = torch.as_tensor(scale).view(-1, 1, 1)
        turn, step = self.motion(target, source, source_is_earlier).split([3, 1], 2)
        return torch.cat([turn, scale * step], 2)

    def _metres_per_unit(self, depth: Tensor) -> Tensor | float:
        """For depth [B, 1, H, W] in the network's unit: one number, or each image's own."""
        if self.learns_metres or not self.config.camera_height:
            return self.depth_scale
        intrinsics = self.camera.matrix(*depth.shape[2:])
        heights = [distance_to_ground(one[0], intrinsics) for one in depth]
        return self.config.camera_height / torch.stack(heights).view(-1, 1, 1, 1)

    def motion(self, target: Tensor, source: Tensor, source_is_earlier: bool) -> Tensor:
        in_order = [source, target] if source_is_earlier else [target, source]
        pair = torch.cat(in_order, 1)
        if self.config.variant == "niantic":
            pair = normalise(pair)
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
        outputs = self.depth_pass(image) | {"motions": motions}
        return outputs | ({"zoom": self.log_zoom.exp()} if self.learns_focal else {})

    def stages(self, plan: Plan) -> list[Stage]:
        return [Stage(self.groups(plan), functools.partial(photometric_loss, self, plan))]

    def groups(self, plan: Plan) -> list[Group]:
        network = [tensor for name, tensor in self.named_parameters() if name != "log_zoom"]
        groups = [Group("all", network, plan.lr_drops)]
        if self.learns_focal:
            groups.append(Group("focal", [self.log_zoom], plan.lr_drops, factor=_FOCAL_LR_FACTOR))
        return groups

    @property
    def samples_to_fit(self) -> int:
        return 12 if self.needs().measured else 0

    @torch.no_grad()
    def fit(self, batch: Batch) -> None:
        """Start at the usual measured depth. From far off, the sigmoids overshoot and stick."""
        usual = float(batch["measured"][batch["measured"] > 0].median())
        near, far = self.config.min_depth, self.config.max_depth or math.inf
        span = self.config.near - self.config.far
        wanted = (self.depth_scale / usual - self.config.far) / span
        if not 0 < wanted < 1:
            limits = f"{near * self.depth_scale:g} to {far * self.depth_scale:g} m"
            raise UserError(
                f"the measured depth is usually {usual:.3g} m, but the model spans {limits}: "
                "check --depth_scale, or change --min_depth and --max_depth"
            )
        heads = self.get_submodule("decoder.heads").children()
        for head, sigmoid in zip(heads, self.sigmoids(batch["image"]), strict=False):
            head.get_parameter("bias").add_(math.log(wanted / (1 - wanted)))
            head.get_parameter("bias").sub_(sigmoid.median().logit(1e-6))

    def continued(self, **changes: Any) -> Self:
        model = type(self)(dataclasses.replace(self.config, **changes))
        model.provenance = self.provenance

        # A new pose network starts from the depth encoder, as it would from ImageNet.
        if self.has_motion:
            model.awaits_pose_backbone = False
        elif model.awaits_pose_backbone and model.has_twin_encoders:
            model.load_pose_backbone(self.encoder.state_dict(), "--weights")
        kept = {name: t for name, t in self.state_dict().items() if name in model.state_dict()}
        model.load_state_dict(kept, strict=False)
        return model

    @classmethod
    def from_library(
        cls, source: str, pretrained: bool, settings: Mapping[str, Any]
    ) -> Self | None:
        if not cls.takes_any_backbone or backbones.is_resnet(source):
            return None
        found = backbones.find_backbone(source, pretrained)
        name = found.description["architecture"]
        model = cls(cls.config_class(name, **settings, network=found.description))
        found.fill(model.get_submodule("encoder.backbone.network"))
        model.provenance.facts["backbone"] = found.origin or f"{name} with random weights"
        return model

    @classmethod
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
        return architecture_of(tensors, source), trunk_of(tensors)

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        assert isinstance(self.encoder, ResNetEncoder)
        self.encoder.load_trunk(tensors, source)
        if self.has_motion and self.pose_architecture == self.config.architecture:
            self.load_pose_backbone(tensors, source)

    def load_pose_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        trunk = trunk_of(tensors)
        if architecture_of(trunk, source) != self.pose_architecture:
            raise UserError(f"{source}: the pose network needs a {self.pose_architecture}")

        # The pose encoder sees two frames. The toolbox leaves its first layer random.
        if self.config.variant == "niantic":
            stem = trunk["conv1.weight"].repeat(1, 2, 1, 1) / 2
        else:
            stem = self.pose_encoder.get_parameter("conv1.weight").detach()
        load_with_counters(self.pose_encoder, trunk | {"conv1.weight": stem}, source)
        self.awaits_pose_backbone = False

    @classmethod
    def from_authors(
        cls, tensors: Mapping[str, Tensor], source: str | Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        has_our_network = cls.authors_marks == Monodepth2.authors_marks
        niantic = has_our_network and "encoder/encoder.conv1.weight" in tensors
        if not niantic and not all(mark in tensors for mark in cls.authors_marks):
            return None

        ours = rename(tensors, cls.authors_names)
        facts = cls.implied_by(ours, source) | {"variant": "toolbox"}
        if niantic:
            facts |= {"variant": "niantic", "camera": NIANTIC_CAMERA}

        # Without a pose network, the weights may still have learned from video.
        if "pose_encoder.conv1.weight" in ours:
            facts["pose_architecture"] = architecture_of(part_of(ours, "pose_encoder"), source)
        elif not any(name.startswith("pose_") for name in ours):
            facts["pose_architecture"] = NO_POSE
        return ours, facts

    @classmethod
    def implied_by(cls, tensors: Mapping[str, Tensor], source: str | Path) -> dict[str, Any]:
        """Return the config entries that the depth network's renamed tensors decide."""
        return {"architecture": architecture_of(part_of(tensors, "encoder"), source)}


def part_of(tensors: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    return rename(tensors, {rf"^(?!{module}\.)": None, rf"^{module}\.": ""})


def normalise(image: Tensor) -> Tensor:
    # Released weights depend on one mean and deviation for all channels.
    return ((image - 0.45) / 0.225).contiguous(memory_format=torch.channels_last)


MODEL = Monodepth2
