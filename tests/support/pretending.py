"""`python -m tests.support.pretending FOLDER`: run FOLDER/jobs.json on the pretend CUDA device.

Each job's folder gets `device.json`, with what its last step asked of the device.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

from common.engine.updates import Updater
from common.run import Run

from . import jobs, pretend_cuda
from .inputs import evaluating, predicting
from .recipes import Recipe


def watch_steps(seen):
    steps, update = Run.steps, Updater.update
    start = {}

    def watched(run, *arguments, **settings):
        for step in steps(run, *arguments, **settings):
            start.update(waits=pretend_cuda.waits.copy(), launches=pretend_cuda.kernels.total())
            seen["updates"] = 0 if step.batches else seen.get("updates")
            yield step

    def updated(*arguments):
        terms = update(*arguments)
        waits = pretend_cuda.waits - start["waits"]
        seen["waits"] = [f"{line} {why}" for line, why in waits.elements()]
        seen["launches"] = pretend_cuda.kernels.total() - start["launches"]
        seen["updates"] += 1
        return terms

    mock.patch.object(Run, "steps", watched).start()
    mock.patch.object(Updater, "update", updated).start()


def use(recipe, folder):
    """Train, resume, evaluate and predict."""

    def run(*flags, output):
        jobs.run(recipe.module, *flags, "--num_workers", 0, output=output, gpu=True)

    for steps in (1, 3):  # a launch's first step may still move frozen weights to the device
        run(*recipe.flags, "--max_steps", steps, "--eval_every", 0, output=folder)
    run(*evaluating(recipe, folder), output=folder / "eval")
    run(*predicting(recipe, folder), output=folder / "predict")


def main(root):
    pretend_cuda.install()
    watch_steps(seen := {})
    for name, (module, flags) in json.loads((root / "jobs.json").read_text()).items():
        seen.clear()
        pretend_cuda.doubles.clear()
        try:
            use(Recipe(module, (), tuple(flags), name), root / name)
        except Exception:
            seen["error"] = traceback.format_exc()
        seen["float64"] = sorted({line for line, _ in pretend_cuda.doubles})
        (root / name).mkdir(exist_ok=True)
        (root / name / "device.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # torch would crash in tearing down the patched hooks
