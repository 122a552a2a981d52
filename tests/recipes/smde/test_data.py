import dataclasses
import random
from unittest import mock

import numpy as np
import pytest
import torch

from common import files
from common.errors import UserError
from recipes.smde import data
from recipes.smde.camera import Camera, read_camera
from recipes.smde.geometry import Warp, shift_rows, sideways_motion
from recipes.smde.model import DepthConfig, Needs
from recipes.smde.readers import Reading, read_splits
from recipes.smde.transforms import Augmentation, to_floats

from . import layouts
from .layouts import DRIVE, SIZE, save

VIDEO = ("previous", "next")


def read(root, training=False, **how):
    return read_splits(str(root), Reading(**how), root.parent / "scratch", training)


def samples(root, needs, cache=None, on_device=True, **augmentation):
    frames = data.checked(read(root)["train"], needs.sources, False)
    config = DepthConfig("tiny", SIZE[1], SIZE[0], data.usual_camera(frames))
    dataset = data.TrainingSet(
        frames, config, needs, Augmentation(**augmentation), cache, on_device
    )
    random.seed(0)
    return to_floats(
        torch.utils.data.default_collate([dataset[index % len(dataset)] for index in range(16)])
    )


def test_more_videos_list_their_folder_no_more_often(tmp_path):
    listings = []
    for count in (2, 6):
        root = tmp_path / str(count)
        for number in range(count):
            layouts.video(root / f"{number}.mp4", frames=3)
        with mock.patch.object(files, "visible", wraps=files.visible) as visible:
            assert len(read(root)["train"]) == 3 * count
        listings.append(visible.call_args_list.count(mock.call(root)))
    assert listings[0] == listings[1] > 0


def test_a_longer_recording_lists_its_folder_no_more_often(tmp_path):
    listings = []
    for count in (3, 30):
        for number in range(count):
            save(layouts.texture(0), tmp_path / str(count) / f"{number}.png")
        with mock.patch.object(files, "visible", wraps=files.visible) as visible:
            assert len(read(tmp_path / str(count))["train"]) == count
        listings.append(visible.call_count)
    assert listings[0] == listings[1] > 0


def test_kitti_lists_pick_camera_neighbours_and_truth(tmp_path):
    splits = read(layouts.kitti(tmp_path), kitti_camera="calibrated")
    right = splits["train"][1]
    paths = [
        f"{p.parents[1].name}/{int(p.stem)}"
        for p in (right.image, right.other, right.previous, right.next)
    ]
    assert paths == ["image_03/2", "image_02/2", "image_03/1", "image_03/3"] and not right.is_left
    assert right.camera == Camera(60 / 96, 1.5, 0.5, 0.5, 0.54)
    test, val = (splits[name][0].truth.read() for name in ("test", "val"))
    assert (np.argwhere(test).tolist(), test.max()) == (
        [[25, 47]],
        10,
    )  # the scanner's forward coordinate
    assert (np.argwhere(val).tolist(), val.max()) == ([[25, 44]], 9.5)
    improved = read(tmp_path, improved_truth=str(tmp_path / "annotated"))
    assert [improved[name][0].truth.read().mean() for name in ("test", "val")] == [7, 8]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{DRIVE} 4 l", r"train_list.txt, line 2: the next frame is missing \(.*0000000005.png\)"),
        (f"{DRIVE} 0 l", "line 2: the previous frame is missing"),
        (f"{DRIVE} two l", "line 2: expected `<date>/<drive> <frame> <l or r>`"),
        ("2011_09_28/drive 1 l", "line 2: .*calib_cam_to_cam.txt: no such file"),
    ],
)
def test_a_bad_line_is_reported_before_training(line, message, tmp_path):
    save(f"{DRIVE} 1 l\n{line}\n", layouts.kitti(tmp_path) / "train_list.txt")
    with pytest.raises(UserError, match=message):
        data.checked(read(tmp_path)["train"], VIDEO, False)


