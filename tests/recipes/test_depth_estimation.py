import numpy as np
import pytest
import torch
from PIL import Image

from common.config import parse_options
from common.errors import UserError
from recipes.depth_estimation import PRESETS, Options
from recipes.smde import methods
from recipes.smde.loss import Perceptual
from recipes.smde.model import DepthModel
from tests.support import jobs
from tests.support.launching import complete, script_of, two_processes
from tests.support.outputs import read, rows, weights

from .smde import layouts
from .smde.test_model import authors_tensors

MODULE = "recipes.depth_estimation"
TINY = ("--config", "smoke", "--batch_size", 2, "--max_steps", 2, "--log_with", "none")

NEW_METHOD = """
from dataclasses import dataclass
from .monodepth2 import Monodepth2, Monodepth2Config

@dataclass(frozen=True)
class Config(Monodepth2Config):
    gain: float = 1.0

class MODEL(Monodepth2):
    model_type, config_class = "scaled", Config

    def to_depth(self, sigmoid):
        return self.config.gain * super().to_depth(sigmoid)
"""

PREDICT_ONLY = """
import torch
from ..config import DepthConfig
from ..inference import DepthEstimator

class MODEL(DepthEstimator):
    model_type, config_class, unit = "wall", DepthConfig, "metres"

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.distance = torch.nn.Parameter(torch.tensor(6.0))

    def depth(self, image, other, output):
        return self.distance * torch.ones_like(image[:, :1])
"""


def run(*flags, output):
    return jobs.run(MODULE, *flags, output=output)


def predict(model, source, *flags, output):
    folder = run("--mode", "predict", "--weights", model, "--input", source, *flags, output=output)
    return read(folder, "predictions.jsonl")


def evaluate(model, source, *flags, output):
    return read(
        run("--mode", "eval", "--weights", model, "--data", source, *flags, output=output),
        "results.json",
    )


@pytest.fixture(scope="module")
def tio(tmp_path_factory):
    return run("--config", "smoke_tio_depth", "--eval_first", output=tmp_path_factory.mktemp("tio"))


@pytest.fixture(scope="module")
def from_video(tmp_path_factory):
    root = tmp_path_factory.mktemp("video")
    flags = (
        "--data",
        layouts.video(root / "walk.mp4", 9),
        "--camera",
        layouts.save("fx: 60", root / "phone.yaml"),
    )
    return run(
        *TINY,
        *flags,
        "--supervision",
        "mono",
        "--frame_stride",
        2,
        "--val_size",
        3,
        output=root / "run",
    )


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_presets_parse(preset):
    options = parse_options(Options, PRESETS, ["--config", preset, "--data", "somewhere"])
    usual = "pretrained" if preset in ("quick", "finetune") else "monodepth2"
    assert options.method == next(
        (name for name in methods.method_names() if name in preset), usual
    )
    assert (
        f"--config {preset}" in (PRESETS / f"{preset}.yaml").read_text().splitlines()[0]
        or preset == "demo"
    )


def test_stages_start_in_turn_and_each_output_has_its_best_model(tio):
    train, scores = rows(tio, "train"), rows(tio, "eval")
    assert [row["step"] for row in scores] == [0, 3, 6]
    assert ["photometric" in row and "distill" in row for row in train] == [False] * 3 + [True] * 3
    assert [row["lr_mono"] for row in train] == pytest.approx([1e-4] * 3 + [8e-5] * 3)
    assert [row["lr_refine_shared"] for row in train] == pytest.approx([0] * 3 + [1e-5] * 3)
    assert "stereo_abs_rel" not in scores[1] and scores[1]["abs_rel"] == scores[1]["mono_abs_rel"]
    assert scores[2]["abs_rel"] == scores[2]["refine_abs_rel"] != scores[2]["stereo_abs_rel"]
    for output in ("mono", "stereo", "refine"):
        assert output in DepthModel.from_pretrained(tio / f"best_{output}").trained_outputs()
    stored = read(tio / "final", "config.json")
    assert (stored["model"]["camera"]["baseline"], stored["preprocessing"]["unit"]) == (
        0.5,
        "metres",
    )
    assert read(tio, "results.json")["protocol"] == "plain, no scaling, refine output, png files"
    assert (tio / "pictures" / "00001_training.jpg").is_file()


