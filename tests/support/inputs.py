"""The flags that evaluate a smoke run's export on its own data, and predict with it."""

# A file of the demo's data to predict on, and the flags that this needs.
INPUTS = {
    "object_counting": ("test_0.jpg", "--boxes", "4,4,15,15"),
    "visual_grounding": ("*.jpg", "--phrase", "the red circle"),
    "depth_estimation": ("left/*.png",),
    "action_recognition": ("*_rgb.*",),
    "narration_grounding": ("*.mp4", "--phrase", "the red circle"),
    "image_classification": ("*.png",),
}


def script_name(recipe):
    return recipe.module.rpartition(".")[2]


def predicting(recipe, run):
    pattern, *flags = INPUTS[script_name(recipe)]
    if recipe.name == "point_head":  # it needs no example
        flags = []
    source = max(run.glob(f"demo_data*/**/{pattern}"))
    return "--mode", "predict", "--weights", run / "final", "--input", source, *flags


def evaluating(recipe, run):
    data = ("--data", next(run.glob("demo_data*")), "--split", "val")
    return *recipe.flags, "--mode", "eval", "--weights", run / "final", *data
