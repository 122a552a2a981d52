"""Reading and comparing output folders."""

import json

import pytest
import torch
from safetensors.torch import load_file

from common.monitor import read_metrics


def rows(folder, split=None):
    return [row for row in read_metrics(folder) if split in (None, row["split"])]


def read(folder, name):
    text = (folder / name).read_text(encoding="utf-8")
    return (
        [json.loads(line) for line in text.splitlines()]
        if name.endswith(".jsonl")
        else json.loads(text)
    )


def weights(folder, name="final"):
    return load_file(folder / name / "model.safetensors")


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_size)
        for path in folder.rglob("*")
        if path.is_file()
    }


def untimed(row):
    return {
        name: value for name, value in row.items() if "second" not in name and "memory" not in name
    }


def assert_same_run(folder, reference, rel=1e-4):
    """The same numbers up to rounding: losses, gradient norms, rates, scores and sample counts."""
    found, expected = rows(folder), rows(reference)
    assert [(row["step"], row["split"]) for row in found] == [
        (row["step"], row["split"]) for row in expected
    ]
    assert len(rows(folder, "train")) >= 6
    for row, wanted in zip(found, expected, strict=True):
        assert untimed(row) | {"split": 0} == pytest.approx(
            untimed(wanted) | {"split": 0}, rel=rel, abs=1e-6
        )
        assert all(row[name] == wanted[name] for name in row if name.startswith("lr"))
    assert (
        read(folder, "results.json")["samples"] == read(reference, "results.json")["samples"] == 11
    )


def assert_close_weights(folder, reference):
    torch.testing.assert_close(weights(folder), weights(reference), rtol=1e-5, atol=1e-6)


def assert_identical(folder, reference, extra_evaluations=(), more_columns=False):
    """The same bits, and the same log with no step twice."""
    torch.testing.assert_close(weights(folder), weights(reference), rtol=0, atol=0)
    due = {row["step"] for row in rows(reference, "eval")}
    found = [
        row
        for row in rows(folder)
        if row["split"] == "train" or row["step"] not in set(extra_evaluations) - due
    ]
    if more_columns:
        pairs = zip(found, rows(reference), strict=True)
        found = [{name: row[name] for name in wanted} for row, wanted in pairs]
    assert list(map(untimed, found)) == list(map(untimed, rows(reference)))
    if not extra_evaluations:
        torch.testing.assert_close(
            weights(folder, "best"), weights(reference, "best"), rtol=0, atol=0
        )
