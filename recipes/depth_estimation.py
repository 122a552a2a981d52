"""Learn depth from stereo pairs, video or measurements. See docs/depth_estimation.md.

accelerate launch recipes/depth_estimation.py    # the demo
python recipes/depth_estimation.py --mode predict --input drive.mp4    # a pretrained model
accelerate launch recipes/depth_estimation.py --config quick --data recordings/
accelerate launch recipes/depth_estimation.py --config monodepth2_stereo --data KITTI/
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
from common.files import atomic, remove, write_json
from common.nn.sync_batchnorm import synchronise_batchnorm
from common.onnx_export import export_onnx
from common.options import RunOptions, option
from common.results import Evaluation
from common.run import Run
from common.samples import digest
from recipes.smde import (
    checkpoint,
    choices,
    data,
    demo,
    export,
    flags,
    labels,
    outputs,
    pictures,
    readers,
    rig,
)
from recipes.smde.cost import measure_cost
from recipes.smde.criteria import Scoring
from recipes.smde.frame import Frame
from recipes.smde.inference import TRAINING_SIZE, DepthEstimator, estimate
from recipes.smde.methods import find_method
from recipes.smde.model import DepthModel
from recipes.smde.readers import Reading
from recipes.smde.scoring import Evaluator
from recipes.smde.splits import FrameSplitter
from recipes.smde.stages import Plan, read_weights
from recipes.smde.transforms import Augmentation, to_floats
from recipes.smde.video_outputs import with_earlier_frames
from recipes.smde.writer import Saving, Writer

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.smde") / "presets"))
Part = TypeVar("Part")
Supervision = Literal[
    "mono",
    "stereo",
    "depth",
    "mono+stereo",
    "mono+depth",
    "stereo+depth",
    "mono+stereo+depth",
    "auto",
]


@dataclass
class Options(RunOptions):
    # Data
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    train_list: str | None = option(None, "a split list (default: train_list.txt in --data)")
    val_list: str | None = option(None, "likewise, for validation")
    test_list: str | None = option(None, "likewise, for the test")
    val_size: float = option(0.1, "sequences held out if no split is `val`: a fraction or a count")
    extra_data: list[str] = option([], "more datasets, whose training splits are appended")
    train_on_test_drives: bool = option(False, "KITTI without lists: Eigen's test drives too")
    camera: str | None = option(None, "your images' camera file (default: the nearest camera.yaml)")
    undistort: bool = option(True, "false: the images are undistorted and rectified already")
    mask: str | None = option(None, "an image that is black where pixels are to be left out")
    depth_scale: float | None = option(
        None, "a depth PNG's value for one metre, such as 1000 (default: the camera file's)"
    )
    frame_stride: int = option(1, "frames from an image to its neighbours, or between predictions")
    kitti_camera: Literal["niantic", "fixed", "corrected", "calibrated"] = option(
        "niantic", "whose intrinsics and baseline KITTI gets; see the manual"
    )
    improved_truth: str | None = option(None, "KITTI's annotated depth, in place of laser scans")
    labels: str | None = option(None, "FSRE-Depth's semantic labels (default: segmentation/)")
    cache_dir: str | None = option(None, "keep decoded training frames and depth hints here")
    demo_train: int = option(240, "training scenes that `--data demo` generates")
    demo_frames: int = option(3, "frames of each")
    demo_held_out: int = option(40, "its validation scenes, and its test scenes")

    # Model
    method: str = option("monodepth2", "a file of recipes/smde/methods; see also its preset")
    backbone: str | None = option(None, "a Hub id, file or URL; resnet18, swin_t, tiny and so on")
    pretrained_backbone: bool = option(True, "false starts that architecture from random weights")
    pose_backbone: str = option("resnet18", "ImageNet ResNet-18, if --backbone is another network")
    height: int | None = option(None, "images are resized to this (default: the method's)")
    width: int | None = option(None, "likewise")
    freeze_norm: bool = option(False, "keep batch-norm statistics frozen")
    supervision: Supervision = option("mono", "video, pairs, measured depth; auto: the data's best")
    learn_focal: bool = option(
        False, "from video, learn the focal length; on without a camera file"
    )
    camera_height: float = option(0.0, "metres above the ground: gives metres to a relative model")
    freeze_network: bool = option(False, "the pretrained method: fit only its scale and shift")
    variant: Literal["niantic", "toolbox"] = option(
        "niantic", "Monodepth2: whose pose input and loss to follow"
    )
    min_depth: float = option(0.1, "Monodepth2's family: the least depth, in ten baselines")
    max_depth: float = option(100.0, "the greatest; 0 sets no limit")
    levels: int = option(49, "FAL-Net's family: disparities that a pixel chooses between")
    min_disparity: float = option(2.0, "the least of them, in pixels at --width")
    max_disparity: float = option(300.0, "the greatest")
    drop_path: float = option(0.3, "SDFA-Net, TiO-Depth: stochastic depth of Swin's last block")
    recurrent_steps: int = option(6, "R-MSFM: 3 or 6")
    stage: int = option(1, "FAL-Net: stage 2 is a new run, from stage 1's --weights")
    method_settings: list[str] = option([], "name=value, for a method's settings without an option")

    # Training. Epochs count from 1.
    batch_size: int = option(12, "the global batch of one update, whatever the hardware")
    epochs: int = option(20, "passes over the training set")
    first_epoch: int = option(1, "start the schedules at this epoch, to continue from --weights")
    lr: float = option(1e-4, "Adam's learning rate")
    beta1: float = option(0.9, "its first beta")
    weight_decay: float = option(0.0, "decoupled, as in AdamW")
    lr_drops: list[int] = option([15], "step decay: learning rates drop after each of these epochs")
    lr_drop_factor: float = option(0.1, "what each drop multiplies them by")
    stereo_epoch: int = option(21, "TiO-Depth: the stereo stage starts here")
    distill_epoch: int = option(26, "SDFA-Net, TiO-Depth: distillation starts here")
    stereo_lr_drops: list[int] = option([], "that stage's own drops (default: --lr_drops)")
    distill_lr_drops: list[int] = option([], "likewise")
    shared_lr_factor: float = option(
        0.1, "TiO-Depth: on the shared decoder's learning rate in those two stages"
    )
    loss_weights: list[str] = option([], "name=weight, in place of the paper's; 0 removes a term")
    vgg: str = option("vgg19", "ImageNet VGG-19 for the perceptual loss: a file, Hub id or URL")
    perceptual_resnet: str = option("resnet18", "OCFD-Net: ImageNet ResNet-18 in VGG-19's place")
    automask: bool = option(True, "Monodepth2: ignore pixels that match best unwarped")
    min_reprojection: bool = option(True, "Monodepth2: take each pixel's best source, not the mean")
    tie_noise: float = option(1e-5, "Monodepth2: breaks ties in that mask")
    mirror: Literal["flip", "swap", "none"] = option(
        "flip", "for half of the samples; swap also exchanges the views"
    )
    colour: Literal["jitter", "gamma", "none"] = option(
        "jitter", "Niantic's colour augmentation, or the toolbox's"
    )
    crop_height: int | None = option(None, "train on random crops of zoomed images")
    crop_width: int | None = option(None, "likewise")
    min_zoom: float = option(0.75, "before such a crop")
    max_zoom: float = option(1.5, "likewise")
    picture_every: int = option(1000, "steps between picture grids, after step 1's; 0 draws none")
    picture_tiles: list[str] = option(pictures.TILES, "what a grid shows; the manual has the names")

    # Evaluation and prediction
    output: str | None = option(None, "which of the model's outputs to use (default: the paper's)")
    protocol: str | None = option(None, "which pixels count, such as kitti (default: the data's)")
    median_scaling: bool | None = option(
        None, "to the ground truth's median (default: if not in metres)", nargs="?", const=True
    )
    post_processing: Literal["none", "flip", "edge", "multiscale"] = option(
        "none", "blend with a mirrored pass"
    )
    best_metric: str | None = option(
        None, "picks the best models (default: abs_rel, or colour_rmse without ground truth)"
    )
    stored_depth: str | None = option(None, "evaluate these `.npy` maps in place of a model")
    cost_seconds: float = option(0.0, "write cost.json, timing each output for at most this long")
    right: str | None = option(None, "the right views of --input, for the stereo output")
    save_depth: bool = option(True, "write each prediction as a float32 `.npy`")
    save_depth_png: bool = option(True, "write each prediction as a 16-bit PNG")
    point_cloud: bool = option(False, "also write a PLY file for each prediction")
    video_depth: Literal["array", "files"] = option("array", "files: also those of each frame")
    fused_cloud: bool = option(False, "join a video's frames into one thinned point cloud")

    HAS_DEFAULT_MODEL = True
    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {"split", "cache_dir", "picture_every"}
    FREE_ON_RESUME |= {"picture_tiles", "save_depth", "save_depth_png"}
    IN_FORMAT_1: ClassVar = {"train_on_test_drives": True, "depth_scale": 256.0}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("val_size", "frame_stride", "lr", "first_epoch", "depth_scale")
        self.require_positive("min_zoom", "crop_height", "crop_width")
        self.require_positive("demo_train", "demo_frames", "demo_held_out")
        if self.beta1 >= 1:
            raise UserError("--beta1 must be below 1")

        if self.stored_depth:
            if self.mode != "eval" or self.weights not in (None, self.stored_depth):
                raise UserError("--stored_depth goes with --mode eval, and without --weights")
            self.weights = self.stored_depth  # the maps stand in for a model

    def part(self, kind: type[Part], **more: Any) -> Part:
        """Return the dataclass `kind`, filled with the options of the same names."""
        names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        values = {name: value for name, value in self.as_dict().items() if name in names}
        return kind(**values | more)


def train(run: Run, options: Options, splits: dict[str, list[Frame]]) -> None:
    # The model, for the camera of most frames, and the settings of its loss
    splits = choices.settle_training(options, splits)
    model = checkpoint.build_trainable(options, data.usual_camera(splits["train"]))
    plan = training_plan(run, options, model)
    flags.check_training(options, model, plan)
    choices.refuse_unused(options, model)

    # Data
    needs = model.needs()
    frames = data.trainable(splits["train"], needs, options.skip_bad_samples, options.labels)
    cache = Path(options.cache_dir).expanduser() if options.cache_dir else None
    train_set = data.TrainingSet(
        frames,
        model.config,
        needs,
        options.part(Augmentation),
        cache=cache,
        on_device=True,
        validation=splits["val"],
    )
    if needs.hints:
        train_set.hint_cache = cache or run.folder("depth_hints")

    # The export remembers the size of the images that its metres hold for.
    size = {TRAINING_SIZE: data.usual_size(frames, model.config.camera)}
    model.provenance.facts |= size
    run.provenance.facts |= size

    # Validation, without frames that the first weights were trained on
    held_out = splits["val"]
    if options.weights and not options.allow_overlap:
        held_out = FrameSplitter(held_out).unseen(held_out, "val", run.provenance, splits["train"])
    validation = Evaluator(held_out, "val", model, options.part(Scoring), frames)
    flags.check_scoring(options, validation.criteria)
    run.provenance.baseline = validation.criteria.training_baseline or None

    # A few samples set the scale that the model starts from, if it needs that.
    if model.samples_to_fit and not options.resume_from:
        model.to(run.device).eval().fit(train_set.examples(model.samples_to_fit, run.device))

    # An optimizer for each stage. TiO-Depth has three stages, and the other methods one.
    stages = model.stages(plan)
    optimizers = [
        stage.optimizer(options.lr, options.beta1, options.weight_decay) for stage in stages
    ]
    model, *optimizers = run.prepare(model, *optimizers)
    for optimizer in optimizers[1:]:
        for group in optimizer.param_groups:
            group["lr"] = 0.0  # for the log, until the stage begins

    # The loop. `stage.loss` is a function near the top of the method's file in smde/methods/:
    #   monodepth2.py   photometric_loss, which pretrained.py and all video methods share
    #   tio_depth.py    mono_loss, then stereo_loss, then refine_loss
    # docs/depth_methods.md names the others.
    for step in run.steps(train_set, validation=validation.dataset):
        epoch = options.first_epoch + step.epoch
        for stage, optimizer in zip(stages, optimizers, strict=True):
            if epoch < stage.start:
                continue
            if stage.survey and step.batches:  # for what depends on the whole global batch
                stage.survey(model, step.batches, step.concat)
            for batch in step:
                run.backward(stage.loss(model, to_floats(batch), epoch))
            run.update(optimizer, stage.schedule(epoch, options.lr_drop_factor))

        if run.is_main and step.batches and grid_is_due(step.number, options.picture_every):
            grid = pictures.training_grid(step.batches[0], options.picture_tiles)
            run.save_picture(step.number, "training", grid)

        if step.should_evaluate:
            with run.evaluating() as network:
                result = evaluate(run, validation, network)
            run.report(result)


def evaluate(run: Run, evaluator: Evaluator, model: DepthEstimator | None) -> Evaluation:
    """Score every output of the model, or without one the maps of --stored_depth."""
    out = run.predictions(evaluator.dataset, data.collate, about=evaluator.about())
    for _, batch in out.batches():
        for row in evaluator.score(model, batch):
            out.add(row["index"], row)
    return evaluator.evaluation(model, list(out.rows()), run.device, draw=run.is_main)


def evaluate_split(run: Run, options: Options, source: str) -> None:
    # The frames to score, none of which the model was trained on
    with run.accelerator.main_process_first():  # it unpacks the videos
        splits, saw_test_drives = read_for_evaluation(run, options, source)
    flags.check_source(options, splits)
    splitter = FrameSplitter(next(iter(splits.values())))
    chosen = splitter.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    if saw_test_drives and chosen.split == "test":
        raise UserError(
            f"the model was trained on {source} without split lists, test drives included"
        )
    log.info(f"data: {len(chosen.items)} {chosen.split} from {source}")

    # The scores
    model = None if options.stored_depth else open_for_use(run, options)
    scoring = options.part(Scoring)
    evaluator = Evaluator(
        chosen.items, chosen.split, model, scoring, chosen.training, run.provenance.baseline
    )
    flags.check_scoring(options, evaluator.criteria)
    with run.evaluating() if model else torch.no_grad():
        result = evaluate(run, evaluator, model)

    # The report's pictures also go to files, which their rows name.
    drawn = {picture.name: picture.image for picture in result.pictures}
    inputs = {frame.name: frame.image for frame in evaluator.frames}
    for index, row in enumerate(result.predictions):
        name = row["image"]
        if run.draws and name in drawn:
            row["picture"] = run.save_picture(index, name, drawn[name], budget=inputs[name])

    if model:
        write_cost(run, options, model)
    run.report(result)


def predict(run: Run, options: Options) -> None:
    model = open_for_use(run, options)

    # The frames, and the output that suits them
    scratch = run.output_dir / f".table_pictures_{run.accelerator.process_index}"
    skip_bad = options.skip_bad_samples
    frames = readers.read_inputs(
        str(options.input),
        options.right,
        options.camera,
        scratch,
        skip_bad,
        True,
        options.undistort,
    )
    if "frame_stride" in options.typed:  # in a config file it is meant for training
        frames = data.every_nth(frames, options.frame_stride)
    frames = [rig.described(frame, options.depth_scale, options.mask) for frame in frames]
    output = output_for(frames, model, options)
    sources = ["other"] if output == "stereo" else []
    frames = data.readable(rig.with_training_camera(frames, model), sources, skip_bad)
    outputs.warn_of_guesses(model, frames, output, options.point_cloud)

    # A model with a pose network also follows the camera through a video.
    writer = Writer(run.output_dir, model, frames, output, options.part(Saving, draws=run.draws))
    if writer.follows_camera:
        frames = with_earlier_frames(frames)
        sources.append("previous")

    dataset = data.EvaluationSet(frames, (model.config.height, model.config.width), sources)
    out = run.predictions(dataset, data.collate)
    if run.is_main:
        writer.make_room(run.folder)
    run.accelerator.wait_for_everyone()

    with run.evaluating():
        for indices, batch in out.batches():
            views = to_floats(batch)
            image, other = views["image"], views.get("other")
            depths = estimate(model, image, other, output, options.post_processing)
            motions: Any = [None] * len(indices)
            if writer.follows_camera:
                motions = model.travel(image, views["previous"], source_is_earlier=True)

            for index, depth, motion in zip(indices, depths[:, 0], motions, strict=True):
                writer.add(out, index, depth, motion)

    if run.is_main:
        writer.finish_videos(out)
    write_cost(run, options, model)
    run.write_predictions(out.rows(), out.pictures())
    remove(scratch)


def training_plan(run: Run, options: Options, model: DepthModel) -> Plan:
    """Return the settings of the method's stages, with a perceptual network if a term needs it."""
    weights = read_weights(model.loss_weights, options.loss_weights)

    # No checkpoint holds that network, so the run keeps a copy to resume with.
    flag = model.perceptual_option
    source = getattr(options, flag)
    kept = run.output_dir / "perceptual" / f"{digest([source])}.safetensors"
    resumed = options.resume_from and kept.is_file()
    network = checkpoint.load_perceptual(
        str(kept) if resumed else source, weights, run.device, flag
    )
    if network is None:
        options.refuse_flags([flag], "the loss has no perceptual term")
        return options.part(Plan, weights=weights)

    if not resumed:
        run.provenance.facts["perceptual loss"] = checkpoint.describe_imagenet(source)
        if run.is_main:
            checkpoint.keep_perceptual(network, kept)

    # Any batch norm in it is treated as the model's is.
    network.train(not options.freeze_norm)
    if options.sync_batchnorm:
        synchronise_batchnorm(network, run.device)
    compare = run.accelerator.autocast()(network.forward)
    return options.part(Plan, weights=weights, perceptual=compare)


