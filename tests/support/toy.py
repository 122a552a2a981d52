"""A tiny recipe that uses every part of `Run`, and can be told to go wrong."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from common.config import parse_options
from common.errors import script
from common.options import RunOptions, option
from common.pretrained import Pretrained
from common.results import Evaluation
from common.run import Run


@dataclass
class Options(RunOptions):
    data: str | None = option("toy", "")
    lr: float = option(0.01, "")
    sgd: bool = option(False, "")
    live_norm: bool = option(False, "batch norm in training mode")
    dropout: float = option(0.0, "")
    unfreeze: int = option(0, "the stem is frozen for this many steps")
    rehearse: bool = option(False, "")
    contrastive: bool = option(False, "add a term that spans the global batch")
    second_optimizer: int = option(0, "from this step on, a second optimizer shares the stem")
    scheduler: str = option("", "a key of SCHEDULERS, in place of the schedule function")
    by_hand: bool = option(False, "keep the scheduler from run.prepare, and step it in the loop")
    halve_at: int = option(0, "the loop halves the learning rates at this step")
    registered: bool = option(False, "scale the loss by state that is registered for checkpointing")
    own_average: bool = option(False, "score an AveragedModel")
    scores: list[float] = option([], "report these, one for each step")
    fault: str = option("", "nan, nan_gradient, memory, crash, or a signal's name")
    fault_step: int = option(0, "")
    fault_process: int = option(0, "")
    fault_in_evaluation: bool = option(False, "")
    log_every: int = option(1, "")
    log_with: list[str] = option(["none"], "")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {
        "fault",
        "fault_step",
        "fault_process",
        "fault_in_evaluation",
    }


SCHEDULERS = {
    "warm_cosine": lambda optimizer: transformers.get_cosine_schedule_with_warmup(optimizer, 2, 9),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=9),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, 1, 3), lr_scheduler.MultiStepLR(optimizer, [2, 4])],
        [3],
    ),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
}


class Tally:
    def __init__(self):
        self.count = np.zeros(1)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@dataclass
class ToyConfig:
    live_norm: bool = False
    dropout: float = 0.0


class Toy(Pretrained):
    model_type, config_class = "toy", ToyConfig

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.stem = nn.Sequential(
            nn.Conv2d(1, 6, 3, bias=False), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten()
        )
        self.never_trained = nn.Linear(24, 24).requires_grad_(False)
        self.sometimes = nn.Linear(24, 24)
        self.head = nn.Linear(24, 3)

    def train(self, mode=True):
        super().train(mode)
        self.stem[1].train(mode and self.config.live_norm)
        return self

    def forward(self, x, frozen=False, detour=False):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            x = self.stem(x)
        x = F.dropout(self.never_trained(x), self.config.dropout, self.training)
        return self.head(x + self.sometimes(x) if detour else x)


class Noise:
    def __init__(self, size, seed):
        self.x = torch.randn(size, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
        self.names = [f"sample_{index}" for index in range(size)]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {
            "x": self.x[index] + 0.1 * torch.randn(1, 4, 4),
            "y": self.x[index, 0, 0, :3],
            "index": index,
        }


def go_wrong(run, options, step, in_evaluation, loss=None):
    where = (options.fault_step, options.fault_process, options.fault_in_evaluation)
    if (step.number, run.accelerator.process_index, in_evaluation) == where:
        if options.fault == "nan":
            return loss * torch.nan
        if options.fault == "nan_gradient":
            return loss + (loss - loss.detach()).abs().sqrt()
        if options.fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if options.fault == "crash":
            raise ZeroDivisionError("the planted fault")
        os.kill(os.getpid(), getattr(signal, options.fault))
    return loss


def score(run, options, step, instead=None):
    rows = []
    with run.evaluating() as model:
        for batch in run.batches(Noise(11, seed=1)):
            go_wrong(run, options, step, in_evaluation=True)
            errors = ((instead or model)(batch["x"]) - batch["y"]).square().mean(1)
            rows += zip(batch["index"].tolist(), errors.tolist(), strict=True)
    indices, errors = zip(*run.gather(rows), strict=True)
    assert indices == tuple(range(11))
    error = options.scores[step.number - 1] if options.scores else sum(errors) / len(errors)
    metrics = {"error": error, "late": -step.number}
    outputs = {"late": "late"} if options.second_optimizer else {}
    return Evaluation(len(errors), metrics, "error", False, {"error": 1.0}, "zero", outputs=outputs)


@script
def main():
    options = parse_options(Options, Path(__file__).parent)
    with Run(options) as run:
        model = Toy(ToyConfig(options.live_norm, options.dropout))
        if options.weights:
            model = Toy.from_pretrained(options.weights)

        def optimizer_of(*names):
            groups = [
                {"name": name, "params": model.get_submodule(name).parameters()} for name in names
            ]
            return (torch.optim.SGD if options.sgd else torch.optim.AdamW)(
                groups, options.lr, weight_decay=0.1
            )

        def schedule(step):
            return {"stem": float(step >= options.unfreeze), "sometimes": 1.0, "head": 0.9**step}

        optimizers = [optimizer_of("head", "never_trained", "stem", "sometimes")]
        optimizers += [optimizer_of("stem", "head")] if options.second_optimizer else []
        average = swa_utils.AveragedModel(
            model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7)
        ).eval()
        scheduler = SCHEDULERS[options.scheduler](optimizers[0]) if options.scheduler else None
        if scheduler and not options.by_hand:
            model, *optimizers, schedule = run.prepare(model, *optimizers, scheduler)
        else:
            model, *optimizers = run.prepare(model, *optimizers)
        tally = Tally()
        if options.registered:
            run.accelerator.register_for_checkpointing(tally)
            with run.accelerator.autocast():
                (run.output_dir / "autocast.txt").write_text(
                    str((torch.eye(2) @ torch.eye(2)).dtype)
                )

        for batch in run.rehearsal(Noise(26, seed=0)) if options.rehearse else []:
            run.backward(model(batch["x"], detour=True).square().mean())
        for step in run.steps(Noise(26, seed=0)):
            tally.count += options.registered * bool(step.batches)
            for group in (
                optimizers[0].param_groups
                if step.number == options.halve_at and step.batches
                else []
            ):
                group["lr"] /= 2
            detour = step.shared_rng().random() < 0.5
            for optimizer in (
                optimizers if step.number >= options.second_optimizer else optimizers[:1]
            ):
                for batch in step:
                    output = model(
                        batch["x"], frozen=step.number <= options.unfreeze, detour=detour
                    )
                    fit = go_wrong(run, options, step, False, F.mse_loss(output, batch["y"]))
                    spread = (
                        (output @ step.concat(output).T).logsumexp(1).mean()
                        if options.contrastive
                        else 0
                    )
                    run.backward(
                        {
                            "loss": fit * (1 + float(tally.count[0])) + spread,
                            "fit": fit,
                            "size": batch["y"].abs().mean(),
                        }
                    )
                run.update(optimizer, None if options.by_hand else schedule)
            if options.by_hand and scheduler and step.batches:
                scheduler.step()
            if options.own_average:
                average.update_parameters(model)
            if step.should_evaluate:
                run.report(score(run, options, step, average if options.own_average else None))


if __name__ == "__main__":
    main()
