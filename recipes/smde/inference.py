"""From images to depth: what evaluation and prediction ask of a model, and nothing of training."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.errors import UserError
from common.given import GivenImage, Images, for_each_image, is_several
from common.images import as_image
from common.pretrained import Pretrained

from .answer import DepthMap
from .camera import Camera, rig_ratio
from .config import DepthConfig
from .lens import rectify_image
from .metrics import resize
from .resnet import load_with_counters
from .transforms import to_bytes

log = logging.getLogger(__name__)

TRAINING_SIZE = "training pictures"  # the fact of an export that holds their WIDTHxHEIGHT
TRAINED_FOR_NO_CAMERA = "training camera"  # the fact that it is unknown, as for a Hub model

# How far two aspect ratios may differ. With no camera given: only by the rounding of a resize.
_SAME_SHAPE = 1.03
# With one: by as much as KITTI's and Cityscapes', which the papers train on together.
_SIMILAR_SHAPE = 1.25


class DepthEstimator(Pretrained):
    """A model that predicts depth. It must provide `unit` and `depth`; the rest has defaults."""

    config: DepthConfig
    outputs: ClassVar[tuple[str, ...]] = ("mono",)  # an output named "stereo" needs both views
    # Its paper turns disparity into metres by each image's own calibration of the training rig.
    follows_calibration: ClassVar[bool] = False
    # Its paper scores images at their own size, where that is nearly the configured one.
    keeps_size: ClassVar[bool] = False

    # What a model provides

    @property
    def unit(self) -> str:
        """Either "metres" or "relative"."""
        raise NotImplementedError

    def depth(self, image: Tensor, other: Tensor | None, output: str) -> Tensor:
        """RGB in 0 to 1 [B, 3, H, W] -> depth [B, 1, H, W] in `unit`, for `config.camera`."""
        raise NotImplementedError

    # What it may provide

    @property
    def smallest_side(self) -> int:
        """The fewest pixels that an input's height and width may have."""
        return 1

    def trained_outputs(self) -> list[str]:
        return list(self.outputs)

    def default_output(self) -> str:
        return self.outputs[0]

    @property
    def has_motion(self) -> bool:
        return False

    @property
    def learns_focal(self) -> bool:
        return False

    @property
    def camera(self) -> Camera:
        """The training camera, with its focal length as learned."""
        return self.config.camera

    def travel(self, target: Tensor, source: Tensor, source_is_earlier: bool) -> Tensor:
        """Return `motion`, with its translation in the unit of depth."""
        return self.motion(target, source, source_is_earlier)

    def motion(self, target: Tensor, source: Tensor, source_is_earlier: bool) -> Tensor:
        """Two frames [B, 3, H, W] -> the camera's motion [B, 3, 4] from target to source."""
        raise UserError(
            f"{self.model_type} estimates no camera motion, so its scores need ground truth"
        )

    @classmethod
    def from_authors(
        cls, tensors: Mapping[str, Tensor], source: str | Path
    ) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """Return a checkpoint's tensors under our names, and the config entries that they imply.

        Return None if the checkpoint is another method's.
        """
        return None

    def load_authors(self, tensors: Mapping[str, Tensor], source: str | Path) -> None:
        """Load what `from_authors` has returned."""
        load_with_counters(self, tensors, source)

    # What every model gets

    def forward(self, image: Tensor, other: Tensor | None = None, output: str | None = None) -> Any:
        """Return `depth` of the named output, or else of the default one."""
        output = self.choose_output(output)
        if output == "stereo" and other is None:
            raise UserError("the stereo output needs the right view too")
        self.config.require_size(*image.shape[-2:])
        return self.depth(image, other, output)

    def predict(
        self,
        picture: Images,
        right: Images | None = None,
        camera: Camera | None = None,
        output: str | None = None,
        post_processing: str = "none",
    ) -> Any:
        """Return a `DepthMap` [H, W] at the image's size; for several images, a list.

        Give `camera` unless the image is from the training camera.
        """
        output = self.usable_output(output, paired=right is not None)
        if right is not None and output != "stereo":
            raise UserError(
                f"{self.model_type}'s {output} output sees one image, and cannot use the right view"
            )

        rights = _right_views(picture, right)

        def answer(given: GivenImage) -> DepthMap:
            image = given.open()
            other = None if right is None else as_image(rights[given.position], given.channels)
            depth = self._predict(image, other, camera, output, post_processing)
            return DepthMap.of(depth, self.unit_for(image.size, camera, output), given)

        return for_each_image(self, picture, answer)

    @torch.no_grad()
    def _predict(
        self,
        image: Image.Image,
        right: Image.Image | None,
        camera: Camera | None,
        output: str,
        post_processing: str,
    ) -> Tensor:
        if self.unit_for(image.size, camera, output) != self.unit:
            log.warning(
                "this depth is relative, not in metres: "
                "the image's shape is not the training camera's"
            )

        seen_by = camera
        if camera is None and self.has_training_shape(image.size):
            seen_by = self.config.camera
        other = None if right is None else self._as_batch(right, seen_by, -1)
        depth = estimate(self, self._as_batch(image, seen_by, 0), other, output, post_processing)
        depth = camera_factor(self, camera, output, exact=True) * depth[0, 0]
        return resize(depth, (image.height, image.width))

    def _as_batch(self, image: Image.Image, camera: Camera | None, side: int) -> Tensor:
        if camera and camera.lenses:
            image = rectify_image(image, camera.lenses[side], camera.intrinsics)
        resized = image.resize((self.config.width, self.config.height), Image.Resampling.LANCZOS)
        device = next(self.parameters()).device
        return to_bytes(resized)[None].to(device) / 255

    def choose_output(self, name: str | None) -> str:
        if name and name not in self.outputs:
            raise UserError(f"--output {name}: {self.model_type} has {', '.join(self.outputs)}")
        return name or self.default_output()

    def usable_output(self, name: str | None, paired: bool = False) -> str:
        """Return `name` if training has reached it; without one, the best output for the input."""
        if not name and paired and "stereo" in self.trained_outputs():
            return "stereo"

        output = self.choose_output(name)
        if output not in self.trained_outputs():
            raise UserError(
                f"--output {output}: these weights are from before that stage of training"
            )
        return output

    def unit_for(
        self, size: tuple[int, int], camera: Camera | None = None, output: str | None = None
    ) -> str:
        """Return the unit of depth for an image of (width, height).

        An image that the resize stretches unlike the training images has only relative depth.
        """
        if camera is None:
            fits = self.has_training_shape(size)
        else:
            trained = self.config.camera
            stretch = (camera.fy / camera.fx) / (trained.fy / trained.fx)
            fits = output == "stereo" or 1 / _SIMILAR_SHAPE < stretch < _SIMILAR_SHAPE
        return self.unit if fits else "relative"

    def has_training_shape(self, size: tuple[int, int]) -> bool:
        stored = self.provenance.facts.get(TRAINING_SIZE)
        if stored:
            width, height = map(int, stored.split("x"))
            aspect = width / height
        else:
            aspect = self.config.camera.fy / self.config.camera.fx  # if pixels are square
        return 1 / _SAME_SHAPE < size[0] / size[1] / aspect < _SAME_SHAPE

    @property
    def focal_baseline(self) -> float:
        """Depth in metres times disparity in pixels, at the configured width."""
        camera = self.config.camera
        return camera.fx * self.config.width * (camera.baseline or 0.0)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "size": [self.config.height, self.config.width],
            "input": "RGB in 0 to 1, resized with Lanczos; the model normalises it",
            "camera": (
                "fx and cx are fractions of the width, fy and cy of the height; "
                "the baseline is in metres"
            ),
            "unit": self.unit,
            "outputs": list(self.outputs),
        }


