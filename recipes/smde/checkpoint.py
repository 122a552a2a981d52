"""Where first weights come from: an export, the toolbox's or Niantic's checkpoint, or an ImageNet network."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from common import files
from common.errors import UserError
from common.nn.resnet import ARCHITECTURES
from common.options import RunOptions
from common.weights import (
    describe_source,
    fetch_file,
    fetch_folder,
    is_foreign_file,
    load_strictly,
    read_tensors,
)

from .camera import Camera
from .loss import Perceptual
from .methods import find_method, method_names, method_of
from .model import DepthModel

log = logging.getLogger(__name__)

_SWIN = "https://github.com/SwinTransformer/storage/releases/download/v1.0.0"
IMAGENET = {
    **{name: f"timm/{name}.tv_in1k" for name in ARCHITECTURES if name != "tiny"},
    "swin_t": f"{_SWIN}/swin_tiny_patch4_window7_224.pth",
    "swin_s": f"{_SWIN}/swin_small_patch4_window7_224.pth",
    "vgg19": "https://download.pytorch.org/models/vgg19-dcbb9e9d.pth",
}
_FREE = frozenset(
    {"height", "width", "freeze_norm", "drop_path", "camera"}
)  # no weight depends on these


def build_model(options: RunOptions, camera: Camera | None = None) -> DepthModel:
    """Return the model that the options describe, and write back to them what it decides. Training gives `camera`."""
    flags = options.as_dict()
    more = _read_settings(find_method(flags["method"]), flags) | {"camera": camera}
    values = flags | more
    given = {
        name: value
        for name, value in values.items()
        if name in {*options.given, *more} and value is not None
    }
    source = options.resume_from or options.weights
    model = (
        open_model(source, **given)
        if source
        else _from_backbone(find_method(flags["method"]), values)
    )

    for name, found in ({"method": model.model_type} | dataclasses.asdict(model.config)).items():
        if name in values and name != "camera":
            if given.get(name, found) != found:
                raise UserError(
                    f"{source} has {name} {found}, but the options ask for {given[name]}"
                )
            if name in flags:
                setattr(options, name, found)
    return model


def open_model(source: str | Path, **settings: Any) -> DepthModel:
    """Open any method's export or authors' checkpoint, in eval mode. `settings` give what the files do not fix."""
    path = Path(source).expanduser()
    if path.name == "encoder.pth" or (path / "encoder.pth").is_file():
        tensors, stored = _read_niantic(path if path.is_dir() else path.parent)
        model = from_authors(tensors, path, **stored | settings)
        model.provenance.facts["weights"] = (
            f"{path.name}, in Niantic's layout (Niantic's own are non-commercial)"
        )
        return model
    if is_foreign_file(path):
        model = from_authors(read_tensors(path, "model_params"), path, **settings)
        model.provenance.facts["weights"] = describe_source(path)
        if not {"height", "width", "camera"} <= settings.keys():
            size, camera = f"{model.config.height}x{model.config.width}", "camera" in settings
            log.warning(
                f"{path.name} stores no size or camera: taking {size}"
                + ("" if camera else " and KITTI's")
            )
        return model
    folder = fetch_folder(str(source))
    kind, free = (
        method_of(folder),
        {name: value for name, value in settings.items() if name in _FREE},
    )
    return kind.from_pretrained(folder, **_entries(kind, free))


def from_authors(tensors: Mapping[str, Tensor], source: str | Path, **settings: Any) -> DepthModel:
    for kind in map(find_method, method_names()):
        if converted := kind.from_authors(tensors, source):
            ours, facts = converted
            camera = {"camera": settings["camera"]} if "camera" in settings else {}
            model = kind(kind.config_class(**_entries(kind, settings) | facts | camera))
            counters = {
                name: t
                for name, t in model.state_dict().items()
                if name.endswith("num_batches_tracked")
            }
            load_strictly(model, counters | ours, source)
            return model.eval()
    raise UserError(
        f"{source}: not a checkpoint of {', '.join(method_names())} in the toolbox's or Niantic's layout"
    )


def load_perceptual(
    source: str, weights: Mapping[str, float], device: torch.device
) -> Perceptual | None:
    """Return VGG-19 if a loss term needs it. Nothing ever stands in for a file that is missing."""
    if not any(weights.get(name) for name in Perceptual.TERMS):
        return None
    network, tensors = Perceptual(), _read_imagenet("--vgg", source)
    load_strictly(
        network, {name: tensors[name] for name in network.state_dict() if name in tensors}, source
    )
    return network.to(device)


def keep_perceptual(network: Perceptual, path: Path) -> None:
    """Write the layers in use to a file that `load_perceptual` takes."""
    with files.atomic(path) as draft:
        save_file(
            {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()},
            draft,
        )


def describe_imagenet(source: str) -> str:
    """Return the name and licence of --backbone or --vgg."""
    return describe_source(IMAGENET.get(source, source))


def _read_settings(kind: type[DepthModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `name=value` entries of --method_settings, each converted to the type of its default."""
    fields = dataclasses.fields(kind.config_class)
    defaults: dict[str, Any]
    defaults = {
        field.name: field.default for field in fields if field.name not in {*flags, "architecture"}
    }
    settings = {}
    for entry in flags["method_settings"]:
        name, _, text = (part.strip() for part in entry.partition("="))
        if name not in defaults:
            raise UserError(
                f"--method_settings {entry}: {kind.model_type} has {', '.join(defaults) or 'none'}"
            )
        wanted = type(defaults[name])
        try:
            settings[name] = (
                {"true": True, "false": False}[text.lower()] if wanted is bool else wanted(text)
            )
        except (KeyError, ValueError):
            raise UserError(
                f"--method_settings {entry}: {name} takes a value such as {defaults[name]}"
            ) from None
    return settings


