"""What a user gets who sets no option: honest scores, the whole frame, and no work lost."""

import json
import os
import shutil
import signal
from unittest import mock

import av
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from common.config import parse_options
from common.errors import UserError
from common.provenance import Provenance
from common.video import read_frames, write_video
from recipes.comma import clips, heat, pointing, retrieval
from recipes.comma.captions import Caption, read_captions
from recipes.comma.library import Segment
from recipes.comma.metrics import ranks
from recipes.comma.model import NarrationModel
from recipes.comma.readers import read_dataset
from recipes.comma.text import Dictionary, tokenise
from recipes.narration_grounding import PRESETS, Options
from tests.support.outputs import assert_identical, read, rows, weights
from tests.support.videos import numbered

from .comma import layouts
from .test_narration_grounding import hub_encoders as hub_encoders
from .test_narration_grounding import predict, run

QUIET = "--log_with", "none", "--log_every", 1, "--eval_windows", 1, "--eval_every", 0
SIZES = "--width", 16, "--num_frames", 2, "--fps", 1, "--image_size", 16, "--min_time", 0, *QUIET
TINY = (
    "--video_encoder",
    "tiny",
    "--text_encoder",
    "tiny",
    "--freeze_video",
    "false",
    "--freeze_text",
    "false",
    *SIZES,
)
SHORT = *TINY, "--max_steps", 2


def clip(path, seed, side=None, seconds=2):
    """A 16:9 video of its own noise, with a white patch left or right of the central square."""
    pixels = np.random.default_rng(seed).integers(0, 40, (36, 64, 3), np.uint8)
    if side:
        left = {"left": 0, "right": 52}[side]
        pixels[8:28, left : left + 12] = 255
    write_video(
        path, [Image.fromarray(pixels)] * seconds, 1, qp="0", preset="ultrafast", threads="1"
    )
    return path


def narrated(folder, seeds):
    for seed in seeds:
        side = ("left", "right")[seed % 2]
        layouts.write(
            clip(folder / f"{seed}.mp4", seed, side).with_suffix(".csv"),
            f"start,end,text\n0,2,box {side}\n",
        )
    return folder


def zero_the_middle(path):
    """Leave a video's header, start and end readable."""
    frames = np.random.default_rng(0).integers(0, 255, (40, 32, 32, 3), np.uint8)
    write_video(path, map(Image.fromarray, frames), 1, g="1", threads="1")
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    path.write_bytes(content)
    return path


def evaluate(model, data, *flags, output):
    return read(
        run("--mode", "eval", "--weights", model, "--data", data, *flags, output=output),
        "results.json",
    )


def stored(folder):
    return read(folder, "run.json")["options"]


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    return narrated(tmp_path_factory.mktemp("mine"), range(12))


@pytest.fixture(scope="module")
def trained(mine, tmp_path_factory):
    flags = (
        "--data",
        mine,
        *TINY,
        "--model",
        "mil_nce",
        "--max_steps",
        40,
        "--lr",
        0.01,
        "--val_size",
        3,
    )
    return run(*flags, "--save_every", 0, output=tmp_path_factory.mktemp("trained"))


# A score means what it says


def test_eval_scores_only_what_was_held_out_and_all_of_a_new_folder(trained, mine, tmp_path):
    same = evaluate(
        trained / "best", shutil.copytree(mine, tmp_path / "moved"), output=tmp_path / "same"
    )
    assert (same["split"], same["samples"]) == ("val", 3)
    assert (
        evaluate(trained / "best", mine, "--split", "train", output=tmp_path / "train")["samples"]
        == 9
    )
    new = evaluate(
        trained / "best", narrated(tmp_path / "new", range(20, 24)), output=tmp_path / "all"
    )
    assert (new["split"], new["samples"]) == ("all", 4) and "whole frames" in new["protocol"]


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test_set"), ("videos/train", "videos/test"), (".", "a/Test")]
)
def test_split_folders_count_at_any_depth(train, test, tmp_path):
    narrated(tmp_path / train, [0])
    narrated(tmp_path / test, [1, 2])
    splits = read_dataset(str(tmp_path), None, None, False)
    assert {name: len(split.videos) for name, split in splits.items()} == {"train": 1, "test": 2}


