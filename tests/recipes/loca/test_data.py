import os
from pathlib import Path

import pytest
import torch
from PIL import Image

from common.errors import UserError
from recipes.loca import data
from recipes.loca.model import LocaConfig
from recipes.loca.readers import parse_boxes, read_dataset
from tests.support.own_data import boxed, noise

from . import layouts


def scenes_of(source, category="commonest", object_size=11, skip_bad=False):
    return data.checked(read_dataset(str(source), category)["train"], object_size, skip_bad)


@pytest.mark.parametrize("layout", layouts.ALL, ids=lambda layout: layout.__name__)
def test_every_layout_gives_the_same_scenes(layout, tmp_path):
    scenes = scenes_of(layout(tmp_path))
    assert {
        Path(scene.name).stem: sorted(scene.boxes.tolist()) for scene in scenes
    } == layouts.BOXES
    dataset = data.CountingDataset(scenes, LocaConfig(image_size=32), 3)
    for index, scene in enumerate(scenes):
        assert scene.points.tolist() == layouts.centres(layouts.BOXES[Path(scene.name).stem])
        assert dataset[index]["target"].sum().item() == pytest.approx(len(scene.points), abs=1e-5)
        assert ("reference" in dataset[index]) == ("empty" in scene.name)


@pytest.mark.parametrize(
    ("category", "counts"),
    [("dust", [0, 0, 1, 0]), ("all", [2, 1, 2, 0]), ("each", [2, 1, 1, 1, 0])],
)
def test_categories(category, counts, tmp_path):
    assert [len(scene.points) for scene in scenes_of(layouts.voc(tmp_path), category)] == counts


def replace(name, old, new):
    def edit(root):
        (path,) = root.rglob(name)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    return edit


def delete(name):
    return lambda root: next(root.rglob(name)).unlink()


@pytest.mark.parametrize(
    ("layout", "damage", "message"),
    [
        (
            layouts.fsc147,
            delete("annotation_*"),
            r"annotation_FSC147_384.json: no such file.*LearningToCount",
        ),
        (
            layouts.fsc147,
            delete("d.PNG"),
            r"d.PNG: no such file; named by .*entry d.PNG \(1 of 4 samples",
        ),
        (
            layouts.fsc147,
            lambda root: os.truncate(next(root.rglob("a.PNG")), 900),
            "a.PNG: .*cut short",
        ),
        (layouts.fsc147, replace("annotation_*", '"d.PNG"', '"e.PNG"'), "entry d.PNG: is missing"),
        (layouts.fsc147, replace("annotation_*", "9.5", "NaN"), "entry a.PNG: `points` must be"),
        (
            layouts.fsc147,
            replace("annotation_*", "35.5", "355"),
            r"point 2 \(355, 15.5\) lies outside its 60x40",
        ),
        (layouts.fsc147, replace("annotation_*", "]]", "]"), "line 1, column .*not valid JSON"),
        (
            layouts.voc,
            replace("a.xml", "<xmax>41", "<xmax>30"),
            r"a.xml, class cell: box 2 \(30, 10, 30, 21\) has no area",
        ),
        (
            layouts.voc,
            replace("a.xml", "<xmax>41", "<xmax>75"),
            "box 2 .* lies outside its 60x40 image",
        ),
        (
            layouts.voc,
            replace("a.xml", "<xmax>41", "<xmax>wide"),
            "a.xml, object 2, xmax: expected a number",
        ),
        (layouts.voc, replace("a.xml", "</object>", ""), "a.xml: not valid XML .*line 1"),
        (layouts.voc, delete("a.xml"), "a.PNG: its annotation is missing"),
        (layouts.voc, delete("a.PNG"), "a.xml: its image is missing"),
        (
            layouts.voc,
            lambda root: Image.new("L", (40, 60)).save(root / "JPEGImages/a.PNG"),
            "EXIF",
        ),
        (
            layouts.carpk,
            replace("a.txt", "30 10 41 21 1", "30 10"),
            "a.txt, line 2: expected x1 y1 x2 y2",
        ),
        (
            layouts.carpk,
            replace("train.txt", "empty", "gone"),
            "train.txt, line 3: its image is missing",
        ),
        (
            layouts.coco,
            replace("instances*", '"image_id": 1', '"image_id": 9'),
            r"annotations\[2\]: .*9 is missing",
        ),
        (
            layouts.dots,
            lambda root: Image.new("L", (60, 40), 255).save(root / "annotations/a.png"),
            "bright dots on black",
        ),
        (
            layouts.row_per_object,
            replace("*.csv", "20,20", "20,"),
            "line 4, column y1: expected a number",
        ),
    ],
)
def test_bad_input_is_named(layout, damage, message, tmp_path):
    source = layout(tmp_path)
    damage(tmp_path)
    with pytest.raises(UserError, match=message):
        scenes_of(source)