def _right_views(left: Any, right: Any) -> Any:
    """Return a right view for each left one."""
    if right is None:
        return []
    if is_several(left) != is_several(right) or (is_several(left) and len(left) != len(right)):
        raise UserError("give a right view for each image")
    return right if is_several(right) else [right]


def estimate(
    model: DepthEstimator, image: Tensor, other: Tensor | None, output: str, post_processing: str
) -> Tensor:
    """[B, 3, H, W] -> post-processed depth [B, 1, H, W] for the training camera."""
    if post_processing not in ("none", "flip", "edge", "multiscale"):
        raise UserError(
            f"post_processing must be none, flip, edge or multiscale, not {post_processing}"
        )

    depth: Tensor = model(image, other, output).float()
    if post_processing == "none" or output == "stereo":  # a pair has no mirrored pass
        return depth

    mirrored = image.flip(-1)
    zoom = 1.0
    if post_processing == "multiscale":
        zoom = 2 / 3
        size = [int(zoom * side) for side in image.shape[-2:]]
        multiple = model.config.SIDE_MULTIPLE
        if multiple > 1:
            size = [multiple * max(1, round(side / multiple)) for side in size]
            zoom = size[1] / image.shape[-1]
        mirrored = F.interpolate(mirrored, size, mode="bilinear", align_corners=True)
        if min(mirrored.shape[-2:]) < model.smallest_side:
            raise UserError(
                "--post_processing multiscale shrinks the input by a third, too far for this size"
            )

    second = model(mirrored, None, output).float()
    second = F.interpolate(second, depth.shape[-2:]).flip(-1) * zoom
    return 1 / blend(1 / depth, 1 / second, post_processing)


