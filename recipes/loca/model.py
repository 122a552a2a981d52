"""The LOCA network: image features, exemplar prototypes, matching, and heads that regress a density map."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import roi_align

from common.errors import UserError
from common.images import IMAGENET_MEAN, IMAGENET_STD, as_image
from common.nn.attention import Attention
from common.nn.convolution import Conv, convolve
from common.nn.dropout import Dropout
from common.nn.resnet import ARCHITECTURES, FrozenNormResNet
from common.pretrained import Pretrained

from . import transforms

MOST_EXEMPLARS = (
    1000  # of one image: each takes a convolution, and attention grows with their square
)


@dataclass(frozen=True)
class LocaConfig:
    """The paper's model by default. object_counting.py explains each entry."""

    architecture: str = "resnet50"
    image_size: int = 512
    reduction: int = 8
    width: int = 256
    heads: int = 8
    encoder_layers: int = 3
    adaptation_steps: int = 3
    kernel: int = 3
    pre_norm: bool = True
    zero_shot: bool = False
    num_exemplars: int = 3
    dropout: float = 0.1

    def __post_init__(self) -> None:
        rules = {
            f"architecture must be one of {', '.join(ARCHITECTURES)}": self.architecture
            in ARCHITECTURES,
            "reduction must be 8 or 16": self.reduction in (8, 16),
            "image_size must be a multiple of reduction": _divides(self.reduction, self.image_size),
            "width must be a multiple of 4 and of heads": _divides(4, self.width)
            and _divides(self.heads, self.width),
            "width must be at least reduction": self.width >= self.reduction,
            "kernel must be odd": self.kernel % 2 == 1,
            "num_exemplars must be at least 1; for none, use zero_shot": self.num_exemplars >= 1,
            "dropout must be below 1": 0 <= self.dropout < 1,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UserError(broken[0])


def require_few_exemplars(count: int, where: str) -> None:
    if count > MOST_EXEMPLARS:
        raise UserError(
            f"{where}: {count:,} exemplar boxes are past the limit of {MOST_EXEMPLARS}; a few are enough"
        )


def _divides(part: int, whole: int) -> bool:
    return 0 < part <= whole and whole % part == 0


class Exemplars(NamedTuple):
    """Tokens of K exemplars, kernel x kernel each. A batch of 1 serves any number of images."""

    shape: Tensor  # [B, K * kernel², C]
    appearance: Tensor  # [B, K * kernel², C]


class Loca(Pretrained):
    model_type = "loca"
    config_class = LocaConfig
    config: LocaConfig

    def __init__(self, config: LocaConfig) -> None:
        super().__init__()
        self.config, width, tokens = config, config.width, config.kernel**2
        self.backbone = FrozenNormResNet(config.architecture)
        self.projection = Projection(self.backbone.channels[1:], width)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.encoder_norm = nn.LayerNorm(width) if config.encoder_layers else nn.Identity()
        if config.zero_shot:
            self.objectness = nn.Parameter(torch.randn(config.num_exemplars, tokens, width))
        else:
            self.shape = nn.Sequential(
                nn.Linear(2, 64),
                nn.ReLU(),
                nn.Linear(64, width),
                nn.ReLU(),
                nn.Linear(width, tokens * width),
            )
        self.adaptation = nn.ModuleList(
            AdaptationStep(config) for _ in range(config.adaptation_steps)
        )
        self.prototype_norm = nn.LayerNorm(width) if config.adaptation_steps else nn.Identity()
        self.aux_heads = nn.ModuleList(
            DensityHead(config) for _ in range(config.adaptation_steps - 1)
        )
        self.head = DensityHead(config)

    def forward(
        self,
        images: Tensor,
        boxes: Tensor | None = None,
        box_mask: Tensor | None = None,
        sources: Tensor | None = None,
        references: Tensor | None = None,
        exemplars: Exemplars | None = None,
        auxiliary: bool = False,
    ) -> Tensor:
        """Return density maps [B, 1, H, W], whose sums are the counts.

        images: [B, 3, H, W], normalised.
        boxes: [B, K, 4] as x1, y1, x2, y2 in pixels; not needed for zero-shot, or with `exemplars`.
        box_mask: [B, K], false where an image with fewer boxes repeats its first one.
        sources: [B], the picture that each image's boxes are drawn on, counting through `images` and then
            `references` [R, 3, H, W]. By default it is the image itself.
        exemplars: from `describe`, in place of boxes, when many images share them.
        auxiliary: return [B, steps, H, W] instead: the main map, then those after steps 1, 2, ...
        """
        features = self.encode(images if references is None else torch.cat([images, references]))
        if self.config.zero_shot:
            queries, appearance = self.objectness.flatten(0, 1).repeat(len(images), 1, 1), None
        else:
            if exemplars is None:
                if boxes is None:
                    raise ValueError("a few-shot model needs `boxes` or `exemplars`")
                exemplars = self._tokens(features, boxes, sources)
            queries, appearance = (tokens.expand(len(images), -1, -1) for tokens in exemplars)
        features = features[: len(images)]
        prototypes = self._adapt(queries, appearance, box_mask, features)

        planes = features.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
        pairs = [
            (self.head, prototypes[-1]),
            *(zip(self.aux_heads, prototypes, strict=False) if auxiliary else []),
        ]
        return torch.cat([head(self._match(planes, tokens)) for head, tokens in pairs], 1)

    @torch.no_grad()
    def count(
        self, picture: str | Path | Image.Image, boxes: ArrayLike = ()
    ) -> tuple[float, Tensor]:
        """Return the count and the density [S, S] of one picture, from boxes [K, 4] in its own pixels."""
        corners = np.reshape(np.asarray(boxes, float), (-1, 4))
        if bool(len(corners)) == self.config.zero_shot:
            raise UserError(
                f"this model {'is zero-shot and takes no' if len(corners) else 'needs example'} boxes"
            )
        require_few_exemplars(len(corners), "boxes")
        image, scaled = transforms.resize(as_image(picture), corners, self.config.image_size)
        device = self.head.output.weight.device
        density = self(transforms.normalise(image)[None].to(device), scaled[None].to(device))[0, 0]
        return float(density.sum()), density

    def encode(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, C, H / reduction, W / reduction]."""
        rows, columns = (side // self.config.reduction for side in images.shape[-2:])
        tokens = self.projection(self.backbone(images)[1:], (rows, columns)).flatten(2).mT
        positions = position_encoding(self.config.width, rows, columns, images.device)
        for layer in self.encoder:
            tokens = layer(tokens, positions)
        features: Tensor = self.encoder_norm(tokens).mT.unflatten(2, (rows, columns))
        return features

    def describe(self, image: Tensor, boxes: Tensor) -> Exemplars:
        """Return the tokens of boxes [K, 4] on one image [3, H, W], for counting in other images."""
        return self._tokens(self.encode(image[None]), boxes[None], None)

    def _tokens(self, features: Tensor, boxes: Tensor, sources: Tensor | None) -> Exemplars:
        batch, count = boxes.shape[:2]
        sources = torch.arange(batch, device=boxes.device) if sources is None else sources
        regions = torch.cat([sources.repeat_interleave(count)[:, None], boxes.flatten(0, 1)], 1)
        with torch.autocast(
            boxes.device.type, enabled=False
        ):  # bf16 cannot tell 300 pixels from 301
            # Released weights depend on sizes in raw pixels.
            shape = self.shape(boxes[..., 2:] - boxes[..., :2])
            pooled = roi_align(
                features.float(),
                regions,
                self.config.kernel,
                1 / self.config.reduction,
                aligned=True,
            )
        size = (batch, -1, self.config.width)
        return Exemplars(shape.view(size), pooled.permute(0, 2, 3, 1).reshape(size))

    def _adapt(
        self, queries: Tensor, appearance: Tensor | None, mask: Tensor | None, features: Tensor
    ) -> list[Tensor]:
        """Return the prototypes [B, K * kernel², C] after each adaptation step."""
        if not self.adaptation:
            return [queries if appearance is None else queries + appearance]
        width, kernel = self.config.width, self.config.kernel
        grid = position_encoding(width, kernel, kernel, queries.device).repeat(
            queries.shape[1] // kernel**2, 1
        )
        mask = None if mask is None else mask.repeat_interleave(kernel**2, 1)
        image = features.flatten(2).mT
        keys = image + position_encoding(
            width, features.shape[2], features.shape[3], queries.device
        )
        prototypes = []
        for step in self.adaptation:
            queries = step(queries, grid, appearance, mask, keys, image)
            prototypes.append(self.prototype_norm(queries))
        return prototypes

    def _match(self, planes: Tensor, prototypes: Tensor) -> Tensor:
        """Return each channel's best response [B, C, h, w] among the exemplars, from planes [1, B * C, h, w]."""
        batch, kernel = len(prototypes), self.config.kernel
        kernels = prototypes.unflatten(1, (-1, kernel, kernel)).permute(1, 0, 4, 2, 3).flatten(1, 2)
        responses = (
            F.conv2d(planes, k[:, None], padding=kernel // 2, groups=len(k)) for k in kernels
        )
        best = functools.reduce(torch.maximum, responses)
        return best[0].unflatten(0, (batch, -1)).contiguous(memory_format=torch.channels_last)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "size": [self.config.image_size] * 2,
            "resize": "stretch, bilinear, corners not aligned, no antialiasing",
            "scale": 1 / 255,
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
            "boxes": "x1, y1, x2, y2 in pixels of the resized image",
        }

    def card(self) -> str:
        kind, boxes = (
            ("zero-shot", "") if self.config.zero_shot else ("few-shot", " --boxes X1,Y1,X2,Y2")
        )
        return (
            f"# LOCA object counter ({kind}, {self.config.architecture})\n\n"
            "The model of arXiv 2211.08217. It predicts a density map whose sum is the count.\n\n"
            f"```\npython recipes/object_counting.py --mode predict --weights THIS_FOLDER --input IMAGE{boxes}\n```\n\n"
            "In Python, `recipes.loca.model.Loca.from_pretrained` opens this folder. The terms of the backbone and "
            "data that it was trained from apply.\n"
        )


@functools.lru_cache(maxsize=16)
def position_encoding(channels: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """Return fixed sines and cosines [rows * columns, channels]: half for the row, half for the column."""
    with torch.inference_mode(False):  # the cached tensor must be usable in training too
        # Released weights depend on counting from 1, and on frequencies that fall half as fast as usual.
        frequencies = 10000.0 ** (-torch.arange(channels // 4) / (channels // 2))
        cells = torch.cartesian_prod(torch.arange(1.0, rows + 1), torch.arange(1.0, columns + 1))
        angles = cells[:, :, None] * frequencies
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(device)


def _resize(maps: Tensor, size: tuple[int, int]) -> Tensor:
    # Released weights depend on aligned corners inside the model.
    return (
        maps
        if maps.shape[-2:] == size
        else F.interpolate(maps, size, mode="bilinear", align_corners=True)
    )


class Projection(nn.Conv2d):
    """A 1x1 convolution of the resized, joined stages. Projecting each one first is the same and much cheaper."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__(sum(channels), width, 1)
        self.channels = channels

    def forward(self, stages: list[Tensor], size: tuple[int, int]) -> Tensor:  # type: ignore[override]
        weights, biases = self.weight.split(self.channels, 1), [self.bias, None, None]
        maps = [
            _resize(convolve(*operands, 1), size)
            for operands in zip(stages, weights, biases, strict=True)
        ]
        return functools.reduce(torch.add, maps).float()


def _feed_forward(width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, 8 * width), nn.GELU(), Dropout(dropout), nn.Linear(8 * width, width)
    )


def _residual(
    x: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor], pre_norm: bool
) -> Tensor:
    return x + branch(norm(x)) if pre_norm else norm(x + branch(x))


class EncoderLayer(nn.Module):
    def __init__(self, config: LocaConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = Attention(config.width, config.heads, config.dropout)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = _feed_forward(config.width, config.dropout)
        self.dropout = Dropout(config.dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[B, h * w, C] -> the same shape."""

        def attend(x: Tensor) -> Tensor:
            placed = x + positions
            return self.dropout(self.attention(placed, placed, x))

        tokens = _residual(tokens, self.attention_norm, attend, self.pre_norm)
        return _residual(
            tokens,
            self.feed_forward_norm,
            lambda x: self.dropout(self.feed_forward(x)),
            self.pre_norm,
        )


class AdaptationStep(nn.Module):
    """Queries read the exemplars' appearance, if there are exemplars, and then the whole image."""

    def __init__(self, config: LocaConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        if not config.zero_shot:
            self.appearance_norm = nn.LayerNorm(config.width)
            self.appearance_attention = Attention(config.width, config.heads)
        self.image_norm = nn.LayerNorm(config.width)
        self.image_attention = Attention(config.width, config.heads)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.feed_forward = _feed_forward(config.width, 0.0)

    def forward(
        self,
        queries: Tensor,
        grid: Tensor,
        appearance: Tensor | None,
        mask: Tensor | None,
        keys: Tensor,
        image: Tensor,
    ) -> Tensor:
        """Queries and appearance are [B, T, C], their positions `grid` [T, C]; keys and image are [B, h * w, C]."""

        def read_exemplars(x: Tensor) -> Tensor:
            return self.appearance_attention(x + grid, grid + appearance, appearance, mask)  # type: ignore[operator]

        def read_image(x: Tensor) -> Tensor:
            return self.image_attention(x + grid, keys, image)

        if appearance is not None:
            queries = _residual(queries, self.appearance_norm, read_exemplars, self.pre_norm)
        queries = _residual(queries, self.image_norm, read_image, self.pre_norm)
        return _residual(queries, self.feed_forward_norm, self.feed_forward, self.pre_norm)


class DensityHead(nn.Module):
    def __init__(self, config: LocaConfig) -> None:
        super().__init__()
        widths = [config.width >> stage for stage in range(config.reduction.bit_length())]
        stages = [Conv(inputs, outputs, 3, padding=1) for inputs, outputs in pairwise(widths)]
        self.stages, self.output = nn.ModuleList(stages), nn.Conv2d(widths[-1], 1, 1)
        for conv in [*stages, self.output]:
            nn.init.normal_(conv.weight, std=0.01)
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, maps: Tensor) -> Tensor:
        """[B, C, h, w] -> [B, 1, h * reduction, w * reduction], in fp32."""
        for index, stage in enumerate(self.stages):
            maps = F.leaky_relu(stage(self._double(maps) if index else maps))
        with torch.autocast(
            maps.device.type, enabled=False
        ):  # a density pixel is tiny, and they are summed
            # The 1x1 convolution commutes with the last enlargement, which then has one channel to do.
            # Released weights depend on the final LeakyReLU.
            return F.leaky_relu(self._double(self.output(maps.float())))

    @staticmethod
    def _double(maps: Tensor) -> Tensor:
        return _resize(maps, (2 * maps.shape[-2], 2 * maps.shape[-1]))
