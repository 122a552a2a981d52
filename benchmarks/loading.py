"""A loader worker's processor time for one training sample, on generated files of real sizes."""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from common.engine.loading import Collate, Request, Samples, load

from .samples import photo, write_ntu_clip

Loader = tuple[Samples, Collate | None]


def _kitti(folder: Path, cached: bool, zoomed: bool) -> Loader:
    from recipes.smde.camera import kitti_camera
    from recipes.smde.data import TrainingSet
    from recipes.smde.frame import Frame
    from recipes.smde.model import DepthConfig, Needs
    from recipes.smde.transforms import Augmentation

    paths = [folder / f"{number}.png" for number in range(4)]
    for seed, path in enumerate(paths):
        photo(1242, 375, seed).save(path)
    frames = [Frame("", "", paths[0], kitti_camera(), paths[1], previous=paths[2], next=paths[3])]
    size, needs, changes = (
        (192, 640),
        Needs(("previous", "next", "other"), False, 3, True),
        Augmentation(),
    )
    if zoomed:
        size, needs, changes = (
            (384, 1280),
            Needs(("other",), True),
            Augmentation("swap", "gamma", 192, 640),
        )
    cache = folder / "cache" if cached else None
    return TrainingSet(frames, DepthConfig("", *size), needs, changes, cache, on_device=True), None


def kitti_monodepth2(folder: Path, cached: bool) -> Loader:
    """Four 1242x375 PNGs to 192x640, with the target's pyramid."""
    return _kitti(folder, cached, zoomed=False)


def kitti_sdfa_net(folder: Path, cached: bool) -> Loader:
    """A pair of them, zoomed and cropped to 192x640."""
    return _kitti(folder, cached, zoomed=True)


def ntu(folder: Path, cached: bool) -> Loader:
    """16 frames each of 1920x1080 colour, and of 512x424 depth and infrared."""
    from recipes.actionmae import data
    from recipes.actionmae.clip import Clip, Stream
    from recipes.actionmae.config import ActionMaeConfig
    from recipes.actionmae.transforms import Augmentation

    paths = {"rgb": folder / "rgb.avi", "depth": folder / "depth", "ir": folder / "ir.avi"}
    write_ntu_clip(paths)
    config = ActionMaeConfig(("wave", "sit"), ("rgb", "depth", "ir"), framing="ntu")
    decoder = data.Decoder(config, folder / "cache", keep_frames=cached)
    clip = Clip("clip", "clip", {modality: Stream(path) for modality, path in paths.items()})
    clips = decoder.checked([clip], config.modalities, skip_bad=False, labelled=False)
    return data.ClipDataset(clips, decoder, Augmentation()), data.collate


LOADERS: dict[str, Callable[[Path, bool], Loader]] = {
    f.__name__: f for f in (kitti_monodepth2, kitti_sdfa_net, ntu)
}


def size_of(batch: Any) -> int:
    if isinstance(batch, Mapping | list | tuple):
        return sum(map(size_of, batch.values() if isinstance(batch, Mapping) else batch))
    return batch.nbytes if isinstance(batch, torch.Tensor) else 0


def measure(name: str, cached: bool, epochs: int) -> tuple[float, float]:
    """Return the mean milliseconds and megabytes of a sample from the second epoch on."""
    with tempfile.TemporaryDirectory() as scratch:
        samples, collate = LOADERS[name](Path(scratch), cached)
        requests = [Request(epoch, [0]) for epoch in range(1 + epochs)]
        with load(samples, requests, collate, 0, 0, torch.device("cpu")) as batches:
            next(batches)
            start = time.process_time()
            sizes = [size_of(batch) for _, batch in batches]
            return 1000 * (time.process_time() - start) / epochs, sum(sizes) / epochs / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=LOADERS, default=list(LOADERS), help="loaders to run"
    )
    torch.set_num_threads(1)  # as in a worker
    print(f"{'sample':<20}{'ms, no cache':>14}{'ms, cached':>12}{'MB sent':>10}")
    for name in parser.parse_args().only:
        (plain, _), (cached, megabytes) = measure(name, False, 5), measure(name, True, 50)
        print(f"{name:<20}{plain:>14.0f}{cached:>12.1f}{megabytes:>10.1f}", flush=True)


if __name__ == "__main__":
    main()
