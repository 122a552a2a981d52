"""Decoding clips for one model: the check before training, and the cache of cropped frames."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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

from . import depth, skeletons, streams, transforms
from .clip import Clip, Stream
from .config import ActionMaeConfig, in_order
from .splitting import with_contents

log = logging.getLogger(__name__)

_PART = 32  # frames in one entry of the cache, so that a long clip is never in memory whole


@dataclass(frozen=True)
class Decoder:
    """Reads streams for one model's preprocessing."""

    config: ActionMaeConfig
    folder: Path | None = None
    keep_frames: bool = False  # what was decoded is kept in the folder

    def checked(
        self,
        clips: Sequence[Clip],
        modalities: Sequence[str],
        skip_bad: bool,
        labelled: bool = True,
        process: tuple[int, int] = (0, 1),
    ) -> list[Clip]:
        """Decode the `modalities` of every clip, and drop its others.

        A labelled clip needs them all, and any other clip one of them. Every process must make
        the same call, with its number and their count as `process`.
        """
        results = attempt_all(clips, lambda clip: self._narrowed(clip, modalities, labelled))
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
        expected = self.config.num_joints
        known = {}
        for (modality, stream), found in zip(clip.streams.items(), findings, strict=True):
            known[modality] = dataclasses.replace(stream, **passed(found))
            joints = known[modality].joints
            if joints and expected not in (None, joints):
                raise UserError(
                    f"{stream.path}: has {joints} joints, but the model's skeletons have {expected}"
                )
        return dataclasses.replace(clip, streams=known)

    def frames(self, stream: Stream, modality: str, indices: np.ndarray) -> np.ndarray:
        """Return canvases [T, side, side, 1 or 3] or joints [T, J, 3]."""
        if modality == "skeleton":
            key = self._key(stream, modality)
            joints = self._cache.get(key, stream.content, lambda: streams.read_skeleton(stream)[0])
            if self.config.centre_skeleton:
                joints = skeletons.centred(joints)
            return joints[indices]

        if self.keep_frames:
            cached = self._cached(stream, modality, indices.tolist())
            if cached is not None:
                return cached
            self._store(stream, modality)
        where = transforms.geometry(self.config, modality)
        return streams.read_canvases(stream, modality, where, indices)

    # The check

    def _narrowed(self, clip: Clip, modalities: Sequence[str], labelled: bool) -> Clip:
        used = [modality for modality in modalities if modality in clip.streams]
        lacking = [modality for modality in modalities if modality not in used]
        if not used or (labelled and lacking):
            has = f" (it has {', '.join(in_order(clip.streams))})" if clip.streams else ""
            raise UserError(f"{clip.where}: the clip has no {' and no '.join(lacking)}{has}")

        if labelled and not clip.label:
            raise UserError(f"{clip.where}: the label is empty")
        if labelled and clip.label not in self.config.classes:
            raise UserError(f"{clip.where}: `{clip.label}` is not one of the model's classes")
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

        return inspect_all(work, lambda pair: self.inspect(*pair), "actionmae 1", depends_on)

    def _measure(self, stream: Stream, modality: str) -> dict[str, Any]:
        paths = streams.files_of(stream)
        size = sum(path.stat().st_size for path in paths)
        found: dict[str, Any] = {"content": stream.content, "size": size}

        if modality == "skeleton":
            joints, counts = streams.read_skeleton(stream)
            self._cache.put(self._key(stream, modality), stream.content, joints)
            faults = dict(zip(skeletons.FAULTS, counts, strict=True))
            return found | {"length": len(joints), "joints": joints.shape[1], "faults": faults}

        if stream.path.is_dir() and not stream.ending:
            strays = sum(map(is_image, files.visible(stream.path))) - len(paths)
            found["faults"] = {"images beside the numbered frames were passed over": strays}

        # Whichever pass over the frames is needed anyway also counts them.
        def frames() -> Iterator[np.ndarray]:
            height = transforms.geometry(self.config, modality).height
            found["length"] = 0
            for frame in streams.read_frames(stream, modality, height):
                found["length"] += 1
                yield frame

        if modality == "depth" and self.config.depth_range == "clip":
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
        return streams.stacked(canvases, modality)

    def _store(self, stream: Stream, modality: str) -> int:
        """Put a stream's canvases into the cache, and return how many there are."""
        key = self._key(stream, modality)
        canvases = streams.each_canvas(stream, modality, transforms.geometry(self.config, modality))
        length = 0
        while part := list(islice(canvases, _PART)):
            stacked = streams.stacked(part, modality)
            self._cache.put(f"{key} {length // _PART}", stream.content, stacked)
            length += len(part)
        return length

    def _fill_cache(self, clip: Clip) -> None:
        for modality, stream in clip.streams.items():
            last = f"{self._key(stream, modality)} {(stream.length - 1) // _PART}"
            if modality != "skeleton" and self._cache.find(last, stream.content) is None:
                self._store(stream, modality)

    def _key(self, stream: Stream, modality: str) -> str:
        """Name a stream, and every setting that its decoded form depends on."""
        region = None
        if modality != "skeleton":
            where = transforms.geometry(self.config, modality)
            region = where.height, where.window, where.corner, where.canvas, where.centred
        scale = self.config.depth_range if modality == "depth" else ""
        return f"actionmae 2 {modality} {region} {scale} {stream.path.absolute()} {stream.ending}"


def _warn_of_faults(clips: Sequence[Clip]) -> None:
    affected = defaultdict(list)
    for clip in clips:
        for modality, stream in clip.streams.items():
            for fault, count in stream.faults.items():
                if count:
                    affected[modality, fault].append((clip.name, count))

    for (modality, fault), cases in affected.items():
        total = sum(count for _, count in cases)
        example, _ = cases[0]
        log.warning(
            f"{modality}: {total} {fault}, in {len(cases)} of {len(clips)} clips, such as {example}"
        )
