"""Reading each kind of sensor, under the user's own names."""

import json

import av
import numpy as np
import pytest
import torch
from scipy.io import savemat

from common.errors import UserError
from recipes.actionmae import data, fitting, readers, resampling, spans, streams, transforms
from recipes.actionmae.clip import Clip, Span, Stream
from recipes.actionmae.config import ActionMaeConfig
from recipes.actionmae.demo import write_skeleton, write_video
from recipes.actionmae.sensors import Sensor, subsets_of

from . import layouts

TIMES = np.arange(20) / 50
READINGS = np.stack([np.sin(9 * TIMES), TIMES**2 - TIMES / 3], 1)
WRIST = Sensor("series", channels=("ax", "ay"))


def decoder_of(rates=(), **sensors):
    settings = {"framing": "whole", "image_size": 32, "normalise_keypoints": True}
    config = ActionMaeConfig(("a", "b"), tuple(sensors), sensors=sensors, **settings)
    return data.Decoder(config, rates=dict(rates))


def read(path, sensor=None):
    """Return a file's sensor as its content tells it, its checked stream and its values."""
    clip = Clip("a", "a", {"own": Stream(path)})
    sensor = sensor or fitting.sensors_of([clip], ["own"], {}, {"normalise_keypoints": True})["own"]
    config = ActionMaeConfig(("a", "b"), ("own",), sensors={"own": sensor})
    decoder = data.Decoder(config)
    stream = decoder.examined(clip).streams["own"]
    return sensor, stream, decoder.signal(stream, "own")


def write_log(path, header="time,ax,ay", row="{t},{x},{y}", times=TIMES, readings=READINGS):
    rows = [row.format(t=t, x=x, y=y) for t, (x, y) in zip(times, readings, strict=True)]
    layouts.place(path).write_text("\n".join([header, *rows]))
    return path


def find(source, *wanted, labelled=True, **kinds):
    found = readers.read_collection(str(source), "ntu60_cross_subject", labelled, wanted, kinds)
    return {clip.name: sorted(clip.streams) for clip in found.clips}


# Time series


@pytest.mark.parametrize(
    ("header", "row", "times"),
    [
        ("time,ax,ay", "{t},{x},{y}", TIMES),
        ("# my watch\nAY;Time (ms);AX", "{y};{t};{x}", 1000 * TIMES),
        ("timestamp\tax\tay\tlabel", "{t}\t{x}\t{y}\t3", 1.7e18 + 1e9 * TIMES),
        (",timestamp,ax,ay", "0,2024-05-01T10:00:0{t:.3f},{x},{y}", TIMES),
        ("timestamp,ax,ay", "{t},{x},{y}", 5e13 + 1e9 * TIMES),  # since a phone was switched on
        ("time,ax,ay\n(s),(g),(g)", "{t},{x},{y}", TIMES),
        ("", "{t} {x} {y}", TIMES),
    ],
)
def test_a_log_gives_its_channels_and_its_rate(header, row, times, tmp_path):
    _, stream, values = read(write_log(tmp_path / "a.csv", header, row, times), WRIST)
    assert stream.rate == pytest.approx(50, rel=1e-4)
    assert values == pytest.approx(READINGS, abs=1e-4)


def test_arrays_are_series_too(tmp_path):
    np.save(tmp_path / "a.npy", READINGS)
    np.save(tmp_path / "timed.npy", np.insert(READINGS, 0, TIMES, axis=1))
    savemat(tmp_path / "a.mat", {"readings": READINGS})
    for name, rate in {"a.npy": 0, "timed.npy": 50, "a.mat": 0}.items():
        sensor, stream, values = read(tmp_path / name)
        assert (sensor.kind, sensor.channels, stream.rate) == ("series", ("1", "2"), rate)
        assert values == pytest.approx(READINGS, abs=1e-6)


def test_uneven_times_and_gaps_are_interpolated(tmp_path):
    times = np.delete(TIMES, [4, 5, 11])
    readings = np.stack([times, 2 * times], 1)
    readings[7, 1] = np.nan
    _, stream, values = read(write_log(tmp_path / "a.csv", times=times, readings=readings))
    assert values == pytest.approx(np.stack([TIMES, 2 * TIMES], 1), abs=1e-6)
    assert stream.faults == {"missing readings were interpolated": 1}


