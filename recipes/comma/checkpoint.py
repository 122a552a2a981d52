"""Where a model's first weights come from: an export, the authors' files, or encoders from the Hub."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import files, text_models
from common.errors import UserError, first_line
from common.options import RunOptions
from common.provenance import weights_name
from common.weights import (
    describe_source,
    fetch_folder,
    is_foreign_file,
    load_strictly,
    read_tensor,
    read_tensors,
    rename,
)

from .encoders import FrameNetwork
from .head import FactoredAttention
from .model import NarrationConfig, NarrationModel
from .s3d import Unit
from .text import Dictionary

log = logging.getLogger(__name__)

_OPTIONS = ("model", "width", "num_frames", "fps", "image_size", "max_words", "lowercase")
_FREE = {
    "num_frames",
    "fps",
    "image_size",
    "max_words",
    "lowercase",
}  # a trained model can be run with others
_SOURCES = ("encoders", "video encoder", "text encoder")  # the facts that name pretrained weights

_AUTHORS_NAMES: dict[str, str | None] = {
    r"^text_module\.word_embd\.": "text_encoder.table.",
    r"^text_module\.fc1\.": "text_encoder.layer.",
    r"^(text_module\.fc2|lang_proj_mat\.0)\.": "head.text.",
    r"^(fc|vis_proj_mat\.0)\.": "head.video.",
    r"^sa_layer\.vis_attn_mat\.": "head.video_attention.",
    r"^sa_layer\.text_attn_mat\.": "head.text_attention.",
    r"\.in_proj_": ".input_",
    r"\.out_proj\.": ".output_",
    r"(conv_2c|conv_b[12]_b)\.(conv|bn)1\.": r"\1.0.\g<2>1.",
    r"(conv_2c|conv_b[12]_b)\.(conv|bn)2\.": r"\1.1.\g<2>1.",
    r"^conv1\.": "video_encoder.stem.",
    r"^conv_2b\.": "video_encoder.reduce.",
    r"^conv_2c\.": "video_encoder.expand.",
    r"^gating\.fc\.": "video_encoder.gate.",
    r"^mixed_": "video_encoder.block_",
    r"\.conv_b([123])_b\.": r".branch_\1.",
    r"\.gating_b(\d)\.fc\.": r".gates.\1.",
    r"\.conv1\.weight$": ".weight",
    r"\.bn1\.weight$": ".scale",
    r"\.bn1\.bias$": ".shift",
    r"\.bn1\.": ".norm.",
}


def build_model(options: Any, sentences: Callable[[], Iterable[str]]) -> NarrationModel:
    """Return the model that the options describe, and write back to them what `--weights` decides.

    `sentences` gives the training captions, from which a tiny text encoder takes its words.
    """
    if options.resume_from is not None:
        model = _open(options.resume_from, options)
        _write_back(model, options, options.resume_from, _OPTIONS)
        return model
    if options.weights is not None:
        if options.encoders is not None and options.mode == "train":
            raise UserError(
                "give --weights for a whole model, or --encoders for a new head, but not both"
            )
        model = _open(options.weights, options)
        if "model" in options.given and options.model == "comma" != model.config.model:
            raise UserError(
                f"{options.weights} is a MIL-NCE model; to put CoMMA's head on it, give it as --encoders"
            )
        _write_back(model, options, options.weights, _OPTIONS)
        return model
    if options.encoders is not None:
        parent = _open(options.encoders, options)
        _write_back(parent, options, options.encoders, _FREE)
        config = dataclasses.replace(parent.config, model=options.model, width=options.width)
        model = NarrationModel(config, parent.tokenizer)
        model.video_encoder, model.text_encoder = parent.video_encoder, parent.text_encoder
        inherited = {
            name: fact for name, fact in parent.provenance.facts.items() if name in _SOURCES
        }
        model.provenance.facts = {"encoders": describe_source(options.encoders)} | inherited
        model.provenance.facts["started from"] = weights_name(options.encoders)
    else:
        model = _from_parts(options, sentences)
    for module in model.head.modules():
        if isinstance(module, FactoredAttention) and options.zero_init_attention:
            nn.init.zeros_(module.output_weight)
    return model


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the authors' tensors under our names, with each block's three entry convolutions joined."""
    ours = rename(tensors, _AUTHORS_NAMES)
    for name in [name for name in ours if name.endswith("running_mean")]:
        ours.setdefault(name.replace("running_mean", "num_batches_tracked"), torch.tensor(0))
    for name in [name for name in ours if ".conv_b0." in name]:
        parts = [
            name.replace("conv_b0", branch) for branch in ("conv_b0", "conv_b1_a", "conv_b2_a")
        ]
        if all(part in ours and ours[part].shape[1:] == ours[name].shape[1:] for part in parts):
            found = [ours.pop(part) for part in parts]
            ours[name.replace("conv_b0", "entry")] = torch.cat(found) if found[0].ndim else found[0]
    return ours


def from_authors(
    tensors: Mapping[str, Tensor], source: str | Path, **settings: Any
) -> NarrationModel:
    """Their files store no configuration: the tensors tell the model, the stem and the sizes."""
    ours = convert(tensors)
    if (
        not {"video_encoder.stem.weight", "text_encoder.table.weight", "head.video.bias"}
        <= ours.keys()
    ):
        raise UserError(f"{source}: not a MIL-NCE or CoMMA checkpoint in the authors' layout")
    config = NarrationConfig(
        model="comma"
        if any(re.match("sa_layer|vis_proj_mat", name) for name in tensors)
        else "mil_nce",
        video_encoder="s3d"
        if ours["video_encoder.stem.weight"].shape[1:2] == (24,)
        else "s3d_plain",
        vocabulary_size=len(ours["text_encoder.table.weight"]),
        width=len(ours["head.video.bias"]),
        **settings,
    )
    model = NarrationModel(config)
    load_strictly(model, ours, source)
    return model.eval()


