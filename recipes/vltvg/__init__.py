"""VLTVG (Yang et al., CVPR 2022): finding the box that a phrase names."""

from pathlib import Path
from typing import Any


def load(weights: str | Path | None = None) -> Any:
    """Open an export or a Hub id of any method, or else OWL-ViT. All have `locate`."""
    # These take seconds to import.
    from common.pretrained import open_export

    from .methods.detector_model import Detector
    from .model import Vltvg

    if weights is None:
        return Detector.zero_shot()
    return open_export(weights, "grounding", Vltvg, Detector)