def blend(direct: Tensor, second: Tensor, mode: str) -> Tensor:
    """Join two inverse depths [B, 1, H, W], of which `second` came from the mirrored image."""
    weight: Tensor | float = 0.5  # of `second`
    if mode == "edge":  # each pass is blind along the edge that its other camera cannot see
        columns = torch.linspace(0, 1, direct.shape[-1], device=direct.device)
        left_edge = 1 - (20 * (columns - 0.05)).clamp(0, 1)
        weight = (1 + left_edge - left_edge.flip(0)) / 2
    elif mode == "multiscale":  # the smaller pass is trusted for near things
        nearest = direct.flatten(1).quantile(0.95, dim=1).view(-1, 1, 1, 1)
        weight = (direct / (nearest + 1e-6)).clamp(max=1)
    return direct + weight * (second - direct)


def camera_factor(
    model: DepthEstimator, camera: Camera | None, output: str, exact: bool = False
) -> float:
    """Return the factor from the model's depth to this camera's.

    Unless `exact`, a camera that nearly equals the training camera counts as equal.
    """
    if camera is None or model.unit != "metres":
        return 1.0

    if camera == model.config.camera:
        return 1.0

    found = camera.fx
    trained = model.camera.fx
    if model.follows_calibration and camera.baseline and model.camera.baseline:
        baselines = camera.baseline, model.camera.baseline
        if rig_ratio(found, trained) == rig_ratio(*baselines) == 1:
            return found * baselines[0] / (trained * baselines[1])

    if output == "stereo":
        if camera.baseline is None:
            raise UserError("for the stereo output, the camera file needs `baseline`")
        found *= camera.baseline
        trained *= model.config.camera.baseline or 0
    return found / trained if exact else rig_ratio(found, trained)


def to_disparity(
    model: DepthEstimator, depth: Tensor, camera: Camera | None, output: str
) -> Tensor:
    """Depth for the training camera -> this camera's disparity, in pixels of the model's width."""
    ratio = 1.0
    if camera is not None and output != "stereo":
        ratio = rig_ratio(camera.baseline, model.config.camera.baseline)
    return ratio * model.focal_baseline / depth
