"""A model's sensors: their names, their kinds, and what training has measured of each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, get_args

from torch import nn

from common.errors import UserError
from common.files import natural

Kind = Literal["video", "depth", "keypoints", "series"]
IMAGE_KINDS = ("video", "depth")

# The names that have a kind by themselves. The first four are the paper's.
KINDS: dict[str, Kind] = {
    "rgb": "video",
    "depth": "depth",
    "ir": "video",
    "skeleton": "keypoints",
    "inertial": "series",
}
_SPELLINGS = {name: name for name in KINDS} | {
    "color": "rgb",
    "colour": "rgb",
    "infrared": "ir",
    "skeletons": "skeleton",
}
MODALITY_WORDS = tuple(_SPELLINGS)
_TAKEN = frozenset(dir(nn.ModuleDict()))  # a sensor's name is also that of its encoder
_MOST_FOR_ALL_SUBSETS = 5


@dataclass(frozen=True)
class Sensor:
    kind: Kind
    # Keypoints
    joints: int = 0  # of one person; 0 takes any number
    axes: int = 3  # with 2, a joint's third number is its confidence
    people: int = 1
    # Time series
    channels: tuple[str, ...] = ()  # numbered, where the files name none
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    # A short, a typical and a long training clip
    frames: tuple[float, ...] = ()
    seconds: tuple[float, ...] = ()
    stillness: float = 0.0  # less `motion.amount` than this is no action

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise UserError(f"a sensor's kind must be one of {', '.join(get_args(Kind))}")
        for name in ("channels", "mean", "std", "frames", "seconds"):
            object.__setattr__(self, name, tuple(getattr(self, name)))


def modality_named(word: str, own: Iterable[str] = ()) -> str | None:
    """Return the sensor that a word names: one of `KINDS`, or of the user's `own`."""
    word = word.strip().lower()
    return _SPELLINGS.get(word) or (word if word in own else None)


def in_order(words: Iterable[str]) -> tuple[str, ...]:
    """Return sensors in the one order that every model uses, however they were listed."""
    listed = [word for text in words for word in re.split(r"[\s,+]+", text.lower()) if word]
    names = {_SPELLINGS.get(word, word) for word in listed}
    own = sorted(names - KINDS.keys(), key=lambda name: (natural(name), name))
    for name in own:
        if not re.fullmatch(r"\w+", name):
            raise UserError(f"`{name}` cannot name a sensor: use letters, digits and _")
        if name in _TAKEN:
            raise UserError(f"`{name}` cannot name a sensor, as PyTorch uses that name")
    return (*(name for name in KINDS if name in names), *own)


def subsets_of(modalities: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the subsets that are scored, by initials if those differ, with the whole set last."""
    count = len(modalities)
    sizes = range(1, count + 1) if count <= _MOST_FOR_ALL_SUBSETS else (1, count - 1, count)
    subsets = [subset for size in sizes for subset in combinations(modalities, size)]
    if len({name[0] for name in modalities}) < count:
        return {"+".join(subset): subset for subset in subsets}
    return {"".join(name[0] for name in subset): subset for subset in subsets}


def by_sensor(option: str, pairs: Sequence[str], example: str) -> dict[str, str]:
    """Return the values of an option such as `--rates wrist=50 skeleton=30`."""
    values = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        names = in_order([name])
        if len(names) != 1 or not value:
            raise UserError(f"--{option} {pair}: expected SENSOR=VALUE, such as {example}")
        values[names[0]] = value
    return values


def stated_kinds(pairs: Sequence[str]) -> dict[str, Kind]:
    kinds: Mapping[str, Kind] = {kind: kind for kind in get_args(Kind)}
    stated = {}
    for name, value in by_sensor("kinds", pairs, "thermal=video").items():
        if value not in kinds:
            raise UserError(f"--kinds {name}={value}: choose from {', '.join(kinds)}")
        if KINDS.get(name, value) != value:
            raise UserError(f"--kinds {name}={value}: `{name}` is always {KINDS[name]}")
        stated[name] = kinds[value]
    return stated


def stated_rates(pairs: Sequence[str]) -> dict[str, float]:
    rates = by_sensor("rates", pairs, "skeleton=30")
    for name, value in rates.items():
        if not re.fullmatch(r"\d{1,9}(\.\d+)?", value) or not float(value):
            raise UserError(f"--rates {name}={value}: expected a number of frames a second")
    return {name: float(value) for name, value in rates.items()}
