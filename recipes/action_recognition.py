"""Recognise actions with ActionMAE, from whichever sensors are present.

docs/action_recognition.md is the manual. With no options, this trains the demo.

accelerate launch recipes/action_recognition.py
accelerate launch recipes/action_recognition.py --config quick --data my_clips/
accelerate launch recipes/action_recognition.py --config ntu60 --data NTU/    # the authors' run
python recipes/action_recognition.py --mode predict --weights RUN/best --input clip.mp4
python recipes/action_recognition.py --mode predict --weights RUN/best --input long.mp4 --timeline
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.nn.recompute import scratch_statistics
from common.onnx_export import export_onnx
from common.options import RunOptions, option
from common.results import Evaluation
from common.run import Run
from common.step import Step
from recipes.actionmae import (
    catalog,
    config,
    data,
    demo,
    export,
    flags,
    scoring,
    selection,
    timeline,
)
from recipes.actionmae.checkpoint import build_model, start_encoders, started_earlier
from recipes.actionmae.clip import Collection
from recipes.actionmae.contract import ActionMaeRecogniser, Recogniser
from recipes.actionmae.loss import Modulation, action_loss
from recipes.actionmae.model import ActionMae, Modulate
from recipes.actionmae.pictures import draw_sample, filmstrip, timeline_chart
from recipes.actionmae.schedule import Schedule
from recipes.actionmae.splitting import ClipSplitter
from recipes.actionmae.transforms import model_inputs

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.actionmae") / "presets"))
switch = partial(option, None, nargs="?", const=True)  # a flag whose default follows the data


@dataclass
class Options(RunOptions):
    # Data
    modalities: list[str] = option(
        [], "rgb, depth, ir, skeleton, inertial or your own (default: the weights', or the data's)"
    )
    kinds: list[str] = option(
        [], "as in thermal=video, depth, keypoints or series (default: from the files)"
    )
    rates: list[str] = option([], "frames a second of files without times, as in skeleton=30")
    require_all_sensors: bool | None = switch(
        "refuse a clip that lacks one (default: on the paper's benchmarks)"
    )
    none_class: bool = option(False, "the stretches between a table's rows are the class `none`")
    timeline: bool | None = switch(
        "predict a row for each action (default: in recordings far longer than a clip)"
    )
    fold: int | None = option(None, "test on this fold of all the clips, counted from 1")
    folds: int | None = option(None, "how many there are (default: one for each subject)")
    protocol: catalog.Protocol | None = option(
        None, "NTU's split (default: the weights', or ntu60_cross_subject)"
    )
    missing_skeletons: str | None = option(None, "NTU's list of clips to leave out with skeletons")
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float | None = option(
        0.1, "training subjects or clips held out: a fraction or a count; 0 tests once, at the end"
    )
    cache_frames: bool = option(False, "decode and crop each clip once, and keep it on disk")
    cache_dir: str | None = option(
        None, "where (default: cache/ in the output folder); implies --cache_frames"
    )
    debug: bool = option(False, "train on one batch and evaluate one")
    demo_train: int = option(240, "training clips that `--data demo` generates")
    demo_held_out: int = option(60, "its validation clips, and its test clips")
    demo_sensors: bool = option(False, "give it wearables and 2D keypoints, which some clips lack")
    num_frames: int = option(16, "frames taken from each clip")
    image_size: int = option(224, "the side of the model's input")
    framing: config.Framing | None = option(
        None, "how frames are cropped (default: the weights', or the data's)"
    )
    crop_size: int = option(224, "the ntu and nw_ucla crops are 0.8 to 1.2 times this many pixels")
    depth_range: config.DepthRange | None = option(
        None, "what depth is scaled over (default: clip, on your own data)"
    )
    centre_skeleton: bool = option(False, "measure joints from the body's start, not the camera")
    normalise_keypoints: bool | None = switch(
        "centre keypoints and scale them to the body (default: on your own data)"
    )
    keypoint_axes: Literal[2, 3] | None = option(
        None, "with 2, a joint's third number is a confidence (default: from the files)"
    )
    people: Literal[1, 2] | None = option(
        None, "in keypoints (default: 2 if normalised keypoints have two, else 1)"
    )
    temporal_augmentation: bool = option(True, "train on random frames; false spaces them evenly")
    augment_per: Literal["frame", "clip"] = option(
        "frame", "how often crops, flips and colours are drawn"
    )
    flip: float | None = option(
        None, "probability of mirroring (default: 0.5 on the paper's benchmarks, else 0)"
    )
    jitter: float | None = option(
        None, "RGB's brightness and hue jitter (default: 1 on those benchmarks, else 0)"
    )
    distort: float = option(1.0, "how much time series and keypoints' motion are turned and scaled")

    # Model
    model: config.Model = option(
        "actionmae", "the baseline has no autoencoder and always trains on all modalities"
    )
    wiring: config.Wiring = option(
        "repaired", "`released` is the authors' code, which ignores the order of frames"
    )
    released_slots: bool = option(
        False, "evaluate as the authors' code does, with kept tokens in the wrong slots"
    )
    fusion: config.Fusion = option("sum", "how the modality tokens become logits")
    size: config.Size = option(
        "small", "tiny to huge are ResNet-18, 34, 50, 101 and 152; micro is for demos"
    )
    backbone: str | None = option(
        None, "the ResNet's weights: a Hub id or a file (default: timm's a1_in1k)"
    )
    pretrained_backbone: bool = option(True, "false starts the ResNets from random weights")
    frozen_encoder: str | None = option(
        None, "a Hub vision model whose cached features take the place of the ResNets"
    )
    keypoint_encoder: config.KeypointEncoder = option(
        "joints", "the paper's convolutions along the joints, or convolutions along time"
    )
    warm_start: list[str] = option([], "trained models to take frame encoders from")
    memory_tokens: int = option(4, "learned tokens that the autoencoder also reads")
    width: int = option(512, "channels of every token")
    heads: int = option(8, "attention heads")
    layers: int = option(2, "blocks of each transformer; transformer fusion has twice as many")
    skeleton_layers: int = option(10, "convolutions along the joints")
    dropout: float = option(0.1, "in the encoders of keypoints, time series and frozen features")
    drop_path: float = option(0.1, "stochastic depth in the temporal encoders")
    freeze_norm: bool = option(False, "freeze the batch-norm statistics")
    channels_last: bool = option(True, "run the ResNets in the channels-last layout")
    checkpoint_stages: bool = option(False, "activation checkpointing of the ResNets' stages")

    # Training
    batch_size: int = option(64, "the global batch of one update, whatever the hardware")
    epochs: int = option(200, "passes over the training set")
    lr: float = option(1e-4, "AdamW's peak learning rate for a global batch of --lr_batch_size")
    lr_batch_size: int = option(
        32, "the learning rate is multiplied by batch_size over this; 0 leaves it as it is"
    )
    pretrained_lr_factor: float = option(
        1.0, "on the learning rate of pretrained frame encoders, such as 0.01; 0 freezes them"
    )
    weight_decay: float = option(1e-4, "on everything")
    warmup_epochs: float | None = option(
        None, "over which the learning rate rises (default: a tenth of the run, at most 5)"
    )
    lr_drop: int | None = option(
        None, "step decay: epochs between drops of the learning rate (default: 3/4 of the run)"
    )
    extra_lr_drop: int = option(0, "the epoch of one more drop; 0 for none")
    lr_drop_factor: float = option(0.1, "what each drop multiplies it by")
    start_epoch: int = option(0, "where in the schedule a run from --weights begins")
    label_weight: float = option(1.0, "of the cross-entropy")
    mask_weight: float = option(1.0, "of the reconstruction loss")
    label_smoothing: float = option(0.1, "in training and evaluation")
    modulation: float = option(0.0, "alpha of the baseline's gradient modulation, such as 1")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME.union(
        {"split", "cache_frames", "cache_dir", "checkpoint_stages", "timeline"}
    )
    IN_FORMAT_1: ClassVar = {
        "depth_range": "frame",
        "normalise_keypoints": False,
        "require_all_sensors": True,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lr", "lr_drop", "demo_train", "demo_held_out", "fold", "folds")
        for name in ("flip", "jitter", "label_smoothing"):
            if (getattr(self, name) or 0) > 1:
                raise UserError(f"--{name} must be between 0 and 1")
        if self.warm_start and self.weights and self.mode == "train":
            raise UserError("give either --weights or --warm_start")
        if self.debug:
            self.max_steps = 1


def compute_loss(
    model: nn.Module,
    batch: dict[str, Any],
    step: Step,
    options: Options,
    modulate: Modulate | None = None,
) -> dict[str, Tensor]:
    """Hide some modalities, and ask for the class and for the hidden tokens.

    `modulate` scales each modality's gradients inside the model. It changes no value here.
    """
    kept = None
    if options.model == "actionmae":
        # All processes keep equally many, so that they all run the decoder or all skip it.
        count = step.shared_rng().integers(len(options.modalities)) + 1
        kept = batch["order"][:, :count]  # [N, count], each clip's own draw among what it has

    output = model(**model_inputs(batch, options), kept=kept, modulate=modulate)
    labels = batch["label"]
    terms = action_loss(
        output,
        labels,
        label_weight=options.label_weight,
        mask_weight=options.mask_weight,
        smoothing=options.label_smoothing,
    )
    terms["top1"] = (output.logits.argmax(1) == labels).float()
    return {name: term.mean() for name, term in terms.items()}


def train(run: Run, options: Options, network: ActionMae, found: Collection) -> None:
    # The data. The encoders' first weights come between, as what they have seen is not scored.
    splits, scored_split = selection.training_splits(options, found)
    pretrained = pretrained_encoders(run, options, network)
    held_out = selection.held_out(run.provenance, found, splits, scored_split)
    train_set, val_set = selection.training_sets(
        run, options, network, splits["train"], scored_split, held_out
    )
    evaluator = scoring.Evaluator(val_set, train_set.clips, scored_split, found.protocol)

    # The export remembers its protocol, its clips in all their modalities, and the baseline.
    run.provenance.facts["protocol"] = found.protocol
    run.provenance.add_samples(ClipSplitter(found).all_contents(train_set.clips))
    run.provenance.baseline = dict(Counter(clip.label for clip in train_set.clips))

    # The optimizer and the schedule
    optimizer = make_optimizer(options, network, pretrained)
    schedule = schedule_for(options, *run.length(train_set))

    # The loop
    model, optimizer = run.prepare(network, optimizer)
    for step in run.steps(train_set, data.collate, val_set):
        modulation = start_modulation(run, options, model, step)
        for batch in step:
            modulate = modulation.for_batch(batch["label"])
            run.backward(compute_loss(model, batch, step, options, modulate))
        run.update(optimizer, schedule)

        if step.should_evaluate:
            if scored_split == "test":  # it must pick no model, so `best/` is always the last
                run.progress.best.clear()
            run.report(evaluate(run, options, evaluator))


def evaluate(run: Run, options: Options, evaluator: scoring.Evaluator) -> Evaluation:
    """Score every subset of the modalities."""
    out = run.predictions(evaluator.dataset, data.collate)
    with run.evaluating() as model:
        recogniser = recogniser_of(model, options)
        for indices, batch in out.batches():
            scores = recogniser.score_subsets(batch, options.modalities)
            for index, row in zip(indices, scoring.rows_of(scores), strict=True):
                out.add(index, row)

    return evaluator.summarise(run, dict(out.items()), options.modalities)


def predict(run: Run, options: Options, network: ActionMae) -> None:
    """Classify each clip from whichever of the model's modalities it has."""
    dataset = selection.inputs(run, options, network.config)

    out = run.predictions(dataset, data.collate_mixed)
    with run.evaluating() as model:
        recogniser = recogniser_of(model, options)
        for _, batches in out.batches():
            for batch in batches:  # one for each set of modalities, and one of whole recordings
                if batch["frames"]:
                    label_clips(run, out, dataset, recogniser, batch)
                else:
                    find_actions(run, out, dataset, recogniser, batch)

    for row in islice(out.rows(), 20):
        frames = (
            f", frames {row['start_frame']} to {row['end_frame']}" if "end_frame" in row else ""
        )
        sensors = ", ".join(row["modalities"])
        log.info(f"{row['clip']}{frames}: {scoring.caption(row)}, from {sensors}")
    run.write_predictions(out.rows(), out.pictures())


