"""The recipes that tests/hardware covers. A recipe joins with one line here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    module: str
    noise: tuple[str, ...]  # flags that turn dropout on
    flags: tuple[str, ...] = ("--config", "smoke")
    label: str = ""  # tells apart several entries of one script
    refuses: tuple[str, ...] = ()  # prefixes of the hardware configs that it must refuse
    released: bool = True  # whether the release that tests/test_released.py runs has it

    @property
    def name(self):
        return self.label or self.module.rpartition(".")[2]

    @property
    def sgd_flags(self):
        # A barely trained heat map peaks on its flat border, where rounding picks the pixel.
        scores = ("--scores", "retrieval") if self.name == "comma" else ()
        return "--max_grad_norm", 0, "--seed", _SGD_SEEDS.get(self.name, 0), *scores


# Under seed 0 these have a value on a threshold: other rounding flips it, and the gradient jumps.
_SGD_SEEDS = {
    "sdfa_net": 1,  # a pixel of the hard mask
    "comma": 3,  # a ReLU's input, 5e-9 from zero at step 5
}
_DEPTH = "recipes.depth_estimation"
_COUNTING = "recipes.object_counting"
_GROUNDING = "recipes.visual_grounding"
_NARRATION = "recipes.narration_grounding"
_DROPOUT = ("--dropout", "0.1")
_DROP_PATH = ("--drop_path", "0.3")
_LIVE_NORM = ("--freeze_norm", "false")  # the noise of models that have no dropout


def _preset(name):
    return "--config", f"smoke_{name}"


RECIPES = [
    Recipe(_COUNTING, _DROPOUT),
    Recipe(_NARRATION, _LIVE_NORM, label="comma"),
    Recipe(_NARRATION, _LIVE_NORM, _preset("mil_nce"), "mil_nce"),
    Recipe("recipes.image_classification", _DROP_PATH),
    Recipe(_GROUNDING, _DROPOUT),
    Recipe(_DEPTH, ("--tie_noise", "0.01"), label="monodepth2"),
    Recipe(_DEPTH, _DROP_PATH, _preset("sdfa_net"), "sdfa_net"),
    Recipe(_DEPTH, _DROP_PATH, _preset("tio_depth"), "tio_depth", refuses=("deepspeed",)),
    Recipe("recipes.action_recognition", (*_DROPOUT, "--drop_path", "0.1")),
    Recipe(_COUNTING, _DROPOUT, _preset("points"), "point_head", released=False),
    Recipe(_GROUNDING, ("--flip", "0.5"), _preset("detector"), "detector", released=False),
    Recipe(_NARRATION, (), _preset("image_text"), "image_text", released=False),
    Recipe(_DEPTH, (), _preset("pretrained"), "pretrained_depth", released=False),
    Recipe("recipes.action_recognition", _DROPOUT, _preset("sensors"), "sensors", released=False),
]

# Depth's further methods have a test of their own, in tests/recipes/test_depth_methods.py.
# Each preset runs alone. `smoke_fal_net_stage2` is not here, as it needs --weights.
DEPTH_METHOD_PRESETS = [
    "smoke_hr_depth",
    "smoke_diffnet",
    "smoke_packnet",
    "smoke_r_msfm",
    "smoke_fsre_depth",
    "smoke_depth_hints",
    "smoke_epc_depth",
    "smoke_fal_net",
    "smoke_ocfd_net",
]
