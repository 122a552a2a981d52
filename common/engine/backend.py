"""What differs between one process or DDP, FSDP and DeepSpeed. Nothing else in the project asks which one runs."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import convert_outputs_to_fp32, patch_environment
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import UserError
from ..nn.recompute import recompute_blocks
from ..options import RunOptions
from .compiling import compile_parts
from .launch import requested_precision

log = logging.getLogger(__name__)


def choose_backend(accelerator: Accelerator, options: RunOptions) -> Backend:
    kinds = {DistributedType.FSDP: Fsdp, DistributedType.DEEPSPEED: DeepSpeed}
    return kinds.get(accelerator.distributed_type, Backend)(accelerator, options)


class Backend:
    """One process or DDP: every process holds the whole model. Weights are fp32 on every backend."""

    sharded = False
    # Checkpoints move freely between backends and process counts that have the same layout.
    layout = "whole tensors"

    def __init__(self, accelerator: Accelerator, options: RunOptions) -> None:
        self.accelerator, self.options = accelerator, options
        self.name = "DDP" if accelerator.num_processes > 1 else "single process"
        self.precision = requested_precision()
        self.accumulation: int = options.gradient_accumulation_steps or 1
        self.module: nn.Module  # the recipe's own model, which sharding changes in place
        self.model: Any  # the same behind its wrapper
        self.optimizers: list[Any] = []
        self._replica: nn.Module | None = None

    @property
    def unsharded(self) -> nn.Module:
        """An ordinary module of the recipe's class and config. Its weights may be stale."""
        return self.module if self._replica is None else self._replica

    def place(self, model: nn.Module) -> nn.Module:
        """Take a model that will only be evaluated: that needs no wrapper, whatever the config."""
        self.module = self.model = model.to(self.accelerator.device)
        self._compile()
        return model

    def prepare(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.module = model
        if self.sharded:
            self._replica = copy.deepcopy(model).requires_grad_(False)
        if self.options.activation_checkpointing:
            if blocks := recompute_blocks(model):
                log.info(f"activation checkpointing: {blocks} block(s)")
            else:
                log.warning("--activation_checkpointing saves nothing here: no block of this model is being trained")
        if self.precision != "no" and not self.accelerator.native_amp:
            model.forward = convert_outputs_to_fp32(self.autocast()(model.forward))
        self.model, *self.optimizers = self._wrap(model, optimizers)
        self._compile()

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.accelerator.device.type, dtype, enabled=self.precision != "no")

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        """Return the context of one forward and backward pass; only the last of a step exchanges gradients."""
        return nullcontext() if last else self.accelerator.no_sync(self.model)

    def backward(self, loss: Tensor, scale: float) -> None:
        self.accelerator.backward(loss * scale if scale != 1 else loss)

    def clip(self, optimizer: Any, scale: float) -> Tensor:
        """Undo the loss scale, clip, and return the gradient's norm before clipping, still on the device."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if scale != 1:
            for parameter in parameters:
                parameter.grad.div_(scale)
        # Under FSDP, Accelerate's method fails unless it is given all parameters in the model's order.
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if self.options.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.options.max_grad_norm, norm)
        return self._whole(norm)

    def step(self, optimizer: Any, norm: float) -> float:
        """Update unless the gradient is not finite, clear all gradients, and return the gradient's norm."""
        if math.isfinite(norm):
            getattr(optimizer, "optimizer", optimizer).step()  # Accelerate's wrapper searches the disk at each step
        self.module.zero_grad()
        return norm

    def weights(self) -> dict[str, Tensor]:
        """Return the whole state dict on the CPU. Every process must call this."""
        return {name: self._whole(tensor).cpu() for name, tensor in self.module.state_dict().items()}

    @contextmanager
    def plain_model(self) -> Iterator[nn.Module]:
        """Yield the current model as an ordinary module in eval mode, which a process may call as often as it likes."""
        if self.optimizers and self.accelerator.num_processes > 1:
            for buffer in self.module.buffers():  # exports hold the first process's batch-norm statistics
                torch.distributed.broadcast(buffer, 0)
        model = self.module
        if self._replica is not None:
            self._replica.load_state_dict(self.weights())
            model = self._replica.to(self.accelerator.device)
        modes = [(module, module.training) for module in model.modules()]
        # Evaluations between training steps are too short to repay compiling a second time.
        eager = self.options.compile and self.optimizers
        try:
            with torch.compiler.set_stance("force_eager") if eager else nullcontext():
                yield model.eval()
        finally:
            for module, training in modes:
                module.training = training
            if self._replica is not None:
                self._replica.cpu()

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """Write model.safetensors and the optimizers' state. Every process must call this."""
        self.accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder), map_location="cpu")

    def _compile(self) -> None:
        if self.options.compile:
            parts = compile_parts(self.module, self.accelerator.device)
            log.info(f"compiling {parts} part(s) of the model as they first run, which can take minutes")

    def _wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Any]:
        return list(self.accelerator.prepare(model, *optimizers))

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _save_weights(self, folder: Path, weights: dict[str, Tensor]) -> None:
        if self.accelerator.is_main_process:
            save_file({name: t.contiguous().clone() for name, t in weights.items()}, folder / "model.safetensors")


