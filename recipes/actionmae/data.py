"""Clips as the model sees them: splits, the check before training, the cache, samples and batches."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from common import files
from common.cache import ArrayCache, stamp
from common.errors import UserError
from common.samples import check_all, digest, hold_out

from . import skeletons, streams, transforms
from .clip import Clip, Collection, Splits, Stream
from .config import MODALITIES, ActionMaeConfig, in_order

log = logging.getLogger(__name__)


def modalities_of(clips: Sequence[Clip]) -> tuple[str, ...]:
    return in_order({modality for clip in clips for modality in clip.streams})


def split_up(found: Collection, modalities: Sequence[str], val_size: float, excluded: set[str]) -> Splits:
    """Return unchecked clips by split. Without a validation split, one is held out of the training subjects."""
    clips = [clip for clip in found.clips if "skeleton" not in modalities or clip.name not in excluded]
    if len(clips) < len(found.clips):
        log.info(f"left out {len(found.clips) - len(clips)} clip(s) that are listed in --missing_skeletons")
    splits: Splits = {}
    for clip in clips:
        splits.setdefault(clip.split or "train", []).append(clip)
    groups = {clip.subject or clip.name for clip in splits.get("train", [])}
    if val_size and "val" not in splits and len(groups) > max(1, val_size):
        splits["train"], splits["val"] = hold_out(splits["train"], val_size, lambda clip: clip.subject or clip.name)
    taught = {clip.label for clip in splits.get("train", clips)}
    if untaught := sorted({clip.label for clip in clips if clip.label} - taught):
        log.warning(f"{len(untaught)} class(es) have no training clip, such as `{untaught[0]}`")
    for split, members in splits.items():
        counts = Counter(modality for clip in members for modality in clip.streams)
        log.info(f"{split}: {len(members)} clips ({', '.join(f'{counts[m]} {m}' for m in MODALITIES if counts[m])})")
    return splits


@dataclass(frozen=True)
class Decoder:
    """Reads streams for one model's preprocessing. `folder` remembers those that passed the check."""

    config: ActionMaeConfig
    folder: Path | None = None
    keep_frames: bool = False  # the folder also holds what was decoded

    def checked(
        self,
        clips: Sequence[Clip],
        modalities: Sequence[str],
        skip_bad: bool,
        labelled: bool = True,
        process: tuple[int, int] = (0, 1),
    ) -> list[Clip]:
        """Decode the `modalities` of every clip, and drop its others. A labelled clip needs them all, any other one."""

        def check(clip: Clip) -> Clip:
            used = [modality for modality in modalities if modality in clip.streams]
            if not used or (labelled and len(used) < len(modalities)):
                lacking = [modality for modality in modalities if modality not in used]
                has = f" (it has {', '.join(in_order(clip.streams))})" if clip.streams else ""
                raise UserError(f"{clip.where}: the clip has no {' and no '.join(lacking)}{has}")
            if labelled and clip.label not in self.config.classes:
                problem = f"`{clip.label}` is not one of the model's classes" if clip.label else "the label is empty"
                raise UserError(f"{clip.where}: {problem}")
            return dataclasses.replace(clip, streams={m: self._check(clip.streams[m], m) for m in used})

        def attempt(clip: Clip) -> None:
            with contextlib.suppress(UserError):
                check(clip)

        if self.folder and process[1] > 1:  # each process decodes its share first, and then finds the others' done
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(attempt, clips[process[0] :: process[1]]))
        passed = check_all(clips, check, skip_bad)
        bodies = [clip.streams["skeleton"] for clip in passed if "skeleton" in clip.streams]
        for fault, *counts in zip(skeletons.FAULTS, *(stream.faults for stream in bodies), strict=True):
            if any(counts):
                log.info(f"skeletons: {sum(counts)} {fault}, in {np.count_nonzero(counts)} of {len(bodies)} clips")
        return passed

    def frames(self, stream: Stream, modality: str, indices: np.ndarray) -> np.ndarray:
        """Return canvases [T, side, side, 1 or 3] or joints [T, J, 3]."""
        if modality != "skeleton" and not self.keep_frames:
            return streams.read_canvases(stream, modality, transforms.geometry(self.config, modality), indices)
        cache = ArrayCache(self.folder if self.keep_frames else None)
        whole = cache.get(self._key(stream, modality), stream.version, lambda: self._decode(stream, modality)[0])
        return (skeletons.centred(whole) if modality == "skeleton" and self.config.centre_skeleton else whole)[indices]

    def _check(self, stream: Stream, modality: str) -> Stream:
        paths, key, cache = streams.files_of(stream), self._key(stream, modality), ArrayCache(self.folder)
        version = stamp(paths)

        def inspect() -> np.ndarray:
            whole, faults = self._decode(stream, modality)
            if self.keep_frames:
                cache.put(key, version, whole)
            checksum = zlib.crc32(digest(map(files.read_bytes, paths)).encode())
            return np.array([len(whole), checksum, whole.shape[1] if modality == "skeleton" else 0, *faults])

        length, checksum, joints, *faults = cache.get(f"checked {self.keep_frames} {key}", version, inspect).tolist()
        if joints and self.config.num_joints not in (None, joints):
            raise UserError(
                f"{stream.path}: has {joints} joints, but the model's skeletons have {self.config.num_joints}"
            )
        return Stream(stream.path, stream.ending, version, length, checksum, joints, tuple(faults))

    def _decode(self, stream: Stream, modality: str) -> skeletons.Skeleton:
        if modality == "skeleton":
            return streams.read_skeleton(stream)
        return streams.read_canvases(stream, modality, transforms.geometry(self.config, modality)), ()

    def _key(self, stream: Stream, modality: str) -> str:
        where = None if modality == "skeleton" else transforms.geometry(self.config, modality)
        region = where and (where.height, where.window, where.corner, where.canvas, where.centred)
        return f"actionmae 1 {modality} {region} {stream.path.absolute()} {stream.ending}"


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
    """Checked clips that have the same modalities."""

    clips: Sequence[Clip]
    decoder: Decoder
    augmentation: transforms.Augmentation | None = None

    def __post_init__(self) -> None:
        self.names = [clip.name for clip in self.clips]
        self.fingerprint = digest(f"{c.label} {[s.checksum for s in c.streams.values()]}" for c in self.clips)
        numbers = {name: number for number, name in enumerate(self.decoder.config.classes)}
        self.labels = [numbers.get(clip.label or "", -1) for clip in self.clips]

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip, config, augmentation = self.clips[index], self.decoder.config, self.augmentation
        sample: dict[str, Any] = {"index": index, "label": self.labels[index], "frames": {}, "masks": {}}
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
    return batch | {key: torch.stack([torch.as_tensor(sample[key]) for sample in samples]) for key in others}


def one_clip(paths: Mapping[str, str | Path], config: ActionMaeConfig, device: torch.device) -> dict[str, Any]:
    """Return a batch of the one clip whose modalities are at `paths`."""
    if not paths or paths.keys() - set(config.modalities):
        raise UserError(f"this model takes any of {', '.join(config.modalities)}; got {', '.join(paths) or 'none'}")
    decoder, given = Decoder(config), {modality: Stream(Path(path).expanduser()) for modality, path in paths.items()}
    clips = decoder.checked([Clip("clip", "clip", given)], config.modalities, skip_bad=False, labelled=False)
    batch: dict[str, Any] = send_to_device(collate([ClipDataset(clips, decoder)[0]]), device)
    return batch
