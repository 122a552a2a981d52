"""What a user gets who sets no option: honest scores, suitable defaults and no work lost."""

import dataclasses
import json
import os
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

from common.config import parse_options
from common.errors import UserError
from recipes.action_recognition import PRESETS, Options, schedule_for
from recipes.actionmae import data, readers, streams, transforms
from recipes.actionmae.clip import Clip, Stream
from recipes.actionmae.config import ActionMaeConfig
from recipes.actionmae.demo import write_skeleton, write_video
from recipes.actionmae.model import ActionMae
from tests.support import jobs
from tests.support.outputs import assert_identical, read, rows

from .actionmae import layouts

MODULE = "recipes.action_recognition"
TINY = Path(__file__).parent / "actionmae" / "tiny.yaml"


def train(source, *flags, output, steps=1):
    flags = "--config", TINY, "--data", source, "--max_steps", steps, *flags
    return jobs.run(MODULE, *flags, output=output)


def evaluate(model, source, *flags, output):
    jobs.run(MODULE, "--mode", "eval", "--weights", model, "--data", source, *flags, output=output)
    return read(output, "results.json"), [row["clip"] for row in read(output, "predictions.jsonl")]


def find(source, labelled=True):
    return readers.read_collection(str(source), "ntu60_cross_subject", labelled)


def split_up(source, val_size=0.1):
    return data.split_up(find(source), ["rgb"], val_size, set())


def swipes(root, left, right, seed=0):
    """A bright bar crosses the frame."""
    rng = np.random.default_rng(seed)
    for label, count in {"left": left, "right": right}.items():
        for number in range(count):
            frames = rng.integers(0, 60, (3, 16, 16, 3), np.uint8)
            for time, frame in enumerate(frames[:: -1 if label == "left" else 1]):
                frame[:, 5 * time :][:, :5] = 250
            np.save(layouts.place(root / label / f"{number}_rgb.npy"), frames)
    return root


def ntu_skeletons(root):
    """Performer 1 trains across subjects, and cameras 2 and 3 across views."""
    rng = np.random.default_rng(0)
    for name in (f"S001C00{c}P00{p}R001A00{a}" for c in (1, 2, 3) for p in (1, 3) for a in (1, 2)):
        write_skeleton(layouts.place(root / f"{name}.skeleton"), rng.random((3, 1, 25, 3)))
    return root


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return swipes(tmp_path_factory.mktemp("own") / "swipes", 8, 4)


@pytest.fixture(scope="module")
def trained(own, tmp_path_factory):
    return train(
        own, "--val_size", 3, "--log_every", 1, steps=4, output=tmp_path_factory.mktemp("trained")
    )


# Scores


def test_eval_follows_the_exports_protocol_and_never_scores_its_training_clips(tmp_path):
    source = ntu_skeletons(tmp_path / "ntu")
    run = train(source, "--protocol", "ntu60_cross_view", "--val_size", 0, output=tmp_path / "run")
    results, clips = evaluate(run / "best", source, output=tmp_path / "eval")
    assert results["protocol"] == results["model"]["protocol"] == "ntu60_cross_view"
    assert [clip[4:8] for clip in clips] == ["C001"] * 4

    for _ in ("with its list of clips", "as the Hub has it"):
        results, clips = evaluate(
            run / "best", source, "--protocol", "ntu60_cross_subject", output=tmp_path / "eval"
        )
        assert [clip[4:12] for clip in clips] == ["C001P003"] * 2
        assert "left out 4 of 6 test samples, which the model was trained on" in results["warnings"]
        (run / "best/training_samples.npy").unlink(missing_ok=True)


def test_eval_on_the_training_folder_scores_the_held_out_clips(own, trained, tmp_path):
    results, clips = evaluate(trained / "best", own, output=tmp_path)
    assert (results["split"], clips) == ("val", [clip.name for clip in split_up(own, 3)["val"]])


def test_a_new_folder_is_scored_whole_against_the_training_datas_baseline(trained, tmp_path):
    results, _ = evaluate(
        trained / "best", swipes(tmp_path / "new", 1, 4, seed=1), output=tmp_path / "eval"
    )
    assert (results["split"], results["samples"]) == ("all", 5)
    assert (results["baseline_name"], results["baseline"]["top1"]) == ("commonest class", 0.2)


