"""Point at what a sentence describes in a video, and find clips by text.

docs/narration_grounding.md is the manual. With no options, this trains the demo.

accelerate launch recipes/narration_grounding.py
python recipes/narration_grounding.py --mode predict --input videos/ --phrase "slice the onion"
accelerate launch recipes/narration_grounding.py --config quick --data my_videos/
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor

from common.cache import ArrayCache
from common.checking import check_data
from common.config import parse_options
from common.errors import UserError, script
from common.onnx_export import export_onnx
from common.options import RunOptions, option
from common.results import Evaluation
from common.run import Run
from recipes.comma import (
    data,
    demo,
    export,
    flags,
    inference,
    methods,
    pointing,
    retrieval,
    selection,
    splitting,
)
from recipes.comma.checkpoint import build_model
from recipes.comma.contract import Grounder
from recipes.comma.cuts import Cuts
from recipes.comma.features import FeatureCache
from recipes.comma.index import Index
from recipes.comma.library import Split
from recipes.comma.loss import micro_batch_losses, mil_nce
from recipes.comma.methods import Model, image_text
from recipes.comma.pictures import draw_sample
from recipes.comma.scoring import Evaluator
from recipes.comma.search import Search
from recipes.comma.transcribe import Transcriber

log = logging.getLogger(__name__)
PRESETS = Path(str(files("recipes.comma") / "presets"))


@dataclass
class Options(RunOptions):
    # Data
    video_root: str | None = option(None, "where the videos of --data are, if not beside its lists")
    caption_root: str | None = option(
        None, "where HowTo100M's captions are, if not beside its list"
    )
    eval_data: str | None = option(None, "another dataset, whose validation split scores training")
    split: Literal["train", "val", "test"] | None = option(
        None, "for --mode eval (default: test if there is one)"
    )
    val_size: float = option(0.1, "without a validation split, videos held out: fraction or count")
    keep_late_captions: bool = option(False, "give captions past a video's end its last frames")
    tolerate_dead_videos: bool | None = option(
        None, "count unreadable videos and go on (default: on a benchmark)"
    )
    max_bad_share: float = option(0.2, "even then, stop once a larger fraction cannot be read")
    epoch_of: Literal["captions", "videos"] = option(
        "captions", "visit each caption, or a random one of each video"
    )
    candidates: int = option(1, "neighbouring captions that count as matching a clip")
    min_time: float = option(5.0, "shorter captions are widened to this many seconds")
    crop: Literal["native", "square", "squash"] | None = option(
        None,
        "train on an unscaled square, the largest square, or the whole frame "
        "(default: squash; native on HowTo100M)",
    )
    random_crop: bool = option(True, "false crops the centre")
    flip: bool | None = option(None, "mirror half of the training clips (default: on HowTo100M)")
    feature_cache: str | None = option(
        None, "a folder for the frozen video encoder's features; ends augmentation"
    )
    transcribe: bool = option(False, "make captions from the speech of videos that have none")
    whisper: str = option("openai/whisper-small", "the Hub id or folder of the model for that")
    language: str | None = option(None, "of the speech, such as en (default: detect it)")
    demo_train: int = option(2000, "training scenes that `--data demo` generates")
    demo_held_out: int = option(300, "its validation scenes")

    # Model
    model: Literal["comma", "mil_nce", "image_text"] = option(
        "comma",
        "attention between regions and words, a dot product, or a pretrained SigLIP or CLIP, "
        "which evaluates and predicts when there are no weights",
    )
    image_text_model: str | None = option(
        None, f"its Hub id or folder (default: {image_text.DEFAULT})"
    )
    encoders: str | None = option(None, "a MIL-NCE checkpoint or export to put a new head on")
    video_encoder: str = option(
        "s3d", "s3d, s3d_plain, tiny, or a timm or transformers image network's Hub id or folder"
    )
    video_stage: int = option(0, "which of such a network's feature maps, from 1; 0 is the last")
    frames_per_cell: int = option(8, "frames over which its maps are averaged")
    text_encoder: str = option("word2vec", "word2vec, tiny, or a transformers Hub id or folder")
    word2vec: str | None = option(None, "word2vec.pth, or a checkpoint with the word embeddings")
    dictionary: str | None = option(None, "their words (default: s3d_dict.npy or dict.npy nearby)")
    width: int = option(512, "channels of the joint embedding space")
    num_frames: int = option(16, "frames of a clip")
    fps: float = option(5.0, "their frame rate; 1 for an image-text model")
    image_size: int = option(224, "their side")
    max_words: int = option(20, "longer sentences are cut")
    lowercase: bool = option(False, "lower-case sentences first")
    any_case: bool | None = option(
        None, "look up unlisted words in lower case too (default: except on a benchmark)"
    )
    kaiming_init: bool = option(False, "start untrained convolutions Kaiming-normal")
    zero_init_attention: bool = option(True, "start self-attention's output at zero")

    # Training
    freeze_video: bool = option(True, "freeze the video encoder and its batch-norm statistics")
    freeze_text: bool = option(True, "freeze the text encoder")
    freeze_norm: bool = option(False, "freeze the batch-norm statistics of an encoder that trains")
    batch_size: int = option(
        32, "the global batch, whose clips are each other's negatives; less for fewer samples"
    )
    epochs: int = option(10, "passes over the training set")
    optimizer: Literal["adamw", "adam", "sgd"] = option("adamw", "sgd has momentum 0.9")
    lr: float = option(1e-4, "the peak learning rate")
    attention_lr: float | None = option(
        2.5e-6, "the learning rate of CoMMA's self-attention; null in a config file means --lr"
    )
    weight_decay: float = option(0.01, "on everything trainable")
    warmup_steps: int | None = option(
        None, "steps over which the learning rate rises from 0 (default: a tenth of the run)"
    )
    decay_steps: int | None = option(
        None, "the step at which the cosine decay reaches 0 (default: the run's last)"
    )
    keep_checkpoints: int = option(
        20, "how many of the newest checkpoints stay, beside the best one; 0 keeps all"
    )

    # Evaluation
    scores: Literal["all", "pointing", "retrieval"] = option(
        "all", "`all` has pointing only where there are boxes"
    )
    pointing_protocol: Literal["complete", "released"] = option(
        "complete", "on YouCook2-Interactions; released never feeds a last label's frame"
    )
    eval_crop: Literal["square", "squash"] | None = option(
        None,
        "retrieval sees the central square, or the whole frame "
        "(default: squash; square on a benchmark)",
    )
    eval_windows: int = option(10, "windows of each clip in retrieval; 3 for an image-text model")
    eval_clips: int | None = option(None, "thin the retrieval queries evenly to this many")
    eval_batch_size: int | None = option(8, "clips per process")

    # Prediction
    phrase: list[str] = option([], "sentences to predict with")
    top: int = option(100, "clips and moments to list for each sentence, of many videos")
    per_video: int | None = option(None, "the most moments to list of one video")
    min_score: float | None = option(
        None, "a lower score is no match (default: 1e-4 for an image-text model, else none)"
    )
    index: str | None = option(
        None,
        "a folder that keeps the videos' embeddings for later searches "
        "(default: index/ in the output folder for an image-text model, else none)",
    )

    HAS_DEFAULT_MODEL = True
    FREE_ON_RESUME = RunOptions.FREE_ON_RESUME.union(
        {"split", "video_root", "caption_root", "max_bad_share"}
    )
    IN_FORMAT_1: ClassVar = {
        "tolerate_dead_videos": True,
        "any_case": False,
        "eval_crop": "square",
        "keep_late_captions": True,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("val_size", "candidates", "demo_train", "demo_held_out")
        self.require_positive("frames_per_cell", "width", "num_frames", "fps", "max_words")
        self.require_positive("lr", "decay_steps", "eval_windows", "eval_clips", "top")
        self.require_positive("per_video")
        if self.mode == "train" and self.batch_size < 2:
            raise UserError(
                "--batch_size must be at least 2: "
                "a clip's negatives are the other clips of its batch"
            )
        if self.feature_cache and not self.freeze_video:
            raise UserError("--feature_cache needs --freeze_video")


def contrastive_loss(scores: Tensor, options: Options) -> Tensor:
    """Return the loss of the whole global batch, on any hardware and with any accumulation.

    scores: [B, B * K], each of B clips against the K candidate captions of every clip.
    """
    return mil_nce(scores)


def train(run: Run, options: Options, splits: dict[str, Split]) -> None:
    # The model
    model = load_model(run, options, lambda: data.sentences(splits["train"]))
    flags.refuse_for_training(options)
    model.freeze(options.freeze_video, options.freeze_text, options.freeze_norm)
    if options.encoders is not None and options.resume_from is None:
        run.provenance.inherit(options.encoders)
    mirrored = "mirrored at random" if options.flip else "never mirrored"
    run.provenance.facts["training frames"] = f"{options.crop}, {mirrored}"

    # The data. `pop` frees the list of videos, of which the training set has a compact copy.
    unseen = splitting.unseen(splits["val"], splits["train"], run.provenance)
    evaluator = selection.evaluator(options, model.config, unseen, "val")
    train_set = selection.training_set(options, model, splits.pop("train"))
    selection.fit_batch_size(options, len(train_set), run.accelerator.num_processes)
    if flags.caches(options):
        cache_features(run, options.feature_cache or run.folder("cache"), model, train_set)

    # A resume must notice changed captions. They go last, after all that older runs have stored.
    val_set = evaluator.retrieval_set
    val_set.fingerprint += data.unread_captions(train_set.library)

    # The optimizer and the schedule
    optimizer = make_optimizer(options, model)
    _, total_steps = run.length(train_set)
    schedule = warmup_and_cosine(options, total_steps)

    # The loop
    score_pairs = model.head.score
    loss_of = partial(contrastive_loss, options=options)
    replacements = data.Replacements(options.max_bad_share)
    model, optimizer = run.prepare(model, optimizer)

    for step in run.steps(train_set, data.collate, val_set):
        losses = micro_batch_losses(model, step, score_pairs, loss_of, options.freeze_video)
        for batch, loss in losses:
            replaced = loss.new_full((), len(batch["problems"]) / options.batch_size)
            run.backward({"loss": loss, "replaced": replaced}, reduction="sum")
        terms = run.update(optimizer, schedule)

        # Processes exchange the names of unreadable videos only in a step that had any.
        gather: Callable[[list[str]], list[str]] = run.gather if terms.get("replaced") else list
        stand_ins = replacements.add(step.batches, options.batch_size, gather)
        run.count("training samples could not be read and were replaced", stand_ins)

        if step.should_evaluate:
            run.report(evaluate(run, evaluator))


def evaluate(run: Run, evaluator: Evaluator) -> Evaluation:
    results = []
    model: Grounder
    with run.evaluating() as model:
        # The pointing game: does a sentence's heat map peak inside its box?
        if evaluator.segments:
            out = run.predictions(evaluator.pointing_set, list)
            for samples in data.readable_batches(out, evaluator.tolerant):
                for index, sample in samples.items():
                    segment = evaluator.segments[sample["segment"]]
                    out.add(index, pointing.play(model, segment, sample, evaluator.any_case))
            results.append(evaluator.pointing_scores(run, out))

        # Retrieval: where does a sentence rank its own clip among all the clips?
        if evaluator.queries.sentences:
            sentences = model.read(evaluator.queries.sentences, evaluator.any_case)
            out = run.predictions(evaluator.retrieval_set, list)
            for samples in data.readable_batches(out, evaluator.tolerant):
                for index, row in retrieval.compare(model, sentences, samples):
                    out.add(index, row)
            results.append(evaluator.retrieval_scores(run, out))

        return evaluator.combine(model, results)


def predict(run: Run, options: Options) -> None:
    """Find each phrase's moments: with a point in every frame of one video, or among many."""
    run.prepare(load_model(run, options))
    model: Grounder
    with run.evaluating() as model:
        inference.check_phrases(model, options.phrase)
        cuts = Cuts(str(options.input), model.config, options.skip_bad_samples)
        sentences = model.read(options.phrase)
        search = Search(
            model, cuts, options.phrase, options.top, options.min_score, options.per_video
        )

        folder = index_folder(run, options, cuts)
        if folder is None:
            # Encode and score every window.
            rows_of = inference.locate if cuts.one_video else retrieval.compare
            out = run.predictions(cuts.windows(), list)
            for samples in data.readable_batches(out):
                for number, row in rows_of(model, sentences, samples):
                    out.add(number, row)
            rows, pictures = inference.present(run, search, out)
        else:
            # Encode only what the index lacks, and score the stored embeddings.
            index = Index(run, folder, model, cuts)
            for batch in run.batches(index.gaps(), list):
                index.add(batch)
            index.finish()
            search.frame = index.frame
            rows, pictures = search.present(run, index.scores(sentences))

    run.write_predictions(rows, pictures)


