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
HEAVY = ("packnet",)  # each case draws 0.5 GB of weights
assert CASES, f"no case files in {ROOT}"


def find_check(path, kind):
    """A folder's checks are in the modules whose names begin as its own does, as `smde` does."""
    for folder in path.parents:
        for name in METHODS:
            if folder.name.startswith(name.partition("_")[0]):
                module = importlib.import_module(f"{__package__}.checks.{name}")
                if hasattr(module, kind):
                    return getattr(module, kind)
    pytest.fail(f"no check of the kind {kind} for {path.parent.name}; there are {METHODS}")


def as_parameter(path):
    marks = [pytest.mark.slow] if path.stem.startswith(HEAVY) else []
    return pytest.param(path, id=f"{path.parent.name}/{path.name}", marks=marks)


@pytest.mark.parametrize("path", list(map(as_parameter, CASES)))
def test_case(path):
    case, weights, inputs, expected = load_case(path)
    check = find_check(path, case["kind"])
    outputs = check(case["config"], weights, inputs)
    for name, value in expected.items():
        torch.testing.assert_close(
            torch.as_tensor(outputs[name]).detach().to(value.dtype),
            value,
            atol=case["atol"],
            rtol=case["rtol"],
            msg=lambda message, name=name: f"{name}: {message}",
        )
