"""Where first weights come from: an export, the authors' checkpoint, or an ImageNet network."""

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
from .inference import DepthEstimator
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
# Entries of a config that no weight depends on.
_FREE = frozenset({"height", "width", "freeze_norm", "drop_path", "camera", "camera_height"})
# Entries that training from --weights may change, although they add or remove weights.
_CONTINUED = frozenset({"supervision", "learn_focal", "freeze_network"})


def build_model(options: RunOptions, camera: Camera | None = None) -> DepthEstimator:
    """Return the model that the options describe, and write back to them what it decides.

    Training gives the data's `camera`.
    """
    flags = options.as_dict()
    kind = find_method(flags["method"])
    extra = _read_settings(kind, flags)
    values = flags | extra | {"camera": camera}  # the option of that name is only a file

    source = options.resume_from or options.weights
    if source:
        asked = {*options.given, *extra, "camera"}
        given = {name: values[name] for name in asked if values.get(name) is not None}
        model = open_model(source, **given)
        if options.mode == "train" and isinstance(model, DepthModel):
            changes = {name: given[name] for name in _CONTINUED & given.keys()}
            model = _continued(model, _entries(type(model), changes))
    else:
        model = _from_backbone(kind, values)

    decided = {"method": model.model_type} | dataclasses.asdict(model.config)
    del decided["camera"]
    options.adopt({name: value for name, value in decided.items() if name in flags}, source)
    for name, value in extra.items():
        if decided.get(name, value) != value:
            raise UserError(f"{source} has {name} {decided[name]}, but the options ask for {value}")
    return model


def _continued(model: DepthModel, entries: dict[str, Any]) -> DepthModel:
    if all(getattr(model.config, name) == value for name, value in entries.items()):
        return model
    if entries.get("supervision", "mono") != "mono":
        entries.setdefault("learn_focal", False)
    return model.continued(**entries)


def build_trainable(options: RunOptions, camera: Camera | None) -> DepthModel:
    model = build_model(options, camera)
    if not isinstance(model, DepthModel):
        raise _only_predicts(type(model))
    return model


def _only_predicts(kind: type[DepthEstimator]) -> UserError:
    return UserError(f"{kind.model_type} cannot be trained; use --mode eval or --mode predict")


def open_model(source: str | Path, **settings: Any) -> DepthEstimator:
    """Open any method's export or authors' checkpoint, in eval mode.

    `settings` give what the files do not fix.
    """
    path = Path(source).expanduser()
    if path.name == "encoder.pth" or (path / "encoder.pth").is_file():
        return _open_niantic(path, settings)
    if is_foreign_file(path):
        return _open_toolbox(path, settings)

    folder = fetch_folder(str(source))
    kind = method_of(folder)
    free = {name: value for name, value in settings.items() if name in _FREE}
    return kind.from_pretrained(folder, **_entries(kind, free))


def _open_niantic(path: Path, settings: dict[str, Any]) -> DepthEstimator:
    tensors, stored = _read_niantic(path if path.is_dir() else path.parent)
    model = from_authors(tensors, path, **stored | settings)
    origin = f"{path.name}, in Niantic's layout (Niantic's own are non-commercial)"
    model.provenance.facts["weights"] = origin
    return model


def _open_toolbox(path: Path, settings: dict[str, Any]) -> DepthEstimator:
    model = from_authors(read_tensors(path, "model_params"), path, **settings)
    model.provenance.facts["weights"] = describe_source(path)
    if not {"height", "width", "camera"} <= settings.keys():
        assumed = f"{model.config.height}x{model.config.width}"
        if "camera" not in settings:
            assumed += " and KITTI's"
        log.warning(f"{path.name} stores no size or camera: taking {assumed}")
    return model


