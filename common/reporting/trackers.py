"""Accelerate's trackers, with one named run for each output folder and a true final status."""

from __future__ import annotations

import os
import secrets
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers
from PIL import Image

from .. import files
from ..engine.ledger import TESTS, Ledger
from ..errors import UserError
from ..options import RunOptions

Status = Literal["FINISHED", "KILLED", "FAILED"]  # MLflow's words
_IDS = "trackers.json"


class Trackers:
    """Only the first process has any. They are `accelerator.trackers`, for a recipe's own use."""

    def __init__(self, folder: Path, options: RunOptions, accelerator: Accelerator) -> None:
        self.options, self.accelerator = options, accelerator
        self.folder = folder
        # The scores of `--test` belong to the run that asked for them.
        self.home = folder.parents[1] if folder.parent.name == TESTS else folder
        self._thread_hook = threading.excepthook

        asked = "log_with" in options.typed or options.log_with != ["tensorboard"]
        logs = options.mode == "train" or (options.mode == "eval" and asked)
        self.names = _installed(options.log_with, folder) if logs else []

    def start(self, step: int | None) -> None:
        """Open the run, or go on with it. Training gives the step that it starts from."""
        if not self.accelerator.is_main_process or not self.names:
            return
        threading.excepthook = self._thread_failed
        path = self.home / _IDS
        # An evaluation elsewhere may be of other weights each time.
        goes_on = step or (step is None and (self.home / "run.json").is_file())
        known = files.read_json(path) if goes_on and path.is_file() else {}

        ids = dict(known)
        for name in self.names:
            tracker = self._make(name, known.get(name), step)
            tracker.start()
            self.accelerator.trackers.append(tracker)
            if step is not None or not goes_on:
                self._store_options(tracker)
            if name == "wandb":
                ids[name] = tracker.tracker.id
            if name == "mlflow":
                ids[name] = tracker.tracker.info.run_id
        if ids != known and step is not None:
            files.write_json(path, ids)

    def log_scores(self, scores: Mapping[str, float]) -> None:
        """Log an evaluation outside training, which has no step of its own."""
        for tracker in self.accelerator.trackers:
            if tracker.name == "wandb":
                tracker.tracker.summary.update(dict(scores))
            else:
                tracker.log(dict(scores), step=0)

    def log_picture(self, name: str, image: Image.Image, step: int) -> None:
        for tracker in self.accelerator.trackers:
            if tracker.name == "mlflow":
                import mlflow

                mlflow.log_image(image, f"{name}/step_{step:07d}.png")
            elif tracker.name == "tensorboard":
                tracker.log_images({name: np.array(image)[None]}, step, dataformats="NHWC")
            elif tracker.name == "wandb":
                tracker.log_images({name: [image]}, step)

    def finish(self, status: Status) -> None:
        threading.excepthook = self._thread_hook
        trackers, self.accelerator.trackers = self.accelerator.trackers, []
        for tracker in trackers:
            if tracker.name == "mlflow":
                import mlflow

                mlflow.end_run(status)
            elif tracker.name == "wandb":
                tracker.tracker.finish(exit_code=int(status != "FINISHED"))
            elif status != "FAILED":  # a writer that met a full disk would raise that again
                tracker.finish()

    def _make(self, name: str, known: str | None, step: int | None) -> Any:
        kind, options = LOGGER_TYPE_TO_CLASS[name], self.options
        project = options.project or Path(sys.argv[0]).stem
        run_name = options.run_name or self.home.resolve().name

        if name == "tensorboard":
            Ledger(self.home).claim(name)
            return kind(name, str(self.home), purge_step=None if step is None else step + 1)
        if name == "mlflow":  # Accelerate reads MLflow's variables
            if known and "MLFLOW_RUN_ID" not in os.environ and _mlflow_has(known):
                return kind(project, run_id=known)
            return kind(project, run_name=run_name)
        if name == "wandb":
            return kind(
                options.project or os.environ.get("WANDB_PROJECT", project),
                name=options.run_name or os.environ.get("WANDB_NAME", run_name),
                id=os.environ.get("WANDB_RUN_ID", known or secrets.token_hex(6)),
                resume=os.environ.get("WANDB_RESUME", "allow"),
            )
        if kind.requires_logging_directory:
            return kind(project, str(Ledger(self.folder).claim(name)))
        return kind(project)

    def _store_options(self, tracker: Any) -> None:
        settings = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in self.options.as_dict().items()
        }
        if tracker.name == "mlflow":
            import mlflow

            # It refuses to change a parameter, so the length of an extended run is a tag.
            stored = tracker.tracker.data.params
            values = {name: str(settings.pop(name)) for name in stored.keys() & settings.keys()}
            mlflow.set_tags({name: now for name, now in values.items() if now != stored[name]})
        tracker.store_init_configuration(settings)

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        # TensorBoard's writer hands a full disk on to its next caller, which reports it.
        in_tensorboard = type(failure.thread).__module__.startswith("tensorboard")
        if not (in_tensorboard and isinstance(failure.exc_value, OSError)):
            self._thread_hook(failure)


def _mlflow_has(run_id: str) -> bool:
    """The run may have been deleted there, or its folder moved to a cluster with another store."""
    import mlflow

    try:
        return bool(mlflow.get_run(run_id).info.lifecycle_stage == "active")
    except mlflow.MlflowException:
        return False


def _installed(names: list[str], folder: Path) -> list[str]:
    names = [name for name in names if name != "none"]
    for name in names:
        try:
            found = filter_trackers(name, folder)
        except ValueError:
            found = []
        if not found:
            raise UserError(
                f"--log_with {name}: not an Accelerate tracker, or its package is not installed"
            )
    return [str(tracker) for tracker in filter_trackers(names, folder)]
