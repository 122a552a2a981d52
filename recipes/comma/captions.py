"""Timed sentences from SubRip, WebVTT and CSV files, and how a clip's candidates are picked."""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common import files
from common.delimited import read_delimited, to_number
from common.errors import UserError

CAPTION_SUFFIXES = (".srt", ".vtt", ".csv")  # in order of preference
WHOLE = math.inf  # the end of a caption that lasts as long as its video
MOST_CHARACTERS = 2000  # of a sentence, and of a line in a file of cues
_CLOCK = r"(?:\d+:)?\d+:\d+(?:[.,]\d+)?"
_TIMING = re.compile(rf"\s*({_CLOCK})\s*-->\s*({_CLOCK})(?:\s.*)?")
_TIMING_START = re.compile(r"\s*[\d:.,]*\d\S*\s*-+>")  # also of a misspelt one
_MARKUP = re.compile(
    r"<(\d[\d:.]+|/?(?:[cibuv]|font|lang|ruby|rt)(?:[. ][^>]*)?)>|\{\\[^}]*\}", re.IGNORECASE
)


class Caption(NamedTuple):
    start: float
    end: float
    text: str


def read_captions(path: Path) -> list[Caption]:
    """Return a file's captions in time order. There is at least one."""
    if path.suffix.lower() == ".csv":
        rows = read_delimited(path, "text")
        found = [
            timed(row.get("start"), row.get("end"), row["text"], where)
            for where, row in rows
            if row["text"]
        ]
    else:
        found = _read_cues(path)
    if not found:
        raise UserError(f"{path}: no captions found")
    return sorted(found, key=lambda caption: caption.start)


def timed(start: Any, end: Any, text: Any, where: str) -> Caption:
    """Return a checked caption. A time is a number of seconds, or [hours:]minutes:seconds."""
    end = end if end is WHOLE else seconds(end, f"{where}, end")
    caption = Caption(seconds(start, f"{where}, start"), end, " ".join(str(text).split()))
    if caption.end < caption.start:
        raise UserError(
            f"{where}: it ends at {caption.end:g} s, before its start at {caption.start:g} s"
        )
    if text is None or not caption.text:
        raise UserError(f"{where}: the sentence is empty")
    require_short(caption.text, where)
    return caption


def require_short(text: str, where: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise UserError(
            f"{where}: its {len(text):,} characters are past the limit of {MOST_CHARACTERS:,}"
        )


def seconds(value: Any, where: str) -> float:
    if isinstance(value, str) and re.fullmatch(_CLOCK, value.strip()):
        parts = value.replace(",", ".").split(":")
        return sum(float(part) * 60**power for power, part in enumerate(reversed(parts)))

    number = to_number(value, where)
    if not 0 <= number < 1e8:
        raise UserError(f"{where}: {value} is not a time in a video")
    return number


def span(caption: Caption, min_time: float) -> tuple[int, int]:
    """Return a caption's whole seconds, after widening it about its centre to `min_time`."""
    start, end = caption.start, caption.end
    if end - start < min_time:
        start = max(0.0, start - (min_time - (end - start)) / 2)
        end = start + min_time
    return int(start), int(end)


def candidates(captions: Sequence[Caption], drawn: int, count: int) -> list[int]:
    """Return `count` consecutive rows around the drawn one, grown so as to span the least time."""
    first = last = drawn
    while last - first + 1 < count:
        if first == 0:
            return [min(row, len(captions) - 1) for row in range(count)]
        if last == len(captions) - 1:
            return [max(row, 0) for row in range(last + 1 - count, last + 1)]
        earlier = captions[last].end - captions[first - 1].start
        if earlier < captions[last + 1].end - captions[first].start:
            first -= 1
        else:
            last += 1
    return list(range(first, last + 1))


def _read_cues(path: Path) -> list[Caption]:
    lines = files.read_text(path).split("\n")
    for number, line in enumerate(lines, 1):
        require_short(line, f"{path}, line {number}")
    marks = [number for number, line in enumerate(lines) if _TIMING_START.match(line)]

    captions: list[Caption] = []
    before: list[str] = []  # the lines of the cue before
    for mark, following in itertools.pairwise([*marks, len(lines)]):
        where = f"{path}, line {mark + 1}"
        timing = _TIMING.fullmatch(lines[mark])
        if timing is None:
            raise UserError(f"{where}: expected a timing such as 00:01:02.500 --> 00:01:04.000")
        shown = _cue_lines(lines[mark + 1 : following], is_last=following == len(lines))
        if not shown:
            continue

        # YouTube's captions roll: a line is shown as it is spoken, then for an instant alone,
        # then above the next.
        cue = timed(timing[1], timing[2], " ".join(shown), where)
        if len(shown) > 1 and shown[:1] == before[-1:]:
            cue = cue._replace(text=" ".join(shown[1:]))
        if cue.end - cue.start > 0.02 or not before:
            captions.append(cue)
        before = shown
    return captions


def _cue_lines(body: list[str], is_last: bool) -> list[str]:
    """Return what a viewer sees of the lines between two timings."""
    if not is_last and len(body) > 1:
        ends_in_number = body[-1].strip().isdigit()
        ends_in_name = not body[-2] and any(map(str.strip, body[:-1]))
        if ends_in_number or ends_in_name:  # which is the next cue's
            body = body[:-1]

    text = re.split(r"\n\n(?:NOTE|STYLE|REGION)\b", "\n" + "\n".join(body))[0]
    plain = (html.unescape(_MARKUP.sub("", line)) for line in text.split("\n"))
    return [" ".join(line.split()) for line in plain if line.strip()]
