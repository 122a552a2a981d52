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

from common.errors import UserError
from common.nn.attention import split_stacked_projections
from common.options import RunOptions
from common.weights import fetch_file, is_foreign_file, load_strictly, read_tensors, rename

from . import catalog
from .clip import Collection
from .config import ActionMaeConfig, in_order
from .data import modalities_of, usual_joints
from .encoders import RESNETS
from .model import ActionMae

log = logging.getLogger(__name__)

# No weight depends on these, so they may differ from those that a model was trained with.
_FREE = {"num_frames", "image_size", "framing", "crop_size", "dropout", "drop_path"}
_SWITCHES = {"freeze_norm", "channels_last", "checkpoint_stages"}  # these always follow the options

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
    names = [field.name for field in dataclasses.fields(ActionMaeConfig) if hasattr(options, field.name)]
    asked: dict[str, Any] = {name: getattr(options, name) for name in names}
    asked["modalities"] = in_order(asked["modalities"])
    given = {name for name in options.given & set(names) if asked[name] not in (None, ())}
    path = Path(options.weights or "").expanduser()
    if options.weights is None:
        assert found is not None
        modalities = asked["modalities"] or modalities_of(found.clips)
        decided: dict[str, Any] = {"modalities": modalities, "framing": asked["framing"] or found.framing}
        joints = usual_joints(found.clips) if "skeleton" in modalities else None
        model = ActionMae(ActionMaeConfig(found.classes, **asked | decided, num_joints=joints))
    elif is_foreign_file(path):
        # Their crops are measured for the size of the input, whatever that is.
        settings = {"crop_size": asked["image_size"]} | {name: asked[name] for name in given & _FREE | _SWITCHES}
        model = from_authors(read_tensors(path, "model"), path, found, **settings)
    else:
        free = {name: asked[name] for name in given & _FREE | _SWITCHES}
        model = ActionMae.from_pretrained(options.weights, **free)
    for name in names:
        value = getattr(model.config, name)
        if name == "modalities" and options.mode != "train":  # outside training, any subset will do
            wanted = asked[name] or (modalities_of(found.clips) if found else value)
            value = tuple(modality for modality in value if modality in wanted) or value
        if name in given and value != asked[name]:
            raise UserError(f"{options.weights} has {name} {value}, but the options ask for {asked[name]}")
        setattr(options, name, list(value) if name == "modalities" else value)
    if options.mode == "train" and found and (new := [c for c in found.classes if c not in model.config.classes]):
        raise UserError(f"{options.weights} has no class `{new[0]}`; to learn other classes, use it as --warm_start")
    return model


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
    tensors: Mapping[str, Tensor], source: str | Path, found: Collection | None = None, **settings: Any
) -> ActionMae:
    """The tensors tell the architecture. Class names and framing come from the data, or from the class count."""
    ours = convert(tensors)
    bias = ours.get("fusion.bias", ours.get("fusion.head.bias"))
    if bias is None or not _modalities(ours):
        raise UserError(f"{source}: not an ActionMAE checkpoint in the authors' layout (it has no `fusion_module.fc`)")
    count = bias.shape[-1]
    benchmarks = {
        10: (tuple(catalog.NW_UCLA.values()), "nw_ucla"),
        30: (catalog.UWA3D, "uwa3d"),
        60: (catalog.NTU[:60], "ntu"),
        120: (catalog.NTU, "ntu"),
    }
    classes, framing = benchmarks.get(count, (tuple(f"class {number + 1}" for number in range(count)), "ntu"))
    if found and len(found.classes) == count and set(found.classes) != set(classes):
        classes = found.classes
    linear = "concat" if "fusion_module.fc.bias" in tensors else "sum"
    layout: dict[str, Any] = {
        "modalities": _modalities(ours),
        "model": "actionmae" if any(name.startswith("autoencoder.") for name in ours) else "baseline",
        "wiring": "released",
        "fusion": "transformer" if "fusion.class_token" in ours else linear,
        "size": "small" if any(".stages.1.2." in name for name in ours) else "tiny",
        "memory_tokens": ours["autoencoder.memory"].shape[1] if "autoencoder.memory" in ours else 0,
        "framing": framing,
    }
    model = ActionMae(ActionMaeConfig(classes, **layout | settings))
    _load(model, ours, source)
    return model.eval()


def start_encoders(model: ActionMae, warm_start: Sequence[str], backbone: str | None, pretrained: bool) -> list[str]:
    """Fill frame encoders from other models, and the remaining ResNets from ImageNet. Return the modalities filled."""
    started: dict[str, str] = {}
    for source in warm_start:
        tensors = read_tensors(fetch_file(source), "model")
        tensors = tensors if _modalities(tensors) else convert(tensors)
        shared = [modality for modality in _modalities(tensors) if modality in model.encoders]
        if not shared:
            raise UserError(f"--warm_start {source}: holds no encoder for any of {', '.join(model.encoders)}")
        for modality in shared:
            if modality in started:
                raise UserError(f"--warm_start: {started[modality]} and {source} both hold a {modality} encoder")
            prefix, started[modality] = f"encoders.{modality}.frames.", source
            part = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
            _load(model.get_submodule(prefix[:-1]), part, f"the {modality} encoder of {source}")
    pictures = [modality for modality in model.encoders if modality not in (*started, "skeleton")]
    if pictures and pretrained and (backbone or model.config.size != "micro"):
        source = backbone or f"timm/{RESNETS[model.config.size][0]}.a1_in1k"
        try:
            tensors = rename(read_tensors(fetch_file(source), "state_dict", "model"), _RESNET_NAMES)
        except UserError as error:
            raise UserError(f"{error}. Give --backbone FILE, or --pretrained_backbone false") from None
        for modality in pictures:
            _load(model.get_submodule(f"encoders.{modality}.frames"), tensors, source)
            started[modality] = source
    log.info("frame encoders: " + ", ".join(f"{m} from {started.get(m, 'random weights')}" for m in model.encoders))
    return list(started)


def _modalities(tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    return in_order(match[1] for name in tensors if (match := re.match(r"encoders\.(\w+)\.class_token", name)))


def _load(module: nn.Module, tensors: Mapping[str, Tensor], source: str | Path) -> None:
    counters = {name: t for name, t in module.state_dict().items() if name.endswith("num_batches_tracked")}
    load_strictly(module, counters | dict(tensors), source)
