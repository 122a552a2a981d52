"""Keeping training and held-out samples apart by their content, so that a score is honest."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from .errors import UserError
from .images import ImageSource
from .inspecting import content_digests
from .provenance import Provenance, data_name
from .samples import hold_out, refuse, require_split

log = logging.getLogger(__name__)

Item = TypeVar("Item")


_allowed: list[bool] = []
_noted: list[list[str]] = []


@contextmanager
def allowing_overlap() -> Iterator[None]:
    """Meanwhile, hold out by name alone, and only report the same content in two splits."""
    _allowed.append(True)
    try:
        yield
    finally:
        _allowed.pop()


@contextmanager
def noting_names() -> Iterator[list[str]]:
    """Yield a list that gets the names of the first splits that are checked meanwhile."""
    _noted.append([])
    try:
        yield _noted[-1]
    finally:
        _noted.pop()


def note_names(splits: Iterable[str]) -> None:
    if _noted and not _noted[-1]:
        _noted[-1] += splits


def overlap_is_allowed() -> bool:
    return bool(_allowed)


class Chosen(NamedTuple, Generic[Item]):
    """What to evaluate."""

    split: str  # its name in the results: `all` for the whole of a new dataset
    items: list[Item]
    training: list[Item]  # this data's training samples, if it has any, to fit a baseline on


@dataclass
class Splitter(Generic[Item]):
    """The rules for one kind of sample, checked or not. Every process must make the same calls."""

    name: Callable[[Item], str]
    # Two samples are the same if they share the content of any of their files.
    files: Callable[[Item], Iterable[ImageSource]]
    group: Callable[[Item], str] | None = None  # what is held out together (default: the name)
    benchmark: bool = False  # an official split stays as it is, and its overlap is reported

    def contents(self, items: Sequence[Item]) -> list[list[str]]:
        """Return the digests of each item's readable files."""
        listed = [list(self.files(item)) for item in items]
        sources = list(dict.fromkeys(source for sources in listed for source in sources))
        digests = dict(zip(sources, content_digests(sources), strict=True))
        return [[found for source in sources if (found := digests[source])] for sources in listed]

    def all_contents(self, items: Sequence[Item]) -> list[str]:
        """Return the items' digests in one list: a dataset's `contents`."""
        return [content for contents in self.contents(items) for content in contents]

    def require_apart(self, splits: Mapping[str, Sequence[Item]], source: object) -> None:
        """Refuse data that has the same content in two splits."""
        note_names(splits)
        first_seen: dict[str, tuple[str, Item]] = {}
        for split, items in splits.items() if len(splits) > 1 else []:
            contents = self.contents(items)
            twins = [
                (item, *first_seen[shared[0]])
                for item, own in zip(items, contents, strict=True)
                if (shared := [content for content in own if content in first_seen])
            ]
            for item, own in zip(items, contents, strict=True):
                for content in own:
                    first_seen.setdefault(content, (split, item))
            if not twins:
                continue

            item, other, twin = twins[0]
            overlap = (
                f"{len(twins)} of {len(items)} {split} samples have the same content as one in "
                f"another split, such as {self.name(item)} and {self.name(twin)} in {other}"
            )
            if self.benchmark:
                log.warning(f"the official split is kept, although {overlap}")
            elif _allowed:
                log.warning(f"the score is too good, as {overlap}")
            else:
                refuse(
                    UserError(
                        f"{source}: {overlap}. Keep each file, with all its labels, in one split"
                    )
                )

    def hold_out(self, items: Sequence[Item], size: float) -> tuple[list[Item], list[Item]]:
        """Return training and validation items. Groups and identical files stay on one side."""
        groups = list(map(self.group or self.name, items))
        leaders = {group: group for group in groups}

        def leader(group: str) -> str:
            while leaders[group] != group:
                leaders[group] = group = leaders[leaders[group]]
            return group

        # Groups that share a file become one, under the first of their names.
        owners: dict[str, str] = {}
        for group, contents in (
            zip(groups, self.contents(items), strict=True) if not _allowed else []
        ):
            for content in contents:
                first, second = sorted((leader(group), leader(owners.setdefault(content, group))))
                leaders[second] = first

        try:
            sides = hold_out(range(len(items)), size, lambda index: leader(groups[index]))
        except UserError as error:
            joined = any(group != leader(group) for group in leaders)
            raise UserError(
                f"{error}{'; identical files count as one' if joined else ''}"
            ) from None
        train, val = ([items[index] for index in side] for side in sides)
        if _allowed:
            self.require_apart({"train": train, "val": val}, "")
        return train, val

    def for_training(
        self, splits: Mapping[str, Sequence[Item]], val_size: float, source: object
    ) -> dict[str, list[Item]]:
        """Return the splits, kept apart. If none is for validation, part of training is."""
        self.require_apart(splits, source)
        result = {split: list(items) for split, items in splits.items()}
        if "train" in result and "val" not in result:
            result["train"], result["val"] = self.hold_out(result["train"], val_size)
        return result

    def unseen(
        self, items: Sequence[Item], split: str, model: Provenance, training: Sequence[Item] = ()
    ) -> list[Item]:
        """Return the items that the model was not trained on.

        A benchmark keeps those that its `training` has too.
        """
        seen = self._seen(items, model)
        if (self.benchmark or _allowed) and any(seen):
            official = set(self.all_contents(training))
            seen = [
                was and official.isdisjoint(own)
                for was, own in zip(seen, self.contents(items), strict=True)
            ]
        if items and all(seen):
            raise UserError(
                f"the model was trained on all {len(items)} {split} sample(s), such as "
                f"{self.name(items[0])}, so none is held out. Give other data; "
                "--mode eval --split train scores a training split"
            )
        if any(seen):
            log.warning(
                f"left out {sum(seen)} of {len(items)} {split} samples, "
                "which the model was trained on"
            )
        return [item for item, was in zip(items, seen, strict=True) if not was]

    def for_evaluation(
        self,
        splits: Mapping[str, Sequence[Item]],
        asked: str | None,
        val_size: float,
        model: Provenance,
        source: str,
    ) -> Chosen[Item]:
        """Return the split `asked` for, or else test, validation or all that is new to the model.

        `splits` are as the data gives them, with nothing held out.
        """
        self.require_apart(splits, source)
        held_out = [
            name
            for name in ("test", "val", *splits)
            if name in splits and not name.startswith("train")
        ]
        split = (
            asked
            or next(iter(held_out), None)
            or (None if "train" in splits else next(iter(splits)))
        )
        training = list(splits.get("train", []))

        if "train" in splits and "val" not in splits and split in (None, "train", "val"):
            return self._divide(training, split, val_size, model, source)
        require_split(splits, str(split), source)
        if str(split).startswith("train"):
            return Chosen(str(split), list(splits[str(split)]), training)
        official = training if self.benchmark else []
        return Chosen(
            str(split), self.unseen(splits[str(split)], str(split), model, official), training
        )

    def _divide(
        self, items: list[Item], asked: str | None, val_size: float, model: Provenance, source: str
    ) -> Chosen[Item]:
        """Choose among samples of which training would hold some out."""
        seen = self._seen(items, model)
        if any(seen):
            training = [item for item, was in zip(items, seen, strict=True) if was]
            if asked == "train":
                return Chosen("train", training, training)
            return Chosen("val", self.unseen(items, "unsplit", model), training)

        # An export of format 1, or one from the Hub, has only the name of its data.
        probably_seen = model.samples is None and model.data == data_name(source)
        if probably_seen:
            val_size = val_size if model.val_size is None else model.val_size
            log.warning(
                f"the model lists no training samples, but was trained on data named {model.data}: "
                f"those that --val_size {val_size:g} holds out count as unseen"
            )
        if asked == "val" or probably_seen:
            training, held = self.hold_out(items, val_size)
            return Chosen(asked or "val", training if asked == "train" else held, training)
        return Chosen(asked or "all", items, [])

    def _seen(self, items: Sequence[Item], model: Provenance) -> list[bool]:
        return (
            list(map(model.has_seen, self.contents(items)))
            if model.samples
            else [False] * len(items)
        )


def fitted(
    own: Item | None, stored: Item | None, on_scored: Callable[[], Item], name: str
) -> tuple[Item, str]:
    """Return a baseline and its name: the data's `own` from training, or the model's `stored` one.

    With neither, it is fitted on the scored samples, which flatters it, and the name says so.
    """
    for baseline in (own, stored):
        if baseline is not None:
            return baseline, name
    return on_scored(), f"{name} of the scored samples"
