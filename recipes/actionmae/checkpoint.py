"""A model's first weights: from an export, the authors' checkpoint, other models, or ImageNet."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files
from common.backbones import find_backbone
from common.errors import UserError
from common.nn.attention import split_stacked_projections
from common.options import RunOptions
from common.provenance import Provenance
from common.weights import (
    describe_source,
    fetch_file,
    fetch_folder,
    is_foreign_file,
    load_strictly,
    read_tensors,
    rename,
)

from . import catalog, fitting
from .clip import Collection
from .config import ActionMaeConfig
from .data import modalities_of
from .encoders import RESNETS
from .model import ActionMae
from .sensors import IMAGE_KINDS, Kind, Sensor, in_order, stated_kinds

log = logging.getLogger(__name__)

# No weight depends on these, so they may differ from those that a model was trained with.
_FREE = {"num_frames", "image_size", "framing", "crop_size", "depth_range", "dropout", "drop_path"}
_SWITCHES = {"freeze_norm", "channels_last", "checkpoint_stages"}  # these always follow the options

_RANDOM = "random weights"

# The authors' files name no classes, but their count tells the benchmark and so its framing.
_BENCHMARKS = {
    10: (tuple(catalog.NW_UCLA.values()), "nw_ucla"),
    30: (catalog.UWA3D, "uwa3d"),
    60: (catalog.NTU[:60], "ntu"),
    120: (catalog.NTU, "ntu"),
}

_RESNET_NAMES: dict[str, str | None] = {
    r"(^|frames\.)fc\.": None,  # the ImageNet classifier
    r"(^|frames\.)conv1\.": r"\1stages.0.conv.",
    r"(^|frames\.)bn1\.": r"\1stages.0.norm.",
    r"layer(\d)\.": r"stages.\1.",
    **{rf"\.conv{index + 1}\.": f".convs.{index}.conv." for index in range(3)},
    **{rf"\.bn{index + 1}\.": f".convs.{index}.norm." for index in range(3)},
    r"downsample\.0\.": "shortcut.conv.",
    r"downsample\.1\.": "shortcut.norm.",
}
_AUTHORS_NAMES: dict[str, str | None] = {
    r"^s_encoder\.skeleton\.": None,  # a ResNet that is built and never run
    r"^s_encoder\.(\w+)\.": r"encoders.\1.frames.",
    **_RESNET_NAMES,
    r"^skel_embed\.": "encoders.skeleton.frames.embedding.",
    r"^skel_encoder\.(\d+)\.conv\.": r"encoders.skeleton.frames.convs.\1.",
    r"^skel_encoder\.(\d+)\.BatchNorm\.": r"encoders.skeleton.frames.norms.\1.",
    r"^t_cls_token\.(\w+)": r"encoders.\1.class_token",
    r"^t_encoder\.(\w+)\.": r"encoders.\1.temporal.",
    r"^t_encoder_norm\.(\w+)\.": r"encoders.\1.temporal.norm.",
    r"^mem_token": "autoencoder.memory",
    r"^(mask_token|encoder\.|decoder\.)": r"autoencoder.\1",
    r"^(encoder|decoder)_norm\.": r"autoencoder.\1.norm.",
    r"^decoder_pred\.": "autoencoder.prediction.",
    r"^fusion_module\.cls_token": "fusion.class_token",
    r"^fusion_module\.fc\.": "fusion.head.",
    r"^fusion_module\.": "fusion.",
    r"\.norm1\.": ".attention_norm.",
    r"\.attn\.qkv\.": ".attention.in_proj_",
    r"\.attn\.proj\.": ".attention.output.",
    r"\.norm2\.": ".feed_forward_norm.",
    r"\.mlp\.fc1\.": ".feed_forward.0.",
    r"\.mlp\.fc2\.": ".feed_forward.2.",
}


def build_model(options: Any, found: Collection | None) -> ActionMae:
    """Return the model that the options describe. They adopt what its weights and data decide."""
    names = [field.name for field in dataclasses.fields(ActionMaeConfig)]
    asked = {name: getattr(options, name) for name in names if hasattr(options, name)}
    asked["modalities"] = in_order(asked["modalities"])

    source = options.resume_from or options.weights
    if source is None:
        assert found is not None
        model = _new_model(options, found, asked)
    else:
        model = _open(source, asked, options.given, found)
        if found and options.mode in ("train", "check") and not options.resume_from:
            model = _for_classes(model, found, options)

    # Outside training, any subset of the model's modalities will do.
    modalities = model.config.modalities
    if options.mode != "train":
        wanted = asked["modalities"] or modalities_of(found.clips if found else [])
        modalities = tuple(modality for modality in modalities if modality in wanted) or modalities

    decided = {name: getattr(model.config, name) for name in asked}
    decided["modalities"] = list(modalities)
    options.modalities = list(asked["modalities"])  # so that another spelling is no contradiction
    options.adopt(decided, source)

    if options.resume_from and found is not None:
        _require_classes(options, found, model.config.classes)
    return model


def stored_kinds(source: str | None) -> dict[str, Kind]:
    """Return the kind of each of an export's sensors, before the model is built."""
    settings = _stored_settings(source)
    if settings is None:
        return {}
    return {name: sensor.kind for name, sensor in settings.sensors.items()}


