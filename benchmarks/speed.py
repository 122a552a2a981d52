"""Time each workload in fp32, in a process of its own, with the yardstick beside it."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from common.files import write_json
from common.timing import peak_memory_gb

from .workloads import WORKLOADS, Work, yardstick


def median_seconds(work: Work, device: torch.device) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # the first is a warm-up


def measure(name: str) -> dict[str, Any]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seconds = median_seconds(WORKLOADS[name](device), device)
    memory = peak_memory_gb(device)  # before the yardstick adds its own
    unit = median_seconds(yardstick(device), device)
    return {"workload": name, "seconds": seconds, "yardsticks": seconds / unit, "peak_gb": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="workloads to run")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments, rows = parser.parse_args(), []
    print(f"{'workload':<20}{'seconds':>10}{'yardsticks':>12}{'peak GB':>10}")
    for name in arguments.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(measure, name).result())
        print("{workload:<20}{seconds:>10.3f}{yardsticks:>12.2f}{peak_gb:>10.2f}".format(**rows[-1]), flush=True)
    if arguments.json:
        write_json(arguments.json, rows)


if __name__ == "__main__":
    main()
