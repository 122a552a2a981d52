"""The image-text model, the index, moments and transcripts, on tiny random models."""

import json
import shutil
import string
from fractions import Fraction
from unittest import mock

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from common.errors import UserError
from common.video import read_frames, write_video
from recipes.comma import clips, moments
from recipes.comma.captions import read_captions
from recipes.comma.index import Index
from recipes.comma.methods import image_text
from recipes.comma.methods.image_text import ImageTextConfig, ImageTextModel
from recipes.comma.methods.towers import Towers
from recipes.comma.model import NarrationModel
from tests.support.outputs import assert_identical, read, rows, weights
from tests.support.videos import numbered

from .comma import layouts
from .test_narration_grounding import run
from .test_narration_grounding_defaults import SHORT, SIZES, narrated, zero_the_middle

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LAYERS |= {"num_hidden_layers": 2}
COLOURS = {"r": (200, 0, 0), "g": (0, 200, 0), "b": (0, 0, 200)}


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(image_text, "DEFAULT", "tiny")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A SigLIP and a CLIP, laid out as on the Hub."""
    root = tmp_path_factory.mktemp("models")
    tiny = Towers("tiny")
    squashing = transformers.SiglipImageProcessor(size={"height": 32, "width": 32}, resample=2)
    for part in (tiny.network, tiny.tokenizer, squashing):
        part.save_pretrained(root / "siglip")

    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    tokens = [*letters, "<|startoftext|>", "<|endoftext|>"]
    marks = {"bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    config = transformers.CLIPConfig(
        text_config=LAYERS | marks | {"vocab_size": len(tokens)},
        vision_config=LAYERS | {"image_size": 32, "patch_size": 8},
        projection_dim=8,
    )
    tokenizer = transformers.CLIPTokenizer({token: n for n, token in enumerate(tokens)}, [])
    cropping = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    torch.manual_seed(0)
    for part in (transformers.CLIPModel(config), tokenizer, cropping):
        part.save_pretrained(root / "clip")
    return root


def coloured(path, seconds):
    """A video with a plain colour in each second, such as `rrgb`."""
    frames = [Image.new("RGB", (48, 32), COLOURS[letter]) for letter in seconds]
    write_video(path, frames, 1, qp="0", preset="ultrafast", threads="1")
    return path


def search(source, *flags, output, phrase="a red thing"):
    run("--mode", "predict", "--input", source, "--phrase", phrase, *flags, output=output)
    return read(output, "predictions.jsonl")


@pytest.fixture
def encoded():
    """The number of frames in each pass of the image encoder."""
    counts, see = [], Towers._see

    def counting(self, frames, **settings):
        counts.append(len(frames))
        return see(self, frames, **settings)

    with mock.patch.object(Towers, "_see", counting):
        yield counts


@pytest.mark.parametrize("kind", ["siglip", "clip"])
@torch.no_grad()
def test_scores_are_those_of_transformers(kind, folders, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8)
    video = tmp_path / "a.mp4"
    write_video(video, [Image.fromarray(pixels).resize((80, 80), 0)], 1)
    sentences = ["A Red thing", "dog"]

    name = folders / kind
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(
        next(read_frames(video)), return_tensors="pt"
    )
    padding = {"padding": "max_length", "max_length": 64} if kind == "siglip" else {"padding": True}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(list(map(str.lower, sentences)), **padding, return_tensors="pt").input_ids
    expected = transformers.AutoModel.from_pretrained(name)(tokens, **inputs).logits_per_image

    model = ImageTextModel(ImageTextConfig(str(name)))
    frames = clips.window(video, 0, model.config, "squash").frames[None]
    read_sentences = model.read(sentences)
    for grid in (model.embed(frames), model.watch(frames)):
        scores = model.score(grid, *read_sentences) - (model.bias if kind == "clip" else 0)
        torch.testing.assert_close(scores, expected, atol=5e-3, rtol=0)

    maps = model.locate(model.watch(frames), *read_sentences)
    assert maps.shape == (2, 1, 1, 4, 4)
    torch.testing.assert_close(maps.sum((1, 2, 3, 4)), torch.ones(2))


def test_a_heat_map_peaks_at_the_patches_that_match():
    model = ImageTextModel(ImageTextConfig("tiny"))
    sentence = torch.eye(16)[:1]
    grid = torch.zeros(1, 1, 6, 6, 32)
    grid[0, 0, 0:3, 2:5, 0] = 1
    maps = model.locate(grid, sentence, sentence > 0)
    assert divmod(int(maps.argmax()), 6) == (1, 3)


def test_one_video_gets_points_with_scores_and_no_weights_are_needed(tmp_path):
    video = coloured(tmp_path / "in" / "a.mp4", "rrgb")
    phrase = "red " * 600
    points = search(video, phrase=phrase, output=tmp_path / "one")
    clips_found = search(video.parent, phrase=phrase, output=tmp_path / "many")

    by_time = {row["start"]: row["score"] for row in clips_found}
    assert {row["time"]: row["score"] for row in points} == pytest.approx(by_time, rel=1e-4)
    assert len(points[0]["dropped_words"]) == 600 - 63 // 3  # a token for each letter
    results = read(tmp_path / "one", "results.json")
    assert results["model"]["image-text model"].startswith("tiny")
    assert "1 of 1 phrase(s) are cut, or have unknown words" in results["warnings"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config hub", "needs --weights"),
        ("--config retrieval", "needs --weights"),
        ("--model mil_nce", "needs --weights: `model: mil_nce`"),
        ("--image_text_model BERT", "is a `bert` model; this needs an aligned image-text model"),
        ("--weights BERT", "is a `bert` model; this needs an aligned image-text model"),
        ("--image_text_model ./nowhere/at/all", "not an aligned image-text model"),
        ("--model image_text --width 8", "--width would have no effect"),
        ("--model image_text --num_frames 8", "has num_frames 1"),
        ("--whisper other", "--whisper would have no effect"),
    ],
)
def test_the_default_model_never_replaces_another(flags, message, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    flags = [tmp_path / "bert" if word == "BERT" else word for word in flags.split()]
    with pytest.raises(UserError, match=message):
        search(tmp_path, *flags, output=tmp_path / "out")


def test_the_index_encodes_only_what_is_new(folders, encoded, tmp_path):
    library, output = tmp_path / "library", tmp_path / "out"
    coloured(library / "a.mp4", "rrg")
    coloured(library / "b.mp4", "bb")

    def frames_encoded(*flags):
        encoded.clear()
        found = search(library, *flags, output=output)
        return sum(encoded), found

    count, first = frames_encoded()
    assert count == 5
    with mock.patch.object(av, "open", side_effect=AssertionError("a video was opened")):
        assert frames_encoded() == (0, first)

    # The format that the docs give
    (folder,) = (output / "index").iterdir()
    entry = folder / read(folder, "index.json")["videos"][str((library / "a.mp4").resolve())]
    with np.load(entry) as stored:
        assert stored["start"].tolist() == [0, 1, 2]
        assert np.linalg.norm(stored["vectors"], axis=1) == pytest.approx([1] * 3)

    # A changed video, a renamed one, and a damaged entry
    coloured(library / "b.mp4", "gg").rename(library / "c.mp4")
    assert frames_encoded()[0] == 2
    (library / "a.mp4").rename(library / "d.mp4")
    count, renamed = frames_encoded()
    assert count == 0 and {row["video"] for row in renamed} == {"c.mp4", "d.mp4"}
    entry.write_bytes(entry.read_bytes()[:100])
    assert frames_encoded() == (3, renamed)

    # Other settings, other preprocessing, and other weights under the same name
    assert frames_encoded("--fps", 2)[0] == 10
    model = shutil.copytree(folders / "siglip", tmp_path / "model")
    assert frames_encoded("--weights", model)[0] == 5
    network = transformers.AutoModel.from_pretrained(folders / "siglip")
    network.vision_model.post_layernorm.bias.data += 1
    network.save_pretrained(model)
    assert frames_encoded("--weights", model)[0] == 5


def test_a_stop_or_a_damaged_stretch_costs_the_index_only_itself(encoded, tmp_path):
    library, output = tmp_path / "library", tmp_path / "out"
    zero_the_middle(library / "damaged.mp4")
    stopping = mock.patch.object(Index, "finish", side_effect=KeyboardInterrupt)
    with stopping, pytest.raises(KeyboardInterrupt):
        search(library, output=output)
    with pytest.raises(UserError, match="--skip_bad_samples"):
        search(library, phrase="another", output=output)

    found = search(library, "--skip_bad_samples", output=output)
    assert 28 <= len(found) == sum(encoded) < 40


def test_a_trained_model_gives_the_same_clips_from_an_index(tmp_path):
    videos = narrated(tmp_path / "videos", range(4))
    model = run("--data", videos, *SHORT, output=tmp_path / "run") / "final"
    flags = "--weights", model, "--top", 3
    plain = search(videos, *flags, phrase="box left", output=tmp_path / "plain")
    flags = *flags, "--feature_cache", tmp_path / "index"
    search(videos, *flags, phrase="box right", output=tmp_path / "first")
    with mock.patch.object(NarrationModel, "watch", side_effect=AssertionError("it was encoded")):
        indexed = search(videos, *flags, phrase="box left", output=tmp_path / "second")
    assert indexed == [row | {"score": pytest.approx(row["score"], rel=1e-5)} for row in plain]


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        ([-9, 1, 2, 1, -9], [(1, 3, 2)]),
        ([2, -9, 1, -9, -9, 1], [(0, 2, 0), (5, 5, 5)]),  # one miss is bridged, and two are not
        ([1, 1, 8, 7, 1, 1], [(2, 3, 2)]),  # weak hits around a strong one
        ([9, -9, -9, 1], [(0, 0, 0), (3, 3, 3)]),
        ([-1, -2], []),
    ],
)
def test_neighbouring_hits_merge(logits, expected):
    logits = np.array(logits, float)
    found = moments.find(np.arange(len(logits)), logits, logits > 0)
    assert [(moment.first, moment.last, moment.best) for moment in found] == expected


def test_moments_have_a_start_and_an_end_or_say_that_nothing_matches(tmp_path):
    library, output = tmp_path / "library", tmp_path / "out"
    scores = {
        row["start"]: row["score"]
        for row in search(coloured(library / "a.mp4", "rg").parent, output=output)
    }
    hit, miss = "rg" if scores[0] > scores[1] else "gr"
    best = max(scores.values())
    coloured(library / "a.mp4", miss + hit * 3 + miss * 2 + hit)

    def found(*flags):
        search(library, *flags, output=output)
        (row,) = map(json.loads, (output / "moments.jsonl").read_text().splitlines())
        assert row["best_score"] == pytest.approx(best, rel=1e-4)
        return sorted((moment["start"], moment["end"]) for moment in row["moments"])

    between = sum(scores.values()) / 2
    assert found("--min_score", between) == [(1, 4), (6, 7)]
    assert "1 to 4 s" in (output / "report.html").read_text()
    assert len(found("--min_score", between, "--per_video", 1)) == 1
    assert found("--min_score", (1 + best) / 2) == []
    assert "Nothing matches: a red thing" in (output / "report.html").read_text()


def test_quick_starts_at_the_untrained_scores_and_learns_from_cached_features(
    folders, encoded, tmp_path
):
    # A random encoder gives short sentences, which are mostly padding, nearly one embedding.
    words = {letter: letter * 60 for letter in COLOURS}
    for name, order in {"train/a": "rgb", "val/b": "gbr"}.items():
        video = coloured(tmp_path / "data" / f"{name}.mp4", order)
        lines = [f"{n},{n + 1},{words[letter]}\n" for n, letter in enumerate(order)]
        layouts.write(video.with_suffix(".csv"), "start,end,text\n" + "".join(lines))
    model = shutil.copytree(folders / "siglip", tmp_path / "model")
    data = "--data", tmp_path / "data", "--image_text_model", model
    flags = "--config", "quick", *data, "--lr", 0.1, "--batch_size", 3, "--log_with", "none"
    flags = *flags, "--warmup_steps", 1, "--decay_steps", 40, "--eval_every", 20

    whole = run(*flags, "--max_steps", 40, output=tmp_path / "whole")
    assert sum(encoded) == 3  # one for each colour
    untrained = read(run("--mode", "eval", *data, output=tmp_path / "eval"), "results.json")
    first, *_, last = rows(whole, "eval")
    assert first["step"] == 0 and untrained["metrics"].items() <= first.items()
    assert first["recall_at_1"] < last["recall_at_1"] == 1
    assert weights(whole).keys() == {"head.weight", "head.centre"}

    # The level of the scores has not drifted: their mean over the training frames is as it was.
    adapted = ImageTextModel.from_pretrained(whole / "final")
    frames = clips.read(tmp_path / "data/train/a.mp4", 0, 1, 3, 32, "squash").frames[:, None]
    before, after = (
        one.score(one.embed(frames), *one.read([words["r"]])).detach()
        for one in (ImageTextModel(ImageTextConfig(str(model))), adapted)
    )
    assert (after - before).abs().max() > 1 and abs((after - before).mean()) < 0.02

    run(*flags, "--max_steps", 20, output=tmp_path / "resumed")
    assert_identical(run(*flags, "--max_steps", 40, output=tmp_path / "resumed"), whole)

    # The export names the model under it, which may move but not change.
    videos, export = tmp_path / "data" / "val", ("--weights", whole / "best")
    moved = "--image_text_model", model.rename(tmp_path / "moved")
    found = search(videos, *export, *moved, phrase=words["b"], output=tmp_path / "out")
    assert found[0]["start"] == 1
    with pytest.raises(UserError, match="has other weights than this model was adapted on"):
        search(videos, *export, "--image_text_model", folders / "clip", output=tmp_path / "out")


def test_consecutive_windows_are_decoded_in_one_pass(tmp_path):
    video = numbered(tmp_path / "a.mp4", 47)
    config, decoder = ImageTextConfig(fps=3, image_size=16), clips.Decoder()
    starts = [number / 3 for number in range(15)]
    expected = [clips.window(video, start, config, "squash").frames for start in starts]
    with mock.patch.object(av, "open", wraps=av.open) as opened:
        for start, frames in zip(starts[:-1], expected, strict=False):
            assert clips.window(video, start, config, "squash", decoder=decoder).frames.equal(
                frames
            )
    assert opened.call_count == 1
    assert clips.window(video, starts[-1], config, "squash", decoder=decoder).frames.equal(
        expected[-1]
    )


def test_a_transformers_backbone_checks_trains_and_reloads(tmp_path):
    config = transformers.Dinov2Config(**LAYERS, image_size=16, patch_size=8)
    original = transformers.Dinov2Model(config)
    for part in (original, transformers.BitImageProcessor()):
        part.save_pretrained(tmp_path / "dino")
    flags = "--data", narrated(tmp_path / "videos", range(4)), *SIZES, "--num_frames", 1
    flags = *flags, "--video_encoder", tmp_path / "dino", "--text_encoder", "tiny"

    run(*flags, "--mode", "check", output=tmp_path / "check")  # only S3D needs an even count
    trained = run(*flags, "--freeze_text", "false", "--max_steps", 1, output=tmp_path / "run")
    model = NarrationModel.from_pretrained(trained / "final")
    assert model.video_encoder.network.layernorm.weight.equal(original.layernorm.weight)
    assert model.video_encoder.network.embeddings.cls_token.equal(original.embeddings.cls_token)
    assert model.watch(torch.zeros(1, 1, 16, 16, 3)).shape == (1, 1, 2, 2, 16)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    marks = ["<|endoftext|>", "<|startoftranscript|>", "<|nospeech|>", "<|notimestamps|>"]
    vocabulary = {token: n for n, token in enumerate([*string.ascii_lowercase, *marks])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], additional_special_tokens=marks)
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=2)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)

    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": sizes[name] for part in ("encoder", "decoder") for name in sizes},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 26),
        decoder_start_token_id=27,
        begin_suppress_tokens=None,
        vocab_size=len(vocabulary) + 101,  # and the timestamps
        d_model=8,
        num_mel_bins=8,
        max_source_positions=100,
        max_target_positions=12,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=27, eos_token_id=26, pad_token_id=26, no_timestamps_token_id=29
    )
    model.generation_config.max_length = 12
    model.save_pretrained(folder)
    return folder


def with_sound(path, loudness):
    """Three seconds of video, whose tone starts after the first."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        picture = container.add_stream("libx264", 1, {"bf": "0"}, width=16, height=16)
        track = container.add_stream("pcm_s16le", 8000, layout="mono")
        for _ in range(3):
            container.mux(picture.encode(av.VideoFrame.from_image(Image.new("RGB", (16, 16)))))
        container.mux(picture.encode())

        tone = (loudness * np.sin(np.arange(16_000) / 3)).astype(np.int16)
        sound = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
        sound.sample_rate = sound.pts = 8000
        sound.time_base = Fraction(1, 8000)
        container.mux(track.encode(sound))
    return path


