"""A detector's samples: images and tokens, or a frozen network's candidates from a cache."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from common.cache import ArrayCache
from common.errors import UserError
from common.images import open_image
from common.samples import digest

from ..data import ImageSet, Queries
from ..phrases import mirror
from ..query import Query
from .detector_networks import Candidates, Preprocessor

_CACHE_VERSION = "1"


class DetectorImages(ImageSet):
    """Each image's cached `candidates` if there are any, and otherwise its `question`."""

    def __init__(
        self, queries: list[Query], preprocessor: Preprocessor, network: str, cache: Path | None
    ) -> None:
        """`network` is the digest of its weights."""
        super().__init__(queries)
        self.preprocessor = preprocessor
        self.tokens = preprocessor.tokenize([query.phrase for query in queries])
        self.cache = ArrayCache(cache)
        self.model_key = digest([network, json.dumps(preprocessor.image_settings())])
        self.fingerprint += network

    def key(self, numbers: list[int]) -> str:
        """Name all that the candidates of one image's queries depend on."""
        tokens = [self.tokens[number] for number in numbers]
        return f"{self.model_key} {self.queries[numbers[0]].picture_id} {tokens}"

    def cached(self, numbers: list[int]) -> Candidates | None:
        record = self.cache.find(self.key(numbers), _CACHE_VERSION)
        if record is None:
            return None
        return Candidates(*(torch.from_numpy(record[name][0]) for name in Candidates._fields))

    def sample(self, numbers: list[int]) -> dict[str, Any]:
        candidates = self.cached(numbers)
        if candidates is not None:
            return {"numbers": numbers, "candidates": candidates}

        image = open_image(self.queries[numbers[0]].image)
        question = self.preprocessor.question(image, [self.tokens[number] for number in numbers])
        return {"numbers": numbers, "question": question, "key": self.key(numbers)}

    def collate(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        return {"samples": samples}  # images differ in size, and in their number of phrases


def store(cache: Path, key: str, candidates: Candidates) -> None:
    """Keep an image's candidates in one file, as a record with a field for each tensor."""
    parts = {name: part.cpu().numpy() for name, part in candidates._asdict().items()}
    record = np.zeros(1, [(name, "float32", part.shape) for name, part in parts.items()])
    for name, part in parts.items():
        record[name][0] = part
    ArrayCache(cache).put(key, _CACHE_VERSION, record)


class _Phrases(Queries):
    """A training sample for each phrase, with its `target`: corners in fractions of the image."""

    def __init__(self, queries: list[Query]) -> None:
        super().__init__(queries)
        self.names = [f"{query.name} ({query.phrase})" for query in queries]

    def __len__(self) -> int:
        return len(self.queries)


class CachedPhrases(_Phrases):
    """For a frozen network. The cache of `images` must be full by the time that this is read."""

    def __init__(self, images: DetectorImages, repeats: int) -> None:
        super().__init__(images.queries * repeats)
        self.images = images

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = index % len(self.images.queries)
        group = self.images.groups[self.images.group_of[number]]
        candidates = self.images.cached(group)
        if candidates is None:
            raise UserError(
                f"{self.images.cache.folder} has lost the features of {self.names[index]}; "
                "the same command computes them again, in a folder that all processes must share"
            )
        one = candidates.of_phrase(group.index(number))
        return {"candidates": one, "target": target_of(self.queries[index])}

    @staticmethod
    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        candidates = Candidates.join([sample["candidates"] for sample in samples])
        target = torch.stack([sample["target"] for sample in samples])
        return {"inputs": {"candidates": candidates}, "target": target}


class ImagePhrases(_Phrases):
    """For a network that is trained. `flip` is the probability of mirroring image and phrase."""

    def __init__(self, queries: list[Query], preprocessor: Preprocessor, flip: float) -> None:
        super().__init__(queries)
        self.preprocessor = preprocessor
        self.flip = flip
        phrases = [query.phrase for query in queries]
        self.tokens = preprocessor.tokenize(phrases)
        self.mirrored_tokens = preprocessor.tokenize(list(map(mirror, phrases)), warn=False)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = open_image(self.queries[index].image)
        target = target_of(self.queries[index])
        tokens = self.tokens[index]

        if random.random() < self.flip:
            image = ImageOps.mirror(image)
            target[[0, 2]] = 1 - target[[2, 0]]
            tokens = self.mirrored_tokens[index]
        return {"question": self.preprocessor.question(image, [tokens]), "target": target}

    @staticmethod
    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        questions = [sample["question"] for sample in samples]
        target = torch.stack([sample["target"] for sample in samples])
        return {"inputs": {"questions": questions}, "target": target}


def target_of(query: Query) -> Tensor:
    """Return a checked query's box [4] in fractions of its image."""
    return (torch.tensor(query.box) / torch.tensor(query.size).tile(2)).float()
