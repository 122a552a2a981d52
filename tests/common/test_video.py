import itertools
import os

import av
import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from common.video import duration, read_frames, sample_frames, write_video
from tests.support.videos import level, numbered

FORMATS = {
    "a.mp4": "libx264",
    "a.mkv": "libx264",
    "a.webm": "libvpx-vp9",
    "a.avi": "mpeg4",
    "a.mts": "libx264",
}


@pytest.mark.parametrize(("name", "codec"), FORMATS.items())
def test_seeking_finds_the_frames_that_decoding_everything_does(tmp_path, name, codec):
    path = numbered(tmp_path / name, 100, codec=codec, g="17")
    levels = [level(frame) for frame in read_frames(path)]
    assert len(levels) == 100 and duration(path) == pytest.approx(10, abs=0.11)
    for start in (0, 0.3, 1.7, 5, 9.5):
        found = [level(frame) for frame in itertools.islice(sample_frames(path, start, 10), 8)]
        assert found == levels[round(start * 10) :][:8]
    assert not list(sample_frames(path, 12, 10))


@pytest.mark.parametrize("fps", [1, 3, 5, 25])
def test_rates_are_converted_as_ffmpeg_does(tmp_path, fps):
    path = numbered(tmp_path / "a.mp4", 47)
    with av.open(str(path)) as container:
        graph = av.filter.Graph()
        nodes = (
            graph.add_buffer(template=container.streams.video[0]),
            graph.add("fps", str(fps)),
            graph.add("buffersink"),
        )
        graph.link_nodes(*nodes).configure()
        expected = []
        for frame in [*container.decode(video=0), None]:
            graph.push(frame)
            try:
                while True:
                    expected.append(level(graph.pull().to_ndarray(format="rgb24")))
            except (av.BlockingIOError, av.EOFError):
                pass
    found = [level(frame) for frame in sample_frames(path, 0, fps)]
    assert len(found) == int(4.7 * fps + 0.5)
    assert (
        found[: len(expected)] == expected and len(expected) >= len(found) - 3
    )  # the filter is not told the end


def test_a_variable_rate_follows_the_timestamps(tmp_path):
    path = numbered(tmp_path / "a.mkv", 6, times=[0, 100, 200, 2000, 2100, 4000], qp="0")
    levels = [level(frame) for frame in read_frames(path)]
    assert [level(frame) for frame in sample_frames(path, 0, 1)] == [
        levels[n] for n in (2, 2, 4, 4)
    ]
    assert level(next(sample_frames(path, 1.5, 10))) == levels[2]


def test_a_rotated_video_comes_upright(tmp_path):
    path = numbered(tmp_path / "a.mp4", 3, rotation=90)
    for frame in (next(read_frames(path)), next(sample_frames(path, 0, 5))):
        assert frame.size == (32, 48) and frame.getpixel((2, 45))[0] > 200


def test_what_is_not_a_video_is_named(tmp_path):
    whole = numbered(tmp_path / "whole.mp4", 20).read_bytes()
    (tmp_path / "short.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    os.mkfifo(tmp_path / "pipe.mp4")
    for name in ("short.mp4", "empty.mp4", "pipe.mp4", "absent.mp4"):
        for read in (
            duration,
            lambda path: list(sample_frames(path, 1, 5)),
            lambda path: list(read_frames(path)),
        ):
            with pytest.raises(UserError, match=f"{name}: (not a readable video|no such file)"):
                read(tmp_path / name)


def test_a_written_video_reads_back(tmp_path):
    write_video(
        tmp_path / "a.mp4",
        (Image.new("RGB", (33, 21), (grey,) * 3) for grey in (40, 120, 200)),
        2.5,
    )
    frames = list(read_frames(tmp_path / "a.mp4"))
    np.testing.assert_allclose([level(frame) for frame in frames], [40, 120, 200], atol=4)
    assert frames[0].size == (34, 22) and duration(tmp_path / "a.mp4") == pytest.approx(1.2)
