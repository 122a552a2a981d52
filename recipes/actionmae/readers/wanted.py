"""Which sensor a file belongs to, where its name or its column does not say."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from common.errors import UserError

from .. import formats
from ..sensors import IMAGE_KINDS, KINDS, Kind

_USUAL_NAMES = {"video": "rgb", "depth": "depth", "keypoints": "skeleton", "series": "series"}


@dataclass(frozen=True)
class Wanted:
    names: tuple[str, ...]  # the sensors to use; none means all that the data has
    kinds: Mapping[str, Kind]  # of the model's sensors, and those that the user has stated

    @property
    def own_names(self) -> list[str]:
        return sorted({*self.names, *self.kinds} - KINDS.keys())

    def kind(self, name: str) -> Kind | None:
        return KINDS.get(name) or self.kinds.get(name)

    def sensor_for(self, path: Path, named: Collection[str]) -> str | None:
        """Return the sensor that a file's content fits, or None if that cannot be read.

        `named` are the sensors whose files or columns say so themselves.
        """
        free = [name for name in self.names if name not in named]
        if free and len(self.names) == 1:
            kind = self.kind(free[0])
            if kind is None or formats.may_be(path, kind):
                return free[0]

        kind = formats.kind_of(path)
        if kind is None:
            return None
        usual = _USUAL_NAMES[kind]
        fitting = [name for name in free if self.kind(name) == kind]
        if len(fitting) > 1 and usual not in fitting:
            raise UserError(
                f"{path}: could be {' or '.join(fitting)}. "
                f"End its name in _{fitting[0]}, or give --modalities {fitting[0]}"
            )
        if fitting and usual not in fitting:
            return fitting[0]
        if kind in IMAGE_KINDS and not fitting and "rgb" in free:  # such as 16-bit thermal images
            return "rgb"
        return usual
