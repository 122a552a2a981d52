"""Prove a hardware config: it must train as one process does, resume, and run in its precision."""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

STEPS = 6
_TOLERANCE = 1e-3  # a GPU sums in another order for each batch size
_ROUNDED_TOLERANCE = 0.1  # of the first step in bf16 or fp16
_JOBS = ("-m", "recipes.commands.verify_jobs")

Verdict = tuple[bool, str]


def verify(config_file: str, script: str, launcher_flags: Sequence[str], home: Path) -> bool:
    """Print a verdict for each check, and return whether all passed."""
    home.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=home, prefix=""))
    print(f"Verifying {config_file} with {script} in {folder}", flush=True)

    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config_file]
    command = [*launch, *launcher_flags, *_JOBS, script, str(folder)]
    if not _succeeds(command, folder / "launch.log"):
        return _announce([(False, "the launch failed")])
    if not (folder / "ranks.json").is_file():
        print("This machine's processes have finished. The first machine gives the verdict")
        return True

    ranks = json.loads((folder / "ranks.json").read_text())
    for number, rank in enumerate(ranks):
        print(f"rank {number}: {rank['host']}, {rank['device']}")

    # The reference runs outside the launcher.
    if not _succeeds([sys.executable, *_JOBS, script, str(folder), "alone"], folder / "alone.log"):
        return _announce([(False, "one plain process failed")])
    return _announce(list(_verdicts(folder, ranks)))


def _verdicts(folder: Path, ranks: list[dict[str, Any]]) -> Iterator[Verdict]:
    alone, fp32, resumed, own = (_rows(folder / run) for run in ("alone", "fp32", "resumed", "own"))
    hardware = _hardware(folder / "fp32")

    gpus = [(rank["host"], rank["device"]) for rank in ranks if rank["device"].startswith("cuda")]
    place = f"{hardware['backend']} runs {len(ranks)} process(es) on {hardware['device']}"
    if len(set(gpus)) < len(gpus):
        yield False, f"{place}, but some share a GPU"
    else:
        yield True, place

    yield _compared(fp32, alone, "loss", "losses equal one process's in fp32")
    yield _compared(fp32, alone, "grad_norm", "gradient norms equal one process's in fp32")

    stop = json.loads((folder / "stop.json").read_text())
    if not 0 < stop < STEPS:
        yield False, "a signal did not stop the run with a checkpoint"
    elif hardware["device"] == "cpu":
        weights = [folder / run / "final" / "model.safetensors" for run in ("fp32", "resumed")]
        same = weights[0].read_bytes() == weights[1].read_bytes()
        yield same, f"a run that was stopped at step {stop} resumes to the same bits"
    else:
        yield _compared(resumed, fp32, "loss", f"a run that was stopped at step {stop} resumes")

    precision = _hardware(folder / "own")["precision"].replace("no", "fp32")
    name = "loss" if precision == "fp16" else "grad_norm"  # fp16's first gradients may overflow
    claim = f"the config's own precision, {precision}, trains and starts at the same {name}"
    yield _compared(own[:1], fp32[:1], name, claim, _ROUNDED_TOLERANCE)


def _compared(
    found: list[dict[str, Any]],
    expected: list[dict[str, Any]],
    name: str,
    claim: str,
    tolerance: float = _TOLERANCE,
) -> Verdict:
    if not found or len(found) != len(expected):
        return False, f"{claim}: {len(found)} steps ran, not {len(expected)}"

    worst = 0.0
    for row, wanted in zip(found, expected, strict=True):
        ratio = row.get(name, math.nan) / wanted[name]
        if not abs(ratio - 1) <= tolerance:
            values = f"{row.get(name, math.nan):.6g} against {wanted[name]:.6g}"
            return False, f"{claim}: step {row['step']} has {values}, which is {ratio:.4g} times"
        worst = max(worst, abs(ratio - 1))
    return True, f"{claim}, within {worst:.0e}"


def _rows(run: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_bytes().splitlines())
    return [row for row in rows if row["split"] == "train"]


def _hardware(run: Path) -> dict[str, Any]:
    return dict(json.loads((run / "environment.jsonl").read_bytes().splitlines()[0])["hardware"])


def _succeeds(command: Sequence[str], log: Path) -> bool:
    with log.open("wb") as file:
        status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
    if status:
        lines = log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if line.startswith("error: ")]
        print(*dict.fromkeys(errors or lines[-60:]), f"The whole log is {log}", sep="\n")
    return status == 0


def _announce(verdicts: Sequence[Verdict]) -> bool:
    for passed, claim in verdicts:
        print(f"{'PASS' if passed else 'FAIL'}  {claim}")
    return all(passed for passed, _ in verdicts)