class Fsdp(Backend):
    """FSDP2. Its checkpoints are the files that `save_state` writes for DDP, so either continues the other's run.

    Accelerate's own FSDP format cannot hold several optimizers, and hangs on a parameter without a gradient so far.
    """

    sharded = True

    def __init__(self, accelerator: Accelerator, options: RunOptions) -> None:
        super().__init__(accelerator, options)
        self.name = "FSDP2"
        self.plugin = accelerator.state.fsdp_plugin
        self.plugin.cpu_ram_efficient_loading = False  # every process has built the whole model already
        if self.plugin.activation_checkpointing:
            raise UserError(
                "turn fsdp_activation_checkpointing off, as it recomputes with other dropout masks; "
                "give the script --activation_checkpointing instead"
            )

    def _wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Any]:
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

        names = {parameter: name for name, parameter in model.named_parameters()}
        if self.plugin.auto_wrap_policy is size_based_auto_wrap_policy:
            # Accelerate's version of this policy fails on containers, such as ModuleList, that have no forward.
            self.plugin.auto_wrap_policy = None
            for module in reversed(list(model.modules())[1:]):
                unsharded = sum(p.numel() for p in module.parameters() if not hasattr(p, "full_tensor"))
                if unsharded > (self.plugin.min_num_params or math.inf) and type(module).forward != nn.Module.forward:
                    reshard, offload = self.plugin.reshard_after_forward, self.plugin.cpu_offload
                    fully_shard(module, reshard_after_forward=reshard, offload_policy=offload)
        if hasattr(model, "get_input_embeddings"):
            # Accelerate would take a transformers model for a language model, and fail to find its word table.
            vars(model)["get_input_embeddings"] = lambda: None
            if self.plugin.auto_wrap_policy is None:  # and would shard its last norm a second time
                fully_shard(model, offload_policy=self.plugin.cpu_offload)
        wrapped = self.accelerator.prepare(model)
        # Accelerate can point one optimizer at the shards, but not several that share parameters.
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [model.get_parameter(names[parameter]) for parameter in group["params"]]
        return [wrapped, *map(self.accelerator.prepare_optimizer, optimizers)]

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        self._save_weights(folder, weights)
        for number, optimizer in enumerate(self.optimizers):
            saved = optimizer.state_dict()
            saved["state"] = {
                index: {key: self._whole(v).cpu() if isinstance(v, Tensor) else v for key, v in entry.items()}
                for index, entry in sorted(saved["state"].items())
            }
            if self.accelerator.is_main_process:
                torch.save(saved, self._optimizer_file(folder, number))

    def load(self, folder: Path) -> None:
        weights = load_file(folder / "model.safetensors")
        self.module.load_state_dict(
            {name: self._like(t, weights[name]) for name, t in self.module.state_dict().items()}
        )
        for number, optimizer in enumerate(self.optimizers):
            saved = torch.load(self._optimizer_file(folder, number), map_location="cpu", weights_only=True)
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, entry in saved["state"].items():
                for key, value in entry.items():
                    if isinstance(value, Tensor) and key != "step":
                        entry[key] = self._like(parameters[index], value)
            optimizer.load_state_dict(saved)

    @staticmethod
    def _optimizer_file(folder: Path, number: int) -> Path:
        return folder / (f"optimizer_{number}.bin" if number else "optimizer.bin")

    def _whole(self, tensor: Any) -> Tensor:
        return tensor.to(self.accelerator.device).full_tensor() if hasattr(tensor, "full_tensor") else tensor

    @staticmethod
    def _like(shard: Any, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, distribute_tensor

        if not isinstance(shard, DTensor):
            return whole
        return distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)


