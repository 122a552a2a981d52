"""Counting, grounding and the template on a user's own data, with no option set."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
import transformers
from PIL import Image

from common.config import parse_options
from common.errors import UserError
from common.hub_models import uncropped
from recipes import object_counting, visual_grounding
from recipes.loca import data as counting_data
from recipes.vltvg import readers as grounding_readers
from recipes.vltvg.methods import vltvg
from tests.support import jobs
from tests.support.outputs import read
from tests.support.own_data import boxed, classes, noise, phrases

from .loca import layouts as counting_layouts
from .vltvg import layouts as grounding_layouts

COUNTING, GROUNDING, TEMPLATE = (
    f"recipes.{n}" for n in ("object_counting", "visual_grounding", "image_classification")
)
SMALL = ("--config", "smoke", "--batch_size", 2, "--max_steps", 1, "--log_with", "none")


def evaluate(module, run, data, *flags):
    folder = jobs.run(
        module,
        "--mode",
        "eval",
        "--weights",
        run / "best",
        "--data",
        data,
        *flags,
        output=run / "eval",
    )
    return read(folder, "results.json")


@pytest.mark.parametrize(
    ("module", "old", "new", "baseline"),
    [
        (
            COUNTING,
            lambda root: boxed(root, 20),
            lambda root: boxed(root, 7, 50, objects=[("cell", 5)]),
            {"mae": 3},
        ),
        (
            GROUNDING,
            lambda root: phrases(root, range(20)),
            lambda root: phrases(root, range(50, 57), box="4,4,12,12"),
            {"mean_iou": 0.25},
        ),
        (
            TEMPLATE,
            lambda root: classes(root, 20, labels=("cat", "cat", "cat", "dog")),
            lambda root: classes(root, 7, 50, ("dog",)),
            {"accuracy": 0},
        ),
    ],
    ids=["counting", "grounding", "template"],
)
def test_evaluation_scores_the_unseen_against_a_baseline_from_training(
    module, old, new, baseline, tmp_path
):
    data = old(tmp_path / "old")
    run = jobs.run(module, *SMALL, "--data", data, "--val_size", 3, output=tmp_path / "run")
    held_out = evaluate(module, run, data)
    assert (held_out["split"], held_out["samples"]) == ("val", 3)
    assert held_out["metrics"] == pytest.approx(read(run, "results.json")["metrics"], rel=1e-5)
    assert "left out 17 of 20" in held_out["warnings"][0]
    assert evaluate(module, run, data, "--split", "train")["samples"] == 17

    fresh = evaluate(module, run, new(tmp_path / "new"))
    assert (fresh["split"], fresh["samples"]) == ("all", 7)
    assert {name: fresh["baseline"][name] for name in baseline} == pytest.approx(baseline)

    # A model that goes on from it has seen both sets.
    flags = ("--data", new(tmp_path / "new"), "--val_size", 1, "--weights", run / "best")
    assert (
        evaluate(module, jobs.run(module, *SMALL, *flags, output=tmp_path / "tuned"), data)[
            "samples"
        ]
        == 3
    )


@pytest.mark.parametrize(
    ("module", "make"),
    [
        (COUNTING, lambda root: boxed(boxed(root, 6, inner="train"), 9, 50, "test")),
        (COUNTING, lambda root: boxed(boxed(root, 6), 9, 50, "a/Test set")),
        (COUNTING, lambda root: boxed(boxed(root, 6) / "test", 9, 50).parent),
        (
            GROUNDING,
            lambda root: phrases(
                root, range(15), column="subset", marks=["train"] * 6 + ["test"] * 9
            ),
        ),
        (
            TEMPLATE,
            lambda root: classes(
                classes(root / "all" / "train", 6).parent / "test_set", 9, 50
            ).parents[1],
        ),
    ],
)
def test_what_is_marked_as_test_is_not_trained_on(module, make, tmp_path):
    data = make(tmp_path / "data")
    run = jobs.run(module, *SMALL, "--data", data, "--val_size", 2, output=tmp_path / "run")
    assert read(run, "run.json")["samples"] == 4
    results = evaluate(module, run, data)
    assert (results["split"], results["samples"]) == ("test", 9)


@pytest.mark.parametrize(("module", "make"), [(COUNTING, boxed), (TEMPLATE, classes)])
def test_an_unknown_folder_beside_train_is_refused(module, make, tmp_path):
    make(tmp_path / "data" / "train", 6)
    make(tmp_path / "data" / "holdout", 3, 50)
    with pytest.raises(UserError, match=r"holdout/.* is beside the training split"):
        jobs.run(module, *SMALL, "--data", tmp_path / "data", output=tmp_path / "run")


@pytest.mark.parametrize(
    ("module", "make"),
    [
        (COUNTING, lambda root: boxed(boxed(root / "train", 6).parent / "test", 3, 4).parent),
        (
            GROUNDING,
            lambda root: phrases(root, [*range(6), 4, 5, 6], marks=["train"] * 6 + ["test"] * 3),
        ),
        (TEMPLATE, lambda root: classes(classes(root / "train", 6).parent / "test", 3, 4).parent),
    ],
)
def test_the_same_image_in_two_splits_is_refused(module, make, tmp_path):
    flags = (*SMALL, "--data", make(tmp_path / "data"), "--val_size", 1)
    with pytest.raises(
        UserError, match=r"2 of \d \w+ samples have the same content as one in another split"
    ):
        jobs.run(module, *flags, output=tmp_path / "run")
    with pytest.raises(UserError, match="1 problem"):
        jobs.run(module, *flags, "--mode", "check", output=tmp_path / "check")


def test_a_counter_remembers_its_class(tmp_path):
    data = boxed(tmp_path / "smears", 8, objects=[("RBC", 5), ("WBC", 1)])
    with pytest.raises(
        UserError, match=r"several classes \(RBC 40, WBC 8\); choose with --category"
    ):
        jobs.run(COUNTING, *SMALL, "--data", data, output=tmp_path / "run")
    flags = ("--data", data, "--val_size", 2, "--zero_shot", "--category", "WBC")
    run = jobs.run(COUNTING, *SMALL, *flags, output=tmp_path / "run")
    assert evaluate(COUNTING, run, data)["model"]["category"] == "WBC"
    assert [row["true_count"] for row in read(run / "eval", "predictions.jsonl")] == [1, 1]
    assert all(
        "Category: WBC" in (run / name).read_text()
        for name in ("best/README.md", "eval/report.html")
    )
    with pytest.raises(UserError, match=r"this model counts WBC, and .* has RBC"):
        evaluate(COUNTING, run, boxed(tmp_path / "red", 3, 50, objects=[("RBC", 2)]))


def test_the_backbone_is_permissive_by_default_and_its_terms_are_recorded(tmp_path):
    def backbone(*flags):
        return parse_options(
            object_counting.Options, object_counting.PRESETS, ["--data", "x", *flags]
        ).backbone

    assert (backbone(), backbone("--config", "fsc147_zero_shot")) == (
        "timm/resnet50.a1_in1k",
        "swav",
    )
    tensors, data = torchvision.models.resnet18().state_dict(), boxed(tmp_path / "data", 4)
    for name, more in {"plain": {}, "renamed": {"prototypes.weight": torch.ones(1)}}.items():
        torch.save(tensors | more, tmp_path / f"{name}.pth")
        flags = ("--data", data, "--val_size", 1, "--backbone", tmp_path / f"{name}.pth")
        card = (
            jobs.run(COUNTING, *SMALL, *flags, output=tmp_path / name) / "best" / "README.md"
        ).read_text()
        assert f"Backbone: {name}.pth" in card and ("CC BY-NC" in card) == bool(more)


def test_only_benchmarks_are_mirrored_or_cropped(tmp_path):
    counting, grounding = object_counting.Options(), visual_grounding.Options()
    for source, chance in [
        (boxed(tmp_path / "a", 2), 0),
        (counting_layouts.fsc147(tmp_path / "b"), 0.5),
    ]:
        scenes = counting_data.checked(
            counting_data.read_dataset(str(source))["train"], None, False
        )
        dataset = object_counting.as_trained(counting, "train", scenes)
        dataset.on_device = True
        assert any(any(dataset[0]["layout"].flipped) for _ in range(30)) == bool(chance)

    own = phrases(tmp_path / "c", range(2), "das Quadrat links")
    for source, changed in [
        (own, False),
        (grounding_layouts.index(tmp_path / "d", splits=("train",)), True),
    ]:
        queries = grounding_readers.read_dataset(str(source), grounding_readers.Layout())["train"]
        dataset = visual_grounding.as_trained(grounding, vltvg, "train", queries)
        assert (
            any(dataset[0]["mirrored"] for _ in range(30))
            == bool(dataset.augmentation.crop)
            == changed
        )


def test_the_template_tells_left_from_right(tmp_path):
    for number in range(80):
        pixels = np.random.default_rng(number).integers(0, 60, (32, 32, 3), dtype=np.uint8)
        pixels[8:24] += np.tile(np.uint8([0, 60, 120, 180]), 8)[:: 1 - 2 * (number % 2), None]
        (folder := tmp_path / "arrows" / ("left", "right")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(folder / f"{number}.png")
    flags = (
        "--config",
        "demo",
        "--data",
        tmp_path / "arrows",
        "--batch_size",
        8,
        "--epochs",
        4,
        "--eval_every",
        0,
    )
    run = jobs.run(
        TEMPLATE, *flags, "--save_every", 0, "--log_with", "none", output=tmp_path / "run"
    )
    assert read(run, "results.json")["metrics"]["accuracy"] == 1


@pytest.mark.parametrize(
    "kind", ["ConvNextImageProcessor", "BitImageProcessor", "ViTImageProcessor", "timm"]
)
def test_the_template_sees_the_sides_of_a_wide_image(kind, tmp_path):
    if kind == "timm":
        facts = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9}
        config = transformers.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=facts)
        processor = transformers.TimmWrapperImageProcessor(facts, architecture="test_resnet")
    else:
        config, processor = transformers.ResNetConfig(), getattr(transformers, kind)(size=224)
    for part in (uncropped(processor, config), config):
        part.save_pretrained(tmp_path)
    plain, marked = (Image.new("RGB", (320, 180), "gray") for _ in range(2))
    marked.paste("white", (0, 60, 40, 120))
    found = transformers.AutoImageProcessor.from_pretrained(tmp_path)(
        [plain, marked], return_tensors="pt"
    ).pixel_values
    torch.testing.assert_close(found[0], processor(plain, return_tensors="pt").pixel_values[0])
    assert (found[1] - found[0]).max() > 0.9


def test_refcoco_needs_a_detr_that_has_not_seen_its_evaluation_images(tmp_path, caplog):
    data = grounding_layouts.index(tmp_path / "data", splits=("train", "val"))
    with pytest.raises(
        UserError, match="the stock DETR was trained on this benchmark's evaluation images"
    ):
        jobs.run(GROUNDING, "--config", "refcoco", "--data", data, output=tmp_path / "run")

    with (
        mock.patch.dict("recipes.vltvg.checkpoint.STOCK_DETR", resnet50="stock"),
        mock.patch.multiple(
            "recipes.vltvg.checkpoint", fetch_file=mock.DEFAULT, load_strictly=mock.DEFAULT
        ),
        mock.patch("recipes.vltvg.checkpoint.read_tensors", return_value={}),
        mock.patch("recipes.vltvg.checkpoint.architecture_of", return_value="tiny"),
    ):
        run = jobs.run(
            GROUNDING, *SMALL, "--data", data, "--detr", "stock", output=tmp_path / "run"
        )
    assert "trained on RefCOCO's evaluation images" in (run / "best" / "README.md").read_text()
    assert any(
        "scores do not compare" in warning for warning in read(run, "results.json")["warnings"]
    )


@pytest.mark.parametrize(
    ("module", "flags"), [(COUNTING, ("--boxes", "4,4,90,90")), (GROUNDING, ("--phrase", *"abc"))]
)
def test_pictures_take_no_more_room_than_the_inputs(module, flags, tmp_path):
    run = jobs.run(module, "--config", "smoke", "--max_steps", 1, output=tmp_path / "run")
    (tmp_path / "in").mkdir()
    photo = tmp_path / "in" / ("𝒜" * 60 + ".jpg")  # noqa: RUF001
    Image.open(noise(tmp_path / "a.png", 0, (150, 100))).resize((2400, 1600)).save(
        photo, quality=20
    )
    flags = ("--mode", "predict", "--weights", run / "best", "--input", photo.parent, *flags)
    rows = read(jobs.run(module, *flags, output=tmp_path / "out"), "predictions.jsonl")
    assert (
        0
        < sum((tmp_path / "out" / row["picture"]).stat().st_size for row in rows)
        <= photo.stat().st_size
    )

    plain = jobs.run(module, *flags, "--save_pictures", "false", output=tmp_path / "plain")
    assert [row | {"picture": 0} for row in read(plain, "predictions.jsonl")] == [
        row | {"picture": 0} for row in rows
    ]
    assert not (plain / "pictures").exists()


def test_input_past_a_limit_is_one_short_line(tmp_path, capsys):
    run = jobs.run(COUNTING, "--config", "smoke", "--max_steps", 1, output=tmp_path / "run")
    noise(tmp_path / "a.png", 0)
    deep = "[" * 100_000 + "]" * 100_000
    texts = {
        "deep.csv": f"image,points\na.png,{deep}",
        "deep.jsonl": f'{{"image": {deep}}}',
        "deep.yaml": f"lr: {deep}",
    }
    texts |= {"boxes.txt": "1 1 9 9\n" * 100_000, "dots.csv": "image,x,y\na.png,5,5"}
    texts |= {"boxes.jsonl": json.dumps({"image": "a.png", "boxes": [[1, 1, 9, 9]] * 100_000})}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    for flags, message in [
        (("eval", "--data", tmp_path / "deep.csv"), r"deep.csv, line 2: `points` must be a list"),
        (("eval", "--data", tmp_path / "deep.jsonl"), r"deep.jsonl, line 1: nested too deeply"),
        (("eval", "--config", tmp_path / "deep.yaml"), r"deep.yaml: nested too deeply"),
        (
            ("eval", "--data", tmp_path / "dots.csv", "--object_size", 1e10),
            r"1e\+10 is larger than its image",
        ),
        (
            ("predict", "--input", tmp_path / "a.png", "--boxes", tmp_path / "boxes.txt"),
            "past the limit of 1000",
        ),
        (
            ("predict", "--input", tmp_path / "boxes.jsonl"),
            "line 1: 100,000 exemplar boxes are past the limit",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.run(COUNTING, "--weights", run / "best", "--mode", *flags, output=tmp_path / "out")

    run = jobs.run(GROUNDING, "--config", "smoke", "--max_steps", 1, output=tmp_path / "grounding")
    jobs.run(
        GROUNDING,
        "--mode",
        "predict",
        "--input",
        tmp_path / "a.png",
        "--phrase",
        "red " * 50_000,
        output=run,
    )
    assert max(map(len, capsys.readouterr().out.splitlines())) < 2000
