"""Decoding clips for one model: the check before training, and the cache of cropped frames."""

from __future__ import annotations

import dataclasses
import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from common import files
from common.cache import ArrayCache
from common.errors import UserError
from common.images import is_image
from common.inspecting import inspect_all, passed
from common.samples import attempt_all, usable
from common.video import is_video

from . import depth, signals, spans, streams, transforms
from .clip import Clip, Stream
from .config import ActionMaeConfig
from .sensors import IMAGE_KINDS, in_order
from .splitting import with_contents

log = logging.getLogger(__name__)

_PART = 32  # frames in one entry of the cache, so that a long clip is never in memory whole
PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Decoder:
    """Reads streams for one model's preprocessing."""

    config: ActionMaeConfig
    folder: Path | None = None
    keep_frames: bool = False  # what was decoded is kept in the folder
    rates: Mapping[str, float] = field(default_factory=dict)  # that the user states

    def checked(
        self,
        clips: Sequence[Clip],
        modalities: Sequence[str],
        skip_bad: bool,
        labelled: bool = True,
        process: tuple[int, int] = (0, 1),
        require_all: bool = True,
    ) -> list[Clip]:
        """Decode the `modalities` of every clip, and drop its others.

        A clip needs one of them, and with `require_all` a labelled clip needs them all. Every
        process must make the same call, with its number and their count as `process`.
        """
        results = attempt_all(
            clips, lambda clip: self.narrowed(clip, modalities, labelled, labelled and require_all)
        )
        numbers = [number for number, result in enumerate(results) if isinstance(result, Clip)]
        complete = with_contents([result for result in results if isinstance(result, Clip)])

        findings = iter(self._inspect_all(complete))
        for number, clip in zip(numbers, complete, strict=True):
            of_clip = list(islice(findings, len(clip.streams)))
            try:
                results[number] = self.completed(clip, of_clip)
            except UserError as error:
                results[number] = error
        good = usable(results, skip_bad)
        _warn_of_faults(good)

        if self.keep_frames:  # the cache may be newer than the check
            rank, processes = process
            attempt_all(good[rank::processes], self._fill_cache)
        return good

    def inspect(self, stream: Stream, modality: str) -> dict[str, Any]:
        """Decode a whole stream, once for each cache, and return what `Stream` keeps of that."""
        stream = dataclasses.replace(stream, content=stream.content or streams.content_of(stream))

        def measure() -> np.ndarray:
            return np.array(json.dumps(self._measure(stream, modality)))

        stored = self._cache.get(f"checked {self._key(stream, modality)}", stream.content, measure)
        return dict(json.loads(stored.item()))

    def completed(self, clip: Clip, findings: Sequence[Any]) -> Clip:
        """Return a clip with what `inspect` found in its streams, or raise the first problem."""
        known = {
            modality: dataclasses.replace(stream, **passed(found))
            for (modality, stream), found in zip(clip.streams.items(), findings, strict=True)
        }
        return spans.cut(dataclasses.replace(clip, streams=spans.timed(known, self.rates)))

    def examined(self, clip: Clip) -> Clip:
        """Check one clip, in this process alone."""
        findings = [self.inspect(stream, modality) for modality, stream in clip.streams.items()]
        return self.completed(clip, findings)

    def signal(self, stream: Stream, modality: str) -> np.ndarray:
        """Return all of a clip's joints [T, J, 3] or readings [T, C], in the model's units."""
        sensor = self.config.sensors[modality]
        if not self.keep_frames or stream.path.suffix.lower() == ".npy":
            values = signals.clip_values(stream, modality, sensor)
        else:
            key = self._key(stream, modality)
            values = self._cache.get(
                key, stream.content, lambda: signals.whole(stream, modality, sensor).values
            )
            values = values[stream.first : stream.first + stream.length]
        return signals.for_model(values, modality, self.config)

    def frames(self, stream: Stream, modality: str, indices: np.ndarray) -> np.ndarray:
        """Return canvases [T, side, side, 1 or 3] or joints [T, J, 3], at rising `indices`."""
        if not self._has_images(modality):
            return self.signal(stream, modality)[indices]

        indices = indices + stream.first
        if self.keep_frames:
            cached = self._cached(stream, modality, indices.tolist())
            if cached is not None:
                return cached
            self._store(stream, modality)
        where = transforms.geometry(self.config, modality)
        return streams.read_canvases(stream, self.config.style(modality), where, indices)

    def describe(self, stream: Stream, modality: str) -> str:
        """Name a checked clip's stream, and all that its frames depend on."""
        return f"{self._key(stream, modality)} {stream.first} {stream.length}"

    # The check

    def narrowed(
        self, clip: Clip, modalities: Sequence[str], labelled: bool, require_all: bool
    ) -> Clip:
        used = [modality for modality in modalities if modality in clip.streams]
        lacking = [modality for modality in modalities if modality not in used]
        if not used or (require_all and lacking):
            has = f" (it has {', '.join(in_order(clip.streams))})" if clip.streams else ""
            raise UserError(f"{clip.where}: the clip has no {' and no '.join(lacking)}{has}")

        if labelled and not clip.label:
            raise UserError(f"{clip.where}: the label is empty")
        if labelled and clip.label not in self.config.classes:
            raise UserError(f"{clip.where}: `{clip.label}` is not one of the model's classes")

        lead = in_order(clip.streams)[0]
        if clip.span and not clip.span.in_seconds and lead != used[0]:
            raise UserError(
                f"{clip.where}: start_frame and end_frame count the frames of {lead}, "
                "which is not used. Give `start` and `end` in seconds, or leave its column out"
            )
        return dataclasses.replace(clip, streams={name: clip.streams[name] for name in used})

    def _inspect_all(self, clips: Sequence[Clip]) -> list[Any]:
        """Return what `inspect` finds in each stream of each clip, sharing the work."""
        work = []
        for clip in clips:
            for modality, stream in clip.streams.items():
                content = (clip.contents or {}).get(modality, "")
                work.append((dataclasses.replace(stream, content=content), modality))

        def depends_on(pair: tuple[Stream, str]) -> list[str]:
            stream, modality = pair
            return [self._key(stream, modality), stream.content]

        done, last_note = 0, time.monotonic()

        def inspect(pair: tuple[Stream, str]) -> dict[str, Any]:
            nonlocal done, last_note
            if time.monotonic() > last_note + PROGRESS_SECONDS:
                last_note = time.monotonic()
                log.info(f"this process has decoded {done} of the {len(work)} streams")
            done += 1
            return self.inspect(*pair)

        return inspect_all(work, inspect, "actionmae 2", depends_on)

    def _measure(self, stream: Stream, modality: str) -> dict[str, Any]:
        paths = streams.files_of(stream)
        size = sum(path.stat().st_size for path in paths)
        found: dict[str, Any] = {"content": stream.content, "size": size}

        if not self._has_images(modality):
            return found | signals.measure(stream, modality, self.config)

        style = self.config.style(modality)
        if is_video(stream.path):
            found["rate"] = streams.video_rate(stream)
        if stream.path.is_dir() and not stream.ending:
            strays = sum(map(is_image, files.visible(stream.path))) - len(paths)
            found["faults"] = {"images beside the numbered frames were passed over": strays}

        # Whichever pass over the frames is needed anyway also counts them.
        def frames() -> Iterator[np.ndarray]:
            height = transforms.geometry(self.config, modality).height
            found["length"] = 0
            for frame in streams.read_frames(stream, style, height):
                found["length"] += 1
                yield frame

        if style == "depth" and self.config.depth_range == "clip":
            found["depth_range"] = depth.clip_range(frames())
        if self.keep_frames:
            found["length"] = self._store(dataclasses.replace(stream, **found), modality)
        elif "length" not in found:
            found["length"] = sum(1 for _ in frames())
        return found

    # The cache

    @property
    def _cache(self) -> ArrayCache:
        return ArrayCache(self.folder if self.keep_frames else None)

    def _cached(self, stream: Stream, modality: str, indices: list[int]) -> np.ndarray | None:
        """Return the canvases at `indices`, or None if the cache lacks any."""
        key = self._key(stream, modality)
        parts = {}
        for number in {index // _PART for index in indices}:
            part = self._cache.find(f"{key} {number}", stream.content)
            if part is None:
                return None
            parts[number] = part

        canvases = [parts[index // _PART][index % _PART] for index in indices]
        return streams.stacked(canvases, self.config.style(modality))

    def _store(self, stream: Stream, modality: str) -> int:
        """Put a stream's canvases into the cache, and return how many there are."""
        key, style = self._key(stream, modality), self.config.style(modality)
        canvases = streams.each_canvas(stream, style, transforms.geometry(self.config, modality))
        length = 0
        while part := list(islice(canvases, _PART)):
            stacked = streams.stacked(part, style)
            self._cache.put(f"{key} {length // _PART}", stream.content, stacked)
            length += len(part)
        return length

    def _fill_cache(self, clip: Clip) -> None:
        for modality, stream in clip.streams.items():
            last = f"{self._key(stream, modality)} {(stream.first + stream.length - 1) // _PART}"
            if self._has_images(modality) and self._cache.find(last, stream.content) is None:
                self._store(stream, modality)

    def _key(self, stream: Stream, modality: str) -> str:
        """Name a stream, and every setting that its decoded form depends on."""
        if self._has_images(modality):
            where = transforms.geometry(self.config, modality)
            style = self.config.style(modality)
            region = where.height, where.window, where.corner, where.canvas, where.centred
            form = f"{style} {region} {self.config.depth_range if style == 'depth' else ''}"
        else:
            layout = signals.layout_of(self.config.sensors[modality])
            form = f"{layout} {self.config.normalise_keypoints}"
        return f"actionmae 3 {modality} {form} {stream.path.absolute()} {stream.ending}"

    def _has_images(self, modality: str) -> bool:
        return self.config.sensors[modality].kind in IMAGE_KINDS


def _warn_of_faults(clips: Sequence[Clip]) -> None:
    affected = defaultdict(list)
    counted = set()  # many clips may be cut out of one file
    for clip in clips:
        for modality, stream in clip.streams.items():
            for fault, count in stream.faults.items():
                if count:
                    is_new = (modality, stream.path) not in counted
                    affected[modality, fault].append((clip.name, count * is_new))
            counted.add((modality, stream.path))

    for (modality, fault), cases in affected.items():
        total = sum(count for _, count in cases)
        example, _ = cases[0]
        log.warning(
            f"{modality}: {total} {fault}, in {len(cases)} of {len(clips)} clips, such as {example}"
        )
