"""The simple answers that a model must beat: the mean count, and a blob filter."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from PIL import Image

from common.images import open_image
from common.inspecting import inspect_all, passed

from . import tiles
from .counts import Count, match
from .data import checked
from .scale import radius_of, side_of
from .scene import Scene, check_each, spread

_SIDE = 10  # pixels of an object's side, at the zoom that the filter works at
_SIGMAS = (1.0, 1.5, 2.2, 3.2, 4.5)
_WINDOW = 320  # the most zoomed pixels of a training image's side that the fit looks at
_FITTED_ON = 16  # training images


def hits_of(points: np.ndarray, scene: Scene) -> int:
    return int((match(points, scene.points, radius_of(scene)) >= 0).sum())


@dataclass(frozen=True)
class BlobFilter:
    """Peaks of a difference of Gaussians, on a weighted sum of red, green and blue."""

    zoom: float
    sigma: float
    weights: Sequence[float]
    threshold: float

    def locate(self, image: Image.Image) -> Count:
        def respond(tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            response = _band(tile @ np.array(self.weights), self.sigma)
            return response, response

        return tiles.locate(image, self.zoom, respond, self.threshold, margin=32, radius=2)

    def score(self, scenes: Sequence[Scene]) -> tuple[list[float], int]:
        """Return each scene's count, and the hits in all. Every process must call this."""

        def inspect(scene: Scene) -> tuple[float, int]:
            found = self.locate(open_image(scene.image))
            return found.total, hits_of(found.points, scene)

        def about(scene: Scene) -> list[Any]:
            return [scene.checksum, f"{self} {radius_of(scene)}"]

        results = inspect_all(scenes, inspect, "blobs 1", about)
        counts, hits = zip(*map(passed, results), strict=True)
        return list(counts), sum(hits)


def _band(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Filter [h, w] or [h, w, 3]."""
    narrow = scipy.ndimage.gaussian_filter(pixels, sigma, mode="nearest", axes=(0, 1))
    wide = scipy.ndimage.gaussian_filter(pixels, 1.6 * sigma, mode="nearest", axes=(0, 1))
    return np.asarray(narrow - wide)


def fit_blob_filter(scenes: Sequence[Scene]) -> BlobFilter | None:
    """Return the filter that finds most objects in checked scenes while its count is right."""
    scenes = [scene for scene in scenes if len(scene.points)]
    if not scenes:
        return None
    zoom = _SIDE / side_of(np.concatenate([scene.boxes for scene in scenes]))
    windows, truths = zip(*(_window(scene, zoom) for scene in scenes), strict=True)

    candidates = []
    for sigma in _SIGMAS:
        bands = [_band(window, sigma) for window in windows]
        for weights in _colour_weights(bands, truths):
            hits, threshold = _try([band @ weights for band in bands], truths)
            candidates.append((hits, BlobFilter(zoom, sigma, weights.tolist(), threshold)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _window(scene: Scene, zoom: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a part of the zoomed image around an object, and the points in it."""
    image = open_image(scene.image)
    size = np.array(tiles.zoomed_size(image, zoom))
    points = (scene.points * size / image.size).clip(0, size - 0.01)
    sides = np.minimum(size, _WINDOW)
    start = (points[len(points) // 2] - sides / 2).clip(0, size - sides).round().astype(int)
    end = start + sides
    is_inside = ((points >= start) & (points < end)).all(1)
    pixels = tiles.cut(image, zoom, (start[0], start[1], end[0], end[1]))
    return pixels.astype(float), points[is_inside] - start


def _colour_weights(bands: Sequence[np.ndarray], truths: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the colour in which objects stand out, plainly and against the usual variation."""
    at_objects = [
        band[points[:, 1].astype(int), points[:, 0].astype(int)]
        for band, points in zip(bands, truths, strict=True)
    ]
    contrast = np.concatenate(at_objects).mean(0)
    everywhere = np.concatenate([band.reshape(-1, 3) for band in bands])
    covariance = everywhere.T @ everywhere / len(everywhere) + 0.01 * np.eye(3)
    return [contrast, np.linalg.solve(covariance, contrast)]


def _try(responses: Sequence[np.ndarray], truths: Sequence[np.ndarray]) -> tuple[int, float]:
    """Return the hits at the threshold that leaves as many peaks as there are objects, and it."""
    peaks = []
    for response in responses:
        points, indices = tiles.find_peaks(response, radius=2)
        peaks.append((points, response[indices]))

    ranked = np.sort(np.concatenate([heights for _, heights in peaks]))[::-1]
    objects = sum(map(len, truths))
    threshold = float(ranked[objects - 1 : objects + 1].mean()) if len(ranked) > objects else 0.0
    hits = 0
    for (points, heights), truth in zip(peaks, truths, strict=True):
        hits += int((match(points[heights > threshold], truth, _SIDE / 2) >= 0).sum())
    return hits, threshold


def fit_baselines(scenes: Sequence[Scene], object_size: float | None) -> dict[str, Any]:
    """Return both baselines of labelled scenes in plain values. Every process must call this."""
    some = spread(scenes, _FITTED_ON)
    readable = [scene for scene in check_each(some) if isinstance(scene, Scene)]
    blobs = fit_blob_filter(checked(readable, object_size, skip_bad=True))
    return {
        "mean_count": float(np.mean([len(scene.points) for scene in scenes])),
        "blob_filter": dataclasses.asdict(blobs) if blobs else None,
    }


def score_baselines(baselines: dict[str, Any], scenes: Sequence[Scene]) -> dict[str, Any]:
    """Return the scores of each on checked scenes, by its name. Every process must call this."""
    from .metrics import count_scores, point_scores  # `evaluate` takes seconds to import

    truths = [float(len(scene.points)) for scene in scenes]
    scores = {"mean count": count_scores([baselines["mean_count"]] * len(truths), truths)}
    if baselines["blob_filter"]:
        counts, hits = BlobFilter(**baselines["blob_filter"]).score(scenes)
        scores["blob filter"] = count_scores(counts, truths)
        scores["blob filter"] |= point_scores(hits, sum(counts), sum(truths))
    return scores
