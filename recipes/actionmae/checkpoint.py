"""Where a model's first weights come from: an export, the authors' checkpoint, other models, or ImageNet."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files
from common.errors import UserError
from common.nn.attention import split_stacked_projections
from common.options import RunOptions
from common.provenance import Provenance
from common.weights import (
    describe_source,
    fetch_file,
    is_foreign_file,
    load_strictly,
    read_tensors,
    rename,
)

from . import catalog
from .clip import Collection
from .config import ActionMaeConfig, in_order
from .data import modalities_of, usual_joints
from .encoders import RESNETS
from .model import ActionMae

log = logging.getLogger(__name__)

# No weight depends on these, so they may differ from those that a model was trained with.
_FREE = {"num_frames", "image_size", "framing", "crop_size", "depth_range", "dropout", "drop_path"}
_SWITCHES = {"freeze_norm", "channels_last", "checkpoint_stages"}  # these always follow the options

_RANDOM = "random weights"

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


def build_model(options: RunOptions, found: Collection | None) -> ActionMae:
    """Return the model that the options describe, and write back to them what `--weights` and the data decide."""
    names = [
        field.name for field in dataclasses.fields(ActionMaeConfig) if hasattr(options, field.name)
    ]
    asked: dict[str, Any] = {name: getattr(options, name) for name in names}
    asked["modalities"] = in_order(asked["modalities"])
    given = {name for name in options.given & set(names) if asked[name] not in (None, ())}
    free = {name: asked[name] for name in given & _FREE | _SWITCHES}

    source = options.resume_from or options.weights
    path = Path(source or "").expanduser()
    if source is None:
        assert found is not None
        model = ActionMae(_config_for(found, asked))
    elif is_foreign_file(path):
        # Their crops are measured for the size of the input, whatever that is.
        model = from_authors(
            read_tensors(path, "model"), path, found, **{"crop_size": asked["image_size"]} | free
        )
        model.provenance.facts["weights"] = describe_source(path)
    else:
        model = ActionMae.from_pretrained(source, **free)

    for name in names:
        value = getattr(model.config, name)
        if name == "modalities" and options.mode != "train":  # outside training, any subset will do
            wanted = asked[name] or (modalities_of(found.clips) if found else value)
            value = tuple(modality for modality in value if modality in wanted) or value
        if name in given and value != asked[name]:
            raise UserError(f"{source} has {name} {value}, but the options ask for {asked[name]}")
        setattr(options, name, list(value) if name == "modalities" else value)

    if (
        options.mode == "train"
        and found
        and (new := [c for c in found.classes if c not in model.config.classes])
    ):
        if options.resume_from:
            raise UserError(
                f"{options.output_dir} holds another run: the content of --data {options.data} has changed, "
                f"and now has the class `{new[0]}`. Undo that, or use a new --output_dir"
            )
        raise UserError(
            f"{source} has no class `{new[0]}`; to learn other classes, use it as --warm_start"
        )
    return model


def _config_for(found: Collection, asked: dict[str, Any]) -> ActionMaeConfig:
    """Let the data decide what the options leave open."""
    modalities = asked["modalities"] or modalities_of(found.clips)
    framing = asked["framing"] or found.framing
    is_own = found.framing == framing == "whole"
    decided: dict[str, Any] = {
        "modalities": modalities,
        "framing": framing,
        "depth_range": asked.get("depth_range") or ("clip" if is_own else "frame"),
        "num_joints": usual_joints(found.clips) if "skeleton" in modalities else None,
    }
    return ActionMaeConfig(found.classes, **asked | decided)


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
    """The tensors tell the architecture. Class names and framing come from the data, or from the class count."""
    ours = convert(tensors)
    bias = ours.get("fusion.bias", ours.get("fusion.head.bias"))
    if bias is None or not _modalities(ours):
        raise UserError(
            f"{source}: not an ActionMAE checkpoint in the authors' layout (it has no `fusion_module.fc`)"
        )
    count = bias.shape[-1]
    benchmarks = {
        10: (tuple(catalog.NW_UCLA.values()), "nw_ucla"),
        30: (catalog.UWA3D, "uwa3d"),
        60: (catalog.NTU[:60], "ntu"),
        120: (catalog.NTU, "ntu"),
    }
    classes, framing = benchmarks.get(
        count, (tuple(f"class {number + 1}" for number in range(count)), "ntu")
    )
    if found and len(found.classes) == count and set(found.classes) != set(classes):
        classes = found.classes
    linear = "concat" if "fusion_module.fc.bias" in tensors else "sum"
    layout: dict[str, Any] = {
        "modalities": _modalities(ours),
        "model": "actionmae"
        if any(name.startswith("autoencoder.") for name in ours)
        else "baseline",
        "wiring": "released",
        "fusion": "transformer" if "fusion.class_token" in ours else linear,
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
    """Fill frame encoders from other models, and the remaining ResNets from ImageNet. Return the modalities filled."""
    started: dict[str, str] = {}
    for source in warm_start:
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
            prefix, started[modality] = f"encoders.{modality}.frames.", source
            part = {
                name.removeprefix(prefix): t
                for name, t in tensors.items()
                if name.startswith(prefix)
            }
            _load(model.get_submodule(prefix[:-1]), part, f"the {modality} encoder of {source}")
    pictures = [modality for modality in model.encoders if modality not in (*started, "skeleton")]
    imagenet = _backbone_source(model, backbone, pretrained)
    if pictures and imagenet:
        try:
            tensors = rename(
                read_tensors(fetch_file(imagenet), "state_dict", "model"), _RESNET_NAMES
            )
        except UserError as error:
            raise UserError(
                f"{error}. Give --backbone FILE, or --pretrained_backbone false"
            ) from None
        for modality in pictures:
            _load(model.get_submodule(f"encoders.{modality}.frames"), tensors, imagenet)
            started[modality] = imagenet

    _note_sources(model, started)
    for modality, source in started.items():
        if source in warm_start and (
            earlier := Provenance.read(source).facts.get(f"{modality} encoder")
        ):
            model.provenance.facts[f"{modality} encoder"] += f", which started from {earlier}"
    log.info(
        "frame encoders: "
        + ", ".join(f"{m} from {started.get(m, _RANDOM)}" for m in model.encoders)
    )
    return list(started)


def started_earlier(
    model: ActionMae,
    folder: Path,
    warm_start: Sequence[str],
    backbone: str | None,
    pretrained: bool,
) -> list[str]:
    """Return what `start_encoders` did when the run in `folder` began, in its order, without opening its sources."""
    facts = model.provenance.facts
    if not any(name.endswith(" encoder") for name in facts):  # a run of format 1
        started = _logged_warm_start(folder, warm_start, list(model.encoders))
        if imagenet := _backbone_source(model, backbone, pretrained):
            started |= {m: imagenet for m in model.encoders if m not in (*started, "skeleton")}
        _note_sources(model, started)
    return [
        name.split()[0]
        for name, source in facts.items()
        if name.endswith(" encoder") and source != _RANDOM
    ]


def _logged_warm_start(
    folder: Path, warm_start: Sequence[str], modalities: Sequence[str]
) -> dict[str, str]:
    """Return the source of each encoder that was warm-started: from the log, or else from the source itself."""
    text = (
        files.read_text(folder / "log.txt") if warm_start and (folder / "log.txt").is_file() else ""
    )
    lines = [f"{line}, " for line in re.findall(r"frame encoders: (.+)", text)]
    started: dict[str, str] = {}
    for source in warm_start:
        logged = (
            [m for m in modalities if f"{m} from {source}, " in line] for line in reversed(lines)
        )
        held = next(filter(None, logged), None) or _modalities(_read_donor(source))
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
    return in_order(
        match[1] for name in tensors if (match := re.match(r"encoders\.(\w+)\.class_token", name))
    )


def _load(module: nn.Module, tensors: Mapping[str, Tensor], source: str | Path) -> None:
    counters = {
        name: t for name, t in module.state_dict().items() if name.endswith("num_batches_tracked")
    }
    load_strictly(module, counters | dict(tensors), source)
