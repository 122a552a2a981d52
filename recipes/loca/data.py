"""Scenes as the model sees them: splits, exemplars, targets and batches."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files
from common.errors import UserError
from common.images import is_image, open_image
from common.samples import digest, usable
from common.splits import Splitter
from common.tables import Row, is_table, read_table

from . import transforms
from .model import Exemplars, Loca, LocaConfig, require_few_exemplars
from .readers import read_dataset, row_boxes
from .scene import Scene, check_each

log = logging.getLogger(__name__)


def splitter_for(scenes: Sequence[Scene]) -> Splitter[Scene]:
    return Splitter(
        lambda scene: scene.name, lambda scene: [scene.image], benchmark=is_official(scenes)
    )


def is_official(scenes: Sequence[Scene]) -> bool:
    return any(scene.official for scene in scenes)


def read_splits(
    source: str, category: str | None, val_size: float, training: bool
) -> dict[str, list[Scene]]:
    """Return unchecked scenes by split. Without a validation split, one is held out of the training images."""
    splits = read_dataset(source, category)
    if training or len({scene.name for scene in splits.get("train", [])}) > max(1, val_size):
        splits = splitter_for(next(iter(splits.values()))).for_training(splits, val_size, source)
    log.info(
        f"data: {', '.join(f'{len(scenes)} {split}' for split, scenes in splits.items())} from {source}"
    )
    return splits


def checked(scenes: Sequence[Scene], object_size: float | None, skip_bad: bool) -> list[Scene]:
    """Check labelled scenes. Those that have only dots get exemplars of `object_size` around their middle dots."""

    def with_boxes(scene: Scene | UserError) -> Scene | UserError:
        if isinstance(scene, UserError) or len(scene.boxes) or not len(scene.points):
            return scene
        assert scene.size is not None
        if object_size is None:
            return UserError(
                f"{scene.where}: there are points but no boxes; give the objects' size with --object_size"
            )
        if object_size > max(scene.size):
            return UserError(
                f"{scene.where}: --object_size {object_size:g} is larger than its image, {scene.size}"
            )
        central = np.argsort(
            np.square(scene.points - np.divide(scene.size, 2)).sum(1), kind="stable"
        )[:16]
        points = scene.points[central]
        return dataclasses.replace(
            scene, boxes=np.hstack([points - object_size / 2, points + object_size / 2])
        )

    return usable(list(map(with_boxes, check_each(scenes))), skip_bad)


def read_inputs(source: str) -> list[Scene]:
    """Return the unlabelled scenes of a picture, a folder, or a table that may give each picture's exemplars."""
    path = Path(source).expanduser()
    if is_table(source):
        grouped: dict[str, list[Row]] = defaultdict(list)
        for row in read_table(source):
            grouped[row.name].append(row)
        return [
            Scene(name, rows[0].image, rows[0].where, boxes=np.concatenate([*map(row_boxes, rows)]))
            for name, rows in grouped.items()
        ]
    if not path.is_dir():
        return [Scene(path.name, path, str(path))]
    pictures = [
        Scene(files.name_in(path, file), file, str(file))
        for file in files.walk(path)
        if is_image(file)
    ]
    if not pictures:
        raise UserError(f"{source}: no images in this folder")
    return pictures