def from_authors(
    tensors: Mapping[str, Tensor], source: str | Path, **settings: Any
) -> DepthEstimator:
    """Return the model of the first method that recognises the tensors."""
    for kind in map(find_method, method_names()):
        converted = kind.from_authors(tensors, source)
        if converted is None:
            continue

        ours, implied = converted
        entries = _entries(kind, settings) | implied
        if "camera" in settings:  # the data's camera outranks the authors'
            entries["camera"] = settings["camera"]
        model = kind(kind.config_class(**entries))

        state = model.state_dict()
        counters = {name: state[name] for name in state if name.endswith("num_batches_tracked")}
        load_strictly(model, counters | ours, source)  # older files have no counters
        return model.eval()

    raise UserError(f"{source}: not a checkpoint in the toolbox's or Niantic's layout")


def load_perceptual(
    source: str, weights: Mapping[str, float], device: torch.device
) -> Perceptual | None:
    """Return VGG-19 if a loss term needs it. Nothing ever stands in for a file that is missing."""
    if not any(weights.get(name) for name in Perceptual.TERMS):
        return None

    network = Perceptual()
    tensors = _read_imagenet("--vgg", source)
    used = {name: tensors[name] for name in network.state_dict() if name in tensors}
    load_strictly(network, used, source)
    return network.to(device)


def keep_perceptual(network: Perceptual, path: Path) -> None:
    """Write the layers in use to a file that `load_perceptual` takes."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    with files.atomic(path) as draft:
        save_file(tensors, draft)


def describe_imagenet(source: str) -> str:
    """Return the name and licence of --backbone or --vgg."""
    return describe_source(IMAGENET.get(source, source))


def _read_settings(kind: type[DepthEstimator], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `name=value` entries of --method_settings, each in the type of its default."""
    defaults: dict[str, Any] = {
        field.name: field.default
        for field in dataclasses.fields(kind.config_class)
        if field.name not in flags and field.name not in ("architecture", "network")
    }

    settings = {}
    for entry in flags["method_settings"]:
        name, _, text = (part.strip() for part in entry.partition("="))
        if name not in defaults:
            known = ", ".join(defaults) or "none"
            raise UserError(f"--method_settings {entry}: {kind.model_type} has {known}")
        try:
            settings[name] = _convert(text, type(defaults[name]))
        except (KeyError, ValueError):
            raise UserError(
                f"--method_settings {entry}: {name} takes a value such as {defaults[name]}"
            ) from None
    return settings


def _convert(text: str, wanted: type[Any]) -> Any:
    if wanted is bool:
        return {"true": True, "false": False}[text.lower()]
    return wanted(text)


def _entries(kind: type[DepthEstimator], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `values` that are set, and are entries of the method's config."""
    names = [field.name for field in dataclasses.fields(kind.config_class)]
    return {name: values[name] for name in names if values.get(name) is not None}


def _from_backbone(kind: type[DepthEstimator], values: Mapping[str, Any]) -> DepthModel:
    if not issubclass(kind, DepthModel):
        raise _only_predicts(kind)
    backbone = values["backbone"] or kind.default_backbone
    settings = _entries(kind, values)

    model = kind.from_library(backbone, values["pretrained_backbone"], settings)
    if model is not None:
        return model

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
        raise UserError(f"{flag} {error}. Give a local file, a Hub id or a URL") from None


def _read_niantic(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the folder's tensors as `<file stem>/<name>`, and the settings in its encoder.pth."""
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
    stems = ["depth", "pose_encoder", "pose"] if has_pose else ["depth"]
    for stem in stems:
        for name, tensor in read_tensors(folder / f"{stem}.pth").items():
            tensors[f"{stem}/{name}"] = tensor
    if not has_pose and not content.get("use_stereo", True):  # or its depth would pass for metres
        raise UserError(
            f"{folder}: a model trained on video needs its pose_encoder.pth and pose.pth too"
        )

    stored = {name: int(content[name]) for name in ("height", "width") if name in content}
    return tensors, stored | {"supervision": "mono+stereo" if content.get("use_stereo") else "mono"}
