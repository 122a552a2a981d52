"""Find the box that a phrase names, with VLTVG. docs/visual_grounding.md is the manual.

accelerate launch recipes/visual_grounding.py                                   # the demo
accelerate launch recipes/visual_grounding.py --config refcoco --data DATA/ --detr detr-r50-unc.pth  # the paper's run
python recipes/visual_grounding.py --mode predict --weights RUN/best --input photo.jpg --phrase "the dog on the left"
"""

import logging
import time
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import torch

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.monitor import describe
from common.options import RunOptions, option
from common.results import Evaluation, Picture
from common.run import Run
from common.splits import fitted
from recipes.vltvg import data, demo
from recipes.vltvg.boxes import overlap, to_canvas
from recipes.vltvg.checkpoint import STOCK_DETR, build_model
from recipes.vltvg.groups import PRETRAINED, idle_modules, parameter_groups
from recipes.vltvg.inference import answer
from recipes.vltvg.loss import grounding_loss
from recipes.vltvg.phrases import mirror
from recipes.vltvg.pictures import draw_sample, explain
from recipes.vltvg.query import Query, checked, sound
from recipes.vltvg.readers import COCO_BENCHMARKS, Layout, Splits, read_dataset, read_inputs
from recipes.vltvg.transforms import Augmentation

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.vltvg") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    dataset: str | None = option(
        None, "if --data holds several: unc, unc+, gref, gref_umd, referit or flickr"
    )
    image_root: str | None = option(None, "the folder of the pictures (default: near the labels)")
    box_format: Literal["xyxy", "xywh", "cxcywh"] | None = option(
        None, "where column names do not tell"
    )
    relative_boxes: bool = option(False, "boxes are fractions of their picture, not pixels")
    split: str | None = option(
        None, "for --mode eval, such as val or testA (default: test if there is one, or val)"
    )
    train_split: str = option("train", "the split to train on, such as trainval")
    val_split: str = option("val", "the split that picks the best model")
    val_size: float = option(
        0.1, "pictures held out if the data has no validation split: a share or a count"
    )
    shuffle_phrases: bool = option(
        False, "in --mode eval, give each box another's phrase, as a control"
    )
    phrase: list[str] = option([], "what to find in --mode predict; quote each phrase")
    demo_train: int = option(8000, "training phrases that `--data demo` generates")
    demo_held_out: int = option(400, "its validation phrases, and its test phrases")

    # Model
    backbone: str = option(
        "resnet50", "resnet50 or resnet101; with `--detr none` also resnet18, resnet34 or tiny"
    )
    detr: str | None = option(
        None, "a DETR file or Hub id to start from, or `none` (default: facebook's stock DETR)"
    )
    text_encoder: str = option(
        "google-bert/bert-base-uncased", "a BERT's Hub id or folder, or `tiny`, untrained"
    )
    text_layers: int = option(4, "how many of its last layers are averaged")
    max_tokens: int = option(40, "longer phrases are cut; this counts [CLS] and [SEP]")
    image_size: int = option(640, "the side of the square canvas")
    mask_padding: bool = option(False, "hide the canvas around the picture from attention")
    dilation: bool = option(
        False, "dilate the backbone's last stage, for cells of 16 pixels in place of 32"
    )
    positions: Literal["sine", "learned"] = option("sine", "the encoding of a cell's place")
    width: int = option(256, "channels of everything but the backbone and BERT")
    heads: int = option(8, "attention heads of the encoder")
    feedforward: int = option(2048, "hidden channels of the encoder")
    encoder_layers: int = option(6, "transformer layers over the picture")
    pre_norm: bool = option(False, "normalise before the encoder's branches, and once at its end")
    decoder_stages: int = option(6, "rounds that refine the box")
    decoder_heads: int = option(8, "attention heads of verification, context and decoder")
    decoder_feedforward: int = option(2048, "hidden channels of the decoder")
    offset_period: int = option(20, "in cells, of the fastest wave that encodes relative offsets")
    corner_output: bool = option(False, "the box head gives two corners, not a centre and a size")
    dropout: float = option(0.1, "everywhere, BERT included")

    # Training
    batch_size: int = option(64, "the global batch of one update, whatever the hardware")
    epochs: int = option(90, "passes over the training set")
    lr: float = option(1e-4, "AdamW's rate for all that is not pretrained")
    backbone_lr: float = option(
        1e-5, "the rate of backbone stages 2 to 4; 0 freezes them, like the next two"
    )
    encoder_lr: float = option(1e-5, "the rate of DETR's projection and encoder")
    bert_lr: float = option(1e-5, "the rate of BERT")
    weight_decay: float = option(1e-4, "on everything trainable")
    warmup_steps: int = option(0, "steps over which the rates rise from 0")
    lr_drop: int = option(60, "epochs between drops of the rates")
    lr_drop_factor: float = option(0.1, "what each drop multiplies them by")
    max_grad_norm: float = option(
        0.1, "clip the global batch's gradient to this L2 norm; 0 disables"
    )
    freeze: list[str] = option(
        list(PRETRAINED), "modules or parameters that wait for --freeze_epochs"
    )
    freeze_epochs: int = option(10, "how long they wait")
    l1_weight: float = option(5.0, "of the box's L1 distance")
    giou_weight: float = option(2.0, "of 1 - GIoU")
    aux_loss: bool = option(True, "train every stage's box; false trains the last alone")
    crop: float | None = option(
        None, "probability of a crop (default: 0.5 on a benchmark, 0 on your own data)"
    )
    jitter: float = option(0.8, "probability of colour jitter")
    flip: float | None = option(
        None, "likewise of mirroring, which exchanges the English words left and right"
    )
    scale: bool = option(True, "shrink the picture to between 70 and 100 percent of the canvas")
    shift: bool = option(True, "place it anywhere on the canvas")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split", "phrase", "image_root"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("val_size", "lr", "lr_drop", "demo_train", "demo_held_out")
        if name := next(
            (name for name in ("crop", "jitter", "flip") if (getattr(self, name) or 0) > 1), None
        ):
            raise UserError(f"--{name} is a probability, and cannot exceed 1")
        if self.shuffle_phrases and self.mode != "eval":
            raise UserError("--shuffle_phrases is for --mode eval")


