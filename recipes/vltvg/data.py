"""Queries as the model sees them: splits, augmented samples, pictures with all their phrases, and batches."""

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


class Pictures(Splitter[Query]):
    """Splits queries by whole pictures, in the order of their digests."""

    def __init__(self, queries: Sequence[Query], skip_bad: bool = False) -> None:
        super().__init__(
            lambda query: query.name,
            lambda query: [query.image],
            benchmark=bool(benchmark_of(queries)),
        )
        self.skip_bad = skip_bad

    def require_apart(self, splits: Mapping[str, Sequence[Query]], source: object) -> None:
        repeats = {"trainval"} if "train" in splits else set()
        super().require_apart(
            {name: queries for name, queries in splits.items() if name not in repeats}, source
        )

    def hold_out(self, items: Sequence[Query], size: float) -> tuple[list[Query], list[Query]]:
        return hold_out(checked(items, self.skip_bad), size, lambda query: query.picture_id)


def benchmark_of(queries: Iterable[Query]) -> str:
    """Return the name of the published dataset that the queries are from, or "" for a user's own."""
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
    """Return the two named splits, checked. If the data lacks "val", whole pictures of the first are held out."""
    train = named(splits, names[0], source)
    pictures = Pictures(train, skip_bad)
    pictures.require_apart(splits, source)
    if names[1] == "val" and ("val" not in splits or names[0] in ("trainval", "val")):
        log.info(f"validating on pictures held out of {names[0]} (--val_size {val_size:g})")
        return pictures.hold_out(train, val_size)
    if names[1] == names[0]:
        log.warning(
            f"validating on {names[0]}, the training split: scores show the fit, not what generalises"
        )
    elif names[1].startswith("test"):
        raise UserError(f"--val_split {names[1]} would pick the best model on test data")
    return checked(train, skip_bad), select(splits, names[1], source, skip_bad)


def mean_box(queries: Sequence[Query]) -> list[float]:
    """Return the mean of checked queries' boxes, as x1, y1, x2, y2 in fractions of the picture."""
    boxes, sizes = (
        np.array([query.box for query in queries]),
        np.array([query.size for query in queries]),
    )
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


class _Queries:
    """What tells a run that its queries have changed, and what an export remembers of them."""

    def __init__(self, queries: list[Query]) -> None:
        self.queries = queries
        self.fingerprint = digest(
            f"{query.picture_id} {query.box} {query.phrase}" for query in queries
        )

    @functools.cached_property
    def contents(self) -> list[str]:
        return Pictures(self.queries).all_contents(self.queries)


