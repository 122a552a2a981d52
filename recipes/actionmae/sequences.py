"""Encoders that read a clip along time: of time series, keypoints' motion and frozen features.

None has batch statistics. N clips, T steps, width W.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.backbones import Backbone
from common.nn.dropout import Dropout

from .config import ActionMaeConfig

_GRID = 3  # cells along a frame's side, as an action also lies in where things are
_CPU_FRAMES = 32


class FrozenFeatures(nn.Module):
    """A pretrained image encoder that is never trained, so that its output can be cached."""

    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = Backbone(description, coarsest=16).requires_grad_(False)
        self.channels = self.backbone.channels[-1] * _GRID**2

    def forward(self, images: Tensor) -> Tensor:
        """[F, 3, H, W] -> [F, channels]."""
        in_parts = images.is_cpu and not torch.compiler.is_exporting()
        parts = images.split(_CPU_FRAMES) if in_parts else [images]
        maps = [F.adaptive_avg_pool2d(self.backbone(part)[-1], _GRID) for part in parts]
        return torch.cat(maps).flatten(1)


class SequenceEncoder(nn.Module):
    """A linear layer on each step, then convolutions along time, which may halve the steps."""

    def __init__(self, config: ActionMaeConfig, inputs: int, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.channels = width = config.width
        self.embedding = nn.Linear(inputs, width)
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 5, stride, 2) for stride in strides)
        self.norms = nn.ModuleList(nn.GroupNorm(1, width) for _ in strides)
        self.dropout = Dropout(config.dropout)

    def forward(self, clips: Tensor) -> Tensor:
        """[N, T, ...] -> [N, fewer steps, W]."""
        features = self.embedding(self.describe(clips)).mT
        for conv, norm in zip(self.convs, self.norms, strict=True):
            features = norm(conv(self.dropout(F.gelu(features))))
        return features.mT

    def describe(self, clips: Tensor) -> Tensor:
        """[N, T, ...] -> [N, T, inputs]."""
        return clips


class MotionEncoder(SequenceEncoder):
    def describe(self, clips: Tensor) -> Tensor:
        """Joints [N, T, J, 3] -> each one's place, its way from its mean place, and its speed."""
        tracked = clips.ne(0).any(3, keepdim=True)
        mean = clips.sum(1, keepdim=True) / tracked.sum(1, keepdim=True).clamp(min=1)
        away = (clips - mean) * tracked
        speed = away.diff(dim=1, prepend=away[:, :1]) * clips.shape[1]
        return torch.cat([clips, 4 * away, speed / 2], 3).flatten(2)


class FeatureEncoder(SequenceEncoder):
    def describe(self, clips: Tensor) -> Tensor:
        """Features [N, T, F] -> what each frame shows, and how it differs from the others."""
        shown = F.layer_norm(clips, clips.shape[2:])
        change = shown - shown.mean(1, keepdim=True)
        return torch.cat([shown / 4, F.layer_norm(change, change.shape[1:], eps=1e-3)], 2)


def sequence_encoder(config: ActionMaeConfig, modality: str, features: int) -> SequenceEncoder:
    """Return a sensor's encoder, which gives `num_frames` steps. `features` is a frozen frame's."""
    sensor = config.sensors[modality]
    if sensor.kind == "series":
        return SequenceEncoder(config, 2 * len(sensor.channels), (2, 2, 1))
    if sensor.kind == "keypoints":
        return MotionEncoder(config, 9 * sensor.joints * sensor.people, (2, 1))
    return FeatureEncoder(config, 2 * features, (1,))
