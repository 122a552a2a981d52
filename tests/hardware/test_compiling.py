"""`--compile` with the real compiler, against eager runs. Most take a minute or more."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support import jobs
from tests.support.launching import launch_jobs, two_processes
from tests.support.outputs import (
    assert_close_weights,
    assert_identical,
    assert_same_run,
    read,
    weights,
)
from tests.support.recipes import RECIPES

TOY = ("tests.support.toy", "--data", "toy")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def assert_compiled():
    assert counters["stats"]["unique_graphs"] and not any(
        "recompile_limit" in key for key in counters["unimplemented"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_training_gives_the_same_numbers(recipe, tmp_path):
    flags = (*recipe.flags, "--max_steps", 6, *recipe.sgd_flags)
    eager = jobs.run(recipe.module, *flags, output=tmp_path / "eager", plain_sgd=True)
    compiled = jobs.run(
        recipe.module, *flags, "--compile", output=tmp_path / "compiled", plain_sgd=True
    )
    assert_compiled()
    assert_same_run(compiled, eager)
    assert_close_weights(compiled, eager)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", {r.module: r for r in reversed(RECIPES)}.values(), ids=lambda recipe: recipe.name
)
def test_evaluation_gives_the_same_scores(recipe, tmp_path):
    jobs.run(recipe.module, *recipe.flags, "--max_steps", 1, output=tmp_path)
    expected = read(tmp_path, "results.json")["metrics"]
    jobs.run(
        recipe.module,
        *recipe.flags,
        "--mode",
        "eval",
        "--split",
        "val",
        "--compile",
        output=tmp_path,
    )
    assert_compiled()
    assert read(tmp_path, "results.json")["metrics"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_compiled_run_resumes_to_the_same_bits(tmp_path):
    flags = (*TOY, "--compile", "--live_norm", "--dropout", 0.2)
    unbroken = jobs.run(*flags, "--max_steps", 6, output=tmp_path / "unbroken")
    for steps in (4, 6):
        resumed = jobs.run(*flags, "--max_steps", steps, output=tmp_path / "resumed")
    assert_compiled()
    assert_identical(resumed, unbroken, extra_evaluations=[4])


@pytest.mark.slow
def test_with_activation_checkpointing_statistics_still_count_once(tmp_path):
    flags = (
        "--config",
        "smoke",
        "--modalities",
        "depth",
        "--max_steps",
        2,
        "--freeze_norm",
        "false",
    )
    plain, both = (
        jobs.run(
            "recipes.action_recognition",
            *flags,
            *more,
            output=tmp_path / str(len(more)),
            plain_sgd=True,
        )
        for more in ((), ("--compile", "--activation_checkpointing"))
    )
    assert_compiled()
    torch.testing.assert_close(weights(both), weights(plain), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "deepspeed_zero2", "deepspeed_zero3", "fsdp"])
def test_on_two_processes(config, tmp_path):
    module, flags = "recipes.image_classification", ("--config", "smoke", "--max_steps", 6)
    launch_jobs(two_processes(config), {"run": [jobs.call(module, *flags, "--compile")]}, tmp_path)
    if config == "deepspeed_zero3":
        assert "use ZeRO-1, ZeRO-2 or FSDP" in read(tmp_path / "run", "seen.json")["error"]
    else:
        assert_same_run(tmp_path / "run", jobs.run(module, *flags, output=tmp_path / "eager"))


def test_a_missing_compiler_is_named_at_the_start(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "absent++")
    with pytest.raises(jobs.UserError, match=r"needs a C\+\+ compiler on a CPU: install absent"):
        jobs.run(*TOY, "--compile", output=tmp_path)
