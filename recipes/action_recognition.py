"""Recognise actions with ActionMAE, from whichever sensors are present. docs/action_recognition.md is the manual.

accelerate launch recipes/action_recognition.py                               # the demo
accelerate launch recipes/action_recognition.py --config ntu60 --data NTU/    # the authors' run
python recipes/action_recognition.py --mode predict --weights RUN/best --input clip.mp4
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import ClassVar, Literal, cast

import torch

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.nn.recompute import scratch_statistics
from common.options import RunOptions, option
from common.results import Evaluation
from common.run import Run
from common.samples import require_split
from recipes.actionmae import catalog, config, data, demo, readers, splitting
from recipes.actionmae.checkpoint import build_model, start_encoders, started_earlier
from recipes.actionmae.clip import Clip, Collection
from recipes.actionmae.loss import Modulation, action_loss
from recipes.actionmae.model import ActionMae
from recipes.actionmae.pictures import draw_sample, filmstrip
from recipes.actionmae.schedule import Schedule
from recipes.actionmae.scoring import summarise
from recipes.actionmae.transforms import Augmentation, model_inputs

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.actionmae") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    modalities: list[str] = option(
        [], "any of rgb, depth, ir and skeleton (default: the weights', or the data's)"
    )
    protocol: catalog.Protocol | None = option(
        None, "NTU's split (default: the weights', or ntu60_cross_subject)"
    )
    missing_skeletons: str | None = option(
        None, "NTU's list of the clips to leave out when skeletons are used"
    )
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float = option(
        0.1, "training subjects or clips held out: a share or a count; 0 tests once, at the end"
    )
    cache_frames: bool = option(
        False, "decode and crop each clip once, and keep the result on disk"
    )
    cache_dir: str | None = option(
        None, "where (default: cache/ in the output folder); implies --cache_frames"
    )
    debug: bool = option(False, "train on one batch and evaluate one")
    demo_train: int = option(240, "training clips that `--data demo` generates")
    demo_held_out: int = option(60, "its validation clips, and its test clips")
    num_frames: int = option(16, "frames taken from each clip")
    image_size: int = option(224, "the side of the model's input")
    framing: config.Framing | None = option(
        None, "how frames are cropped (default: the weights', or the data's)"
    )
    crop_size: int = option(
        224, "the ntu and nw_ucla crops are 0.8 to 1.2 times this many pixels of the frame"
    )
    depth_range: config.DepthRange | None = option(
        None, "what depth is scaled over (default: clip, on your own data)"
    )
    centre_skeleton: bool = option(
        False, "measure joints from where the body starts, not from the camera"
    )
    temporal_augmentation: bool = option(
        True, "train on random frames; false takes evenly spaced ones"
    )
    augment_per: Literal["frame", "clip"] = option(
        "frame", "how often crops, flips and colours are drawn"
    )
    flip: float | None = option(
        None, "probability of mirroring (default: 0.5 on the paper's benchmarks, else 0)"
    )
    jitter: float | None = option(
        None, "RGB's brightness and hue jitter (default: 1 on those benchmarks, else 0)"
    )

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
    warm_start: list[str] = option(
        [], "trained models, such as one per modality, to take frame encoders from"
    )
    memory_tokens: int = option(
        4, "learned tokens that the autoencoder reads beside the modalities"
    )
    width: int = option(512, "channels of every token")
    heads: int = option(8, "attention heads")
    layers: int = option(2, "blocks of each transformer; transformer fusion has twice as many")
    skeleton_layers: int = option(10, "convolutions along the joints")
    dropout: float = option(0.1, "in the skeleton encoder")
    drop_path: float = option(0.1, "stochastic depth in the temporal encoders")
    freeze_norm: bool = option(False, "keep batch-norm statistics as they are")
    channels_last: bool = option(True, "run the ResNets in the channels-last layout")
    checkpoint_stages: bool = option(
        False, "recompute ResNet stages in the backward pass, to save memory"
    )

    # Training
    batch_size: int = option(64, "the global batch of one update, whatever the hardware")
    epochs: int = option(200, "passes over the training set")
    lr: float = option(1e-4, "AdamW's peak rate for a global batch of --lr_batch_size")
    lr_batch_size: int = option(
        32, "the rate is multiplied by batch_size over this; 0 leaves it as it is"
    )
    pretrained_lr_factor: float = option(
        1.0, "on the rate of pretrained frame encoders, such as 0.01; 0 freezes them"
    )
    weight_decay: float = option(1e-4, "on everything")
    warmup_epochs: float | None = option(
        None, "over which the rate rises (default: a tenth of the run, at most 5)"
    )
    lr_drop: int | None = option(
        None, "epochs between drops of the rate (default: one, after 3/4 of the run)"
    )
    extra_lr_drop: int = option(0, "the epoch of one more drop; 0 for none")
    lr_drop_factor: float = option(0.1, "what each drop multiplies it by")
    start_epoch: int = option(
        0, "where in the schedule the run begins, when it goes on from --weights"
    )
    label_weight: float = option(1.0, "of the cross-entropy")
    mask_weight: float = option(1.0, "of the reconstruction loss")
    label_smoothing: float = option(0.1, "in training and evaluation")
    modulation: float = option(
        0.0, "the baseline's gradient modulation: its alpha, usually 1; 0 disables"
    )

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {
        "split",
        "cache_frames",
        "cache_dir",
        "checkpoint_stages",
    }
    IN_FORMAT_1: ClassVar = {"depth_range": "frame"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lr", "lr_drop", "demo_train", "demo_held_out")
        if beyond := [
            name for name in ("flip", "jitter", "label_smoothing") if (getattr(self, name) or 0) > 1
        ]:
            raise UserError(f"--{beyond[0]} must be between 0 and 1")
        if self.warm_start and self.weights and self.mode == "train":
            raise UserError("give either --weights or --warm_start")
        self.max_steps = 1 if self.debug else self.max_steps


def train(run: Run, options: Options, network: ActionMae, found: Collection) -> None:
    splits = data.split_up(found, options.modalities, options.val_size, excluded(options))
    split = "test" if "val" not in splits and not options.val_size else "val"
    if (
        split == "test"
    ):  # the test clips must pick no model, so they are scored only when training has ended
        if options.eval_every or options.eval_first or options.patience is not None:
            raise UserError(
                "--eval_every, --eval_first and --patience need validation clips: raise --val_size"
            )
        options.eval_every = 0
    for name in ("train", split):
        require_split(splits, name, options.data, "; see --val_size")

    # What the first weights were trained on is not held out.
    started = pretrained_encoders(run, options, network)
    splitter = splitting.ClipSplitter(found)
    splitting.assume_protocol_was_trained_on(run.provenance, found, splits)
    unseen = splitter.unseen(splits[split], split, run.provenance, splits["train"])
    train_set = checked(run, options, network, "train", splits["train"])
    held_out = checked(run, options, network, split, unseen)

    # The export remembers its protocol, its clips in all their modalities, and the baseline.
    run.provenance.facts["protocol"] = found.protocol
    run.provenance.add_samples(splitter.all_contents(train_set.clips))
    run.provenance.baseline = dict(Counter(clip.label for clip in train_set.clips))

    pretrained = [
        p for m in started for p in network.get_submodule(f"encoders.{m}.frames").parameters()
    ]
    for parameter in pretrained:
        parameter.requires_grad_(options.pretrained_lr_factor > 0)
    known = set(pretrained)
    groups = [
        {
            "name": "new",
            "params": [p for p in network.parameters() if p not in known],
            "lr": options.lr,
        },
        {
            "name": "pretrained",
            "params": pretrained,
            "lr": options.lr * options.pretrained_lr_factor,
        },
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)
    schedule = schedule_for(options, *run.length(train_set))
    weights = options.label_weight, options.mask_weight, options.label_smoothing

    model, optimizer = run.prepare(network, optimizer)
    for step in run.steps(train_set, data.collate, held_out):
        # All processes keep equally many modalities, so that they all run the decoder or all skip it.
        keep = step.shared_rng().integers(len(options.modalities)) + 1
        modulation = Modulation(
            options.modulation, partial(run.accelerator.reduce, reduction="sum")
        )
        if (
            options.modulation and len(step.batches) > 1
        ):  # its factors depend on the whole global batch
            with torch.no_grad(), scratch_statistics(network):
                for batch in step:
                    model(
                        **model_inputs(batch, network.config),
                        modulate=partial(modulation.gather, batch["label"]),
                    )

        for batch in step:
            output = model(
                **model_inputs(batch, network.config),
                kept=batch["order"][:, :keep] if options.model == "actionmae" else None,
                modulate=partial(modulation.factors, batch["label"])
                if options.modulation
                else None,
            )
            terms = action_loss(output, batch["label"], *weights)
            terms["top1"] = (output.logits.argmax(1) == batch["label"]).float()
            run.backward({name: term.mean() for name, term in terms.items()})
        run.update(optimizer, schedule)

        if step.should_evaluate:
            if split == "test":
                run.progress.best.clear()  # `best/` is then simply the last model, also when a run is extended
            run.report(score(run, options, held_out, train_set.clips, split, found.protocol))


def score(
    run: Run,
    options: Options,
    dataset: data.ClipDataset,
    training: Sequence[Clip],
    split: str,
    protocol: str,
) -> Evaluation:
    """Score every subset of the modalities, from one pass through the encoders."""
    settings = dataset.decoder.config
    # The reconstruction loss needs the true token of every modality.
    mask_weight = options.mask_weight if tuple(options.modalities) == settings.modalities else 0
    weights = options.label_weight, mask_weight, options.label_smoothing

    out = run.predictions(dataset, data.collate)
    with run.evaluating() as model:
        for indices, batch in out.batches():
            tokens = model.encode(**model_inputs(batch, settings))
            outputs = model.subsets(tokens, options.modalities, options.released_slots).values()
            probabilities = torch.stack([output.logits for output in outputs], 1).float().softmax(2)
            top = probabilities.topk(min(5, len(settings.classes)))  # [clips, subsets, 5]
            terms = [action_loss(output, batch["label"], *weights) for output in outputs]
            losses = torch.stack(
                [torch.stack([term["label_loss"], term["mask_loss"]], 1) for term in terms], 1
            )

            per_clip = zip(
                indices,
                top.indices.tolist(),
                top.values[:, -1, 0].tolist(),
                losses.tolist(),
                strict=True,
            )
            for index, ranked, probability, own_losses in per_clip:
                out.add(index, {"ranked": ranked, "probability": probability, "losses": own_losses})
    return summarise(run, dataset, dict(out.items()), options.modalities, training, split, protocol)


def evaluate(run: Run, options: Options, model: ActionMae, found: Collection, source: str) -> None:
    splits = splitting.marked_splits(found, options.modalities, excluded(options))
    splitting.assume_protocol_was_trained_on(run.provenance, found, splits)
    splitter = splitting.ClipSplitter(found)
    chosen = splitter.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    if not chosen.items:
        raise UserError(
            f"{source}: --val_size 0 holds no clip out. Give other data; --split train scores these"
        )

    dataset = checked(run, options, run.prepare(model), chosen.split, chosen.items)
    run.report(score(run, options, dataset, chosen.training, chosen.split, found.protocol))


def predict(run: Run, options: Options, model: ActionMae) -> None:
    found = readers.read_collection(
        str(options.input), "ntu120_cross_subject", False, options.modalities
    )
    dataset = checked(run, options, model, "input", found.clips)
    settings = model.config

    out = run.predictions(dataset, data.collate_mixed)
    with run.evaluating() as model:
        for batch in (batch for _, batches in out.batches() for batch in batches):
            logits = model(**model_inputs(batch, settings)).logits.cpu()
            for position, index in enumerate(batch["index"].tolist()):
                name, top5 = dataset.names[index], model.ranking(logits[position])[:5]
                label, probability = top5[0]
                row = {"clip": name, "label": label, "probability": probability, "top5": dict(top5)}
                out.add(index, row | {"modalities": list(batch["frames"])})
                if run.draws:
                    image = filmstrip(batch, settings, position)
                    out.add_picture(
                        index, name, image, f"{label} ({probability:.2f})", dataset.bytes_of(index)
                    )

    for shown in islice(out.rows(), 20):
        sensors = ", ".join(shown["modalities"])
        log.info(f"{shown['clip']}: {shown['label']} ({shown['probability']:.2f}, from {sensors})")
    run.write_predictions(out.rows(), out.pictures())


def pretrained_encoders(run: Run, options: Options, network: ActionMae) -> list[str]:
    """Give the frame encoders their first weights, and return the modalities whose weights are not random."""
    sources = options.warm_start, options.backbone, options.pretrained_backbone
    if options.weights:
        return options.modalities
    if options.resume_from:
        return started_earlier(network, run.output_dir, *sources)
    started = start_encoders(network, *sources)
    for source in options.warm_start:
        run.provenance.inherit(source)
    return started


def schedule_for(options: Options, steps_per_epoch: int, total_steps: int) -> Schedule:
    """What the options leave open is fitted to the run's length."""
    epochs = options.start_epoch + total_steps / steps_per_epoch
    warmup = options.warmup_epochs
    # A preset's warm-up is for the preset's length. On a benchmark, a short run is the start of the paper's.
    if warmup is not None and warmup > epochs and options.framing == "whole":
        log.warning(
            f"a warm-up of {warmup:g} epochs would outlast the run's {epochs:.3g}, so it is shortened"
        )
        warmup = None
    if warmup is None:
        warmup = min(5, epochs / 10)
    drop_every = options.lr_drop or 0.75 * epochs
    log.info(f"learning rate: warms up for {warmup:.3g} epochs, and drops every {drop_every:.3g}")

    scale = options.batch_size / (options.lr_batch_size or options.batch_size)
    drops = drop_every, options.extra_lr_drop, options.lr_drop_factor
    return Schedule(steps_per_epoch, scale, warmup, *drops, options.start_epoch)


