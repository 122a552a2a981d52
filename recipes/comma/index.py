"""A library's embeddings on disk, so that a later search encodes only new and changed videos.

FOLDER/SETTINGS/VIDEO.npz is named by a digest of the encoder and its settings, and one of the
video's bytes. So nothing stale is ever found. docs/narration_grounding.md has the format.
"""

from __future__ import annotations

import io
import logging
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common import files
from common.errors import UserError
from common.inspecting import content_digests
from common.run import Run
from common.samples import digest, settle_problems

from .contract import Grounder, Sentences
from .cuts import Cuts, VideoScores
from .retrieval import Windows

log = logging.getLogger(__name__)

_FORMAT = 1
_THUMBNAIL = 192  # pixels of the longer side
_AT_ONCE = 256  # windows that are scored together
_DAMAGE = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile

Entry = dict[int, tuple[np.ndarray, bytes]]  # a window's number -> its embedding and a JPEG


class Index:
    """Every process makes one, and calls `gaps`, `add` for each of its batches, and `finish`."""

    def __init__(self, run: Run, folder: Path, model: Grounder, cuts: Cuts) -> None:
        self.run, self.model, self.cuts = run, model, cuts
        encoder = {
            "format": _FORMAT,
            "encoder": model.video_fingerprint("squash"),
            "precision": run.backend.precision,
        }
        self.folder = folder / digest([repr(encoder)])
        self._settings = encoder | {"seconds": cuts.config.seconds, **run.provenance.facts}

        paths = [path for _, path, _ in cuts.videos]
        self._keys = [str(key) for key in content_digests(paths)]
        self._problems: list[UserError] = []

    def gaps(self) -> Gaps:
        """Return the dataset of the windows that are not stored yet."""
        lacking = self._lacking() if self.run.is_main else []
        lacking = self.run.gather(lacking)

        windows = sum(len(numbers) for _, numbers in lacking)
        log.info(
            f"index: encoding {windows:,} window(s) of {len(lacking):,} "
            f"of the {len(self._keys):,} video(s), into {self.folder}"
        )
        return Gaps(self.cuts, lacking)

    def add(self, samples: Sequence[Mapping[str, Any]]) -> None:
        """Encode a batch of `gaps`. It is stored at once, so that a stop costs nothing."""
        self._problems += [UserError(s["problem"]) for s in samples if "problem" in s]
        good = [sample for sample in samples if "problem" not in sample]
        if not good:
            return

        embeddings = self.model.embed(torch.cat([sample["windows"] for sample in good]))
        parts: dict[str, Entry] = defaultdict(dict)
        for sample, embedding in zip(good, embeddings.float().cpu().numpy(), strict=True):
            parts[self._keys[sample["video"]]][sample["number"]] = embedding, sample["thumbnail"]
        for key, entry in parts.items():
            self._write(self.folder / f"{key}.{min(entry)}.part", entry)

    def finish(self) -> None:
        """Join each video's parts into one file, and then stop at any unreadable window."""
        problems = self.run.gather(self._problems)
        if self.run.is_main:
            self._join_parts()
            self._describe()
        self.run.accelerator.wait_for_everyone()
        settle_problems(problems, len(self.cuts), self.run.options.skip_bad_samples)

    def scores(self, sentences: Sentences) -> Iterator[VideoScores]:
        for video, key in enumerate(self._keys):
            path = self._file(key)
            if not path.is_file():  # none of it could be decoded
                continue
            with np.load(path) as stored:
                numbers, vectors = stored["window"], torch.from_numpy(stored["vectors"])
            logits = [
                self.model.score(part.to(self.run.device), *sentences).cpu()
                for part in vectors.split(_AT_ONCE)
            ]
            yield VideoScores(video, numbers, torch.cat(logits))

    def frame(self, video: int, number: int) -> Image.Image | None:
        """Return a window's thumbnail, which spares a search from decoding anything."""
        with zipfile.ZipFile(self._file(self._keys[video])) as archive, suppress(KeyError):
            return Image.open(io.BytesIO(archive.read(f"{number}.jpg")))
        return None

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.npz"

    def _lacking(self) -> list[tuple[int, np.ndarray]]:
        """Return the videos that lack windows, and their numbers. Copies of a video count once."""
        self._join_parts()  # of a launch that was stopped

        lacking = []
        for key, video in {key: video for video, key in enumerate(self._keys)}.items():
            numbers = np.arange(self.cuts.count(video))
            # A damaged file is encoded again. Reading the vectors checks their CRC.
            with suppress(*_DAMAGE), np.load(self._file(key)) as stored:
                if len(stored["vectors"]):
                    numbers = np.setdiff1d(numbers, stored["window"])
            if len(numbers):
                lacking.append((video, numbers))
        return lacking

    def _join_parts(self) -> None:
        parts = defaultdict(list)
        for path in self.folder.glob("*.part"):
            parts[path.name.partition(".")[0]].append(path)

        for key in parts.keys() & set(self._keys):
            entry = _read([self._file(key), *parts[key]])
            if entry:
                self._write(self._file(key), entry)
            for path in parts[key]:
                path.unlink(missing_ok=True)

    def _write(self, path: Path, entry: Entry) -> None:
        numbers = np.array(sorted(entry))
        with files.atomic(path) as draft:
            with draft.open("wb") as file:
                vectors = np.stack([entry[number][0] for number in numbers])
                starts = numbers * self.cuts.config.seconds
                np.savez(file, vectors=vectors, window=numbers, start=starts)
            with zipfile.ZipFile(draft, "a") as archive:
                for number in numbers:
                    archive.writestr(f"{number}.jpg", entry[number][1])

    def _describe(self) -> None:
        """Write index.json for other programs. A search does not depend on it."""
        path = self.folder / "index.json"
        before: Any = {}
        videos = {}
        with suppress(UserError, KeyError, TypeError, ValueError):
            before = files.read_json(path)
            videos = dict(before["videos"])

        for (_, video, _), key in zip(self.cuts.videos, self._keys, strict=True):
            if self._file(key).is_file():
                videos[str(video.resolve())] = self._file(key).name
        if videos and videos != before.get("videos"):  # an index may be shared and read-only
            files.write_json(path, self._settings | {"videos": videos})


