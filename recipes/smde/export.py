"""A depth network as an ONNX graph, at its configured size."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from common.errors import UserError
from common.onnx_export import Graph, Input, example_images, in_unit_range

from .inference import TRAINED_FOR_NO_CAMERA, DepthEstimator, estimate
from .model import DepthModel

_CAMERA = "fx", "fy", "cx", "cy", "baseline"


def graphs(model: DepthEstimator, output: str, post_processing: str) -> dict[str, Graph]:
    config = model.config
    if post_processing == "multiscale":
        raise UserError(
            "--post_processing multiscale cannot be exported, as ONNX has no quantile; "
            "flip and edge can"
        )
    camera_height = getattr(config, "camera_height", 0)
    if camera_height and isinstance(model, DepthModel) and not model.learns_metres:
        raise UserError(
            "metres from --camera_height cannot be exported, as each image's ground is searched "
            "for outside the network. With --camera_height 0 the depth is relative"
        )

    def forward(images: Tensor, right: Tensor | None = None) -> Tensor:
        other = None if right is None else in_unit_range(right)
        return estimate(model, in_unit_range(images), other, output, post_processing)[:, 0]

    examples = example_images(3, config.height, config.width)
    about = "RGB without lens distortion, resized whole with Pillow's filter `resample`"
    inputs = {"images": Input(examples, about)}
    if output == "stereo":
        inputs["right"] = Input(examples.roll(-2, 2), "the same of the pair's right views")

    meaning = "up to an unknown scale"
    if model.unit == "metres":
        factor = "fx * baseline" if output == "stereo" else "fx"
        meaning = f"in metres for `camera`. For another, multiply by its {factor} over this one's"

    notes: dict[str, Any] = {"resample": "LANCZOS", "unit": model.unit, "output": output}
    if TRAINED_FOR_NO_CAMERA not in model.provenance.facts:
        camera = {name: getattr(model.camera, name) for name in _CAMERA}
        notes["camera"] = camera | {"about": model.preprocessing()["camera"]}
    return {"model": Graph(model, forward, inputs, {"depth": meaning}, notes)}
