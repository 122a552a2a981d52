"""What a `Run` leaves for the `@script` around it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Handover:
    results: dict[str, Any] = field(default_factory=dict)
    # Each test split's name -> the command line that scores it.
    tests: dict[str, list[str]] = field(default_factory=dict)


_left: list[Handover] = []


def leave(handover: Handover) -> None:
    _left[:] = [handover]


def take() -> Handover:
    return _left.pop() if _left else Handover()
