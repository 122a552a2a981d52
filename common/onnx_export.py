"""`--mode export`: ONNX graphs that have been seen to give PyTorch's answers."""

from __future__ import annotations

import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from . import files
from .errors import UserError, first_line
from .pretrained import Pretrained
from .run import Run

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of an output's largest value

Sizes = Mapping[str, int]  # of the free axes, by their names


class Input(NamedTuple):
    """`free` names the axes that may have any length. The example has at least 3 on each."""

    example: Tensor
    about: str
    free: Mapping[int, str] = {0: "batch"}

    def cut(self, sizes: Sizes) -> Tensor:
        part = self.example
        for axis, name in self.free.items():
            part = part.narrow(axis, 0, sizes[name])
        return part.clone(memory_format=torch.contiguous_format)


@dataclass
class Graph:
    """`forward(*inputs)` runs `model` from raw values, such as uint8 pixels, to the `outputs`.

    Where it needs the batch size it must read `x.shape[0]`, as `len(x)` would fix it.
    """

    model: nn.Module
    forward: Callable[..., Tensor | Sequence[Tensor]]
    inputs: Mapping[str, Input]
    outputs: Mapping[str, str]  # name -> what it holds
    notes: Mapping[str, Any] = field(default_factory=dict)  # such as the classes' names


def export_onnx(
    run: Run, graphs: Mapping[str, Graph], beside: Callable[[Path], object] | None = None
) -> None:
    """Write onnx/NAME.onnx and NAME.json for each graph. `beside(folder)` may add a tokenizer."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError('--mode export needs: pip install "accelerate-vision-recipes[onnx]"')
    folder = run.export_folder()
    if not run.is_main:
        return

    with files.atomic(folder) as draft:
        draft.mkdir()
        for name, graph in graphs.items():
            description = _write(graph, draft / f"{name}.onnx")
            own = graph.model.provenance.facts if isinstance(graph.model, Pretrained) else {}
            facts = {key: fact for key, fact in (own | run.provenance.facts).items() if fact}
            files.write_json(draft / f"{name}.json", {**description, **graph.notes, "model": facts})
        if beside is not None:
            beside(draft)
    log.info(f"exported: {', '.join(str(folder / f'{name}.onnx') for name in graphs)}")


# Parts of graphs


def example_images(*shape: int) -> Tensor:
    """Return uint8 [*shape, 3], where `shape` ends in height and width: blots under some noise."""
    random = torch.Generator().manual_seed(0)
    *leading, height, width = shape
    blots = torch.rand(int(np.prod(leading)), 3, 7, 9, generator=random)
    images = F.interpolate(blots, (height, width), mode="bilinear")
    images = 215 * images + 40 * torch.rand(images.shape, generator=random)
    return images.byte().permute(0, 2, 3, 1).reshape(*shape, 3)


def in_unit_range(images: Tensor) -> Tensor:
    """uint8 [..., H, W, 3] -> [..., 3, H, W] in 0..1."""
    return images.float().movedim(-1, -3) / 255


class ProcessorInput:
    """What an image processor of transformers does to an image that has its size already."""

    def __init__(self, processor: Any) -> None:
        # Its scaling, normalisation and order of channels are one affine map. Four colours tell it.
        colours = [Image.new("RGB", (64, 64), name) for name in ("black", "red", "lime", "blue")]
        pixels = processor(colours, return_tensors="pt")["pixel_values"]
        self.height, self.width = pixels.shape[-2:]
        middles = pixels[..., self.height // 2, self.width // 2]
        self._offset = middles[0]
        self._matrix = (middles[1:] - middles[0]) / 255

        settings = json.loads(processor.to_json_string())
        resample = settings.get("data_config", {}).get("interpolation")  # where timm has it
        resample = resample or Image.Resampling(settings.get("resample", 2)).name
        self.notes = {"resample": resample.upper(), "image_processor": settings}

    def input(self, how: str) -> Input:
        about = f"RGB, {how} with Pillow's filter `resample`"
        return Input(example_images(3, self.height, self.width), about)

    def pixels(self, images: Tensor) -> Tensor:
        """uint8 [B, H, W, 3] -> the network's input [B, 3, H, W]."""
        return (images.float() @ self._matrix + self._offset).permute(0, 3, 1, 2)


