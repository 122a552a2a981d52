"""Every recipe on every backend, against one process. A backend has one launch for all.

`make test` has DDP, with a resume for each script; `make test-all` has the whole table.
"""

import functools
import math

import pytest
import torch

from common.files import read_json
from tests.support.jobs import call, run_all
from tests.support.launching import DISTRIBUTED, launch_jobs, two_processes
from tests.support.outputs import (
    assert_close_weights,
    assert_identical,
    assert_same_run,
    read,
    rows,
    untimed,
    weights,
)
from tests.support.recipes import RECIPES

WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp": "FSDPModule", "deepspeed": "DeepSpeedEngine"}


def jobs_of(recipe):
    def train(*flags, steps=6, **settings):
        return call(recipe.module, *recipe.flags, "--max_steps", steps, *flags, **settings)

    noisy = (*recipe.noise, "--num_workers", 2, "--eval_every", 6)
    return {
        "plain": [train()],
        "sgd": [train(*recipe.sgd_flags, plain_sgd=True)],
        "accumulated": [
            train(*recipe.sgd_flags, "--gradient_accumulation_steps", 2, plain_sgd=True)
        ],
        "unbroken": [train(*noisy, steps=12)],
        "resumed": [train(*noisy, steps=4), train(*noisy, steps=12)],
        "recomputed": [train(*noisy, "--activation_checkpointing", "--max_steps", 3)],
        "bf16": [train(steps=1, precision="bf16")],
        "fp16": [train(steps=1, precision="fp16")],
    }


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    @functools.cache
    def of(recipe, job):
        return run_all({job: jobs_of(recipe)[job]}, tmp_path_factory.mktemp("reference")) / job

    return of


def on_cells(*jobs, quick):
    """Parametrise a test that reads `jobs`. `quick(recipe, config)` picks `make test`'s cells."""
    cells = []
    for recipe in RECIPES:
        for config in ["one_process", *DISTRIBUTED]:
            marks = [
                pytest.mark.xdist_group(config),
                *([] if quick(recipe, config) else [pytest.mark.slow]),
            ]
            if not config.startswith(recipe.refuses):
                cells.append(
                    pytest.param((recipe, config, jobs), id=f"{recipe.name}-{config}", marks=marks)
                )
    return pytest.mark.parametrize("cell", cells, indirect=True)


def first_recipe(recipe, config):
    return recipe is RECIPES[0] and config in ("one_process", "ddp")


def each_recipe(recipe, config):
    is_first_of_its_script = recipe is next(r for r in RECIPES if r.module == recipe.module)
    return (config == "ddp" and is_first_of_its_script) or first_recipe(recipe, config)


@pytest.fixture(scope="session")
def launched(tmp_path_factory, request):
    parameters = (getattr(item, "callspec", None) for item in request.session.items)
    selected = [spec.params["cell"] for spec in parameters if spec and "cell" in spec.params]

    @functools.cache
    def of(config):
        jobs = {
            f"{recipe.name}/{name}": calls
            for recipe, its_config, needed in selected
            for name, calls in jobs_of(recipe).items()
            if its_config == config and name in needed
        }
        if config == "one_process":
            return run_all(jobs, tmp_path_factory.mktemp(config))
        try:
            return launch_jobs(two_processes(config), jobs, tmp_path_factory.mktemp(config))
        except AssertionError as error:  # cached too, so that a broken launch is made once
            return error

    return of


@pytest.fixture
def cell(request, launched):
    recipe, config, _ = request.param
    root = launched(config)
    if isinstance(root, AssertionError):
        raise root
    return recipe, config, root / recipe.name


@on_cells("plain", quick=each_recipe)
def test_the_real_engine_runs(cell):
    _, config, root = cell
    for job in {root / "plain", *(path.parent for path in root.glob("*/seen.json"))}:
        seen = read(job, "seen.json")
        assert "error" not in seen
        assert seen["processes"] == (1 if config == "one_process" else 2)
        if config != "one_process":
            assert WRAPPERS[config.split("_")[0]] in seen["wrappers"]
        assert seen["stage"] == (int(config.partition("zero")[2][0]) if "zero" in config else None)


