"""The answer for one image, and how its points are compared with the ground truth."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy


@dataclass
class Count:
    """`points` [N, 2] are x, y in the image's own pixels, with `confidences` [N] from 0 to 1.

    `total` is N, unless the model predicts a density: then it is the density's sum.
    """

    total: float = 0
    points: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    confidences: np.ndarray = field(default_factory=lambda: np.zeros(0))
    density: np.ndarray | None = None  # [H, W] as the image is, if it was asked for
    errors: list[float] | None = None  # of a labelled image, for its method's validation losses

    def as_row(self) -> dict[str, Any]:
        return {
            "count": self.total,
            "points": self.points.astype(float).round(2).tolist(),
            "confidences": self.confidences.astype(float).round(3).tolist(),
        }


def object_rows(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return a flat row for each object of a row of predictions.jsonl."""
    names = {name: row[name] for name in ("image", "category") if name in row}
    return [
        names | {"x": x, "y": y, "confidence": confidence}
        for (x, y), confidence in zip(row["points"], row["confidences"], strict=True)
    ]


def match(found: np.ndarray, truth: np.ndarray, radius: float) -> np.ndarray:
    """Pair as many points as can be, one to one and at most `radius` apart.

    Return, for each of `found` [N, 2], the index of its partner in `truth` [M, 2], or -1.
    """
    if not len(found) or not len(truth):
        return np.full(len(found), -1)
    # A whole slide has too many objects for a table of all distances.
    near = scipy.spatial.KDTree(found).sparse_distance_matrix(
        scipy.spatial.KDTree(truth), radius, output_type="ndarray"
    )
    pairs = near["i"].astype(np.int32), near["j"].astype(np.int32)
    graph = scipy.sparse.csr_array((np.ones(len(near)), pairs), shape=(len(found), len(truth)))
    return np.asarray(scipy.sparse.csgraph.maximum_bipartite_matching(graph, perm_type="column"))
