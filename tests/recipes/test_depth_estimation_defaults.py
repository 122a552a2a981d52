"""What the depth recipe does by default: honest scores, real metres, and no work lost."""

import json
import os
import shutil
import signal
import struct
import zlib
from unittest import mock

import av
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from common import images
from common.errors import UserError
from recipes import depth_estimation
from recipes.smde import checkpoint, outputs, videos
from recipes.smde.camera import Camera, read_camera
from recipes.smde.frame import Frame, Truth, read_depth_file
from recipes.smde.kitti import TEST_DRIVES
from recipes.smde.loss import Perceptual
from recipes.smde.model import DepthModel
from recipes.smde.readers import Reading, read_splits
from recipes.smde.stored import read_stored
from tests.support.outputs import assert_identical, read

from .smde import layouts
from .smde.layouts import SIZE, constant, save, texture
from .test_depth_estimation import evaluate, predict, run

TINY = (
    "--config",
    "smoke",
    "--supervision",
    "stereo",
    "--batch_size",
    2,
    "--log_with",
    "none",
    "--picture_every",
    0,
)
STEP = (*TINY, "--max_steps", 1)
TEST_DRIVE = "2011_09_26/2011_09_26_drive_0002_sync"
BLACK = Image.new("RGB", SIZE)


def recording(folder, seed, frames=3, metres=3):
    for number in range(frames):
        for offset, side in enumerate(("left", "right")):
            save(texture((seed, number, offset)), folder / side / f"{number}.png")
        if metres:
            save(constant(256 * metres), folder / "depth" / f"{number}.png")
    return folder


def recordings(root, *names, first_seed=0, **how):
    for seed, name in enumerate(names, first_seed):
        recording(root / name, seed, **how)
    save(layouts.CAMERA, root / "camera.yaml")
    return root


def film(path, seed, frames=5):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(os.fsdecode(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10)
        stream.width, stream.height = SIZE
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_image(texture((seed, number)))))
        container.mux(stream.encode())
    return path


def spoil_middle(path):
    content = bytearray(path.read_bytes())
    content[1000:2000] = bytes(1000)
    path.write_bytes(content)


def divided(root, **how):
    how = Reading(train_on_test_drives=False, **how)
    return read_splits(str(root), how, root.parent / "scratch", True)


def sequences(frames):
    return sorted({frame.sequence for frame in frames})


def warnings(folder):
    return "\n".join(read(folder, "results.json")["warnings"])


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    """Four recordings of a wall at 3 m, and a run on them."""
    root = tmp_path_factory.mktemp("unsplit")
    data = recordings(root / "data", *"abcd")
    for name in "abcd":
        save(BLACK, data / name / "left" / "2.png")
    return data, run(*STEP, "--data", data, "--val_size", 2, output=root / "run")


@pytest.fixture(scope="module")
def model(unsplit):
    return unsplit[1] / "final"


@pytest.fixture
def unlisted_kitti(tmp_path):
    root = layouts.kitti(tmp_path / "kitti")
    shutil.copytree(root / layouts.DRIVE, root / TEST_DRIVE)
    for number, path in enumerate(sorted((root / TEST_DRIVE).rglob("*.png"))):
        save(texture(100 + number), path)
    for path in root.glob("*_list.txt"):
        path.unlink()
    return root, (
        "--test_list",
        save(f"{TEST_DRIVE} 1 l\n{TEST_DRIVE} 3 l\n", tmp_path / "test.txt"),
    )


# Scores


def test_eval_scores_what_training_held_out(unsplit, model, tmp_path):
    data, trained = unsplit
    results = evaluate(model, data, output=tmp_path)
    assert (results["split"], results["samples"]) == (
        "val",
        4,
    )  # two recordings, without their black frames
    assert results["metrics"] == pytest.approx(read(trained, "results.json")["metrics"])
    assert "left out 2 of 6 val frames" in warnings(trained)


def test_eval_scores_all_of_a_new_folder_against_the_training_baseline(model, tmp_path):
    data = recordings(tmp_path / "new", "x", "y", first_seed=10, metres=6)
    save(BLACK, data / "x" / "left" / "0.png")
    results = evaluate(model, data, output=tmp_path / "out")
    assert (results["split"], results["samples"]) == ("all", 5)
    assert (results["baseline_name"], results["baseline"]["abs_rel"]) == (
        "median depth",
        pytest.approx(0.5),
    )


