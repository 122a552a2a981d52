"""The LOCA network: features, exemplar prototypes, matching, and heads that regress a density."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import roi_align

from common import colour
from common.backbones import Backbone
from common.errors import UserError
from common.given import Images
from common.images import IMAGENET_MEAN, IMAGENET_STD
from common.nn.attention import Attention
from common.nn.convolution import Conv, convolve
from common.nn.dropout import Dropout
from common.nn.resnet import ARCHITECTURES, FrozenNormResNet

from . import tiles, transforms
from .answer import count_each
from .counts import Count
from .scale import ScaledModel, Size, side_of, view_by_exemplars, view_by_training
from .scene import centres

THRESHOLD = 0.5  # of the density around a peak, above which the peak is listed as a point
_TILE_PIXELS = 2**19  # of the model's inputs in one batch of tiles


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
        if self.architecture not in ARCHITECTURES and not isinstance(self, AnyBackboneConfig):
            raise UserError(f"architecture must be one of {', '.join(ARCHITECTURES)}")
        if self.reduction not in (8, 16):
            raise UserError("reduction must be 8 or 16")
        if not _divides(self.reduction, self.image_size):
            raise UserError("image_size must be a multiple of reduction")
        if not _divides(4, self.width) or not _divides(self.heads, self.width):
            raise UserError("width must be a multiple of 4 and of heads")
        if self.width < self.reduction:
            raise UserError("width must be at least reduction")
        if self.kernel % 2 == 0:
            raise UserError("kernel must be odd")
        if self.num_exemplars < 1:
            raise UserError("num_exemplars must be at least 1; for none, use zero_shot")
        if not 0 <= self.dropout < 1:
            raise UserError("dropout must be below 1")

    @property
    def shown(self) -> int:
        """How many of an image's boxes the model is shown."""
        return 0 if self.zero_shot else self.num_exemplars


@dataclass(frozen=True, kw_only=True)
class AnyBackboneConfig(LocaConfig):
    """LOCA on another model than a plain ResNet."""

    backbone: dict[str, Any]  # its description


def _read_config(**entries: Any) -> LocaConfig:
    kind = AnyBackboneConfig if "backbone" in entries else LocaConfig
    return kind(**entries)


def _divides(part: int, whole: int) -> bool:
    return 0 < part <= whole and whole % part == 0


class Exemplars(NamedTuple):
    """Tokens of K exemplars, kernel x kernel each. A batch of 1 serves any number of images."""

    shape: Tensor  # [B, K * kernel², C]
    appearance: Tensor  # [B, K * kernel², C]

    @classmethod
    def join(cls, parts: Sequence[Exemplars]) -> Exemplars:
        shapes, appearances = zip(*parts, strict=True)
        return cls(torch.cat(shapes, 1), torch.cat(appearances, 1))