@on_cells("plain", quick=each_recipe)
def test_same_losses_rates_and_scores(cell, reference):
    recipe, _, root = cell
    assert_same_run(root / "plain", reference(recipe, "plain"))


@on_cells("accumulated", quick=first_recipe)
def test_same_weights_under_plain_sgd_with_accumulation(cell, reference):
    recipe, _, root = cell
    assert_same_run(root / "accumulated", reference(recipe, "sgd"))
    assert_close_weights(root / "accumulated", reference(recipe, "sgd"))


@on_cells("sgd", quick=first_recipe)
def test_same_weights_under_plain_sgd(cell, reference):
    recipe, _, root = cell
    assert_same_run(root / "sgd", reference(recipe, "sgd"))
    assert_close_weights(root / "sgd", reference(recipe, "sgd"))


@on_cells("unbroken", "resumed", quick=each_recipe)
def test_a_stop_inside_a_later_epoch_changes_no_bit(cell):
    _, _, root = cell
    assert 1 < rows(root / "resumed")[4]["epoch"] < 2
    assert "resuming from" in (root / "resumed" / "log.txt").read_text()
    assert_identical(root / "resumed", root / "unbroken", extra_evaluations=[4])


@on_cells("unbroken", "recomputed", quick=first_recipe)
def test_activation_checkpointing_changes_no_loss_or_gradient(cell):
    recipe, _, root = cell
    for found, expected in zip(
        rows(root / "recomputed", "train"), rows(root / "unbroken", "train")[:3], strict=True
    ):
        assert untimed(found) | {"split": 0} == pytest.approx(
            untimed(expected) | {"split": 0}, rel=1e-5
        )
    log = (root / "recomputed" / "log.txt").read_text()
    assert (
        "saves nothing here" if "narration" in recipe.module else "activation checkpointing: "
    ) in log  # no blocks


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_cells("plain", "bf16", "fp16", quick=first_recipe)
def test_mixed_precision_is_in_force_and_close(cell, precision):
    _, _, root = cell
    found, exact = untimed(rows(root / precision)[0]), untimed(rows(root / "plain")[0])
    assert any(found[name] != exact[name] for name in found.keys() & exact.keys())
    assert found["loss"] == pytest.approx(exact["loss"], rel=0.05)
    assert all(map(math.isfinite, read(root / precision, "results.json")["metrics"].values()))


@pytest.mark.parametrize("job", ["plain", "bf16"])
@on_cells("plain", "bf16", quick=first_recipe)
def test_the_export_is_whole_and_opens_in_one_process(cell, reference, job, tmp_path):
    recipe, _, root = cell
    exported, expected = weights(root / job), weights(reference(recipe, "plain"))
    assert {n: (t.shape, t.dtype) for n, t in exported.items()} == {
        n: (t.shape, t.dtype) for n, t in expected.items()
    }
    assert all(
        tensor.dtype == torch.float32 for tensor in exported.values() if tensor.is_floating_point()
    )
    if job == "plain":
        flags = (
            *recipe.flags,
            "--mode",
            "eval",
            "--split",
            "val",
            "--weights",
            root / job / "final",
        )
        run_all({"eval": [call(recipe.module, *flags)]}, tmp_path)
        scores = read_json(tmp_path / "eval" / "results.json")["metrics"]
        assert scores == pytest.approx(read(root / job, "results.json")["metrics"], rel=1e-5)


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(r, id=r.name, marks=[] if r is RECIPES[0] else [pytest.mark.slow])
        for r in RECIPES
    ],
)
def test_loader_workers_change_no_bit(recipe, reference, tmp_path):
    run_all(
        {"workers": [call(recipe.module, *recipe.flags, "--max_steps", 6, "--num_workers", 2)]},
        tmp_path,
    )
    assert_identical(tmp_path / "workers", reference(recipe, "plain"))
