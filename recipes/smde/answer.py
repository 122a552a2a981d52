"""What `predict` gives a Python caller, whatever the method."""

from __future__ import annotations

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from common.given import GivenImage


class DepthMap(Tensor):
    """Depth [H, W]. What is computed from it, copied or saved is a plain tensor."""

    unit: str  # "metres" or "relative"
    image: GivenImage

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, depth: Tensor, unit: str, image: GivenImage) -> DepthMap:
        result = depth.as_subclass(cls)
        result.unit = unit
        result.image = image
        return result

    def plot(self) -> Image.Image:
        """Return the image beside its depth, over a scale of the colours."""
        from .pictures import beside_image

        return beside_image(self.image.open(), self.detach().cpu())

    def rows(self) -> list[dict[str, Any]]:
        """Return one row, which sums the map up."""
        values = {"min_depth": self.min(), "median_depth": self.median(), "max_depth": self.max()}
        numbers = {name: float(value) for name, value in values.items()}
        return [{"image": self.image.name, "unit": self.unit, **numbers}]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()
