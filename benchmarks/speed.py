"""Time each workload in fp32, in a process of its own, with the yardstick beside it."""

from __future__ import annotations

import argparse
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from common.files import write_json
from common.timing import peak_memory_gb

from . import actionmae, comma, loca, smde, vltvg

Work = Callable[[], object]
# Each builds its model and inputs on a device, and returns the work of one repetition.
WORKLOADS: dict[str, Callable[[torch.device], Work]] = {
    name: build for task in (loca, vltvg, smde, actionmae, comma) for name, build in task.WORKLOADS.items()
}


def yardstick(device: torch.device) -> Work:
    """A forward and backward pass of a stock ResNet-50, the unit that makes machines comparable."""
    import torchvision

    model, images = torchvision.models.resnet50().to(device), torch.randn(8, 3, 224, 224, device=device)
    return lambda: model(images).sum().backward()


def operations(work: Work) -> int:
    """Return the floating-point operations in one repetition's convolutions, matrix products and attention."""
    from torch.utils import flop_counter

    def attention(passes: float) -> Callable[..., int]:
        def count(*shapes: Any, **settings: Any) -> int:
            query, key, value = shapes[:3] if passes == 1 else shapes[1:4]
            return int(passes * 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1]))

        return count

    def product(_: Any, left: Any, right: Any, **settings: Any) -> int:
        return int(2 * math.prod(left) * right[-1])

    aten = torch.ops.aten  # the counter knows only the GPU's fused attention, and no product in place
    more = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention(1),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(2.5),
        aten.baddbmm_: product,
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=more) as counter:
        work()
    return int(counter.get_total_flops())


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
    work = WORKLOADS[name](device)
    seconds = median_seconds(work, device)
    memory = peak_memory_gb(device)  # before the yardstick adds its own
    unit = median_seconds(yardstick(device), device)
    side = 2048 if device.type == "cpu" else 8192
    square = torch.rand(side, side, device=device)
    share = operations(work) / seconds / (2 * side**3 / median_seconds(lambda: square @ square, device))
    return {
        "workload": name,
        "seconds": seconds,
        "yardsticks": seconds / unit,
        "peak_gb": memory,
        "matmul_share": share,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="workloads to run")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments, rows = parser.parse_args(), []
    print(f"{'workload':<20}{'seconds':>10}{'yardsticks':>12}{'peak GB':>10}{'of matmul rate':>16}")
    for name in arguments.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(measure, name).result())
        line = "{workload:<20}{seconds:>10.3f}{yardsticks:>12.2f}{peak_gb:>10.2f}{matmul_share:>16.0%}"
        print(line.format(**rows[-1]), flush=True)
    if arguments.json:
        write_json(arguments.json, [{key: row[key] for key in row if key != "matmul_share"} for row in rows])


if __name__ == "__main__":
    main()
