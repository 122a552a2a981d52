"""From pictures to depth: post-processing, and cameras other than the one trained for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError

from .camera import Camera, rig_ratio

if TYPE_CHECKING:
    from .model import DepthModel


def blend(direct: Tensor, second: Tensor, mode: str) -> Tensor:
    """Join two inverse depths [B, 1, H, W], of which `second` came from the mirrored picture."""
    share: Tensor | float = 0.5
    if mode == "edge":  # each pass is blind along the edge that its other camera cannot see
        left = 1 - (
            20 * (torch.linspace(0, 1, direct.shape[-1], device=direct.device) - 0.05)
        ).clamp(0, 1)
        share = (1 + left - left.flip(0)) / 2
    elif mode == "multiscale":
        share = (direct / (direct.flatten(1).quantile(0.95, dim=1).view(-1, 1, 1, 1) + 1e-6)).clamp(
            max=1
        )
    return direct + share * (second - direct)


def estimate(
    model: DepthModel, image: Tensor, other: Tensor | None, output: str, post_processing: str
) -> Tensor:
    """[B, 3, H, W] -> depth [B, 1, H, W] for the training camera. Mirroring has no meaning for the stereo output."""
    if post_processing not in ("none", "flip", "edge", "multiscale"):
        raise UserError(
            f"post_processing must be none, flip, edge or multiscale, not {post_processing}"
        )
    depth: Tensor = model(image, other, output).float()
    if post_processing == "none" or output == "stereo":
        return depth
    mirrored, zoom = image.flip(-1), 2 / 3 if post_processing == "multiscale" else 1
    if zoom != 1:
        mirrored = F.interpolate(mirrored, scale_factor=zoom, mode="bilinear", align_corners=True)
        if min(mirrored.shape[-2:]) < model.needs().smallest_side:
            raise UserError(
                "--post_processing multiscale shrinks the input by a third, too far for this size"
            )
    second = F.interpolate(model(mirrored, None, output).float(), depth.shape[-2:]).flip(-1) * zoom
    return 1 / blend(1 / depth, 1 / second, post_processing)


def camera_factor(
    model: DepthModel, camera: Camera | None, output: str, exact: bool = False
) -> float:
    """Return what turns the model's depth into this camera's. Unless `exact`, a nearly equal camera counts as equal."""
    if camera is None or model.unit != "metres":
        return 1.0
    found, trained = camera.fx, model.config.camera.fx
    if output == "stereo":
        if camera.baseline is None:
            raise UserError("for the stereo output, the camera file needs `baseline`")
        found, trained = found * camera.baseline, trained * (model.config.camera.baseline or 0)
    return found / trained if exact else rig_ratio(found, trained)


def to_disparity(model: DepthModel, depth: Tensor, camera: Camera | None, output: str) -> Tensor:
    """Depth for the training camera -> disparity between this camera's views, in pixels of the model's width."""
    ratio = (
        1.0
        if output == "stereo" or camera is None
        else rig_ratio(camera.baseline, model.config.camera.baseline)
    )
    return ratio * model.focal_baseline / depth