def test_a_model_is_not_validated_on_what_its_first_weights_saw(unsplit, model, tmp_path):
    shutil.copytree(unsplit[0], tmp_path / "data" / "val")
    data = recordings(tmp_path / "data", "train", first_seed=20)
    folder = run(*STEP, "--data", data, "--weights", model, output=tmp_path / "run")
    assert read(folder, "results.json")["samples"] == 4 and "left out 8 of 12" in warnings(folder)


def test_kitti_without_lists_keeps_the_test_drives_out(unlisted_kitti):
    splits = divided(unlisted_kitti[0])
    assert [sequences(splits[name]) for name in ("train", "val", "test")] == [
        [layouts.DRIVE]
    ] * 2 + [[TEST_DRIVE]]
    assert len(TEST_DRIVES) == 28


@pytest.mark.slow
def test_a_released_run_on_the_test_drives_resumes_and_is_never_scored_on_them(
    unlisted_kitti, tmp_path
):
    root, test_list = unlisted_kitti
    flags = (*TINY, "--data", root, "--val_size", 1)
    folder = run(*flags, "--max_steps", 1, "--train_on_test_drives", output=tmp_path / "run")
    trained = {layouts.DRIVE, TEST_DRIVE} - set(
        sequences(read_splits(str(root), Reading(), tmp_path, True)["val"])
    )
    save(f"{trained.pop()} 1 l\n", test_list[1])
    with pytest.raises(UserError, match="trained on all 1 test sample"):
        evaluate(folder / "final", root, *test_list, output=tmp_path / "eval")

    record = read(folder, "run.json") | {"format_version": 1}
    del record["options"]["train_on_test_drives"], record["options"]["allow_overlap"]
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "final" / "training_samples.npy").unlink()
    with pytest.raises(UserError, match="without split lists, test drives included"):
        evaluate(folder / "final", root, *test_list, output=tmp_path / "eval")
    assert read(run(*flags, "--max_steps", 2, output=folder), "run.json")["finished"]["step"] == 2


def test_split_folders_count_at_any_depth(tmp_path):
    splits = divided(
        recordings(tmp_path / "data", "rig/train/a", "rig/train/b", "rig/Test_set/c"), val_size=1
    )
    assert (
        sequences(splits["test"]) == ["rig/Test_set/c/left"]
        and len(splits["train"]) == len(splits["val"]) == 3
    )