class DeepSpeed(Backend):
    """ZeRO. The engine is driven directly, because `accelerator.backward` would update before the loss is checked."""

    sharded = True

    def __init__(self, accelerator: Accelerator, options: RunOptions) -> None:
        from transformers.integrations import unset_hf_deepspeed_config

        super().__init__(accelerator, options)
        unset_hf_deepspeed_config()  # or under ZeRO-3 transformers builds its models in shards, whatever the init flag
        self.config = accelerator.deepspeed_plugin.deepspeed_config
        zero = self.config.setdefault("zero_optimization", {"stage": 0})
        self.stage = zero["stage"]
        offloaded = [part for part in ("optimizer", "param") if zero.get(f"offload_{part}", {}).get("device") == "cpu"]
        self.name = f"DeepSpeed ZeRO-{self.stage}" + (f" (offloading {' and '.join(offloaded)})" if offloaded else "")
        self.layout = f"DeepSpeed ZeRO-{self.stage} shards of {accelerator.num_processes} processes"
        if options.gradient_accumulation_steps is None and isinstance(
            self.config.get("gradient_accumulation_steps"), int
        ):
            self.accumulation = self.config["gradient_accumulation_steps"]
        for precision in ("bf16", "fp16"):
            if self.config.get(precision, {}).get("enabled") is True:
                self.precision = precision

    def prepare(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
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
            raise UserError("--compile cannot see past ZeRO-3's hooks on every layer: use ZeRO-1, ZeRO-2 or FSDP")
        if self.stage == 0 and self.precision == "fp16":
            raise UserError("fp16 needs ZeRO stage 1, 2 or 3; stage 0 is what accelerate_configs/ddp.yaml does")
        clipping = self.config.get("gradient_clipping")
        if isinstance(clipping, int | float) and clipping not in (0, self.options.max_grad_norm):
            log.warning(
                f"--max_grad_norm {self.options.max_grad_norm} replaces DeepSpeed's gradient_clipping {clipping}"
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
        bucket = min(sum(parameter.numel() for parameter in model.parameters()) + 1, 25_000_000) // 2 * 2
        zero = self.config["zero_optimization"]
        for key, size in {"reduce_bucket_size": bucket, "stage3_prefetch_bucket_size": bucket}.items():
            zero[key] = size if zero.get(key, "auto") == "auto" else zero[key]
        if self.accelerator.device.type == "cuda":
            zero.setdefault("overlap_comm", True)  # DDP and FSDP reduce during the backward pass by themselves
        if zero.get("stage3_param_persistence_threshold") == "auto":
            del zero["stage3_param_persistence_threshold"]
        super().prepare(model, optimizers)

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
        return float(self.model.get_global_grad_norm() or 0) if self.model.was_step_applied() else math.inf

    def weights(self) -> dict[str, Tensor]:
        from deepspeed import zero

        with zero.GatheredParameters(list(self.module.parameters()), enabled=self.stage == 3):
            return {name: tensor.to("cpu", copy=True) for name, tensor in self.module.state_dict().items()}

    def save(self, folder: Path, weights: dict[str, Tensor]) -> None:
        super().save(folder, weights)
        self._save_weights(folder, weights)

    def load(self, folder: Path) -> None:
        from deepspeed.runtime.fp16.loss_scaler import LossScaler
        from deepspeed.runtime.zero.config import ZeroStageEnum
        from deepspeed.utils.tensor_fragment import fragment_address

        # DeepSpeed would unpickle anything; allow only the plain classes that it stores.
        with (
            patch_environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
            torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address, set]),
        ):
            self.accelerator.load_state(str(folder))
