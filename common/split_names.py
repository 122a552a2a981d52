"""Finding the split that a user has marked: in a folder's name at any depth, or in any column."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from .errors import UserError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What people put beside a split's name. `test_tube` and `train_station` are classes.
_FILLER = (
    r"(?:[\W_\d]|(?:sub)?sets?|data|splits?|samples|files"
    r"|images?|imgs?|pictures|photos|videos|clips|frames)*"
)
_MARKED = re.compile(f"{_FILLER}({'|'.join(_SPLITS)}){_FILLER}")
_USUAL_COLUMNS = ("subset", "set", "partition", "phase", "fold", "usage")
_MOST_SPLITS = 12  # different words in a column of splits


def split_named(name: str, more_splits: Sequence[str] = ()) -> str | None:
    """Return "train", "val", "test" or one of `more_splits`, for spellings such as `Test_set`."""
    word = name.strip().lower()
    own = next((split for split in more_splits if split.lower() == word), None)
    return own or _usual_split(word)


@functools.lru_cache(maxsize=4096)
def _usual_split(word: str) -> str | None:
    match = _MARKED.fullmatch(word) if len(word) <= 32 else None
    return _SPLITS[match[1]] if match else None


def splits_of_paths(names: Sequence[str], source: object) -> list[str | None]:
    """Return the split that a folder of each path names. Paths start from `source` and use `/`.

    A sample outside the split folders is an error if there is a `train` folder.
    """
    splits = [next(filter(None, map(split_named, name.split("/")[:-1])), None) for name in names]
    if "train" in splits and None in splits:
        raise unclear_split(source, names[splits.index(None)])
    return splits


def unclear_split(source: object, stray: str) -> UserError:
    return UserError(
        f"{source}: {stray} is beside the training split, and no split's name marks it, "
        "so it is unclear whether to train on it. "
        "Put it in train, val or test, or move it out of the data"
    )


def splits_of_cells(cells: Sequence[Any], source: object) -> list[str | None]:
    """Return the splits that folders mark in a column of paths, if they hold any rows out."""
    paths = [str(cell).replace("\\", "/").split("/") for cell in cells if cell]
    # Folders that all rows share, such as COCO's val2017/, divide nothing.
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    marked = splits_of_paths(["/".join(path[shared:]) for path in paths], source)
    if not {"val", "test"} & set(marked):
        return [None] * len(cells)
    remaining = iter(marked)
    return [next(remaining) if cell else "train" for cell in cells]


def split_column(
    columns: Mapping[str, Sequence[Any]], source: object, more_splits: Sequence[str] = ()
) -> str | None:
    """Return the name of the column that holds splits, in a table that has none named `split`."""
    found = {}
    for name, cells in columns.items():
        filled = [cell for cell in cells if cell not in (None, "")]
        if (
            re.fullmatch(r"is_?(train|val|test)\w*|train|test", name)
            and len(set(map(str, filled))) == 2
        ):
            raise UserError(
                f"{source}: the column `{name}` marks a split; "
                "replace it by `split`, of train, val or test"
            )
        if _holds_splits(name, filled, more_splits):
            found[name] = [
                isinstance(cell, str) and split_named(cell, more_splits) for cell in cells
            ]
    if any(splits != next(iter(found.values())) for splits in found.values()):
        raise UserError(
            f"{source}: {' and '.join(found)} all hold splits; "
            "choose one with --columns split=COLUMN"
        )
    return next(iter(found), None)


def _holds_splits(name: str, cells: Sequence[Any], more_splits: Sequence[str]) -> bool:
    """Its other words need not be splits: their rows are then refused, and not trained on."""
    words = Counter(cell.strip().lower() for cell in cells if isinstance(cell, str))
    if len(words) > _MOST_SPLITS:
        return False
    splits = {word: split for word in words if (split := split_named(word, more_splits))}
    if "train" not in splits.values():
        return bool(splits.keys() - {"valid", "dev"})  # alone, these two are more often a status
    mostly_splits = 2 * sum(words[word] for word in splits) > len(cells)
    return (
        name in _USUAL_COLUMNS
        or len(set(splits.values())) > 1
        or (mostly_splits and len(words) > 1)
    )