def _stored_settings(source: str | None) -> ActionMaeConfig | None:
    """Whoever opens the model says what is wrong with one that has none."""
    if source is None or is_foreign_file(Path(source).expanduser()):
        return None
    with suppress(UserError, KeyError, TypeError):
        return ActionMaeConfig(**files.read_json(fetch_folder(source) / "config.json")["model"])
    return None


def _open(
    source: str, asked: Mapping[str, Any], given: set[str], found: Collection | None
) -> ActionMae:
    changes = {name: asked[name] for name in _SWITCHES}
    changes |= {name: asked[name] for name in given & _FREE if asked[name] is not None}
    path = Path(source).expanduser()
    if not is_foreign_file(path):
        return ActionMae.from_pretrained(source, **changes)

    # The authors' crops are measured for the size of the input, whatever that is.
    changes.setdefault("crop_size", asked["image_size"])
    model = from_authors(read_tensors(path, "model"), path, found, **changes)
    model.provenance.facts["weights"] = describe_source(path)
    return model


def _require_classes(options: RunOptions, found: Collection, classes: Sequence[str]) -> None:
    new = [name for name in found.classes if name not in classes]
    if new:
        raise UserError(
            f"{options.output_dir} holds another run: the content of --data {options.data} has "
            f"changed, and now has the class `{new[0]}`. Undo that, or use a new --output_dir"
        )


def _for_classes(model: ActionMae, found: Collection, options: Any) -> ActionMae:
    """Return a model for data with other classes: all of this one but its classifier."""
    old = model.config
    if set(found.classes) <= set(old.classes):
        return model

    # The paper's skeleton encoder takes any joints, and no weight depends on the framing.
    present = modalities_of(found.clips)
    free = [m for m in old.of_kind("keypoints") if m in present and not old.is_sequence(m)]
    layouts = fitting.sensors_of(found.clips, free, dict.fromkeys(free, "keypoints"), {})
    sensors = {m: dataclasses.replace(old.sensors[m], joints=layouts[m].joints) for m in free}
    config = dataclasses.replace(
        old,
        classes=found.classes,
        framing=options.framing or found.framing,
        sensors=old.sensors | sensors,
        num_joints=_skeleton_joints(old.sensors | sensors),
    )

    new = ActionMae(config)
    is_classifier = re.compile(r"fusion\.(weight|bias|head\.)").match
    kept = {name: t for name, t in model.state_dict().items() if not is_classifier(name)}
    new.load_state_dict(new.state_dict() | kept)
    new.provenance = model.provenance
    log.info(f"kept all of {options.weights} but its classifier, for {len(config.classes)} classes")
    return new


def _new_model(options: Any, found: Collection, asked: dict[str, Any]) -> ActionMae:
    """Let the data decide what the options leave open."""
    modalities = asked["modalities"] or modalities_of(found.clips)
    framing = asked["framing"] or found.framing
    is_own = found.framing == framing == "whole"
    settings: dict[str, Any] = asked | {
        "modalities": modalities,
        "framing": framing,
        "depth_range": asked.get("depth_range") or ("clip" if is_own else "frame"),
    }
    if asked.get("normalise_keypoints", False) is None:
        settings["normalise_keypoints"] = found.framing == "whole"
    for source in options.warm_start:
        theirs = _encoder_settings(source, modalities)
        settings |= {name: theirs[name] for name in theirs.keys() - options.given}

    layout = options.as_dict() | settings
    kinds = stated_kinds(layout.get("kinds", []))
    sensors = fitting.sensors_of(found.clips, modalities, kinds, layout)
    settings |= {"sensors": sensors, "num_joints": _skeleton_joints(sensors)}

    has_images = any(sensor.kind in IMAGE_KINDS for sensor in sensors.values())
    if not (has_images and layout.get("frozen_encoder")):
        return ActionMae(ActionMaeConfig(found.classes, **settings))

    encoder = find_backbone(options.frozen_encoder, options.pretrained_backbone)
    model = ActionMae(
        ActionMaeConfig(found.classes, **settings, frozen_network=encoder.description)
    )
    assert model.frozen is not None
    encoder.fill(model.frozen.backbone.network)
    model.provenance.facts["frozen features"] = encoder.origin or _RANDOM
    return model