class Loca(ScaledModel):
    model_type = "loca"
    config_class = staticmethod(_read_config)  # type: ignore[assignment]
    config: LocaConfig

    def __init__(self, config: LocaConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        tokens = config.kernel**2

        # Image features
        self.backbone: Backbone | FrozenNormResNet
        if isinstance(config, AnyBackboneConfig):
            self.backbone = Backbone(config.backbone)
        else:
            self.backbone = FrozenNormResNet(config.architecture)
        self.projection = Projection(self.backbone.channels[-3:], width)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.encoder_norm = nn.LayerNorm(width) if config.encoder_layers else nn.Identity()

        # Prototypes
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

        # Density maps
        self.aux_heads = nn.ModuleList(
            DensityHead(config) for _ in range(config.adaptation_steps - 1)
        )
        self.head = DensityHead(config)

    @property
    def device(self) -> torch.device:
        return self.head.output.weight.device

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
        boxes: [B, K, 4] as x1, y1, x2, y2 in pixels; not for zero-shot, or with `exemplars`.
        box_mask: [B, K], false where an image with fewer boxes repeats its first one.
        sources: [B], the image that each row of boxes is drawn on, counting through `images` and
            then `references` [R, 3, H, W]. By default it is the row's own image.
        exemplars: from `describe`, in place of boxes, when many images share them.
        auxiliary: return [B, steps, H, W]: the main map, then those after steps 1, 2, ...
        """
        batch = images.shape[0]
        if references is not None:
            images = torch.cat([images, references])
        features = self.encode(images)

        if self.config.zero_shot:
            queries = self.objectness.flatten(0, 1).repeat(batch, 1, 1)
            appearance = None
        else:
            if exemplars is None:
                if boxes is None:
                    raise ValueError("a few-shot model needs `boxes` or `exemplars`")
                exemplars = self._tokens(features, boxes, sources)
            queries = exemplars.shape.expand(batch, -1, -1)
            appearance = exemplars.appearance.expand(batch, -1, -1)
        features = features[:batch]
        prototypes = self._adapt(queries, appearance, box_mask, features)

        planes = features.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
        maps = [self.head(self._match(planes, prototypes[-1]))]
        if auxiliary:
            for head, tokens in zip(self.aux_heads, prototypes, strict=False):
                maps.append(head(self._match(planes, tokens)))
        return torch.cat(maps, 1)

    def count(self, picture: Images, boxes: ArrayLike = ()) -> Any:
        """Return an image's `Counted`, from boxes [K, 4] in its pixels; for several, a list.

        The density is [S, S] if the model sees the image whole, and [H, W] if in tiles.
        """
        return count_each(self, picture, boxes, not self.config.zero_shot, self._count)

    @torch.no_grad()
    def _count(self, image: Image.Image, boxes: np.ndarray) -> Count:
        given_size = side_of(boxes) if len(boxes) else None
        object_size = given_size or self.learned_size
        view = self.view_for(image.size, given_size)
        if view is not None:
            exemplars = self.describe_at(image, boxes, view) if len(boxes) else None
            summed = tiles.DensitySum(image.size, view, THRESHOLD, keep_density=True)
            return self.count_tiles(image, summed, exemplars, object_size)

        pixels, scaled = self._input(image, boxes)
        density = self(pixels[None], scaled[None])[0, 0]
        summed = tiles.DensitySum(image.size, image.size, THRESHOLD, keep_density=False)
        summed.add(density.cpu().numpy(), (0, 0), (0, 0, *image.size), object_size)
        return replace(summed.count(), total=float(density.sum()), density=density)

    def view_for(self, size: Size, object_size: float | None) -> Size | None:
        """Return the size of the tiles to count an image in, or None to see it whole."""
        if self.config.zero_shot:
            return view_by_training(size, self.scale, object_size)
        assert object_size is not None
        return view_by_exemplars(size, self.scale, object_size)

    def count_tiles(
        self,
        image: Image.Image,
        summed: tiles.DensitySum,
        exemplars: Exemplars | None,
        object_size: float | None,
    ) -> Count:
        """Add the density of each of `summed`'s tiles to it, and return its count."""

        def filled_tiles() -> Iterator[tuple[Size, tiles.Box, Tensor]]:
            for corner, core in summed.tiles():
                tile = tiles.cut_view(image, corner, summed.view)
                if not tiles.is_flat(tile):
                    yield corner, core, self._input(tile, np.zeros((0, 4)))[0]

        remaining = filled_tiles()
        batch_size = max(1, min(8, _TILE_PIXELS // self.config.image_size**2))
        while batch := list(itertools.islice(remaining, batch_size)):
            corners, cores, pixels = zip(*batch, strict=True)
            densities = self(torch.stack(pixels), exemplars=exemplars)[:, 0].cpu().numpy()
            for density, corner, core in zip(densities, corners, cores, strict=True):
                summed.add(density, corner, core, object_size)
        return summed.count()

    def describe_at(self, image: Image.Image, boxes: np.ndarray, view: Size) -> Exemplars:
        """Return the tokens of boxes [K, 4], each seen in a tile of size `view` around it."""
        last_corner = np.subtract(image.size, view).clip(min=0)
        corners = (centres(boxes) - np.divide(view, 2)).clip(0, last_corner).astype(int)
        parts = []
        for box, (x, y) in zip(boxes, corners.tolist(), strict=True):
            tile = tiles.cut_view(image, (x, y), view)
            parts.append(self.describe(*self._input(tile, box[None] - (x, y, x, y))))
        return Exemplars.join(parts)

    def _input(self, image: Image.Image, boxes: np.ndarray) -> tuple[Tensor, Tensor]:
        pixels, scaled = transforms.resize(image, boxes, self.config.image_size)
        return colour.normalise(pixels).to(self.device), scaled.to(self.device)

    def encode(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] -> [B, C, H / reduction, W / reduction]."""
        rows, columns = (side // self.config.reduction for side in images.shape[-2:])
        tokens = self.projection(self.backbone(images)[-3:], (rows, columns)).flatten(2).mT
        positions = position_encoding(self.config.width, rows, columns, images.device)
        for layer in self.encoder:
            tokens = layer(tokens, positions)
        features: Tensor = self.encoder_norm(tokens).mT.unflatten(2, (rows, columns))
        return features

    def describe(self, image: Tensor, boxes: Tensor) -> Exemplars:
        """Return the tokens of boxes [K, 4] on an image [3, H, W], for use in other images."""
        return self._tokens(self.encode(image[None]), boxes[None], None)

    def _tokens(self, features: Tensor, boxes: Tensor, sources: Tensor | None) -> Exemplars:
        batch, count = boxes.shape[:2]
        if sources is None:
            sources = torch.arange(batch, device=boxes.device)
        regions = torch.cat([sources.repeat_interleave(count)[:, None], boxes.flatten(0, 1)], 1)

        # bf16 cannot tell 300 pixels from 301.
        with torch.autocast(boxes.device.type, enabled=False):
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
        exemplar_count = queries.shape[1] // kernel**2
        grid = position_encoding(width, kernel, kernel, queries.device).repeat(exemplar_count, 1)
        if mask is not None:
            mask = mask.repeat_interleave(kernel**2, 1)
        rows, columns = features.shape[2:]
        image = features.flatten(2).mT
        keys = image + position_encoding(width, rows, columns, queries.device)

        prototypes = []
        for step in self.adaptation:
            queries = step(queries, grid, appearance, mask, keys, image)
            prototypes.append(self.prototype_norm(queries))
        return prototypes

    def _match(self, planes: Tensor, prototypes: Tensor) -> Tensor:
        """Return each channel's best response [B, C, h, w] among the exemplars.

        `planes` [1, B * C, h, w] are all images' features, so that one grouped convolution serves.
        """
        batch = prototypes.shape[0]
        side = self.config.kernel
        if torch.compiler.is_exporting():
            return _match_by_shifts(planes[0].unflatten(0, (batch, -1)), prototypes, side)

        # [K, B * C, side, side]
        kernels = prototypes.unflatten(1, (-1, side, side)).permute(1, 0, 4, 2, 3).flatten(1, 2)
        responses = (
            F.conv2d(planes, kernel[:, None], padding=side // 2, groups=len(kernel))
            for kernel in kernels
        )
        best = functools.reduce(torch.maximum, responses)
        return best[0].unflatten(0, (batch, -1)).contiguous(memory_format=torch.channels_last)

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {
            "size": [self.config.image_size] * 2,
            "resize": "stretch, bilinear, corners not aligned, no antialiasing",
            "scale": 1 / 255,
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
            "boxes": "x1, y1, x2, y2 in pixels of the resized image",
        }

    def card(self) -> str:
        kind = "zero-shot" if self.config.zero_shot else "few-shot"
        flags = "--mode predict --weights THIS_FOLDER --input IMAGE"
        if not self.config.zero_shot:
            flags += " --boxes X1,Y1,X2,Y2"
        return (
            f"# LOCA object counter ({kind}, {self.config.architecture})\n\n"
            "The model of arXiv 2211.08217. It predicts a density map whose sum is the count.\n\n"
            f"```\npython recipes/object_counting.py {flags}\n```\n\n"
            "In Python, `recipes.loca.load` opens this folder. "
            "The terms of the backbone and data that it was trained from apply.\n"
        )


@functools.lru_cache(maxsize=16)
def position_encoding(channels: int, rows: int, columns: int, device: torch.device) -> Tensor:
    """Return sines and cosines [rows * columns, channels]: half of rows, half of columns."""
    with torch.inference_mode(False):  # the cached tensor must be usable in training too
        # Released weights depend on counting from 1, and on frequencies that fall half as fast.
        frequencies = 10000.0 ** (-torch.arange(channels // 4) / (channels // 2))
        cells = torch.cartesian_prod(torch.arange(1.0, rows + 1), torch.arange(1.0, columns + 1))
        angles = cells[:, :, None] * frequencies
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1).to(device)


def _match_by_shifts(features: Tensor, prototypes: Tensor, side: int) -> Tensor:
    """`Loca._match` on features [B, C, h, w] for ONNX, where a convolution's groups are fixed."""
    rows, columns = features.shape[2:]
    padded = F.pad(features, [side // 2] * 4)[:, None]
    kernels = prototypes.unflatten(1, (-1, side, side))[..., None, None]  # [B, K, s, s, C, 1, 1]
    terms = (
        kernels[:, :, y, x] * padded[..., y : y + rows, x : x + columns]
        for y, x in itertools.product(range(side), repeat=2)
    )
    return functools.reduce(torch.add, terms).amax(1)


def _resize(maps: Tensor, size: tuple[int, int]) -> Tensor:
    if maps.shape[-2:] == size:
        return maps
    # Released weights depend on aligned corners inside the model. CUDA's autocast would double the
    # largest maps' size by making them fp32.
    with torch.autocast("cuda", enabled=False):
        return F.interpolate(maps, size, mode="bilinear", align_corners=True)


class Projection(nn.Conv2d):
    """A 1x1 convolution of the resized, joined stages, done more cheaply before resizing."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__(sum(channels), width, 1)
        self.channels = channels

    def forward(self, stages: list[Tensor], size: tuple[int, int]) -> Tensor:  # type: ignore[override]
        weights = self.weight.split(self.channels, 1)
        biases = [self.bias] + [None] * (len(stages) - 1)
        maps = [
            _resize(convolve(stage, weight, bias, 1), size)
            for stage, weight, bias in zip(stages, weights, biases, strict=True)
        ]
        return functools.reduce(torch.add, maps).float()


def _feed_forward(width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, 8 * width), nn.GELU(), Dropout(dropout), nn.Linear(8 * width, width)
    )


def _residual(
    x: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor], pre_norm: bool
) -> Tensor:
    if pre_norm:
        return x + branch(norm(x))
    return norm(x + branch(x))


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

        def feed_forward(x: Tensor) -> Tensor:
            return self.dropout(self.feed_forward(x))

        tokens = _residual(tokens, self.attention_norm, attend, self.pre_norm)
        return _residual(tokens, self.feed_forward_norm, feed_forward, self.pre_norm)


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
        """Queries and appearance are [B, T, C], `grid` [T, C], keys and image [B, h * w, C]."""

        def read_exemplars(x: Tensor) -> Tensor:
            assert appearance is not None
            return self.appearance_attention(x + grid, grid + appearance, appearance, mask)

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
        stages = [
            Conv(inputs, outputs, 3, padding=1) for inputs, outputs in itertools.pairwise(widths)
        ]
        self.stages = nn.ModuleList(stages)
        self.output = nn.Conv2d(widths[-1], 1, 1)
        for conv in [*stages, self.output]:
            nn.init.normal_(conv.weight, std=0.01)
            nn.init.zeros_(conv.get_parameter("bias"))

    def forward(self, maps: Tensor) -> Tensor:
        """[B, C, h, w] -> [B, 1, h * reduction, w * reduction], in fp32."""
        for index, stage in enumerate(self.stages):
            maps = F.leaky_relu(stage(self._double(maps) if index else maps))

        # A density pixel is tiny, and they are summed.
        with torch.autocast(maps.device.type, enabled=False):
            # The 1x1 convolution commutes with the last doubling, which then has one channel to do.
            # Released weights depend on the final LeakyReLU.
            return F.leaky_relu(self._double(self.output(maps.float())))

    @staticmethod
    def _double(maps: Tensor) -> Tensor:
        return _resize(maps, (2 * maps.shape[-2], 2 * maps.shape[-1]))
