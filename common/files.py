"""Reading text as people save it, and writing files that are either whole or absent."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import stat
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import chardet
import numpy as np
from safetensors import SafetensorError

from .engine.ledger import written_in
from .errors import UserError, first_line

log = logging.getLogger(__name__)

PARTIAL = ".partial"
MOST_BYTES = 2_000_000_000  # of a file that is read whole; COCO's largest has a quarter of that

# A longer list makes short Western files come out wrong.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]

_FRACTION = re.compile(r"(?<=\d\.)\d+(?=\D*$)")  # of the last number in a name

_warned: set[str] = set()
_parsing = threading.Lock()
_guards: list[Callable[[Path, bool], bool]] = []


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    try:
        status = path.stat()
        # A pipe or device may never end.
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            raise UserError(f"{path}: not an ordinary file")
        if status.st_size > most:
            raise UserError(
                f"{path}: its {status.st_size / 1e6:,.0f} MB "
                f"are past the limit of {most / 1e6:,.0f} MB"
            )
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {first_line(error)}") from None


def read_text(path: Path, most: int = MOST_BYTES, more_encodings: Sequence[str] = ()) -> str:
    """Return a file's text with plain newlines, from UTF-8, UTF-16 or Windows-1252."""
    raw = read_bytes(path, most).removesuffix(b"\x1a")
    encodings = [*_ENCODINGS, *more_encodings]
    encoding = chardet.detect(raw, include_encodings=encodings, max_bytes=most)["encoding"]
    if not raw.isascii() and not str(encoding).lower().startswith("utf"):
        return _decoded_by_guess(raw, encoding, path)
    return _decoded(raw, encoding, path)


def _decoded(raw: bytes, encoding: str | None, path: Path) -> str:
    try:
        return re.sub(r"\r\n?", "\n", raw.decode(encoding or "")).rstrip("\x1a")
    except (UnicodeDecodeError, LookupError):
        raise UserError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252") from None


def _decoded_by_guess(raw: bytes, encoding: str | None, path: Path) -> str:
    import ftfy

    # Speech recognisers leave half a character, for which chardet rules UTF-8 out.
    marked = raw.decode("utf-8-sig", errors="replace")
    broken = marked.count("\ufffd")
    if 0 < 3 * broken < len(marked) - len(marked.encode("ascii", errors="ignore")):
        line = marked.count("\n", 0, marked.index("\ufffd")) + 1
        warn_once(log, f"{path}, line {line}: a broken character is left out ({broken} in all)")
        return _decoded(marked.replace("\ufffd", "").encode(), "utf-8", path)

    lines = _decoded(raw, encoding, path).split("\n")
    warn_once(log, f"{path}: its encoding was guessed to be {encoding}; UTF-8 needs no guess")
    return "\n".join(map(ftfy.fix_encoding, lines))  # some lines may be UTF-8 all the same


def warn_once(logger: logging.Logger, message: str) -> None:
    """Warn of a file, which training may read again for every sample."""
    if message not in _warned:
        _warned.add(message)
        logger.warning(message, stacklevel=2)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
        ) from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}: not readable JSON ({first_line(error)})") from None


def map_array(path: Path, mode: Literal["r", "c"] = "r") -> np.ndarray:
    """Return a `.npy` file's numbers, which are read when used. Objects are a `ValueError`."""
    # NumPy parses the header with `ast`, which fails now and then in two threads at once under
    # Python 3.11.7.
    with _parsing:
        array: np.ndarray = np.lib.format.open_memmap(path, mode=mode)
    return array


def spelled(path: Path) -> Path:
    """Return `path` with its accents as the disk has them: macOS stores é as two characters."""
    if str(path).isascii() or _exists(path):
        return path
    folder = spelled(path.parent) if path.parent != path else path
    for form in ("NFC", "NFD"):
        other = folder / unicodedata.normalize(form, path.name)
        if _exists(other):
            return other
    return path


