"""One process or DDP, and what the other backends change of it."""

from __future__ import annotations

import copy
import functools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from ...nn.recompute import recompute_blocks
from ...options import RunOptions
from ..compiling import compile_parts
from ..launch import requested_precision

log = logging.getLogger(__name__)


class Backend:
    """One process or DDP: each process holds the whole model. Weights are fp32 on all backends."""

    sharded = False
    # Checkpoints move freely between backends and process counts that have the same layout.
    layout = "whole tensors"

    def __init__(self, accelerator: Accelerator, options: RunOptions) -> None:
        self.accelerator, self.options = accelerator, options
        self.name = "DDP" if accelerator.num_processes > 1 else "single process"
        accelerator.precision = requested_precision()
        self.accumulation: int = options.gradient_accumulation_steps or 1
        self.module: nn.Module  # the recipe's own model, which sharding changes in place
        self.model: Any  # the same behind its wrapper
        self.optimizers: list[Any] = []
        self._replica: nn.Module | None = None

    @property
    def precision(self) -> str:
        return str(self.accelerator.precision)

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
        if self.sharded or self.options.ema_decay:
            self._replica = copy.deepcopy(model).requires_grad_(False)
        if self.options.activation_checkpointing:
            if blocks := recompute_blocks(model):
                log.info(f"activation checkpointing: {blocks} block(s)")
            else:
                log.warning(
                    "--activation_checkpointing saves nothing here: "
                    "no block of this model is being trained"
                )
        if self.precision != "no" and not self.accelerator.native_amp:
            model.forward = convert_outputs_to_fp32(self.autocast()(model.forward))
        self.model, *self.optimizers = self._wrap(model, optimizers)
        self._compile()

    def autocast(self) -> torch.autocast:
        context: torch.autocast = self.accelerator.autocast()
        return context

    def micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        """Return the context of a forward and backward pass. Only the last exchanges gradients."""
        return nullcontext() if last else self.accelerator.no_sync(self.model)

    def backward(self, loss: Tensor, scale: float) -> None:
        Accelerator.backward(self.accelerator, loss * scale if scale != 1 else loss)

    def clip(self, optimizer: Any, scale: float) -> Tensor:
        """Undo the loss scale, clip, and return the norm before clipping, still on the device."""
        parameters = [
            p for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        if scale != 1:
            for parameter in parameters:
                parameter.grad.div_(scale)
        # Under FSDP, Accelerate's method fails unless it has all parameters in the model's order.
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if self.options.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.options.max_grad_norm, norm)
        return self._whole(norm)

    def step(self, optimizer: Any, norm: float) -> float:
        """Update unless the gradient is not finite, clear all gradients, and return the norm."""
        if math.isfinite(norm):
            optimizer.step()
        self.module.zero_grad()
        return norm

    def weights(self) -> dict[str, Tensor]:
        """Return the whole state dict on the CPU. Every process must call this."""
        return {
            name: self._whole(tensor).cpu() for name, tensor in self.module.state_dict().items()
        }

    def shards(self) -> dict[str, Tensor]:
        """Return the part of each tensor of the state dict that this process holds."""
        return dict(self.module.state_dict())

    def joined(self, shards: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return unsharded CPU copies of tensors like `shards()`. Every process must call this."""
        if self.accelerator.num_processes > 1:
            # The first process's batch-norm statistics count.
            for name, _ in self.module.named_buffers():
                if name in shards:
                    torch.distributed.broadcast(shards[name], 0)
        return {name: self._whole(shard).to("cpu", copy=True) for name, shard in shards.items()}

    def split(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undo `joined`."""
        return {name: self._like(shard, weights[name]) for name, shard in self.shards().items()}

    @contextmanager
    def plain_model(self, weights: Callable[[], dict[str, Tensor]]) -> Iterator[nn.Module]:
        """Yield an ordinary module in eval mode, which a process may call as often as it likes.

        It is the model itself, or a copy with `weights()` if that is sharded or averaged.
        """
        if self.optimizers and self.accelerator.num_processes > 1:
            # Exports hold the first process's batch-norm statistics.
            for buffer in self.module.buffers():
                torch.distributed.broadcast(buffer, 0)
        model = self.module
        if self._replica is not None:
            self._replica.load_state_dict(weights())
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
        Accelerator.save_state(self.accelerator, str(folder))

    def load(self, folder: Path) -> None:
        Accelerator.load_state(self.accelerator, str(folder), map_location="cpu")

    def fill(self, optimizer: Any, state: dict[int, dict[str, Any]]) -> None:
        """Give an optimizer the unsharded state of its parameters, by their numbers."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for number, entry in state.items():
            for key, value in entry.items():
                if isinstance(value, Tensor) and key != "step":
                    entry[key] = self._like(parameters[number], value)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _compile(self) -> None:
        if self.options.compile:
            parts = compile_parts(self.module, self.accelerator.device)
            log.info(
                f"compiling {parts} part(s) of the model as they first run, which can take minutes"
            )

    def _wrap(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Any]:
        # Accelerate has only this name for the setting, and a layout that differs costs one copy.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        prepared = list(Accelerator.prepare(self.accelerator, model, *optimizers))
        if isinstance(prepared[0], nn.parallel.DistributedDataParallel):
            _use_up_unused_warning(self.accelerator.device)
        return prepared

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _like(self, shard: Any, whole: Tensor) -> Tensor:
        return torch.empty_like(shard).copy_(whole)

    def _save_weights(self, folder: Path, weights: dict[str, Tensor]) -> None:
        if self.accelerator.is_main_process:
            save_file(
                {name: t.contiguous().clone() for name, t in weights.items()},
                folder / "model.safetensors",
            )


@functools.cache
def _use_up_unused_warning(device: torch.device) -> None:
    """DDP warns once of a step that uses all parameters, from C++, where no filter reaches."""
    layer = nn.PReLU(device=device)  # it draws no random number
    stand_in = nn.parallel.DistributedDataParallel(layer, find_unused_parameters=True)
    stderr = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            stand_in(torch.ones(1, device=device))
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