def _open(source: str, options: Any) -> NarrationModel:
    path = Path(source).expanduser()
    if is_foreign_file(path):
        model = from_authors(
            read_tensors(path, "state_dict"),
            path,
            **{name: getattr(options, name) for name in _FREE},
        )
        model.tokenizer = _dictionary(options.dictionary, path, model.config.vocabulary_size)
        model.provenance.facts["encoders"] = describe_source(path)
        return model
    changes = {name: getattr(options, name) for name in _FREE & options.given}
    return NarrationModel.from_pretrained(source, **changes)


def _write_back(
    model: NarrationModel, options: RunOptions, source: str, names: Iterable[str]
) -> None:
    for name in names:
        found, asked = getattr(model.config, name), getattr(options, name)
        if found != asked and name in options.given:
            raise UserError(f"{source} has {name} {found}, but the options ask for {asked}")
        setattr(options, name, found)


def _dictionary(given: str | None, beside: Path, rows: int) -> Dictionary:
    candidates = (
        [Path(given).expanduser()]
        if given
        else [beside.parent / "s3d_dict.npy", beside.parent / "dict.npy"]
    )
    path = next((path for path in candidates if given or path.is_file()), None)
    if path is None:
        raise UserError(
            f"{beside} needs its word list: put s3d_dict.npy or dict.npy beside it, or give --dictionary"
        )
    dictionary = Dictionary.read(path)
    fit = f"{path} has {len(dictionary.words)} words, and the table in {beside} has rows for {rows - 1}"
    if len(dictionary.words) >= rows or not dictionary.words:
        raise UserError(fit)
    if len(dictionary.words) < rows - 1:
        log.warning(f"{fit}: is it the right list?")
    return dictionary


def _from_parts(options: Any, sentences: Callable[[], Iterable[str]]) -> NarrationModel:
    settings = {name: getattr(options, name) for name in _OPTIONS}
    from_scratch = options.video_encoder in ("s3d", "s3d_plain", "tiny")
    if (from_scratch and options.freeze_video) or (
        options.text_encoder in ("word2vec", "tiny") and options.freeze_text
    ):
        raise UserError(
            "a frozen encoder needs pretrained weights: give --encoders s3d_howto100m.pth, or use --config hub, "
            "or train it with --freeze_video false --freeze_text false"
        )
    video: dict[str, Any] = {"video_encoder": options.video_encoder}
    if not from_scratch:
        timm_settings, video_tensors = _timm_network(options)
        video = {"video_encoder": "timm", "timm": timm_settings}

    if options.text_encoder == "tiny":
        tokenizer: Any = Dictionary.of(sentences(), options.lowercase)
        words: dict[str, Any] = {
            "text_encoder": "tiny",
            "vocabulary_size": len(tokenizer.words) + 1,
        }
    elif options.text_encoder == "word2vec":
        if options.word2vec is None:
            raise UserError(
                "--text_encoder word2vec needs --word2vec: word2vec.pth, or a checkpoint that has the table"
            )
        path = Path(options.word2vec).expanduser()
        table = read_tensor(path, "text_module.word_embd.weight", "state_dict")
        tokenizer, words = (
            _dictionary(options.dictionary, path, len(table)),
            {"vocabulary_size": len(table)},
        )
    else:
        described, tokenizer = text_models.describe_text_model(options.text_encoder)
        words = {
            "text_encoder": "transformers",
            "transformers": described,
            "vocabulary_size": len(tokenizer),
        }

    model = NarrationModel(NarrationConfig(**settings, **video, **words), tokenizer)
    if not from_scratch:
        load_strictly(
            model.get_submodule("video_encoder.network"), video_tensors, options.video_encoder
        )
    elif options.kaiming_init:
        for module in model.video_encoder.modules():
            if isinstance(module, Unit | nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    if options.text_encoder == "word2vec":
        load_strictly(model.get_submodule("text_encoder.table"), {"weight": table}, path)
    elif options.text_encoder != "tiny":
        tensors = text_models.read_text_model(options.text_encoder)
        load_strictly(model.get_submodule("text_encoder.network"), tensors, options.text_encoder)

    video_source = None if from_scratch else options.video_encoder
    text_source = {"tiny": None, "word2vec": options.word2vec}.get(
        options.text_encoder, options.text_encoder
    )
    for name, source in {"video encoder": video_source, "text encoder": text_source}.items():
        model.provenance.facts[name] = describe_source(source) if source else "from random weights"
    return model


def _timm_network(options: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings of a `FrameNetwork` and its pretrained tensors."""
    import timm

    folder = fetch_folder(options.video_encoder)
    try:
        stored = files.read_json(folder / "config.json")
        facts = stored["pretrained_cfg"]
        settings = {
            "architecture": stored["architecture"],
            "stage": options.video_stage - 1 if options.video_stage else -1,
            "frames_per_cell": options.frames_per_cell,
            "fixed_size": options.image_size if facts.get("fixed_input_size") else None,
            "mean": facts["mean"],
            "std": facts["std"],
        }
        network = timm.create_model(
            f"local-dir:{folder}", pretrained=True, **FrameNetwork.arguments(settings)
        )
    except Exception as error:  # timm raises assertion, lookup and runtime errors alike
        raise UserError(
            f"--video_encoder {options.video_encoder}: not a timm model with this stage ({first_line(error)})"
        ) from None
    return settings, dict(network.state_dict())
