"""Recipes in a real Jupyter kernel, which must outlive every cell."""

import os
import re

import pytest

from tests.support.launching import ROOT, free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def execute(tmp_path, monkeypatch):
    import nbclient

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def outputs_of(notebook, **settings):
        resources = {"metadata": {"path": tmp_path}}
        nbclient.NotebookClient(notebook, timeout=900, resources=resources, **settings).execute()
        return [cell.get("outputs", []) for cell in notebook.cells]

    return outputs_of


def notebook_of(*cells):
    from nbformat import v4

    return v4.new_notebook(cells=list(map(v4.new_code_cell, cells)))


def test_errors_reach_the_cell_and_results_come_back(execute):
    notebook = notebook_of(
        "from recipes.object_counting import main\nmain(['--config', 'nonsense'])",
        "main()",
        f"%run {ROOT}/recipes/object_counting.py --mode eval",
        "main(['--config', 'smoke', '--max_steps', 1])['samples']",
    )
    *failures, success = execute(notebook, allow_errors=True)
    assert [outputs[-1]["ename"] for outputs in failures] == ["UserError"] * 3
    assert success[-1]["data"]["text/plain"] == "11"


def test_notebook_launcher_returns_from_two_processes(execute, tmp_path):
    imports = "from accelerate import notebook_launcher\nfrom recipes.object_counting import main"
    flags = ["--config", "smoke", "--output_dir", "two"]
    launch = f"notebook_launcher(main, ({flags},), num_processes=2, use_port='{free_port()}')"
    *_, after = execute(notebook_of(imports, launch, "1 + 1"))
    assert after[-1]["data"]["text/plain"] == "2"
    assert "backend: DDP | processes: 2" in (tmp_path / "two" / "log.txt").read_text()
    assert (tmp_path / "two" / "final").is_dir()


def test_the_quickstart_goes_from_an_image_to_an_exported_model(execute):
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)

    outputs = [output for cell in execute(notebook) for output in cell]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    printed = "".join(output.get("text", "") for output in outputs)
    counts = {
        name: (int(found), int(true))
        for name, found, true in re.findall(r"^(\w+): (\d+) of (\d+)$", printed, re.MULTILINE)
    }
    assert counts["matching"][0] > 3
    assert counts["trained"][0] == pytest.approx(counts["trained"][1], rel=0.05)
    assert counts["ONNX"] == counts["trained"]
