"""The files of accelerate_configs/, other ways to launch, and launches that must fail."""

import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tests.support import jobs
from tests.support.launching import (
    ROOT,
    TWO_CPUS,
    Launch,
    complete,
    free_port,
    launcher,
    script_of,
    two_processes,
)
from tests.support.outputs import assert_identical, assert_same_run, read, rows
from tests.support.recipes import RECIPES

TOY = (script_of("tests.support.toy"), "--data", "toy", "--max_steps", 6)
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
slow = pytest.mark.slow


def smoke(recipe, folder):
    return script_of(recipe.module), *recipe.flags, "--max_steps", 6, "--output_dir", folder


def in_one_process(module, *flags, folder):
    return jobs.run(module, *flags, "--max_steps", 6, output=folder / "reference")


def machines(config, command_of):
    common = (
        "--num_machines",
        2,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
        *TWO_CPUS,
    )
    return [
        Launch(*launcher(config, *common, "--machine_rank", rank), *command_of(rank))
        for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    ("recipe", "config"),
    [
        pytest.param(RECIPES[0], "ddp_multi_node", id="ddp", marks=slow),
        pytest.param(RECIPES[0], "deepspeed_zero2", id="zero2", marks=slow),
        *(
            pytest.param(recipe, "ddp_multi_node", id=recipe.name, marks=slow)
            for recipe in RECIPES[1:]
        ),
    ],
)
def test_two_machines_equal_one_process(recipe, config, tmp_path):
    first, second = machines(config, lambda rank: smoke(recipe, tmp_path / "run"))
    with first, second:
        assert (first.finish(), second.finish()) == (0, 0), first.output + second.output
        assert "processes: 2" in first.output and "backend:" not in second.output
    assert_same_run(tmp_path / "run", in_one_process(recipe.module, *recipe.flags, folder=tmp_path))


@slow
def test_machines_must_share_the_output_folder(tmp_path):
    first, second = machines(
        "ddp_multi_node", lambda rank: (*TOY, "--output_dir", tmp_path / str(rank))
    )
    with first, second:
        assert first.finish() != 0 and second.finish() != 0
        assert "every machine shares" in first.output


@slow
@pytest.mark.parametrize(
    ("config", "flags", "line"),
    [
        (
            "single_gpu",
            (),
            "backend: single process | processes: 1 | device: cpu | precision: bf16",
        ),
        ("ddp_multi_node", TWO_CPUS, "backend: DDP | processes: 2 | device: cpu | precision: fp32"),
        (
            "deepspeed_zero2",
            ("--num_processes", 1),
            "ZeRO-2 | processes: 1 | device: cpu | precision: bf16",
        ),
        (
            "fsdp",
            ("--mixed_precision", "fp16"),
            "backend: FSDP2 | processes: 2 | device: cpu | precision: fp16",
        ),
        (
            "ddp",
            (*TWO_CPUS, "--gradient_accumulation_steps", 2),
            "batch: 8 = 2 process(es) x 2 accumulation step(s) x 2",
        ),
    ],
)
def test_the_log_opens_with_what_is_in_force(config, flags, line, tmp_path):
    complete(*launcher(config, *flags), *smoke(RECIPES[0], tmp_path))
    assert line in "\n".join((tmp_path / "log.txt").read_text().splitlines()[:2])


# What the questionnaire of `accelerate config` writes, with its default answers where it has them.
QUESTIONNAIRE = {
    "compute_environment": "LOCAL_MACHINE",
    "debug": False,
    "downcast_bf16": "no",
    "enable_cpu_affinity": False,
    "machine_rank": 0,
    "main_training_function": "main",
    "mixed_precision": "no",
    "num_machines": 1,
    "num_processes": 2,
    "rdzv_backend": "static",
    "same_network": True,
    "tpu_env": [],
    "tpu_use_cluster": False,
    "tpu_use_sudo": False,
    "use_cpu": False,
}
ANSWERS = {
    "deepspeed": {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.01,
            "offload_optimizer_device": "cpu",
            "offload_param_device": "none",
            "zero3_init_flag": False,
            "zero_stage": 2,
        },
    },
    "fsdp": {
        "distributed_type": "FSDP",
        "fsdp_config": {
            "fsdp_activation_checkpointing": False,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_offload_params": False,
            "fsdp_reshard_after_forward": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
            "fsdp_version": 2,
        },
    },
}


