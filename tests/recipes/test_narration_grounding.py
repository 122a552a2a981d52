import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from common.config import parse_options
from common.errors import UserError
from common.video import read_frames
from recipes.comma import clips
from recipes.comma.loss import mil_nce
from recipes.comma.model import NarrationModel
from recipes.narration_grounding import PRESETS, Options
from tests.reference import seeded
from tests.support import jobs
from tests.support.jobs import call, run_all
from tests.support.launching import complete, launch_jobs, launcher, script_of, two_processes
from tests.support.outputs import assert_close_weights, assert_same_run, read, rows, weights

from .comma import layouts

MODULE = "recipes.narration_grounding"
SMALL = (
    "--batch_size",
    2,
    "--max_steps",
    3,
    "--warmup_steps",
    1,
    "--log_every",
    1,
    "--log_with",
    "none",
)
S3D = ("--num_frames", 4, "--image_size", 32, "--eval_windows", 1, *SMALL)


def run(*flags, output):
    return jobs.run(MODULE, *flags, output=output)


def predict(model, source, *phrases, output):
    flags = "--mode", "predict", "--weights", model, "--input", source, "--phrase", *phrases
    return read(run(*flags, output=output), "predictions.jsonl")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run("--config", "smoke", output=tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return layouts.own_folder(tmp_path_factory.mktemp("videos"))


def authors_file(path, manifest, wrapped=False):
    layout = json.loads(
        (Path(seeded.__file__).parent / "cases/comma/weights" / f"{manifest}.json").read_text()
    )
    tensors = seeded.state_dict(layout, 1)
    torch.save(
        {"epoch": 1, "state_dict": {f"module.{n}": t for n, t in tensors.items()}}
        if wrapped
        else tensors,
        path,
    )
    words = ["peel", "stir", "serve", "red", "green", "blue", "yellow", "ball", "box", "cone"]
    np.save(path.with_name("s3d_dict.npy"), np.array([*words, *(f"w{n}" for n in range(53))]))
    return path


@pytest.fixture(scope="module")
def hub_encoders(tmp_path_factory):
    """Folders laid out as on the Hub, with random weights."""
    video, text = (tmp_path_factory.mktemp(name) for name in ("timm", "bert"))
    network = timm.create_model("test_resnet")
    facts = {"mean": [0.5] * 3, "std": [0.25] * 3, "input_size": [3, 32, 32], "classifier": "fc"}
    (video / "config.json").write_text(
        json.dumps({"architecture": "test_resnet", "pretrained_cfg": facts})
    )
    save_file(network.state_dict(), video / "model.safetensors")
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "red",
        "blue",
        "ball",
        "box",
        "peel",
        "stir",
    ]
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(
        text
    )
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(
        text
    )
    return (
        "--config",
        "hub",
        "--video_encoder",
        video,
        "--text_encoder",
        text,
        "--image_size",
        64,
    ), network


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_presets_parse(preset):
    options = parse_options(
        Options, PRESETS, ["--config", preset, "--data", "somewhere", "--weights", "some"]
    )
    assert (options.model == "mil_nce") == ("mil_nce" in preset)


def test_training_warms_up_and_gives_both_scores(trained):
    cosine = [(1 + np.cos(np.pi * step / 14)) / 2 for step in range(4)]
    assert [row["lr"] for row in rows(trained, "train")] == pytest.approx(
        np.multiply([0, 0.5, *cosine], 1e-3)
    )
    results = read(trained, "results.json")
    assert (results["samples"], results["main"]) == (11, "pointing_accuracy")
    assert (
        results["metrics"].keys()
        == results["baseline"].keys()
        > {"recall_at_10", "pointing_with_another_sentence"}
    )
    assert (
        "complete pointing game" in results["protocol"]
        and "ties counted against" in results["protocol"]
    )