def grid_is_due(step: int, every: int) -> bool:
    return every > 0 and (step == 1 or step % every == 0)


def read_for_training(run: Run, options: Options, source: str) -> dict[str, list[Frame]]:
    checkpoint.require_trainable(find_method(options.method))
    splits = readers.read_splits(
        source,
        options.part(Reading),
        scratch=run.output_dir / "video_frames",
        training=options.mode == "train",
        main_first=run.accelerator.main_process_first,
    )
    flags.check_source(options, splits)
    return splits


def read_for_evaluation(
    run: Run, options: Options, source: str
) -> tuple[dict[str, list[Frame]], bool]:
    """Return the data's splits, and whether the model was trained on its KITTI test drives."""
    saw_test_drives = False
    if run.provenance.samples is None and options.weights and not options.stored_depth:
        # An export that lists no training samples is judged by its run's options.
        saw_test_drives = readers.trained_on_all_of(source, str(options.weights))

    all_drives = options.train_on_test_drives or saw_test_drives
    reading = options.part(Reading, train_on_test_drives=all_drives)
    return readers.read_data(source, reading, run.output_dir / "video_frames"), saw_test_drives


def open_for_use(run: Run, options: Options) -> DepthEstimator:
    model = choices.model_for_use(options)
    if options.mode != "export":  # which traces on the CPU, in fp32
        model = run.prepare(model)
    flags.check_method(options, model)

    chosen_for = Path(str(options.weights)).name.removeprefix("best_")  # as in best_stereo/
    if not options.output and chosen_for in model.outputs:
        options.output = chosen_for
    if model.usable_output(options.output) == "stereo" and options.post_processing != "none":
        raise UserError(
            "--post_processing blends mirrored images, which has no meaning for the stereo output"
        )
    return model


