"""The code that a run was started with, so that a resume can tell an edit from an upgrade."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..options import RunOptions
from ..samples import digest

_PACKAGE = Path(__file__).resolve().parents[2]  # a clone, or site-packages
_SCRIPT = "script"
_IMPORT = re.compile(r"^ *(?:from|import) (recipes\.)?(\w+)", re.MULTILINE)


def describe_code(options: RunOptions) -> dict[str, Any]:
    """Return the digest of the script and each of its modules, and whether it is as shipped."""
    return {
        name: {
            "file": path.name if name == _SCRIPT else name,
            "digest": _digest(path),
            "shipped": is_shipped(path),
        }
        for name, path in _files(options).items()
    }


def edited_files(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the files that differ between two results of `describe_code`, upgrades aside."""
    pairs = [(before[name], now[name]) for name in now if name in before]
    return [
        new["file"]
        for old, new in pairs
        if old["digest"] != new["digest"] and not (old["shipped"] and new["shipped"])
    ]


def _files(options: RunOptions) -> dict[str, Path]:
    script = getattr(sys.modules.get(type(options).__module__), "__file__", None)
    if script is None or not Path(script).is_file():  # a notebook
        return {}
    script = Path(script).resolve()

    # A recipe's own code is what it imports from beside itself or from the installed recipes, by
    # whole folders.
    found, unread = {_SCRIPT: script}, [script]
    while unread:
        for installed, name in set(_IMPORT.findall(unread.pop().read_text(errors="replace"))):
            home = _PACKAGE / "recipes" if installed else script.parent
            for path in (
                []
                if name == "common"
                else [*home.glob(f"{name}.py"), *home.glob(f"{name}/**/*.py")]
            ):
                if path not in found.values():
                    found[path.relative_to(home).as_posix()] = path
                    unread.append(path)
    return found


@functools.cache  # the code that runs is the code as it was at the start
def _digest(path: Path) -> str:
    return digest(path.read_bytes().splitlines()) if path.is_file() else ""


def is_in_package(path: Path) -> bool:
    return path.is_relative_to(_PACKAGE / "recipes")


def is_shipped(path: Path) -> bool:
    """Return whether a file is one of the recipes', as it was installed or cloned."""
    if not is_in_package(path):
        return False
    return _PACKAGE.name in ("site-packages", "dist-packages") or path in _as_cloned()


@functools.cache
def _as_cloned() -> set[Path]:
    """Return the files of a clone that have neither changes nor commits of the user's."""
    tracked = _git("ls-files", "-z") or set()
    changed = _git("diff", "--name-only", "--relative", "-z", "--merge-base", "@{upstream}")
    if changed is None:
        changed = _git("diff", "--name-only", "--relative", "-z", "HEAD") or set()
    return tracked - changed


def checkout_commit() -> str | None:
    """Return the commit that this clone is at, marked `-dirty` if its files have been edited."""
    if not (_PACKAGE / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        answer = subprocess.run(command, cwd=_PACKAGE, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return answer.stdout.strip()


def _git(*words: str) -> set[Path] | None:
    command = ["git", "--no-optional-locks", *words, "--", "recipes"]
    try:
        listing = subprocess.run(command, cwd=_PACKAGE, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return {
        _PACKAGE / name for name in listing.decode(errors="surrogateescape").split("\0") if name
    }
