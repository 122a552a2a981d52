"""Clips as the model sees them: splits, the check before training, the cache, samples and batches."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from common import files
from common.cache import ArrayCache
from common.errors import UserError
from common.images import is_image
from common.inspecting import inspect_all, passed
from common.samples import attempt_all, digest, usable

from . import depth, skeletons, streams, transforms
from .clip import Clip, Collection, Splits, Stream
from .config import ActionMaeConfig, in_order
from .splitting import ClipSplitter, describe, marked_splits, with_contents

log = logging.getLogger(__name__)

_PART = 32  # frames in one entry of the cache, so that a long clip is never in memory whole


def modalities_of(clips: Sequence[Clip]) -> tuple[str, ...]:
    return in_order({modality for clip in clips for modality in clip.streams})


def split_up(
    found: Collection, modalities: Sequence[str], val_size: float, excluded: set[str]
) -> Splits:
    """Return unchecked clips by split. Without a validation split, one is held out of the training subjects."""
    splits, splitter = marked_splits(found, modalities, excluded), ClipSplitter(found)
    splitter.require_apart(splits, "--data")
    groups = {clip.subject or clip.name for clip in splits.get("train", [])}
    if val_size and "val" not in splits and len(groups) > max(1, val_size):
        splits["train"], splits["val"] = splitter.hold_out(splits["train"], val_size)

    labels = {clip.label for clips in splits.values() for clip in clips if clip.label}
    if "train" in splits and (
        untaught := sorted(labels - {clip.label for clip in splits["train"]})
    ):
        log.warning(f"{len(untaught)} class(es) have no training clip, such as `{untaught[0]}`")
    for split, clips in splits.items():
        log.info(f"{split}: {describe(clips)}")
    return splits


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
        """Decode the `modalities` of every clip, and drop its others. A labelled clip needs them all, any other one.

        Every process must make the same call, with its number and their count as `process`.
        """
        results = attempt_all(clips, lambda clip: self._narrowed(clip, modalities, labelled))
        complete = with_contents([clip for clip in results if isinstance(clip, Clip)])
        work = [
            (dataclasses.replace(stream, content=(clip.contents or {}).get(modality, "")), modality)
            for clip in complete
            for modality, stream in clip.streams.items()
        ]
        found = inspect_all(
            work,
            lambda pair: self.inspect(*pair),
            "actionmae 1",
            lambda pair: [self._key(*pair), pair[0].content],
        )

        remaining, findings = iter(complete), iter(found)
        for number, result in enumerate(results):
            if isinstance(result, Clip):
                clip = next(remaining)
                try:
                    results[number] = self.completed(clip, [next(findings) for _ in clip.streams])
                except UserError as error:
                    results[number] = error
        good = usable(results, skip_bad)
        _warn_of_faults(good)

        if self.keep_frames:  # the cache may be newer than the check
            attempt_all(good[process[0] :: process[1]], self._fill_cache)
        return good

    def inspect(self, stream: Stream, modality: str) -> dict[str, Any]:
        """Decode a whole stream, and return what `Stream` keeps of that. Runs that share a cache do it once."""
        stream = dataclasses.replace(stream, content=stream.content or streams.content_of(stream))

        def measure() -> np.ndarray:
            return np.array(json.dumps(self._measure(stream, modality)))

        stored = self._cache.get(f"checked {self._key(stream, modality)}", stream.content, measure)
        return dict(json.loads(stored.item()))

    def completed(self, clip: Clip, findings: Sequence[Any]) -> Clip:
        """Return a clip with what `inspect` found in each of its streams, or raise the first problem."""
        known = {}
        for (modality, stream), found in zip(clip.streams.items(), findings, strict=True):
            known[modality] = dataclasses.replace(stream, **passed(found))
            joints, expected = known[modality].joints, self.config.num_joints
            if joints and expected not in (None, joints):
                raise UserError(
                    f"{stream.path}: has {joints} joints, but the model's skeletons have {expected}"
                )
        return dataclasses.replace(clip, streams=known)

    def frames(self, stream: Stream, modality: str, indices: np.ndarray) -> np.ndarray:
        """Return canvases [T, side, side, 1 or 3] or joints [T, J, 3]."""
        key = self._key(stream, modality)
        if modality == "skeleton":
            joints = self._cache.get(key, stream.content, lambda: streams.read_skeleton(stream)[0])
            return (skeletons.centred(joints) if self.config.centre_skeleton else joints)[indices]

        if self.keep_frames:
            parts = {
                n: self._cache.find(f"{key} {n}", stream.content)
                for n in set((indices // _PART).tolist())
            }
            canvases = [
                part[i % _PART] for i in indices.tolist() if (part := parts[i // _PART]) is not None
            ]
            if len(canvases) == len(indices):
                return streams.stacked(canvases, modality)
            self._store(stream, modality)
        return streams.read_canvases(
            stream, modality, transforms.geometry(self.config, modality), indices
        )

    @property
    def _cache(self) -> ArrayCache:
        return ArrayCache(self.folder if self.keep_frames else None)

    def _narrowed(self, clip: Clip, modalities: Sequence[str], labelled: bool) -> Clip:
        used = [modality for modality in modalities if modality in clip.streams]
        if not used or (labelled and len(used) < len(modalities)):
            lacking = [modality for modality in modalities if modality not in used]
            has = f" (it has {', '.join(in_order(clip.streams))})" if clip.streams else ""
            raise UserError(f"{clip.where}: the clip has no {' and no '.join(lacking)}{has}")
        if labelled and clip.label not in self.config.classes:
            problem = (
                f"`{clip.label}` is not one of the model's classes"
                if clip.label
                else "the label is empty"
            )
            raise UserError(f"{clip.where}: {problem}")
        return dataclasses.replace(
            clip, streams={modality: clip.streams[modality] for modality in used}
        )

    def _measure(self, stream: Stream, modality: str) -> dict[str, Any]:
        paths = streams.files_of(stream)
        found: dict[str, Any] = {
            "content": stream.content,
            "size": sum(path.stat().st_size for path in paths),
        }
        if modality == "skeleton":
            joints, counts = streams.read_skeleton(stream)
            self._cache.put(self._key(stream, modality), stream.content, joints)
            faults = dict(zip(skeletons.FAULTS, counts, strict=True))
            return found | {"length": len(joints), "joints": joints.shape[1], "faults": faults}

        if stream.path.is_dir() and not stream.ending:
            strays = sum(map(is_image, files.visible(stream.path))) - len(paths)
            found["faults"] = {"images beside the numbered frames were passed over": strays}

        def frames() -> Iterator[np.ndarray]:
            found["length"] = 0
            for frame in streams.read_frames(
                stream, modality, transforms.geometry(self.config, modality).height
            ):
                found["length"] += 1
                yield frame

        if modality == "depth" and self.config.depth_range == "clip":
            found["depth_range"] = depth.clip_range(frames())
        if self.keep_frames:
            found["length"] = self._store(dataclasses.replace(stream, **found), modality)
        elif "length" not in found:
            found["length"] = sum(1 for _ in frames())
        return found

    def _store(self, stream: Stream, modality: str) -> int:
        """Put a stream's canvases into the cache, and return how many there are."""
        canvases = streams.each_canvas(stream, modality, transforms.geometry(self.config, modality))
        key, length = self._key(stream, modality), 0
        while part := list(islice(canvases, _PART)):
            self._cache.put(
                f"{key} {length // _PART}", stream.content, streams.stacked(part, modality)
            )
            length += len(part)
        return length

    def _fill_cache(self, clip: Clip) -> None:
        for modality, stream in clip.streams.items():
            last = f"{self._key(stream, modality)} {(stream.length - 1) // _PART}"
            if modality != "skeleton" and self._cache.find(last, stream.content) is None:
                self._store(stream, modality)

    def _key(self, stream: Stream, modality: str) -> str:
        where = None if modality == "skeleton" else transforms.geometry(self.config, modality)
        region = where and (where.height, where.window, where.corner, where.canvas, where.centred)
        scale = self.config.depth_range if modality == "depth" else ""
        return f"actionmae 2 {modality} {region} {scale} {stream.path.absolute()} {stream.ending}"


