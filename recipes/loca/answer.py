"""What `count` gives a Python caller, whatever the method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from common.errors import UserError
from common.given import GivenImage, Images, for_each_image, is_several
from common.pretrained import Pretrained

from .counts import Count, object_rows
from .scene import given_boxes


class _Pair(NamedTuple):
    total: float
    density: Tensor | None  # None from a model that finds only points


class Counted(_Pair):
    """It unpacks as `count, density`."""

    points: np.ndarray  # [N, 2], each object's x, y in the image's pixels
    confidences: np.ndarray  # [N], from 0 to 1
    exemplars: np.ndarray  # [K, 4]
    image: GivenImage

    def plot(self) -> Image.Image:
        """Return the image with a dot on each object, and the exemplars' boxes."""
        from .pictures import marked

        return marked(self.image.open(), self.points, self.exemplars)

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each object, as in objects.csv."""
        row = Count(self.total, self.points, self.confidences).as_row()
        return object_rows({"image": self.image.name} | row)

    def __repr__(self) -> str:
        return f"Counted(total={self.total:g}, with {len(self.points)} points)"


def count_each(
    model: Pretrained,
    images: Images,
    boxes: ArrayLike,
    takes_boxes: bool,
    count: Callable[[Image.Image, np.ndarray], Count],
) -> Any:
    """Return `count(image, boxes [K, 4])` as a `Counted`, or a list of them for several images."""
    boxes_of = _boxes_by_image(images, boxes)

    def answer(given: GivenImage) -> Counted:
        image = given.open()
        corners = given_boxes(boxes_of[given.position], image.size)
        if len(corners) and not takes_boxes:
            raise UserError("this model is zero-shot and takes no boxes")
        if takes_boxes and not len(corners):
            raise UserError("this model needs example boxes")

        found = count(image, corners)
        density = None if found.density is None else torch.as_tensor(found.density)
        result = Counted(found.total, density)
        result.points = found.points
        result.confidences = found.confidences
        result.exemplars = corners
        result.image = given
        return result

    return for_each_image(model, images, answer)


def _boxes_by_image(images: Any, boxes: Any) -> Any:
    if not is_several(images):
        return [boxes]
    if not len(boxes):
        return [()] * len(images)
    if len(boxes) != len(images) or any(np.ndim(own) != 2 for own in boxes):
        raise UserError(
            f"boxes: {len(images)} image(s) need as many lists of [x1, y1, x2, y2], one for each"
        )
    return boxes
