"""Find what a phrase names, with a zero-shot detector or VLTVG. See docs/visual_grounding.md.

python recipes/visual_grounding.py --mode predict --input a.jpg --phrase "a dog"    # no training
python recipes/visual_grounding.py --config quick --data phrases.csv    # adapt that detector
accelerate launch recipes/visual_grounding.py    # VLTVG's demo
accelerate launch recipes/visual_grounding.py --config refcoco --data DATA/ --detr detr-r50-unc.pth
"""

import logging
import sys
import time
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.monitor import describe
from common.onnx_export import export_onnx
from common.options import RunOptions, option
from common.results import Evaluation, example_pictures
from common.run import Run
from recipes.vltvg import data, demo, export, flags, methods
from recipes.vltvg.answer import box_rows
from recipes.vltvg.boxes import overlap
from recipes.vltvg.grounder import Grounder, summarise
from recipes.vltvg.groups import PRETRAINED, idle_modules
from recipes.vltvg.loss import grounding_loss
from recipes.vltvg.methods import Method
from recipes.vltvg.methods.detector_loss import detection_losses, ranking_loss
from recipes.vltvg.methods.detector_model import NMS_IOU
from recipes.vltvg.methods.detector_networks import DEFAULT_DETECTOR
from recipes.vltvg.pictures import draw_sample
from recipes.vltvg.query import Query, checked, sound
from recipes.vltvg.readers import Layout, Splits, read_dataset, read_inputs
from recipes.vltvg.transforms import Augmentation

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.vltvg") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    dataset: str | None = option(
        None, "if --data holds several: unc, unc+, gref, gref_umd, referit or flickr"
    )
    image_root: str | None = option(None, "the folder of the images (default: near the labels)")
    box_format: Literal["xyxy", "xywh", "cxcywh"] | None = option(
        None, "where column names do not tell"
    )
    relative_boxes: bool = option(False, "boxes are fractions of their image, not pixels")
    split: str | None = option(None, "for --mode eval, such as testA (default: test, or else val)")
    train_split: str = option("train", "the split to train on, such as trainval")
    val_split: str = option("val", "the split that picks the best model")
    val_size: float = option(0.1, "images held out if no split is `val`: a fraction or a count")
    shuffle_phrases: bool = option(False, "a control in --mode eval: each box has another's phrase")
    phrase: list[str] = option([], "what to find in --mode predict; quote each phrase")
    top: int | None = option(None, "boxes for each phrase (default: 1, or all above --threshold)")
    threshold: float | None = option(None, "the least score of a predicted box; try 0.01 to 0.1")
    demo_train: int = option(8000, "training phrases that `--data demo` generates")
    demo_held_out: int = option(400, "its validation phrases, and its test phrases")

    # Model
    method: Literal["vltvg", "detector"] | None = option(
        None, "(default: that of --weights; without, vltvg is trained and the detector answers)"
    )

    # Zero-shot detector
    detector: str | None = option(
        None, f"an OWL-ViT, OWLv2 or Grounding DINO: Hub id or folder (default: {DEFAULT_DETECTOR})"
    )
    finetune: bool = option(False, "train the whole detector, and not only a ranker of its boxes")
    detector_lr: float = option(5e-6, "the detector's learning rate with --finetune")
    nms_iou: float = option(NMS_IOU, "a box that overlaps a better one by more is dropped")
    cache_dir: str | None = option(
        None, "keep a frozen detector's features here (default: in training, the output folder)"
    )

    # VLTVG
    backbone: str = option("resnet50", "or resnet101; with `--detr none` also resnet18/34 or tiny")
    detr: str | None = option(
        None, "a DETR file, URL or Hub id to start from, or `none` (default: facebook's stock DETR)"
    )
    text_encoder: str = option(
        "google-bert/bert-base-uncased", "a BERT's Hub id or folder, or `tiny`, untrained"
    )
    text_layers: int = option(4, "how many of its last layers are averaged")
    max_tokens: int = option(40, "longer phrases are cut; this counts [CLS] and [SEP]")
    image_size: int = option(640, "the side of the square canvas")
    mask_padding: bool = option(False, "hide the canvas around the image from attention")
    dilation: bool = option(False, "dilate the backbone's last stage: cells of 16 pixels, not 32")
    positions: Literal["sine", "learned"] = option("sine", "the cells' positional encoding")
    width: int = option(256, "channels of everything but the backbone and BERT")
    heads: int = option(8, "attention heads of the encoder")
    feedforward: int = option(2048, "hidden channels of the encoder")
    encoder_layers: int = option(6, "transformer layers over the image")
    pre_norm: bool = option(False, "normalise before the encoder's branches, and once at its end")
    decoder_stages: int = option(6, "rounds that refine the box")
    decoder_heads: int = option(8, "attention heads of verification, context and decoder")
    decoder_feedforward: int = option(2048, "hidden channels of the decoder")
    offset_period: int = option(20, "in cells, of the fastest wave that encodes relative offsets")
    corner_output: bool = option(False, "the box head gives two corners, not a centre and a size")
    dropout: float = option(0.1, "everywhere, BERT included")
    verification: bool = option(True, "false drops verification and context, as in the ablation")
    verification_scale: float = option(1.0, "the first value of its learned peak")
    verification_sigma: float = option(0.5, "the first value of its learned width")
    verification_power: float = option(2.0, "the exponent on 1 - cosine")

    # Training
    batch_size: int = option(64, "the global batch of one update, whatever the hardware")
    epochs: int = option(90, "passes over the training set")
    start_epoch: int = option(0, "where the decay and the freezing begin; --epochs more follow")
    lr: float = option(1e-4, "AdamW's learning rate for all that is not pretrained")
    backbone_lr: float = option(1e-5, "the learning rate of backbone stages 2 to 4; 0 freezes them")
    encoder_lr: float = option(1e-5, "likewise, of DETR's projection and encoder")
    bert_lr: float = option(1e-5, "likewise, of BERT")
    weight_decay: float = option(1e-4, "on everything trainable")
    warmup_steps: int = option(0, "steps over which the learning rates rise from 0")
    lr_drop: int = option(60, "step decay: epochs between drops of the learning rates")
    lr_drop_factor: float = option(0.1, "what each drop multiplies them by")
    max_grad_norm: float = option(0.1, "clip the global batch's gradient to this norm; 0 disables")
    freeze: list[str] = option(list(PRETRAINED), "modules or parameters frozen at first, or `none`")
    freeze_epochs: int = option(10, "how long they are frozen")
    l1_weight: float = option(5.0, "of the box's L1 distance")
    giou_weight: float = option(2.0, "of 1 - GIoU")
    aux_loss: bool = option(True, "train every stage's box; false trains the last alone")
    crop: float | None = option(
        None, "probability of a crop (default: 0.5 on a benchmark, 0 on your own data)"
    )
    flip: float | None = option(
        None, "likewise of mirroring, which exchanges the English words left and right"
    )
    jitter: float = option(0.8, "probability of colour jitter")
    scale: bool = option(True, "shrink the image to between 70 and 100 percent of the canvas")
    shift: bool = option(True, "place it anywhere on the canvas")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split", "phrase", "image_root", "cache_dir"}
    HAS_DEFAULT_MODEL = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("val_size", "lr", "lr_drop", "demo_train", "demo_held_out")
        self.require_positive("top", "detector_lr")
        for name in ("threshold", "nms_iou"):
            if (getattr(self, name) or 0) > 1:
                raise UserError(f"--{name} lies between 0 and 1")
        for name in ("crop", "jitter", "flip"):
            if (getattr(self, name) or 0) > 1:
                raise UserError(f"--{name} is a probability, and cannot exceed 1")
        if self.shuffle_phrases and self.mode != "eval":
            raise UserError("--shuffle_phrases is for --mode eval")

    def layout(self) -> Layout:
        return Layout(self.dataset, self.image_root, self.box_format, self.relative_boxes)


