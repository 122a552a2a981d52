"""LOCA's first weights: an export, the authors' checkpoint, or a pretrained backbone."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.backbones import find_backbone
from common.errors import UserError
from common.nn.attention import split_stacked_projections
from common.nn.resnet import architecture_of, convert_resnet
from common.options import RunOptions
from common.weights import describe_source, is_foreign_file, load_strictly, read_tensors, rename

from .model import AnyBackboneConfig, Loca, LocaConfig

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
    """Return the model that the options describe, and write back what `--weights` decides."""
    names = [field.name for field in dataclasses.fields(LocaConfig) if field.name != "architecture"]
    asked = {name: getattr(options, name) for name in names}
    source = options.resume_from or options.weights
    if source is None:
        return _from_backbone(backbone, pretrained_backbone, asked)

    path = Path(source).expanduser()
    if is_foreign_file(path):
        model = from_authors(read_tensors(path, "model"), path, **asked)
    else:
        # No weight depends on these, so they may differ from those of the training run.
        free = {"image_size", "dropout", "num_exemplars"} & options.given
        model = Loca.from_pretrained(source, **{name: asked[name] for name in free})
    options.adopt({name: getattr(model.config, name) for name in names}, source)
    return model


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the authors' tensors under our names."""
    prefix = "backbone.backbone."
    trunk, rest = {}, {}
    for name, tensor in tensors.items():
        if name.startswith(prefix):
            trunk[name.removeprefix(prefix)] = tensor
        else:
            rest[name] = tensor

    ours = {f"backbone.{name}": tensor for name, tensor in convert_resnet(trunk).items()}
    return ours | split_stacked_projections(rename(rest, _AUTHORS_NAMES))


def from_authors(tensors: Mapping[str, Tensor], source: str | Path, **settings: Any) -> Loca:
    """Their files store no config: the tensors tell backbone and zero-shot, `settings` the rest.

    Depths are not read off the tensors, or a file that has lost its last layers would pass.
    """
    ours = convert(tensors)
    if "projection.bias" not in ours:
        raise UserError(
            f"{source}: not a LOCA checkpoint in the authors' layout (it has no `input_proj.bias`)"
        )

    trunk = {name.removeprefix("backbone."): tensor for name, tensor in ours.items()}
    settings["architecture"] = architecture_of(trunk, source)
    settings["zero_shot"] = "objectness" in ours
    if settings["zero_shot"]:
        settings["num_exemplars"] = len(ours["objectness"])

    model = Loca(LocaConfig(**settings))
    load_strictly(model, ours, source)
    model.provenance.facts["weights"] = (
        f"{describe_source(source)}. LOCA's authors train on {describe_source('SwAV')}"
    )
    return model.eval()


def _from_backbone(backbone: str, pretrained: bool, settings: dict[str, Any]) -> Loca:
    LocaConfig(**settings)  # a bad option should not wait for a download
    found = find_backbone(backbone, pretrained)
    architecture = found.description["architecture"]
    if found.description["library"] == "resnet":
        model = Loca(LocaConfig(architecture, **settings))
        found.fill(model.backbone)
    else:
        model = Loca(AnyBackboneConfig(architecture, **settings, backbone=found.description))
        found.fill(model.backbone.get_submodule("network"))
    if found.origin:
        model.provenance.facts["backbone"] = found.origin
    return model