def test_the_models_steps_do_not_depend_on_the_rate_and_keep_fast_changes():
    def steps(count):
        times = np.linspace(0, 1, count, dtype=np.float32)
        return resampling.to_steps(np.sin(6 * times)[:, None], 16, WRIST)

    assert steps(60) == pytest.approx(steps(3000), abs=0.04)
    buzzing = np.random.default_rng(0).normal(0, 2, (16000, 1))
    assert resampling.to_steps(buzzing, 16, WRIST).mean(0) == pytest.approx([0, 1.65], abs=0.4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"header": "time,ax,gz"}, "a.csv: has the channels ax, gz, but the model's .* ax, ay"),
        ({"header": "", "row": "{x}"}, r"a.csv: has 1 channel\(s\), but"),
        ({"times": np.roll(TIMES, 5)}, "a.csv, line 7: the time runs backwards, from 0.38 to 0"),
        ({"times": 0 * TIMES}, "a.csv: the time is the same in all 20 rows"),
        ({"times": [*TIMES[1:], 1e7]}, "a.csv: the time jumps by"),
        ({"readings": [*READINGS[1:], (1, "x")]}, "line 21, column ay: expected a number"),
        ({"row": "no,numbers,here"}, "a.csv: holds no rows of numbers"),
    ],
)
def test_a_bad_series_is_named(settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(write_log(tmp_path / "a.csv", **settings), WRIST)


# Keypoints

POSE = np.random.default_rng(0).uniform(100, 300, (1, 17, 2)) + np.arange(6)[:, None, None]
SURE = np.insert(POSE, 2, 0.9, axis=2)


def _openpose(path):
    for number, pose in enumerate(SURE):
        people = [{"pose_keypoints_2d": pose.flatten().tolist(), "face_keypoints_2d": []}]
        file = layouts.place(path / f"a_{number:012d}_keypoints.json")
        file.write_text(json.dumps({"version": 1.3, "people": people}))


def _json(content):
    return lambda path: path.write_text(json.dumps(content))


def _csv(path):
    header = ",".join(f"{name}{joint}" for joint in range(17) for name in "xyv")
    np.savetxt(path, SURE.reshape(6, -1), delimiter=",", header=header, comments="")


def _coco(frames):
    return [
        {"image_id": number, "category_id": 1, "keypoints": pose.flatten().tolist()}
        for number, poses in enumerate(frames)
        for pose in poses
    ]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda path: np.save(path, POSE)),
        ("a.npy", lambda path: np.save(path, SURE)),
        ("a.npy", lambda path: np.save(path, SURE[None])),
        ("a.npy", lambda path: np.save(path, SURE[:, None])),
        ("a.json", _json(_coco(SURE[:, None])[::-1])),
        ("a.json", _json([[{"x": x, "y": y, "visibility": 1} for x, y in p] for p in POSE])),
        (
            "a.json",
            _json(
                [
                    {"instances": [{"keypoints": p, "keypoint_scores": [1] * 17}]}
                    for p in POSE.tolist()
                ]
            ),
        ),
        ("a", _openpose),
        ("a.csv", _csv),
    ],
)
def test_each_estimators_file_gives_the_same_keypoints(name, write, tmp_path):
    write(tmp_path / name)
    sensor, _, values = read(tmp_path / name)
    assert sensor == Sensor("keypoints", joints=17, axes=2)
    assert values == pytest.approx(np.insert(POSE, 2, 0, axis=2))


def test_a_fourth_number_is_a_confidence(tmp_path):
    landmarks = np.insert(layouts.joints(12, 33), 3, 0.9, axis=2)
    landmarks[5, 7, 3] = 0.01
    np.save(tmp_path / "a.npy", landmarks)
    sensor, stream, values = read(tmp_path / "a.npy")
    assert (sensor.joints, sensor.axes, sum(stream.faults.values())) == (33, 3, 1)
    assert values == pytest.approx(landmarks[..., :3] * (landmarks[..., 3:] > 0.5))

    # The model gets the joint from between its neighbours in time.
    bridged = decoder_of(own=sensor).signal(stream, "own")
    assert bridged[5, 7] == pytest.approx(bridged[[4, 6], 7].mean(0), abs=1e-4)


