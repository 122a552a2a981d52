import argparse
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image

from common.config import parse_options
from common.errors import UserError
from recipes.visual_grounding import PRESETS, Options
from recipes.vltvg import checkpoint, data, demo, methods, text
from recipes.vltvg.grounder import Found, Grounder
from recipes.vltvg.groups import PRETRAINED
from recipes.vltvg.model import Vltvg, VltvgConfig
from tests.reference import seeded
from tests.support import jobs
from tests.support.launching import complete, launch_jobs, script_of, two_processes
from tests.support.outputs import assert_identical, assert_same_run, read, rows, weights

from .vltvg import layouts

MODULE = "recipes.visual_grounding"
SMOKE = ("--config", "smoke", "--log_with", "none")


def run(*flags, output):
    return jobs.run(MODULE, *flags, output=output)


def predict(model, source, *flags, output):
    folder = run("--mode", "predict", "--weights", model, "--input", source, *flags, output=output)
    return read(folder, "predictions.jsonl")


def moved(before, after):
    """The top-level modules in which a weight differs."""
    return {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}


def at_step(folder, step):
    return weights(folder, f"checkpoints/step_{step}")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(
        *SMOKE,
        "--save_every",
        1,
        "--keep_checkpoints",
        0,
        output=tmp_path_factory.mktemp("trained"),
    )


def test_the_presets_cover_the_twelve_published_settings():
    found = [
        parse_options(Options, PRESETS, ["--config", str(path), "--data", "x"])
        for path in PRESETS.glob("*.yaml")
    ]
    assert sorted((options.dataset, options.backbone) for options in found if options.dataset) == [
        (dataset, backbone)
        for dataset in ("flickr", "gref", "gref_umd", "referit", "unc", "unc+")
        for backbone in ("resnet101", "resnet50")
    ]


def test_the_output_folder(trained):
    results, steps = read(trained, "results.json"), rows(trained, "train")
    assert (results["samples"], results["main"]) == (11, "accuracy_0.5")
    assert results["metrics"].keys() == results["baseline"].keys() >= {"accuracy_0.9", "mean_iou"}
    assert [row["lr_head"] for row in steps] == pytest.approx([3e-4] * 3 + [2.4e-4] * 3)
    for name, rate in {"backbone": 1e-4, "encoder": 2e-4, "bert": 5e-5}.items():
        assert [row[f"lr_{name}"] for row in steps] == pytest.approx([0] * 3 + [0.8 * rate] * 3)
    assert (trained / "report.html").read_text().count("data:image/jpeg") == 12
    log = (trained / "log.txt").read_text()
    assert log.index("a rehearsed step peaked") < log.index("step 1/6")


def test_frozen_modules_stand_still_and_then_move(trained):
    everything = {name.partition(".")[0] for name in weights(trained)}
    assert moved(at_step(trained, 1), at_step(trained, 3)) == everything - set(PRETRAINED)
    assert moved(at_step(trained, 3), at_step(trained, 4)) == everything


@pytest.mark.slow
def test_a_stop_while_frozen_changes_no_bit(trained, tmp_path):
    run(*SMOKE, "--max_steps", 2, output=tmp_path)
    assert_identical(run(*SMOKE, output=tmp_path), trained, extra_evaluations=[2])


def test_the_ablations_of_verification_and_a_later_start(tmp_path):
    flags = ("--verification_sigma", 0.3, "--verification_power", 1.5, "--start_epoch", 1)
    flags += ("--freeze", "verification.sigma", "--freeze_epochs", 2, "--lr_drop", 1)
    flags += ("--lr_drop_factor", 0.1)
    changed = run(
        *SMOKE, *flags, "--warmup_steps", 0, "--lr", 1e-3, "--max_steps", 1, output=tmp_path / "a"
    )
    assert weights(changed)["verification.sigma"] == 0.3
    assert rows(changed)[0]["lr"] == pytest.approx(1e-4)
    assert read(changed, "final/config.json")["model"]["verification_power"] == 1.5

    without = run(*SMOKE, "--verification", "false", "--max_steps", 1, output=tmp_path / "b")
    lost = weights(changed).keys() - weights(without).keys()
    assert {name.partition(".")[0] for name in lost} == {"verification", "context"}


def test_one_parameter_can_wait_and_the_last_stage_can_count_alone(tmp_path):
    flags = ("--freeze", "verification.sigma", "--aux_loss", "false", "--max_steps", 2)
    final = weights(run(*SMOKE, *flags, output=tmp_path))
    assert final["verification.sigma"] == 0.5 and final["verification.scale"] != 1
    assert all(
        row["loss"] == pytest.approx(5 * row["l1"] + 2 * row["giou"]) for row in rows(tmp_path)
    )


