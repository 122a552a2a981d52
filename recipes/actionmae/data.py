"""Clips as the model sees them: splits, samples and batches."""

from __future__ import annotations

import contextlib
import logging
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from common.errors import UserError
from common.samples import digest

from . import streams, transforms
from .clip import Clip, Collection, Splits, Stream
from .config import ActionMaeConfig, in_order
from .decoding import Decoder
from .splitting import ClipSplitter, describe, marked_splits

log = logging.getLogger(__name__)


def modalities_of(clips: Sequence[Clip]) -> tuple[str, ...]:
    return in_order({modality for clip in clips for modality in clip.streams})


def split_up(
    found: Collection, modalities: Sequence[str], val_size: float, excluded: set[str]
) -> Splits:
    """Return unchecked clips by split. Without a validation split, some subjects are held out."""
    splits = marked_splits(found, modalities, excluded)
    splitter = ClipSplitter(found)
    splitter.require_apart(splits, "--data")

    groups = {clip.subject or clip.name for clip in splits.get("train", [])}
    if val_size and "val" not in splits and len(groups) > max(1, val_size):
        splits["train"], splits["val"] = splitter.hold_out(splits["train"], val_size)

    if "train" in splits:
        labels = {clip.label for clips in splits.values() for clip in clips if clip.label}
        untaught = sorted(labels - {clip.label for clip in splits["train"]})
        if untaught:
            log.warning(f"{len(untaught)} class(es) have no training clip, such as `{untaught[0]}`")

    for split, clips in splits.items():
        log.info(f"{split}: {describe(clips)}")
    return splits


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
    """Checked clips. Those of one batch need the same modalities, except with `collate_mixed`."""

    clips: Sequence[Clip]
    decoder: Decoder
    augmentation: transforms.Augmentation | None = None

    def __post_init__(self) -> None:
        self.names = [clip.name for clip in self.clips]
        self.contents = [stream.content for clip in self.clips for stream in clip.streams.values()]
        self.fingerprint = digest(map(_identity, self.clips))
        numbers = {name: number for number, name in enumerate(self.decoder.config.classes)}
        self.labels = [numbers.get(clip.label or "", -1) for clip in self.clips]

    def __len__(self) -> int:
        return len(self.clips)

    def bytes_of(self, index: int) -> int:
        """Return the size of a clip's files, which its picture may not exceed."""
        return sum(stream.size for stream in self.clips[index].streams.values())

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self.clips[index]
        config, augmentation = self.decoder.config, self.augmentation

        lengths = {modality: stream.length for modality, stream in clip.streams.items()}
        sampler = augmentation or transforms.Augmentation(temporal=False)
        frames, masks = {}, {}
        for modality, indices in sampler.frames(lengths, config.num_frames).items():
            decoded = self.decoder.frames(clip.streams[modality], modality, indices)
            frames[modality] = self._cropped(decoded, modality)
            masks[modality] = torch.arange(config.num_frames) < len(decoded)
        sample = {"index": index, "label": self.labels[index], "frames": frames, "masks": masks}

        if augmentation:
            sample["order"] = torch.randperm(len(config.modalities))
            if augmentation.jitter and "rgb" in clip.streams:
                sample["colours"] = augmentation.colours(config.num_frames).float()
        return sample

    def _cropped(self, frames: np.ndarray, modality: str) -> np.ndarray:
        if modality == "skeleton":
            return frames
        where = transforms.geometry(self.decoder.config, modality)
        if self.augmentation:
            return self.augmentation.crop(frames, where.crop)
        return transforms.centre_crop(frames, where.eval_crop)


def _identity(clip: Clip) -> str:
    """Runs store a digest of these, so their form must never change."""
    checksums = [zlib.crc32(stream.content.encode()) for stream in clip.streams.values()]
    return f"{clip.label} {checksums}"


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

    for key in samples[0]:
        if key not in batch:
            batch[key] = torch.stack([torch.as_tensor(sample[key]) for sample in samples])
    return batch


def collate_mixed(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a batch for each set of modalities, since one batch runs the same encoders."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for sample in samples:
        groups.setdefault(tuple(sample["frames"]), []).append(sample)
    return [collate(group) for group in groups.values()]


def one_clip(
    paths: Mapping[str, str | Path], config: ActionMaeConfig, device: torch.device
) -> dict[str, Any]:
    """Return a batch of the one clip whose modalities are at `paths`."""
    if not paths or paths.keys() - set(config.modalities):
        got = ", ".join(paths) or "none"
        raise UserError(f"this model takes any of {', '.join(config.modalities)}; got {got}")

    decoder = Decoder(config)
    given = {m: Stream(Path(paths[m]).expanduser()) for m in config.modalities if m in paths}
    findings = [decoder.inspect(stream, modality) for modality, stream in given.items()]
    clip = decoder.completed(Clip("clip", "clip", given), findings)
    batch: dict[str, Any] = send_to_device(collate([ClipDataset([clip], decoder)[0]]), device)
    return batch
