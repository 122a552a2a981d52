"""Recognise actions with ActionMAE, from whichever sensors are present. docs/action_recognition.md is the manual.

accelerate launch recipes/action_recognition.py                               # the demo
accelerate launch recipes/action_recognition.py --config ntu60 --data NTU/    # the authors' run
python recipes/action_recognition.py --mode predict --weights RUN/best --input clip.mp4
"""

import logging
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.nn.recompute import scratch_statistics
from common.options import RunOptions, option
from common.results import Evaluation, Picture
from common.run import Run
from common.samples import require_split
from recipes.actionmae import catalog, config, data, demo, readers
from recipes.actionmae.checkpoint import build_model, start_encoders
from recipes.actionmae.clip import Splits
from recipes.actionmae.loss import Modulation, action_loss
from recipes.actionmae.model import ActionMae, subsets_of
from recipes.actionmae.pictures import confusion_matrix, draw_sample, filmstrip
from recipes.actionmae.schedule import Schedule
from recipes.actionmae.transforms import Augmentation, model_inputs

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.actionmae") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    modalities: list[str] = option([], "any of rgb, depth, ir and skeleton (default: the weights', or the data's)")
    protocol: catalog.Protocol = option("ntu60_cross_subject", "NTU RGB+D's classes and split")
    missing_skeletons: str | None = option(None, "NTU's list of the clips to leave out when skeletons are used")
    split: Literal["train", "val", "test"] | None = option(None, "for --mode eval (default: test if there is one)")
    val_size: float = option(0.1, "training subjects or clips held out: a share or a count; 0 tests once, at the end")
    cache_frames: bool = option(False, "decode and crop each clip once, and keep the result on disk")
    cache_dir: str | None = option(None, "where (default: cache/ in the output folder); implies --cache_frames")
    debug: bool = option(False, "train on one batch and evaluate one")
    demo_train: int = option(240, "training clips that `--data demo` generates")
    demo_held_out: int = option(60, "its validation clips, and its test clips")
    num_frames: int = option(16, "frames taken from each clip")
    image_size: int = option(224, "the side of the model's input")
    framing: config.Framing | None = option(None, "how frames are cropped (default: the weights', or the data's)")
    crop_size: int = option(224, "the ntu and nw_ucla crops are 0.8 to 1.2 times this many pixels of the frame")
    centre_skeleton: bool = option(False, "measure joints from where the body starts, not from the camera")
    temporal_augmentation: bool = option(True, "train on random frames; false takes evenly spaced ones")
    augment_per: Literal["frame", "clip"] = option("frame", "how often crops, flips and colours are drawn")
    flip: float = option(0.5, "probability of mirroring; 0 if classes tell left from right")
    jitter: float = option(1.0, "strength of RGB's brightness and hue jitter, from 0 to 1")

    # Model
    model: config.Model = option("actionmae", "the baseline has no autoencoder and always trains on all modalities")
    wiring: config.Wiring = option("repaired", "`released` is the authors' code, which ignores the order of frames")
    released_slots: bool = option(False, "evaluate as the authors' code does, with kept tokens in the wrong slots")
    fusion: config.Fusion = option("sum", "how the modality tokens become logits")
    size: config.Size = option("small", "tiny to huge are ResNet-18, 34, 50, 101 and 152; micro is for demos")
    backbone: str | None = option(None, "the ResNet's weights: a Hub id or a file (default: timm's a1_in1k)")
    pretrained_backbone: bool = option(True, "false starts the ResNets from random weights")
    warm_start: list[str] = option([], "trained models, such as one per modality, to take frame encoders from")
    memory_tokens: int = option(4, "learned tokens that the autoencoder reads beside the modalities")
    width: int = option(512, "channels of every token")
    heads: int = option(8, "attention heads")
    layers: int = option(2, "blocks of each transformer; transformer fusion has twice as many")
    skeleton_layers: int = option(10, "convolutions along the joints")
    dropout: float = option(0.1, "in the skeleton encoder")
    drop_path: float = option(0.1, "stochastic depth in the temporal encoders")
    freeze_norm: bool = option(False, "keep batch-norm statistics as they are")
    channels_last: bool = option(True, "run the ResNets in the channels-last layout")
    checkpoint_stages: bool = option(False, "recompute ResNet stages in the backward pass, to save memory")

    # Training
    batch_size: int = option(64, "the global batch of one update, whatever the hardware")
    epochs: int = option(200, "passes over the training set")
    lr: float = option(1e-4, "AdamW's peak rate for a global batch of --lr_batch_size")
    lr_batch_size: int = option(32, "the rate is multiplied by batch_size over this; 0 leaves it as it is")
    pretrained_lr_factor: float = option(1.0, "on the rate of pretrained frame encoders, such as 0.01; 0 freezes them")
    weight_decay: float = option(1e-4, "on everything")
    warmup_epochs: float = option(5.0, "over which the rate rises from 0, step by step")
    lr_drop: int = option(30, "epochs between drops of the rate")
    extra_lr_drop: int = option(80, "the epoch of one more drop; 0 for none")
    lr_drop_factor: float = option(0.1, "what each drop multiplies it by")
    start_epoch: int = option(0, "where in the schedule the run begins, when it goes on from --weights")
    label_weight: float = option(1.0, "of the cross-entropy")
    mask_weight: float = option(1.0, "of the reconstruction loss")
    label_smoothing: float = option(0.1, "in training and evaluation")
    modulation: float = option(0.0, "the baseline's gradient modulation: its alpha, usually 1; 0 disables")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split", "cache_frames", "cache_dir", "checkpoint_stages"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("lr", "lr_drop", "demo_train", "demo_held_out")
        if beyond := [name for name in ("flip", "jitter", "label_smoothing") if getattr(self, name) > 1]:
            raise UserError(f"--{beyond[0]} must be between 0 and 1")
        if self.warm_start and self.weights and self.mode == "train":
            raise UserError("give either --weights or --warm_start")
        self.max_steps = 1 if self.debug else self.max_steps