def is_file(path: Path) -> bool:
    """Return whether a name from a user's table is an ordinary file's, in either Unicode form."""
    return _exists(spelled(path)) and spelled(path).is_file()


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (a table's cell may be too long for a name)


def composed(name: str) -> str:
    """Return a name in the one Unicode form in which names are compared."""
    return unicodedata.normalize("NFC", name)


def natural(name: str) -> list[tuple[int, str]]:
    """Return a sort key that ignores case and puts frame 9 before frame 10."""
    parts = re.findall(r"(\d{1,18})|(\D+)", name)
    return [(int(number or -1), text.lower()) for number, text in parts]


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Return frames in the order of the numbers or times in their names: 1.25 is before 1.5."""
    stems = {path: path.with_suffix("").as_posix() for path in paths}
    fractions = [found[0] for stem in stems.values() if (found := _FRACTION.search(stem))]

    # Times either have one length or lack trailing zeros. 1.9 and 1.10 are counted.
    if any(len(digits) > 1 and digits.endswith("0") for digits in fractions) or not fractions:
        return sorted(stems, key=lambda path: natural(path.as_posix()))

    def key(path: Path) -> list[tuple[int, str]]:
        return natural(_FRACTION.sub(lambda found: found[0].ljust(18, "0"), stems[path]))

    return sorted(stems, key=key)


def visible(folder: Path) -> list[Path]:
    """Return a folder's entries in order, without hidden files, our output, or links that loop."""
    return [folder / entry.name for entry in _entries(folder)]


def walk(folder: Path) -> Iterator[Path]:
    """Yield every visible file below a folder, in order. A linked folder is entered once."""
    is_repeat = repeat_finder(folder)

    def below(parent: Path) -> Iterator[Path]:
        for entry in _entries(parent):
            path = parent / entry.name
            # Only a link costs a call to the disk.
            is_folder = path.is_dir() if entry.is_symlink() else entry.is_dir()
            if not is_folder:
                yield path
            elif not is_repeat(path):
                yield from below(path)

    return below(folder)


def repeat_finder(root: Path) -> Callable[[Path], bool]:
    """Return a test of whether a walk from `root` meets a folder under another name as well."""
    real_root = root.resolve()
    entered = set()

    def is_repeat(folder: Path) -> bool:
        real = folder.resolve()
        if folder.is_symlink() and real != real_root and real.is_relative_to(real_root):
            is_hidden = any(part.startswith(".") for part in real.relative_to(real_root).parts)
            if not is_hidden:  # the walk reaches it under its own name
                return True

        repeated = real in entered
        entered.add(real)
        return repeated

    return is_repeat


def name_in(folder: Path, path: Path) -> str:
    """Return the way from `folder` to a path that `walk` gave, far faster than `relative_to`."""
    return "/".join(path.parts[len(folder.parts) :])


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    return [
        entries[name]
        for name in sorted(entries.keys() - written_in(folder, entries))
        if not name.startswith((".", "__MACOSX"))
        and not (entries[name].is_symlink() and _loops(folder / name))
    ]


def _loops(link: Path) -> bool:
    """Return whether a link leads to a folder on the way to it, or to one above."""
    way = Path(os.path.abspath(link)).parents  # noqa: PTH100 (links must stay as they are)
    return link.is_dir() and any(parent.resolve().is_relative_to(link.resolve()) for parent in way)


@contextmanager
def guarded(may_replace: Callable[[Path, bool], bool]) -> Iterator[None]:
    """Have `atomic` and `remove` ask `may_replace(path, writing)` first, meanwhile."""
    _guards.append(may_replace)
    try:
        yield
    finally:
        _guards.pop()


def remove(path: Path) -> None:
    """Delete a file or folder, unless it is in a run's output folder and no launch wrote it."""
    if not all(may_replace(path, False) for may_replace in _guards):
        return
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def partial(path: Path) -> Path:
    """Return the hidden name under which `path` is written until it is whole."""
    return path.with_name(f".{path.name}{PARTIAL}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write, most often a full disk, into a `UserError`, and clear what it left."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        remove(partial(path))
        raise UserError(
            f"{path}: could not be written ({first_line(error)}). Is the disk full? "
            "Everything saved earlier is intact: make room and run the same command again"
        ) from None


def publish(path: Path) -> None:
    """Flush `partial(path)` to the disk and give it its real name."""
    draft = partial(path)
    for written in [*draft.rglob("*"), draft]:
        _flush(written)
    if draft.is_dir() and path.is_dir():
        # A folder cannot be swapped in one step, but each of its files can.
        for file in sorted(draft.iterdir()):
            file.replace(path / file.name)
        draft.rmdir()
    else:
        draft.replace(path)
    _flush(path.parent)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft path for a file or folder; it becomes `path` only if the block completes."""
    with writing(path):
        for may_replace in _guards:
            may_replace(path, True)
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(partial(path))
        yield partial(path)
        publish(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> int:
    """Write JSON Lines, and return how many."""
    count = 0
    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            count += 1
    return count


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
