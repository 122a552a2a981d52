"""A release's recipes run on today's packages, and today's recipes open its runs and exports."""

import functools
import io
import json
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.recipes.loca import layouts
from tests.support import jobs, outputs
from tests.support.inputs import evaluating, predicting, script_name
from tests.support.launching import ROOT, complete, launch_jobs, two_processes
from tests.support.outputs import read
from tests.support.recipes import RECIPES

RELEASE = "87e7932"
# The release takes them on every CPU, and its bits are compared.
pytestmark = pytest.mark.usefixtures("cpu_routes")


RELEASED = [recipe for recipe in RECIPES if recipe.released]


def case(recipe):
    marks = [
        pytest.mark.xdist_group(f"released-{recipe.name}"),
        *([] if recipe is RECIPES[0] else [pytest.mark.slow]),
    ]
    return pytest.param(recipe, id=recipe.name, marks=marks)


every_recipe = pytest.mark.parametrize("recipe", [case(recipe) for recipe in RELEASED])


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The released tree."""
    archive = shutil.which("git") and subprocess.run(
        ["git", "archive", RELEASE], cwd=ROOT, capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip(f"this copy of the project has no history up to {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
        tree.extractall(folder, filter="data")
    return folder


def assert_identical(run, released, **settings):
    """Today's recipes may log further scores."""
    outputs.assert_identical(run, released, more_columns=True, **settings)


def run_released(release, *arguments):
    """Run Python with the release's own `common` and `recipes`."""
    complete("env", "-C", release, sys.executable, *arguments, env={"PYTHONPATH": str(release)})


@pytest.fixture(scope="session")
def results(release, tmp_path_factory):
    """Return the folder of a recipe's runs, evaluation and prediction by the release itself."""

    @functools.cache
    def of(recipe):
        root = tmp_path_factory.mktemp("released")
        # The later jobs name files of the demo, which is generated first.
        jobs.run(recipe.module, *recipe.flags, "--mode", "check", output=root / "names")
        shutil.copytree(demo := next(root.glob("names/demo_data*")), root / "whole" / demo.name)
        calls = {
            "whole": recipe.flags,
            "half": (*recipe.flags, "--max_steps", 4),
            "eval": evaluating(recipe, root / "whole"),
            "predict": predicting(recipe, root / "whole"),
        }
        if recipe is RECIPES[0]:
            for path in list(
                layouts.voc(root / "voc").glob("*/[ad].*")
            ):  # twins, which it could hold out
                shutil.copy(path, path.with_stem(f"{path.stem} copy"))
            own = (*recipe.flags, "--data", root / "voc", "--batch_size", 1, "--val_size", 3)
            calls |= {"own_whole": own, "own_half": (*own, "--max_steps", 4)}
        listed = {name: [jobs.call(recipe.module, *flags)] for name, flags in calls.items()}
        (root / "jobs.json").write_text(json.dumps(listed))
        run_released(release, "-m", "tests.support.jobs", root / "jobs.json")
        assert not [name for name in calls if "error" in read(root / name, "seen.json")]
        assert read(root / "whole", "run.json")["format_version"] == 1
        return root

    return of


def numbers(value):
    """Return all the numbers in rows, in order."""
    if isinstance(value, dict | list):
        return [
            number
            for part in (value.values() if isinstance(value, dict) else value)
            for number in numbers(part)
        ]
    return [value] if isinstance(value, int | float) else []


def assert_same_answers(module, recipe, run, released, folder):
    scored = jobs.run(module, *evaluating(recipe, run), output=folder / "eval")
    found, expected = read(scored, "results.json"), read(released / "eval", "results.json")
    assert found["samples"] == expected["samples"] == 11
    assert {name: found["metrics"][name] for name in expected["metrics"]} == pytest.approx(
        expected["metrics"]
    )

    predicted = jobs.run(module, *predicting(recipe, run), output=folder / "predict")
    rows, expected = (
        read(predicted, "predictions.jsonl"),
        read(released / "predict", "predictions.jsonl"),
    )
    documented = [
        {name: row[name] for name in old} for row, old in zip(rows, expected, strict=True)
    ]
    assert numbers(expected) and numbers(documented) == pytest.approx(numbers(expected))
    for path in (
        row[key] for row in rows for key in ("picture", "depth", "heat_map") if key in row
    ):
        assert (predicted / path).is_file()


