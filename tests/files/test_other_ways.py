"""Each reader, on its sample saved another way, and on its sample damaged."""

import contextlib
import csv
import functools
import io
import json
import random
import re
import shutil
import zlib

import numpy as np
import pytest

from common import video
from common.errors import UserError
from common.images import open_image
from recipes.comma.captions import read_captions
from recipes.smde.camera import read_camera, stated_depth_scale
from tests.recipes.loca import layouts

from . import test_annotations, test_media
from .reading import CASES, captions, frames, queries, scenes


def marks(root):
    found = scenes(root, "all").values()
    return [s if isinstance(s, str) else (s.points.tolist(), s.boxes.tolist()) for s in found]


def in_case(name, pattern, read):
    """Return a function that lays out a sample, and gives its file and a call that reads it."""

    def lay_out(folder):
        shutil.copytree(CASES / name, folder)
        path = min(folder.rglob(pattern))
        return path, functools.partial(read, path)

    return lay_out


def counting(name, pattern):
    def lay_out(folder):
        path, _ = in_case(f"counting-{name}", pattern, marks)(folder)
        return path, functools.partial(
            marks, folder / "data" if any(folder.glob("data")) else folder
        )

    return lay_out


def written(name, content):
    def lay_out(folder):
        return test_annotations.dataset(folder, name, content) / name, lambda: marks(folder)

    return lay_out


def generated(layout, pattern):
    def lay_out(folder):
        source = layout(folder)
        return min(folder.rglob(pattern)), lambda: marks(source)

    return lay_out


def transcript(name):
    def lay_out(folder):
        folder.mkdir()
        path = test_media.talk(folder, name, test_media.CAPTIONS[name]) / name
        return path, lambda: read_captions(path)

    return lay_out


def camera(path):
    return read_camera(path, (64, 48)), stated_depth_scale(path)


def sequence(path):
    return [(frame.image, frame.next) for frame in frames(path, path.parent)]


TEXTS = {
    "coco": counting("coco-size-before-rotation", "*.json"),
    "voc": counting("voc-corners-swapped", "*.xml"),
    "cvat": counting("cvat-xml", "*.xml"),
    "cell counter": counting("cell-counter-xml", "*.xml"),
    "labelme": counting("labelme-rectangles", "*.json"),
    "via": counting("via-json", "*.json"),
    "label studio": counting("label-studio-json", "*.json"),
    "roboflow": counting("roboflow-csv", "*.csv"),
    "qupath": counting("qupath-points", "*.tsv"),
    "points": counting("points-category", "*.csv"),
    "fractions": counting("table-fractions", "*.csv"),
    "yolo": counting("yolo", "*.txt"),
    "yolo's settings": counting("yolo", "*.yaml"),
    **{kind: written(*sample) for kind, sample in test_annotations.WITH_BOXES.items()},
    "napari": written(*test_annotations.WITH_POINTS["napari"]),
    "fsc147": generated(layouts.fsc147, "annotation_*"),
    "carpk": generated(layouts.carpk, "a.txt"),
    "json lines": generated(layouts.row_per_picture, "*.jsonl"),
    "phrases": in_case("grounding-tsv-open-quote", "*.tsv", queries),
    "clips": in_case("narration-table-time-columns", "*.csv", captions),
    "srt": in_case("narration-rolling-lines-repeat", "*.srt", read_captions),
    "whisper csv": in_case("narration-whisper-csv-milliseconds", "*.csv", read_captions),
    "whisper json": in_case("narration-whisper-json", "*.json", read_captions),
    **{name: transcript(name) for name in test_media.CAPTIONS},
    "frames": in_case("depth-table-sequence-accents", "*.csv", sequence),
    "camera": in_case("depth-truth-in-millimetres", "*.yaml", camera),
    "colmap": in_case("depth-camera-colmap", "*.txt", camera),
    "opencv": in_case("depth-camera-opencv", "*.yaml", camera),
    "kitti": in_case("depth-camera-projection-rows", "*.txt", camera),
    "ros": in_case("depth-camera-ros-stereo", "*.yaml", camera),
}
BINARIES = {
    "deep tiff": in_case("picture-16bit-colour", "*.tif", open_image),
    "pages": in_case("picture-multi-page-tiff", "*.tif", open_image),
    "floats": in_case("picture-float-range", "*.tif", open_image),
    "avif": in_case("picture-suffixes-passed-over", "*.avif", open_image),
    "mask": counting("label-mask-16bit", "annotations/*.png"),
    "mirrored": in_case("video-mirrored", "*.mp4", lambda path: list(video.read_frames(path))),
    "flv": in_case("video-suffixes-passed-over", "*.flv", video.duration),
}


