import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torchvision
import yaml
from PIL import Image

from common.config import parse_options
from common.errors import UserError
from recipes.loca.model import Loca
from recipes.object_counting import PRESETS, Options
from tests.reference import seeded
from tests.support import jobs
from tests.support.launching import complete, launcher, script_of
from tests.support.outputs import read, rows, snapshot, weights

from .loca import layouts

MODULE = "recipes.object_counting"
TINY = (
    "--config",
    "smoke",
    "--batch_size",
    2,
    "--max_steps",
    2,
    "--val_size",
    1,
    "--log_with",
    "none",
)
TINY += ("--category", "commonest")


def run(*flags, output):
    return jobs.run(MODULE, *flags, output=output)


def predict(model, source, *flags, output):
    return read(
        run("--mode", "predict", "--weights", model, "--input", source, *flags, output=output),
        "predictions.jsonl",
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run("--config", "smoke", output=tmp_path_factory.mktemp("trained"))


def authors_file(path, manifest, prefix="", drop=()):
    layout = json.loads(
        (Path(seeded.__file__).parent / "cases/loca/weights" / f"{manifest}.json").read_text()
    )
    tensors = {
        prefix + name: t
        for name, t in seeded.state_dict(layout, 1).items()
        if not name.startswith(drop)
    }
    torch.save({"epoch": 3, "model": tensors, "best_val_ae": torch.tensor(1.0)}, path)
    return path


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_presets_parse(preset):
    options = parse_options(Options, PRESETS, ["--config", preset, "--data", "somewhere"])
    assert options.zero_shot == (preset in ("adipocytes", "cells", "fsc147_zero_shot"))


def test_the_output_folder(trained):
    results = read(trained, "results.json")
    assert (results["samples"], results["main"]) == (11, "mae")
    assert list(results["metrics"]) == ["mae", "rmse", "bias", "precision", "recall", "f1"]
    baselines = {row["baseline"]: row["mae"] for row in results["tables"]["Baselines"]}
    assert list(baselines) == ["mean count", "blob filter"]
    assert results["baseline"]["mae"] == min(baselines.values())
    assert {"loss", "main_loss", "aux_loss", "mae", "lr"} <= rows(trained, "train")[
        0
    ].keys() & rows(trained, "eval")[0].keys()
    assert [row["lr"] for row in rows(trained, "train")] == pytest.approx([3e-4] * 3 + [2.4e-4] * 3)
    for name in ("best", "final"):
        assert Loca.from_pretrained(trained / name).config.image_size == 48
        assert read(trained / name, "config.json")["preprocessing"]["size"] == [48, 48]
        assert "LOCA" in (trained / name / "README.md").read_text()
    assert (trained / "report.html").read_text().count("data:image/jpeg") == 12


def test_eval_and_predict_agree(trained, tmp_path):
    (demo,) = trained.glob("demo_data*")
    scored = run(
        "--mode", "eval", "--weights", trained / "final", "--data", demo, output=tmp_path / "eval"
    )
    images, results = read(scored, "predictions.jsonl"), read(scored, "results.json")
    assert results["split"] == "test" and len(images) == 11
    assert results["metrics"]["mae"] == pytest.approx(
        sum(abs(row["count"] - row["true_count"]) for row in images) / 11
    )
    labels = read(demo, "annotation_FSC147_384.json")
    mean = sum(len(labels[f"train_{index}.jpg"]["points"]) for index in range(26)) / 26
    assert results["tables"]["Baselines"][0]["mae"] == pytest.approx(
        sum(abs(mean - row["true_count"]) for row in images) / 11
    )
    assert (scored / images[0]["picture"]).is_file()

    picture = demo / "images_384_VarV2" / "test_0.jpg"
    boxes = [
        ",".join(map(str, box[0] + box[2]))
        for box in labels["test_0.jpg"]["box_examples_coordinates"]
    ]
    for flags in [(), ("--exemplar_image", picture)]:
        (row,) = predict(
            trained / "final", picture, "--boxes", *boxes, *flags, output=tmp_path / "predict"
        )
        assert row["count"] == pytest.approx(images[0]["count"], rel=1e-4)
    with (
        Image.open(tmp_path / "predict" / row["picture"]) as drawn,
        Image.open(picture) as original,
    ):
        assert drawn.size == original.size

    model = Loca.from_pretrained(trained / "final")
    count, density = model.count(picture, [list(map(float, box.split(","))) for box in boxes])
    assert count == pytest.approx(images[0]["count"], rel=1e-4) and density.shape == (48, 48)
    with pytest.raises(UserError, match="needs example boxes"):
        model.count(picture)


def test_predicting_on_a_folder_and_a_table(trained, tmp_path):
    table = layouts.row_per_object(tmp_path / "data")
    found = predict(
        trained / "best",
        table.parent / "images",
        "--boxes",
        "4,4,15,15",
        output=tmp_path / "folder",
    )
    assert [row["image"] for row in found] == ["a.PNG", "b é.PNG", "d.PNG", "empty.PNG"]
    assert len({row["count"] for row in found}) == len({row["picture"] for row in found}) == 4
    with pytest.raises(UserError, match="line 5: this model counts from examples"):
        predict(trained / "best", table, output=tmp_path / "table")
    table.write_text("image,x1,y1,x2,y2\nimages/a.PNG,4,4,15,15")
    assert predict(trained / "best", table, output=tmp_path / "table")[0]["count"] == pytest.approx(
        found[0]["count"], rel=1e-4
    )


def test_evaluating_in_a_runs_folder_keeps_the_run(trained, tmp_path):
    folder = Path(shutil.copytree(trained, tmp_path / "run"))
    before = {
        name: (folder / name).read_text() for name in ("config.yaml", "metrics.jsonl", "run.json")
    }
    assert (
        len(read(run("--config", "smoke", "--mode", "eval", output=folder), "predictions.jsonl"))
        == 11
    )
    assert before == {name: (folder / name).read_text() for name in before}


@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        (layouts.voc, ("--num_exemplars", 1)),
        (layouts.dots, ("--zero_shot", "--object_size", 9)),
        (layouts.carpk, ("--shared_exemplars", 2)),
    ],
    ids=["one-shot", "zero-shot", "shared exemplars"],
)
def test_training_with_an_empty_image(layout, flags, tmp_path):
    folder = run(
        *TINY,
        "--batch_size",
        3,
        "--data",
        layout(tmp_path / "data"),
        *flags,
        output=tmp_path / "run",
    )
    assert read(folder, "results.json")["samples"] == 1
    assert 0 < rows(folder)[0]["loss"] < 100


