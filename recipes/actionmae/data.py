"""Clips as the model sees them: splits, samples and batches."""

from __future__ import annotations

import logging
import re
import tempfile
import zlib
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

from . import resampling, transforms
from .clip import Clip, Collection, Splits, Stream
from .config import ActionMaeConfig
from .decoding import Decoder
from .features import Features
from .sensors import IMAGE_KINDS, in_order
from .splitting import ClipSplitter, describe, marked_splits, of_span

Source = str | Path | np.ndarray | Tensor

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

    groups = {clip.group for clip in splits.get("train", [])}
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


@dataclass
class ClipDataset:
    """Checked clips. Those of one batch need the same modalities, except with `collate_mixed`.

    With `modalities`, every sample has those: one that its clip lacks has no frames.
    """

    clips: Sequence[Clip]
    decoder: Decoder
    augmentation: transforms.Augmentation | None = None
    modalities: Sequence[str] = ()
    features: Features | None = None  # in place of the images

    def __post_init__(self) -> None:
        self.names = [clip.name for clip in self.clips]
        self.contents = [
            of_span(stream.content, clip) for clip in self.clips for stream in clip.streams.values()
        ]
        self.fingerprint = digest(map(_identity, self.clips))
        numbers = {name: number for number, name in enumerate(self.decoder.config.classes)}
        self.labels = [numbers.get(clip.label or "", -1) for clip in self.clips]
        self.incomplete = any(len(clip.streams) < len(self.modalities) for clip in self.clips)

    def __len__(self) -> int:
        return len(self.clips)

    def bytes_of(self, index: int) -> int:
        """Return the size of a clip's files, which its picture may not exceed."""
        return sum(stream.size for stream in self.clips[index].streams.values())

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self.clips[index]
        config, augmentation = self.decoder.config, self.augmentation

        # All sensors show the same moments.
        lengths = {m: s.length for m, s in clip.streams.items() if not config.is_sequence(m)}
        sampler = augmentation or transforms.Augmentation(temporal=False)
        indices = sampler.frames(lengths, config.num_frames)
        warp = None
        if sampler.temporal and len(lengths) < len(clip.streams):
            warp = resampling.random_warp()

        frames, masks = {}, {}
        for modality in self.modalities or clip.streams:
            stream = clip.streams.get(modality)
            if stream is None:
                frames[modality] = self._nothing(modality)
            elif modality in indices:
                decoded = self.decoder.frames(stream, modality, indices[modality])
                frames[modality] = self._cropped(decoded, modality)
            else:
                frames[modality] = self._sequence(stream, modality, warp)
            masks[modality] = torch.arange(config.steps(modality)) < len(frames[modality])

        styles = {modality: config.style(modality) for modality in frames}
        sample: dict[str, Any] = {"index": index, "label": self.labels[index]}
        sample |= {"frames": frames, "masks": masks, "styles": styles}
        present = torch.tensor([modality in clip.streams for modality in config.modalities])
        if self.incomplete:
            sample["present"] = present

        if augmentation:
            order = torch.randperm(len(config.modalities))
            sample["order"] = torch.cat([order[present[order]], order[~present[order]]])
            if augmentation.jitter and set(config.of_kind("video")) - {"ir"}:
                sample["colours"] = augmentation.colours(config.num_frames).float()
        return sample

    def _cropped(self, frames: np.ndarray, modality: str) -> np.ndarray:
        config = self.decoder.config
        if config.sensors[modality].kind not in IMAGE_KINDS:
            return frames
        where = transforms.geometry(config, modality)
        if self.augmentation:
            return self.augmentation.crop(frames, where.crop)
        return transforms.centre_crop(frames, where.eval_crop)

    def _sequence(self, stream: Stream, modality: str, warp: np.ndarray | None) -> np.ndarray:
        """Return a clip stretched to the sensor's steps."""
        config = self.decoder.config
        sensor, steps = config.sensors[modality], config.steps(modality)
        if sensor.kind not in IMAGE_KINDS:
            values = self.decoder.signal(stream, modality)
            if self.augmentation and self.augmentation.distort:
                values = resampling.distorted(values, sensor, self.augmentation.distort)
            return resampling.to_steps(values, steps, sensor, warp)

        if self.features:
            stored = self.features.of(stream, modality)
            return np.asarray(stored[transforms.stretched_frames(len(stored), steps, warp)])
        indices = transforms.stretched_frames(stream.length, steps, warp)
        return self._cropped(self.decoder.frames(stream, modality, indices), modality)

    def _nothing(self, modality: str) -> np.ndarray:
        """Return no frames, in the shape of a sensor's frames."""
        config = self.decoder.config
        sensor = config.sensors[modality]
        if sensor.kind == "keypoints":
            return np.zeros((0, sensor.people * max(1, sensor.joints), 3), np.float32)
        if sensor.kind == "series":
            return np.zeros((0, 2 * len(sensor.channels)), np.float32)
        if self.features:
            return np.zeros((0, self.features.channels), np.float32)
        where = transforms.geometry(config, modality)
        side = where.crop if self.augmentation else where.eval_crop
        return np.zeros((0, side, side, 1), np.uint8)


