"""Opening the images that people really have."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
_LARGE = 20_000_000
_turn = threading.Lock()
# The allocator keeps blocks of Pillow's usual 16 MB for each thread, but frees larger ones.
Image.core.set_block_size(64 << 20)


class ImageSource(Protocol):
    """A `Path`, or an image stored inside a table. `str` of it names it in messages."""

    def read_bytes(self) -> bytes: ...


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_source(source: ImageSource) -> bytes:
    return files.read_bytes(source) if isinstance(source, Path) else source.read_bytes()


def size_on_disk(source: ImageSource) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source.read_bytes())


def open_image(source: ImageSource, content: bytes | None = None) -> Image.Image:
    """Return the image upright and in 8-bit RGB. Pass `content` if it has been read already."""
    with _decoding(source, content) as image:
        return _decoded(image)


def open_map(source: ImageSource) -> Image.Image:
    """Return an image upright and with its values as they are stored, as a mask needs them."""
    with _decoding(source, None) as image:
        return image


@contextmanager
def _decoding(source: ImageSource, content: bytes | None) -> Iterator[Image.Image]:
    if content is None:
        content = read_source(source)
    try:
        image = Image.open(io.BytesIO(content))
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        with _turn if image.width * image.height > _LARGE else nullcontext():
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            yield image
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
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(np.array(image, dtype=np.float32))
    elif image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")


def as_image(picture: str | Path | Image.Image) -> Image.Image:
    """Return an RGB image from a path, or from one that is open already."""
    if isinstance(picture, Image.Image):
        return picture.convert("RGB")
    return open_image(Path(picture).expanduser())


def with_mask(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Return an RGB image tinted by a mask of any size. Each value but 0 has its own colour."""
    from matplotlib import colormaps

    mask = mask.resize(image.size, Image.Resampling.NEAREST)
    if len(mask.getbands()) > 1:  # its colours are its classes
        colours = np.asarray(mask.convert("RGB"))
        marked = colours.any(-1)
    else:
        values = np.asarray(mask).astype(int)
        colours = colormaps["tab10"](values % 10, bytes=True)[..., :3]
        marked = values != 0
    opacity = Image.fromarray(np.uint8(150) * marked)
    return Image.composite(Image.fromarray(colours), image, opacity)


def unnormalised(image: ArrayLike) -> Image.Image:
    """Return the image of [3, H, W] values that were normalised by ImageNet's statistics."""
    values = np.asarray(image).transpose(1, 2, 0) * IMAGENET_STD + IMAGENET_MEAN
    return Image.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))


def _to_8_bits(values: np.ndarray) -> Image.Image:
    # Pillow would clip at 255. Cameras store 10, 12 or 14 bits in 16, so take the least range
    # that holds the image.
    if not np.isfinite(values.sum()):
        np.nan_to_num(values, copy=False)
    peak = float(values.max())
    white = next((level for level in (1, 255, 1023, 4095, 16383, 65535) if peak <= level), peak)
    np.maximum(values, 0, out=values)
    values *= 255 / white
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))
