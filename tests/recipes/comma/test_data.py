import json
import pickle
import random
from pathlib import Path

import pytest
import torch

from common.errors import UserError
from common.video import read_frames
from recipes.comma import clips, data
from recipes.comma.model import NarrationConfig
from recipes.comma.pointing import Segments
from recipes.comma.readers import read_dataset
from recipes.comma.retrieval import Queries, Windows
from recipes.comma.text import Dictionary
from tests.support.videos import level, numbered

from . import layouts

CONFIG = NarrationConfig(num_frames=4, fps=2, image_size=24, max_words=3)


def read(source, skip_bad=False):
    return read_dataset(str(source), None, None, skip_bad)


def training_set(root, epoch_of="captions", limit=0.5):
    library = data.library_of(read(root)["train"].videos, epoch_of == "captions", 2, limit)
    sampling = data.Sampling(epoch_of, 2, 5.0, "native", random_crop=True, flip=True)
    return data.NarratedClips(library, sampling, CONFIG, Dictionary(["peel", "stir", "serve"]))


def test_howto_is_visited_by_caption_or_by_video_without_holding_captions(tmp_path):
    root = layouts.howto(tmp_path)
    by_caption, by_video = training_set(root), training_set(root, "videos")
    assert (len(by_caption), len(by_video)) == (12, 4)
    assert by_caption.names[5] == "001 (caption 3)" and not any(
        video.listed for video in by_caption.library
    )
    sample = by_caption[5]
    assert sample["tokens"].tolist() == [[2, 0, 0], [3, 0, 0]] and sample["video"].shape == (
        4,
        24,
        24,
        3,
    )
    random.seed(0)
    assert {by_video[0]["tokens"][0, 0].item() for _ in range(20)} == {1, 2}
    assert by_caption.starts(Path(), by_caption.library[0].captions()[1]) == range(
        4
    )  # 0.75 to 5.75 s, less a window


def test_a_list_of_clips_and_packed_frames(tmp_path):
    root = layouts.howto(tmp_path, 2)
    layouts.write(
        root / "training_clips.pkl", pickle.dumps([(5.0, 30.0, "001"), (0.5, 2.0, "001")])
    )
    packed = layouts.packed(root / "videos" / "001.bcf", range(10, 20))
    samples = training_set(root)
    assert [samples[index]["tokens"][0, 0] for index in range(len(samples))] == [2, 1]
    assert samples.library[0].path == str(packed)
    assert [level(frame) for frame in clips.read(packed, 4, 2, 4, 24, "native").frames] == [
        18,
        19,
        0,
        0,
    ]
    packed.write_bytes(packed.read_bytes()[:200])
    with pytest.raises(UserError, match="cut short"):
        clips.read(packed, 0, 2, 4, 24, "native")


def test_bad_videos_are_replaced_by_the_samples_seed_and_stop_the_run_past_a_share(tmp_path):
    root = layouts.howto(tmp_path)
    (root / "videos" / "000.mp4").write_bytes(b"not a video")
    (root / "videos" / "001.mp4").unlink()
    samples, drawn = training_set(root), []
    for _ in range(2):
        random.seed(3)
        drawn.append(data.collate([samples[index] for index in (0, 3, 6)]))
    torch.testing.assert_close(drawn[0]["inputs"], drawn[1]["inputs"], rtol=0, atol=0)
    assert [Path(problem.partition(":")[0]).name for problem in drawn[0]["problems"]] == [
        "000.mp4",
        "001.mp4",
    ]
    with pytest.raises(
        UserError,
        match=r"000.mp4: not a readable video.*2 of 4 videos tried.*--max_bad_share is 0.2",
    ):
        training_set(root, limit=0.2)
    tally = data.Replacements(0.5)
    with pytest.raises(UserError, match="134 of 201 training samples cannot be read"):
        for _ in range(100):
            tally.add(drawn[:1], 3, list)


def test_crops_and_the_end_of_a_video(tmp_path):
    path = numbered(tmp_path / "a.mp4", 10, qp="0")

    def red_pixels(crop, size, place=(0, 0)):
        return int((clips.read(path, 0, 10, 1, size, crop, place).frames[0, ..., 0] > 140).sum())

    assert [
        red_pixels("native", 16),
        red_pixels("native", 16, (1, 0)),
        red_pixels("square", 16),
    ] == [64, 0, 16]
    assert red_pixels("native", 64) == pytest.approx(256, abs=2) and red_pixels(
        "squash", 96
    ) == pytest.approx(384, abs=4)
    levels = [level(frame) for frame in read_frames(path)]
    assert [level(frame) for frame in clips.read(path, 0.8, 10, 4, 32, "square").frames] == [
        *levels[8:],
        0,
        0,
    ]
    assert [level(frame) for frame in clips.read(path, 500, 10, 4, 32, "square").frames] == levels[
        6:
    ]


