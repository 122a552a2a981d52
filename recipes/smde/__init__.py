"""Self-supervised monocular depth estimation: the methods of the SMDE-Pytorch toolbox."""

from pathlib import Path
from typing import Any


def load(weights: str | Path | None = None) -> Any:
    """Open an export or a Hub id of any method, or else DPT. All have `predict`."""
    # These take seconds to import.
    from common.pretrained import open_export

    from .methods import find_method, method_names
    from .methods.pretrained import PretrainedDepth

    if weights is None:
        source = PretrainedDepth.default_backbone
        return PretrainedDepth.from_library(source, True, {"supervision": "auto"}).eval()
    return open_export(weights, "depth", *map(find_method, method_names()))