def test_two_people_keep_their_places_in_whatever_order_they_are_listed(tmp_path):
    other, passer_by = SURE + np.array([500, 0, 0]), SURE * (0.1, 0.1, 1)
    frames = [[SURE[t], other[t]][:: (-1) ** t] for t in range(6)]
    frames[2] = [other[2]]
    frames[3].insert(0, passer_by[3])
    _json(_coco(frames))(tmp_path / "a.json")
    sensor, stream, values = read(tmp_path / "a.json")
    assert (sensor.people, sum(stream.faults.values())) == (2, 1)

    left, right = sorted(np.split(values[..., :2], 2, 1), key=np.sum)
    assert right == pytest.approx(other[..., :2])
    assert left == pytest.approx(POSE * (np.arange(6) != 2)[:, None, None])

    pair = np.stack([layouts.joints(), layouts.joints() + 9], 1)
    write_skeleton(tmp_path / "a.skeleton", pair)
    assert read(tmp_path / "a.skeleton")[2] == pytest.approx(pair.reshape(5, 50, 3))


def test_resolution_units_and_place_do_not_reach_the_model():
    config = decoder_of(pose=Sensor("keypoints", 17, axes=2)).config
    shown = [
        data.one_clip({"pose": given}, config, torch.device("cpu"))["frames"]["pose"]
        for given in (POSE, torch.tensor(3 * POSE + 50), POSE / 640)
    ]
    torch.testing.assert_close(shown[1:], shown[:1] * 2)

    with pytest.raises(UserError, match="the array `pose`: has keypoints in 2D, but the model's"):
        config = decoder_of(pose=Sensor("keypoints", 17)).config
        data.one_clip({"pose": POSE}, config, torch.device("cpu"))


@pytest.mark.parametrize(
    "content", [[{"keypoints": [1, 2, 3, 4]}], [{"keypoints": "none"}], {"people": 3}]
)
def test_bad_keypoints_are_named(content, tmp_path):
    _json(content)(tmp_path / "a.json")
    with pytest.raises(UserError, match=r"a.json, frame 1: not keypoints as COCO"):
        read(tmp_path / "a.json")


def test_a_video_may_be_an_array_or_a_tensor(tmp_path):
    config, frames = decoder_of(rgb=Sensor("video")).config, layouts.pictures()
    for given in (frames, torch.from_numpy(frames).permute(0, 3, 1, 2) / 255):
        batch = data.one_clip({"rgb": given}, config, torch.device("cpu"))
        assert np.array_equal(batch["frames"]["rgb"][0, :5], frames)


# Names


@pytest.mark.parametrize("layout", ["{label}/{clip}_{sensor}.csv", "{label}/{clip}/{sensor}.csv"])
def test_sensors_are_found_under_their_own_names(layout, tmp_path):
    for label, clip in [("sit", "a"), ("sit", "b"), ("wave", "a")]:
        for sensor in ("wrist", "thigh"):
            write_log(tmp_path / layout.format(label=label, clip=clip, sensor=sensor))
    expected = {name: ["thigh", "wrist"] for name in ("sit/a", "sit/b", "wave/a")}
    assert find(tmp_path) == find(tmp_path, "wrist") == find(tmp_path, "wrist", "thigh") == expected


def test_two_cameras_are_one_clip_only_if_they_are_named(tmp_path):
    for name in ("a_front", "a_side"):
        write_video(layouts.place(tmp_path / f"wave/{name}.mp4"), layouts.pictures())
    assert find(tmp_path) == {"wave/a_front": ["rgb"], "wave/a_side": ["rgb"]}
    assert find(tmp_path, "front", "side") == {"wave/a": ["front", "side"]}


def test_every_column_of_files_is_a_sensor(tmp_path, caplog):
    write_log(tmp_path / "a.csv")
    (tmp_path / "clips.csv").write_text("id,Left Wrist,mood,label\na,a.csv,calm,sit\nb,,calm,wave")
    assert find(tmp_path) == {"a": ["left_wrist"], "b": []}
    assert "the column(s) mood name no sensor's files" in caplog.text