def test_a_model_that_held_nothing_out_is_not_scored_on_its_data(tmp_path):
    source = swipes(tmp_path / "train", 2, 2).parent
    swipes(source / "test", 1, 1, seed=1)
    run = train(source, "--val_size", 0, output=tmp_path / "run")
    with pytest.raises(UserError, match="trained on all 4"):
        evaluate(run / "best", source / "train", output=tmp_path / "eval")

    (run / "best/training_samples.npy").unlink()
    shutil.rmtree(source / "test")
    with pytest.raises(UserError, match="--val_size 0 holds no clip out"):
        evaluate(run / "best", source, output=tmp_path / "eval")


def test_a_warm_start_passes_on_its_source_and_its_training_clips(own, trained, tmp_path):
    run = train(
        swipes(tmp_path / "new", 2, 2, seed=1),
        "--warm_start",
        trained / "best",
        output=tmp_path / "run",
    )
    results, _ = evaluate(run / "best", own, output=tmp_path / "eval")
    assert results["samples"] == 3
    assert (
        results["model"]["rgb encoder"]
        == "best (see its own licence), which started from random weights"
    )
    assert "Rgb encoder: best" in (run / "best/README.md").read_text()


# Splits


@pytest.mark.parametrize(
    "layout", ["videos/{split}/{label}", "{label}/{split}_set", "rgb/clips/{label}/{split}"]
)
def test_split_folders_count_at_any_depth(layout, tmp_path):
    expected = [(label, split) for label in ("left", "right") for split in ("test", "train")]
    for label, split in expected:
        layouts.place(tmp_path / layout.format(label=label, split=split) / "a.mp4").touch()
    assert sorted((clip.label, clip.split) for clip in find(tmp_path).clips) == expected


def test_an_unknown_folder_beside_train_is_refused_except_in_prediction(tmp_path):
    swipes(tmp_path / "train", 1, 1)
    swipes(tmp_path / "holdout", 1, 1, seed=1)
    with pytest.raises(UserError, match="holdout/left/0 is beside the training split"):
        find(tmp_path)
    assert len(find(tmp_path, labelled=False).clips) == 4


def test_split_folders_outrank_a_benchmarks_names(tmp_path):
    ntu_skeletons(tmp_path / "train")
    (tmp_path / "train/S001C001P001R001A001.skeleton").rename(
        layouts.place(tmp_path / "test/S001C001P001R001A001.skeleton")
    )
    found = find(tmp_path)
    assert [clip.split for clip in found.clips] == ["test"] + ["train"] * 11 and not found.protocol


def test_any_shared_stream_makes_two_clips_the_same_but_a_shared_frame_does_not(tmp_path):
    for seed, split in enumerate(("train", "test")):
        swipes(tmp_path / split, 1, 1, seed)
        layouts.frame_folder(
            tmp_path / split / "left/0_depth", [0 * layouts.depths()[0], layouts.depths()[seed]]
        )
    assert [len(clips) for clips in split_up(tmp_path, 0).values()] == [2, 2]

    for split in ("train", "test"):
        np.save(tmp_path / split / "right/0_skeleton.npy", layouts.joints())
    with pytest.raises(
        UserError, match=r"1 of 2 train samples have the same content .* test/right/0"
    ):
        split_up(tmp_path, 0)


def test_copies_are_held_out_together(tmp_path):
    for path in list(swipes(tmp_path, 5, 5).rglob("*.npy")):
        shutil.copy(path, path.with_name(f"copy_of_{path.name}"))
    names = [clip.name.replace("copy_of_", "") for clip in split_up(tmp_path, 4)["val"]]
    assert (len(names), len(set(names))) == (8, 4)


def test_a_benchmark_keeps_its_overlap_and_reports_it(tmp_path, caplog):
    splits = data.split_up(find(layouts.utd_mhad(tmp_path)), ["depth"], 0, set())
    assert [len(clips) for clips in splits.values()] == [2, 2]
    assert "the official split is kept, although 2 of 2 test samples" in caplog.text


def test_links_and_output_folders_add_no_clips(trained, tmp_path):
    swipes(tmp_path, 2, 2)
    shutil.copytree(trained, tmp_path / "runs")
    for link, target in {"latest": ".", "favourites": "left", "right/more": "../left"}.items():
        (tmp_path / link).symlink_to(target)
    assert [clip.name for clip in find(tmp_path).clips] == [
        "left/0",
        "left/1",
        "right/0",
        "right/1",
    ]


# Defaults


