"""Every recipe and method takes its GPU branches, in bf16, on a device that has CUDA's rules."""

import json
import sys

import pytest
import torch

from tests.support.launching import complete
from tests.support.outputs import read
from tests.support.recipes import DEPTH_METHOD_PRESETS, RECIPES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("pretend_cuda"),
    pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="make test-gpu has a real one"),
]
CASES = {recipe.name: (recipe.module, recipe.flags) for recipe in RECIPES}
CASES |= {name: ("recipes.depth_estimation", ("--config", name)) for name in DEPTH_METHOD_PRESETS}


@pytest.fixture(scope="module")
def root(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("pretend")
    chosen = [
        item.callspec.params["name"]
        for item in request.session.items
        if item.module is request.module
    ]
    (root / "jobs.json").write_text(json.dumps({name: CASES[name] for name in chosen}))
    complete(sys.executable, "-m", "tests.support.pretending", root, seconds=3600, gpu=True)
    return root


@pytest.mark.parametrize("name", CASES)
def test_it_runs_without_float64_and_waits_once_in_an_update(name, root):
    seen = read(root / name, "device.json")
    assert "error" not in seen, seen["error"]
    for folder in (".", "eval", "predict"):
        assert "pretend GPU | precision: bf16" in (root / name / folder / "log.txt").read_text()
    assert "resuming from" in (root / name / "log.txt").read_text()
    assert seen["float64"] == []
    assert len(seen["waits"]) == seen["updates"], seen["waits"]
