"""The first edits that people make to a copy of a recipe, on the backends that shard its model."""

import math

import pytest
import torch

from recipes import __main__ as command
from tests.support.jobs import call
from tests.support.launching import ROOT, launch_jobs, launcher, two_processes
from tests.support.outputs import rows, weights

pytestmark = pytest.mark.slow

EDITS = {
    "cosine": {
        "import torch\n": "import torch\nimport transformers\n",
        "functools.partial(lr_factor, options, steps_per_epoch, total_steps)": (
            "transformers.get_cosine_schedule_with_warmup(optimizer, 2, total_steps)"
        ),
        "model, optimizer = run.prepare(method.model, optimizer)": (
            "model, optimizer, schedule = run.prepare(method.model, optimizer, schedule)"
        ),
    },
    "l1": {"squared_errors(maps, target)": "(maps - target).abs().sum((2, 3))"},
}
FLAGS = ("--config", "smoke", "--save_every", 1, "--keep_checkpoints", 0)


def run_copies(start, project, root):
    jobs = {name: [call(name, *FLAGS, plain_sgd=True)] for name in ("object_counting", *EDITS)}
    jobs["ema"] = [call("object_counting", *FLAGS, "--ema_decay", 0.5, plain_sgd=True)]
    return launch_jobs(start, jobs, root, env={"PYTHONPATH": f"{ROOT}:{project}"})


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies") / "mine"
    command.copy("object_counting", folder)
    for name, changes in EDITS.items():
        text = (folder / "object_counting.py").read_text()
        for old, new in changes.items():
            assert text.count(old) == 1
            text = text.replace(old, new)
        (folder / f"{name}.py").write_text(text)
    return folder


@pytest.fixture(scope="module")
def in_one_process(project, tmp_path_factory):
    return run_copies(launcher(None), project, tmp_path_factory.mktemp("one"))


@pytest.mark.xdist_group("edited")
@pytest.mark.parametrize("config", ["fsdp", "deepspeed_zero2"])
def test_a_scheduler_a_loss_and_an_average(config, project, in_one_process, tmp_path):
    root = run_copies(two_processes(config), project, tmp_path)
    unedited = weights(root / "object_counting")
    for name in (*EDITS, "ema"):
        found = weights(root / name)
        torch.testing.assert_close(found, weights(in_one_process / name), rtol=1e-5, atol=1e-6)
        assert max((found[key] - unedited[key]).abs().max() for key in found) > 1e-5

    factors = [0, 0.5, *((1 + math.cos(math.pi * done / 4)) / 2 for done in range(4))]
    rates = [row["lr"] for row in rows(root / "cosine", "train")]
    assert rates == pytest.approx([0.01 * factor for factor in factors])

    first, *later = (
        weights(root / "object_counting", f"checkpoints/step_{n}") for n in range(1, 7)
    )
    for step in later:
        first = {key: (first[key] + step[key]) / 2 for key in first}
    torch.testing.assert_close(weights(root / "ema"), first, rtol=1e-5, atol=1e-6)
