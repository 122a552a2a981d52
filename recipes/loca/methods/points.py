"""Counting from a few labelled images: a small head finds points on a frozen backbone."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn

from common.backbones import Backbone, as_input, find_backbone
from common.cache import ArrayCache
from common.errors import UserError
from common.given import Images
from common.images import IMAGENET_MEAN, IMAGENET_STD, open_image
from common.run import Run
from common.samples import digest

from .. import data, tiles
from ..answer import count_each
from ..counts import Count
from ..pictures import marked
from ..scale import Scale, ScaledModel
from ..scene import Scene, spread
from ..views import MARGIN, SIDE, Views
from .base import SMALL_BACKBONE, Settings, Trainable

log = logging.getLogger(__name__)

THRESHOLD = 0.6
_SPACING = 23  # zoomed pixels between neighbouring objects
_CELL = 4  # zoomed pixels of a cell of the head's maps
_BLOCK = 16  # zoomed pixels of a cell of the packed features
_CROP = 6  # blocks of a training crop's side
_HIT = 2.3  # cells from an object within which a point is a hit


@dataclass(frozen=True)
class PointConfig:
    backbone: dict[str, Any]  # its description
    width: int = 32
    dropout: float = 0.1


class Level(nn.Module):
    """Standardises one map of features, and projects it to the head's width and grid."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, stride: int, config: PointConfig, unfold: int = 1) -> None:
        """With `unfold`, each cell predicts that many finer ones across and down."""
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        self.dropout = nn.Dropout2d(config.dropout)
        self.projection = nn.Conv2d(channels, config.width * unfold**2, 1)
        self.unfold = unfold
        self.enlargement = stride // _CELL // unfold

    def forward(self, features: Tensor) -> Tensor:
        maps: Tensor = self.projection(self.dropout((features - self.mean) / self.std))
        if self.unfold > 1:
            maps = F.pixel_shuffle(maps, self.unfold)
        if self.enlargement > 1:
            maps = F.interpolate(maps, scale_factor=self.enlargement, mode="bilinear")
        return maps


