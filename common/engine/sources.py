"""The code that a run was started with, so that a resume can tell an edit from an upgrade."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..options import RunOptions
from ..samples import digest

_PACKAGE = Path(__file__).resolve().parents[2]  # a clone, or site-packages
_SCRIPT = "script"


def describe_code(options: RunOptions) -> dict[str, Any]:
    """Return the digest of the script and of each module of its own, and whether that is as it was shipped."""
    return {
        name: {"file": path.name if name == _SCRIPT else name, "digest": _digest(path), "shipped": is_shipped(path)}
        for name, path in _files(options).items()
    }


def edited_files(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the files that differ between two results of `describe_code`, other than through an upgrade."""
    pairs = [(before[name], now[name]) for name in now if name in before]
    return [
        new["file"] for old, new in pairs if old["digest"] != new["digest"] and not (old["shipped"] and new["shipped"])
    ]


def _files(options: RunOptions) -> dict[str, Path]:
    script = getattr(sys.modules.get(type(options).__module__), "__file__", None)
    if script is None:  # a notebook
        return {}
    script = Path(script).resolve()

    # A recipe's own modules are those that it has imported from beside it, or from the installed recipes.
    found = {}
    for module in list(sys.modules.values()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        for home in (script.parent, _PACKAGE / "recipes"):
            if file.startswith(f"{home}/") and file.endswith(".py") and file != str(script):
                name = Path(file).relative_to(home)
                if name.parts[0] != "common" and "site-packages" not in name.parts:
                    found[name.as_posix()] = Path(file)
    return {_SCRIPT: script} | found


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


def _git(*words: str) -> set[Path] | None:
    command = ["git", "--no-optional-locks", *words, "--", "recipes"]
    try:
        listing = subprocess.run(command, cwd=_PACKAGE, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return {_PACKAGE / name for name in listing.decode(errors="surrogateescape").split("\0") if name}