def test_the_distilled_branch_waits_for_its_stage(tmp_path):
    flags = (
        "--config",
        "smoke_sdfa_net",
        "--data",
        layouts.pairs(tmp_path / "data"),
        "--batch_size",
        4,
    )
    offsets = "decoder.levels.0.distilled_offset.3.weight"
    for epochs, outputs in {1: ["raw"], 2: ["raw", "distilled"]}.items():
        folder = run(*flags, "--epochs", epochs, output=tmp_path / "run")
        assert DepthModel.from_pretrained(folder / "final").trained_outputs() == outputs
        # Adam's first step is as long as its learning rate, unless its count has run since stage 1.
        assert weights(folder)[offsets].abs().max() <= (epochs - 1) * 8e-5
    assert weights(folder)[offsets].any()


def test_predictions_of_a_pair_and_the_python_call_agree(tio, tmp_path):
    left, right = (layouts.pairs(tmp_path / "data") / side / "0.png" for side in ("left", "right"))
    model, output = DepthModel.from_pretrained(tio / "final"), tmp_path / "out"
    (row,) = predict(tio / "final", left, output=output)
    assert (row["output"], row["unit"], row["camera"]) == (
        "refine",
        "relative",
        "unknown",
    )  # another shape
    np.testing.assert_allclose(np.load(output / row["depth"]), model.predict(left), rtol=1e-5)
    (row,) = predict(tio / "final", left, "--right", right, output=output)
    np.testing.assert_allclose(
        np.load(output / row["depth"]), model.predict(left, right), rtol=1e-5
    )

    found = predict(tio / "final", tmp_path / "data", "--point_cloud", output=output)
    assert [(r["output"], r["camera"], r["focal_baseline"]) for r in found] == [
        ("stereo", "given", 12)
    ] * 6
    depth = np.load(output / found[0]["depth"])
    np.testing.assert_allclose(depth, model.predict(left, right) * 12 / (38 * 96 / 128), rtol=1e-5)
    with Image.open(output / found[0]["depth_png"]) as png:
        np.testing.assert_allclose(np.asarray(png) / found[0]["png_scale"], depth, atol=1 / 500)
    body = (output / found[0]["point_cloud"]).read_bytes().partition(b"end_header\n")[2]
    points = np.frombuffer(body, [("at", "<f4", 3), ("colour", "u1", 3)]).reshape(depth.shape)
    np.testing.assert_allclose(
        points["at"][3, 70], depth[3, 70] * np.array([0.5, -0.25, 1]), rtol=1e-5
    )


def test_a_video_gives_relative_depth(from_video, tmp_path):
    assert read(from_video, "results.json")["main"] == "colour_rmse"
    found = predict(
        from_video / "best", layouts.video(tmp_path / "clip.mp4", 3), output=tmp_path / "out"
    )
    assert [(row["image"], row["unit"]) for row in found] == [
        (f"clip_00000{n}.jpg", "relative") for n in range(3)
    ]
    assert "not in metres" in (tmp_path / "out" / "log.txt").read_text()
    results = evaluate(
        from_video / "best", layouts.kitti(tmp_path / "kitti"), output=tmp_path / "eval"
    )
    assert results["protocol"].startswith("kitti, median scaling")
    assert results["metrics"]["abs_rel"] == pytest.approx(0, abs=1e-6)  # the scan has one point


