import math
import shutil
from unittest import mock

import pytest
import torch
import transformers
from PIL import Image

from common.errors import UserError
from recipes.vltvg import metrics
from recipes.vltvg.methods import detector
from recipes.vltvg.methods.detector_data import ImagePhrases
from recipes.vltvg.methods.detector_loss import detection_losses, ranking_loss
from recipes.vltvg.methods.detector_model import Detector, Ranked
from recipes.vltvg.methods.detector_networks import Owl
from recipes.vltvg.query import Query, checked
from tests.support import jobs
from tests.support.launching import launch_jobs, two_processes
from tests.support.outputs import assert_identical, assert_same_run, read, rows, weights

from .vltvg import detectors, layouts

MODULE = "recipes.visual_grounding"
FAMILIES = ["owlvit", "owlv2", "grounding-dino"]
DEMO = ("--data", "demo", "--demo_train", 26, "--demo_held_out", 11, "--log_with", "none")
QUICK = ("--config", "quick", *DEMO, "--max_steps", 6, "--eval_every", 3, "--log_every", 1)
QUICK += ("--warmup_steps", 0)


def run(*flags, output):
    return jobs.run(MODULE, *flags, output=output)


def predict(*flags, output):
    return read(run("--mode", "predict", *flags, output=output), "predictions.jsonl")


def counting_images():
    return mock.patch.object(Owl, "forward", autospec=True, side_effect=Owl.forward)


def images_seen(spy):
    return sum(len(call.args[1]) for call in spy.call_args_list)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("detectors")
    return {family: detectors.save(family, root / family) for family in FAMILIES}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return layouts.table(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def photo(table):
    return table.parent / "images" / "a.png"


@pytest.mark.parametrize("family", FAMILIES)
def test_boxes_and_scores_are_those_of_transformers(family, folders, photo):
    network = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(folders[family])
    processor = transformers.AutoProcessor.from_pretrained(folders[family])
    model = Detector.zero_shot(str(folders[family]))

    tower = model.network.network.model.backbone.backbone if "dino" in family else None
    tower = tower or model.network.image_tower
    with mock.patch.object(tower, "forward", side_effect=tower.forward) as encode:
        found = model.locate(photo, ["Left cup", "dog"], threshold=0, nms_iou=1)
    assert encode.call_count == 1

    for phrase, located in found.items():
        boxes, scores = located.boxes, located.scores
        text = phrase.lower() + ("." if "dino" in family else "")
        with torch.no_grad():
            output = network(**processor(Image.open(photo), text=text, return_tensors="pt"))
        if "dino" in family:  # a phrase's score is that of its words, without the marks
            output.logits = output.logits[..., 1 : output.input_ids.shape[1] - 2]
        (expected,) = processor.image_processor.post_process_object_detection(
            output, threshold=0, target_sizes=[layouts.SIZE[::-1]]
        )

        clipped = expected["boxes"].clamp(min=0).minimum(torch.tensor(layouts.SIZE).tile(2))
        inside = (clipped[:, 2:] > clipped[:, :2]).all(-1)
        order = expected["scores"][inside].argsort(descending=True)
        assert scores.tolist() == pytest.approx(expected["scores"][inside][order], abs=1e-5)
        torch.testing.assert_close(boxes.float(), clipped[inside][order], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_phrase_on_any_image(family, folders, caplog):
    model = Detector.zero_shot(str(folders[family]))
    for size in [(1, 1), (3, 3), (90 if family == "owlv2" else 5000, 2)]:
        found = model.locate(Image.new("LA", size), ["猫 🐈", "\udce9!", ".", "red " * 99], top=3)
        for located in found.values():
            boxes, scores = located.boxes, located.scores
            assert 1 <= len(boxes) <= 3 and scores.isfinite().all()
            assert (boxes >= 0).all() and (boxes <= torch.tensor(size).tile(2)).all()
    assert f"1 of 4 phrases were cut to the {detectors.MAX_TOKENS} tokens" in caplog.text


def test_without_weights_the_default_detector_answers(folders, table, tmp_path, monkeypatch):
    monkeypatch.setattr(detector, "DEFAULT_DETECTOR", str(folders["owlvit"]))
    with counting_images() as spy:
        scored = run("--mode", "eval", "--data", table, output=tmp_path / "eval")
    assert images_seen(spy) == 2  # for four phrases and their pictures

    facts = read(scored, "results.json")["model"]
    assert facts["zero-shot detector"].startswith("owlvit") and facts["adaptation"] == "none"
    assert f"model: {folders['owlvit']}" in (scored / "log.txt").read_text()

    found = predict("--input", table, output=tmp_path / "predict")
    for row, score in zip(found, read(scored, "predictions.jsonl"), strict=True):
        assert (row["box"], row["score"]) == (score["box"], score["score"])
        assert (row["boxes"], row["scores"]) == ([row["box"]], [row["score"]])


def test_top_and_threshold_give_several_boxes_or_none(photo, tmp_path):
    located = Detector.zero_shot("tiny").locate(photo, "cup", threshold=0)
    boxes, scores = located.boxes, located.scores
    assert len(boxes) > 3 and scores.tolist() == sorted(scores.tolist(), reverse=True)

    def answer(*flags):
        flags = ("--detector", "tiny", "--input", photo, "--phrase", "cup", *flags)
        (row,) = predict(*flags, output=tmp_path)
        assert (tmp_path / row["picture"]).is_file()
        return row

    between = float(scores[2:4].mean())
    assert answer("--threshold", between)["boxes"] == boxes[:3].tolist()
    assert answer("--threshold", between, "--top", 2)["scores"] == scores[:2].tolist()
    nothing = answer("--threshold", 1)
    assert (nothing["box"], nothing["boxes"], nothing["score"]) == (None, [], scores[0])


def test_suppression_keeps_distinct_boxes_under_the_networks_best_score():
    boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.45], [0.5, 0.5, 1.5, 1]]])
    ranked = Ranked(boxes, torch.tensor([[0.0, -1, -2]]), torch.tensor([[5.0, 7, 6]]))
    found = ranked.detections(0, (200, 100), nms_iou=0.3)
    assert found.boxes.round().tolist() == [[0, 0, 100, 45], [100, 50, 200, 100]]
    assert found.scores.tolist() == pytest.approx([0.5, 1 / (1 + math.e)])