def test_eval_has_a_row_for_each_segment_and_query(trained, tmp_path):
    (demo,) = trained.glob("demo_data*")
    run("--mode", "eval", "--weights", trained / "final", "--data", demo, output=tmp_path)
    found, metrics = read(tmp_path, "predictions.jsonl"), read(tmp_path, "results.json")["metrics"]
    hits = [frame["hit"] for row in found for frame in row.get("frames", [])]
    assert len(hits) == 22 and metrics["pointing_accuracy"] == pytest.approx(np.mean(hits))
    assert metrics["median_rank"] == np.median([row["rank"] for row in found[11:]])
    assert (tmp_path / found[0]["picture"]).is_file()


def test_predicting_points_and_writes_a_video(trained, videos, tmp_path):
    source = videos / "val" / "c.mp4"
    found = predict(trained / "final", source, "the red <b>ball</b>", "the xyzzy", output=tmp_path)
    assert [row["time"] for row in found] == [0, 1, 2, 3, 4, 5] * 2
    assert [frame.size for frame in read_frames(tmp_path / found[0]["heat_map"])] == [
        (256, 172)
    ] * 6
    points = NarrationModel.from_pretrained(trained / "final").point(source, "the red <b>ball</b>")
    assert points == [(row["time"], *row["point"]) for row in found[:6]]
    assert "`the xyzzy` loses words" in (tmp_path / "log.txt").read_text()
    assert "<b>ball" not in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="needs --phrase"):
        predict(trained / "final", source, " ", output=tmp_path)
    with pytest.raises(UserError, match="knows no word of `xyzzy`"):
        predict(trained / "final", source, "xyzzy", output=tmp_path)


def test_predicting_on_a_folder_ranks_its_clips(trained, videos, tmp_path):
    found = predict(trained / "final", videos, "the red ball", output=tmp_path)
    assert [row["rank"] for row in found] == list(range(1, 8))
    assert [row["score"] for row in found] == sorted((row["score"] for row in found), reverse=True)
    assert sorted(row["start"] for row in found if row["video"] == "val/c.mp4") == [0, 2, 4]


def test_bad_videos_are_counted_in_training_and_left_out_of_scores(tmp_path):
    root, other = layouts.howto(tmp_path / "data"), layouts.howto(tmp_path / "other", frames=70)
    for folder in (root, other):
        (folder / "videos" / "001.mp4").write_bytes(b"")
    flags = (
        "--config",
        "smoke",
        "--data",
        root,
        "--eval_data",
        other,
        "--batch_size",
        6,
        "--epochs",
        1,
    )
    output = run(*flags, "--max_bad_share", 0.3, output=tmp_path / "run")
    assert sum(row["replaced"] * 6 for row in rows(output, "train")) == pytest.approx(3)
    results = read(output, "results.json")
    assert {
        "3 training samples could not be read and were replaced",
        "skipped 3 of 12 val clips",
    } < {*results["warnings"]}
    assert (
        results["samples"] == 9
        and "without 3 of 12 clips that cannot be read" in results["protocol"]
    )


def test_sync_batchnorm_leaves_frozen_statistics_frozen(tmp_path):
    flags = "--config", "smoke", "--scores", "retrieval", "--max_steps", 1, "--sync_batchnorm"
    found = weights(run(*flags, output=tmp_path))
    means = [tensor for name, tensor in found.items() if name.endswith("running_mean")]
    assert means and not any(mean.any() for mean in means)