def label_clips(
    run: Run, out: Any, dataset: data.ClipDataset, recogniser: Recogniser, batch: dict[str, Any]
) -> None:
    probabilities = recogniser.classify(batch)
    for position, index in enumerate(batch["index"].tolist()):
        row = scoring.prediction(dataset, index, probabilities[position])
        out.add(index, row)
        if run.draws:
            image = filmstrip(batch, dataset.decoder.config, position)
            out.add_picture(
                index, row["clip"], image, scoring.caption(row), dataset.bytes_of(index)
            )


def find_actions(
    run: Run, out: Any, dataset: data.ClipDataset, recogniser: Recogniser, batch: dict[str, Any]
) -> None:
    for index in batch["index"].tolist():
        clip = dataset.clips[index]
        actions = timeline.actions_in(clip, dataset.decoder, recogniser, run.device)
        for row in actions or [timeline.no_action(clip)]:
            out.add(index, row)
        if run.draws:
            image, caption = timeline_chart(actions, clip), f"{len(actions)} action(s)"
            out.add_picture(index, clip.name, image, caption, dataset.bytes_of(index))


def recogniser_of(model: ActionMae, options: Options) -> Recogniser:
    weights = options.label_weight, options.mask_weight, options.label_smoothing
    return ActionMaeRecogniser(model, options.released_slots, *weights)