def test_videos_without_captions_are_transcribed_once(whisper, tmp_path):
    videos, output = narrated(tmp_path / "videos", range(1)), tmp_path / "out"
    with_sound(videos / "talk.mov", 9000)
    with_sound(videos / "silent.mov", 0)
    coloured(videos / "mute.mp4", "r")
    check = "--mode", "check", "--config", "quick", "--data", videos

    def problems(*flags):
        with pytest.raises(UserError, match="problem"):
            run(*check, *flags, output=output)
        return (output / "problems.txt").read_text()

    assert problems().count("--transcribe makes captions") == 3

    # The random model runs, and what it says is replaced.
    kind = transformers.WhisperForConditionalGeneration
    generate, calls = kind.generate, []

    def saying_hi(self, **inputs):
        calls.append(generate(self, **inputs)["segments"])
        return {"segments": [[{"start": 0.5, "end": 9.0, "tokens": [7, 8]}]]}

    with mock.patch.object(kind, "generate", saying_hi):
        for _ in range(2):
            mute, silent = problems("--transcribe", "--whisper", whisper).splitlines()
    assert len(calls) == 1
    assert "no sound to transcribe (there is no audio track)" in mute
    assert "no sound to transcribe (its track is silent)" in silent
    (transcript,) = (output / "transcripts").iterdir()
    assert read_captions(transcript) == [(1.5, 3.0, "hi")]

    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    assert "needs a Whisper model" in problems("--transcribe", "--whisper", tmp_path / "bert")
