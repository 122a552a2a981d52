"""Queries as a model sees them: splits, augmented samples, images with their phrases, batches."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.errors import UserError
from common.images import open_image, size_on_disk
from common.samples import digest, hold_out
from common.splits import Splitter

from . import phrases, transforms
from .model import Vltvg
from .query import Query, checked
from .readers import Splits
from .text import tokenize

log = logging.getLogger(__name__)


class ImageSplitter(Splitter[Query]):
    """Splits queries by whole images, in the order of their digests."""

    def __init__(self, queries: Sequence[Query], skip_bad: bool = False) -> None:
        official = bool(benchmark_of(queries))
        super().__init__(lambda query: query.name, lambda query: [query.image], benchmark=official)
        self.skip_bad = skip_bad

    def require_apart(self, splits: Mapping[str, Sequence[Query]], source: object) -> None:
        distinct = dict(splits)
        if "train" in splits:
            distinct.pop("trainval", None)  # it repeats two others
        super().require_apart(distinct, source)

    def hold_out(self, items: Sequence[Query], size: float) -> tuple[list[Query], list[Query]]:
        return hold_out(checked(items, self.skip_bad), size, lambda query: query.picture_id)


def benchmark_of(queries: Iterable[Query]) -> str:
    """Return the published dataset that the queries are from, or "" for a user's own."""
    return next((query.benchmark for query in queries if query.benchmark), "")


def named(splits: Splits, name: str, source: str) -> list[Query]:
    """Return a split. "trainval" is train and val together, unless the data has its own."""
    parts = ["train", "val"] if name == "trainval" and name not in splits else [name]
    if not splits.keys() >= set(parts):
        raise UserError(f"{source} has no {name} split, only {', '.join(splits)}")
    return [query for part in parts for query in splits[part]]


def select(splits: Splits, name: str, source: str, skip_bad: bool) -> list[Query]:
    return checked(named(splits, name, source), skip_bad)


def train_and_val(
    splits: Splits, names: tuple[str, str], source: str, val_size: float, skip_bad: bool
) -> tuple[list[Query], list[Query]]:
    """Return the two named splits, checked. Without a "val", images of the first are held out."""
    train_name, val_name = names
    train = named(splits, train_name, source)
    splitter = ImageSplitter(train, skip_bad)
    splitter.require_apart(splits, source)

    has_unseen_val = "val" in splits and train_name not in ("trainval", "val")
    if val_name == "val" and not has_unseen_val:
        log.info(f"validating on images held out of {train_name} (--val_size {val_size:g})")
        return splitter.hold_out(train, val_size)

    if val_name == train_name:
        log.warning(
            f"validating on {train_name}, the training split: "
            "scores show the fit, not what generalises"
        )
    elif val_name.startswith("test"):
        raise UserError(f"--val_split {val_name} would pick the best model on test data")
    return checked(train, skip_bad), select(splits, val_name, source, skip_bad)


def mean_box(queries: Sequence[Query]) -> list[float]:
    """Return the mean of checked queries' boxes, as x1, y1, x2, y2 in fractions of the image."""
    boxes = np.array([query.box for query in queries])
    sizes = np.array([query.size for query in queries])
    fractions: list[float] = (boxes / np.tile(sizes, 2)).mean(0).tolist()
    return fractions


def shuffle_phrases(queries: Sequence[Query], seed: int) -> list[Query]:
    """Give each box another sample's phrase. What accuracy remains does not come from reading."""
    order = np.random.default_rng(seed).permutation(len(queries)).tolist()
    lender = dict(zip(order, order[1:] + order[:1], strict=True))
    return [
        dataclasses.replace(query, phrase=queries[lender[index]].phrase)
        for index, query in enumerate(queries)
    ]


class Queries:
    """What tells a run that its queries have changed, and what an export remembers of them."""

    def __init__(self, queries: list[Query]) -> None:
        self.queries = queries
        self.fingerprint = digest(
            f"{query.picture_id} {query.box} {query.phrase}" for query in queries
        )

    @functools.cached_property
    def contents(self) -> list[str]:
        return ImageSplitter(self.queries).all_contents(self.queries)


class Canvases(Queries):
    """An augmented image for each checked query, its `target` box, and whether it is `mirrored`.

    With `on_device`, a sample's `colours` are only drawn, and `augmented` applies them to a batch.
    """

    def __init__(
        self,
        queries: list[Query],
        canvas: int,
        augmentation: transforms.Augmentation,
        on_device: bool = False,
    ) -> None:
        super().__init__(queries)
        self.canvas = canvas
        self.augmentation = augmentation
        self.on_device = on_device
        self.names = [f"{query.name} ({query.phrase})" for query in queries]

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        query = self.queries[index]
        may_crop = not phrases.names_a_position(query.phrase)
        placed = transforms.arrange(
            open_image(query.image), np.array(query.box), self.canvas, self.augmentation, may_crop
        )

        start, end = placed.box[:2], placed.box[2:]
        target = np.concatenate([(start + end) / 2, end - start]) / self.canvas  # cx, cy, w, h
        sample = {
            "phrase": query.phrase,
            "image": placed.image,
            "region": placed.region,
            "target": torch.from_numpy(target).float(),
            "mirrored": placed.mirrored,
        }
        if self.on_device:
            sample["colours"] = placed.colours
        else:
            sample["image"] = placed.recoloured()
        return sample