class PointCounter(ScaledModel):
    model_type = "points"
    config_class = PointConfig

    def __init__(self, config: PointConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = Backbone(config.backbone, coarsest=_BLOCK)
        self.backbone.requires_grad_(False)
        if max(self.backbone.strides) > _BLOCK:
            raise UserError(f"the point head needs features of at most {_BLOCK} pixels a cell")

        # The patches of a vision transformer are too coarse to tell neighbours apart. The pixels
        # then make up the finest level.
        self.sees_pixels = min(self.backbone.strides) > _CELL
        self.shapes = list(zip(self.backbone.channels, self.backbone.strides, strict=True))
        unfold = 2 if self.sees_pixels else 1
        self.levels = nn.ModuleList(Level(*shape, config, unfold) for shape in self.shapes)
        if self.sees_pixels:
            self.shapes.append((3 * _CELL**2, _CELL))
            self.levels.append(Level(*self.shapes[-1], config))

        width = config.width
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)) for _ in range(2))
        )
        self.output = nn.Conv2d(width, 2, 1)
        self.output.get_parameter("bias").data.copy_(torch.tensor([-2.0, 0.0]))

    def forward(self, features: list[Tensor]) -> Tensor:
        """Return the logits [B, 2, H / 4, W / 4] of `encode`'s features.

        The first map peaks on each object. The second is the chance that a point there is a hit.
        """
        maps = [level(part) for level, part in zip(self.levels, features, strict=True)]
        logits: Tensor = self.output(self.blocks(sum(maps)).relu())
        return logits

    @torch.no_grad()
    def encode(self, pixels: np.ndarray) -> list[Tensor]:
        """Return the frozen features of bytes [H, W, 3]: [1, C, H / stride, W / stride] each."""
        return self.features(as_input(pixels, self.output.weight.device))

    def features(self, images: Tensor) -> list[Tensor]:
        """The same of normalised images [B, 3, H, W]."""
        features: list[Tensor] = self.backbone(images)
        if self.sees_pixels:
            features.append(F.pixel_unshuffle(images, _CELL))
        return features

    def count(
        self,
        picture: Images,
        boxes: ArrayLike = (),
        threshold: float = THRESHOLD,
        object_size: float | None = None,
    ) -> Any:
        """Return an image's `Counted`; for several, a list. It takes no `boxes`.

        Give the objects' size in pixels if it is not that of training.
        """

        def count_one(image: Image.Image, corners: np.ndarray) -> Count:
            return self.find(image, threshold, object_size)

        return count_each(self, picture, boxes, False, count_one)

    @torch.no_grad()
    def find(self, image: Image.Image, threshold: float, object_size: float | None) -> Count:
        if self.scale is None:
            raise UserError("this model has not been trained, so it knows no scale")

        def respond(tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            heat, hit = self(self.encode(tile))[0].float().sigmoid().cpu().numpy()
            return heat, hit

        zoom = zoom_for(self.scale) / self.scale.magnification(object_size)
        return tiles.locate(image, zoom, respond, threshold, MARGIN, grey_outside=True)

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {
            "zoom": zoom_for(self.scale) if self.scale else None,
            "resize": "by the zoom, bicubic",
            "scale": 1 / 255,
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
        }

    def card(self) -> str:
        flags = "--mode predict --weights THIS_FOLDER --input IMAGE"
        return (
            f"# Point counter ({self.config.backbone['architecture']})\n\n"
            "A small head on a frozen backbone. It gives a point for each object.\n\n"
            f"```\npython recipes/object_counting.py {flags}\n```\n\n"
            "In Python, `recipes.loca.load` opens this folder. "
            "The terms of the backbone and data that it was trained from apply.\n"
        )


def zoom_for(scale: Scale) -> float:
    return _SPACING / scale.spacing


def targets_of(points: np.ndarray, side: int) -> Tensor:
    """Return the head's two targets [1, 2, side / 4, side / 4] for points [N, 2] in pixels."""
    centres = np.arange(side // _CELL) + 0.5
    cells = np.stack(np.meshgrid(centres, centres), -1)
    distances = scipy.spatial.KDTree(points / _CELL).query(cells, distance_upper_bound=8)[0]
    heat = np.exp(-np.square(distances) / 2)
    return torch.from_numpy(np.stack([heat, distances < _HIT])).float()[None]


@dataclass
class Crops(data.SceneSet):
    """Random crops of the views' features, which are computed once and kept on disk.

    A view is one array [24, 24, C], with all that its levels and targets have for each block.
    """

    scenes: list[Scene]
    views: Views
    shapes: list[tuple[int, int]]  # channels and stride of each level, and then of the targets
    cache: ArrayCache
    version: str
    length: int

    names = None  # type: ignore[assignment]  # a crop may show several images

    def store(self, model: PointCounter, index: int) -> None:
        def build() -> np.ndarray:
            pixels, points = self.views[index]
            maps = [*model.encode(pixels), targets_of(points, len(pixels))]
            blocks = [
                F.pixel_unshuffle(level[0].cpu(), _BLOCK // stride)
                for level, (_, stride) in zip(maps, self.shapes, strict=True)
            ]
            margin = MARGIN // _BLOCK
            packed = torch.cat(blocks)[:, margin:-margin, margin:-margin].permute(1, 2, 0)
            return packed.clamp(-6e4, 6e4).half().contiguous().numpy()

        self.cache.get(f"view {index}", self.version, build)

    def read(self, index: int, part: Any = ...) -> list[Tensor]:
        """Return the levels and the targets [C, h, w] of a view, or of some of its blocks."""
        stored = self.cache.find(f"view {index}", self.version)
        if stored is None:
            raise UserError(f"{self.cache.folder} has lost a file; the same command restores it")
        packed = torch.from_numpy(stored[part]).float().permute(2, 0, 1)
        folds = [_BLOCK // stride for _, stride in self.shapes]
        sizes = [channels * (_BLOCK // stride) ** 2 for channels, stride in self.shapes]
        return list(map(F.pixel_shuffle, packed.split(sizes), folds))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        view = np.random.randint(len(self.views))
        row, column = np.random.randint(SIDE // _BLOCK - _CROP + 1, size=2)
        *features, target = self.read(view, np.s_[row : row + _CROP, column : column + _CROP])
        return {"features": features, "target": target}


@dataclass(frozen=True)
class PointSettings(Settings):
    dropout: float
    views: int
    crops: int
    jitter: float
    flip: float | None
    blank: float | None
    seed: int

    def views_of(self, scenes: list[Scene], scale: Scale) -> Views:
        count = max(self.views, len(scenes))
        flip = 0.5 if self.flip is None else self.flip
        blank = 0.05 if self.blank is None else self.blank
        zoom = zoom_for(scale)
        return Views(scenes, zoom, count, self.seed, flip, self.jitter, blank)


class PointMethod(Trainable):
    settings_class = PointSettings
    model: PointCounter

    def __init__(self, options: Any) -> None:
        if "backbone" not in options.given:
            options.backbone = SMALL_BACKBONE
        self.settings = settings = PointSettings.read(options)
        self.threshold = THRESHOLD if settings.threshold is None else settings.threshold

        source = options.resume_from or options.weights
        self._is_new = source is None
        if source:
            self.model = PointCounter.from_pretrained(source, dropout=settings.dropout)
            return
        found = find_backbone(settings.backbone, settings.pretrained_backbone)
        self.model = PointCounter(PointConfig(found.description, dropout=settings.dropout))
        found.fill(self.model.backbone.network)
        self.model.provenance.facts["backbone"] = found.origin

    @classmethod
    def flags(cls) -> set[str]:
        return super().flags() - {"seed"}  # which every method has

    def inputs(self, scenes: list[Scene], shared: Sequence[Scene], labelled: bool) -> data.Inputs:
        return data.Inputs(scenes, scenes.__getitem__)  # each is decoded when its turn comes

    def count(self, model: PointCounter, samples: list[Scene], shared: None) -> list[Count]:
        return [
            model.find(open_image(scene.image), self.threshold, self.object_size)
            for scene in samples
        ]

    def training_set(self, run: Run, scenes: list[Scene]) -> Crops:
        if data.category_of(scenes, None) == "each":
            raise UserError("the point head counts one class: give --category NAME or all")
        model = self.model.to(run.device)
        model.scale = Scale.measure(scenes)
        augmented = self.settings.views_of(scenes, model.scale)
        log.info(
            f"objects have about {model.scale.object_size:.3g} pixels, so images are zoomed by "
            f"{augmented.zoom:.3g}; caching the features of {len(augmented)} views"
        )

        # The cache is of these images, this augmentation and these weights.
        parts: list[str | bytes] = [scene.checksum for scene in scenes]
        parts.append(f"{self.settings} {augmented.zoom}")
        parts += [t.cpu().numpy().tobytes() for t in model.backbone.state_dict().values()][:8]
        cache = ArrayCache(run.folder("cache"))
        shapes = [*model.shapes, (2, _CELL)]
        crops = Crops(scenes, augmented, shapes, cache, digest(parts), self.settings.crops)

        accelerator = run.accelerator
        for index in range(accelerator.process_index, len(augmented), accelerator.num_processes):
            crops.store(model, index)
        accelerator.wait_for_everyone()
        if self._is_new:
            self._standardise(crops)
        return crops

    def _standardise(self, crops: Crops) -> None:
        samples = [crops.read(index) for index in spread(range(len(crops.views)), 8)]
        for number, level in enumerate(self.model.levels):
            features = torch.stack([sample[number] for sample in samples])
            std, mean = torch.std_mean(features, (0, 2, 3))
            level.get_buffer("mean").copy_(mean[:, None, None])
            level.get_buffer("std").copy_(std[:, None, None] + 0.05)  # some channels are dead

    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        head = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return [{"name": "head", "params": head, "lr": lr}]

    @classmethod
    def preview(cls, options: Any, scenes: list[Scene], augmented: bool) -> data.Inputs:
        def load(index: int) -> tuple[Image.Image, np.ndarray]:
            return open_image(scenes[index].image), scenes[index].points

        return data.Inputs(scenes, load)

    @staticmethod
    def draw(sample: tuple[Image.Image, np.ndarray]) -> tuple[Image.Image, str]:
        image, points = sample
        return marked(image, points), f"{len(points)} objects"
