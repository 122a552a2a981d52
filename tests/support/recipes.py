"""The recipes that tests/hardware covers. A recipe joins with one line here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    module: str
    noise: tuple[str, ...]  # flags that turn dropout on
    flags: tuple[str, ...] = ("--config", "smoke")
    label: str = ""  # tells apart several entries of one script
    refuses: tuple[
        str, ...
    ] = ()  # prefixes of the hardware configs that it must refuse at the start
    released: bool = True  # whether the released script can run it too

    @property
    def name(self):
        return self.label or self.module.rpartition(".")[2]

    @property
    def sgd_flags(self):
        # A barely trained heat map peaks on the flat strip at its border, where rounding picks the pixel.
        scores = ("--scores", "retrieval") if self.name == "comma" else ()
        return "--max_grad_norm", 0, "--seed", _SGD_SEEDS.get(self.name, 0), *scores


# Under seed 0 these have a value on a threshold, where any other rounding flips it and the gradient jumps.
_SGD_SEEDS = {
    "sdfa_net": 1,  # a pixel of the hard mask
    "comma": 3,  # a ReLU's input, 5e-9 from zero at step 5
}
_DEPTH = "recipes.depth_estimation"
RECIPES = [
    Recipe("recipes.object_counting", noise=("--dropout", "0.1")),
    # These models have no dropout; batch statistics are their noise.
    Recipe("recipes.narration_grounding", noise=("--freeze_norm", "false"), label="comma"),
    Recipe(
        "recipes.narration_grounding",
        ("--freeze_norm", "false"),
        ("--config", "smoke_mil_nce"),
        label="mil_nce",
    ),
    Recipe("recipes.image_classification", noise=("--drop_path", "0.3")),
    Recipe("recipes.visual_grounding", noise=("--dropout", "0.1")),
    Recipe(_DEPTH, noise=("--tie_noise", "0.01"), label="monodepth2"),
    Recipe(_DEPTH, ("--drop_path", "0.3"), ("--config", "smoke_sdfa_net"), "sdfa_net"),
    Recipe(
        _DEPTH,
        ("--drop_path", "0.3"),
        ("--config", "smoke_tio_depth"),
        "tio_depth",
        refuses=("deepspeed",),
    ),
    Recipe("recipes.action_recognition", noise=("--dropout", "0.1", "--drop_path", "0.1")),
    Recipe(
        "recipes.visual_grounding",
        ("--flip", "0.5"),
        ("--config", "smoke_detector"),
        label="detector",
        released=False,
    ),
]
