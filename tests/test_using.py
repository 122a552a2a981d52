"""Models outside their runs: the Python calls, the spreadsheets and the cards."""

import copy
import csv
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from common import weights
from common.errors import UserError
from common.images import as_image, open_image
from common.onnx_export import example_images
from common.provenance import Provenance
from common.video import sample_frames
from recipes import actionmae, comma, loca, smde, vltvg
from tests.support import jobs, videos
from tests.support.launching import ROOT
from tests.support.outputs import read
from tests.support.trained import BY_NAME, trained

PIXELS = example_images(90, 131).numpy()
BOXES = [[10, 20, 50, 70]]


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def every_form(photo):
    tensor = torch.from_numpy(PIXELS).permute(2, 0, 1)
    return [photo, str(photo), Image.open(photo), PIXELS, tensor, tensor / 255]


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "values",
    [
        PIXELS,
        PIXELS[..., 0],
        PIXELS[..., 0] > 128,
        PIXELS[..., 0].astype(np.uint16) * 16,
        PIXELS.astype(np.uint16) * 257,
        PIXELS.astype(np.float32) / 255,
        PIXELS[..., 0].astype(np.int16) - 300,
        np.dstack([PIXELS, np.where(PIXELS[..., 0] > 99, 255, 9).astype(np.uint8)]),
    ],
)
def test_an_array_is_scaled_as_a_file_of_its_type(values, tmp_path):
    photometric = "rgb" if values.ndim == 3 else "minisblack"
    tifffile.imwrite(tmp_path / "a.tif", values, photometric=photometric)
    expected = np.asarray(open_image(tmp_path / "a.tif"))

    channels_first = np.moveaxis(np.atleast_3d(values), 2, 0)
    for form in (values, channels_first, torch.from_numpy(channels_first)):
        np.testing.assert_array_equal(as_image(form), expected)


@pytest.mark.parametrize(
    "wrong", [None, 3, np.zeros(5), np.zeros((0, 4)), np.zeros((30, 30, 30)), np.full((4, 4), "a")]
)
def test_what_is_no_image_is_refused(wrong):
    with pytest.raises(UserError, match="image"):
        as_image(wrong)


def test_importing_a_recipes_package_is_light():
    packages = ", ".join(
        f"recipes.{name}" for name in ("loca", "vltvg", "smde", "actionmae", "comma")
    )
    code = f"import sys, {packages}; assert not {{'torch', 'numpy'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["object_counting", "point_head"])
def test_counting_takes_every_form_and_equals_the_script(name, photo, tmp_path):
    model = loca.load(trained(name))
    settings = {"boxes": [BOXES] * 6} if name == "object_counting" else {"threshold": 0.1}
    first, *others = model.count(every_form(photo), **settings)
    count, density = first
    assert count == first.total and density is first.density
    assert all(other.total == count for other in others)
    assert first.plot().mode == "RGB"
    assert pickle.loads(pickle.dumps(first)).rows() == first.rows()

    flags = ["--boxes", "10,20,50,70"] if name == "object_counting" else ["--threshold", 0.1]
    flags += ["--mode", "predict", "--weights", trained(name), "--input", photo]
    output = jobs.run(BY_NAME[name].module, *flags, output=tmp_path / "out")
    (row,) = table(output / "predictions.csv")
    assert float(row["count"]) == pytest.approx(count, rel=1e-4)

    objects = table(output / "objects.csv")
    assert [float(row["x"]) for row in objects] == [row["x"] for row in first.rows()]
    assert len(objects) == len(first.points) and (objects or name == "object_counting")


def test_several_images_need_boxes_of_their_own():
    model = loca.load(trained("object_counting"))
    with pytest.raises(UserError, match="one for each"):
        model.count([PIXELS], BOXES)
    assert len(model.count(np.stack([PIXELS] * 2), torch.tensor([BOXES] * 2))) == 2


def test_evaluation_lists_each_object(tmp_path):
    flags = "--config", "smoke_points", "--mode", "eval", "--threshold", 0.1
    output = jobs.run(
        "recipes.object_counting", *flags, "--weights", trained("point_head"), output=tmp_path
    )
    total = sum(row["count"] for row in read(output, "predictions.jsonl"))
    assert len(table(output / "objects.csv")) == total > 0


def test_a_model_picks_the_channels_that_it_was_trained_on():
    model = loca.load(trained("object_counting"))
    expected = model.count(PIXELS[..., 1], BOXES).total
    model.provenance.facts["channels"] = "2"
    assert model.count(PIXELS, BOXES).total == expected


@pytest.mark.parametrize("name", ["visual_grounding", "detector"])
def test_grounding_takes_every_form_and_several_phrases(name, photo, tmp_path):
    model = vltvg.load(trained(name))
    first, *others = model.locate(every_form(photo), "red circle")
    x1, y1, x2, y2 = first
    assert first.box == [x1, y1, x2, y2] and all(other == first for other in others)

    both = model.locate(photo, ["blue square", "red circle"])
    assert both["red circle"] == pytest.approx(first, abs=1e-3)
    assert both.plot().size == first.plot().size

    flags = ["--mode", "predict", "--weights", trained(name), "--input", photo, "--phrase", *both]
    output = jobs.run(BY_NAME[name].module, *flags, output=tmp_path / "out")
    for row, expected in zip(table(output / "objects.csv"), both.rows(), strict=True):
        assert list(row) == list(expected) and row["phrase"] == expected["phrase"]
        assert float(row["y2"]) == pytest.approx(expected["y2"], abs=0.01)