def _encoder_settings(source: str, modalities: Sequence[str]) -> dict[str, Any]:
    """Return what the frame encoders that --warm_start takes from an export need, to fit."""
    donor = _stored_settings(source)
    if donor is None:
        return {}
    names = set()
    for modality in set(donor.modalities) & set(modalities):
        kind = donor.sensors[modality].kind
        if kind in IMAGE_KINDS:
            names |= {"size"}
        elif donor.width != ActionMaeConfig.width:
            names |= {"width", "heads"}
        if kind == "keypoints":
            names |= {"skeleton_layers", "keypoint_encoder"}
    return {name: getattr(donor, name) for name in names}


def _skeleton_joints(sensors: Mapping[str, Sensor]) -> int | None:
    return (sensors["skeleton"].joints or None) if "skeleton" in sensors else None


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the authors' tensors under our names."""
    ours = split_stacked_projections(rename(tensors, _AUTHORS_NAMES))
    if "fusion.class_token" not in ours:  # `sum` has a head per modality, and `concat` has one
        heads = ["fusion.head", *(f"fusion.head.{modality}" for modality in _modalities(ours))]
        heads = [head for head in heads if {f"{head}.weight", f"{head}.bias"} <= ours.keys()]
        if len({ours[f"{head}.weight"].shape for head in heads}) == 1:
            ours["fusion.weight"] = torch.cat([ours.pop(f"{head}.weight") for head in heads], 1)
            ours["fusion.bias"] = torch.stack([ours.pop(f"{head}.bias") for head in heads])
    return ours


def from_authors(
    tensors: Mapping[str, Tensor],
    source: str | Path,
    found: Collection | None = None,
    **settings: Any,
) -> ActionMae:
    """The tensors tell the architecture. The data or the class count tells the classes' names."""
    ours = convert(tensors)
    bias = ours.get("fusion.bias", ours.get("fusion.head.bias"))
    if bias is None or not _modalities(ours):
        raise UserError(
            f"{source}: not an ActionMAE checkpoint in the authors' layout "
            "(it has no `fusion_module.fc`)"
        )

    count = bias.shape[-1]
    numbered = tuple(f"class {number + 1}" for number in range(count))
    classes, framing = _BENCHMARKS.get(count, (numbered, "ntu"))
    if found and len(found.classes) == count and set(found.classes) != set(classes):
        classes = found.classes

    if "fusion.class_token" in ours:
        fusion = "transformer"
    elif "fusion_module.fc.bias" in tensors:
        fusion = "concat"
    else:
        fusion = "sum"
    has_autoencoder = any(name.startswith("autoencoder.") for name in ours)

    layout: dict[str, Any] = {
        "modalities": _modalities(ours),
        "model": "actionmae" if has_autoencoder else "baseline",
        "wiring": "released",
        "fusion": fusion,
        "size": "small" if any(".stages.1.2." in name for name in ours) else "tiny",
        "memory_tokens": ours["autoencoder.memory"].shape[1] if "autoencoder.memory" in ours else 0,
        "framing": framing,
    }
    model = ActionMae(ActionMaeConfig(classes, **layout | settings))
    _load(model, ours, source)
    return model.eval()


def start_encoders(
    model: ActionMae, warm_start: Sequence[str], backbone: str | None, pretrained: bool
) -> list[str]:
    """Fill frame encoders from other models, then from ImageNet. Return the modalities filled."""
    started = _warm_start(model, warm_start)

    if warm_start:
        log.info("--warm_start takes only frame encoders; --weights keeps all but the classifier")

    images = model.config.of_kind(*IMAGE_KINDS)
    resnets = [m for m in images if m not in started and not model.config.is_sequence(m)]
    imagenet = _backbone_source(model, backbone, pretrained)
    if resnets and imagenet:
        tensors = _read_backbone(imagenet)
        for modality in resnets:
            _load(model.get_submodule(f"encoders.{modality}.frames"), tensors, imagenet)
            started[modality] = imagenet

    _note_sources(model, started)
    for modality, source in started.items():
        fact = f"{modality} encoder"
        earlier = Provenance.read(source).facts.get(fact) if source in warm_start else None
        if earlier:
            model.provenance.facts[fact] += f", which started from {earlier}"

    origins = [f"{modality} from {started.get(modality, _RANDOM)}" for modality in model.encoders]
    log.info(f"frame encoders: {', '.join(origins)}")
    return list(started)


