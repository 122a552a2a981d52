"""Opening the images that people really have."""

from __future__ import annotations

import io
import logging
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from . import channels, files
from .errors import UserError, first_line
from .tiff import Planes, read_tiff

log = logging.getLogger(__name__)

# Pillow also lists documents, icons, videos, and data that it cannot decode. PFM holds depth.
_NO_IMAGES = {"BUFR", "CUR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "MPEG", "PALM", "PDF", "WMF"}
IMAGE_SUFFIXES = frozenset(
    suffix
    for suffix, kind in Image.registered_extensions().items()
    if kind not in _NO_IMAGES and suffix != ".pfm"
)
_UNREAD_SUFFIXES = frozenset(
    {".heic", ".heif", ".jxl", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
    | {".czi", ".nd2", ".lif", ".lsm", ".svs", ".ndpi", ".dcm"}
)
MOST_PIXELS = 175_000_000
_MOST_CHANNELS = 16  # of an array; more are taken for a mistake in its axes
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Checks decode in several threads, which take turns at images of more pixels than this.
_LARGE = 20_000_000
_turn = threading.Lock()
# The allocator keeps blocks of Pillow's usual 16 MB for each thread, but frees larger ones.
Image.core.set_block_size(64 << 20)
# Pillow would warn from half of our limit on, and past it we have our own message.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# What Pillow's plugins and imagecodecs raise for a damaged file
_DAMAGE = (OSError, SyntaxError, ValueError, RuntimeError, EOFError, LookupError, TypeError)


class Array(Protocol):
    """A NumPy array or a tensor."""

    def __array__(self) -> np.ndarray: ...


ImageLike = str | os.PathLike[str] | Image.Image | Array


class ImageSource(Protocol):
    """A `Path`, or an image stored inside a table. `str` of it names it in messages."""

    def read_bytes(self) -> bytes: ...


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def images_among(paths: Iterable[Path]) -> list[Path]:
    """Return the images, and warn of those in a format that is not read."""
    paths = list(paths)
    unread = [path for path in paths if path.suffix.lower() in _UNREAD_SUFFIXES]
    if unread:
        log.warning(
            f"{len(unread)} image(s) are left out, such as {unread[0]}; "
            "save them as TIFF, PNG or JPEG"
        )
    return list(filter(is_image, paths))


def read_source(source: ImageSource) -> bytes:
    return files.read_bytes(source) if isinstance(source, Path) else source.read_bytes()


def size_on_disk(source: ImageSource) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source.read_bytes())


def open_image(source: ImageSource, content: bytes | None = None) -> Image.Image:
    """Return the image upright and in 8-bit RGB. Pass `content` if it has been read already."""
    with _decoding(source, content) as image:
        if isinstance(image, Planes):
            return _from_planes(image, source)
        return _decoded(image, source)


def open_map(source: ImageSource) -> Image.Image:
    """Return an image upright and with its values as they are stored, as a mask needs them."""
    with _decoding(source, None) as image:
        if not isinstance(image, Planes):
            return image

        values = image.values
        if len(values) == 1:
            is_known = values.dtype in (np.uint8, np.uint16)
            wide = np.float32 if values.dtype.kind == "f" else np.int32
            stored = Image.fromarray(values[0] if is_known else values[0].astype(wide))
        else:
            stored = Image.fromarray(channels.to_rgb(values, image.is_colour))
        return _turned(stored, image.orientation)


def stored_shape(source: ImageSource) -> tuple[int, int, int]:
    """Return the width, height and EXIF orientation, if possible from the header alone."""
    file = source if isinstance(source, Path) and files.is_file(source) else None
    unreadable = *_DAMAGE, Image.DecompressionBombError
    with suppress(*unreadable), Image.open(file or io.BytesIO(read_source(source))) as image:
        if image.format != "TIFF":
            return *image.size, _orientation(image)

    with _decoding(source, None) as decoded:  # which also says what is wrong
        if isinstance(decoded, Planes):
            return decoded.values.shape[2], decoded.values.shape[1], decoded.orientation
        return *decoded.size, 1


@contextmanager
def _decoding(source: ImageSource, content: bytes | None) -> Iterator[Image.Image | Planes]:
    """Yield an upright image, or else the planes of one that Pillow would not read whole."""
    if content is None:
        content = read_source(source)
    try:
        planes = read_tiff(content, source, MOST_PIXELS)
        if planes is not None:
            yield planes
            return

        image = Image.open(io.BytesIO(content))
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        with _turn if image.width * image.height > _LARGE else nullcontext():
            if image.format == "PNG" and content[24] == 16 and len(image.getbands()) > 1:
                import imagecodecs

                values = np.moveaxis(imagecodecs.png_decode(content), 2, 0)
                yield Planes(values, len(values) > 2, len(values) != 3, _orientation(image))
            else:
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
                yield image
    except UnidentifiedImageError:
        raise UserError(f"{source}: not an image") from None
    except Image.DecompressionBombError:
        raise UserError(
            f"{source}: the image is past the limit of {MOST_PIXELS / 1e6:g} megapixels"
        ) from None
    except _DAMAGE as error:
        raise UserError(
            f"{source}: the image is damaged or cut short ({first_line(error)})"
        ) from None


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG" and "exif" not in image.info:  # asking would decode it
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    if orientation != 1:
        image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _decoded(image: Image.Image, source: object) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return _from_planes(Planes(np.asarray(image)[None], False, False, 1), source)
    if channels.chosen_channels():
        image = image.convert("RGB") if image.mode in ("P", "1") else image
        bands = np.atleast_3d(np.asarray(image))
        return _from_planes(Planes(np.moveaxis(bands, 2, 0), False, False, 1), source)

    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        return _on_white(image, image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_planes(planes: Planes, source: object) -> Image.Image:
    values, is_colour, has_alpha, orientation = planes
    if channels.chosen_channels():
        values = channels.picked(values, source)
        is_colour = is_colour and len(values) == 3
        has_alpha = False

    # Programs also call a microscope's fourth channel alpha. A real one is opaque somewhere.
    opaque = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
    if has_alpha and values[-1].max() == opaque:
        image = Image.fromarray(channels.to_rgb(values[:-1], is_colour))
        alpha = np.rint(values[-1].clip(0) * np.float32(255 / opaque)).astype(np.uint8)
        image = _on_white(image, Image.fromarray(alpha))
    else:
        image = Image.fromarray(channels.to_rgb(values, is_colour and len(values) == 3))
    return _turned(image, orientation)


def _on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


def as_image(picture: ImageLike, chosen: Sequence[int] = ()) -> Image.Image:
    """Return a path, a PIL image, an array or a tensor in RGB, scaled as such a file would be.

    `chosen` are the channels to use, from 1.
    """
    if isinstance(picture, str | os.PathLike):
        with channels.choosing_channels(chosen) if chosen else nullcontext():
            return open_image(Path(picture).expanduser())

    # An image in memory may have been through a run's --channels already.
    with channels.choosing_channels(chosen):
        if isinstance(picture, Image.Image):
            return _decoded(picture, "the image")
        return _from_planes(_planes_of(picture), "the image")


def _planes_of(array: Any) -> Planes:
    """Take [H, W], [H, W, C] or [C, H, W], where the channels are the shorter of the two ends."""
    is_tensor = hasattr(array, "detach")
    if is_tensor:
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() else array  # NumPy has no bfloat16
    elif not hasattr(array, "__array__"):
        raise UserError(
            f"an image is a path, a PIL image, an array or a tensor, not a {type(array).__name__}"
        )

    values = np.asarray(array)
    shape = list(values.shape)
    if values.dtype.kind not in "buif":
        raise UserError(f"an image holds numbers, but this array holds {values.dtype}")
    if values.ndim == 2:
        values = values[None]
    elif values.ndim == 3 and (shape[2] < shape[0] or (shape[2] == shape[0] and not is_tensor)):
        values = np.moveaxis(values, 2, 0)
    if values.ndim != 3 or not values.size or len(values) > _MOST_CHANNELS:
        raise UserError(
            f"an array of shape {shape} is no image: expected [H, W], [H, W, C] or [C, H, W], "
            f"with up to {_MOST_CHANNELS} channels"
        )
    return Planes(values, len(values) in (3, 4), len(values) == 4, 1)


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
