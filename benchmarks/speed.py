"""Time each workload in fp32, in a process of its own, beside plain PyTorch and the yardstick."""

from __future__ import annotations

import argparse
import atexit
import functools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from common.files import write_json
from common.nn.convolution import plainly
from common.reporting.timing import peak_memory_gb

from . import actionmae, comma, loca, smde, vltvg
from .workload import Work, best_device, own_process

_REPETITIONS = 5
# Each builds its model and inputs on a device, and returns the work of one repetition.
WORKLOADS: dict[str, Callable[..., Work]] = {
    name: build
    for task in (loca, vltvg, smde, actionmae, comma)
    for name, build in task.WORKLOADS.items()
}


def yardstick(device: torch.device) -> Work:
    """A forward and backward pass of a stock ResNet-50, the unit that makes machines comparable."""
    import torchvision

    model, images = (
        torchvision.models.resnet50().to(device),
        torch.randn(8, 3, 224, 224, device=device),
    )
    return lambda: model(images).sum().backward()


def operations(work: Work) -> int:
    """Return the floating-point operations in one repetition's products and convolutions."""
    from torch.utils import flop_counter

    def attention(passes: float) -> Callable[..., int]:
        def count(*shapes: Any, **settings: Any) -> int:
            query, key, value = shapes[:3] if passes == 1 else shapes[1:4]
            return int(passes * 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1]))

        return count

    def product(_: Any, left: Any, right: Any, **settings: Any) -> int:
        return int(2 * math.prod(left) * right[-1])

    aten = (
        torch.ops.aten
    )  # the counter knows only the GPU's fused attention, and no product in place
    more = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention(1),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(2.5),
        aten.baddbmm_: product,
        aten.addmm_: product,
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=more) as counter:
        work()
    return int(counter.get_total_flops())


def seconds_of(work: Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(work: Work, device: torch.device) -> float:
    return statistics.median(
        [seconds_of(work, device) for _ in range(1 + _REPETITIONS)][1:]
    )  # after a warm-up


def _tuned_device() -> torch.device:
    device = best_device()
    if device.type == "cuda":
        from common.engine.launch import tune_gpu

        tune_gpu(tf32=True)
    return device


def _cache_kernels_in(folder: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder


@functools.cache
def _built(name: str, compiled: bool) -> Work:
    return WORKLOADS[name](_tuned_device(), compiled=compiled)


def _repeat(name: str, compiled: bool) -> tuple[float, float]:
    return seconds_of(_built(name, compiled), best_device()), peak_memory_gb(best_device())


def _repeat_plainly(name: str) -> float:
    with plainly():
        return seconds_of(_built(name, False), best_device())


def _operations(name: str) -> int:
    return operations(_built(name, False))


@functools.cache
def _warm_yardstick() -> Work:
    work = yardstick(best_device())
    work()
    return work


def _yardstick_seconds() -> float:
    return seconds_of(_warm_yardstick(), best_device())


def _peak_rate() -> float:
    """Return the operations in a second of the faster of a large product and a convolution."""
    device = _tuned_device()
    side = 2048 if device.type == "cpu" else 8192
    square = torch.rand(side, side, device=device)
    maps = torch.rand(side // 256, 256, 64, 64, device=device).to(memory_format=torch.channels_last)
    kernels = torch.rand(256, 256, 3, 3, device=device).to(memory_format=torch.channels_last)

    works: list[Work] = [lambda: square @ square, lambda: torch.conv2d(maps, kernels, padding=1)]
    return max(operations(work) / median_seconds(work, device) for work in works for _ in range(4))


@functools.cache
def _yardstick_process() -> ProcessPoolExecutor:
    """Not the parent, whose peak memory a new process would inherit."""
    atexit.register(
        _yardstick_process.cache_clear
    )  # left to the interpreter's teardown, it prints a traceback
    return own_process()


def measure(name: str, compiled: bool = False) -> dict[str, Any]:
    """A shared machine's speed drifts, so the three processes take turns."""
    times, plain_times, units = [], [], []
    with tempfile.TemporaryDirectory() as empty, own_process() as process, own_process() as plain:
        process.submit(_cache_kernels_in, empty).result()
        first, _ = process.submit(_repeat, name, compiled).result()
        plain.submit(_repeat_plainly, name).result()
        for _ in range(_REPETITIONS):
            seconds, memory = process.submit(_repeat, name, compiled).result()
            times.append(seconds)
            plain_times.append(plain.submit(_repeat_plainly, name).result())
            units.append(_yardstick_process().submit(_yardstick_seconds).result())
        counted = None if compiled else process.submit(_operations, name).result()

    seconds = statistics.median(times)
    row = {
        "workload": name,
        "seconds": seconds,
        "yardsticks": seconds / statistics.median(units),
        "of_plain": seconds / statistics.median(plain_times),
        "peak_gb": memory,
    }
    if counted is None:
        return row | {"compile_seconds": first - seconds}
    return row | {"share_of_peak": counted / seconds / _best_rate()}


@functools.cache
def _best_rate() -> float:
    with own_process() as process:
        return process.submit(_peak_rate).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="workloads to run"
    )
    parser.add_argument(
        "--compile", action="store_true", help="as the recipes' --compile does, from an empty cache"
    )
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments, rows = parser.parse_args(), []
    title, last = ("compile seconds", "{compile_seconds:>17.0f}")
    if not arguments.compile:
        title, last = "of peak rate", "{share_of_peak:>17.0%}"
    print(f"{'workload':<20}{'seconds':>10}{'yardsticks':>12}{'of plain':>10}{'GB':>10}{title:>17}")
    for name in arguments.only:
        rows.append(measure(name, arguments.compile))
        line = "{workload:<20}{seconds:>10.3f}{yardsticks:>12.3f}{of_plain:>10.2f}{peak_gb:>10.2f}"
        line += last
        print(line.format(**rows[-1]), flush=True)
        if arguments.json:
            write_json(arguments.json, rows)


if __name__ == "__main__":
    main()
