"""What all scripts have in common: help, checking data, and being copied."""

import importlib
import subprocess
import sys

import pytest
from PIL import Image

from common.errors import UserError
from recipes import __main__ as command
from tests.support import jobs
from tests.support.outputs import read, weights
from tests.support.recipes import RECIPES

every_recipe = pytest.mark.parametrize("name", command.SCRIPTS)


def python(*arguments, cwd):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@every_recipe
def test_help_is_grouped_and_names_the_presets(name, capsys):
    with pytest.raises(SystemExit):
        jobs.run(f"recipes.{name}", "--help")
    text = capsys.readouterr().out
    assert (
        text.index("\nWhat to run:")
        < text.index("  --mode")
        < text.index("\nTraining:")
        < text.index("  --batch_size")
    )
    assert (
        f"presets: {', '.join(command.presets_of(command.SCRIPTS[name]))}" in text
        and "smoke" in text
    )


@every_recipe
def test_check_passes_good_data_without_training(name, tmp_path):
    jobs.run(f"recipes.{name}", "--config", "smoke", "--mode", "check", output=tmp_path)
    log = (tmp_path / "log.txt").read_text()
    assert (
        "train: " in log
        and "val: 11 usable sample(s), 0 problem(s)" in log
        and "no problems" in log
    )
    assert not (tmp_path / "checkpoints").exists()
    with Image.open(tmp_path / "contact_sheet.png") as sheet:
        assert len(sheet.getcolors(1 << 24)) > 100


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_training_can_end_with_the_test_split(recipe, tmp_path):
    main = importlib.import_module(recipe.module).main
    flags = [*recipe.flags, "--max_steps", 1, "--test", "--output_dir", tmp_path]
    if recipe.module.endswith(("narration_grounding", "classification")):
        with pytest.raises(UserError, match="demo has no test split"):
            main(flags)
    else:
        scores = main(flags)["tests"]["test"]
        assert (scores["split"], scores["samples"], scores["weights_step"]) == ("test", 11, 1)


def test_the_list_has_recipes_presets_and_hardware(tmp_path):
    text = python("-m", "recipes", "list", cwd=tmp_path)
    assert all(
        word in text
        for word in [*command.SCRIPTS, "fsc147_zero_shot", "deepspeed_zero3.yaml", "slurm.sh"]
    )


def test_an_edit_to_a_copy_takes_effect_and_its_export_loads(tmp_path):
    python("-m", "recipes", "copy", "object_counting", "mine", cwd=tmp_path)
    project = tmp_path / "mine"
    model = project / "loca" / "model.py"
    model.write_text(model.read_text().replace("8 * width", "3 * width"))
    output = python(
        "object_counting.py",
        "--config",
        "smoke",
        "--max_steps",
        1,
        "--output_dir",
        "run",
        cwd=project,
    )
    assert weights(project / "run")["encoder.0.feed_forward.0.bias"].shape == (96,)
    assert (
        "26 train" in output + (project / "run" / "log.txt").read_text()
    )  # said by the copied folder
    python("-c", "from loca.model import Loca; Loca.from_pretrained('run/final')", cwd=project)
    assert (project / "accelerate_configs" / "fsdp.yaml").is_file()
    with pytest.raises(SystemExit, match="exists already; nothing was copied"):
        command.copy("object_counting", project)
    assert "3 * width" in model.read_text()


@pytest.mark.slow
@every_recipe
def test_a_copy_runs_without_the_original_folder(name, tmp_path):
    command.copy(name, tmp_path)
    start = "import runpy, sys; sys.modules['recipes'] = None; "
    start += f"runpy.run_path('{name}.py', run_name='__main__')"
    python("-c", start, "--config", "smoke", "--max_steps", 1, "--output_dir", "run", cwd=tmp_path)
    assert read(tmp_path / "run", "results.json")["samples"] == 11


@pytest.mark.slow
def test_a_bare_copy_of_a_script_runs(tmp_path):
    (tmp_path / "mine.py").write_bytes(command.SCRIPTS["object_counting"].read_bytes())
    python("mine.py", "--config", "smoke", "--max_steps", 1, cwd=tmp_path)
    assert read(tmp_path / "runs" / "mine" / "smoke", "results.json")["samples"] == 11
