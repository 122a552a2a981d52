"""`--backbone`: a ResNet, or any vision model of timm or transformers, as a list of feature maps.

A backbone is described by a dictionary of plain values. An export stores it, and so needs no
download.
"""

from __future__ import annotations

import inspect
import json
import logging
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from common import colour, files
from common.errors import UserError, first_line
from common.hub_models import opening
from common.images import IMAGENET_MEAN, IMAGENET_STD
from common.nn.resnet import ARCHITECTURES, FrozenNormResNet, architecture_of, convert_resnet
from common.weights import (
    describe_source,
    download,
    fetch_file,
    load_strictly,
    looks_like_hub_id,
    read_tensors,
)

log = logging.getLogger(__name__)

SWAV = "https://dl.fbaipublicfiles.com/deepcluster/swav_800ep_pretrain.pth.tar"
# What makes timm's transformers take any image size. Which of them a model knows must be tried.
_ANY_SIZE: list[dict[str, Any]] = [{"dynamic_img_size": True}, {"strict_img_size": False}, {}]


def as_input(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Return bytes [H, W, 3] as a normalised batch [1, 3, H, W]."""
    image = torch.from_numpy(pixels).to(device).permute(2, 0, 1)
    return colour.normalise(image / 255)[None]


class Backbone(nn.Module):
    """Its maps have `channels` and `strides`, from 4 to `coarsest`. It is always in eval mode."""

    mean: Tensor
    std: Tensor

    def __init__(self, description: dict[str, Any], coarsest: int = 32) -> None:
        super().__init__()
        self.library = description["library"]
        self.network, self.patch = _build(description, coarsest)
        for name, usual in {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}.items():
            # Inputs come normalised by ImageNet's statistics.
            values = torch.tensor(description.get(name, usual))
            if name == "mean":
                values = values - torch.tensor(IMAGENET_MEAN)
            self.register_buffer(name, (values / torch.tensor(IMAGENET_STD))[:, None, None])
        self.eval()

        with torch.no_grad():
            maps = self._all_maps(torch.zeros(1, 3, 64, 96))
        strides = [2 ** round(math.log2(64 / level.shape[2])) for level in maps]
        coarsest = max(coarsest, min(stride for stride in strides if stride >= 4))
        self._kept = [index for index, stride in enumerate(strides) if 4 <= stride <= coarsest]
        self.strides = [strides[index] for index in self._kept]
        self.channels = [maps[index].shape[1] for index in self._kept]

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # a few images cannot estimate batch statistics

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] -> a map [B, C, H / stride, W / stride] for each of `strides`."""
        maps = self._all_maps((images - self.mean) / self.std)
        levels = []
        for index, stride in zip(self._kept, self.strides, strict=True):
            size = tuple(math.ceil(side / stride) for side in images.shape[2:])
            level = maps[index]
            if level.shape[2:] != size:
                level = F.interpolate(level, size, mode="bilinear")
            levels.append(level)
        return levels

    def _all_maps(self, images: Tensor) -> list[Tensor]:
        grid = [math.ceil(side / 16) for side in images.shape[2:]]
        if self.patch:  # a vision transformer gets a patch for every 16 pixels
            size = [count * self.patch for count in grid]
            images = F.interpolate(images, size, mode="bilinear", antialias=self.patch < 16)
        if self.library == "transformers":
            return _hidden_maps(self.network, images, grid)

        maps = list(self.network(images))
        if getattr(self.network, "output_fmt", None) == "NHWC":
            return [level.permute(0, 3, 1, 2) for level in maps]
        return maps


def _build(description: dict[str, Any], coarsest: int) -> tuple[nn.Module, int | None]:
    """Return the network with random weights, and its patch size if it is a plain transformer."""
    if description["library"] == "resnet":
        resnet = FrozenNormResNet(description["architecture"])
        for stage, stride in {"layer3": 16, "layer4": 32}.items():
            if stride > coarsest:
                resnet.add_module(stage, _Skipped())
        return resnet, None

    if description["library"] == "timm":
        import timm  # it takes seconds

        if not timm.is_model(description["architecture"]):
            raise UserError(f"timm has no model named {description['architecture']}")
        network: Any = timm.create_model(
            description["architecture"],
            features_only=True,
            pretrained_cfg_overlay={"input_size": tuple(description["input_size"])},
            **_ANY_SIZE[description["any_size"]],
        )
        strides = network.feature_info.reduction()
        return network, strides[0] if len(set(strides)) == 1 else None

    config = transformers.AutoConfig.for_model(**description["config"])
    network = transformers.AutoModel.from_config(config, dtype=torch.float32)
    has_stages = hasattr(config, "depths") or hasattr(config, "hidden_sizes")
    return network, None if has_stages else getattr(config, "patch_size", None)


class _Skipped(nn.Module):
    """Stands in for a ResNet's stage that nothing reads. Its map is too coarse to be kept."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps[:, :1, :1, :1]


def _hidden_maps(network: Any, images: Tensor, grid: list[int]) -> list[Tensor]:
    """Return up to four of a transformers model's hidden states, as maps."""
    settings = {"output_hidden_states": True}
    if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        settings["interpolate_pos_encoding"] = True
    output = network(pixel_values=images, **settings)
    states = getattr(output, "reshaped_hidden_states", None) or output.hidden_states

    if states[0].ndim == 4:  # the last state of each resolution
        return list({state.shape[2]: state for state in states}.values())
    # Class and register tokens come before the patches.
    depths = sorted({math.ceil((len(states) - 1) * quarter / 4) for quarter in range(1, 5)})
    return [states[depth][:, -math.prod(grid) :].mT.unflatten(2, grid) for depth in depths]


@dataclass
class Found:
    """A backbone's description, with its weights and their origin unless they are random."""

    description: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    origin: str = ""

    def fill(self, network: nn.Module) -> None:
        """Load the weights into a `Backbone.network`, or into a whole ResNet."""
        if not self.tensors:
            log.info(f"backbone: {self.description['architecture']} with random weights")
            return
        skipped = tuple(
            f"{name}." for name, child in network.named_children() if isinstance(child, _Skipped)
        )
        tensors = {name: t for name, t in self.tensors.items() if not name.startswith(skipped)}
        load_strictly(network, tensors, self.origin)
        log.info(f"backbone: {self.description['architecture']} from {self.origin}")


def find_backbone(name: str, pretrained: bool) -> Found:
    """Return what `--backbone` names. Plain ResNets take our own, faster implementation."""
    resnet = re.search(r"\bresnet(18|34|50|101)\b", "resnet50" if name == "swav" else name)
    if name == "tiny" or (resnet and not pretrained):
        return Found({"library": "resnet", "architecture": resnet[0] if resnet else name})

    source = name
    if name == "swav":
        source = SWAV
    elif name in ARCHITECTURES:
        source = f"timm/{name}.tv_in1k"
    try:
        config = _config_of(source)
        if config is None or _is_plain_resnet(config):
            found = _find_resnet(source)
        elif "pretrained_cfg" in config:
            found = _find_timm(source, config)
        else:
            found = _find_transformers(source)
    except UserError as error:
        raise UserError(
            f"--backbone {error}. Give a ResNet's file, or the folder or Hub id of a timm or "
            "transformers vision model, such as facebook/dinov2-small"
        ) from None
    return found if pretrained else Found(found.description)


def _config_of(source: str) -> dict[str, Any] | None:
    """Return the config.json of a folder or Hub id. A file or URL has none."""
    path = Path(source).expanduser() / "config.json"
    if not path.parent.exists() and looks_like_hub_id(source):
        path = download(source, "config.json")
    if not path.is_file():
        return None
    config = files.read_json(path)
    return config if isinstance(config, dict) else None


def _is_plain_resnet(config: dict[str, Any]) -> bool:
    if config.get("model_type") == "resnet":
        return config.get("depths") in ([2, 2, 2, 2], [3, 4, 6, 3], [3, 4, 23, 3])
    return config.get("architecture") in ARCHITECTURES


def _find_resnet(source: str) -> Found:
    stored = read_tensors(fetch_file(source), "state_dict", "model")
    tensors = convert_resnet(stored)
    origin = describe_source(source)
    is_swav = "prototypes.weight" in stored
    if is_swav and "swav" not in origin.lower():
        origin = f"{Path(source).name}, which is {describe_source('SwAV')}"
    description = {"library": "resnet", "architecture": architecture_of(tensors, source)}
    return Found(description, tensors, origin)


def _find_timm(source: str, config: dict[str, Any]) -> Found:
    import timm

    facts = config["pretrained_cfg"]
    description = {"library": "timm", "architecture": config.get("architecture")}
    description |= {key: facts[key] for key in ("input_size", "mean", "std") if key in facts}
    for any_size in range(len(_ANY_SIZE)):
        description["any_size"] = any_size
        problem = _problem_with(description)
        if problem is None:
            break
    else:
        raise UserError(f"{source}: it gives no feature maps of images of any size ({problem})")

    with opening(source, "a timm model") as name:
        place = "local-dir" if Path(name).is_dir() else "hf-hub"
        network = timm.create_model(
            f"{place}:{name}", pretrained=True, features_only=True, **_ANY_SIZE[any_size]
        )
    return Found(description, network.state_dict(), describe_source(source))


def _find_transformers(source: str) -> Found:
    with opening(source, "a vision model") as name:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)  # of an image-text model
        network, report = transformers.AutoModel.from_pretrained(
            name, config=config, dtype="float32", output_loading_info=True, trust_remote_code=False
        )
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    if missing:
        raise UserError(f"{source}: {len(missing)} tensor(s) are missing ({min(missing)})")

    stored = json.loads(config.to_json_string(use_diff=False))
    stored.pop("_name_or_path", None)
    description = {"library": "transformers", "architecture": config.model_type, "config": stored}
    problem = _problem_with(description)
    if problem:
        raise UserError(f"{source}: it gives no feature maps of images of any size ({problem})")

    try:
        with opening(source, "an image processor") as name:
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            description |= {"mean": list(processor.image_mean), "std": list(processor.image_std)}
    except UserError:
        log.warning(f"{source} has no image processor, so it is given ImageNet's mean and std")
    return Found(description, network.state_dict(), describe_source(source))


def _problem_with(description: dict[str, Any]) -> str | None:
    """Build the backbone and run it once."""
    try:
        Backbone(description)
    except Exception as error:  # whatever a model of another kind may raise
        return first_line(error)
    return None
