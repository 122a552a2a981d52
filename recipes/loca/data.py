"""Scenes as the models see them: splits, exemplars, and LOCA's targets and batches."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import colour
from common.annotations import Hints
from common.errors import UserError
from common.images import open_image
from common.samples import digest, refuse, usable
from common.split_names import split_named
from common.splits import Splitter, overlap_is_allowed

from . import transforms
from .model import Exemplars, Loca, LocaConfig
from .readers import NO_HINTS, parse_boxes, read_dataset, read_inputs
from .scale import size_from_dots
from .scene import Scene, check, check_each, require_few_exemplars, spread

log = logging.getLogger(__name__)

# Choosing and checking scenes


def splitter_for(scenes: Sequence[Scene]) -> Splitter[Scene]:
    """Return the rules that keep splits apart, and hold out the groups of `scenes` whole."""
    has_groups = len(set(map(group_of, scenes))) > 1 and not overlap_is_allowed()
    return Splitter(
        name=lambda scene: scene.name,
        files=lambda scene: [scene.image],
        group=group_of if has_groups else None,
        benchmark=is_official(scenes),
    )


def group_of(scene: Scene) -> str:
    """Return the slide or session of an image: its `group`, or else its folder, or else itself."""
    return scene.group or _folder_of(scene) or scene.name


def _folder_of(scene: Scene) -> str:
    folders = scene.name.split("/")[:-1]
    return "/".join(name for name in folders if not split_named(name))


def require_groups_apart(splits: dict[str, list[Scene]], source: str) -> None:
    """Refuse a `group` that the user's own splits divide, and warn of such a folder."""
    homes: dict[str, str] = {}
    divided = {}
    for split, scenes in splits.items():
        for scene in scenes:
            home = homes.setdefault(group_of(scene), split)
            if home != split and (scene.group or _folder_of(scene)):
                divided[group_of(scene)] = scene, f"in both {home} and {split}"
    if not divided:
        return

    group, (scene, places) = next(iter(divided.items()))
    problem = f"{len(divided)} group(s) are in two splits, such as {group} {places}"
    if scene.group and not overlap_is_allowed():
        refuse(UserError(f"{source}: {problem}. Keep each in one, or give --allow_overlap"))
    elif scene.group or len(homes) > 1:  # one folder for all images is no group
        log.warning(f"the score may be too good, as {problem}")


def require_objects(scenes: Sequence[Scene], source: object) -> None:
    if not any(len(scene.points) for scene in scenes):
        raise UserError(
            f"{source}: the labels of all {len(scenes)} image(s) have no objects. "
            "docs/data.md shows the labels that are read"
        )


def is_official(scenes: Sequence[Scene]) -> bool:
    return any(scene.official for scene in scenes)


def category_of(scenes: Sequence[Scene], asked: str | None) -> str:
    """Return the class that the scenes count: its name, `all`, `each`, or "" if it has none."""
    names = {scene.category for scene in scenes}
    if len(names) > 1 or asked == "each":
        return "each"
    return names.pop()


def read_splits(
    source: str,
    category: str | None,
    val_size: float,
    training: bool,
    strict: bool = False,
    hints: Hints = NO_HINTS,
) -> dict[str, list[Scene]]:
    """Return unchecked scenes by split. If none is for validation, some training images are.

    With `strict`, holding out more images than remain for training is a problem.
    """
    given = read_dataset(source, category, hints=hints)
    require_groups_apart(given, source)
    splits = given
    train_images = {scene.name for scene in given.get("train", [])}
    if training or len(train_images) > max(1, val_size):
        splitter = splitter_for(given.get("train") or next(iter(given.values())))
        splits = splitter.for_training(given, val_size, source)
        if "val" in splits and "val" not in given:
            _balance(splits, val_size, splitter.group is not None, strict)

    sizes = ", ".join(f"{len(scenes)} {split}" for split, scenes in splits.items())
    log.info(f"data: {sizes} from {source}")
    return splits


def _balance(splits: dict[str, list[Scene]], val_size: float, grouped: bool, strict: bool) -> None:
    """See to it that most images are trained on, after some have been held out."""
    train, val = (len({scene.name for scene in splits[name]}) for name in ("train", "val"))
    if train < val and grouped and val_size <= 0.5:  # a large group was drawn
        splits["train"], splits["val"] = splits["val"], splits["train"]
    elif train < val and strict:
        problem = f"leaves {train} image(s) for training and holds out {val}"
        refuse(UserError(f"--val_size {val_size:g} {problem}; give a smaller one, such as 0.2"))

    groups = sorted(set(map(group_of, splits["val"])))
    if grouped:
        log.info(f"held out {len(groups)} whole group(s), such as {groups[0]}")
    elif splits["val"][0].group and not overlap_is_allowed():
        log.warning(f"the score may be too good, as all images are of one group, {groups[0]}")


