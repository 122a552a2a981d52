"""P2Net (Yu, Jin and Gao, ECCV 2020): Monodepth2's network, trained on indoor video.

As in the toolbox, it evaluates and predicts, and does not train.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from ..decoders import SkipDecoder
from ..inference import TRAINED_FOR_NO_CAMERA
from .monodepth2 import NO_POSE, Monodepth2, RelativeConfig


@dataclass(frozen=True)
class P2NetConfig(RelativeConfig):
    height: int = 288
    width: int = 384
    max_depth: float = 10.0  # the authors'. The toolbox's figures come from 100.
    pose_architecture: str | None = NO_POSE

    SUPERVISIONS = ("mono",)


class P2Net(Monodepth2):
    model_type = "p2net"
    config_class = P2NetConfig
    paper = "P2Net"
    instead_of_training = "train --method monodepth2, which has the same network"
    # The authors train only the full-size head, and their pose network is another one.
    authors_names: ClassVar = {
        **Monodepth2.authors_names,
        r"^(pose|decoder\.heads\.[123])": None,
    }

    def build_depth_network(self) -> None:
        self.decoder = SkipDecoder(self.build_encoder(), self.widths, scales=1)

    def load_authors(self, tensors: Mapping[str, Tensor], source: str | Path) -> None:
        super().load_authors(tensors, source)
        self.provenance.facts[TRAINED_FOR_NO_CAMERA] = "unknown"


MODEL = P2Net
