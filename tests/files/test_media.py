"""Scientific images, phones' videos, and the captions of speech recognisers."""

import json
import shutil
import warnings
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from common import files, video
from common.channels import choosing_channels
from common.errors import UserError
from common.images import images_among, open_image, open_map
from tests.recipes.smde import layouts
from tests.support.videos import numbered

from .reading import CASES, captions, frames

# Channel n is bright in column n.
PLANES = np.where(np.eye(5, 8, dtype=bool), 240, 10).astype(np.uint8)[:, None].repeat(6, 1)
RGB = np.moveaxis(PLANES[:3], 0, 2)
DEEP = np.rint(PLANES * (4095 / 255)).astype(np.uint16)


def saved(folder, values, **how):
    tifffile.imwrite(folder / "a.tif", values, **how)
    return np.asarray(open_image(folder / "a.tif"))


@pytest.mark.parametrize(
    ("values", "how"),
    [
        (np.moveaxis(DEEP[:3], 0, 2), {"photometric": "rgb", "compression": "lzw"}),
        (DEEP[:3], {"photometric": "rgb", "planarconfig": "separate", "byteorder": ">"}),
        (DEEP[:3], {"photometric": "minisblack", "metadata": None, "bigtiff": True}),
        (DEEP[:3], {"imagej": True, "metadata": {"axes": "CYX"}}),
        (np.stack([DEEP[:3] // 2, DEEP[:3]]), {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        (PLANES[:3], {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
        (np.dstack([RGB, PLANES[3]]), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (RGB / 255, {"photometric": "rgb"}),
        (RGB, {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
def test_every_layout_of_a_tiff_gives_the_same_image(values, how, tmp_path):
    assert np.array_equal(saved(tmp_path, values, **how), RGB)


def test_a_16_bit_colour_png(tmp_path):
    colours = np.ascontiguousarray(np.moveaxis(DEEP[:3], 0, 2))
    for values in (colours, np.dstack([colours, np.full((6, 8), 65535, np.uint16)])):
        (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
        assert np.array_equal(open_image(tmp_path / "a.png"), RGB)


@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_a_deep_tiff_is_turned_upright(orientation, tmp_path):
    plain = Image.fromarray(PLANES[0])
    plain.getexif()[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(plain))
    found = saved(tmp_path, DEEP[0], extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(found[..., 0], upright)
    assert np.array_equal(np.asarray(open_map(tmp_path / "a.tif")) > 1000, upright > 100)


def test_all_channels_show_unless_some_are_chosen(tmp_path):
    found = saved(tmp_path, DEEP, photometric="minisblack")
    assert found.max(2)[0].tolist() == [240] * 5 + [10] * 3
    with choosing_channels([5, 1, 2]):
        assert np.array_equal(open_image(tmp_path / "a.tif"), np.dstack(PLANES[[4, 0, 1]]))
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with choosing_channels([2]):
        assert np.array_equal(open_image(tmp_path / "a.png"), np.dstack([PLANES[1]] * 3))
    with choosing_channels([6]), pytest.raises(UserError, match="asks for 6, but it has 5"):
        open_image(tmp_path / "a.tif")


def test_a_fourth_channel_is_not_taken_for_transparency(tmp_path):
    found = saved(tmp_path, np.moveaxis(DEEP[:4], 0, 2), photometric="rgb")
    assert found.max(2)[0].tolist() == [240] * 4 + [10] * 4


def test_an_array_with_its_channels_last(tmp_path):
    found = saved(tmp_path, np.tile(np.dstack(DEEP[:2]), (4, 4, 1)))
    assert np.array_equal(found[:6, :8, :2], RGB[..., :2])


def test_a_time_series_is_not_blended(tmp_path):
    with pytest.raises(UserError, match=r"its 3 pages may be separate images.* --channels 1"):
        saved(tmp_path, DEEP[:3], imagej=True, metadata={"axes": "TYX"})


@pytest.mark.parametrize(
    ("ground", "square", "corner", "dtype"),
    [
        (1, 12, 1, "u2"),
        (100, 900, 65535, "u2"),  # a hot pixel
        (32800, 33000, 32800, "u2"),
        (-900, 300, -900, "i2"),
        (1e-4, 3e-3, np.nan, "f4"),
        (0.5, 7.5, np.inf, "f8"),
        (0.1, 0.9, -9999, "f4"),  # no data
    ],
)
def test_no_range_hides_an_object(ground, square, corner, dtype, tmp_path):
    values = np.full((16, 16), ground, dtype)
    values[4:8, 4:8], values[0, 0] = square, corner
    found = saved(tmp_path, values).astype(int)
    assert found[5, 5, 0] - found[12, 12, 0] > 150


def test_a_weak_stain_shows_beside_a_strong_one(tmp_path):
    found = saved(
        tmp_path, np.stack([PLANES[0] * np.uint16(257), PLANES[1]]), photometric="minisblack"
    )
    assert found.max((0, 1)).tolist() == [240, 240, 0]


def test_a_large_image_draws_no_warning(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 10000 10000 255\n")
    with warnings.catch_warnings(action="error"), pytest.raises(UserError, match="cut short"):
        open_image(tmp_path / "a.pgm")


def test_images_of_unread_formats_are_named(tmp_path, caplog):
    paths = [tmp_path / name for name in ("a.HEIC", "b.JFIF", "c.h5", "d.pdf", "e.mpg")]
    assert images_among(paths) == [paths[1]]
    assert "1 image(s) are left out, such as" in caplog.text and "a.HEIC" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        "0.5 1 1.05 1.25 1.5 10",
        "t_9.75_left t_10.125_left t_10.5_left",
        "cam.9 cam.10 cam.11",
        "1.9 1.10 1.11 2.1",
        "1.050 1.100 1.125",
    ],
)
def test_the_order_of_frames(names, tmp_path):
    paths = [tmp_path / f"{name}.png" for name in names.split()]
    assert files.in_order(reversed(paths)) == paths


def test_unused_depth_is_named(tmp_path, caplog):
    for name in ("rgb/rgb_1.png", "rgb/rgb_2.png", "depth/depth_1.png", "depth/3.png"):
        layouts.save(layouts.texture(0), tmp_path / name)
    found = frames(tmp_path, tmp_path, depth_scale=1000)
    assert [each.truth and each.truth.path.name for each in found] == ["depth_1.png", None]
    assert "1 depth file(s) are not used" in caplog.text

    (tmp_path / "t.csv").write_text("image,depth_path\nrgb/rgb_1.png,depth/3.png")
    frames(tmp_path / "t.csv", tmp_path)
    assert "--columns depth=depth_path" in caplog.text


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_is_turned_and_then_mirrored(degrees, mirrored, tmp_path):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:8, :16] = 255
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10)
        stream.width, stream.height = 48, 32
        stream.set_display_rotation(degrees, hflip=mirrored)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(stored, "rgb24")) + stream.encode())

    shown = np.rot90(stored, degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.array_equal(np.asarray(next(video.read_frames(tmp_path / "a.mp4"))) > 128, shown > 0)


@pytest.mark.parametrize(("start", "sound"), [(0, 5), (10, 0), (2, 5)])
def test_a_matroska_video_lasts_as_long_as_its_pictures(start, sound, tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        pictures = container.add_stream("libx264", 10)
        pictures.width = pictures.height = 16
        if sound:
            track = container.add_stream("pcm_s16le", 8000, layout="mono")
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "i2"), layout="mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux(track.encode(samples))
        for number in range(8):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            frame.pts, frame.time_base = 10 * start + number, Fraction(1, 10)
            container.mux(pictures.encode(frame))
        container.mux(pictures.encode())
    assert video.duration(tmp_path / "a.mkv") == pytest.approx(0.8)


SAID = [(0, 3.5, '"Peel," he says'), (3.5, 8, "then chop")]
CAPTIONS = {
    "talk.tsv": 'start\tend\ttext\n0\t3500\t"Peel," he says\n3500\t8000\tthen chop\n',
    "talk.csv": 'begin,duration,sentence\n0,3.5,"""Peel,"" he says"\n3.5,4.5,then chop\n',
    "talk.wav.json": json.dumps(
        {
            "transcription": [
                {"offsets": {"from": a * 1e3, "to": b * 1e3}, "text": t} for a, b, t in SAID
            ]
        }
    ),
    "talk.json": json.dumps({"chunks": [{"timestamp": [a, b], "text": t} for a, b, t in SAID]}),
    "talk.ass": "[Events]\n"
    'Dialogue: 0,0:00:00.00,0:00:03.50,Default,,0,0,0,,{\\i1}"Peel,"\\Nhe says\n'
    "Comment: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,unsaid\n"
    "Dialogue: 0,0:00:03.50,0:00:08.00,Default,,0,0,0,,then chop\n",
}


def talk(folder, name, content):
    shutil.copy(CASES / "narration-whisper-json/data/talk.mp4", folder)  # of 12 s
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.mark.parametrize("name", CAPTIONS)
def test_transcripts(name, tmp_path):
    (tmp_path / "talk.info.json").write_text('{"title": "a talk"}')
    assert captions(talk(tmp_path, name, CAPTIONS[name])) == SAID


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("红色的球在左边然后滚到中间", "gbk"),
        ("赤いボールは左にあります", "cp932"),
        ("빨간 공이 왼쪽에 있습니다", "utf-8"),
        ("红色的球在左边", "utf-8"),
    ],
)
def test_caption_encodings(text, encoding, tmp_path):
    broken = b"\xe7" if encoding == "utf-8" else b""
    raw = f"1\n00:00:00,000 --> 00:00:02,000\n{text}".encode(encoding) + broken + b"\n"
    assert captions(talk(tmp_path, "talk.srt", raw)) == [(0, 2, text)]


def test_whole_seconds_of_a_long_video_stay_seconds(tmp_path):
    numbered(tmp_path / "a.mkv", 3, times=[0, 300_000, 600_000])
    (tmp_path / "a.csv").write_text("start,end,text\n0,300,first\n300,600,second")
    assert captions(tmp_path) == [(0, 300, "first"), (300, 600, "second")]


def test_a_caption_after_the_end_is_left_out(tmp_path, caplog):
    text = "start,end,text\n0,5,peel\n5,14,chop\n30,32,thanks for watching"
    assert captions(talk(tmp_path, "talk.csv", text)) == [(0, 5, "peel"), (5, 14, "chop")]
    assert "1 of its 3 captions start after the video's end" in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [("clip_start,clip_end", "`clip_start` looks like a time"), ("start,end", "are they in ms")],
)
def test_a_tables_times_are_never_passed_over(names, message, tmp_path):
    talk(tmp_path, "t.csv", f"video,{names},text\ntalk.mp4,0,3500,peel")
    with pytest.raises(UserError, match=message):
        captions(tmp_path / "t.csv")
