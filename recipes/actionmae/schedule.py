"""The learning rate: scaled by the batch, warmed up by the step, and dropped by the epoch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Called with the updates done so far, it returns the factor on the learning rates."""

    steps_per_epoch: int
    scale: float  # the global batch over the batch that the learning rate is given for
    warmup_epochs: float = 5
    drop_every: float = 30
    extra_drop: int = 80
    drop_factor: float = 0.1
    start_epoch: int = 0

    def __call__(self, step: int) -> float:
        step += self.start_epoch * self.steps_per_epoch
        epoch = step / self.steps_per_epoch
        drops = int(epoch // self.drop_every) + (0 < self.extra_drop <= epoch)
        warmup = min(1, (step + 1) / max(1, self.warmup_epochs * self.steps_per_epoch))
        return self.scale * warmup * self.drop_factor**drops
