"""Which entries of an output folder are ours. No other is replaced, and ours are never data."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import UserError

# A folder with a file for each entry that we wrote, so that any process can add one without a lock.
LEDGER = ".written"

# What one training run consists of, and what one result does.
RUN = (
    "run.json",
    "checkpoints",
    "best",
    "best_*",
    "final",
    "last_good",
    "metrics.jsonl",
    "tensorboard",
    "trackers.json",
)
RESULT = (
    "predictions.jsonl",
    "predictions.csv",
    "objects.csv",
    "onnx",
    "moments.jsonl",
    "moments.csv",
    "unfinished",
    "pictures",
    "depth",
    "density",
    "heat_map_*.mp4",
    "cost.json",
    "profile",
)
CHECK = ("problems.txt", "contact_sheet.png")
SCORE = ("results.json", "report.html")
LAUNCH = ("config.yaml", "log.txt", "environment.jsonl")
TESTS = "test_scores"  # with an output folder for each split that `--test` scores
# Beside a result of format 1, these are files that its user made.
_NOT_IN_FORMAT_1 = {"predictions.csv", "objects.csv", "moments.csv", "onnx"}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def written_in(folder: Path, names: Iterable[str]) -> set[str]:
    """Return those of a folder's entries, `names`, that a launch wrote."""
    names = set(names)
    if LEDGER in names:
        return names & set(os.listdir(folder / LEDGER))  # noqa: PTH208
    if not (".lock" in names or "log.txt" in names):
        return set()

    # Format 1 had no ledger, and a copy may have lost it. What ran here tells which names are ours.
    logged = "log.txt" in names and _is_our_log(folder / "log.txt")
    patterns = ["demo_data_*", "video_frames", "cache"] if logged or ".lock" in names else []
    if logged:
        patterns += ["log.txt", "report.html", *CHECK]
    if logged and "run.json" in names:
        patterns += [*RUN, *SCORE, *LAUNCH, "pictures", "profile", "earlier"]
    if logged and "predictions.jsonl" in names:
        patterns += [*RESULT, *SCORE, *LAUNCH, "earlier"]
    names -= _NOT_IN_FORMAT_1
    return {
        name for name in names if matches(name, patterns) and not _holds_users_files(folder / name)
    }


def _holds_users_files(path: Path) -> bool:
    """Format 1 wrote its numbered files also into users' own folders of these two names."""
    if path.name not in ("pictures", "depth") or not path.is_dir():
        return False
    return not all(re.match(r"\.|\d{5,}_", file.name) for file in path.iterdir())


def _is_our_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return b" INFO backend: " in file.read(4096)
    except OSError:
        return False


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, self._marks = folder, folder / LEDGER

    def names(self) -> set[str]:
        return written_in(self.folder, (path.name for path in self.folder.iterdir()))

    def adopt(self) -> None:
        """Enter what a release without a ledger has written."""
        for name in self.names():
            self._mark(name)

    def require_free(self, patterns: Iterable[str]) -> None:
        """Refuse a folder in which something that is not ours has a name that we would write."""
        ours = self.names()
        for path in sorted(self.folder.iterdir()):
            if path.name not in ours and matches(path.name, patterns):
                raise self._taken(path.name)

    def owns(self, name: str) -> bool:
        return (self._marks / name).exists()

    def claim(self, name: str) -> Path:
        """Enter a name that is about to be written, and return its path."""
        if os.path.lexists(self.folder / name) and not self.owns(name):
            raise self._taken(name)
        self._mark(name)
        return self.folder / name

    def note(self, name: str, text: str | None = None) -> str:
        """Return the text that is kept with an entry, after replacing it by any `text`."""
        if text is not None:
            (self._marks / name).write_text(text)
        return (self._marks / name).read_text() if self.owns(name) else ""

    def release(self, name: str) -> None:
        (self._marks / name).unlink(missing_ok=True)

    def _mark(self, name: str) -> None:
        if not self.owns(name):
            self._marks.mkdir(exist_ok=True)
            (self._marks / name).touch()

    def _taken(self, name: str) -> UserError:
        return UserError(
            f"{self.folder / name} is not from a run in this folder, and would be overwritten. "
            "Use another --output_dir"
        )