def test_own_clips_are_neither_mirrored_nor_cropped_nor_recoloured(own, tmp_path, monkeypatch):
    shown, load = [], data.ClipDataset.__getitem__

    def noting(dataset, index):
        shown.append(load(dataset, index))
        return shown[-1]

    monkeypatch.setattr(data.ClipDataset, "__getitem__", noting)
    train(own, steps=4, output=tmp_path)
    stored = {np.load(path).tobytes() for path in own.rglob("*.npy")}
    assert len(shown) > 8 and all(sample["frames"]["rgb"].tobytes() in stored for sample in shown)
    assert not any("colours" in sample for sample in shown)


@pytest.mark.slow
def test_left_is_told_from_right(tmp_path):
    flags = ("--batch_size", 8, "--lr", 1e-2, "--val_size", 0.4)
    run = train(swipes(tmp_path / "swipes", 25, 25), *flags, steps=60, output=tmp_path / "run")
    assert read(run, "results.json")["metrics"]["top1"] == 1


@pytest.mark.parametrize("preset", ["ntu60", "ntu60_baseline", "ntu120", "nw_ucla", "uwa3d"])
def test_the_papers_presets_state_its_augmentation_and_schedule(preset):
    options = parse_options(Options, PRESETS, ["--config", preset, "--data", "somewhere"])
    schedule = schedule_for(options, 10, 20)
    assert (options.flip, options.jitter) == (0.5, 1)
    assert (schedule.warmup_epochs, schedule.drop_every, schedule.extra_drop) == (5, 30, 80)


def test_the_schedule_fits_the_run(trained):
    assert [row["lr"] * 16 for row in rows(trained, "train")] == pytest.approx([1e-4] * 3 + [1e-5])
    schedule = schedule_for(Options(batch_size=32), 1000, 40)
    assert [schedule(step) for step in (0, 3, 29, 31, 39)] == pytest.approx([0.25, 1, 1, 0.1, 0.1])


def test_a_presets_warm_up_does_not_outlast_a_short_run_on_own_data():
    options = parse_options(
        Options, PRESETS, ["--config", "small", "--data", "mine", "--framing", "whole"]
    )
    assert schedule_for(options, 100, 40)(4) == 1
    assert schedule_for(options, 100, 3000).warmup_epochs == 2


def depth_input(frames, config, path):
    np.save(path, frames)
    return data.one_clip({"depth": path}, config, torch.device("cpu"))["frames"]["depth"][
        0, ..., 0
    ].numpy()


def test_own_depth_has_one_robust_range_for_each_clip(trained, tmp_path):
    config = dataclasses.replace(
        ActionMae.from_pretrained(trained / "best").config, modalities=["depth"], image_size=17
    )
    ramp = np.tile(np.linspace(1000, 1800, 17), (17, 1))
    frames = np.stack([ramp, ramp + 2000, ramp]).astype(np.uint16)
    clean = depth_input(frames, config, tmp_path / "depth.npy")
    assert len(np.unique(clean[0])) == 17 and clean[1].min() > clean[0].max()

    frames[0, 5, 5], frames[2, 9, 9] = 65535, 60000
    assert (depth_input(frames, config, tmp_path / "depth.npy") != clean).sum() == 2


def test_benchmarks_and_released_exports_keep_a_range_for_each_frame(trained, tmp_path):
    run = train(layouts.utd_mhad(tmp_path / "data"), "--val_size", 0, output=tmp_path / "run")
    assert ActionMae.from_pretrained(run / "best").config.depth_range == "frame"
    assert (
        "\nflip: 0.0" in (run / "config.yaml").read_text()
    )  # it has swipes to the left and to the right

    export = shutil.copytree(trained / "best", tmp_path / "export")
    stored = read(export, "config.json")
    del stored["model"]["depth_range"]
    (export / "config.json").write_text(json.dumps(stored))
    assert ActionMae.from_pretrained(export).config.depth_range == "frame"


