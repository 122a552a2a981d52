"""VLTVG, the paper's model, made ready to train or to answer."""

from __future__ import annotations

import logging

from common.errors import UserError
from common.run import Run

from .. import data
from ..checkpoint import STOCK_DETR, build_model
from ..grounder import Grounder, VltvgGrounder
from ..groups import parameter_groups
from ..model import Vltvg
from ..phrases import mirror
from ..query import Query
from ..readers import COCO_BENCHMARKS, Splits
from ..transforms import Augmentation
from .training import Options, Training

log = logging.getLogger(__name__)

NAME = "vltvg"


def open_model(run: Run, options: Options) -> Vltvg:
    return build_model(options, options.detr, options.text_encoder)


def open_for_use(run: Run, options: Options) -> Grounder:
    model = run.prepare(open_model(run, options))
    return VltvgGrounder(model, options.l1_weight, options.giou_weight)


def for_training(
    run: Run, options: Options, queries: list[Query], val_queries: list[Query]
) -> Training:
    # The model. An untrained text encoder takes its vocabulary from the phrases.
    vocabulary = (phrase for query in queries for phrase in (query.phrase, mirror(query.phrase)))
    model = build_model(options, options.detr, options.text_encoder, vocabulary)
    if options.detr == "none" and not (options.weights or options.resume_from):
        model.backbone.calibrate(data.calibration_pixels(queries, model))
    if options.detr != "none" and options.backbone != "tiny":
        for name in ("conv1", "layer1"):  # as in DETR, pretrained early layers stay frozen
            model.backbone.get_submodule(name).requires_grad_(False)

    # The samples, as this model takes them
    train_set = data.TrainingSet(queries, model, augmentation(options, queries), on_device=True)
    grounder = VltvgGrounder(model, options.l1_weight, options.giou_weight)
    val_set = grounder.dataset(val_queries)

    # A group for each part
    rates = {
        "head": options.lr,
        "backbone": options.backbone_lr,
        "encoder": options.encoder_lr,
        "bert": options.bert_lr,
    }
    groups = parameter_groups(model, rates, options.freeze if options.freeze_epochs else [])
    if all(group["waits"] for group in groups):
        raise UserError("--freeze leaves nothing to train in the first epochs")
    return Training(model, groups, train_set, data.collate, grounder, val_set)


def check_start(options: Options, splits: Splits) -> None:
    """The stock DETR was trained on RefCOCO's evaluation images, so there it must be named."""
    benchmark = data.benchmark_of(next(iter(splits.values())))
    if benchmark not in COCO_BENCHMARKS or options.weights:
        return

    if options.detr is None and not options.resume_from:
        raise UserError(
            "the stock DETR was trained on this benchmark's evaluation images. Give --detr a file "
            "that was not, such as the authors' detr-r50-unc.pth, or accept a marked score with "
            f"--detr {STOCK_DETR['resnet50']}"
        )
    if options.detr in (None, *STOCK_DETR.values()):
        log.warning(
            "the stock DETR was trained on these evaluation images: "
            "scores do not compare with the paper's"
        )


def augmentation(options: Options, queries: list[Query]) -> Augmentation:
    # The benchmarks' words for sides are known. A user's phrases may name a side in any words.
    usual = 0.5 if data.benchmark_of(queries) else 0.0
    crop = usual if options.crop is None else options.crop
    flip = usual if options.flip is None else options.flip
    return Augmentation(crop, options.jitter, flip, options.scale, options.shift)
