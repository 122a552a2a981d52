"""Count objects with LOCA, from a few example boxes or from none. docs/object_counting.md is the manual.

accelerate launch recipes/object_counting.py                                    # the demo
accelerate launch recipes/object_counting.py --config fsc147 --data FSC147/     # the paper's run
python recipes/object_counting.py --mode predict --weights RUN/best --input photo.jpg --boxes 10,20,50,70
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from accelerate.utils import send_to_device

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.options import RunOptions, option
from common.results import Evaluation, Picture
from common.run import Run
from common.samples import digest, require_split, usable
from common.splits import fitted
from recipes.loca import data, demo
from recipes.loca.checkpoint import build_model
from recipes.loca.loss import counting_loss, squared_errors
from recipes.loca.model import Exemplars, Loca, LocaConfig
from recipes.loca.pictures import draw_sample, overlay
from recipes.loca.readers import parse_boxes, read_dataset
from recipes.loca.scene import Scene, check, check_each

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.loca") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float = option(
        0.2, "images held out if the data has no validation split: a share or a count"
    )
    category: str | None = option(
        None, "which class of boxes to count, `all` or `each` (default: the model's)"
    )
    object_size: float | None = option(
        None, "an object's side in pixels of the picture, for labels without boxes"
    )
    boxes: list[str] = option(
        [], "exemplars to predict with, each x1,y1,x2,y2 in pixels, or a file of them"
    )
    exemplar_image: str | None = option(
        None, "the picture that --boxes are on (default: the first input)"
    )
    shared_exemplars: int = option(
        0, "evaluate every image with this many exemplars from training images"
    )
    demo_train: int = option(1600, "training scenes that `--data demo` generates")
    demo_held_out: int = option(100, "its validation scenes, and its test scenes")

    # Model
    backbone: str = option(
        "timm/resnet50.a1_in1k", "a ResNet's Hub id, file or URL; resnet18/34/50/101, swav or tiny"
    )
    pretrained_backbone: bool = option(
        True, "false starts the named architecture from random weights"
    )
    image_size: int = option(512, "pictures are stretched to a square of this side")
    reduction: int = option(8, "pixels per feature cell: 8 or 16")
    width: int = option(256, "channels of features and prototypes")
    heads: int = option(8, "attention heads")
    encoder_layers: int = option(3, "transformer layers over the image")
    adaptation_steps: int = option(3, "rounds that fit the prototypes to the image")
    kernel: int = option(3, "a prototype's side, in cells")
    pre_norm: bool = option(True, "normalise before each branch; false normalises after its sum")
    zero_shot: bool = option(False, "learn what to count, and use no boxes")
    num_exemplars: int = option(
        3, "the most boxes used per image; in zero-shot, the learned prototypes"
    )
    dropout: float = option(0.1, "in the encoder")

    # Training
    epochs: int = option(200, "passes over the training set")
    lr: float = option(1e-4, "AdamW's rate")
    backbone_lr: float = option(0.0, "the rate of backbone stages 2 to 4; 0 freezes them")
    weight_decay: float = option(1e-4, "on everything trainable")
    warmup_steps: int = option(0, "steps over which the rates rise from 0")
    lr_drop: int = option(300, "epochs between drops of the rates")
    lr_drop_factor: float = option(0.25, "what each drop multiplies them by")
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


def train(run: Run, options: Options, model: Loca, splits: dict[str, list[Scene]]) -> None:
    train_scenes = checked(options, splits, "train")
    splits["val"] = data.splitter_for(train_scenes).unseen(
        splits["val"], "val", run.provenance, train_scenes
    )
    train_set = data.CountingDataset(
        train_scenes,
        model.config,
        shown(options),
        augmentation(options, train_scenes),
        on_device=True,
    )

    # The export remembers what it counts, and the baseline for data without a training split.
    run.provenance.baseline = mean_count(train_scenes)
    run.provenance.facts["category"] = category_of(options, train_scenes)
    validation = Benchmark(
        run, options, model, checked(options, splits, "val"), train_scenes, "val"
    )
    steps_per_epoch, _ = run.length(train_set)

    model.backbone.requires_grad_(options.backbone_lr > 0)
    if options.pretrained_backbone and model.config.architecture != "tiny":
        model.backbone.conv1.requires_grad_(False)
        model.backbone.get_submodule("layer1").requires_grad_(False)
    counter = [
        parameter
        for name, parameter in model.named_parameters()
        if not name.startswith("backbone.")
    ]
    groups = [
        {"name": "counter", "params": counter, "lr": options.lr},
        {
            "name": "backbone",
            "params": list(model.backbone.parameters()),
            "lr": options.backbone_lr,
        },
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)

    def schedule(step: int) -> float:
        drops = step // steps_per_epoch // options.lr_drop
        return min(1, (step + 1) / max(1, options.warmup_steps)) * options.lr_drop_factor**drops

    model, optimizer = run.prepare(model, optimizer)
    for step in run.steps(train_set, data.collate, validation.dataset):
        step.batches = [data.augmented(batch) for batch in step.batches]
        objects = step.sum(batch["target"] for batch in step.batches)
        for batch in step:
            maps = model(**batch["inputs"], auxiliary=True)
            terms = counting_loss(
                squared_errors(maps, batch["target"]), objects, options.aux_weight
            )
            terms["mae"] = (maps[:, :1] - batch["target"]).sum(
                (1, 2, 3)
            ).abs().sum() / options.batch_size
            run.backward(terms, reduction="sum")
        run.update(optimizer, schedule)
        if step.should_evaluate:
            run.report(validation.score(run))


class Benchmark:
    """A split to score, with what the training images contribute: the baseline, and exemplars if they are shared."""

    def __init__(
        self,
        run: Run,
        options: Options,
        model: Loca,
        scenes: list[Scene],
        train_scenes: list[Scene],
        split: str,
    ) -> None:
        self.options, self.scenes, self.split = options, scenes, split
        own = mean_count(train_scenes) if train_scenes else None
        self.guess, self.guess_name = fitted(
            own, run.provenance.baseline, lambda: mean_count(scenes), "mean count"
        )
        self.shared = given_exemplars(options, model, [])
        if options.shared_exemplars:
            if options.zero_shot or self.shared:
                raise UserError(
                    "--shared_exemplars goes with neither a zero-shot model nor --boxes"
                )
            spread = data.spread_exemplars(train_scenes, options.shared_exemplars)
            self.shared = [
                dataclasses.replace(s, boxes=s.boxes[:1])
                for s in data.checked(spread, options.object_size, False)
            ]
        self.dataset = data.CountingDataset(
            scenes, model.config, 0 if self.shared else shown(options)
        )

    def score(self, run: Run) -> Evaluation:
        from recipes.loca.metrics import count_errors  # `evaluate` takes seconds to import

        out = run.predictions(
            self.dataset, data.collate, about=digest(scene.checksum for scene in self.shared)
        )
        with run.evaluating() as model:
            exemplars = data.describe(model, self.shared, run.device)
            for indices, batch in out.batches():
                maps = model(**batch["inputs"], exemplars=exemplars, auxiliary=True)
                counts, errors = (
                    maps[:, 0].sum((1, 2)).tolist(),
                    squared_errors(maps, batch["target"]).tolist(),
                )
                for index, count, squared in zip(indices, counts, errors, strict=True):
                    scene = self.scenes[index]
                    truth = float(len(scene.points))
                    row = {
                        "image": scene.name,
                        "category": scene.category,
                        "count": count,
                        "true_count": truth,
                    }
                    out.add(index, row | {"error": count - truth, "squared": squared})
            rows = dict(out.items())
            pictures = self.draw(run, model, exemplars, rows) if run.is_main else []

        counts, truths = ([row[key] for row in rows.values()] for key in ("count", "true_count"))
        errors = [row.pop("squared") for row in rows.values()]
        losses = counting_loss(
            torch.tensor(errors), torch.tensor(sum(truths)), self.options.aux_weight
        )
        return Evaluation(
            samples=len(rows),
            metrics=count_errors(counts, truths),
            main="mae",
            higher_is_better=False,
            baseline=count_errors([self.guess] * len(truths), truths),
            baseline_name=self.guess_name,
            split=self.split,
            losses={name: float(value) for name, value in losses.items()},
            predictions=list(rows.values()),
            pictures=pictures,
        )

    def draw(
        self, run: Run, model: Loca, exemplars: Exemplars | None, rows: dict[int, Any]
    ) -> list[Picture]:
        worst = sorted(rows, key=lambda index: -abs(rows[index]["error"]))
        pictures = []
        for section, indices in {"Samples": list(rows)[:6], "Worst": worst[:6]}.items():
            for index in indices:
                scene, row = self.scenes[index], rows[index]
                inputs = send_to_device(data.collate([self.dataset[index]])["inputs"], run.device)
                image = overlay(
                    scene, model(**inputs, exemplars=exemplars)[0, 0], self.dataset.num_exemplars
                )
                caption = f"counted {row['count']:.1f}, true {row['true_count']:.0f}"
                pictures.append(Picture(section, scene.name, caption, image))
                if run.draws:
                    row["picture"] = run.save_picture(index, scene.name, image, scene.image)
        return pictures


def evaluate(run: Run, options: Options, source: str) -> None:
    trained_on = run.provenance.facts.get("category")
    splits = read_dataset(source, options.category, trained_on)
    splitter = data.splitter_for(next(iter(splits.values())))
    chosen = splitter.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    model = run.prepare(build_model(options, options.backbone, options.pretrained_backbone))
    scenes = data.checked(chosen.items, options.object_size, options.skip_bad_samples)

    counted = category_of(options, scenes)
    if (
        options.zero_shot
        and counted
        and trained_on
        and counted != trained_on
        and options.category is None
    ):
        raise UserError(
            f"this model counts {trained_on}, and {source} has {counted}; --category {counted} scores that"
        )
    log.info(f"data: {len(scenes)} {chosen.split} from {source}")

    train_scenes = [scene for scene in chosen.training if not scene.problem]
    result = Benchmark(run, options, model, scenes, train_scenes, chosen.split).score(run)
    run.report(dataclasses.replace(result, protocol=f"class {counted}" if counted else ""))


def predict(run: Run, options: Options, model: Loca) -> None:
    scenes = usable(check_each(data.read_inputs(str(options.input))), options.skip_bad_samples)
    shared = given_exemplars(options, model, scenes)
    if not (options.zero_shot or shared) and (
        bare := [scene for scene in scenes if not len(scene.boxes)]
    ):
        raise UserError(
            f"{bare[0].where}: this model counts from examples; mark some with --boxes x1,y1,x2,y2"
        )
    if (
        shared and len(scenes) == 1 and options.exemplar_image is None
    ):  # on the picture itself: one pass will do
        scenes, shared = shared, []
    dataset = data.CountingDataset(
        scenes, model.config, 0 if options.zero_shot or shared else None, labelled=False
    )

    counted = run.provenance.facts.get("category") if options.zero_shot else None
    out = run.predictions(dataset, data.collate)
    with run.evaluating() as model:
        exemplars = data.describe(model, shared, run.device)
        for indices, batch in out.batches():
            for index, density in zip(
                indices, model(**batch["inputs"], exemplars=exemplars), strict=True
            ):
                scene, count = scenes[index], float(density.sum())
                out.add(
                    index,
                    {"image": scene.name, "count": count}
                    | ({"category": counted} if counted else {}),
                )
                if run.draws:
                    image = overlay(scene, density[0], dataset.num_exemplars)
                    out.add_picture(
                        index, scene.name, image, f"counted {count:.1f}", budget=scene.image
                    )

    for row in islice(out.rows(), 20):
        log.info(f"{row['image']}: {row['count']:.1f}")
    run.write_predictions(out.rows(), out.pictures())


def mean_count(scenes: Sequence[Scene]) -> float:
    return float(np.mean([len(scene.points) for scene in scenes]))


def category_of(options: Options, scenes: Sequence[Scene]) -> str:
    """Return the class that the scenes count: its name, `all`, `each`, or "" if the labels name none."""
    names = {scene.category for scene in scenes}
    return "each" if len(names) > 1 or options.category == "each" else names.pop()


def augmentation(options: Options, scenes: Sequence[Scene]) -> tuple[float, float, float]:
    # A user's objects may be told from others by the way they face.
    usual_flip = 0.5 if data.is_official(scenes) else 0.0
    return options.tiling, options.jitter, usual_flip if options.flip is None else options.flip


def shown(options: Options) -> int:
    return 0 if options.zero_shot else options.num_exemplars


def checked(options: Options, splits: dict[str, list[Scene]], split: str) -> list[Scene]:
    require_split(splits, split, options.data)
    return data.checked(splits[split], options.object_size, options.skip_bad_samples)


def as_trained(options: Options, split: str, scenes: list[Scene]) -> data.CountingDataset:
    scenes, config = (
        data.checked(scenes, options.object_size, True),
        LocaConfig(image_size=options.image_size, reduction=options.reduction),
    )
    chances = augmentation(options, scenes) if split == "train" else None
    return data.CountingDataset(scenes, config, shown(options), chances)


def given_exemplars(options: Options, model: Loca, inputs: Sequence[Scene]) -> list[Scene]:
    """Return the scene that holds --boxes, in a list that is empty if there are none."""
    if not options.boxes:
        if options.exemplar_image:
            raise UserError("--exemplar_image needs --boxes")
        return []
    if model.config.zero_shot:
        raise UserError("this model is zero-shot and cannot use --boxes")
    if options.exemplar_image is None and not inputs:
        raise UserError("outside --mode predict, --boxes needs --exemplar_image")
    scene = (
        inputs[0] if options.exemplar_image is None else data.read_inputs(options.exemplar_image)[0]
    )
    log.info(f"exemplars: --boxes on {scene.image}")
    return [
        check(
            dataclasses.replace(
                scene, boxes=parse_boxes(options.boxes), where=f"--boxes on {scene.image}"
            )
        )
    ]


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    with Run(options) as run:
        if options.mode == "predict":
            model = build_model(options, options.backbone, options.pretrained_backbone)
            return predict(run, options, run.prepare(model))
        source = str(options.data)
        if source == "demo":
            source = str(run.generated(demo.generate, options.demo_train, options.demo_held_out))
        if options.mode == "eval":
            return evaluate(run, options, source)
        read = functools.partial(
            data.read_splits, source, options.category, options.val_size, training=True
        )
        if options.mode == "check":
            return check_data(run, read, functools.partial(as_trained, options), draw_sample)
        splits = read()
        train(
            run,
            options,
            build_model(options, options.backbone, options.pretrained_backbone),
            splits,
        )


if __name__ == "__main__":
    main()
