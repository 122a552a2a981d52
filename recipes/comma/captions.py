"""Timed sentences from subtitles and transcripts, and how a clip's candidates are picked."""

from __future__ import annotations

import html
import itertools
import math
import re
import statistics
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common import files, video
from common.delimited import as_rows, read_columns, to_number
from common.errors import UserError, first_line
from common.tables import lookalikes

CAPTION_SUFFIXES = (
    ".srt",
    ".vtt",
    ".ass",
    ".ssa",
    ".csv",
    ".tsv",
    ".json",
)  # in order of preference
WHOLE = math.inf  # the end of a caption that lasts as long as its video
MOST_CHARACTERS = 2000  # of a sentence, and of a line in a file of cues
_ENCODINGS = ("cp1251", "gb18030", "cp932")  # subtitles are still found in these
TEXT_COLUMNS = ("text", "sentence", "caption", "phrase")
# The first of each that a table has is read.
_START_COLUMNS = ("start", "start_time", "starttime", "start_s", "start_sec", "start_seconds",
                  "start_ms", "t_start", "time_start", "begin", "begin_time", "from")  # fmt: skip
_END_COLUMNS = ("end", "end_time", "endtime", "end_s", "end_sec", "end_seconds", "end_ms",
                "t_end", "time_end", "stop", "stop_time", "to", "duration")  # fmt: skip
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


def is_caption_file(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in CAPTION_SUFFIXES
    with suppress(UserError):  # downloaders leave other JSON files beside a video
        text = files.read_text(path)
        return bool(re.search(r'"(segments|transcription|chunks)"\s*:|^\s*\[[^]]*"text"', text))
    return False


def read_captions(path: Path, video_file: Path | None = None) -> list[Caption]:
    """Return a file's captions in time order. There is at least one."""
    match path.suffix.lower():
        case ".csv" | ".tsv":
            found = _read_table(path, video_file)
        case ".json" | ".ass" | ".ssa":
            found = _read_with_pysubs2(path)
        case _:
            found = _read_cues(path)
    if not found:
        raise UserError(f"{path}: no captions found")
    return sorted(found, key=lambda caption: caption.start)


def timed(start: Any, end: Any, text: Any, where: str) -> Caption:
    """Return a checked caption. A time is a number of seconds, or [hours:]minutes:seconds."""
    end = end if end is WHOLE else seconds(end, f"{where}, end")
    words = files.composed(str(text)).split()
    caption = Caption(seconds(start, f"{where}, start"), end, " ".join(words))
    if caption.end < caption.start:
        raise UserError(
            f"{where}: it ends at {caption.end:g} s, before its start at {caption.start:g} s"
        )
    if text is None or not caption.text:
        raise UserError(f"{where}: the sentence is empty")
    require_short(caption.text, where)
    return caption


def time_columns(columns: Collection[str], source: object) -> tuple[str | None, str | None]:
    """Return the columns of a table's starts and ends. One that only looks so is an error."""
    start = next((name for name in _START_COLUMNS if name in columns), None)
    end = next((name for name in _END_COLUMNS if name in columns), None)

    alike = lookalikes(columns, ["start", "end", "begin", "stop", "onset", "offset", "timestamp"])
    unused = [name for name in alike.values() if name not in (start, end)]
    unused += [name for name in ("onset", "timestamp", "timestamps") if name in columns]
    if unused and not (start and end):
        raise UserError(
            f"{source}: the column `{unused[0]}` looks like a time, and is not used. Name those "
            "in seconds `start` and `end`, as with --columns start=YOURS end=YOURS"
        )
    if start is None and end == "duration":  # the whole video's
        return None, None
    return start, end


def timed_row(
    cells: dict[str, Any], start: str | None, end: str | None, text: Any, where: str
) -> Caption:
    """Return the caption of a table's row. Without a column, it has the video's start or end."""

    def time_in(column: str) -> float:
        unit = 1000 if column.endswith("_ms") else 1
        return seconds(cells[column], f"{where}, {column}") / unit

    first = time_in(start) if start else 0.0
    last = time_in(end) if end else WHOLE
    return timed(first, first + last if end == "duration" else last, text, where)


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


def _read_table(path: Path, video_file: Path | None) -> list[Caption]:
    columns, lines = read_columns(path, TEXT_COLUMNS, more_encodings=_ENCODINGS)
    text = next(name for name in TEXT_COLUMNS if name in columns)
    start, end = time_columns(columns, path)
    if not (start and end):
        raise UserError(f"{path}: captions need `start` and `end` columns")

    rows = as_rows(path, columns, lines)
    captions = [timed_row(row, start, end, row[text], where) for where, row in rows if row[text]]
    if start.endswith("_ms") or not _are_milliseconds(captions, video_file):
        return captions
    return [Caption(start / 1000, end / 1000, text) for start, end, text in captions]


def _are_milliseconds(captions: Sequence[Caption], video_file: Path | None) -> bool:
    """Whisper's tables have whole milliseconds under the names that others give to seconds."""
    if not captions or any(caption.start % 1 or caption.end % 1 for caption in captions):
        return False
    if statistics.median(caption.end - caption.start for caption in captions) < 100:
        return False

    if video_file is not None:  # they may also be the chapters of a long video
        with suppress(UserError):  # whoever decodes it reports that
            return max(caption.end for caption in captions) > 2 * video.duration(video_file)
    return True


def _read_with_pysubs2(path: Path) -> list[Caption]:
    import pysubs2

    try:
        if path.suffix.lower() == ".json":
            events = pysubs2.load_from_whisper(_whisper_segments(files.read_json(path)))
        else:
            text = files.read_text(path, more_encodings=_ENCODINGS)
            events = pysubs2.SSAFile.from_string(text, format_=path.suffix.lower()[1:])
        spoken = [
            (event.start / 1000, event.end / 1000, event.plaintext)
            for event in events
            if event.is_text and event.plaintext.strip()
        ]
    except UserError:
        raise
    except Exception as error:  # it passes on whatever a damaged file causes
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{path}: not readable as captions ({cause})") from None

    return [timed(*parts, f"{path}, caption {number}") for number, parts in enumerate(spoken, 1)]


def _whisper_segments(content: Any) -> list[Any]:
    """Return what whisper.cpp and transformers write as OpenAI's Whisper would."""
    if "transcription" in content:
        parts = [(part, part["offsets"]) for part in content["transcription"]]
        return [part | {"start": ms["from"] / 1000, "end": ms["to"] / 1000} for part, ms in parts]
    if "chunks" in content and "segments" not in content:
        parts = [(part, part["timestamp"]) for part in content["chunks"]]
        # The last chunk has no end where the sound stops in mid-word.
        return [part | {"start": start, "end": end or start + 1} for part, (start, end) in parts]
    parts = content["segments"] if isinstance(content, dict) else content
    return [part | {"start": float(part["start"]), "end": float(part["end"])} for part in parts]


def _read_cues(path: Path) -> list[Caption]:
    lines = files.read_text(path, more_encodings=_ENCODINGS).split("\n")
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

        # Captions may roll: a line is shown as it is spoken, and stays above the next ones.
        # YouTube also shows it alone for an instant.
        stayed = (count for count in range(len(shown)) if shown[:count] == before[-count:])
        cue = timed(timing[1], timing[2], " ".join(shown[max(stayed, default=0) :]), where)
        only_scrolls = len(shown) < len(before) and shown == before[-len(shown) :]
        if not before or (cue.end - cue.start > 0.02 and not only_scrolls):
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
