"""The project installed, not editable, in a new environment outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.launching import ROOT
from tests.support.outputs import read


def call(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_recipe_runs_with_its_presets(source, tmp_path):
    checkout, home = tmp_path / "checkout", tmp_path / "home"
    for name in ("common", "recipes", "accelerate_configs"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    venv.create(home / "env", with_pip=False)
    python = home / "env" / "bin" / "python"
    # It borrows the gigabytes of dependencies. A plain path does not bring this environment's
    # editable install along.
    (packages,) = home.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    if source == "wheel":
        call(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "--wheel-dir",
            tmp_path,
            checkout,
            cwd=home,
        )
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (
            "init",
            "add .",
            "-c user.name=test -c user.email=test@example.org commit -m test",
        ):
            call("git", *command.split(), cwd=checkout)
        requirement = f"git+file://{checkout}"
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, cwd=home)
    shutil.rmtree(checkout)

    assert Path(
        call(python, "-c", "import recipes; print(recipes.__file__)", cwd=home).strip()
    ).is_relative_to(home)
    call(python, "-m", "recipes", "copy", "depth_estimation", "mine", cwd=home)
    assert (home / "mine" / "accelerate_configs" / "ddp.yaml").is_file() and any(
        home.glob("mine/smde/presets/*.yaml")
    )
    # The demo preset, cut short: another test trains it to the end.
    short = "--max_steps", 3, "--demo_train", 24
    call(
        python,
        "-m",
        "accelerate.commands.launch",
        "-m",
        "recipes.object_counting",
        *short,
        cwd=home,
    )
    run = home / "runs" / "object_counting" / "demo"
    assert read(run, "results.json")["samples"] == 100
    assert (home / "mine" / "smde" / "original_flags.yaml").is_file()
    assert bool(read(run, "best/environment.json")["commit"]) == (source == "git")