def started_earlier(
    model: ActionMae,
    folder: Path,
    warm_start: Sequence[str],
    backbone: str | None,
    pretrained: bool,
) -> list[str]:
    """Return what `start_encoders` did when the run in `folder` began, without its sources."""
    facts = model.provenance.facts
    if not any(name.endswith(" encoder") for name in facts):  # a run of format 1
        started = _logged_warm_start(folder, warm_start, list(model.encoders))
        imagenet = _backbone_source(model, backbone, pretrained)
        if imagenet:
            started |= {m: imagenet for m in model.encoders if m not in (*started, "skeleton")}
        _note_sources(model, started)

    return [
        name.split()[0]
        for name, source in facts.items()
        if name.endswith(" encoder") and source != _RANDOM
    ]


def _warm_start(model: ActionMae, sources: Sequence[str]) -> dict[str, str]:
    """Load the frame encoders that `sources` hold, and return each modality's source."""
    started: dict[str, str] = {}
    for source in sources:
        tensors = _read_donor(source)
        shared = [modality for modality in _modalities(tensors) if modality in model.encoders]
        if not shared:
            raise UserError(
                f"--warm_start {source}: holds no encoder for any of {', '.join(model.encoders)}"
            )

        for modality in shared:
            if modality in started:
                raise UserError(
                    f"--warm_start: {started[modality]} and {source} both hold a {modality} encoder"
                )
            started[modality] = source
            encoder = f"encoders.{modality}.frames"
            own = {
                name.removeprefix(f"{encoder}."): tensor
                for name, tensor in tensors.items()
                if name.startswith(f"{encoder}.")
            }
            _load(model.get_submodule(encoder), own, f"the {modality} encoder of {source}")
    return started


def _read_backbone(source: str) -> dict[str, Tensor]:
    try:
        return rename(read_tensors(fetch_file(source), "state_dict", "model"), _RESNET_NAMES)
    except UserError as error:
        raise UserError(f"{error}. Give --backbone FILE, or --pretrained_backbone false") from None


def _logged_warm_start(
    folder: Path, warm_start: Sequence[str], modalities: Sequence[str]
) -> dict[str, str]:
    """Return each warm-started encoder's source: from the log, or else from the source itself."""
    lines = []
    if warm_start and (folder / "log.txt").is_file():
        lines = re.findall(r"frame encoders: (.+)", files.read_text(folder / "log.txt"))

    started: dict[str, str] = {}
    for source in warm_start:
        held: Sequence[str]
        for line in reversed(lines):
            held = [m for m in modalities if f"{m} from {source}, " in f"{line}, "]
            if held:
                break
        else:
            held = _modalities(_read_donor(source))
        started |= {modality: source for modality in held if modality in modalities}
    return started


def _read_donor(source: str) -> dict[str, Tensor]:
    tensors = read_tensors(fetch_file(source), "model")
    return tensors if _modalities(tensors) else convert(tensors)


def _backbone_source(model: ActionMae, backbone: str | None, pretrained: bool) -> str | None:
    if not pretrained or (model.config.size == "micro" and not backbone):
        return None
    return backbone or f"timm/{RESNETS[model.config.size][0]}.a1_in1k"


def _note_sources(model: ActionMae, started: Mapping[str, str]) -> None:
    """The order is that of the optimizer's parameters, which a resume must repeat."""
    for modality in dict.fromkeys([*started, *model.encoders]):
        source = describe_source(started[modality]) if modality in started else _RANDOM
        model.provenance.facts[f"{modality} encoder"] = source


def _modalities(tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    matches = (re.match(r"encoders\.(\w+)\.class_token", name) for name in tensors)
    return in_order(match[1] for match in matches if match)


def _load(module: nn.Module, tensors: Mapping[str, Tensor], source: str | Path) -> None:
    counters = {
        name: t for name, t in module.state_dict().items() if name.endswith("num_batches_tracked")
    }
    load_strictly(module, counters | dict(tensors), source)
