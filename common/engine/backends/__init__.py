"""What differs between one process or DDP, FSDP and DeepSpeed. No other code asks which runs."""

from accelerate import Accelerator, DistributedType

from ...options import RunOptions
from .base import Backend
from .deepspeed import DeepSpeed
from .fsdp import Fsdp


def choose_backend(accelerator: Accelerator, options: RunOptions) -> Backend:
    kinds = {DistributedType.FSDP: Fsdp, DistributedType.DEEPSPEED: DeepSpeed}
    return kinds.get(accelerator.distributed_type, Backend)(accelerator, options)