@dataclass
class Gaps:
    """A sample is one of `Cuts.windows`, with its `video`, its `number` there and a `thumbnail`."""

    cuts: Cuts
    lacking: Sequence[tuple[int, np.ndarray]]

    def __post_init__(self) -> None:
        self._windows: Windows = self.cuts.windows()
        self._ends = np.cumsum([0, *(len(numbers) for _, numbers in self.lacking)])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        place = int(np.searchsorted(self._ends, index, "right")) - 1
        video, numbers = self.lacking[place]
        number = int(numbers[index - self._ends[place]])

        sample = self._windows[self.cuts.first(video) + number]
        if "problem" in sample:
            return sample
        thumbnail = _thumbnail(sample["windows"][0, 0], sample["size"])
        return sample | {"video": video, "number": number, "thumbnail": thumbnail}


def _thumbnail(frame: torch.Tensor, size: tuple[int, int]) -> bytes:
    """Return a squashed frame [S, S, 3] as a small JPEG, in the shape of its video's `size`."""
    width, height = (max(1, round(_THUMBNAIL * side / max(size))) for side in size)
    encoded = io.BytesIO()
    Image.fromarray(frame.numpy()).resize((width, height)).save(encoded, "JPEG")
    return encoded.getvalue()


def _read(paths: Iterable[Path]) -> Entry:
    """Return the windows of those files that are whole."""
    entry = {}
    for path in paths:
        with suppress(*_DAMAGE), np.load(path) as stored:
            for number, vector in zip(stored["window"].tolist(), stored["vectors"], strict=True):
                entry[number] = vector, stored.zip.read(f"{number}.jpg")
    return entry
