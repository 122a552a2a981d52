"""`--mode check`: read a dataset as training would, list its problems, and draw some samples."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from PIL import Image

from .engine.loading import SAMPLE, Samples, reseed
from .errors import UserError
from .results import Picture
from .run import Run

log = logging.getLogger(__name__)

Split = TypeVar("Split")
_DRAWN, _PRINTED = 8, 200  # samples of each split; problems


def check_data(
    run: Run,
    read: Callable[[], Mapping[str, Split]],
    build: Callable[[str, Split], Samples],
    draw: Callable[[Any], tuple[Image.Image, str]],
) -> None:
    """Check every split.

    `read` gives the splits, `build` checks one and makes its dataset, and `draw` shows a sample
    with a caption.

    It ends in a `UserError` if there are problems.
    """
    pictures: list[Picture] = []
    splits: Mapping[str, Split] = {}
    found = run.problems
    try:
        splits = read()
    except UserError as error:
        found.append(str(error))
    for name, split in splits.items():
        before, count = len(found), 0
        try:
            dataset = build(name, split)
            count = len(dataset)
            pictures += _drawn(name, dataset, draw, run.options.seed)
        except UserError as error:
            found.append(str(error))
        log.info(f"{name}: {count} usable sample(s), {len(set(found[before:]))} problem(s)")
    problems = list(dict.fromkeys(found))
    for problem in problems[:_PRINTED]:
        log.warning(problem)
    run.write_check(problems, pictures)
    if problems:
        raise UserError(
            f"{len(problems)} problem(s), all listed in {run.output_dir / 'problems.txt'}"
        )
    log.info("no problems")


def _drawn(
    split: str, dataset: Samples, draw: Callable[[Any], tuple[Image.Image, str]], seed: int
) -> Iterable[Picture]:
    names, shown = getattr(dataset, "names", None), min(_DRAWN, len(dataset))
    for index in (number * len(dataset) // shown for number in range(shown)):
        reseed(seed, SAMPLE, 0, index)  # the first epoch's own draws
        image, caption = draw(dataset[index])
        yield Picture(split, f"#{index}" if names is None else str(names[index]), caption, image)