def test_an_unknown_folder_beside_train_is_refused(tmp_path):
    narrated(tmp_path / "train", [0])
    narrated(tmp_path / "holdout", [1])
    with pytest.raises(UserError, match=r"holdout/1.mp4 is beside the training split"):
        read_dataset(str(tmp_path), None, None, False)


@pytest.mark.parametrize("mode", ["train", "check"])
def test_the_same_video_in_two_splits_is_refused(mine, mode, tmp_path):
    shutil.copytree(mine, tmp_path / "data" / "train")
    copy = narrated(tmp_path / "data" / "test", [30, 31])
    shutil.copy(mine / "0.mp4", copy / "30.mp4")
    with pytest.raises(UserError, match=r"same content|1 problem"):
        run("--mode", mode, "--data", tmp_path / "data", *SHORT, output=tmp_path / "run")
    with pytest.raises(UserError, match=r"same content|1 problem"):
        run("--mode", mode, "--data", mine, "--eval_data", copy, *SHORT, output=tmp_path / "run")


def test_copies_are_held_out_together(tmp_path):
    root = narrated(tmp_path / "data", range(3))
    for path in sorted(root.iterdir()):
        shutil.copy(path, root / f"copy_{path.name}")
    assert (
        read(run("--data", root, *SHORT, "--val_size", 1, output=tmp_path / "run"), "results.json")[
            "samples"
        ]
        == 2
    )


def test_howto100m_is_told_apart_by_excerpts_and_keeps_the_papers_augmentation(tmp_path):
    root, flags = layouts.howto(tmp_path / "howto"), (*TINY, "--epoch_of", "videos", "--max_steps")
    output = run("--data", root, *flags, 1, output=tmp_path / "run")
    assert [stored(output)[name] for name in ("crop", "flip", "any_case")] == [
        "native",
        True,
        False,
    ]

    copies = shutil.copytree(root / "videos", tmp_path / "copies")
    shutil.copytree(root / "howto100m_csv", copies, dirs_exist_ok=True)
    assert (
        evaluate(output / "best", copies, output=tmp_path / "eval")["samples"] == 3
    )  # of the one held-out video
    with pytest.raises(UserError, match="same content"):
        run("--data", root, "--eval_data", copies, *flags, 1, output=tmp_path / "other")

    for name in ("000.csv", "001.csv"):
        layouts.write(root / "howto100m_csv" / name, layouts.CAPTIONS.replace("peel", "chop"))
    with pytest.raises(UserError, match="has changed"):
        run("--data", root, *flags, 2, output=output)


def test_an_unreadable_video_stops_the_run_before_training_or_is_named(trained, mine, tmp_path):
    root = shutil.copytree(mine, tmp_path / "data")
    zero_the_middle(root / "5.mp4")
    with pytest.raises(UserError, match=r"5.mp4: not a readable video.*--skip_bad_samples"):
        run("--data", root, *SHORT, output=tmp_path / "run")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
    results = read(
        run("--data", root, *SHORT, "--skip_bad_samples", output=tmp_path / "run"), "results.json"
    )
    assert "skipped 1 of 12 samples" in results["warnings"]

    new = narrated(tmp_path / "new", range(20, 30))
    (new / "25.mp4").write_bytes(b"not a video")
    with pytest.raises(UserError, match=r"25.mp4: not a readable video.*--skip_bad_samples"):
        evaluate(trained / "best", new, output=tmp_path / "eval")
    results = evaluate(trained / "best", new, "--skip_bad_samples", output=tmp_path / "eval")
    assert results["samples"] == 9 and "without 1 of 10 clips" in results["protocol"]


