"""A pretrained start, measured depth, masks, and videos in and out."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from common.errors import UserError
from common.video import read_frames, write_video
from recipes.smde import demo, fitting
from recipes.smde.ground import distance_to_ground
from recipes.smde.methods import pretrained
from recipes.smde.methods.monodepth2 import Monodepth2
from recipes.smde.model import DepthModel
from recipes.smde.transforms import move_measurements, to_bytes
from tests.support import jobs
from tests.support.outputs import assert_identical, read, rows, weights

K = torch.tensor([[demo.FOCAL, 0, demo.CENTRE[0]], [0, demo.FOCAL, demo.CENTRE[1]], [0, 0, 1]])
SMOKE = ("--config", "smoke", "--batch_size", 2, "--max_steps", 2)


def run(*flags, output):
    return jobs.run("recipes.depth_estimation", *flags, "--log_with", "none", output=output)


def scene(seed):
    return demo.Scene(np.random.default_rng(seed))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Four frames of each of three drives, with depth in millimetres."""
    root = tmp_path_factory.mktemp("recordings")
    (root / "camera.yaml").write_text(
        "fx: 76\ncx: 63.5\ncy: 15.5\nbaseline: 0.5\ndepth_scale: 1000"
    )
    for seed, drive in enumerate(["train/a", "train/b", "val/c"]):
        for number in range(4):
            left, depth = scene(seed).render(0.3 * number, 0.2 * number)
            right, _ = scene(seed).render(0.3 * number + 0.5, 0.2 * number)
            measured = Image.fromarray(np.uint16(1000 * depth))
            for name, image in {"left": left, "right": right, "depth": measured}.items():
                (root / drive / name).mkdir(parents=True, exist_ok=True)
                image.save(root / drive / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "drive.mp4"
    write_video(path, [scene(7).render(0.2 * n, 0.1 * n)[0] for n in range(12)], fps=4, crf="5")
    return path


@pytest.fixture(scope="module")
def hub_model(tmp_path_factory):
    """A folder like a Hub model's, with a tiny Depth Anything."""
    folder = tmp_path_factory.mktemp("depth-anything")
    torch.manual_seed(0)
    pretrained.PretrainedDepth.from_library("tiny", False, {}).encoder.save_pretrained(folder)
    statistics = {"image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    transformers.DPTImageProcessor(size=56, **statistics).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def from_pairs(recordings, tmp_path_factory):
    flags = (*SMOKE, "--data", recordings, "--supervision", "stereo", "--depth_scale", 1000)
    return run(*flags, output=tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def from_video(from_pairs, video, tmp_path_factory):
    flags = (*SMOKE, "--data", video, "--val_size", 0.3, "--weights", from_pairs / "final")
    return run(*flags, "--supervision", "mono", output=tmp_path_factory.mktemp("continued"))


def test_without_weights_the_pretrained_model_predicts(hub_model, recordings, tmp_path):
    image = Image.open(recordings / "val/c/left/0.png").resize((56, 56))
    image.save(tmp_path / "a.png")
    with mock.patch.object(pretrained.PretrainedDepth, "default_backbone", str(hub_model)):
        out = run("--mode", "predict", "--input", tmp_path / "a.png", output=tmp_path / "out")

    (row,) = read(out, "predictions.jsonl")
    assert (row["unit"], row["camera"]) == ("relative", "unknown")
    assert hub_model.name in read(out, "results.json")["model"]["pretrained model"]
    theirs = transformers.pipeline("depth-estimation", str(hub_model), device="cpu")(image)
    inverse = theirs["predicted_depth"].numpy()
    seen = inverse > 0.02 * inverse.mean()
    assert seen.mean() > 0.2
    assert 1 / np.load(out / row["depth"])[seen] == pytest.approx(inverse[seen], rel=1e-3)


def test_the_pretrained_model_replaces_no_other(recordings, tmp_path):
    flags = ("--mode", "eval", "--data", recordings)
    with pytest.raises(UserError, match="needs --weights for a monodepth2 model"):
        run(*flags, "--config", "smoke", output=tmp_path)
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(UserError, match="is a bert, and not a depth model"):
        run(*flags, "--backbone", tmp_path / "bert", output=tmp_path)


def test_the_search_finds_a_known_scale_and_shift():
    views = [(scene(n).render(0, 0), scene(n).render(0.5, 0)[0]) for n in range(2)]
    depth = torch.tensor(np.array([depth for (_, depth), _ in views])).float()[:, None]
    relative = 1 / depth - 0.03
    relative = relative / relative.mean()
    batch = {
        "image": torch.stack([to_bytes(left) for (left, _), _ in views]) / 255,
        "other": torch.stack([to_bytes(right) for _, right in views]) / 255,
        "intrinsics": K.expand(2, 3, 3),
        "baseline": torch.full((2,), -0.5),
    }
    sparse = depth * (torch.rand(depth.shape, generator=torch.Generator().manual_seed(0)) < 0.05)
    fits = fitting.fit_to_pairs(relative, batch), fitting.fit_to_measurements(relative, sparse)
    for (scale, shift), tolerance in zip(fits, (0.02, 0.005), strict=True):
        assert (scale * (relative + shift) * depth - 1).abs().mean() < tolerance


@pytest.mark.parametrize("supervision", ["auto", pytest.param("stereo", marks=pytest.mark.slow)])
def test_quick_exports_metres_and_leaves_the_network(supervision, hub_model, recordings, tmp_path):
    flags = ("--config", "quick", "--data", recordings, "--depth_scale", 1000)
    out = run(*flags, "--backbone", hub_model, "--supervision", supervision, output=tmp_path)
    assert read(out, "results.json")["protocol"].startswith("plain, no scaling")

    model = DepthModel.from_pretrained(out / "best")
    assert model.config.supervision == supervision.replace("auto", "depth")
    assert model.unit_for((128, 48)) == "metres"
    assert 3 < model.predict(recordings / "val/c/left/0.png").median() < 20
    start = transformers.AutoModelForDepthEstimation.from_pretrained(hub_model)
    torch.testing.assert_close(model.encoder.state_dict(), start.state_dict(), rtol=0, atol=0)


def test_measurements_keep_their_values_and_places():
    depth = torch.zeros(40, 60)
    depth[5, 7], depth[30:, 30:45], depth[30:, 45:] = 2.5, 4, 9
    moved = move_measurements(depth, 10, 15)
    assert moved[1, 1] == 2.5 and moved.unique().tolist() == [0, 2.5, 4, 9]


def test_sparse_measured_depth_alone_teaches_metres(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data", ignore=shutil.ignore_patterns("*.yaml"))
    dense = shutil.copytree(data, tmp_path / "dense")
    for path in data.glob("train/*/depth/*.png"):
        kept = np.random.default_rng(0).random((48, 128)) < 0.05
        Image.fromarray(np.asarray(Image.open(path)) * kept).save(path)
    flags = ("--config", "demo", "--data", data, "--supervision", "depth", "--depth_scale", 1000)
    flags += ("--max_depth", 30, "--batch_size", 4, "--eval_every", 0, "--lr_drops", 99)
    flags += ("--height", 36, "--width", 64, "--log_every", 1)
    out = run(*flags, "--max_steps", 40, output=tmp_path / "out")

    # Two scenes teach nothing about a third, so this scores their own pixels, 95% of them new.
    scoring = ("--mode", "eval", "--weights", out / "final", "--split", "train")
    results = read(run(*flags, *scoring, "--data", dense, output=tmp_path / "eval"), "results.json")
    assert "no scaling" in results["protocol"] and results["baseline_name"] == "depth by row"
    assert results["metrics"]["abs_rel"] < 0.2
    assert rows(out, "train")[-1]["measured"] < rows(out, "train")[0]["measured"] / 2


def test_a_mask_leaves_its_pixels_out_of_the_losses_and_scores(recordings, tmp_path):
    mask = np.full((48, 128), 255, np.uint8)
    mask[24:] = 0
    Image.fromarray(mask).save(tmp_path / "mask.png")
    spoilt = shutil.copytree(recordings, tmp_path / "spoilt")
    for path in spoilt.rglob("depth/*.png"):
        Image.fromarray(np.where(mask, Image.open(path), 500).astype(np.uint16)).save(path)
    for path in spoilt.rglob("right/*.png"):
        image = Image.open(path).copy()
        image.paste("red", (0, 36, 128, 48))
        image.save(path)

    flags = (*SMOKE, "--supervision", "stereo+depth", "--depth_scale", 1000)
    flags += ("--mask", tmp_path / "mask.png")
    clean = run(*flags, "--data", recordings, output=tmp_path / "clean")
    found = run(*flags, "--data", spoilt, output=tmp_path / "found")
    torch.testing.assert_close(weights(found), weights(clean))
    assert read(found, "results.json")["metrics"] == read(clean, "results.json")["metrics"]


def test_a_stereo_model_goes_on_with_uncalibrated_video(from_pairs, from_video):
    before, after = weights(from_pairs), weights(from_video)
    assert all((after[name] - tensor).abs().max() < 1e-3 for name, tensor in before.items())

    model = DepthModel.from_pretrained(from_video / "final")
    assert model.has_motion and model.unit == "relative"
    assert 0 < abs(model.camera.fx / 0.8 - 1) < 0.01
    assert "the focal length is learned" in str(read(from_video, "results.json")["warnings"])


def test_the_ground_gives_the_cameras_height():
    depth = torch.tensor(scene(0).render(0, 0)[1]).float()
    assert float(distance_to_ground(depth / 7, K)) == pytest.approx(1.5 / 7, rel=0.01)


def test_a_video_gives_one_array_a_film_a_path_and_a_cloud(from_video, video, tmp_path):
    true_depth = torch.tensor(scene(0).render(0, 0)[1]).float()[None, None]
    forward = F.pad(torch.eye(3), (0, 1))
    forward[2, 3] = 0.1
    truths = {
        "to_depth": lambda self, maps: F.interpolate(true_depth, maps.shape[2:]).expand_as(maps),
        "motion": lambda self, target, *others: forward.expand(len(target), 3, 4),
    }
    flags = ("--mode", "predict", "--weights", from_video / "final", "--input", video)
    with mock.patch.multiple(Monodepth2, **truths):
        out = run(*flags, "--frame_stride", 2, "--fused_cloud", output=tmp_path / "a")
        twice = run(*flags, "--camera_height", 2, output=tmp_path / "b")

    found = read(out, "predictions.jsonl")
    assert [(row["source"], row["frame"]) for row in found] == [
        ("drive.mp4", n) for n in range(0, 12, 2)
    ]
    assert [row["time"] for row in found] == [0, 0.5, 1, 1.5, 2, 2.5]
    stem = "00000_drive"
    names = {f"{stem}{end}" for end in (".npy", ".mp4", "_path.txt", "_fused.ply")}
    assert {path.name for path in (out / "depth").iterdir()} == names

    array = np.load(out / found[0]["depth_array"])
    expected = F.interpolate(true_depth, (34, 40))[0].expand(6, -1, -1)
    assert array.dtype == np.float16 and array == pytest.approx(expected.numpy(), rel=1e-3)
    assert [image.size for image in read_frames(out / f"depth/{stem}.mp4")] == [(128, 48)] * 6
    path = np.loadtxt(out / f"depth/{stem}_path.txt")
    assert path == pytest.approx(np.array([[n / 2, 0, 0, n / 10, 0, 0, 0, 1] for n in range(6)]))
    header, _, body = (out / f"depth/{stem}_fused.ply").read_bytes().partition(b"end_header\n")
    assert (
        f"vertex {len(body) // 15}\n".encode() in header and 34 * 40 < len(body) // 15 < 6 * 34 * 40
    )

    # The camera's height scales the depth and the path alike.
    row = read(twice, "predictions.jsonl")[1]
    scale = row["median_depth"] / found[1]["median_depth"]
    assert row["unit"] == "metres" and row["motion"][2][3] == pytest.approx(0.1 * scale, rel=1e-3)


def test_an_export_removes_its_training_lens_in_prediction(recordings, tmp_path):
    camera = tmp_path / "lens.yaml"
    camera.write_text("fx: 76\ncx: 63.5\ncy: 15.5\nk1: -0.1\ndepth_scale: 1000")
    flags = (*SMOKE, "--data", recordings, "--supervision", "mono", "--camera", camera)
    export = run(*flags, output=tmp_path / "run") / "final"

    image = shutil.copy(recordings / "val/c/left/0.png", tmp_path)
    flags = ("--mode", "predict", "--weights", export, "--input", image)
    maps = {}
    for name, more in {"assumed": (), "given": ("--camera", camera)}.items():
        (row,) = read(run(*flags, *more, output=tmp_path / name), "predictions.jsonl")
        assert row["camera"] == name and row["rectified"] == pytest.approx([76, 76, 63.5, 15.5])
        maps[name] = np.load(tmp_path / name / row["depth"])
    assert (maps["assumed"] == maps["given"]).all()
    assert DepthModel.from_pretrained(export).predict(image).numpy() == pytest.approx(maps["given"])


def test_a_camera_that_never_moves_is_named(recordings, tmp_path):
    data = shutil.copytree(recordings, tmp_path / "data")
    still = np.asarray(Image.open(data / "train/a/left/0.png"), float)
    for number in range(4):
        noisy = (still + np.random.default_rng(number).normal(0, 2, still.shape)).clip(0, 255)
        noisy[20:40, 20 * number : 20 * number + 10] = 0  # someone walks past
        Image.fromarray(noisy.astype(np.uint8)).save(data / f"train/a/left/{number}.png")
    out = run(
        "--config",
        "smoke",
        "--mode",
        "check",
        "--data",
        data,
        "--supervision",
        "mono",
        output=tmp_path / "out",
    )
    log = (out / "log.txt").read_text()
    assert "does not move in `train/a/left`" in log and "train/b" not in log


def test_dinov2_is_a_backbone_and_its_run_resumes_alone(recordings, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "dino")
    flags = (
        *SMOKE,
        "--data",
        recordings,
        "--supervision",
        "stereo",
        "--backbone",
        tmp_path / "dino",
    )
    unbroken = run(*flags, output=tmp_path / "unbroken")
    run(*flags, "--max_steps", 1, output=tmp_path / "run")
    shutil.rmtree(tmp_path / "dino")
    assert_identical(run(*flags, output=tmp_path / "run"), unbroken, extra_evaluations=[1])
    assert DepthModel.from_pretrained(unbroken / "best").config.architecture == "dinov2"


def write_walks(root, split, count, first_seed):
    """Three frames of each scene from a camera that moves and turns."""
    for seed in range(first_seed, first_seed + count):
        turn = np.random.default_rng(seed).uniform(-0.08, 0.08)
        for step in (-1, 0, 1):
            image, _ = scene(seed).render(0.2 * step, 0.2 * step, turn * step)
            folder = root / split / str(seed)
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{step + 1}.png")


@pytest.mark.slow
def test_video_alone_gives_the_focal_length(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "CENTRE", (63.5, 23.5))
    for split, count, first_seed in [("train", 720, 0), ("val", 16, 1000)]:
        write_walks(tmp_path / "data", split, count, first_seed)
    flags = ("--config", "demo_video", "--data", tmp_path / "data")
    export = run(*flags, output=tmp_path / "run") / "final"
    assert DepthModel.from_pretrained(export).camera.fx * 128 == pytest.approx(demo.FOCAL, rel=0.1)


@pytest.mark.slow
def test_the_cameras_height_gives_a_video_model_metres(tmp_path):
    run("--config", "demo_video", output=tmp_path)
    flags = ("--config", "demo_video", "--mode", "eval", "--camera_height", 1.5, "--median_scaling")
    scale = read(run(*flags, output=tmp_path), "results.json")["metrics"]["scale"]
    assert scale == pytest.approx(1, rel=0.1)
