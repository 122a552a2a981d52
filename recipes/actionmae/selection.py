"""From the options to the clips that train and are scored, and the defaults that follow them."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.provenance import Provenance
from common.run import Run
from common.samples import require_split

from . import catalog, data, fitting, folds, readers, spans, splitting
from .checkpoint import stored_kinds
from .clip import NONE, Clip, Collection, Splits
from .config import ActionMaeConfig
from .decoding import Decoder
from .features import cached_features
from .model import ActionMae
from .scoring import Evaluator
from .sensors import stated_kinds, stated_rates
from .timeline import Inputs
from .transforms import Augmentation

log = logging.getLogger(__name__)


def read_clips(options: Any, source: str, model: Provenance) -> Collection:
    """Return the clips, and settle the options whose defaults follow them or the weights."""
    if options.protocol is None:
        remembered = model.facts.get("protocol")
        options.protocol = remembered if remembered in catalog.PROTOCOLS else "ntu60_cross_subject"
    of_model = stored_kinds(options.resume_from or options.weights)
    wanted = options.modalities or list(of_model)
    kinds = of_model | stated_kinds(options.kinds)
    found = readers.read_collection(source, options.protocol, True, wanted, kinds)
    if found.framing != "ntu":
        options.refuse_flags(["protocol"], "it is for NTU RGB+D")
    if options.none_class:
        found = _with_none_class(found, source)
    if options.fold:
        found = folds.with_fold(found, options.fold, options.folds)

    # With a test split, training may have all the other clips.
    if options.fold and "val_size" not in options.typed:
        options.val_size = 0.0
    if options.val_size is None:
        options.val_size = 0.0 if any(clip.split == "test" for clip in found.clips) else 0.2
    if options.mode == "train":
        model.val_size = options.val_size

    # In one of the paper's benchmarks, a clip without a sensor means a broken download.
    if options.require_all_sensors is None:
        options.require_all_sensors = found.is_paper_benchmark

    # A user's classes may differ in direction or in colour.
    if options.flip is None:
        options.flip = 0.5 if found.suits_paper_augmentation else 0.0
    if options.jitter is None:
        options.jitter = 1.0 if found.suits_paper_augmentation else 0.0
    return found


def inputs(run: Run, options: Any, config: ActionMaeConfig) -> Inputs:
    """Return the clips of --input. Of NTU's protocols, this one leaves none out."""
    kinds = {name: sensor.kind for name, sensor in config.sensors.items()}
    source, protocol = str(options.input), "ntu120_cross_subject"
    found = readers.read_collection(source, protocol, False, options.modalities, kinds)
    checked = dataset(run, options, config, "input", found.clips)
    return Inputs(checked.clips, checked.decoder, timeline=options.timeline)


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


def training_sets(
    run: Run, options: Any, network: ActionMae, clips: list[Clip], split: str, scored: list[Clip]
) -> tuple[data.ClipDataset, data.ClipDataset]:
    """Return what trains and what is scored. The model takes the training clips' statistics."""
    train_set = dataset(run, options, network.config, "train", clips)
    unseen = set(options.modalities) - set(data.modalities_of(train_set.clips))
    if unseen and not options.weights:
        raise UserError(f"{options.data}: no training clip has the sensor `{min(unseen)}`")

    network.config = fitting.fitted(train_set.decoder, train_set.clips, not options.resume_from)
    train_set.decoder = dataclasses.replace(train_set.decoder, config=network.config)
    val_set = dataset(run, options, network.config, split, scored)

    if network.frozen:
        folder = train_set.decoder.folder or run.folder("cache")
        everything = [*train_set.clips, *val_set.clips]
        train_set.features = val_set.features = cached_features(
            network.frozen, everything, train_set.decoder, folder, run.accelerator
        )
    return train_set, val_set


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
    decoder = Decoder(config, cache, cache is not None, stated_rates(options.rates))

    log.info(f"checking {len(clips)} {split} clips")
    process = run.accelerator.process_index, run.accelerator.num_processes
    # The released wiring's weights depend on how many tokens there are.
    require_all = options.require_all_sensors or config.wiring == "released"
    clips = decoder.checked(
        clips, options.modalities, options.skip_bad_samples, labelled, process, require_all
    )
    if not labelled:
        return data.ClipDataset(clips, decoder)

    lacking = Counter(m for clip in clips for m in options.modalities if m not in clip.streams)
    for modality, count in lacking.items():
        log.warning(f"{count} of {len(clips)} {split} clips have no {modality}")

    augmentation = None
    if split == "train" and options.mode != "eval":
        augmentation = Augmentation(
            options.temporal_augmentation,
            options.augment_per,
            options.flip,
            options.jitter,
            options.distort,
        )
    return data.ClipDataset(clips, decoder, augmentation, options.modalities)


def _with_none_class(found: Collection, source: str) -> Collection:
    between = spans.between(found.clips)
    if not between:
        raise UserError(
            f"{source}: --none_class needs a table whose `start` and `end` leave stretches "
            "between the actions of a recording"
        )
    classes = tuple(dict.fromkeys([*found.classes, NONE]))
    return dataclasses.replace(found, clips=found.clips + between, classes=classes)


def _excluded(options: Any) -> set[str]:
    if not options.missing_skeletons:
        return set()
    return readers.read_excluded(options.missing_skeletons)
