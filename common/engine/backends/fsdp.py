"""PyTorch's fully sharded data parallelism."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.checkpointing import load_custom_state, save_custom_state
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import UserError
from ...options import RunOptions
from .base import Backend


class Fsdp(Backend):
    """FSDP2. Its checkpoints are those of DDP, so either continues the other's run.

    Accelerate's own FSDP format cannot hold several optimizers, and hangs on a parameter without a
    gradient so far.
    """

    sharded = True

    def __init__(self, accelerator: Accelerator, options: RunOptions) -> None:
        super().__init__(accelerator, options)
        self.name = "FSDP2"
        self.plugin = accelerator.state.fsdp_plugin
        # Every process has built the whole model already.
        self.plugin.cpu_ram_efficient_loading = False
        if self.plugin.activation_checkpointing:
            raise UserError(
                "turn fsdp_activation_checkpointing off, "
                "as it recomputes with other dropout masks; "
                "give the script --activation_checkpointing instead"
            )

    def _wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Any]:
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

        names = {parameter: name for name, parameter in model.named_parameters()}
        if self.plugin.auto_wrap_policy is size_based_auto_wrap_policy:
            # Accelerate's version of this policy fails on containers without a forward.
            self.plugin.auto_wrap_policy = None
            for module in reversed(list(model.modules())[1:]):
                unsharded = [p for p in module.parameters() if not hasattr(p, "full_tensor")]
                large = sum(map(torch.numel, unsharded)) > (self.plugin.min_num_params or math.inf)
                # Sharding renames a class, and transformers finds hidden states by that name.
                keeps_its_class = hasattr(module, "can_record_outputs")
                if large and type(module).forward != nn.Module.forward and not keeps_its_class:
                    reshard, offload = self.plugin.reshard_after_forward, self.plugin.cpu_offload
                    fully_shard(module, reshard_after_forward=reshard, offload_policy=offload)

        if hasattr(model, "get_input_embeddings"):
            # Accelerate would take it for a language model, and fail to find its word embeddings.
            vars(model)["get_input_embeddings"] = lambda: None
            if self.plugin.auto_wrap_policy is None:  # and would shard its last norm a second time
                fully_shard(model, offload_policy=self.plugin.cpu_offload)
        wrapped = Accelerator.prepare(self.accelerator, model)

        # Accelerate can point one optimizer at the shards, but not several that share parameters.
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [
                model.get_parameter(names[parameter]) for parameter in group["params"]
            ]
        return [wrapped, *map(self.accelerator.prepare_optimizer, optimizers)]

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        self._save_weights(folder, weights)
        for number, registered in enumerate(self.accelerator._custom_objects):
            save_custom_state(registered, str(folder), number)
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            saved["state"] = {
                index: {
                    key: self._whole(v).cpu() if isinstance(v, Tensor) else v
                    for key, v in entry.items()
                }
                for index, entry in sorted(saved["state"].items())
            }
            if self.accelerator.is_main_process:
                torch.save(saved, self._optimizer_file(folder, number))

    def load(self, folder: Path) -> None:
        self.module.load_state_dict(self.split(load_file(folder / "model.safetensors")))
        for number, registered in enumerate(self.accelerator._custom_objects):
            # Format 1 has none under FSDP.
            if (folder / f"custom_checkpoint_{number}.pkl").is_file():
                load_custom_state(registered, str(folder), number)
        for number, optimizer in enumerate(self.optimizers):
            saved = torch.load(
                self._optimizer_file(folder, number), map_location="cpu", weights_only=True
            )
            optimizer.load_state_dict(saved | {"state": {}})
            self.fill(optimizer, saved["state"])

    @staticmethod
    def _optimizer_file(folder: Path, number: int) -> Path:
        return folder / (f"optimizer_{number}.bin" if number else "optimizer.bin")

    def _whole(self, tensor: Any) -> Tensor:
        if hasattr(tensor, "full_tensor"):
            tensor = tensor.to(self.accelerator.device).full_tensor()
        return tensor

    def _like(self, shard: Any, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, distribute_tensor

        if not isinstance(shard, DTensor):
            return whole.to(shard.device)
        return distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
