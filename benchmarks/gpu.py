"""Time the papers' presets on a GPU: the recipes' own loops, on generated files of real sizes."""

from __future__ import annotations

import argparse
import importlib
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from accelerate.utils import send_to_device

from common.engine.feeding import Feeder
from common.engine.loading import Request
from common.files import write_json
from common.nn.convolution import plainly
from common.run import Run

from . import samples

_WARM_STEPS = 3
_SECONDS = 2.0  # of timed steps, at least
_COLUMNS = ("plain", "defaults", "loading", "compiled")


@dataclass(frozen=True)
class Preset:
    script: str
    fill: Callable[[Path], list[str]]
    batch_size: int  # the paper's, or a share of it where the paper had many GPUs
    flags: str = ""  # {} is the folder of `fill`


_LAST_STAGE = "--first_epoch 31 --vgg {}/vgg.pth"
PRESETS = {
    "fsc147": Preset("object_counting", samples.counting, 8),
    "refcoco": Preset("visual_grounding", samples.grounding, 16),
    "monodepth2_mono_stereo": Preset("depth_estimation", samples.depth, 12),
    "sdfa_net": Preset("depth_estimation", samples.depth, 12, _LAST_STAGE),
    "tio_depth": Preset("depth_estimation", samples.depth, 8, _LAST_STAGE),
    "ntu60": Preset("action_recognition", samples.action, 8),
    "comma": Preset("narration_grounding", samples.narration, 64, "--weights {}/comma"),
    "mil_nce": Preset("narration_grounding", samples.narration, 32, "--weights {}/mil_nce"),
}


class _Endless:
    """Stands in for the loop's choice of samples, so that a few files make an endless epoch."""

    def __init__(self, parent: Connection, operators: Path | None) -> None:
        self.parent, self.operators = parent, operators
        self.loading = False

    def requests(self, size: int, batch_size: int) -> Iterator[Request]:
        for epoch in itertools.count():
            yield Request(
                epoch, np.random.default_rng(epoch).integers(size, size=batch_size).tolist()
            )

    @contextmanager
    def batches(self, feeder: Feeder, samples: Any, collate: Any, steps: range) -> Iterator[Any]:
        def chosen() -> Iterator[Any]:
            requests = self.requests(len(samples), self.run.options.batch_size)
            with feeder.load(samples, collate, [next(requests)]) as loaded:
                indices, batch = next(loaded)
            while not self.loading:
                yield indices, send_to_device(batch, self.run.device)  # a copy of its containers
            with feeder.load(samples, collate, requests) as loaded:
                yield from loaded

        yield chosen()

    def serve(self, steps: Iterator[Any], run: Run) -> Iterator[Any]:
        """Yield steps to the recipe's loop as the parent asks for them."""
        self.run = run
        self.parent.send(None)
        while request := self.parent.recv():
            self.loading = request == "loading"
            # The batches that wait in the loader's queue would hide a loader that is too slow.
            queued = 2 * (run.options.num_workers or 0) if self.loading else 0
            yield from itertools.islice(steps, _WARM_STEPS + queued)
            result = None
            if request != "warm":
                result = yield from self._timed(steps, queued or 5)
                result["samples_per_second"] = run.options.batch_size / result.pop("seconds")
            if request in ("defaults", "compiled") and self.operators:
                yield from self._profiled(steps, self.operators)
            torch.cuda.empty_cache()
            self.parent.send(result)
        raise SystemExit(0)

    def _timed(self, steps: Iterator[Any], least: int) -> Any:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        marks = [time.perf_counter()]
        while len(marks) <= least or marks[-1] < marks[0] + _SECONDS:
            yield next(steps)
            marks.append(time.perf_counter())
        # Workers deliver in bursts, so only the mean is fair with them.
        average = statistics.mean if self.loading else statistics.median
        seconds = average(np.diff(marks[1:]).tolist())
        return {"seconds": seconds, "peak_gb": torch.cuda.max_memory_allocated() / 1e9}

    def _profiled(self, steps: Iterator[Any], path: Path) -> Iterator[Any]:
        with torch.profiler.profile() as profile:
            yield next(steps)
            torch.cuda.synchronize()
        kernels = sum(event.device_type.name == "CUDA" for event in profile.events())
        table = profile.key_averages().table("self_device_time_total", 60, max_name_column_width=90)
        path.write_text(f"{kernels} kernels in a step\n{table}")


