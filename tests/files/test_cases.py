"""Small files of our own making, each shaped like one that people really bring."""

import dataclasses
import shutil

import numpy as np
import pytest

from common import files, video
from common.errors import UserError
from common.images import open_image
from recipes.loca.readers import read_dataset, read_inputs
from recipes.smde import frame, sanity
from recipes.vltvg import readers as grounding

from .reading import CASES, captions, counts, frames, queries, scenes

TRAYS = {"tray_1": 5, "tray_2": 8, "tray_3": 3}
CENTRES = [[8, 8], [8, 56], [24, 40], [72, 40], [88, 24]]  # of tray_1's objects
TALK = [
    (0, 3.5, "the red ball starts on the left"),
    (3.5, 8, "it rolls to the middle"),
    (8, 11.5, "it stops on the right"),
]


@pytest.mark.parametrize(
    "source",
    [
        "coco-numbers-as-text/data",
        "coco-size-before-rotation/data",
        "cvat-xml/data",
        "cvat-xml/data/annotations.xml",
        "label-studio-coco-paths/data",
        "label-studio-json/export.json",
        "label-studio-json",
        "labelme-rectangles/data",
        "roboflow-csv/data",
        "table-corner-and-size/boxes.csv",
        "table-corner-and-size",
        "table-fractions/boxes.csv",
        "via-json/data",
        "voc-corners-swapped/data",
        "yolo/data",
        "yolo/data/data.yaml",
    ],
)
def test_boxes(source, caplog):
    found = scenes(CASES / f"counting-{source}")
    assert {name: len(scene.boxes) for name, scene in found.items()} == TRAYS
    assert found["tray_1"].boxes[0] == pytest.approx([3, 3, 13, 13], abs=0.01)
    assert sorted(found["tray_1"].points.round(1).tolist()) == CENTRES
    assert not caplog.text


@pytest.mark.parametrize(
    ("case", "off_by"),
    [
        ("cell-counter-xml", 0),
        ("qupath-points", 0),
        # A pixel's centre is half a pixel from its corner.
        ("dots-beside-pictures", 0.5),
        ("dots-transparent-layer", 0.5),
        ("dots-two-colours", 0.5),
        ("label-mask-16bit", 0.5),
    ],
)
def test_points(case, off_by, caplog):
    found = scenes(CASES / f"counting-{case}/data")
    assert {name: len(scene.points) for name, scene in found.items()} == TRAYS
    assert np.abs(np.array(sorted(found["tray_1"].points.tolist())) - CENTRES).max() <= off_by
    assert not caplog.text


@pytest.mark.parametrize("case", ["roboflow-csv", "yolo"])
def test_splits_and_class_names(case):
    splits = read_dataset(str(CASES / f"counting-{case}/data"))
    assert {
        name: [(s.category, len(s.points)) for s in split] for name, split in splits.items()
    } == {
        "train": [("seed", 5), ("seed", 8)],
        "val": [("seed", 3)],
    }


def test_an_empty_box_costs_its_image_only():
    found = counts(CASES / "counting-coco-empty-bbox/data")
    assert (found["tray_1"], found["tray_2"]) == (5, 8)
    assert "(tray_3.png), annotations[15]: the box is empty" in found["tray_3"]


def test_a_repeated_image_id_costs_both_images():
    found = counts(CASES / "counting-coco-repeated-image-id/data")
    assert found["tray_2"] == 8 and found["tray_1"] == found["tray_3"]
    assert "tray_1.png and tray_3.png both have the id 1" in found["tray_1"]


def test_points_have_classes():
    table = CASES / "counting-points-category/points.csv"
    assert list(counts(table, "live").values()) == [4, 6, 2]
    assert list(counts(table, "dead").values()) == [1, 2, 1]
    with pytest.raises(UserError, match=r"several classes \(live 12, dead 4\)"):
        counts(table)


