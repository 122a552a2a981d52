"""EdgeOfDepth (Zhu, Brazil and Liu, CVPR 2020): Monodepth2's network, with sharper object borders.

As in the toolbox, it evaluates and predicts, and does not train.
"""

from __future__ import annotations

from dataclasses import dataclass

from .monodepth2 import Monodepth2, RelativeConfig


@dataclass(frozen=True)
class EdgeOfDepthConfig(RelativeConfig):
    architecture: str = "resnet50"
    height: int = 320
    width: int = 1024
    supervision: str = "stereo"

    SUPERVISIONS = ("stereo",)


class EdgeOfDepth(Monodepth2):
    model_type = "edge_of_depth"
    config_class = EdgeOfDepthConfig
    paper = "EdgeOfDepth"
    instead_of_training = (
        "go on from those weights with --method depth_hints or monodepth2, which have its network"
    )


MODEL = EdgeOfDepth
