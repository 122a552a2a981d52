"""Learn depth from stereo pairs or video, without depth labels. docs/depth_estimation.md is the manual.

accelerate launch recipes/depth_estimation.py                                              # the demo
accelerate launch recipes/depth_estimation.py --config monodepth2_stereo --data KITTI/     # a paper's run
python recipes/depth_estimation.py --mode predict --weights RUN/best --input photo.jpg
"""

import dataclasses
import logging
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import torch

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.files import remove, write_json
from common.options import RunOptions, option
from common.results import Evaluation, file_stem
from common.run import Run
from common.samples import check_all, digest
from recipes.smde import data, demo, outputs, pictures
from recipes.smde.checkpoint import build_model, describe_imagenet, keep_perceptual, load_perceptual
from recipes.smde.cost import measure_cost
from recipes.smde.frame import Frame, check, check_with_truth, inspect_pictures
from recipes.smde.inference import camera_factor, estimate
from recipes.smde.loss import Perceptual
from recipes.smde.metrics import resize
from recipes.smde.model import TRAINING_SIZE, DepthModel
from recipes.smde.readers import Reading, read_data, read_inputs, read_splits, trained_on_all_of
from recipes.smde.scoring import Benchmark, Scoring
from recipes.smde.splits import FrameSplitter
from recipes.smde.stages import Plan, read_weights
from recipes.smde.transforms import Augmentation, to_floats

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.smde") / "presets"))
Part = TypeVar("Part")


