"""Opening transformers' models from the Hub or a folder: strictly, with one line for a failure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from .errors import UserError, first_line


@contextmanager
def opening(source: str, what: str) -> Iterator[str]:
    """Yield the name to give `from_pretrained`. `what` it should be goes into the error."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # or each unused pretraining head gets a table
    transformers.logging.disable_progress_bar()
    try:
        yield str(Path(source).expanduser())
    except UserError:
        raise
    except Exception as error:  # the Hub's and the library's errors have no common base
        raise UserError(
            f"{source}: not {what} in a folder or on the Hub ({first_line(error)})"
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def uncropped(processor: Any, config: Any) -> Any:
    """Return an image processor that resizes the whole image, where `processor` crops it.

    A timm model keeps its processor's settings in its `config`, which is changed to match.
    """
    if config.model_type == "timm_wrapper":
        config.pretrained_cfg = config.pretrained_cfg | {"crop_mode": "squash", "crop_pct": 1.0}
        return type(processor)(config.pretrained_cfg, architecture=config.architecture)

    example = processor(Image.new("RGB", (64, 64)), return_tensors="pt")
    height, width = example.pixel_values.shape[-2:]
    if getattr(processor, "crop_pct", None):  # ConvNeXt's and ResNet's crop whatever they are told
        statistics = {"image_mean": processor.image_mean, "image_std": processor.image_std}
        return transformers.ViTImageProcessor(size={"height": height, "width": width}, **statistics)
    uncropping = {"do_center_crop": False, "size": {"height": height, "width": width}}
    return type(processor).from_dict(processor.to_dict() | uncropping)


def open_unfilled(kind: Any, name: str) -> Any:
    """Return the model of a folder's config with random weights, for a checkpoint to fill."""
    model = kind.from_config(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
    # Only a model that was loaded under timm's names saves under them.
    if model.config.model_type == "timm_wrapper":
        return type(model).from_pretrained(
            None, config=model.config, state_dict=model.timm_model.state_dict()
        )
    return model


def open_whole(kind: Any, name: str, new_head: bool = False, **config: Any) -> Any:
    """Return `kind.from_pretrained(name, **config)` in fp32, unless the file fills only a part.

    With `new_head`, the last layer that has parameters may start afresh, and the file may have more
    tensors.
    """
    settings = {"dtype": "float32", "trust_remote_code": False, "output_loading_info": True}
    model, report = kind.from_pretrained(name, ignore_mismatched_sizes=True, **settings, **config)
    unfilled = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    head = [key for key, _ in model.named_parameters()][-1].rpartition(".")[0] + "."
    wrong = [*unfilled, *report["unexpected_keys"]]
    if new_head:
        wrong = [key for key in unfilled if not key.startswith(head)]
    if wrong:
        raise UserError(
            f"{name} does not fit its model: "
            f"{len(wrong)} tensor(s) missing or unexpected ({min(wrong)})"
        )
    return model