def test_the_scripts_loss_is_the_one_that_trains_with_accumulation(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(f"{MODULE}.contrastive_loss", lambda scores, options: 2 * mil_nce(scores))
    flags = "--config", "smoke", "--scores", "retrieval", "--max_steps", 1
    doubled = rows(run(*flags, "--gradient_accumulation_steps", 2, output=tmp_path))[0]
    for name in ("loss", "grad_norm"):
        assert doubled[name] == pytest.approx(2 * rows(trained)[0][name], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ("--phrase ball", "phrase"),
        ("--split test", "split"),
        ("--scores pointing --eval_windows 2", "eval_windows"),
        ("--data VIDEOS --demo_train 5", "demo_train"),
        ("--data VIDEOS --caption_root VIDEOS", "caption_root"),
        ("--data VIDEOS --video_root VIDEOS", "video_root"),
        ("--data VIDEOS --val_size 1", "val_size"),
        ("--data VIDEOS --pointing_protocol released", "pointing_protocol"),
        ("--data VIDEOS --model mil_nce --attention_lr 0.1", "attention_lr"),
        ("--data VIDEOS --video_stage 2", "video_stage"),
        ("--data VIDEOS --random_crop true", "random_crop"),
        ("--data VIDEOS --weights MODEL --text_encoder word2vec", "text_encoder"),
        ("--mode eval --weights MODEL --eval_data VIDEOS", "eval_data"),
        ("--mode predict --weights MODEL --input VIDEOS --eval_crop square", "eval_crop"),
        ("--mode predict --weights MODEL --input CLIP --top 3", "top"),
    ],
)
def test_a_flag_without_effect_is_refused(flags, refused, trained, videos, tmp_path):
    places = {"MODEL": trained / "final", "VIDEOS": videos, "CLIP": videos / "val" / "c.mp4"}
    flags = [places.get(word, word) for word in flags.split()]
    with pytest.raises(UserError, match=f"--{refused} would have no effect"):
        run("--config", "smoke", *flags, output=tmp_path)


@pytest.mark.slow
def test_a_new_head_on_the_public_encoders_leaves_them_as_they_are(videos, tmp_path):
    public = authors_file(tmp_path / "s3d_howto100m.pth", "s3d_howto100m")
    with pytest.raises(UserError, match="give it as --encoders"):
        run(
            "--config",
            "comma",
            "--data",
            videos,
            "--weights",
            public,
            *S3D,
            output=tmp_path / "run",
        )
    with pytest.raises(UserError, match="a frozen encoder needs pretrained weights"):
        run("--config", "comma", "--data", videos, *S3D, output=tmp_path / "run")
    found = weights(
        run(
            "--config",
            "comma",
            "--data",
            videos,
            "--encoders",
            public,
            *S3D,
            output=tmp_path / "run",
        )
    )
    original = torch.load(public, weights_only=True)
    assert torch.equal(
        found["video_encoder.stem.norm.running_mean"], original["conv1.bn1.running_mean"]
    )
    assert torch.equal(found["text_encoder.layer.weight"], original["text_module.fc1.weight"])
    assert found["head.text_attention.output_bias"].any()


@pytest.mark.parametrize(("manifest", "wrapped"), [("s3d_howto100m", False), ("comma", True)])
def test_the_authors_files_load_whole_or_not_at_all(videos, tmp_path, manifest, wrapped):
    path = authors_file(tmp_path / "epoch0001.pth.tar", manifest, wrapped)
    flags = "--mode", "eval", "--data", videos, "--weights", path, *S3D
    assert read(run(*flags, output=tmp_path / "eval"), "results.json")["samples"] == 3
    (tmp_path / "s3d_dict.npy").unlink()
    with pytest.raises(UserError, match="needs its word list"):
        run(*flags, output=tmp_path / "eval")
    content = torch.load(path, weights_only=True)
    del content.get("state_dict", content)["module." * wrapped + "mixed_4c.conv_b1_a.bn1.bias"]
    torch.save(content, path)
    with pytest.raises(UserError, match="does not fit the model"):
        run(*flags, output=tmp_path / "eval")


@pytest.mark.slow
def test_the_parent_trains_from_scratch_and_keeps_its_word_table(videos, tmp_path):
    authors_file(tmp_path / "unused.pth", "comma_head")
    torch.save(table := torch.randn(64, 300), tmp_path / "word2vec.pth")
    flags = (
        "--config",
        "mil_nce",
        "--data",
        videos,
        "--word2vec",
        tmp_path / "word2vec.pth",
        "--kaiming_init",
    )
    found = weights(run(*flags, *S3D, output=tmp_path / "run"))
    assert torch.equal(found["text_encoder.table.weight"], table)
    assert (
        found["video_encoder.stem.shift"].any()
        and found["video_encoder.stem.norm.running_mean"].any()
    )


