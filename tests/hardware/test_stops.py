"""No run is lost: real launches are signalled or killed, and then end on the same bits."""

import functools
import os
import random
import signal
import time

import pytest
from safetensors.torch import load_file

from tests.support.launching import Launch, complete, launcher, script_of, two_processes
from tests.support.outputs import assert_identical, read, rows
from tests.support.recipes import RECIPES

STEPS = 16


def command(recipe, config, folder, *flags, steps=STEPS):
    start = launcher(config) if config in (None, "cpu") else two_processes(config)
    noisy = (*recipe.noise, "--num_workers", 2, "--eval_every", 6, "--max_steps", steps)
    return *start, script_of(recipe.module), *recipe.flags, *noisy, *flags, "--output_dir", folder


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    @functools.cache
    def of(recipe, config, *flags, steps=STEPS):
        folder = tmp_path_factory.mktemp("unbroken")
        complete(*command(recipe, config, folder, *flags, steps=steps))
        return folder

    return of


def case(recipe, config, *values, quick=False):
    marks = [
        pytest.mark.xdist_group(f"stops-{recipe.name}-{config}"),
        *([] if quick else [pytest.mark.slow]),
    ]
    return pytest.param(
        recipe, config, *values, id="-".join(map(str, (recipe.name, config, *values))), marks=marks
    )


FIRST = RECIPES[0]
SIGNALS = [
    case(FIRST, None, "SIGINT", "everyone", quick=True),
    case(FIRST, "ddp", "SIGTERM", "everyone"),
    case(FIRST, "cpu", "SIGTERM", "launcher"),
    case(FIRST, "cpu", "SIGINT", "group"),
    case(FIRST, "ddp", "SIGINT", "group"),
    case(FIRST, "ddp", "SIGUSR1", "group"),
    case(FIRST, "ddp", "SIGKILL", "launcher"),
    *(case(recipe, None, "SIGUSR1", "everyone") for recipe in RECIPES),
]


@pytest.mark.parametrize(("recipe", "config", "name", "target"), SIGNALS)
def test_a_signal_saves_at_the_next_step(recipe, config, name, target, unbroken, tmp_path):
    # The first launch is given no end, so that it cannot finish before the signal comes.
    with Launch(*command(recipe, config, tmp_path, "--save_every", 0, steps=10_000)) as launch:
        launch.wait_for_step(tmp_path, 2)
        if target == "everyone":  # as SLURM does, loader workers included
            launch.signal(launch.family(), getattr(signal, name))
        else:
            (os.killpg if target == "group" else os.kill)(launch.process.pid, getattr(signal, name))
        assert launch.finish(120) != 0
        step = rows(tmp_path, "train")[-1]["step"]
        assert f"stopped at step {step} and saved" in launch.output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step_{step}"]
    steps = max(STEPS, step + 2)
    assert f"step_{step}" in complete(*command(recipe, config, tmp_path, steps=steps))
    assert_identical(tmp_path, unbroken(recipe, config, steps=steps))


@pytest.mark.parametrize(
    ("recipe", "config", "kills"),
    [
        case(FIRST, None, 20),
        case(FIRST, "ddp", 2),
        *(case(recipe, None, 2) for recipe in RECIPES[1:]),
    ],
)
def test_seeded_kills(recipe, config, kills, unbroken, tmp_path):
    flags, steps = ("--save_every", 1, "--eval_every", 2, "--keep_checkpoints", 2), 4 * kills
    rng, folder = random.Random(0), tmp_path / "run"
    for kill in range(kills):
        with Launch(*command(recipe, config, folder, *flags, steps=10_000)) as launch:
            launch.wait_until(lambda: "training on" in launch.output)
            everyone = launch.family()
            if kill % 2:  # aim at a save or an export
                launch.wait_until(
                    lambda: any(folder.glob(".*.partial")) or any(folder.glob("checkpoints/.*")),
                    pause=0,
                )
            time.sleep(rng.uniform(0, 0.02 if kill % 2 else 1.0))
            launch.signal([*everyone, *launch.family()], signal.SIGKILL)
            launch.finish(60)
        if (folder / "best").exists():
            assert load_file(folder / "best" / "model.safetensors") and read(
                folder / "best", "config.json"
            )
    steps = max(steps, 2 + max((row["step"] for row in rows(folder)), default=0))
    assert "damaged" not in complete(*command(recipe, config, folder, *flags, steps=steps))
    assert_identical(folder, unbroken(recipe, config, *flags, steps=steps))
    assert not list(folder.rglob("*.partial"))
