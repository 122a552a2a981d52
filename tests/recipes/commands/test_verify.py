import os
import re
import sys

import pytest
import yaml

from tests.hardware.test_launches import ANSWERS, QUESTIONNAIRE
from tests.support.launching import DISTRIBUTED, ROOT, Launch, complete, free_port

pytestmark = pytest.mark.slow
CONFIGS = ROOT / "accelerate_configs"
CPU_NOTICE = "Setting accelerator to CPU"  # DeepSpeed's, from inside the launcher

# Each process forgets to divide its gradient by the number of processes.
FAULT = """
import os

if "LOCAL_RANK" in os.environ:
    from common.engine.backends import Backend

    backward = Backend.backward
    Backend.backward = lambda self, loss, scale: backward(self, 2 * loss, scale)
"""


def verify(config, folder, *flags):
    return (
        sys.executable,
        "-m",
        "recipes",
        "verify",
        "--config_file",
        config,
        "--output_dir",
        folder,
        *flags,
    )


@pytest.mark.parametrize("config", DISTRIBUTED)
def test_a_shipped_config_passes_without_a_warning(config, tmp_path):
    output = complete(*verify(CONFIGS / f"{config}.yaml", tmp_path, "--num_processes", 2))
    assert output.count("PASS") == 5 and re.search(r"^rank 1: \S+, cpu$", output, re.MULTILINE)
    log = next(tmp_path.glob("*/launch.log")).read_text().splitlines()
    assert [line for line in log if "warn" in line.lower() and CPU_NOTICE not in line] == []


@pytest.mark.parametrize("backend", ANSWERS)
def test_a_file_from_accelerate_config_passes(backend, tmp_path):
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(QUESTIONNAIRE | ANSWERS[backend]))
    flags = ("--main_process_port", free_port(), "image_classification")
    assert complete(*verify(tmp_path / "mine.yaml", tmp_path, *flags)).count("PASS") == 5


def test_two_machines_and_a_batch_that_must_grow(tmp_path):
    flags = ("--num_machines", 2, "--num_processes", 2, "--gradient_accumulation_steps", 3)
    flags += ("--main_process_ip", "127.0.0.1", "--main_process_port", free_port())
    command = verify(CONFIGS / "ddp_multi_node.yaml", tmp_path, *flags, "--machine_rank")
    with Launch(*command, 0) as first, Launch(*command, 1) as second:
        assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
        assert (first.output.count("PASS"), second.output.count("PASS")) == (5, 0)


def test_a_wrong_gradient_scale_fails_and_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    planted = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    command = verify(CONFIGS / "ddp.yaml", tmp_path / "runs", "--num_processes", 2)
    output = complete(*command, status=1, env=planted)
    assert re.search("FAIL  gradient norms .* step 1 .* which is 2 times", output)
