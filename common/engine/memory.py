"""What to add to a command that has run out of memory."""

from __future__ import annotations

import re

import torch

from ..options import RunOptions

# Only CUDA has an exception class for it.
_EXHAUSTED = re.compile(r"out of memory|can't allocate memory|CUBLAS_STATUS_ALLOC_FAILED")


def ran_out(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))


def advice(options: RunOptions, processes: int, evaluating: bool) -> str:
    share = max(1, options.batch_size // processes)
    micro_batch = max(1, share // (options.gradient_accumulation_steps or 1))

    if evaluating:
        batch = options.eval_batch_size or micro_batch
        if batch > 1:
            return f"Add --eval_batch_size {batch // 2} to the same command"
        return "One sample does not fit: use smaller inputs, or free the device"

    if micro_batch > 1:
        smaller = max(size for size in range(1, micro_batch // 2 + 1) if share % size == 0)
        return (
            f"Add --gradient_accumulation_steps {share // smaller} to the same command: "
            f"the batch stays {options.batch_size}, and each pass takes {smaller} sample(s)"
        )
    if not options.activation_checkpointing:
        return "Add --activation_checkpointing to the same command"
    return (
        "One sample does not fit: launch with --config_file accelerate_configs/fsdp.yaml "
        "on more GPUs, or use smaller inputs"
    )