def test_the_losses():
    boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.4], [0.5, 0.5, 1, 1]]])
    ranked = Ranked(boxes, torch.zeros(1, 3), torch.tensor([[1.0, 2, 5]]).log())
    target = torch.tensor([[0, 0, 0.5, 0.6]])
    assert float(ranking_loss(ranked, target)) == pytest.approx(-math.log(3 / 8))
    far = torch.tensor([[0.9, 0.9, 1, 1]])
    assert float(ranking_loss(ranked, far)) == pytest.approx(-math.log(5 / 8))

    # The first box is matched, the second is spared, and the third is a negative.
    terms = {name: float(term) for name, term in detection_losses(ranked, target, 5, 2).items()}
    assert terms == pytest.approx({"l1": 0.15, "giou": 1 / 6, "focal": math.log(2) / 4}, rel=1e-5)


def test_mirroring_moves_the_box_and_the_words(photo):
    preprocessor = Detector.zero_shot("tiny").preprocessor
    queries = checked([Query("a", photo, "", "left cup", (6, 4, 30, 20))], skip_bad=False)
    plain, mirrored = (ImagePhrases(queries, preprocessor, flip)[0] for flip in (0, 1))
    assert mirrored["target"].tolist() == pytest.approx([0.5, 0.1, 0.9, 0.5])
    assert [mirrored["question"].tokens[0].tolist()] == preprocessor.tokenize(["right cup"])
    torch.testing.assert_close(mirrored["question"].pixels, plain["question"].pixels.flip(-1))


def test_quick_starts_at_the_detectors_score_and_exports_only_the_ranker(folders, tmp_path):
    source = shutil.copytree(folders["owlvit"], tmp_path / "owl")
    with counting_images() as spy:
        trained = run(*QUICK, "--detector", source, output=tmp_path / "run")
    images = [path for path in trained.glob("demo_data*/**/*.jpg") if "test" not in path.name]
    assert images_seen(spy) == len(images)

    def evaluate(*flags):
        flags = ("--mode", "eval", *DEMO, "--split", "val", *flags)
        results = read(run(*flags, output=tmp_path / "eval"), "results.json")
        return results["metrics"] | results["losses"]

    first, *_, last = rows(trained, "eval")
    with counting_images() as spy:
        untrained = evaluate("--detector", source, "--cache_dir", trained / "cache")
    assert not spy.called and first["step"] == 0
    assert untrained == {name: first[name] for name in untrained}

    # The export opens with its detector, wherever that is, and with no other.
    assert {name.partition(".")[0] for name in weights(trained)} == {"ranker"}
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="if that has moved, give it to --detector"):
        Detector.from_pretrained(trained / "final")
    adapted = evaluate("--weights", trained / "final", "--detector", moved)
    assert adapted == {name: last[name] for name in adapted} != untrained
    detectors.save("owlvit", source, seed=1)
    with pytest.raises(UserError, match="adapted from other weights"):
        Detector.from_pretrained(trained / "final")