@pytest.mark.parametrize(
    ("layout", "flags", "protocol", "names"),
    [
        (
            layouts.kitti2015,
            ("--output", "stereo"),
            "kitti2015, no scaling, stereo",
            {"abs_rel", "epe", "d1"},
        ),
        (
            layouts.nyu,
            ("--post_processing", "edge"),
            "nyu, median scaling, edge post-processing",
            {"log10", "scale"},
        ),
        (layouts.make3d, (), "make3d, median scaling", {"rmse_log10"}),
        (layouts.middlebury2014, ("--cost_seconds", 0.01), "middlebury", {"epe", "stereo_d1"}),
        (
            layouts.kitti,
            ("--protocol", "kitti_niantic", "--median_scaling"),
            "kitti_niantic, median",
            {"scale_spread"},
        ),
    ],
)
def test_each_benchmark_is_scored_under_its_protocol(layout, flags, protocol, names, tio, tmp_path):
    results = evaluate(tio / "final", layout(tmp_path / "data"), *flags, output=tmp_path / "out")
    assert results["protocol"].startswith(protocol) and names <= results["metrics"].keys()
    if "--cost_seconds" in flags:
        assert list(read(tmp_path / "out", "cost.json")) == ["mono", "stereo", "refine"]


def test_stored_depth_is_scored_without_a_model(tmp_path):
    root = layouts.kitti(tmp_path / "kitti")
    np.save(tmp_path / "maps.npy", np.full((1, 8, 20), 8.4))
    flags = ("--mode", "eval", "--data", root, "--stored_depth", tmp_path / "maps.npy")
    results = read(
        run(*flags, "--improved_truth", root / "annotated", output=tmp_path / "out"), "results.json"
    )
    assert (
        results["metrics"]["abs_rel"] == pytest.approx(0.2)
        and "improved truth" in results["protocol"]
    )
    with pytest.raises(UserError, match=r"holds 1 depth map\(s\) for 2 frame"):
        run(*flags, "--split", "train", output=tmp_path / "out")


def test_a_new_method_is_one_file(tmp_path, monkeypatch):
    layouts.save(NEW_METHOD, tmp_path / "methods" / "scaled.py")
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path / "methods")])
    flags = (
        *TINY,
        "--method",
        "scaled",
        "--data",
        layouts.kitti(tmp_path / "kitti"),
        "--method_settings",
    )
    assert (
        DepthModel.from_pretrained(
            run(*flags, "gain=2", output=tmp_path / "run") / "final"
        ).config.gain
        == 2
    )
    with pytest.raises(UserError, match="gain takes a value such as"):
        run(*flags, "gain=much", output=tmp_path / "other")


