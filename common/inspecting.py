"""Looking at users' files once: processes share the work, which is kept until a file changes."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object

from . import files
from .errors import UserError, first_line
from .images import ImageSource
from .samples import attempt_all, digest

Item = TypeVar("Item")

_ROUND = 4096  # items between two writes of what was found, which is the most that a stop costs


@dataclass
class _Memory:
    folder: Path
    accelerator: Accelerator
    kinds: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Files' digests, for which one launch asks several times.
    contents: dict[ImageSource, str | None] = field(default_factory=dict)

    def recall(self, kind: str) -> dict[str, Any]:
        if self.accelerator.in_turns:  # each process reads what those before it have found
            self.kinds.pop(kind, None)
            return self._read(kind)
        if kind not in self.kinds:
            self.kinds[kind] = broadcast_object_list(
                [self._read(kind) if self.accelerator.is_main_process else {}]
            )[0]
        return self.kinds[kind]

    def _read(self, kind: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path in self.folder.glob(f"{digest([kind])}-*.json"):
            with suppress(OSError, ValueError):  # its files are inspected again
                found |= json.loads(path.read_bytes())
        return found

    def store(self, kind: str, found: dict[str, Any]) -> None:
        if found and self.accelerator.is_main_process:
            files.write_text(
                self.folder / f"{digest([kind])}-{secrets.token_hex(8)}.json", json.dumps(found)
            )


_memories: list[_Memory] = []


@contextmanager
def remembering(folder: Path, accelerator: Accelerator) -> Iterator[None]:
    """Make `inspect_all` share its work and keep its results in `folder`, meanwhile."""
    _memories.append(_Memory(folder, accelerator))
    try:
        yield
    finally:
        _memories.pop()


def inspect_all(
    items: Sequence[Item],
    inspect: Callable[[Item], Any],
    kind: str,
    about: Callable[[Item], Sequence[Any]],
) -> list[Any]:
    """Return `inspect(item)` for each item, as JSON would, or the `UserError` that it raised.

    `about(item)` lists all that the result depends on: files, and text or bytes. `kind` names the
    inspection, and must change when its meaning does. Inside a `Run`, every process must make the
    same call.
    """
    memory = _memories[-1] if _memories else None
    rank, processes = 0, 1
    if memory and not memory.accelerator.in_turns:
        rank, processes = memory.accelerator.process_index, memory.accelerator.num_processes
    known = memory.recall(kind) if memory else {}

    # Machines may see one file with other times, so the first process's view counts.
    keys = [digest(map(_version, about(item))) for item in items] if rank == 0 else []
    keys = broadcast_object_list([keys])[0] if processes > 1 else keys
    unknown = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
    new = list(unknown.items())

    failed: dict[str, UserError] = {}
    for start in range(0, len(new), _ROUND * processes):
        share = new[start + rank : start + _ROUND * processes : processes]
        results = attempt_all(share, lambda pair: json.loads(json.dumps(inspect(pair[1]))))
        pairs = [(key, result) for (key, _), result in zip(share, results, strict=True)]
        pairs = gather_object(pairs) if processes > 1 else pairs
        failed |= {key: result for key, result in pairs if isinstance(result, UserError)}
        passed = {key: result for key, result in pairs if key not in failed}
        known |= passed
        if memory:
            memory.store(kind, passed)
    return [failed[key] if key in failed else known[key] for key in keys]


def passed(result: Any) -> Any:
    """Return a result of `inspect_all`, or raise it if it is an error."""
    if isinstance(result, UserError):
        raise result
    return result


def content_digests(sources: Sequence[ImageSource]) -> list[str | None]:
    """Return a digest of each file's bytes, or None if unreadable. Every process must call this."""
    known = _memories[-1].contents if _memories else {}
    new = [source for source in sources if source not in known]
    digests = inspect_all(new, _content_digest, "content 1", lambda file: [file])
    for source, found in zip(new, digests, strict=True):
        known[source] = None if isinstance(found, UserError) else found
    return [known[source] for source in sources]


def _content_digest(source: ImageSource) -> str:
    if not isinstance(source, Path):
        return hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    if not source.is_file():
        raise UserError(f"{source}: no such file")
    try:
        with source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise UserError(f"{source}: {first_line(error)}") from None


def _version(part: Any) -> str | bytes:
    if isinstance(part, str | bytes):
        return part
    try:
        if not isinstance(part, Path):  # stored in a table
            return bytes(part.read_bytes())
        status = os.stat(part)  # noqa: PTH116
    except (OSError, ValueError, UserError):
        return f"{part} is unreadable"
    # The time of the last change of status also moves when a tool puts the file's own time back.
    return f"{part} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
