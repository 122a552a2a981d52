"""A frozen video encoder's grids, kept on disk so that training neither decodes nor encodes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.cache import ArrayCache, stamp
from common.errors import UserError
from common.samples import digest

from . import clips
from .model import NarrationModel


class FeatureCache:
    """An entry is one centred, unflipped clip. It goes stale with its video, encoder or format."""

    def __init__(self, folder: str, model: NarrationModel, crop: clips.Crop) -> None:
        config = model.config
        self._arrays = ArrayCache(Path(folder).expanduser())
        self._clip = config.fps, config.num_frames, config.image_size, crop
        weights = (
            tensor.cpu().numpy().tobytes() for tensor in model.video_encoder.state_dict().values()
        )
        self._prefix = digest([json.dumps([self._clip, config.timm], sort_keys=True), *weights])

    def frames(self, path: Path, start: int) -> Tensor:
        return clips.read(path, start, *self._clip).frames

    def has(self, path: Path, start: int) -> bool:
        return self._arrays.find(*self._entry(path, start)) is not None

    def grid(self, path: Path, start: int) -> Tensor:
        """Return [t, h, w, C] in fp16."""
        stored = self._arrays.find(*self._entry(path, start))
        if stored is None:
            raise UserError(
                f"{path}: the clip at {start} s could not be decoded, "
                "or is no longer in --feature_cache"
            )
        return torch.from_numpy(np.array(stored))

    @torch.no_grad()
    def fill(
        self, model: NarrationModel, batches: Iterable[list[tuple[Path, int, Tensor] | None]]
    ) -> int:
        """Encode and store batches of `CacheGaps`, and return how many clips that was."""
        count = 0
        for batch in batches:
            gaps = [gap for gap in batch if gap is not None]
            if gaps:
                video = torch.stack([frames for _, _, frames in gaps])
                grids = model.watch(video).half().cpu().numpy()
                for (path, start, _), grid in zip(gaps, grids, strict=True):
                    self._arrays.put(*self._entry(path, start), grid)
                count += len(gaps)
        return count

    def _entry(self, path: Path, start: int) -> tuple[str, str]:
        return f"{self._prefix} {path.resolve()} {start}", stamp([path])
