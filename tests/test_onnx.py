"""`--mode export`, and the snippets of docs/using.md where torch cannot be imported."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from common.errors import UserError
from common.onnx_export import Graph, Input, example_images, export_onnx
from common.provenance import Provenance
from recipes import actionmae, comma, loca, smde, vltvg
from recipes.actionmae import data
from recipes.vltvg.methods.detector_model import Detector
from tests.recipes.vltvg import detectors
from tests.support import jobs
from tests.support.launching import ROOT
from tests.support.outputs import read, snapshot
from tests.support.recipes import DEPTH_METHOD_PRESETS
from tests.support.trained import BY_NAME, trained

slow = pytest.mark.slow
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, common=None, recipes=None)\n"


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(example_images(90, 131).numpy()).save(tmp_path / "photo.jpg")
    return tmp_path / "photo.jpg"


def export(name, home, *flags, weights=None):
    flags = "--mode", "export", "--weights", weights or trained(name), *flags
    return jobs.run(BY_NAME[name].module, *flags, output=home / "deploy") / "onnx"


def snippet(lead_in, home):
    """Return what the code prints that follows these words on the page."""
    page = (ROOT / "docs" / "using.md").read_text()
    (code,) = re.findall(rf"{lead_in}:\n\n```python\n(.*?)```", page, re.DOTALL)
    command = [sys.executable, "-c", WITHOUT_TORCH + code]
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def answers(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def test_a_classifier_runs_without_torch(photo, tmp_path):
    folder = export("image_classification", tmp_path)
    label, probability = snippet("A classifier", tmp_path).split()

    classify = transformers.pipeline("image-classification", trained("image_classification"))
    best = classify(str(photo))[0]
    assert label == best["label"]
    assert float(probability) == pytest.approx(best["score"], abs=1e-3)

    about = read(folder, "model.json")
    assert about["inputs"]["images"]["type"] == "uint8"
    assert about["outputs"]["probabilities"]["shape"] == ["batch", 3]
    assert str(ROOT).encode() not in (folder / "model.onnx").read_bytes()


@slow
def test_loca_counts_as_the_script_does(photo, tmp_path):
    folder = export("object_counting", tmp_path)
    flags = "--mode", "predict", "--input", photo, "--boxes", "10,20,50,70", "--whole_image", "true"
    flags += "--weights", trained("object_counting")
    output = jobs.run("recipes.object_counting", *flags, output=tmp_path / "out")
    (expected,) = read(output, "predictions.jsonl")
    assert float(snippet("LOCA", tmp_path)) == pytest.approx(expected["count"], rel=1e-4)

    inputs = read(folder, "model.json")["inputs"]
    assert inputs["images"]["shape"] == ["batch", "height", "width", 3]
    assert inputs["boxes"]["shape"] == ["batch", "exemplars", 4]


@slow
def test_a_zero_shot_loca_takes_no_boxes(tmp_path):
    weights = trained("object_counting", "--zero_shot", "true")
    folder = export("object_counting", tmp_path, weights=weights)
    assert list(read(folder, "model.json")["inputs"]) == ["images"]


@slow
def test_the_point_head_finds_the_same_points(photo, tmp_path):
    export("point_head", tmp_path, "--threshold", 0.1)
    points = np.array(json.loads(snippet("The point head", tmp_path).partition(" ")[2]))

    model = loca.load(trained("point_head"))
    expected = model.count(photo, threshold=0.1).points
    cell = 4 / model.preprocessing()["zoom"]  # Python places a point within its cell
    assert len(points) == len(expected) > 5
    assert np.abs(points[:, None] - expected).max(2).min(1).max() < 0.6 * cell


@slow
def test_vltvg_gives_the_same_box(photo, tmp_path):
    export("visual_grounding", tmp_path)
    box = list(map(float, snippet("VLTVG", tmp_path).split()))
    expected = vltvg.load(trained("visual_grounding")).locate(photo, "red circle")
    assert box == pytest.approx(expected, abs=0.01)


@slow
@pytest.mark.parametrize("family", ["owlvit", "owlv2"])
def test_a_detector_gives_the_same_best_box(family, tmp_path):
    model = Detector.zero_shot(str(detectors.save(family, tmp_path / family)))
    for parameter in model.ranker.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(tmp_path / "adapted")
    folder = export("detector", tmp_path, weights=tmp_path / "adapted")

    _, side, _, _ = read(folder, "model.json")["inputs"]["images"]["shape"]
    images = example_images(1, side, side).numpy()
    inputs = {"tokens": [Tokenizer.from_file(str(folder / "tokenizer.json")).encode("Cup").ids]}
    if family == "owlv2":
        inputs["extents"] = [[1.0, 1.0]]
    (boxes,), (scores,) = answers(folder / "model.onnx", images=images, **inputs)

    expected = model.locate(images[0], "Cup")
    assert (boxes[scores.argmax()] * side).tolist() == pytest.approx(expected, abs=0.01)
    assert scores.max() == pytest.approx(expected.score, abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["comma", "mil_nce", "image_text"])
def test_three_graphs_score_and_point_as_the_model_does(name, tmp_path):
    folder = export(name, tmp_path)
    model = comma.load(trained(name))
    phrases = ["the red ball moves", "box"]

    length = model.config.max_words
    words = read(folder, "tokenizer.json").get("words")
    if words:
        rows = [[words.index(w) + 1 for w in phrase.split() if w in words] for phrase in phrases]
        tokens = np.array([ids + [0] * (length - len(ids)) for ids in rows])
        mask = tokens > 0
        mask[:, 0] = True
    else:
        read_ones = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(phrases)
        tokens = np.array([one.ids for one in read_ones])
        mask = np.bool([one.attention_mask for one in read_ones])

    video = example_images(5, *read(folder, "video.json")["inputs"]["video"]["shape"][1:-1])
    (grid,) = answers(folder / "video.onnx", video=video.numpy())
    (embeddings,) = answers(folder / "text.onnx", tokens=tokens, mask=mask)
    scores, heat = answers(folder / "match.onnx", grid=grid, embeddings=embeddings, mask=mask)

    with torch.no_grad():
        pairs = model.watch(video), *model.read(phrases)
        np.testing.assert_allclose(scores, model.score(*pairs), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(heat, model.locate(*pairs).transpose(0, 1), atol=1e-5)


@slow
@pytest.mark.parametrize(
    ("name", "training", "flags"),
    [
        ("action_recognition", ("--centre_skeleton", "true"), ()),
        ("action_recognition", (), ("--modalities", "skeleton")),
        ("sensors", (), ()),
    ],
)
def test_actions_from_raw_signals_equal_those_in_python(name, training, flags, tmp_path):
    weights = trained(name, *training)
    folder = export(name, tmp_path, *flags, weights=weights)
    about = read(folder, "model.json")
    model = actionmae.load(weights)
    assert list(about["inputs"]) == list(flags[1:] or model.config.modalities)

    for frames in (7, 130):
        random = np.random.default_rng(frames)
        sources, inputs = {}, {}
        for sensor, entry in about["inputs"].items():
            if entry["type"] == "float32":
                values = random.normal(0.2, 0.3, (frames, *entry["shape"][2:])).astype(np.float32)
                if values.ndim == 3:
                    values[:, 2] = 0  # a joint that is never tracked
                    if model.config.sensors[sensor].axes == 2:
                        values[..., 2] = 0
                inputs[sensor] = values
                is_flat = values.ndim == 3 and not values[..., 2].any()
                sources[sensor] = values[..., :2] if is_flat else values
            else:
                sources[sensor] = example_images(frames, 24, 32).numpy()
                batch = data.one_clip({sensor: sources[sensor]}, model.config, "cpu")
                inputs[sensor] = batch["frames"][sensor][0].numpy()

        batched = {sensor: values[None] for sensor, values in inputs.items()}
        ((found,),) = answers(folder / "model.onnx", **batched)
        expected = model.predict(**sources)
        assert dict(zip(about["classes"], found, strict=True)) == pytest.approx(expected, abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("preset", "flags"),
    [
        ("smoke", ("--post_processing", "edge")),
        ("smoke_sdfa_net", ()),
        ("smoke_tio_depth", ("--output", "stereo")),
        ("smoke_pretrained", ()),
        *((preset, ()) for preset in DEPTH_METHOD_PRESETS),
    ],
)
def test_every_depth_network_gives_the_same_map(preset, flags, tmp_path):
    training = "--config", preset, "--log_with", "none"
    weights = jobs.run("recipes.depth_estimation", *training, output=tmp_path / "run") / "final"
    folder = export("monodepth2", tmp_path, *flags, weights=weights)

    inputs = read(folder, "model.json")["inputs"]
    images = example_images(len(inputs), *inputs["images"]["shape"][1:3]).numpy()
    feed = dict(zip(inputs, images[:, None], strict=True))
    ((depth,),) = answers(folder / "model.onnx", **feed)

    settings = {flags[0].removeprefix("--"): flags[1]} if flags else {}
    np.testing.assert_allclose(depth, smde.load(weights).predict(*images, **settings), rtol=1e-3)


@slow
def test_methods_that_cannot_be_exported_say_why(tmp_path):
    flags = "--mode", "export", "--backbone", "tiny"
    with pytest.raises(UserError, match="template matching cannot be exported, as"):
        jobs.run("recipes.object_counting", *flags, output=tmp_path / "matching")

    flags = "--mode", "export", "--detector", detectors.save("grounding-dino", tmp_path / "dino")
    with pytest.raises(UserError, match="Grounding DINO cannot be exported, as"):
        jobs.run("recipes.visual_grounding", *flags, output=tmp_path / "out")

    with pytest.raises(UserError, match="multiscale cannot be exported, as"):
        export("monodepth2", tmp_path, "--post_processing", "multiscale")
    video_alone = trained("monodepth2", "--supervision", "mono", "--camera_height", 1.5)
    with pytest.raises(UserError, match="camera_height cannot be exported, as"):
        export("monodepth2", tmp_path, weights=video_alone)
    folder = export("monodepth2", tmp_path, "--camera_height", 0, weights=video_alone)
    assert read(folder, "model.json")["unit"] == "relative"


@slow
def test_an_export_into_a_run_takes_its_best_model_and_leaves_the_rest(tmp_path):
    module = "recipes.image_classification"
    jobs.run(module, "--config", "smoke", "--max_steps", 1, output=tmp_path)
    before = snapshot(tmp_path)
    for _ in range(2):
        jobs.run(module, "--mode", "export", output=tmp_path)

    after = snapshot(tmp_path)
    changed = {path.name for path in before if before[path] != after.get(path)}
    assert {name for name in changed if name[0] != "."} <= {"log.txt", "environment.jsonl"}
    assert (tmp_path / "onnx" / "model.onnx").is_file()


@slow
def test_a_graph_that_differs_from_pytorch_is_not_kept(tmp_path):
    def forward(values):
        return values + 0.1 * torch.compiler.is_exporting()

    graph = Graph(torch.nn.Identity(), forward, {"x": Input(torch.ones(3, 2), "")}, {"y": ""})
    folder = tmp_path / "onnx"
    run = SimpleNamespace(export_folder=lambda: folder, is_main=True, provenance=Provenance())
    with pytest.raises(UserError, match=r"`y` is off PyTorch's by 0\.1 "):
        export_onnx(run, {"model": graph})
    assert not folder.exists()