def test_eval_predict_and_python_agree_and_encode_each_picture_once(trained, tmp_path):
    table, model = layouts.table(tmp_path / "data"), Vltvg.from_pretrained(trained / "final")
    scored = run(
        "--mode", "eval", "--weights", trained / "final", "--data", table, output=tmp_path / "eval"
    )
    scores, results = read(scored, "predictions.jsonl"), read(scored, "results.json")
    assert [
        (row["image"], row["phrase"], tuple(row["true_box"])) for row in scores
    ] == layouts.EXPECTED
    assert results["metrics"]["mean_iou"] == pytest.approx(sum(row["iou"] for row in scores) / 4)
    assert results["timings"]["phrases_per_second"] > 0

    with mock.patch.object(Vltvg, "encode", autospec=True, side_effect=Vltvg.encode) as encode:
        found = predict(trained / "final", table, output=tmp_path / "predict")
    assert sum(len(call.args[1]) for call in encode.call_args_list) == 2
    for row, score in zip(found, scores, strict=True):
        box = model.locate(table.parent / "images" / row["image"], row["phrase"])
        assert row["box"] == pytest.approx(box, abs=1e-3) == score["box"]
    assert len({tuple(row["box"]) for row in found}) == len({row["picture"] for row in found}) == 4
    with pytest.raises(UserError, match="the phrase is empty"):
        model.locate(Image.new("L", (9, 9)), " ")


@pytest.mark.parametrize("size", [(1, 1), (900, 3)])
def test_any_phrase_on_any_picture(size, trained, tmp_path, capsys):
    Image.new("LA", size).save(tmp_path / "a.png")
    phrases = ["左の猫 🐈", "a ||| b\nc", "<script>alert(1)</script>", "caf\udce9", "red " * 99]
    flags = ("--phrase", *phrases, "--image_size", 80)
    found = predict(
        trained / "checkpoints" / "step_6", tmp_path / "a.png", *flags, output=tmp_path / "out"
    )
    assert [row["phrase"] for row in found] == phrases
    for x1, y1, x2, y2 in (row["box"] for row in found):
        assert 0 <= x1 <= x2 <= size[0] and 0 <= y1 <= y2 <= size[1]
    assert all((tmp_path / "out" / row["picture"]).is_file() for row in found)
    assert "<script>alert" not in (tmp_path / "out" / "report.html").read_text()
    assert "1 of 5 phrases were cut to 40 tokens" in "".join(capsys.readouterr())


def test_training_goes_on_from_an_export_with_your_own_table(trained, tmp_path):
    table = layouts.table(tmp_path / "data").rename(tmp_path / "data" / "mine.csv")
    flags = (
        "--weights",
        trained / "final",
        "--data",
        table,
        "--batch_size",
        1,
        "--max_steps",
        1,
        "--val_size",
        1,
    )
    found = moved(weights(trained), weights(run(*flags, output=tmp_path / "run")))
    assert "decoder" in found and found.isdisjoint(PRETRAINED)
    with pytest.raises(UserError, match="has heads 2, but the options ask for 4"):
        run(*flags, "--heads", 4, output=tmp_path / "other")


class PlainImages(data.ImageSet):
    def sample(self, numbers):
        return {"numbers": numbers}

    def collate(self, samples):
        return {"numbers": [number for sample in samples for number in sample["numbers"]]}


class WholeImage(Grounder):
    """A model with scores, two boxes, its own preprocessing, and neither losses nor maps."""

    def dataset(self, queries):
        return PlainImages(queries)

    def find(self, model, batch, queries, for_drawing=False):
        for number in batch["numbers"]:
            boxes = torch.tensor([[0, 0, *queries[number].size], [0, 0, 1, 1]]).double()
            yield Found(number, boxes, torch.tensor([0.75, 0.25]))


def test_another_model_is_evaluated_and_predicts_through_the_contract(tmp_path, monkeypatch):
    def open_for_use(run, options):
        run.prepare(torch.nn.Linear(1, 1))
        return WholeImage()

    monkeypatch.setattr(methods.vltvg, "open_for_use", open_for_use)
    table = layouts.table(tmp_path / "data")
    scored = run("--mode", "eval", "--weights", tmp_path, "--data", table, output=tmp_path / "eval")
    scores = read(scored, "predictions.jsonl")
    found = predict(tmp_path, table, output=tmp_path / "predict")

    assert len(found) == 4 and read(scored, "results.json")["losses"] == {}
    for row, score in zip(found, scores, strict=True):
        width, height = Image.open(table.parent / "images" / row["image"]).size
        x1, y1, x2, y2 = score["true_box"]
        assert (row["box"], row["score"]) == ([0, 0, width, height], 0.75)
        assert score["iou"] == pytest.approx((x2 - x1) * (y2 - y1) / (width * height))
        assert (tmp_path / "predict" / row["picture"]).is_file()


PREDICTING = ("--mode", "predict", "--weights", "export", "--input", "a.png")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--split", "test"), "it is for --mode eval"),
        (("--phrase", "cup", "--mode", "eval", "--weights", "export"), "it is for --mode predict"),
        (("--relative_boxes", *PREDICTING), "--mode predict reads no labels"),
        (("--image_root", "images", *PREDICTING), "--input is not a table"),
        (("--dataset", "unc"), "--data is not a folder of named datasets"),
        (("--demo_train", 9), "it is for --data demo"),
        (("--detr", "detr.pth", "--weights", "export"), "the backbone and the encoder come from"),
        (("--text_encoder", "tiny", "--weights", "export"), "the text encoder comes from"),
        (("--freeze", "bert", "--freeze_epochs", 0), "--freeze_epochs is 0"),
        (("--freeze_epochs", 3, "--freeze", "none"), "--freeze is none"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, reason, tmp_path):
    with pytest.raises(UserError, match=f"{flags[0]} would have no effect: {reason}"):
        run(*SMOKE, "--data", layouts.table(tmp_path / "data"), *flags, output=tmp_path / "run")


