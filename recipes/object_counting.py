"""Count and locate objects in images of any size. docs/object_counting.md is the manual.

python recipes/object_counting.py --mode predict --input a.jpg --boxes 9,9,50,70   # no training
accelerate launch recipes/object_counting.py --config quick --data my_images/      # five labelled
accelerate launch recipes/object_counting.py --config fsc147 --data FSC147/        # LOCA's paper
accelerate launch recipes/object_counting.py                                       # the demo
"""

import functools
import logging
import math
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common.annotations import Hints
from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.images import open_image
from common.onnx_export import export_onnx
from common.options import RunOptions, option
from common.results import Evaluation, example_pictures
from common.run import Run
from common.samples import digest, require_split, usable
from common.splits import fitted
from common.step import Step
from common.tables import is_table
from recipes.loca import data, demo, export, pictures
from recipes.loca.baselines import fit_baselines, hits_of, score_baselines
from recipes.loca.counts import Count, object_rows
from recipes.loca.loss import counting_loss, squared_errors
from recipes.loca.methods import choose_method, trainable
from recipes.loca.methods.base import Method, Trainable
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
    category: str | None = option(None, "class to count, `all` or `each` (default: the model's)")
    object_size: float | None = option(None, "an object's side in pixels (default: from labels)")
    box_format: Literal["xyxy", "xywh", "cxcywh"] | None = option(
        None, "what the four numbers of a table's `box` or `boxes` mean"
    )
    label_frame: Literal["upright", "stored"] | None = option(
        None, "labels were drawn after the images' EXIF rotation, or before (default: as they fit)"
    )
    boxes: list[str] = option([], "exemplars, each x1,y1,x2,y2 in pixels, or a file of them")
    exemplar_image: str | None = option(None, "what --boxes are on (default: the first input)")
    shared_exemplars: int = option(0, "score all images with this many training exemplars")
    demo_train: int = option(1600, "training scenes that `--data demo` generates")
    demo_held_out: int = option(100, "its validation scenes, and its test scenes")

    # Model
    method: Literal["loca", "points", "matching"] = option(
        "loca", "--weights knows its own, and with none, eval and predict use `matching`"
    )
    backbone: str = option(
        "timm/resnet50.a1_in1k",
        "a timm or transformers Hub id or folder, a ResNet's file or URL, swav or tiny; "
        "points and matching default to timm/resnet18.tv_in1k",
    )
    pretrained_backbone: bool = option(True, "false starts the backbone from random weights")
    num_exemplars: int = option(3, "the most boxes used per image; in zero-shot, prototypes")
    threshold: float | None = option(None, "a point's least confidence (default: the method's)")
    dropout: float = option(0.1, "in LOCA's encoder, or on the point head's features")

    # LOCA
    whole_image: bool = option(False, "see each image whole at any size, and never in tiles")
    save_density: bool = option(False, "in eval and predict, write density maps to density/")
    image_size: int = option(512, "images are stretched to a square of this side")
    reduction: int = option(8, "pixels per feature cell: 8 or 16")
    width: int = option(256, "channels of features and prototypes")
    heads: int = option(8, "attention heads")
    encoder_layers: int = option(3, "transformer layers over the image")
    adaptation_steps: int = option(3, "rounds that fit the prototypes to the image")
    kernel: int = option(3, "a prototype's side, in cells")
    pre_norm: bool = option(True, "normalise before each branch; false normalises after its sum")
    zero_shot: bool = option(False, "learn what to count, and use no boxes")
    backbone_lr: float = option(0.0, "the backbone's learning rate; 0 freezes it")
    aux_weight: float = option(0.3, "weight of the earlier adaptation steps' losses")
    tiling: float = option(0.5, "probability of a mosaic in training")
    shift: float | None = option(None, "probability of a cyclic shift (default: see the manual)")

    # Point head
    views: int = option(96, "augmented views whose features are cached; at least one per image")
    crops: int = option(800, "random crops of the views in an epoch")

    # Training
    epochs: int = option(200, "passes over the training set")
    lr: float = option(1e-4, "AdamW's learning rate")
    weight_decay: float = option(1e-4, "on everything trainable")
    warmup_steps: int = option(0, "steps over which the learning rates rise from 0")
    lr_schedule: Literal["step", "cosine"] = option("step", "the decay after the warm-up")
    lr_drop: int = option(300, "epochs between step decays of the learning rates")
    lr_drop_factor: float = option(0.25, "what each decay multiplies them by")
    max_grad_norm: float = option(0.2, "0 disables; equals the authors' 0.1 on their two GPUs")
    jitter: float = option(0.8, "probability of colour jitter")
    flip: float | None = option(None, "probability of mirroring (default: see the manual)")
    blank: float | None = option(None, "probability of a blank image (default: 0.05 on own data)")

    HAS_DEFAULT_MODEL = True
    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split", "save_density"}
    IN_FORMAT_1: ClassVar = {"flip": 0.5, "blank": 0.0, "shift": 0.0, "category": "commonest"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("val_size", "object_size", "demo_train", "demo_held_out")
        self.require_positive("lr", "lr_drop", "views", "crops", "num_exemplars")
        for name in ("threshold", "tiling", "jitter", "flip", "blank", "shift"):
            if (getattr(self, name) or 0) > 1:
                raise UserError(f"--{name} must be between 0 and 1")

    @property
    def hints(self) -> Hints:
        return Hints(self.box_format, self.label_frame)


def density_loss(model: nn.Module, batch: Any, step: Step, options: Options) -> dict[str, Tensor]:
    """LOCA's loss: the squared error of its density maps, for each object of the global batch."""
    maps = model(**batch["inputs"], auxiliary=True)  # [B, heads, H, W], the main head first
    target = batch["target"]  # [B, 1, H, W]
    errors = squared_errors(maps, target)  # [B, heads]
    objects = step.sum(part["target"] for part in step.batches)
    terms = counting_loss(errors, objects, options.aux_weight)

    miscounts = (maps[:, :1] - target).sum((1, 2, 3))  # only for the log
    return terms | {"mae": miscounts.abs().sum() / options.batch_size}


def point_loss(model: nn.Module, batch: Any, step: Step, options: Options) -> dict[str, Tensor]:
    """The point head's loss: the cross-entropy of its heat map, and of its confidence."""
    logits = model(batch["features"])  # [B, 2, h, w]
    errors = F.binary_cross_entropy_with_logits(logits.float(), batch["target"], reduction="none")
    heat, confidence = errors.mean((2, 3)).sum(0) / options.batch_size
    return {"loss": heat + confidence / 2, "heat_loss": heat, "confidence_loss": confidence}


# Each returns its micro-batch's part of the global batch's `loss`, and more terms for the log.
LOSSES = {"loca": density_loss, "points": point_loss}


def train(run: Run, options: Options, method: Trainable, splits: dict[str, list[Scene]]) -> None:
    # Data. The export remembers its objects' scale and class, and the baselines.
    train_scenes = checked(options, splits, "train", options.object_size)
    data.require_objects(train_scenes, options.data)
    train_set = method.training_set(run, train_scenes)
    if not (options.resume_from and run.provenance.baseline):
        run.provenance.baseline = fit_baselines(train_scenes, None)
    run.provenance.facts["category"] = data.category_of(train_scenes, options.category)

    splitter = data.splitter_for(train_scenes)
    splits["val"] = splitter.unseen(splits["val"], "val", run.provenance, train_scenes)
    val_scenes = checked(options, splits, "val", options.object_size or method.model.learned_size)
    validation = Evaluator(run, options, method, val_scenes, train_scenes)

    # Optimizer
    groups = method.parameter_groups(options.lr)
    optimizer = torch.optim.AdamW(groups, weight_decay=options.weight_decay, fused=True)

    # Schedule: a function of the steps done. Any torch or transformers scheduler can take its
    # place, if it also goes through `run.prepare`.
    steps_per_epoch, total_steps = run.length(train_set)
    schedule = functools.partial(lr_factor, options, steps_per_epoch, total_steps)

    # Loop
    compute_loss = LOSSES[options.method]
    model, optimizer = run.prepare(method.model, optimizer)
    for step in run.steps(train_set, method.collate, validation.dataset):
        step.batches = [method.finish(batch) for batch in step.batches]
        for batch in step:
            run.backward(compute_loss(model, batch, step, options), reduction="sum")
        run.update(optimizer, schedule)

        if step.should_evaluate:
            run.report(validation.evaluate(run, "val"))


class Evaluator:
    """Scenes to score, with what training images add: the baselines, and shared exemplars."""

    def __init__(
        self, run: Run, options: Options, method: Method, scenes: list[Scene], training: list[Scene]
    ) -> None:
        self.method = method
        self.scenes = scenes
        self.shared = shared_exemplars(options, method, [], training)
        self.dataset = method.inputs(scenes, self.shared, labelled=True)

        own = None
        if training and options.mode == "eval":
            own = fit_baselines(training, options.object_size or method.model.learned_size)
        baselines, remark = fitted(
            own, run.provenance.baseline, lambda: fit_baselines(scenes, None), name=""
        )
        scores = score_baselines(baselines, scenes)
        self.baselines = {name + remark: values for name, values in scores.items()}

    def evaluate(self, run: Run, split: str) -> Evaluation:
        from recipes.loca.metrics import count_scores, point_scores  # it takes seconds

        # Count, and match the points with the ground truth.
        out = run.predictions(self.dataset, list, digest(scene.checksum for scene in self.shared))
        with run.evaluating() as model:
            exemplars = self.method.describe(model, self.shared)
            for indices, batch in out.batches():
                answers = self.method.count(model, batch, exemplars)
                for index, found in zip(indices, answers, strict=True):
                    scene = self.scenes[index]
                    row = row_of(run, index, scene, found, scene.category)
                    out.add(index, row | verdict(scene, found) | {"errors": found.errors})
        rows = dict(out.items())

        # Scores
        def column(name: str) -> list[Any]:
            return [row[name] for row in rows.values()]

        counts, truths = column("count"), column("true_count")
        found_points = sum(map(len, column("points")))
        metrics = count_scores(counts, truths)
        metrics |= point_scores(sum(column("hits")), found_points, sum(truths))
        losses = self.method.losses([row.pop("errors") for row in rows.values()], truths)
        best = min(self.baselines, key=lambda name: self.baselines[name]["mae"])
        table = [
            {"baseline": name} | dict.fromkeys(metrics) | scores
            for name, scores in self.baselines.items()
        ]

        badness = {index: abs(row["error"]) for index, row in rows.items()}
        draw = functools.partial(self.draw, run, rows)
        return Evaluation(
            samples=len(rows),
            metrics=metrics,
            main="mae",
            higher_is_better=False,
            baseline=self.baselines[best],
            baseline_name=best,
            split=split,
            losses=losses,
            predictions=list(rows.values()),
            pictures=example_pictures(badness, draw) if run.is_main else [],
            tables={"Baselines": table},
            scatter=list(zip(column("image"), truths, counts, strict=True)),
        )

    def draw(self, run: Run, rows: dict[int, Any], index: int) -> tuple[str, str, Image.Image]:
        scene, row = self.scenes[index], rows[index]
        shown = 0 if self.shared else self.method.exemplars
        picture = pictures.compared(scene, row["points"], shown)
        if run.draws:
            row["picture"] = run.save_picture(index, scene.name, picture, scene.image)
        return scene.name, pictures.caption(row), picture


def evaluate(run: Run, options: Options, method: Method, source: str) -> None:
    # Choose the images that the model has not seen.
    run.prepare(method.model)
    trained_on = run.provenance.facts.get("category")
    splits = read_dataset(source, options.category, trained_on, options.hints)
    data.require_groups_apart(splits, source)
    splitter = data.splitter_for(next(iter(splits.values())))
    chosen = splitter.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    object_size = options.object_size or method.model.learned_size
    scenes = data.checked(chosen.items, object_size, options.skip_bad_samples)
    training = [scene for scene in chosen.training if not scene.problem]
    data.require_objects([*scenes, *training], source)
    log.info(f"data: {len(scenes)} {chosen.split} from {source}")
    if not method.rescale(options.object_size) and not any(map(data.is_dotted, chosen.items)):
        options.refuse_flags(["object_size"], "the labels have boxes")

    # Without exemplars, a model can count only the class that it was trained on.
    counted = data.category_of(scenes, options.category)
    is_other_class = counted and trained_on and counted != trained_on
    if is_other_class and not method.exemplars and options.category is None:
        raise UserError(
            f"this model counts {trained_on}, and {source} has {counted}; "
            f"--category {counted} scores that"
        )

    result = Evaluator(run, options, method, scenes, training).evaluate(run, chosen.split)
    result.protocol = f"class {counted}" if counted else ""
    run.report(result)
    run.write_details("objects.csv", object_rows)


def predict(run: Run, options: Options, method: Method) -> None:
    # What is counted, and at which scale
    run.prepare(method.model)
    category = None if method.exemplars else run.provenance.facts.get("category")
    if options.category != category:
        options.refuse_flags(["category"], "the exemplars or the training decide what is counted")
    if not method.rescale(options.object_size):
        options.refuse_flags(["object_size"], "this model does not count at a stored scale")

    # Images, and their exemplars
    inputs = read_inputs(str(options.input), options.hints)
    scenes = usable(check_each(inputs), options.skip_bad_samples)
    shared = shared_exemplars(options, method, scenes, [])
    if shared and len(scenes) == 1 and options.exemplar_image is None:
        scenes, shared = shared, []  # they are on the image itself, so one pass will do
    if "num_exemplars" in options.typed:
        scenes = data.first_boxes(scenes, options.num_exemplars)
        shared = data.first_boxes(shared, options.num_exemplars)
    uses_own_boxes = method.exemplars > 0 and not shared
    bare = [scene for scene in scenes if not len(scene.boxes)]
    if bare and uses_own_boxes:
        raise UserError(
            f"{bare[0].where}: this model counts from examples; mark some with --boxes x1,y1,x2,y2"
        )

    # Loop
    out = run.predictions(method.inputs(scenes, shared, labelled=False), list)
    with run.evaluating() as model:
        exemplars = method.describe(model, shared)
        for indices, batch in out.batches():
            for index, found in zip(indices, method.count(model, batch, exemplars), strict=True):
                scene = scenes[index]
                row = row_of(run, index, scene, found, category or None)
                out.add(index, row)
                if run.draws:
                    boxes = scene.boxes if uses_own_boxes else ()
                    picture = pictures.marked(open_image(scene.image), found.points, boxes)
                    out.add_picture(index, scene.name, picture, pictures.caption(row), scene.image)

    for row in islice(out.rows(), 20):
        log.info(f"{row['image']}: {round(row['count'], 1)}")
    run.write_predictions(out.rows(), out.pictures())
    run.write_details("objects.csv", object_rows)


def row_of(
    run: Run, index: int, scene: Scene, found: Count, category: str | None
) -> dict[str, Any]:
    """Return an image's row of predictions.jsonl, and write the density that it names."""
    row: dict[str, Any] = {"image": scene.name}
    if category is not None:
        row["category"] = category
    row |= found.as_row()
    if found.density is not None:
        row["density"] = pictures.save_density(run.output_dir, index, scene, found.density)
    return row


def verdict(scene: Scene, found: Count) -> dict[str, float]:
    truth = len(scene.points)
    hits = hits_of(found.points, scene)
    return {
        "true_count": float(truth),
        "error": found.total - truth,
        "hits": hits,
        "misses": truth - hits,
        "false_alarms": len(found.points) - hits,
    }


def lr_factor(options: Options, steps_per_epoch: int, total_steps: int, done: int) -> float:
    """Return the factor on the learning rates after `done` steps."""
    warm_up = min(1, (done + 1) / max(1, options.warmup_steps))
    if options.lr_schedule == "cosine":
        return warm_up * (1 + math.cos(math.pi * done / total_steps)) / 2
    decays = done // steps_per_epoch // options.lr_drop
    return warm_up * options.lr_drop_factor**decays


def checked(
    options: Options, splits: dict[str, list[Scene]], split: str, object_size: float | None
) -> list[Scene]:
    require_split(splits, split, options.data)
    scenes = data.checked(splits[split], object_size, options.skip_bad_samples)
    if not any(data.is_dotted(scene) for each in splits.values() for scene in each):
        options.refuse_flags(["object_size"], "the labels have boxes")
    return scenes


def as_trained(options: Options, split: str, scenes: list[Scene]) -> Any:
    """Return a split's samples for `--mode check` to draw."""
    scenes = data.checked(scenes, options.object_size, skip_bad=True)
    if split == "train":
        data.require_objects(scenes, options.data)
    return trainable(options).preview(options, scenes, augmented=split == "train")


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


def refuse_idle_flags(options: Options) -> None:
    """`choose_method` also refuses those of another method."""
    if options.mode != "eval":
        options.refuse_flags(["split"], "it chooses what --mode eval scores")
    if options.mode in ("train", "check"):
        options.refuse_flags(["save_density"], "it is for --mode eval and predict")
    if options.mode == "predict":
        options.refuse_flags(["shared_exemplars"], "give --boxes and --exemplar_image to predict")
    elif options.data != "demo":
        options.refuse_flags(["demo_train", "demo_held_out"], "it is for --data demo")
    if options.mode == "train" and options.weights:
        options.refuse_flags(["backbone"], "--weights has a backbone already")
    source = str(options.input if options.mode == "predict" else options.data)
    if source == "demo" or (options.mode == "predict" and not is_table(source)):
        options.refuse_flags(["box_format", "label_frame"], "it is for your own label files")
    if options.lr_schedule == "cosine":
        options.refuse_flags(["lr_drop", "lr_drop_factor"], "it is for --lr_schedule step")


def read_splits(options: Options, source: str) -> dict[str, list[Scene]]:
    is_new_run = options.resume_from is None
    return data.read_splits(
        source, options.category, options.val_size, True, is_new_run, options.hints
    )


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    refuse_idle_flags(options)
    with Run(options) as run:
        kind = choose_method(options)
        if options.mode not in ("predict", "export"):
            source = run.data_source(demo.generate, options.demo_train, options.demo_held_out)

        match options.mode:
            case "train":
                splits = read_splits(options, source)
                train(run, options, trainable(options)(options), splits)
            case "eval":
                evaluate(run, options, kind(options), source)
            case "predict":
                predict(run, options, kind(options))
            case "check":
                read = functools.partial(read_splits, options, source)
                build = functools.partial(as_trained, options)
                check_data(run, read, build, trainable(options).draw)
            case "export":
                export_onnx(run, export.graphs(kind(options)))


if __name__ == "__main__":
    main()
