"""Generated videos in YouCook2-Interactions' layout: moving shapes, and a sentence for each."""

from __future__ import annotations

import csv
import json
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from common.video import write_video

from .readers import youcook

_SIZE, _SHAPE, _STEP = 64, 16, 2  # in pixels: a frame, a shape, and its move in a second
_SECONDS, _SCENES = 3, 10  # of a scene; in a video
_COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 210, 60),
    "blue": (60, 90, 250),
    "yellow": (240, 230, 50),
    "purple": (200, 60, 230),
    "white": (240, 240, 240),
}
_KINDS = "ball", "box", "cone"
_VERBS = "moves", "slides"
_MOVES = [(1, 0), (0, 1)]
_ENCODING = {"g": str(_SECONDS), "preset": "ultrafast", "threads": "1"}


def generate(folder: Path, train: int, held_out: int) -> None:
    """Write `train` scenes with two sentences each, and `held_out` ones with boxes and a query."""
    database: dict[str, Any] = {}
    segments, queries = [], []
    boxes: dict[str, dict[int, list[int]]] = defaultdict(dict)

    for stream, (subset, count) in enumerate({"training": train, "validation": held_out}.items()):
        for first in range(0, count, _SCENES):
            name = f"{subset}_{first // _SCENES}"
            frames: list[Image.Image] = []
            notes: list[dict[str, Any]] = []

            for index in range(first, min(first + _SCENES, count)):
                images, sentences, corners = _scene(np.random.default_rng([stream, index]))
                start = len(frames) + 1  # the pointing game begins a second early
                end = len(frames) + _SECONDS
                frames += images
                for sentence in sentences[:2]:
                    notes.append({"segment": [start, end], "sentence": sentence, "id": len(notes)})
                if subset == "validation":
                    segments.append((name, start, end))
                    boxes[name] |= {start + second: corners[second] for second in range(2)}
                    queries.append([name, start, end, " and ".join(sentences)])

            database[name] = {"subset": subset, "annotations": notes}
            write_video(folder / subset / f"{name}.mp4", frames, 1, **_ENCODING)

    (folder / youcook.LABELS).write_text(json.dumps({"database": database}))
    (folder / youcook.SEGMENTS).write_bytes(pickle.dumps(segments))
    (folder / youcook.BOXES).write_bytes(pickle.dumps(dict(boxes)))
    with (folder / youcook.QUERIES).open("w", newline="") as file:
        csv.writer(file).writerows([["video_id", "start", "end", "text"], *queries])


def _scene(rng: np.random.Generator) -> tuple[list[Image.Image], list[str], list[list[int]]]:
    """Return the frames, a sentence for each shape, and the first shape's box in each frame."""
    count = int(rng.integers(2, 4))
    reach = _SHAPE + _STEP * (_SECONDS - 1)
    while True:  # until no two shapes can meet
        places = rng.integers(0, _SIZE - reach + 1, (count, 2))
        distances = np.abs(places[:, None] - places).max(-1)
        if (distances + reach * np.eye(count) >= reach).all():
            break

    # No word may fit two shapes of a scene, or its attention would rightly go to both.
    colours = rng.choice(list(_COLOURS), count, replace=False)
    kinds = rng.choice(list(_KINDS), count, replace=False)
    shapes = list(zip(colours, kinds, rng.choice(_MOVES, count), places, strict=True))
    noise = rng.integers(10, 50, (16, 16, 3), dtype=np.uint8)
    ground = Image.fromarray(noise).resize((_SIZE, _SIZE))

    frames, corners = [], []
    for second in range(_SECONDS):
        frames.append(ground.copy())
        canvas = ImageDraw.Draw(frames[-1])
        for colour, kind, move, place in reversed(shapes):
            x1, y1 = (place + _STEP * second * move).tolist()
            x2, y2 = x1 + _SHAPE - 1, y1 + _SHAPE - 1
            if kind == "cone":
                canvas.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], _COLOURS[colour])
            elif kind == "ball":
                canvas.ellipse([x1, y1, x2, y2], _COLOURS[colour])
            else:
                canvas.rectangle([x1, y1, x2, y2], _COLOURS[colour])
        corners.append([x1, y1, x2, y2])

    sentences = [f"the {colour} {kind} {rng.choice(_VERBS)}" for colour, kind, *_ in shapes]
    return frames, sentences, corners
