"""What a resume needs, what it notices, and what it does not do again."""

import json
import os
import shutil
import subprocess
from unittest import mock

import pytest

from common import images
from common.config import parse_options
from common.engine import sources
from common.errors import UserError
from recipes import __main__ as command
from tests.support import jobs, toy
from tests.support.outputs import assert_identical, read, snapshot
from tests.support.own_data import boxed, classes, noise, phrases

SMALL = (
    "--config",
    "smoke",
    "--batch_size",
    4,
    "--val_size",
    3,
    "--eval_every",
    2,
    "--log_with",
    "none",
)
DATA = {
    "object_counting": lambda root, seed: boxed(root, 11, seed),
    "visual_grounding": lambda root, seed: phrases(root, range(seed, seed + 11)),
    "image_classification": lambda root, seed: classes(root, 11, seed),
}
each_recipe = pytest.mark.parametrize("name", DATA)


def train(name, data, steps, *flags, output):
    return jobs.run(
        f"recipes.{name}", *SMALL, "--data", data, "--max_steps", steps, *flags, output=output
    )


@each_recipe
def test_a_resume_needs_no_first_weights_and_decodes_only_what_it_trains_on(name, tmp_path):
    first = train(name, DATA[name](tmp_path / "other", 100), 1, output=tmp_path / "first")
    data, flags = DATA[name](tmp_path / "data", 0), ("--weights", first / "final")
    unbroken = train(name, data, 4, *flags, output=tmp_path / "unbroken")
    folder = train(name, data, 2, *flags, output=tmp_path / "run")
    shutil.rmtree(first)
    with mock.patch.object(images, "_decoded", side_effect=images._decoded) as decoded:
        train(name, data, 2, *flags, output=folder)
    assert decoded.call_count == (4 if name == "visual_grounding" else 0)  # it rehearses one batch
    assert_identical(train(name, data, 4, *flags, output=folder), unbroken)
    assert_identical(train(name, data, 4, output=folder), unbroken)


@each_recipe
def test_a_change_to_a_validation_image_is_noticed(name, tmp_path):
    data = DATA[name](tmp_path / "data", 0)
    folder = train(name, data, 1, output=tmp_path / "run")
    scored = jobs.run(
        f"recipes.{name}",
        "--mode",
        "eval",
        "--weights",
        folder / "best",
        "--data",
        data,
        output=tmp_path / "e",
    )
    path = next((tmp_path / "data").rglob(read(scored, "predictions.jsonl")[0]["image"]))
    times = path.stat()
    noise(path, 99)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(UserError, match=r"the content of --data .* has changed"):
        train(name, data, 2, output=folder)


def test_a_change_to_validation_labels_is_noticed(tmp_path):
    table = phrases(tmp_path / "data", range(8), marks=["train"] * 5 + ["val"] * 3)
    folder = train("visual_grounding", table, 1, output=tmp_path / "run")
    table.write_text(table.read_text().replace("20,20,val", "20,22,val"))
    with pytest.raises(UserError, match=r"the content of --data .* has changed"):
        train("visual_grounding", table, 2, output=folder)


def test_options_that_the_command_does_not_give_keep_their_stored_values(tmp_path, capsys):
    def launch(steps, *flags, output):
        return jobs.run(
            "tests.support.toy", "--data", "toy", "--max_steps", steps, *flags, output=output
        )

    unbroken = launch(6, "--lr", 0.05, "--seed", 3, output=tmp_path / "unbroken")
    launch(3, "--lr", 0.05, "--seed", 3, output=tmp_path / "run")
    assert_identical(launch(6, output=tmp_path / "run"), unbroken)
    assert "as when this run began: --seed 3 --lr 0.05" in capsys.readouterr().out


def test_a_preset_that_an_upgrade_changes_leaves_a_run_as_it_began(tmp_path, monkeypatch):
    def parse(preset):
        return parse_options(
            toy.Options, presets, ["--config", preset, "--data", "toy", "--output_dir", str(folder)]
        )

    presets = tmp_path / "site-packages" / "recipes"
    presets.mkdir(parents=True)
    for name in ("first", "second"):
        (presets / f"{name}.yaml").write_text("lr: 0.5")
    folder = jobs.run("tests.support.toy", "--data", "toy", "--lr", 0.05, output=tmp_path / "run")
    (folder / "run.json").write_text(json.dumps(read(folder, "run.json") | {"config": "first"}))
    assert (
        parse("first").lr == 0.5
    )  # the user's own preset, edited: the run then refuses the change
    monkeypatch.setattr(sources, "_PACKAGE", presets.parent)
    assert (parse("first").lr, parse("second").lr) == (0.05, 0.5)


@pytest.mark.parametrize("file", ["object_counting.py", "loca/loss.py"])
def test_an_edit_to_a_copy_is_named(file, tmp_path, monkeypatch):
    def launch(steps, *flags):
        sources._digest.cache_clear()  # as in a new process
        return jobs.run(
            "object_counting",
            *SMALL,
            "--data",
            data,
            "--max_steps",
            steps,
            *flags,
            output=tmp_path / "run",
        )

    command.copy("object_counting", tmp_path / "mine")
    monkeypatch.syspath_prepend(tmp_path / "mine")
    data = boxed(tmp_path / "data", 11)
    with jobs.forgetting_modules(tmp_path / "mine"):
        before = snapshot(launch(1))
        (tmp_path / "mine" / file).write_text(
            (tmp_path / "mine" / file).read_text() + "\nEDITED = True\n"
        )
        for steps in (1, 2):
            with pytest.raises(
                UserError,
                match=f"before an edit to {file}. Use a new --output_dir, or give --allow_edits",
            ):
                launch(steps)
        assert snapshot(tmp_path / "run") == before
        launch(2, "--allow_edits")
        assert read(launch(3), "results.json")["warnings"] == [
            f"this run went on after an edit to {file}"
        ]


@pytest.mark.parametrize(
    ("place", "is_edit"), [("site-packages", False), ("pulled", False), ("edited", True)]
)
def test_an_upgrade_is_no_edit(place, is_edit, tmp_path, monkeypatch):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=package, check=True
        )

    def described():
        sources._digest.cache_clear()
        sources._as_cloned.cache_clear()
        return sources.describe_code(None)

    package = tmp_path / place
    (package / "recipes").mkdir(parents=True)
    script = package / "recipes" / "task.py"
    script.write_text("old")
    monkeypatch.setattr(sources, "_PACKAGE", package)
    monkeypatch.setattr(sources, "_files", lambda options: {"script": script})
    if place != "site-packages":
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "old"]):
            git(*words)
    before = described()
    script.write_text("new")
    if place == "pulled":
        git("commit", "-qam", "new")
    assert sources.edited_files(before, described()) == (["task.py"] if is_edit else [])
    sources._as_cloned.cache_clear()
