import json
import shutil
from pathlib import Path
from unittest import mock

import datasets
import pytest
import timm
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from common.errors import UserError
from recipes import image_classification
from tests.support import jobs
from tests.support.outputs import assert_identical, read

MODULE = "recipes.image_classification"


def run(*flags, output):
    return jobs.run(MODULE, *flags, "--log_with", "none", output=output)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    output = run("--config", "smoke", output=tmp_path_factory.mktemp("trained"))
    return output, next(output.glob("demo_data*"))


def test_the_export_is_a_transformers_model(trained, tmp_path):
    output, pictures = trained
    picture = pictures / "down" / "1.png"
    run("--mode", "predict", "--weights", output / "final", "--input", picture, output=tmp_path)
    (row,) = read(tmp_path, "predictions.jsonl")
    best = transformers.pipeline("image-classification", str(output / "final"), device="cpu")(
        str(picture)
    )[0]
    assert (best["label"], best["score"]) == (
        row["label"],
        pytest.approx(row["probability"], rel=1e-5),
    )


def test_folders_and_tables_give_the_same_scores(trained, tmp_path):
    output, pictures = trained
    paths = sorted(pictures.glob("*/*.png"))
    lines = "".join(f"{path};{path.parent.name}\r\n" for path in paths)
    (tmp_path / "t.csv").write_text(
        f"My pictures\r\n\r\nFile;Kind\r\n{lines}", encoding="utf-16", newline=""
    )
    stored = datasets.Dataset.from_dict(
        {"image": list(map(str, paths)), "label": [p.parent.name for p in paths]}
    )
    stored.cast_column("image", datasets.Image()).class_encode_column("label").save_to_disk(
        tmp_path / "saved"
    )
    found = []
    for data in [
        (pictures,),
        (tmp_path / "t.csv", "--columns", "image=file", "label=kind"),
        (tmp_path / "saved",),
    ]:
        run(
            "--mode",
            "eval",
            "--weights",
            output / "final",
            "--data",
            *data,
            output=tmp_path / "eval",
        )
        probabilities = [row["probability"] for row in read(tmp_path / "eval", "predictions.jsonl")]
        found.append((read(tmp_path / "eval", "results.json")["metrics"], probabilities))
    assert found[0] == found[1] == found[2] and len(found[0][1]) == 11


def test_check_lists_every_problem_and_draws_the_rest(trained, tmp_path):
    shutil.copytree(trained[1] / "down", tmp_path / "down")
    (tmp_path / "down" / "4.png").write_bytes(b"\x89PNG")
    rows = [
        "down/1.png,<script>,",
        "down/4.png,a,",
        "gone.png,a,",
        ",a,",
        "down/7.png,,",
        "down/10.png,a,later",
    ]
    (tmp_path / "t.csv").write_text("\n".join(["image,label,split", *rows, "down/13.png,b,val"]))
    with pytest.raises(UserError, match=r"5 problem\(s\), all listed in"):
        run("--mode", "check", "--data", tmp_path / "t.csv", output=tmp_path / "out")
    problems = (tmp_path / "out" / "problems.txt").read_text()
    assert all(f"t.csv, line {line}" in problems for line in range(3, 8))
    assert "train: 1 usable sample(s), 3 problem(s)" in (tmp_path / "out" / "log.txt").read_text()
    assert "&lt;script&gt;" in (tmp_path / "out" / "report.html").read_text()
    with Image.open(tmp_path / "out" / "contact_sheet.png") as sheet:
        assert len(sheet.getcolors(1 << 24)) > 100


def test_a_timm_model_gets_a_new_head_and_nothing_else_new(trained, tmp_path):
    folder, tensors = tmp_path / "timm", timm.create_model("test_resnet").state_dict()
    folder.mkdir()
    facts = {"mean": [0.5] * 3, "std": [0.25] * 3, "input_size": [3, 32, 32], "classifier": "fc"}
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": facts}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    flags = "--config", "smoke", "--data", trained[1], "--model", folder, "--max_steps", 1
    output = run(*flags, output=tmp_path / "run")
    assert load_file(output / "final" / "model.safetensors")["fc.bias"].shape == (3,)
    run(
        *flags,
        "--mode",
        "eval",
        "--split",
        "val",
        "--weights",
        output / "final",
        output=tmp_path / "eval",
    )
    assert (
        read(tmp_path / "eval", "results.json")["metrics"]
        == read(output, "results.json")["metrics"]
    )
    run(*flags, "--max_steps", 2, output=tmp_path / "unbroken")
    with mock.patch.object(image_classification, "open_whole", None):
        run(*flags, "--max_steps", 2, output=output)
    assert_identical(output, tmp_path / "unbroken", extra_evaluations=[1])
    save_file(
        {name: t for name, t in tensors.items() if name != "bn1.bias"}, folder / "model.safetensors"
    )
    with pytest.raises(UserError, match=r"does not fit its model: 1 tensor.*bn1.bias"):
        run(*flags, output=tmp_path / "other")


def test_the_best_model_goes_to_the_hub(trained, tmp_path):
    flags = "--config", "smoke", "--data", trained[1], "--max_steps", 1, "--push_to_hub", "pets"
    with mock.patch("huggingface_hub.HfApi", autospec=True) as api:
        api().create_repo.side_effect = OSError("401")
        with pytest.raises(UserError, match="pets: the Hub refused it"):
            run(*flags, output=tmp_path)
        assert not (tmp_path / "checkpoints").exists()
        api().create_repo.side_effect, api().create_repo.return_value.repo_id = None, "me/pets"
        run(*flags, output=tmp_path)
    api().create_repo.assert_called_with("pets", private=True, exist_ok=True)
    api().upload_folder.assert_called_once_with(
        repo_id="me/pets",
        folder_path=Path(tmp_path, "best"),
        ignore_patterns=["training_samples.npy"],
    )


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    assert read(run(output=tmp_path), "results.json")["metrics"]["accuracy"] >= 0.9
