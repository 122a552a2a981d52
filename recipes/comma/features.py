"""A frozen video encoder's grids, kept on disk so that training neither decodes nor encodes."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.cache import ArrayCache, stamp
from common.errors import UserError

from . import clips
from .contract import Grounder


class FeatureCache:
    """An entry is one centred, unflipped clip. It goes stale with its video, encoder or format."""

    def __init__(self, folder: str | Path, model: Grounder, crop: clips.Crop) -> None:
        self._arrays = ArrayCache(Path(folder).expanduser())
        self._config = model.config
        self._crop = crop
        self._prefix = model.video_fingerprint(crop)

    def frames(self, path: Path, start: int) -> Tensor:
        return clips.window(path, start, self._config, self._crop).frames

    def has(self, path: Path, start: int) -> bool:
        return self._arrays.find(*self._entry(path, start)) is not None

    def grid(self, path: Path, start: int) -> Tensor:
        """Return the model's `embed` of a clip, in fp16."""
        stored = self._arrays.find(*self._entry(path, start))
        if stored is None:
            raise UserError(
                f"{path}: the clip at {start} s could not be decoded, "
                "or is no longer in --feature_cache"
            )
        return torch.from_numpy(np.array(stored))

    @torch.no_grad()
    def fill(
        self, model: Grounder, batches: Iterable[list[tuple[Path, int, Tensor] | None]]
    ) -> int:
        """Encode and store batches of `CacheGaps`, and return how many clips that was."""
        count = 0
        for batch in batches:
            gaps = [gap for gap in batch if gap is not None]
            if gaps:
                video = torch.stack([frames for _, _, frames in gaps])
                grids = model.embed(video).half().cpu().numpy()
                for (path, start, _), grid in zip(gaps, grids, strict=True):
                    self._arrays.put(*self._entry(path, start), grid)
                count += len(gaps)
        return count

    def _entry(self, path: Path, start: int) -> tuple[str, str]:
        return f"{self._prefix} {path.resolve()} {start}", stamp([path])
