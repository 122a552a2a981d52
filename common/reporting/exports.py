"""The models that a run leaves: `best/`, `final/` and `last_good/`, and their way to the Hub."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn

from ..engine.backends import Backend
from ..engine.ema import MovingAverage
from ..engine.environment import describe_launch, without_paths
from ..errors import UserError
from ..pretrained import describe_model, export, push_folder
from ..provenance import Provenance
from ..results import Evaluation

log = logging.getLogger(__name__)


@dataclass
class Exports:
    folder: Path
    backend: Backend
    provenance: Provenance = field(default_factory=Provenance)
    beside: list[Any] = field(default_factory=list)  # things with a `save_pretrained`
    average: MovingAverage | None = None
    # The recipe's own copy of the model, if that is what it evaluates.
    scored: nn.Module | None = None

    def weights(self) -> dict[str, Tensor]:
        """Return the weights that are evaluated. Every process must call this."""
        return self.average.weights() if self.average else self.backend.weights()

    def write(self, name: str, step: int, result: Evaluation | None) -> None:
        """Export the weights that were evaluated, with their scores. Every process calls this."""
        weights = require_finite(self.scored.state_dict() if self.scored else self.weights(), step)
        if self.backend.accelerator.is_main_process:
            facts = {"step": str(step), "score": result.summary() if result else None}
            options = self.backend.options.as_dict()
            environment = without_paths(describe_launch(self.backend) | {"options": options})
            environment["parent"] = self.provenance.facts.get("started from")
            records = {
                "scores.json": {"step": step} | (result.as_json() if result else {}),
                "environment.json": environment,
            }
            model, folder = self.backend.unsharded, self.folder / name
            export(model, weights, folder, self.provenance, facts, self.beside, records)

    def describe(self, checkpoint: Path) -> None:
        """Add what makes a checkpoint open as a model."""
        describe_model(self.backend.unsharded, self.provenance, self.beside, checkpoint)

    def keep_last_good(self, step: int) -> str:
        """Export the weights from before a failed step, if sound, and say what was kept."""
        try:
            self.write("last_good", step, None)
            outcome = f"the weights from before it are in {self.folder / 'last_good'}"
        except UserError:  # the failed pass has spoilt batch-norm statistics
            outcome = "earlier checkpoints are intact"
        self.backend.accelerator.wait_for_everyone()
        return outcome

    def push(self, name: str | None) -> None:
        """Upload an export if the options ask for it. Without a name, only try the repository."""
        options = self.backend.options
        if options.push_to_hub and self.backend.accelerator.is_main_process:
            push_folder(
                self.folder / name if name else None,
                options.push_to_hub,
                private=not options.push_public,
            )
            if name:
                log.info(f"{self.folder / name} is on the Hub as {options.push_to_hub}")


def require_finite(weights: dict[str, Tensor], step: int) -> dict[str, Tensor]:
    broken = gather_object(
        [name for name, tensor in weights.items() if not tensor.isfinite().all()]
    )
    if broken:
        raise UserError(f"step {step}: {broken[0]} is not finite. Earlier checkpoints are intact")
    return weights
