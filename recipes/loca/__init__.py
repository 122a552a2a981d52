"""Object counting, named for LOCA (Đukić et al., ICCV 2023, arXiv 2211.08217)."""

from pathlib import Path
from typing import Any


def load(weights: str | Path | None = None) -> Any:
    """Open an export or a Hub id of any method, or else the template matcher. All have `count`."""
    # These take seconds to import.
    from common.pretrained import open_export

    from .methods.matching import Matcher
    from .methods.points import PointCounter
    from .model import Loca

    if weights is None:
        return Matcher.from_backbone()
    return open_export(weights, "counting", Loca, PointCounter, Matcher)
