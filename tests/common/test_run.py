"""The output folder's guarantees, in one process, with the toy recipe."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

from common import files
from common.errors import UserError
from tests.support import jobs
from tests.support.outputs import assert_identical, read, rows, snapshot, weights
from tests.support.toy import Toy

NOISY = ("--live_norm", "--dropout", 0.2, "--log_every", 2)


def train(folder, *flags, steps=9):
    return jobs.run(
        "tests.support.toy", "--data", "toy", *NOISY, "--max_steps", steps, *flags, output=folder
    )


def stop_at(folder, step, *flags):
    with pytest.raises(SystemExit, match="143"):
        train(folder, "--fault", "SIGTERM", "--fault_step", step, *flags)


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("step", range(1, 10))
def test_a_signal_at_any_step(step, unbroken, tmp_path):
    stop_at(tmp_path, step)
    assert f"step_{step}" in checkpoints(tmp_path) and not (tmp_path / "final").exists()
    assert_identical(train(tmp_path), unbroken)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


class Killed(BaseException):
    pass


def test_a_kill_at_every_rename(tmp_path):
    """Renames are the moments at which the folder's visible state changes."""
    flags, real, count = ("--keep_checkpoints", 1, "--save_every", 2), os.replace, 0

    def run_until(folder, limit):
        nonlocal count
        count = 0

        def rename(*args):
            nonlocal count
            count += 1
            if count == limit:
                raise Killed
            real(*args)

        with mock.patch.multiple(os, replace=rename, rename=rename):
            return train(folder, *flags, steps=6)

    reference = run_until(tmp_path / "reference", 0)
    assert count > 15
    for limit in range(1, count + 1):
        folder = tmp_path / str(limit)
        with pytest.raises(Killed):
            run_until(folder, limit)
        for exported in [
            *folder.glob("best"),
            *folder.glob("final"),
            *folder.glob("checkpoints/step_*"),
        ]:
            Toy.from_pretrained(exported)
        assert_identical(train(folder, *flags, steps=6), reference)
        assert not list(folder.rglob("*.partial"))


def test_a_full_disk_keeps_the_previous_checkpoint(unbroken, tmp_path):
    stop_at(tmp_path, 4)
    before, limits = snapshot(tmp_path / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    real = torch.save

    def cramped(*args, **kwargs):  # the write really fails part of the way through
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            real(*args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with (
        mock.patch("torch.save", cramped),
        pytest.raises(UserError, match=r"step_6: could not be written.*disk full"),
    ):
        train(tmp_path, "--keep_checkpoints", 1)
    assert snapshot(tmp_path / "checkpoints") == before
    assert_identical(train(tmp_path), unbroken)


def test_a_failed_export_keeps_the_previous_one(tmp_path):
    model = Toy.from_pretrained(train(tmp_path, steps=1) / "final")
    before = snapshot(tmp_path)
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch.object(files, "_flush", side_effect=full),
        pytest.raises(UserError, match="No space left"),
    ):
        model.save_pretrained(tmp_path / "final")
    assert snapshot(tmp_path) == before


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "flipped bit": lambda folder: flip_a_bit(folder / "model.safetensors"),
    "cut short": lambda folder: os.truncate(folder / "optimizer.bin", 100),
    "missing file": lambda folder: (folder / "optimizer.bin").unlink(),
    "empty state": lambda folder: (folder / "state.json").write_text(""),
    "edited state": lambda folder: (folder / "state.json").write_text(
        (folder / "state.json").read_text().replace('"step": 5', '"step": 4')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, unbroken, tmp_path, capsys):
    stop_at(tmp_path, 5)
    DAMAGE[damage](tmp_path / "checkpoints" / "step_5")
    assert_identical(train(tmp_path), unbroken)
    output = capsys.readouterr().out
    assert f"warning: {tmp_path}/checkpoints/step_5 is damaged" in output
    assert f"resuming from {tmp_path}/checkpoints/step_3" in output


def test_only_damaged_checkpoints_are_an_error(tmp_path):
    stop_at(tmp_path, 2)
    flip_a_bit(tmp_path / "checkpoints" / "step_2" / "optimizer.bin")
    with pytest.raises(UserError, match="every checkpoint is damaged"):
        train(tmp_path)


def test_a_newer_format_is_refused_not_discarded(tmp_path):
    stop_at(tmp_path, 5)
    state = tmp_path / "checkpoints" / "step_5" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="newer release"):
        train(tmp_path)


