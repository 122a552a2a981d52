"""The runs that `python -m recipes verify` compares. The launcher starts this on every process."""

from __future__ import annotations

import importlib
import logging
import math
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list, gather_object, patch_environment

from common import files
from common.config import parse_options
from common.engine.backends import choose_backend
from common.engine.launch import make_accelerator
from common.errors import script

from .verify import STEPS

_JSON = "ACCELERATE_DEEPSPEED_CONFIG_FILE"


class _Interrupter(logging.Handler):
    """Signals this process as a scheduler would, once the log shows the third step."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("step 3/"):
            signal.raise_signal(signal.SIGTERM)


def run_alone(recipe: Any, folder: Path) -> None:
    settings = files.read_json(folder / "settings.json")
    # Under SLURM this process has its task's variables, and is meant to run by itself.
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PMI_", "OMPI_"))]:
        del os.environ[name]
    with patch_environment(ACCELERATE_MIXED_PRECISION="no", ACCELERATE_USE_CPU=settings["cpu"]):
        recipe.main([*settings["flags"], "--tf32", "false", "--output_dir", folder / "alone"])


def run_launched(recipe: Any, folder: Path) -> None:
    # Meet the other processes. The first one's folder serves for all.
    options = parse_options(recipe.Options, recipe.PRESETS, ["--config", "smoke"])
    accelerator = make_accelerator(options)
    parts = accelerator.num_processes * choose_backend(accelerator, options).accumulation
    is_main = accelerator.is_main_process
    own_folder, folder = folder, broadcast_object_list([folder.resolve()])[0]
    ranks = gather_object([_place(accelerator)])

    flags = _flags(options, parts)
    if is_main:
        on_cpu = accelerator.device.type == "cpu"
        files.write_json(folder / "settings.json", {"flags": flags, "cpu": on_cpu})
        files.write_json(folder / "ranks.json", ranks)
    AcceleratorState._reset_state(reset_partial_state=True)

    def train(name: str, in_fp32: bool) -> None:
        with patch_environment(**_environment(own_folder, in_fp32)):
            recipe.main([*flags, "--tf32", not in_fp32, "--output_dir", folder / name])

    train("fp32", in_fp32=True)

    logging.getLogger("common").addHandler(interrupter := _Interrupter())
    with suppress(SystemExit):
        train("resumed", in_fp32=True)
    logging.getLogger("common").removeHandler(interrupter)
    if is_main:
        saved = [int(path.name[5:]) for path in folder.glob("resumed/checkpoints/step_*")]
        files.write_json(folder / "stop.json", max(saved, default=0))
    train("resumed", in_fp32=True)

    train("own", in_fp32=False)


def _place(accelerator: Accelerator) -> dict[str, str]:
    device = accelerator.device
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
    return {"host": socket.gethostname(), "device": name if device.type != "mps" else "mps"}


def _flags(options: Any, parts: int) -> list[str]:
    """Return the smoke run's flags, with a batch and data that are large enough for `parts`."""
    flags = ["--config", "smoke", "--max_steps", STEPS, "--log_every", 1, "--log_with", "none"]
    batch = parts * math.ceil(options.batch_size / parts)
    if batch != options.batch_size:
        size = "demo_train" if hasattr(options, "demo_train") else "demo_size"
        samples = math.ceil(getattr(options, size) * batch / options.batch_size)
        flags += ["--batch_size", batch, f"--{size}", samples]
    return list(map(str, flags))


def _environment(folder: Path, in_fp32: bool) -> dict[str, str]:
    """A DeepSpeed JSON file may fix the batch and the precision, so the runs get a copy."""
    environment = {"ACCELERATE_MIXED_PRECISION": "no"} if in_fp32 else {}
    if os.environ.get(_JSON, "none") != "none":
        config = files.read_json(Path(os.environ[_JSON]))
        config |= {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
        if in_fp32:
            config |= {"bf16": {"enabled": False}, "fp16": {"enabled": False}}
        environment[_JSON] = str(folder / f"deepspeed_{os.getpid()}.json")
        files.write_json(Path(environment[_JSON]), config)
    return environment


@script
def main() -> None:
    name, folder, *alone = sys.argv[1:]
    recipe = importlib.import_module(f"recipes.{name}")
    if alone:
        run_alone(recipe, Path(folder))
    else:
        run_launched(recipe, Path(folder))


if __name__ == "__main__":
    main()
