"""Metres for a model that has learned from video, from the camera's height above the ground."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .geometry import back_project

_LEVEL = math.cos(math.radians(15))  # a surface within this of the camera's horizontal is ground


def distance_to_ground(depth: Tensor, intrinsics: Tensor) -> Tensor:
    """Depth [H, W] and K [3, 3] -> the median distance to the level surfaces below the camera."""
    points = back_project(depth, intrinsics)
    down, right = torch.gradient(points, dim=(1, 2))
    normals = F.normalize(torch.linalg.cross(right, down, dim=0), dim=0, eps=1e-20)
    is_ground = (normals[1].abs() > _LEVEL) & (points[1] > 0)
    if is_ground.float().mean() < 0.01:  # the bottom rows are then the likeliest ground
        return points[1, -max(1, len(depth) // 10) :].median()

    # One normal for all the ground is steadier than each pixel's own.
    normal = F.normalize((normals * normals[1].sign())[:, is_ground].median(1).values, dim=0)
    return (normal[:, None] * points[:, is_ground]).sum(0).median()
