"""Point at what a sentence describes in a video, and find clips by text. docs/narration_grounding.md is the manual.

accelerate launch recipes/narration_grounding.py                                    # the demo
accelerate launch recipes/narration_grounding.py --config hub --data my_videos/     # videos with captions beside them
python recipes/narration_grounding.py --mode predict --weights RUN/best --input clip.mp4 --phrase "slice the onion"
"""

import functools
import logging
import math
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.options import RunOptions, option
from common.run import Run
from common.samples import check_all, require_split
from recipes.comma import checks, data, demo, splitting
from recipes.comma.checkpoint import build_model
from recipes.comma.features import FeatureCache
from recipes.comma.inference import answer
from recipes.comma.library import Library, Split
from recipes.comma.loss import share_out
from recipes.comma.model import NarrationConfig, NarrationModel
from recipes.comma.pictures import draw_sample
from recipes.comma.readers import read_dataset
from recipes.comma.scoring import Benchmark
from recipes.comma.text import Dictionary

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.comma") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    video_root: str | None = option(None, "where the videos of --data are, if not beside its lists")
    caption_root: str | None = option(
        None, "where HowTo100M's caption files are, if not beside its list"
    )
    eval_data: str | None = option(
        None, "another dataset, whose validation split scores the training"
    )
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float = option(
        0.1, "videos held out if the data has no validation split: a share or a count"
    )
    tolerate_dead_videos: bool | None = option(
        None, "count unreadable videos and go on (default: on a benchmark)"
    )
    max_bad_share: float = option(0.2, "even then, stop once more than this share cannot be read")
    epoch_of: Literal["captions", "videos"] = option(
        "captions", "visit each caption, or a random one of each video"
    )
    candidates: int = option(1, "neighbouring captions that count as matching a clip")
    min_time: float = option(5.0, "shorter captions are widened to this many seconds")
    crop: Literal["native", "square", "squash"] | None = option(
        None,
        "train on a square unscaled, the largest one, or everything (default: squash; native on HowTo100M)",
    )
    random_crop: bool = option(True, "false crops the centre")
    flip: bool | None = option(
        None, "mirror half of the training clips (default: only on HowTo100M)"
    )
    feature_cache: str | None = option(
        None, "a folder for the frozen video encoder's output; ends augmentation"
    )
    phrase: list[str] = option([], "sentences to predict with")
    top: int = option(100, "clips to list for each sentence, when predicting on many videos")
    demo_train: int = option(2000, "training scenes that `--data demo` generates")
    demo_held_out: int = option(300, "its validation scenes")

    # Model
    model: Literal["comma", "mil_nce"] = option(
        "comma", "attention between regions and words, or a dot product"
    )
    encoders: str | None = option(
        None, "a MIL-NCE checkpoint or export, whose two encoders get a new head"
    )
    video_encoder: str = option("s3d", "s3d, s3d_plain, tiny, or a timm network's Hub id or folder")
    video_stage: int = option(0, "which of a timm network's feature maps, from 1; 0 is the last")
    frames_per_cell: int = option(8, "frames over which a timm network's maps are averaged")
    text_encoder: str = option(
        "word2vec", "word2vec, tiny, or a transformers encoder's Hub id or folder"
    )
    word2vec: str | None = option(None, "word2vec.pth, or a checkpoint that holds the table")
    dictionary: str | None = option(
        None, "the table's words (default: s3d_dict.npy or dict.npy beside it)"
    )
    width: int = option(512, "channels of the joint space")
    num_frames: int = option(16, "frames of a clip")
    fps: float = option(5.0, "their rate")
    image_size: int = option(224, "their side")
    max_words: int = option(20, "longer sentences are cut")
    lowercase: bool = option(False, "lower-case sentences first")
    any_case: bool | None = option(
        None, "look up unlisted words in lower case too (default: except on a benchmark)"
    )
    kaiming_init: bool = option(False, "start untrained convolutions Kaiming-normal")
    zero_init_attention: bool = option(True, "start self-attention's output at zero")

    # Training
    freeze_video: bool = option(
        True, "keep the video encoder, and its batch-norm statistics, as they are"
    )
    freeze_text: bool = option(True, "keep the text encoder as it is")
    freeze_norm: bool = option(
        False, "keep the batch-norm statistics of a video encoder that trains"
    )
    batch_size: int = option(
        32, "the global batch, whose clips are each other's negatives; less for fewer samples"
    )
    epochs: int = option(10, "passes over the training set")
    optimizer: Literal["adamw", "adam", "sgd"] = option("adamw", "sgd has momentum 0.9")
    lr: float = option(1e-4, "the peak rate")
    attention_lr: float | None = option(
        2.5e-6, "that of CoMMA's self-attention; null in a config file means --lr"
    )
    weight_decay: float = option(0.01, "on everything trainable")
    warmup_steps: int | None = option(
        None, "steps over which the rate rises from 0 (default: a tenth of the run)"
    )
    decay_steps: int | None = option(
        None, "the step at which the cosine reaches 0 (default: the run's last)"
    )
    keep_checkpoints: int = option(
        20, "how many of the newest checkpoints stay, beside the best one; 0 keeps all"
    )

    # Evaluation
    scores: Literal["all", "pointing", "retrieval"] = option(
        "all", "`all` has pointing only where there are boxes"
    )
    pointing_protocol: Literal["complete", "released"] = option(
        "complete", "released never feeds a last label's frame"
    )
    eval_crop: Literal["square", "squash"] | None = option(
        None,
        "retrieval sees the central square, or everything (default: squash; square on a benchmark)",
    )
    eval_windows: int = option(10, "windows of each clip in retrieval")
    eval_clips: int | None = option(None, "thin the retrieval queries evenly to this many")
    eval_batch_size: int | None = option(8, "clips per process")

    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME | {
        "split",
        "video_root",
        "caption_root",
        "max_bad_share",
    }
    IN_FORMAT_1: ClassVar = {"tolerate_dead_videos": True, "any_case": False, "eval_crop": "square"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive(
            "val_size",
            "candidates",
            "top",
            "demo_train",
            "demo_held_out",
            "frames_per_cell",
            "width",
        )
        self.require_positive(
            "num_frames", "fps", "max_words", "lr", "decay_steps", "eval_windows", "eval_clips"
        )
        if self.mode == "train" and self.batch_size < 2:
            raise UserError(
                "--batch_size must be at least 2: a clip's negatives are the other clips of its batch"
            )
        if self.feature_cache and not self.freeze_video:
            raise UserError("--feature_cache needs --freeze_video")


def train(run: Run, options: Options, model: NarrationModel, splits: dict[str, Split]) -> None:
    model.freeze(options.freeze_video, options.freeze_text, options.freeze_norm)
    if options.encoders is not None and options.resume_from is None:
        run.provenance.inherit(options.encoders)
    mirrored = "mirrored at random" if options.flip else "never mirrored"
    run.provenance.facts["training frames"] = f"{options.crop}, {mirrored}"

    unseen = splitting.unseen(splits["val"], splits["train"], run.provenance)
    validation = benchmark(options, model.config, unseen, "val")
    train_set = training_set(run, options, model, splits.pop("train"))
    validation.retrieval_set.fingerprint += data.unread_captions(
        train_set.library
    )  # after what format 1 stored

    # The run stores its warm-up, so that it stays the same when it is resumed or extended.
    _, total_steps = run.length(train_set)
    if options.warmup_steps is None:
        options.warmup_steps = min(total_steps // 10, 5000)
    warmup_steps, decay_steps = options.warmup_steps, options.decay_steps or total_steps
    if warmup_steps > total_steps:
        log.warning(
            f"{total_steps} steps end within the warm-up of {warmup_steps}, before the rate reaches --lr"
        )

    attention = [p for name, p in model.head.named_parameters() if "attention" in name]
    attention_lr = options.lr if options.attention_lr is None else options.attention_lr
    groups: list[dict[str, Any]] = [
        {
            "name": "projections",
            "params": [*model.head.video.parameters(), *model.head.text.parameters()],
        },
        {"name": "attention", "params": attention, "lr": attention_lr},
        {
            "name": "encoders",
            "params": [*model.video_encoder.parameters(), *model.text_encoder.parameters()],
        },
    ]
    if options.optimizer == "sgd":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(
            groups, options.lr, 0.9, weight_decay=options.weight_decay
        )
    else:
        adam = torch.optim.AdamW if options.optimizer == "adamw" else torch.optim.Adam
        optimizer = adam(groups, options.lr, weight_decay=options.weight_decay, fused=True)

    def schedule(step: int) -> float:
        if step < warmup_steps:
            return step / warmup_steps
        done = min(1, (step - warmup_steps) / max(1, decay_steps - warmup_steps))
        return (1 + math.cos(math.pi * done)) / 2

    score, replacements = model.head.score, data.Replacements(options.max_bad_share)
    model, optimizer = run.prepare(model, optimizer)
    for step in run.steps(train_set, data.collate, validation.retrieval_set):
        # The loss needs the whole global batch at once. With several micro-batches, a first pass makes their codes
        # without a graph, and a second one carries the loss's gradient from each one's codes into the model.
        one_pass = len(step.batches) == 1
        with torch.set_grad_enabled(one_pass):
            outputs = [model(**batch["inputs"]) for batch in step]
        shares = share_out(
            outputs, [batch["inputs"]["mask"] for batch in step.batches], score, step.concat
        )
        for batch, (clips, sentences, grid), share in zip(step, outputs, shares, strict=True):
            if not one_pass:
                clips, sentences, _ = model(
                    **batch["inputs"] | ({"grid": grid} if options.freeze_video else {})
                )
            replaced = clips.new_full((), len(batch["problems"]) / options.batch_size)
            run.backward(
                {"loss": share.loss(clips, sentences), "replaced": replaced}, reduction="sum"
            )
        terms = run.update(optimizer, schedule)

        stand_ins = replacements.add(
            step.batches, options.batch_size, run.gather if terms.get("replaced") else list
        )
        run.count("training samples could not be read and were replaced", stand_ins)
        if step.should_evaluate:
            run.report(validation.score(run))


def evaluate(run: Run, options: Options) -> None:
    source = data_source(run, options)
    splits = read_dataset(
        source, options.video_root, options.caption_root, options.skip_bad_samples
    )
    name, split = splitting.for_evaluation(
        splits, options.split, options.val_size, run.provenance, source
    )
    log.info(f"videos: {len(split.videos)} {name} from {source}")

    settle_defaults(options, split, split)
    model = run.prepare(build_model(options, list))
    run.report(benchmark(options, model.config, split, name).score(run))


def benchmark(options: Options, config: NarrationConfig, split: Split, name: str) -> Benchmark:
    crop, any_case = options.eval_crop or "squash", bool(options.any_case)
    return Benchmark(
        options, config, split, name, crop, any_case, tolerant=tolerates(options, split)
    )


def training_set(
    run: Run, options: Options, model: NarrationModel, split: Split
) -> data.NarratedClips:
    each_caption = options.epoch_of == "captions" or options.feature_cache is not None
    library = data.library_of(split.videos, each_caption, model.config.fps, options.max_bad_share)
    train_set = data.NarratedClips(
        library,
        data.Sampling.of(options),
        model.config,
        model.tokenizer,
        replaces=tolerates(options, split) or options.skip_bad_samples,
        any_case=bool(options.any_case),
        contents=splitting.contents_of(split),
    )
    fit_batch_size(run, options, len(train_set))

    if options.feature_cache is not None:
        run.length(train_set)  # a batch that is too large should not wait for the cache
        train_set.cache = cache = FeatureCache(
            options.feature_cache, model, train_set.sampling.crop
        )
        added = cache.fill(
            run.prepare(model).eval(), run.batches(data.CacheGaps(train_set, cache), list)
        )
        log.info(
            f"feature cache: {sum(run.gather([added]))} of {library.clips} clips added to {options.feature_cache}"
        )
    return train_set


def fit_batch_size(run: Run, options: Options, samples: int) -> None:
    """Shrink a batch of the default size to the largest power of two that the training set fills."""
    if options.batch_size != Options.batch_size or not 2 <= samples < options.batch_size:
        return
    options.batch_size = 2 ** int(math.log2(samples))
    log.warning(
        f"--batch_size is {options.batch_size}, as there are only {samples} training samples"
    )

    shares = run.accelerator.num_processes * (options.gradient_accumulation_steps or 1)
    if options.batch_size % shares:
        raise UserError(
            f"{samples} training samples make a batch of {options.batch_size}, too few for {shares} shares"
        )


def settle_defaults(options: Options, train: Split, scored: Split) -> None:
    """Set the options whose default depends on the data. A run stores them, and resumes with them."""
    # Cropping and mirroring can hide or change what a caption names. The paper's data and the demo can bear them.
    as_in_paper = train.layout == "howto100m" or options.data == "demo"
    defaults = {
        "crop": "native" if as_in_paper else "squash",
        "flip": as_in_paper,
        "any_case": train.layout == "own",
        "eval_crop": "squash" if scored.layout == "own" else "square",
    }
    for name, value in defaults.items():
        if getattr(options, name) is None:
            setattr(options, name, value)


def tolerates(options: Options, split: Split) -> bool:
    """No copy of a benchmark from YouTube is whole, while a user's own unreadable video is a fault to mend."""
    return (
        split.layout != "own"
        if options.tolerate_dead_videos is None
        else options.tolerate_dead_videos
    )


def data_source(run: Run, options: Options) -> str:
    if options.data == "demo":
        return str(run.generated(demo.generate, options.demo_train, options.demo_held_out))
    return str(options.data)


def read_splits(run: Run, options: Options) -> dict[str, Split]:
    """Return the splits of --data, kept apart and checked, with the validation split that training would use."""
    source = data_source(run, options)
    splits = read_dataset(
        source, options.video_root, options.caption_root, options.skip_bad_samples
    )
    if options.mode == "train":
        require_split(splits, "train", options.data)

    def checked(split: Split) -> Split:
        return (
            split if tolerates(options, split) else checks.checked(split, options.skip_bad_samples)
        )

    if "train" in splits:
        splits["train"] = checked(splits["train"])
    splitting.require_apart(splits, source)

    if "train" in splits and options.eval_data is not None:
        others = read_dataset(options.eval_data, None, None, options.skip_bad_samples)
        splits["val"] = checked(
            splitting.outside_validation(splits["train"], others, options.eval_data)
        )
    elif "val" in splits:
        splits["val"] = checked(splits["val"])
    elif "train" in splits and (options.mode == "train" or options.split in ("train", "val")):
        splits["train"], splits["val"] = data.hold_out_videos(splits["train"], options.val_size)

    first = next(iter(splits.values()))
    settle_defaults(options, splits.get("train", first), splits.get("val", first))
    log.info(
        f"videos: {', '.join(f'{len(split.videos)} {name}' for name, split in splits.items())} from {source}"
    )
    return splits


def as_trained(options: Options, name: str, split: Split) -> data.NarratedClips:
    if split.layout == "own":
        videos = checks.checked(split, skip_bad=True).videos
    else:
        videos = check_all(split.videos, data.playable, skip_bad=True)
    config = NarrationConfig(
        num_frames=options.num_frames, fps=options.fps, image_size=options.image_size
    )
    return data.NarratedClips(Library(videos), data.Sampling.of(options), config, Dictionary([]))


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    with Run(options) as run:
        if options.mode == "predict":
            run.prepare(build_model(options, list))
            with run.evaluating() as model:
                found = answer(
                    run,
                    model,
                    str(options.input),
                    options.phrase,
                    options.top,
                    options.skip_bad_samples,
                )
            return run.write_predictions(*found)
        if options.mode == "eval":
            return evaluate(run, options)
        if options.mode == "check":
            read = functools.partial(read_splits, run, options)
            return check_data(run, read, functools.partial(as_trained, options), draw_sample)
        splits = read_splits(run, options)
        train(run, options, build_model(options, lambda: data.sentences(splits["train"])), splits)


if __name__ == "__main__":
    main()