def test_content_and_the_models_sensors_outrank_a_name(tmp_path):
    write_video(tmp_path / "demo_skeleton.mp4", layouts.pictures())
    np.save(tmp_path / "long.npy", layouts.joints())
    np.save(tmp_path / "my_depth.npy", READINGS)
    write_log(tmp_path / "watch.csv")
    expected = {
        "demo_skeleton": ["rgb"],
        "long": ["skeleton"],
        "my_depth": ["wrist"],
        "watch": ["wrist"],
    }
    model = "rgb", "depth", "skeleton", "wrist"
    assert find(tmp_path, *model, labelled=False, wrist="series") == expected
    for path in tmp_path.iterdir():
        found = find(path, *model, labelled=False, wrist="series")
        assert found == {path.stem: expected[path.stem]}

    with pytest.raises(UserError, match=r"watch.csv: could be thigh or wrist"):
        kinds = {"wrist": "series", "thigh": "series"}
        find(tmp_path / "watch.csv", *kinds, labelled=False, **kinds)


def test_subsets_have_distinct_names_and_stay_few():
    assert list(subsets_of(["skeleton", "inertial"])) == ["s", "i", "si"]
    assert list(subsets_of(["ir", "inertial"])) == ["ir", "inertial", "ir+inertial"]
    assert len(subsets_of("abcdefgh")) == 8 + 8 + 1


# Spans


def write_numbered(path, stamps, codec="libx264"):
    """Frame n has the brightness n, and is shown at stamps[n] tenths of a second."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, width=32, height=32)
        stream.codec_context.gop_size = 12
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 2 * number, np.uint8))
            frame.pts = stamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_a_span_shows_each_sensors_own_frames_of_that_time(name, codec, tmp_path):
    video = write_numbered(tmp_path / name, range(100), codec)
    times = np.arange(500) / 50
    log = write_log(tmp_path / "a.csv", times=times, readings=np.stack([times, -times], 1))
    np.save(tmp_path / "a.npy", layouts.joints(300))
    files = {"rgb": video, "skeleton": tmp_path / "a.npy", "wrist": log}

    decoder = decoder_of(rgb=Sensor("video"), skeleton=Sensor("keypoints"), wrist=WRIST)
    whole = Clip("a", "a", {name: Stream(path) for name, path in files.items()})
    everything = streams.read_canvases(
        Stream(video), "rgb", transforms.geometry(decoder.config, "rgb")
    )
    for span, first in [(Span(6, 8, True), 60), (Span(10, 30, False), 10)]:
        cut = decoder.examined(Clip("a", "a", whole.streams, span=span)).streams
        assert [(s.first, s.length) for s in cut.values()] == [
            (first * factor, 20 * factor) for factor in (1, 3, 5)
        ]
        indices = np.array([0, 1, 17])
        assert np.array_equal(
            decoder.frames(cut["rgb"], "rgb", indices), everything[first + indices]
        )
        assert decoder.signal(cut["wrist"], "wrist")[0, 0] == pytest.approx(first / 10)

    with pytest.raises(UserError, match=r"8 to 12 s reaches past the end of .*, at 10"):
        decoder.examined(Clip("a", "a", whole.streams, span=Span(8, 12, True)))


def test_seconds_follow_an_uneven_video_and_need_a_rate_without_one(tmp_path):
    video = write_numbered(tmp_path / "a.mp4", [*range(20), *range(20, 80, 3)])
    clip = Clip("a", "a", {"rgb": Stream(video)}, span=Span(2, 5, True))
    stream = decoder_of(rgb=Sensor("video")).examined(clip).streams["rgb"]
    assert (stream.first, stream.length, spans.time_of(stream, 10)) == (20, 10, pytest.approx(5))

    np.save(tmp_path / "a.npy", layouts.joints(300))
    clip = Clip("a", "line 2", {"skeleton": Stream(tmp_path / "a.npy")}, span=Span(2, 5, True))
    with pytest.raises(UserError, match=r"line 2: .* has no times. Give --rates skeleton="):
        decoder_of(skeleton=Sensor("keypoints")).examined(clip)
    stream = decoder_of({"skeleton": 30}, skeleton=Sensor("keypoints")).examined(clip).streams
    assert (stream["skeleton"].first, stream["skeleton"].length) == (60, 90)