def test_what_was_skipped_or_replaced_stands_beside_the_score(tmp_path):
    source = ntu_skeletons(tmp_path / "ntu")
    write_skeleton(
        source / "S001C001P001R001A001.skeleton", [np.ones((2, 25, 3)), np.ones((0, 25, 3))]
    )
    (source / "S001C001P001R001A002.skeleton").write_text("damaged")
    (source / "holiday.mp4").touch()
    (source / "missing.txt").write_text("S001C002P001R001A001")
    flags = ("--val_size", 0, "--skip_bad_samples", "--missing_skeletons", source / "missing.txt")
    run = train(source, *flags, output=tmp_path / "run")
    for text in (
        "\n".join(read(run, "results.json")["warnings"]),
        (run / "report.html").read_text(),
    ):
        assert (
            "1 frames with several bodies kept only the first" in text
            and "1 frames without a body" in text
        )
        assert "skipped 1 of 5 samples" in text and "left out 1 clip(s) that are listed" in text
        assert "belong to no clip, such as holiday.mp4" in text and "such as missing.txt" in text


# Stops and resumes


@pytest.mark.parametrize("mode", ["predict", "eval"])
def test_a_stopped_pass_goes_on_where_it_was(mode, tmp_path, monkeypatch):
    source = swipes(tmp_path / "new", 3, 3)
    for number, path in enumerate(sorted(source.rglob("*.npy"))):
        if mode == "eval" or number % 2:
            np.save(str(path).replace("rgb", "skeleton"), layouts.joints() + number)
    config = ActionMaeConfig(
        ("left", "right"), ("rgb", "skeleton"), size="micro", width=16, heads=2, image_size=16
    )
    ActionMae(config).save_pretrained(tmp_path / "model")
    flags = ("--mode", mode, "--weights", tmp_path / "model", "--data", source, "--input", source)
    flags += ("--eval_batch_size", 2)
    expected = read(jobs.run(MODULE, *flags, output=tmp_path / "whole"), "predictions.jsonl")

    encoded, encode = [], ActionMae.encode

    def stopping(model, inputs, *padding, **named):
        if not encoded:
            os.kill(os.getpid(), signal.SIGTERM)
        encoded.extend(inputs["rgb"])
        return encode(model, inputs, *padding, **named)

    monkeypatch.setattr(ActionMae, "encode", stopping)
    with pytest.raises(SystemExit):
        jobs.run(MODULE, *flags, output=tmp_path / "parts")
    assert len(encoded) == 2
    assert (
        read(jobs.run(MODULE, *flags, output=tmp_path / "parts"), "predictions.jsonl") == expected
    )
    assert len(encoded) == len(expected) == 6


@pytest.mark.parametrize(
    "start",
    [
        "--warm_start",
        *(pytest.param(s, marks=pytest.mark.slow) for s in ("--weights", "--backbone", "released")),
    ],
)
def test_a_resume_needs_no_first_weights_and_decodes_nothing_again(start, tmp_path, monkeypatch):
    source = swipes(tmp_path / "data", 3, 3)
    for number, path in enumerate(sorted(source.rglob("*.npy"))):
        np.save(str(path).replace("rgb", "skeleton"), layouts.joints() + number)

    def save_donor(name, *modalities):
        sizes = {"size": "micro", "width": 16, "heads": 2, "layers": 1, "skeleton_layers": 1}
        model = ActionMae(ActionMaeConfig(("left", "right"), modalities, **sizes))
        model.save_pretrained(tmp_path / "first" / name)
        return model

    donor = save_donor("both", "rgb", "skeleton")
    save_donor("skeleton", "skeleton")
    torch.save(donor.encoders["rgb"].frames.state_dict(), tmp_path / "first/resnet.pth")
    backbone = ("--backbone", tmp_path / "first/resnet.pth")
    flags = {"--weights": ("--weights", tmp_path / "first/both"), "--backbone": backbone}.get(
        start, ("--warm_start", tmp_path / "first/skeleton", *backbone)
    )
    flags += ("--pretrained_lr_factor", 0.5, "--warmup_epochs", 0, "--lr_drop", 9, "--log_every", 1)
    whole = train(source, *flags, steps=2, output=tmp_path / "whole")
    run = train(source, *flags, output=tmp_path / "run")

    shutil.rmtree(tmp_path / "first")
    if start == "released":  # whose checkpoints do not say which encoders were started
        monkeypatch.setattr(
            "common.provenance.Provenance.read", lambda source: type(donor.provenance)()
        )
    monkeypatch.delattr(data.Decoder, "inspect")
    monkeypatch.setattr(streams, "content_of", None)
    assert_identical(train(source, *flags, steps=2, output=run), whole, extra_evaluations=[1])