@every_recipe
@pytest.mark.parametrize("kind", ["copied", "bare"])
def test_a_released_recipe_runs_on_todays_packages(
    recipe, kind, release, results, tmp_path, monkeypatch
):
    name, project = script_name(recipe), tmp_path / "project"
    if kind == "copied":
        run_released(release, "-m", "recipes", "copy", name, project)
    else:
        project.mkdir()
        shutil.copy(release / "recipes" / f"{name}.py", project)
    monkeypatch.syspath_prepend(project)
    with jobs.forgetting_modules(project):
        jobs.run(name, *recipe.flags, "--max_steps", 4, output=tmp_path / "run")
        run = jobs.run(name, *recipe.flags, output=tmp_path / "run")
        assert sys.modules[name].__file__ == str(project / f"{name}.py")
        assert_identical(run, results(recipe) / "whole", extra_evaluations=[4])
        assert_same_answers(name, recipe, run, results(recipe), tmp_path)

        begun = shutil.copytree(results(recipe) / "half", tmp_path / "begun")
        assert_identical(jobs.run(name, *recipe.flags, output=begun), run)


@pytest.mark.slow
def test_the_released_scripts_run_on_two_processes(release, tmp_path):
    plan = {}
    for name, recipe in {script_name(recipe): recipe for recipe in reversed(RELEASED)}.items():
        shutil.copy(release / "recipes" / f"{name}.py", tmp_path)
        run = jobs.run(recipe.module, *recipe.flags, "--mode", "check", output=tmp_path / name)
        calls = [
            (*recipe.flags, "--max_steps", 1),
            evaluating(recipe, run),
            predicting(recipe, run),
        ]
        plan[name] = [jobs.call(name, *flags) for flags in calls]
    launch_jobs(two_processes("ddp"), plan, tmp_path, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    for name in plan:
        assert "error" not in read(tmp_path / name, "seen.json") and read(
            tmp_path / name, "predictions.jsonl"
        )
        assert [
            read(path.parent, path.name)["samples"]
            for path in tmp_path.glob(f"{name}/earlier/*/results.json")
        ] == [11, 11]


@every_recipe
def test_todays_recipe_resumes_a_released_run(recipe, results, tmp_path):
    run = shutil.copytree(results(recipe) / "half", tmp_path / "run")
    jobs.run(recipe.module, *recipe.flags, output=run)
    assert_identical(run, results(recipe) / "whole", extra_evaluations=[4])


@every_recipe
def test_todays_recipe_opens_a_released_export(recipe, results, tmp_path):
    assert_same_answers(recipe.module, recipe, results(recipe) / "whole", results(recipe), tmp_path)


@every_recipe
def test_a_released_config_file_repeats_its_run(recipe, results, tmp_path):
    whole = results(recipe) / "whole"
    assert_identical(
        jobs.run(recipe.module, "--config", whole / "config.yaml", output=tmp_path), whole
    )


@pytest.mark.parametrize("recipe", [case(RECIPES[0])])
def test_a_released_run_on_own_data_keeps_its_mirroring_its_class_and_its_split(
    recipe, results, tmp_path
):
    root = results(recipe)
    run = shutil.copytree(root / "own_half", tmp_path / "run")
    jobs.run(recipe.module, *recipe.flags, "--data", root / "voc", "--batch_size", 1, output=run)
    assert_identical(run, root / "own_whole", extra_evaluations=[4])
    jobs.run(
        recipe.module,
        *recipe.flags,
        "--data",
        root / "voc",
        "--batch_size",
        1,
        "--epochs",
        3,
        output=run,
    )
    assert read(run, "results.json")["warnings"][0].startswith("the score is too good")


@pytest.mark.parametrize("recipe", [case(RECIPES[0])])
def test_a_released_result_is_moved_aside_whole(recipe, results, tmp_path):
    folder = shutil.copytree(results(recipe) / "predict", tmp_path / "predict")
    before = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.s]*.*")}
    jobs.run(recipe.module, *evaluating(recipe, results(recipe) / "whole"), output=folder)
    assert len(before) == 5
    assert before == {
        name: (folder / "earlier" / "0001_result" / name).read_bytes() for name in before
    }
