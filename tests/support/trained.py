"""Barely trained models of each recipe, made once for all the tests that only use them."""

import functools
import tempfile
from pathlib import Path

from . import jobs
from .recipes import RECIPES

BY_NAME = {recipe.name: recipe for recipe in RECIPES}
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def trained(name, *flags):
    """Return the `best/` of a recipe's smoke preset."""
    recipe = BY_NAME[name]
    output = Path(tempfile.mkdtemp(dir=_FOLDER.name), "run")
    short = "--max_steps", 2, "--log_with", "none"
    return jobs.run(recipe.module, *recipe.flags, *short, *flags, output=output) / "best"
