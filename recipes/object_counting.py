"""Count objects, from a few example boxes or from none. docs/object_counting.md is the manual.

accelerate launch recipes/object_counting.py                                    # the demo
accelerate launch recipes/object_counting.py --config fsc147 --data FSC147/     # the paper's run
python recipes/object_counting.py --mode predict --weights RUN/best --input a.jpg --boxes 9,9,50,70
"""

import functools
import logging
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.options import RunOptions, option
from common.results import Evaluation, example_pictures
from common.run import Run
from common.samples import digest, require_split, usable
from common.splits import fitted
from common.step import Step
from recipes.loca import data, demo
from recipes.loca.checkpoint import build_model
from recipes.loca.loss import counting_loss, squared_errors
from recipes.loca.methods.base import Method
from recipes.loca.methods.loca import LocaMethod
from recipes.loca.model import LocaConfig
from recipes.loca.pictures import draw_sample, overlay
from recipes.loca.readers import read_dataset, read_inputs
from recipes.loca.scene import Scene, check_each

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.loca") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float = option(0.2, "fraction or number of images to hold out, without a val split")
    category: str | None = option(
        None, "the class to count, `all` or `each` (default: the model's)"
    )
    object_size: float | None = option(None, "an object's side in pixels, for labels without boxes")
    boxes: list[str] = option([], "exemplars, each x1,y1,x2,y2 in pixels, or a file of them")
    exemplar_image: str | None = option(None, "what --boxes are on (default: the first input)")
    shared_exemplars: int = option(0, "score all images with this many training exemplars")
    demo_train: int = option(1600, "training scenes that `--data demo` generates")
    demo_held_out: int = option(100, "its validation scenes, and its test scenes")

    # Model
    backbone: str = option(
        "timm/resnet50.a1_in1k", "a ResNet's Hub id, file or URL; resnet18/34/50/101, swav or tiny"
    )
    pretrained_backbone: bool = option(True, "false starts the backbone from random weights")
    image_size: int = option(512, "images are stretched to a square of this side")
    reduction: int = option(8, "pixels per feature cell: 8 or 16")
    width: int = option(256, "channels of features and prototypes")
    heads: int = option(8, "attention heads")
    encoder_layers: int = option(3, "transformer layers over the image")
    adaptation_steps: int = option(3, "rounds that fit the prototypes to the image")
    kernel: int = option(3, "a prototype's side, in cells")
    pre_norm: bool = option(True, "normalise before each branch; false normalises after its sum")
    zero_shot: bool = option(False, "learn what to count, and use no boxes")
    num_exemplars: int = option(3, "the most boxes used per image; in zero-shot, prototypes")
    dropout: float = option(0.1, "in the encoder")

    # Training
    epochs: int = option(200, "passes over the training set")
    lr: float = option(1e-4, "AdamW's learning rate")
    backbone_lr: float = option(0.0, "learning rate of backbone stages 2 to 4; 0 freezes them")
    weight_decay: float = option(1e-4, "on everything trainable")
    warmup_steps: int = option(0, "steps over which the learning rates rise from 0")
    lr_drop: int = option(300, "epochs between step decays of the learning rates")
    lr_drop_factor: float = option(0.25, "what each decay multiplies them by")
    max_grad_norm: float = option(
        0.2, "0 disables; the authors' 0.1 clips half of the gradient on their two GPUs"
    )
    aux_weight: float = option(0.3, "weight of the earlier adaptation steps' losses")
    tiling: float = option(0.5, "probability of a mosaic")
    jitter: float = option(0.8, "probability of colour jitter")
    flip: float | None = option(
        None, "probability of mirroring (default: 0.5 on a benchmark, 0 on your own data)"
    )

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split"}
    IN_FORMAT_1: ClassVar = {"flip": 0.5, "category": "commonest"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(
            "val_size", "object_size", "lr", "lr_drop", "demo_train", "demo_held_out"
        )


def density_loss(model: nn.Module, batch: Any, step: Step, options: Options) -> dict[str, Tensor]:
    """LOCA's loss: the squared error of its density maps, for each object of the global batch."""
    maps = model(**batch["inputs"], auxiliary=True)  # [B, heads, H, W], the main head first
    target = batch["target"]  # [B, 1, H, W]
    errors = squared_errors(maps, target)  # [B, heads]
    objects = step.sum(part["target"] for part in step.batches)
    terms = counting_loss(errors, objects, options.aux_weight)

    miscounts = (maps[:, :1] - target).sum((1, 2, 3))  # only for the log
    return terms | {"mae": miscounts.abs().sum() / options.batch_size}


def train(run: Run, options: Options, method: LocaMethod, splits: dict[str, list[Scene]]) -> None:
    # Data. The export remembers what it counts, and the baseline for data without a training split.
    model = method.model
    train_scenes = checked(options, splits, "train")
    splitter = data.splitter_for(train_scenes)
    splits["val"] = splitter.unseen(splits["val"], "val", run.provenance, train_scenes)
    chances = augmentation(options, train_scenes)
    train_set = data.CountingDataset(
        train_scenes, model.config, method.exemplars, chances, on_device=True
    )
    run.provenance.baseline = mean_count(train_scenes)
    run.provenance.facts["category"] = data.category_of(train_scenes, options.category)
    validation = Evaluator(run, options, method, checked(options, splits, "val"), train_scenes)

    # Optimizer
    groups = method.parameter_groups(options.lr, options.backbone_lr, options.pretrained_backbone)
    optimizer = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)

    # Schedule: a function of the steps done. Any torch or transformers scheduler can take its
    # place, if it also goes through `run.prepare`.
    steps_per_epoch, _ = run.length(train_set)
    schedule = functools.partial(lr_factor, options, steps_per_epoch)

    # Loop
    model, optimizer = run.prepare(model, optimizer)
    for step in run.steps(train_set, data.collate, validation.dataset):
        step.batches = [data.augmented(batch) for batch in step.batches]
        for batch in step:
            run.backward(density_loss(model, batch, step, options), reduction="sum")
        run.update(optimizer, schedule)

        if step.should_evaluate:
            run.report(validation.evaluate(run, "val"))