@pytest.mark.parametrize(
    ("case", "camera", "pixels", "baseline"),
    [
        ("colmap", "cameras.txt", (70.5, 71, 30.7, 23.9), None),
        ("opencv", None, (70.5, 71, 31.2, 24.4), None),
        ("projection-rows", "calib.txt", (70, 70, 32, 24), 0.12),
        ("ros-stereo", "data/right.yaml", (70, 70, 32, 24), 0.12),
    ],
)
def test_cameras(case, camera, pixels, baseline, tmp_path):
    folder = CASES / f"depth-camera-{case}"
    found = frames(folder / "data", tmp_path, camera=camera and str(folder / camera))
    assert len(found) == 5 and all(each.other for each in found) == bool(baseline)
    assert np.multiply(found[0].camera.intrinsics, (64, 48, 64, 48)) == pytest.approx(pixels)
    assert found[0].camera.baseline == pytest.approx(baseline)


def test_frames_named_by_time(tmp_path):
    found = frames(CASES / "depth-frames-named-by-time/data", tmp_path)
    assert [float(each.image.stem) % 1 for each in found] == [n / 8 for n in range(8)]
    assert [each.next for each in found[:-1]] == [each.image for each in found[1:]]


def test_stereo_videos_are_paired_by_time(tmp_path, caplog):
    data = CASES / "depth-stereo-video-dropped-frame/data"
    found = frames(data, tmp_path)
    assert [int(each.other.stem) for each in found] == [0, 1, 3, 4, 5, 6, 7, 8, 9]

    (tmp_path / "swapped").mkdir()
    shutil.copy(data / "drive/left.mp4", tmp_path / "swapped/right.mp4")
    shutil.copy(data / "drive/right.mp4", tmp_path / "swapped/left.mp4")
    found = frames(tmp_path / "swapped", tmp_path)
    assert [int(each.image.stem) for each in found] == [0, 1, 3, 4, 5, 6, 7, 8, 9]
    assert [int(each.other.stem) for each in found] == list(range(9))
    assert "1 frame(s) are left out" in caplog.text


def test_a_still_camera_is_named(tmp_path, caplog):
    found = frames(CASES / "depth-still-camera/data", tmp_path)
    sanity.warn_if_still([frame.check(each, ["next"]) for each in found[:-1]])
    assert "the camera does not move in `shelf`" in caplog.text


def test_a_camera_that_moves_along_edges_is_not_still(tmp_path, caplog):
    found = frames(CASES / "depth-camera-opencv/data", tmp_path)
    sanity.warn_if_still([frame.check(each, ["next"]) for each in found[:-1]])
    assert not caplog.text


def test_a_sequence_is_one_in_any_unicode_form(tmp_path):
    found = frames(CASES / "depth-table-sequence-accents/frames.csv", tmp_path)
    assert {each.sequence for each in found} == {"all\xe9e"}
    assert [each.next for each in found[:-1]] == [each.image for each in found[1:]]


def test_depth_lies_beside_rgb(tmp_path, caplog):
    found = frames(CASES / "depth-truth-beside-rgb-folder/data", tmp_path, depth_scale=256)
    assert [each.truth.path.parts[-2:] for each in found] == [
        ("depth", f"000{number}.png") for number in range(5)
    ]
    assert found[0].truth.read().max() == 3 and not caplog.text

    found = frames(CASES / "depth-truth-beside-rgb-folder/data", tmp_path, depth_scale=None)
    assert not any(each.truth for each in found)
    assert "5 depth file(s) are not used" in caplog.text and "--depth_scale" in caplog.text


@pytest.mark.parametrize(
    ("camera", "option"),
    [
        ("fx: 70\n", 1000),
        ("fx: 70\ndepth_scale: 1000  # mm\n", None),
        ('{"fx": 70, "depth_scale": 1e3}', None),
        ("Depth_Scale = 1000\n", None),
        ("fx: 70\ndepth_scale: 1000\n", 1000),
    ],
)
def test_a_depth_unit_is_stated(camera, option, tmp_path):
    case = CASES / "depth-truth-in-millimetres"
    (tmp_path / "camera.yaml").write_text(camera)
    found = frames(
        case / "data", tmp_path, camera=str(tmp_path / "camera.yaml"), depth_scale=option
    )
    depths = [each.truth.read() for each in found]
    np.testing.assert_allclose(depths, np.load(case / "exact.npy"), atol=1e-3)


@pytest.mark.parametrize("mode", ["eval", "check"])
def test_a_depth_unit_is_never_guessed(mode, tmp_path):
    with pytest.raises(UserError, match=r"0000.png: .* `depth_scale: 1000` .* --depth_scale 1000"):
        frames(CASES / "depth-truth-in-millimetres/data", tmp_path, mode=mode)[0].truth.read()


