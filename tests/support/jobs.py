"""Run recipes inside this process. As a script it runs a list, so one launch serves many tests."""

import contextlib
import importlib
import json
import os
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch
from accelerate.state import AcceleratorState, GradientState

from common.engine import feeding, loading
from common.engine.backends import Backend
from common.errors import UserError, script


def run(module, *flags, output=None, precision=None, plain_sgd=False, gpu=False):
    """Call a recipe's `main`, and return the output folder. Errors propagate."""
    argv = [
        module.rpartition(".")[2] + ".py",
        *map(str, flags),
        *(["--output_dir", str(output)] if output else []),
    ]
    environment = {"ACCELERATE_MIXED_PRECISION": precision} if precision else {}
    if not gpu and "LOCAL_RANK" not in os.environ:
        environment["ACCELERATE_USE_CPU"] = "true"
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(sys, "argv", argv))
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.callback(AcceleratorState._reset_state, True)
        stack.callback(GradientState._reset_state)
        if module.startswith("recipes."):
            stack.enter_context(mock.patch.object(feeding, "load", _load_if_picklable))
        if plain_sgd:  # Adam would hide a gradient of the wrong scale
            stack.enter_context(mock.patch.multiple(torch.optim, Adam=_Sgd, AdamW=_Sgd))
        importlib.import_module(module).main.__wrapped__()
    return output


def _load_if_picklable(samples, requests, collate, *settings):
    """On a Mac and from Python 3.14 on, a loader's workers get their dataset pickled."""
    pickle.dumps((samples, collate))
    return loading.load(samples, requests, collate, *settings)


@contextlib.contextmanager
def forgetting_modules(folder):
    """Let a later test import another copy of a recipe."""
    try:
        yield
    finally:
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                del sys.modules[name]


class _Sgd(torch.optim.SGD):  # a class, because DeepSpeed extends AdamW when it is imported
    def __init__(self, groups, lr=1e-3, *args, **kwargs):
        super().__init__(groups, lr)
        for group in self.param_groups:
            group["lr"] = 0.01 if group["lr"] else 0.0


def run_all(jobs, root):
    """Run {name: [arguments of `run`, ...]}, noting what each job ran on and the error it met."""
    prepare, seen = Backend.prepare, {}

    def spy(backend, *args):
        prepare(backend, *args)
        seen.update(
            wrappers=[kind.__name__ for kind in type(backend.model).__mro__],
            processes=torch.distributed.get_world_size()
            if torch.distributed.is_initialized()
            else 1,
            stage=getattr(backend.model, "zero_optimization_stage", lambda: None)(),
            device=backend.accelerator.device.type,
        )

    for name, calls in jobs.items():
        seen.clear()
        for call in calls:
            try:
                with mock.patch.object(Backend, "prepare", spy):
                    run(call["module"], *call["flags"], output=Path(root, name), **call["settings"])
            except UserError as error:
                seen["error"] = str(error)
            except SystemExit as stop:
                seen["status"] = stop.code
        if os.environ.get("RANK", "0") == "0":
            Path(root, name).mkdir(exist_ok=True, parents=True)
            Path(root, name, "seen.json").write_text(json.dumps(seen))
    return Path(root)


def call(module, *flags, **settings):
    return {"module": module, "flags": list(map(str, flags)), "settings": settings}


if __name__ == "__main__":

    @script
    def main():
        run_all(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[1]).parent)

    main()
