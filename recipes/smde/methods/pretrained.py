"""A depth model of transformers, such as DPT or Depth Anything, with a fitted scale and shift."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from common.errors import UserError, first_line
from common.hub_models import opening
from common.weights import describe_source

from ..fitting import fit_to_measurements, fit_to_pairs
from ..model import Needs
from ..stages import Batch, Group, Plan
from .monodepth2 import Monodepth2, Monodepth2Config

log = logging.getLogger(__name__)

_KIND = "a depth model of transformers, such as Intel/dpt-large"
# DPT's first fusion layer has no input to add, so checkpoints lack the tensors that would.
_UNUSED = "neck.fusion_stage.layers.0.residual_layer1."


@dataclass(frozen=True)
class PretrainedConfig(Monodepth2Config):
    supervision: str = "auto"  # nothing has been fitted
    freeze_network: bool = False


class PretrainedDepth(Monodepth2):
    """It learns by Monodepth2's losses, at one scale."""

    config: PretrainedConfig
    typical: Tensor

    model_type = "pretrained"
    config_class = PretrainedConfig
    paper = "A pretrained depth model"
    default_backbone = "Intel/dpt-large"

    def build_depth_network(self) -> None:
        assert self.config.network is not None
        settings = transformers.AutoConfig.for_model(**self.config.network["config"])
        kind = transformers.AutoModelForDepthEstimation
        self.encoder = kind.from_config(settings, dtype=torch.float32)
        self.encoder.requires_grad_(not self.config.freeze_network)

        # Inverse depth is exp(log_scale) * (the network's / typical + shift).
        self.log_scale = nn.Parameter(torch.zeros(1))
        self.shift = nn.Parameter(torch.zeros(1))
        self.register_buffer("typical", torch.ones(1))
        for name in ("mean", "std"):
            values = torch.tensor(self.config.network[name]).view(-1, 1, 1)
            self.register_buffer(name, values, persistent=False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self.config.freeze_network)
        return self

    def needs(self) -> Needs:
        return self.needs_for(pyramid=0)

    def relative(self, image: Tensor) -> Tensor:
        """[B, 3, H, W] -> the network's inverse depth [B, 1, H, W], in no unit."""
        assert self.config.network is not None
        pixels = (image - self.get_buffer("mean")) / self.get_buffer("std")
        values = self.encoder(pixel_values=pixels).predicted_depth[:, None].float()
        if not self.config.network["inverse"]:
            values = values.clamp(min=1e-6).reciprocal()
        return F.interpolate(values, image.shape[-2:], mode="bilinear")

    def sigmoids(self, image: Tensor, scales: int = 1) -> list[Tensor]:
        """Return inverse depth, which takes the place of Monodepth2's sigmoids."""
        relative = self.relative(image)
        if self.config.supervision == "auto":  # the sky is at 0, and needs a finite depth
            return [relative.clamp(min=0.01 * relative.mean((2, 3), keepdim=True) + 1e-6)]

        inverse = self.log_scale.exp() * (relative / self.typical + self.shift)
        return [inverse.clamp(max(self.config.far, 1e-6), self.config.near)]

    def to_depth(self, sigmoid: Tensor) -> Tensor:
        return sigmoid.reciprocal()

    def groups(self, plan: Plan) -> list[Group]:
        own = {self.log_scale, self.shift}
        groups = super().groups(plan)
        groups[0].parameters = [p for p in groups[0].parameters if p not in own]
        return [*groups, Group("scale", [self.log_scale, self.shift], plan.lr_drops, factor=10)]

    @property
    def samples_to_fit(self) -> int:
        return 12

    @torch.no_grad()
    def fit(self, batch: Batch) -> None:
        relative = torch.cat([self.relative(image) for image in batch["image"].split(1)])
        self.typical.fill_(relative.mean().clamp(min=1e-6))
        relative = relative / self.typical

        if "measured" in batch:
            scale, shift = fit_to_measurements(relative, batch["measured"])
        elif "other" in batch:
            scale, shift = fit_to_pairs(relative, batch)
        else:  # video alone has no scale
            scale, shift = 1.0, 0.0
        self.log_scale.fill_(math.log(scale * self.depth_scale))
        self.shift.fill_(shift)
        log.info(f"fitted on {len(relative)} samples: scale {scale:.4g}, shift {shift:.3g}")

    @classmethod
    def from_library(cls, source: str, pretrained: bool, settings: Mapping[str, Any]) -> Self:
        description, size = _tiny() if source == "tiny" else _describe(source)
        defaults = {"height": size[0], "width": size[1], "supervision": "mono"}
        entries: dict[str, Any] = {**defaults, **settings, "network": description}
        model = cls(PretrainedConfig(description["config"]["model_type"], **entries))
        _require_usable_size(model, source)

        origin = f"{source} with random weights"
        if pretrained and source != "tiny":
            model.encoder.load_state_dict(_read_tensors(source))
            origin = describe_source(source)
        model.provenance.facts["pretrained model"] = origin
        log.info(f"pretrained model: {origin}")
        return model

    @classmethod
    def from_authors(cls, tensors: Mapping[str, Tensor], source: Any) -> None:
        return None


