"""CoMMA and its parent MIL-NCE: the models, loss, metrics and data of narration_grounding.py."""

from pathlib import Path
from typing import Any


def load(weights: str | Path | None = None) -> Any:
    """Open an export or a Hub id of any model, or else SigLIP 2. All have `point`."""
    # These take seconds to import.
    from common.pretrained import open_export

    from .methods.image_text import ImageTextConfig, ImageTextModel
    from .model import NarrationModel

    if weights is None:
        return ImageTextModel(ImageTextConfig()).eval()
    return open_export(weights, "narration", NarrationModel, ImageTextModel)