def test_a_model_that_only_predicts_joins_with_depth_and_unit(tmp_path, monkeypatch):
    layouts.save(PREDICT_ONLY, tmp_path / "methods" / "wall.py")
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path / "methods")])
    kind = methods.find_method("wall")
    export = tmp_path / "export"
    kind(kind.config_class("none", 8, 16)).save_pretrained(export)

    data = tmp_path / "data"
    image = layouts.save(layouts.texture(0, (106, 32)), data / "0.png")  # KITTI's shape
    layouts.save(layouts.constant(256 * 4, (106, 32)), data / "depth" / "0.png")
    layouts.save("depth_scale: 256", data / "camera.yaml")
    (row,) = predict(export, image, "--post_processing", "multiscale", output=tmp_path / "out")
    assert row["unit"] == "metres" and 4 <= row["median_depth"] <= 6
    results = evaluate(export, data, output=tmp_path / "out")
    assert results["metrics"]["abs_rel"] == pytest.approx(0.5)

    pairs = layouts.pairs(tmp_path / "pairs")
    for flags in (("--weights", export), ("--method", "wall")):
        with pytest.raises(UserError, match="wall cannot be trained"):
            run("--data", pairs, *flags, output=tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--levels", 9), "monodepth2 has no such setting"),
        (("--distill_epoch", 2), "monodepth2 has no such setting"),
        (("--min_depth", 1, "--config", "smoke_sdfa_net"), "sdfa_net has no such setting"),
        (("--stereo_epoch", 2, "--config", "smoke_sdfa_net"), "sdfa_net has no such setting"),
        (("--automask", "false", "--config", "smoke_tio_depth"), "tio_depth has no such setting"),
        (("--vgg", "vgg.pth"), "the loss has no perceptual term"),
        (("--frame_stride", 2, "--supervision", "stereo"), "training on stereo pairs alone"),
        (("--max_zoom", 2), "only crops are zoomed"),
        (("--kitti_camera", "fixed"), "the data is not KITTI raw"),
        (("--median_scaling", "--supervision", "stereo"), "the val split has no ground truth"),
        (("--point_cloud",), "it is for --mode predict"),
        (("--split", "test"), "it is for --mode eval"),
        (("--protocol", "nyu", "--mode", "predict", "--input", "a", "--weights", "b"), "--mode"),
        (("--output", "mono", "--mode", "eval", "--stored_depth", "maps"), "--stored_depth"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, reason, tmp_path):
    with pytest.raises(UserError, match=f"{flags[0]} would have no effect: {reason}"):
        run(*TINY, "--data", layouts.pairs(tmp_path / "data"), *flags, output=tmp_path / "run")


def test_frame_stride_thins_each_predicted_sequence(from_video, tmp_path):
    layouts.video(tmp_path / "a.mp4", 4)
    layouts.video(tmp_path / "b.mp4", 2)
    flags = ("--frame_stride", 3, "--lr", 1)  # a training option stays accepted
    found = predict(from_video / "best", tmp_path, *flags, output=tmp_path / "out")
    assert [row["image"] for row in found] == ["a_000000.jpg", "a_000003.jpg", "b_000000.jpg"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--min_depth", 1), "tio_depth has no such setting"),
        (("--output", "best"), "tio_depth has mono, stereo, refine"),
        (("--output", "stereo"), "the other camera's image is needed"),
        (("--output", "stereo", "--post_processing", "flip"), "no meaning for the stereo output"),
        (("--levels", 9), "has levels 4, but the options ask for 9"),
    ],
)
def test_what_cannot_be_predicted_is_refused(flags, message, tio, tmp_path):
    with pytest.raises(UserError, match=message):
        predict(
            tio / "final",
            layouts.save(layouts.texture(0), tmp_path / "a.png"),
            *flags,
            output=tmp_path / "out",
        )


@pytest.mark.slow
def test_deepspeed_refuses_tio_depth(tmp_path):
    flags = ("--config", "smoke_tio_depth", "--output_dir", tmp_path)
    output = complete(*two_processes("deepspeed_zero2"), script_of(MODULE), *flags, status=1)
    assert "use accelerate_configs/ddp.yaml or fsdp.yaml" in output and not rows(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "share"),
    [("demo", 0.5), ("demo_video", 1), ("demo_sdfa_net", 1), ("demo_tio_depth", 1)],
)
def test_the_demos_beat_constant_depth(preset, share, tmp_path):
    results = read(run("--config", preset, output=tmp_path), "results.json")
    scores = [score for name, score in results["metrics"].items() if name.endswith("abs_rel")]
    assert max(scores) < share * results["baseline"]["abs_rel"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "manifest"),
    [("toolbox_mono", "monodepth2_toolbox"), ("sdfa_net",) * 2, ("tio_depth",) * 2],
)
def test_the_papers_presets_take_a_step_at_full_size(preset, manifest, tmp_path):
    torch.save({"model_params": authors_tensors(manifest)}, tmp_path / "model.pth")
    torch.save(Perceptual().state_dict(), tmp_path / "vgg.pth")
    flags = (
        "--config",
        preset,
        "--weights",
        tmp_path / "model.pth",
        "--max_steps",
        1,
    )
    flags += (
        "--data",
        layouts.kitti(tmp_path / "kitti"),
        "--kitti_camera",
        "calibrated",
        "--batch_size",
        1,
    )
    flags += ("--first_epoch", 31, "--eval_first", "false")
    if preset != "toolbox_mono":  # scoring one output is enough
        flags += ("--output", "raw" if preset == "sdfa_net" else "mono")
        flags += ("--vgg", tmp_path / "vgg.pth")
    step = rows(run(*flags, output=tmp_path / "run"), "train")[0]
    assert step["grad_norm"] > 0 and (
        preset == "toolbox_mono" or min(step["perceptual_3"], step["distill"]) > 0
    )
