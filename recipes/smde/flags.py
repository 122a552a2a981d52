"""Errors for typed flags that would do nothing. A config file may set any option."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from common.errors import UserError
from common.tables import is_table

from .criteria import Criteria
from .frame import Frame
from .inference import DepthEstimator
from .methods import find_method, method_names
from .model import DepthModel
from .stages import OPTIONAL_SETTINGS, Plan

Options = Any  # the script's own, which this folder cannot import


def check_mode(options: Options) -> None:
    refuse = options.refuse_flags
    if options.mode == "predict":
        refuse(
            ["split", "test_list", "protocol", "median_scaling", "improved_truth"],
            "--mode predict scores nothing",
        )
        refuse(["depth_scale"], "--mode predict reads no ground truth")
        refuse(["kitti_camera"], "--mode predict takes its camera from --camera")
        if is_table(str(options.input)):
            refuse(["right"], "a table names the right views in its `right` column")
    else:
        refuse(["right", "save_depth", "save_depth_png", "point_cloud"], "it is for --mode predict")
        refuse(["video_depth", "fused_cloud"], "it is for --mode predict")

    if options.mode in ("train", "check", "export"):
        refuse(["cost_seconds"], "it is for --mode eval and --mode predict")
    if options.mode == "train":
        refuse(["split"], "it is for --mode eval")
    if options.stored_depth:
        refuse(
            ["output", "post_processing", "cost_seconds", "height", "width"],
            "--stored_depth runs no model",
        )


def check_source(options: Options, splits: Mapping[str, Sequence[Frame]]) -> None:
    refuse = options.refuse_flags
    protocols = {frame.protocol for frames in splits.values() for frame in frames}
    if "kitti" not in protocols:
        refuse(
            ["kitti_camera", "improved_truth", "train_on_test_drives"], "the data is not KITTI raw"
        )
    if is_table(str(options.data)):
        refuse(["train_list", "val_list", "test_list"], "a table has its `split` column")
    if "plain" not in protocols:
        refuse(["camera", "undistort", "depth_scale"], "a benchmark brings its own")
    if options.mode == "train" and options.data != "demo":
        refuse(["demo_train", "demo_frames", "demo_held_out"], "it is for --data demo")


def check_method(options: Options, model: DepthEstimator) -> None:
    """Refuse the entries of other methods' configs."""
    every = {name for method in method_names() for name in _settings(find_method(method))}
    options.refuse_flags(every - _settings(type(model)), f"{model.model_type} has no such setting")
    if isinstance(model, DepthModel) and model.learns_metres:
        options.refuse_flags(["camera_height"], "this model has learned metres")


def check_training(options: Options, model: DepthModel, plan: Plan) -> None:
    refuse = options.refuse_flags
    check_method(options, model)
    refuse(OPTIONAL_SETTINGS - model.plan_settings, f"{model.model_type} has no such setting")

    if options.mask and "mask" not in model.plan_settings:
        raise UserError(f"{model.model_type} cannot train with a mask")

    if options.weights:
        refuse(["backbone", "pretrained_backbone"], "the encoder comes from --weights")
    if plan.perceptual is None:
        refuse(["vgg"], "the loss has no perceptual term")
    if not plan.automask:
        refuse(["tie_noise"], "--automask is off")
    if model.needs().sources == ("other",):
        refuse(["frame_stride"], "training on stereo pairs alone uses no neighbouring frames")
    if not options.crop_height and not options.crop_width:
        refuse(["min_zoom", "max_zoom"], "only crops are zoomed; give --crop_height")


def check_scoring(options: Options, criteria: Criteria) -> None:
    refuse = options.refuse_flags
    if not criteria.labelled:
        refuse(["protocol", "median_scaling"], f"the {criteria.split} split has no ground truth")
    if criteria.protocol.always_scaled and options.median_scaling is False:
        refuse(["median_scaling"], f"the {criteria.protocol_name} protocol always scales")
    if options.protocol == "kitti_niantic" and criteria.frames[0].protocol != "kitti":
        refuse(["protocol"], "kitti_niantic is only for KITTI raw")


def _settings(kind: type[DepthEstimator]) -> set[str]:
    return {field.name for field in dataclasses.fields(kind.config_class)}
