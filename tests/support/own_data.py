"""Small datasets as users lay them out."""

import numpy as np
from PIL import Image


def noise(path, seed, size=(32, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def classes(root, count, first_seed=0, labels=("cat", "dog")):
    """A folder for each class."""
    for number in range(count):
        noise(
            root / labels[number % len(labels)] / f"{first_seed + number}.png", first_seed + number
        )
    return root


def boxed(root, count, first_seed=0, inner="", objects=(("cell", 2),)):
    """Pascal VOC, in images/INNER and annotations/INNER."""
    box = "<bndbox><xmin>{0}</xmin><ymin>4</ymin><xmax>{1}</xmax><ymax>12</ymax></bndbox>"
    entries = [
        f"<object><name>{label}</name>{box.format(4 * place, 4 * place + 6)}</object>"
        for label, number in objects
        for place in range(number)
    ]
    (root / "annotations" / inner).mkdir(parents=True, exist_ok=True)
    for seed in range(first_seed, first_seed + count):
        noise(root / "images" / inner / f"{seed}.png", seed)
        (root / "annotations" / inner / f"{seed}.xml").write_text(
            f"<annotation>{''.join(entries)}</annotation>"
        )
    return root


def phrases(root, seeds, phrase="a square", box="4,4,20,20", column="split", marks=None):
    """A grounding table with a row for each seed."""
    lines = ["image,phrase,x1,y1,x2,y2" + (f",{column}" if marks else "")]
    for number, seed in enumerate(seeds):
        noise(root / f"{seed}.png", seed)
        lines.append(f"{seed}.png,{phrase},{box}" + (f",{marks[number]}" if marks else ""))
    (root / "phrases.csv").write_text("\n".join(lines), encoding="utf-8")
    return root / "phrases.csv"


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
