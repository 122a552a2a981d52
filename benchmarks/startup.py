"""Time and memory from a grounding table to checked samples, as the table grows. Its rows share 100 pictures."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

from common.reporting.timing import peak_memory_gb

from .workload import own_process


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
            file.writelines(f"{n % 100}.png,thing number {n},{n % 300},20.5,400,410\n" for n in range(rows))
        before, start = peak_memory_gb(torch.device("cpu")), time.process_time()
        splits = read_dataset(str(table), Layout(None, None, None, False))
        assert sum(map(len, train_and_val(splits, ("train", "val"), str(table), 0.1, False))) == rows
        return time.process_time() - start, peak_memory_gb(torch.device("cpu")) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000], help="the tables' lengths")
    print(f"{'rows':>10}{'CPU seconds':>14}{'added GB':>10}")
    for rows in parser.parse_args().rows:
        with own_process() as process:
            seconds, memory = process.submit(measure, rows).result()
        print(f"{rows:>10,}{seconds:>14.1f}{memory:>10.2f}", flush=True)


if __name__ == "__main__":
    main()
