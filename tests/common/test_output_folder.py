"""No user's file and no earlier result is lost, and a stopped prediction goes on."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest

from common import files, image_table
from common.errors import UserError
from common.options import RunOptions
from common.run import Run
from recipes import image_classification
from tests.support import jobs
from tests.support.outputs import read
from tests.support.own_data import classes, contents, noise

SMOKE = (
    "--config",
    "smoke",
    "--batch_size",
    4,
    "--val_size",
    4,
    "--max_steps",
    2,
    "--log_with",
    "none",
)


def run(*flags, output=None):
    return jobs.run("recipes.image_classification", *flags, output=output)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    return run(*SMOKE, "--data", classes(root / "pets", 12), output=root / "run")


@pytest.fixture
def predict(trained):
    def call(source, *flags, output):
        folder = run(
            "--mode",
            "predict",
            "--weights",
            trained / "best",
            "--input",
            source,
            *flags,
            output=output,
        )
        return read(folder, "predictions.jsonl")

    return call


def own_files(folder):
    return {
        name: content
        for name, content in contents(folder).items()
        if not name.parts[0].startswith(".")
    }


@pytest.mark.parametrize(
    "name",
    [
        *("config.yaml", "results.json", "report.html", "metrics.jsonl", "run.json", "log.txt"),
        *("best/notes.txt", "final/model.safetensors", "checkpoints/step_3/x", "best_stereo/x"),
    ],
)
def test_training_refuses_a_folder_where_it_would_overwrite(name, trained, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=rf"{Path(name).parts[0]} is not from a run in this folder"):
        run(*SMOKE, "--data", trained.parent / "pets", output=tmp_path)
    assert own_files(tmp_path) == {Path(name): b"mine"}


def test_a_file_that_the_user_adds_after_a_check_is_theirs(trained, tmp_path):
    run(*SMOKE, "--data", trained.parent / "pets", "--mode", "check", output=tmp_path)
    (tmp_path / "config.yaml").write_text("extends: smoke  # mine")
    with pytest.raises(UserError, match=r"config\.yaml is not from a run"):
        run("--config", tmp_path / "config.yaml", output=tmp_path)


def test_an_edit_to_a_runs_config_is_not_lost(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    text = "# longer\n" + (folder / "config.yaml").read_text().replace(
        "max_steps: 2", "max_steps: 3"
    )
    (folder / "config.yaml").write_text(text)
    assert read(run("--config", folder / "config.yaml", output=folder), "results.json")["step"] == 3
    assert (folder / "config.yaml").read_text() == text
    run(*SMOKE, "--max_steps", 4, "--data", trained.parent / "pets", output=folder)
    assert (folder / "earlier" / "0001_edited" / "config.yaml").read_text() == text


@pytest.mark.parametrize("kept", [["best"], ["checkpoints"], ["best", ".written"]])
def test_models_without_their_run_are_never_trained_over(kept, trained, tmp_path):
    for name in kept:
        shutil.copytree(trained / name, tmp_path / name)
    before = own_files(tmp_path)
    with pytest.raises(UserError, match=r"is not from a run|but not their run\.json"):
        run(
            *SMOKE,
            "--data",
            trained.parent / "pets",
            "--weights",
            trained / "best",
            "--seed",
            1,
            output=tmp_path,
        )
    assert own_files(tmp_path) == before


def test_a_recipe_can_neither_replace_nor_delete_a_users_file(tmp_path):
    noise(tmp_path / "frames" / "1.png", 0)
    before = own_files(tmp_path)
    with Run(RunOptions(mode="predict", output_dir=str(tmp_path))):
        files.remove(tmp_path / "frames")
        with pytest.raises(UserError, match="frames is not from a run"):
            files.write_text(tmp_path / "frames" / "1.png", "")
    assert own_files(tmp_path) == before


def test_an_earlier_prediction_is_moved_aside_whole(predict, tmp_path):
    output = tmp_path / "out"
    monday = predict(classes(tmp_path / "monday", 5), output=output)
    assert (
        predict(tmp_path / "monday", output=output) == monday and not (output / "earlier").exists()
    )
    before = own_files(output)
    assert len(predict(classes(tmp_path / "tuesday", 3, 5), output=output)) == 3
    assert contents(output / "earlier" / "0001_result") == before

    noise(tmp_path / "tuesday" / "cat" / "5.png", 99)  # other input under the same names
    predict(tmp_path / "tuesday", output=output)
    assert len(read(output / "earlier" / "0002_result", "predictions.jsonl")) == 3


def test_a_launch_that_fails_leaves_the_last_result_in_place(predict, trained, tmp_path):
    predict(trained.parent / "pets", output=tmp_path)
    before = own_files(tmp_path)
    with pytest.raises(UserError, match="no such file"):
        predict(tmp_path / "typo", output=tmp_path)
    assert own_files(tmp_path) == before


def test_a_runs_own_score_survives_an_evaluation(trained, tmp_path, capsys):
    folder, own = shutil.copytree(trained, tmp_path / "run"), read(trained, "results.json")
    run("--mode", "eval", "--data", classes(tmp_path / "new", 7, 50), output=folder)
    assert read(folder, "results.json")["samples"] == 7
    assert read(folder / "earlier" / "0001_training", "results.json") == own
    capsys.readouterr()
    run(*SMOKE, "--data", trained.parent / "pets", output=folder)
    assert f"accuracy {own['metrics']['accuracy']:.4g} on 4 val samples" in capsys.readouterr().out

    run(*SMOKE, "--data", trained.parent / "pets", "--max_steps", 3, output=folder)
    assert read(folder / "earlier" / "0002_result", "results.json")["samples"] == 7
    assert read(folder, "results.json")["step"] == 3 and not (folder / "predictions.jsonl").exists()


@pytest.mark.parametrize("output", [None, "."])
def test_output_inside_the_data_is_not_data(output, tmp_path, monkeypatch):
    monkeypatch.chdir(classes(tmp_path / "pets", 12))
    run(*SMOKE, "--data", ".", "--mode", "check", output=output)
    for steps in (2, 3):
        run(*SMOKE, "--data", ".", "--max_steps", steps, output=output)
    (config,) = Path().glob("**/final/config.json")
    assert list(json.loads(config.read_text())["id2label"].values()) == ["cat", "dog"]


@pytest.mark.parametrize("mode", ["predict", "eval"])
@pytest.mark.parametrize("stop", [SystemExit, KeyboardInterrupt], ids=["signal", "kill"])
def test_a_stopped_pass_goes_on_where_it_was(mode, stop, trained, tmp_path):
    flags = ("--mode", mode, "--weights", trained / "best", "--eval_batch_size", 2)
    flags += ("--input" if mode == "predict" else "--data", classes(tmp_path / "new", 11, 50))
    expected = read(run(*flags, output=tmp_path / "unbroken"), "predictions.jsonl")
    real, calls = image_classification.logits_of, []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 4 and stop is SystemExit:
            os.kill(os.getpid(), signal.SIGTERM)
        elif len(calls) == 5 and stop is KeyboardInterrupt:
            raise KeyboardInterrupt
        return real(*arguments)

    with mock.patch.object(image_classification, "logits_of", counted):
        with pytest.raises(stop):
            run(*flags, output=tmp_path / "out")
        (journal,) = tmp_path.glob("out/unfinished/*/*.jsonl")
        journal.write_text(journal.read_text() + '{"done": [8, 9], "entr')
        calls[:] = [1] * 10
        assert read(run(*flags, output=tmp_path / "out"), "predictions.jsonl") == expected
    assert len(calls) - 10 == 2 and len(expected) == 11
    assert (
        not (tmp_path / "out" / "unfinished").exists()
        and not (tmp_path / "out" / "earlier").exists()
    )
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_file_that_fails_late_costs_only_itself(predict, tmp_path, capsys):
    source, real, opened = classes(tmp_path / "new", 9, 50), image_table.RowDataset.__getitem__, []

    def failing(dataset, index):
        opened.append(index)
        if index == 6:
            raise UserError("57.png: damaged")
        return real(dataset, index)

    with mock.patch.object(image_table.RowDataset, "__getitem__", failing):
        with pytest.raises(
            UserError, match=r"57\.png: damaged \(1 of 9 samples .*--skip_bad_samples"
        ):
            predict(source, output=tmp_path / "out")
        assert len(predict(source, "--skip_bad_samples", output=tmp_path / "out")) == 8
    assert opened == [*range(9), 6]
    assert "skipped 1 of 9 samples" in read(tmp_path / "out", "results.json")["warnings"]
    assert "/9 samples" in capsys.readouterr().out  # progress, also where there is no terminal


def test_warnings_stand_beside_the_score_and_the_report_has_no_absolute_path(tmp_path):
    data = classes(tmp_path / "my pets", 40)
    for number in range(30):
        (data / "cat" / f"bad {number}.png").write_text(str(number))
    folder = run(*SMOKE, "--data", data, "--skip_bad_samples", output=tmp_path / "run")
    warnings, report = (
        read(folder, "results.json")["warnings"],
        (folder / "report.html").read_text(),
    )
    counts = [warning for warning in warnings if warning.endswith(" samples")]
    assert sum(int(count.split()[1]) for count in counts) == 30 and all(
        count in report for count in counts
    )
    assert "bad 0.png" in report and "my pets" in report
    assert not [part for part in tmp_path.parts[2:] if part in report]


def test_names_stay_text(predict, tmp_path, capsys):
    data = classes(tmp_path / "<img src=x> [a](b)", 12)
    names = [os.fsdecode(b"caf\xe9.png"), "\x1b[2J.png", "😀" * 60 + ".png"]
    for seed, name in enumerate(names, 90):
        noise(data / "cat" / name, seed)
    (data / "dog" / "\x1b]0;x\x07.png").write_text("no")
    folder = run(*SMOKE, "--data", data, "--skip_bad_samples", output=tmp_path / "run")
    assert (
        r"- Training data: &lt;img src=x&gt; \[a\](b)"
        in (folder / "best" / "README.md").read_text()
    )
    found = {
        Path(row["image"]).name
        for row in predict(data, "--skip_bad_samples", output=tmp_path / "out")
    }
    console = capsys.readouterr().out
    assert found >= set(names) and "\x1b" not in console and r"\x1b]0;x\x07.png" in console


def test_a_full_disk_in_tensorboards_thread_is_one_error(trained, tmp_path):
    from tensorboard.summary.writer.record_writer import RecordWriter

    real = RecordWriter.write

    def cramped(writer, data):
        if b"train/loss" in data:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(writer, data)

    with (
        mock.patch.object(RecordWriter, "write", cramped),
        mock.patch.object(threading, "excepthook") as traceback,
        pytest.raises(UserError, match="Is the disk full"),
    ):
        run(
            "--config", "smoke", "--data", trained.parent / "pets", "--val_size", 4, output=tmp_path
        )
    traceback.assert_not_called()


def test_a_public_repository_gets_nothing_unasked(trained, tmp_path):
    flags = (*SMOKE, "--data", trained.parent / "pets", "--push_to_hub", "me/pets")
    with mock.patch("huggingface_hub.HfApi", autospec=True) as api:
        api().repo_info.return_value.private = False
        with pytest.raises(UserError, match=r"is a public repository.*--push_public"):
            run(*flags, output=tmp_path)
        api().upload_folder.assert_not_called()
        run(*flags, "--push_public", output=tmp_path)
    (ignored,) = api().upload_folder.call_args.kwargs["ignore_patterns"]
    assert (tmp_path / "best" / ignored).stat().st_size == 128 + 8 * 8
