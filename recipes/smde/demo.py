"""Generated scenes, laid out as a user's recordings: a stereo rig passes boards before a wall."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import scipy
from PIL import Image

HEIGHT, WIDTH = 48, 128
FOCAL = 76.0
CENTRE = 63.5, 15.5
BASELINE = 0.5
DEPTH_SCALE = 256
CAMERA = f"fx: {FOCAL}\ncx: {CENTRE[0]}\ncy: {CENTRE[1]}\nbaseline: {BASELINE}\n"
_EYE_LEVEL = 1.5


def generate(folder: Path, train: int, held_out: int, frames: int) -> None:
    """Write `train` scenes of `frames` pairs, and for val and test `held_out` pairs with depth."""
    folder.mkdir(parents=True)
    (folder / "camera.yaml").write_text(CAMERA)

    counts = {"train": train, "val": held_out, "test": held_out}
    for stream, (split, count) in enumerate(counts.items()):
        length = frames if split == "train" else 1
        for index in range(count):
            scene = Scene(np.random.default_rng([stream, index]))
            _record(scene, folder / split / f"scene_{index:04d}", length, split != "train")


def _record(scene: Scene, folder: Path, frames: int, with_depth: bool) -> None:
    for number in range(frames):
        x, z = scene.velocity * (number - frames // 2)
        left, depth = scene.render(x, z)
        right, _ = scene.render(x + BASELINE, z)
        images = {"left": left, "right": right}
        if with_depth:
            images["depth"] = Image.fromarray(np.rint(DEPTH_SCALE * depth).astype(np.uint16))

        for name, image in images.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            image.save(folder / name / f"{number:03d}.png", compress_level=1)


class Scene:
    """Upright rectangles on a floor. Where each meets the floor tells its distance in one image."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.velocity = np.array([0.3, 0.2]) * rng.uniform(0.8, 1.2)

        # A board is its distance, middle, half width and height. The first is the wall.
        self.boards = [(rng.uniform(11, 18), 0.0, 100.0, 100.0)]
        for distance in rng.uniform(3.8, 9, rng.integers(2, 5)):
            middle = distance * rng.uniform(-0.7, 0.7)
            self.boards.append((distance, middle, rng.uniform(0.5, 1), rng.uniform(1.4, 2.6)))

        floor = rng.uniform(0.4, 0.6) * np.array([1, 0.9, 0.7])
        wall = rng.uniform(0.6, 0.8) * np.array([0.7, 0.85, 1])
        painted = [rng.permutation([0.85, 0.2, rng.random()]) for _ in self.boards[1:]]
        self.colours = np.array([floor, wall, *painted])

        layers = [
            scipy.ndimage.gaussian_filter(rng.normal(size=(64, 64)), blur, mode="wrap")
            for blur in (1.2, 4)
        ]
        self.texture = sum(layer / layer.std() for layer in layers)

    def render(self, x: float, z: float, turn: float = 0.0) -> tuple[Image.Image, np.ndarray]:
        """Return the image and the depth [H, W] of a camera at (x, z), turned by some radians."""
        right, down = np.meshgrid(
            (np.arange(WIDTH) - CENTRE[0]) / FOCAL, (np.arange(HEIGHT) - CENTRE[1]) / FOCAL
        )
        ahead = np.cos(turn) - right * np.sin(turn)  # the world's z for each metre of depth
        right, down = (right * np.cos(turn) + np.sin(turn)) / ahead, down / ahead

        depth, surface = _EYE_LEVEL / down.clip(1e-6), np.zeros((HEIGHT, WIDTH), int)
        for number, (distance, middle, half_width, height) in enumerate(self.boards, 1):
            away = distance - z
            hit = (
                (away < depth)
                & (abs(x + right * away - middle) < half_width)
                & (down * away > _EYE_LEVEL - height)
            )
            depth[hit], surface[hit] = away, number
        # Far surfaces get coarser patterns, which would otherwise alias.
        grain = np.array([10, *(55 / board[0] for board in self.boards)])[surface]
        along = np.where(surface, down * depth * grain, 45 * np.log((z + depth).clip(1e-3)))
        shade = scipy.ndimage.map_coordinates(
            self.texture,
            [along + 17 * surface, (x + right * depth) * grain],
            order=1,
            mode="grid-wrap",
        )
        pixels = (self.colours[surface] * (1 + 0.2 * shade[..., None])).clip(0, 1)
        return Image.fromarray(np.rint(255 * pixels).astype(np.uint8)), depth / ahead
