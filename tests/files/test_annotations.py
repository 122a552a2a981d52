"""The other shapes and habits of annotation tools. Every file marks the same two objects."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from common.errors import UserError
from recipes.loca.readers import read_dataset
from tests.support.own_data import noise

from .reading import counts, queries, scenes

SIZE = 80, 40
BOXES = [[4, 6, 16, 14], [60, 20, 70, 30]]
POINTS = [[10, 10], [65, 25]]


def studio(*values):
    size = {"original_width": 80, "original_height": 40}
    results = [{"id": str(value), "value": value, **size} for value in values]
    attempts = [{"result": results}, {"result": [], "was_cancelled": True}]
    return [{"data": {"img": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": attempts}]


def feature(kind, places, **properties):
    return {"geometry": {"type": kind, "coordinates": places}, "properties": properties}


def ring(x1, y1, x2, y2):
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]


WITH_BOXES = {
    "coco polygon": (
        "coco.json",
        {
            "images": [{"id": 1.0, "file_name": "C:\\work\\A.PNG"}],
            "annotations": [
                {"image_id": "1", "bbox": [], "segmentation": [[4, 6, 16, 6, 9, 14]]},
                {"image_id": 1, "bbox": [70, 30, -10, -10]},
            ],
        },
    ),
    "cvat shapes": (
        "annotations.xml",
        '<annotations><image name="a.png"><tag label="t"/>'
        '<box xtl="6" ytl="4" xbr="14" ybr="16" rotation="90"/>'
        '<ellipse cx="65" cy="25" rx="5" ry="5"/></image></annotations>',
    ),
    "labelme shapes": (
        "a.json",
        {
            "shapes": [
                {"label": "x", "points": ring(*BOXES[0]), "shape_type": "polygon"},
                {"label": "x", "points": [[65, 25], [68, 29]], "shape_type": "circle"},
            ]
        },
    ),
    "via project": (
        "project.json",
        {
            "_via_img_metadata": {
                "a": {
                    "filename": "a.png",
                    "regions": {
                        "0": {
                            "shape_attributes": {
                                "name": "ellipse",
                                "cx": 10,
                                "cy": 10,
                                "rx": 6,
                                "ry": 4,
                            }
                        },
                        "1": {"shape_attributes": {"name": "circle", "cx": 65, "cy": 25, "r": 5}},
                    },
                }
            }
        },
    ),
    "via csv": (
        "via.csv",
        "filename,region_shape_attributes\n"
        'a.png,"{""name"":""ellipse"",""cx"":10,""cy"":10,""rx"":6,""ry"":4}"\n'
        'a.png,"{""name"":""circle"",""cx"":65,""cy"":25,""r"":5}"\n',
    ),
    "label studio shapes": (
        "export.json",
        studio(
            {"x": 20, "y": 15, "width": 10, "height": 30, "rotation": 90},
            {"x": 81.25, "y": 62.5, "radiusX": 6.25, "radiusY": 12.5},
        ),
    ),
    "label studio min": (
        "export.json",
        [
            {
                "image": "/data/local-files/?d=my%20data/a.png",
                "label": [
                    {"points": [[5, 15], [20, 35]], "original_width": 80, "original_height": 40},
                    {"x": 75, "y": 50, "width": 12.5, "height": 25},
                ],
            }
        ],
    ),
    "qupath cells": (
        "a.geojson",
        {
            "features": [
                feature("Polygon", [ring(0, 0, 80, 40)], objectType="annotation"),
                *(feature("Polygon", [ring(*box)], objectType="cell") for box in BOXES),
            ]
        },
    ),
    "yolo polygon": ("labels/a.txt", "0 .05 .15 .2 .15 .1 .35\n0 .8125 .625 .125 .25 0.9\n"),
    "yolo pose": ("a.txt", "0 .125 .25 .15 .2 .1 .2 2\n0 .8125 .625 .125 .25 0 0 0\n"),
    "pixels in text": ("a.txt", "4,6,16,14\n60 20 70 30 1\n"),
    "napari shapes": (
        "a_shapes.csv",
        "index,shape-type,vertex-index,axis-0,axis-1\n"
        + "".join(
            f"{number},rectangle,{vertex},{y},{x}\n"
            for number, box in enumerate(BOXES)
            for vertex, (x, y) in enumerate(ring(*box))
        ),
    ),
}
BOX_TABLES = {
    "left, top": "left,top,right,bottom|4,6,16,14|70,30,60,20",
    "centres": "x_center,y_center,width,height|10,10,12,8|65,25,10,10",
    "fractions": "cx,cy,w,h|.125,.25,.15,.2|.8125,.625,.125,.25",
    "makesense": "bbox_x,bbox_y,bbox_width,bbox_height|4,6,12,8|60,20,10,10",
    "one cell": "bbox_xywh|4 6 12 8|[60 20 10 10]",
}
WITH_POINTS = {
    "cvat": (
        "annotations.xml",
        '<annotations><image name="a.png"><points points="10,10;65,25"/></image></annotations>',
    ),
    "labelme": ("a.json", {"shapes": [{"points": [p], "shape_type": "point"} for p in POINTS]}),
    "label studio": (
        "export.json",
        studio({"x": 12.5, "y": 25, "width": 1}, {"x": 81.25, "y": 62.5, "width": 1}),
    ),
    "cell counter": (
        "CellCounter_a.xml",
        "<CellCounter_Marker_File><Marker_Type><Type>1</Type>"
        + "".join(
            f"<Marker><MarkerX>{x}</MarkerX><MarkerY>{y}</MarkerY></Marker>" for x, y in POINTS
        )
        + "</Marker_Type></CellCounter_Marker_File>",
    ),
    "qupath": ("a.png-points.tsv", "x\ty\tclass\n10\t10\t\n65\t25\t\n"),
    "geojson": ("a.geojson", [feature("MultiPoint", POINTS)]),
    "napari": ("points/a.csv", "index,axis-0,axis-1\n0,10,10\n1,25,65\n"),
    "fiji results": ("a.csv", " ,Label,X,Y\n1,a,10,10\n2,a,65,25\n3,Mean,37.5,17.5\n"),
    "text": ("a.txt", "10 10\n65 25\n"),
    "with the image's size": (
        "t.csv",
        "image,x,y,width,height\na.png,10,10,80,40\na.png,65,25,80,40",
    ),
}


def dataset(root, name, content):
    noise(root / "a.png", 0, SIZE)
    (root / name).parent.mkdir(exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    (root / name).write_text(text, encoding="utf-8")
    return root


@pytest.mark.parametrize("kind", WITH_BOXES)
def test_every_outline_gives_its_box(kind, tmp_path):
    (scene,) = scenes(dataset(tmp_path, *WITH_BOXES[kind])).values()
    np.testing.assert_allclose(scene.boxes, BOXES, atol=1e-6)


@pytest.mark.parametrize("kind", WITH_POINTS)
def test_every_tools_points(kind, tmp_path):
    (scene,) = scenes(dataset(tmp_path, *WITH_POINTS[kind])).values()
    assert scene.points.tolist() == POINTS and not len(scene.boxes)


@pytest.mark.parametrize("kind", BOX_TABLES)
def test_counting_and_grounding_read_the_same_columns(kind, tmp_path):
    header, *rows = BOX_TABLES[kind].split("|")
    lines = [f"filename,phrase,{header}", *(f"a.png,a seed,{row}" for row in rows)]
    table = dataset(tmp_path, "t.csv", "\n".join(lines)) / "t.csv"
    np.testing.assert_allclose(scenes(table)["a"].boxes, BOXES)
    np.testing.assert_allclose([box for _, box in queries(table)], BOXES)


@pytest.mark.parametrize("read", [scenes, queries])
def test_sizes_under_the_names_of_corners_are_not_sorted_into_boxes(read, tmp_path):
    text = "image,phrase,x1,y1,x2,y2\na.png,a,20,6,12,8\na.png,b,60,20,10,10"
    with pytest.raises(UserError, match="2 of its 2 boxes have their corners swapped"):
        read(dataset(tmp_path, "t.csv", text) / "t.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", "<TrackMate/>", "<trackmate> is the root of neither"),
        ("a.json", {"objects": []}, "not COCO, LabelMe"),
        ("a.txt", "0 30 20 10 10", "or YOLO's class, centre and size in fractions"),
        ("e.json", studio({"rle": [1]}), "region 1: brush strokes are not read"),
        ("e.json", [{"data": {"image": "a.png"}, "annotations": []}], "nobody has labelled it"),
    ],
)
def test_labels_that_are_not_understood_never_count_as_none(name, content, message, tmp_path):
    assert message in counts(dataset(tmp_path, name, content))["a"]


def test_what_is_not_used_is_named(tmp_path, caplog):
    dataset(tmp_path, "t.csv", "image,x,y,cell_category\na.png,1,1,live")
    noise(tmp_path / "b.png", 1)
    assert counts(tmp_path) == {"a": 1}
    assert "--columns category=cell_category" in caplog.text
    assert "1 image(s) are not used, as the labels do not list them" in caplog.text

    (tmp_path / "a.txt").write_text("1 1\n2 2")
    (tmp_path / "a.csv").write_text("x,y\n")
    (tmp_path / "b.roi").touch()
    found = counts(tmp_path)
    assert found["a"] == 2 and "b.roi is of a kind that is not read" in found["b"]
    assert "2 label file(s) are not used" in caplog.text


def test_yolo_lists_its_splits_and_needs_no_file_for_an_empty_image(tmp_path):
    for seed, name in enumerate("abc"):
        noise(tmp_path / "images" / f"{name}.png", seed)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text("1 .5 .5 .2 .2")
    (tmp_path / "labels/c.txt").write_text("")
    (tmp_path / "data.yaml").write_text("train: fit.txt\nval: held.txt\nnames: [dust, seed]")
    (tmp_path / "fit.txt").write_text("./images/a.png\n./images/b.png\n")
    (tmp_path / "held.txt").write_text("./images/c.png\n")
    splits = read_dataset(str(tmp_path), "seed")
    found = {name: [(len(s.points), s.problem) for s in split] for name, split in splits.items()}
    assert found == {"train": [(1, None), (0, None)], "val": [(0, None)]}


def test_an_images_name_may_sound_like_a_splits_or_a_masks(tmp_path):
    names = ["a", "a_mask", "train_1"]
    for number, name in enumerate(names, 1):
        noise(tmp_path / f"{name}.png", number)
        (tmp_path / f"{name}.txt").write_text("0 .5 .5 .2 .2\n" * number)
    assert counts(tmp_path) == {"a": 1, "a_mask": 2, "train_1": 3}


def test_a_label_is_found_in_any_unicode_form(tmp_path):
    noise(tmp_path / "cafe\u0301.png", 0)
    (tmp_path / "caf\xe9.txt").write_text("1 1")
    assert list(counts(tmp_path).values()) == [1]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_labels_drawn_before_an_exif_rotation_are_turned(orientation, tmp_path):
    image, exif = Image.new("L", SIZE), Image.Exif()
    image.paste(255, BOXES[1])
    exif[0x0112] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    content = {"imageWidth": 80, "imageHeight": 40, "shapes": [{"points": ring(*BOXES[1])}]}
    (tmp_path / "a.json").write_text(json.dumps(content))

    # A quarter turn shows in the labels, which fit only the stored image.
    found = scenes(tmp_path, frame="stored" if orientation < 5 else None)["a"]
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    assert found.boxes.tolist() == [list(upright.getbbox())]


def test_labels_that_fit_either_way_need_an_option(tmp_path):
    content = {"imageWidth": 80, "imageHeight": 40, "shapes": [{"points": ring(*BOXES[0])}]}
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", SIZE).save(dataset(tmp_path, "a.json", content) / "a.png", exif=exif)
    assert "give --label_frame" in counts(tmp_path)["a"]
    assert scenes(tmp_path, frame="upright")["a"].boxes.tolist() == BOXES[:1]


PLACES = [(8, 8), (30, 10), (50, 30), (70, 12), (20, 30)]


def painted(mode, ground, colours, radius=2, scale=1):
    image = Image.new(mode, (SIZE[0] * scale, SIZE[1] * scale), ground)
    for number, (x, y) in enumerate(PLACES):
        place = (x + 0.5) * scale - 0.5, (y + 0.5) * scale - 0.5
        colour = colours[number % len(colours)]
        if radius:
            ImageDraw.Draw(image).circle(place, radius * scale, fill=colour)
        else:
            image.putpixel((x, y), colour)
    return image.resize(SIZE, Image.Resampling.LANCZOS)


def blurred():
    return ndimage.gaussian_filter(np.asarray(painted("F", 0, [1.0], radius=0)), 2)


MASKS = {
    "black on white.png": lambda: painted("L", 255, [0]),
    "colours on white.png": lambda: painted("RGB", "white", ["yellow", "black", "navy"]),
    "on grey.png": lambda: painted("RGB", (60, 60, 60), ["red", "black"]),
    "black on a clear layer.png": lambda: painted("RGBA", (0, 0, 0, 0), ["black"]),
    "soft brush.png": lambda: painted("RGB", "black", ["red", (0, 0, 110)], scale=4),
    "soft layer.png": lambda: painted("RGBA", (0, 0, 0, 0), ["red", "black"], scale=4),
    "dark dots.jpg": lambda: painted("RGB", "black", ["white", (90, 90, 90)]),
    "on white.jpg": lambda: painted("RGB", "white", ["red", "black"]),
    "rimmed.png": lambda: Image.fromarray(
        np.maximum(painted("RGB", 0, ["red"], radius=4), painted("RGB", 0, ["white"]))
    ),
    "classes.png": lambda: painted("L", 0, [1, 2], radius=0),
    "palette.gif": lambda: painted("RGB", "black", ["red", "navy"]).quantize(),
    "numbers.png": lambda: painted("L", 0, [1, 2, 3, 100, 255], radius=5),
    "numbers.tif": lambda: np.asarray(painted("I", 0, [1, 2, 300, 70000, 5], radius=5), np.int64),
    "density.tif": blurred,
}


def marked(root, name, mask):
    noise(root / "images/a.png", 0, SIZE)
    path = root / "masks" / f"a_mask.{name.partition('.')[2]}"
    path.parent.mkdir()
    tifffile.imwrite(path, mask) if isinstance(mask, np.ndarray) else mask.save(path)
    return root


@pytest.mark.parametrize("name", MASKS)
def test_dots_and_masks_of_any_colour(name, tmp_path):
    found = scenes(marked(tmp_path, name, MASKS[name]()))["a"].points
    np.testing.assert_allclose(sorted(found.tolist()), np.add(sorted(PLACES), 0.5), atol=0.75)


def test_a_mask_tells_touching_objects_apart_and_keeps_a_divided_one_whole(tmp_path):
    cells = np.arange(1, 33, dtype=np.uint16).reshape(4, 8).repeat(10, 0).repeat(10, 1)
    cells[:10, 4:6] = 0
    assert counts(marked(tmp_path / "gap", "a.tif", cells)) == {"a": 32}
    cells[:10, 4:6] = 1
    assert counts(marked(tmp_path / "full", "a.tif", cells)) == {"a": 32}
