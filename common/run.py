"""`Run`: the helpers that a recipe's own loop calls, around one `Accelerator`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from accelerate.utils import broadcast_object_list, gather_object, set_seed
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import files
from .engine.backends import choose_backend
from .engine.checkpoints import Checkpoints
from .engine.ema import MovingAverage
from .engine.folder import OutputFolder
from .engine.launch import cores_per_process, make_accelerator
from .engine.loading import Collate, Samples, evaluation_requests, load, training_requests
from .engine.resuming import Resumption
from .engine.signals import StopRequest
from .engine.updates import NonFinite, Schedule, Updater
from .engine.watching import watching_for_copies
from .errors import UserError
from .images import ImageSource
from .inspecting import remembering
from .monitor import Monitor, describe
from .nn.sync_batchnorm import synchronise_batchnorm
from .options import RunOptions
from .pretrained import Pretrained
from .reporting.exports import Exports, require_finite
from .reporting.outcome import Outcome, fingerprint_of
from .reporting.predictions import UNFINISHED, Predictions
from .reporting.profiling import Profiler
from .reporting.timing import peak_memory_gb
from .results import Evaluation, Picture, save_picture
from .samples import collecting_problems, digest
from .splits import allowing_overlap
from .step import Step
from .tables import mapping_columns, without_splits

log = logging.getLogger(__name__)

Row = TypeVar("Row")


class _Stopped(Exception):
    """All processes have agreed to save and leave."""


class Run:
    """A context manager. Every process calls every method, except for `save_picture`, `folder` and `count`."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.problems: list[
            str
        ] = []  # in `--mode check`, those of single samples, which then stop nothing
        self.exported_with: list[
            Any
        ] = []  # things with a `save_pretrained`, such as an image processor
        self.accelerator = make_accelerator(options)
        self.device: torch.device = self.accelerator.device
        self.is_main: bool = self.accelerator.is_main_process
        self.backend = choose_backend(self.accelerator, options)
        self._resolve_hardware_options()
        self.draws = (
            options.mode != "train" and options.save_pictures
        )  # whether samples get files in pictures/
        self._folder = OutputFolder(options, self.accelerator)
        self.output_dir = self._folder.path
        self._monitor = Monitor(self.output_dir, self.backend)
        self.progress = self._monitor.warnings.progress
        self._checkpoints = Checkpoints(self.output_dir / "checkpoints", self.backend)
        traces = self.output_dir / "profile" if options.profile else None
        self._profiler = Profiler(traces, self.accelerator.process_index, self.device)
        self._stop = StopRequest()
        self._stop_signal = 0  # as agreed between the processes
        self._step: Step | None = None
        self._resumption = Resumption(options, self._folder, self._checkpoints)
        self._exports = Exports(self.output_dir, self.backend)
        self._eval_every = self._total = self._passes = 0
        self._step_terms: dict[str, float] = {}
        self._loaders, self._reading = ExitStack(), ExitStack()
        set_seed(options.seed)  # the same everywhere, or FSDP would join shards of different models

    def __enter__(self) -> Run:
        try:
            self._reading.enter_context(files.guarded(self._folder.may_replace))
            self._reading.enter_context(
                remembering(self.output_dir / ".inspected", self.accelerator)
            )
            self._reading.enter_context(mapping_columns(self.options.columns))
            if self.options.mode == "predict":
                self._reading.enter_context(without_splits())
            if self.options.allow_overlap:
                self._reading.enter_context(allowing_overlap())
            self.provenance = self._exports.provenance = self._resumption.find_start()
            self._outcome = Outcome(self.options, self._folder, self._monitor, self.provenance)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        if self.options.mode == "check":
            self.problems = self._reading.enter_context(collecting_problems())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, _Stopped) and self.options.mode != "train":
                log.info("stopped, with the rows so far saved; the same command goes on from there")
            elif isinstance(error, _Stopped):
                if self.progress.step:
                    self._save()
                log.info(
                    f"stopped at step {self.progress.step} and saved; the same command resumes"
                )
            if isinstance(error, NonFinite):
                error.args = (f"{error}; {self._exports.keep_last_good(self.progress.step)}",)
            if error is None or isinstance(error, _Stopped):
                self._loaders.close()
                for tracker in self.accelerator.trackers:
                    tracker.finish()
                self.accelerator.wait_for_everyone()
            self._profiler.finish()
        finally:
            self._reading.close()
            self._stop.release()
            self._monitor.close()
            self._folder.close()
        if isinstance(error, _Stopped):
            raise SystemExit(128 + self._stop_signal)

    def generated(self, generate: Callable[..., None], *sizes: int) -> Path:
        """Return the folder of demo data that `generate(folder, *sizes)` writes, once, inside the output folder."""
        path = self.output_dir / "_".join(["demo_data", *map(str, sizes)])
        if self.is_main and not path.is_dir():
            with files.atomic(path) as draft:
                generate(draft, *sizes)
        self.accelerator.wait_for_everyone()
        return path

    def data_source(self, generate: Callable[..., None], *sizes: int) -> str:
        """Return `--data`, or for `--data demo` the folder that `generated` gives."""
        if self.options.data == "demo":
            return str(self.generated(generate, *sizes))
        return str(self.options.data)

    def folder(self, name: str) -> Path:
        """Return a path in the output folder for files that outlast a result, such as a cache. It may not exist yet."""
        return self._folder.ledger.claim(name)

    def count(self, what: str, number: int) -> None:
        """Add to a count that the results show and checkpoints keep, as in `count("samples were replaced", 2)`."""
        if number:
            self.progress.counts[what] = self.progress.counts.get(what, 0) + number

    # Training

    def prepare(self, model: nn.Module, *others: Optimizer | LRScheduler) -> Any:
        """Return the model, optimizers and schedulers ready for this hardware; or a model alone, for evaluation."""
        if strays := [other for other in others if not isinstance(other, Optimizer | LRScheduler)]:
            kind = type(strays[0]).__name__
            raise UserError(
                f"run.prepare takes one model, optimizers and schedulers, not a {kind}; run.steps loads data"
            )
        if isinstance(model, Pretrained):
            self.provenance.facts = model.provenance.facts | self.provenance.facts
        if not others:
            return self.backend.place(model)
        if self.options.sync_batchnorm:
            log.info(f"synchronised batch-norm layers: {synchronise_batchnorm(model, self.device)}")

        optimizers = [other for other in others if isinstance(other, Optimizer)]
        schedulers = [other for other in others if isinstance(other, LRScheduler)]
        self._updater = Updater(self.backend, model.train(), optimizers, schedulers)
        self._checkpoints.schedulers = self._updater.schedulers
        if self.options.ema_decay:
            self._exports.average = self._checkpoints.average = MovingAverage(
                self.backend, self.options.ema_decay
            )

        log.info(
            "parameters: "
            + ", ".join(f"{name} {size:,}" for name, size in self._updater.group_sizes.items())
        )
        log.info(f"wrapper: {type(self.backend.model).__name__}")
        wrapped = iter(self.backend.optimizers)
        return self.backend.model, *(
            next(wrapped) if isinstance(other, Optimizer) else other for other in others
        )

    def length(self, train_set: Samples) -> tuple[int, int]:
        """Return the steps of one epoch and of the whole run."""
        per_epoch = len(train_set) // self.options.batch_size
        if per_epoch == 0:
            raise UserError(
                f"--batch_size {self.options.batch_size} exceeds the {len(train_set)} training sample(s)"
            )
        return per_epoch, self.options.max_steps or self.options.epochs * per_epoch

    def steps(
        self, train_set: Samples, collate: Collate | None = None, validation: Samples | None = None
    ) -> Iterator[Step]:
        """Yield the steps that remain. This resumes, logs, saves, stops on a signal, and exports `final/`.

        A resume is refused if `train_set` or `validation` has changed: best scores compare only on the same samples.
        """
        options = self.options
        per_epoch, total = self.length(train_set)
        self._exports.beside = self.exported_with
        self._exports.push(None)  # a missing sign-in should not wait for the run's end
        datasets = [train_set] if validation is None else [train_set, validation]
        progress = self._resumption.pick_up(len(train_set), fingerprint_of(*datasets), total)
        if progress is None:
            self._conclude()
            return

        self.progress, stopwatch = progress, self._monitor.stopwatch
        if hasattr(train_set, "contents"):
            self.provenance.add_samples(train_set.contents)
        self._eval_every = per_epoch if options.eval_every is None else options.eval_every
        self._total = total
        save_every = per_epoch if options.save_every is None else options.save_every
        self._monitor.start(progress, total, per_epoch)
        self._stop.listen()
        log.info(
            f"training on {len(train_set)} samples: {per_epoch} steps an epoch, {total} in all"
        )

        if not progress.evaluated and (
            self._evaluation_due(progress.step) if progress.step else options.eval_first
        ):
            yield self._make_step(progress.step, train_set, [])
        batches = self._loaders.enter_context(
            self._training_batches(train_set, collate, range(progress.step, total))
        )
        while progress.step < total and not self._resumption.out_of_patience(
            progress.evaluations_without_gain
        ):
            if self._stop_signal:
                raise _Stopped
            self._profiler.next_round(total - progress.step)
            stopwatch.restart()
            step = self._make_step(
                progress.step + 1, train_set, list(islice(batches, self.backend.accumulation))
            )
            stopwatch.mark("data")
            yield step
            self._complete_step()
            if _is_due(progress.step, save_every):
                self._save()
        self._profiler.finish()
        self._finish(total)

    def rehearsal(self, train_set: Samples, collate: Collate | None = None) -> Iterator[Any]:
        """Yield the first step's micro-batches for passes that change nothing, to learn now whether they fit in memory.

        Call `backward` for each, before `steps`. Room for the optimizer's moments is held meanwhile.
        """
        self.length(train_set)
        with self._training_batches(train_set, collate, range(1)) as batches:
            step = self._make_step(1, train_set, list(batches))
        with self._updater.rehearsing():
            yield from step
        self._step = None
        self._monitor.stopwatch.collect()
        log.info(f"a rehearsed step peaked at {peak_memory_gb(self.device):.1f} GB")

    def backward(
        self, loss: Tensor | Mapping[str, Tensor], reduction: Literal["mean", "sum"] = "mean"
    ) -> None:
        """Back-propagate one micro-batch. A mapping holds the `loss` and any further terms to log.

        With "mean", the global batch's loss is the mean of the micro-batches' values; with "sum", their sum.
        """
        assert self._step is not None, "call run.backward inside `for step in run.steps(...)`"
        self._monitor.stopwatch.mark("forward")
        terms = {"loss": loss} if isinstance(loss, Tensor) else loss
        self._updater.backward(
            terms, reduction == "sum", self._step.names[self._step.position], self.progress
        )
        self._monitor.stopwatch.mark("backward")

    def update(
        self, optimizer: Optimizer, schedule: Schedule | LRScheduler | None = None
    ) -> dict[str, float]:
        """Check the loss, clip, and step the optimizer and its scheduler. Call this once for each optimizer.

        Return the global batch's terms, which have been read from the device anyway.
        """
        assert self._step is not None, "call run.update inside `for step in run.steps(...)`"
        if not self._step.batches:
            return {}
        outcome = self._updater.update(optimizer, schedule, self._stop.received(), self.progress)
        self._stop_signal = self._stop_signal or outcome.stop_signal
        earlier = (
            self._step_terms["loss"] if self._step.updates else 0.0
        )  # a step's loss is the sum over its updates
        self._step_terms |= outcome.terms | {"loss": earlier + outcome.terms["loss"]}
        self._step.updates += 1
        self._monitor.stopwatch.mark("update")
        return outcome.terms

    # Evaluation and prediction

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        """Yield the current model as a whole, ordinary module: in eval mode, without gradients, under autocast."""
        self._complete_step()
        with (
            self.backend.plain_model(self._exports.weights) as model,
            torch.no_grad(),
            self.backend.autocast(),
        ):
            if self._step is None:
                yield model
                return
            with watching_for_copies(model) as copies:
                yield model
            self._exports.scored = copies[0] if copies else None

    def predictions(
        self, samples: Samples, collate: Collate | None = None, about: str = ""
    ) -> Predictions:
        """Return the writer for one pass over a dataset. Outside training, it goes on where the same command stopped.

        `about` is whatever else the rows depend on, besides the options, the files that they name and the samples.
        """
        journal = None
        if self.options.mode != "train":
            about += fingerprint_of(samples) or ""  # on every process, as they share the reading
            subject = broadcast_object_list(
                [self._outcome.subject(samples, about) if self.is_main else None]
            )[0]
            self._begin_result(subject)
            self._passes += 1
            journal = self.folder(UNFINISHED) / digest([subject, str(self._passes)])
            self._stop.listen()
        return Predictions(samples, collate, self._batches, journal, self.options.skip_bad_samples)

    def batches(self, samples: Samples, collate: Collate | None = None) -> Iterator[Any]:
        """Yield this process's share of a dataset, in order. Iterate to the end, then `gather`."""
        if self.options.mode != "train":
            self._begin_result(None)
        return self._batches(samples, collate, range(len(samples)))

    def gather(self, rows: Sequence[Row]) -> list[Row]:
        """Return the rows of all processes, in the dataset's order. A sample may have any number of them."""
        return list(gather_object(list(rows)))

    def save_picture(
        self, number: int, name: str, image: Image.Image, budget: ImageSource | int | None = None
    ) -> str:
        """Write the picture of sample `number`, no larger than the file `budget`. Return its path from the folder."""
        return save_picture(self.output_dir, number, name, image, budget)

    def report(self, result: Evaluation) -> None:
        """Write results.json and report.html. In training, also keep the best model and count for early stopping."""
        if self._step is None:
            log.info(describe(result.metrics))
            self.write_predictions(result.predictions, result.pictures, result)
            return
        self._complete_step()
        progress = self.progress
        won, progress.best = broadcast_object_list(
            [result.improve(progress.best, progress.step), progress.best]
        )
        if _is_due(
            progress.step, self._eval_every
        ):  # a closing evaluation must not count in a later, longer run
            progress.evaluations_without_gain = 0 if won else progress.evaluations_without_gain + 1
            score = broadcast_object_list([float(result.metrics[result.main])])[0]
            self._updater.note_score(score, result.higher_is_better)
        scores = describe(result.losses | result.metrics)
        log.info(f"step {progress.step} {result.split}: {scores}{' (best)' if won else ''}")
        self._monitor.write_row(
            progress.step, "eval", result.losses | result.metrics | self._updater.rates()
        )
        for name in won:
            self._exports.write(name, progress.step, result.summary())
        if self.is_main:
            self._outcome.write_results(result, result.pictures, step=progress.step)
        progress.evaluated = True

    def write_predictions(
        self,
        rows: Iterable[dict[str, Any]],
        pictures: Sequence[Picture] = (),
        result: Evaluation | None = None,
    ) -> None:
        """Finish `--mode predict` or `--mode eval`: write predictions.jsonl, and a report that shows `pictures`."""
        self.accelerator.wait_for_everyone()  # the others may still be reading the unfinished rows
        if self.is_main:
            self._outcome.write_predictions(rows, pictures, result)

    def write_check(self, problems: Sequence[str], pictures: Sequence[Picture]) -> None:
        """Finish `--mode check`: write problems.txt, contact_sheet.png, and a report unless a run's is there."""
        if self.is_main:
            self._outcome.write_check(problems, pictures)

    # Internals

    def _begin_result(self, subject: str | None) -> None:
        self._folder.make_room(subject)
        self._monitor.open_log()
        self.accelerator.wait_for_everyone()

    def _batches(
        self, samples: Samples, collate: Collate | None, indices: Sequence[int]
    ) -> Iterator[Any]:
        size, processes = (
            self.options.eval_batch_size or self._micro_batch,
            self.accelerator.num_processes,
        )
        requests = evaluation_requests(indices, size, self.accelerator.process_index, processes)
        rounds, done = (
            math.ceil(math.ceil(len(indices) / size) / processes),
            len(samples) - len(indices),
        )
        if done:
            log.info(f"going on after the {done} of {len(samples)} samples that are done")

        with self._load(samples, requests, collate) as batches:
            for remaining in self._monitor.watch(rounds, len(samples), done):
                if self.options.mode != "train":
                    self._profiler.next_round(remaining)
                if (
                    self._step is not None or self._passes
                ):  # an evaluation can outlast a scheduler's notice
                    self._stop_signal = self._stop_signal or max(
                        gather_object([int(self._stop.received())])
                    )
                    if self._stop_signal:
                        raise _Stopped
                yield from (batch for _, batch in islice(batches, 1))
        if self.options.mode != "train":
            self._stop.release()  # the rows are on disk, so from here on a signal may end the process
            self._profiler.finish()

    def _resolve_hardware_options(self) -> None:
        options, processes = self.options, self.accelerator.num_processes
        options.gradient_accumulation_steps = accumulation = self.backend.accumulation
        self._micro_batch = max(1, options.batch_size // (processes * accumulation))
        if options.mode == "train" and options.batch_size % (processes * accumulation):
            raise UserError(
                f"--batch_size {options.batch_size} is the global batch, and does not divide into "
                f"{processes} process(es) x {accumulation} accumulation step(s)"
            )
        if options.num_workers is None:
            options.num_workers = 0 if self.device.type == "cpu" else min(8, cores_per_process())

    def _load(self, samples: Samples, requests: Any, collate: Collate | None) -> Any:
        return load(
            samples,
            requests,
            collate,
            self.options.seed,
            self.options.num_workers or 0,
            self.device,
        )

    def _training_batches(self, train_set: Samples, collate: Collate | None, steps: range) -> Any:
        place = (
            self.accelerator.process_index,
            self.accelerator.num_processes,
            self.backend.accumulation,
        )
        requests = training_requests(
            len(train_set), self.options.batch_size, self.options.seed, steps, *place
        )
        return self._load(train_set, requests, collate)

    def _evaluation_due(self, number: int) -> bool:
        return number in (0, self._total) or _is_due(number, self._eval_every)

    def _make_step(
        self, number: int, train_set: Samples, loaded: list[tuple[list[int], Any]]
    ) -> Step:
        names = getattr(train_set, "names", None)
        labels = [
            [f"#{i}" if names is None else str(names[i]) for i in indices] for indices, _ in loaded
        ]
        epoch, batches = (
            max(number - 1, 0) // self.length(train_set)[0],
            [batch for _, batch in loaded],
        )
        self._step = Step(
            number, epoch, self._evaluation_due(number), batches, labels, self.backend
        )
        return self._step

    def _complete_step(self) -> None:
        """Count and log the current step, once, as soon as the recipe has moved on from its updates."""
        if self._step is not None and self._step.number > self.progress.step:
            if not self._step.updates:
                raise RuntimeError("a step must call run.update before it evaluates or ends")
            self.progress.step, self.progress.evaluated = self._step.number, False
            self._monitor.rates = self._updater.rates()
            if self._exports.average:
                self._exports.average.update()
            self._monitor.note_step(self.progress, self._step_terms)
            self._step_terms = {}

    def _save(self) -> None:
        self.folder("checkpoints")
        weights = require_finite(self.backend.weights(), self.progress.step)
        self._checkpoints.save(self.progress, weights, self._exports.describe)

    def _finish(self, total: int) -> None:
        progress = self.progress
        if progress.step < total:
            log.info(
                f"stopping early: {progress.evaluations_without_gain} evaluation(s) in a row without gain"
            )
        if progress.skipped_steps:
            log.info(f"{progress.skipped_steps} update(s) were skipped after an fp16 overflow")
        self._save()
        self._exports.write(
            "final", progress.step, self._outcome.own_score() if self.is_main else None
        )
        self._folder.record(
            {"step": progress.step, "evaluations_without_gain": progress.evaluations_without_gain}
        )
        for name, entry in progress.best.items():
            log.info(f"{self.output_dir / name}: {entry['score']:.4g} at step {entry['step']}")
        self._step = None
        self._conclude()

    def _conclude(self) -> None:
        if self.is_main:
            self._outcome.log_own_score()
        self._exports.push("best")


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
