"""What SDFA-Net and TiO-Depth share: Swin, and a decoder with a raw and a distilled branch."""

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
from .disparities import SYNTHESIS_WEIGHTS, DisparityConfig, DisparityModel
from .swin import ARCHITECTURES, SwinEncoder, convert_swin

__all__ = ["SYNTHESIS_WEIGHTS", "VolumeConfig", "VolumeModel"]

_LAYER_NAMES: dict[str, str | None] = {
    r"\.conv\.conv\.": ".conv.",
    r"\.bn\.": ".norm.",
    r"(_offset\.3|_head)\.conv\.": r"\1.",
}


@dataclass(frozen=True)
class VolumeConfig(DisparityConfig):
    architecture: str = "swin_t"
    height: int = 384
    width: int = 1280
    drop_path: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.architecture not in ARCHITECTURES:
            raise UserError(f"this method's encoder must be one of {', '.join(ARCHITECTURES)}")
        if min(self.height, self.width) <= 16:
            raise UserError("height and width must be above 16")
        if self.drop_path >= 1:
            raise UserError("drop_path must be below 1")


class VolumeModel(DisparityModel):
    config_class = VolumeConfig
    default_backbone = "swin_t"

    config: VolumeConfig
    trained: Tensor

    authors_names: ClassVar[Mapping[str, str | None]]  # from the toolbox's `1._convs.` on
    authors_mark: ClassVar[str]  # a tensor that only this method's checkpoints have

    def __init__(
        self, config: VolumeConfig, mean: Sequence[float], widths: Sequence[int], style: str
    ) -> None:
        super().__init__(config, mean)
        self.widths = (32, 32, 16, 16) if config.architecture == "tiny" else widths

        encoder = SwinEncoder(config.architecture, config.drop_path)
        self.encoder = encoder
        self.decoder = FusionDecoder(encoder.channels, self.widths, config.levels, style)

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
