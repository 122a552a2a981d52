"""The recipes that tests/hardware covers. A recipe joins with one line here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    module: str
    noise: tuple[str, ...]  # flags that turn dropout on
    flags: tuple[str, ...] = ("--config", "smoke")
    label: str = ""  # tells apart several entries of one script
    refuses: tuple[str, ...] = ()  # prefixes of the hardware configs that it must refuse at the start

    @property
    def name(self):
        return self.label or self.module.rpartition(".")[2]


RECIPES = [
    Recipe("recipes.object_counting", noise=("--dropout", "0.1")),
    Recipe("recipes.action_recognition", noise=("--dropout", "0.1", "--drop_path", "0.1")),
]
