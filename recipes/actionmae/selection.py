"""From the options to the clips that train and are scored, and the defaults that follow them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.provenance import Provenance
from common.run import Run
from common.samples import require_split

from . import catalog, data, readers, splitting
from .clip import Clip, Collection, Splits
from .config import ActionMaeConfig
from .decoding import Decoder
from .scoring import Evaluator
from .transforms import Augmentation

log = logging.getLogger(__name__)


def read_clips(options: Any, source: str, model: Provenance) -> Collection:
    """Return the clips, and settle the options whose defaults follow them or the weights."""
    if options.protocol is None:
        remembered = model.facts.get("protocol")
        options.protocol = remembered if remembered in catalog.PROTOCOLS else "ntu60_cross_subject"
    found = readers.read_collection(source, options.protocol, True, options.modalities)
    if found.framing != "ntu":
        options.refuse_flags(["protocol"], "it is for NTU RGB+D")

    # A user's classes may differ in direction or in colour.
    if options.flip is None:
        options.flip = 0.5 if found.suits_paper_augmentation else 0.0
    if options.jitter is None:
        options.jitter = 1.0 if found.suits_paper_augmentation else 0.0
    return found


def input_clips(options: Any) -> list[Clip]:
    """Return the clips of --input. Of NTU's protocols, this one leaves none out."""
    source = str(options.input)
    return readers.read_collection(source, "ntu120_cross_subject", False, options.modalities).clips


def split_up(options: Any, found: Collection) -> Splits:
    if any(clip.split == "val" for clip in found.clips):
        options.refuse_flags(["val_size"], "the data has a validation split")
    return data.split_up(found, options.modalities, options.val_size, _excluded(options))


def training_splits(options: Any, found: Collection) -> tuple[Splits, str]:
    """Return the splits, and the name of the one that scores the training."""
    splits = split_up(options, found)
    scored = "val"
    if "val" not in splits and not options.val_size:
        # The test clips must pick no model, so they are scored only when training has ended.
        if options.eval_every or options.eval_first or options.patience is not None:
            raise UserError(
                "--eval_every, --eval_first and --patience need validation clips: raise --val_size"
            )
        options.eval_every = 0
        scored = "test"

    for name in ("train", scored):
        require_split(splits, name, options.data, "; see --val_size")
    return splits, scored


def held_out(model: Provenance, found: Collection, splits: Splits, name: str) -> list[Clip]:
    """Return the clips of a split without those that the model's first weights were trained on."""
    splitting.assume_protocol_was_trained_on(model, found, splits)
    return splitting.ClipSplitter(found).unseen(splits[name], name, model, splits["train"])


def evaluator(
    run: Run, options: Any, config: ActionMaeConfig, found: Collection, source: str
) -> Evaluator:
    """Return what `--mode eval` scores."""
    splits = splitting.marked_splits(found, options.modalities, _excluded(options))
    splitting.assume_protocol_was_trained_on(run.provenance, found, splits)
    chosen = splitting.ClipSplitter(found).for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    if not chosen.items:
        raise UserError(
            f"{source}: --val_size 0 holds no clip out. Give other data; --split train scores these"
        )

    scored = dataset(run, options, config, chosen.split, chosen.items)
    return Evaluator(scored, chosen.training, chosen.split, found.protocol)


def dataset(
    run: Run, options: Any, config: ActionMaeConfig, split: str, clips: Sequence[Clip]
) -> data.ClipDataset:
    """Decode and check the clips. Those that train are augmented."""
    labelled = options.mode != "predict"
    if options.debug and labelled:
        stride = max(1, len(clips) // options.batch_size)
        clips = clips[::stride][: options.batch_size]

    cache = None
    if options.cache_dir:
        cache = Path(options.cache_dir).expanduser()
    elif options.cache_frames and labelled:
        cache = run.folder("cache")
    decoder = Decoder(config, cache, keep_frames=cache is not None)

    log.info(f"checking {len(clips)} {split} clips")
    process = run.accelerator.process_index, run.accelerator.num_processes
    clips = decoder.checked(clips, options.modalities, options.skip_bad_samples, labelled, process)
    if split != "train" or options.mode == "eval":
        return data.ClipDataset(clips, decoder)

    augmentation = Augmentation(
        options.temporal_augmentation, options.augment_per, options.flip, options.jitter
    )
    return data.ClipDataset(clips, decoder, augmentation)


def _excluded(options: Any) -> set[str]:
    if not options.missing_skeletons:
        return set()
    return readers.read_excluded(options.missing_skeletons)
