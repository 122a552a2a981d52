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
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.options import RunOptions, option
from common.results import Evaluation, Picture
from common.run import Run
from common.samples import check_all, require_split
from recipes.loca import data, demo
from recipes.loca.checkpoint import build_model
from recipes.loca.loss import counting_loss, squared_errors
from recipes.loca.model import Loca, LocaConfig
from recipes.loca.pictures import draw_sample, overlay
from recipes.loca.readers import parse_boxes
from recipes.loca.scene import Scene, check

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.loca") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(None, "for --mode eval (default: test if there is one)")
    val_size: float = option(0.2, "images held out if the data has no validation split: a share or a count")
    category: str | None = option(None, "which class of boxes to count, `all` or `each` (default: the most frequent)")
    object_size: float | None = option(None, "an object's side in pixels of the picture, for labels without boxes")
    boxes: list[str] = option([], "exemplars to predict with, each x1,y1,x2,y2 in pixels, or a file of them")
    exemplar_image: str | None = option(None, "the picture that --boxes are on (default: the first input)")
    shared_exemplars: int = option(0, "evaluate every image with this many exemplars from training images")
    demo_train: int = option(1600, "training scenes that `--data demo` generates")
    demo_held_out: int = option(100, "its validation scenes, and its test scenes")

    # Model
    backbone: str = option("swav", "swav, resnet18/34/50/101 (ImageNet), a Hub id, a file, an address, or tiny")
    pretrained_backbone: bool = option(True, "false starts the named architecture from random weights")
    image_size: int = option(512, "pictures are stretched to a square of this side")
    reduction: int = option(8, "pixels per feature cell: 8 or 16")
    width: int = option(256, "channels of features and prototypes")
    heads: int = option(8, "attention heads")
    encoder_layers: int = option(3, "transformer layers over the image")
    adaptation_steps: int = option(3, "rounds that fit the prototypes to the image")
    kernel: int = option(3, "a prototype's side, in cells")
    pre_norm: bool = option(True, "normalise before each branch; false normalises after its sum")
    zero_shot: bool = option(False, "learn what to count, and use no boxes")
    num_exemplars: int = option(3, "the most boxes used per image; in zero-shot, the learned prototypes")
    dropout: float = option(0.1, "in the encoder")

    # Training
    epochs: int = option(200, "passes over the training set")
    lr: float = option(1e-4, "AdamW's rate")
    backbone_lr: float = option(0.0, "the rate of backbone stages 2 to 4; 0 freezes them")
    weight_decay: float = option(1e-4, "on everything trainable")
    warmup_steps: int = option(0, "steps over which the rates rise from 0")
    lr_drop: int = option(300, "epochs between drops of the rates")
    lr_drop_factor: float = option(0.25, "what each drop multiplies them by")
    max_grad_norm: float = option(0.2, "0 disables; the authors' 0.1 clips half of the gradient on their two GPUs")
    aux_weight: float = option(0.3, "weight of the earlier adaptation steps' losses")
    tiling: float = option(0.5, "probability of a mosaic")
    jitter: float = option(0.8, "probability of colour jitter")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("val_size", "object_size", "lr", "lr_drop", "demo_train", "demo_held_out")


def train(run: Run, options: Options, model: Loca, splits: dict[str, list[Scene]]) -> None:
    train_scenes = checked(options, splits, "train")
    augmentation = options.tiling, options.jitter
    train_set = data.CountingDataset(train_scenes, model.config, shown(options), augmentation, on_device=True)
    validation = Benchmark(options, model, checked(options, splits, "val"), train_scenes, "val")
    train_set.fingerprint += validation.dataset.fingerprint  # best scores compare only on the same images
    steps_per_epoch, _ = run.length(train_set)

    model.backbone.requires_grad_(options.backbone_lr > 0)
    if options.pretrained_backbone and model.config.architecture != "tiny":
        model.backbone.conv1.requires_grad_(False)
        model.backbone.get_submodule("layer1").requires_grad_(False)
    counter = [parameter for name, parameter in model.named_parameters() if not name.startswith("backbone.")]
    groups = [
        {"name": "counter", "params": counter, "lr": options.lr},
        {"name": "backbone", "params": list(model.backbone.parameters()), "lr": options.backbone_lr},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)

    def schedule(step: int) -> float:
        drops = step // steps_per_epoch // options.lr_drop
        return min(1, (step + 1) / max(1, options.warmup_steps)) * options.lr_drop_factor**drops

    model, optimizer = run.prepare(model, optimizer)
    for step in run.steps(train_set, data.collate):
        step.batches = [data.augmented(batch) for batch in step.batches]
        objects = step.sum(batch["target"] for batch in step.batches)
        for batch in step:
            maps = model(**batch["inputs"], auxiliary=True)
            terms = counting_loss(squared_errors(maps, batch["target"]), objects, options.aux_weight)
            terms["mae"] = (maps[:, :1] - batch["target"]).sum((1, 2, 3)).abs().sum() / options.batch_size
            run.backward(terms, reduction="sum")
        run.update(optimizer, schedule)
        if step.should_evaluate:
            run.report(validation.score(run))