def start_modulation(run: Run, options: Options, model: nn.Module, step: Step) -> Modulation:
    """Return one step's gradient modulation, whose factors depend on the whole global batch."""
    modulation = Modulation(options.modulation, partial(run.accelerator.reduce, reduction="sum"))

    # With accumulation, an extra pass must see every micro-batch before the first backward.
    if options.modulation and len(step.batches) > 1:
        with torch.no_grad(), scratch_statistics(model):
            for batch in step:
                count = partial(modulation.gather, batch["label"])
                model(**model_inputs(batch, options), modulate=count)
    return modulation


def pretrained_encoders(run: Run, options: Options, network: ActionMae) -> list[str]:
    """Give the frame encoders their first weights. Return the modalities that are not random."""
    if options.weights:
        return options.modalities
    sources = options.warm_start, options.backbone, options.pretrained_backbone
    if options.resume_from:
        return started_earlier(network, run.output_dir, *sources)

    started = start_encoders(network, *sources)
    flags.refuse_for_encoders(options, started, network.provenance.facts)
    for source in options.warm_start:
        run.provenance.inherit(source)
    return started


def make_optimizer(
    options: Options, network: ActionMae, pretrained_modalities: Sequence[str]
) -> torch.optim.Optimizer:
    pretrained: list[nn.Parameter] = []
    for modality in pretrained_modalities:
        encoder = network.get_submodule(f"encoders.{modality}.frames")
        encoder.requires_grad_(options.pretrained_lr_factor > 0)
        pretrained += encoder.parameters()
    known = set(pretrained)
    new = [p for p in network.parameters() if p.requires_grad and p not in known]

    pretrained_lr = options.lr * options.pretrained_lr_factor
    groups = [
        {"name": "new", "params": new, "lr": options.lr},
        {"name": "pretrained", "params": pretrained, "lr": pretrained_lr},
    ]
    return torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)


