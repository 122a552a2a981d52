"""The segmentation recipe of docs/new-recipe.md, and with it the template's columns of files."""

import re
import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from tests.support import jobs
from tests.support.launching import ROOT
from tests.support.outputs import assert_identical, read

SMALL = ("--config", "demo", "--demo_size", 20, "--batch_size", 4, "--log_every", 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    page = (ROOT / "docs" / "new-recipe.md").read_text()
    (project / "segmentation.py").write_text(re.findall(r"```python\n(.*?)```", page, re.S)[-1])
    with pytest.MonkeyPatch.context() as patch, jobs.forgetting_modules(project):
        patch.syspath_prepend(project)
        yield lambda *flags, output: jobs.run("segmentation", *flags, output=output)


@pytest.fixture(scope="module")
def trained(run, tmp_path_factory):
    return run(*SMALL, "--max_steps", 4, output=tmp_path_factory.mktemp("trained"))


@pytest.fixture
def data(trained, tmp_path):
    return shutil.copytree(next(trained.glob("demo_data*")), tmp_path / "data")


def test_the_demo_learns_and_predicts(run, tmp_path):
    results = read(run(output=tmp_path), "results.json")
    assert results["metrics"]["iou"] > 0.7 and results["baseline"]["iou"] == 24**2 / 64**2

    run("--mode", "predict", "--input", next(tmp_path.glob("demo_data*/0.png")), output=tmp_path)
    (row,) = read(tmp_path, "predictions.jsonl")
    assert row["area"] == pytest.approx(24**2 / 64**2, rel=0.25)
    assert (tmp_path / row["picture"]).is_file()


def test_a_run_resumes_unless_a_mask_has_changed(run, trained, data, tmp_path):
    flags = (*SMALL, "--data", data)
    for steps in (2, 4):
        run(*flags, "--max_steps", steps, output=tmp_path / "run")
    assert_identical(tmp_path / "run", trained, extra_evaluations=[2])

    Image.new("L", (64, 64), 1).save(data / "3_mask.png")
    with pytest.raises(UserError, match=r"content of --data .* has changed"):
        run(*flags, "--max_steps", 6, output=tmp_path / "run")


def test_the_check_finds_bad_masks_and_draws_the_others(run, data, tmp_path):
    (data / "0_mask.png").unlink()
    (data / "1_mask.png").write_bytes(b"\x89PNG")
    Image.new("L", (64, 32)).save(data / "2_mask.png")
    with pytest.raises(UserError, match=r"3 problem\(s\)"):
        run("--mode", "check", "--data", data, output=tmp_path / "check")

    problems = (tmp_path / "check" / "problems.txt").read_text()
    assert re.search(r"metadata.csv, line 2: .*0_mask.png: no such file", problems)
    assert re.search(r"line 3: .*1_mask.png: not an image", problems)
    assert re.search(r"line 4: .*2_mask.png is 64x32, .* its image of 64x64", problems)
    with Image.open(tmp_path / "check" / "contact_sheet.png") as sheet:  # the images are grey
        red, _, blue = np.asarray(sheet.convert("RGB"), int).transpose(2, 0, 1)
    assert (red - blue > 100).mean() > 0.005


def test_every_layout_gives_the_same_scores(run, trained, data, tmp_path):
    pairs = [(f"{number}.png", f"{number}_mask.png") for number in range(20)]

    def table(rows, header="image,mask"):
        return "\n".join([header, *map(",".join, rows)])

    by_name = shutil.copytree(data, tmp_path / "by_name", ignore=shutil.ignore_patterns("*.csv"))
    (by_name / "train.csv").write_text(table(pairs))
    by_folder = shutil.copytree(data, tmp_path / "by_folder" / "train")
    (by_folder / "metadata.csv").write_text(table(pairs, "file_name,mask"))
    rows = [{"image": str(data / image), "mask": str(data / mask)} for image, mask in pairs]
    kinds = datasets.Features(image=datasets.Image(), mask=datasets.Image())
    datasets.Dataset.from_list(rows, kinds).save_to_disk(tmp_path / "stored")

    for source in (by_name, by_folder.parent, tmp_path / "stored"):
        flags = ("--mode", "eval", "--weights", trained / "final", "--data", source)
        results = read(run(*SMALL, *flags, output=tmp_path / "eval"), "results.json")
        assert results["samples"] == 4
        assert results["metrics"] == pytest.approx(read(trained, "results.json")["metrics"])


@pytest.mark.slow
def test_it_exports_to_onnx(run, trained, tmp_path):
    run("--mode", "export", "--weights", trained / "best", output=tmp_path)
    assert read(tmp_path / "onnx", "model.json")["outputs"]["mask"]["shape"] == ["batch", 64, 64]