def vltvg_loss(
    model: nn.Module, batch: dict[str, Any], frozen: frozenset[str], options: Options
) -> dict[str, Tensor]:
    """L1 and GIoU on each decoder stage's box. The `frozen` modules get no backward pass."""
    boxes = model(**data.augmented(batch), frozen=frozen)  # [stages, B, 4] as cx, cy, w, h
    if not options.aux_loss:
        boxes = boxes[-1:]
    return grounding_loss(boxes, batch["target"], options.l1_weight, options.giou_weight)


def detector_loss(
    model: nn.Module, batch: dict[str, Any], frozen: frozenset[str], options: Options
) -> dict[str, Tensor]:
    """Rank the right box first. A detector that is fine-tuned also learns to place and score it."""
    ranked = model(**batch["inputs"])  # K boxes and logits for each of B phrases
    rank = ranking_loss(ranked, batch["target"])
    if not options.finetune:
        return {"loss": rank}

    terms = detection_losses(ranked, batch["target"], options.l1_weight, options.giou_weight)
    box = options.l1_weight * terms["l1"] + options.giou_weight * terms["giou"]
    return {"loss": rank + terms["focal"] + box, "rank": rank, **terms}


LOSSES = {"vltvg": vltvg_loss, "detector": detector_loss}


def train(run: Run, options: Options, method: Method, source: str) -> None:
    # Data
    queries, val_queries = training_queries(run, options, method, source)
    run.provenance.baseline = data.mean_box(queries)  # the export remembers it

    # The model, its loss, and the samples as it takes them
    parts = method.for_training(run, options, queries, val_queries)
    train_set, val_set = parts.train_set, parts.val_set
    compute_loss = LOSSES[method.NAME]

    # The optimizer: a group for each part, marked `waits` if it is frozen at first
    waits = {group["name"]: group["waits"] for group in parts.groups}
    idle = idle_modules(parts.groups)
    optimizer = torch.optim.AdamW(parts.groups, weight_decay=options.weight_decay, fused=True)

    # The schedule: a warm-up and step decay, and 0 for a group while it is frozen
    steps_per_epoch, _ = run.length(train_set)

    def schedule(step: int) -> dict[str, float]:
        epoch = options.start_epoch + step // steps_per_epoch
        warmup = min(1, (step + 1) / max(1, options.warmup_steps))
        factor = warmup * options.lr_drop_factor ** (epoch // options.lr_drop)
        early = epoch < options.freeze_epochs
        return {name: 0.0 if early and waits[name] else factor for name in waits}

    # Unfreezing needs much more memory, so try such a step now, and not hours later.
    model, optimizer = run.prepare(parts.model, optimizer)
    if any(waits.values()):
        log.info(f"memory check: a step as it will be after epoch {options.freeze_epochs}")
        for batch in run.rehearsal(train_set, parts.collate):
            run.backward(compute_loss(model, batch, frozenset(), options))

    # The loop
    for step in run.steps(train_set, parts.collate, val_set):
        frozen = idle if options.start_epoch + step.epoch < options.freeze_epochs else frozenset()
        for batch in step:
            run.backward(compute_loss(model, batch, frozen, options))
        run.update(optimizer, schedule)

        if step.should_evaluate:
            mean_box = run.provenance.baseline
            run.report(evaluate(run, parts.grounder, val_set, options.val_split, mean_box))


def evaluate(
    run: Run, grounder: Grounder, dataset: data.ImageSet, split: str, mean_box: list[float] | None
) -> Evaluation:
    """Score each phrase's best box. `mean_box` is that of this data's training split, if any."""
    from recipes.vltvg import metrics  # the `evaluate` package takes seconds to import

    out = run.predictions(dataset, dataset.collate)
    with run.evaluating() as model:
        # Answer this process's phrases.
        answered = 0
        model_seconds = 0.0
        start = time.perf_counter()
        for _, batch in out.batches():
            loaded = time.perf_counter()
            for found in grounder.find(model, batch, dataset.queries):
                entry = {"query": found.number, "best": found.best(), "losses": found.for_losses}
                out.add(dataset.group_of[found.number], entry)
                answered += 1
            model_seconds += time.perf_counter() - loaded
        seconds = time.perf_counter() - start

        # Compare the answers of all processes with the ground truth.
        entries = sorted(out.rows(), key=lambda entry: entry["query"])
        queries = [dataset.queries[entry["query"]] for entry in entries]
        boxes = torch.tensor([entry["best"]["box"] for entry in entries], dtype=torch.float64)
        truths = torch.tensor([query.box for query in queries], dtype=torch.float64)
        ious = overlap(boxes, truths)[0].tolist()
        rows = [
            row_of(query, entry["best"]) | {"true_box": query.box, "iou": iou}
            for query, entry, iou in zip(queries, entries, ious, strict=True)
        ]

        # Draw a few.
        def draw(index: int) -> tuple[str, str, Image.Image]:
            query, number = queries[index], entries[index]["query"]
            found = grounder.recall(model, dataset, number, entries[index]["best"])
            picture = grounder.draw(query, found)
            if run.draws:
                budget = dataset.budget(number)
                rows[index]["picture"] = run.save_picture(index, query.name, picture, budget)
            return query.name, f"{query.phrase}: IoU {ious[index]:.2f}", picture

        badness = {index: 1 - iou for index, iou in enumerate(ious)}
        pictures = example_pictures(badness, draw) if run.is_main else []

    baseline, baseline_name = metrics.best_baseline(queries, mean_box, run.provenance.baseline)

    # The speed is that of this launch, which may have gone on after a stop.
    speed = sum(run.gather([answered])) / seconds
    return Evaluation(
        samples=len(rows),
        metrics=metrics.box_accuracy(boxes, truths),
        main="accuracy_0.5",
        higher_is_better=True,
        baseline=baseline,
        baseline_name=baseline_name,
        split=split,
        losses=grounder.losses(queries, [entry["losses"] for entry in entries]),
        predictions=rows,
        pictures=pictures,
        timings={"seconds": seconds, "model_seconds": model_seconds, "phrases_per_second": speed},
    )


def evaluate_split(run: Run, options: Options, method: Method, source: str) -> None:
    # The phrases to score
    splits = read_splits(options, source)
    if options.split == "trainval":
        splits["trainval"] = data.named(splits, "trainval", source)
    splitter = data.ImageSplitter(next(iter(splits.values())), options.skip_bad_samples)
    chosen = splitter.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    queries = checked(chosen.items, options.skip_bad_samples)

    split = chosen.split
    if options.shuffle_phrases:
        queries = data.shuffle_phrases(queries, options.seed)
        split += " (phrases shuffled)"

    # An export brings its baseline. Other weights need the training images opened, for their sizes.
    training = sound(chosen.training) if run.provenance.baseline is None else []
    mean_box = data.mean_box(training) if training else None

    grounder = method.open_for_use(run, options)
    dataset = grounder.dataset(queries)
    result = evaluate(run, grounder, dataset, split, mean_box)
    log.info(f"{result.samples} phrases on {len(dataset)} images: {describe(result.timings)}")
    run.report(result)


def predict(run: Run, options: Options, method: Method) -> None:
    queries = read_inputs(str(options.input), options.phrase, options.layout())
    queries = checked(queries, options.skip_bad_samples)
    grounder = method.open_for_use(run, options)
    dataset = grounder.dataset(queries)

    out = run.predictions(dataset, dataset.collate)
    with run.evaluating() as model:
        for _, batch in out.batches():
            for found in grounder.find(model, batch, queries, for_drawing=run.draws):
                number = found.number
                query = queries[number]
                kept = found.kept(options.top, options.threshold)
                row = row_of(query, found.best() | kept.listed())
                out.add(dataset.group_of[number], row | {"query": number})

                if run.draws:
                    picture = grounder.draw(query, kept)
                    budget = dataset.budget(number)
                    out.add_picture(number, query.name, picture, query.phrase, budget)

    # Rows come image by image, and a table may have had them in another order.
    rows = sorted(out.rows(), key=lambda row: row["query"])
    for row in rows:
        del row["query"]
    for row in rows[:20]:
        log.info(f"{row['image']}, {row['phrase']}: {summarise(row)}")
    run.write_predictions(rows, out.pictures())
    run.write_details("objects.csv", box_rows)


def row_of(query: Query, best: dict[str, Any]) -> dict[str, Any]:
    return {"image": query.name, "phrase": query.phrase, **best}


def read_splits(options: Options, source: str) -> Splits:
    splits = read_dataset(source, options.layout())
    sizes = ", ".join(f"{len(queries)} {split}" for split, queries in splits.items())
    log.info(f"data: {sizes} from {source}")
    return splits


def training_queries(
    run: Run, options: Options, method: Method, source: str
) -> tuple[list[Query], list[Query]]:
    """Return the checked queries to train on, and those to validate on."""
    splits = read_splits(options, source)
    method.check_start(options, splits)

    names = options.train_split, options.val_split
    queries, held_out = data.train_and_val(
        splits, names, source, options.val_size, options.skip_bad_samples
    )
    if options.val_split == options.train_split != "val":  # the user asks to see the fit
        return queries, held_out

    # Validation leaves out what the first weights were trained on.
    splitter = data.ImageSplitter(queries)
    return queries, splitter.unseen(held_out, options.val_split, run.provenance, queries)


def splits_to_check(options: Options, source: str) -> Splits:
    splits = read_dataset(source, options.layout())
    data.ImageSplitter(next(iter(splits.values()))).require_apart(splits, source)
    return splits


def as_trained(options: Options, method: Method, split: str, queries: list[Query]) -> data.Canvases:
    changes = Augmentation(crop=0, jitter=0, flip=0, scale=False, shift=False)
    if split == options.train_split:
        changes = method.augmentation(options, queries)
    return data.Canvases(checked(queries, skip_bad=True), options.image_size, changes)


def data_source(run: Run, options: Options) -> str:
    return run.data_source(demo.generate, options.demo_train, options.demo_held_out)


def read_options() -> tuple[Options, Method]:
    options = parse_options(Options, PRESETS)
    method = methods.choose(options)

    # The defaults of the training options are VLTVG's, so a detector takes a preset's.
    is_new_run = options.mode == "train" and "method" not in options.kept
    if method is methods.detector and is_new_run and options.config is None:
        preset = methods.usual_preset(options)
        options = parse_options(Options, PRESETS, ["--config", preset, *sys.argv[1:]])

    flags.check(options, method.NAME)
    return options, method


@script
def main() -> None:
    options, method = read_options()

    with Run(options) as run:
        match options.mode:
            case "train":
                train(run, options, method, data_source(run, options))
            case "eval":
                evaluate_split(run, options, method, data_source(run, options))
            case "predict":
                predict(run, options, method)
            case "check":
                read = partial(splits_to_check, options, data_source(run, options))
                check_data(run, read, partial(as_trained, options, method), draw_sample)
            case "export":
                model = method.open_model(run, options)
                export_onnx(run, export.graphs(model), partial(export.write_words, model))


if __name__ == "__main__":
    main()