def test_hub_encoders_with_a_feature_cache(hub_encoders, tmp_path):
    (flags, network), root = hub_encoders, layouts.own_folder(tmp_path / "videos")
    flags = *flags, *SMALL, "--data", root, "--random_crop", "false", "--flip", "false"
    flags = *flags, "--keep_late_captions"  # one of the four is
    cached = *flags, "--feature_cache", tmp_path / "cache"
    first = run(*cached, output=tmp_path / "first")
    assert "4 of 4 clips added" in (first / "log.txt").read_text()
    losses = [
        [row["loss"] for row in rows(output, "train")]
        for output in (first, run(*flags, output=tmp_path / "no"))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)  # the cache holds fp16

    (root / "Café 1.MP4").touch()
    with mock.patch.object(clips, "read", wraps=clips.read) as decoded:
        again = run(*cached, output=tmp_path / "again")
    for_the_model = [
        call.args[0].name for call in decoded.call_args_list if call.args[4] == 64
    ]  # not the first check
    assert set(for_the_model) == {"Café 1.MP4", "c.mp4"}
    assert "2 of 4 clips added" in (again / "log.txt").read_text()

    model = NarrationModel.from_pretrained(first / "final")
    assert torch.equal(
        model.video_encoder.network.layer1[0].conv1.weight, network.layer1[0].conv1.weight
    )
    assert model.tokenise(["Peel the onion"])[0][0, :6].tolist() == [2, 10, 5, 1, 3, 0]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["deepspeed_zero3", "fsdp"])
def test_frozen_encoders_and_the_cache_on_sharded_backends(config, hub_encoders, tmp_path):
    public = authors_file(tmp_path / "s3d.pth", "s3d_howto100m")
    demo = (
        "--data",
        "demo",
        "--demo_train",
        13,
        "--demo_held_out",
        11,
        "--scores",
        "retrieval",
        *S3D,
    )
    common = (
        *demo,
        "--batch_size",
        8,
        "--max_steps",
        6,
        "--eval_every",
        0,
        "--save_every",
        0,
        "--width",
        16,
    )

    def jobs_in(root, *more):
        root.mkdir()
        sources = {
            "s3d": ("--encoders", public),
            "hub": (*hub_encoders[0], "--feature_cache", tmp_path / "cache"),
        }
        return {
            name: [call(MODULE, *flags, *common, *more, plain_sgd=True)]
            for name, flags in sources.items()
        }, root

    launched = launch_jobs(
        two_processes(config), *jobs_in(tmp_path / "two", "--gradient_accumulation_steps", 2)
    )
    reference = run_all(*jobs_in(tmp_path / "one"))
    for name in ("s3d", "hub"):
        assert rows(reference / name)[0]["grad_norm"] > 0.01  # a signal, and not rounding
        assert_same_run(launched / name, reference / name)
        assert_close_weights(launched / name, reference / name)


@pytest.mark.slow
def test_the_demo_points_at_the_named_shape(tmp_path):
    complete(*launcher("cpu"), script_of(MODULE), "--output_dir", tmp_path)
    metrics = read(tmp_path, "results.json")["metrics"]
    assert metrics["pointing_accuracy"] >= 0.7 and metrics["pointing_with_another_sentence"] < 0.15


@pytest.mark.slow
def test_the_mil_nce_demo_retrieves(tmp_path):
    results = read(run("--config", "demo_mil_nce", output=tmp_path), "results.json")
    assert all(
        results["metrics"][f"recall_at_{k}"] >= 5 * results["baseline"][f"recall_at_{k}"]
        for k in (1, 5, 10)
    )