def load_model(run: Run, options: Options, captions: Callable[[], Iterable[str]] = list) -> Model:
    if options.model != "image_text":
        return build_model(options, captions)

    # Its encoders never change, so each sentence and validation frame passes through them once.
    model = image_text.build(options, captions)
    if options.feature_cache is not None and options.mode != "predict":
        model.towers.cache = ArrayCache(Path(options.feature_cache).expanduser())
    elif options.mode == "train":
        model.towers.cache = ArrayCache(run.folder("cache"))
    return model


def index_folder(run: Run, options: Options, cuts: Cuts) -> Path | None:
    if cuts.one_video:
        return None
    if options.index is not None:
        return Path(options.index).expanduser()
    if "feature_cache" in options.typed:
        return Path(str(options.feature_cache)).expanduser()
    if options.model == "image_text":
        return run.folder("index")
    return None  # a whole grid for each clip can outweigh the videos, so it is kept on request


def make_optimizer(options: Options, model: Model) -> torch.optim.Optimizer:
    groups = model.parameter_groups()
    for group in groups:
        if group["name"] == "attention" and options.attention_lr is not None:
            group["lr"] = options.attention_lr

    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, options.lr, momentum=0.9, weight_decay=options.weight_decay)
    if options.optimizer == "adam":
        return torch.optim.Adam(groups, options.lr, weight_decay=options.weight_decay, fused=True)
    return torch.optim.AdamW(groups, options.lr, weight_decay=options.weight_decay, fused=True)


