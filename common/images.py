"""Opening the pictures that people really have."""

from __future__ import annotations

import io
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps, UnidentifiedImageError

from . import files
from .errors import UserError, first_line

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
MOST_PIXELS = 175_000_000  # just below where Pillow itself refuses
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Checks decode in several threads, which take turns at images of more pixels than this.
_LARGE, _turn = 20_000_000, threading.Lock()
# The allocator would keep blocks of Pillow's usual 16 MB for each thread that has used them, but frees larger ones.
Image.core.set_block_size(64 << 20)


class ImageSource(Protocol):
    """A `Path`, or a picture stored inside a table. `str` of it names it in messages."""

    def read_bytes(self) -> bytes: ...


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_source(source: ImageSource) -> bytes:
    return files.read_bytes(source) if isinstance(source, Path) else source.read_bytes()


def size_on_disk(source: ImageSource) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source.read_bytes())


def open_image(source: ImageSource, content: bytes | None = None) -> Image.Image:
    """Return the picture upright and in 8-bit RGB. Pass `content` if the source has been read already."""
    try:
        image: Image.Image = Image.open(
            io.BytesIO(read_source(source) if content is None else content)
        )
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        with _turn if image.width * image.height > _LARGE else nullcontext():
            return _decoded(image)
    except UnidentifiedImageError:
        raise UserError(f"{source}: not an image") from None
    except Image.DecompressionBombError:
        raise UserError(
            f"{source}: the image is past the limit of {MOST_PIXELS / 1e6:g} megapixels"
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{source}: the image is damaged or cut short ({first_line(error)})"
        ) from None


def _decoded(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(np.array(image, dtype=np.float32))
    elif image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")


def as_image(picture: str | Path | Image.Image) -> Image.Image:
    """Return an RGB picture from a path, or from one that is open already."""
    return (
        picture.convert("RGB")
        if isinstance(picture, Image.Image)
        else open_image(Path(picture).expanduser())
    )


def unnormalised(image: ArrayLike) -> Image.Image:
    """Return the picture of [3, H, W] values that were normalised by ImageNet's statistics."""
    values = np.asarray(image).transpose(1, 2, 0) * IMAGENET_STD + IMAGENET_MEAN
    return Image.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))


def _to_8_bits(values: np.ndarray) -> Image.Image:
    # Pillow would clip at 255. Cameras store 10, 12 or 14 bits in 16, so take the least range that holds the picture.
    if not np.isfinite(values.sum()):
        np.nan_to_num(values, copy=False)
    peak = float(values.max())
    white = next((level for level in (1, 255, 1023, 4095, 16383, 65535) if peak <= level), peak)
    np.maximum(values, 0, out=values)
    values *= 255 / white
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))
