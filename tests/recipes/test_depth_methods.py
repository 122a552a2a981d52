"""The toolbox's further methods, through the script."""

import math

import pytest
import torch

from common.errors import UserError
from tests.support import jobs
from tests.support.jobs import call, run_all
from tests.support.launching import launch_jobs, two_processes
from tests.support.outputs import (
    assert_close_weights,
    assert_identical,
    assert_same_run,
    read,
    rows,
    weights,
)
from tests.support.recipes import DEPTH_METHOD_PRESETS

from .smde import layouts

MODULE = "recipes.depth_estimation"
BRIEF = ("--demo_train", 2, "--demo_held_out", 1, "--batch_size", 2, "--log_with", "none")
SECOND_STAGE = "smoke_fal_net_stage2"
PRESETS = [*DEPTH_METHOD_PRESETS, SECOND_STAGE]


def run(*flags, output):
    return jobs.run(MODULE, *flags, output=output)


@pytest.mark.parametrize("preset", DEPTH_METHOD_PRESETS)
def test_a_method_trains_and_its_export_predicts(preset, tmp_path):
    trained = run("--config", preset, *BRIEF, "--max_steps", 1, output=tmp_path / "run")
    assert 0 < rows(trained, "train")[0]["grad_norm"] < math.inf

    image = max(trained.glob("demo_data*/test/*/left/*.png"))
    flags = ("--mode", "predict", "--weights", trained / "final", "--input", image)
    (row,) = read(run(*flags, output=tmp_path / "out"), "predictions.jsonl")
    from_pairs = preset.endswith(("hints", "epc_depth", "_net"))
    assert row["unit"] == ("metres" if from_pairs else "relative")


def test_fal_nets_teacher_is_the_first_stage_even_after_a_resume(tmp_path):
    with pytest.raises(UserError, match="stage 2 goes on from stage 1: give that model as"):
        run("--config", SECOND_STAGE, *BRIEF, output=tmp_path / "alone")

    first = run("--config", "smoke_fal_net", *BRIEF, "--max_steps", 1, output=tmp_path / "first")
    flags = ("--config", SECOND_STAGE, *BRIEF, "--weights", first / "final")
    for steps in (1, 2):
        second = weights(run(*flags, "--max_steps", steps, output=tmp_path / "second"))
    start = weights(first)["decoder.head.weight"]
    assert torch.equal(second["teacher.1.head.weight"], start)
    assert not torch.equal(second["decoder.head.weight"], start)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--method", "manydepth"), "manydepth cannot be trained by its authors' method"),
        (("--config", "p2net"), "--mode eval or --mode predict with their --weights, or train"),
        (("--config", "edge_of_depth"), "go on from those weights with --method depth_hints"),
        (("--config", "smoke_depth_hints", "--supervision", "mono"), "supervision is stereo"),
        (("--config", "smoke_depth_hints", "--variant", "toolbox"), "--variant would have no"),
        (("--config", "smoke_hr_depth", "--labels", "."), "--labels would have no effect"),
        (("--config", "smoke_hr_depth", "--stage", 2), "--stage would have no effect"),
        (("--config", "smoke_packnet", "--pose_backbone", "a"), "--pose_backbone would have no"),
        (("--config", "smoke_ocfd_net", "--perceptual_resnet", "a"), "has no perceptual term"),
        (("--config", "smoke_fsre_depth"), "no semantic labels"),
    ],
)
def test_what_a_method_cannot_do_is_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(
            *flags,
            "--data",
            layouts.pairs(tmp_path / "data", 12),
            "--val_size",
            3,
            output=tmp_path / "run",
        )


@pytest.fixture(scope="module")
def launched(tmp_path_factory, request):
    """Return the output folders of one process, and of one DDP launch for the selected methods."""
    first_stage = run("--config", "smoke_fal_net", output=tmp_path_factory.mktemp("first"))
    alone, together = {}, {}
    selected = [
        item for item in request.session.items if item.originalname.startswith("test_ddp_gives")
    ]
    for preset in (item.callspec.params["preset"] for item in selected):
        flags = ("--config", preset, "--log_with", "none")
        if preset == SECOND_STAGE:
            flags += ("--weights", first_stage / "final")

        # Adam would hide a gradient of the wrong scale.
        divided = (*flags, "--gradient_accumulation_steps", 2, "--activation_checkpointing")
        alone[f"{preset}/sgd"] = [call(MODULE, *flags, plain_sgd=True)]
        together[f"{preset}/sgd"] = [call(MODULE, *divided, plain_sgd=True)]

        noisy = (*flags, "--freeze_norm", "false", "--eval_every", 6)
        if not preset.startswith(("smoke_epc", "smoke_fal", "smoke_ocfd", "smoke_packnet")):
            noisy += ("--tie_noise", 0.01)
        together[f"{preset}/unbroken"] = [call(MODULE, *noisy, "--max_steps", 6)]
        together[f"{preset}/resumed"] = [call(MODULE, *noisy, "--max_steps", n) for n in (4, 6)]

    return (
        run_all(alone, tmp_path_factory.mktemp("alone")),
        launch_jobs(two_processes("ddp"), together, tmp_path_factory.mktemp("ddp")),
    )


@pytest.mark.slow
@pytest.mark.xdist_group("depth_methods")
@pytest.mark.parametrize("preset", PRESETS)
def test_ddp_gives_the_run_of_one_process_and_resumes_to_the_same_bits(preset, launched):
    alone, together = (root / preset for root in launched)
    assert read(together / "sgd", "seen.json")["processes"] == 2
    assert_same_run(together / "sgd", alone / "sgd")
    assert_close_weights(together / "sgd", alone / "sgd")

    assert "resuming from" in (together / "resumed" / "log.txt").read_text()
    assert_identical(together / "resumed", together / "unbroken", extra_evaluations=[4])


@pytest.mark.slow
@pytest.mark.parametrize("preset", DEPTH_METHOD_PRESETS)
def test_each_demo_learns_to_well_under_the_baseline(preset, tmp_path):
    results = read(
        run("--config", preset.replace("smoke", "demo"), output=tmp_path), "results.json"
    )
    assert results["metrics"]["abs_rel"] < 0.7 * results["baseline"]["abs_rel"]
