"""Split lists: text files with one sample a line."""

from __future__ import annotations

from pathlib import Path

from common import files
from common.errors import UserError


def read_list(path: Path) -> list[tuple[str, str]]:
    """Return each line's place and its text, without blank lines and `#` comments."""
    lines = [
        line.partition("#")[0].replace("\\", "/").strip()
        for line in files.read_text(path).split("\n")
    ]
    entries = [
        (f"{path}, line {number}", line)
        for number, line in enumerate(lines, 1)
        if line.strip(",; \t")
    ]
    if not entries:
        raise UserError(f"{path}: lists no samples")
    return entries
