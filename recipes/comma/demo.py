"""Generated videos in the layout of YouCook2 and its Interactions: moving shapes, and sentences that name one each."""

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

from .readers import INTERACTION_BOXES, INTERACTION_SEGMENTS, YOUCOOK_LABELS, YOUCOOK_QUERIES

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
_KINDS, _VERBS, _MOVES = ("ball", "box", "cone"), ("moves", "slides"), [(1, 0), (0, 1)]


def generate(folder: Path, train: int, held_out: int) -> None:
    """Write `train` scenes with two sentences each, and `held_out` scenes with boxes and a query for retrieval."""
    database: dict[str, Any] = {}
    segments, queries = [], []
    boxes: dict[str, dict[int, list[int]]] = defaultdict(dict)
    for stream, (subset, count) in enumerate({"training": train, "validation": held_out}.items()):
        for first in range(0, count, _SCENES):
            name, frames, notes = f"{subset}_{first // _SCENES}", list[Image.Image](), []
            for index in range(first, min(first + _SCENES, count)):
                pictures, sentences, corners = _scene(np.random.default_rng([stream, index]))
                start, end = (
                    len(frames) + 1,
                    len(frames) + _SECONDS,
                )  # the pointing game begins a second early
                frames += pictures
                notes += [
                    {"segment": [start, end], "sentence": sentence} for sentence in sentences[:2]
                ]
                if subset == "validation":
                    segments.append((name, start, end))
                    boxes[name] |= {start + second: corners[second] for second in range(2)}
                    queries.append([name, start, end, " and ".join(sentences)])
            database[name] = {
                "subset": subset,
                "annotations": [note | {"id": n} for n, note in enumerate(notes)],
            }
            write_video(
                folder / subset / f"{name}.mp4",
                frames,
                1,
                g=str(_SECONDS),
                preset="ultrafast",
                threads="1",
            )
    (folder / YOUCOOK_LABELS).write_text(json.dumps({"database": database}))
    (folder / INTERACTION_SEGMENTS).write_bytes(pickle.dumps(segments))
    (folder / INTERACTION_BOXES).write_bytes(pickle.dumps(dict(boxes)))
    with (folder / YOUCOOK_QUERIES).open("w", newline="") as file:
        csv.writer(file).writerows([["video_id", "start", "end", "text"], *queries])


def _scene(rng: np.random.Generator) -> tuple[list[Image.Image], list[str], list[list[int]]]:
    """Return the frames, a sentence for each shape, and the first shape's box in each frame."""
    count, reach = int(rng.integers(2, 4)), _SHAPE + _STEP * (_SECONDS - 1)
    while True:
        places = rng.integers(0, _SIZE - reach + 1, (count, 2))
        if (np.abs(places[:, None] - places).max(-1) + reach * np.eye(count) >= reach).all():
            break
    # No word may fit two shapes of a scene, or its attention would rightly go to the other one as well.
    colours, kinds = (rng.choice(list(words), count, replace=False) for words in (_COLOURS, _KINDS))
    shapes = list(zip(colours, kinds, rng.choice(_MOVES, count), places, strict=True))
    ground = Image.fromarray(rng.integers(10, 50, (16, 16, 3), dtype=np.uint8)).resize(
        (_SIZE, _SIZE)
    )
    frames, corners = [], []
    for second in range(_SECONDS):
        frames.append(ground.copy())
        canvas = ImageDraw.Draw(frames[-1])
        for colour, kind, move, place in reversed(shapes):
            x1, y1 = (place + _STEP * second * move).tolist()
            x2, y2 = x1 + _SHAPE - 1, y1 + _SHAPE - 1
            if kind == "cone":
                canvas.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], _COLOURS[colour])
            else:
                (canvas.ellipse if kind == "ball" else canvas.rectangle)(
                    [x1, y1, x2, y2], _COLOURS[colour]
                )
        corners.append([x1, y1, x2, y2])
    return (
        frames,
        [f"the {colour} {kind} {rng.choice(_VERBS)}" for colour, kind, *_ in shapes],
        corners,
    )
