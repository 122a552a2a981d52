"""How much moves in a clip, measured without the model, which would call stillness an action."""

from __future__ import annotations

import numpy as np
from PIL import Image

from . import resampling, transforms
from .clip import Clip, Stream
from .decoding import Decoder
from .sensors import IMAGE_KINDS

_SIDE = 8  # of an image's outline
_STEPS = 8


def outline(stream: Stream, modality: str, decoder: Decoder, steps: int) -> np.ndarray:
    """Return a few numbers [steps, D] for evenly spaced moments of a clip."""
    config = decoder.config
    sensor = config.sensors[modality]
    if sensor.kind not in IMAGE_KINDS:
        values = resampling.to_steps(decoder.signal(stream, modality), steps, sensor)
        return values.reshape(steps, -1)

    frames = decoder.frames(stream, modality, transforms.stretched_frames(stream.length, steps))
    coloured = transforms.in_colour(frames, config.style(modality))
    small = [
        Image.fromarray(frame).resize((_SIDE,) * 2, Image.Resampling.BOX) for frame in coloured
    ]
    return np.array(small, np.float32).reshape(steps, -1) / 255


def amount(stream: Stream, modality: str, decoder: Decoder) -> float:
    """Return how far the liveliest tenth of a clip's coordinates, channels or patches vary."""
    if decoder.config.sensors[modality].kind == "series":
        spreads = decoder.signal(stream, modality).std(0)
    else:
        spreads = outline(stream, modality, decoder, _STEPS).std(0)
    return float(np.sort(spreads)[-max(1, len(spreads) // 10) :].mean())


def is_still(clip: Clip, decoder: Decoder) -> bool:
    """Whether every sensor shows far less motion than the calmest training clips did."""
    sensors = decoder.config.sensors
    if not all(sensors[modality].stillness for modality in clip.streams):
        return False
    return all(
        amount(stream, modality, decoder) < sensors[modality].stillness
        for modality, stream in clip.streams.items()
    )