def test_split_folders_count_below_left_and_right(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        for side in recording(tmp_path / split, seed).iterdir():
            shutil.move(side, tmp_path / "data" / side.name / split)
    splits = divided(tmp_path / "data")
    assert {name: len(frames) for name, frames in splits.items()} == {
        "train": 3,
        "val": 3,
        "test": 3,
    }
    frame = splits["test"][0]
    assert (frame.other, frame.truth.path) == tuple(
        tmp_path / f"data/{side}/test/0.png" for side in ("right", "depth")
    )


def test_videos_named_as_splits(tmp_path):
    for seed, name in enumerate(("train", "test")):
        film(tmp_path / "data" / f"{name}.mp4", seed)
    assert sequences(divided(tmp_path / "data")["test"]) == ["test.mp4"]


def test_an_unknown_folder_beside_train_is_refused(tmp_path):
    with pytest.raises(UserError, match="holdout/left/ is beside the training split"):
        divided(recordings(tmp_path / "data", "train", "holdout"))


def test_a_recording_in_two_splits_is_refused(tmp_path):
    data = recordings(tmp_path / "data", "train/a", "val/b")
    shutil.copytree(data / "train/a", data / "test/renamed")
    with pytest.raises(
        UserError, match="test/renamed/left in test has the same content as train/a/left in train"
    ):
        divided(data)

    for name in ("train/walk.mp4", "val/stroll.mp4"):
        film(tmp_path / "films" / name, 0)
    with pytest.raises(UserError, match=r"same content as val/stroll.mp4 in val, in 5 image"):
        divided(tmp_path / "films")


@pytest.mark.parametrize("split", ["val", "test"])
def test_extra_data_must_not_hold_scored_frames(split, tmp_path):
    data = recordings(tmp_path / "data", "train", "val", "test")
    with pytest.raises(UserError, match=f"in {split} has the same content as left in --extra_data"):
        divided(data, extra_data=[str(shutil.copytree(data / split, tmp_path / "extra"))])


def test_copies_of_a_recording_are_held_out_together(tmp_path):
    data = recordings(tmp_path / "data", *"abc")
    for name in "abc":
        shutil.copytree(data / name, data / f"{name}_copy")
    held = sequences(divided(data, val_size=1)["val"])
    assert held == [f"{held[0][0]}/left", f"{held[0][0]}_copy/left"]


@pytest.mark.parametrize("name", ["{}.npy", "map{}.npy", "left_{:03d}_depth.npy"])
def test_stored_maps_meet_their_frames(name, tmp_path):
    for number in range(1, 13):
        save(texture(number), tmp_path / "data" / f"{number}.png")
        save(constant(256 * number), tmp_path / "data" / "depth" / f"{number}.png")
        (tmp_path / "maps").mkdir(exist_ok=True)
        np.save(tmp_path / "maps" / name.format(number), constant(number, dtype=np.float32))
    flags = ("--mode", "eval", "--data", tmp_path / "data", "--stored_depth", tmp_path / "maps")
    results = read(run(*flags, "--depth_scale", 256, output=tmp_path / "out"), "results.json")
    assert (results["samples"], results["metrics"]["abs_rel"]) == (12, pytest.approx(0, abs=1e-6))
    assert ("go by order" in warnings(tmp_path / "out")) == name.startswith("map")
    assert results["baseline_name"] == "median depth of the scored samples"


def test_names_outrank_the_order_of_stored_maps(tmp_path):
    for name in ("b_1", "a_1", "unused"):
        np.save(tmp_path / name, np.ones((2, 2)))
    frames = [Frame(f"{name}/left/001.png", "", tmp_path) for name in "ba"]
    assert [path.stem for path in read_stored(tmp_path, frames).values()] == ["b_1", "a_1"]


def test_an_export_names_its_backbone(tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet.pth")
    with mock.patch("recipes.smde.checkpoint.fetch_file", return_value=tmp_path / "resnet.pth"):
        model = checkpoint.build_model(depth_estimation.Options(supervision="stereo"))
    model.save_pretrained(tmp_path / "export")
    assert (
        r"Backbone: timm/resnet18.tv_in1k (BSD-3-Clause)"
        in (tmp_path / "export" / "README.md").read_text()
    )


# Metres


def test_only_the_training_cameras_shape_gives_metres(model, tmp_path):
    for name, size in {"half": (96, 20), "larger": (192, 80), "portrait": (40, 96)}.items():
        save(texture(0, size), tmp_path / "photos" / f"{name}.png")
    found = predict(model, tmp_path / "photos", "--point_cloud", output=tmp_path / "out")
    unknown = ("relative", "unknown", False, False)
    facts = [
        (row["unit"], row["camera"], "point_cloud" in row, "focal_baseline" in row) for row in found
    ]
    assert facts == [unknown, ("metres", "assumed", True, True), unknown]
    assert "relative for 2 image(s)" in warnings(tmp_path / "out")


def test_a_released_export_knows_its_shape_from_its_camera(model):
    opened = DepthModel.from_pretrained(model)
    opened.provenance.facts.clear()
    assert [opened.unit_for(size) for size in ((96, 40), (96, 20))] == ["metres", "relative"]
    cameras = [Camera.from_pixels(80, 80, 48, height / 2, (96, height), 0.2) for height in (44, 20)]
    assert [opened.unit_for((96, 20), camera) for camera in cameras] == ["metres", "relative"]
    assert opened.unit_for((96, 20), cameras[1], "stereo") == "metres"


def test_eval_scales_depth_that_is_not_in_metres(model, tmp_path):
    save(texture(50, (96, 20)), tmp_path / "data" / "0.png")
    save(constant(512, (96, 20)), tmp_path / "data" / "depth" / "0.png")
    results = evaluate(model, tmp_path / "data", "--depth_scale", 256, output=tmp_path / "out")
    assert "median scaling" in results["protocol"] and "training camera's shape" in warnings(
        tmp_path / "out"
    )


# Prediction


def test_prediction_leaves_its_inputs_and_never_reads_its_output(model, tmp_path):
    inputs = [
        save(texture(number), tmp_path / "input_frames" / f"{number}.png") for number in range(2)
    ]
    for source in (tmp_path / "input_frames", tmp_path, tmp_path):
        assert len(predict(model, source, output=tmp_path)) == 2
    assert all(path.is_file() for path in inputs)


def test_two_videos_of_one_name_are_two_results(model, tmp_path):
    output = tmp_path / "out"
    predict(
        model, film(tmp_path / "monday" / "clip.mp4", 0), "--cost_seconds", 0.001, output=output
    )
    predict(model, film(tmp_path / "tuesday" / "clip.mp4", 1, frames=2), output=output)
    earlier = output / "earlier" / "0001_result"
    assert [len(np.load(folder / "depth/00000_clip.npy")) for folder in (earlier, output)] == [5, 2]
    assert (earlier / "cost.json").is_file() and not (output / "cost.json").exists()


def test_a_stopped_prediction_of_a_video_goes_on_and_unpacks_nothing(model, tmp_path):
    flags = (
        model,
        film(tmp_path / "clip.mp4", 0, frames=6),
        "--eval_batch_size",
        2,
        "--video_depth",
        "files",
        "--point_cloud",
    )
    whole = predict(*flags, output=tmp_path / "whole")

    def estimate_and_stop(*arguments, estimate=depth_estimation.estimate):
        assert not list((tmp_path / "out").rglob("000000.jpg"))
        signal.raise_signal(signal.SIGTERM)
        return estimate(*arguments)

    with (
        mock.patch.object(depth_estimation, "estimate", estimate_and_stop),
        pytest.raises(SystemExit),
    ):
        predict(*flags, output=tmp_path / "out")
    with (
        mock.patch.object(
            depth_estimation, "estimate", wraps=depth_estimation.estimate
        ) as estimate,
        mock.patch.object(videos, "read_frames", wraps=videos.read_frames) as decoders,
    ):
        assert predict(*flags, output=tmp_path / "out") == whole
    assert (estimate.call_count, decoders.call_count) == (2, 2)
    for name in (row[key] for row in whole for key in ("depth", "depth_array", "point_cloud")):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_damaged_files_and_odd_names_cost_nothing_else(model, tmp_path):
    names = ["\U0001f600" * 60 + ".png", os.fsdecode(b"caf\xe9.png"), "damaged.png"]
    for seed, name in enumerate(names):
        save(texture(seed), tmp_path / "photos" / name)
    spoil_middle(tmp_path / "photos" / "damaged.png")
    save("no video", tmp_path / "photos" / "damaged.mp4")
    film(tmp_path / "clip.mp4", 0, frames=1).rename(
        tmp_path / "photos" / os.fsdecode(b"th\xe9.mp4")
    )

    found = predict(model, tmp_path / "photos", "--skip_bad_samples", output=tmp_path / "out")
    maps = [tmp_path / "out" / (row.get("depth") or row["depth_array"]) for row in found]
    assert len(found) == 3 and all(path.is_file() for path in maps)
    assert "damaged.png" in warnings(tmp_path / "out") and "damaged.mp4" in warnings(
        tmp_path / "out"
    )


def test_pictures_fit_their_inputs_and_the_maps_can_be_turned_off(model, tmp_path):
    texture(0, (1920, 800)).save(save(BLACK, tmp_path / "inputs" / "photo.jpg"), quality=5)
    film(tmp_path / "inputs" / "clip.mp4", 0, frames=24)
    flags = ("--save_depth", "false", "--save_depth_png", "false")
    found = predict(model, tmp_path / "inputs", *flags, output=tmp_path / "out")
    given, drawn = (
        sum(path.stat().st_size for path in tmp_path.glob(f))
        for f in ("inputs/*", "out/pictures/*")
    )
    assert len(found) == 25 and 0 < drawn <= given
    assert (
        [path.suffix for path in (tmp_path / "out" / "depth").iterdir()] == [".mp4"]
        and "depth" not in found[0]
        and found[0]["median_depth"] > 0
    )


def test_strips_write_what_one_piece_does(tmp_path, monkeypatch):
    depth, camera = 1 + torch.rand(40, 96), Camera(0.6, 1.5, 0.5, 0.25)
    for stem, pixels in {"whole": 10_000, "strips": 700}.items():
        monkeypatch.setattr(outputs, "_STRIP", pixels)
        outputs.write_depth(tmp_path, stem, depth, "metres")
        outputs.write_point_cloud(tmp_path, stem, depth, texture(0), camera)
    assert (tmp_path / "depth/whole.png").read_bytes() == (
        tmp_path / "depth/strips.png"
    ).read_bytes()
    whole, strips = (
        np.frombuffer(
            path.read_bytes().partition(b"end_header\n")[2], [("at", "<f4", 3), ("colour", "u1", 3)]
        )
        for path in (tmp_path / "depth/whole.ply", tmp_path / "depth/strips.ply")
    )
    np.testing.assert_allclose(strips["at"], whole["at"], atol=1e-6)
    np.testing.assert_array_equal(strips["colour"], whole["colour"])


# Resuming


def test_a_corrupt_frame_strands_no_run_and_a_resume_decodes_nothing(tmp_path):
    data = recordings(tmp_path / "data", "train", "val", frames=4)
    spoil_middle(data / "train/left/3.png")
    flags = (*TINY, "--data", data, "--skip_bad_samples", "--max_steps", 1)
    assert "3.png: the image is damaged" in warnings(
        run(*flags, output=data)
    )  # the output folder is the data's

    (data / "train/left/3.png").unlink()
    with mock.patch.object(images, "_decoded", wraps=images._decoded) as decoded:
        run(*flags, output=data)
    assert decoded.call_count == 0
    assert read(run(*flags, "--max_steps", 2, output=data), "run.json")["finished"]["step"] == 2


def test_a_damaged_video_costs_training_only_that_file(tmp_path):
    for seed in range(2):
        film(tmp_path / "data" / f"{seed}.mp4", seed)
    save("no video", tmp_path / "data" / "2.mp4")
    with pytest.raises(UserError, match=r"2.mp4: not a readable video.*--skip_bad_samples"):
        divided(tmp_path / "data")
    assert [
        len(frames) for frames in divided(tmp_path / "data", skip_bad_samples=True).values()
    ] == [5, 5]
    assert len(list((tmp_path / "scratch").iterdir())) == 2


def test_a_resume_notices_changed_truth_and_the_middle_of_a_frame(tmp_path):
    data = recordings(tmp_path / "data", "train", "val")
    for path in list(data.glob("*/[lr]*/*.png")):
        Image.open(path).save(
            path.with_suffix(".bmp")
        )  # whose length and end an edit can leave alone
        path.unlink()
    run(*STEP, "--data", data, output=tmp_path / "run")

    edits = dict.fromkeys(("train/right/1.bmp", "val/left/1.bmp"), spoil_middle)
    for name, edit in (edits | {"val/depth/1.png": lambda path: save(constant(384), path)}).items():
        before = (data / name).read_bytes()
        edit(data / name)
        with pytest.raises(UserError, match="has changed"):
            run(*TINY, "--data", data, "--max_steps", 2, output=tmp_path / "run")
        (data / name).write_bytes(before)


@pytest.mark.slow
def test_a_resume_needs_neither_the_first_weights_nor_vgg(tmp_path):
    data = recordings(tmp_path / "data", "train", "val", frames=2)
    flags = ("--config", "smoke_sdfa_net", "--data", data, "--batch_size", 2, "--log_with", "none")
    start = run(*flags, "--max_steps", 1, output=tmp_path / "start")
    torch.save(Perceptual().state_dict(), start / "vgg.pth")
    flags += (
        "--weights",
        start / "final",
        "--vgg",
        start / "vgg.pth",
        "--loss_weights",
        "perceptual=0.01",
    )
    whole = run(*flags, "--max_steps", 2, output=tmp_path / "whole")
    run(*flags, "--max_steps", 1, output=tmp_path / "run")

    shutil.rmtree(start)
    assert_identical(run(*flags, "--max_steps", 2, output=tmp_path / "run"), whole)
    assert (
        read(tmp_path / "run", "results.json")["model"]["perceptual loss"]
        == "vgg.pth (see its own licence)"
    )


# Limits


@pytest.mark.parametrize("side", [6_000, 30_000])
def test_a_huge_map_is_refused_unread(side, tmp_path):
    content = bytearray(save(constant(1), tmp_path / "map.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "map.png").write_bytes(content)
    np.lib.format.open_memmap(
        tmp_path / "map.npy", "w+", np.uint8, (1, side, side)
    )  # a sparse file

    for name in ("map.png", "map.npy"):
        with pytest.raises(
            UserError, match=f"{name}: the depth map is past the limit of 25 megapixels"
        ):
            Truth(tmp_path / name, read_depth_file).read()
    with pytest.raises(UserError, match="past the limit"):
        read_stored(tmp_path / "map.npy", [Frame("a", "", tmp_path)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 600, "nested too deeply"),
        ("#" * 2_000_000, "past the limit"),
        ("? [fx]\n: 1", "expected lines"),
    ],
    ids=["deep", "long", "complex key"],
)
def test_a_wild_camera_file_is_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_camera(save(text, tmp_path / "camera.yaml"), SIZE)
