"""Checking a dataset before training starts, and holding part of it out."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from .errors import UserError

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Checked = TypeVar("Checked")


_collectors: list[list[str]] = []


@contextmanager
def collecting_problems() -> Iterator[list[str]]:
    """Yield a list that takes single samples' problems meanwhile, so that reading goes on."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def refuse(problem: UserError) -> None:
    """Raise one sample's problem. If problems are collected, the caller leaves the sample out."""
    if not _collectors:
        raise problem
    _collectors[-1].append(str(problem))


def attempt_all(
    items: Sequence[Item], work: Callable[[Item], Checked]
) -> list[Checked | UserError]:
    """Return `work(item)` for every item, or the `UserError` that it raised, using threads."""

    def attempt(item: Item) -> Checked | UserError:
        try:
            return work(item)
        except UserError as error:
            # A new error lets go of the frames, and the images, that the first one holds.
            return UserError(str(error))

    # Decoders release the interpreter's lock. A task for each of a million rows would take
    # gigabytes.
    size = len(items) // 512 + 1
    with ThreadPoolExecutor(8) as pool:
        parts = pool.map(
            lambda first: list(map(attempt, items[first : first + size])),
            range(0, len(items), size),
        )
        return [result for part in parts for result in part]


def check_all(
    items: Sequence[Item], check: Callable[[Item], Checked], skip_bad: bool
) -> list[Checked]:
    """Return `check(item)` for every item. A `UserError` stops the run, or is counted."""
    return usable(attempt_all(items, check), skip_bad)


def usable(results: Sequence[Checked | UserError], skip_bad: bool) -> list[Checked]:
    """Return the results that are not errors, which stop the run or are counted."""
    settle_problems(
        [result for result in results if isinstance(result, UserError)], len(results), skip_bad
    )
    return [result for result in results if not isinstance(result, UserError)]


def settle_problems(problems: Sequence[UserError], total: int, skip_bad: bool) -> None:
    """Stop at the problems that some of `total` samples have, or else name and count them."""
    if not problems:
        return
    if _collectors:
        _collectors[-1] += map(str, problems)
        if len(problems) == total:
            raise problems[0]
        return
    if not skip_bad or len(problems) == total:
        way_out = "" if len(problems) == total else "; --skip_bad_samples leaves those out"
        raise UserError(
            f"{problems[0]} ({len(problems)} of {total} samples cannot be used{way_out})"
        )
    for problem in problems:
        log.warning(f"skipped {problem}")
    log.warning(f"skipped {len(problems)} of {total} samples")


def require_split(splits: Collection[str], name: str, source: object, hint: str = "") -> None:
    if name not in splits:
        raise UserError(f"{source} has no {name} split, only {' and '.join(splits)}{hint}")


def hold_out(
    items: Sequence[Item], size: float, group: Callable[[Item], str]
) -> tuple[list[Item], list[Item]]:
    """Return training and validation items. `size` counts groups, or is their share if below 1.

    The choice follows from the groups' names alone, so that no seed or file order leaks one side
    into the other.
    """
    groups = sorted({group(item) for item in items}, key=lambda name: digest([name]))
    count = max(1, round(size * len(groups) if size < 1 else size))
    if count >= len(groups):
        raise UserError(
            f"--val_size {size:g} leaves none of the {len(groups)} sample(s) for training"
        )
    held = set(groups[:count])
    training = [item for item in items if group(item) not in held]
    return training, [item for item in items if group(item) in held]


def digest(parts: Iterable[str | bytes]) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        raw = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        hasher.update(raw + b"\0")
    return hasher.hexdigest()