@pytest.mark.parametrize(
    ("layout", "protocol", "picture", "shape", "value"),
    [
        (layouts.kitti2015, "kitti2015", SIZE, SIZE[::-1], 20),
        (layouts.cityscapes, "cityscapes", (2048, 768), (768, 2048), 10),
        (layouts.nyu, "nyu", (561, 427), (427, 561), 2.5),
        (layouts.make3d, "make3d", (1704, 852), (21, 305), 12),
        (layouts.middlebury2003, "middlebury", (450, 375), (375, 450), 20),
        (layouts.middlebury2014, "middlebury", SIZE, SIZE[::-1], 7.5),
    ],
)
def test_benchmarks_are_cropped_and_in_their_units(
    layout, protocol, picture, shape, value, tmp_path
):
    root = layout(tmp_path / "data")
    if layout is layouts.cityscapes:
        save("leftImg8bit/train/ulm/ulm_000000_000019_leftImg8bit.png", root / "val_list.txt")
    (frame,) = read(root)["test"]
    truth = frame.truth.read()
    assert (frame.protocol, frame.open(frame.image).size, truth.shape) == (protocol, picture, shape)
    assert np.unique(truth[truth > 0]) == pytest.approx([value])


def test_cityscapes_joins_kitti_with_its_own_baseline(tmp_path):
    extra = [str(layouts.cityscapes(tmp_path / "city"))]
    frames = read(
        layouts.kitti(tmp_path / "kitti"), True, extra_data=extra, kitti_camera="calibrated"
    )["train"]
    config = DepthConfig("tiny", 40, 96, data.usual_camera(frames))
    dataset = data.TrainingSet(
        data.checked(frames, ["other"], False), config, Needs(("other",)), Augmentation()
    )
    assert [float(dataset[i]["baseline_ratio"]) for i in (0, 2)] == pytest.approx(
        [1, 0.4074], abs=1e-4
    )
    assert float(dataset[2]["focal_baseline"]) == pytest.approx(60 * 0.22)
    assert dataset[2]["image"].max() == 0


def test_own_frames_in_natural_order_with_a_stride_and_a_gap(tmp_path):
    root = layouts.pairs(tmp_path / "data", 12)
    frames = data.checked(read(root, frame_stride=2)["train"], (*VIDEO, "other"), False)
    assert [(f.previous.stem, f.image.stem, f.next.stem) for f in frames[-2:]] == [
        ("6", "8", "10"),
        ("7", "9", "11"),
    ]
    (root / "left" / "5.png").unlink()
    with pytest.raises(UserError, match=r"4.png: the next frame is missing \(.*5.png\) \(2 of 9"):
        data.checked(read(root)["train"], VIDEO, False)
    assert len(data.checked(read(root)["train"], VIDEO, True)) == 7


@pytest.mark.parametrize("names", [("left.mp4", "right.mp4"), ("Left/walk.mp4", "Right/walk.mp4")])
def test_paired_videos(names, tmp_path):
    for name in names:
        layouts.video(tmp_path / "data" / name)
    save(layouts.CAMERA, tmp_path / "data" / "camera.yaml")
    frames = data.checked(read(tmp_path / "data")["train"], (*VIDEO, "other"), False)
    assert [frame.other.stem for frame in frames] == [f"{number:06d}" for number in range(1, 5)]
    assert frames[0].other.parent != frames[0].image.parent and frames[0].camera.baseline == 0.2


def test_validation_holds_out_whole_sequences(tmp_path):
    for number, name in enumerate("abc"):
        layouts.pairs(tmp_path / "data" / name, 3, first_seed=3 * number)
    splits = read(tmp_path / "data", training=True)
    assert (
        len(splits["train"]),
        len({frame.sequence for frame in splits["val"]}),
        len(splits["val"]),
    ) == (6, 1, 3)
    assert [f.name for f in read(tmp_path / "data", split="val")["val"]] == [
        f.name for f in splits["val"]
    ]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "camera.yaml").unlink(), "no camera.yaml"),
        (lambda root: save("fx: 60", root / "camera.yaml"), "needs `baseline`"),
        (lambda root: (root / "right/2.png").unlink(), "the other camera's image is missing"),
        (lambda root: save(layouts.texture(0, (50, 40)), root / "right/2.png"), "has 50x40 pixels"),
        (
            lambda root: (root / "left/2.png").write_bytes(
                (root / "left/2.png").read_bytes()[:300]
            ),
            "cut short",
        ),
    ],
)
def test_unusable_pairs_are_reported(spoil, message, tmp_path):
    spoil(layouts.pairs(tmp_path))
    with pytest.raises(UserError, match=message):
        data.checked(read(tmp_path)["train"], ["other"], False)


