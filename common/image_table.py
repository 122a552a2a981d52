"""A table or a folder of images as checked datasets, for tasks that need no reader of their own."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from .checking import check_data
from .errors import UserError
from .files import name_in
from .images import ImageSource, is_image, open_image, open_map, read_source, with_mask
from .inspecting import inspect_all
from .options import RunOptions, option
from .results import Picture, example_pictures, for_viewing
from .run import Run
from .samples import digest, require_split, usable
from .split_names import split_named
from .splits import Splitter
from .tables import Row, read_table, tables_in

log = logging.getLogger(__name__)

_SPLITTER = Splitter[Row](name=lambda row: row.name, files=lambda row: [row.image])
_IMAGE_ALIASES = ["file_name"]  # as in the Hub's metadata.csv


@dataclass
class TableOptions(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float = option(0.2, "without a validation split: the fraction or count held out")
    demo_size: int = option(2000, "images that `--data demo` generates")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split"}


class ImageTable:
    """`--data`, whose rows must fill `columns`; or in `--mode predict` the images of `--input`.

    A cell is text, unless its column is among `files`. Then it is an image with its values as
    they are stored, such as a mask, or the path of another kind of file.
    """

    def __init__(
        self,
        run: Run,
        options: TableOptions,
        columns: Sequence[str],
        demo: Callable[..., None],
        files: Sequence[str] = (),
    ) -> None:
        self._run = run
        self._options = options
        if options.mode in ("predict", "export"):  # neither reads --data
            self._source = str(options.input)
            self._columns, self._files = [], []
        else:
            self._source = run.data_source(demo, options.demo_size)
            self._columns, self._files = list(columns), list(files)

    @functools.cached_property
    def splits(self) -> dict[str, list[Row]]:
        """The rows by split. In `--mode eval`: `train`, if there is one, then the scored one."""
        options, model = self._options, self._run.provenance
        marked = defaultdict(list)
        for row in self._rows():
            marked["input" if options.mode == "predict" else row.split or "train"].append(row)

        splits = dict(marked)
        if options.mode == "eval":
            chosen = _SPLITTER.for_evaluation(
                marked, options.split, options.val_size, model, self._source
            )
            splits = {"train": chosen.training} if chosen.training else {}
            splits[chosen.split] = chosen.items
        elif options.mode != "predict":
            splits = _SPLITTER.for_training(marked, options.val_size, self._source)
        if options.mode == "train" and "val" in splits:
            splits["val"] = _SPLITTER.unseen(splits["val"], "val", model, splits.get("train", []))

        sizes = ", ".join(f"{len(rows)} {split}" for split, rows in splits.items())
        log.info(f"data: {sizes} from {self._source}")
        return splits

    def distinct(self, column: str) -> list[str]:
        """Return a column's values over all splits, as sorted text."""
        return sorted({cell for split in self.splits for cell in self.cells(column, split)})

    def cells(self, column: str, split: str) -> list[str]:
        """Return a column's values in one split, as text. A split that the data lacks has none."""
        cells = (row.values.get(column) for row in self.splits.get(split, []))
        return [str(cell) for cell in cells if cell is not None]

    def dataset(self, make: Callable[..., Any], split: str | None = None) -> RowDataset:
        """Return the samples `make(image, *cells)` of a split: by default, the one to score."""
        if split is None:
            split = "val" if self._options.mode in ("train", "check") else list(self.splits)[-1]
        require_split(self.splits, split, self._source)

        rows = self.splits[split]
        checksums = inspect_all(rows, self._check, "row 2", self._all_of)
        checked = [
            checksum if isinstance(checksum, UserError) else (row, self._cells(row), checksum)
            for row, checksum in zip(rows, checksums, strict=True)
        ]
        return RowDataset(split, usable(checked, self._options.skip_bad_samples), make)

    def check(self, draw: Callable[..., tuple[Image.Image, str]] | None = None) -> None:
        """Do `--mode check`. `draw(image, *cells)` may give a picture and its caption."""

        def build(split: str, rows: list[Row]) -> RowDataset:
            return self.dataset(draw or _draw_row, split)

        check_data(self._run, lambda: self.splits, build, lambda drawn: drawn)

    def _rows(self) -> Iterator[Row]:
        source = Path(self._source).expanduser()
        if is_image(source):
            yield Row(str(source), None, {}, source, source.name)
            return

        tables = tables_in(source) if self._options.mode != "predict" else []
        if not tables:
            yield from read_table(self._source, _IMAGE_ALIASES, file_columns=self._files)
        for table in tables:
            folder = name_in(source, table.parent)
            split = split_named(table.stem) or split_named(folder)
            for row in read_table(str(table), _IMAGE_ALIASES, file_columns=self._files):
                name = f"{folder}/{row.name}" if folder else row.name
                yield dataclasses.replace(row, split=split or row.split, name=name)

    def _cells(self, row: Row) -> list[Any]:
        cells = {name: row.values.get(name) for name in self._columns}
        return [
            cell if cell is None or name in self._files else str(cell)
            for name, cell in cells.items()
        ]

    def _all_of(self, row: Row) -> list[Any]:
        return [row.image, row.name, *(cell or "" for cell in self._cells(row))]

    def _check(self, row: Row) -> str:
        """Return a digest of a row's image, text and files."""
        cells = dict(zip(self._columns, self._cells(row), strict=True))
        for name, cell in cells.items():
            if cell is None:
                raise UserError(f"{row.where} ({row.name}): it has no `{name}`")

        try:
            content = read_source(row.image)
            image = open_image(row.image, content)
            for name in self._files:
                _require_same_shape(_opened(cells[name]), image, cells[name])
                cells[name] = read_source(cells[name])
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None
        return digest([content, *cells.values()])