class Evaluator:
    """Scenes to score, with what training images add: the baseline, and shared exemplars."""

    def __init__(
        self, run: Run, options: Options, method: Method, scenes: list[Scene], training: list[Scene]
    ) -> None:
        self.method = method
        self.scenes = scenes
        self.shared = shared_exemplars(options, method, [], training)
        self.dataset = method.inputs(scenes, self.shared, labelled=True)
        own = mean_count(training) if training else None
        self.guess, self.guess_name = fitted(
            own, run.provenance.baseline, lambda: mean_count(scenes), "mean count"
        )

    def evaluate(self, run: Run, split: str) -> Evaluation:
        from recipes.loca.metrics import count_errors  # `evaluate` takes seconds to import

        def draw(index: int) -> tuple[str, str, Image.Image]:
            scene, row = self.scenes[index], rows[index]
            (found,) = self.method.count(model, [self.dataset[index]], shared)
            assert found.density is not None
            picture = overlay(scene, found.density, 0 if self.shared else self.method.exemplars)
            if run.draws:
                row["picture"] = run.save_picture(index, scene.name, picture, scene.image)
            return scene.name, f"counted {row['count']:.1f}, true {row['true_count']:.0f}", picture

        out = run.predictions(self.dataset, list, digest(s.checksum for s in self.shared))
        with run.evaluating() as model:
            shared = self.method.describe(model, self.shared)
            for indices, batch in out.batches():
                answers = self.method.count(model, batch, shared)
                for index, found in zip(indices, answers, strict=True):
                    scene = self.scenes[index]
                    truth = float(len(scene.points))
                    row = {"image": scene.name, "category": scene.category, "count": found.total}
                    row |= {"true_count": truth, "error": found.total - truth}
                    out.add(index, row | {"errors": found.errors})

            rows = dict(out.items())
            badness = {index: abs(row["error"]) for index, row in rows.items()}
            pictures = example_pictures(badness, draw) if run.is_main else []

        counts = [row["count"] for row in rows.values()]
        truths = [row["true_count"] for row in rows.values()]
        errors = [row.pop("errors") for row in rows.values()]
        return Evaluation(
            samples=len(rows),
            metrics=count_errors(counts, truths),
            main="mae",
            higher_is_better=False,
            baseline=count_errors([self.guess] * len(truths), truths),
            baseline_name=self.guess_name,
            split=split,
            losses=self.method.losses(errors, sum(truths)),
            predictions=list(rows.values()),
            pictures=pictures,
        )


def evaluate(run: Run, options: Options, source: str) -> None:
    # Choose the images that the model has not seen.
    trained_on = run.provenance.facts.get("category")
    splits = read_dataset(source, options.category, trained_on)
    splitter = data.splitter_for(next(iter(splits.values())))
    chosen = splitter.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    method = open_method(options)
    run.prepare(method.model)
    scenes = data.checked(chosen.items, options.object_size, options.skip_bad_samples)
    log.info(f"data: {len(scenes)} {chosen.split} from {source}")

    # Without exemplars, a model can count only the class that it was trained on.
    counted = data.category_of(scenes, options.category)
    is_other_class = counted and trained_on and counted != trained_on
    if is_other_class and not method.exemplars and options.category is None:
        raise UserError(
            f"this model counts {trained_on}, and {source} has {counted}; "
            f"--category {counted} scores that"
        )

    training = [scene for scene in chosen.training if not scene.problem]
    result = Evaluator(run, options, method, scenes, training).evaluate(run, chosen.split)
    result.protocol = f"class {counted}" if counted else ""
    run.report(result)