@pytest.mark.parametrize(
    "text",
    [
        layouts.CAMERA,
        "\ufeffFX = 60\r\ncx=40 # pixels\r\n\r\ncy:18\r\nbaseline:\t2e-1\r\n",
        '{"fx": 120, "cx": 80, "cy": 36, "width": 192, "height": 80, "baseline": 0.2}',
    ],
)
def test_camera_files_as_people_write_them(text, tmp_path):
    found = dataclasses.astuple(read_camera(save(text, tmp_path / "camera.yaml"), SIZE))
    assert found[:5] == pytest.approx((60 / 96, 1.5, 40 / 96, 0.45, 0.2)) and found[5] == ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fx: 0.58", "give it in pixels"),
        ("fx: 60\ncx: 0.5", "not well inside"),
        ("fx: 60\nbaseline: 120", "give it in metres"),
        ("fx: 60\nwidth: 640\nheight: 480", "another shape"),
        ("fx: 60,5", "line 1: fx is `60,5`"),
        ("fx: 60\nskew: 0.1", "line 2: unknown entry `skew`"),
        ("cx: 40", "has no `fx`"),
    ],
)
def test_implausible_cameras_are_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_camera(save(text, tmp_path / "camera.yaml"), SIZE)


@pytest.mark.parametrize("mirror", ["flip", "swap", "none"])
@pytest.mark.parametrize(
    "crop", [{}, {"crop_height": 24, "crop_width": 64}], ids=["whole", "zoomed"]
)
def test_the_true_depth_still_rebuilds_an_augmented_sample(mirror, crop, tmp_path):
    batch = samples(
        layouts.pairs(tmp_path), Needs(("other",)), mirror=mirror, colour="gamma", **crop
    )
    zoom = batch["intrinsics"][:, 0, 0] / 60
    depth = (3 / zoom).view(-1, 1, 1, 1).expand_as(batch["image"][:, :1])
    assert len(batch["baseline"].sign().unique()) == (2 if mirror == "flip" else 1)
    for suffix in ("", "_aug"):  # one recolouring for both views
        rebuilt = Warp(
            batch["other" + suffix], batch["intrinsics"], sideways_motion(batch["baseline"])
        )(depth)
        assert (rebuilt - batch["image" + suffix])[..., 7:-7].abs().mean((1, 2, 3)).max() < 0.015
    assert not torch.equal(batch["image"], batch["image_aug"])
    if not crop:
        assert set(batch["intrinsics"][:, 0, 2].tolist()) == (
            {40} if mirror == "none" else {40, 55}
        )


def test_methods_that_want_a_left_view_always_get_one(tmp_path):
    batch = samples(layouts.pairs(tmp_path), Needs(("other",), left_first=True), mirror="flip")
    assert torch.equal(
        shift_rows(batch["other"], torch.tensor(-4.0))[..., 4:], batch["image"][..., 4:]
    )


@pytest.mark.parametrize("colour", ["jitter", "gamma"])
def test_recolouring_a_batch_is_recolouring_its_samples(colour, tmp_path):
    root, needs = layouts.pairs(tmp_path), Needs(VIDEO, pyramid=1)
    found, expected = (
        samples(root, needs, on_device=late, colour=colour) for late in (True, False)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.51 / 255)
    assert 3 < (found["image"] != found["image_aug"]).flatten(1).any(1).sum() < 13


@pytest.mark.parametrize(
    "crop", [{}, {"crop_height": 24, "crop_width": 64}], ids=["whole", "zoomed"]
)
def test_the_cache_changes_nothing(crop, tmp_path):
    root, needs = layouts.pairs(tmp_path / "data"), Needs(VIDEO, pyramid=2)
    plain = samples(root, needs, **crop)
    for _ in range(2):
        torch.testing.assert_close(
            samples(root, needs, tmp_path / "cache", **crop), plain, rtol=0, atol=0
        )
    assert len(list(tmp_path.rglob("*.npy"))) == 6