def schedule_for(options: Options, steps_per_epoch: int, total_steps: int) -> Schedule:
    """Return warm-up and step decay. What the options leave open is fitted to the run's length."""
    epochs = options.start_epoch + total_steps / steps_per_epoch

    # On a benchmark a short run is the start of the paper's, and keeps its warm-up.
    warmup = options.warmup_epochs
    if warmup is not None and warmup > epochs and options.framing == "whole":
        log.warning(
            f"a warm-up of {warmup:g} epochs would outlast the run's {epochs:.3g}, "
            "so it is shortened"
        )
        warmup = None
    if warmup is None:
        warmup = min(5, epochs / 10)

    drop_every = options.lr_drop or 0.75 * epochs
    log.info(f"learning rate: warms up for {warmup:.3g} epochs, and drops every {drop_every:.3g}")
    return Schedule(
        steps_per_epoch,
        scale=options.batch_size / (options.lr_batch_size or options.batch_size),
        warmup_epochs=warmup,
        drop_every=drop_every,
        extra_drop=options.extra_lr_drop,
        drop_factor=options.lr_drop_factor,
        start_epoch=options.start_epoch,
    )


def data_source(run: Run, options: Options) -> str:
    generate = demo.generate_sensors if options.demo_sensors else demo.generate
    return run.data_source(generate, options.demo_train, options.demo_held_out)


def model_for(options: Options, found: Collection | None) -> ActionMae:
    """The data decides a new model's classes and modalities."""
    model = build_model(options, found)
    flags.refuse_for_model(options, model.config)
    return model


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    flags.refuse_for_mode(options)

    with Run(options) as run:
        match options.mode:
            case "train":
                found = selection.read_clips(options, data_source(run, options), run.provenance)
                train(run, options, model_for(options, found), found)
            case "eval":
                source = data_source(run, options)
                found = selection.read_clips(options, source, run.provenance)
                model = run.prepare(model_for(options, found))
                evaluator = selection.evaluator(run, options, model.config, found, source)
                run.report(evaluate(run, options, evaluator))
            case "predict":
                predict(run, options, run.prepare(model_for(options, None)))
            case "check":
                found = selection.read_clips(options, data_source(run, options), run.provenance)
                settings = model_for(options, found).config
                read = partial(selection.split_up, options, found)
                build = partial(selection.dataset, run, options, settings)
                check_data(run, read, build, partial(draw_sample, config=settings))
            case "export":
                model = model_for(options, None)
                export_onnx(run, export.graphs(model, options.modalities))


if __name__ == "__main__":
    main()
