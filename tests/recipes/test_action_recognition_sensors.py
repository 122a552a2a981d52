"""Runs on the user's own sensors: lacking ones, whole recordings, folds and transfer."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch

from common.errors import UserError
from recipes.actionmae import folds, signals, timeline
from recipes.actionmae.clip import Clip, Stream
from recipes.actionmae.config import ActionMaeConfig
from recipes.actionmae.contract import ActionMaeRecogniser
from recipes.actionmae.decoding import Decoder
from recipes.actionmae.demo import write_video
from recipes.actionmae.model import ActionMae
from recipes.actionmae.sensors import Sensor
from tests.support import jobs
from tests.support.launching import launch_jobs, two_processes
from tests.support.outputs import assert_same_run, read, weights

from .actionmae import layouts

MODULE = "recipes.action_recognition"
SMOKE = ("--config", "smoke_sensors", "--log_with", "none", "--eval_every", 0)
QUICK = ("--config", "quick", "--log_with", "none", "--width", 16, "--num_frames", 4)
WAYS = {"up": (0, 1, 0), "down": (0, -1, 0), "out": (1, 0, 0)}
BODY = np.random.default_rng(0).normal(0, 0.4, (6, 3))


def run(*flags, output):
    return jobs.run(MODULE, *flags, output=output)


def predict(model, source, *flags, output):
    run("--mode", "predict", "--weights", model, "--input", source, *flags, output=output)
    return read(output, "predictions.jsonl")


def gesture(label, rng, length=None):
    """One joint goes one way and comes back."""
    length = length or rng.integers(20, 30)
    joints = BODY + rng.normal(0, 0.002, (length, 6, 3))
    if label:
        joints[:, 0] += np.sin(np.linspace(0, np.pi, length))[:, None] * WAYS[label]
    return joints


def recording(labels, rng, pause=20):
    """Return gestures with pauses around them, and each one's frames."""
    parts = [gesture(None, rng, pause)]
    for label in labels:
        parts += [gesture(label, rng), gesture(None, rng, pause)]
    edges = np.cumsum([len(part) for part in parts])
    return np.concatenate(parts), list(zip(edges[:-1:2], edges[1::2], strict=True))


