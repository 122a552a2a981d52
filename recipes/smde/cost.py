"""What one image costs through each output: parameters, multiply-adds and frames per second."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from common.nn.convolution import plainly

from .inference import DepthEstimator


@torch.no_grad()
def measure_cost(
    model: DepthEstimator,
    output: str,
    most_seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Timing ends after 1,000 runs, after `most_seconds`, or once 100 runs vary by under 0.5%."""
    device = next(model.parameters()).device
    image = torch.rand(1, 3, model.config.height, model.config.width, device=device)

    # Count only the modules that this output runs.
    used: set[nn.Module] = set()
    hooks = [
        module.register_forward_pre_hook(lambda module, _: used.add(module))
        for module in model.modules()
    ]
    # The counter misses the CPU's fused attention.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), plainly():
        model(image, image, output)
    for hook in hooks:
        hook.remove()
    parameters = [own for module in used for own in module.parameters(recurse=False)]

    def run() -> float:
        start = clock()
        model(image, image, output).sum().item()  # reading a number waits for the device
        return clock() - start

    run()  # a warm-up
    times = [run()]
    while len(times) < 1000 and sum(times) < most_seconds:
        times.append(run())
        recent = times[-100:]
        if len(recent) == 100 and statistics.pstdev(recent) < 0.005 * statistics.fmean(recent):
            break

    return {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "multiply_adds": counter.get_total_flops() // 2,
        "frames_per_second": 1 / statistics.fmean(times[-100:]),
    }
