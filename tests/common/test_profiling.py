import pytest

from tests.support import jobs
from tests.support.outputs import assert_identical, read


def train(folder, steps, *flags):
    return jobs.run(
        "tests.support.toy", "--data", "toy", "--max_steps", steps, *flags, output=folder
    )


def count(folder, name):
    return sum(
        name in event.get("name", "")
        for event in read(folder, "profile/trace_0.json")["traceEvents"]
    )


@pytest.mark.parametrize(("steps", "traced"), [(1, 1), (4, 2), (9, 3)])
def test_it_traces_up_to_three_steps_and_changes_nothing(steps, traced, tmp_path):
    folder, plain = train(tmp_path / "traced", steps, "--profile"), train(tmp_path / "plain", steps)
    assert count(folder, "Optimizer.step#AdamW") == traced
    assert "aten::addmm" in (folder / "profile" / "operators_0.txt").read_text()
    assert_identical(folder, plain)
    assert not (plain / "profile").exists()


def test_outside_training_it_traces_batches(tmp_path):
    jobs.run("recipes.image_classification", "--config", "smoke", "--max_steps", 1, output=tmp_path)
    flags = (
        "--config",
        "smoke",
        "--mode",
        "eval",
        "--split",
        "val",
        "--eval_batch_size",
        1,
        "--profile",
    )
    assert (
        count(jobs.run("recipes.image_classification", *flags, output=tmp_path), "aten::softmax")
        == 3
    )