@pytest.fixture(scope="module")
def gestures(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("gestures"), np.random.default_rng(0)
    lines = ["pose,label,subject"]
    for number, label in enumerate([*WAYS] * 12):
        np.save(folder / f"{number}.npy", gesture(label, rng))
        lines.append(f"{number}.npy,{label},p{number // 9 + 1}")
    (folder / "clips.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def trained(gestures, tmp_path_factory):
    flags = "--data", gestures, "--fold", 2, "--max_steps", 60, "--lr", 1e-2
    return run(*QUICK, *flags, output=tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def lacking(tmp_path_factory):
    return run(*SMOKE, "--max_steps", 2, output=tmp_path_factory.mktemp("lacking"))


# Sensors that clips lack


def test_each_subset_is_scored_on_the_clips_that_have_any_of_it(lacking, tmp_path):
    source = next(lacking.glob("demo_data*"))
    flags = "--mode", "eval", "--weights", lacking / "final", "--data", source, "--split", "val"
    listed = read(run(*flags, output=tmp_path / "eval"), "predictions.jsonl")
    results, in_training = read(tmp_path / "eval", "results.json"), read(lacking, "results.json")

    having = [row for row in listed if (source / f"{row['clip']}_wrist.csv").exists()]
    assert [row for row in listed if "w" in row["by_subset"]] == having != listed
    hits = [row["by_subset"]["w"] == row["true_label"] for row in having]
    assert results["metrics"]["top1_w"] == pytest.approx(np.mean(hits))
    assert f"{11 - len(having)} of 11 val clips have no wrist" in results["warnings"]

    # Training scored cached features, and this the images.
    assert results["losses"] == pytest.approx(in_training["losses"], rel=1e-4)
    assert results["baseline"] == in_training["baseline"]

    model = ActionMae.from_pretrained(lacking / "final")
    for row in listed:
        paths = {path.stem.split("_")[1]: path for path in source.glob(f"{row['clip']}_*")}
        assert model.predict(**paths)[row["label"]] == pytest.approx(row["probability"], rel=1e-4)


def test_a_series_is_standardised_by_the_training_clips(lacking):
    config = ActionMae.from_pretrained(lacking / "final").config
    clips = [np.load(path) for path in lacking.glob("demo_data*/S001*_thigh.npy")]
    scaled = [signals.for_model(clip, "thigh", config) for clip in clips]
    assert np.mean([clip.mean(0) for clip in scaled], 0) == pytest.approx(0, abs=1e-4)
    assert np.mean([np.square(clip).mean(0) for clip in scaled], 0) == pytest.approx(1, abs=1e-4)


def test_a_clip_needs_one_sensor_or_all_if_that_is_asked(lacking, tmp_path):
    source = shutil.copytree(next(lacking.glob("demo_data*")), tmp_path / "data")
    with pytest.raises(UserError, match=r"clips.csv, line \d+: the clip has no"):
        run(*SMOKE, "--data", source, "--require_all_sensors", output=tmp_path / "all")

    with (source / "clips.csv").open("a") as table:
        table.write("S001C001P009R001A001,sit down,train,,,,\n")
    with pytest.raises(UserError, match=r"line 48: the clip has no rgb and .* \(1 of 25"):
        run(*SMOKE, "--data", source, output=tmp_path / "none")


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "fsdp", "deepspeed_zero3"])
def test_the_papers_encoders_train_alike_where_a_process_has_no_clip_with_a_sensor(
    config, tmp_path
):
    settings = tmp_path / "paper.yaml"
    settings.write_text(
        "extends: smoke_sensors\nfrozen_encoder:\nkeypoint_encoder: joints\nbatch_size: 2\n"
        "max_steps: 8\neval_every: 0\nlog_with: none"
    )
    work = {"frozen_norm": [jobs.call(MODULE, "--config", settings)]}
    alone = jobs.run_all(work, tmp_path / "alone")
    shared = launch_jobs(two_processes(config), work, tmp_path)
    assert_same_run(shared / "frozen_norm", alone / "frozen_norm")


# Whole recordings


def test_a_long_recording_gets_a_row_for_each_action_in_any_unit(trained, tmp_path):
    labels = ["up", "out", "out", "down"]
    joints, truth = recording(labels, np.random.default_rng(1))
    np.save(layouts.place(tmp_path / "in/metres.npy"), joints)
    np.save(tmp_path / "in/millimetres.npy", 1000 * joints)

    found = predict(
        trained / "best", tmp_path / "in", "--rates", "pose=10", output=tmp_path / "out"
    )
    assert [row["label"] for row in found] == labels * 2
    for row, frames in zip(found, truth * 2, strict=True):
        assert (row["start_frame"], row["end_frame"]) == pytest.approx(frames, abs=6)
        assert (row["start"], row["end"]) == (row["start_frame"] / 10, row["end_frame"] / 10)
    assert "4 action(s)" in (tmp_path / "out/report.html").read_text()

    found = predict(
        trained / "best", tmp_path / "in", "--timeline", "false", output=tmp_path / "one"
    )
    assert len(found) == 2 and "start_frame" not in found[0]


@pytest.mark.parametrize("flags", [(), ("--timeline",)])
def test_stillness_is_no_action(flags, trained, tmp_path):
    rng = np.random.default_rng(1)
    np.save(layouts.place(tmp_path / "in/a.npy"), gesture(None, rng))
    np.save(tmp_path / "in/b.npy", gesture("up", rng))
    found = predict(trained / "best", tmp_path / "in", *flags, output=tmp_path / "out")
    assert [row["label"] for row in found] == ["none", "up"]


def test_a_table_cuts_clips_and_the_none_class_out_of_recordings(tmp_path):
    rng, lines = np.random.default_rng(0), ["pose,start_frame,end_frame,label"]

    def fidgeting(labels):
        """Another joint moves between the actions, so that only a class can tell those apart."""
        joints, truth = recording(labels, rng, pause=30)
        wobble = 0.6 * np.sin(np.arange(len(joints)) / 2)
        for start, end in truth:
            wobble[start:end] = 0
        joints[:, 3, 0] += wobble
        return joints, truth

    for number in range(5):
        labels = ["up", "down"] * 2
        joints, truth = fidgeting(labels)
        np.save(tmp_path / f"{number}.npy", joints)
        lines += [f"{number}.npy,{a},{b},{c}" for (a, b), c in zip(truth, labels, strict=True)]
    (tmp_path / "clips.csv").write_text("\n".join(lines))

    flags = "--data", tmp_path / "clips.csv", "--none_class", "--max_steps", 80, "--lr", 1e-2
    results = read(run(*QUICK, *flags, output=tmp_path / "run"), "results.json")
    held_out = {row["class"]: row["clips"] for row in results["tables"]["Classes"]}
    assert held_out == {"down": 2, "up": 2, "none": 3}  # one whole recording

    np.save(tmp_path / "new.npy", fidgeting(["down", "up"])[0])
    found = predict(tmp_path / "run/best", tmp_path / "new.npy", output=tmp_path / "out")
    assert [row["label"] for row in found] == ["down", "up"]


class Brightest:
    """Names the colour of a window's brightest moment."""

    def classify(self, batch):
        peaks = batch["frames"]["rgb"].float().mean((2, 3)).amax(1)
        return (peaks / 10).softmax(1)


def test_a_videos_timeline_has_times_and_flat_memory(tmp_path):
    sensors = {"rgb": Sensor("video", seconds=(0.8, 1, 1.2), stillness=0.02)}
    settings = {"framing": "whole", "image_size": 32, "num_frames": 6, "sensors": sensors}
    decoder = Decoder(ActionMaeConfig(("red", "green", "blue"), ("rgb",), **settings))

    def actions(length):
        frames = np.zeros((length, 32, 32, 3), np.uint8)
        for start, channel in {60: 2, length - 90: 0}.items():
            frames[start : start + 30, ..., channel] = np.linspace(60, 250, 30)[:, None, None]
        write_video(tmp_path / f"{length}.mp4", frames)

        tracemalloc.start()
        clip = decoder.examined(Clip("a", "a", {"rgb": Stream(tmp_path / f"{length}.mp4")}))
        rows = timeline.actions_in(clip, decoder, Brightest(), torch.device("cpu"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return rows, peak

    (_, short), (rows, long) = actions(240), actions(900)
    assert [row["label"] for row in rows] == ["blue", "red"]
    times = [row[key] for row in rows for key in ("start", "end")]
    assert times == pytest.approx([2, 3, 27, 28], abs=0.35)
    assert long < short + 500_000  # the further frames are 2 MB


def test_a_long_array_is_read_in_parts(trained, tmp_path, monkeypatch):
    model = ActionMae.from_pretrained(trained / "best")
    decoder, recogniser = Decoder(model.config), ActionMaeRecogniser(model)
    np.save(tmp_path / "a.npy", recording(["up", "down"], np.random.default_rng(1))[0])

    def actions():
        clip = decoder.examined(Clip("a", "a", {"pose": Stream(tmp_path / "a.npy")}))
        return timeline.actions_in(clip, decoder, recogniser, torch.device("cpu"))

    expected = actions()
    monkeypatch.setattr(signals, "_PART", 40)
    monkeypatch.delattr(signals, "whole")
    assert actions() == expected != []


# Scores and transfer


def test_folds_leave_one_subject_out_beside_the_nearest_neighbour(gestures, trained, tmp_path):
    results = read(trained, "results.json")
    assert results["protocol"] == "fold 2 of 4, by subjects: p2 held out"
    assert (results["split"], results["baseline_name"]) == ("test", "nearest neighbour")
    assert results["tables"]["Subjects"] == [
        {"subject": "p2", "clips": 9, "top1": 1, "top1_p": 1, "nearest_neighbour": 1}
    ]

    other = run(
        *QUICK, "--data", gestures, "--fold", 1, "--folds", 2, "--max_steps", 1, output=tmp_path
    )
    results = read(other, "results.json")
    assert [row["subject"] for row in results["tables"]["Subjects"]] == ["p1", "p3"]
    assert f"{(1 + results['metrics']['top1']) / 2:.3f} +- " in folds.summary([trained, other])


def test_an_export_keeps_all_but_its_classifier_on_other_classes(gestures, trained, tmp_path):
    source = shutil.copytree(gestures, tmp_path / "data")
    table = (source / "clips.csv").read_text().replace("out", "down").replace("up", "rise")
    (source / "clips.csv").write_text(table)
    flags = "--data", source, "--weights", trained / "best", "--fold", 2, "--log_with", "none"
    tuned = run(*flags, "--batch_size", 4, "--max_steps", 1, "--lr", 1e-12, output=tmp_path / "run")

    assert ActionMae.from_pretrained(tuned / "final").config.classes == ("down", "rise")
    before, after = weights(trained), weights(tuned)
    assert after.pop("fusion.weight").shape == (2, 16) and after.pop("fusion.bias").shape == (1, 2)
    torch.testing.assert_close(
        after, {name: before[name] for name in before if "fusion" not in name}
    )


def test_a_warm_start_reads_its_encoders_size_from_the_export(tmp_path):
    config = ActionMaeConfig(("a", "b"), ("rgb",), size="micro", width=16, heads=2)
    ActionMae(config).save_pretrained(tmp_path / "donor")
    flags = "--data", layouts.class_folders(tmp_path / "data"), "--modalities", "rgb"
    flags += "--width", 16, "--image_size", 16, "--batch_size", 2, "--max_steps", 1
    folder = run(*flags, "--warm_start", tmp_path / "donor", output=tmp_path / "run")
    assert ActionMae.from_pretrained(folder / "final").config.size == "micro"
