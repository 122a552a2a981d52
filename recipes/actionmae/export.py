"""ActionMAE as an ONNX graph, with an input for each of the chosen sensors.

N clips, T steps, F frames of a signal as it was recorded, J joints, C channels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from common.colour import normalise
from common.onnx_export import Graph, Input, example_images

from . import transforms
from .config import ActionMaeConfig
from .model import ActionMae
from .resampling import LEAST_POINTS
from .sensors import IMAGE_KINDS, Sensor


def graphs(model: ActionMae, modalities: Sequence[str]) -> dict[str, Graph]:
    config = model.config

    def forward(*clips: Tensor) -> Tensor:
        inputs = {
            name: _prepared(values, name, config)
            for name, values in zip(modalities, clips, strict=True)
        }
        logits: Tensor = model(inputs).logits
        return logits.softmax(1)

    inputs = {name: _input(name, config) for name in modalities}
    outputs = {"probabilities": "of each of `classes`"}
    return {"model": Graph(model, forward, inputs, outputs, _notes(modalities, config))}


# What a user gives


def _input(name: str, config: ActionMaeConfig) -> Input:
    sensor, steps = config.sensors[name], config.steps(name)
    if sensor.kind in IMAGE_KINDS:
        side = transforms.geometry(config, name).eval_crop
        colours = "Depth as `depth` says" if sensor.kind == "depth" else "RGB"
        rounding = "down" if config.is_sequence(name) else "to the nearest, halves to even"
        about = (
            f"{colours}, cut as `framing` says. Step i is frame i * length / {steps}, "
            f"rounded {rounding}"
        )
        return Input(example_images(3, steps, side, side), about)

    random = torch.Generator().manual_seed(0)
    frames = 5 * steps + 3
    free = {0: "batch", 1: f"{name}_frames"}
    if sensor.kind == "series":
        noise = torch.randn(3, frames, len(sensor.channels), generator=random)
        example = noise * torch.tensor(sensor.std or 1) + torch.tensor(sensor.mean or 0)
        about = f"the whole clip, evenly timed and as measured: {', '.join(sensor.channels)}"
        return Input(example, about, free)

    third = "z" if sensor.axes == 3 else "a 0"
    about = f"each joint's x, y and {third} through the whole clip, and zeros if it is not tracked"
    if config.normalise_keypoints:
        about += ". Interpolate over a joint's gaps, and put the main person's joints first"
    if not config.is_sequence(name):
        about += f". It needs at least {steps} frames"
    joints = sensor.people * (sensor.joints or 25)
    return Input(torch.rand(3, frames, joints, 3, generator=random), about, free)


def _notes(modalities: Sequence[str], config: ActionMaeConfig) -> dict[str, Any]:
    notes: dict[str, Any] = {"classes": list(config.classes)}
    images = [name for name in modalities if config.sensors[name].kind in IMAGE_KINDS]
    if images:
        notes["framing"] = {
            "about": (
                "Shrink a frame that is taller than `height` to that. Cut out a square of side "
                "`window` at `corner` (top, left), or else in the middle. Null skips a step. "
                "Resize to a square of side `canvas` with Pillow's BILINEAR, and keep its middle "
                "`eval_crop`"
            ),
            "sensors": {n: dataclasses.asdict(transforms.geometry(config, n)) for n in images},
        }
    if any(config.sensors[name].kind == "depth" for name in images):
        span = "each frame's least and greatest value"
        if config.depth_range == "clip":
            span = "0 and 256/240 of the clip's farthest surface"
        notes["depth"] = {
            "about": (
                "Before the framing, a pixel becomes colours[(depth - low) * 256 / (high - low)], "
                f"rounded down and kept in 0..255. Low and high are {span}"
            ),
            "colours": transforms.jet().tolist(),
        }
    return notes


# The loader's steps, in operations that a graph can hold


def _prepared(values: Tensor, name: str, config: ActionMaeConfig) -> Tensor:
    sensor, steps = config.sensors[name], config.steps(name)
    if sensor.kind in IMAGE_KINDS:
        return normalise(transforms.to_images(values, config.style(name), config.image_size))
    if sensor.kind == "series":
        return _series_steps(values, sensor, steps)

    if config.normalise_keypoints:
        values = _normalised(values, sensor.people)
    elif config.centre_skeleton:
        values = _centred(values)
    if config.is_sequence(name):
        return _at(values, torch.linspace(0, 1, steps))
    return values[:, (torch.arange(steps) * values.shape[1] / steps).round().long()]


def _series_steps(values: Tensor, sensor: Sensor, steps: int) -> Tensor:
    """[N, F, C] -> [N, T, 2 * C], as `series.standardised` and `resampling.to_steps` give."""
    values = (values - torch.tensor(sensor.mean or 0)) / torch.tensor(sensor.std or 1)
    points: Any = torch.sym_max(LEAST_POINTS, (values.shape[1] + steps - 1) // steps)
    middles = (torch.arange(steps * points) + 0.5) / (steps * points)
    fine = _at(values, middles).unflatten(1, (steps, points))

    mean = fine.mean(2)
    deviation = (fine - mean[:, :, None]).square().mean(2).sqrt()
    return torch.cat([mean, deviation], 2)


def _at(values: Tensor, moments: Tensor) -> Tensor:
    """Interpolate [N, F, ...] at `moments` from 0 to 1."""
    places = moments * (values.shape[1] - 1)
    before = values[:, places.floor().long()]
    after = values[:, places.ceil().long()]
    weights = (places - places.floor()).view(-1, *[1] * (values.ndim - 2))
    return before + weights * (after - before)


def _centred(joints: Tensor) -> Tensor:
    """`skeletons.centred` of [N, F, J, 3]."""
    tracked = joints.ne(0).any(3, keepdim=True).float()
    has_body = tracked.amax(2, keepdim=True)
    in_first_body = tracked * (has_body.cumsum(1) == 1)
    return (joints - _mean(joints, in_first_body, (1, 2))) * tracked


def _normalised(joints: Tensor, people: int) -> Tensor:
    """`skeletons.normalised` of [N, F, J, 3] without gaps, whose main person is the first."""
    seen = joints.ne(0).any(3, keepdim=True).float().amax(1, keepdim=True)
    count = joints.shape[2] // people
    main, weights = joints[:, :, :count], seen[:, :, :count]
    middles = _mean(main, weights, (2,))
    radii = _mean((main - middles).square().sum(3, keepdim=True), weights, (2,)).sqrt()

    # ONNX has no median.
    frames = joints.shape[1]
    ordered = radii.sort(1).values
    radius = (ordered.narrow(1, (frames - 1) // 2, 1) + ordered.narrow(1, frames // 2, 1)) / 2
    return (joints - middles.mean(1, keepdim=True)) / radius.where(radius > 0, 1) * seen


def _mean(values: Tensor, weights: Tensor, axes: tuple[int, ...]) -> Tensor:
    total = weights.sum(axes, keepdim=True).clamp(min=1)
    return (values * weights).sum(axes, keepdim=True) / total
