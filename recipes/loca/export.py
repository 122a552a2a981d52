"""The counting models as ONNX graphs, which take uint8 images of any size."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from common import colour
from common.errors import UserError
from common.onnx_export import Graph, Input, example_images, in_unit_range

from .methods.base import Method
from .methods.loca import LocaMethod
from .methods.points import PointCounter, PointMethod, zoom_for
from .model import Loca
from .tiles import GREY
from .transforms import stretch
from .views import MARGIN

_ANY_SIZE = {0: "batch", 1: "height", 2: "width"}


def graphs(method: Method) -> dict[str, Graph]:
    if isinstance(method, LocaMethod):
        return {"model": _density_graph(method.model)}
    if isinstance(method, PointMethod):
        return {"model": _point_graph(method.model, method.threshold)}
    raise UserError(
        "template matching cannot be exported, as each set of exemplars decides its zoom and the "
        "sizes of its kernels. Give --weights a trained model, such as one of --config quick"
    )


def _density_graph(model: Loca) -> Graph:
    side = model.config.image_size

    def forward(images: Tensor, boxes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        pixels = colour.normalise(stretch(in_unit_range(images), side))
        if boxes is not None:
            height, width = images.shape[1:3]
            x1, y1, x2, y2 = (boxes * side).unbind(-1)
            boxes = torch.stack([x1 / width, y1 / height, x2 / width, y2 / height], -1)
        density = model(pixels, boxes)[:, 0]
        return density.sum((1, 2)), density

    about = "RGB. Each is seen whole, so give it the field of view of the training images"
    inputs = {"images": Input(example_images(3, 200, 264), about, _ANY_SIZE)}
    if not model.config.zero_shot:
        corners = torch.tensor([[9, 12, 40, 37], [50, 3, 77, 41], [21, 60, 58, 92.0]])
        boxes = corners + 4 * torch.arange(3)[:, None, None]
        about = "exemplars as x1, y1, x2, y2 in the image's pixels"
        inputs["boxes"] = Input(boxes, about, {0: "batch", 1: "exemplars"})

    outputs = {
        "count": "the number of objects",
        "density": "objects per cell, over the image stretched to a square",
    }
    notes = {"learned_scale": model.preprocessing().get("learned_scale")}
    return Graph(model, forward, inputs, outputs, notes)


def _point_graph(model: PointCounter, threshold: float) -> Graph:
    assert model.scale is not None, "every export of a point head has one"
    grey = torch.tensor(GREY)[:, None, None] / 255
    margin = MARGIN // 4  # in cells

    def forward(images: Tensor) -> tuple[Tensor, ...]:
        # As in `find`, the image lies on grey, which has whole blocks of 16 pixels.
        height, width = images.shape[1:3]
        right, bottom = (16 * ((side + 15) // 16) - side + MARGIN for side in (width, height))
        padded = F.pad(in_unit_range(images) - grey, (MARGIN, right, MARGIN, bottom)) + grey

        maps = model(model.features(colour.normalise(padded))).sigmoid()
        maps = maps.narrow(2, margin, (height + 3) // 4).narrow(3, margin, (width + 3) // 4)
        return maps.unbind(1)

    about = "RGB, resized by the factor `zoom` with Pillow's BICUBIC"
    outputs = {
        "heat": "a cell for 4x4 pixels. One that is the greatest of its 3x3 may be an object",
        "confidence": "of the same cells. It is an object if this is above `threshold`",
    }
    return Graph(
        model,
        forward,
        inputs={"images": Input(example_images(3, 150, 203), about, _ANY_SIZE)},
        outputs=outputs,
        notes={"zoom": zoom_for(model.scale), "threshold": threshold},
    )