def output_for(frames: list[Frame], model: DepthEstimator, options: Options) -> str:
    paired = all(frame.other for frame in frames) and options.post_processing == "none"
    output = model.usable_output(options.output, paired)
    if options.right and output != "stereo":
        raise UserError(
            f"--right needs a stereo output, without --post_processing; `{output}` sees one image"
        )
    return output


def write_cost(run: Run, options: Options, model: DepthEstimator) -> None:
    if not options.cost_seconds or not run.is_main:
        return
    with run.accelerator.autocast():
        costs = {name: measure_cost(model, name, options.cost_seconds) for name in model.outputs}
    write_json(run.output_dir / "cost.json", costs)
    log.info(f"cost of one {model.config.height}x{model.config.width} image: {costs}")


def as_trained(
    options: Options, split: str, frames: list[Frame]
) -> data.TrainingSet | data.EvaluationSet:
    """Return a split as training would see it. A tiny model tells the size and the views."""
    untrained = dataclasses.replace(options, weights=None, backbone="tiny")
    camera = None
    if split == "train":
        frames = choices.settle_training(untrained, {"train": frames})["train"]
        camera = data.usual_camera(frames)
    model = checkpoint.build_trainable(untrained, camera)
    if split != "train":
        size = model.config.height, model.config.width
        return data.EvaluationSet(data.readable_with_truth(frames), size, labelled=True)

    frames = data.trainable(frames, model.needs(), skip_bad=True, labels=options.labels)
    return data.TrainingSet(frames, model.config, model.needs(), options.part(Augmentation))


def data_source(run: Run, options: Options) -> str:
    sizes = options.demo_train, options.demo_held_out, options.demo_frames
    source = run.data_source(demo.generate, *sizes)

    if options.data == "demo" and options.method == "fsre_depth":
        folder = run.output_dir / labels.FOLDER / Path(source).name
        if run.is_main and not folder.is_dir():
            with atomic(folder) as draft:
                labels.generate_for_demo(draft, options.demo_train, options.demo_frames)
        run.accelerator.wait_for_everyone()
    return source


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    flags.check_mode(options)

    with Run(options) as run:
        match options.mode:
            case "train":
                train(run, options, read_for_training(run, options, data_source(run, options)))
            case "eval":
                evaluate_split(run, options, data_source(run, options))
            case "predict":
                predict(run, options)
            case "check":
                read = partial(read_for_training, run, options, data_source(run, options))
                check_data(run, read, partial(as_trained, options), pictures.draw_sample)
            case "export":
                model = open_for_use(run, options)
                output = model.usable_output(options.output)
                export_onnx(run, export.graphs(model, output, options.post_processing))


if __name__ == "__main__":
    main()