def checked(scenes: Sequence[Scene], object_size: float | None, skip_bad: bool) -> list[Scene]:
    """Check labelled scenes. Those with only dots get exemplars of `object_size`, or a guess."""
    results = check_each(scenes)
    dotted = {
        index: scene
        for index, scene in enumerate(results)
        if isinstance(scene, Scene) and is_dotted(scene)
    }
    if dotted and object_size is None:
        object_size = size_from_dots(list(dotted.values()))
        log.info(f"the dots mark objects of about {object_size:g} pixels (--object_size sets it)")
    for index, scene in dotted.items():
        results[index] = _with_boxes(scene, object_size or 0)
    return usable(results, skip_bad)


def is_dotted(scene: Scene) -> bool:
    return len(scene.points) > 0 and not len(scene.boxes)


def _with_boxes(scene: Scene, side: float) -> Scene | UserError:
    """Put boxes around the middle dots, where no border cuts an object."""
    assert scene.size is not None
    if side > max(scene.size):
        return UserError(
            f"{scene.where}: --object_size {side:g} is larger than its image, {scene.size}"
        )
    distances = np.square(scene.points - np.divide(scene.size, 2)).sum(1)
    middle = scene.points[np.argsort(distances, kind="stable")[:16]]
    return dataclasses.replace(scene, boxes=np.hstack([middle - side / 2, middle + side / 2]))


# Exemplars that many images share


def given_exemplars(boxes: list[str], image: str | None, inputs: Sequence[Scene]) -> list[Scene]:
    """Return the scene that `--boxes` are on, in a list that is empty if there are none."""
    if not boxes:
        if image:
            raise UserError("--exemplar_image needs --boxes")
        return []
    if image:
        inputs = read_inputs(image)
    if not inputs:
        raise UserError("outside --mode predict, --boxes needs --exemplar_image")

    scene = inputs[0]
    log.info(f"exemplars: --boxes on {scene.image}")
    where = f"--boxes on {scene.image}"
    return [check(dataclasses.replace(scene, boxes=parse_boxes(boxes), where=where))]


def spread_exemplars(scenes: Sequence[Scene], count: int) -> list[Scene]:
    """Return `count` scenes spread evenly over those with objects, with one exemplar each."""
    filled = [scene for scene in scenes if len(scene.boxes) or len(scene.points)]
    if len(filled) < count:
        raise UserError(
            f"--shared_exemplars {count} needs as many training images with objects; "
            f"there are {len(filled)}"
        )
    return first_boxes(spread(filled, count), 1)


def first_boxes(scenes: Sequence[Scene], count: int | None) -> list[Scene]:
    return [dataclasses.replace(scene, boxes=scene.boxes[:count]) for scene in scenes]


def describe(model: Loca, scenes: Sequence[Scene], device: torch.device) -> Exemplars | None:
    """Return the tokens of all the scenes' boxes as one set of exemplars; None without scenes."""
    if not scenes:
        return None
    described = []
    for scene in scenes:
        size = model.config.image_size
        image, boxes = transforms.resize(open_image(scene.image), scene.boxes, size)
        described.append(model.describe(colour.normalise(image).to(device), boxes.to(device)))
    return Exemplars.join(described)


# Datasets


class SceneSet:
    """What a run asks of a dataset that is made of checked `scenes`."""

    scenes: list[Scene]

    @functools.cached_property
    def names(self) -> list[str]:
        return [scene.name for scene in self.scenes]

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(scene.checksum for scene in self.scenes)

    @functools.cached_property
    def contents(self) -> list[str]:
        return splitter_for(self.scenes).all_contents(self.scenes)

    def __len__(self) -> int:
        return len(self.scenes)


@dataclass
class Inputs(SceneSet):
    """Scenes to count in. `load` makes the sample of an index, and a batch is a list of them."""

    scenes: list[Scene]
    load: Callable[[int], Any]

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


