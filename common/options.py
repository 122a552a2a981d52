"""The options that every recipe has. A script's own dataclass extends `RunOptions`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from .errors import UserError


def option(default: Any, help: str, **argparse_settings: Any) -> Any:
    """Declare a dataclass field that is also a flag and a key of config files."""
    metadata = {"help": help, **argparse_settings}
    if isinstance(default, list):
        return dataclasses.field(
            default_factory=default.copy, metadata={**metadata, "action": "extend"}
        )
    return dataclasses.field(default=default, metadata=metadata)


@dataclass
class RunOptions:
    # What to run
    mode: Literal["train", "eval", "predict", "check", "export"] = option(
        "train", "`check` reads --data and lists its problems; `export` writes ONNX"
    )
    config: str | None = option(None, "a preset's name or a YAML file; flags override it")
    data: str | None = option(None, "a folder, a table, a Hub dataset id, or `demo`")
    columns: list[str] = option([], "your table's column names, as in image=file_name")
    weights: str | None = option(None, "an exported folder, a Hub id, or the authors' checkpoint")
    input: str | None = option(None, "a file, folder or table to predict on")
    output_dir: str | None = option(None, "where results go and runs resume (default: under runs/)")
    skip_bad_samples: bool = option(False, "leave out and count unusable samples; do not stop")

    # Training
    batch_size: int = option(8, "the global batch of one update, whatever the hardware")
    gradient_accumulation_steps: int | None = option(
        None, "split each process's part of the batch further (default: the launcher's)"
    )
    eval_batch_size: int | None = option(None, "per process (default: the training micro-batch)")
    epochs: int = option(1, "passes over the training set")
    max_steps: int | None = option(None, "the run's length in updates, in place of --epochs")
    patience: int | None = option(None, "stop early after more evaluations without gain than this")
    max_grad_norm: float = option(0.0, "clip the gradient to this L2 norm; 0 disables")
    sync_batchnorm: bool = option(False, "share batch-norm statistics between processes")
    seed: int = option(0, "fixes initial weights, sample order, augmentation and dropout")
    num_workers: int | None = option(
        None, "loader workers per process (default: up to 8 on CUDA, else 0)"
    )
    ema_decay: float = option(0.0, "score and export the weights' moving average; try 0.999")

    # Logs and checkpoints
    log_every: int = option(10, "steps between rows of metrics.jsonl")
    eval_every: int | None = option(
        None, "steps between evaluations (default: an epoch; 0: only at the end)"
    )
    eval_first: bool = option(False, "also evaluate before the first step")
    save_every: int | None = option(
        None, "steps between checkpoints (default: an epoch; 0: only at the end)"
    )
    keep_checkpoints: int = option(3, "newest checkpoints that stay beside the best; 0 keeps all")
    push_to_hub: str | None = option(None, "a private Hub repository that gets the best model")
    log_with: list[str] = option(["tensorboard"], "Accelerate trackers, or `none`")

    # Experiments
    _: dataclasses.KW_ONLY
    test: bool = option(False, "end training by scoring the best model on each test split")
    eval_every_epochs: int | None = option(None, "--eval_every, in epochs")
    save_every_epochs: int | None = option(None, "--save_every, in epochs")
    keep_every_epochs: int | None = option(None, "keep the checkpoint of every Nth epoch for good")
    with_optimizer: bool = option(False, "go on from the step and optimizer of --weights")
    project: str | None = option(None, "the trackers' project (default: the script's name)")
    run_name: str | None = option(None, "this run's name there (default: its folder's)")

    # Speed and memory
    deterministic: bool = option(False, "on a GPU, prefer kernels that repeat to the bit; slower")
    compile: bool = option(False, "use torch.compile; the first step then takes minutes")
    activation_checkpointing: bool = option(False, "save memory by recomputing blocks in backward")
    tf32: bool = option(True, "on a GPU, let fp32 products and convolutions round to TF32")
    profile: bool = option(False, "write a profiler trace of three steps or batches to profile/")

    # Images
    channels: list[int] = option([], "an image's channels or pages to use, from 1 (default: all)")

    # Results and resuming
    save_pictures: bool = option(True, "in eval and predict, write visualisations to pictures/")
    push_public: bool = option(False, "let --push_to_hub upload to a public repository")
    allow_overlap: bool = option(False, "train although files are in two splits; results say so")
    allow_edits: bool = option(False, "resume although the script or its folder has been edited")

    # Options that may change when a run resumes. A change to any other one is refused.
    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"mode", "config", "input", "output_dir", "epochs", "max_steps", "patience"}
        | {"gradient_accumulation_steps", "eval_batch_size", "num_workers"}
        | {"log_every", "eval_every", "eval_first", "save_every", "keep_checkpoints"}
        | {"log_with", "push_to_hub", "push_public", "save_pictures", "allow_edits"}
        | {"compile", "activation_checkpointing", "tf32", "profile", "deterministic"}
        | {"eval_every_epochs", "save_every_epochs", "keep_every_epochs"}
        | {"test", "project", "run_name"}
    )
    # Whether the recipe has a model of its own to evaluate and predict with, given no weights.
    HAS_DEFAULT_MODEL: ClassVar[bool] = False
    # The migration of runs of format 1: the values that they behaved by, where they stored none.
    IN_FORMAT_1: ClassVar[Mapping[str, Any]] = {}

    def __post_init__(self) -> None:
        self.given: set[str] = set()  # the options that a flag or a config file has set
        self.typed: set[str] = set()  # those of them that were flags
        self.kept: dict[str, Any] = {}  # a resumed run's values, in place of today's defaults
        self.resume_from: str | None = None  # a checkpoint to build the model from, like an export

        for name, value in self.as_dict().items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise UserError(f"--{name} must be finite and not negative, but is {value}")
        self.require_positive("batch_size", "gradient_accumulation_steps", "eval_batch_size")
        self.require_positive("epochs", "max_steps", "log_every", "keep_every_epochs")
        if self.with_optimizer and self.mode == "train" and self.weights is None:
            raise UserError("--with_optimizer needs --weights, a checkpoint to go on from")
        if self.ema_decay >= 1:
            raise UserError("--ema_decay must be below 1")

    def require_positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) == 0:
                raise UserError(f"--{name} must be above 0")

    def adopt(self, values: Mapping[str, Any], source: object) -> None:
        """Take the values that `source`, such as an export, decides, unless the user disagrees."""
        for name, value in values.items():
            asked = getattr(self, name)
            if name in self.given and asked not in (None, [], value):
                raise UserError(f"{source} has {name} {value}, but the options ask for {asked}")
            setattr(self, name, value)

    def refuse_flags(self, names: Iterable[str], reason: str) -> None:
        """Stop at a flag that would have no effect. A config file serves all modes, so it may."""
        for name in sorted(self.typed.intersection(names)):
            raise UserError(f"--{name} would have no effect: {reason}")

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
