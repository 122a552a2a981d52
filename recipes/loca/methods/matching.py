"""Counting without training: the exemplars are templates, matched on pretrained features."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torchvision.ops import roi_align

from common.backbones import Backbone, as_input, find_backbone
from common.given import Images
from common.images import open_image

from .. import data, tiles
from ..answer import count_each
from ..counts import Count
from ..scale import ScaledModel, side_of
from ..scene import Scene, require_few_exemplars, spread
from .base import SMALL_BACKBONE, Method, Settings

log = logging.getLogger(__name__)

THRESHOLD = 0.4  # of the response, which is 1 on the exemplars themselves
_SIDE = 48  # zoomed pixels of an exemplar
_MOST_ZOOM = 2.5  # more shows nothing new, but an exemplar must span three cells
_CONTEXT = 32  # zoomed pixels that a feature needs around it
_CELL = 4  # zoomed pixels of a cell of the response


@dataclass(frozen=True)
class MatcherConfig:
    backbone: dict[str, Any]  # its description


@dataclass
class Templates:
    zoom: float
    side: float  # of an exemplar, in zoomed pixels
    kernels: list[tuple[Tensor, Tensor]]  # each [1, C, h, w], with the mean feature of its image
    strength: float = 1.0  # the response on the exemplars themselves

    @property
    def margin(self) -> int:
        return _CONTEXT + 16 * math.ceil(self.side / 32)


class Matcher(ScaledModel):
    model_type = "matching"
    config_class = MatcherConfig

    def __init__(self, config: MatcherConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = Backbone(config.backbone, coarsest=8)
        self.stride = self.backbone.strides[-1]

    @classmethod
    def from_backbone(cls, name: str = SMALL_BACKBONE, pretrained: bool = True) -> Matcher:
        found = find_backbone(name, pretrained)
        model = cls(MatcherConfig(found.description))
        found.fill(model.backbone.network)
        model.provenance.facts["method"] = "template matching, without training"
        model.provenance.facts["backbone"] = found.origin
        return model.eval()

    def count(self, picture: Images, boxes: ArrayLike = (), threshold: float = THRESHOLD) -> Any:
        """Return the `Counted` of all that looks like boxes [K, 4]; for several images, a list."""

        def count_one(image: Image.Image, corners: np.ndarray) -> Count:
            templates = self.describe([(image, corners)], side_of(corners))
            return self.find(image, templates, threshold)

        return count_each(self, picture, boxes, True, count_one)

    @torch.no_grad()
    def describe(
        self, examples: Iterable[tuple[Image.Image, np.ndarray]], side: float
    ) -> Templates:
        """Return the templates of pairs of an image and its boxes [K, 4], which have `side`."""
        zoom = max(min(_SIDE / side, _MOST_ZOOM), 3 * self.stride / side)
        templates = Templates(zoom, side * zoom, [])
        surroundings = []
        for image, boxes in examples:
            mean = self._mean_feature(image, zoom)
            for box in boxes * zoom:
                start = (box[:2] // 16 * 16).astype(int)
                end = (-(-box[2:] // 16) * 16).astype(int)
                window = tiles.grown((start[0], start[1], end[0], end[1]), templates.margin)
                tile = tiles.cut(image, zoom, window)
                if tiles.is_flat(tile):
                    continue
                features = self._features(tile)
                own_box = box - np.tile(window[:2], 2)
                templates.kernels.append((self._kernel(features - mean, own_box), mean))
                surroundings.append((features, own_box))

        if not templates.kernels:
            log.warning("the exemplar boxes show nothing, so nothing is counted")
            return templates
        peaks = []
        for features, box in surroundings:
            x1, y1, x2, y2 = (box / _CELL).astype(int)
            on_exemplar = self._respond(features, templates)[y1 : y2 + 1, x1 : x2 + 1]
            mask = _ellipse(*on_exemplar.shape).to(on_exemplar.device) > 0.5
            peaks.append(float(on_exemplar[mask].max()))
        templates.strength = max(float(np.mean(peaks)), 1e-6)
        return templates

    @torch.no_grad()
    def find(self, image: Image.Image, templates: Templates, threshold: float) -> Count:
        if not templates.kernels:
            return Count()

        def respond(tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            response = self._respond(self._features(tile), templates).cpu().numpy()
            return response, response

        radius = max(1, round(templates.side / 4 / _CELL))
        return tiles.locate(image, templates.zoom, respond, threshold, templates.margin, radius)

    def _features(self, tile: np.ndarray) -> Tensor:
        """[H, W, 3] -> [1, C, H / stride, W / stride]."""
        features: Tensor = self.backbone(as_input(tile, self.backbone.mean.device))[-1]
        return features.float()

    def _mean_feature(self, image: Image.Image, zoom: float) -> Tensor:
        """Return [1, C, 1, 1]. What all of an image has in common tells no object from another."""
        cores = spread(tiles.cores(tiles.zoomed_size(image, zoom)), 4)
        means = [self._features(tiles.cut(image, zoom, core)).mean((2, 3)) for core in cores]
        return torch.stack(means).mean(0)[..., None, None]

    def _kernel(self, centred: Tensor, box: np.ndarray) -> Tensor:
        """Return the features under the ellipse in a box, as a kernel [1, C, h, w]."""
        cells = (box[2:] - box[:2]) / self.stride
        columns, rows = (max(3, 2 * int(count // 2) + 1) for count in cells)
        region = torch.tensor([[0, *box]], dtype=torch.float32, device=centred.device)
        unit = F.normalize(centred, dim=1)
        pooled = roi_align(unit, region, (rows, columns), 1 / self.stride, aligned=True).float()

        mask = _ellipse(rows, columns).to(centred.device)
        kernel: Tensor = pooled * mask
        return kernel / (kernel.norm() * mask.norm()).clamp(min=1e-12)

    def _respond(self, features: Tensor, templates: Templates) -> Tensor:
        """Return the templates' mean correlation with features [1, C, h, w], on a finer grid."""
        responses = []
        for kernel, mean in templates.kernels:
            rows, columns = kernel.shape[2] // 2, kernel.shape[3] // 2
            unit = F.normalize(features - mean, dim=1)
            padded = F.pad(unit, (columns, columns, rows, rows), mode="replicate")
            responses.append(F.conv2d(padded, kernel).float())
        response = torch.stack(responses).mean(0) / templates.strength
        return F.interpolate(response, scale_factor=self.stride // _CELL, mode="bicubic")[0, 0]


def _ellipse(rows: int, columns: int) -> Tensor:
    """Return the fraction of each cell [rows, columns] that the inscribed ellipse covers."""
    down = (torch.arange(4 * rows) + 0.5) / (2 * rows) - 1
    across = (torch.arange(4 * columns) + 0.5) / (2 * columns) - 1
    is_inside = down[:, None] ** 2 + across**2 <= 1
    return F.avg_pool2d(is_inside[None].float(), 4)[0]


@dataclass(frozen=True)
class MatchingSettings(Settings):
    num_exemplars: int


class MatchingMethod(Method):
    settings_class = MatchingSettings
    model: Matcher

    def __init__(self, options: Any) -> None:
        if "backbone" not in options.given:
            options.backbone = SMALL_BACKBONE
        settings = MatchingSettings.read(options)
        if options.weights:
            self.model = Matcher.from_pretrained(options.weights)
        else:
            log.info("no --weights: counting by template matching, which needs no training")
            self.model = Matcher.from_backbone(settings.backbone, settings.pretrained_backbone)
        self.exemplars = settings.num_exemplars
        self.threshold = THRESHOLD if settings.threshold is None else settings.threshold

    def inputs(self, scenes: list[Scene], shared: Sequence[Scene], labelled: bool) -> data.Inputs:
        """A sample is a scene, with the scene that holds its exemplars unless they are shared."""
        if shared:
            return data.Inputs(scenes, [(scene, []) for scene in scenes].__getitem__)
        lenders = data.Lenders(scenes, needed=True)
        shown = self.exemplars if labelled else None
        owners = data.first_boxes(list(map(lenders.for_scene, scenes)), shown)
        for owner in owners:
            require_few_exemplars(len(owner.boxes), owner.where)
        samples = [(scene, [owner]) for scene, owner in zip(scenes, owners, strict=True)]
        return data.Inputs(scenes, samples.__getitem__)

    def describe(self, model: Matcher, shared: Sequence[Scene]) -> Templates | None:
        if not shared:
            return None
        side = side_of(np.concatenate([scene.boxes for scene in shared]))
        return model.describe(((open_image(scene.image), scene.boxes) for scene in shared), side)

    def count(self, model: Matcher, samples: list[Any], shared: Templates | None) -> list[Count]:
        counts = []
        for scene, owners in samples:
            templates = shared or self.describe(model, owners)
            assert templates is not None
            counts.append(model.find(open_image(scene.image), templates, self.threshold))
        return counts