def test_a_finished_run_is_left_as_it_is(unbroken, tmp_path, capsys):
    folder = Path(shutil.copytree(unbroken, tmp_path / "run"))
    shutil.rmtree(folder / "checkpoints")
    before = snapshot(folder)
    train(folder)
    assert "finished at step 9" in capsys.readouterr().out
    with pytest.raises(UserError, match="cannot be extended"):
        train(folder, steps=12)
    assert snapshot(folder) == before


def test_a_changed_option_is_refused_by_name(unbroken):
    before = snapshot(unbroken)
    with pytest.raises(
        UserError, match=r"--batch_size was 8 and is now 4; --lr was 0.01 and is now 0.5"
    ):
        train(unbroken, "--batch_size", 4, "--lr", 0.5, steps=20)
    assert snapshot(unbroken) == before


def test_a_launch_that_saved_nothing_leaves_the_folder_free(unbroken, tmp_path):
    with pytest.raises(UserError, match="step 2: the loss is not finite"):
        train(tmp_path, "--lr", 5, "--fault", "nan", "--fault_step", 2)
    assert_identical(train(tmp_path), unbroken)


def test_config_yaml_repeats_the_run(unbroken, tmp_path):
    assert_identical(
        jobs.run("tests.support.toy", "--config", unbroken / "config.yaml", output=tmp_path),
        unbroken,
    )


def test_the_best_score_and_patience_survive_a_stop(tmp_path):
    flags = ("--eval_every", 1, "--save_every", 1, "--patience", 3, "--keep_checkpoints", 2)
    flags += ("--scores", 5, 2, 3, 3, 3, 3, 1, 1, 1)
    stop_at(tmp_path, 5, *flags)
    train(tmp_path, *flags)
    assert [row["step"] for row in rows(tmp_path, "eval")] == [1, 2, 3, 4, 5, 6]
    assert checkpoints(tmp_path) == ["step_2", "step_5", "step_6"]
    torch.testing.assert_close(
        weights(tmp_path, "best"), weights(tmp_path, "checkpoints/step_2"), rtol=0, atol=0
    )
    before = snapshot(tmp_path)
    assert snapshot(train(tmp_path, *flags)) == before


def test_evaluating_first_adds_one_row_and_changes_no_bit(unbroken, tmp_path):
    stop_at(tmp_path, 0, "--eval_first", "--fault_in_evaluation")
    stop_at(tmp_path, 2, "--eval_first")
    assert [row["step"] for row in rows(train(tmp_path, "--eval_first"), "eval")] == [0, 3, 6, 9]
    assert_identical(tmp_path, unbroken, extra_evaluations=[0])


def test_a_shorter_run_ends_at_its_checkpoint(tmp_path):
    stop_at(tmp_path, 4)
    with pytest.raises(UserError, match="past the 2 steps"):
        train(tmp_path, steps=2)
    assert read(train(tmp_path, steps=4), "results.json")["step"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gradient_accumulation_steps", 3), r"does not divide into 1 process\(es\) x 3"),
        (("--batch_size", 32), "exceeds the 26 training sample"),
        (("--log_with", "nonsense"), "not an Accelerate tracker"),
    ],
)
def test_impossible_runs_are_refused(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, *flags)


def test_rows_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log = rows(train(tmp_path, "--log_with", "tensorboard", steps=5), "train")
    assert [row["step"] for row in log] == [2, 4, 5]
    timings = {
        "data_seconds",
        "forward_seconds",
        "backward_seconds",
        "samples_per_second",
        "peak_memory_gb",
    }
    assert all(log[0][name] > 0 for name in {"loss", "lr", "fit", "grad_norm", *timings})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in log])