def spread_exemplars(scenes: Sequence[Scene], count: int) -> list[Scene]:
    """Return `count` scenes spread evenly over those with objects, each cut down to one exemplar."""
    usable = [scene for scene in scenes if len(scene.boxes) or len(scene.points)]
    if len(usable) < count:
        raise UserError(
            f"--shared_exemplars {count} needs as many training images with objects; there are {len(usable)}"
        )
    return [
        dataclasses.replace(s, boxes=s.boxes[:1])
        for s in (usable[i * len(usable) // count] for i in range(count))
    ]


def describe(model: Loca, scenes: Sequence[Scene], device: torch.device) -> Exemplars | None:
    """Return the tokens of all the scenes' boxes as one set of exemplars, or None without scenes."""
    described = []
    for scene in scenes:
        image, boxes = transforms.resize(
            open_image(scene.image), scene.boxes, model.config.image_size
        )
        described.append(model.describe(transforms.normalise(image).to(device), boxes.to(device)))
    return (
        Exemplars(*(torch.cat(tokens, 1) for tokens in zip(*described, strict=True)))
        if described
        else None
    )


@dataclass
class CountingDataset:
    """Checked scenes as samples. `augmentation` holds the probabilities of tiling, colour jitter and mirroring.

    With `on_device`, a sample's picture is uint8 and its augmentation is only drawn: `augmented` finishes the batch.
    """

    scenes: list[Scene]
    config: LocaConfig
    num_exemplars: int | None  # the most boxes that the model is shown: 0 for none, None for all
    augmentation: tuple[float, ...] | None = None
    lenders: Sequence[
        Scene
    ] = ()  # checked scenes with boxes, for those that have none of their own
    labelled: bool = True
    on_device: bool = False

    def __post_init__(self) -> None:
        self.names = [scene.name for scene in self.scenes]
        self.fingerprint = digest(scene.checksum for scene in self.scenes)
        self._lenders: dict[str, list[Scene]] = defaultdict(list)
        for scene in [*self.scenes, *self.lenders]:
            require_few_exemplars(len(scene.boxes[: self.num_exemplars]), scene.where)
            if len(scene.boxes):
                self._lenders[scene.category].append(scene)
        if self.num_exemplars != 0 and not self._lenders:
            raise UserError(
                f"{self.scenes[0].where}: no image of this split has a box, and a few-shot model needs one"
            )

    @functools.cached_property
    def contents(self) -> list[str]:
        return splitter_for(self.scenes).all_contents(self.scenes)

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene, size = self.scenes[index], self.config.image_size
        picture = open_image(scene.image)
        image, boxes = transforms.resize(picture, scene.boxes[: self.num_exemplars], size)
        sample: dict[str, Any] = {"index": index}
        if self.labelled:
            # The blur follows the first three boxes, however many the model is shown.
            sizes = (
                scene.boxes[:3, 2:] - scene.boxes[:3, :2] if len(scene.boxes) else np.zeros((1, 2))
            )
            sample["target"] = transforms.density_map(
                scene.points, sizes.mean(0), picture.size, size
            )
        if self.on_device:
            sample["layout"], sample["colours"] = transforms.draw(*self.augmentation or (0, 0))
            boxes = sample["layout"].move(boxes, size)
        elif self.augmentation:
            image, sample["target"], boxes = transforms.augment(
                image, sample["target"], boxes, *self.augmentation
            )
        if self.num_exemplars != 0 and not len(
            boxes
        ):  # nothing here to point at: show what is being looked for
            lenders = self._lenders.get(scene.category) or next(iter(self._lenders.values()))
            lender = lenders[int(torch.randint(len(lenders), ())) if self.augmentation else 0]
            reference, boxes = transforms.resize(
                open_image(lender.image), lender.boxes[: self.num_exemplars], size
            )
            sample["reference"] = transforms.normalise(reference)
        image = image.mul_(255).round_().byte() if self.on_device else transforms.normalise(image)
        return sample | {"image": image, "boxes": boxes}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `inputs`, which are the model's keyword arguments, the samples' `index` [B] and `target` [B, 1, H, W]."""
    inputs: dict[str, Tensor] = {"images": torch.stack([sample["image"] for sample in samples])}
    counts = torch.tensor([len(sample["boxes"]) for sample in samples])
    if counts.any():
        real = torch.arange(int(counts.max())) < counts[:, None]
        slots = (
            torch.arange(real.shape[1]) * real
        )  # padding repeats the first box, which no maximum can notice
        inputs["boxes"] = torch.stack(
            [sample["boxes"][row] for sample, row in zip(samples, slots, strict=True)]
        )
        if not real.all():
            inputs["box_mask"] = real
    if borrowers := [position for position, sample in enumerate(samples) if "reference" in sample]:
        inputs["references"] = torch.stack(
            [samples[position]["reference"] for position in borrowers]
        )
        inputs["sources"] = torch.arange(len(samples))
        inputs["sources"][borrowers] = len(samples) + torch.arange(len(borrowers))
    batch: dict[str, Any] = {
        "inputs": inputs,
        "index": torch.tensor([sample["index"] for sample in samples]),
    }
    if "layout" in samples[0]:
        batch |= {
            "layouts": [s["layout"] for s in samples],
            "colours": torch.cat([s["colours"] for s in samples]),
        }
    return batch | (
        {"target": torch.stack([sample["target"] for sample in samples])}
        if "target" in samples[0]
        else {}
    )


def augmented(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a batch of `on_device` samples as the model and the loss take it."""
    inputs = batch["inputs"]
    images, target = transforms.augment_batch(
        inputs["images"] / 255, batch["target"], batch["layouts"], batch["colours"]
    )
    return {
        "inputs": inputs | {"images": transforms.normalise(images)},
        "index": batch["index"],
        "target": target,
    }