def train(run: Run, options: Options, network: ActionMae, splits: Splits, protocol: str) -> None:
    split = "test" if "val" not in splits and not options.val_size else "val"
    if split == "test":  # the test clips must pick no model, so they are scored only when training has ended
        if options.eval_every or options.eval_first or options.patience is not None:
            raise UserError("--eval_every, --eval_first and --patience need validation clips: raise --val_size")
        options.eval_every = 0
    started = options.modalities
    if not options.weights:
        started = start_encoders(network, options.warm_start, options.backbone, options.pretrained_backbone)
    train_set, held_out = (checked(run, options, network, splits, name) for name in ("train", split))
    train_set.fingerprint += held_out.fingerprint  # best scores compare only on the same clips

    pretrained = [p for m in started for p in network.get_submodule(f"encoders.{m}.frames").parameters()]
    for parameter in pretrained:
        parameter.requires_grad_(options.pretrained_lr_factor > 0)
    known = set(pretrained)
    groups = [
        {"name": "new", "params": [p for p in network.parameters() if p not in known], "lr": options.lr},
        {"name": "pretrained", "params": pretrained, "lr": options.lr * options.pretrained_lr_factor},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)
    scale = options.batch_size / (options.lr_batch_size or options.batch_size)
    drops = options.lr_drop, options.extra_lr_drop, options.lr_drop_factor
    schedule = Schedule(run.length(train_set)[0], scale, options.warmup_epochs, *drops, options.start_epoch)
    weights = options.label_weight, options.mask_weight, options.label_smoothing

    model, optimizer = run.prepare(network, optimizer)
    for step in run.steps(train_set, data.collate):
        # All processes keep equally many modalities, so that they all run the decoder or all skip it.
        keep = step.shared_rng().integers(len(options.modalities)) + 1
        modulation = Modulation(options.modulation, partial(run.accelerator.reduce, reduction="sum"))
        if options.modulation and len(step.batches) > 1:  # its factors depend on the whole global batch
            with torch.no_grad(), scratch_statistics(network):
                for batch in step:
                    model(**model_inputs(batch, network.config), modulate=partial(modulation.gather, batch["label"]))
        for batch in step:
            output = model(
                **model_inputs(batch, network.config),
                kept=batch["order"][:, :keep] if options.model == "actionmae" else None,
                modulate=partial(modulation.factors, batch["label"]) if options.modulation else None,
            )
            terms = action_loss(output, batch["label"], *weights)
            terms["top1"] = (output.logits.argmax(1) == batch["label"]).float()
            run.backward({name: term.mean() for name, term in terms.items()})
        run.update(optimizer, schedule)
        if step.should_evaluate:
            if split == "test":
                run.progress.best.clear()  # `best/` is then simply the last model, also when a run is extended
            run.report(score(run, options, held_out, train_set.labels, split, protocol))