def _entries(kind: type[DepthModel], values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f.name: values[f.name]
        for f in dataclasses.fields(kind.config_class)
        if values.get(f.name) is not None
    }


def _from_backbone(kind: type[DepthModel], values: Mapping[str, Any]) -> DepthModel:
    backbone, settings = values["backbone"] or kind.default_backbone, _entries(kind, values)
    if backbone == "tiny" or not values["pretrained_backbone"]:
        config = kind.config_class(backbone, **settings)
        log.info(f"backbone: {backbone} with random weights")
        model = kind(config)
        model.provenance.facts["backbone"] = f"{backbone} with random weights"
        return model
    kind.config_class(**settings)  # a bad option should not wait for a download
    architecture, tensors = kind.read_backbone(_read_imagenet("--backbone", backbone), backbone)
    model = kind(kind.config_class(architecture, **settings))
    model.load_backbone(tensors, backbone)
    model.provenance.facts["backbone"] = describe_imagenet(backbone)
    log.info(f"backbone: {architecture} from {IMAGENET.get(backbone, backbone)}")
    return model


def _read_imagenet(flag: str, source: str) -> dict[str, Tensor]:
    try:
        return read_tensors(fetch_file(IMAGENET.get(source, source)), "model", "state_dict")
    except UserError as error:
        raise UserError(f"{flag} {error}. Give a local file, a Hub id or an address") from None


def _read_niantic(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the folder's tensors as `<file stem>/<name>`, and the settings that its encoder.pth holds."""
    path = folder / "encoder.pth"
    try:
        content = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # a file cut short fails in many ways
        raise UserError(
            f"{path}: not a checkpoint of plain tensors and numbers ({type(error).__name__})"
        ) from None
    tensors = {
        f"encoder/{name}": value for name, value in content.items() if isinstance(value, Tensor)
    }
    has_pose = (folder / "pose.pth").is_file() or (folder / "pose_encoder.pth").is_file()
    for stem in ("depth", "pose_encoder", "pose") if has_pose else ("depth",):
        tensors |= {
            f"{stem}/{name}": tensor
            for name, tensor in read_tensors(folder / f"{stem}.pth").items()
        }
    if not has_pose and not content.get("use_stereo", True):  # or its depth would pass for metres
        raise UserError(
            f"{folder}: a model trained on video needs its pose_encoder.pth and pose.pth too"
        )
    stored = {name: int(content[name]) for name in ("height", "width") if name in content}
    return tensors, stored | {"supervision": "mono+stereo" if content.get("use_stereo") else "mono"}
