"""Generated files of the benchmarks' real sizes, and untrained weights of the papers' shapes."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from common.video import write_video

NTU_FRAMES = 84  # about the mean length of a clip
_SPLITS = ("train", "train", "train", "train", "val")
_SENTENCE = "the man in a red shirt on the left"


def photo(width: int, height: int, seed: int) -> Image.Image:
    """Blotches with grain, which compress about as badly as a photograph."""
    generator = np.random.default_rng(seed)
    blotches = generator.integers(20, 230, (height // 16, width // 16, 3), np.uint8)
    enlarged = Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)
    smooth = np.asarray(enlarged).clip(0, 245)
    return Image.fromarray(smooth + generator.integers(0, 10, smooth.shape, np.uint8))


def write_ntu_clip(paths: dict[str, Path], seed: int = 0) -> None:
    """Write a 1920x1080 AVI, 512x424 16-bit depth PNGs and a 512x424 infrared AVI, as asked."""
    _write_avi(paths["rgb"], np.asarray(photo(1920, 1080, seed)))
    if "ir" in paths:
        _write_avi(paths["ir"], np.asarray(photo(512, 424, seed + 1).convert("L").convert("RGB")))
    paths["depth"].mkdir()
    for number in range(NTU_FRAMES):
        depth = np.asarray(photo(512, 424, seed + number))[..., 0].astype(np.uint16) * 16
        Image.fromarray(depth).save(paths["depth"] / f"MDepth-{number:08d}.png", compress_level=1)


def _write_avi(path: Path, scene: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("mpeg4", 30)
        stream.height, stream.width = scene.shape[:2]
        stream.bit_rate = 2 * scene.size
        for shift in range(NTU_FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, shift, 1))))
        container.mux(stream.encode())


# Each of these fills a folder for a recipe, and returns the flags that train on it.


def counting(folder: Path) -> list[str]:
    """JPEGs of FSC147's usual size, with its mean number of objects."""
    lines = []
    for seed, split in enumerate(_SPLITS):
        photo(576, 384, seed).save(folder / f"{seed}.jpg")
        points = np.random.default_rng(seed).uniform(30, 350, (56, 2))
        boxes = np.concatenate([points[:3] - 20, points[:3] + 20], 1)
        labels = {"points": points.tolist(), "boxes": boxes.tolist(), "split": split}
        lines.append(json.dumps({"image": f"{seed}.jpg", **labels}))
    (folder / "labels.jsonl").write_text("\n".join(lines))
    untrained = ["--backbone", "resnet50", "--pretrained_backbone", "false"]
    return ["--data", str(folder / "labels.jsonl"), *untrained]


def grounding(folder: Path) -> list[str]:
    """JPEGs of COCO's usual size, and an export with ResNet-50 and BERT-base."""
    import transformers

    from recipes.vltvg.model import Vltvg, VltvgConfig

    lines = ["image,phrase,x1,y1,x2,y2,split"]
    for seed, split in enumerate(_SPLITS):
        photo(640, 480, seed).save(folder / f"{seed}.jpg")
        lines.append(f"{seed}.jpg,{_SENTENCE},200,100,400,350,{split}")
    (folder / "phrases.csv").write_text("\n".join(lines))

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(_SENTENCE.split()))]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    Vltvg(VltvgConfig(), tokenizer).save_pretrained(folder / "start")
    start = ["--weights", str(folder / "start"), "--freeze_epochs", "0"]
    return ["--data", str(folder / "phrases.csv"), *start]


def depth(folder: Path) -> list[str]:
    """Stereo sequences of KITTI's size, and the layers of VGG-19 that the loss uses."""
    from recipes.smde.loss import Perceptual

    for sequence, split in enumerate(("train", "val")):
        for side, view in enumerate(("left", "right")):
            frames = folder / "data" / split / "drive" / view
            frames.mkdir(parents=True)
            for number in range(5):
                photo(1242, 375, 100 * sequence + 10 * side + number).save(frames / f"{number}.png")
    (folder / "data" / "camera.yaml").write_text("fx: 721\ncx: 610\ncy: 173\nbaseline: 0.54\n")

    torch.save(Perceptual().state_dict(), folder / "vgg.pth")
    return ["--data", str(folder / "data"), "--pretrained_backbone", "false"]


def action(folder: Path) -> list[str]:
    """NTU's colour and depth, by two training subjects."""
    for seed, clip in enumerate(["S001C001P001R001A001", "S001C001P002R001A002"]):
        write_ntu_clip({"rgb": folder / f"{clip}_rgb.avi", "depth": folder / clip}, 100 * seed)
    return ["--data", str(folder), "--val_size", "1", "--pretrained_backbone", "false"]


def narration(folder: Path) -> list[str]:
    """Videos of the size that HowTo100M is usually stored at, and an export with S3D."""
    from recipes.comma.model import NarrationConfig, NarrationModel
    from recipes.comma.text import Dictionary

    lines = ["video,text,start,end,split"]
    for seed, split in enumerate(_SPLITS):
        scene = np.asarray(photo(454, 256, seed))
        frames = (Image.fromarray(np.roll(scene, shift, 1)) for shift in range(500))
        write_video(folder / f"{seed}.mp4", frames, 25, preset="veryfast")
        lines += [f"{seed}.mp4,{_SENTENCE},{start},{start + 5},{split}" for start in (0, 5, 10, 15)]
    (folder / "captions.csv").write_text("\n".join(lines))

    words = Dictionary.of([_SENTENCE], False)
    for name, encoder in {"comma": "s3d", "mil_nce": "s3d_plain"}.items():
        config = NarrationConfig(model=name, video_encoder=encoder)
        NarrationModel(config, words).save_pretrained(folder / name)
    return ["--data", str(folder / "captions.csv")]