def test_bad_samples_are_skipped_and_counted_on_request(tmp_path, caplog):
    delete("a.xml")(layouts.voc(tmp_path))
    assert len(scenes_of(tmp_path, skip_bad=True)) == 3
    assert "skipped 1 of 4 samples" in caplog.text


def test_dots_fit_their_size_and_classes_must_exist(tmp_path):
    with pytest.raises(UserError, match="--object_size 99 is larger than its image"):
        scenes_of(layouts.dots(tmp_path / "dots"), object_size=99)
    with pytest.raises(UserError, match="no class is named car; its classes are cell 4, dust 1"):
        scenes_of(layouts.voc(tmp_path / "voc"), "car")


def test_validation_is_held_out_of_training_by_image(tmp_path):
    splits = data.read_splits(str(layouts.split_folders(tmp_path)), "each", 2, training=True)
    train, val = ({scene.image for scene in splits[name]} for name in ("train", "val"))
    assert len(train) == len(val) == 2 and not train & val
    assert all("Training" in path.parts for path in train | val)


def slides(root, layout):
    """Write four slides of three images each. Return the data, whose names tell the slides."""
    lines = ["image,x,y,group"]
    for number in range(4):
        slide = f"slide{number}"
        if layout == "inner folders":
            boxed(root, 3, 3 * number, inner=slide)
        elif layout == "outer folders":
            boxed(root / slide, 3, 3 * number)
        else:
            names = [noise(root / f"{slide}_{n}.png", 3 * number + n).name for n in range(3)]
            lines += [f"{name},5,5,{number}" for name in names]
    if layout != "column":
        return root
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


@pytest.mark.parametrize("layout", ["inner folders", "outer folders", "column"])
def test_a_slide_stays_on_one_side(layout, tmp_path):
    splits = data.read_splits(str(slides(tmp_path, layout)), None, 0.5, training=True)
    train, val = ({scene.name[:6] for scene in splits[name]} for name in ("train", "val"))
    assert len(train) == len(val) == 2 and len(splits["val"]) == 6 and not train & val


def test_a_group_in_two_given_splits_is_refused(tmp_path):
    source = slides(tmp_path, "column")
    source.write_text("image,x,y,group,split\nslide0_0.png,5,5,a,train\nslide0_1.png,5,5,a,test")
    with pytest.raises(UserError, match="such as a in both train and test"):
        data.read_splits(str(source), None, 0.2, training=True)


def test_a_blank_sample_has_no_objects_and_borrows_its_exemplars(tmp_path):
    scenes = scenes_of(layouts.voc(tmp_path))
    sample = data.CountingDataset(scenes, LocaConfig(image_size=32), 3, blank=1)[0]
    assert not sample["target"].any() and "reference" in sample
    assert sample["image"].std((1, 2)).max() < 0.25 < sample["reference"].std()


def test_a_shift_moves_image_and_target_together(tmp_path):
    scenes = scenes_of(layouts.voc(tmp_path))
    torch.manual_seed(0)
    plain, shifted = (
        data.CountingDataset(scenes, LocaConfig(image_size=32), 0, shift=shift)[0]
        for shift in (0, 1)
    )
    assert not torch.equal(plain["target"], shifted["target"])
    torch.testing.assert_close(*((s["image"] * s["target"]).sum() for s in (plain, shifted)))


def test_boxes_as_people_type_them(tmp_path):
    (tmp_path / "boxes.txt").write_text("1 2 3 4\r\n5 6 7 8.5\r\n")
    for words in (
        ["1,2,3,4", "5,6,7,8.5"],
        ["[[1, 2, 3, 4], [5, 6, 7, 8.5]]"],
        [str(tmp_path / "boxes.txt")],
    ):
        assert parse_boxes(words).tolist() == [[1, 2, 3, 4], [5, 6, 7, 8.5]]
    with pytest.raises(UserError, match="found 3 number"):
        parse_boxes(["1,2,3"])
