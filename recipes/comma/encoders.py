"""Encoders: video [B, T, H, W, 3] -> a grid [B, t, h, w, C], and text [N, L] -> [N, L, C]."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from common.text_models import build_text_model

from .s3d import in_unit_range


class FrameNetwork(nn.Module):
    """One stage of a timm image network, run on each frame and averaged over runs of frames."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        import timm

        super().__init__()
        self.settings = settings
        self.network = timm.create_model(settings["architecture"], **self.arguments(settings))
        (self.channels,) = cast(Any, self.network).feature_info.channels()

    @staticmethod
    def arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
        size = {"img_size": settings["fixed_size"]} if settings["fixed_size"] else {}
        return {"features_only": True, "out_indices": (settings["stage"],), **size}

    def forward(self, video: Tensor) -> Tensor:
        (maps,) = self.network(_normalised(video, self.settings))
        if getattr(self.network, "output_fmt", "NCHW") != "NHWC":
            maps = maps.permute(0, 2, 3, 1)
        return _over_runs(maps, video.shape[0], self.settings)


class FrameBackbone(nn.Module):
    """The same for a backbone from transformers, such as DINOv2."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        config = transformers.AutoConfig.for_model(**settings["config"])
        self.network = transformers.AutoBackbone.from_config(config)
        (self.channels,) = self.network.channels

    def forward(self, video: Tensor) -> Tensor:
        (maps,) = self.network(_normalised(video, self.settings)).feature_maps
        return _over_runs(maps.permute(0, 2, 3, 1), video.shape[0], self.settings)


def _normalised(video: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """[B, T, H, W, 3] -> [B * T, 3, H, W]."""
    frames = in_unit_range(video).flatten(0, 1)
    mean, std = frames.new_tensor([settings["mean"], settings["std"]])
    return ((frames - mean) / std).permute(0, 3, 1, 2)


def _over_runs(maps: Tensor, clips: int, settings: Mapping[str, Any]) -> Tensor:
    """[B * T, h, w, C] -> [B, t, h, w, C], the means of runs of frames."""
    runs = maps.unflatten(0, (clips, -1)).split(settings["frames_per_cell"], 1)
    return torch.stack([run.mean(1) for run in runs], 1)


class TinyVideo(nn.Sequential):
    """Two convolutions over the stacked frames, to learn generated shapes. A cell is 8 pixels."""

    channels = 64

    def __init__(self, frames: int) -> None:
        super().__init__(
            *(nn.Conv2d(3 * frames, 16, 4, 4, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(
                nn.Conv2d(16, self.channels, 2, 2, bias=False),
                nn.BatchNorm2d(self.channels),
                nn.ReLU(),
            ),
        )

    def forward(self, video: Tensor) -> Tensor:
        stacked = in_unit_range(video.permute(0, 2, 3, 1, 4).flatten(3))
        maps: Tensor = super().forward(stacked.permute(0, 3, 1, 2))
        return maps.permute(0, 2, 3, 1)[:, None]


class WordVectors(nn.Module):
    """MIL-NCE's: a word2vec table that is never trained, then a layer on each word."""

    channels = 2048
    pools_padding = True  # released weights depend on padding taking part in a sentence's maximum

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, 300).requires_grad_(False)
        self.layer = nn.Linear(300, self.channels)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return F.relu(self.layer(self.table(tokens)))


class TinyText(nn.Module):
    """A learned vector for each word."""

    channels = 64
    pools_padding = False

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, self.channels)
        # At the usual 1, attention starts too sharp to learn.
        nn.init.normal_(self.table.weight, std=0.5)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        vectors: Tensor = self.table(tokens)
        return vectors


class TextModel(nn.Module):
    """The last layer of an encoder from transformers."""

    pools_padding = False

    def __init__(self, settings: Mapping[str, Any], max_words: int) -> None:
        super().__init__()
        self.network = build_text_model(settings, max_words)
        self.channels = self.network.config.hidden_size

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.network(input_ids=tokens, attention_mask=mask).last_hidden_state
        return states
