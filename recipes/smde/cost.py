"""What one picture costs through each output: parameters, multiply-adds and frames per second."""

from __future__ import annotations

import statistics
import time

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from common.nn.convolution import plainly

from .model import DepthModel


@torch.no_grad()
def measure_cost(model: DepthModel, output: str, most_seconds: float) -> dict[str, float]:
    """Timing ends after 1,000 runs, once the last 100 vary by under 0.5%, or after `most_seconds`."""
    device = next(model.parameters()).device
    image = torch.rand(1, 3, model.config.height, model.config.width, device=device)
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

    def run() -> float:
        start = time.perf_counter()
        model(image, image, output).sum().item()  # reading a number waits for the device
        return time.perf_counter() - start

    times = [run(), run()][1:]  # the first is a warm-up
    while len(times) < 1000 and sum(times) < most_seconds:
        times.append(run())
        if len(times) >= 100 and statistics.pstdev(times[-100:]) < 0.005 * statistics.fmean(
            times[-100:]
        ):
            break
    return {
        "parameters": sum(
            parameter.numel() for module in used for parameter in module.parameters(recurse=False)
        ),
        "multiply_adds": counter.get_total_flops() // 2,
        "frames_per_second": 1 / statistics.fmean(times[-100:]),
    }