class TrainingSet(Canvases):
    """`Canvases` with the tokens of each phrase, whose sides follow the mirroring."""

    def __init__(
        self,
        queries: list[Query],
        model: Vltvg,
        augmentation: transforms.Augmentation,
        on_device: bool = False,
    ) -> None:
        super().__init__(queries, model.config.image_size, augmentation, on_device)
        plain = [query.phrase for query in queries]
        mirrored = [phrases.mirror(phrase) for phrase in plain]
        max_tokens = model.config.max_tokens
        self.tokens = tokenize(model.tokenizer, plain, max_tokens)
        self.mirrored_tokens = tokenize(model.tokenizer, mirrored, max_tokens, warn=False)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = super().__getitem__(index)
        tokens = self.mirrored_tokens if sample["mirrored"] else self.tokens
        return sample | {"tokens": [tokens[index]]}


class ImageSet(Queries):
    """One sample for each image, with all of its phrases, so that it is decoded and encoded once.

    A model's own preprocessing goes into `sample` and `collate`.
    """

    def __init__(self, queries: list[Query]) -> None:
        super().__init__(queries)
        by_image: dict[str, list[int]] = defaultdict(list)
        for number, query in enumerate(queries):
            by_image[query.picture_id].append(number)
        self.groups = list(by_image.values())  # each sample's queries

        self.names = []
        self.group_of: dict[int, int] = {}  # each query's sample
        for index, group in enumerate(self.groups):
            self.names.append(", ".join(dict.fromkeys(queries[number].name for number in group)))
            self.group_of |= dict.fromkeys(group, index)

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.sample(self.groups[index])

    def budget(self, number: int) -> int:
        """Return the bytes that a query's picture may take: its part of its image's."""
        phrases_on_image = len(self.groups[self.group_of[number]])
        return size_on_disk(self.queries[number].image) // phrases_on_image

    def sample(self, numbers: list[int]) -> dict[str, Any]:
        """Return the sample of some queries about one image."""
        raise NotImplementedError

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        raise NotImplementedError


class PictureSet(ImageSet):
    """VLTVG's inputs: each image centred on its canvas, and the tokens of its phrases."""

    def __init__(self, queries: list[Query], model: Vltvg) -> None:
        super().__init__(queries)
        self.canvas = model.config.image_size
        texts = [query.phrase for query in queries]
        self.tokens = tokenize(model.tokenizer, texts, model.config.max_tokens)

    def sample(self, numbers: list[int]) -> dict[str, Any]:
        image, region = transforms.centre(open_image(self.queries[numbers[0]].image), self.canvas)
        tokens = [self.tokens[number] for number in numbers]
        return {"image": image, "region": region, "tokens": tokens, "indices": numbers}

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        return collate(samples)


def calibration_pixels(queries: list[Query], model: Vltvg) -> Tensor:
    """Return the backbone's input for a few of the images: 64 on a small canvas, 4 on a large."""
    canvas = model.config.image_size
    count = min(len(queries), 64, max(4, 512**2 // canvas**2))
    chosen = queries[:: len(queries) // count][:count]

    centred = [transforms.centre(open_image(query.image), canvas) for query in chosen]
    images, regions = zip(*centred, strict=True)
    pixels, _ = model.normalise(torch.stack(images), torch.stack(regions))
    return pixels


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `inputs`, the model's keyword arguments, for B images and P padded phrases.

    Training adds `target` [B, 4]. Evaluation adds each phrase's query, `indices` [P], and its
    image, `sources` [P].
    """

    def stack(name: str) -> Tensor:
        return torch.stack([sample[name] for sample in samples])

    # In memory the channels come last, as the backbone wants them.
    images = torch.stack([sample["image"].permute(1, 2, 0) for sample in samples])
    tokens = [torch.tensor(ids) for sample in samples for ids in sample["tokens"]]
    padded = pad_sequence(tokens, batch_first=True)
    lengths = torch.tensor([len(ids) for ids in tokens])
    inputs = {
        "images": images.permute(0, 3, 1, 2),
        "regions": stack("region"),
        "tokens": padded,
        "token_mask": torch.arange(padded.shape[1]) < lengths[:, None],
    }

    if "target" in samples[0]:
        labels: list[str] = [name for name in ("target", "colours") if name in samples[0]]
        return {"inputs": inputs, **{name: stack(name) for name in labels}}

    indices = [number for sample in samples for number in sample["indices"]]
    sources = [source for source, sample in enumerate(samples) for _ in sample["indices"]]
    return {"inputs": inputs, "indices": torch.tensor(indices), "sources": torch.tensor(sources)}


def augmented(batch: dict[str, Any]) -> dict[str, Any]:
    """Return the model's keyword arguments for a batch of `on_device` samples, colour-jittered."""
    inputs: dict[str, Any] = batch["inputs"]
    images = transforms.recolour(inputs["images"], inputs["regions"], batch["colours"])
    return inputs | {"images": images}