class RowDataset:
    def __init__(
        self, split: str, checked: Sequence[tuple[Row, list[Any], str]], make: Callable[..., Any]
    ) -> None:
        self.split = split
        self._make = make
        self._rows, self.cells, checksums = zip(*checked, strict=True)
        self.names = [row.name for row in self._rows]
        self.fingerprint = digest(checksums)

    @functools.cached_property
    def contents(self) -> list[str]:
        return _SPLITTER.all_contents(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._make(self.image(index), *map(_opened, self.cells[index]))

    def image(self, index: int) -> Image.Image:
        return open_image(self._rows[index].image)

    def pictures(
        self,
        captions: Sequence[str] | Mapping[int, str],
        worst: Iterable[int] = (),
        predicted: Callable[[int], ArrayLike] | None = None,
    ) -> list[Picture]:
        """Return a report's pictures: some of the samples that have captions, and some of `worst`.

        Beside the image are its masks, and the mask [H, W] that `predicted(index)` gives.
        """

        def draw(index: int) -> tuple[str, str, Image.Image]:
            cells = [_opened(cell) for cell in self.cells[index]]
            if predicted is not None:
                cells.append(Image.fromarray(np.asarray(predicted(index), np.int32)))
            picture, _ = _draw_row(self.image(index), *cells)
            return self.names[index], captions[index], picture

        captioned = captions if isinstance(captions, Mapping) else range(len(self))
        badness = dict.fromkeys(captioned, 0.0)
        badness |= {index: 1 / rank for rank, index in enumerate(worst, 1)}
        return example_pictures(badness, draw)


def _opened(cell: Any) -> Any:
    if isinstance(cell, str) or (isinstance(cell, Path) and not is_image(cell)):
        return cell
    return open_map(cell)


def _require_same_shape(cell: Any, image: Image.Image, source: ImageSource) -> None:
    """A mask may be at another scale than its image, but must cover the same view."""
    if not isinstance(cell, Image.Image):
        return
    if not math.isclose(cell.height, cell.width * image.height / image.width, abs_tol=1.5):
        raise UserError(
            f"{source} is {cell.width}x{cell.height}, "
            f"which does not fit its image of {image.width}x{image.height}"
        )


def _draw_row(image: Image.Image, *cells: Any) -> tuple[Image.Image, str]:
    """Return the image with a copy beside it under each mask, and the other cells as a caption."""
    image = for_viewing(image)
    masks = [cell for cell in cells if isinstance(cell, Image.Image)]
    panels = [image, *(with_mask(image, mask) for mask in masks)]
    caption = ", ".join(str(cell) for cell in cells if not isinstance(cell, Image.Image))
    return Image.fromarray(np.hstack([np.asarray(panel) for panel in panels])), caption
