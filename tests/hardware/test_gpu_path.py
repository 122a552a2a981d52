"""What a GPU would be asked to do, as far as that shows without one."""

import argparse
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.speed import WORKLOADS
from common.engine import launch
from common.run import Run
from tests.support import jobs
from tests.support.outputs import read

BARE = {"mixed_precision": None, "config_file": None, "cpu": False}


@pytest.mark.parametrize(
    ("variable", "arguments", "has_bf16", "expected"),
    [
        (None, None, True, "bf16"),
        (None, None, False, "no"),
        ("no", None, True, "no"),
        ("no", BARE, True, "bf16"),  # `accelerate launch` sets the variable even if nobody chose
        ("no", BARE | {"mixed_precision": "no"}, True, "no"),
        ("fp16", BARE | {"config_file": "mine.yaml"}, True, "fp16"),
    ],
)
def test_bf16_is_the_default_unless_the_launch_chooses(
    variable, arguments, has_bf16, expected, monkeypatch, tmp_path
):
    monkeypatch.setattr(
        launch.os, "environ", {"ACCELERATE_MIXED_PRECISION": variable} if variable else {}
    )
    monkeypatch.setattr(launch, "default_config_file", tmp_path / "absent")
    monkeypatch.setattr(
        launch, "launcher_arguments", lambda: arguments and argparse.Namespace(**arguments)
    )
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, is_bf16_supported=lambda **_: has_bf16
    ):
        assert launch.requested_precision() == expected


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_is_switched_for_products_and_convolutions(tf32):
    with mock.patch.multiple(torch.backends, cuda=mock.DEFAULT, cudnn=mock.DEFAULT) as flags:
        launch.tune_gpu(tf32)
    assert flags["cuda"].matmul.allow_tf32 is flags["cudnn"].allow_tf32 is tf32


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = frozenset(
        {
            "item",
            "tolist",
            "cpu",
            "numpy",
            "nonzero",
            "__bool__",
            "__float__",
            "__int__",
            "__index__",
        }
    )

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), settings=None):
        if function.__name__ in self.NAMES:
            self.counts[function.__name__] += 1
        return function(*arguments, **settings or {})


@pytest.mark.parametrize("flags", [(), ("--max_grad_norm", 1, "--gradient_accumulation_steps", 2)])
def test_a_step_reads_from_the_device_once(flags, tmp_path):
    reads, steps = Reads(), Run.steps

    def watched(run, *arguments):
        for step in steps(run, *arguments):
            if step.number == 2:
                reads.__enter__()
            if step.number == 7:
                reads.__exit__(None, None, None)
            yield step

    with mock.patch.object(Run, "steps", watched):
        quiet = ("--sgd", "--eval_every", 0, "--save_every", 0, "--max_steps", 7)
        jobs.run("tests.support.toy", "--data", "toy", *quiet, *flags, output=tmp_path)
    assert reads.counts == {"tolist": 5}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in WORKLOADS])
def test_the_papers_models_never_read_from_the_device(name, monkeypatch):
    """Tensors on the meta device have no values to read, and take a GPU's branches."""
    monkeypatch.setattr(torch.optim, "AdamW", mock.MagicMock())
    with mock.patch.object(torch, "autocast", mock.MagicMock()), Reads() as reads:
        work = WORKLOADS[name](torch.device("meta"))
        reads.counts.clear()
        work()
    assert not reads.counts


@pytest.mark.parametrize(
    ("name", "pattern", "flags", "count"),
    [
        ("object_counting", "*.jpg", ("--boxes", "2,2,12,12"), 1),
        ("visual_grounding", "*.jpg", ("--phrase", "red"), 1),
        ("depth_estimation", "*.png", ("--point_cloud",), 1),
        ("action_recognition", "*_rgb.avi", (), 1),
        ("narration_grounding", "*.mp4", ("--phrase", "red"), 3),  # a row for each frame
        ("image_classification", "*.png", (), 1),
    ],
)
def test_prediction_works_in_bf16(name, pattern, flags, count, tmp_path):
    jobs.run(
        f"recipes.{name}", "--config", "smoke", "--max_steps", 1, output=tmp_path, precision="bf16"
    )
    source = max(tmp_path.glob(f"demo_data*/**/{pattern}"))
    jobs.run(
        f"recipes.{name}",
        "--mode",
        "predict",
        "--input",
        source,
        *flags,
        output=tmp_path,
        precision="bf16",
    )
    rows = read(tmp_path, "predictions.jsonl")
    assert len(rows) == count and all(source.stem.removesuffix("_rgb") in str(row) for row in rows)
