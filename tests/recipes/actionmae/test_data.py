import dataclasses
import logging
import shutil

import av
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image

from common.engine.ledger import LEDGER
from common.errors import UserError
from recipes.actionmae import (
    catalog,
    data,
    fitting,
    readers,
    signals,
    skeletons,
    streams,
    transforms,
)
from recipes.actionmae.clip import Stream
from recipes.actionmae.config import ActionMaeConfig
from recipes.actionmae.demo import write_skeleton, write_video
from recipes.actionmae.sensors import Sensor
from tests.support.outputs import snapshot

from . import layouts

WHOLE = transforms.Geometry(None, None, None, layouts.SIDE, layouts.SIDE, layouts.SIDE)


def find(source, protocol="ntu60_cross_subject", labelled=True):
    return readers.read_collection(str(source), protocol, labelled)


def decoder_for(found, *cache, **settings):
    settings = {"framing": found.framing, "image_size": 16, "num_frames": 4} | settings
    modalities = data.modalities_of(found.clips)
    sensors = fitting.sensors_of(found.clips, modalities, {}, {})
    if "skeleton" in sensors:
        sensors["skeleton"] = Sensor("keypoints", settings.pop("num_joints", 0))
    config = ActionMaeConfig(found.classes, modalities, sensors=sensors, **settings)
    return data.Decoder(config, *cache)


def check(found, decoder=None, skip_bad=False):
    decoder = decoder or decoder_for(found)
    return decoder.checked(found.clips, decoder.config.modalities, skip_bad)


@pytest.mark.parametrize(
    ("layout", "modalities", "expected"),
    [
        (layouts.ntu, "rdis", [("drink water", "train"), ("eat meal", "test")]),
        (layouts.authors_ntu, "rdi", [("drink water", "train"), ("eat meal", "test")]),
        (
            layouts.nw_ucla,
            "rds",
            [(catalog.NW_UCLA[1], "train"), ("carry", "train"), (catalog.NW_UCLA[1], "test")],
        ),
        (layouts.uwa3d, "rd", [("one hand waving", "test"), ("coughing", "train")]),
        (
            layouts.utd_mhad,
            "dsi",
            [
                (name, split)
                for name in ("swipe left", "sit to stand")
                for split in ("train", "test")
            ],
        ),
        (layouts.class_folders, "rs", [("<jump>", None), ("wave", None), ("wave", None)]),
        (layouts.table, "rs", [("wave", None), ("wave", None), ("<jump>", None)]),
    ],
)
def test_each_layout_becomes_batches(layout, modalities, expected, tmp_path):
    found = find(layout(tmp_path))
    assert [(clip.label, clip.split) for clip in found.clips] == expected
    decoder = decoder_for(found)
    dataset = data.ClipDataset(check(found, decoder), decoder, transforms.Augmentation())
    inputs = transforms.model_inputs(data.collate(list(dataset)), decoder.config)["inputs"]
    assert "".join(modality[0] for modality in inputs) == modalities
    for modality, tensor in inputs.items():
        assert tensor.shape[:2] == (len(expected), decoder.config.steps(modality))
        assert tensor.isfinite().all()
        stream = next(clip for clip in dataset.clips if clip.label != "<jump>").streams[modality]
        if modality == "skeleton":
            joints = decoder.signal(stream, modality)
            assert joints == pytest.approx(layouts.joints(count=tensor.shape[2]))
        elif modality == "inertial":
            assert decoder.signal(stream, modality).shape == (9, 6)
        else:
            assert tensor.shape[2:] == (3, 16, 16)
            bright_rows = streams.read_canvases(stream, modality, WHOLE)[:, :, 16, 0].argmax(1) // 4
            assert bright_rows.tolist() == list(range(layouts.LENGTH))


def test_ntu_protocols(tmp_path):
    layouts.ntu(tmp_path)
    expected = {
        "ntu60_cross_subject": ["train", "test"],
        "ntu60_cross_view": ["test", "train"],
        "ntu120_cross_subject": ["train", "test", "train"],
        "ntu120_cross_setup": ["test", "test", "train"],
    }
    assert {
        name: [clip.split for clip in find(tmp_path, name).clips] for name in expected
    } == expected
    assert find(tmp_path).notes == [
        "left out 1 clip(s) that are not part of --protocol ntu60_cross_subject"
    ]
    assert (len(set(catalog.NTU)), len(set(catalog.UWA3D)), len(set(catalog.UTD_MHAD))) == (
        120,
        30,
        27,
    )
    assert (
        len(catalog.NTU_TRAINING_PERFORMERS),
        sum(p <= 40 for p in catalog.NTU_TRAINING_PERFORMERS),
    ) == (53, 20)