def test_changed_validation_clips_end_a_run(own, trained, tmp_path):
    source, run = (
        shutil.copytree(own, tmp_path / "swipes"),
        shutil.copytree(trained, tmp_path / "run"),
    )
    path = split_up(source, 3)["val"][0].streams["rgb"].path
    before = path.stat()
    np.save(path, 255 - np.load(path))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="holds another run"):
        train(source, steps=5, output=run)


# Limits and text


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("modality", "name"), [("rgb", "clip.avi"), ("depth", "clip.npy")])
def test_memory_is_flat_in_a_clips_length(modality, name, cached, tmp_path):
    config = ActionMaeConfig(
        ("a", "b"), (modality,), framing="whole", depth_range="clip", image_size=64
    )
    decoder, path = data.Decoder(config, tmp_path / "cache", cached), tmp_path / name

    def peak(length):
        frames = layouts.pictures(length).repeat(2, 1).repeat(2, 2)
        write_video(path, frames) if modality == "rgb" else np.save(
            path, frames[..., 0].astype(np.float32)
        )
        tracemalloc.start()
        clips = decoder.checked(
            [Clip("a", "a", {modality: Stream(path)})], [modality], False, labelled=False
        )
        sample = data.ClipDataset(clips, decoder)[0]
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

        indices = transforms.even_frames(length, 16)
        direct = streams.read_canvases(
            clips[0].streams[modality], modality, transforms.geometry(config, modality)
        )
        assert np.array_equal(sample["frames"][modality], direct[indices])
        return most

    assert peak(130) + 500_000 > peak(400)  # the further frames are over 1 MB


def _huge_frame(path):
    Image.new("1", (7000, 7000)).save(layouts.place(path / "1.png"))


def _huge_mat(path):
    savemat(path, {"depth": np.zeros((1000, 1000, 65), np.uint8)}, do_compression=True)


def _sparse(path):
    path.touch()
    os.truncate(path, 10**10)


@pytest.mark.parametrize(
    ("modality", "name", "write"),
    [
        ("depth", "frames", _huge_frame),
        ("depth", "a.mat", _huge_mat),
        ("skeleton", "a.skeleton", _sparse),
        ("skeleton", "a.skeleton", lambda path: path.write_text("999999999\n")),
        (
            "skeleton",
            "a.skeleton",
            lambda path: path.write_text("9001\n1\nx\n999\n" + "1 1 1\n" * 999 + "0\n" * 9000),
        ),
        ("skeleton", "a.npy", lambda path: np.save(path, np.zeros((1, 5000, 3)))),
    ],
)
def test_input_past_a_limit_is_refused(modality, name, write, tmp_path):
    write(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}.*past the limit of"):
        data.one_clip(
            {modality: tmp_path / name},
            ActionMaeConfig(("a", "b"), (modality,)),
            torch.device("cpu"),
        )


def test_deep_folders_and_huge_sizes_are_refused(tmp_path):
    (tmp_path / ("a/" * 70)).mkdir(parents=True)
    with pytest.raises(UserError, match="past the limit of 64 levels"):
        find(tmp_path)
    with pytest.raises(UserError, match="num_frames must be at most 1024"):
        ActionMaeConfig(("a", "b"), num_frames=10**9)


def test_odd_names_stay_text_and_pictures_stay_small(tmp_path):
    names = [
        "<img src=x>/" + "😀" * 60,
        "<img src=x>/\x1b[31m",
        os.fsdecode(b"caf\xe9/caf\xe9"),
        os.fsdecode(b"caf\xe9/b"),
    ]
    for seed, name in enumerate(names):
        write_video(tmp_path / "a.avi", layouts.pictures(seed=seed))
        (tmp_path / "a.avi").rename(layouts.place(tmp_path / "data" / f"{name}.avi"))
    run = train(tmp_path / "data", "--cache_frames", output=tmp_path / "run")
    card = (run / "best/README.md").read_text()
    assert "&lt;img src=x&gt;" in card and "<img" not in card

    flags = ("--mode", "predict", "--weights", run / "best", "--input", tmp_path / "data")
    found = read(jobs.run(MODULE, *flags, output=tmp_path / "out"), "predictions.jsonl")
    assert sorted(row["clip"] for row in found) == sorted(names)
    for row in found:
        size = (tmp_path / "data" / f"{row['clip']}.avi").stat().st_size
        assert (tmp_path / "out" / row["picture"]).stat().st_size <= max(size, 4096)
    assert not (
        jobs.run(MODULE, *flags, "--save_pictures", "false", output=tmp_path / "bare") / "pictures"
    ).exists()
