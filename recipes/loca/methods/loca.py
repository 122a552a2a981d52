"""LOCA: it sees an image whole if that is like its training images, and otherwise in tiles."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from common.errors import UserError
from common.images import open_image, unnormalised
from common.nn.resnet import FrozenNormResNet
from common.options import RunOptions
from common.run import Run

from .. import data
from ..checkpoint import build_model
from ..counts import Count
from ..loss import counting_loss, squared_errors
from ..model import THRESHOLD, Exemplars, Loca, LocaConfig
from ..pictures import draw_sample
from ..scale import Scale, Size, side_of
from ..scene import Scene
from ..tiles import DensitySum, is_flat
from .base import Settings, Trainable

log = logging.getLogger(__name__)

# The shared exemplars, for an image that is seen whole (None) or in tiles of a size.
Shared = Callable[[Size | None], Exemplars]


@dataclass(frozen=True)
class LocaSettings(Settings):
    whole_image: bool
    save_density: bool
    backbone_lr: float
    aux_weight: float
    tiling: float
    jitter: float
    flip: float | None
    blank: float | None
    shift: float | None

    def dataset(self, scenes: list[Scene], config: LocaConfig, **more: Any) -> data.CountingDataset:
        """Return the scenes with the augmentation of training."""
        flip, blank = self.flip, self.blank
        is_benchmark = data.is_official(scenes)
        if flip is None:  # a user's objects may be told from others by the way they face
            flip = 0.5 if is_benchmark else 0.0
        if blank is None:
            blank = 0.0 if is_benchmark else 0.05
        shift = self.shift
        if shift is None:
            shift = 0.5 if config.zero_shot and not is_benchmark else 0.0
        if shift and not config.zero_shot:
            raise UserError("--shift is for --zero_shot, as it would cut exemplars apart")

        chances = self.tiling, self.jitter, flip
        return data.CountingDataset(
            scenes, config, config.shown, chances, blank=blank, shift=shift, **more
        )


@dataclass
class Sample:
    scene: Scene
    object_size: float | None  # in pixels of the image, if it is known
    view: Size | None  # the tiles' size; None for an image that is seen whole
    whole: dict[str, Any] | None = None  # then, its sample of `CountingDataset`
    owner: Scene | None = None  # else, the scene with its exemplars, unless they are shared
    is_blank: bool = False


class LocaMethod(Trainable):
    settings_class = LocaSettings
    collate = staticmethod(data.collate)
    model: Loca

    def __init__(self, options: RunOptions) -> None:
        self.settings = LocaSettings.read(options)
        self.model = build_model(options, self.settings.backbone, self.settings.pretrained_backbone)
        self.exemplars = self.model.config.shown
        self.threshold = THRESHOLD if self.settings.threshold is None else self.settings.threshold

    @classmethod
    def flags(cls) -> set[str]:
        return super().flags() | {field.name for field in dataclasses.fields(LocaConfig)}

    # Counting

    def inputs(self, scenes: list[Scene], shared: Sequence[Scene], labelled: bool) -> data.Inputs:
        shown = self.exemplars if labelled else None
        if shared or not self.exemplars:
            shown = 0
        dataset = data.CountingDataset(scenes, self.model.config, shown, labelled=labelled)
        plans = [self._plan(scene, shared, dataset) for scene in scenes]
        self._announce(plans)
        return data.Inputs(scenes, functools.partial(_loaded, plans, dataset))

    def _plan(self, scene: Scene, shared: Sequence[Scene], dataset: data.CountingDataset) -> Sample:
        """Decide how the model is to see a scene."""
        owner = None
        object_size = self.object_size
        if shared:
            object_size = side_of(np.concatenate([each.boxes for each in shared]))
        elif self.exemplars:
            (owner,) = data.first_boxes([dataset.lenders.for_scene(scene)], dataset.num_exemplars)
            object_size = side_of(owner.boxes)

        view = self._view_of(scene, object_size)
        return Sample(scene, object_size or self.model.learned_size, view, owner=owner)

    def _view_of(self, scene: Scene, object_size: float | None) -> Size | None:
        assert scene.size is not None
        if scene.official or self.settings.whole_image:  # a benchmark's protocol has no tiles
            return None
        return self.model.view_for(scene.size, object_size)

    def _announce(self, plans: list[Sample]) -> None:
        tiled = [plan for plan in plans if plan.view]
        if tiled:
            log.info(
                f"{len(tiled)} of {len(plans)} image(s) are counted at the model's scale, such as "
                f"{tiled[0].scene.name} in tiles of {tiled[0].view} pixels"
            )
        knows_no_scale = not self.exemplars and self.model.learned_size is None
        is_own = not plans[0].scene.official
        if knows_no_scale and is_own and not self.settings.whole_image:
            log.warning(
                "this model stores no scale, so each image is seen whole: counts hold only for "
                "the field of view of its training images"
            )

    def describe(self, model: Loca, shared: Sequence[Scene]) -> Shared | None:
        if not shared:
            return None
        object_size = side_of(np.concatenate([scene.boxes for scene in shared]))

        @functools.cache
        def for_view(view: Size | None) -> Exemplars:
            parts: list[Exemplars | None] = []
            for scene in shared:
                its_view = view or self._view_of(scene, object_size)
                if its_view:
                    parts.append(model.describe_at(open_image(scene.image), scene.boxes, its_view))
                else:
                    parts.append(data.describe(model, [scene], model.device))
            return Exemplars.join([part for part in parts if part])

        return for_view

    def count(self, model: Loca, samples: list[Sample], shared: Shared | None) -> list[Count]:
        whole = [sample for sample in samples if not sample.view]
        answers = iter(self._count_whole(model, whole, shared) if whole else [])
        return [
            self._count_tiles(model, sample, shared) if sample.view else next(answers)
            for sample in samples
        ]

    def _count_whole(
        self, model: Loca, samples: list[Sample], shared: Shared | None
    ) -> list[Count]:
        batch = data.collate([sample.whole for sample in samples if sample.whole])
        batch = send_to_device(batch, model.device)
        exemplars = shared(None) if shared else None
        maps = model(**batch["inputs"], exemplars=exemplars, auxiliary="target" in batch)
        totals = maps[:, 0].sum((1, 2)).tolist()
        densities = maps[:, 0].cpu().numpy()

        counts = []
        for sample, total, density in zip(samples, totals, densities, strict=True):
            size = sample.scene.size
            assert size is not None
            summed = DensitySum(size, size, self.threshold, self.settings.save_density)
            if sample.is_blank:
                counts.append(summed.count())
                continue
            summed.add(density, (0, 0), (0, 0, *size), sample.object_size)
            counts.append(dataclasses.replace(summed.count(), total=total))

        if "target" in batch:
            errors = squared_errors(maps, batch["target"]).tolist()
            for count, its_errors in zip(counts, errors, strict=True):
                count.errors = its_errors
        return counts

    def _count_tiles(self, model: Loca, sample: Sample, shared: Shared | None) -> Count:
        assert sample.view is not None
        exemplars = shared(sample.view) if shared else None
        if sample.owner:
            owner = sample.owner
            exemplars = model.describe_at(open_image(owner.image), owner.boxes, sample.view)
        image = open_image(sample.scene.image)
        summed = DensitySum(image.size, sample.view, self.threshold, self.settings.save_density)
        return model.count_tiles(image, summed, exemplars, sample.object_size)

    def losses(self, errors: list[list[float] | None], truths: list[float]) -> dict[str, float]:
        # Only an image that is seen whole has a target.
        known = [each for each in errors if each]
        objects = sum(truth for truth, each in zip(truths, errors, strict=True) if each)
        if not known:
            return {}
        terms = counting_loss(torch.tensor(known), torch.tensor(objects), self.settings.aux_weight)
        return {name: float(value) for name, value in terms.items()}

    # Training

    def training_set(self, run: Run, scenes: list[Scene]) -> data.CountingDataset:
        self.model.scale = Scale.measure(scenes)
        return self.settings.dataset(scenes, self.model.config, on_device=True)

    def finish(self, batch: Any) -> Any:
        return data.augmented(batch)

    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        backbone = self.model.backbone
        backbone.requires_grad_(self.settings.backbone_lr > 0)
        has_weights = self.settings.pretrained_backbone and self.model.config.architecture != "tiny"
        if has_weights and isinstance(backbone, FrozenNormResNet):
            backbone.conv1.requires_grad_(False)
            backbone.get_submodule("layer1").requires_grad_(False)

        named = self.model.named_parameters()
        counter = [parameter for name, parameter in named if not name.startswith("backbone.")]
        trunk = list(backbone.parameters())
        return [
            {"name": "counter", "params": counter, "lr": lr},
            {"name": "backbone", "params": trunk, "lr": self.settings.backbone_lr},
        ]

    @classmethod
    def preview(cls, options: Any, scenes: list[Scene], augmented: bool) -> data.CountingDataset:
        names = ("image_size", "reduction", "zero_shot", "num_exemplars")
        config = LocaConfig(**{name: getattr(options, name) for name in names})
        if augmented:
            return LocaSettings.read(options).dataset(scenes, config)
        return data.CountingDataset(scenes, config, config.shown)

    draw = staticmethod(draw_sample)


def _loaded(plans: Sequence[Sample], dataset: data.CountingDataset, index: int) -> Sample:
    plan = plans[index]
    if plan.view:
        return plan  # a large image is decoded only when its turn comes
    whole = dataset[index]
    is_blank = not plan.scene.official and is_flat(unnormalised(whole["image"]))
    return dataclasses.replace(plan, whole=whole, is_blank=is_blank)