@dataclass
class CountingDataset(SceneSet):
    """LOCA's samples. `augmentation` has the probabilities of a mosaic, colour jitter and a flip.

    With `on_device`, a sample's image is uint8 and its augmentation is only drawn: `augmented`
    finishes the batch. `blank` is the probability of an empty image in a scene's place, and
    `shift` that of a cyclic shift, which is only for a model that takes no boxes.
    """

    scenes: list[Scene]
    config: LocaConfig
    num_exemplars: int | None  # the most boxes that the model is shown: 0 for none, None for all
    augmentation: tuple[float, ...] | None = None
    labelled: bool = True
    on_device: bool = False
    blank: float = 0.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        for scene in self.scenes:
            require_few_exemplars(len(scene.boxes[: self.num_exemplars]), scene.where)
        self.lenders = Lenders(self.scenes, needed=self.num_exemplars != 0)

    def __getitem__(self, index: int) -> dict[str, Any]:
        scene = self.scenes[index]
        size = self.config.image_size
        original = open_image(scene.image)
        if self.blank and torch.rand(()) < self.blank:
            rng = np.random.default_rng(np.random.randint(2**31))
            original = transforms.blank_image(original, rng)
            scene = dataclasses.replace(scene, points=scene.points[:0], boxes=scene.boxes[:0])

        image, boxes = transforms.resize(original, scene.boxes[: self.num_exemplars], size)
        sample: dict[str, Any] = {"index": index}
        if self.labelled:
            sample["target"] = self._target(scene, original.size)

        # Tiles of a large image have borders anywhere, and a stitched scan has seams inside.
        if self.shift and torch.rand(()) < self.shift:
            offsets = torch.randint(size, (2,)).tolist()
            image = image.roll(offsets, (1, 2))
            sample["target"] = sample["target"].roll(offsets, (1, 2))

        if self.on_device:
            sample["layout"], sample["colours"] = transforms.draw(*self.augmentation or (0, 0))
            boxes = sample["layout"].move(boxes, size)
        elif self.augmentation:
            image, sample["target"], boxes = transforms.augment(
                image, sample["target"], boxes, *self.augmentation
            )

        # With nothing here to point at, another image shows what is being looked for.
        if self.num_exemplars != 0 and not len(boxes):
            lender = self.lenders.for_scene(scene, at_random=bool(self.augmentation))
            lent_boxes = lender.boxes[: self.num_exemplars]
            reference, boxes = transforms.resize(open_image(lender.image), lent_boxes, size)
            sample["reference"] = colour.normalise(reference)

        if self.on_device:
            sample["image"] = image.mul_(255).round_().byte()
        else:
            sample["image"] = colour.normalise(image)
        return sample | {"boxes": boxes}

    def _target(self, scene: Scene, image_size: tuple[int, int]) -> Tensor:
        # The blur follows the first three boxes, however many the model is shown.
        sides = np.zeros((1, 2))
        if len(scene.boxes):
            sides = scene.boxes[:3, 2:] - scene.boxes[:3, :2]
        size = self.config.image_size
        return transforms.density_map(scene.points, sides.mean(0), image_size, size)


class Lenders:
    """The scenes that have boxes, for those of their class that have none."""

    def __init__(self, scenes: Sequence[Scene], needed: bool) -> None:
        self._by_class: dict[str, list[Scene]] = defaultdict(list)
        for scene in scenes:
            if len(scene.boxes):
                self._by_class[scene.category].append(scene)
        if needed and not self._by_class:
            raise UserError(
                f"{scenes[0].where}: no image of this split has a box, "
                "and a few-shot model needs one"
            )

    def for_scene(self, scene: Scene, at_random: bool = False) -> Scene:
        """Return the scene whose boxes it uses, which is itself if it has any."""
        if len(scene.boxes):
            return scene
        lenders = self._by_class.get(scene.category) or next(iter(self._by_class.values()))
        if at_random:
            return lenders[int(torch.randint(len(lenders), ()))]
        return lenders[0]


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return LOCA's keyword arguments as `inputs`, with `index` [B] and `target` [B, 1, H, W]."""

    def stacked(key: str) -> Tensor:
        return torch.stack([sample[key] for sample in samples if key in sample])

    inputs = {"images": stacked("image")}

    # An image with fewer boxes repeats its first one, which no maximum can notice.
    counts = torch.tensor([len(sample["boxes"]) for sample in samples])
    if counts.any():
        slots = torch.arange(int(counts.max()))
        is_real = slots < counts[:, None]
        pairs = zip(samples, slots * is_real, strict=True)
        inputs["boxes"] = torch.stack([sample["boxes"][chosen] for sample, chosen in pairs])
        if not is_real.all():
            inputs["box_mask"] = is_real

    borrowers = [position for position, sample in enumerate(samples) if "reference" in sample]
    if borrowers:
        inputs["references"] = stacked("reference")
        inputs["sources"] = torch.arange(len(samples))
        inputs["sources"][borrowers] = len(samples) + torch.arange(len(borrowers))

    batch: dict[str, Any] = {"inputs": inputs}
    batch["index"] = torch.tensor([sample["index"] for sample in samples])
    if "target" in samples[0]:
        batch["target"] = stacked("target")
    if "layout" in samples[0]:
        batch["layouts"] = [sample["layout"] for sample in samples]
        batch["colours"] = torch.cat([sample["colours"] for sample in samples])
    return batch


def augmented(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a batch of `on_device` samples as the model and the loss take it."""
    images, target = transforms.augment_batch(
        batch["inputs"]["images"] / 255, batch["target"], batch["layouts"], batch["colours"]
    )
    inputs = batch["inputs"] | {"images": colour.normalise(images)}
    return {"inputs": inputs, "index": batch["index"], "target": target}