def test_masked_depth_is_never_mixed_with_full_depth(tmp_path):
    layouts.frame_folder(tmp_path / "a/S001C001P002R001A003", layouts.depths(), "Depth-{:08d}.png")
    assert list(find(tmp_path).clips[0].streams) == ["depth"]
    found = find(layouts.ntu(tmp_path))
    assert len(found.clips) == 2 and "using masked depth" in found.notes[0]


def test_listed_clips_are_left_out_only_with_skeletons(tmp_path):
    found, listing = find(layouts.ntu(tmp_path)), tmp_path / "missing.txt"
    listing.write_text(
        "302 of the samples have missing skeletons.\nThe list:\n\nS001C002P003R001A002\n"
    )
    excluded = readers.read_excluded(str(listing))
    assert list(data.split_up(found, ["rgb", "skeleton"], 0, excluded)) == ["train"]
    assert list(data.split_up(found, ["rgb"], 0, excluded)) == ["train", "test"]


def test_whole_subjects_are_held_out(tmp_path):
    splits = data.split_up(find(layouts.table(tmp_path)), ["rgb"], 1, set())
    assert sorted([clip.subject for clip in clips] for clips in splits.values()) == [
        ["1"],
        ["2", "2"],
    ]


def _cut(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def _cut_between_frames(path):
    write_video(path, layouts.pictures(12))
    with av.open(str(path)) as container:
        end = [packet.pos for packet in container.demux()][6]
    path.write_bytes(path.read_bytes()[: end - 8])


@pytest.mark.parametrize(
    ("pattern", "spoil", "message"),
    [
        (
            "*A002",
            shutil.rmtree,
            r"S001C002P003R001A002: the clip has no depth \(it has rgb, ir, skeleton\)",
        ),
        ("*A002_rgb.avi", _cut, r"A002_rgb.avi: not a readable video"),
        ("*A002_rgb.avi", _cut_between_frames, r"A002_rgb.avi: cut short, after 6 of 12 frames"),
        ("*A002/MDepth-00000009.png", _cut, r"MDepth-00000009.png: the image is damaged"),
        ("*A002.skeleton", _cut, r"A002.skeleton: the file ends before the joints of frame 3"),
        ("*A002.skeleton", lambda path: path.write_text("0\n"), r"A002.skeleton: holds no frames"),
        (
            "*A002.skeleton",
            lambda path: write_skeleton(path, layouts.joints(2, 9)[:, None]),
            r"has 9 joints, but",
        ),
    ],
)
def test_a_bad_clip_is_named_or_skipped_and_counted(pattern, spoil, message, tmp_path, caplog):
    spoil(next(layouts.ntu(tmp_path).rglob(pattern)))
    found = find(tmp_path)
    decoder = decoder_for(found, num_joints=25)
    with pytest.raises(UserError, match=message + r".*1 of 2 samples"):
        check(found, decoder)
    assert [clip.label for clip in check(found, decoder, skip_bad=True)] == ["drink water"]
    assert "skipped 1 of 2 samples" in caplog.text


def test_skeletons_with_gaps_nans_and_crowds(tmp_path, caplog):
    first, second = layouts.joints(2)
    holed = np.where(np.arange(25)[:, None] == 3, np.nan, first)
    path = next(layouts.ntu(tmp_path).rglob("*A001.skeleton"))
    write_skeleton(path, [np.zeros((0, 25, 3)), np.stack([second, first, first]), holed[None]])
    path.write_text(path.read_text().replace("nan", "-nan(ind)", 1).replace("\n", " \r\n"))
    joints, faults = skeletons.to_joints(skeletons.read_ntu(path), Sensor("keypoints"), path)
    assert joints == pytest.approx(np.stack([0 * first, second, np.nan_to_num(holed)])) and list(
        faults.values()
    ) == [1, 1, 1, 0]
    moved = skeletons.centred(joints)
    assert (
        not moved[0].any()
        and not moved[2, 3].any()
        and moved[1].mean(0) == pytest.approx(0, abs=1e-6)
    )
    with caplog.at_level(logging.WARNING, "recipes"):
        check(find(tmp_path))
    assert "1 frames with several bodies kept only the first, in 1 of 2 clips" in caplog.text
    path.write_text(path.read_text().replace("0.760000", "x"))
    with pytest.raises(UserError, match="line 6: expected a joint's x, y and z"):
        skeletons.read_ntu(path)


def test_depth_keeps_its_16_bits_in_every_container(tmp_path):
    depth = layouts.depths()
    np.save(tmp_path / "depth.npy", depth / 1000)
    with av.open(str(tmp_path / "depth.mkv"), "w") as container:
        stream = container.add_stream(
            "ffv1", 30, width=layouts.SIDE, height=layouts.SIDE, pix_fmt="gray16le"
        )
        for frame in [*(av.VideoFrame.from_ndarray(frame, "gray16le") for frame in depth), None]:
            container.mux(stream.encode(frame))
    for path in (
        tmp_path / "depth.npy",
        tmp_path / "depth.mkv",
        layouts.frame_folder(tmp_path / "frames", depth),
    ):
        canvases = streams.read_canvases(Stream(path), "depth", WHOLE)
        assert np.array_equal(
            canvases[..., 0], np.select([depth == 4000, depth == 1000], [255, 64])
        )
    image = transforms.to_images(torch.from_numpy(canvases[None]), "depth", layouts.SIDE)[0, 0]
    assert (255 * image[:, 0, [0, 9]]).T.round().tolist() == [[0, 0, 127], [127, 0, 0]]
    assert not transforms.to_canvas(np.full((32, 32), 700), "depth", WHOLE).any()


def test_large_rgb_is_shrunk_before_it_is_cropped(tmp_path):
    frame = np.zeros((1, 1080, 1920, 3), np.uint8)
    frame[:, 140:340, 560:760] = 255  # far outside a crop of 224 pixels
    write_video(tmp_path / "clip.avi", frame)
    where = transforms.geometry(ActionMaeConfig(("a", "b"), framing="ntu"), "rgb")
    for path in (tmp_path / "clip.avi", layouts.frame_folder(tmp_path / "frames", frame)):
        assert (streams.read_canvases(Stream(path), "rgb", where) > 127).mean() == pytest.approx(
            50**2 / 224**2, rel=0.05
        )


def test_the_cache_changes_no_sample_and_follows_its_source(tmp_path, monkeypatch):
    found = find(layouts.ntu(tmp_path / "data"))
    plain, cached = (
        decoder_for(found, *cache, crop_size=20) for cache in [(), (tmp_path / "cache", True)]
    )

    def batch(decoder):
        np.random.seed(0)
        dataset = data.ClipDataset(check(found, decoder), decoder, transforms.Augmentation())
        return data.collate(list(dataset))["frames"]

    before = batch(plain)
    torch.testing.assert_close(batch(cached), before)
    with monkeypatch.context() as patch:
        patch.delattr(streams, "read_canvases")
        torch.testing.assert_close(batch(cached), before)
    write_video(found.clips[0].streams["rgb"].path, layouts.pictures(7, seed=5))
    torch.testing.assert_close(batch(cached), batch(plain))
    assert not torch.equal(batch(cached)["rgb"], before["rgb"])
    larger = dataclasses.replace(cached, config=dataclasses.replace(cached.config, image_size=20))
    assert batch(larger)["depth"].shape[2] == 20


def test_frames_are_drawn_at_the_same_moments():
    np.random.seed(0)
    drawn = transforms.Augmentation().frames({"rgb": 40, "depth": 40, "ir": 20, "skeleton": 3}, 8)
    assert (np.diff(drawn["rgb"]) > 0).all() and np.array_equal(drawn["rgb"], drawn["depth"])
    assert np.array_equal(drawn["ir"], drawn["rgb"] // 2) and drawn["skeleton"].tolist() == [
        0,
        1,
        2,
    ]


def test_draws_are_per_frame_or_per_clip():
    np.random.seed(0)
    frames = np.arange(64, dtype=np.uint8).reshape(1, 8, 8, 1).repeat(9, 0)
    assert len(np.unique(transforms.Augmentation(per="clip").crop(frames, 5), axis=0)) == 1
    assert len(np.unique(transforms.Augmentation(per="frame").crop(frames, 5), axis=0)) > 4
    assert np.array_equal(transforms.Augmentation(flip=1).crop(frames, 8), frames[:, :, ::-1])


def test_batched_jitter_is_torchvisions():
    np.random.seed(0)
    frames = torch.from_numpy(np.random.randint(0, 256, (1, 8, 6, 6, 3), np.uint8))
    colours = transforms.Augmentation().colours(8).float()
    jittered = transforms.to_images(frames, "rgb", 6, colours[None])[0]
    for frame, found, (before, hue, after) in zip(
        frames[0], jittered, colours.tolist(), strict=True
    ):
        expected = TF.adjust_brightness(
            TF.adjust_hue(TF.adjust_brightness(frame.permute(2, 0, 1) / 255, before), hue), after
        )
        torch.testing.assert_close(found, expected)


def test_strays_among_frames(tmp_path):
    folder = layouts.frame_folder(tmp_path, layouts.pictures())
    Image.new("RGB", (8, 8)).save(folder / "cover.jpg")
    assert [path.stem for path in streams.files_of(Stream(folder))] == [
        f"frame{n}" for n in range(8, 13)
    ]
    with pytest.raises(UserError, match="two series of frames"):
        streams.files_of(Stream(layouts.frame_folder(folder, layouts.pictures(), "mask{}.png")))


def test_a_stored_dataset_with_videos_arrays_and_class_labels(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    write_video(tmp_path / "a.mp4", layouts.pictures())
    video = {"bytes": (tmp_path / "a.mp4").read_bytes(), "path": "a.mp4"}
    table = datasets.Dataset.from_dict(
        {"video": [video] * 2, "skeleton": [layouts.joints().tolist()] * 2, "label": [1, 0]}
    )
    table = table.cast_column("label", datasets.ClassLabel(names=["sit", "wave"])).cast_column(
        "video", datasets.Video()
    )
    datasets.DatasetDict(validation=table).save_to_disk(tmp_path / "stored")
    clips = check(find(tmp_path / "stored"))
    assert [(clip.label, clip.split) for clip in clips] == [("wave", "val"), ("sit", "val")]
    assert [stream.length for stream in clips[0].streams.values()] == [layouts.LENGTH] * 2

    # They are written once, as readable as any other file, and a later reading leaves them alone.
    written = snapshot(tmp_path / "hub" / "clips")
    assert [path.stat().st_mode for path in written] == [(tmp_path / "a.mp4").stat().st_mode] * 2
    find(tmp_path / "stored")
    assert snapshot(tmp_path / "hub" / "clips") == written


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.mp4,wave", "no header row with a `rgb` column, or any of .*depth"),
        ("rgb,kind\na.mp4,wave", "no `label` column"),
        ("rgb,label,split\na.mp4,wave,later", "line 2: split `later`"),
        ("rgb,label\na.mp4,wave\nb.mp4,sit", "a.mp4: no such file"),
        ("rgb,label\na.mp4,\nb.mp4,sit\nc.mp4,wave", "line 2: the label is empty"),
    ],
)
def test_bad_tables(text, message, tmp_path):
    (tmp_path / "clips.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        check(find(tmp_path))


def test_a_name_without_a_modality_is_rgb_or_the_only_one_wanted(tmp_path):
    def modalities(*wanted):
        (clip,) = readers.read_collection(str(tmp_path), "ntu60_cross_subject", True, wanted).clips
        return {modality: stream.path.name for modality, stream in clip.streams.items()}

    write_video(layouts.place(tmp_path / "wave/a.mp4"), layouts.pictures())
    layouts.frame_folder(tmp_path / "run/pictures", layouts.pictures())
    layouts.place(tmp_path / "run" / LEDGER / "pictures").touch()
    assert (modalities(), modalities("infrared")) == ({"rgb": "a.mp4"}, {"ir": "a.mp4"})
    write_video(tmp_path / "wave/a_ir.mp4", layouts.pictures())
    assert modalities("ir") == {"rgb": "a.mp4", "ir": "a_ir.mp4"}


def test_labels_that_differ_only_in_case_are_pointed_out(tmp_path, caplog):
    (tmp_path / "clips.csv").write_text("video,label\na.mp4,wave\nb.mp4,Wave\nc.mp4,sit")
    assert find(tmp_path).classes == ("sit", "Wave", "wave")
    assert "`Wave` and `wave` count as two classes" in caplog.text


def test_bad_folders_and_arrays(tmp_path):
    with pytest.raises(UserError, match="no clips found"):
        find(tmp_path)
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(UserError, match=r"objects.npy: not a readable array"):
        signals.open_bodies(Stream(tmp_path / "objects.npy"))
    write_video(layouts.class_folders(tmp_path) / "wave/a.avi", layouts.pictures())
    with pytest.raises(UserError, match="are both the rgb of the clip wave/a"):
        find(tmp_path)
