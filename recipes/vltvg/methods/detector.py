"""A zero-shot detector as a `Grounder`: as it comes, adapted on cached features, or fine-tuned."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.run import Run

from ..checkpoint import stored_config
from ..data import benchmark_of
from ..grounder import Found, Grounder
from ..query import Query
from ..readers import COCO_BENCHMARKS, Splits
from ..transforms import Augmentation
from .detector_data import CachedPhrases, DetectorImages, ImagePhrases, store, target_of
from .detector_loss import ranking_loss
from .detector_model import Detector, Ranked, locator
from .detector_networks import DEFAULT_DETECTOR, Candidates
from .training import Options, Training

log = logging.getLogger(__name__)

NAME = "detector"


@dataclass
class DetectorGrounder(Grounder):
    model: Detector  # for its preprocessor and config only: in training its weights may be sharded
    nms_iou: float
    cache: Path | None  # of a frozen network's candidates

    def dataset(self, queries: list[Query]) -> DetectorImages:
        model = self.model
        return DetectorImages(queries, model.preprocessor, model.config.digest, self.cache)

    def find(
        self, model: Detector, batch: Any, queries: Sequence[Query], for_drawing: bool = False
    ) -> Iterator[Found]:
        samples = batch["samples"]
        for sample, candidates in zip(samples, self.candidates(model, samples), strict=True):
            ranked: Ranked = model.ranker(candidates).cpu()
            for position, number in enumerate(sample["numbers"]):
                query = queries[number]
                found = Found(number, *ranked.detections(position, query.size, self.nms_iou))
                if query.box:
                    own = Ranked(*(part[position : position + 1] for part in ranked))
                    found.for_losses["rank"] = float(ranking_loss(own, target_of(query)[None]))
                yield found

    def candidates(self, model: Detector, samples: list[dict[str, Any]]) -> list[Candidates]:
        """Return each image's candidates, and compute and store those that the cache lacked."""
        missing = [sample for sample in samples if "candidates" not in sample]
        if not missing:
            return [sample["candidates"] for sample in samples]

        questions = [sample["question"] for sample in missing]
        if self.cache is None:
            return model.propose(questions)

        # In fp32, so that launches of any precision can share the cache.
        with torch.no_grad(), torch.autocast(questions[0].pixels.device.type, enabled=False):
            for sample, candidates in zip(missing, model.propose(questions), strict=True):
                store(self.cache, sample["key"], candidates)
                sample["candidates"] = candidates
        return [sample["candidates"] for sample in samples]

    def losses(
        self, queries: Sequence[Query], kept: Sequence[Mapping[str, Any]]
    ) -> dict[str, float]:
        return {"rank": math.fsum(entry["rank"] for entry in kept) / len(kept)}


def open_for_use(run: Run, options: Options) -> Grounder:
    model = open_model(run, options)
    return _grounder(run, options, run.prepare(model))


def for_training(
    run: Run, options: Options, queries: list[Query], val_queries: list[Query]
) -> Training:
    # best/ must never be worse on validation than the start.
    if "eval_first" not in options.given:
        options.eval_first = True

    model = open_model(run, options)
    grounder = _grounder(run, options, model)
    val_set = grounder.dataset(val_queries)
    groups = [_group("ranker", model.ranker, options.lr)]

    if model.is_whole:
        run.provenance.facts["adaptation"] = "fine-tuned whole"
        groups.append(_group("detector", model.network, options.detector_lr))
        train_set = ImagePhrases(queries, model.preprocessor, augmentation(options, queries).flip)
        return Training(model, groups, train_set, train_set.collate, grounder, val_set)

    run.provenance.facts["adaptation"] = "a ranker on frozen features"
    images = grounder.dataset(queries)
    _fill_cache(run, grounder, images)
    repeats = math.ceil(options.batch_size / len(queries))  # so that any few phrases fill a batch
    if repeats > 1:
        log.info(f"each of the {len(queries)} training phrases counts {repeats} times an epoch")
    cached = CachedPhrases(images, repeats)
    return Training(model, groups, cached, cached.collate, grounder, val_set)


def check_start(options: Options, splits: Splits) -> None:
    if benchmark_of(next(iter(splits.values()))) in COCO_BENCHMARKS:
        log.warning(
            "zero-shot detectors are trained on photographs that may include this benchmark's "
            "evaluation images: scores do not compare with VLTVG's"
        )


def augmentation(options: Options, queries: list[Query]) -> Augmentation:
    """Fine-tuning may mirror an image. Nothing else changes it."""
    flip = options.flip if options.finetune else None
    return Augmentation(crop=0, jitter=0, flip=flip or 0.0, scale=False, shift=False)


def holds_network(weights: str) -> bool:
    """Return whether an export is of a fine-tuned detector."""
    settings = stored_config(weights).get("model")
    return isinstance(settings, dict) and bool(settings.get("network"))


def open_model(run: Run, options: Options) -> Detector:
    """Return the model that the options describe, and write back what its weights decide."""
    source = options.resume_from or options.weights
    if source is None:
        model = Detector.zero_shot(options.detector or DEFAULT_DETECTOR)
        run.provenance.facts["adaptation"] = "none"
        log.info(f"model: {model.config.detector}, a zero-shot detector, as it comes")
    else:
        model = _open_export(source, options)
        log.info(f"model: {source}, adapted from {model.config.detector}")

    options.method = NAME
    options.detector = options.detector or model.config.detector
    if options.mode == "train":
        if options.finetune:
            model.unfreeze()
        options.adopt({"finetune": model.is_whole}, source)

    if model.is_whole:
        options.refuse_flags(["cache_dir"], "only a frozen detector's features can be cached")
    elif options.mode == "train":
        names = ["detector_lr", "flip", "l1_weight", "giou_weight"]
        options.refuse_flags(names, "the detector is frozen; --config finetune trains it")
    return model


def _open_export(source: str, options: Options) -> Detector:
    if holds_network(source):
        if not options.resume_from:
            options.refuse_flags(["detector"], "--weights holds the whole detector")
    elif options.detector:
        return Detector.from_pretrained(source, detector=locator(options.detector))
    return Detector.from_pretrained(source)


def _grounder(run: Run, options: Options, model: Detector) -> DetectorGrounder:
    # On a CPU, more images at once cost memory and gain nothing.
    if options.eval_batch_size is None:
        options.eval_batch_size = 1 if run.device.type == "cpu" else 16

    cache = None
    if not model.is_whole:
        if options.cache_dir:
            cache = Path(options.cache_dir).expanduser()
        elif options.mode == "train":
            cache = run.folder("cache")
    return DetectorGrounder(model, options.nms_iou, cache)


def _group(name: str, module: torch.nn.Module, lr: float) -> dict[str, Any]:
    return {"name": name, "params": list(module.parameters()), "lr": lr, "waits": False}


def _fill_cache(run: Run, grounder: DetectorGrounder, images: DetectorImages) -> None:
    """Each process encodes its share. A stop loses one batch, since each image is stored alone."""
    log.info(f"frozen features of {len(images)} training images: {grounder.cache}")
    done = 0
    logged = time.monotonic()
    for batch in run.batches(images, images.collate):
        grounder.candidates(grounder.model, batch["samples"])

        done += len(batch["samples"]) * run.accelerator.num_processes
        if time.monotonic() > logged + 10:
            log.info(f"{min(done, len(images))}/{len(images)} images")
            logged = time.monotonic()
    run.accelerator.wait_for_everyone()
