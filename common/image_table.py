"""A table or a folder of pictures as checked datasets, for tasks that need no reader of their own."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from .checking import check_data
from .errors import UserError
from .images import is_image, open_image, read_source
from .options import RunOptions, option
from .results import Picture
from .run import Run
from .samples import check_all, digest, hold_out, require_split
from .tables import Row, read_table

log = logging.getLogger(__name__)


@dataclass
class TableOptions(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(None, "for --mode eval (default: test if there is one)")
    val_size: float = option(0.2, "images held out if the data has no validation split: a share or a count")
    demo_size: int = option(2000, "pictures that `--data demo` generates")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split"}


class ImageTable:
    """`--data`, whose rows must fill `columns`; or in `--mode predict` the pictures of `--input`."""

    def __init__(self, run: Run, options: TableOptions, columns: Sequence[str], demo: Callable[..., None]) -> None:
        self._run, self._options, predicting = run, options, options.mode == "predict"
        self._columns, self._source = [] if predicting else columns, str(options.input if predicting else options.data)
        if self._source == "demo":
            self._source = str(run.generated(demo, options.demo_size))

    @functools.cached_property
    def splits(self) -> dict[str, list[Row]]:
        path, mode, splits = Path(self._source).expanduser(), self._options.mode, defaultdict(list)
        for row in [Row(str(path), None, {}, path, path.name)] if is_image(path) else read_table(self._source):
            splits["input" if mode == "predict" else row.split or "train"].append(row)
        if "train" in splits and "val" not in splits and (mode != "eval" or self._options.split in ("train", "val")):
            splits["train"], splits["val"] = hold_out(splits["train"], self._options.val_size, lambda row: row.name)
        log.info(f"data: {', '.join(f'{len(rows)} {split}' for split, rows in splits.items())} from {self._source}")
        return dict(splits)

    def distinct(self, column: str) -> list[str]:
        """Return a column's values over all splits, as sorted text."""
        cells = (row.values.get(column) for rows in self.splits.values() for row in rows)
        return sorted({str(cell) for cell in cells if cell is not None})

    def dataset(self, make: Callable[..., Any], split: str | None = None) -> RowDataset:
        """Return the samples `make(picture, *cells)` of a split: by default, of the one to evaluate or predict on."""
        usual = next(name for name in ("input", "test", "val", "train") if name in self.splits)
        split = split or (self._options.split if self._options.mode == "eval" else None) or usual
        require_split(self.splits, split, self._source)
        return RowDataset(split, check_all(self.splits[split], self._check, self._options.skip_bad_samples), make)

    def check(self, draw: Callable[..., tuple[Image.Image, str]]) -> None:
        """Do `--mode check`. `draw(picture, *cells)` gives a picture and its caption."""
        check_data(self._run, lambda: self.splits, lambda split, _: self.dataset(draw, split), lambda drawn: drawn)

    def _check(self, row: Row) -> tuple[Row, list[str], str]:
        if empty := [name for name in self._columns if row.values.get(name) is None]:
            raise UserError(f"{row.where} ({row.name}): it has no `{empty[0]}`")
        try:
            open_image(row.image, content := read_source(row.image))
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None
        cells = [str(row.values[name]) for name in self._columns]
        return row, cells, digest([content, *cells])


class RowDataset:
    def __init__(self, split: str, checked: Sequence[tuple[Row, list[str], str]], make: Callable[..., Any]) -> None:
        self.split, self._make = split, make
        self._rows, self.cells, checksums = zip(*checked, strict=True)
        self.names, self.fingerprint = [row.name for row in self._rows], digest(checksums)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._make(open_image(self._rows[index].image), *self.cells[index])

    def pictures(self, captions: Sequence[str], worst: Iterable[int] = ()) -> list[Picture]:
        """Return a report's pictures: six from all over the dataset, and the first six of `worst`."""
        sections = {"Samples": range(0, len(self), len(self) // 6 + 1), "Worst": list(worst)[:6]}
        return [
            Picture(section, self.names[index], captions[index], open_image(self._rows[index].image))
            for section, indices in sections.items()
            for index in indices
        ]