def test_a_missing_index_is_named():
    layout = dataclasses.replace(grounding.Layout(), dataset="gref")
    with pytest.raises(
        UserError, match=r"gref_train.pth or refcocog/refs\(google\).p, .* separate"
    ):
        grounding.read_dataset(str(CASES / "grounding-missing-index/data"), layout)


def test_a_quotation_mark_in_tsv_is_text():
    found = queries(CASES / "grounding-tsv-open-quote/phrases.tsv")
    assert [phrase for phrase, _ in found] == [
        '"top seed',
        "second seed",
        "third seed",
        "fourth seed",
    ]


@pytest.mark.parametrize(
    "source", ["table-time-columns/clips.csv", "whisper-csv-milliseconds/data", "whisper-json/data"]
)
def test_caption_times(source):
    assert captions(CASES / f"narration-{source}") == TALK


def test_captions_past_the_end():
    with pytest.raises(
        UserError, match=r"talk.srt: 3 of its 3 captions start after the video's end"
    ):
        captions(CASES / "narration-captions-past-end/data")


@pytest.mark.parametrize(
    ("case", "starts", "texts"),
    [
        (
            "rolling-lines-repeat",
            [0, 2, 4, 6],
            "first we peel|then we chop|now we fry|and we serve",
        ),
        (
            "srt-windows-1251",
            [0, 3.5, 8],
            "красный мяч лежит слева|он катится к середине|он останавливается справа",
        ),
        (
            "vtt-one-broken-byte",
            [0, 3.5, 8],
            "la balle démarre à gauche|elle roule très vite|elle est arriv",
        ),
    ],
)
def test_caption_texts(case, starts, texts):
    found = captions(CASES / f"narration-{case}/data")
    assert [caption.start for caption in found] == starts
    assert "|".join(caption.text for caption in found).startswith(texts)


def pixels(name):
    return np.asarray(open_image(CASES / f"picture-{name}"), int)


def test_16_bit_colour():
    twin = pixels("16bit-colour/pictures/twin.png")
    assert np.abs(pixels("16bit-colour/pictures/deep.tif") - twin).max() <= 1


def test_floats():
    twin = pixels("float-range/pictures/twin.png")
    assert np.abs(pixels("float-range/pictures/float.tif") - twin).max() <= 2
    offset, discs = pixels("float-range/pictures/offset.tif"), twin == twin.max()
    assert offset[discs].min() >= offset[twin == twin.min()].max() + 100


def test_pages_and_channels():
    assert pixels("multi-page-tiff/pictures/stack.tif").max((0, 1)).tolist()[1:] == [230, 200]
    two = pixels("two-channel-tiff/pictures/two.tif")
    assert two.shape == (64, 96, 3) and two.max() == 229 and not two[..., 2].any()


def test_image_suffixes():
    found = read_inputs(str(CASES / "picture-suffixes-passed-over/pictures"))
    assert [scene.name for scene in found] == ["a.jpg", "b.jfif", "c.avif", "d.jp2"]
    assert {open_image(scene.image).size for scene in found} == {(96, 64)}


def test_a_mirrored_video():
    path = CASES / "video-mirrored/selfie.mp4"
    for picture in (next(video.read_frames(path)), next(video.sample_frames(path, 0, 1))):
        rows, columns = np.nonzero(np.asarray(picture).min(-1) > 200)
        assert rows.max() < picture.height / 2 and columns.min() > picture.width / 2


def test_pixels_that_are_not_square():
    path = CASES / "video-non-square-pixels/camcorder.mp4"
    assert (
        next(video.read_frames(path)).size == next(video.sample_frames(path, 0, 1)).size == (64, 48)
    )


def test_video_suffixes():
    clips = list(filter(video.is_video, files.walk(CASES / "video-suffixes-passed-over/data")))
    assert [clip.suffix for clip in clips] == [".mp4", ".3gp", ".flv", ".ts"] * 2
    for clip in clips:
        times = video.frame_times(clip)
        assert video.duration(clip) == pytest.approx(2 * times[-1] - times[-2], abs=0.01)
