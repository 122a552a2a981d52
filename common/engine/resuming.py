"""Finding the run that a launch continues, and picking it up."""

from __future__ import annotations

import logging
from typing import Any

from ..errors import UserError
from ..options import RunOptions
from ..provenance import Provenance, data_name, weights_name
from .checkpoints import Checkpoints
from .folder import TRAINING, OutputFolder
from .progress import Progress

log = logging.getLogger(__name__)


class Resumption:
    """Every process calls every method."""

    def __init__(self, options: RunOptions, folder: OutputFolder, checkpoints: Checkpoints) -> None:
        self.options, self.folder, self.checkpoints = options, folder, checkpoints
        self._state: dict[str, Any] | None = None

    def find_start(self) -> Provenance:
        """Set `options.resume_from` before the model is built, and return its provenance."""
        options = self.options
        if options.mode == "train" and self.folder.holds_training():
            self._state = self.checkpoints.newest()
            # A run that was killed before any checkpoint starts again from its first weights.
            candidates = [self.folder.path / "final"]
            if self._state:
                newest = self.checkpoints.path(self._state["progress"]["step"])
                candidates = [newest, *candidates, self.folder.path / "best"]
            options.resume_from = next(
                (str(path) for path in candidates if (path / "config.json").is_file()), None
            )

        source = options.resume_from or options.weights
        provenance = Provenance.read(source) if source else Provenance()
        if options.mode == "train":
            if options.weights and not options.resume_from:
                provenance.note_terms(options.weights)
            provenance.data = data_name(options.data)
            provenance.val_size = getattr(options, "val_size", None)
            if options.weights:
                provenance.facts["started from"] = weights_name(options.weights)
        return provenance

    def pick_up(self, samples: int, fingerprint: str | None, total: int) -> Progress | None:
        """Return where training goes on; or None, touching nothing, if the run is finished."""
        finished = self.folder.claim(samples, fingerprint)
        if finished and (
            finished["step"] >= total or self.out_of_patience(finished["evaluations_without_gain"])
        ):
            log.info(
                f"this run finished at step {finished['step']}; "
                "raise its length, or use a new --output_dir"
            )
            return None

        progress = self.checkpoints.position(self._state)
        if finished and not progress.step:
            raise UserError(
                f"{self.checkpoints.folder} is empty, so the finished run there cannot be extended"
            )
        if progress.step > total:
            raise UserError(
                f"{self.folder.path} is at step {progress.step}, past the {total} steps asked for"
            )

        self.folder.make_room(TRAINING)
        self.folder.accelerator.wait_for_everyone()
        self.checkpoints.restore(progress)
        if progress.step:
            log.info(f"resuming from {self.checkpoints.path(progress.step)}")
        self.folder.record(finished=None)
        self.folder.write_config()
        return progress

    def out_of_patience(self, evaluations_without_gain: int) -> bool:
        return (
            self.options.patience is not None and evaluations_without_gain > self.options.patience
        )
