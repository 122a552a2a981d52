"""An image of bright dots on black, one on each object."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from common.errors import UserError
from common.images import open_image


def read_dots(path: Path) -> dict[str, Any]:
    dots = open_image(path)
    brightness = np.asarray(dots).max(-1)
    if path.suffix.lower() in (".jpg", ".jpeg"):
        marked = brightness > 128  # JPEG leaves faint noise around a dot
    else:
        marked = brightness > brightness.max() // 2  # a lossless mask may mark dots with 1
    if marked.mean() > 0.5:
        raise UserError(f"{path}: expected bright dots on black, but most of it is bright")

    blobs, count = ndimage.label(marked, np.ones((3, 3)))
    areas = np.bincount(blobs[marked])[1:]
    if count and np.median(areas) > 1:  # dots were painted with a brush
        rows_columns = np.array(ndimage.center_of_mass(marked, blobs, range(1, count + 1)))
    else:  # a pixel each, even where two touch
        rows_columns = np.argwhere(marked)

    pixel_centres = rows_columns[:, ::-1] + 0.5
    return {"size": dots.size, "points": pixel_centres.tolist()}
