"""Runs side by side: the options that differ and the scores, with seeds joined."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from common import files
from common.engine.ledger import TESTS
from common.engine.record import read_record
from common.errors import UserError
from common.monitor import read_metrics
from common.options import RunOptions

# These change where or how fast a run goes, and not what it learns.
_INCIDENTAL = {"seed", "split"} | RunOptions.FREE_ON_RESUME - {"epochs", "max_steps", "patience"}


@dataclass
class Scored:
    folder: Path
    options: dict[str, Any]
    scores: dict[str, float]  # "val mae" -> the best model's value
    main: str
    status: str = ""


@dataclass
class Group:
    """Runs that differ only in their seed."""

    name: str
    options: dict[str, str]  # those that differ between groups
    runs: list[Scored]

    @property
    def seeds(self) -> str:
        return " ".join(str(run.options["seed"]) for run in self.runs)

    def summary(self, score: str) -> tuple[float | None, float | None]:
        """Return the mean and the sample standard deviation, if every run has the score."""
        if not all(score in run.scores for run in self.runs):
            return None, None
        values = [run.scores[score] for run in self.runs]
        mean = statistics.fmean(values)
        if len(values) == 1:
            return mean, None
        return mean, (sum((value - mean) ** 2 for value in values) / (len(values) - 1)) ** 0.5


def read_run(folder: Path) -> Scored:
    if (record := read_record(folder)) is not None:
        return _training_run(folder, record)
    path = folder / "results.json"
    if not path.is_file() or "metrics" not in (results := files.read_json(path)):
        raise UserError(f"{folder} holds neither a run nor an evaluation")

    # An evaluation's seed and settings are those that its weights were trained with.
    options = _options(folder)
    trained = Path(results.get("weights") or "").expanduser() / "environment.json"
    if trained.is_file():
        options = files.read_json(trained)["options"] | {"scored on": options["data"]}
    return Scored(folder, options, _named(results), results["main"])


def grouped(runs: Sequence[Scored]) -> list[Group]:
    settings = [
        {name: _as_text(value) for name, value in run.options.items() if name not in _INCIDENTAL}
        | {"status": run.status}
        for run in runs
    ]
    names = dict.fromkeys(name for own in settings for name in own)
    differing = [name for name in names if len({own.get(name, "") for own in settings}) > 1]
    if runs[0].status and "status" not in differing:
        differing.append("status")

    groups: list[Group] = []
    for run, own in zip(runs, settings, strict=True):
        options = {name: own.get(name, "") for name in differing}
        for group in groups:
            is_new_seed = str(run.options["seed"]) not in group.seeds.split()
            if group.options == options and is_new_seed:
                group.runs.append(run)
                group.name += f", {run.folder.resolve().name}"
                break
        else:
            groups.append(Group(run.folder.resolve().name, options, [run]))
    return groups


def score_names(runs: Sequence[Scored], metrics: Sequence[str]) -> list[str]:
    """Return the columns: of these `metrics`, of `all`, or by default of the main ones."""
    names = list(dict.fromkeys(name for run in runs for name in run.scores))
    known = list(dict.fromkeys(name.rpartition(" ")[2] for name in names))
    if unknown := [metric for metric in metrics if metric not in (*known, "all")]:
        raise UserError(f"no run has the metric {unknown[0]}; they have {', '.join(known)}")

    wanted = known if "all" in metrics else metrics or [run.main for run in runs]
    return [name for name in names if name.rpartition(" ")[2] in wanted]


def _training_run(folder: Path, record: dict[str, Any]) -> Scored:
    evaluations = [row for row in read_metrics(folder) if row["split"] == "eval"]
    own = [*folder.glob("results.json"), *folder.glob("earlier/*_training/results.json")]
    if not evaluations or not own:
        raise UserError(f"{folder}: this run has not been evaluated yet")

    if (folder / "best" / "scores.json").is_file():
        best = files.read_json(folder / "best" / "scores.json")
    else:  # format 1 has them only in its log
        best = files.read_json(own[-1])
        choose = max if best["higher_is_better"] else min
        row = choose(evaluations, key=lambda row: row[best["main"]])
        best |= {"step": row["step"], "metrics": {name: row[name] for name in best["metrics"]}}

    scores = _named(best)
    for path in sorted(folder.glob(f"{TESTS}/*/results.json")):
        tested = files.read_json(path)
        if tested["weights_step"] == best["step"]:  # a longer run may since have a better model
            scores |= _named(tested)

    status = "" if record["finished"] else f"unfinished at step {evaluations[-1]['step']}"
    return Scored(folder, _options(folder), scores, best["main"], status)


def _options(folder: Path) -> dict[str, Any]:
    return dict(yaml.safe_load(files.read_text(folder / "config.yaml")))


def _named(results: dict[str, Any]) -> dict[str, float]:
    return {f"{results['split']} {name}": value for name, value in results["metrics"].items()}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value)
