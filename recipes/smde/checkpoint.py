"""Where first weights come from: an export, the authors' checkpoint, or an ImageNet network."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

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
from .loss import Perceptual, ResNetPerceptual
from .methods import find_method, method_names, method_of
from .methods.monodepth2 import NO_POSE, Monodepth2
from .model import DepthModel
from .resnet import trunk_of

log = logging.getLogger(__name__)

_SWIN = "https://github.com/SwinTransformer/storage/releases/download/v1.0.0"
IMAGENET = {
    **{name: f"timm/{name}.tv_in1k" for name in ARCHITECTURES if name != "tiny"},
    "swin_t": f"{_SWIN}/swin_tiny_patch4_window7_224.pth",
    "swin_s": f"{_SWIN}/swin_small_patch4_window7_224.pth",
    "hrnet_w18": "timm/hrnet_w18.ms_in1k",
    "vgg19": "https://download.pytorch.org/models/vgg19-dcbb9e9d.pth",
}
# Entries of a config that no weight depends on.
_FREE = frozenset({"height", "width", "freeze_norm", "drop_path", "camera", "camera_height"})
# Entries that training from --weights may change, although they add or remove weights.
_CONTINUED = frozenset({"supervision", "learn_focal", "freeze_network", "stage"})
# Entries that follow from a backbone or a checkpoint, and that no user sets.
_DERIVED = frozenset({"architecture", "network", "pose_architecture"})


def build_model(options: RunOptions, camera: Camera | None = None) -> DepthEstimator:
    """Return the model that the options describe, and write back to them what it decides.

    Training gives the data's `camera`.
    """
    flags = options.as_dict()
    kind = find_method(flags["method"])
    source = options.resume_from or options.weights
    extra = _read_settings(kind, flags)
    values = flags | extra | {"camera": camera}  # the option of that name is only a file

    if source:
        asked = {*options.given, *extra, "camera"}
        given = {name: values[name] for name in asked if values.get(name) is not None}
        model = open_model(source, **given)
        if options.mode == "train" and isinstance(model, DepthModel):
            model = _for_training(model, given, values)
        elif "supervision" not in given:
            _warn_if_unidentified(model, source)
    else:
        # The options' defaults are Monodepth2's, and yield to another method's own.
        defaults = {field.name: field.default for field in dataclasses.fields(options)}
        chosen = {
            name: value
            for name, value in values.items()
            if name in options.given or name in extra or value != defaults.get(name)
        }
        model = _from_backbone(kind, values, _entries(kind, chosen))

    decided = {"method": model.model_type} | dataclasses.asdict(model.config)
    del decided["camera"]
    options.adopt({name: value for name, value in decided.items() if name in flags}, source)
    for name, value in extra.items():
        if decided.get(name, value) != value:
            raise UserError(f"{source} has {name} {decided[name]}, but the options ask for {value}")
    return model


def _warn_if_unidentified(model: DepthEstimator, source: str) -> None:
    if type(model) is Monodepth2 and not model.has_motion and model.unit != "metres":
        log.warning(
            f"{Path(source).name} does not say that it has learned metres, so its depth is taken "
            "as relative. Give --supervision stereo for a stereo Monodepth2, "
            "or --method depth_hints, edge_of_depth or p2net"
        )


def _for_training(
    model: DepthModel, given: Mapping[str, Any], values: Mapping[str, Any]
) -> DepthModel:
    """Return opened weights with the parts that this run adds or removes."""
    require_trainable(type(model))
    entries = _entries(type(model), {name: given[name] for name in _CONTINUED & given.keys()})
    if getattr(model.config, "pose_architecture", None) == NO_POSE:
        entries["pose_architecture"] = None
        if type(model) is Monodepth2:  # pairs need no pose network, and will teach it metres
            entries.setdefault("supervision", "stereo")

    if all(getattr(model.config, name) == value for name, value in entries.items()):
        return model
    if entries.get("supervision", "mono") != "mono":
        entries.setdefault("learn_focal", False)
    model = model.continued(**entries)
    _start_pose_network(model, values)
    return model


def build_trainable(options: RunOptions, camera: Camera | None) -> DepthModel:
    model = build_model(options, camera)
    require_trainable(type(model))
    return cast(DepthModel, model)


def require_trainable(kind: type[DepthEstimator]) -> type[DepthModel]:
    advice = "use --mode eval or --mode predict"
    if not issubclass(kind, DepthModel):
        raise UserError(f"{kind.model_type} cannot be trained; {advice}")
    if kind.instead_of_training:
        raise UserError(
            f"{kind.model_type} cannot be trained by its authors' method, which the toolbox lacks "
            f"too; {advice} with their --weights, or {kind.instead_of_training}"
        )
    return kind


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
    free = {name: settings[name] for name in settings.keys() & (_FREE | kind.config_class.FREE)}
    return kind.from_pretrained(folder, **_entries(kind, free))


def _open_niantic(path: Path, settings: dict[str, Any]) -> DepthEstimator:
    tensors, stored = _read_niantic(path if path.is_dir() else path.parent)
    if settings.get("method", "monodepth2") != "monodepth2":  # the method knows its supervision
        stored.pop("supervision", None)
    if "pose/net.0.weight" not in tensors and "supervision" in stored:  # it outranks the options
        settings = settings | {"supervision": stored["supervision"]}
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
    """Return the model of the method that recognises the tensors.

    Of several with one layout, that is the `method` of `settings`, or else the others' base.
    """

    def rank(kind: type[DepthEstimator]) -> tuple[bool, int]:
        return kind.model_type != settings.get("method"), len(kind.__mro__)

    for kind in sorted(map(find_method, method_names()), key=rank):
        converted = kind.from_authors(tensors, source)
        if converted is None:
            continue

        ours, implied = converted
        entries = _entries(kind, settings) | implied
        if "camera" in settings:  # the data's camera outranks the authors'
            entries["camera"] = settings["camera"]
        model = kind(kind.config_class(**entries))
        model.load_authors(ours, source)
        return model.eval()

    raise UserError(f"{source}: not a checkpoint in the toolbox's or Niantic's layout")


def load_perceptual(
    source: str, weights: Mapping[str, float], device: torch.device, option: str = "vgg"
) -> nn.Module | None:
    """Return the network of an `option` if a loss term needs it. Nothing stands in for its file."""
    if not any(weights.get(name) for name in Perceptual.TERMS):
        return None

    tensors = _read_imagenet(f"--{option}", source)
    if option != "vgg":
        resnet = ResNetPerceptual()
        resnet.load_trunk(trunk_of(tensors), source)
        return resnet.to(device)

    network = Perceptual()
    used = {name: tensors[name] for name in network.state_dict() if name in tensors}
    load_strictly(network, used, source)
    return network.to(device)


def keep_perceptual(network: nn.Module, path: Path) -> None:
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
        if field.name not in flags and field.name not in _DERIVED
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


def _from_backbone(
    method: type[DepthEstimator], values: Mapping[str, Any], settings: Mapping[str, Any]
) -> DepthModel:
    kind = require_trainable(method)
    backbone = values["backbone"] or kind.default_backbone

    model = kind.from_library(backbone, values["pretrained_backbone"], settings)
    if model is not None:
        return model

    if backbone == "tiny" or not values["pretrained_backbone"] or not kind.starts_from_imagenet:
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
    _start_pose_network(model, values)
    return model


def _start_pose_network(model: DepthModel, values: Mapping[str, Any]) -> None:
    """Load --pose_backbone, unless the depth encoder's weights have served the pose network too."""
    if not model.awaits_pose_backbone:
        return
    source = values.get("pose_backbone", "resnet18")
    model.load_pose_backbone(_read_imagenet("--pose_backbone", source), source)
    model.provenance.facts["pose backbone"] = describe_imagenet(source)
    log.info(f"pose backbone: {IMAGENET.get(source, source)}")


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

    stored = {name: int(content[name]) for name in ("height", "width") if name in content}
    if content.get("use_stereo"):
        return tensors, stored | {"supervision": "mono+stereo" if has_pose else "stereo"}
    return tensors, stored | ({"supervision": "mono"} if "use_stereo" in content else {})
