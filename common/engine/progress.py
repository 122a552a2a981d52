"""Everything about a run's position that is not a tensor. Checkpoints store it as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Progress:
    step: int = 0  # updates done
    evaluated: bool = False  # whether this step's evaluation, if it is due one, has been completed
    # Export folder -> its step and score.
    best: dict[str, dict[str, float]] = field(default_factory=dict)
    evaluations_without_gain: int = 0
    loss_scale: float = 2.0**16  # fp16 only, like the next two
    steps_at_scale: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0  # of all launches, with evaluating and saving
    timed_steps: int = 0  # the steps that those cover
    warnings: list[str] = field(default_factory=list)  # of all launches so far
    counts: dict[str, int] = field(default_factory=dict)  # what `Run.count` has added up
    # Term -> [sum, count], so that a stop does not change a mean in the log.
    since_log: dict[str, list[float]] = field(default_factory=dict)
    since_epoch: dict[str, list[float]] = field(default_factory=dict)