def train(run: Run, options: Options, queries: list[Query], val_queries: list[Query]) -> None:
    vocabulary = (phrase for query in queries for phrase in (query.phrase, mirror(query.phrase)))
    model = build_model(options, options.detr, options.text_encoder, vocabulary)
    train_set = data.TrainingSet(queries, model, augmentation(options, queries), on_device=True)
    if options.val_split != options.train_split or options.val_split == "val":
        val_queries = data.Pictures(queries).unseen(
            val_queries, options.val_split, run.provenance, queries
        )
    run.provenance.baseline = data.mean_box(
        queries
    )  # the export remembers it, for data without a training split
    val_set = data.PictureSet(val_queries, model)
    steps_per_epoch, _ = run.length(train_set)

    if options.detr == "none" and not (options.weights or options.resume_from):
        model.backbone.calibrate(data.calibration_pixels(queries, model))
    if (
        options.detr != "none" and options.backbone != "tiny"
    ):  # as in DETR, pretrained early layers stay as they are
        for name in ("conv1", "layer1"):
            model.backbone.get_submodule(name).requires_grad_(False)
    rates = {
        "head": options.lr,
        "backbone": options.backbone_lr,
        "encoder": options.encoder_lr,
        "bert": options.bert_lr,
    }
    groups = parameter_groups(model, rates, options.freeze if options.freeze_epochs else [])
    waits, idle = {group["name"]: group["waits"] for group in groups}, idle_modules(groups)
    if all(waits.values()):
        raise UserError("--freeze leaves nothing to train in the first epochs")
    optimizer = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)

    def schedule(step: int) -> dict[str, float]:
        epoch = step // steps_per_epoch
        warmup = min(1, (step + 1) / max(1, options.warmup_steps))
        factor = warmup * options.lr_drop_factor ** (epoch // options.lr_drop)
        return {
            name: 0.0 if waiting and epoch < options.freeze_epochs else factor
            for name, waiting in waits.items()
        }

    def loss_of(batch: dict[str, Any], frozen: frozenset[str]) -> dict[str, torch.Tensor]:
        boxes = model(**data.augmented(batch), frozen=frozen)[0 if options.aux_loss else -1 :]
        return grounding_loss(boxes, batch["target"], options.l1_weight, options.giou_weight)

    model, optimizer = run.prepare(model, optimizer)
    if any(waits.values()):
        log.info(
            f"rehearsing a step as it will be after epoch {options.freeze_epochs}, to see that it fits in memory"
        )
        for batch in run.rehearsal(train_set, data.collate):
            run.backward(loss_of(batch, frozenset()))
    for step in run.steps(train_set, data.collate, val_set):
        for batch in step:
            run.backward(
                loss_of(batch, idle if step.epoch < options.freeze_epochs else frozenset())
            )
        run.update(optimizer, schedule)
        if step.should_evaluate:
            run.report(score(run, options, val_set, options.val_split, run.provenance.baseline))


def score(
    run: Run, options: Options, dataset: data.PictureSet, split: str, mean_box: list[float] | None
) -> Evaluation:
    """Score a split. `mean_box` is that of this data's training split, if it has one."""
    from recipes.vltvg.metrics import box_accuracy  # `evaluate` takes seconds to import

    out, answered, model_seconds = run.predictions(dataset, data.collate), 0, 0.0
    with run.evaluating() as model:
        start = time.perf_counter()
        for _, batch in out.batches():
            loaded = time.perf_counter()
            for one in answer(model, batch, dataset.queries):
                on_canvas = {"region": one.region.tolist(), "canvas_box": one.canvas_box.tolist()}
                out.add(
                    dataset.group_of[one.number],
                    {"query": one.number, "box": one.boxes[-1].tolist()} | on_canvas,
                )
                answered += 1
            model_seconds += time.perf_counter() - loaded
        seconds = time.perf_counter() - start

        found = sorted(out.rows(), key=lambda row: row["query"])
        queries = [dataset.queries[row["query"]] for row in found]
        truths = torch.tensor([query.box for query in queries], dtype=torch.float64)
        boxes = torch.tensor([row["box"] for row in found], dtype=torch.float64)
        ious, _ = overlap(boxes, truths)
        rows = [
            {
                "image": query.name,
                "phrase": query.phrase,
                "box": box,
                "true_box": query.box,
                "iou": iou,
            }
            for query, box, iou in zip(queries, boxes.tolist(), ious.tolist(), strict=True)
        ]

        spread = range(0, len(rows), max(1, len(rows) // 6))[:6]
        pictures = []
        for section, indices in {
            "Samples": spread,
            "Worst": ious.argsort(stable=True)[:6].tolist(),
        }.items():
            for index in indices if run.is_main else []:
                sample = dataset.sample([found[index]["query"]])
                (one,) = answer(model, data.collate([sample]), dataset.queries, attention=True)
                query, image = queries[index], explain(queries[index], one, dataset.canvas)
                pictures.append(
                    Picture(section, query.name, f"{query.phrase}: IoU {ious[index]:.2f}", image)
                )
                if run.draws:
                    rows[index]["picture"] = run.save_picture(
                        index, query.name, image, dataset.budget(one.number)
                    )

    sizes = torch.tensor([query.size for query in queries])
    target = to_canvas(
        truths, sizes, torch.tensor([row["region"] for row in found]), dataset.canvas
    )
    fractions = torch.tensor([[row["canvas_box"] for row in found]])
    losses = grounding_loss(fractions, target, options.l1_weight, options.giou_weight)
    guess, guess_name = fitted(
        mean_box, run.provenance.baseline, lambda: data.mean_box(queries), "mean box"
    )

    speed = (
        sum(run.gather([answered])) / seconds
    )  # of this launch, which may have gone on after a stop
    timings = {"seconds": seconds, "model_seconds": model_seconds, "phrases_per_second": speed}
    if options.mode == "eval":
        log.info(f"{len(rows)} phrases on {len(dataset)} pictures: {describe(timings)}")
    return Evaluation(
        samples=len(rows),
        metrics=box_accuracy(boxes, truths),
        main="accuracy_0.5",
        higher_is_better=True,
        baseline=box_accuracy(torch.tensor(guess, dtype=torch.float64) * sizes.tile(2), truths),
        baseline_name=guess_name,
        split=f"{split} (phrases shuffled)" if options.shuffle_phrases else split,
        losses={name: float(losses[name]) for name in ("loss", "l1", "giou")},
        predictions=rows,
        pictures=pictures,
        timings=timings,
    )


def evaluate(run: Run, options: Options, splits: Splits, source: str) -> None:
    if options.split == "trainval":
        splits = splits | {"trainval": data.named(splits, "trainval", source)}
    pictures = data.Pictures(next(iter(splits.values())), options.skip_bad_samples)
    chosen = pictures.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    queries = checked(chosen.items, options.skip_bad_samples)
    if options.shuffle_phrases:
        queries = data.shuffle_phrases(queries, options.seed)

    # An export brings its baseline. For other weights, the training images are opened to learn their sizes.
    mean_box = None
    if run.provenance.baseline is None and (training := sound(chosen.training)):
        mean_box = data.mean_box(training)
    model = run.prepare(build_model(options, options.detr, options.text_encoder))
    run.report(score(run, options, data.PictureSet(queries, model), chosen.split, mean_box))


def predict(run: Run, options: Options, layout: Layout) -> None:
    queries = checked(
        read_inputs(str(options.input), options.phrase, layout), options.skip_bad_samples
    )
    dataset = data.PictureSet(
        queries, run.prepare(build_model(options, options.detr, options.text_encoder))
    )
    out = run.predictions(dataset, data.collate)
    with run.evaluating() as model:
        for _, batch in out.batches():
            for one in answer(model, batch, queries, attention=run.draws):
                query = queries[one.number]
                found = {"image": query.name, "phrase": query.phrase, "box": one.boxes[-1].tolist()}
                out.add(dataset.group_of[one.number], found | {"query": one.number})
                if run.draws:
                    image = explain(query, one, dataset.canvas)
                    out.add_picture(
                        one.number, query.name, image, query.phrase, dataset.budget(one.number)
                    )

    rows = sorted(out.rows(), key=lambda row: row.pop("query"))  # a table may return to a picture
    for row in rows[:20]:
        log.info(f"{row['image']}, {row['phrase']}: {[round(value) for value in row['box']]}")
    run.write_predictions(rows, out.pictures())


def augmentation(options: Options, queries: list[Query]) -> Augmentation:
    # The benchmarks' phrases were learned under these. A user's may name a side or a neighbour in any words.
    usual = 0.5 if data.benchmark_of(queries) else 0.0
    crop, flip = (usual if chance is None else chance for chance in (options.crop, options.flip))
    return Augmentation(crop, options.jitter, flip, options.scale, options.shift)


def require_clean_start(options: Options, splits: Splits) -> None:
    """The stock DETR was trained on the images that RefCOCO evaluates on, so it is used there only by name."""
    if data.benchmark_of(next(iter(splits.values()))) not in COCO_BENCHMARKS or options.weights:
        return
    if options.detr is None and not options.resume_from:
        raise UserError(
            "the stock DETR was trained on this benchmark's evaluation images. Give --detr a file that was not, such "
            f"as the authors' detr-r50-unc.pth, or accept a marked score with --detr {STOCK_DETR['resnet50']}"
        )
    if options.detr in (None, *STOCK_DETR.values()):
        log.warning(
            "the stock DETR was trained on these evaluation images: scores do not compare with the paper's"
        )


def splits_to_check(source: str, layout: Layout) -> Splits:
    splits = read_dataset(source, layout)
    data.Pictures(next(iter(splits.values()))).require_apart(splits, source)
    return splits


def as_trained(options: Options, split: str, queries: list[Query]) -> data.Canvases:
    changes = (
        augmentation(options, queries)
        if split == options.train_split
        else Augmentation(0, 0, 0, False, False)
    )
    return data.Canvases(checked(queries, skip_bad=True), options.image_size, changes)


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    layout = Layout(options.dataset, options.image_root, options.box_format, options.relative_boxes)
    with Run(options) as run:
        if options.mode == "predict":
            return predict(run, options, layout)
        source = str(options.data)
        if source == "demo":
            source = str(run.generated(demo.generate, options.demo_train, options.demo_held_out))
        if options.mode == "check":
            return check_data(
                run,
                partial(splits_to_check, source, layout),
                partial(as_trained, options),
                draw_sample,
            )
        splits = read_dataset(source, layout)
        log.info(
            f"data: {', '.join(f'{len(queries)} {split}' for split, queries in splits.items())} from {source}"
        )
        if options.mode == "eval":
            return evaluate(run, options, splits, source)
        require_clean_start(options, splits)
        names = options.train_split, options.val_split
        train(
            run,
            options,
            *data.train_and_val(splits, names, source, options.val_size, options.skip_bad_samples),
        )


if __name__ == "__main__":
    main()
