"""DeepSpeed's ZeRO stages."""

from __future__ import annotations

import logging
import math
import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import files
from ...errors import UserError
from ...options import RunOptions
from .base import Backend

log = logging.getLogger(__name__)

# The loss scale that updates.py has on every backend, in DeepSpeed's words.
_LOSS_SCALE = {
    "loss_scale": 0,
    "initial_scale_power": 16,
    "loss_scale_window": 2000,
    "hysteresis": 1,
    "min_loss_scale": 1,
}


class DeepSpeed(Backend):
    """ZeRO, driven directly: `accelerator.backward` would update before the loss is checked."""

    sharded = True

    def __init__(self, accelerator: Accelerator, options: RunOptions) -> None:
        from transformers.integrations import unset_hf_deepspeed_config

        super().__init__(accelerator, options)
        # Under ZeRO-3 transformers would build its models in shards, whatever the init flag.
        unset_hf_deepspeed_config()
        self.config = accelerator.deepspeed_plugin.deepspeed_config
        zero = self.config.setdefault("zero_optimization", {"stage": 0})
        self.stage = zero["stage"]
        self.layout = f"DeepSpeed ZeRO-{self.stage} shards of {accelerator.num_processes} processes"

        self.name = f"DeepSpeed ZeRO-{self.stage}"
        offloaded = [
            part
            for part in ("optimizer", "param")
            if zero.get(f"offload_{part}", {}).get("device") == "cpu"
        ]
        if offloaded:
            self.name += f" (offloading {' and '.join(offloaded)})"

        # A DeepSpeed JSON file may set these. In `config`, Accelerate has added its own defaults.
        path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        self.stated = {} if path == "none" else files.read_json(Path(path))
        accumulation = self.stated.get("gradient_accumulation_steps")
        micro_batch = self.stated.get("train_micro_batch_size_per_gpu")
        if not isinstance(accumulation, int) and isinstance(micro_batch, int):
            accumulation = max(1, options.batch_size // (micro_batch * accelerator.num_processes))
        if options.gradient_accumulation_steps is None and isinstance(accumulation, int):
            self.accumulation = accumulation
        for precision in ("bf16", "fp16"):
            if self.config.get(precision, {}).get("enabled") is True:
                accelerator.precision = precision

    def prepare(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._refuse_unsupported(optimizers)
        self._refuse_contradictions()
        self._configure(model)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # its calls
        super().prepare(model, optimizers)

    def _refuse_unsupported(self, optimizers: Sequence[Optimizer]) -> None:
        if len(optimizers) > 1:
            raise UserError(
                "DeepSpeed holds one optimizer and this model trains with several: "
                "use accelerate_configs/ddp.yaml or fsdp.yaml"
            )
        if self.config.keys() & {"optimizer", "scheduler", "torch_autocast"}:
            raise UserError(
                "remove `optimizer`, `scheduler` and `torch_autocast` from the DeepSpeed config: "
                "the recipe's options and the launcher's mixed_precision set them"
            )
        if self.stage == 3 and self.options.compile:
            raise UserError(
                "--compile cannot see past ZeRO-3's hooks on every layer: "
                "use ZeRO-1, ZeRO-2 or FSDP"
            )
        if self.stage == 0 and self.precision == "fp16":
            raise UserError(
                "fp16 needs ZeRO stage 1, 2 or 3; stage 0 is what accelerate_configs/ddp.yaml does"
            )

    def _refuse_contradictions(self) -> None:
        """A JSON file's value is in force, or the launch stops."""
        batch = self.options.batch_size
        in_force = {
            "train_batch_size": batch,
            "train_micro_batch_size_per_gpu": batch
            // (self.accumulation * self.accelerator.num_processes),
            "gradient_accumulation_steps": self.accumulation,
            "zero_force_ds_cpu_optimizer": False,
        }
        stated = dict(self.stated)
        if self.precision == "fp16":
            in_force |= _LOSS_SCALE
            stated |= self.stated.get("fp16", {})

        clashes = [
            f"{key} {stated[key]}, where this run has {value}"
            for key, value in in_force.items()
            if stated.get(key, "auto") not in ("auto", value)
        ]
        if not clashes:
            return
        remedy = "Remove that from the file"
        if stated.get("train_batch_size", "auto") not in ("auto", batch):
            remedy += (
                f", or for its batch give the script --batch_size {stated['train_batch_size']}"
            )
        raise UserError(f"the DeepSpeed config has {'; '.join(clashes)}. {remedy}")

    def _configure(self, model: nn.Module) -> None:
        clipping = self.config.get("gradient_clipping")
        if isinstance(clipping, int | float) and clipping not in (0, self.options.max_grad_norm):
            log.warning(
                f"--max_grad_norm {self.options.max_grad_norm} "
                f"replaces DeepSpeed's gradient_clipping {clipping}"
            )

        self.accelerator.gradient_accumulation_steps = self.accumulation
        parts = self.accumulation * self.accelerator.num_processes
        self.config.update(
            train_batch_size=self.options.batch_size,
            train_micro_batch_size_per_gpu=self.options.batch_size // parts,
            gradient_accumulation_steps=self.accumulation,
            gradient_clipping=self.options.max_grad_norm,  # unset, DeepSpeed clips at 1
            zero_force_ds_cpu_optimizer=False,  # offloading must not swap in another optimizer
            bf16={"enabled": False},
            fp16={"enabled": False},
        )

        # The default buckets take 2 GB each, whatever the model's size.
        size = sum(map(torch.numel, model.parameters()))
        bucket = min(size + 1, 25_000_000) // 2 * 2
        zero = self.config["zero_optimization"]
        for key in ("reduce_bucket_size", "stage3_prefetch_bucket_size"):
            if zero.get(key, "auto") == "auto":
                zero[key] = bucket

        if self.accelerator.device.type == "cuda":
            # DDP and FSDP reduce during the backward pass by themselves.
            zero.setdefault("overlap_comm", True)
        if zero.get("stage3_param_persistence_threshold") == "auto":
            del zero["stage3_param_persistence_threshold"]

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        self.model.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: Tensor, scale: float) -> None:
        if self.precision == "fp16":
            self.model.optimizer.override_loss_scale(scale)
        self.model.backward(loss)

    def clip(self, optimizer: Any, scale: float) -> Tensor:
        return torch.zeros(())  # the engine unscales, clips and checks inside its step

    def step(self, optimizer: Any, norm: float) -> float:
        self.model.step()
        if not self.model.was_step_applied():
            return math.inf
        return float(self.model.get_global_grad_norm() or 0)

    def weights(self) -> dict[str, Tensor]:
        from deepspeed import zero

        with zero.GatheredParameters(list(self.module.parameters()), enabled=self.stage == 3):
            return {
                name: tensor.to("cpu", copy=True)
                for name, tensor in self.module.state_dict().items()
            }

    def shards(self) -> dict[str, Tensor]:
        return super().shards() | {
            name: parameter.ds_tensor for name, parameter in self._partitioned().items()
        }

    def joined(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = super().joined(shards)
        for name, parameter in self._partitioned().items():
            flat = self.accelerator.gather(shards[name].to(self.accelerator.device))
            weights[name] = flat[: parameter.ds_numel].view(parameter.ds_shape).to("cpu", copy=True)
        return weights

    def split(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        weights, processes = dict(weights), self.accelerator.num_processes
        for name, parameter in self._partitioned().items():
            padding = processes * parameter.ds_tensor.numel() - parameter.ds_numel
            parts = nn.functional.pad(weights[name].flatten(), (0, padding)).chunk(processes)
            weights[name] = parts[self.accelerator.process_index]
        return super().split(weights)

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        super().save(folder, weights)
        self._save_weights(folder, weights)

    def load(self, folder: Path) -> None:
        from deepspeed.runtime.fp16.loss_scaler import LossScaler
        from deepspeed.runtime.zero.config import ZeroStageEnum
        from deepspeed.utils.tensor_fragment import fragment_address

        stored_classes = [LossScaler, ZeroStageEnum, fragment_address, set]
        with torch.serialization.safe_globals(stored_classes):
            Accelerator.load_state(self.accelerator, str(folder))

    def fill(self, optimizer: Any, state: dict[int, dict[str, Any]]) -> None:
        raise UserError(
            "--with_optimizer cannot fill DeepSpeed's flat shards: "
            "use accelerate_configs/ddp.yaml or fsdp.yaml"
        )

    def _partitioned(self) -> dict[str, Any]:
        """ZeRO-3 empties each parameter, and keeps a flat, padded part of it on each process."""
        return dict(self.module.named_parameters(remove_duplicate=False)) if self.stage == 3 else {}
