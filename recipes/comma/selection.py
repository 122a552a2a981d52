"""From the options to the videos that train and are scored, and the defaults that follow them."""

from __future__ import annotations

import logging
import math
from typing import Any

from common.errors import UserError
from common.provenance import Provenance
from common.samples import check_all, require_split

from . import checks, data, flags, splitting
from .contract import WindowFormat
from .library import Library, Split
from .methods import Model
from .methods.image_text import ImageTextConfig
from .model import NarrationConfig
from .readers import Transcribe, read_dataset
from .scoring import Evaluator
from .text import Dictionary

log = logging.getLogger(__name__)


def read_splits(options: Any, source: str, transcribe: Transcribe | None) -> dict[str, Split]:
    """Return the splits of --data, kept apart and checked, with training's validation split."""
    splits = _read(options, source, transcribe)
    if options.mode == "train":
        require_split(splits, "train", options.data)
    if "train" in splits:
        splits["train"] = _checked(options, splits["train"])
    splitting.require_apart(splits, source)

    if "train" in splits and options.eval_data is not None:
        options.refuse_flags(["val_size"], "--eval_data gives the validation split")
        others = read_dataset(options.eval_data, None, None, options.skip_bad_samples)
        others = _within_videos(options, others)
        validation = splitting.outside_validation(splits["train"], others, options.eval_data)
        splits["val"] = _checked(options, validation)
    elif "val" in splits:
        options.refuse_flags(["val_size"], "the data has a validation split")
        splits["val"] = _checked(options, splits["val"])
    elif "train" in splits and (options.mode == "train" or options.split in ("train", "val")):
        splits["train"], splits["val"] = data.hold_out_videos(splits["train"], options.val_size)

    first = next(iter(splits.values()))
    _settle_defaults(options, splits.get("train", first), splits.get("val", first))
    sizes = ", ".join(f"{len(split.videos)} {name}" for name, split in splits.items())
    log.info(f"videos: {sizes} from {source}")
    return splits


def split_to_score(
    options: Any, source: str, model: Provenance, transcribe: Transcribe | None
) -> tuple[str, Split]:
    """Return the name and the videos of what `--mode eval` scores."""
    splits = _read(options, source, transcribe)
    name, split = splitting.for_evaluation(splits, options.split, options.val_size, model, source)
    log.info(f"videos: {len(split.videos)} {name} from {source}")

    _settle_defaults(options, split, split)
    return name, split


def evaluator(options: Any, config: WindowFormat, split: Split, name: str) -> Evaluator:
    tolerant = _tolerates(options, split)
    result = Evaluator(options, config, split, name, options.eval_crop, options.any_case, tolerant)
    if not any(segment.interactions for segment in result.segments):
        options.refuse_flags(["pointing_protocol"], "it is for pointing on YouCook2-Interactions")
    return result


def training_set(options: Any, model: Model, split: Split) -> data.NarratedClips:
    count_captions = options.epoch_of == "captions" or flags.caches(options)
    library = data.library_of(split.videos, count_captions, model.config.fps, options.max_bad_share)
    return data.NarratedClips(
        library,
        data.Sampling.of(options),
        model.config,
        model.tokenizer,
        replaces=_tolerates(options, split) or options.skip_bad_samples,
        any_case=options.any_case,
        contents=splitting.contents_of(split),
    )


def as_trained(options: Any, name: str, split: Split) -> data.NarratedClips:
    """Return a split's clips as training would draw them, for `--mode check`."""
    if split.layout == "own":
        videos = checks.checked(split, skip_bad=True).videos
    else:
        videos = check_all(split.videos, data.playable, skip_bad=True)

    config: NarrationConfig | ImageTextConfig = ImageTextConfig(fps=options.fps)
    if options.model != "image_text":
        # Weights are not opened here, and their encoder may be any.
        encoder = "" if options.weights or options.encoders else options.video_encoder
        sizes = {name: getattr(options, name) for name in ("num_frames", "fps", "image_size")}
        config = NarrationConfig(video_encoder=encoder, **sizes)
    return data.NarratedClips(Library(videos), data.Sampling.of(options), config, Dictionary([]))


def fit_batch_size(options: Any, samples: int, processes: int) -> None:
    """Shrink a batch of the default size to the largest power of two that the samples fill."""
    is_default = options.batch_size == type(options).batch_size
    if not is_default or not 2 <= samples < options.batch_size:
        return
    size = options.batch_size = 2 ** int(math.log2(samples))
    log.warning(f"--batch_size is {size}, as there are only {samples} training samples")

    parts = processes * options.gradient_accumulation_steps
    if size % parts:
        raise UserError(
            f"{samples} training samples make a batch of {size}, too few for {parts} micro-batches"
        )


def _read(options: Any, source: str, transcribe: Transcribe | None) -> dict[str, Split]:
    roots = options.video_root, options.caption_root
    splits = read_dataset(source, *roots, options.skip_bad_samples, transcribe)
    flags.refuse_for_layout(options, next(iter(splits.values())).layout, source)
    return _within_videos(options, splits)


def _within_videos(options: Any, splits: dict[str, Split]) -> dict[str, Split]:
    """A benchmark's captions stay as they were published."""
    if options.keep_late_captions or next(iter(splits.values())).layout != "own":
        return splits
    return checks.within_videos(splits, options.skip_bad_samples)


def _checked(options: Any, split: Split) -> Split:
    if _tolerates(options, split):
        return split
    return checks.checked(split, options.skip_bad_samples)


def _tolerates(options: Any, split: Split) -> bool:
    """No copy of a benchmark from YouTube is whole. A user's unreadable video can be mended."""
    if options.tolerate_dead_videos is None:
        return split.layout != "own"
    return bool(options.tolerate_dead_videos)


def _settle_defaults(options: Any, train: Split, scored: Split) -> None:
    """Set the options whose default depends on the data. A run stores them for its resumes."""
    if options.model == "image_text":  # it was trained on whole images
        options.crop = options.crop or "squash"
        options.eval_crop = options.eval_crop or "squash"
        options.flip = bool(options.flip)

    # Cropping and mirroring can hide or change what a caption names. These two can bear them.
    as_in_paper = train.layout == "howto100m" or options.data == "demo"
    if options.crop is None:
        options.crop = "native" if as_in_paper else "squash"
    if options.flip is None:
        options.flip = as_in_paper
    if options.any_case is None:
        options.any_case = train.layout == "own"
    if options.eval_crop is None:
        options.eval_crop = "squash" if scored.layout == "own" else "square"
