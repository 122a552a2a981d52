"""One test for each case file. `checks/` has a module for each folder, a function for each kind."""

import importlib
import os
from pathlib import Path

import pytest
import torch

from .seeded import load_case

HERE = Path(__file__).parent
ROOT = Path(os.environ.get("REFERENCE_CASES") or HERE / "cases").resolve()
CASES = sorted(
    p for p in ROOT.rglob("*.json") if p.parent.name != "weights" and not p.name.startswith(".")
)
METHODS = [path.stem for path in (HERE / "checks").glob("[a-z]*.py")]
assert CASES, f"no case files in {ROOT}"


@pytest.mark.parametrize("path", CASES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_case(path):
    case, weights, inputs, expected = load_case(path)
    method = next(
        (name for folder in path.parents for name in METHODS if folder.name.startswith(name)), None
    )
    assert method, f"no checks for {path.parent.name}; there are checks for {METHODS}"
    check = getattr(importlib.import_module(f"{__package__}.checks.{method}"), case["kind"])
    outputs = check(case["config"], weights, inputs)
    for name, value in expected.items():
        torch.testing.assert_close(
            torch.as_tensor(outputs[name]).detach().to(value.dtype),
            value,
            atol=case["atol"],
            rtol=case["rtol"],
            msg=lambda message, name=name: f"{name}: {message}",
        )
