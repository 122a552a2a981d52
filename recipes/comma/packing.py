"""Scores and heat maps as exact, compact JSON values, for the rows that outlast a stop."""

from __future__ import annotations

import base64
from typing import Any

import torch
from torch import Tensor


def pack(values: Tensor) -> dict[str, Any]:
    raw = values.float().cpu().numpy().tobytes()
    return {"shape": list(values.shape), "float32": base64.b64encode(raw).decode()}


def unpack(packed: dict[str, Any]) -> Tensor:
    raw = bytearray(base64.b64decode(packed["float32"]))
    return torch.frombuffer(raw, dtype=torch.float32).view(packed["shape"])