def _identity(clip: Clip) -> str:
    """Runs store a digest of these, so their form must never change."""
    checksums = [zlib.crc32(stream.content.encode()) for stream in clip.streams.values()]
    return f"{clip.label} {checksums}" + (f" {clip.span}" if clip.span else "")


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a batch for `transforms.model_inputs`, with its `index` [N] and `label` [N].

    In training, `order` [N, M] is the order in which each clip keeps its modalities. If any clip
    of the dataset lacks one, `present` [N, M] tells which each has.
    """
    batch: dict[str, Any] = {"frames": {}, "masks": {}, "places": {}}
    batch["styles"] = samples[0]["styles"]
    for modality, style in batch["styles"].items():
        clips = [sample["frames"][modality] for sample in samples]
        if len({clip.shape[-1] for clip in clips}) > 1:
            clips = [transforms.in_colour(clip, style) for clip in clips]

        mask: Tensor = torch.stack([sample["masks"][modality] for sample in samples])
        longest = max(clips, key=len)
        padded = np.zeros((*mask.shape, *longest.shape[1:]), longest.dtype)
        for row, clip in zip(padded, clips, strict=True):
            if len(clip):
                row[: len(clip)] = clip
        batch["frames"][modality] = torch.from_numpy(padded)
        if not mask.all():
            batch["masks"][modality] = mask
            batch["places"][modality] = mask.flatten().nonzero()[:, 0]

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
    sources: Mapping[str, Source], config: ActionMaeConfig, device: torch.device
) -> dict[str, Any]:
    """Return a batch of one clip. Each modality is a path, or what a `.npy` would hold."""
    if not sources or sources.keys() - set(config.modalities):
        got = ", ".join(sources) or "none"
        raise UserError(f"this model takes any of {', '.join(config.modalities)}; got {got}")

    decoder = Decoder(config)
    with tempfile.TemporaryDirectory() as scratch:
        given = {
            name: Stream(_as_file(sources[name], name, config, Path(scratch)))
            for name in config.modalities
            if name in sources
        }
        try:
            clip = decoder.examined(Clip("clip", "clip", given))
            sample = ClipDataset([clip], decoder)[0]
        except UserError as error:
            message = re.sub(rf"{re.escape(scratch)}.(\w+)\.npy", r"the array `\1`", str(error))
            raise UserError(message) from None
    batch: dict[str, Any] = send_to_device(collate([sample]), device)
    return batch


def _as_file(source: Source, name: str, config: ActionMaeConfig, folder: Path) -> Path:
    """Write an array out, so that it is checked and read exactly as a file is."""
    if isinstance(source, str | Path):
        return Path(source).expanduser()
    if isinstance(source, Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()

    try:
        array = np.asarray(source)
        if config.sensors[name].kind in IMAGE_KINDS and array.ndim == 4:
            if array.shape[1] in (1, 3) and array.shape[3] not in (1, 3):  # PyTorch's order
                array = np.moveaxis(array, 1, 3)
            is_colour = array.shape[3] == 3 and array.dtype.kind == "f"
            if is_colour and 0 <= array.min() <= array.max() <= 1:
                array = np.rint(array * 255).astype(np.uint8)
        np.save(folder / f"{name}.npy", array, allow_pickle=False)
    except ValueError:
        raise UserError(f"`{name}` must be a path, or an array of numbers") from None
    return folder / f"{name}.npy"