def other_ways(text, suffix):
    for encoding in ("utf-8-sig", "utf-16"):
        yield encoding, text.encode(encoding)
    yield "CRLF", text.replace("\n", "\r\n").encode()
    yield "CR", text.replace("\n", "\r").encode()
    yield "empty lines at the end", f"{text}\n\n \n".encode()
    yield "no last line end", text.rstrip("\n").encode()

    if suffix in (".json", ".geojson"):
        yield "one line", json.dumps(json.loads(text), sort_keys=True, separators=",:").encode()
    if suffix == ".txt":
        yield "empty rows", text.replace("\n", "\n\n").encode()
        yield "tabs", re.sub(r"(?<=\d) (?=[\d.])", "\t", text).encode()
    if suffix not in (".csv", ".tsv"):
        return

    plain = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if suffix == ".tsv" else {}
    header, *rows = csv.reader(text.splitlines(), **plain)
    with_commas = [[re.sub(r"^(\d*)\.(\d+)$", r"\1,\2", cell) for cell in row] for row in rows]
    tables = {
        "semicolons and decimal commas": ([header, *with_commas], ";"),
        "tabs": ([header, *rows], "\t"),
        "capitals": ([[f" {name.upper()} " for name in header], *rows], ","),
        "empty rows": ([header, [], rows[0], [""] * len(header), *rows[1:]], ","),
        "a title": ([["Counted in March"], [], header, *rows], ","),
    }
    for name, (table, delimiter) in tables.items():
        out = io.StringIO()
        csv.writer(out, delimiter=delimiter).writerows(table)
        yield name, out.getvalue().encode()


@pytest.mark.parametrize("kind", TEXTS)
def test_a_sample_saved_another_way_reads_the_same(kind, tmp_path):
    path, read = TEXTS[kind](tmp_path / "sample")
    expected = read()
    assert expected and not any(isinstance(part, str) for part in expected)
    for way, content in other_ways(path.read_text("utf-8"), path.suffix):
        path.write_bytes(content)
        assert read() == expected, way

    path.rename(path.with_suffix(path.suffix.upper()))
    if kind in ("coco", "voc", "cvat", "labelme", "roboflow", "qupath", "yolo"):  # found by suffix
        assert read() == expected


ODD_VALUES = b'|null|true|[]|{}|[[]]|""|"x"|-1|0|1e999|1e308|NaN|-|"|<|\x00|\xff|\n'.split(b"|")
ODD_VALUES.append(b"9" * 400)


def damaged(content, rng, is_text):
    tokens = list(re.finditer(rb'"[^"\n]*"|[\w.]+|\[[^][]*\]', content)) if is_text else []
    if tokens and rng.random() < 0.75:  # most leave the syntax whole, and so reach further
        start, end = rng.choice(tokens).span()
        return content[:start] + rng.choice([*ODD_VALUES, rng.choice(tokens)[0]]) + content[end:]

    place = rng.randrange(len(content) if rng.random() < 0.5 else min(len(content), 300))
    before, after = content[:place], content[place:]
    return rng.choice([before, before + after[9:], before + rng.randbytes(1) + after[1:]])


@pytest.mark.parametrize("rounds", [10, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", TEXTS | BINARIES)
def test_damage_gives_a_message_or_a_valid_result(kind, rounds, tmp_path):
    path, read = (TEXTS | BINARIES)[kind](tmp_path / "sample")
    content = path.read_bytes()
    rng = random.Random(zlib.crc32(kind.encode()) + rounds)
    for _ in range(rounds):
        path.write_bytes(damaged(content, rng, kind in TEXTS))
        with contextlib.suppress(UserError):
            assert np.isfinite(list(numbers_in(read()))).all()


def numbers_in(result):
    if isinstance(result, float):
        yield result
    elif hasattr(result, "end"):  # a caption without an end lasts as long as its video
        assert 0 <= result.start <= result.end and result.text
    elif hasattr(result, "intrinsics"):
        yield from result.intrinsics
    elif isinstance(result, list | tuple):
        for part in result:
            yield from numbers_in(part)
