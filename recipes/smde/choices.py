"""What the data and the mode decide, where the options leave it open."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from common.errors import UserError

from . import checkpoint
from .frame import Frame
from .inference import TRAINED_FOR_NO_CAMERA, DepthEstimator
from .methods import find_method
from .model import DepthModel
from .rig import with_guessed_camera
from .truth import has_truth

log = logging.getLogger(__name__)

Options = Any  # the script's own, which this folder cannot import


def settle_training(options: Options, splits: dict[str, list[Frame]]) -> dict[str, list[Frame]]:
    """Choose the supervision, and return the splits with a camera where they can do without one."""
    frames = splits["train"]
    if options.supervision == "auto":
        options.supervision = _best_supervision(frames)
        log.info(f"supervision: {options.supervision}")

    has_camera = any(frame.camera for frame in frames)
    may_guess = getattr(find_method(options.method), "can_learn_focal", False) and not has_camera
    if may_guess and options.supervision == "mono" and "learn_focal" not in options.typed:
        log.warning(
            "there is no camera file, so the focal length is learned; see `focal` in the log"
        )
        options.learn_focal = True
        options.given.add("learn_focal")

    if may_guess and (options.learn_focal or options.supervision == "depth"):
        return {split: with_guessed_camera(frames) for split, frames in splits.items()}
    return splits


def refuse_unused(options: Options, model: DepthModel) -> None:
    """Refuse flags for the parts of other methods' training."""
    unused = {"vgg", "perceptual_resnet"} - {model.perceptual_option} | model.config.UNUSED
    if not model.needs().labels:
        unused.add("labels")
    if not model.starts_from_imagenet:
        unused.add("pretrained_backbone")
    options.refuse_flags(unused, f"{model.model_type} has no such setting")

    if "pose backbone" not in model.provenance.facts:
        options.refuse_flags(["pose_backbone"], "no pose network starts from a file of its own")


def _best_supervision(frames: Sequence[Frame]) -> str:
    if any(has_truth(frame) and not (frame.truth and frame.truth.is_disparity) for frame in frames):
        return "depth"
    if any(frame.other for frame in frames):
        return "stereo"
    raise UserError(
        f"{frames[0].where}: metres need stereo pairs or measured depth, and this data has "
        "neither. From video alone, train with --supervision mono and give --camera_height"
    )


def model_for_use(options: Options) -> DepthEstimator:
    """Return the model of --weights, or else the pretrained one, unless another is named."""
    if options.supervision == "auto":
        options.given.discard("supervision")
    if options.weights:
        return checkpoint.build_model(options)

    names_another = options.config or "method" in options.given
    if names_another and options.method != "pretrained":
        raise UserError(f"--mode {options.mode} needs --weights for a {options.method} model")
    options.refuse_flags(
        ["supervision", "camera_height"], "the pretrained model is not trained yet"
    )
    options.method = "pretrained"
    options.supervision = "auto"
    options.camera_height = 0.0
    model = checkpoint.build_model(options).eval()
    model.provenance.facts[TRAINED_FOR_NO_CAMERA] = "none"
    return model