@pytest.mark.slow
def test_a_cache_serves_only_the_same_weights_and_phrases(folders, photo, tmp_path):
    other = detectors.save("owlvit", tmp_path / "other", seed=1)
    launches = [(folders["owlvit"], "cup"), (other, "cup"), (other, "dog"), (other, "dog")]
    with counting_images() as spy:
        for source, phrase in launches:
            flags = ("--detector", source, "--phrase", phrase, "--cache_dir", tmp_path / "cache")
            predict("--input", photo, *flags, "--save_pictures", "false", output=tmp_path / "out")
    assert images_seen(spy) == 3


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapted_detector_is_fine_tuned_into_an_export_that_stands_alone(
    family, folders, table, photo, tmp_path
):
    source = shutil.copytree(folders[family], tmp_path / "detector")
    mine = shutil.copy(table, table.with_name(f"{family}.csv"))
    flags = ("--data", mine, "--val_size", 1, "--log_with", "none")
    for steps in (1, 2):
        quick = run(*flags, "--detector", source, "--max_steps", steps, output=tmp_path / "quick")
    assert "max_grad_norm: 0.0" in (quick / "config.yaml").read_text()

    flags += ("--config", "finetune", "--weights", quick / "final", "--batch_size", 1)
    flags += ("--warmup_steps", 0, "--detector_lr", 1e-3)
    run(*flags, "--max_steps", 1, output=tmp_path / "whole")
    start = Detector.zero_shot(str(source)).network.state_dict()
    shutil.rmtree(source)
    whole = run(*flags, "--max_steps", 2, output=tmp_path / "whole")
    assert "resuming from" in (whole / "log.txt").read_text()

    model = Detector.from_pretrained(whole / "final")
    tuned = model.network.state_dict()
    assert sum(not torch.equal(start[name], tuned[name]) for name in start) > len(start) / 2

    # Without a step, it is the adapted detector itself.
    reopened = Detector.from_pretrained(quick / "final", detector=str(folders[family]))
    expected = reopened.locate(photo, "cup", top=3)
    reopened.unfreeze()
    reopened.save_pretrained(tmp_path / "same")
    found = Detector.from_pretrained(tmp_path / "same").locate(photo, "cup", top=3)
    torch.testing.assert_close((found.boxes, found.scores), (expected.boxes, expected.scores))


@pytest.mark.parametrize(
    ("box", "name", "accuracy"), [((0, 0, 90, 50), "whole image", 1), ((0, 0, 9, 5), "mean box", 1)]
)
def test_the_baseline_is_the_better_constant_answer(box, name, accuracy):
    queries = [Query("a", "a.png", "", "cup", box, size=(100, 50))]
    scores, chosen = metrics.best_baseline(queries, [0, 0, 0.1, 0.1], None)
    assert (chosen, scores["accuracy_0.5"]) == (name, accuracy)


def test_an_unsuitable_model_is_one_error_that_says_what_is_needed(folders, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    (tmp_path / "empty").mkdir()
    for name in ("bert", "empty", "missing"):
        with pytest.raises(UserError, match=r"not a zero-shot object detector \(OWL-ViT, OWLv2"):
            Detector.zero_shot(str(tmp_path / name))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--config", "refcoco"), "needs --weights: the option backbone names VLTVG"),
        (("--method", "vltvg"), "needs --weights: the option method names VLTVG"),
        (("--config", "quick", "--weights", "vltvg"), "a vltvg model, but the options ask for det"),
        (("--weights", "owlvit"), "not an export: give it to --detector"),
        (("--weights", "vltvg", "--top", 2), "--top would have no effect: it is for a zero-shot"),
        (("--detector", "tiny", "--image_size", 64), "--image_size would have no effect"),
        (("--mode", "eval", "--threshold", 0.1), "it is for --mode predict"),
        (("--mode", "train", "--detector", "tiny", "--flip", 1), "the detector is frozen"),
        (("--threshold", 2), "--threshold lies between 0 and 1"),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("vltvg", "owlvit"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(f'{{"model_type": "{name}"}}')
    with pytest.raises(UserError, match=message):
        run("--mode", "predict", "--input", "a.png", *DEMO, *flags, output=tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "deepspeed_zero2", "fsdp"])
def test_two_processes_adapt_like_one_also_after_a_stop(config, tmp_path):
    flags = (*QUICK, "--detector", "tiny", "--batch_size", 8)
    plan = {
        "whole": [jobs.call(MODULE, *flags)],
        "resumed": [jobs.call(MODULE, *flags, "--max_steps", 3), jobs.call(MODULE, *flags)],
    }
    launch_jobs(two_processes(config), plan, tmp_path)
    assert_same_run(tmp_path / "whole", run(*flags, output=tmp_path / "one"))
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
