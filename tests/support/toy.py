"""A tiny recipe that uses every part of `Run`, and can be told to go wrong."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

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
    scores: list[float] = option([], "report these, one for each step")
    fault: str = option("", "nan, nan_gradient, crash, or a signal's name")
    fault_step: int = option(0, "")
    fault_process: int = option(0, "")
    fault_in_evaluation: bool = option(False, "")
    log_every: int = option(1, "")
    log_with: list[str] = option(["none"], "")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"fault", "fault_step", "fault_process", "fault_in_evaluation"}


@dataclass
class ToyConfig:
    live_norm: bool = False
    dropout: float = 0.0


class Toy(Pretrained):
    model_type, config_class = "toy", ToyConfig

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.stem = nn.Sequential(nn.Conv2d(1, 6, 3, bias=False), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten())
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
        return {"x": self.x[index] + 0.1 * torch.randn(1, 4, 4), "y": self.x[index, 0, 0, :3], "index": index}


def go_wrong(run, options, step, in_evaluation, loss=None):
    where = (options.fault_step, options.fault_process, options.fault_in_evaluation)
    if (step.number, run.accelerator.process_index, in_evaluation) == where:
        if options.fault == "nan":
            return loss * torch.nan
        if options.fault == "nan_gradient":
            return loss + (loss - loss.detach()).abs().sqrt()
        if options.fault == "crash":
            raise ZeroDivisionError("the planted fault")
        os.kill(os.getpid(), getattr(signal, options.fault))
    return loss


def score(run, options, step):
    rows = []
    with run.evaluating() as model:
        for batch in run.batches(Noise(11, seed=1)):
            go_wrong(run, options, step, in_evaluation=True)
            errors = (model(batch["x"]) - batch["y"]).square().mean(1)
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

        def optimizer_of(*names):
            groups = [{"name": name, "params": model.get_submodule(name).parameters()} for name in names]
            return (torch.optim.SGD if options.sgd else torch.optim.AdamW)(groups, options.lr, weight_decay=0.1)

        def schedule(step):
            return {"stem": float(step >= options.unfreeze), "sometimes": 1.0, "head": 0.9**step}

        optimizers = [optimizer_of("head", "stem", "sometimes", "never_trained")]
        optimizers += [optimizer_of("stem", "head")] if options.second_optimizer else []
        model, *optimizers = run.prepare(model, *optimizers)
        for batch in run.rehearsal(Noise(26, seed=0)) if options.rehearse else []:
            run.backward(model(batch["x"], detour=True).square().mean())
        for step in run.steps(Noise(26, seed=0)):
            detour = step.shared_rng().random() < 0.5
            for optimizer in optimizers if step.number >= options.second_optimizer else optimizers[:1]:
                for batch in step:
                    output = model(batch["x"], frozen=step.number <= options.unfreeze, detour=detour)
                    fit = go_wrong(run, options, step, False, F.mse_loss(output, batch["y"]))
                    spread = (output @ step.concat(output).T).logsumexp(1).mean() if options.contrastive else 0
                    run.backward({"loss": fit + spread, "fit": fit, "size": batch["y"].abs().mean()})
                run.update(optimizer, schedule)
            if step.should_evaluate:
                run.report(score(run, options, step))


if __name__ == "__main__":
    main()
