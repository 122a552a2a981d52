"""Errors for typed flags that would do nothing. A config file may set any option."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from common.tables import is_table
from common.weights import is_foreign_file

from .model import VltvgConfig
from .readers import find_datasets
from .readers.table import find_tables

Options = Any  # the script's own, which this folder cannot import


# The options that describe a VLTVG, and those that only its training reads.
VLTVG_MODEL = ["detr", "text_encoder"]
VLTVG_MODEL += [field.name for field in dataclasses.fields(VltvgConfig) if field.name != "bert"]
_VLTVG_TRAINING = ["backbone_lr", "encoder_lr", "bert_lr", "freeze", "freeze_epochs", "aux_loss"]
_VLTVG_TRAINING += ["start_epoch", "crop", "jitter", "scale", "shift"]
_DETECTOR = ["detector", "finetune", "detector_lr", "nms_iou", "cache_dir", "top", "threshold"]


def check(options: Options, method: str) -> None:
    if method == "detector":
        options.refuse_flags(VLTVG_MODEL + _VLTVG_TRAINING, "it is VLTVG's, and a detector runs")
    else:
        options.refuse_flags(_DETECTOR, "it is for a zero-shot detector, and VLTVG runs")

    if options.mode != "eval":
        options.refuse_flags(["split"], "it is for --mode eval")

    if options.mode == "predict":
        _check_prediction(options)
    else:
        options.refuse_flags(["phrase", "top", "threshold", "nms_iou"], "it is for --mode predict")
    if options.mode not in ("predict", "export"):
        _check_data(options)

    if options.mode == "train":
        _check_training(options)


def _check_prediction(options: Options) -> None:
    refuse = options.refuse_flags
    refuse(["dataset", "box_format", "relative_boxes"], "--mode predict reads no labels")
    if not is_table(str(options.input)):
        refuse(["image_root"], "--input is not a table")


def _check_data(options: Options) -> None:
    path = Path(options.data).expanduser()
    if "dataset" in options.typed and (path.exists() or is_table(options.data)):
        # In a folder without any labels, the reader names the index that is missing.
        has_choice = path.is_dir() and (find_datasets(path) or not find_tables(path))
        if not has_choice:
            options.refuse_flags(["dataset"], "--data is not a folder of named datasets")


def _check_training(options: Options) -> None:
    refuse = options.refuse_flags
    if options.data != "demo":
        refuse(["demo_train", "demo_held_out"], "it is for --data demo")

    if options.weights:
        if options.detr != "none":  # which still lets the backbone's first layers train
            refuse(["detr"], "the backbone and the encoder come from --weights")
        if not is_foreign_file(Path(options.weights).expanduser()):
            refuse(["text_encoder"], "the text encoder comes from --weights")

    if options.weights or not options.verification:
        refuse(
            ["verification_scale", "verification_sigma"], "it is a new verification's first value"
        )
    if not options.verification:
        refuse(["verification_power"], "--verification is false")
    if options.with_optimizer:
        refuse(["start_epoch"], "--with_optimizer goes on from the checkpoint's step")

    freezes_something = options.freeze != ["none"]
    if freezes_something and not options.freeze_epochs:
        refuse(["freeze"], "--freeze_epochs is 0")
    if options.freeze_epochs and not freezes_something:
        refuse(["freeze_epochs"], "--freeze is none")
