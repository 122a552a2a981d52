"""The ways to count, a file each. `base.py` has what the script asks of every one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from common import files
from common.errors import UserError
from common.weights import fetch_folder, is_foreign_file

from .base import Method, Trainable
from .loca import LocaMethod
from .matching import MatchingMethod
from .points import PointMethod

# A method's name is also the `model_type` of its exports.
METHODS: dict[str, type[Method]] = {
    "loca": LocaMethod,
    "points": PointMethod,
    "matching": MatchingMethod,
}


def choose_method(options: Any) -> type[Method]:
    """Return the method of the weights or of the options, and refuse the flags of the others."""
    source = options.resume_from or options.weights
    if source:
        options.adopt({"method": _model_type(source)}, source)
    elif options.mode in ("eval", "predict", "export"):
        _require_no_other_model(options)
        options.method = "matching"

    chosen = METHODS[options.method]
    all_flags = set().union(*(method.flags() for method in METHODS.values()))
    options.refuse_flags(all_flags - chosen.flags(), f"the method is {options.method}")
    return chosen


def trainable(options: Any) -> type[Trainable]:
    chosen = METHODS[options.method]
    if not issubclass(chosen, Trainable):
        raise UserError(
            f"--method {options.method} has nothing to train: use --mode predict or --mode eval, "
            "or train with --config quick"
        )
    return chosen


def _model_type(source: str) -> str:
    if is_foreign_file(Path(source).expanduser()):
        return "loca"  # the authors' checkpoint
    path = fetch_folder(source) / "config.json"
    config = files.read_json(path)
    if not isinstance(config, dict) or config.get("model_type") not in tuple(METHODS):
        raise UserError(f"{path}: not the config of an exported counting model")
    return str(config["model_type"])


def _require_no_other_model(options: Any) -> None:
    """Matching stands in for missing weights only where no other model has been named."""
    if "method" in options.given:
        if options.method == "matching":
            return
        named = {"method"}
    else:
        trained = LocaMethod.flags() | PointMethod.flags() | {"epochs", "max_steps", "lr"}
        named = options.given & (trained - MatchingMethod.flags())
        named |= (options.given - options.typed) & {"backbone"}
    if not named:
        return

    typed = sorted(named & options.typed)
    cause = f"--{typed[0]}" if typed else f"--config {options.config}"
    raise UserError(
        f"--mode {options.mode} needs --weights, as {cause} is for a trained model. "
        "Leave it out to count from example boxes without training"
    )
