"""The cost columns of docs/depth_methods.md: `python -m benchmarks.depth_methods [NAME ...]`.

Each method predicts one 192x640 image with random weights. On a CPU that is timed as one thread's
processor time, which other programs on the machine disturb less than they do the clock.
"""

from __future__ import annotations

import sys
import time
from typing import Any

import torch

from recipes.smde.cost import measure_cost
from recipes.smde.methods import find_method, method_names

SECONDS = 2.0  # for each row, or one run if that takes longer

ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in method_names() if name not in ("pretrained", "r_msfm")},
    "r_msfm3": ("r_msfm", {"recurrent_steps": 3}),
    "r_msfm6": ("r_msfm", {}),
    "r_msfm6x": ("r_msfm", {"architecture": "resnet50"}),
}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    torch.set_num_threads(1)
    clock = time.perf_counter if on_gpu else time.process_time

    for name in sys.argv[1:] or ROWS:
        method, settings = ROWS[name]
        kind = find_method(method)
        model = kind(kind.config_class(height=192, width=640, **settings))
        model.eval().to("cuda" if on_gpu else "cpu")

        cost = measure_cost(model, model.outputs[-1], SECONDS, clock)
        print(
            f"{name:14} {cost['parameters'] / 1e6:6.1f} M parameters "
            f"{cost['multiply_adds'] / 1e9:6.1f} G multiply-adds "
            f"{cost['frames_per_second']:7.2f} frames per second",
            flush=True,
        )


if __name__ == "__main__":
    main()
