"""Time before the first step: `--help`, a long table, and checking images at a start and resume."""

from __future__ import annotations

import argparse
import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from common.reporting.timing import peak_memory_gb
from recipes.__main__ import SCRIPTS

from .workload import own_process


def measure_help() -> dict[str, float]:
    """Return the time of each script's `--help` over that of the bare imports, taken in turn."""

    def seconds(*words: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, capture_output=True)
        return time.perf_counter() - start

    def ratio(script: Path) -> float:
        return seconds(str(script), "--help") / seconds(
            "-c", "import torch, torchvision, accelerate"
        )

    return {
        name: statistics.median(ratio(path) for _ in range(5)) for name, path in SCRIPTS.items()
    }


def measure(rows: int) -> tuple[float, float]:
    """Return the processor seconds and the GB that reading adds to the imports."""
    import datasets  # noqa: F401

    from recipes.vltvg.data import train_and_val
    from recipes.vltvg.readers import Layout, read_dataset

    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "phrases.csv")
        for number in range(100):
            Image.new("RGB", (640, 480), (number, 0, 0)).save(table.with_name(f"{number}.png"))
        with table.open("w") as file:
            file.write("image,phrase,x1,y1,x2,y2\n")
            file.writelines(
                f"{n % 100}.png,thing number {n},{n % 300},20.5,400,410\n" for n in range(rows)
            )
        before, start = peak_memory_gb(torch.device("cpu")), time.process_time()
        splits = read_dataset(str(table), Layout(None, None, None, False))
        assert (
            sum(map(len, train_and_val(splits, ("train", "val"), str(table), 0.1, False))) == rows
        )
        return time.process_time() - start, peak_memory_gb(torch.device("cpu")) - before


def measure_resume(images: int) -> list[tuple[float, float]]:
    """Return the wall and processor seconds of counting's checks, at a start and at a resume."""
    from common.options import RunOptions
    from common.run import Run
    from recipes.loca import data
    from recipes.loca.model import LocaConfig

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        _write_voc(Path(scratch, "data"), images)
        times = []
        for _ in range(2):
            with Run(RunOptions(output_dir=f"{scratch}/run")):
                wall, processor = time.perf_counter(), time.process_time()
                splits = data.read_splits(f"{scratch}/data", None, 0.2, training=True)
                datasets = [
                    data.CountingDataset(data.checked(s, None, False), LocaConfig(), 3)
                    for s in splits.values()
                ]
                assert sum(len(dataset.contents) for dataset in datasets) == images
                times.append((time.perf_counter() - wall, time.process_time() - processor))
        return times


def _write_voc(root: Path, images: int) -> None:
    """JPEGs of 640x480 and about 100 kB, as photographs are, with three boxes each."""
    grain = np.random.default_rng(0).integers(0, 256, (120, 160, 3), dtype=np.uint8)
    Image.fromarray(grain).resize((640, 480)).save(encoded := io.BytesIO(), "JPEG")
    corners = "<xmin>9</xmin><ymin>9</ymin><xmax>50</xmax><ymax>50</ymax>"
    box = f"<object><name>cell</name><bndbox>{corners}</bndbox></object>"
    for folder in ("images", "annotations"):
        (root / folder).mkdir(parents=True)
    for number in range(images):
        (root / "images" / f"{number}.jpg").write_bytes(encoded.getvalue() + str(number).encode())
        (root / "annotations" / f"{number}.xml").write_text(f"<annotation>{3 * box}</annotation>")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="*", type=int, default=[100_000, 1_000_000], help="the tables' lengths"
    )
    parser.add_argument("--images", type=int, default=20_000, help="how many images are checked")
    arguments = parser.parse_args()
    for name, ratio in measure_help().items():
        print(f"{name} --help: {ratio:.2f} times the bare imports", flush=True)

    with own_process() as process:
        times = process.submit(measure_resume, arguments.images).result()
    for name, (wall, processor) in zip(("first start", "resume"), times, strict=True):
        print(f"{arguments.images:,} images, {name}: {wall:.1f} s, {processor:.1f} CPU seconds")

    print(f"{'rows':>10}{'CPU seconds':>14}{'added GB':>10}")
    for rows in arguments.rows:
        with own_process() as process:
            seconds, memory = process.submit(measure, rows).result()
        print(f"{rows:>10,}{seconds:>14.1f}{memory:>10.2f}", flush=True)


if __name__ == "__main__":
    main()
