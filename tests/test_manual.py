"""The README and the docs, followed as a user would. The slow test downloads the default models."""

import glob
import importlib
import re
import sys

import pytest

from common.config import parse_options
from tests.support.launching import complete
from tests.support.manual import PAGES, examples, furnish, recipe_call

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
# A benchmark, the authors' weights, a cluster, or a paper's batch, which needs a GPU
BEYOND_REACH = re.compile(
    r"FSC147|KITTI|NTU|DATA\b|HowTo100M|YouCook2|UTD-MHAD|fold_|\.pth|sbatch"
    r"| 512 |grounding\.py --data phrases\.csv $"
)
# tests/test_onnx.py and tests/test_notebooks.py run these in interpreters of their own.
ELSEWHERE = re.compile(r"import onnxruntime|import notebook_launcher|def main")


@each_page
def test_every_example_parses(page):
    for language, example in examples(page):
        if language == "python":
            compile(example, page.name, "exec")
        elif call := recipe_call(example):
            recipe = importlib.import_module(f"recipes.{call[0]}")
            parse_options(recipe.Options, recipe.PRESETS, call[1])


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]
            assert anchor in anchors, f"{path}#{anchor}"


class Reader:
    """Follows a page in one folder. Training is cut to two steps, unless it is a smoke run."""

    def __init__(self):
        self.last_run = {}  # what RUN stands for

    def command(self, words):
        if call := recipe_call(words):
            self.recipe(*call)
        elif words[:3] == ["python", "-m", "recipes"]:
            arguments = [path for word in words[3:] for path in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
            complete(sys.executable, "-m", "recipes", *arguments, cwd=".")

    def recipe(self, script, flags):
        flags = [word.replace("RUN", str(self.last_run.get(script))) for word in flags]
        self.train_demos(" ".join(flags))
        trains = "--mode" not in flags
        if trains and "smoke" not in flags:
            flags += ["--max_steps", "2"]
        folder = importlib.import_module(f"recipes.{script}").main(flags)["output_dir"]
        if trains:
            self.last_run[script] = folder

    def python(self, code):
        if code.startswith(("import ", "from ")):  # others are lines of a script
            self.train_demos(code)
            exec(code, {})

    def train_demos(self, text):
        for script in re.findall(r"runs/(\w+)/demo/", text):
            self.recipe(script, [])


@pytest.mark.slow
@each_page
def test_every_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    furnish(tmp_path)
    reader = Reader()
    for language, example in examples(page):
        if language == "python" and not ELSEWHERE.search(example):
            reader.python(example)
        elif language == "bash" and not BEYOND_REACH.search(f"{' '.join(example)} "):
            reader.command(example)
