"""Where a model's first weights come from: an export, the authors' checkpoint, or a pretrained backbone."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.errors import UserError
from common.nn.attention import split_stacked_projections
from common.nn.resnet import ARCHITECTURES, architecture_of, convert_resnet
from common.options import RunOptions
from common.weights import (
    describe_source,
    fetch_file,
    is_foreign_file,
    load_strictly,
    read_tensors,
    rename,
)

from .model import Loca, LocaConfig

log = logging.getLogger(__name__)

SWAV = "https://dl.fbaipublicfiles.com/deepcluster/swav_800ep_pretrain.pth.tar"

_AUTHORS_NAMES: dict[str, str | None] = {
    r"^input_proj\.": "projection.",
    r"^encoder\.norm\.": "encoder_norm.",
    r"^encoder\.layers\.(\d+)\.norm1": r"encoder.\1.attention_norm",
    r"^encoder\.layers\.(\d+)\.self_attn": r"encoder.\1.attention",
    r"^encoder\.layers\.(\d+)\.norm2": r"encoder.\1.feed_forward_norm",
    r"^encoder\.layers\.": "encoder.",
    r"^ope\.shape_or_objectness$": "objectness",
    r"^ope\.shape_or_objectness\.": "shape.",
    r"^ope\.iterative_adaptation\.norm\.": "prototype_norm.",
    r"^ope\.iterative_adaptation\.layers\.": "adaptation.",
    r"\.norm1\.": ".appearance_norm.",
    r"\.self_attn\.": ".appearance_attention.",
    r"\.norm2\.": ".image_norm.",
    r"\.enc_dec_attn\.": ".image_attention.",
    r"\.norm3\.": ".feed_forward_norm.",
    r"\.mlp\.linear1\.": ".feed_forward.0.",
    r"\.mlp\.linear2\.": ".feed_forward.3.",
    r"^regression_head\.": "head.",
    r"\.regressor\.(\d)\.layer\.0\.": r".stages.\1.",
    r"\.regressor\.\d\.": ".output.",
}


def build_model(options: RunOptions, backbone: str, pretrained_backbone: bool) -> Loca:
    """Return the model that the options describe, and write back to them what `--weights` decides."""
    asked = {
        f.name: getattr(options, f.name)
        for f in dataclasses.fields(LocaConfig)
        if f.name != "architecture"
    }
    source = options.resume_from or options.weights
    if source is None:
        return _from_backbone(backbone, pretrained_backbone, asked)
    path = Path(source).expanduser()
    if is_foreign_file(path):
        model = from_authors(read_tensors(path, "model"), path, **asked)
    else:
        # No weight depends on these, so they may differ from those that the model was trained with.
        free = {
            name: asked[name] for name in {"image_size", "dropout", "num_exemplars"} & options.given
        }
        model = Loca.from_pretrained(source, **free)
    for name, value in asked.items():
        found = getattr(model.config, name)
        if found != value and name in options.given:
            raise UserError(f"{source} has {name} {found}, but the options ask for {value}")
        setattr(options, name, found)
    return model


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the authors' tensors under our names."""
    prefix = "backbone.backbone."
    trunk = convert_resnet(
        {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    )
    rest = rename(
        {name: t for name, t in tensors.items() if not name.startswith(prefix)}, _AUTHORS_NAMES
    )
    return {
        f"backbone.{name}": tensor for name, tensor in trunk.items()
    } | split_stacked_projections(rest)


def from_authors(tensors: Mapping[str, Tensor], source: str | Path, **settings: Any) -> Loca:
    """Their files store no configuration. The tensors tell the backbone and zero-shot; `settings` give the rest.

    Depths are not read off the tensors, because a file that has lost its last layers would then pass.
    """
    ours = convert(tensors)
    if "projection.bias" not in ours:
        raise UserError(
            f"{source}: not a LOCA checkpoint in the authors' layout (it has no `input_proj.bias`)"
        )

    trunk = {name.removeprefix("backbone."): tensor for name, tensor in ours.items()}
    sizes: dict[str, Any] = {
        "architecture": architecture_of(trunk, source),
        "zero_shot": "objectness" in ours,
    }
    if "objectness" in ours:
        sizes |= {"num_exemplars": len(ours["objectness"])}
    model = Loca(LocaConfig(**settings | sizes))
    load_strictly(model, ours, source)
    return model.eval()


def _from_backbone(backbone: str, pretrained: bool, settings: dict[str, Any]) -> Loca:
    if backbone == "tiny" or not pretrained:
        named = re.search(r"resnet\d+", "resnet50" if backbone == "swav" else backbone)
        architecture = named[0] if named else backbone
        log.info(f"backbone: {architecture} with random weights")
        return Loca(LocaConfig(architecture, **settings))
    LocaConfig(**settings)  # a bad option should not wait for a download
    source = (
        f"timm/{backbone}.tv_in1k"
        if backbone in ARCHITECTURES
        else SWAV
        if backbone == "swav"
        else backbone
    )
    try:
        stored = read_tensors(fetch_file(source), "state_dict", "model")
        tensors = convert_resnet(stored)
    except UserError as error:
        raise UserError(
            f"--backbone {error}. Give a local file, or a Hub id such as timm/resnet50.a1_in1k"
        ) from None
    model = Loca(LocaConfig(architecture_of(tensors, source), **settings))
    load_strictly(model.backbone, tensors, source)
    described = describe_source(source)
    if (
        "prototypes.weight" in stored and "swav" not in described.lower()
    ):  # SwAV's file under another name
        described = f"{Path(source).name}, which is {describe_source('SwAV')}"
    model.provenance.facts["backbone"] = described
    log.info(f"backbone: {model.config.architecture} from {described}")
    return model
