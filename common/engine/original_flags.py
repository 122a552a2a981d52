"""The command lines of the scripts that the recipes replace.

A recipe's `original_flags.yaml` lies beside its presets, and has:
  shared:    flags that the recipe has too, with its own meaning
  accepted:  flag -> our words for the same thing, which its values follow
  replaced:  flag -> what to do in its place; `{}` stands for its values
  is_config: a regular expression that tells the original's config files, by name and text
  configs:   such an expression -> the matching preset. The last one is empty, and matches all
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from ..files import read_text

_FROM_LAUNCHERS = ("--local_rank", "--local-rank")  # they also set LOCAL_RANK, which is read


def read_table(presets: object) -> dict[str, Any]:
    table: dict[str, Any] = {"accepted": {}, "replaced": {}, "is_config": None, "configs": {}}
    if isinstance(presets, Path) and (path := presets.with_name("original_flags.yaml")).is_file():
        table |= yaml.safe_load(read_text(path))
    return table


def translated(words: Sequence[str], presets: object, known: Collection[str]) -> list[str]:
    """Return a command line in our words. One error lists all flags that need the user's hand."""
    phrases: list[list[str]] = []  # each flag with its values
    for word in words:
        if word.startswith("--") or not phrases:
            phrases.append([])
        phrases[-1].append(word)
    if all(phrase[0].partition("=")[0] in known for phrase in phrases):
        return list(words)

    table = read_table(presets)
    ours: list[str] = []
    advice: list[str] = []
    for phrase in phrases:
        flag, *values = *phrase[0].split("=", 1), *phrase[1:]
        name = flag.removeprefix("--")
        if flag in known:
            ours += phrase
        elif name in table["accepted"]:
            ours += [*table["accepted"][name].split(), *values]
        elif name in table["replaced"]:
            advice.append(f"{flag}: {table['replaced'][name].replace('{}', ' '.join(values))}")
        elif flag not in _FROM_LAUNCHERS:
            ours += phrase  # the parser says what is wrong

    if advice:
        listed = ". ".join(advice)
        raise UserError(f"the original script's flags differ here (docs/migration.md). {listed}")
    return ours


def refuse_original_config(name: str, presets: object) -> None:
    """Name the preset that stands for one of the original's config files, which is never run."""
    path = Path(name).expanduser()
    text = read_text(path, 10_000_000) if path.is_file() else ""
    table = read_table(presets)
    if not table["is_config"] or not re.search(table["is_config"], f"{name}\n{text}"):
        return
    preset = next(
        preset
        for pattern, preset in table["configs"].items()
        if re.search(pattern, f"{name}\n{text}")
    )
    raise UserError(
        f"{name} is a config of the original script: use --config {preset}, "
        "and give your own changes as flags"
    ) from None