def _train(parent: Connection, column: str, argv: list[str], operators: Path | None) -> None:
    """Run a recipe's script in this process, under the parent's control."""
    multiprocessing.set_start_method("fork", force=True)  # as under a launcher
    endless, steps = _Endless(parent, operators), Run.steps
    replaced: dict[str, Any] = {
        "length": lambda run, train_set: (10**6, 10**7),
        "steps": lambda run, *given, **named: endless.serve(steps(run, *given, **named), run),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(Run, **replaced))
        stack.enter_context(mock.patch.object(Feeder, "training", lambda *a: endless.batches(*a)))
        stack.enter_context(mock.patch.multiple(sys, argv=argv, stdout=sys.stderr))
        stack.enter_context(mock.patch("common.monitor._Console.emit"))
        if column == "plain":
            os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
            stack.enter_context(mock.patch("common.engine.launch.tune_gpu"))
            stack.enter_context(plainly())
        importlib.import_module(f"recipes.{argv[0]}").main()


class _Trainer:
    """A process that has built a preset's model, and takes steps when it is asked to."""

    def __init__(self, column: str, argv: list[str], operators: Path | None) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self.process = context.Process(target=_train, args=(theirs, column, argv, operators))
        self.process.start()
        theirs.close()

    def ask(self, request: str | None) -> None:
        if self.process.is_alive():
            self.pipe.send(request)

    def answer(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):  # it has printed its error
            self.process.join()
            return None


def _fill(fill: Callable[[Path], list[str]], folder: Path) -> list[str]:
    folder.mkdir()
    return fill(folder)


def commands_for(names: list[str], scratch: Path) -> dict[str, list[str]]:
    """Generate the presets' data, and return their command lines."""
    fills = list(dict.fromkeys(PRESETS[name].fill for name in names))
    folders = [scratch / fill.__name__ for fill in fills]
    with ProcessPoolExecutor(len(fills), multiprocessing.get_context("spawn")) as pool:
        data = dict(zip(fills, pool.map(_fill, fills, folders), strict=True))

    commands = {}
    for name in names:
        preset = PRESETS[name]
        own = [flag.format(scratch / preset.fill.__name__) for flag in preset.flags.split()]
        shared = f"--config {name} --batch_size {preset.batch_size} --eval_first false".split()
        commands[name] = [preset.script, *shared, *data[preset.fill], *own]
    return commands


def measure(
    commands: dict[str, list[str]], columns: list[str], scratch: Path, profiles: Path | None
) -> Iterator[tuple[str, str, Any]]:
    """Yield a preset, a column and its figures.

    Processes start and compile together, and are timed alone.
    """
    together = [[c for c in columns if c != "compiled"], [c for c in columns if c == "compiled"]]
    for wanted in together:
        trainers = {}
        for name, column in itertools.product(commands, wanted):
            kind = "defaults" if column == "loading" else column
            if (name, kind) not in trainers:
                argv = [*commands[name], "--output_dir", str(scratch / f"{name}_{kind}")]
                argv += ["--compile"] if kind == "compiled" else []
                operators = profiles and profiles / f"{name}_{kind}.txt"
                trainers[name, kind] = _Trainer(kind, argv, operators)
        for trainer in trainers.values():
            trainer.answer()

        if wanted == ["compiled"]:
            for trainer in trainers.values():
                trainer.ask("warm")
            for trainer in trainers.values():
                trainer.answer()

        for (name, kind), trainer in trainers.items():
            for column in wanted:
                if column == kind or (column, kind) == ("loading", "defaults"):
                    trainer.ask(column)
                    yield name, column, trainer.answer()
            trainer.ask(None)
        for trainer in trainers.values():
            trainer.process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--columns", nargs="+", choices=_COLUMNS, default=_COLUMNS)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument(
        "--profiles", type=Path, help="a folder for each step's costliest operators"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device; `make bench` times a CPU")

    columns = [column for column in _COLUMNS if column in arguments.columns]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} cores")
    print(f"{'preset':<24}{'batch':>6}{'':>10}{'samples/s':>11}{'peak GB':>9}")
    rows, failed = [], False
    with tempfile.TemporaryDirectory() as name:
        commands = commands_for(arguments.only, Path(name))
        for preset, column, row in measure(commands, columns, Path(name), arguments.profiles):
            figures = (
                "{samples_per_second:>11.1f}{peak_gb:>9.1f}".format(**row) if row else " failed"
            )
            print(f"{preset:<24}{PRESETS[preset].batch_size:>6}{column:>10}{figures}", flush=True)
            rows.append({"preset": preset, "column": column, **(row or {})})
            failed = failed or not row
            if arguments.json:
                write_json(arguments.json, rows)
    sys.exit(failed)


if __name__ == "__main__":
    main()