def test_data_may_move_but_not_change(tmp_path):
    source = layouts.voc(tmp_path / "data")
    folder = run(*TINY, "--data", source, output=tmp_path / "run")
    moved = source.rename(tmp_path / "moved")
    assert rows(run(*TINY, "--data", moved, "--max_steps", 3, output=folder))[-1]["step"] == 3
    before = snapshot(folder)
    for shade, picture in enumerate((moved / "JPEGImages").glob("[a-z]*")):
        Image.new("RGB", layouts.SIZE, (shade, 0, 0)).save(picture)
    with pytest.raises(UserError, match=r"the content of --data .* has changed"):
        run(*TINY, "--data", moved, "--max_steps", 4, output=folder)
    changed = dict(snapshot(folder).items() ^ before.items())
    # Only the note that the new images decode; the lock is taken by every launch.
    assert {path.parent.name for path in changed if path.name != ".lock"} == {".inspected"}


@pytest.mark.parametrize(
    ("manifest", "prefix", "flags"),
    [("few_shot", "module.", ("--boxes", "4,4,15,15")), ("zero_shot", "", ())],
)
def test_the_authors_checkpoints_load_without_a_download(
    manifest, prefix, flags, tmp_path, monkeypatch
):
    monkeypatch.setattr("common.backbones.fetch_file", None)
    layouts.pictures(tmp_path / "in")
    path = authors_file(tmp_path / "loca.pt", manifest, prefix)
    image = tmp_path / "in" / "a.PNG"
    (row,) = predict(path, image, "--image_size", 64, *flags, output=tmp_path / "out")
    assert 0 < abs(row["count"]) < math.inf
    assert "CC BY-NC 4.0" in read(tmp_path / "out", "results.json")["model"]["weights"]
    assert yaml.safe_load((tmp_path / "out" / "config.yaml").read_text())["zero_shot"] == (
        manifest == "zero_shot"
    )


