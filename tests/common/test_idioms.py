"""What Accelerate's and PyTorch's docs teach, in one process. tests/hardware has each backend."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from common.errors import UserError
from common.options import RunOptions
from common.run import Run
from tests.support import jobs, toy
from tests.support.outputs import assert_identical, read, rows, weights
from tests.support.recipes import RECIPES


def train(folder, *flags, steps=9):
    return jobs.run(
        "tests.support.toy", "--data", "toy", "--max_steps", steps, *flags, output=folder
    )


def rates(folder):
    return [row["lr"] for row in rows(folder, "train")]


@pytest.mark.parametrize("by_hand", ["false", "true"])
@pytest.mark.parametrize("name", ["warm_cosine", "cosine", "one_cycle", "sequential"])
def test_a_scheduler_sets_the_rates_that_are_used_and_logged_also_after_a_stop(
    name, by_hand, tmp_path
):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    scheduler, expected = toy.SCHEDULERS[name](optimizer), []
    for _ in range(9):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()

    used, flags = [], ("--scheduler", name, "--by_hand", by_hand)
    with register_optimizer_step_post_hook(lambda o, *_: used.append(o.param_groups[-1]["lr"])):
        unbroken = train(tmp_path / "unbroken", *flags)
    assert used == rates(unbroken) == expected and len(set(expected)) > 3

    train(tmp_path / "resumed", *flags, steps=4)
    assert_identical(train(tmp_path / "resumed", *flags), unbroken, extra_evaluations=[4])


def test_a_plateau_scheduler_follows_the_score(tmp_path):
    flags = ("--scheduler", "plateau", "--eval_every", 1, "--scores", 3, 2, 2, 1, 1)
    train(tmp_path, *flags, steps=3)
    assert rates(train(tmp_path, *flags, steps=5)) == pytest.approx(
        [0.01, 0.01, 0.01, 0.001, 0.001]
    )


@pytest.mark.parametrize(("by_hand", "decay"), [("true", 1), ("false", 0.9)])
def test_a_rate_that_the_loop_sets_is_kept(by_hand, decay, tmp_path):
    flags = ("--halve_at", 3, "--by_hand", by_hand)
    train(tmp_path, *flags, steps=3)
    expected = [0.01 * decay**done / (2 if done >= 2 else 1) for done in range(5)]
    assert rates(train(tmp_path, *flags, steps=5)) == pytest.approx(expected)


@pytest.mark.parametrize(
    "flags", [("--ema_decay", 0.7, "--live_norm"), ("--own_average",)], ids=["ours", "the user's"]
)
def test_the_average_that_was_scored_is_exported(flags, tmp_path):
    folder = train(
        tmp_path, *flags, "--save_every", 1, "--keep_checkpoints", 0, "--eval_every", 0, steps=4
    )
    first, *later = (weights(folder, f"checkpoints/step_{step}") for step in range(1, 5))
    for raw in later:
        first = {
            name: 0.7 * first[name] + 0.3 * t if t.is_floating_point() else t
            for name, t in raw.items()
        }
    for name in ("best", "final"):
        torch.testing.assert_close(weights(folder, name), first)
    assert not torch.allclose(first["head.weight"], later[-1]["head.weight"])


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(r, id=r.name, marks=[] if r is RECIPES[0] else [pytest.mark.slow])
        for r in RECIPES
    ],
)
def test_every_recipes_best_average_earns_its_score(recipe, tmp_path):
    folder = jobs.run(
        recipe.module, *recipe.flags, "--ema_decay", 0.9, "--eval_every", 0, output=tmp_path
    )
    logged, best, raw = (
        read(folder, "results.json"),
        weights(folder, "best"),
        weights(folder, "checkpoints/step_6"),
    )
    assert any(not torch.equal(best[name], raw[name]) for name in best.keys() & raw.keys())
    scored = read(
        jobs.run(recipe.module, *recipe.flags, "--mode", "eval", "--split", "val", output=folder),
        "results.json",
    )
    assert scored["metrics"] == pytest.approx(logged["metrics"], rel=1e-5)


def test_state_that_a_resume_would_not_load_is_refused_at_the_first_save(tmp_path):
    with (
        mock.patch.object(toy.Tally, "state_dict", return_value={"count": Path()}),
        pytest.raises(UserError, match=r"holds a pathlib\.\w+, which a resume would not load"),
    ):
        train(tmp_path, "--registered")


@pytest.mark.parametrize(
    ("method", "advice"),
    [
        ("prepare", "run.prepare"),
        ("backward", "run.backward"),
        ("accumulate", "for batch in step"),
        ("clip_grad_norm_", "--max_grad_norm"),
        ("clip_grad_value_", "--max_grad_norm"),
        ("gather_for_metrics", "run.gather"),
        ("save_state", "run.steps"),
        ("load_state", "run.steps"),
    ],
)
def test_a_method_that_must_not_be_called_names_the_right_call(method, advice, tmp_path):
    with (
        Run(RunOptions(output_dir=str(tmp_path))) as run,
        pytest.raises(UserError, match=f"{method} must not.*{advice}"),
    ):
        getattr(run.accelerator, method)(None)
