"""The base of methods in which each pixel chooses between fixed disparities: Swin and SDFA."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from common.errors import UserError
from common.weights import load_strictly, rename

from .decoders import FusionDecoder
from .geometry import synthesise
from .loss import Perceptual
from .model import DepthConfig, DepthModel
from .stages import Batch, Plan, Terms, show
from .swin import ARCHITECTURES, SwinEncoder, convert_swin

SYNTHESIS_WEIGHTS = {"synthesis": 1.0, **dict.fromkeys(Perceptual.TERMS, 0.01), "smooth": 0.0008}

_LAYER_NAMES: dict[str, str | None] = {
    r"\.conv\.conv\.": ".conv.",
    r"\.bn\.": ".norm.",
    r"(_offset\.3|_head)\.conv\.": r"\1.",
}


@dataclass(frozen=True)
class VolumeConfig(DepthConfig):
    architecture: str = "swin_t"
    height: int = 384
    width: int = 1280
    levels: int = 49
    min_disparity: float = 2.0
    max_disparity: float = 300.0
    drop_path: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture not in ARCHITECTURES:
            raise UserError(f"this method's encoder must be one of {', '.join(ARCHITECTURES)}")
        if min(self.height, self.width) <= 16:
            raise UserError("height and width must be above 16")
        if self.levels < 2:
            raise UserError("levels must be at least 2")
        if not 0 < self.min_disparity < self.max_disparity:
            raise UserError("min_disparity must be above 0 and below max_disparity")
        if self.drop_path >= 1:
            raise UserError("drop_path must be below 1")


class VolumeModel(DepthModel):
    config_class = VolumeConfig
    default_backbone = "swin_t"

    config: VolumeConfig
    trained: Tensor
    disparities: Tensor
    mean: Tensor

    authors_names: ClassVar[Mapping[str, str | None]]  # from the toolbox's `1._convs.` on
    authors_mark: ClassVar[str]  # a tensor that only this method's checkpoints have

    def __init__(
        self, config: VolumeConfig, mean: Sequence[float], widths: Sequence[int], style: str
    ) -> None:
        super().__init__()
        self.config = config
        self.widths = (32, 32, 16, 16) if config.architecture == "tiny" else widths

        encoder = SwinEncoder(config.architecture, config.drop_path)
        self.encoder = encoder
        self.decoder = FusionDecoder(encoder.channels, self.widths, config.levels, style)

        steps = torch.linspace(-1, 0, config.levels, dtype=torch.float64)
        disparities = config.max_disparity * (config.max_disparity / config.min_disparity) ** steps
        self.register_buffer("disparities", disparities.float(), persistent=False)
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1), persistent=False)

        # Which outputs training has reached. It is saved, so that an early export does not answer
        # with a random head.
        self.register_buffer("trained", torch.eye(len(self.outputs))[0].clone())

    def trained_outputs(self) -> list[str]:
        return [
            name
            for name, reached in zip(self.outputs, self.trained.tolist(), strict=True)
            if reached
        ]

    def default_output(self) -> str:
        return [name for name in self.trained_outputs() if name != "stereo"][-1]

    def reach(self, output: str) -> None:
        self.trained[self.outputs.index(output)].fill_(1)

    def encode(self, image: Tensor) -> list[Tensor]:
        features: list[Tensor] = self.encoder((image - self.mean) / 0.225)
        return features

    def decode(self, features: list[Tensor], size: Sequence[int], distilled: bool) -> Tensor:
        """One view's features -> logits [B, N, H, W] of the raw or the distilled branch."""
        logits: Tensor = self.decoder([features], size, distilled)[0][0]
        return logits

    def expectation(self, probabilities: Tensor) -> Tensor:
        """[B, N, H, W] -> disparity [B, 1, H, W]."""
        return (probabilities * self.disparities[:, None, None]).sum(1, keepdim=True)

    def disparity_of(self, logits: Tensor) -> Tensor:
        return self.expectation(logits.float().softmax(1))

    def depth(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        return self.focal_baseline / self.disparity_of(self.logits(image, other, output))

    def logits(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        """[B, 3, H, W] -> [B, N, H, W]."""
        raise NotImplementedError

    def synthesis_terms(
        self,
        source: Tensor,
        target: Tensor,
        logits: Tensor,
        rho: Tensor,
        batch: Batch,
        plan: Plan,
        offset: Any = 0,
    ) -> Terms:
        """Rebuild `target` from `source` and its logits. A disparity d moves rho [B] * d pixels."""
        rebuilt = synthesise(source, logits, rho[:, None] * self.disparities)
        error = (rebuilt - target).abs()
        show(batch, "rgb", rebuilt=rebuilt)
        show(batch, "error", error=error[:1].mean(1, keepdim=True))
        perceptual = plan.perceptual(rebuilt - offset, target - offset) if plan.perceptual else {}
        return {"synthesis": error.mean(), **perceptual}

    def show_disparity(self, batch: Batch, output: str, disparity: Tensor, view: Tensor) -> None:
        show(batch, "disparity", **{"disparity": disparity, f"{output}_disparity": disparity})
        show(batch, "depth", depth=self.focal_baseline / disparity[:1].detach())
        show(batch, "rgb", seen=view)

    @classmethod
    def read_backbone(
        cls, tensors: Mapping[str, Tensor], source: str
    ) -> tuple[str, dict[str, Tensor]]:
        return convert_swin(tensors, source)

    def load_backbone(self, tensors: Mapping[str, Tensor], source: str) -> None:
        norms = {
            name: tensor
            for name, tensor in self.encoder.state_dict().items()
            if name.startswith("norms.")
        }
        load_strictly(self.encoder, norms | dict(tensors), source)

    @classmethod
    def from_authors(
        cls, tensors: Mapping[str, Tensor], source: str | Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if cls.authors_mark not in tensors:
            return None

        # The toolbox's module 0 is the encoder, and its module 1 the decoder.
        swin = rename(tensors, {r"^(?!0\.)": None, r"^0\.": ""})
        architecture, encoder = convert_swin(swin, source)
        decoder = rename(tensors, {r"^0\.": None, r"^1\._convs\.": ""})
        ours = rename(decoder, {**cls.authors_names, **_LAYER_NAMES})
        ours |= {f"encoder.{name}": tensor for name, tensor in encoder.items()}

        # The distilled offsets start at zero, and stay there until that stage begins.
        last = ours.get("decoder.levels.0.distilled_offset.3.weight")
        ours["trained"] = torch.ones(len(cls.outputs))
        ours["trained"][-1] = float(last is not None and bool(last.any()))
        return ours, {"architecture": architecture}
