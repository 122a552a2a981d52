"""R-MSFM (Zhou et al., ICCV 2021): a small recurrent decoder refines depth at stride 8."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.nn.convolution import Conv

from ..model import Needs
from ..resnet import ResNetEncoder
from .monodepth2 import TRUNK_NAMES, Monodepth2, RelativeConfig

_FALLING = 1, 0.9, 0.81, 0.729, 0.656, 0.59  # the toolbox's weights of the steps, as it rounds them

_PARTS = {
    "convX31.1": "readers.0.0",
    "convX21.1": "readers.1.0",
    "convX11.1": "readers.2.0",
    "convX11.4": "readers.2.2",
    **{f"convX{3 - level}2": f"echoes.{level}" for level in range(3)},
    **{f"gruc.conv{gate}{k + 1}": f"passes.{k}.{gate}" for gate in "zrq" for k in range(2)},
    "update_block.encoder.convc1.conv.conv": "update.state.0",
    "update_block.encoder.convc2.conv.conv": "update.state.2",
    "update_block.encoder.convf1.1": "update.logit.0",
    "update_block.encoder.convf2.1": "update.logit.2",
    "update_block.encoder.conv.conv.conv": "update.mix.0",
    "update_block.flow_head.covd1.1": "update.change.0",
    "update_block.flow_head.covd2.1": "update.change.2",
    "update_block.mask.1": "mask.0",
    "update_block.mask.3": "mask.2",
}


@dataclass(frozen=True)
class RMsfmConfig(RelativeConfig):
    recurrent_steps: int = 6
    # The toolbox's weights on the steps' losses are `falling`, and the authors' `rising`.
    step_weights: str = "falling"

    SIDE_MULTIPLE = 8
    SUPERVISIONS = "mono", "stereo"
    FREE = frozenset({"step_weights"})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent_steps not in (3, 6):
            raise UserError(f"R-MSFM has 3 or 6 steps, and not {self.recurrent_steps}")
        if self.step_weights not in ("falling", "rising"):
            raise UserError(f"step_weights must be falling or rising, not {self.step_weights}")


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> Conv:
    return Conv(inputs, outputs, kernel, stride, kernel // 2, padding_mode="reflect")


def _leaky() -> nn.Module:
    return nn.LeakyReLU(inplace=True)


def _line(inputs: int, outputs: int, along_rows: bool) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, (1, 3) if along_rows else (3, 1), padding="same")


class GruPass(nn.Module):
    def __init__(self, width: int, along_rows: bool) -> None:
        super().__init__()
        self.z, self.r, self.q = (_line(2 * width, width, along_rows) for _ in range(3))

    def forward(self, state: Tensor, values: Tensor) -> Tensor:
        both = torch.cat([state, values], 1)
        update: Tensor = self.z(both).sigmoid()
        remembered = self.r(both).sigmoid() * state
        proposal: Tensor = self.q(torch.cat([remembered, values], 1)).tanh()
        return state + update * (proposal - state)


class Update(nn.Module):
    """Its widths are multiples of `unit`, which is 32 in the paper."""

    def __init__(self, unit: int) -> None:
        super().__init__()
        self.state = nn.Sequential(
            _conv(4 * unit, 5 * unit), _leaky(), _conv(5 * unit, 4 * unit), _leaky()
        )
        self.logit = nn.Sequential(_conv(1, 2 * unit, 7), _leaky(), _conv(2 * unit, unit), _leaky())
        self.mix = nn.Sequential(_conv(5 * unit, 6 * unit - 1), _leaky())
        self.change = nn.Sequential(_conv(6 * unit, 8 * unit), _leaky(), _conv(8 * unit, 1))

    def forward(self, state: Tensor, logit: Tensor) -> tuple[Tensor, Tensor]:
        """The state and the logit [B, 1, h, w] -> the next logit, and the map that it came from."""
        mixed = self.mix(torch.cat([self.state(state), self.logit(logit)], 1))
        mixed = torch.cat([mixed, logit.to(mixed.dtype)], 1)
        mixed = mixed.contiguous(memory_format=torch.channels_last)
        return logit + self.change(mixed).float(), mixed


def enlarge(sigmoid: Tensor, mask: Tensor) -> Tensor:
    """[B, 1, h, w] -> [B, 1, 8 h, 8 w]: a mean of 3x3 neighbours, by logits [B, 9 * 64, h, w].

    Released weights depend on neighbours outside the map counting as 0.
    """
    weights = (0.25 * mask.float()).unflatten(1, (9, 64)).softmax(1)
    neighbours = F.unfold(sigmoid, 3, padding=1).unflatten(2, sigmoid.shape[2:])
    return F.pixel_shuffle((weights * neighbours[:, :, None]).sum(1), 8)


class RecurrentDecoder(nn.Module):
    def __init__(self, channels: Sequence[int], unit: int, steps: int) -> None:
        super().__init__()
        width = 4 * unit
        self.steps = steps

        # From the coarsest map to the finest, each is brought to stride 8.
        finest = _conv(channels[0], 3 * unit, stride=2), _leaky(), _conv(3 * unit, width, stride=2)
        readers = [_conv(channels[2], width)], [_conv(channels[1], width, stride=2)], finest
        self.readers = nn.ModuleList(nn.Sequential(*layers, nn.Tanh()) for layers in readers)

        # With six steps, every second one reads the state itself.
        self.echoes = nn.ModuleList(
            nn.Sequential(
                _line(width, width, True), nn.Tanh(), _line(width, width, False), nn.Tanh()
            )
            for _ in range(steps - 3)
        )
        self.passes = nn.ModuleList(GruPass(width, along_rows) for along_rows in (True, False))
        self.update = Update(unit)
        hidden = 324 * unit // 32
        self.mask = nn.Sequential(_conv(6 * unit, hidden), _leaky(), Conv(hidden, 9 * 64, 1))

    def forward(self, features: list[Tensor], size: Sequence[int], scales: int) -> list[Tensor]:
        """The encoder's maps -> sigmoids [B, 1, H, W] of the last `scales` steps, last first."""
        state = self.readers[0](features[2])
        logit = torch.zeros_like(state[:, :1], dtype=torch.float32)

        sigmoids: list[Tensor] = []
        for step in range(self.steps):
            level, is_echo = divmod(step, self.steps // 3)
            if step > 0:
                if is_echo:
                    values = self.echoes[level](state)
                else:
                    values = self.readers[level](features[2 - level])
                for gru in self.passes:
                    state = gru(state, values)

            logit, mixed = self.update(state, logit)
            if step >= self.steps - scales:
                sigmoids.insert(0, enlarge(logit.sigmoid(), self.mask(mixed)))
        return sigmoids


class RMsfm(Monodepth2):
    config: RMsfmConfig

    model_type = "r_msfm"
    config_class = RMsfmConfig
    paper = "R-MSFM"
    takes_any_backbone = False
    authors_names: ClassVar = TRUNK_NAMES | {
        rf"^1\.{theirs}\.": f"decoder.{ours}." for theirs, ours in _PARTS.items()
    }
    authors_marks = ("1.gruc.convz1.weight",)

    def build_depth_network(self) -> None:
        encoder = ResNetEncoder(self.config.architecture, stages=2)
        self.encoder = encoder
        unit = 6 if self.is_tiny else 32
        self.decoder = RecurrentDecoder(encoder.channels, unit, self.config.recurrent_steps)

    def needs(self) -> Needs:
        return self.needs_for(pyramid=0)

    def depth_pass(self, image: Tensor) -> dict[str, Any]:
        return {"sigmoids": self.sigmoids(image, self.config.recurrent_steps)}

    def scale_weight(self, term: str, scale: int) -> float:
        """Scale 0 is the last step."""
        if self.config.step_weights == "rising":
            return 0.9**scale
        return _FALLING[self.config.recurrent_steps - 1 - scale]

    @classmethod
    def implied_by(cls, tensors: Mapping[str, Tensor], source: str | Path) -> dict[str, Any]:
        return {
            "architecture": "resnet50"
            if "encoder.layer1.0.conv3.weight" in tensors
            else "resnet18",
            "recurrent_steps": 6 if "decoder.echoes.0.0.weight" in tensors else 3,
        }


MODEL = RMsfm
