"""What a launch leaves on disk: results.json, predictions.jsonl, the report and problems.txt."""

from __future__ import annotations

import dataclasses
import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import files
from ..cache import stamp
from ..engine.folder import OutputFolder
from ..engine.handover import Handover
from ..engine.ledger import TESTS
from ..engine.loading import Samples
from ..engine.sources import describe_code
from ..monitor import Monitor
from ..options import RunOptions
from ..provenance import Provenance, data_name, weights_name
from ..results import Evaluation, Picture
from ..samples import digest
from ..spreadsheets import write_csv
from .predictions import UNFINISHED
from .report import Page, contact_sheet, write_report

log = logging.getLogger(__name__)

# No row of a prediction or evaluation depends on these.
_WITHOUT_EFFECT = {
    "config",
    "output_dir",
    "skip_bad_samples",
    "num_workers",
    "eval_batch_size",
    "batch_size",
}
_WITHOUT_EFFECT |= {
    "gradient_accumulation_steps",
    "compile",
    "profile",
    "log_with",
    "project",
    "run_name",
    "cache_dir",
    "cache_frames",
}


class Outcome:
    """Only the first process calls these methods."""

    def __init__(
        self, options: RunOptions, folder: OutputFolder, monitor: Monitor, provenance: Provenance
    ) -> None:
        self.options = options
        self.folder = folder
        self.monitor = monitor
        self.provenance = provenance
        self.path = folder.path
        self.title = Path(sys.argv[0]).stem.replace("_", " ").capitalize()
        self._pictured: int | None = None

    def write_results(
        self,
        result: Evaluation | None,
        pictures: Sequence[Picture],
        samples: Iterable[dict[str, Any]] = (),
        unfinished: str = "",
        **more: Any,
    ) -> None:
        """Write results.json and the report, with the model's facts and the warnings."""
        options = self.options
        facts = {name: value for name, value in self.provenance.facts.items() if value}
        warnings = self.monitor.warnings.all()
        if options.mode != "check":
            content = (result.as_json() if result else {}) | more
            files.write_json(
                self.path / "results.json", content | {"model": facts, "warnings": warnings}
            )

        weights = more.get("weights")
        heading = {
            "run": options.run_name or self.path.resolve().name,
            "data": data_name(options.input if options.mode == "predict" else options.data),
            "weights": weights and (weights if "step" in more else weights_name(weights)),
            "date": time.strftime("%Y-%m-%d %H:%M %Z"),
        }
        page = Page(self.title, heading | facts, options.as_dict(), warnings, unfinished)
        write_report(self.path, page, result, pictures, samples)

    def write_training_results(self, result: Evaluation, step: int, total: int, ends: bool) -> None:
        unfinished = "" if ends else f"This run is unfinished: it is at step {step} of {total}."
        weights = f"the model at step {step}"
        self.write_results(
            result, result.pictures, result.predictions, unfinished, step=step, weights=weights
        )

        # A sheet in each tenth of the run is enough to follow it by.
        tenth = 10 * step // total
        if result.pictures and self.monitor.trackers.names and tenth != self._pictured:
            self._pictured = tenth
            self.monitor.trackers.log_picture("validation", contact_sheet(result.pictures), step)

    def write_predictions(
        self, rows: Iterable[dict[str, Any]], pictures: Sequence[Picture], result: Evaluation | None
    ) -> None:
        self.folder.make_room(None)
        self.monitor.open_log()
        beside_training = self.folder.holds_training()
        if not beside_training:
            self.folder.write_config()
        count = files.write_rows(self.path / "predictions.jsonl", rows)
        write_csv(self.path / "predictions.csv", self._predictions)
        log.info(f"predictions: {self.path / 'predictions.jsonl'} and predictions.csv")

        weights: dict[str, Any] = {"weights": self.options.weights}
        weights["weights_step"] = self._weights_step()
        if result is not None:
            self.write_results(result, pictures, self._predictions(), **weights)
            log.info(result.summary())
            scores = {f"{result.split}/{name}": value for name, value in result.metrics.items()}
            self.monitor.trackers.start(step=None)
            self.monitor.trackers.log_scores(scores)
        elif not beside_training:  # there, results.json and the report stay the run's
            self.write_results(None, pictures, self._predictions(), rows=count, **weights)
        if result is not None or not beside_training:
            log.info(f"report: {self.path / 'report.html'}")
        files.remove(self.path / UNFINISHED)
        self.folder.ledger.release(UNFINISHED)

    def write_details(
        self, name: str, rows_of: Callable[[dict[str, Any]], Iterable[dict[str, Any]]]
    ) -> None:
        def rows() -> Iterator[dict[str, Any]]:
            for row in self._predictions():
                yield from rows_of(row)

        write_csv(self.path / name, rows)
        log.info(f"details: {self.path / name}")

    def write_check(self, problems: Sequence[str], pictures: Sequence[Picture]) -> None:
        beside_training = self.folder.holds_training()
        if not beside_training:
            self.folder.make_room(None)
        files.write_text(
            self.path / "problems.txt", "".join(f"{problem}\n" for problem in problems)
        )
        if pictures:
            with files.atomic(self.path / "contact_sheet.png") as draft:
                contact_sheet(pictures).save(draft, "PNG")
            log.info(f"contact sheet: {self.path / 'contact_sheet.png'}")
        if not beside_training:
            self.monitor.open_log()
            self.write_results(None, pictures)

    def own_score(self) -> Evaluation | None:
        """Return the training run's last evaluation."""
        folder = self.folder.own_score()
        return _evaluation_in(folder / "results.json") if folder else None

    def log_own_score(self) -> None:
        folder, last = self.folder.own_score(), self.own_score()
        if folder and last:
            log.info(f"final model: {last.summary()}")
            if best := _evaluation_in(self.path / "best" / "scores.json"):
                log.info(f"best model: {best.summary()}")
            log.info(f"report: {folder / 'report.html'}")

    def handover(self, test_splits: Sequence[str]) -> Handover:
        """Return what `main` gives its caller, and the tests to run. Every process calls this."""
        options = self.options
        results: dict[str, Any] = {"output_dir": self.path}
        folder = self.folder.own_score() if options.mode == "train" else self.path
        beside_training = options.mode != "eval" and self.folder.holds_training()
        if folder and (options.mode == "train" or not beside_training):
            results |= _json_in(folder / "results.json")
        if options.mode == "train":
            results["best"] = _json_in(self.path / "best" / "scores.json")

        shared = ["--config", str(self.path / "config.yaml"), "--mode", "eval"]
        shared += ["--weights", str(self.path / "best"), "--data", str(options.data)]
        shared += [f"--log_with={name}" for name in options.log_with]
        tests = {
            split: [*shared, "--split", split, "--output_dir", str(self.path / TESTS / split)]
            for split in test_splits
        }
        return Handover(results, tests)

    def _predictions(self) -> Iterator[dict[str, Any]]:
        with (self.path / "predictions.jsonl").open("rb") as file:
            yield from map(json.loads, file)

    def _weights_step(self) -> int | None:
        """`best/` changes as its run goes on, so its path alone does not say which weights."""
        if self.options.weights is None:
            return None
        return _json_in(Path(self.options.weights).expanduser() / "scores.json").get("step")

    def subject(self, samples: Samples, about: str) -> str:
        """Return a digest of all that a result depends on: options, files, code and samples."""
        values = {
            name: value
            for name, value in self.options.as_dict().items()
            if name not in _WITHOUT_EFFECT
        }
        named = []
        for name, value in values.items():
            for word in value if isinstance(value, list) else [value]:
                named += _files_named(word, whole_folder=name == "weights")
        code = repr(
            sorted((name, entry["digest"]) for name, entry in describe_code(self.options).items())
        )
        return digest([repr(values), stamp(named), code, about, *_names(samples)])


def _json_in(path: Path) -> dict[str, Any]:
    return dict(files.read_json(path)) if path.is_file() else {}


def _evaluation_in(path: Path) -> Evaluation | None:
    stored = _json_in(path)
    if "metrics" not in stored:
        return None
    names = [field.name for field in dataclasses.fields(Evaluation)]
    return Evaluation(**{name: stored[name] for name in names if name in stored})


def fingerprint_of(*datasets: Samples) -> str | None:
    """Join the datasets' `fingerprint`s, followed by a digest of their `contents`."""
    marks = [getattr(dataset, "fingerprint", "") or "" for dataset in datasets]
    marks += [digest(dataset.contents) for dataset in datasets if hasattr(dataset, "contents")]
    return "".join(marks) or None


def _names(samples: Samples) -> Iterable[str]:
    names = getattr(samples, "names", range(len(samples)))
    return (str(names[index]) for index in range(len(samples)))


def _files_named(word: Any, whole_folder: bool) -> list[Path]:
    try:
        path = Path(word).expanduser()
        if whole_folder and path.is_dir():
            return [file for file in files.visible(path) if file.is_file()]
        return [path] if path.is_file() else []
    except (TypeError, ValueError, OSError, RuntimeError):  # a number, a phrase
        return []
