"""Make the `Accelerator` that the launch asked for, or say why that cannot be done."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sys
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

log = logging.getLogger(__name__)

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
    _refuse_unconnected_copies()
    _refuse_unusable_gpu()
    # A Mac's GPU has no collectives, so several processes there use the CPU.
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1 and not (deepspeed or fsdp)
    device = torch.accelerator.current_accelerator(check_available=True)
    if "LOCAL_RANK" in os.environ and (device is None or (device.type == "mps" and not alone)):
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
        tune_gpu(options.tf32, options.deterministic)
    return accelerator


def tune_gpu(tf32: bool, deterministic: bool = False) -> None:
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Some operations, such as the backward pass of `grid_sample`, have no such kernel.
    torch.use_deterministic_algorithms(deterministic, warn_only=True)


def warn_of_emulation(precision: str, device: torch.device) -> None:
    if precision == "bf16" and device.type == "cuda" and not _has_bf16_gpu():
        log.warning(
            "this GPU only emulates bf16, which is slow: "
            "give `accelerate launch` the flag --mixed_precision fp16"
        )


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


def _refuse_unconnected_copies() -> None:
    """`srun python` and `mpiexec python` start copies that know nothing of each other."""
    environment = os.environ
    counts = ["OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    # A batch script runs once, however many tasks its job may have.
    if "SLURM_PROCID" in environment and environment.get("ENVIRONMENT") != "BATCH":
        counts.append("SLURM_NTASKS")
    variable = next((name for name in counts if environment.get(name, "").isdigit()), None)
    if variable is None:
        return

    # Each copy must be a machine's launcher, or a process that was told of its group.
    copies = int(environment[variable])
    connected = environment.get("GROUP_WORLD_SIZE") or environment.get("WORLD_SIZE") or 1
    by_accelerate = "MASTER_ADDR" in environment and _is_set("ACCELERATE_USE_CPU")  # its mpirun
    if copies <= int(connected) or by_accelerate:
        return

    command = shlex.join(sys.argv)
    raise UserError(
        f"{copies} copies of this script were started ({variable}), and each would train alone. "
        "On one machine, run once: accelerate launch --config_file accelerate_configs/ddp.yaml "
        f"--num_processes {copies} {command}. Under SLURM: sbatch --nodes N --gpus-per-node G "
        f"accelerate_configs/slurm.sh {command}"
    )


def _refuse_unusable_gpu() -> None:
    """With a driver that is too old for this PyTorch, a GPU's run would crawl on the CPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")  # the last: SLURM
    wants_cpu = hidden or _is_set("ACCELERATE_USE_CPU")
    if wants_cpu or torch.version.cuda is None or torch.cuda.is_available():
        return
    if not shutil.which("nvidia-smi"):
        return

    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode == 0 and answer.stdout.strip():
        name, _, driver = answer.stdout.splitlines()[0].rpartition(", ")
        raise UserError(
            f"PyTorch for CUDA {torch.version.cuda} cannot use this machine's {name} with driver "
            f"{driver}. Update the driver, or install an older build as docs/hardware.md shows. "
            'To run on the CPU, set CUDA_VISIBLE_DEVICES=""'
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
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # it warns when it has to find that out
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
