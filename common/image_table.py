"""A table or a folder of pictures as checked datasets, for tasks that need no reader of their own."""

from __future__ import annotations

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from .checking import check_data
from .errors import UserError
from .images import is_image, open_image, read_source
from .inspecting import inspect_all
from .options import RunOptions, option
from .results import Picture, for_viewing
from .run import Run
from .samples import digest, require_split, usable
from .splits import Splitter
from .tables import Row, read_table

log = logging.getLogger(__name__)

_SPLITTER = Splitter[Row](name=lambda row: row.name, files=lambda row: [row.image])


@dataclass
class TableOptions(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float = option(
        0.2, "images held out if the data has no validation split: a share or a count"
    )
    demo_size: int = option(2000, "pictures that `--data demo` generates")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split"}


class ImageTable:
    """`--data`, whose rows must fill `columns`; or in `--mode predict` the pictures of `--input`."""

    def __init__(
        self, run: Run, options: TableOptions, columns: Sequence[str], demo: Callable[..., None]
    ) -> None:
        self._run, self._options, predicting = run, options, options.mode == "predict"
        self._columns, self._source = (
            [] if predicting else columns,
            str(options.input if predicting else options.data),
        )
        if self._source == "demo":
            self._source = str(run.generated(demo, options.demo_size))

    @functools.cached_property
    def splits(self) -> dict[str, list[Row]]:
        """The rows by split. In `--mode eval`, only `train`, if there is one, and last the split to score."""
        path, options, splits = Path(self._source).expanduser(), self._options, defaultdict(list)
        for row in (
            [Row(str(path), None, {}, path, path.name)]
            if is_image(path)
            else read_table(self._source)
        ):
            splits["input" if options.mode == "predict" else row.split or "train"].append(row)

        model, found = self._run.provenance, dict(splits)
        if options.mode == "eval":
            chosen = _SPLITTER.for_evaluation(
                splits, options.split, options.val_size, model, self._source
            )
            found = ({"train": chosen.training} if chosen.training else {}) | {
                chosen.split: chosen.items
            }
        elif options.mode != "predict":
            found = _SPLITTER.for_training(splits, options.val_size, self._source)
        if options.mode == "train" and "val" in found:
            found["val"] = _SPLITTER.unseen(found["val"], "val", model, found.get("train", []))
        log.info(
            f"data: {', '.join(f'{len(rows)} {split}' for split, rows in found.items())} from {self._source}"
        )
        return found

    def distinct(self, column: str) -> list[str]:
        """Return a column's values over all splits, as sorted text."""
        return sorted({cell for split in self.splits for cell in self.cells(column, split)})

    def cells(self, column: str, split: str) -> list[str]:
        """Return a column's values in one split, as text. A split that the data lacks has none."""
        return [
            str(row.values[column])
            for row in self.splits.get(split, [])
            if row.values.get(column) is not None
        ]

    def dataset(self, make: Callable[..., Any], split: str | None = None) -> RowDataset:
        """Return the samples `make(picture, *cells)` of a split: by default, of the one to evaluate or predict on."""
        if split is None:
            split = "val" if self._options.mode in ("train", "check") else list(self.splits)[-1]
        require_split(self.splits, split, self._source)
        rows = self.splits[split]
        found = inspect_all(
            rows, self._check, "row 1", lambda row: [row.image, row.name, repr(self._cells(row))]
        )
        checked = [
            result if isinstance(result, UserError) else (row, self._cells(row), result)
            for row, result in zip(rows, found, strict=True)
        ]
        return RowDataset(split, usable(checked, self._options.skip_bad_samples), make)

    def check(self, draw: Callable[..., tuple[Image.Image, str]]) -> None:
        """Do `--mode check`. `draw(picture, *cells)` gives a picture and its caption."""
        check_data(
            self._run,
            lambda: self.splits,
            lambda split, _: self.dataset(draw, split),
            lambda drawn: drawn,
        )

    def _cells(self, row: Row) -> list[Any]:
        return [
            None if row.values.get(name) is None else str(row.values[name])
            for name in self._columns
        ]

    def _check(self, row: Row) -> str:
        if empty := [name for name in self._columns if row.values.get(name) is None]:
            raise UserError(f"{row.where} ({row.name}): it has no `{empty[0]}`")
        try:
            open_image(row.image, content := read_source(row.image))
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None
        return digest([content, *self._cells(row)])


class RowDataset:
    def __init__(
        self, split: str, checked: Sequence[tuple[Row, list[str], str]], make: Callable[..., Any]
    ) -> None:
        self.split, self._make = split, make
        self._rows, self.cells, checksums = zip(*checked, strict=True)
        self.names, self.fingerprint = [row.name for row in self._rows], digest(checksums)

    @functools.cached_property
    def contents(self) -> list[str]:
        return _SPLITTER.all_contents(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._make(open_image(self._rows[index].image), *self.cells[index])

    def pictures(
        self, captions: Sequence[str] | Mapping[int, str], worst: Iterable[int] = ()
    ) -> list[Picture]:
        """Return a report's pictures: six from all over the samples that have captions, and six of `worst`."""
        captioned = list(captions) if isinstance(captions, Mapping) else range(len(self))
        sections = {
            "Samples": captioned[:: math.ceil(len(captioned) / 6)],
            "Worst": list(worst)[:6],
        }
        return [
            Picture(
                section,
                self.names[index],
                captions[index],
                for_viewing(open_image(self._rows[index].image)),
            )
            for section, indices in sections.items()
            for index in indices
        ]
