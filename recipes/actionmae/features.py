"""The frozen encoder's features of each clip's frames, computed once and kept on disk."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from common.cache import ArrayCache
from common.colour import normalise
from common.errors import UserError
from common.samples import digest

from . import transforms
from .clip import Clip, Stream
from .decoding import PROGRESS_SECONDS, Decoder
from .sensors import IMAGE_KINDS
from .sequences import FrozenFeatures

log = logging.getLogger(__name__)

_SPARE = 2  # times the frames that the model reads, so that training can draw among them


@dataclass(frozen=True)
class Features:
    decoder: Decoder
    cache: ArrayCache
    weights: str  # a digest of the encoder
    channels: int

    def of(self, stream: Stream, modality: str) -> np.ndarray:
        """Return [2 * num_frames, channels], of evenly spaced frames."""
        found = self.find(stream, modality)
        if found is None:
            raise UserError(
                f"{self.cache.folder}: the features of {stream.path} were deleted during the run; "
                "the same command computes them again, and resumes"
            )
        return found

    def find(self, stream: Stream, modality: str) -> np.ndarray | None:
        return self.cache.find(self.key(stream, modality), stream.content)

    def key(self, stream: Stream, modality: str) -> str:
        config = self.decoder.config
        sizes = config.num_frames, config.image_size, transforms.geometry(config, modality)
        return f"features {self.weights} {sizes} {self.decoder.describe(stream, modality)}"


def cached_features(
    encoder: FrozenFeatures,
    clips: Sequence[Clip],
    decoder: Decoder,
    folder: Path,
    accelerator: Accelerator,
) -> Features:
    """Compute what the cache lacks, before the model is prepared. Every process must call this."""
    weights = digest(tensor.cpu().numpy().tobytes() for tensor in encoder.state_dict().values())
    features = Features(decoder, ArrayCache(folder), weights, encoder.channels)
    names = decoder.config.of_kind(*IMAGE_KINDS)
    work = [(clip.streams[name], name) for clip in clips for name in names if name in clip.streams]

    # The processes share the work. What another machine has done, this one's disk may still lack.
    encoder.to(accelerator.device)
    _compute(features, encoder, work[accelerator.process_index :: accelerator.num_processes])
    accelerator.wait_for_everyone()
    _compute(features, encoder, work)
    encoder.cpu()
    return features


@torch.no_grad()
def _compute(features: Features, encoder: FrozenFeatures, work: list[tuple[Stream, str]]) -> None:
    decoder, config = features.decoder, features.decoder.config
    device = encoder.backbone.mean.device
    lacking = [pair for pair in work if features.find(*pair) is None]

    next_note = 0.0
    for done, (stream, modality) in enumerate(lacking):
        if time.monotonic() > next_note:
            log.info(f"computing frozen features: {done} of {len(lacking)} streams")
            next_note = time.monotonic() + PROGRESS_SECONDS

        wanted = transforms.stretched_frames(stream.length, _SPARE * config.num_frames)
        distinct, places = np.unique(wanted, return_inverse=True)
        side = transforms.geometry(config, modality).eval_crop
        frames = transforms.centre_crop(decoder.frames(stream, modality, distinct), side)
        pixels = torch.tensor(frames[None], device=device)
        images = transforms.to_images(pixels, config.style(modality), config.image_size)[0]
        found = encoder(normalise(images)).cpu().numpy()
        features.cache.put(features.key(stream, modality), stream.content, found[places])
