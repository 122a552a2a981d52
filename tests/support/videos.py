"""Videos whose every frame shows its own number."""

from fractions import Fraction

import av
import numpy as np


def numbered(
    path, count, rate=10, size=(48, 32), codec="libx264", times=None, rotation=0, **options
):
    """Frame n has the grey level 20 + 2n and a red top left corner. `times` are in ms."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options=options)
        stream.width, stream.height = size
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(count):
            pixels = np.full((size[1], size[0], 3), 20 + 2 * number, np.uint8)
            pixels[:8, :8] = 255, 0, 0
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if times:
                frame.pts, frame.time_base = times[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def level(picture):
    """The grey level in the middle of a frame."""
    pixels = np.asarray(picture)
    return int(pixels[len(pixels) // 2, pixels.shape[1] // 2, 1])
