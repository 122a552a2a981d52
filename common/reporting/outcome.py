"""What a launch leaves on disk: results.json, predictions.jsonl, the report and problems.txt."""

from __future__ import annotations

import dataclasses
import logging
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import files
from ..cache import stamp
from ..engine.folder import OutputFolder
from ..engine.loading import Samples
from ..engine.sources import describe_code
from ..monitor import Monitor
from ..options import RunOptions
from ..provenance import Provenance
from ..results import Evaluation, Picture
from ..samples import digest
from .predictions import UNFINISHED
from .report import contact_sheet, write_report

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

    def write_results(
        self, result: Evaluation | None, pictures: Sequence[Picture], **more: Any
    ) -> None:
        """Write results.json and the report, with the model's facts and the warnings."""
        facts = {name: value for name, value in self.provenance.facts.items() if value}
        notes: dict[str, Any] = {"model": facts, "warnings": self.monitor.warnings.all()}
        if self.options.mode != "check":
            files.write_json(
                self.path / "results.json", (result.as_json() if result else {}) | more | notes
            )
        write_report(self.path, self.title, self.options.as_dict(), result, pictures, **notes)

    def write_predictions(
        self, rows: Iterable[dict[str, Any]], pictures: Sequence[Picture], result: Evaluation | None
    ) -> None:
        self.folder.make_room(None)
        self.monitor.open_log()
        beside_training = self.folder.holds_training()
        if not beside_training:
            self.folder.write_config()
        count = files.write_rows(self.path / "predictions.jsonl", rows)
        log.info(f"predictions: {self.path / 'predictions.jsonl'}")

        if result is not None:
            self.write_results(result, pictures, weights=self.options.weights)
            log.info(result.summary())
        elif not beside_training:  # there, results.json and the report stay the run's
            self.write_results(None, pictures, rows=count, weights=self.options.weights)
        if result is not None or not beside_training:
            log.info(f"report: {self.path / 'report.html'}")
        files.remove(self.path / UNFINISHED)
        self.folder.ledger.release(UNFINISHED)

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

    def own_score(self) -> str | None:
        """Return the summary of the training run's last evaluation."""
        if (folder := self.folder.own_score()) is None:
            return None
        stored = files.read_json(folder / "results.json")
        names = [field.name for field in dataclasses.fields(Evaluation)]
        return Evaluation(**{name: stored[name] for name in names if name in stored}).summary()

    def log_own_score(self) -> None:
        if folder := self.folder.own_score():
            log.info(self.own_score())
            log.info(f"report: {folder / 'report.html'}")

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
