"""run.json: what identifies a run, and whether a launch may continue it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import files
from ..errors import UserError
from ..options import RunOptions

FORMAT_VERSION = 2


def read_record(folder: Path) -> dict[str, Any] | None:
    """Return the content of a folder's run.json, or None if there is none of ours."""
    path = folder / "run.json"
    record = files.read_json(path) if path.is_file() else None
    if not isinstance(record, dict) or "format_version" not in record:
        return None
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, from a newer release")
    return record


def has_saved(folder: Path) -> bool:
    """A launch that failed before it saved anything leaves the folder free for any other run."""
    return any(folder.glob("checkpoints/step_*")) or any(
        (folder / name).is_dir() for name in ("best", "final")
    )


def stored_options(record: Mapping[str, Any], kind: type[RunOptions]) -> dict[str, Any]:
    """Return the values that a run was started with, of the options that may not change."""
    values = dict(record["options"])
    if record["format_version"] == 1:
        behaviour = {"allow_overlap": True, **kind.IN_FORMAT_1}
        values |= {name: value for name, value in behaviour.items() if values.get(name) is None}
    known = {field.name for field in dataclasses.fields(kind)} - kind.FREE_ON_RESUME
    return {name: value for name, value in values.items() if name in known}


def stored_config(record: Mapping[str, Any], folder: Path) -> str | None:
    """Return the run's --config, which format 1 has only in its log."""
    if record["format_version"] > 1 or not (folder / "log.txt").is_file():
        return record.get("config")
    logged = re.search(r" INFO config: (.+) \| output: ", files.read_text(folder / "log.txt"))
    return logged[1] if logged else None


def identity(
    options: RunOptions, samples: int, fingerprint: str | None, code: Mapping[str, Any]
) -> dict[str, Any]:
    fixed = {
        name: value
        for name, value in options.as_dict().items()
        if name not in options.FREE_ON_RESUME
    }
    return {
        "format_version": FORMAT_VERSION,
        "config": options.config,
        "options": fixed,
        "samples": samples,
        "fingerprint": fingerprint,
        "code": code,
    }


def changes(record: Mapping[str, Any], now: Mapping[str, Any], options: RunOptions) -> list[str]:
    """Describe how this launch's `identity` differs from the record, in options or else in data."""
    # An option that is newer than the record had its default then.
    before = {
        field.name: default_of(type(options), field.name) for field in dataclasses.fields(options)
    }
    before |= stored_options(record, type(options))

    stored, found = record["fingerprint"], now["fingerprint"]
    if record["format_version"] == 1 and stored and found:
        found = found[: len(stored)]  # format 1 covered less, and what is new has been appended
    same_data = (record["samples"], stored) == (now["samples"], found)
    may_move = {"data"} if same_data and found is not None else set()

    changed = [
        f"--{name} was {before[name]} and is now {value}"
        for name, value in now["options"].items()
        if before[name] != value and name not in may_move
    ]
    if not changed and not same_data:
        return [f"the content of --data {options.data} has changed"]
    return changed


def default_of(kind: type[RunOptions], name: str) -> Any:
    field = next(field for field in dataclasses.fields(kind) if field.name == name)
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