def test_a_new_head_inherits_what_its_encoders_saw_and_names_them(trained, mine, tmp_path):
    encoders = shutil.copytree(trained / "best", tmp_path / "<img src=x>")
    flags = "--encoders", encoders, *QUIET, "--width", 16, "--max_steps", 1
    head = run(
        "--data", narrated(tmp_path / "new", range(20, 24)), *flags, output=tmp_path / "head"
    )
    assert Provenance.read(head / "best").samples > Provenance.read(encoders).samples
    assert evaluate(head / "best", mine, output=tmp_path / "eval")["samples"] == 3
    card = (head / "best" / "README.md").read_text()
    assert (
        "Encoders: &lt;img src=x&gt;" in card and "<img" not in card and str(tmp_path) not in card
    )


# Defaults suit a user's own data


def test_left_and_right_are_learned_and_found_at_the_frames_sides(trained, tmp_path):
    new = narrated(tmp_path / "new", range(20, 28))
    found = predict(
        trained / "final", new, "box left", "box Right", "box right now", output=tmp_path / "search"
    )
    hits = [[int(row["video"][:2]) % 2 for row in found[first : first + 4]] for first in (0, 8, 16)]
    assert hits == [[0] * 4, [1] * 4, [1] * 4]
    assert [row["dropped_words"] for row in found[::8]] == [[], [], ["now"]]
    assert any(
        "now" in warning for warning in read(tmp_path / "search", "results.json")["warnings"]
    )


def test_the_batch_and_the_warm_up_fit_the_run_and_stay_when_it_is_extended(
    trained, mine, tmp_path
):
    assert (stored(trained)["batch_size"], stored(trained)["warmup_steps"]) == (8, 4)
    assert max(row["lr"] for row in rows(trained, "train")) == pytest.approx(0.01)
    longer = shutil.copytree(trained, tmp_path / "run")
    run("--data", mine, *QUIET, "--max_steps", 50, output=longer)
    assert stored(longer) == stored(trained) and rows(longer, "train")[-1]["step"] == 50


def test_hub_trains_on_whole_unmirrored_frames_and_resumes_without_its_encoders(
    hub_encoders, mine, tmp_path
):
    flags = [*hub_encoders[0], "--data", mine, *QUIET, "--decay_steps", 3]
    for place, name in ((3, "video"), (5, "text")):
        flags[place] = shutil.copytree(flags[place], tmp_path / name)
    whole = run(*flags, "--max_steps", 3, output=tmp_path / "whole")
    assert [stored(whole)[name] for name in ("crop", "flip", "batch_size")] == ["squash", False, 8]
    assert read(whole, "results.json")["model"]["video encoder"] == "video (see its own licence)"

    half = run(*flags, "--max_steps", 2, output=tmp_path / "half")
    for name in ("video", "text"):
        shutil.rmtree(tmp_path / name)
    assert_identical(run(*flags, "--max_steps", 3, output=half), whole, extra_evaluations=[2])

    model = NarrationModel.from_pretrained(half / "final", max_words=5)
    assert model.dropped_words("Peel the Onion red ball") == ["Onion", "red", "ball"]


def test_the_papers_preset_states_what_is_no_longer_the_default():
    names = "attention_lr", "zero_init_attention", "warmup_steps", "batch_size", "crop", "flip"
    paper = parse_options(Options, PRESETS, ["--config", "comma", "--data", "somewhere"])
    assert [getattr(paper, name) for name in names] == [None, False, 5000, 512, "native", True]
    assert Options().zero_init_attention and Options().attention_lr == pytest.approx(
        Options().lr / 40
    )


@pytest.mark.slow
def test_comma_points_with_the_options_defaults(tmp_path):
    demo = yaml.safe_load((PRESETS / "demo.yaml").read_text())
    del demo["attention_lr"], demo["zero_init_attention"]
    config = layouts.write(tmp_path / "plain.yaml", yaml.safe_dump(demo))
    metrics = read(run("--config", config, output=tmp_path / "run"), "results.json")["metrics"]
    assert metrics["pointing_accuracy"] >= 0.7 and metrics["pointing_with_another_sentence"] < 0.15


def test_a_word_falls_back_to_lower_case_only_when_asked():
    words = Dictionary(["right", "Paris", "Right"])
    assert tokenise(words, ["RIGHT Right paris"], 3, False, any_case=True)[0].tolist() == [
        [1, 3, 2]
    ]
    assert tokenise(words, ["RIGHT Right paris"], 3, False)[0].tolist() == [[3, 0, 0]]


