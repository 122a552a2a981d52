"""One file for each method. `--method NAME` opens NAME.py and builds its `MODEL`."""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path

from common import files
from common.errors import UserError

from ..inference import DepthEstimator


def method_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def find_method(name: str) -> type[DepthEstimator]:
    if name not in method_names():
        raise UserError(f"there is no depth method `{name}`, only {', '.join(method_names())}")
    kind: type[DepthEstimator] = importlib.import_module(f"{__name__}.{name}").MODEL
    return kind


def method_of(folder: Path) -> type[DepthEstimator]:
    """Return the method of an exported model."""
    stored = files.read_json(folder / "config.json")
    if not isinstance(stored, dict) or stored.get("model_type") not in method_names():
        raise UserError(f"{folder / 'config.json'}: not the config of an exported depth model")
    return find_method(stored["model_type"])
