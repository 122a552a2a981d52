"""The models that the script can run, and which of them the options name."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from common.errors import UserError
from common.run import Run
from common.weights import is_foreign_file

from ..checkpoint import stored_config
from ..flags import VLTVG_MODEL
from ..grounder import Grounder
from ..model import Vltvg
from ..query import Query
from ..readers import Splits
from ..transforms import Augmentation
from . import detector, vltvg
from .detector_model import Detector
from .detector_networks import FAMILIES
from .training import Options, Training


class Method(Protocol):
    """A file of this folder."""

    NAME: str

    def open_model(self, run: Run, options: Options) -> Vltvg | Detector:
        """Return the model that the options describe, on the CPU."""

    def open_for_use(self, run: Run, options: Options) -> Grounder:
        """Put the model on the device. Evaluation and prediction know it only as a `Grounder`."""

    def for_training(
        self, run: Run, options: Options, queries: list[Query], val_queries: list[Query]
    ) -> Training: ...

    def check_start(self, options: Options, splits: Splits) -> None:
        """Warn or refuse if the first weights have seen this data's evaluation images."""

    def augmentation(self, options: Options, queries: list[Query]) -> Augmentation: ...


def choose(options: Options) -> Method:
    """Return the method of --weights, or else the one that the options name, or the default."""
    named = options.method
    if named is None and (options.detector or options.finetune):
        named = "detector"

    stored = _stored_method(options.weights) if options.weights else None
    if stored and named and stored != named:
        raise UserError(f"{options.weights} is a {stored} model, but the options ask for {named}")
    if (stored or named) == "detector":
        return detector
    if options.weights or options.mode in ("train", "check"):
        return vltvg

    # The default model must not stand in for another that the user has in mind.
    described = sorted(options.given.intersection(VLTVG_MODEL))
    if named or described:
        cause = "method" if named else described[0]
        raise UserError(
            f"--mode {options.mode} needs --weights: the option {cause} names VLTVG, which comes "
            "untrained. Without VLTVG's options and presets, a zero-shot detector is used"
        )
    return detector


def usual_preset(options: Options) -> str:
    """Return the preset for training a detector without --config: the defaults are VLTVG's."""
    is_whole = options.weights and detector.holds_network(options.weights)
    return "finetune" if options.finetune or is_whole else "quick"


def _stored_method(weights: str) -> str | None:
    if is_foreign_file(Path(weights).expanduser()):
        return "vltvg"
    model_type = stored_config(weights).get("model_type")
    if model_type in list(FAMILIES):
        raise UserError(
            f"{weights} is a transformers detector, not an export: give it to --detector"
        )
    if model_type == Detector.model_type:
        return "detector"
    return "vltvg" if model_type == "vltvg" else None
