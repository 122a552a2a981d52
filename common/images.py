"""Opening the pictures that people really have."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from . import files
from .errors import UserError, first_line

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageSource(Protocol):
    """A `Path`, or a picture stored inside a table. `str` of it names it in messages."""

    def read_bytes(self) -> bytes: ...


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_source(source: ImageSource) -> bytes:
    return files.read_bytes(source) if isinstance(source, Path) else source.read_bytes()


def open_image(source: ImageSource, content: bytes | None = None) -> Image.Image:
    """Return the picture upright and in 8-bit RGB. Pass `content` if the source has been read already."""
    try:
        image: Image.Image = Image.open(io.BytesIO(read_source(source) if content is None else content))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        raise UserError(f"{source}: not an image") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{source}: the image is damaged, cut short or too large ({first_line(error)})") from None
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(np.nan_to_num(np.asarray(image, dtype=np.float32)))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_image(picture: str | Path | Image.Image) -> Image.Image:
    """Return an RGB picture from a path, or from one that is open already."""
    return picture.convert("RGB") if isinstance(picture, Image.Image) else open_image(Path(picture).expanduser())


def _to_8_bits(values: np.ndarray) -> Image.Image:
    # Pillow would clip at 255. Cameras store 10, 12 or 14 bits in 16, so take the least range that holds the picture.
    peak = float(values.max())
    white = next((level for level in (1, 255, 1023, 4095, 16383, 65535) if peak <= level), peak)
    return Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))
