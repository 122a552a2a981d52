"""What a loop may ask of `Run`, with the toy recipe, in one real launch for each backend."""

import shutil

import pytest
import torch

from tests.support.jobs import call, run_all
from tests.support.launching import DISTRIBUTED, launch_jobs, two_processes
from tests.support.outputs import (
    assert_close_weights,
    assert_identical,
    assert_same_run,
    read,
    rows,
    weights,
)


def toy(*flags, steps=9, **settings):
    return call("tests.support.toy", "--data", "toy", "--max_steps", steps, *flags, **settings)


def fault(kind, step, *flags):
    return "--fault", kind, "--fault_step", step, "--fault_process", 1, *flags


STAGED = ("--unfreeze", 4, "--max_grad_norm", 0.5)
NOISY = (*STAGED, "--live_norm", "--dropout", 0.2, "--gradient_accumulation_steps", 2)
TWO = ("--second_optimizer", 4, "--gradient_accumulation_steps", 2)
IDIOMS = ("--scheduler", "warm_cosine", "--ema_decay", 0.7, "--registered", "--rehearse")
COMPARED = {
    "idioms": [toy(*IDIOMS)],
    "staged": [toy(*STAGED)],
    "contrastive": [toy("--contrastive", "--sgd")],
    "sync_norm": [toy("--live_norm", "--sync_batchnorm", "--sgd")],
    "two_optimizers": [toy(*TWO)],
    "patience": [toy("--eval_every", 1, "--patience", 1, "--scores", 5, 4, 6, 3, 6, 6, 1, 1, 1)],
}
JOBS = COMPARED | {
    "still_frozen": [toy(*STAGED, "--save_every", 1, "--keep_checkpoints", 0, steps=5)],
    "moved": [toy(*STAGED, steps=5)],
    "moved_here": [toy(*STAGED)],
    "idioms_resumed": [
        toy(*IDIOMS, *fault("SIGUSR1", 3, "--fault_in_evaluation")),
        toy(*IDIOMS, steps=5),
        toy(*IDIOMS),
    ],
    "idioms_bf16": [toy(*IDIOMS, "--live_norm", steps=2, precision="bf16")],
    "unbroken": [toy(*NOISY)],
    "rehearsed": [toy(*NOISY, "--rehearse", steps=6), toy(*NOISY, "--rehearse")],
    "resumed_frozen": [toy(*NOISY, steps=2), toy(*NOISY)],
    "signalled": [toy(*NOISY, *fault("SIGTERM", 5)), toy(*NOISY)],
    "signalled_in_evaluation": [
        toy(*NOISY, *fault("SIGUSR1", 6, "--fault_in_evaluation")),
        toy(*NOISY),
    ],
    "two_optimizers_resumed": [toy(*TWO, steps=2), toy(*TWO, steps=5), toy(*TWO)],
    "fp32": [toy("--live_norm", "--sgd", "--max_grad_norm", 0.5)],
    "bf16": [toy("--live_norm", "--sgd", "--max_grad_norm", 0.5, precision="bf16")],
    "fp16": [toy("--live_norm", "--sgd", "--max_grad_norm", 0.5, precision="fp16")],
    "overflow": [
        toy("--save_every", 1, "--keep_checkpoints", 0, *fault("nan_gradient", 8), precision="fp16")
    ],
    "nan": [toy("--save_every", 1, *fault("nan", 5))],
    "nan_gradient": [toy("--save_every", 1, *fault("nan_gradient", 5))],
}


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return run_all(COMPARED | {"moved": JOBS["moved"]}, tmp_path_factory.mktemp("reference"))


def on(config):
    slow = [] if config in ("ddp", "deepspeed_zero2", "fsdp") else [pytest.mark.slow]
    return pytest.param(config, marks=[pytest.mark.xdist_group(f"toy-{config}"), *slow])


