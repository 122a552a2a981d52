"""How memory and time grow with a run's length, with the evaluation set, and with CoMMA's batch.

The recipes run their `smoke` presets on generated data: a small model leaves a leak nothing to hide
behind.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import sys
import tempfile
import time
from pathlib import Path

from common.monitor import read_metrics
from common.reporting.timing import peak_memory_gb

from .comma import comma_head
from .speed import seconds_of
from .workload import best_device, own_process

RECIPES = {
    "counting": "object_counting",
    "grounding": "visual_grounding",
    "depth": "depth_estimation",
    "action": "action_recognition",
    "narration": "narration_grounding --scores pointing",
    "template": "image_classification",
}
_STEPS, _SAMPLES = 1000, 100


def launch(recipe: str, flags: str, folder: Path) -> float:
    """Run a recipe in this process, and return its processor seconds."""
    script, *more = RECIPES[recipe].split()
    sys.argv = [script, "--config", "smoke", *more, *flags.split(), "--output_dir", str(folder)]
    main, start = importlib.import_module(f"recipes.{script}").main, time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        main()
    return time.process_time() - start


def train(recipe: str, folder: Path) -> list[float]:
    """Return the peak GB after a fifth of the steps and after all, which save and evaluate."""
    every = " ".join(f"--{name}_every {_STEPS // 10}" for name in ("log", "eval", "save"))
    launch(recipe, f"--max_steps {_STEPS} {every}", folder)
    peaks = {
        row["step"]: row["peak_memory_gb"]
        for row in read_metrics(folder)
        if row["split"] == "train"
    }
    return [peaks[_STEPS // 5], peaks[_STEPS]]


def evaluate(recipe: str, folder: Path) -> list[float]:
    """Return the seconds and peak GB of `--mode eval`, for few samples and ten times as many."""
    figures = []
    for count in (_SAMPLES, 10 * _SAMPLES):
        size = (
            f"--demo_size {count + 1} --val_size {count}"
            if recipe == "template"
            else f"--demo_held_out {count}"
        )
        flags = f"--mode eval --split val {size}"
        launch(recipe, flags, folder)  # this one also generates the data
        figures += [launch(recipe, flags, folder), peak_memory_gb(best_device())]
    return figures


def large_batch(size: int) -> tuple[float, float]:
    return seconds_of(comma_head(best_device(), size), best_device()), peak_memory_gb(best_device())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=RECIPES, default=list(RECIPES), help="recipes to run"
    )
    parser.add_argument("--comma_batch", type=int, default=512, help="0 leaves that step out")
    arguments = parser.parse_args()
    titles = [f"GB at step {step}" for step in (_STEPS // 5, _STEPS)]
    titles += [
        f"{unit}, {count} eval" for count in (_SAMPLES, 10 * _SAMPLES) for unit in ("CPU s", "GB")
    ]
    print(f"{'recipe':<12}" + "".join(f"{title:>18}" for title in titles))
    for recipe in arguments.only:
        figures = []
        with tempfile.TemporaryDirectory() as scratch:
            for part in (train, evaluate):
                with own_process() as process:
                    figures += process.submit(part, recipe, Path(scratch)).result()
        print(f"{recipe:<12}" + "".join(f"{figure:>18.3f}" for figure in figures), flush=True)
    if arguments.comma_batch:
        with own_process() as process:
            seconds, memory = process.submit(large_batch, arguments.comma_batch).result()
        print(f"CoMMA's head at batch {arguments.comma_batch}: {seconds:.0f} s, {memory:.2f} GB")


if __name__ == "__main__":
    main()
