"""Real launches around training: checking data, waiting, predicting, and outliving a shell."""

import json
import signal
import sys

import psutil
import pytest

from tests.support import jobs
from tests.support.launching import Launch, complete, script_of, two_processes
from tests.support.outputs import read, rows
from tests.support.own_data import classes

SLOW_PREPARATION = """
import datetime, json, sys, time
from pathlib import Path
import torch.distributed.distributed_c10d as c10d
from common.errors import script
from common.inspecting import inspect_all
from common.options import RunOptions
from common.run import Run

c10d.default_pg_timeout = datetime.timedelta(seconds=2)

@script
def main():
    with Run(RunOptions(output_dir=sys.argv[1])) as run:
        with run.accelerator.main_process_first():
            time.sleep(4 * run.is_main)
            own = lambda n: n if run.is_main else None
            assert inspect_all([3], own, "in turns", lambda n: [str(n)]) == [3]
        inspected = []
        square = lambda n: inspected.append(n) or n * n
        found = inspect_all(range(37), square, "squares", lambda n: [str(n)])
        assert found == [n * n for n in range(37)]
        Path(sys.argv[1], f"{run.accelerator.process_index}.json").write_text(json.dumps(inspected))

main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "deepspeed_zero2", "fsdp"])
def test_processes_wait_for_a_slow_one_and_share_the_check(config, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_PREPARATION)
    complete(*two_processes(config), tmp_path / "slow.py", tmp_path / "out")
    first, second = (
        json.loads((tmp_path / "out" / f"{rank}.json").read_text()) for rank in range(2)
    )
    assert (len(first), len(second)) == (19, 18) and sorted(first + second) == list(range(37))


@pytest.mark.slow
def test_two_processes_are_stopped_and_one_finishes_their_prediction(tmp_path):
    module = "recipes.image_classification"
    model = (
        jobs.run(module, "--config", "smoke", "--max_steps", 1, output=tmp_path / "run") / "best"
    )
    flags = (
        "--mode",
        "predict",
        "--weights",
        model,
        "--input",
        classes(tmp_path / "in", 1500),
        "--eval_batch_size",
        1,
    )
    with Launch(
        *two_processes("ddp"), script_of(module), *flags, "--output_dir", tmp_path / "out"
    ) as launch:
        launch.wait_until(lambda: len(list(tmp_path.glob("out/unfinished/*/*"))) == 2)
        launch.signal(launch.family(), signal.SIGTERM)
        assert launch.finish(120) != 0 and "the same command goes on from there" in launch.output
    found = jobs.run(module, *flags, output=tmp_path / "out")
    assert "going on after the" in (found / "log.txt").read_text()
    assert read(found, "predictions.jsonl") == read(
        jobs.run(module, *flags, output=tmp_path / "one"), "predictions.jsonl"
    )


@pytest.mark.parametrize("nohup", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_outlives_its_shell_under_nohup_and_saves_otherwise(nohup, tmp_path):
    flags = f"--data toy --max_steps 100000 --output_dir {tmp_path}"
    training = f"{sys.executable} -m tests.support.toy {flags}"
    line = f"ACCELERATE_MIXED_PRECISION=no {'nohup' if nohup else ''} {training} & wait"
    with Launch("bash", "-c", line) as launch:
        launch.wait_for_step(tmp_path, 2)
        launch.signal(launch.family(), signal.SIGHUP)  # as at a logout, which also ends the shell
        launch.wait_until(
            lambda: psutil.Process(launch.process.pid).status() == psutil.STATUS_ZOMBIE
        )
        if nohup:
            launch.wait_for_step(tmp_path, rows(tmp_path)[-1]["step"] + 20)
        else:
            launch.finish(60)
        assert ("and saved" in launch.output) != nohup
