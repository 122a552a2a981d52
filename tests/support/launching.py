"""Starting real launches, and making sure that none outlives its test."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from .outputs import rows

ROOT = Path(__file__).parents[2]
DISTRIBUTED = [
    "ddp",
    "deepspeed_zero1",
    "deepspeed_zero2",
    "deepspeed_zero3",
    "deepspeed_zero3_offload",
    "fsdp",
]
TWO_CPUS = ("--num_processes", "2", "--mixed_precision", "no")


def script_of(module):
    return str(ROOT / f"{module.replace('.', '/')}.py")


def launcher(config, *flags):
    """The start of a command line: `accelerate launch` with a config, or plain Python for None."""
    if config is None:
        return [sys.executable]
    path = config if isinstance(config, Path) else ROOT / "accelerate_configs" / f"{config}.yaml"
    return [
        str(Path(sys.executable).with_name("accelerate")),
        "launch",
        "--config_file",
        str(path),
        *flags,
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch(contextlib.AbstractContextManager):
    def __init__(self, *command, gpu=False, env=None, cwd=ROOT):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        packages = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": packages} | (env or {})
        if not gpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=self._log,
            env=environment,
            cwd=cwd,
            start_new_session=True,
        )
        self._known = {psutil.Process(self.process.pid)}

    def __exit__(self, *error):
        self.signal(self.family(), 9)
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def family(self):
        """The living processes of this launch, orphans included."""
        found = set()
        for process in sorted(filter(_alive, self._known), key=lambda process: process.pid):
            if process not in found:  # each search reads all of /proc
                with contextlib.suppress(psutil.Error):
                    found.update([process, *process.children(recursive=True)])
        self._known = set(filter(_alive, found))
        return list(self._known)

    @staticmethod
    def signal(processes, number):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def wait_for_step(self, folder, step):
        self.wait_until(lambda: any(row["step"] >= step for row in rows(folder)))
        self.family()

    def wait_until(self, condition, seconds=600, pause=0.05):
        deadline, scanned = time.monotonic() + seconds, 0
        while not condition():
            if time.monotonic() > scanned + 1:
                self.family()
                scanned = time.monotonic()
            assert any(map(_alive, self._known)) or condition(), (
                f"the launch ended early:\n{self.output[-6000:]}"
            )
            assert time.monotonic() < deadline, f"the launch hangs:\n{self.output[-6000:]}"
            time.sleep(pause)

    def finish(self, seconds=1800):
        """Wait until every process has left, and return the launcher's status."""
        self.wait_until(lambda: not any(map(_alive, self._known)), seconds, pause=0.2)
        return self.process.wait()


def _alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def complete(*command, status=0, seconds=1800, **settings):
    with Launch(*command, **settings) as launch:
        found = launch.finish(seconds)
        assert found == status, f"status {found}:\n{launch.output[-8000:]}"
        return launch.output


def launch_jobs(start, jobs, root, **settings):
    """Run `jobs.run_all` under the launcher command `start`."""
    (root / "jobs.json").write_text(json.dumps(jobs))
    complete(
        *start,
        "-m",
        "tests.support.jobs",
        root / "jobs.json",
        seconds=1800 + 30 * len(jobs),
        **settings,
    )
    return root


def two_processes(config):
    """Test models are small, so FSDP is told to wrap small modules too."""
    return launcher(
        config, *TWO_CPUS, *(["--fsdp_min_num_params", "100"] if config == "fsdp" else [])
    )
