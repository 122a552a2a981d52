"""`Run`: the helpers that a recipe's own loop calls, around one `Accelerator`."""

from __future__ import annotations

import logging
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
from .channels import choosing_channels
from .engine import handover, memory
from .engine.backends import choose_backend
from .engine.branching import Branch
from .engine.checkpoints import Checkpoints
from .engine.ema import MovingAverage
from .engine.feeding import Feeder
from .engine.folder import OutputFolder
from .engine.launch import make_accelerator
from .engine.ledger import TESTS
from .engine.loading import Collate, Samples
from .engine.resuming import Resumption
from .engine.signals import Stopped, StopRequest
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
from .reporting.passes import Passes
from .reporting.predictions import Predictions
from .reporting.profiling import Profiler
from .reporting.timing import peak_memory_gb
from .results import Evaluation, Picture, save_picture
from .samples import collecting_problems
from .splits import allowing_overlap, noting_names
from .step import Step
from .tables import mapping_columns, without_splits

log = logging.getLogger(__name__)

Row = TypeVar("Row")


class Run:
    """A context manager. Every process calls every method but `save_picture`, `folder`, `count`."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.problems: list[str] = []  # of single samples, which `--mode check` collects
        self.exported_with: list[Any] = []  # things with a `save_pretrained`, such as a processor
        self.draws = options.mode != "train" and options.save_pictures  # into pictures/

        # The hardware.
        self.accelerator = make_accelerator(options)
        self.device: torch.device = self.accelerator.device
        self.is_main: bool = self.accelerator.is_main_process
        self.backend = choose_backend(self.accelerator, options)
        self._feeder = Feeder(self.backend)
        set_seed(options.seed)  # the same everywhere, or FSDP would join shards of different models

        # What goes into the output folder.
        self._folder = OutputFolder(options, self.accelerator)
        self.output_dir = self._folder.path
        self._monitor = Monitor(self.output_dir, self.backend)
        self._checkpoints = Checkpoints(self.output_dir / "checkpoints", self.backend)
        self._resumption = Resumption(options, self._folder, self._checkpoints)
        self._exports = Exports(self.output_dir, self.backend)
        traces = self.output_dir / "profile" if options.profile else None
        self._profiler = Profiler(traces, self.accelerator.process_index, self.device)

        # The loop's state.
        self.progress = self._monitor.warnings.progress
        self._stop = StopRequest()
        self._step: Step | None = None
        self._step_terms: dict[str, float] = {}
        self._eval_every = self._total = 0
        self._branch: Branch | None = None
        self._is_evaluating = False
        self._has_exported = False
        self._loaders = ExitStack()
        self._reading = ExitStack()

    def __enter__(self) -> Run:
        options, meanwhile = self.options, self._reading.enter_context
        try:
            meanwhile(files.guarded(self._folder.may_replace))
            meanwhile(remembering(self.output_dir / ".inspected", self.accelerator))
            meanwhile(mapping_columns(options.columns))
            self._split_names = meanwhile(noting_names())
            if options.mode == "predict":
                meanwhile(without_splits())
            if options.allow_overlap:
                meanwhile(allowing_overlap())
            self.provenance = self._exports.provenance = self._resumption.find_start()

            # An export remembers the channels that it was trained on.
            channels = options.channels or self.provenance.channels
            meanwhile(choosing_channels(channels))
            if channels:
                self.provenance.facts["channels"] = " ".join(map(str, channels))
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

        self._outcome = Outcome(options, self._folder, self._monitor, self.provenance)
        self._passes = Passes(
            self._feeder, self._folder, self._monitor, self._outcome, self._profiler, self._stop
        )
        if options.mode == "check":
            self.problems = meanwhile(collecting_problems())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        stopped = isinstance(error, Stopped)
        try:
            if stopped:
                self._save_on_stop()
            if isinstance(error, NonFinite):
                error.args = (f"{error}; {self._exports.keep_last_good(self.progress.step)}",)
            if error is None or stopped:
                self._loaders.close()
                self._monitor.trackers.finish("KILLED" if stopped else "FINISHED")
                self.accelerator.wait_for_everyone()
            if error is None:
                handover.leave(self._outcome.handover(self._test_splits()))
            self._profiler.finish()
        finally:
            self._monitor.trackers.finish("FAILED")
            self._reading.close()
            self._stop.release()
            self._monitor.close()
            self._folder.close()

        if stopped:
            raise SystemExit(128 + self._stop.agreed)
        if memory.ran_out(error):
            evaluating = self._is_evaluating or self.options.mode != "train"
            advice = memory.advice(self.options, self.accelerator.num_processes, evaluating)
            raise UserError(f"the {self.device.type} device ran out of memory. {advice}") from error
        if error is None and self.options.mode == "export" and not self._has_exported:
            raise UserError(
                "this script has no case for --mode export; docs/new-recipe.md adds one"
            )

    # Files

    def data_source(self, generate: Callable[..., None], *sizes: int) -> str:
        """Return `--data`, or for `--data demo` the folder that `generated` gives."""
        if self.options.data == "demo":
            return str(self.generated(generate, *sizes))
        return str(self.options.data)

    def generated(self, generate: Callable[..., None], *sizes: int) -> Path:
        """Return a folder in the output folder, which `generate(folder, *sizes)` writes once."""
        path = self.output_dir / "_".join(["demo_data", *map(str, sizes)])
        if self.is_main and not path.is_dir():
            with files.atomic(path) as draft:
                generate(draft, *sizes)
        self.accelerator.wait_for_everyone()
        return path

    def folder(self, name: str) -> Path:
        """Return a path for files that outlast a result, such as a cache. It may not exist yet."""
        return self._folder.ledger.claim(name)

    def count(self, what: str, number: int) -> None:
        """Add to a count that the results show, as in `count("samples were replaced", 2)`."""
        if number:
            self.progress.counts[what] = self.progress.counts.get(what, 0) + number

    # Training

    def prepare(self, model: nn.Module, *others: Optimizer | LRScheduler) -> Any:
        """Return the model, optimizers and schedulers ready for this hardware.

        A model alone is made ready for evaluation.
        """
        for other in others:
            if not isinstance(other, Optimizer | LRScheduler):
                raise UserError(
                    "run.prepare takes one model, optimizers and schedulers, "
                    f"not a {type(other).__name__}; run.steps loads data"
                )
        if isinstance(model, Pretrained):
            self.provenance.facts = model.provenance.facts | self.provenance.facts
        if not others:
            return self.backend.place(model)

        if self.options.sync_batchnorm:
            log.info(f"synchronised batch-norm layers: {synchronise_batchnorm(model, self.device)}")
        optimizers = [other for other in others if isinstance(other, Optimizer)]
        schedulers = [other for other in others if isinstance(other, LRScheduler)]
        if self.options.with_optimizer and not self.options.resume_from:
            self._branch = Branch(str(self.options.weights), model, optimizers)
        self._updater = Updater(self.backend, model.train(), optimizers, schedulers)
        self._checkpoints.schedulers = self._updater.schedulers
        if self.options.ema_decay:
            average = MovingAverage(self.backend, self.options.ema_decay)
            self._exports.average = self._checkpoints.average = average

        sizes = [f"{name} {size:,}" for name, size in self._updater.group_sizes.items()]
        log.info(f"parameters: {', '.join(sizes)}")
        log.info(f"wrapper: {type(self.backend.model).__name__}")

        wrapped = iter(self.backend.optimizers)
        ready = [next(wrapped) if isinstance(other, Optimizer) else other for other in others]
        return self.backend.model, *ready

    def length(self, train_set: Samples) -> tuple[int, int]:
        """Return the steps of one epoch and of the whole run."""
        options = self.options
        per_epoch = len(train_set) // options.batch_size
        if per_epoch == 0:
            raise UserError(
                f"--batch_size {options.batch_size} exceeds the {len(train_set)} training sample(s)"
            )
        return per_epoch, options.max_steps or options.epochs * per_epoch

    def steps(
        self, train_set: Samples, collate: Collate | None = None, validation: Samples | None = None
    ) -> Iterator[Step]:
        """Yield the steps that remain. This resumes, logs, saves, stops cleanly and exports.

        A resume is refused if `train_set` or `validation` has changed, because best scores compare
        only on the same samples.
        """
        options = self.options
        per_epoch, total = self.length(train_set)
        self._exports.beside = self.exported_with
        self._exports.push(None)  # a missing sign-in should not wait for the run's end
        if self._test_splits() and self.is_main:
            self.folder(TESTS)

        # Find where this run stands.
        datasets = [train_set] if validation is None else [train_set, validation]
        progress = self._resumption.pick_up(len(train_set), fingerprint_of(*datasets), total)
        if progress is None:
            self._conclude()
            return
        self.progress = progress
        if self._branch and not progress.step:
            self._go_on_from(self._branch, total)
        if hasattr(train_set, "contents"):
            self.provenance.add_samples(train_set.contents)

        self._total = total
        self._eval_every = _interval(options.eval_every, options.eval_every_epochs, per_epoch)
        save_every = _interval(options.save_every, options.save_every_epochs, per_epoch)
        milestone = self._checkpoints.milestone = (options.keep_every_epochs or 0) * per_epoch
        self._monitor.start(progress, total, per_epoch)
        self._stop.listen()
        log.info(
            f"training on {len(train_set)} samples: {per_epoch} steps an epoch, {total} in all"
        )

        # An evaluation may be due first: that of --eval_first, or one that a stop cut short.
        is_due = self._evaluation_due(progress.step) if progress.step else options.eval_first
        if is_due and not progress.evaluated:
            yield self._make_step(progress.step, train_set, [])

        loader = self._feeder.training(train_set, collate, range(progress.step, total))
        batches = self._loaders.enter_context(loader)
        while progress.step < total:
            if self._resumption.out_of_patience(progress.evaluations_without_gain):
                break
            self._stop.raise_if_agreed()
            self._profiler.next_round(total - progress.step)

            self._monitor.stopwatch.restart()
            loaded = list(islice(batches, self.backend.accumulation))
            self._monitor.stopwatch.mark("data")
            yield self._make_step(progress.step + 1, train_set, loaded)

            self._complete_step()
            if _is_due(progress.step, save_every) or _is_due(progress.step, milestone):
                self._save()

        self._profiler.finish()
        self._finish()

    def rehearsal(self, train_set: Samples, collate: Collate | None = None) -> Iterator[Any]:
        """Yield the first step's micro-batches, to learn now whether a pass fits in memory.

        Call `backward` for each, before `steps`. Nothing changes, and room for the optimizer's
        moments is held meanwhile.
        """
        self.length(train_set)
        with self._feeder.training(train_set, collate, range(1)) as batches:
            step = self._make_step(1, train_set, list(batches))
        with self._updater.rehearsing():
            yield from step

        self._step = None
        self._monitor.stopwatch.collect()
        log.info(f"a rehearsed step peaked at {peak_memory_gb(self.device):.1f} GB")

    def backward(
        self, loss: Tensor | Mapping[str, Tensor], reduction: Literal["mean", "sum"] = "mean"
    ) -> None:
        """Back-propagate one micro-batch. A mapping holds the `loss` and further terms to log.

        The global batch's loss is the "mean" or the "sum" of the micro-batches' values.
        """
        assert self._step is not None, "call run.backward inside `for step in run.steps(...)`"
        terms = {"loss": loss} if isinstance(loss, Tensor) else loss
        samples = self._step.names[self._step.position]

        self._monitor.stopwatch.mark("forward")
        self._updater.backward(terms, reduction == "sum", samples, self.progress)
        self._monitor.stopwatch.mark("backward")

    def update(
        self, optimizer: Optimizer, schedule: Schedule | LRScheduler | None = None
    ) -> dict[str, float]:
        """Check the loss, clip, and step the optimizer and its scheduler: once for each optimizer.

        Return the global batch's terms, which have been read from the device anyway.
        """
        assert self._step is not None, "call run.update inside `for step in run.steps(...)`"
        if not self._step.batches:
            return {}
        terms = self._updater.update(optimizer, schedule, self._stop, self.progress)
        self._step.updates += 1

        step_loss = self._step_terms.get("loss", 0.0) + terms["loss"]  # over all its updates
        self._step_terms |= terms | {"loss": step_loss}
        self._monitor.stopwatch.mark("update")
        return terms

    # Evaluation and prediction

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        """Yield the model, unsharded and in eval mode, without gradients and under autocast."""
        self._complete_step()
        self._is_evaluating = True  # it stays so after an error, for the advice on memory
        plain_model = self.backend.plain_model(self._exports.weights)
        with plain_model as model, torch.no_grad(), self.backend.autocast():
            if self._step is None:
                yield model
            else:
                with watching_for_copies(model) as copies:
                    yield model
                self._exports.scored = copies[0] if copies else None
        self._is_evaluating = False

    def predictions(
        self, samples: Samples, collate: Collate | None = None, about: str = ""
    ) -> Predictions:
        """Return the writer for one pass over a dataset. Outside training, it resumes after a stop.

        `about` is whatever the rows depend on besides the options, their files and the samples.
        """
        return self._passes.predictions(samples, collate, about)

    def batches(self, samples: Samples, collate: Collate | None = None) -> Iterator[Any]:
        """Yield this process's share of a dataset, in order. Iterate to the end, then `gather`."""
        return self._passes.batches(samples, collate)

    def gather(self, rows: Sequence[Row]) -> list[Row]:
        """Return all processes' rows, in the dataset's order. A sample may have any number."""
        return list(gather_object(list(rows)))

    def save_picture(
        self, number: int, name: str, image: Image.Image, budget: ImageSource | int | None = None
    ) -> str:
        """Write a sample's picture, no larger than the file `budget`, and return its path."""
        if self._step is not None:
            self._monitor.trackers.log_picture(name, image.convert("RGB"), self._step.number)
        return save_picture(self.output_dir, number, name, image, budget)

    def report(self, result: Evaluation) -> None:
        """Write results.json and report.html. In training, also keep the best model."""
        if self._step is None:
            log.info(describe(result.metrics))
            self.write_predictions(result.predictions, result.pictures, result)
            return

        # The first process's scores count.
        self._complete_step()
        progress = self.progress
        won = result.improve(progress.best, progress.step)
        score = float(result.metrics[result.main])
        won, progress.best, score = broadcast_object_list([won, progress.best, score])

        # A closing evaluation must not count in a later, longer run.
        if _is_due(progress.step, self._eval_every):
            progress.evaluations_without_gain = 0 if won else progress.evaluations_without_gain + 1
            self._updater.note_score(score, result.higher_is_better)

        scores = result.losses | result.metrics
        mark = " (best)" if won else ""
        log.info(f"step {progress.step} {result.split}: {describe(scores)}{mark}")
        self._monitor.write_row(progress.step, "eval", scores | self._updater.rates())

        for name in won:
            self._exports.write(name, progress.step, result)
        if self.is_main:
            gives_up = self._resumption.out_of_patience(progress.evaluations_without_gain)
            ends = gives_up or progress.step == self._total
            self._outcome.write_training_results(result, progress.step, self._total, ends)
        progress.evaluated = True

    def write_predictions(
        self,
        rows: Iterable[dict[str, Any]],
        pictures: Sequence[Picture] = (),
        result: Evaluation | None = None,
    ) -> None:
        """Finish `--mode predict` or `eval`: write predictions.jsonl and a report."""
        self.accelerator.wait_for_everyone()  # the others may still be reading the unfinished rows
        if self.is_main:
            self._outcome.write_predictions(rows, pictures, result)

    def write_details(
        self, name: str, rows_of: Callable[[dict[str, Any]], Iterable[dict[str, Any]]]
    ) -> None:
        """After the predictions, write a CSV file of the `rows_of` each, such as its objects."""
        if self.is_main:
            self._outcome.write_details(name, rows_of)

    def write_check(self, problems: Sequence[str], pictures: Sequence[Picture]) -> None:
        """Finish `--mode check`: write problems.txt, contact_sheet.png and a report."""
        if self.is_main:
            self._outcome.write_check(problems, pictures)

    def export_folder(self) -> Path:
        """Return where `--mode export` writes, after moving an earlier result aside."""
        self._has_exported = True
        self._folder.make_room(None)
        self._monitor.open_log()
        return self.output_dir / "onnx"

    # Internals

    def _test_splits(self) -> list[str]:
        if not self.options.test or self.options.mode != "train":
            return []
        names = [name for name in self._split_names if name.startswith("test")]
        if not names:
            raise UserError(f"--test: {self.options.data} has no test split")
        return names

    def _go_on_from(self, branch: Branch, total: int) -> None:
        if branch.step >= total:
            raise UserError(
                f"{self.options.weights} is at step {branch.step}, and this run ends at {total}: "
                "give more --epochs"
            )
        branch.fill(self.backend)
        self._updater.skip(branch.step)
        self.progress.step = branch.step
        self.progress.evaluated = True

    def _evaluation_due(self, number: int) -> bool:
        return number in (0, self._total) or _is_due(number, self._eval_every)

    def _make_step(
        self, number: int, train_set: Samples, loaded: list[tuple[list[int], Any]]
    ) -> Step:
        names = getattr(train_set, "names", None)

        def name_of(index: int) -> str:
            return f"#{index}" if names is None else str(names[index])

        per_epoch, _ = self.length(train_set)
        self._step = Step(
            number=number,
            epoch=max(number - 1, 0) // per_epoch,
            should_evaluate=self._evaluation_due(number),
            batches=[batch for _, batch in loaded],
            names=[list(map(name_of, indices)) for indices, _ in loaded],
            _backend=self.backend,
        )
        return self._step

    def _complete_step(self) -> None:
        """Count and log the current step, if that is still to do.

        Only the recipe knows how many updates a step has. So a step is complete when the recipe
        moves on: to evaluate, to report, or to the next step.
        """
        if self._step is None or self._step.number <= self.progress.step:
            return
        if not self._step.updates:
            raise RuntimeError("a step must call run.update before it evaluates or ends")

        self.progress.step = self._step.number
        self.progress.evaluated = False
        if self._exports.average:
            self._exports.average.update()
        self._monitor.rates = self._updater.rates()
        self._monitor.note_step(self.progress, self._step_terms)
        self._step_terms = {}

    def _save(self) -> None:
        self.folder("checkpoints")
        self._monitor.book_time(self.progress)
        weights = require_finite(self.backend.weights(), self.progress.step)
        self._checkpoints.save(self.progress, weights, self._exports.describe)

    def _save_on_stop(self) -> None:
        if self.options.mode != "train":
            log.info("stopped, with the rows so far saved; the same command goes on from there")
            return
        if self.progress.step:
            self._save()
        log.info(f"stopped at step {self.progress.step} and saved; the same command resumes")

    def _finish(self) -> None:
        progress = self.progress
        without_gain = progress.evaluations_without_gain
        if progress.step < self._total:
            log.info(f"stopping early: {without_gain} evaluation(s) in a row without gain")
        if progress.skipped_steps:
            log.info(f"{progress.skipped_steps} update(s) were skipped after an fp16 overflow")

        self._save()
        score = self._outcome.own_score() if self.is_main else None
        self._exports.write("final", progress.step, score)
        ending = {"step": progress.step, "evaluations_without_gain": without_gain}
        self._folder.record(ending | self._monitor.log_totals(progress))
        for name, entry in progress.best.items():
            log.info(f"{self.output_dir / name}: {entry['score']:.4g} at step {entry['step']}")

        self._step = None
        self._conclude()

    def _conclude(self) -> None:
        if self.is_main:
            self._outcome.log_own_score()
        self._exports.push("best")


def _interval(steps: int | None, epochs: int | None, per_epoch: int) -> int:
    if epochs is not None:
        return epochs * per_epoch
    return per_epoch if steps is None else steps


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