@pytest.mark.parametrize(
    "flags",
    [
        ("--config", "smoke", "--split", "val"),
        ("--data", "mine", "--demo_train", 5),
        ("--data", "mine", "--weights", "w", "--backbone", "tiny"),
        ("--mode", "predict", "--input", "a", "--weights", "w", "--shared_exemplars", 2),
    ],
)
def test_a_flag_without_effect_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match=f"{flags[-2]} would have no effect"):
        run(*flags, output=tmp_path)


def test_weights_that_do_not_fit_are_refused(trained, tmp_path):
    path = authors_file(tmp_path / "loca.pt", "few_shot", drop=("encoder.layers.2",))
    with pytest.raises(UserError, match=r"loca.pt does not fit the model: 16 tensor\(s\) missing"):
        predict(path, "unused.png", output=tmp_path)
    with pytest.raises(UserError, match="has heads 4, but the options ask for 2"):
        predict(trained / "best", "unused.png", "--heads", 2, output=tmp_path)


@pytest.mark.parametrize("rate", [0, pytest.param(1e-3, marks=pytest.mark.slow)])
def test_a_backbone_in_swavs_layout_loads_and_trains_only_its_later_stages(rate, tmp_path, capsys):
    start = torchvision.models.resnet18().state_dict()
    torch.save(
        {f"module.{n}": t for n, t in (start | {"prototypes.weight": torch.ones(1)}).items()},
        tmp_path / "swav.pth.tar",
    )
    flags = (
        "--backbone",
        tmp_path / "swav.pth.tar",
        "--backbone_lr",
        rate,
        "--data",
        layouts.voc(tmp_path / "data"),
    )
    final = weights(run(*TINY, *flags, "--max_steps", 1, output=tmp_path / "run"))
    unchanged = [
        torch.equal(final[f"backbone.{n}.weight"], start[f"{n}.weight"])
        for n in ("conv1", "layer1.0.conv1", "layer2.0.conv1")
    ]
    assert unchanged == [True, True, rate == 0]
    assert "CC BY-NC 4.0" in capsys.readouterr().out


@pytest.mark.slow
def test_an_error_is_one_line_and_a_failing_status(tmp_path):
    flags = ("--data", tmp_path / "absent", "--output_dir", tmp_path / "run")
    output = complete(*launcher(None), script_of(MODULE), *flags, status=1)
    assert output.splitlines()[-1] == f"error: {tmp_path}/absent: no such file or folder"
    assert "Traceback" not in output


@pytest.mark.slow
def test_the_demo_halves_the_baselines_error(tmp_path):
    complete(
        Path(sys.executable).with_name("accelerate"),
        "launch",
        script_of(MODULE),
        "--output_dir",
        tmp_path,
    )
    results = read(tmp_path, "results.json")
    assert results["metrics"]["mae"] <= results["baseline"]["mae"] / 2


@pytest.mark.slow
def test_the_papers_preset_takes_a_step_at_full_size(tmp_path):
    flags = (
        "--config",
        "fsc147",
        "--weights",
        authors_file(tmp_path / "loca.pt", "few_shot"),
        "--max_steps",
        1,
    )
    flags += ("--category", "cell")
    folder = run(
        *flags, "--data", layouts.voc(tmp_path / "data"), "--batch_size", 1, output=tmp_path / "run"
    )
    assert Loca.from_pretrained(folder / "final").config == Loca.config_class()
    assert rows(folder)[0]["grad_norm"] > 0
