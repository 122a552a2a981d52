import argparse
import json
import shutil
from pathlib import Path

import pytest
import torch

from common.config import parse_options
from common.errors import UserError
from recipes.action_recognition import PRESETS, Options
from recipes.actionmae import demo
from recipes.actionmae.contract import SubsetScores
from recipes.actionmae.model import ActionMae
from tests.reference import seeded
from tests.support import jobs
from tests.support.launching import complete, launch_jobs, launcher, script_of, two_processes
from tests.support.outputs import assert_close_weights, assert_same_run, read, rows, weights

from .actionmae import layouts

MODULE = "recipes.action_recognition"
SMOKE = ("--config", "smoke", "--log_with", "none")
TINY = (*SMOKE, "--batch_size", 2, "--max_steps", 2)


def run(*flags, output, **settings):
    return jobs.run(MODULE, *flags, output=output, **settings)


def predict(model, source, *flags, output):
    return read(
        run("--mode", "predict", "--weights", model, "--input", source, *flags, output=output),
        "predictions.jsonl",
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(*SMOKE, output=tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def clips(trained):
    return next(trained.glob("demo_data*"))


@pytest.fixture(scope="module")
def scored(trained, clips, tmp_path_factory):
    return run(
        "--mode",
        "eval",
        "--weights",
        trained / "final",
        "--data",
        clips,
        output=tmp_path_factory.mktemp("eval"),
    )


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_presets_parse(preset):
    options = parse_options(Options, PRESETS, ["--config", preset, "--data", "somewhere"])
    assert (options.wiring, options.model) == (
        "repaired",
        "baseline" if "baseline" in preset else "actionmae",
    )
    if preset.startswith("ntu"):
        peak = options.lr * options.batch_size / options.lr_batch_size
        assert peak == pytest.approx(2e-4 if "baseline" in preset else 2.5e-5)


def test_the_output_folder(trained):
    results, steps = read(trained, "results.json"), rows(trained, "train")
    assert (results["samples"], results["main"]) == (11, "top1_mean")
    assert (
        results["metrics"].keys() == results["baseline"].keys() >= {"top1_r", "top5_ds", "top1_rds"}
    )
    assert [row["lr"] for row in steps] == pytest.approx([1e-4 / 3, 2e-4 / 3, 1e-4] + [6.4e-5] * 3)
    assert {row["mask_loss"] == 0 for row in steps} == {
        True,
        False,
    }  # steps with and without the decoder
    assert read(trained / "best", "config.json")["model"]["wiring"] == "repaired"
    report = (trained / "report.html").read_text()
    assert (
        "Confusion matrix" in report
        and "<td>sit down</td>" in report
        and "<td>depth + skeleton</td>" in report
    )


def test_eval_scores_what_it_lists(scored):
    listed, results = read(scored, "predictions.jsonl"), read(scored, "results.json")
    assert (results["split"], len(listed), len(results["tables"]["Subsets"])) == ("test", 11, 7)
    for subset in listed[0]["by_subset"]:
        hits = sum(row["by_subset"][subset] == row["true_label"] for row in listed)
        assert results["metrics"][f"top1_{subset}"] == pytest.approx(hits / 11)
    assert {row["class"] for row in results["tables"]["Classes"]} == set(demo.CLASSES)
    assert (scored / listed[0]["picture"]).is_file()


def test_eval_on_some_modalities(trained, clips, scored, tmp_path):
    flags = (
        "--mode",
        "eval",
        "--weights",
        trained / "final",
        "--data",
        clips,
        "--modalities",
        "skeleton,depth",
    )
    found, whole = read(run(*flags, output=tmp_path), "results.json"), read(scored, "results.json")
    assert [row["modalities"] for row in found["tables"]["Subsets"]] == [
        "depth",
        "skeleton",
        "depth + skeleton",
    ]
    assert found["tables"]["Subsets"][2]["label_loss"] == pytest.approx(
        whole["tables"]["Subsets"][5]["label_loss"]
    )


def test_predict_takes_what_each_clip_has(trained, clips, scored, tmp_path):
    expected = read(scored, "predictions.jsonl")[:3]
    for row, patterns in zip(
        expected, [["*"], [".skeleton"], ["_rgb.avi", "_ir.avi"]], strict=True
    ):
        for path in (
            path for pattern in patterns for path in clips.glob(f"*/{row['clip']}{pattern}")
        ):
            (shutil.copytree if path.is_dir() else shutil.copy)(
                path, layouts.place(tmp_path / "in" / path.name)
            )
    for unused in (tmp_path / "in").glob("*_ir.avi"):
        unused.write_text("this model has no infrared, so this is never decoded")
    found = predict(trained / "final", tmp_path / "in", output=tmp_path / "out")
    assert [row["modalities"] for row in found] == [
        ["rgb", "depth", "skeleton"],
        ["skeleton"],
        ["rgb"],
    ]
    assert [row["label"] for row in found] == [
        r["by_subset"][s] for r, s in zip(expected, ["rds", "s", "r"], strict=True)
    ]
    assert found[0]["probability"] == pytest.approx(expected[0]["probability"], rel=1e-4)

    video = tmp_path / "in" / f"{expected[2]['clip']}_rgb.avi"
    probabilities = ActionMae.from_pretrained(trained / "final").predict(rgb=video)
    assert dict(list(probabilities.items())[:5]) == pytest.approx(found[2]["top5"], rel=1e-4)
    renamed = shutil.copy(video, tmp_path / "holiday.avi")
    assert predict(trained / "final", renamed, output=tmp_path / "out")[0]["top5"] == pytest.approx(
        found[2]["top5"]
    )
    assert predict(trained / "final", renamed, "--modalities", "depth", output=tmp_path / "out")[0][
        "modalities"
    ] == ["depth"]
    with pytest.raises(
        UserError, match=r"the clip has no rgb and no depth and no skeleton \(it has ir\)"
    ):
        predict(
            trained / "final", next((tmp_path / "in").glob("*_ir.avi")), output=tmp_path / "out"
        )


def test_own_clips_with_short_ones_and_batch_statistics(tmp_path):
    config = tmp_path / "own.yaml"
    config.write_text(
        "extends: smoke\nmodalities:\nfreeze_norm: false\nval_size: 1\nfusion: transformer"
        "\nnormalise_keypoints: false"  # which lets it mix 2D and 3D
    )
    folder = run(
        *TINY,
        "--config",
        config,
        "--data",
        layouts.class_folders(tmp_path / "data"),
        output=tmp_path / "run",
    )
    model = ActionMae.from_pretrained(folder / "final")
    assert (model.config.classes, model.config.num_joints) == (("<jump>", "wave"), 7)
    assert "<jump>" not in (folder / "report.html").read_text()


def test_without_validation_the_test_clips_pick_no_model(tmp_path):
    flags = (
        *TINY,
        "--data",
        layouts.utd_mhad(tmp_path / "data"),
        "--modalities",
        "depth",
        "--val_size",
        0,
    )
    folder = run(*flags, "--max_steps", 3, output=run(*flags, output=tmp_path / "run"))
    assert [row["step"] for row in rows(folder, "eval")] == [2, 3] and read(folder, "results.json")[
        "split"
    ] == "test"
    torch.testing.assert_close(weights(folder, "best"), weights(folder), rtol=0, atol=0)
    with pytest.raises(UserError, match="need validation clips"):
        run(*flags, "--patience", 1, output=tmp_path / "patient")


@pytest.mark.slow
def test_modulation_follows_the_global_batch(clips, tmp_path):
    flags = (*SMOKE, "--data", clips, "--model", "baseline", "--max_steps", 2, "--eval_every", 0)
    plain, whole, parts = (
        run(*flags, *more, output=tmp_path / str(number), plain_sgd=True)
        for number, more in enumerate(
            [(), ("--modulation", 1), ("--modulation", 1, "--gradient_accumulation_steps", 2)]
        )
    )
    assert_close_weights(parts, whole)
    with pytest.raises(AssertionError):
        assert_close_weights(plain, whole)


def test_a_frozen_warm_start_in_a_debug_run(trained, clips, tmp_path):
    flags = (
        "--warm_start",
        trained / "final",
        "--pretrained_lr_factor",
        0,
        "--debug",
        "--start_epoch",
        1,
    )
    folder = run(*SMOKE, "--data", clips, *flags, output=tmp_path)
    assert [row["step"] for row in rows(folder)] == [1, 1] and rows(folder)[0][
        "lr"
    ] == pytest.approx(6.4e-5)
    donor = weights(trained)
    assert all(
        torch.equal(t, donor[name]) == (".frames." in name)
        for name, t in weights(folder).items()
        if t.ndim > 1
    )


@pytest.mark.slow
def test_early_stopping(clips, tmp_path):
    folder = run(
        *SMOKE, "--data", clips, "--lr", 1e-12, "--eval_every", 1, "--patience", 0, output=tmp_path
    )
    assert rows(folder)[-1]["step"] == 2


@pytest.mark.slow
def test_the_authors_checkpoint(tmp_path):
    manifest = (
        Path(seeded.__file__).parent
        / "cases/actionmae/weights/actionmae_tiny_rgb_skeleton_sum.json"
    )
    tensors = {
        f"module.{name}": t
        for name, t in seeded.state_dict(json.loads(manifest.read_text()), 1).items()
    }
    torch.save(
        {"model": tensors, "epoch": 3, "args": argparse.Namespace(lr=1)}, tmp_path / "best.ckpt"
    )
    flags = (
        "--mode",
        "eval",
        "--weights",
        tmp_path / "best.ckpt",
        "--data",
        layouts.ntu(tmp_path / "data"),
    )
    folder = run(
        *flags, "--image_size", 32, "--num_frames", 2, "--released_slots", output=tmp_path / "run"
    )
    assert "wiring: released" in (folder / "config.yaml").read_text()
    assert read(folder, "predictions.jsonl")[0]["by_subset"].keys() == {"r", "s", "rs"}
    del tensors["module.decoder_norm.bias"]
    torch.save({"model": tensors}, tmp_path / "best.ckpt")
    with pytest.raises(UserError, match=r"1 tensor\(s\) missing \(autoencoder.decoder.norm.bias\)"):
        run(*flags, output=tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--modalities", "sonar"), "no clip has the sensor `sonar`; they have depth, ir, rgb"),
        (("--modulation", 1), "--modulation needs --model baseline"),
        (("--released_slots",), "needs a model in the released wiring"),
        (("--heads", 3), "width must be even and a multiple of heads"),
        (
            ("--weights", "WEIGHTS", "--wiring", "released"),
            "has wiring repaired, but the options ask for released",
        ),
        (("--modalities", "rgb", "values"), "`values` cannot name a sensor"),
        (("--kinds", "rgb=depth"), "`rgb` is always video"),
        (("--rates", "rgb=fast"), "expected a number of frames a second"),
        (("--fold", 1), "this clip has no subject"),
        (("--fold", 4, "--folds", 3), "there are only 3 folds"),
        (("--none_class",), "needs a table whose `start` and `end` leave stretches"),
        (("--warm_start", "nowhere"), "nowhere: no such file or folder"),
    ],
)
def test_bad_options(flags, message, trained, clips, tmp_path):
    places = {"WEIGHTS": trained / "final"}
    with pytest.raises(UserError, match=message):
        run(*SMOKE, "--data", clips, *(places.get(flag, flag) for flag in flags), output=tmp_path)


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ("--split test", "split"),
        ("--demo_train 5", "demo_train"),
        ("--timeline", "timeline"),
        ("--folds 3", "folds"),
        ("--rates wrist=50", "rates"),
        ("--modalities rgb --people 2", "people"),
        ("--debug --epochs 3", "epochs"),
        ("--protocol ntu60_cross_view", "protocol"),
        ("--val_size 2", "val_size"),
        ("--crop_size 100", "crop_size"),
        ("--model baseline --memory_tokens 2", "memory_tokens"),
        ("--modalities rgb --depth_range clip", "depth_range"),
        ("--modalities rgb --centre_skeleton", "centre_skeleton"),
        ("--modalities skeleton --flip 0.5", "flip"),
        ("--pretrained_lr_factor 0.1", "pretrained_lr_factor"),
        ("--weights MODEL --backbone resnet.pth", "backbone"),
        ("--mode predict --weights MODEL --input CLIPS --released_slots", "released_slots"),
    ],
)
def test_a_flag_without_effect_is_refused(flags, refused, trained, clips, tmp_path):
    places = {"MODEL": trained / "final", "CLIPS": clips}
    flags = [places.get(word, word) for word in flags.split()]
    with pytest.raises(UserError, match=f"--{refused} would have no effect"):
        run(*SMOKE, "--data", clips, *flags, output=tmp_path)


