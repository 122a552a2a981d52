"""`--mode export`: ONNX graphs that have been seen to give PyTorch's answers."""

from __future__ import annotations

import importlib.util
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from . import files
from .errors import UserError, first_line
from .run import Run

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of an output's largest value


class Input(NamedTuple):
    example: Tensor  # with a batch of at least 3 on its first axis
    about: str


@dataclass
class Graph:
    """`forward(*inputs)` runs `model` from raw values, such as uint8 pixels, to the `outputs`."""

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
            description |= {"model": run.provenance.facts, **graph.notes}
            files.write_json(draft / f"{name}.json", description)
        if beside is not None:
            beside(draft)
    log.info(f"exported: {', '.join(str(folder / f'{name}.onnx') for name in graphs)}")


class _Whole(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.model, self.function = graph.model, graph.forward

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.function(*inputs)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


@torch.no_grad()
def _write(graph: Graph, path: Path) -> dict[str, Any]:
    import onnxruntime

    # PyTorch's answers come first, as tracing leaves placeholders in a model's caches.
    whole = _Whole(graph).cpu().eval()
    examples = [entry.example for entry in graph.inputs.values()]
    trials = [[example[:size] for example in examples] for size in (1, 3)]
    answers = [whole(*inputs) for inputs in trials]
    _trace(whole, graph, [example[:2] for example in examples], path)

    # Neither trial has the batch size that was traced.
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    worst = 0.0
    for inputs, expected in zip(trials, answers, strict=True):
        feed = {name: tensor.numpy() for name, tensor in zip(graph.inputs, inputs, strict=True)}
        for name, found, wanted in zip(
            graph.outputs, session.run(None, feed), expected, strict=True
        ):
            difference = _difference(found, wanted.numpy())
            if not difference <= _TOLERANCE:
                raise UserError(
                    f"{path.name}: ONNX Runtime's `{name}` is off PyTorch's by {difference:.2g} "
                    "of its largest value, so nothing was exported"
                )
            worst = max(worst, difference)
    log.info(f"{path.name}: ONNX Runtime equals PyTorch within {worst:.0e}")

    abouts = [entry.about for entry in graph.inputs.values()]
    return {
        "inputs": _described(list(graph.inputs), abouts, examples),
        "outputs": _described(list(graph.outputs), list(graph.outputs.values()), answers[0]),
    }


def _trace(whole: nn.Module, graph: Graph, inputs: Sequence[Tensor], path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                whole,
                tuple(inputs),
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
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


def _difference(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape:
        return np.inf
    return float(np.abs(found - wanted.astype(float)).max() / max(np.abs(wanted).max(), 1e-12))


def _described(
    names: Sequence[str], abouts: Sequence[str], tensors: Sequence[Tensor]
) -> dict[str, Any]:
    return {
        name: {
            "type": str(tensor.dtype).removeprefix("torch."),
            "shape": ["batch", *tensor.shape[1:]],
            "about": about,
        }
        for name, about, tensor in zip(names, abouts, tensors, strict=True)
    }
