"""ActionMAE (Woo, Lee, Park, Nugroho and Kim, AAAI 2023): actions from any subset of sensors."""

from pathlib import Path
from typing import Any


def load(weights: str | Path | None = None) -> Any:
    """Open an export or a Hub id. It has `predict`."""
    # These take seconds to import.
    from common.errors import UserError
    from common.pretrained import open_export

    from .model import ActionMae

    if weights is None:
        raise UserError("action recognition has no pretrained model, as its classes are your own")
    return open_export(weights, "action recognition", ActionMae)
