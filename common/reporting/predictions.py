"""The one writer of predictions. Each batch's rows go to disk, so a stop costs one batch."""

from __future__ import annotations

import heapq
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import broadcast_object_list, gather_object
from PIL import Image
from torch.utils.data import default_collate

from .. import files
from ..engine.loading import Collate, Samples
from ..errors import UserError
from ..images import ImageSource, open_image
from ..results import Picture, for_viewing, save_picture
from ..samples import settle_problems

Row = dict[str, Any]
UNFINISHED = "unfinished"
_SHOWN = 12  # pictures in the report


class Predictions:
    """The rows of one pass over a dataset. Every process must iterate over `batches`."""

    def __init__(
        self,
        samples: Samples,
        collate: Collate | None,
        load: Callable[[Samples, Collate, Sequence[int]], Iterator[Any]],
        journal: Path | None,
        skip_bad: bool,
    ) -> None:
        self._loader = _Tolerant(samples, collate or default_collate)
        self._load = load
        self._skip_bad = skip_bad
        self._journal = journal  # a folder; in training, rows stay in memory
        # A sample's index, a row, and its picture's name and caption.
        self._entries: list[tuple[int, Row, Any]] = []
        self._problems: dict[int, UserError] = {}
        # For the report, where a file's budget need not hold.
        self._sharp: dict[str, Image.Image] = {}

    def batches(self) -> Iterator[tuple[list[int], Any]]:
        """Yield the sample indices and content of those of this process's batches that remain."""
        path = self._journal and self._journal / f"{secrets.token_hex(8)}.jsonl"
        for loaded in self._load(self._loader, self._loader.collate, self._remaining()):
            self._problems |= loaded["problems"]
            if loaded["indices"]:
                yield loaded["indices"], loaded["batch"]
            if path:
                self._append(
                    path, [index for index in loaded["indices"] if index not in self._problems]
                )

        # A bad sample has cost the others nothing, even if it ends the launch here.
        problems = sorted(gather_object(list(self._problems.items())), key=lambda pair: pair[0])
        settle_problems([problem for _, problem in problems], len(self._loader), self._skip_bad)
        self._entries = sorted(gather_object(self._entries), key=lambda entry: entry[0])

    def add(self, index: int, row: Row) -> None:
        """Add a row of JSON values for a sample of this batch. A sample may have any number."""
        self._entries.append((index, row, None))

    def add_picture(
        self,
        number: int,
        name: str,
        image: Image.Image,
        caption: str,
        budget: ImageSource | int | None,
    ) -> None:
        """Save the picture of the row just added. `save_picture` explains the arguments."""
        assert self._journal is not None, "pictures are saved only if `run.draws`"
        index, row, _ = self._entries.pop()
        path = save_picture(self._journal.parents[1], number, name, image, budget)
        self._entries.append((index, row | {"picture": path}, (name, caption)))
        if len(self._sharp) < _SHOWN:
            self._sharp[path] = for_viewing(image, 900)

    def skip(self, index: int, problem: UserError) -> None:
        """Treat a sample of the current batch like one that could not be loaded."""
        self._problems[index] = problem

    def items(self) -> Iterator[tuple[int, Row]]:
        """Yield all processes' and launches' rows with their samples' indices, in order."""
        return ((index, row) for index, row, _ in self._all_entries())

    def rows(self) -> Iterator[Row]:
        return (row for _, row in self.items())

    def pictures(self) -> list[Picture]:
        """Return the first saved pictures, for the report."""
        if self._journal is None:
            return []
        drawn = ((row["picture"], *label) for _, row, label in self._all_entries() if label)
        return [
            Picture(
                "Predictions",
                name,
                caption,
                self._sharp.get(path) or open_image(self._journal.parents[1] / path),
            )
            for path, name, caption in islice(drawn, _SHOWN)
        ]

    def _remaining(self) -> list[int]:
        done = np.zeros(len(self._loader), bool)
        for path in self._journal_files():
            for batch in _read(path):
                done[batch["done"]] = True
        # This also keeps a fast process from writing before a slow one has read.
        return list(broadcast_object_list([np.flatnonzero(~done).tolist()])[0])

    def _append(self, path: Path, done: list[int]) -> None:
        entries = sorted(
            (entry for entry in self._entries if entry[0] in done), key=lambda entry: entry[0]
        )
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"done": done, "entries": entries}) + "\n")
        self._entries = []

    def _journal_files(self) -> list[Path]:
        return sorted(self._journal.glob("*.jsonl")) if self._journal else []

    def _all_entries(self) -> Iterator[Any]:
        # Each process of each launch has written its samples in order.
        parts = [
            (entry for batch in _read(path) for entry in batch["entries"])
            for path in self._journal_files()
        ]
        return heapq.merge(self._entries, *parts, key=lambda entry: entry[0])


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:  # the batch that a kill cut short
                return


@dataclass
class _Tolerant:
    """A dataset whose bad samples leave their batch, and take nothing with them."""

    samples: Samples
    collate_good: Collate

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[int, Any]:
        try:
            return index, self.samples[index]
        except UserError as error:
            return index, UserError(str(error))

    def collate(self, pairs: list[tuple[int, Any]]) -> dict[str, Any]:
        problems = {index: sample for index, sample in pairs if isinstance(sample, UserError)}
        good = {index: sample for index, sample in pairs if index not in problems}
        batch = self.collate_good(list(good.values())) if good else None
        return {"indices": list(good), "batch": batch, "problems": problems}
