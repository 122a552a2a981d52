"""The same few phrases, written in each layout that the recipe reads."""

import json
import pickle

import datasets
import numpy as np
import torch
from PIL import Image

SIZE = (60, 40)
# Picture, box as x1, y1, x2, y2, and its phrases.
OBJECTS = [
    ("a.png", (4, 6, 20, 30), ["left cup", "the café's cup, empty"]),
    ("a.png", (30, 10, 58, 22), ["a plate"]),
    ("b é.png", (20, 20, 31, 39), ["dog"]),
]
EXPECTED = [(name, phrase, box) for name, box, phrases in OBJECTS for phrase in phrases]


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def pictures(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(["a.png", "b é.png"]):
        pixels = np.random.default_rng(number).integers(0, 256, (*SIZE[::-1], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / name)
    return folder


def index(root, dataset="unc", splits=("val",), images="data/other/images/mscoco/images/train2014"):
    pictures(root / images)
    folder = root / "split" / "data" / dataset
    folder.mkdir(parents=True)
    rows = [
        (name, np.float32(box), phrase)
        if dataset == "flickr"
        else (
            name,
            "mask.pth",
            list(box) if dataset == "referit" else xywh(box),
            phrase,
            [("r1", ["none"])],
        )
        for name, phrase, box in EXPECTED
    ]
    for split in splits:
        torch.save(rows, folder / f"{dataset}_{split}.pth", _use_new_zipfile_serialization=False)
    (folder / "corpus.pth").write_bytes(b"not needed")
    return root


def refs(root):
    pictures(root / "images/mscoco/images/train2014")
    (root / "refcocog").mkdir()
    instances = {
        "images": [
            {"id": number, "file_name": name} for number, (name, _, _) in enumerate(OBJECTS)
        ],
        "annotations": [
            {"id": 10 + number, "bbox": xywh(box)} for number, (_, box, _) in enumerate(OBJECTS)
        ],
    }
    (root / "refcocog" / "instances.json").write_text(json.dumps(instances))
    rows = [
        {
            "image_id": n,
            "ann_id": 10 + n,
            "split": "val",
            "file_name": "_",
            "sentences": [{"sent": p} for p in phrases],
        }
        for n, (_, _, phrases) in enumerate(OBJECTS)
    ]
    (root / "refcocog" / "refs(umd).p").write_bytes(pickle.dumps(rows, 0))
    return root


def hub_paths(root):
    """The columns of jxu124/refcoco."""
    pictures(root / "train2014")
    rows = [
        {"ref_id": 1, "ann_id": 1, "sent_ids": [1], "file_name": "_", "split": "val"}
        | {"captions": phrases, "image_path": f"coco/train2014/{name}", "bbox": list(box)}
        for name, box, phrases in OBJECTS
    ]
    datasets.Dataset.from_list(rows).to_parquet(root / "data" / "validation-00000-of-00001.parquet")
    return root


def hub_pixels(root):
    """The columns of lmms-lab/RefCOCO."""
    folder = pictures(root / "elsewhere")
    rows = [
        {
            "question_id": "1",
            "question": "Describe the region.",
            "segmentation": [0.0],
            "iscrowd": 0,
        }
        | {
            "image": {"bytes": (folder / name).read_bytes()},
            "answer": phrases,
            "bbox": xywh(box),
            "file_name": name,
        }
        for name, box, phrases in OBJECTS
    ]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table.to_parquet(root / "data" / "val-00000-of-00001.parquet")
    return root


def table(root, header="x1,y1,x2,y2", cells=lambda box: ",".join(map(str, box))):
    pictures(root / "images")
    lines = [
        f"image,phrase,{header}",
        *(f'{name},"{phrase}",{cells(box)}' for name, phrase, box in EXPECTED),
    ]
    (root / "val.csv").write_text("\n".join(lines), encoding="utf-8")
    return root / "val.csv"
