"""Each method through the script, on discs whose places are known."""

import json

import numpy as np
import pytest
from PIL import Image

from common.errors import UserError
from recipes.loca.counts import match
from recipes.loca.methods.matching import Matcher
from recipes.loca.model import Loca
from tests.support import jobs
from tests.support.outputs import read

from .layouts import discs

NO_DOWNLOAD = ("--backbone", "tiny")


def run(*flags, output):
    return jobs.run("recipes.object_counting", *flags, "--log_with", "none", output=output)


def predict(source, *flags, output):
    rows = read(
        run("--mode", "predict", "--input", source, *flags, output=output), "predictions.jsonl"
    )
    return {row["image"]: row for row in rows}


def table(folder, count, boxes=False):
    """Write images of discs, and a table of their points."""
    rows = []
    for seed in range(count):
        image, points = discs((120, 100), seed)
        image.save(folder / f"{seed}.png")
        rows.append({"image": f"{seed}.png", "points": points.tolist()})
        if boxes:
            rows[-1]["boxes"] = np.hstack([points - 7, points + 7])[:3].tolist()
    (folder / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "labels.jsonl"


def f1(row, truth, radius=5):
    hits = (match(np.reshape(row["points"], (-1, 2)), truth, radius) >= 0).sum()
    return 2 * hits / (len(row["points"]) + len(truth))


@pytest.fixture(scope="module")
def other_sizes(tmp_path_factory):
    """A folder with a larger, a smaller and a blank image, and the first two's points."""
    folder = tmp_path_factory.mktemp("other_sizes")
    truths = {}
    for name, size in {"large.png": (640, 140), "small.png": (60, 60)}.items():
        image, truths[name] = discs(size, 99)
        image.save(folder / name)
    Image.new("RGB", (120, 100), "white").save(folder / "white.png")
    return folder, truths


def test_the_point_head_learns_from_five_dotted_images(other_sizes, tmp_path):
    flags = ("--views", 4, "--max_steps", 40, "--warmup_steps", 5, "--lr", 1e-2, "--dropout", 0)
    data = table(tmp_path, 5)
    trained = run(
        "--config", "quick", *NO_DOWNLOAD, "--data", data, *flags, output=tmp_path / "run"
    )
    results = read(trained, "results.json")
    assert results["metrics"]["f1"] > 0.9 and results["baseline_name"] == "blob filter"
    assert "Predicted against true" in (trained / "report.html").read_text()

    folder, truths = other_sizes
    rows = predict(folder, "--weights", trained / "best", output=tmp_path / "out")
    for name, truth in truths.items():
        assert f1(rows[name], truth) > 0.9
        assert rows[name]["count"] == len(rows[name]["points"]) == len(rows[name]["confidences"])
    assert rows["white.png"]["count"] == 0

    # Another magnification
    Image.open(folder / "small.png").resize((180, 180)).save(tmp_path / "near.png")
    scale = read(trained / "best", "config.json")["preprocessing"]["learned_scale"]
    flags = ("--weights", trained / "best", "--object_size", 3 * scale["object_size"])
    (row,) = predict(tmp_path / "near.png", *flags, output=tmp_path / "near").values()
    assert f1(row, 3 * truths["small.png"], 15) > 0.9


def test_boxes_alone_count_without_weights(other_sizes, tmp_path):
    folder, truths = other_sizes
    x, y = truths["large.png"][8]
    box = [x - 8, y - 8, x + 8, y + 8]
    flags = (*NO_DOWNLOAD, "--boxes", ",".join(map(str, box)), "--threshold", 0.6)
    rows = predict(folder, *flags, output=tmp_path / "out")
    assert all(f1(rows[name], truth) > 0.9 for name, truth in truths.items())
    assert rows["white.png"]["count"] == 0 and min(rows["large.png"]["confidences"]) >= 0.6
    assert "template matching" in read(tmp_path / "out", "results.json")["model"]["method"]

    scored = run(
        "--mode", "eval", "--data", table(tmp_path, 2, True), *NO_DOWNLOAD, output=tmp_path / "eval"
    )
    metrics, rows = read(scored, "results.json")["metrics"], read(scored, "predictions.jsonl")
    hits, misses = (sum(row[key] for row in rows) for key in ("hits", "misses"))
    assert metrics["recall"] == hits / (hits + misses) > 0.9
    assert metrics["bias"] == np.mean([row["count"] - row["true_count"] for row in rows])

    matcher = Matcher.from_backbone("tiny")
    assert matcher.count(folder / "white.png", [[9, 9, 30, 30]]).total == 0
    with pytest.raises(UserError, match=r"box 1 .* lies outside its 60x60 image"):
        matcher.count(folder / "small.png", [[9, 9, 200, 200]])


@pytest.mark.parametrize("zero_shot", [True, False])
def test_loca_counts_other_sizes_at_the_scale_that_it_learned(zero_shot, other_sizes, tmp_path):
    flags = ("--data", table(tmp_path, 3, True), "--zero_shot", zero_shot, "--batch_size", 2)
    best = run("--config", "smoke", *flags, "--max_steps", 1, output=tmp_path / "run") / "best"
    folder, _ = other_sizes
    boxes = [] if zero_shot else [[3, 3, 17, 17]]
    flags = ("--weights", best, *(("--boxes", "3,3,17,17") if boxes else ()))
    rows = predict(folder, *flags, "--save_density", output=tmp_path / "out")

    # The model has hardly learned, so it gives every pixel about the same density.
    assert rows["large.png"]["count"] / rows["small.png"]["count"] == pytest.approx(25, rel=0.3)
    assert rows["white.png"]["count"] == 0
    density = np.load(tmp_path / "out" / rows["large.png"]["density"])
    assert density.shape == (140, 640)
    assert density.sum() == pytest.approx(rows["large.png"]["count"], rel=1e-4)
    count, _ = Loca.from_pretrained(best).count(folder / "large.png", boxes)
    assert count == pytest.approx(rows["large.png"]["count"], rel=1e-4)

    if zero_shot:  # without a stored scale it sees the whole image, and says so
        whole = predict(folder, *flags, "--whole_image", output=tmp_path / "whole")
        config = read(best, "config.json")
        del config["preprocessing"]["learned_scale"]
        (best / "config.json").write_text(json.dumps(config))
        unscaled = predict(folder, *flags, output=tmp_path / "old")
        assert unscaled["large.png"]["count"] == whole["large.png"]["count"]
        assert whole["large.png"]["count"] != rows["large.png"]["count"]
        assert "stores no scale" in read(tmp_path / "old", "results.json")["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--config", "small"), "needs --weights, as --config small is for a trained model"),
        (("--config", "quick"), "needs --weights, as --config quick"),
        (("--method", "loca"), "needs --weights, as --method"),
        (("--zero_shot",), "needs --weights, as --zero_shot"),
        ((*NO_DOWNLOAD, "--boxes", "50,50,90,90"), "box 1 .* lies outside its 60x60 image"),
        (NO_DOWNLOAD, "mark some with --boxes"),
    ],
)
def test_prediction_without_weights_refuses(flags, message, other_sizes, tmp_path):
    with pytest.raises(UserError, match=message):
        predict(other_sizes[0] / "small.png", *flags, output=tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--config", "smoke_points"), "labels of all 2 image.s. have no objects"),
        (("--config", "smoke"), "labels of all 2 image.s. have no objects"),
        (("--config", "smoke_points", "--val_size", 2), "leaves 1 image.s. for training"),
        (("--config", "smoke_points", "--tiling", 0), "--tiling would have no effect"),
        (("--config", "smoke", "--views", 9), "--views would have no effect"),
        (("--method", "matching"), "nothing to train"),
    ],
)
def test_training_refuses(flags, message, tmp_path):
    data = table(tmp_path, 3)
    data.write_text("\n".join(json.dumps({"image": f"{n}.png", "points": []}) for n in range(3)))
    with pytest.raises(UserError, match=message):
        run(*flags, "--data", data, output=tmp_path / "run")
