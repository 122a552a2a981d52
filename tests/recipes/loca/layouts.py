"""The same few pictures, written in each layout that the recipe reads."""

import json

import numpy as np
from PIL import Image, ImageDraw

SIZE = (60, 40)
BOXES = {
    "a": [[4, 4, 15, 15], [30, 10, 41, 21]],
    "b é": [[20, 20, 31, 31]],
    "empty": [],
    "d": [[40, 2, 51, 13]],
}


def centres(boxes):
    return [[(x1 + x2) / 2, (y1 + y2) / 2] for x1, y1, x2, y2 in boxes]


def discs(size, seed, step=20, side=10):
    """Return an image of dark discs near the cells of a grid, and their centres [N, 2]."""
    rng = np.random.default_rng(seed)
    grid = np.meshgrid(*(np.arange(step // 2, length - step // 2 + 1, step) for length in size))
    cells = np.stack(grid, -1).reshape(-1, 2)
    cells = cells[rng.random(len(cells)) < 0.7]
    room = (step - side) // 4
    places = cells + rng.integers(-room, room + 1, cells.shape)
    image = Image.new("RGB", size, (230, 230, 230))
    for place in places.tolist():
        ImageDraw.Draw(image).circle(place, side // 2, fill=(120, 40, 140))
    return image, places + 0.5


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def pictures(folder):
    folder.mkdir(parents=True)
    (folder / ".DS_Store").write_bytes(b"\0")
    (folder / "._a.PNG").write_bytes(b"\0")
    for number, name in enumerate(BOXES):
        pixels = np.random.default_rng(number).integers(0, 256, (*SIZE[::-1], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{name}.PNG")


def fsc147(root):
    pictures(root / "images_384_VarV2")
    records = {
        f"{name}.PNG": {
            "points": centres(boxes),
            "box_examples_coordinates": [
                [[x1, y1], [x1, y2], [x2, y2], [x2, y1]] for x1, y1, x2, y2 in boxes
            ],
        }
        for name, boxes in BOXES.items()
    }
    write(root / "annotation_FSC147_384.json", json.dumps(records))
    write(
        root / "Train_Test_Val_FSC_147.json",
        json.dumps({"train": list(records), "val": [], "test_coco": []}),
    )
    return root


def carpk(root):
    data = root / "CARPK_devkit" / "data"
    pictures(data / "Images")
    write(data / "ImageSets" / "train.txt", "\r\n".join(BOXES) + "\r\n\r\n")
    write(data / "ImageSets" / "test.txt", "a\n")
    for name, boxes in BOXES.items():
        write(
            data / "Annotations" / f"{name}.txt",
            "".join("{} {} {} {} 1\n".format(*box) for box in boxes),
        )
    return root


def voc(root):
    pictures(root / "JPEGImages")
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    entry = "<object><name>{}</name><bndbox>" + corners + "</bndbox></object>"
    size = "<size><width>{}</width><height>{}</height></size>".format(*SIZE)
    for name, boxes in BOXES.items():
        objects = "".join(entry.format("cell", *box) for box in boxes)
        if name == "d":
            objects += entry.format("dust", 1, 1, 3, 3)
        write(root / "Annotations" / f"{name}.xml", f"<annotation>{size}{objects}</annotation>")
    return root


def coco(root):
    pictures(root / "train2017")
    content = {
        "images": [
            {"id": n, "file_name": f"{name}.PNG", "width": 60, "height": 40}
            for n, name in enumerate(BOXES)
        ],
        "annotations": [
            {"image_id": number, "category_id": 7, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for number, boxes in enumerate(BOXES.values())
            for x1, y1, x2, y2 in boxes
        ],
        "categories": [{"id": 7, "name": "cell"}],
    }
    write(root / "annotations" / "instances_train2017.json", json.dumps(content))
    write(root / "annotations" / "captions_train2017.json", '{"images": [], "annotations": []}')
    return root


def dots(root, radius=0):
    pictures(root / "images")
    (root / "annotations").mkdir()
    for name, boxes in BOXES.items():
        mask = np.zeros(SIZE[::-1], np.uint8)
        for x, y in np.array(centres(boxes), int).reshape(-1, 2):
            mask[y - radius : y + radius + 1, x - radius : x + radius + 1] = 1
        Image.fromarray(mask).save(root / "annotations" / f"{name}.png")
    return root


def painted_dots(root):
    return dots(root, radius=2)


def row_per_object(root):
    pictures(root / "images")
    lines = [
        f"images/{name}.PNG,{','.join(map(str, box))}"
        for name, boxes in BOXES.items()
        for box in boxes or [[]]
    ]
    write(root / "labels.csv", "\n".join(["image,x1,y1,x2,y2", *lines]))
    return root / "labels.csv"


def row_per_picture(root):
    pictures(root / "images")
    rows = [
        {"image": f"images/{name}.PNG", "points": centres(boxes), "boxes": boxes}
        for name, boxes in BOXES.items()
    ]
    write(root / "labels.jsonl", "\n".join(map(json.dumps, rows)))
    return root / "labels.jsonl"


def split_folders(root):
    voc(root / "Training")
    for path in (voc(root / "Testing") / "JPEGImages").glob("[a-z]*"):
        Image.open(path).rotate(180).save(path)
    return root


ALL = [fsc147, carpk, voc, coco, dots, painted_dots, row_per_object, row_per_picture, split_folders]