@dataclass
class Options(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    train_list: str | None = option(
        None, "a benchmark's split list (default: train_list.txt in --data)"
    )
    val_list: str | None = option(None, "likewise, for validation")
    test_list: str | None = option(None, "likewise, for the test")
    val_size: float = option(
        0.1, "sequences held out if the data has no validation split: a share or a count"
    )
    extra_data: list[str] = option([], "more datasets, whose training splits are appended")
    train_on_test_drives: bool = option(
        False, "KITTI without lists: train on Eigen's test drives too"
    )
    camera: str | None = option(
        None, "a camera file for your own pictures (default: the nearest camera.yaml)"
    )
    frame_stride: int = option(
        1, "frames between a picture and its neighbours; raise it for slow motion"
    )
    kitti_camera: Literal["niantic", "fixed", "corrected", "calibrated"] = option(
        "niantic", "see the manual"
    )
    improved_truth: str | None = option(
        None, "KITTI's annotated-depth folder, to score in place of the laser scans"
    )
    cache_dir: str | None = option(
        None, "keep decoded training frames here, to skip decoding in later epochs"
    )
    demo_train: int = option(240, "training scenes that `--data demo` generates")
    demo_frames: int = option(3, "frames of each")
    demo_held_out: int = option(40, "its validation scenes, and its test scenes")

    # Model
    method: str = option(
        "monodepth2", "a file of recipes/smde/methods; its preset has its paper's settings"
    )
    backbone: str | None = option(
        None, "resnet18/34/50/101, swin_t/s, a Hub id, a file, an address, or tiny"
    )
    pretrained_backbone: bool = option(
        True, "false starts the named architecture from random weights"
    )
    height: int | None = option(None, "pictures are resized to this (default: the method's)")
    width: int | None = option(None, "likewise")
    freeze_norm: bool = option(False, "keep batch-norm statistics as they are")
    supervision: Literal["mono", "stereo", "mono+stereo"] = option(
        "mono", "Monodepth2: video, pairs, or both"
    )
    variant: Literal["niantic", "toolbox"] = option(
        "niantic", "Monodepth2: whose pose input and loss to follow"
    )
    min_depth: float = option(0.1, "Monodepth2: the least depth, in units of ten baselines")
    max_depth: float = option(100.0, "Monodepth2: the greatest")
    levels: int = option(49, "SDFA-Net, TiO-Depth: disparities that a pixel chooses between")
    min_disparity: float = option(2.0, "the least of them, in pixels at --width")
    max_disparity: float = option(300.0, "the greatest")
    drop_path: float = option(0.3, "stochastic depth of Swin's last block")
    method_settings: list[str] = option(
        [], "name=value, for entries of a method's config that have no option here"
    )

    # Training. Epochs count from 1.
    batch_size: int = option(12, "the global batch of one update, whatever the hardware")
    epochs: int = option(20, "passes over the training set")
    first_epoch: int = option(1, "start the schedules at this epoch, to continue from --weights")
    lr: float = option(1e-4, "Adam's rate")
    beta1: float = option(0.9, "its first beta")
    weight_decay: float = option(0.0, "decoupled, as in AdamW")
    lr_drops: list[int] = option([15], "the rates drop after each of these epochs")
    lr_drop_factor: float = option(0.1, "what each drop multiplies them by")
    stereo_epoch: int = option(21, "TiO-Depth: the stereo stage starts here")
    distill_epoch: int = option(26, "SDFA-Net, TiO-Depth: distillation starts here")
    stereo_lr_drops: list[int] = option(
        [], "that stage's own drops (default: --lr_drops from its start on)"
    )
    distill_lr_drops: list[int] = option([], "likewise")
    shared_lr_factor: float = option(
        0.1, "TiO-Depth: on the shared decoder's rate in those two stages"
    )
    loss_weights: list[str] = option([], "name=weight, in place of the paper's; 0 removes a term")
    vgg: str = option(
        "vgg19", "ImageNet VGG-19 for the perceptual terms: a file, a Hub id or an address"
    )
    automask: bool = option(True, "Monodepth2: ignore pixels that match best unwarped")
    min_reprojection: bool = option(True, "Monodepth2: take each pixel's best source, not the mean")
    tie_noise: float = option(1e-5, "Monodepth2: breaks ties in that mask")
    mirror: Literal["flip", "swap", "none"] = option(
        "flip", "for half of the samples; swap also exchanges the views"
    )
    colour: Literal["jitter", "gamma", "none"] = option(
        "jitter", "Niantic's recolouring, or the toolbox's"
    )
    crop_height: int | None = option(None, "train on random crops of zoomed pictures")
    crop_width: int | None = option(None, "likewise")
    min_zoom: float = option(0.75, "before such a crop")
    max_zoom: float = option(1.5, "likewise")
    picture_every: int = option(
        1000, "steps between picture grids, after one at step 1; 0 draws none"
    )
    picture_tiles: list[str] = option(
        pictures.TILES, "what a grid shows; the manual lists the names"
    )

    # Evaluation and prediction
    output: str | None = option(None, "which of the model's outputs to use (default: the paper's)")
    protocol: str | None = option(
        None, "which pixels count, such as kitti or kitti_niantic (default: the data's)"
    )
    median_scaling: bool | None = option(
        None, "to the truth's (default: if not in metres)", nargs="?", const=True
    )
    post_processing: Literal["none", "flip", "edge", "multiscale"] = option(
        "none", "blend with a mirrored pass"
    )
    best_metric: str | None = option(
        None, "picks the best models (default: abs_rel, or colour_rmse without truth)"
    )
    stored_depth: str | None = option(
        None, "evaluate these `.npy` maps, matched by name or order, in place of a model"
    )
    cost_seconds: float = option(
        0.0, "outside training: write cost.json, timing each output for at most this long"
    )
    right: str | None = option(None, "the right views of --input, for the stereo output")
    save_depth: bool = option(True, "write each prediction as a float32 `.npy`")
    save_depth_png: bool = option(True, "write each prediction as a 16-bit PNG")
    point_cloud: bool = option(False, "also write a PLY file for each prediction")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {
        "split",
        "cache_dir",
        "picture_every",
        "picture_tiles",
    }
    FREE_ON_RESUME |= {"save_depth", "save_depth_png"}
    IN_FORMAT_1: ClassVar = {"train_on_test_drives": True}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(
            "val_size", "frame_stride", "lr", "first_epoch", "min_zoom", "crop_height", "crop_width"
        )
        self.require_positive("demo_train", "demo_frames", "demo_held_out")
        if self.beta1 >= 1:
            raise UserError("--beta1 must be below 1")
        if self.stored_depth and (
            self.mode != "eval" or self.weights not in (None, self.stored_depth)
        ):
            raise UserError("--stored_depth goes with --mode eval, and without --weights")
        self.weights = self.stored_depth or self.weights

    def part(self, kind: type[Part], **more: Any) -> Part:
        """Return the dataclass `kind`, filled with the options of the same names."""
        names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        return kind(
            **{name: value for name, value in self.as_dict().items() if name in names} | more
        )


def train(run: Run, options: Options, splits: dict[str, list[Frame]]) -> None:
    model = build_model(options, data.usual_camera(splits["train"]))
    weights = read_weights(model.loss_weights, options.loss_weights)
    vgg = perceptual_network(run, options, weights)
    plan = options.part(
        Plan, weights=weights, perceptual=vgg and run.backend.autocast()(vgg.forward)
    )

    frames = data.checked(splits["train"], model.needs().sources, options.skip_bad_samples)
    cache = Path(options.cache_dir).expanduser() if options.cache_dir else None
    train_set = data.TrainingSet(
        frames,
        model.config,
        model.needs(),
        options.part(Augmentation),
        cache,
        on_device=True,
        validation=splits["val"],
    )

    # The export remembers the pictures that its metres hold for, and the baseline for data without a training split.
    size = {TRAINING_SIZE: data.usual_size(frames, model.config.camera)}
    model.provenance.facts |= size
    run.provenance.facts |= size
    held_out = splits["val"]
    if options.weights and not options.allow_overlap:
        held_out = FrameSplitter(held_out).unseen(held_out, "val", run.provenance, splits["train"])
    validation = Benchmark(held_out, "val", model, options.part(Scoring), frames)
    run.provenance.baseline = validation.training_baseline or None

    stages = model.stages(plan)
    optimizers = [
        stage.optimizer(options.lr, options.beta1, options.weight_decay) for stage in stages
    ]
    model, *optimizers = run.prepare(model, *optimizers)
    for group in (group for optimizer in optimizers[1:] for group in optimizer.param_groups):
        group["lr"] = 0.0  # for the log, until their stage begins

    for step in run.steps(train_set, validation=validation.dataset):
        epoch = options.first_epoch + step.epoch
        for stage, optimizer in zip(stages, optimizers, strict=True):
            if (
                epoch >= stage.start
            ):  # each stage ends with its update, which the next one then sees
                for batch in step:
                    run.backward(stage.loss(model, to_floats(batch), epoch))
                run.update(optimizer, stage.schedule(epoch, options.lr_drop_factor))

        every = options.picture_every
        if (
            run.is_main
            and step.batches
            and every
            and (step.number == 1 or step.number % every == 0)
        ):
            run.save_picture(
                step.number,
                "training",
                pictures.training_grid(step.batches[0], options.picture_tiles),
            )
        if step.should_evaluate:
            with run.evaluating() as plain:
                result = score(run, validation, plain)
            run.report(result)


def perceptual_network(run: Run, options: Options, weights: dict[str, float]) -> Perceptual | None:
    """Return VGG-19 if the loss needs it. No checkpoint holds it, so the run keeps a copy to resume with."""
    kept = run.output_dir / "perceptual" / f"{digest([options.vgg])}.safetensors"
    if options.resume_from and kept.is_file():
        return load_perceptual(str(kept), weights, run.device)

    vgg = load_perceptual(options.vgg, weights, run.device)
    if vgg is not None:
        run.provenance.facts["perceptual loss"] = describe_imagenet(options.vgg)
        if run.is_main:
            keep_perceptual(vgg, kept)
    return vgg


def score(run: Run, benchmark: Benchmark, model: DepthModel | None) -> Evaluation:
    out = run.predictions(benchmark.dataset, data.collate, about=benchmark.about())
    for _, batch in out.batches():
        for row in benchmark.score(model, batch):
            out.add(row["index"], row)
    return benchmark.evaluation(model, list(out.rows()), run.device, draw=run.is_main)


def evaluate(run: Run, options: Options, source: str) -> None:
    # An export that lists no training samples is judged by its run's options.
    saw_all = run.provenance.samples is None and trained_on_all_of(source, str(options.weights))
    saw_all = saw_all and not options.stored_depth
    reading = options.part(Reading, train_on_test_drives=options.train_on_test_drives or saw_all)
    with run.accelerator.main_process_first():  # it unpacks the videos
        splits = read_data(source, reading, run.output_dir / "video_frames")

    splitter = FrameSplitter(next(iter(splits.values())))
    chosen = splitter.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    if saw_all and chosen.split == "test":
        raise UserError(
            f"the model was trained on {source} without split lists, test drives included"
        )
    log.info(f"data: {len(chosen.items)} {chosen.split} from {source}")

    model = None if options.stored_depth else open_for_use(run, options)
    scoring = options.part(Scoring)
    benchmark = Benchmark(
        chosen.items, chosen.split, model, scoring, chosen.training, run.provenance.baseline
    )
    with run.evaluating() if model else torch.no_grad():
        result = score(run, benchmark, model)

    drawn = {picture.name: picture.image for picture in result.pictures if run.draws}
    inputs = {frame.name: frame.image for frame in benchmark.frames}
    for index, row in enumerate(result.predictions):
        if (name := row["image"]) in drawn:
            row["picture"] = run.save_picture(index, name, drawn[name], budget=inputs[name])
    if model:
        write_cost(run, options, model)
    run.report(result)


def predict(run: Run, options: Options) -> None:
    model = open_for_use(run, options)
    scratch = run.output_dir / f".table_pictures_{run.accelerator.process_index}"
    skip_bad = options.skip_bad_samples
    frames = read_inputs(
        str(options.input), options.right, options.camera, scratch, skip_bad, in_order=True
    )

    mirrored = options.post_processing != "none"
    output = model.usable_output(
        options.output, paired=all(frame.other for frame in frames) and not mirrored
    )
    if options.right and output != "stereo":
        raise UserError(
            f"--right needs a stereo output, without --post_processing; `{output}` sees one picture"
        )
    sources = ["other"] if output == "stereo" else []
    frames = check_all(
        frames,
        partial(check, sources=sources, inspected=inspect_pictures(frames, sources)),
        skip_bad,
    )
    factors = [camera_factor(model, frame.camera, output, exact=True) for frame in frames]
    budgets = outputs.picture_budgets(frames)
    warn_of_guesses(options, model, frames, output)

    dataset = data.EvaluationSet(frames, (model.config.height, model.config.width), sources)
    out = run.predictions(dataset, data.collate)
    if options.save_depth or options.save_depth_png or options.point_cloud:
        run.folder("depth")  # claimed before several processes write there
    run.accelerator.wait_for_everyone()

    with run.evaluating():
        for indices, batch in out.batches():
            views = to_floats(batch)
            depths = estimate(
                model, views["image"], views.get("other"), output, options.post_processing
            )
            for index, depth in zip(indices, depths[:, 0], strict=True):
                frame = frames[index]
                row = write_outputs(
                    run, options, model, index, frame, factors[index] * depth, output
                )
                out.add(index, row)
                if run.draws and budgets[index]:
                    caption = f"median depth {row['median_depth']:.3g} ({row['unit']})"
                    out.add_picture(
                        index,
                        frame.name,
                        pictures.coloured_depth(depth, frame.size),
                        caption,
                        budgets[index],
                    )

    write_cost(run, options, model)
    run.write_predictions(out.rows(), out.pictures())
    remove(scratch)


def write_outputs(
    run: Run,
    options: Options,
    model: DepthModel,
    index: int,
    frame: Frame,
    depth: torch.Tensor,
    output: str,
) -> dict[str, Any]:
    """Write depth [h, w] at the frame's own size, and return its row."""
    depth, stem = resize(depth, frame.size[::-1]), file_stem(index, frame.name)
    unit, camera = model.unit_for(frame.size, frame.camera, output), frame.camera
    row: dict[str, Any] = {"image": frame.name, "output": output, "camera": "given"}
    if camera is None:
        camera = model.config.camera if model.has_training_shape(frame.size) else None
        row["camera"] = "assumed" if camera else "unknown"

    if (
        unit == "metres" and camera and camera.baseline
    ):  # over depth, this is the disparity in pixels
        row["focal_baseline"] = camera.fx * frame.size[0] * camera.baseline
    if options.point_cloud and camera:
        row["point_cloud"] = outputs.write_point_cloud(
            run.output_dir, stem, depth, frame.open(frame.image), camera
        )
    return row | outputs.write_depth(
        run.output_dir, stem, depth, unit, options.save_depth, options.save_depth_png
    )


def warn_of_guesses(options: Options, model: DepthModel, frames: list[Frame], output: str) -> None:
    if model.unit != "metres":
        log.info("depth is relative, not in metres: this model has learned from video alone")
    if relative := sum(
        model.unit_for(frame.size, frame.camera, output) != model.unit for frame in frames
    ):
        log.warning(
            f"depth is relative for {relative} picture(s) that do not have the training camera's shape"
        )

    shapes_fit = [model.has_training_shape(frame.size) for frame in frames if frame.camera is None]
    if any(shapes_fit) and (model.unit == "metres" or options.point_cloud):
        log.warning(
            f"{sum(shapes_fit)} picture(s) are taken to be from the training camera; --camera names another"
        )
    if not all(shapes_fit) and options.point_cloud:
        log.warning(
            f"no point cloud for {shapes_fit.count(False)} picture(s) from an unknown camera; give --camera"
        )


def write_cost(run: Run, options: Options, model: DepthModel) -> None:
    if options.cost_seconds and run.is_main:
        with run.backend.autocast():
            costs = {
                output: measure_cost(model, output, options.cost_seconds)
                for output in model.outputs
            }
        write_json(run.output_dir / "cost.json", costs)
        log.info(f"cost of one {model.config.height}x{model.config.width} picture: {costs}")


def as_trained(
    options: Options, split: str, frames: list[Frame]
) -> data.TrainingSet | data.EvaluationSet:
    untrained = dataclasses.replace(options, weights=None, backbone="tiny")
    model = build_model(untrained, data.usual_camera(frames) if split == "train" else None)
    if split == "train":
        frames = data.checked(frames, model.needs().sources, skip_bad=True)
        return data.TrainingSet(
            frames, model.config, model.needs(), options.part(Augmentation), None
        )
    inspected = inspect_pictures(frames, ["other"])
    frames = check_all(frames, partial(check_with_truth, inspected=inspected), skip_bad=True)
    return data.EvaluationSet(frames, (model.config.height, model.config.width), labelled=True)


def open_for_use(run: Run, options: Options) -> DepthModel:
    model: DepthModel = run.prepare(build_model(options))
    chosen_for = Path(str(options.weights)).name.removeprefix("best_")
    options.output = options.output or (chosen_for if chosen_for in model.outputs else None)
    if model.usable_output(options.output) == "stereo" and options.post_processing != "none":
        raise UserError(
            "--post_processing blends mirrored pictures, which has no meaning for the stereo output"
        )
    return model


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    with Run(options) as run:
        if options.mode == "predict":
            return predict(run, options)
        source = str(options.data)
        if source == "demo":
            source = str(
                run.generated(
                    demo.generate, options.demo_train, options.demo_held_out, options.demo_frames
                )
            )
        if options.mode == "eval":
            return evaluate(run, options, source)

        scratch, training = run.output_dir / "video_frames", options.mode == "train"
        main_first = run.accelerator.main_process_first
        read = partial(read_splits, source, options.part(Reading), scratch, training, main_first)
        if options.mode == "check":
            return check_data(run, read, partial(as_trained, options), pictures.draw_sample)
        train(run, options, read())


if __name__ == "__main__":
    main()