def warmup_and_cosine(options: Options, total_steps: int) -> Callable[[int], float]:
    """Return the schedule: from the updates done to a factor on the learning rates."""
    # The run stores its warm-up, so that it stays the same when it is resumed or extended.
    if options.warmup_steps is None:
        options.warmup_steps = min(total_steps // 10, 5000)
    warmup_steps = options.warmup_steps
    decay_steps = options.decay_steps or total_steps
    if warmup_steps > total_steps:
        log.warning(
            f"{total_steps} steps end within the warm-up of {warmup_steps}, "
            "before the learning rate reaches --lr"
        )

    def schedule(step: int) -> float:
        if step < warmup_steps:
            return step / warmup_steps
        done = min(1, (step - warmup_steps) / max(1, decay_steps - warmup_steps))
        return (1 + math.cos(math.pi * done)) / 2

    return schedule


def cache_features(
    run: Run, folder: str | Path, model: Model, train_set: data.NarratedClips
) -> None:
    """Encode the clips that the cache lacks. The training set then reads from it."""
    run.length(train_set)  # refuses a batch that is too large, before the long wait
    cache = FeatureCache(folder, model, train_set.sampling.crop)
    train_set.cache = cache

    gaps = data.CacheGaps(train_set, cache)
    added_here = cache.fill(run.prepare(model).eval(), run.batches(gaps, list))
    added = sum(run.gather([added_here]))
    log.info(f"feature cache: {added} of {len(gaps)} clips added to {folder}")

    if isinstance(model, image_text.ImageTextModel):
        some = range(0, len(train_set), math.ceil(len(train_set) / 1000))
        model.head.centre_on(train_set[number]["grid"] for number in some)


def data_source(run: Run, options: Options) -> str:
    return run.data_source(demo.generate, options.demo_train, options.demo_held_out)


@script
def main() -> None:
    options = parse_options(Options, PRESETS)
    flags.refuse_for_mode(options)

    with Run(options) as run:
        methods.choose(options)
        transcribe = None
        if options.transcribe:
            transcribe = Transcriber(run, options.whisper, options.language)

        match options.mode:
            case "train":
                source = data_source(run, options)
                train(run, options, selection.read_splits(options, source, transcribe))
            case "eval":
                source = data_source(run, options)
                name, split = selection.split_to_score(options, source, run.provenance, transcribe)
                model = run.prepare(load_model(run, options))
                run.report(evaluate(run, selection.evaluator(options, model.config, split, name)))
            case "predict":
                predict(run, options)
            case "check":
                source = data_source(run, options)
                read = partial(selection.read_splits, options, source, transcribe)
                check_data(run, read, partial(selection.as_trained, options), draw_sample)
            case "export":
                model = load_model(run, options)
                export_onnx(run, export.graphs(model), partial(export.write_words, model))


if __name__ == "__main__":
    main()