def write_tokenizer(
    tokenizer: Any, folder: Path, length: int, lowercase: bool = False, pad_id: int = 0
) -> None:
    """Write a tokenizer.json whose every encoding has `length` ids, as a graph takes them."""
    from tokenizers import Tokenizer, normalizers

    own = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    if lowercase:
        steps = [normalizers.Lowercase(), own.normalizer]
        own.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    own.enable_truncation(length)
    own.enable_padding(length=length, pad_id=pad_id, pad_token=own.id_to_token(pad_id))
    own.save(str(folder / "tokenizer.json"))


# Tracing and comparing


class _Whole(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.model = graph.model
        self.function = graph.forward

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.function(*inputs)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


@torch.no_grad()
def _write(graph: Graph, path: Path) -> dict[str, Any]:
    """Write a graph, compare it with PyTorch, and return its inputs' and outputs' description."""
    traced, trials = _sizes(graph)
    feeds = [[entry.cut(sizes) for entry in graph.inputs.values()] for sizes in trials]

    # PyTorch's answers come first, as tracing would leave placeholders in a model's empty caches.
    whole = _Whole(graph).eval()
    answers = [whole(*feed) for feed in feeds]
    _trace(whole, graph, traced, path)

    worst = 0.0
    for results, expected in zip(_run(path, list(graph.inputs), feeds), answers, strict=True):
        for name, found, wanted in zip(graph.outputs, results, expected, strict=True):
            difference = _difference(found, wanted.numpy())
            if not difference <= _TOLERANCE:
                raise UserError(
                    f"{path.name}: ONNX Runtime's `{name}` is off PyTorch's by {difference:.2g} "
                    "of its largest value, so nothing was exported"
                )
            worst = max(worst, difference)
    log.info(f"{path.name}: ONNX Runtime is within {worst:.0e} of PyTorch")

    abouts = {name: entry.about for name, entry in graph.inputs.items()}
    return {
        "inputs": _described(abouts, feeds, trials),
        "outputs": _described(graph.outputs, answers, trials),
    }


def _sizes(graph: Graph) -> tuple[Sizes, list[Sizes]]:
    """Return the sizes to trace at, and two others to compare at. One has a batch of 1."""
    traced, first, second = {}, {}, {}
    for entry in graph.inputs.values():
        for axis, name in entry.free.items():
            length = entry.example.shape[axis]
            traced[name] = length - 1
            first[name] = 1 if axis == 0 else length
            second[name] = length if axis == 0 else length // 2
    return traced, [first, second]


def _trace(whole: nn.Module, graph: Graph, sizes: Sizes, path: Path) -> None:
    for talkative in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)

    inputs = tuple(entry.cut(sizes) for entry in graph.inputs.values())
    free_axes = tuple(dict(entry.free) for entry in graph.inputs.values())
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                inputs,
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=(free_axes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"PyTorch cannot export this model to ONNX: {cause}") from error

    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with this machine's paths
    program.save(path)


def _run(path: Path, names: list[str], feeds: list[list[Tensor]]) -> list[list[np.ndarray]]:
    import onnxruntime

    arrays = [dict(zip(names, map(Tensor.numpy, feed), strict=True)) for feed in feeds]
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return [session.run(None, feed) for feed in arrays]
    except Exception as error:  # its errors have no common base
        raise UserError(f"ONNX Runtime cannot run this model: {first_line(error)}") from error


def _difference(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape:
        return np.inf
    return float(np.abs(found - wanted.astype(float)).max() / max(np.abs(wanted).max(), 1e-12))


def _described(
    abouts: Mapping[str, str], tensors: Sequence[Sequence[Tensor]], trials: Sequence[Sizes]
) -> dict[str, Any]:
    """`tensors` are those of each trial. An axis is a number, a free axis's name, or else null."""
    names = {tuple(sizes[name] for sizes in trials): name for name in trials[0]}

    described = {}
    for (name, about), first, second in zip(abouts.items(), *tensors, strict=True):
        lengths = zip(first.shape, second.shape, strict=True)
        described[name] = {
            "type": str(first.dtype).removeprefix("torch."),
            "shape": [one if one == other else names.get((one, other)) for one, other in lengths],
            "about": about,
        }
    return described
