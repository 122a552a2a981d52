"""Make the `Accelerator` that the launch asked for, or say why that cannot be done."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
from datetime import timedelta
from pathlib import Path

import psutil
import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.commands.config.config_args import default_config_file, load_config_from_file
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs

from ..errors import UserError
from ..options import RunOptions
from .accelerator import RecipeAccelerator

# One process may unpack videos or fill a cache for hours while the others wait. One that fails ends
# the launch anyway.
_PATIENCE = timedelta(hours=24)


def requested_precision() -> str:
    """Return the launch's mixed precision. If it names none, that is bf16 on a GPU that has it."""
    if _has_bf16_gpu() and not _precision_was_chosen():
        return "bf16"
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision not in ("no", "bf16", "fp16"):
        raise UserError(f"mixed_precision {precision} is not supported: use no, bf16 or fp16")
    return precision


def make_accelerator(options: RunOptions) -> Accelerator:
    """Return a checked `Accelerator`. Without a GPU, DDP, DeepSpeed and FSDP run over gloo."""
    launcher = launcher_arguments()
    deepspeed, fsdp = _is_set("ACCELERATE_USE_DEEPSPEED"), _is_set("ACCELERATE_USE_FSDP")
    _refuse_unsupported(deepspeed, fsdp)
    if "LOCAL_RANK" in os.environ and not torch.accelerator.is_available():
        _connect_cpu_processes(deepspeed, fsdp)

    # Accelerate lets this variable outrank its argument; here the script's flag comes first.
    variable = os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)
    configured = variable or (launcher and launcher.gradient_accumulation_steps)
    if options.gradient_accumulation_steps is None and str(configured).isdigit():
        options.gradient_accumulation_steps = int(str(configured))

    accelerator = RecipeAccelerator(
        # DeepSpeed and FSDP would cast the weights, which breaks batch norm; backends/ autocasts
        # for them.
        mixed_precision="no" if deepspeed or fsdp else requested_precision(),
        gradient_accumulation_steps=options.gradient_accumulation_steps or 1,
        kwargs_handlers=[
            # Besides allowing unused parameters, this stops DDP from regrouping its buckets after
            # the first step, which would make a resumed run add gradients in another order.
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
            InitProcessGroupKwargs(backend=None, timeout=_PATIENCE),
        ],
    )
    # updates.py scales fp16 losses, alike on every backend. Accelerate's scaler would also demand
    # a file of its own from every checkpoint.
    accelerator.scaler = None

    _check_processes(accelerator, launcher, deepspeed or fsdp)
    if accelerator.device.type == "cpu" and launcher and _launcher_chose_one_thread(launcher):
        torch.set_num_threads(max(1, cores_per_process()))
    if accelerator.device.type == "cuda":
        tune_gpu(options.tf32)
    return accelerator


def tune_gpu(tf32: bool) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32


def cores_per_process() -> int:
    allowed = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _has_bf16_gpu() -> bool:
    on_gpu = torch.cuda.is_available() and not _is_set("ACCELERATE_USE_CPU")
    return on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)


def _precision_was_chosen() -> bool:
    launcher = launcher_arguments()
    if launcher is None:
        return "ACCELERATE_MIXED_PRECISION" in os.environ
    # The launcher sets the variable even if nobody chose.
    return launcher.mixed_precision is not None or _has_config(launcher)


def _has_config(launcher: argparse.Namespace) -> bool:
    return bool(launcher.config_file) or (Path(default_config_file).is_file() and not launcher.cpu)


def _refuse_unsupported(deepspeed: bool, fsdp: bool) -> None:
    requested_precision()
    if (deepspeed or fsdp) and _is_set("ACCELERATE_USE_CPU"):
        raise UserError(
            "with ACCELERATE_USE_CPU set, "
            "Accelerate would ignore DeepSpeed or FSDP and run plain DDP. "
            "Unset it: without a GPU these configs run on the CPU as they are"
        )
    if deepspeed and importlib.util.find_spec("deepspeed") is None:
        raise UserError("this config needs DeepSpeed, which is installed on Linux only")
    if fsdp and os.environ.get("FSDP_VERSION", "1") != "2":
        raise UserError(
            "FSDP 1 is not supported: set `fsdp_version: 2`, as in accelerate_configs/fsdp.yaml"
        )
    if _is_set("ACCELERATE_USE_MEGATRON_LM") or _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise UserError(
            "Megatron-LM and `parallelism_config` are not supported: use DDP, DeepSpeed or FSDP"
        )


def _connect_cpu_processes(deepspeed: bool, fsdp: bool) -> None:
    # Left alone, Accelerate would run unconnected copies that all believe they are the only one.
    state = PartialState(cpu=True, timeout=_PATIENCE)
    if (deepspeed or fsdp) and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", timeout=_PATIENCE)
    if fsdp:
        # The only type that Accelerate promotes to FSDP.
        state.distributed_type = DistributedType.MULTI_GPU
    if deepspeed:
        from deepspeed import ops

        # This operator is optional, and takes minutes to compile.
        ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _check_processes(
    accelerator: Accelerator, launcher: argparse.Namespace | None, sharded: bool
) -> None:
    asked = int(os.environ.get("WORLD_SIZE", 0)) or (launcher and launcher.num_processes)
    if asked and asked != accelerator.num_processes:
        raise UserError(
            f"the launch asks for {asked} processes, "
            f"but this one would run as one of {accelerator.num_processes}. "
            f"Use --config_file accelerate_configs/ddp.yaml --num_processes {asked}, "
            "which also works without a GPU"
        )
    if sharded and accelerator.distributed_type not in (
        DistributedType.DEEPSPEED,
        DistributedType.FSDP,
    ):
        raise UserError(
            "the launch asks for DeepSpeed or FSDP, but Accelerate did not start it on this device"
        )


@functools.cache
def launcher_arguments() -> argparse.Namespace | None:
    """Return what `accelerate launch` was told, if it started us. It passes on only a part."""
    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return None
    for position, word in enumerate(words[:4]):
        if Path(word).name in ("accelerate", "accelerate-launch", "accelerate.commands.launch"):
            rest = words[position + 1 :]
            arguments = launch_command_parser().parse_args(
                rest[1:] if rest[0] == "launch" else rest
            )
            if arguments.num_processes is None and _has_config(arguments):
                arguments.num_processes = load_config_from_file(arguments.config_file).num_processes
            return arguments
    return None


def _launcher_chose_one_thread(launcher: argparse.Namespace) -> bool:
    """`accelerate launch` defaults to one thread, which suits GPUs and idles a laptop."""
    try:
        by_user = "OMP_NUM_THREADS" in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False
    return not by_user and launcher.num_cpu_threads_per_process is None