@pytest.fixture(scope="module", params=list(map(on, DISTRIBUTED)))
def launched(request, reference, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    shutil.copytree(reference / "moved", root / "moved_here")
    return request.param, launch_jobs(two_processes(request.param), JOBS, root)


def test_a_scheduler_an_average_and_registered_state_survive_a_stop(launched):
    _, root = launched
    assert_identical(root / "idioms_resumed", root / "idioms", extra_evaluations=[5])


def test_the_accelerators_autocast_follows_the_launch(launched):
    _, root = launched
    found = [(root / job / "autocast.txt").read_text() for job in ("idioms", "idioms_bf16")]
    assert found == ["torch.float32", "torch.bfloat16"]


@pytest.mark.parametrize("job", ["staged", "contrastive", "sync_norm", "idioms"])
def test_equals_one_process(launched, reference, job):
    _, root = launched
    assert_same_run(root / job, reference / job)
    assert_close_weights(root / job, reference / job)


def test_a_group_at_rate_zero_stays_put_and_then_moves(launched):
    _, root = launched
    first, last_frozen, free = (
        weights(root / "still_frozen", f"checkpoints/step_{step}") for step in (1, 4, 5)
    )
    assert torch.equal(first["stem.0.weight"], last_frozen["stem.0.weight"])
    # Adam's first step has the size of the rate, which shows that the frozen steps left no trace in
    # its state.
    moved = free["stem.0.weight"] - last_frozen["stem.0.weight"] * (1 - 0.01 * 0.1)
    torch.testing.assert_close(moved.abs(), torch.full_like(moved, 0.01), rtol=1e-2, atol=0)


def test_several_optimizers_work_or_are_refused(launched, reference):
    config, root = launched
    if config.startswith("deepspeed"):
        assert "ddp.yaml or fsdp.yaml" in read(root / "two_optimizers", "seen.json")["error"]
        return
    assert_same_run(root / "two_optimizers", reference / "two_optimizers")
    assert_close_weights(root / "two_optimizers", reference / "two_optimizers")
    assert_identical(
        root / "two_optimizers_resumed", root / "two_optimizers", extra_evaluations=[2, 5]
    )
    torch.testing.assert_close(
        weights(root / "two_optimizers", "best_late"), weights(root / "two_optimizers")
    )


def test_early_stopping_is_decided_together(launched):
    _, root = launched
    assert rows(root / "patience")[-1]["step"] == 6


def test_a_rehearsal_changes_no_bit(launched):
    _, root = launched
    assert_identical(root / "rehearsed", root / "unbroken")


def test_resuming_before_the_unfreeze_changes_no_bit(launched):
    _, root = launched
    assert_identical(root / "resumed_frozen", root / "unbroken", extra_evaluations=[2])


@pytest.mark.parametrize(
    ("job", "step", "status"), [("signalled", 5, 143), ("signalled_in_evaluation", 6, 138)]
)
def test_a_signal_to_one_process_stops_all_and_changes_no_bit(launched, job, step, status):
    _, root = launched
    assert read(root / job, "seen.json")["status"] == status
    assert f"stopped at step {step} and saved" in (root / job / "log.txt").read_text()
    assert_identical(root / job, root / "unbroken")


def test_a_run_moves_between_one_process_and_two(launched, reference, tmp_path):
    config, root = launched
    shutil.copytree(root / "moved", tmp_path / "moved")
    run_all({"moved": [toy(*STAGED)]}, tmp_path)
    for folder in (tmp_path / "moved", root / "moved_here"):
        if config.startswith("deepspeed"):
            assert f"--weights {folder}/checkpoints/step_5" in read(folder, "seen.json")["error"]
        else:
            assert "resuming from" in (folder / "log.txt").read_text()
            assert_close_weights(folder, reference / "staged")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_with_batch_norm(launched, precision):
    _, root = launched
    assert all(
        tensor.dtype in (torch.float32, torch.int64)
        for tensor in weights(root / precision).values()
    )
    found, exact = rows(root / precision, "train"), rows(root / "fp32", "train")
    assert found[0]["loss"] != exact[0]["loss"]
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in found] == pytest.approx([row[name] for row in exact], rel=0.03)
    torch.testing.assert_close(
        weights(root / precision), weights(root / "fp32"), rtol=0.02, atol=2e-3
    )


def test_an_fp16_overflow_only_skips_its_step(launched):
    _, root = launched
    before, skipped, after = (
        weights(root / "overflow", f"checkpoints/step_{step}")["head.weight"] for step in (7, 8, 9)
    )
    assert torch.equal(before, skipped) and not torch.equal(skipped, after)
    log = rows(root / "overflow", "train")
    assert log[7]["loss_scale"] == log[6]["loss_scale"] / 2
    assert log[7]["skipped_steps"] == log[6]["skipped_steps"] + 1


@pytest.mark.parametrize(
    ("job", "cause", "samples"),
    [
        ("nan", "the loss is not finite (terms: loss, fit)", 4),
        ("nan_gradient", "the gradient is not finite", 8),
    ],
)
def test_a_non_finite_step_stops_before_the_update(launched, job, cause, samples):
    _, root = launched
    error = read(root / job, "seen.json")["error"]
    assert error.startswith(f"step 5: {cause}") and error.count("sample_") == samples
    torch.testing.assert_close(
        weights(root / job, "last_good"), weights(root / job, "checkpoints/step_4"), rtol=0, atol=0
    )
    assert rows(root / job)[-1]["step"] == 4