class Canvases(_Queries):
    """One augmented picture for each checked query, with its `target` box and whether it was `mirrored`.

    With `on_device`, a sample's `colours` are only drawn, and `augmented` applies them to its batch.
    """

    def __init__(
        self,
        queries: list[Query],
        canvas: int,
        augmentation: transforms.Augmentation,
        on_device: bool = False,
    ) -> None:
        super().__init__(queries)
        self.canvas, self.augmentation, self.on_device = canvas, augmentation, on_device
        self.names = [f"{query.name} ({query.phrase})" for query in queries]

    def __len__(self) -> int:
        return len(self.queries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        query = self.queries[index]
        may_crop = not phrases.names_a_position(query.phrase)
        arguments = (
            open_image(query.image),
            np.array(query.box),
            self.canvas,
            self.augmentation,
            may_crop,
        )
        sample: dict[str, Any] = {"phrase": query.phrase}
        if self.on_device:
            image, region, box, mirrored, sample["colours"] = transforms.arrange(*arguments)
        else:
            image, region, box, mirrored = transforms.augment(*arguments)
        target = torch.from_numpy(
            np.concatenate([(box[:2] + box[2:]) / 2, box[2:] - box[:2]]) / self.canvas
        ).float()
        return sample | {"image": image, "region": region, "target": target, "mirrored": mirrored}


class TrainingSet(Canvases):
    def __init__(
        self,
        queries: list[Query],
        model: Vltvg,
        augmentation: transforms.Augmentation,
        on_device: bool = False,
    ) -> None:
        super().__init__(queries, model.config.image_size, augmentation, on_device)
        self.tokens = tokenize(
            model.tokenizer, [query.phrase for query in queries], model.config.max_tokens
        )
        mirrored = [phrases.mirror(query.phrase) for query in queries]
        self.mirrored_tokens = tokenize(
            model.tokenizer, mirrored, model.config.max_tokens, warn=False
        )

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = super().__getitem__(index)
        return sample | {
            "tokens": [(self.mirrored_tokens if sample["mirrored"] else self.tokens)[index]]
        }


class PictureSet(_Queries):
    """One sample for each picture, with all of its phrases, so that it is decoded and encoded once."""

    def __init__(self, queries: list[Query], model: Vltvg) -> None:
        super().__init__(queries)
        self.canvas = model.config.image_size
        self.tokens = tokenize(
            model.tokenizer, [query.phrase for query in queries], model.config.max_tokens
        )
        groups: dict[str, list[int]] = defaultdict(list)
        for index, query in enumerate(queries):
            groups[query.picture_id].append(index)
        self.groups = list(groups.values())
        self.names = [
            ", ".join(dict.fromkeys(queries[index].name for index in group))
            for group in self.groups
        ]
        self.group_of = {
            index: number for number, group in enumerate(self.groups) for index in group
        }

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.sample(self.groups[index])

    def budget(self, index: int) -> int:
        """Return a query's share of the bytes of its image, which is what its picture for viewing may take."""
        image = self.queries[index].image
        return size_on_disk(image) // len(self.groups[self.group_of[index]])

    def sample(self, indices: list[int]) -> dict[str, Any]:
        """Return the sample of some queries about one picture."""
        image, region = transforms.centre(open_image(self.queries[indices[0]].image), self.canvas)
        return {
            "image": image,
            "region": region,
            "tokens": [self.tokens[i] for i in indices],
            "indices": indices,
        }


def calibration_pixels(queries: list[Query], model: Vltvg) -> Tensor:
    """Return the backbone's input for a few pictures spread over `queries`: 64 on a small canvas, 4 on the paper's."""
    canvas = model.config.image_size
    count = min(len(queries), 64, max(4, 512**2 // canvas**2))
    chosen = queries[:: len(queries) // count][:count]
    images, regions = zip(
        *(transforms.centre(open_image(query.image), canvas) for query in chosen), strict=True
    )
    return model.normalise(torch.stack(images), torch.stack(regions))[0]


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return `inputs`, the model's keyword arguments, for B pictures and P phrases, padded to the longest of those.

    Training adds `target` [B, 4]. Evaluation adds each phrase's query, `indices` [P], and picture, `sources` [P].
    """
    tokens = [torch.tensor(ids) for sample in samples for ids in sample["tokens"]]
    padded = pad_sequence(tokens, batch_first=True)
    inputs: dict[str, Tensor] = {
        # Stacked with the channels last, as the backbone wants them.
        "images": torch.stack([sample["image"].permute(1, 2, 0) for sample in samples]).permute(
            0, 3, 1, 2
        ),
        "regions": torch.stack([sample["region"] for sample in samples]),
        "tokens": padded,
        "token_mask": torch.arange(padded.shape[1]) < torch.tensor([[len(ids)] for ids in tokens]),
    }
    if "target" in samples[0]:
        stacked = [name for name in ("target", "colours") if name in samples[0]]
        return {"inputs": inputs} | {
            name: torch.stack([sample[name] for sample in samples]) for name in stacked
        }
    pairs = torch.tensor(
        [(index, source) for source, sample in enumerate(samples) for index in sample["indices"]]
    )
    return {"inputs": inputs, "indices": pairs[:, 0], "sources": pairs[:, 1]}


def augmented(batch: dict[str, Any]) -> dict[str, Any]:
    """Return the model's keyword arguments for a batch of `on_device` samples, with their colour jitter done."""
    inputs: dict[str, Any] = batch["inputs"]
    return inputs | {
        "images": transforms.recolour(inputs["images"], inputs["regions"], batch["colours"])
    }