def test_a_phrase_that_is_not_found_has_an_empty_answer():
    found = vltvg.load(trained("detector")).locate(PIXELS, "cup", threshold=1)
    assert (found, found.box, found.score, found.rows()) == ([], None, None, [])
    assert found.plot().width == 512


@pytest.mark.parametrize("name", ["comma", "image_text"])
def test_narration_takes_files_and_frames(name, tmp_path):
    model = comma.load(trained(name))
    path = videos.numbered(tmp_path / "a.mp4", 40, rate=20)
    frames = np.stack(list(sample_frames(path, 0, 20)))

    track = model.point(path, "the red ball")
    seconds, x, y = track[-1]
    assert (seconds, x, y) == (track[-1].time, track[-1].x, track[-1].y)
    assert len(track) == 2 * model.config.fps and track.plot().mode == "RGB"

    sampled = list(sample_frames(path, 0, model.config.fps))
    for same in model.point([sampled, np.stack(sampled)], "the red ball", fps=model.config.fps):
        assert same == track and same.scores == track.scores
    assert len(model.point(frames, "the red ball", fps=20)) == len(track)
    assert len(model.point(frames[0], "the red ball")) == 1
    with pytest.raises(UserError, match="fps=30"):
        model.point(frames, "the red ball")

    flags = "--mode", "predict", "--weights", trained(name), "--input", path, "--min_score", 0
    output = jobs.run(
        BY_NAME[name].module, *flags, "--phrase", "the red ball", output=tmp_path / "o"
    )
    for row, expected in zip(table(output / "predictions.csv"), track.rows(), strict=True):
        assert (int(row["point_x"]), int(row["point_y"])) == (expected["x"], expected["y"])
        assert float(row["score"]) == pytest.approx(expected["score"], rel=1e-3)
    (answer,) = read(output, "moments.jsonl")
    starts = [float(row["start"]) for row in table(output / "moments.csv")]
    assert starts == [moment["start"] for moment in answer["moments"]]


def test_actions_take_frames_in_every_form_and_lists_of_clips(tmp_path):
    model = actionmae.load(trained("action_recognition"))
    frames = example_images(5, 24, 32).numpy()
    paths = [tmp_path / f"{number}.png" for number in range(5)]
    for path, frame in zip(paths, frames, strict=True):
        Image.fromarray(frame).save(path)

    found = model.predict(rgb=frames)
    assert (found.label, found.probability) == max(found.items(), key=lambda pair: pair[1])
    assert [row["label"] for row in found.rows()] == list(found)
    assert found.plot().mode == "RGB"

    tensors = list(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255)
    forms = [paths, list(frames), list(map(Image.fromarray, frames)), tensors]
    assert all(model.predict(rgb=form) == found for form in forms)
    assert model.predict(rgb=[frames, paths]) == [found, found]

    depth = frames[..., 0].astype(np.uint16) * 9
    assert model.predict(depth=[depth] * 2) == [model.predict(depth=list(depth))] * 2
    with pytest.raises(UserError, match="same length"):
        model.predict(rgb=[frames] * 2, depth=depth)
    with pytest.raises(UserError, match="no pretrained model"):
        actionmae.load()


def test_depth_takes_every_form_and_is_still_a_tensor(photo, tmp_path):
    model = smde.load(trained("monodepth2"))
    first, *others = model.predict(every_form(photo))
    assert first.shape == (90, 131) and all(torch.equal(other, first) for other in others)
    assert first.plot().mode == "RGB"

    torch.save(first, tmp_path / "depth.pt")
    copies = torch.load(tmp_path / "depth.pt"), copy.deepcopy(first), first * 1
    assert all(type(one) is torch.Tensor and torch.equal(one, first) for one in copies)

    flags = "--mode", "predict", "--weights", trained("monodepth2"), "--input", photo
    output = jobs.run("recipes.depth_estimation", *flags, output=tmp_path / "out")
    ((row,), (expected,)) = table(output / "predictions.csv"), first.rows()
    assert row["unit"] == expected["unit"] == first.unit
    assert float(row["median_depth"]) == pytest.approx(expected["median_depth"], rel=0.02)


def test_load_refuses_another_tasks_export():
    with pytest.raises(UserError, match="not the config of an exported grounding model"):
        vltvg.load(trained("point_head"))


def test_a_card_keeps_the_terms_of_a_hub_model_through_two_runs(tmp_path, monkeypatch):
    shared = shutil.copytree(trained("object_counting"), tmp_path / "hub")
    (shared / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    for module in ("common.weights", "common.provenance"):
        monkeypatch.setattr(f"{module}.download", lambda repository, name: shared / name)

    first = trained("object_counting", "--weights", "some-lab/counter")
    second = trained("object_counting", "--weights", first)
    for folder in (first, second):
        assert "- Weights: some-lab/counter (cc-by-nc-4.0)\n" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("header", "terms"),
    [
        ("license: mit", "mit"),
        ("license: other\nlicense_name: research-only", "research-only"),
        ("license: other", "see its own licence"),
        ("license: [", "see its own licence"),
        ("date: 2024-13-45", "see its own licence"),
        ("plain words", "see its own licence"),
    ],
)
def test_a_folders_card_gives_its_terms(header, terms, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{header}\n---\n")
    assert weights.describe_source(tmp_path) == f"{tmp_path.name} ({terms})"

    provenance = Provenance()
    provenance.note_terms(str(tmp_path))
    assert provenance.facts["weights"].endswith(f"({terms})")
