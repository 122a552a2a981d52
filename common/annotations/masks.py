"""An image of the objects: dots in any colours, or a mask in which each object has a value."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import scipy
from PIL import Image

from ..errors import UserError
from ..images import open_map
from .record import Annotated, Mark

_AROUND = np.ones((3, 3), bool)  # pixels that meet at a corner touch
_VOC_VOID = (224, 224, 192)  # the outline around each object of its masks
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe", ".avif")


def read_mask(path: Path) -> list[Annotated]:
    image = open_map(path)
    is_lossy = path.suffix.lower() in _LOSSY_SUFFIXES
    values, strength = _foreground(image, is_lossy)

    if not strength.any() and image.convert("RGBA").getpixel((0, 0)) == (255,) * 4:
        raise UserError(
            f"{path}: it is all white, which may be no objects or no background; "
            "for none, make it all black, as with bright dots on black"
        )

    # A mask may be full too, but it is flat. A blurred map of dots is faint in most places.
    is_full = np.mean(strength > max(strength.max() / 8, 16 * is_lossy)) > 0.5
    if is_full and np.mean(values[:, 1:] == values[:, :-1]) < 0.5:
        raise UserError(f"{path}: expected dots on a plain background, or a mask of the objects")

    if is_lossy:
        objects = _lossy_dots(strength)
    else:
        objects = _objects(values, strength, is_numbered=len(image.getbands()) == 1)

    areas = np.bincount(objects.ravel())[1:]
    found = np.flatnonzero(areas) + 1
    if len(found) and np.median(areas[found - 1]) == 1:  # a pixel each, even where two touch
        rows_columns = np.argwhere(objects)
    else:
        rows_columns = np.reshape(
            scipy.ndimage.center_of_mass(objects > 0, objects, found), (-1, 2)
        )
        # A dot with a rim in another colour is two patches about one centre.
        _, firsts = np.unique(rows_columns.round(1), axis=0, return_index=True)
        rows_columns = rows_columns[np.sort(firsts)]

    marks = [Mark("", (x + 0.5, y + 0.5)) for y, x in rows_columns.tolist()]
    return [Annotated("", str(path), marks, size=image.size)]


def _foreground(image: Image.Image, is_lossy: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return [H, W] twice: a number for each value or colour, and how far it is from the ground.

    Both are 0 on the ground.
    """
    if image.mode.startswith(("I", "F")):
        stored = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
        strength = np.abs(stored - np.float64(_ground(stored, light=65535)))
        numbers = np.unique(stored, return_inverse=True)[1].reshape(stored.shape) + 1
        return np.where(strength > 0, numbers, 0), strength

    pixels = np.asarray(image.convert("RGBA"), np.int32)
    colours, alpha = pixels[..., :3], pixels[..., 3]
    numbers = colours @ np.array([1 << 16, 1 << 8, 1], np.int32)
    if np.mean(alpha == 0) > 0.25:  # a layer of its own, on which black is a colour too
        return np.where(alpha > 0, numbers + 1 + (alpha // 2 << 24), 0), alpha

    # JPEG's noise is taken off first.
    ground = int(_ground(numbers & 0xC0C0C0 if is_lossy else numbers, light=1 << 7))
    if is_lossy and ground:
        ground = int(np.median(colours, (0, 1)).round() @ [1 << 16, 1 << 8, 1])
    strength = np.abs(colours - [ground >> 16, ground >> 8 & 255, ground & 255]).max(-1)
    if image.mode == "P":
        strength[(colours == _VOC_VOID).all(-1)] = 0
    return np.where(strength > 0, numbers + 1, 0), strength


def _ground(values: np.ndarray, light: int) -> float:
    """Return the background's value: 0, unless a `light` one fills the image and its border."""
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    kinds, counts = np.unique(border, return_counts=True)
    usual = kinds[counts.argmax()]
    if np.mean(values == usual) <= 0.5:
        return 0.0
    is_paper = usual >= light and counts.max() > 0.75 * len(border)
    return float(usual) if is_paper or values.all() else 0.0


def _objects(values: np.ndarray, strength: np.ndarray, is_numbered: bool) -> np.ndarray:
    """Return [H, W] in which each object has a number of its own."""
    blobs, count = scipy.ndimage.label(values, _AROUND)
    if not count:
        return np.asarray(blobs)

    patches = _patches(values)
    areas = np.bincount(patches.ravel())[1:]
    if len(areas) >= 2 * count and np.median(areas) <= 4:
        # The blobs fade through many values, as soft brushes and blurred dots do.
        # Each ends at half of its own height, and what stays faint is noise.
        heights = scipy.ndimage.maximum(strength, blobs, np.arange(count + 1))[blobs]
        cores = (strength > heights / 2) & (heights > strength.max() / 4)
        return np.asarray(scipy.ndimage.label(cores, _AROUND)[0])

    # Where values number the objects, an object may be in pieces. Classes have many patches each.
    marked = patches > 0
    owners = np.zeros(patches.max() + 1, values.dtype)
    owners[patches[marked]] = values[marked]
    _, numbers, pieces = np.unique(owners, return_inverse=True, return_counts=True)
    are_dots = np.median(areas) == 1
    enough = 3 if is_numbered else 8
    if len(pieces) > enough and np.mean(pieces[1:] == 1) >= 2 / 3 and not are_dots:
        return np.asarray(numbers[patches])
    return patches


def _patches(values: np.ndarray) -> np.ndarray:
    """Number the connected areas of one value, from 1."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # Runs of one value along a row are joined with those that they touch in the next.
    begins = np.diff(values, prepend=0) != 0
    runs = np.cumsum(begins & (values != 0), dtype=np.int32).reshape(values.shape) * (values != 0)
    links = []
    whole, left, right = slice(None), slice(None, -1), slice(1, None)
    for upper, lower in ((whole, whole), (left, right), (right, left)):
        above, below = np.s_[:-1, upper], np.s_[1:, lower]
        touch = (values[above] == values[below]) & (begins[above] | begins[below])
        links.append([runs[above][touch], runs[below][touch]])

    starts, ends = np.hstack(links)
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(runs.max() + 1,) * 2)
    return np.asarray(connected_components(graph, directed=False)[1][runs])


def _lossy_dots(strength: np.ndarray) -> np.ndarray:
    """JPEG leaves faint noise around a dot, so a dark dot counts only away from bright ones."""
    bright = strength > 128
    blobs, count = scipy.ndimage.label(strength > 48, _AROUND)
    numbers = np.arange(count + 1)
    beside_bright = scipy.ndimage.maximum(scipy.ndimage.maximum_filter(bright, 5), blobs, numbers)
    is_dark_dot = ~beside_bright & (scipy.ndimage.maximum(strength, blobs, numbers) > 72)
    is_dark_dot &= np.bincount(blobs.ravel()) >= 4
    return np.asarray(scipy.ndimage.label(bright | is_dark_dot[blobs], _AROUND)[0])