def test_a_flag_with_an_effect_and_a_training_option_stay_accepted(trained, tmp_path):
    root = layouts.index(tmp_path / "data", splits=("val",))
    flags = ("--mode", "eval", "--weights", trained / "final", "--data", root, "--dataset", "unc")
    folder = run(*flags, "--detr", "detr.pth", "--lr", 1, output=tmp_path / "eval")
    assert read(folder, "results.json")["samples"] == 4


@pytest.mark.slow
def test_the_demo_finds_what_the_phrase_names(tmp_path):
    complete(
        Path(sys.executable).with_name("accelerate"),
        "launch",
        script_of(MODULE),
        "--output_dir",
        tmp_path,
    )

    def accuracy(*flags):
        folder = run(
            "--config", "demo", "--mode", "eval", "--split", "test", *flags, output=tmp_path
        )
        return read(folder, "results.json")["metrics"]["accuracy_0.5"]

    assert accuracy() >= 0.7
    assert accuracy("--shuffle_phrases") == pytest.approx(1 / demo.HELD_OUT_SHAPES, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "deepspeed_zero2", "fsdp"])
def test_two_processes_unfreeze_like_one_also_after_a_stop_while_frozen(config, trained, tmp_path):
    whole = jobs.call(MODULE, *SMOKE, "--save_every", 1, "--keep_checkpoints", 0)
    plan = {
        "whole": [whole],
        "resumed": [jobs.call(MODULE, *SMOKE, "--max_steps", 2), jobs.call(MODULE, *SMOKE)],
    }
    launch_jobs(two_processes(config), plan, tmp_path)
    assert_same_run(tmp_path / "whole", trained)
    assert_identical(tmp_path / "resumed", tmp_path / "whole", extra_evaluations=[2])
    assert moved(at_step(trained, 1), at_step(tmp_path / "whole", 3)).isdisjoint(PRETRAINED)
    start, expected, found = at_step(trained, 3), weights(trained), weights(tmp_path / "whole")
    for module in PRETRAINED:
        names = [name for name in start if name.startswith(module)]
        distance, error = (
            torch.cat([(w[n] - expected[n]).ravel() for n in names]).norm() for w in (start, found)
        )
        assert error < 0.01 * distance


@pytest.mark.slow
def test_the_authors_files_load_and_the_papers_preset_takes_a_step_at_full_size(tmp_path):
    layout = json.loads((Path(seeded.__file__).parent / "cases/vltvg/weights/r50.json").read_text())
    tensors = seeded.state_dict(layout, 1)
    torch.save(
        {"model": tensors, "epoch": 89, "args": argparse.Namespace(lr=1e-4)},
        tmp_path / "VLTVG_R50_unc.pth",
    )
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    text.tiny_bert(["left cup"])[1].save_pretrained(tmp_path / "bert")
    flags = (
        "--config",
        "refcoco",
        "--data",
        layouts.index(tmp_path / "data", splits=("train",)),
        "--batch_size",
        1,
    )
    flags += (
        "--max_steps",
        1,
        "--freeze_epochs",
        0,
        "--text_encoder",
        tmp_path / "bert",
        "--val_size",
        1,
    )
    final = weights(
        run(*flags, "--weights", tmp_path / "VLTVG_R50_unc.pth", output=tmp_path / "run")
    )
    stored, start = (
        read(tmp_path / "run" / "final", "config.json")["model"],
        checkpoint.convert(tensors),
    )
    assert VltvgConfig(**stored) == VltvgConfig(bert=stored["bert"])
    assert "no licence" in (tmp_path / "run" / "final" / "README.md").read_text()
    still = [
        torch.equal(final[f"backbone.{n}.weight"], start[f"backbone.{n}.weight"])
        for n in ("conv1", "layer1.0.conv1")
    ]
    assert all(still) and moved(start, final) >= set(PRETRAINED)

    visual = {
        name.replace("trans_encoder", "transformer"): tensor
        for name, tensor in tensors.items()
        if name.startswith(("backbone", "input_proj", "trans_encoder"))
    }
    torch.save(
        {"model": visual | {"query_embed.weight": torch.ones(100, 256)}}, tmp_path / "detr.pth"
    )
    from_detr = checkpoint.build_model(
        Options(), str(tmp_path / "detr.pth"), "tiny", ["cup"]
    ).state_dict()
    assert not moved(
        {name: t for name, t in start.items() if name.startswith(("backbone", "encoder"))},
        from_detr,
    )
    with pytest.raises(UserError, match="a DETR file goes to --detr"):
        run(*flags, "--weights", tmp_path / "detr.pth", output=tmp_path / "other")