def predict(run: Run, options: Options, method: Method) -> None:
    # Images, and their exemplars
    scenes = usable(check_each(read_inputs(str(options.input))), options.skip_bad_samples)
    shared = shared_exemplars(options, method, scenes, [])
    if shared and len(scenes) == 1 and options.exemplar_image is None:
        scenes, shared = shared, []  # they are on the image itself, so one pass will do
    if "num_exemplars" in options.typed:
        scenes = data.first_boxes(scenes, options.num_exemplars)
        shared = data.first_boxes(shared, options.num_exemplars)
    bare = [scene for scene in scenes if not len(scene.boxes)]
    if bare and method.exemplars and not shared:
        raise UserError(
            f"{bare[0].where}: this model counts from examples; mark some with --boxes x1,y1,x2,y2"
        )
    category = None if method.exemplars else run.provenance.facts.get("category")
    if options.category != category:
        options.refuse_flags(["category"], "the exemplars or the training decide what is counted")

    out = run.predictions(method.inputs(scenes, shared, labelled=False), list)
    with run.evaluating() as model:
        exemplars = method.describe(model, shared)
        for indices, batch in out.batches():
            for index, found in zip(indices, method.count(model, batch, exemplars), strict=True):
                scene = scenes[index]
                row = {"image": scene.name, "count": found.total}
                if category:
                    row["category"] = category
                out.add(index, row)
                if run.draws and found.density is not None:
                    shown = None if method.exemplars and not shared else 0
                    picture = overlay(scene, found.density, shown)
                    caption = f"counted {found.total:.1f}"
                    out.add_picture(index, scene.name, picture, caption, budget=scene.image)

    for row in islice(out.rows(), 20):
        log.info(f"{row['image']}: {row['count']:.1f}")
    run.write_predictions(out.rows(), out.pictures())


def lr_factor(options: Options, steps_per_epoch: int, done: int) -> float:
    """Return the factor on the learning rates after `done` steps: a warm-up, and step decay."""
    warm_up = min(1, (done + 1) / max(1, options.warmup_steps))
    decays = done // steps_per_epoch // options.lr_drop
    return warm_up * options.lr_drop_factor**decays


def mean_count(scenes: list[Scene]) -> float:
    return float(np.mean([len(scene.points) for scene in scenes]))


def augmentation(options: Options, scenes: list[Scene]) -> tuple[float, float, float]:
    flip = options.flip
    if flip is None:  # a user's objects may be told from others by the way they face
        flip = 0.5 if data.is_official(scenes) else 0.0
    return options.tiling, options.jitter, flip


def checked(options: Options, splits: dict[str, list[Scene]], split: str) -> list[Scene]:
    require_split(splits, split, options.data)
    return data.checked(splits[split], options.object_size, options.skip_bad_samples)


def as_trained(options: Options, split: str, scenes: list[Scene]) -> data.CountingDataset:
    """Return a split's samples for `--mode check` to draw."""
    scenes = data.checked(scenes, options.object_size, skip_bad=True)
    config = LocaConfig(image_size=options.image_size, reduction=options.reduction)
    chances = augmentation(options, scenes) if split == "train" else None
    shown = 0 if options.zero_shot else options.num_exemplars
    return data.CountingDataset(scenes, config, shown, chances)


def shared_exemplars(
    options: Options, method: Method, inputs: list[Scene], training: list[Scene]
) -> list[Scene]:
    """Return the scenes whose boxes serve for all images: none, if each image has its own."""
    if options.boxes and not method.exemplars:
        raise UserError("this model is zero-shot and cannot use --boxes")
    given = data.given_exemplars(options.boxes, options.exemplar_image, inputs)
    if options.mode == "predict" or not options.shared_exemplars:
        return given
    if given or not method.exemplars:
        raise UserError("--shared_exemplars goes with neither a zero-shot model nor --boxes")
    spread = data.spread_exemplars(training, options.shared_exemplars)
    return data.first_boxes(data.checked(spread, options.object_size, skip_bad=False), 1)


def open_method(options: Options) -> LocaMethod:
    model = build_model(options, options.backbone, options.pretrained_backbone)
    return LocaMethod(model, options.aux_weight)


def refuse_idle_flags(options: Options) -> None:
    if options.mode != "eval":
        options.refuse_flags(["split"], "it chooses what --mode eval scores")
    if options.mode == "predict":
        options.refuse_flags(["shared_exemplars"], "give --boxes and --exemplar_image to predict")
        options.refuse_flags(["object_size"], "it is for labels")
    if options.mode == "train" and options.weights:
        options.refuse_flags(["backbone"], "--weights has a backbone already")
    if options.mode != "predict" and options.data != "demo":
        options.refuse_flags(["demo_train", "demo_held_out"], "it is for --data demo")


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    refuse_idle_flags(options)
    with Run(options) as run:
        if options.mode != "predict":
            source = run.data_source(demo.generate, options.demo_train, options.demo_held_out)
            read = functools.partial(
                data.read_splits, source, options.category, options.val_size, training=True
            )

        match options.mode:
            case "train":
                splits = read()
                train(run, options, open_method(options), splits)
            case "eval":
                evaluate(run, options, source)
            case "predict":
                method = open_method(options)
                run.prepare(method.model)
                predict(run, options, method)
            case "check":
                check_data(run, read, functools.partial(as_trained, options), draw_sample)


if __name__ == "__main__":
    main()