def write_config(folder, answers):
    (folder / "hardware.yaml").write_text(yaml.safe_dump(QUESTIONNAIRE | answers))
    return launcher(folder / "hardware.yaml", "--main_process_port", 0)


@slow
@pytest.mark.parametrize("backend", ANSWERS)
def test_a_file_from_accelerate_config_works(backend, tmp_path):
    output = complete(
        *write_config(tmp_path, ANSWERS[backend]), *TOY, "--output_dir", tmp_path / "run"
    )
    if backend == "deepspeed":
        assert "x 2 accumulation" in output and "replaces DeepSpeed's gradient_clipping" in output
    assert_same_run(
        tmp_path / "run", in_one_process("tests.support.toy", "--data", "toy", folder=tmp_path)
    )


@slow
def test_three_processes_under_torchrun_resume_to_the_same_bits(tmp_path):
    # Sums of three depend on their order, which sums of two do not.
    flags = ("--data", "toy", "--batch_size", 6, "--dropout", 0.2, "--live_norm")
    calls = {
        steps: jobs.call("tests.support.toy", *flags, "--max_steps", steps) for steps in (5, 12)
    }
    (tmp_path / "jobs.json").write_text(
        json.dumps({"unbroken": [calls[12]], "resumed": [calls[5], calls[12]]})
    )
    torchrun = (
        Path(sys.executable).with_name("torchrun"),
        "--nproc_per_node",
        3,
        "--master_port",
        free_port(),
    )
    complete(*torchrun, "-m", "tests.support.jobs", tmp_path / "jobs.json")
    assert read(tmp_path / "resumed", "seen.json")["processes"] == 3
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken", extra_evaluations=[5])


@slow
def test_a_config_that_would_quietly_run_one_process_is_refused(tmp_path):
    start = write_config(tmp_path, {"distributed_type": "MULTI_CPU", "use_cpu": True})
    output = complete(*start, "--quiet", *TOY, "--output_dir", tmp_path / "run", status=1)
    assert "error: the launch asks for 2 processes" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "would ignore DeepSpeed or FSDP"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "fp8 is not supported"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "not supported"),
    ],
)
def test_other_requests_that_cannot_be_met_are_refused(environment, message, monkeypatch, tmp_path):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(jobs.UserError, match=message):
        jobs.run("tests.support.toy", "--data", "toy", output=tmp_path)


@pytest.mark.parametrize(
    ("environment", "refused"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        ({"PMI_SIZE": "2"}, True),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "ENVIRONMENT": "BATCH"}, False),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "1"}, False),
    ],
)
def test_srun_and_mpiexec_never_train_unconnected_copies(environment, refused, tmp_path):
    expectation = pytest.raises(jobs.UserError, match=r"2 copies.*--num_processes 2 toy\.py")
    with mock.patch.dict(os.environ, environment), expectation if refused else nullcontext():
        jobs.run("tests.support.toy", "--data", "toy", output=tmp_path)
    assert (tmp_path / "final").is_dir() != refused