def test_a_recogniser_without_losses_is_scored(trained, clips, tmp_path, monkeypatch):
    class Oracle:
        def score_subsets(self, batch, modalities):
            certain = torch.eye(len(demo.CLASSES))[batch["label"]]
            return SubsetScores(certain[:, None].expand(-1, 2 ** len(modalities) - 1, -1))

    monkeypatch.setattr(f"{MODULE}.recogniser_of", lambda model, options: Oracle())
    run("--mode", "eval", "--weights", trained / "final", "--data", clips, output=tmp_path)
    results = read(tmp_path, "results.json")
    assert (results["metrics"]["top1_mean"], results["losses"]) == (1, {})


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "deepspeed_zero3"])
def test_switches_that_the_smoke_preset_leaves_off_on_two_processes(
    config, trained, clips, tmp_path
):
    def train(*flags, plain_sgd=True):
        return [
            jobs.call(
                MODULE, *SMOKE, "--data", clips, "--eval_every", 0, *flags, plain_sgd=plain_sgd
            )
        ]

    work = {
        "first": train(
            "--debug", plain_sgd=False
        ),  # DeepSpeed cannot be imported while SGD stands in for AdamW
        "live_norm": train(
            "--freeze_norm",
            "false",
            "--sync_batchnorm",
            "--checkpoint_stages",
            "--wiring",
            "released",
        ),
        "modulated": train(
            "--model", "baseline", "--modulation", 1, "--gradient_accumulation_steps", 2
        ),
    }
    work["predicted"] = [
        jobs.call(MODULE, "--mode", "predict", "--weights", trained / "final", "--input", clips)
    ]
    alone, shared = (
        jobs.run_all(work, tmp_path / "alone"),
        launch_jobs(two_processes(config), work, tmp_path),
    )
    for name in ("live_norm", "modulated"):
        assert_same_run(shared / name, alone / name)
    found, expected = (read(root / "predicted", "predictions.jsonl") for root in (shared, alone))
    assert [(row["clip"], row["label"]) for row in found] == [
        (row["clip"], row["label"]) for row in expected
    ]


@pytest.mark.slow
def test_the_demo_learns_motion_from_any_modality(tmp_path):
    complete(*launcher(None), script_of(MODULE), "--output_dir", tmp_path)
    results = read(run("--config", "demo", "--mode", "eval", output=tmp_path), "results.json")
    assert results["split"] == "test" and results["metrics"]["top1"] >= 0.85
    assert all(results["metrics"][f"top1_{initial}"] >= 2 / len(demo.CLASSES) for initial in "rdis")