def _describe(source: str) -> tuple[dict[str, Any], tuple[int, int]]:
    """Return all that builds and feeds the network, and the size that its processor gives it."""
    with opening(source, _KIND) as name:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in transformers.MODEL_FOR_DEPTH_ESTIMATION_MAPPING:
            raise UserError(f"{source} is a {config.model_type}, and not {_KIND}")
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        example = processor(torch.zeros(3, 480, 480, dtype=torch.uint8), return_tensors="pt")

    mean, std = [0.0] * 3, [1.0] * 3
    if getattr(processor, "do_normalize", False):
        mean, std = list(processor.image_mean), list(processor.image_std)
    return _description(config, mean, std), tuple(example.pixel_values.shape[-2:])


def _description(config: Any, mean: list[float], std: list[float]) -> dict[str, Any]:
    stored = json.loads(config.to_json_string(use_diff=False))
    stored.pop("_name_or_path", None)
    in_metres = stored.get("depth_estimation_type") == "metric"
    inverse = not in_metres and config.model_type not in ("glpn", "zoedepth", "chmv2")
    return {"config": stored, "mean": mean, "std": std, "inverse": inverse}


def _tiny() -> tuple[dict[str, Any], tuple[int, int]]:
    """A Depth Anything for tests, and for checking data."""
    layers = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "mlp_ratio": 1}
    backbone = transformers.Dinov2Config(
        **layers, image_size=42, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone,
        reassemble_hidden_size=16,
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
        head_hidden_size=8,
        initializer_range=0.15,  # at the usual 0.02 its output is all but zero
    )
    return _description(config, [0.5] * 3, [0.5] * 3), (42, 42)


def _read_tensors(source: str) -> dict[str, Tensor]:
    with opening(source, _KIND) as name:
        network, report = transformers.AutoModelForDepthEstimation.from_pretrained(
            name, dtype="float32", trust_remote_code=False, output_loading_info=True
        )
    missing = [key for key in report["missing_keys"] if not key.startswith(_UNUSED)]
    if missing:
        raise UserError(
            f"{source} lacks {len(missing)} tensor(s) of a depth model ({min(missing)})"
        )
    return dict(network.state_dict())


def _require_usable_size(model: PretrainedDepth, source: str) -> None:
    """Run a copy without values, which costs no arithmetic."""
    config = model.config
    try:
        with torch.device("meta"), torch.no_grad():
            PretrainedDepth(config).eval().relative(torch.zeros(1, 3, config.height, config.width))
    except (RuntimeError, ValueError) as error:
        if "meta" not in str(error).lower():  # a model that reads values cannot be tried so
            raise UserError(
                f"{source} does not take {config.height}x{config.width} pixels "
                f"({first_line(error)}); leave out --height and --width"
            ) from None


MODEL = PretrainedDepth