def test_a_driver_that_is_too_old_is_no_reason_to_use_the_cpu(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 535.104'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(jobs.UserError, match=r"CUDA 13\.0 cannot use .* V100 with driver 535"):
        jobs.run("tests.support.toy", "--data", "toy", output=tmp_path / "run", gpu=True)


@slow
def test_a_deepspeed_json_is_obeyed_or_refused(tmp_path):
    def attempt(name, **values):
        zero = {"zero_optimization": {"stage": 2}}
        (tmp_path / "zero.json").write_text(json.dumps(zero | values))
        config = {"deepspeed_config_file": str(tmp_path / "zero.json")}
        answers = {"distributed_type": "DEEPSPEED", "deepspeed_config": config}
        (tmp_path / "h.yaml").write_text(yaml.safe_dump({"num_processes": 2} | answers))
        start = launcher(tmp_path / "h.yaml", "--main_process_port", 0)
        with Launch(*start, *TOY, "--output_dir", tmp_path / name) as launch:
            launch.finish()
            return launch.output

    assert "x 2 accumulation step(s) x 2" in attempt("used", train_micro_batch_size_per_gpu=2)
    assert (tmp_path / "used" / "final").is_dir()
    output = attempt("no", train_batch_size=16, fp16={"enabled": True, "initial_scale_power": 8})
    assert "train_batch_size 16, where this run has 8; initial_scale_power 8" in output
    assert "--batch_size 16" in output and not (tmp_path / "no" / "final").exists()


@pytest.mark.parametrize(
    "config", ["ddp", *(pytest.param(c, marks=slow) for c in ("deepspeed_zero3", "fsdp"))]
)
def test_an_exception_on_one_process_ends_all(config, tmp_path):
    fault = ("--fault", "crash", "--fault_step", 4, "--fault_process", 1)
    with Launch(*two_processes(config), *TOY, *fault, "--output_dir", tmp_path) as launch:
        assert launch.finish(240) != 0
        assert "the planted fault" in launch.output
    assert (tmp_path / "checkpoints" / "step_3").is_dir()


def test_two_launches_into_one_folder_do_not_mix(tmp_path):
    command = (*launcher(None), *TOY, "--output_dir", tmp_path)
    with Launch(*command, "--max_steps", 100_000) as first:
        first.wait_for_step(tmp_path, 1)
        first.process.send_signal(signal.SIGSTOP)
        before = rows(tmp_path)
        assert "is in use by another launch" in complete(*command, status=1)
        assert rows(tmp_path) == before


def slurm_job(tmp_path):
    """Return a job's environment. SLURM's three commands are stand-ins; all else is real."""
    step = f"$(cat {tmp_path}/step)"
    commands = {
        "srun": f'echo "$1 $2" > {tmp_path}/flags; shift 2; echo $$ > {tmp_path}/step; '
        'SLURM_NODEID=0 SLURM_STEP_ID=0 exec setsid "$@"',
        "scancel": f'echo "$@" >> {tmp_path}/cancelled; kill -TERM -{step}',
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" >> {tmp_path}/requeued',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    return {
        "PATH": path,
        "SLURM_CPUS_PER_TASK": "6",
        "SLURM_NNODES": "1",
        "PROCESSES_PER_NODE": "2",
        "SLURM_JOB_NODELIST": "n",
        "SLURM_JOB_ID": "7",
    }


SLURM = ROOT / "accelerate_configs" / "slurm.sh"


@slow
def test_a_node_that_fails_ends_its_step_and_is_not_requeued(tmp_path):
    fault = ("--fault", "crash", "--fault_step", 2, "--output_dir", tmp_path / "run")
    with Launch(SLURM, *TOY, *fault, env=slurm_job(tmp_path)) as launch:
        assert launch.finish(200) != 0
    assert (tmp_path / "cancelled").read_text() == "--signal=TERM 7.0\n"
    assert "--cpus-per-task=6" in (tmp_path / "flags").read_text()
    assert not (tmp_path / "requeued").exists()


@slow
def test_the_slurm_script_verifies(tmp_path):
    output = complete(SLURM, "verify", "--output_dir", tmp_path / "runs", env=slurm_job(tmp_path))
    assert output.count("PASS") == 5 and "rank 1: " in output


@slow
def test_the_slurm_script_saves_requeues_and_resumes(tmp_path):
    job = slurm_job(tmp_path)
    command = (SLURM, *TOY, "--output_dir", tmp_path / "run")
    with Launch(*command, "--max_steps", 100_000, env=job) as launch:
        launch.wait_for_step(tmp_path / "run", 2)
        launch.process.send_signal(signal.SIGUSR1)
        assert launch.finish(200) != 0
    step = rows(tmp_path / "run")[-1]["step"]
    assert f"checkpoints/step_{step}" in complete(*command, "--max_steps", step + 2, env=job)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