class Benchmark:
    """A split to score, with what the training images contribute: the baseline, and exemplars if they are shared."""

    def __init__(
        self, options: Options, model: Loca, scenes: list[Scene], train_scenes: list[Scene], split: str
    ) -> None:
        self.options, self.scenes, self.split = options, scenes, split
        self.mean_count = float(np.mean([len(scene.points) for scene in train_scenes or scenes]))
        self.shared = given_exemplars(options, model, [])
        if options.shared_exemplars:
            if options.zero_shot or self.shared:
                raise UserError("--shared_exemplars goes with neither a zero-shot model nor --boxes")
            spread = data.spread_exemplars(train_scenes, options.shared_exemplars)
            self.shared = [
                dataclasses.replace(s, boxes=s.boxes[:1]) for s in data.checked(spread, options.object_size, False)
            ]
        self.dataset = data.CountingDataset(scenes, model.config, 0 if self.shared else shown(options))

    def score(self, run: Run) -> Evaluation:
        from recipes.loca.metrics import count_errors  # `evaluate` takes seconds to import

        with run.evaluating() as model:
            exemplars = data.describe(model, self.shared, run.device)
            scored: list[tuple[float, list[float]]] = []
            for batch in run.batches(self.dataset, data.collate):
                maps = model(**batch["inputs"], exemplars=exemplars, auxiliary=True)
                scored += zip(
                    maps[:, 0].sum((1, 2)).tolist(), squared_errors(maps, batch["target"]).tolist(), strict=True
                )
            counts, errors = map(list, zip(*run.gather(scored), strict=True))
            truths = [float(len(scene.points)) for scene in self.scenes]
            rows: list[dict[str, Any]] = [
                {
                    "image": scene.name,
                    "category": scene.category,
                    "count": count,
                    "true_count": truth,
                    "error": count - truth,
                }
                for scene, count, truth in zip(self.scenes, counts, truths, strict=True)
            ]
            worst = sorted(range(len(rows)), key=lambda index: -abs(rows[index]["error"]))
            pictures = []
            for section, indices in {"Samples": range(len(rows))[:6], "Worst": worst[:6]}.items():
                for index in indices if run.is_main else []:
                    inputs = data.collate([self.dataset[index]])["inputs"]
                    density = model(
                        **{name: value.to(run.device) for name, value in inputs.items()}, exemplars=exemplars
                    )
                    image = overlay(self.scenes[index], density[0, 0], self.dataset.num_exemplars)
                    caption = f"counted {counts[index]:.1f}, true {truths[index]:.0f}"
                    pictures.append(Picture(section, self.scenes[index].name, caption, image))
                    if self.options.mode == "eval":
                        rows[index]["picture"] = run.save_picture(index, self.scenes[index].name, image)
        losses = counting_loss(torch.tensor(errors), torch.tensor(sum(truths)), self.options.aux_weight)
        return Evaluation(
            samples=len(rows),
            metrics=count_errors(counts, truths),
            main="mae",
            higher_is_better=False,
            baseline=count_errors([self.mean_count] * len(truths), truths),
            baseline_name="mean count",
            split=self.split,
            losses={name: float(value) for name, value in losses.items()},
            predictions=rows,
            pictures=pictures,
        )


def predict(run: Run, options: Options, model: Loca) -> None:
    scenes = check_all(data.read_inputs(str(options.input)), check, options.skip_bad_samples)
    shared = given_exemplars(options, model, scenes)
    if not (options.zero_shot or shared) and (bare := [scene for scene in scenes if not len(scene.boxes)]):
        raise UserError(f"{bare[0].where}: this model counts from examples; mark some with --boxes x1,y1,x2,y2")
    if shared and len(scenes) == 1 and options.exemplar_image is None:  # on the picture itself: one pass will do
        scenes, shared = shared, []
    dataset = data.CountingDataset(scenes, model.config, 0 if options.zero_shot or shared else None, labelled=False)

    rows = []
    pictures: list[Picture] = []
    with run.evaluating() as model:
        exemplars = data.describe(model, shared, run.device)
        for batch in run.batches(dataset, data.collate):
            for index, density in zip(
                batch["index"].tolist(), model(**batch["inputs"], exemplars=exemplars), strict=True
            ):
                name, count = scenes[index].name, float(density.sum())
                image = overlay(scenes[index], density[0], dataset.num_exemplars)
                rows.append({"image": name, "count": count, "picture": run.save_picture(index, name, image)})
                if len(pictures) < 12:
                    pictures.append(Picture("Predictions", name, f"counted {count:.1f}", image))
    rows = run.gather(rows)
    for row in rows[:20]:
        log.info(f"{row['image']}: {row['count']:.1f}")
    run.write_predictions(rows, pictures)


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
    augmentation = (options.tiling, options.jitter) if split == "train" else None
    return data.CountingDataset(scenes, config, shown(options), augmentation)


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
    scene = inputs[0] if options.exemplar_image is None else data.read_inputs(options.exemplar_image)[0]
    log.info(f"exemplars: --boxes on {scene.image}")
    return [check(dataclasses.replace(scene, boxes=parse_boxes(options.boxes), where=f"--boxes on {scene.image}"))]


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
        read = functools.partial(data.read_splits, source, options.category, options.val_size, options.mode != "eval")
        if options.mode == "check":
            return check_data(run, read, functools.partial(as_trained, options), draw_sample)
        splits = read()
        model = build_model(options, options.backbone, options.pretrained_backbone)
        if options.mode == "train":
            return train(run, options, model, splits)
        split = options.split or next(name for name in ("test", "val", "train") if name in splits)
        train_scenes = [scene for scene in splits.get("train", []) if not scene.problem]
        benchmark = Benchmark(options, run.prepare(model), checked(options, splits, split), train_scenes, split)
        run.report(benchmark.score(run))


if __name__ == "__main__":
    main()
