"""What `Run` and transformers' `Trainer` cost over a bare PyTorch loop, on the template recipe.

The three loops take one step each in turn, so that drift in the machine's speed cancels.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import io
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from common.image_table import ImageTable
from common.run import Run
from recipes import image_classification as template

_WARM_UP = 3


def bare_loop(run: Run, model: Any, dataset: Any) -> Iterator[None]:
    optimizer = torch.optim.AdamW(model.to(run.device).train().parameters(), 3e-4, fused=True)
    for batch in DataLoader(dataset, run.options.batch_size, shuffle=True, drop_last=True):
        batch = {name: tensor.to(run.device) for name, tensor in batch.items()}
        with run.backend.autocast():
            logits = template.logits_of(model, batch)
        cross_entropy(logits, batch["label"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def run_loop(run: Run, model: Any, dataset: Any) -> Iterator[None]:
    """The template's loop, logging as it does by default."""
    model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters(), 3e-4, fused=True))
    for step in run.steps(dataset):
        for batch in step:
            run.backward(cross_entropy(template.logits_of(model, batch), batch["label"]))
        run.update(optimizer, lambda done: 1.0)
        yield


def time_all(run: Run, model: Any, dataset: Any, steps: int) -> dict[str, list[float]]:
    """Return each loop's seconds a step. The others run in a callback of `Trainer`'s loop."""
    loops = {
        "bare": bare_loop(run, copy.deepcopy(model), dataset),
        "Run": run_loop(run, copy.deepcopy(model), dataset),
    }
    times: dict[str, list[float]] = {name: [] for name in (*loops, "Trainer")}
    marks = [time.perf_counter()]

    def lap(name: str) -> None:
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())
        times[name].append(marks[-1] - marks[-2])

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **more: Any) -> None:
            lap("Trainer")
            for name in sorted(loops, reverse=len(marks) % 2 == 0):
                next(loops[name])
                lap(name)

    class Trainer(transformers.Trainer):
        def compute_loss(
            self, model: Any, inputs: Any, *arguments: Any, **more: Any
        ) -> torch.Tensor:
            return cross_entropy(template.logits_of(model, inputs), inputs["label"])

    arguments = transformers.TrainingArguments(
        output_dir=str(run.output_dir / "trainer"),
        per_device_train_batch_size=run.options.batch_size,
        max_steps=_WARM_UP + steps,
        max_grad_norm=0,
        bf16=run.backend.precision == "bf16",
        logging_steps=run.options.log_every,
        report_to="tensorboard",
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model, arguments, torch.utils.data.default_collate, dataset, callbacks=[TakeTurns()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return {name: seconds[_WARM_UP:] for name, seconds in times.items()}


def measure(source: str, batch_size: int, steps: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        size = batch_size * (steps + _WARM_UP + 1) + 1  # one epoch
        settings: dict[str, Any] = {
            "batch_size": batch_size,
            "demo_size": size,
            "val_size": 1,
            "num_workers": 0,
        }
        options = template.Options(data="demo", output_dir=scratch, model=source, **settings)
        with Run(options) as run:
            table = ImageTable(run, options, ["label"], template.generate)
            model, plain = template.load_model(run, options, table)
            sample = partial(plain, augment=template.augmentation(options))
            return time_all(run, model, table.dataset(sample, "train"), steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default=template.Options.model,
        help="as the template's option; `tiny` is its demo's",
    )
    parser.add_argument("--batch_size", type=int, default=template.Options.batch_size)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    times = measure(arguments.model, arguments.batch_size, arguments.steps)
    bare = statistics.fmean(times["bare"])
    print(f"{'loop':<10}{'ms a step':>12}{'over bare':>12}{'standard error':>16}")
    for name, seconds in times.items():
        extra = [(own - base) / bare for own, base in zip(seconds, times["bare"], strict=True)]
        error = statistics.stdev(extra) / len(extra) ** 0.5
        print(
            f"{name:<10}{1000 * statistics.fmean(seconds):>12.1f}"
            f"{statistics.fmean(extra):>12.1%}{error:>16.1%}"
        )


if __name__ == "__main__":
    main()