def checked(
    run: Run, options: Options, model: ActionMae, split: str, clips: list[Clip]
) -> data.ClipDataset:
    if options.debug and options.mode != "predict":
        clips = clips[:: max(1, len(clips) // options.batch_size)][: options.batch_size]
    cache = None
    if options.cache_dir:
        cache = Path(options.cache_dir).expanduser()
    elif options.cache_frames and options.mode != "predict":
        cache = run.folder("cache")
    decoder = data.Decoder(model.config, cache, keep_frames=cache is not None)

    log.info(f"checking {len(clips)} {split} clips")
    process = run.accelerator.process_index, run.accelerator.num_processes
    clips = decoder.checked(
        clips, options.modalities, options.skip_bad_samples, options.mode != "predict", process
    )
    if split != "train" or options.mode == "eval":
        return data.ClipDataset(clips, decoder)
    draws = (
        options.temporal_augmentation,
        options.augment_per,
        options.flip or 0,
        options.jitter or 0,
    )
    return data.ClipDataset(clips, decoder, Augmentation(*draws))


def excluded(options: Options) -> set[str]:
    return readers.read_excluded(options.missing_skeletons) if options.missing_skeletons else set()


def read_data(run: Run, options: Options, source: str) -> Collection:
    """Return the clips, and settle the options whose defaults follow from them or from the weights."""
    if options.protocol is None:
        remembered = run.provenance.facts.get("protocol")
        protocol = remembered if remembered in catalog.PROTOCOLS else "ntu60_cross_subject"
        options.protocol = cast(catalog.Protocol, protocol)
    found = readers.read_collection(
        source, options.protocol, labelled=True, wanted=options.modalities
    )

    # A user's classes may differ in direction or in colour.
    if options.flip is None:
        options.flip = 0.5 if found.suits_paper_augmentation else 0.0
    if options.jitter is None:
        options.jitter = 1.0 if found.suits_paper_augmentation else 0.0
    return found


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    with Run(options) as run:
        if options.mode == "predict":
            return predict(run, options, run.prepare(build_model(options, None)))

        source = str(options.data)
        if source == "demo":
            source = str(run.generated(demo.generate, options.demo_train, options.demo_held_out))
        found = read_data(run, options, source)
        model = build_model(options, found)
        if options.modulation and (options.model != "baseline" or options.fusion == "transformer"):
            raise UserError("--modulation needs --model baseline, with sum or concat fusion")
        if options.released_slots and options.wiring != "released":
            raise UserError("--released_slots needs a model in the released wiring")

        if options.mode == "check":
            read = partial(
                data.split_up, found, options.modalities, options.val_size, excluded(options)
            )
            draw = partial(draw_sample, config=model.config)
            return check_data(run, read, partial(checked, run, options, model), draw)
        if options.mode == "eval":
            return evaluate(run, options, model, found, source)
        train(run, options, model, found)


if __name__ == "__main__":
    main()