def score(
    run: Run, options: Options, dataset: data.ClipDataset, known_labels: list[int], split: str, protocol: str
) -> Evaluation:
    """Score every subset of the modalities, from one pass through the encoders."""
    from recipes.actionmae import metrics  # `evaluate` takes seconds to import

    settings, labels, subsets = dataset.decoder.config, dataset.labels, subsets_of(options.modalities)
    classes, scored = settings.classes, []
    # The reconstruction loss needs the true token of every modality.
    mask_weight = options.mask_weight if tuple(options.modalities) == settings.modalities else 0
    weights = options.label_weight, mask_weight, options.label_smoothing
    with run.evaluating() as model:
        for batch in run.batches(dataset, data.collate):
            tokens = model.encode(**model_inputs(batch, settings))
            outputs = model.subsets(tokens, options.modalities, options.released_slots).values()
            top = torch.stack([output.logits for output in outputs], 1).float().softmax(2).topk(min(5, len(classes)))
            terms = [action_loss(output, batch["label"], *weights) for output in outputs]
            pairs = torch.stack([torch.stack([term["label_loss"], term["mask_loss"]], 1) for term in terms], 1)
            scored.append([part.cpu().numpy() for part in (top.indices, top.values[:, -1, 0], pairs)])
    ranked, confidence, pair = map(np.concatenate, zip(*run.gather(scored), strict=True))
    scores, losses = metrics.accuracy(ranked, labels, list(subsets)), pair.mean(0, dtype=float)
    label_loss, mask_loss = losses.mean(0).tolist()
    rows: list[dict[str, Any]] = [
        {"clip": name, "label": classes[best[-1]], "probability": sure, "true_label": classes[label]}
        | {"by_subset": {subset: classes[number] for subset, number in zip(subsets, best, strict=True)}}
        for name, label, best, sure in zip(dataset.names, labels, ranked[..., 0], confidence.tolist(), strict=True)
    ]
    by_class = metrics.per_class(ranked, labels, classes, subsets)
    matrix = confusion_matrix(metrics.confusion(ranked[:, -1, 0], labels, len(classes)), classes)
    pictures = [Picture("Confusion matrix", ", ".join(options.modalities), "rows: true; columns: predicted", matrix)]
    shown = {"Samples": range(0, len(rows), len(rows) // 6 or 1), "Worst": np.argsort(-pair[:, -1, 0]).tolist()}
    for section, indices in shown.items() if run.is_main else []:
        for index in indices[:6]:
            row, image = rows[index], filmstrip(data.collate([dataset[index]]), settings)
            caption = f"{row['label']} ({row['probability']:.2f}); true: {row['true_label']}"
            pictures.append(Picture(section, row["clip"], caption, image))
            if options.mode == "eval":
                row["picture"] = run.save_picture(index, row["clip"], image)
    return Evaluation(
        samples=len(rows),
        metrics=scores,
        main="top1_mean" if options.model == "actionmae" else "top1",
        higher_is_better=True,
        baseline=metrics.commonest(known_labels or labels, labels, list(subsets)),
        baseline_name="commonest class",
        split=split,
        losses={"loss": label_loss + mask_loss, "label_loss": label_loss, "mask_loss": mask_loss},
        predictions=rows,
        pictures=pictures,
        protocol=protocol,
        tables={"Subsets": metrics.per_subset(scores, losses, subsets), "Classes": by_class},
    )


def predict(run: Run, options: Options, model: ActionMae) -> None:
    settings, cache = model.config, Path(options.cache_dir).expanduser() if options.cache_dir else None
    found = readers.read_collection(str(options.input), "ntu120_cross_subject", False, options.modalities)
    decoder = data.Decoder(settings, cache, keep_frames=cache is not None)
    clips = decoder.checked(found.clips, options.modalities, options.skip_bad_samples, labelled=False)
    rows, pictures = {}, list[Picture]()
    with run.evaluating() as model:
        for modalities in dict.fromkeys(tuple(clip.streams) for clip in clips):  # a batch runs the same encoders
            numbers = [number for number, clip in enumerate(clips) if tuple(clip.streams) == modalities]
            for batch in run.batches(data.ClipDataset([clips[number] for number in numbers], decoder), data.collate):
                logits = model(**model_inputs(batch, settings)).logits.cpu()
                for position, number in enumerate(numbers[index] for index in batch["index"].tolist()):
                    name, top5 = clips[number].name, dict(model.ranking(logits[position])[:5])
                    (label, sure), image = next(iter(top5.items())), filmstrip(batch, settings, position)
                    row = {"clip": name, "label": label, "probability": sure, "top5": top5, "modalities": modalities}
                    rows[number] = row | {"picture": run.save_picture(number, name, image)}
                    if len(pictures) < 12:
                        pictures.append(Picture("Predictions", name, f"{label} ({sure:.2f})", image))
    gathered = [row for _, row in sorted(run.gather(list(rows.items())))]
    for row in gathered[:20]:
        log.info(f"{row['clip']}: {row['label']} ({row['probability']:.2f}, from {', '.join(row['modalities'])})")
    run.write_predictions(gathered, pictures)


def checked(run: Run, options: Options, model: ActionMae, splits: Splits, split: str) -> data.ClipDataset:
    require_split(splits, split, options.data, "; see --val_size")
    clips, few = splits[split], options.batch_size if options.debug else 0
    clips = clips[:: max(1, len(clips) // few)][:few] if few else clips
    folder = Path(options.cache_dir or run.output_dir / "cache").expanduser()
    decoder = data.Decoder(model.config, folder, options.cache_frames or bool(options.cache_dir))
    log.info(f"checking {len(clips)} {split} clips")
    process = run.accelerator.process_index, run.accelerator.num_processes
    clips = decoder.checked(clips, options.modalities, options.skip_bad_samples, process=process)
    augmentation = Augmentation(options.temporal_augmentation, options.augment_per, options.flip, options.jitter)
    return data.ClipDataset(clips, decoder, augmentation if split == "train" and options.mode != "eval" else None)


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    with Run(options) as run:
        if options.mode == "predict":
            return predict(run, options, run.prepare(build_model(options, None)))
        source = str(options.data)
        if source == "demo":
            source = str(run.generated(demo.generate, options.demo_train, options.demo_held_out))
        found = readers.read_collection(source, options.protocol, labelled=True, wanted=options.modalities)
        model = build_model(options, found)
        if options.modulation and (options.model != "baseline" or options.fusion == "transformer"):
            raise UserError("--modulation needs --model baseline, with sum or concat fusion")
        if options.released_slots and options.wiring != "released":
            raise UserError("--released_slots needs a model in the released wiring")
        excluded = readers.read_excluded(options.missing_skeletons) if options.missing_skeletons else set()
        splits = data.split_up(found, options.modalities, options.val_size, excluded)
        if options.mode == "check":
            draw = partial(draw_sample, config=model.config)
            return check_data(run, lambda: splits, lambda name, _: checked(run, options, model, splits, name), draw)
        if options.mode == "train":
            return train(run, options, model, splits, found.protocol)
        split = options.split or next(name for name in ("test", "val", "train") if name in splits)
        known = data.ClipDataset(splits.get("train", []), data.Decoder(model.config)).labels
        dataset = checked(run, options, run.prepare(model), splits, split)
        run.report(score(run, options, dataset, [label for label in known if label >= 0], split, found.protocol))


if __name__ == "__main__":
    main()
