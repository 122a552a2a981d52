"""Errors for typed flags that would have no effect.

Keys of config files are not refused, and neither are training options outside training.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from common.tables import is_table
from common.weights import is_foreign_file

from .checkpoint import OWN_VIDEO_ENCODERS
from .cuts import is_one_video
from .library import Layout

_RETRIEVAL = "eval_crop", "eval_windows", "eval_clips"
_TIMM = "video_stage", "frames_per_cell"
_ENCODERS = "video_encoder", "text_encoder", "word2vec", "kaiming_init", *_TIMM
# What describes one of the papers' models, and means nothing to an image-text model
OF_THE_PAPERS = "encoders", "dictionary", "width", "zero_init_attention", *_ENCODERS


def caches(options: Any) -> bool:
    """Return whether training reads cached features."""
    return options.feature_cache is not None or options.model == "image_text"


def refuse_for_mode(options: Any) -> None:
    """Refuse what the options alone rule out."""
    refuse = options.refuse_flags
    if not options.transcribe:
        refuse(["whisper", "language"], "it is for --transcribe")

    if options.mode == "predict":
        refuse(["transcribe"], "it is for --data; --mode check writes transcripts and stops")
        refuse(["split", "scores", "pointing_protocol", *_RETRIEVAL], "prediction scores nothing")
        refuse(["video_root", "caption_root"], "it is for --data, and prediction reads --input")
        refuse(["keep_late_captions"], "prediction reads no captions")
        refuse(["tolerate_dead_videos", "max_bad_share"], "in prediction, use --skip_bad_samples")
        if options.any_case is False:
            refuse(["any_case"], "prediction always looks up unlisted words in lower case")
        if is_one_video(str(options.input)):
            reason = "it is for searching a folder or table, and --input is one video"
            refuse(["top", "index", "feature_cache"], reason)
        if options.index is not None:
            refuse(["feature_cache"], "--index holds the embeddings")
        return

    refuse(["phrase", "top", "index", "min_score", "per_video"], "it is for --mode predict")
    if options.mode == "train":
        refuse(["split"], "it is for --mode eval")
    if options.mode == "eval":
        refuse(["eval_data"], "--mode eval scores --data")
    if options.data != "demo":
        refuse(["demo_train", "demo_held_out"], "it is for --data demo")
    if options.scores == "pointing":
        refuse(_RETRIEVAL, "it is for retrieval, which --scores pointing leaves out")


def refuse_for_layout(options: Any, layout: Layout, source: str) -> None:
    if layout != "howto100m":
        options.refuse_flags(["caption_root"], "it is for HowTo100M")
    if layout == "own" and not is_table(source):
        options.refuse_flags(["video_root"], "a folder's videos are read beside their captions")
    else:
        options.refuse_flags(["transcribe"], "it is for a folder of your own videos")


def refuse_for_training(options: Any) -> None:
    """Refuse what the model and the augmentation rule out, once weights and data have set them."""
    refuse = options.refuse_flags
    if options.model != "comma":
        refuse(["attention_lr", "zero_init_attention"], "only CoMMA's head has attention")
    if options.freeze_video and not options.freeze_norm:
        refuse(["freeze_norm"], "--freeze_video freezes the batch-norm statistics too")

    if caches(options):
        asked_for = [name for name in ("flip", "random_crop") if getattr(options, name)]
        refuse(asked_for, "the feature cache holds centred, unmirrored clips")
    if options.crop == "squash" and options.random_crop:
        refuse(["random_crop"], "--crop squash takes the whole frame")

    if options.weights is not None:
        refuse(["zero_init_attention"], "the head comes from --weights")
    source = options.weights or options.encoders
    if source is not None:
        refuse(_ENCODERS, f"the encoders come from {source}")
        # A resume no longer needs the source, which may be gone.
        if options.resume_from is None and not is_foreign_file(Path(source).expanduser()):
            refuse(["dictionary"], "an export has its own words")
        return

    if options.video_encoder in OWN_VIDEO_ENCODERS:
        refuse(_TIMM, "it is for an image network from the Hub")
    else:
        refuse(["kaiming_init"], "the video encoder is pretrained")
    if options.text_encoder != "word2vec":
        refuse(["word2vec", "dictionary"], "it is for --text_encoder word2vec")
