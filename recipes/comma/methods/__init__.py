"""Models besides the papers' two, and which model the options ask for."""

from __future__ import annotations

from typing import Any

from common.errors import UserError

from ..flags import OF_THE_PAPERS
from ..model import NarrationModel
from . import image_text

Model = NarrationModel | image_text.ImageTextModel

# A preset that sets a clip's frames or a sentence's words is written for the papers' encoders too.
_NAME_A_MODEL = "model", "num_frames", "image_size", "max_words", *OF_THE_PAPERS


def choose(options: Any) -> None:
    """Set `options.model` to `image_text` if that is meant, with the defaults that follow."""
    if not _means_image_text(options):
        options.refuse_flags(["image_text_model"], "it is for --model image_text")
        return

    options.model = "image_text"
    options.refuse_flags([*OF_THE_PAPERS, "any_case"], "it is not for an image-text model")
    if options.resume_from is None:
        # Each frame is a pass of a large encoder.
        for name, default in {"fps": 1.0, "eval_windows": 3}.items():
            if name not in options.given:
                setattr(options, name, default)


def _means_image_text(options: Any) -> bool:
    weights = options.resume_from or options.weights
    if weights is not None and options.mode != "check":
        if image_text.is_named_by(weights):
            options.adopt({"model": "image_text"}, weights)
        elif options.model == "image_text":
            raise UserError(f"{weights} is not an image-text model, which the options ask for")
        return bool(options.model == "image_text")

    if options.model == "image_text":
        return True
    if options.image_text_model is not None and "model" not in options.given:
        return True
    if options.mode not in ("eval", "predict", "export"):
        return False

    # The default model never stands in for one that the user has named.
    named = [name for name in _NAME_A_MODEL if name in options.given]
    if named:
        raise UserError(
            f"--mode {options.mode} needs --weights: `{named[0]}: {getattr(options, named[0])}` "
            "describes a model that must be trained. Without it, a pretrained one is used"
        )
    return True