def test_a_released_run_on_own_data_keeps_its_behaviour(trained, tmp_path):
    record = read(trained, "run.json") | {"format_version": 1}
    for name in Options.IN_FORMAT_1:
        del record["options"][name]
    record["options"] |= {"attention_lr": None, "flip": True, "crop": "native", "batch_size": 512}
    layouts.write(tmp_path / "run.json", json.dumps(record))
    (tmp_path / "best").mkdir()
    options = parse_options(Options, PRESETS, ["--data", "mine", "--output_dir", str(tmp_path)])
    assert (options.attention_lr, options.flip, options.crop, options.batch_size) == (
        None,
        True,
        "native",
        512,
    )
    assert (options.tolerate_dead_videos, options.any_case, options.eval_crop) == (
        True,
        False,
        "square",
    )


# Resuming


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_resume_notices_a_replaced_video(split, tmp_path):
    root = tmp_path / "data"
    replaced = {
        "train": narrated(root / "train", [0, 1]) / "0.mp4",
        "val": narrated(root / "val", [2]) / "2.mp4",
    }
    run("--data", root, *SHORT, output=tmp_path / "run")
    with mock.patch.object(av, "open", side_effect=AssertionError("an unchanged video was opened")):
        run("--data", root, *SHORT, output=tmp_path / "run")
    clip(replaced[split], 99)
    with pytest.raises(UserError, match="has changed"):
        run("--data", root, *SHORT, "--max_steps", 3, output=tmp_path / "run")


def test_a_resume_fills_the_cache_with_its_own_encoder(trained, mine, tmp_path):
    encoders = shutil.copytree(trained / "final", tmp_path / "encoders")
    flags = (
        "--data",
        mine,
        "--encoders",
        encoders,
        "--feature_cache",
        tmp_path / "cache",
        *QUIET,
        "--decay_steps",
        3,
    )
    whole = run(*flags, "--width", 16, "--val_size", 3, "--max_steps", 3, output=tmp_path / "whole")
    half = run(*flags, "--width", 16, "--val_size", 3, "--max_steps", 2, output=tmp_path / "half")

    other = NarrationModel.from_pretrained(encoders)
    torch.nn.init.normal_(other.video_encoder[0].weight)
    other.save_pretrained(encoders)
    shutil.rmtree(tmp_path / "cache")
    torch.testing.assert_close(
        weights(run(*flags, "--max_steps", 3, output=half)), weights(whole), rtol=0, atol=0
    )


# Prediction and evaluation


@pytest.mark.parametrize("task", ["point", "search", "eval"])
def test_a_stopped_pass_goes_on(task, trained, tmp_path):
    new = narrated(tmp_path / "new", range(20, 26))
    flags = {
        "point": (
            "--mode",
            "predict",
            "--phrase",
            "box",
            "--input",
            clip(tmp_path / "long.mp4", 0, seconds=12),
        ),
        "search": ("--mode", "predict", "--phrase", "box", "--input", new),
        "eval": ("--mode", "eval", "--data", new, "--eval_windows", 1),
    }[task]
    flags = *flags, "--weights", trained / "final", "--eval_batch_size", 1
    expected = read(run(*flags, output=tmp_path / "whole"), "predictions.jsonl")

    reads, read_clip = [], clips.read

    def stopping(*arguments):
        reads.append(arguments[:2])
        if len(reads) == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        return read_clip(*arguments)

    with mock.patch.object(clips, "read", stopping):
        with pytest.raises(SystemExit):
            run(*flags, output=tmp_path / "stopped")
        assert read(run(*flags, output=tmp_path / "stopped"), "predictions.jsonl") == expected
    assert len(reads) == len(set(reads)) == 6


