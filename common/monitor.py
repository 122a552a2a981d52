"""What a person watching sees: the console, the progress bar, the logs and the trackers."""

from __future__ import annotations

import json
import logging
import platform
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from . import files
from .engine.backends import Backend
from .engine.environment import describe_launch
from .engine.launch import warn_of_emulation
from .engine.ledger import Ledger
from .engine.progress import Progress
from .errors import printable
from .reporting.timing import Stopwatch, peak_memory_gb
from .reporting.trackers import Trackers
from .reporting.warnings import Warnings

log = logging.getLogger(__name__)


def describe(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:  # the line that a kill cut short
            continue
    return rows


class Monitor:
    def __init__(self, folder: Path, backend: Backend) -> None:
        self.folder, self.backend = folder, backend
        self.accelerator, self.options = backend.accelerator, backend.options
        self.stopwatch = Stopwatch(self.accelerator.device)
        self.rates: dict[str, float] = {}
        self.warnings = Warnings()
        self._ledger = Ledger(folder)
        self.launch = describe_launch(backend)
        self._bar = tqdm(disable=True)
        self._timed_steps = 0
        self._epoch_start = time.monotonic()

        # Lines wait here until the launch is known to belong in the folder.
        self._file = MemoryHandler(capacity=1, target=None)
        self._handlers: list[logging.Handler] = [logging.NullHandler()]
        if self.accelerator.is_main_process:
            self._handlers = [_Console(), self._file, self.warnings]

        # A copied script logs from the packages beside it too.
        beside = [path.parent.name for path in Path(sys.argv[0]).parent.glob("*/__init__.py")]
        self._loggers = list(map(logging.getLogger, {"common", "recipes", "__main__", *beside}))
        for logger in self._loggers:
            logger.setLevel(logging.INFO)
            logger.propagate = False
            logger.handlers += self._handlers
        self.trackers = Trackers(folder, self.options, self.accelerator)
        self._log_environment()
        warn_of_emulation(backend.precision, self.accelerator.device)

    def open_log(self) -> None:
        if self.accelerator.is_main_process and self._file.target is None:
            file = _LogFile(self._ledger.claim("log.txt"), encoding="utf-8")
            self._file.setTarget(file)
            self._file.flush()
            self._handlers.append(file)

            path = self._ledger.claim("environment.jsonl")
            with files.writing(path), path.open("a", encoding="utf-8") as launches:
                launches.write(json.dumps(self.launch) + "\n")

    def start(self, progress: Progress, total_steps: int, steps_per_epoch: int) -> None:
        """Begin or resume training, dropping the rows of steps that will be done again."""
        self.total_steps, self.steps_per_epoch = total_steps, steps_per_epoch
        self.warnings.continue_in(progress)
        self.open_log()
        if self.accelerator.is_main_process:
            kept = [row for row in read_metrics(self.folder) if _is_done(row, progress)]
            files.write_rows(self.folder / "metrics.jsonl", kept)
        self.trackers.start(progress.step)

        hidden = None if self.accelerator.is_main_process else True  # None: without a terminal
        self._bar = tqdm(
            total=total_steps,
            initial=progress.step,
            unit="step",
            disable=hidden,
            dynamic_ncols=True,
        )
        self._epoch_start = self._booked = time.monotonic()

    def book_time(self, progress: Progress) -> None:
        """Add the time since the last call to the run's total."""
        now = time.monotonic()
        progress.seconds += now - self._booked
        self._booked = now

    def log_totals(self, progress: Progress) -> dict[str, float]:
        """Log and return the run's time and throughput, with its evaluations and saves."""
        speed = progress.timed_steps * self.options.batch_size / progress.seconds
        log.info(f"training time: {tqdm.format_interval(progress.seconds)}, {speed:.4g} samples/s")
        return {"seconds": progress.seconds, "samples_per_second": speed}

    def note_step(self, progress: Progress, terms: Mapping[str, float]) -> None:
        """Record the step that `progress` has just reached."""
        self._bar.update()
        self._timed_steps += 1
        progress.timed_steps += 1
        for sums in (progress.since_log, progress.since_epoch):
            for name, value in terms.items():
                total, count = sums.get(name, (0.0, 0))
                sums[name] = [total + value, count + 1]
        on_schedule = progress.step % self.options.log_every == 0
        if on_schedule or progress.step == self.total_steps:
            self._log_training(progress)
        if on_schedule:
            progress.since_log = {}
        if progress.step % self.steps_per_epoch == 0:
            if self.steps_per_epoch > self.options.log_every:  # shorter epochs would drown the log
                seconds = time.monotonic() - self._epoch_start
                epoch = progress.step // self.steps_per_epoch
                means = describe(_means(progress.since_epoch))
                log.info(f"epoch {epoch} done in {seconds:.0f} s  {means}")
            progress.since_epoch = {}
            self._epoch_start = time.monotonic()

    def watch(self, rounds: int, total: int, done: int) -> Iterator[int]:
        """Count down the rounds of a pass over `total` samples, showing how far it has come."""
        shown = self.accelerator.is_main_process and self.options.mode != "train"
        hidden = None if shown else True
        logged = time.monotonic()
        with tqdm(total=total, initial=done, unit="sample", disable=hidden, leave=False) as bar:
            for number in range(rounds):
                yield rounds - number
                reached = done + (total - done) * (number + 1) // rounds
                bar.update(reached - bar.n)

                # A log has no bar, so it gets a line now and then.
                if shown and (number == 0 or time.monotonic() > logged + 10):
                    log.info(f"{reached}/{total} samples")
                    logged = time.monotonic()

    def write_row(self, step: int, split: str, values: Mapping[str, float]) -> None:
        if self.accelerator.is_main_process:
            row = {"step": step, "split": split, "epoch": step / self.steps_per_epoch, **values}
            path = self.folder / "metrics.jsonl"
            with files.writing(path):
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(row) + "\n")
                self.accelerator.log(
                    {f"{split}/{name}": value for name, value in values.items()}, step=step
                )

    def close(self) -> None:
        self._bar.close()
        for logger in self._loggers:
            logger.handlers = [
                handler for handler in logger.handlers if handler not in self._handlers
            ]
            logger.propagate = True
        for handler in self._handlers:
            handler.close()

    def _log_training(self, progress: Progress) -> None:
        totals = self.stopwatch.collect()
        seconds = {phase: total / self._timed_steps for phase, total in totals.items()}
        self._timed_steps = 0
        per_step = sum(seconds.values())
        speed = self.options.batch_size / per_step
        memory = peak_memory_gb(self.accelerator.device)

        terms = _means(progress.since_log)
        if self.backend.precision == "fp16":
            terms |= {"loss_scale": progress.loss_scale, "skipped_steps": progress.skipped_steps}
        measured = {f"{phase}_seconds": value for phase, value in seconds.items()}
        measured |= {"samples_per_second": speed, "peak_memory_gb": memory}
        self.write_row(progress.step, "train", terms | self.rates | measured)

        self._bar.set_postfix_str(f"{speed:.1f} samples/s, loss {terms['loss']:.4g}", refresh=False)
        left = tqdm.format_interval(per_step * (self.total_steps - progress.step))
        phases = [f"{seconds[phase] * 1000:.0f}" for phase in ("data", "forward", "backward")]
        log.info(
            f"step {progress.step}/{self.total_steps}  {describe(terms)}  "
            f"lr {self.rates['lr']:.3g}  {speed:.1f} samples/s  "
            f"data/forward/backward {'/'.join(phases)} ms  {memory:.1f} GB  ETA {left}"
        )

    def _log_environment(self) -> None:
        backend, options = self.backend, self.options
        processes = self.accelerator.num_processes
        hardware = self.launch["hardware"]["device"]
        precision = "fp32"
        if backend.precision != "no":
            precision = f"{backend.precision} autocast, fp32 weights"
        name = backend.name if options.mode == "train" else "a whole model in each process"
        log.info(
            f"backend: {name} | processes: {processes} | device: {hardware} | "
            f"precision: {precision}"
        )

        if options.mode == "train":
            micro_batch = options.batch_size // (processes * backend.accumulation)
            log.info(
                f"batch: {options.batch_size} = {processes} process(es) x "
                f"{backend.accumulation} accumulation step(s) x {micro_batch} sample(s)"
            )

        libraries = [f"{name} {version(name)}" for name in ("torch", "torchvision", "accelerate")]
        log.info(
            f"environment: Python {platform.python_version()}, {', '.join(libraries)}, "
            f"{platform.system()} {platform.machine()}, {torch.get_num_threads()} thread(s) "
            f"and {options.num_workers} loader worker(s) per process"
        )

        log.info(f"config: {options.config or 'the defaults'} | output: {self.folder}")
        if options.kept:
            flags = [f"--{name} {value}" for name, value in options.kept.items()]
            log.info(f"as when this run began: {' '.join(flags)}")
        if options.config == "demo" and options.data == "demo":
            log.info(
                "This is the demo, on generated data. "
                "Pass --data or --config for your own run; see --help."
            )


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            tqdm.write(prefix + printable(record.getMessage()), file=sys.stdout)
            sys.stdout.flush()
        except (OSError, UnicodeError):  # a closed terminal or pipe must not cost the run
            return


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        when = logging.Formatter().formatTime(record)
        return f"{when} {record.levelname} {printable(record.getMessage())}"

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next save."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def _is_done(row: Mapping[str, Any], progress: Progress) -> bool:
    """Return whether a row of metrics.jsonl is of work that the checkpoint holds."""
    if row["step"] == progress.step:
        return row["split"] == "train" or progress.evaluated
    return bool(row["step"] < progress.step)


def _means(sums: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}