def test_the_pointing_protocols_feed_the_right_frames(tmp_path, caplog):
    splits = read(layouts.youcook(tmp_path))
    assert "has no segment at 8 s" in caplog.text and splits["train"].videos[0].path.endswith(
        "a.webm"
    )
    first, second = segments = splits["val"].segments
    assert (first.times, second.times, second.rival, second.path.name) == (
        [0],
        [2, 4, 6],
        "step 0",
        "b.mp4",
    )
    levels = [level(frame) for frame in read_frames(second.path)]
    released, complete = (Segments(segments, CONFIG, flag)[1] for flag in (True, False))
    assert [level(frame) for frame in released["windows"].flatten(0, 1)] == levels[2:6]
    assert [level(frame) for frame in complete["windows"].flatten(0, 1)] == [*levels[2:7], 0, 0, 0]
    assert (released["positions"], complete["positions"], complete["size"]) == (
        [0, 2, 3],
        [0, 2, 4],
        (640, 32),
    )
    assert Segments(segments, CONFIG, True)[0]["positions"] == [0]


def test_a_pickle_that_names_code_is_refused(tmp_path):
    root = layouts.youcook(tmp_path)
    layouts.write(root / "final_dataset_annotations.pkl", pickle.dumps({"b": Path("x")}))
    with pytest.raises(UserError, match=r"final_dataset_annotations.pkl: holds a pickled pathlib"):
        read(root)


def test_retrieval_lists(tmp_path):
    root = layouts.youcook(tmp_path / "youcook")
    layouts.write(
        root / "validation_youcook.csv",
        "end,start,task,text,video_id\n9,1,101,fry,b\n9,1,101,toss,b\n",
    )
    queries = Queries(read(root)["val"].videos, None)
    assert (queries.sentences, queries.targets) == (["fry", "toss"], [0, 0])
    levels = [level(frame) for frame in read_frames(queries.stretches[0].path)]
    windows = Windows(queries.stretches, CONFIG, 3)[0]["windows"]  # at 1, 3.8 and 6.6 s
    assert [level(window[0]) for window in windows] == [levels[1], levels[4], levels[6]]

    listing = layouts.write(
        tmp_path / "msr" / "msrvtt_test.csv", "key,vid_key,video_id,sentence\nr0,m7,video7,a man\n"
    )
    numbered(listing.parent / "all" / "video7.mp4", 50)
    for source in (listing, listing.parent):
        queries = Queries(read(source)["test"].videos, None)
        assert (
            queries.sentences == ["a man"]
            and len(Windows(queries.stretches, CONFIG, 5)[0]["windows"]) == 5
        )


def test_activitynet(tmp_path):
    record = {
        "v_a": {"duration": 3, "timestamps": [[0, 1], [2.5, 1]], "sentences": ["One.", " Two."]}
    }
    for name in ("train", "val_1", "val_2"):
        layouts.write(tmp_path / f"{name}.json", json.dumps(record))
    path = numbered(tmp_path / "videos" / "a.mkv", 3)
    splits = read(tmp_path)
    (video,) = splits["test"].videos
    assert list(splits) == ["train", "val", "test"] and video.path == str(path)
    assert video.captions() == [(0, 1, "One."), (1, 2.5, "Two.")]
    layouts.write(tmp_path / "val_1.json", '{"v_a": {"timestamps": [], "sentences": ["One."]}}')
    with pytest.raises(UserError, match=r"val_1.json, video v_a: expected as many"):
        read(tmp_path)


def test_a_folder_of_videos_with_captions(tmp_path):
    root = layouts.own_folder(tmp_path)
    splits = read(root)
    assert [(video.name, video.clips) for video in splits["train"].videos] == [
        ("Café 1.MP4", 2),
        ("more/v1.2.mkv", 2),
    ]
    assert (
        splits["train"].videos[1].captions()[0].text == "stir <script>"
        and len(splits["val"].videos) == 1
    )
    samples = training_set(root)
    found = [samples[index] for index in range(4)]
    assert all(
        not sample["problem"] and sample["video"][0].any() and sample["mask"][:, 0].all()
        for sample in found
    )
    numbered(root / "silent.mp4", 2)
    with pytest.raises(
        UserError, match=r"silent.mp4: there is no .srt, .vtt, .csv file.*--skip_bad_samples"
    ):
        read(root)
    assert len(read(root, skip_bad=True)["train"].videos) == 2


def test_a_table_with_boxes(tmp_path):
    numbered(tmp_path / "a.mp4", 40)
    header = "Video;Start;End;Text;time;x1;y1;x2;y2\n"
    rows = "a.mp4;1;3;NA;1,5;0;0;8;8\na.mp4;1;3;NA;2,5;1;1;9;9\na.mp4;;;all of it\n"
    (split,) = read(layouts.write(tmp_path / "t.csv", header + rows)).values()
    assert [caption.text for caption in split.videos[0].captions()] == ["all of it", "NA"]
    assert Segments(split.segments, CONFIG, False)[0]["positions"] == [1, 3]
    for row, message in {
        "a.mp4;1;3;": "line 2: no sentence",
        "a.mp4;1;3;x;9;0;0;8;8": "line 2: a box needs",
    }.items():
        with pytest.raises(UserError, match=message):
            read(layouts.write(tmp_path / "t.csv", header + row))
