"""Videos with their captions beside them: `talk.mp4`, and `talk.srt` or `talk.en.vtt`."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from common import files
from common.errors import UserError
from common.samples import check_all
from common.split_names import splits_of_paths
from common.video import is_video

from ..captions import CAPTION_SUFFIXES, is_caption_file
from ..library import Splits, Video
from .shared import by_split

log = logging.getLogger(__name__)

# From videos by name to the caption file that has been written for each, or its fault
Transcribe = Callable[[Mapping[str, Path]], Mapping[Path, Path | UserError]]


def read_folder(root: Path, skip_bad: bool, transcribe: Transcribe | None = None) -> Splits:
    found = list(files.walk(root))
    paths = [path for path in found if is_video(path)]
    caption_files = _caption_files(found, set(map(_stem, paths)))

    transcripts: Mapping[Path, Path | UserError] = {}
    if transcribe is not None:
        lacking = [path for path in paths if _stem(path) not in caption_files]
        transcripts = transcribe({files.name_in(root, path): path for path in lacking})

    def narrated(path: Path) -> Video:
        captions = caption_files.get(_stem(path)) or transcripts.get(path)
        if isinstance(captions, UserError):
            raise captions
        if captions is None:
            raise UserError(
                f"{path}: there is no .srt, .vtt, .csv file of captions beside it, nor any other "
                "that docs/data.md lists; --transcribe makes captions from its speech"
            )
        return Video(files.name_in(root, path), str(path), str(captions)).counted()

    videos = check_all(paths, narrated, skip_bad)
    return by_split(videos, splits_of_paths([video.name for video in videos], root))


def _stem(path: Path) -> Path:
    return Path(files.composed(str(path.with_suffix(""))))


def _caption_files(found: Sequence[Path], stems: set[Path]) -> dict[Path, Path]:
    """Return the caption file of each of `stems`, the videos' paths without their suffixes."""
    choices = defaultdict(list)
    for path in found:
        suffix = path.suffix.lower()
        if suffix not in CAPTION_SUFFIXES:
            continue
        stem = _stem(path)
        owner = stem if stem in stems else stem.with_suffix("")

        if owner in stems and is_caption_file(path):
            # A file without a language comes first, then English, then the preferred format.
            rank = stem != owner, not stem.suffix.startswith(".en"), CAPTION_SUFFIXES.index(suffix)
            choices[owner].append((rank, path))
        elif suffix not in (".csv", ".tsv", ".json"):
            log.warning(f"{path}: there is no video of this name")

    chosen = {owner: min(ranked)[1] for owner, ranked in choices.items()}
    several = [chosen[owner] for owner, ranked in choices.items() if len(ranked) > 1]
    if several:
        log.warning(
            f"{len(several)} video(s) have several caption files, of which one is read, "
            f"such as {several[0]}"
        )
    return chosen
