"""Every recipe on a real GPU, against the CPU. A recipe has one launch for each backend.

`make test-gpu` has one process, FSDP and ZeRO-2 for each recipe, and every backend for the first.
"""

import functools
import importlib.util
import math
import sys
from pathlib import Path

import pytest
import torch

from tests.support import jobs
from tests.support.inputs import evaluating, predicting
from tests.support.launching import (
    DISTRIBUTED,
    complete,
    free_port,
    launch_jobs,
    launcher,
    script_of,
)
from tests.support.outputs import read, rows, weights
from tests.support.recipes import RECIPES

pytestmark = pytest.mark.gpu

QUICK = ("single_gpu", "fsdp", "deepspeed_zero2")
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)


def train(recipe, precision, *flags, steps=6, workers=0):
    """Under plain SGD, as Adam would hide a gradient of the wrong scale and magnify rounding."""
    flags = (*recipe.flags, *recipe.sgd_flags, "--max_steps", steps, *flags)
    settings = {"precision": precision, "plain_sgd": True, "gpu": True}
    return jobs.call(recipe.module, *flags, "--num_workers", workers, **settings)


def jobs_of(recipe):
    exact = ("--tf32", "false")
    everything = (*recipe.noise, "--activation_checkpointing", "--ema_decay", 0.5)
    everything += ("--gradient_accumulation_steps", 2)
    return {
        "fp32": [train(recipe, "no", *exact, steps=steps) for steps in (3, 6)],
        "bf16": [train(recipe, "bf16", steps=steps, workers=2) for steps in (3, 6)],
        "fp16": [train(recipe, "fp16", steps=steps) for steps in (3, 6)],
        "switched": [
            train(recipe, "bf16", *everything, steps=3),
            train(recipe, "fp16", *everything),
        ],
    }


def start_of(config):
    processes = 1 if config == "single_gpu" else min(2, torch.cuda.device_count())
    if config == "ddp":  # Accelerate's launcher would form no group of one process
        torchrun = Path(sys.executable).with_name("torchrun")
        return torchrun, "--nproc_per_node", processes, "--master_port", free_port()
    flags = ("--num_processes", processes, "--main_process_port", free_port())
    return launcher(config, *flags, *(["--fsdp_min_num_params", 100] if config == "fsdp" else []))


@pytest.fixture(scope="session")
def on_cpu(tmp_path_factory):
    @functools.cache
    def of(recipe):
        flags = (*recipe.flags, *recipe.sgd_flags, "--max_steps", 6)
        folder = tmp_path_factory.mktemp("cpu")
        return jobs.run(recipe.module, *flags, output=folder, plain_sgd=True)

    return of


def cells():
    for config in ["single_gpu", *DISTRIBUTED]:
        for recipe in RECIPES:
            name = f"{recipe.name}-{config}"
            marks = [pytest.mark.xdist_group(name)]
            if config not in QUICK and recipe is not RECIPES[0]:
                marks.append(pytest.mark.slow)
            if not config.startswith(recipe.refuses):
                yield pytest.param((recipe, config), id=name, marks=marks)


@pytest.fixture(scope="module", params=list(cells()))
def cell(request, tmp_path_factory):
    recipe, config = request.param
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if "deepspeed" in config and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    root = tmp_path_factory.mktemp(config)
    return recipe, launch_jobs(start_of(config), jobs_of(recipe), root, gpu=True)


def logged(folder, name):
    return [row[name] for row in rows(folder, "train")]


def test_every_job_resumes_on_the_card(cell):
    recipe, root = cell
    for job in jobs_of(recipe):
        assert "error" not in read(root / job, "seen.json")
        log = (root / job / "log.txt").read_text()
        assert torch.cuda.get_device_name() in log and "resuming from" in log
        assert logged(root / job, "step") == [1, 2, 3, 4, 5, 6]
        assert all(map(math.isfinite, read(root / job, "results.json")["metrics"].values()))


def test_fp32_gives_the_numbers_of_the_cpu(cell, on_cpu):
    recipe, root = cell
    found, expected = root / "fp32", on_cpu(recipe)
    for name in ("loss", "grad_norm"):
        assert logged(found, name) == pytest.approx(logged(expected, name), rel=1e-3)
    torch.testing.assert_close(weights(found), weights(expected), rtol=1e-3, atol=1e-4)
    scores = read(expected, "results.json")["metrics"]
    assert read(found, "results.json")["metrics"] == pytest.approx(scores, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_in_force_and_close(cell, on_cpu, precision):
    recipe, root = cell
    assert f"precision: {precision}" in (root / precision / "log.txt").read_text()
    steps = 6 if precision == "bf16" else 1  # an overflow may skip early updates
    expected = logged(on_cpu(recipe), "loss")[:steps]
    assert logged(root / precision, "loss")[:steps] == pytest.approx(expected, rel=0.05)


@each_recipe
def test_compiled_training_gives_the_numbers_of_the_cpu(recipe, on_cpu, tmp_path):
    calls = {"run": [train(recipe, "no", "--tf32", "false", "--compile")]}
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    launch_jobs(launcher(None), calls, tmp_path, gpu=True, env=environment)
    for name in ("loss", "grad_norm"):
        expected = logged(on_cpu(recipe), name)
        assert logged(tmp_path / "run", name) == pytest.approx(expected, rel=1e-3)


@each_recipe
def test_an_export_evaluates_and_predicts(recipe, on_cpu, tmp_path):
    run = on_cpu(recipe)
    exact = ("--tf32", "false", "--num_workers", 0)
    calls = {
        "eval": [
            jobs.call(recipe.module, *evaluating(recipe, run), *exact, precision="no", gpu=True)
        ],
        "predict": [jobs.call(recipe.module, *predicting(recipe, run), gpu=True)],
    }
    launch_jobs(launcher(None), calls, tmp_path, gpu=True)
    assert [read(tmp_path / job, "seen.json") for job in calls] == [{}, {}]
    reference = jobs.run(recipe.module, *evaluating(recipe, run), output=tmp_path / "cpu")
    scores = read(reference, "results.json")["metrics"]
    found = read(tmp_path / "eval", "results.json")["metrics"]
    assert found == pytest.approx(scores, rel=1e-3, abs=1e-5)
    assert torch.cuda.get_device_name() in (tmp_path / "predict" / "log.txt").read_text()
    assert read(tmp_path / "predict", "predictions.jsonl")


def test_plain_python_takes_the_gpu_path(tmp_path):
    flags = ("--config", "smoke", "--compile", "--activation_checkpointing", "--profile")
    command = (*launcher(None), script_of("recipes.object_counting"), *flags)
    assert "precision: bf16" in complete(*command, "--output_dir", tmp_path, gpu=True)
    events = read(tmp_path, "profile/trace_0.json")["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)
