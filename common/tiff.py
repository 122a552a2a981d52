"""TIFF files that hold more than a photograph: deep values, channels, slices and pages."""

from __future__ import annotations

import io
import logging
import math
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from . import channels, files
from .errors import UserError, first_line

log = logging.getLogger(__name__)
# It logs what it then raises, or works around.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Planes(NamedTuple):
    values: np.ndarray  # [C, H, W]
    is_colour: bool  # red, green and blue, as opposed to a microscope's channels
    has_alpha: bool  # the file calls the last channel so
    orientation: int  # as in EXIF


def read_tiff(content: bytes, source: object, most_pixels: int) -> Planes | None:
    """Return the planes, or None for another kind of file or a TIFF that Pillow reads whole."""
    if not content.startswith(_SIGNATURES):
        return None
    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            return _read(file, source, most_pixels)
    except (UserError, Image.DecompressionBombError):
        raise
    except Exception as error:  # its parser's and codecs' errors have no common base
        raise ValueError(first_line(error)) from None


def _read(file: tifffile.TiffFile, source: object, most_pixels: int) -> Planes | None:
    # Smaller images in the file are thumbnails and slide labels.
    main = max(file.series, key=lambda series: series.keyframe.size)
    alike = [series for series in file.series if series.shape == main.shape]
    page = main.keyframe
    has_alpha = bool(set(page.extrasamples) - {EXTRASAMPLE.UNSPECIFIED})
    is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)

    is_one_page = len(alike) == 1 and main.size == page.size and main is file.series[0]
    bands = (1 if is_grey else 3) + has_alpha
    is_8_bits = page.bitspersample in (1, 2, 4, 8) and page.sampleformat == 1
    is_printed = page.photometric == PHOTOMETRIC.SEPARATED
    if is_one_page and (is_printed or (is_8_bits and page.samplesperpixel <= bands)):
        return None

    if page.imagewidth * page.imagelength > most_pixels:
        raise Image.DecompressionBombError
    if main.nbytes * len(alike) > files.MOST_BYTES:
        raise UserError(f"{source}: its pixels are past the limit of {files.MOST_BYTES / 1e9:g} GB")
    if main.dtype.kind not in "buif":
        raise UserError(f"{source}: its values are {main.dtype}, which no image shows")

    values, axes = main.asarray(maxworkers=1), main.axes
    if len(alike) > 1:  # pages that were appended one by one
        values = np.stack([values, *(series.asarray(maxworkers=1) for series in alike[1:])])
        axes = "I" + axes
    if axes == "QYX" and values.shape[2] <= 16 < min(values.shape[:2]):
        axes = "YXC"  # an array with its channels last, which tifffile saves as narrow pages
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        values = values.max() - values if values.dtype.kind != "b" else ~values

    orientation = int(page.tags.valueof("Orientation", 1))
    planes = _flattened(values, axes, source)
    is_colour = not is_grey and page.samplesperpixel >= 3
    if is_colour and len(planes) == page.samplesperpixel > bands and not channels.chosen_channels():
        problem = f"only red, green and blue of its {len(planes)} channels are used"
        files.warn_once(log, f"{source}: {problem}; --channels picks others")
        return Planes(planes[:3], True, False, orientation)

    has_alpha = has_alpha and len(planes) == bands
    return Planes(planes, is_colour, has_alpha, orientation)


def _flattened(values: np.ndarray, axes: str, source: object) -> np.ndarray:
    """Return [C, H, W]. `axes` has a letter for each: Z is depth, T time, and C and S channels."""
    if "Z" in axes:
        slices = values.shape[axes.index("Z")]
        files.warn_once(log, f"{source}: of its {slices} slices, each pixel's brightest is used")
        values = values.max(axes.index("Z"))
        axes = axes.replace("Z", "")

    values = np.moveaxis(values, [axes.index("Y"), axes.index("X")], [-2, -1])
    sizes = list(zip(axes.replace("Y", "").replace("X", ""), values.shape, strict=False))
    pages = math.prod(size for axis, size in sizes if axis not in "CSE")
    planes = values.reshape(-1, *values.shape[-2:])
    if pages == 1 or channels.chosen_channels():
        return planes

    # A few grey pages without a name are how most programs save channels.
    if "T" in axes or pages < len(planes) or pages > len(channels.COLOURS):
        first = " ".join(str(number + 1) for number in range(min(3, len(planes) // pages)))
        raise UserError(
            f"{source}: its {pages} pages may be separate images. Save each as a file, or choose "
            f"among its {len(planes)} planes, as with --channels {first} for the first page"
        )
    return planes