def test_a_damaged_stretch_costs_only_itself(trained, tmp_path):
    flags = "--mode", "predict", "--weights", trained / "final", "--phrase", "box"
    flags = *flags, "--input", zero_the_middle(tmp_path / "damaged.mp4")
    with pytest.raises(UserError, match="--skip_bad_samples"):
        run(*flags, output=tmp_path / "out")
    times = [
        row["time"]
        for row in read(
            run(*flags, "--skip_bad_samples", output=tmp_path / "out"), "predictions.jsonl"
        )
    ]
    assert times[0] == 0 and times[-1] == 39 and 28 <= len(times) < 40
    assert len(list(read_frames(tmp_path / "out" / "heat_map_1.mp4"))) == len(times)


def test_heat_map_videos_take_at_most_the_inputs_size_and_can_be_turned_off(trained, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (90, 160, 3), np.uint8)
    write_video(source := tmp_path / "a.mp4", [Image.fromarray(pixels)] * 8, 1, crf="10")
    predict(trained / "final", source, "box left", "box right", "box", output=tmp_path / "on")
    sizes = [path.stat().st_size for path in (tmp_path / "on").glob("heat_map_*.mp4")]
    assert len(sizes) == 3 and sum(sizes) <= source.stat().st_size
    found = predict(
        trained / "final", source, "box", "--save_pictures", "false", output=tmp_path / "off"
    )
    assert (
        len(found) == 8
        and "heat_map" not in found[0]
        and not list((tmp_path / "off").glob("*.mp4"))
    )


def test_heat_maps_are_made_three_windows_at_a_time():
    maps, taken = torch.rand(9, 2, 3, 3), []
    windows = (taken.append(window) or heat.Window(window, 3, (8, 8)) for window in maps)
    frames = [(cells, len(taken)) for cells, _ in heat.frame_by_frame(windows, 4)]
    torch.testing.assert_close(
        torch.stack([cells for cells, _ in frames]), heat.over_frames(maps, 4)[:35]
    )
    assert all(count <= number // 4 + 2 for number, (_, count) in enumerate(frames))


@torch.no_grad()
def test_a_long_segment_is_scored_in_parts_as_if_whole(trained, tmp_path):
    model, path = NarrationModel.from_pretrained(trained / "final"), tmp_path / "long.mp4"
    frames = np.random.default_rng(0).integers(0, 255, (60, 16, 16, 3), np.uint8)
    write_video(path, map(Image.fromarray, frames), 1)
    times = [59, 0, 15, 16, 17, 40]
    segments = [Segment("long", path, Caption(0, 60, "box"), None, times, [[0, 0, 8, 8]] * 6)]
    parts = list(pointing.Segments(segments, model.config, False))
    assert len(parts) == 4 and max(len(part["windows"]) for part in parts) <= 10
    (row,) = pointing.join(
        segments, [pointing.play(model, segments[0], part, True) for part in parts]
    )
    whole = model.point(path, "box")
    assert list(row["points"][0]) == [whole[time][1:] for time in times]


def test_ranks_are_taken_a_clip_at_a_time():
    scores = np.random.default_rng(0).integers(0, 4, (9, 5)).astype(np.float32)
    queries = mock.Mock(targets=[n % 5 for n in range(9)], sentences=[""] * 9)
    found = retrieval.rank(queries, lambda: enumerate(scores.T))
    assert [row["rank"] for row in found] == ranks(scores, queries.targets).tolist()
    assert [row["top"] for row in found] == scores.argmax(1).tolist()


# Limits


def test_huge_text_and_deep_json_get_one_short_line(trained, tmp_path):
    source = numbered(tmp_path / "a.mp4", 2)
    deep = layouts.write(tmp_path / "deep" / "val_1.json", "[" * 100_000)
    for attempt in (
        lambda: predict(trained / "final", source, "box " * 250_000, output=tmp_path / "out"),
        lambda: predict(
            trained / "final", source, "box", "--image_size", 10**6, output=tmp_path / "out"
        ),
        lambda: read_captions(layouts.write(tmp_path / "a.srt", "1" * 10**6)),
        lambda: read_dataset(str(deep.parent), None, None, False),
    ):
        with pytest.raises(UserError, match=r"past the limit|not readable JSON") as refusal:
            attempt()
        assert len(str(refusal.value)) < 400
