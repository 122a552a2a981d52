"""Errors for typed flags that would have no effect.

Keys of config files are not refused, and neither are training options outside training.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from common.errors import UserError
from common.weights import describe_source

from .config import ActionMaeConfig
from .sensors import IMAGE_KINDS, stated_kinds, stated_rates

_BACKBONE = "backbone", "pretrained_backbone"
_KEYPOINTS = "normalise_keypoints", "people", "keypoint_axes"
_DEMO = "demo_train", "demo_held_out", "demo_sensors"


def refuse_for_mode(options: Any) -> None:
    """Refuse what the options alone rule out."""
    if options.mode != "eval":
        options.refuse_flags(["split"], "it is for --mode eval")
    if options.mode != "predict":
        options.refuse_flags(["timeline"], "it is for --mode predict")
    if not options.fold:
        options.refuse_flags(["folds"], "--fold says which of them to hold out")
    if options.mode == "predict":
        _refuse_if_on(options, ["none_class", "require_all_sensors"], "it is for labelled clips")
        scoring = ["protocol", "missing_skeletons", "released_slots", "fold"]
        _refuse_if_on(options, scoring, "it is for evaluation, and prediction scores nothing")
        if not options.cache_dir:
            _refuse_if_on(options, ["cache_frames"], "in prediction, give --cache_dir")
    elif options.data != "demo":
        options.refuse_flags(_DEMO, "it is for --data demo")

    if options.cache_dir and not options.cache_frames:
        options.refuse_flags(["cache_frames"], "--cache_dir turns the cache on")
    if options.debug and options.mode == "train":
        options.refuse_flags(["epochs", "max_steps"], "--debug takes one step")


def refuse_for_model(options: Any, config: ActionMaeConfig) -> None:
    """Refuse what the model rules out, once the weights and the data have decided it."""
    if options.modulation and (config.model != "baseline" or config.fusion == "transformer"):
        raise UserError("--modulation needs --model baseline, with sum or concat fusion")
    if options.released_slots and config.wiring != "released":
        raise UserError("--released_slots needs a model in the released wiring")
    if config.model == "baseline":
        _refuse_if_on(options, ["released_slots"], "the baseline has no autoencoder")

    if config.framing not in ("ntu", "ntu_no_zoom", "nw_ucla"):
        options.refuse_flags(["crop_size"], f"--framing {config.framing} does not use it")
    if not config.of_kind("depth"):
        options.refuse_flags(["depth_range"], "the model takes no depth")
    if "skeleton" not in options.modalities:
        options.refuse_flags(["missing_skeletons"], "no skeletons are used")
    if not config.of_kind(*IMAGE_KINDS):
        images = ["image_size", "framing", "crop_size", "frozen_encoder"]
        options.refuse_flags(images, "the model takes no images")
    if not config.of_kind("keypoints"):
        _refuse_if_on(options, _KEYPOINTS, "the model takes no keypoints")
    if options.weights:
        layout = ["kinds", "people", "keypoint_axes", "frozen_encoder"]
        options.refuse_flags(layout, "--weights decides it")

    named = {"kinds": set(stated_kinds(options.kinds)), "rates": set(stated_rates(options.rates))}
    for option, names in named.items():
        for name in sorted(names - set(config.modalities)):
            options.refuse_flags([option], f"the model has no sensor `{name}`")

    if options.mode in ("train", "check"):
        _refuse_for_training(options, config)


def refuse_for_encoders(options: Any, started: Sequence[str], facts: Mapping[str, str]) -> None:
    """`started` are the modalities with pretrained frame encoders, and `facts` name the sources."""
    if not started:
        unused = ["pretrained_backbone", "pretrained_lr_factor"]
        if not options.pretrained_backbone:
            unused.remove("pretrained_backbone")
        options.refuse_flags(unused, "every frame encoder starts from random weights")
    if options.backbone and describe_source(options.backbone) not in facts.values():
        options.refuse_flags(["backbone"], "--warm_start gives every ResNet its weights")


def _refuse_for_training(options: Any, config: ActionMaeConfig) -> None:
    if config.model == "baseline":
        _refuse_if_on(options, ["memory_tokens", "mask_weight"], "the baseline has no autoencoder")
    elif len(config.modalities) == 1:
        _refuse_if_on(options, ["mask_weight"], "a single modality is never hidden")

    sequences = [name for name in config.modalities if config.is_sequence(name)]
    if not config.of_kind("keypoints"):
        skeleton = ["centre_skeleton", "skeleton_layers", *([] if sequences else ["dropout"])]
        _refuse_if_on(options, skeleton, "it is for skeletons, and the model takes none")
        options.refuse_flags(["keypoint_encoder"], "the model takes no keypoints")
    elif config.keypoint_encoder == "motion":
        options.refuse_flags(["skeleton_layers"], "it is for --keypoint_encoder joints")
    if not set(sequences) & set(config.of_kind("keypoints", "series")):
        _refuse_if_on(options, ["distort"], "it is for time series and --keypoint_encoder motion")

    if not set(config.of_kind("video")) - {"ir"}:
        _refuse_if_on(options, ["jitter"], "the model takes no RGB")
    resnet = ["size", "channels_last", "checkpoint_stages", "flip", "augment_per", "backbone"]
    if not config.of_kind(*IMAGE_KINDS):
        _refuse_if_on(options, [*resnet, "pretrained_backbone"], "the model takes no images")
    elif config.frozen_network:
        _refuse_if_on(options, [*resnet, "jitter"], "frozen features are computed only once")
    if config.framing in ("whole", "uwa3d") and not (options.flip or options.jitter):
        options.refuse_flags(["augment_per"], "nothing is cropped, mirrored or recoloured")

    if options.weights:
        options.refuse_flags(_BACKBONE, "the ResNets come from --weights")
    elif not options.pretrained_backbone:
        options.refuse_flags(["backbone"], "--pretrained_backbone is false")


def _refuse_if_on(options: Any, names: Sequence[str], reason: str) -> None:
    """A flag that turns off what is absent anyway gets what it asks for."""
    options.refuse_flags([name for name in names if getattr(options, name)], reason)