def _warn_of_faults(clips: Sequence[Clip]) -> None:
    affected: dict[tuple[str, str], list[tuple[str, int]]] = {}
    for clip in clips:
        for modality, stream in clip.streams.items():
            for fault in filter(stream.faults.get, stream.faults):
                affected.setdefault((modality, fault), []).append((clip.name, stream.faults[fault]))
    for (modality, fault), cases in affected.items():
        total = sum(number for _, number in cases)
        log.warning(
            f"{modality}: {total} {fault}, in {len(cases)} of {len(clips)} clips, such as {cases[0][0]}"
        )


def usual_joints(clips: Sequence[Clip]) -> int | None:
    """Return the joint count of most of the first readable skeletons."""
    counts: Counter[int] = Counter()
    for stream in (clip.streams["skeleton"] for clip in clips if "skeleton" in clip.streams):
        with contextlib.suppress(UserError):
            counts[streams.read_skeleton(stream)[0].shape[1]] += 1
        if counts.total() == 9:
            break
    return counts.most_common(1)[0][0] if counts else None


@dataclass
class ClipDataset:
    """Checked clips. Those of one batch must have the same modalities, unless `collate_mixed` joins them."""

    clips: Sequence[Clip]
    decoder: Decoder
    augmentation: transforms.Augmentation | None = None

    def __post_init__(self) -> None:
        self.names = [clip.name for clip in self.clips]
        self.contents = [stream.content for clip in self.clips for stream in clip.streams.values()]
        self.fingerprint = digest(
            f"{clip.label} {[zlib.crc32(stream.content.encode()) for stream in clip.streams.values()]}"
            for clip in self.clips
        )
        numbers = {name: number for number, name in enumerate(self.decoder.config.classes)}
        self.labels = [numbers.get(clip.label or "", -1) for clip in self.clips]

    def __len__(self) -> int:
        return len(self.clips)

    def bytes_of(self, index: int) -> int:
        """Return the size of a clip's files, which its picture may not exceed."""
        return sum(stream.size for stream in self.clips[index].streams.values())

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip, config, augmentation = self.clips[index], self.decoder.config, self.augmentation
        sample: dict[str, Any] = {
            "index": index,
            "label": self.labels[index],
            "frames": {},
            "masks": {},
        }
        lengths = {modality: stream.length for modality, stream in clip.streams.items()}
        sampler = augmentation or transforms.Augmentation(temporal=False)
        for modality, indices in sampler.frames(lengths, config.num_frames).items():
            frames = self.decoder.frames(clip.streams[modality], modality, indices)
            if modality != "skeleton":
                where = transforms.geometry(config, modality)
                crop = augmentation.crop if augmentation else transforms.centre_crop
                frames = crop(frames, where.crop if augmentation else where.eval_crop)
            sample["frames"][modality] = frames
            sample["masks"][modality] = torch.arange(config.num_frames) < len(frames)
        if augmentation:
            sample["order"] = torch.randperm(len(config.modalities))
            if augmentation.jitter and "rgb" in clip.streams:
                sample["colours"] = augmentation.colours(config.num_frames).float()
        return sample


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a batch for `transforms.model_inputs`, with its `index` [N] and `label` [N].

    In training, `order` [N, M] is the order in which each clip keeps its modalities.
    """
    batch: dict[str, Any] = {"frames": {}, "masks": {}}
    for modality in samples[0]["frames"]:
        clips = [sample["frames"][modality] for sample in samples]
        if len({clip.shape[-1] for clip in clips}) > 1:
            clips = [transforms.in_colour(clip, modality) for clip in clips]
        mask: Tensor = torch.stack([sample["masks"][modality] for sample in samples])
        padded = np.zeros((*mask.shape, *clips[0].shape[1:]), clips[0].dtype)
        for row, clip in zip(padded, clips, strict=True):
            row[: len(clip)] = clip
        batch["frames"][modality] = torch.from_numpy(padded)
        if not mask.all():
            batch["masks"][modality] = mask
    others = (key for key in samples[0] if key not in batch)
    return batch | {
        key: torch.stack([torch.as_tensor(sample[key]) for sample in samples]) for key in others
    }


def collate_mixed(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a batch for each set of modalities among the samples, since one batch runs the same encoders."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for sample in samples:
        groups.setdefault(tuple(sample["frames"]), []).append(sample)
    return [collate(group) for group in groups.values()]


def one_clip(
    paths: Mapping[str, str | Path], config: ActionMaeConfig, device: torch.device
) -> dict[str, Any]:
    """Return a batch of the one clip whose modalities are at `paths`."""
    if not paths or paths.keys() - set(config.modalities):
        raise UserError(
            f"this model takes any of {', '.join(config.modalities)}; got {', '.join(paths) or 'none'}"
        )
    decoder = Decoder(config)
    given = {m: Stream(Path(paths[m]).expanduser()) for m in config.modalities if m in paths}
    clip = decoder.completed(
        Clip("clip", "clip", given), [decoder.inspect(given[m], m) for m in given]
    )
    batch: dict[str, Any] = send_to_device(collate([ClipDataset([clip], decoder)[0]]), device)
    return batch
