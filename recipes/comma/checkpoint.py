"""A model's first weights: from an export, the authors' files, or encoders on the Hub."""

from __future__ import annotations

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from common import files, text_models
from common.errors import UserError, first_line
from common.hub_models import opening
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

OWN_VIDEO_ENCODERS = ("s3d", "s3d_plain", "tiny")  # any other name is an image network's

# The options that a model stores. A trained one can be run with other values of the free ones.
_FREE = ("num_frames", "fps", "image_size", "max_words", "lowercase")
_OPTIONS = ("model", "width", *_FREE)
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
    """Return the model that the options describe. They adopt what its weights decide.

    `sentences` gives the training captions, from which a tiny text encoder takes its words.
    """
    if options.resume_from is not None:
        model = _open(options.resume_from, options)
        options.adopt(_values(model.config, _OPTIONS), options.resume_from)
        return model
    if options.weights is not None:
        return _from_weights(options)

    model = _from_parts(options, sentences) if options.encoders is None else _new_head(options)
    if options.zero_init_attention:
        for module in model.head.modules():
            if isinstance(module, FactoredAttention):
                nn.init.zeros_(module.output_weight)
    return model


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the authors' tensors under our names, with each block's entry convolutions joined."""
    ours = rename(tensors, _AUTHORS_NAMES)
    for name in [name for name in ours if name.endswith("running_mean")]:
        ours.setdefault(name.replace("running_mean", "num_batches_tracked"), torch.tensor(0))

    branches = "conv_b0", "conv_b1_a", "conv_b2_a"
    for name in [name for name in ours if ".conv_b0." in name]:
        parts = [name.replace("conv_b0", branch) for branch in branches]
        if all(part in ours and ours[part].shape[1:] == ours[name].shape[1:] for part in parts):
            found = [ours.pop(part) for part in parts]
            ours[name.replace("conv_b0", "entry")] = torch.cat(found) if found[0].ndim else found[0]
    return ours


def from_authors(
    tensors: Mapping[str, Tensor], source: str | Path, **settings: Any
) -> NarrationModel:
    """Their files store no configuration: the tensors tell the model, the stem and the sizes."""
    ours = convert(tensors)
    needed = {"video_encoder.stem.weight", "text_encoder.table.weight", "head.video.bias"}
    if not needed <= ours.keys():
        raise UserError(f"{source}: not a MIL-NCE or CoMMA checkpoint in the authors' layout")

    has_attention = any(re.match("sa_layer|vis_proj_mat", name) for name in tensors)
    space_to_depth = ours["video_encoder.stem.weight"].shape[1:2] == (24,)
    config = NarrationConfig(
        model="comma" if has_attention else "mil_nce",
        video_encoder="s3d" if space_to_depth else "s3d_plain",
        vocabulary_size=len(ours["text_encoder.table.weight"]),
        width=len(ours["head.video.bias"]),
        **settings,
    )
    model = NarrationModel(config)
    load_strictly(model, ours, source)
    return model.eval()


def _from_weights(options: Any) -> NarrationModel:
    if options.encoders is not None and options.mode == "train":
        raise UserError(
            "give --weights for a whole model, or --encoders for a new head, but not both"
        )

    model = _open(options.weights, options)
    if "model" in options.given and options.model == "comma" and model.config.model != "comma":
        raise UserError(
            f"{options.weights} is a MIL-NCE model; "
            "to put CoMMA's head on it, give it as --encoders"
        )
    options.adopt(_values(model.config, _OPTIONS), options.weights)
    return model


def _new_head(options: Any) -> NarrationModel:
    parent = _open(options.encoders, options)
    options.adopt(_values(parent.config, _FREE), options.encoders)

    config = dataclasses.replace(parent.config, model=options.model, width=options.width)
    model = NarrationModel(config, parent.tokenizer)
    model.video_encoder = parent.video_encoder
    model.text_encoder = parent.text_encoder

    inherited = {name: fact for name, fact in parent.provenance.facts.items() if name in _SOURCES}
    model.provenance.facts = {"encoders": describe_source(options.encoders)} | inherited
    model.provenance.facts["started from"] = weights_name(options.encoders)
    return model


def _open(source: str, options: Any) -> NarrationModel:
    path = Path(source).expanduser()
    if not is_foreign_file(path):
        changes = _values(options, options.given.intersection(_FREE))
        return NarrationModel.from_pretrained(source, **changes)

    model = from_authors(read_tensors(path, "state_dict"), path, **_values(options, _FREE))
    model.tokenizer = _dictionary(options.dictionary, path, model.config.vocabulary_size)
    model.provenance.facts["encoders"] = describe_source(path)
    return model


def _values(settings: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def _dictionary(given: str | None, table: Path, rows: int) -> Dictionary:
    """Return the words of the file `table`, whose embeddings have `rows` rows with the padding."""
    if given:
        path = Path(given).expanduser()
    elif (table.parent / "s3d_dict.npy").is_file():
        path = table.parent / "s3d_dict.npy"
    elif (table.parent / "dict.npy").is_file():
        path = table.parent / "dict.npy"
    else:
        raise UserError(
            f"{table} needs its word list: "
            "put s3d_dict.npy or dict.npy beside it, or give --dictionary"
        )

    dictionary = Dictionary.read(path)
    count = len(dictionary.words)
    fit = f"{path} has {count} words, and the table in {table} has rows for {rows - 1}"
    if not 0 < count < rows:
        raise UserError(fit)
    if count < rows - 1:
        log.warning(f"{fit}: is it the right list?")
    return dictionary


def _from_parts(options: Any, sentences: Callable[[], Iterable[str]]) -> NarrationModel:
    """Return a new head on the encoders that --video_encoder and --text_encoder name."""
    new_video = options.video_encoder in OWN_VIDEO_ENCODERS
    new_text = options.text_encoder in ("word2vec", "tiny")
    if (new_video and options.freeze_video) or (new_text and options.freeze_text):
        raise UserError(
            "a frozen encoder needs pretrained weights: give --encoders s3d_howto100m.pth, "
            "or use --config quick or hub, "
            "or train it with --freeze_video false --freeze_text false"
        )

    # The configuration
    settings = _values(options, _OPTIONS)
    settings["video_encoder"] = options.video_encoder
    if not new_video:
        settings["video_encoder"], settings["timm"], video_tensors = _image_network(options)

    tokenizer: Any
    if options.text_encoder == "tiny":
        tokenizer = Dictionary.of(sentences(), options.lowercase)
        settings["text_encoder"] = "tiny"
        settings["vocabulary_size"] = len(tokenizer.words) + 1
    elif options.text_encoder == "word2vec":
        table, tokenizer = _word2vec(options)
        settings["vocabulary_size"] = len(table)
    else:
        settings["transformers"], tokenizer = text_models.describe_text_model(options.text_encoder)
        settings["text_encoder"] = "transformers"
        settings["vocabulary_size"] = len(tokenizer)

    model = NarrationModel(NarrationConfig(**settings), tokenizer)
    facts = model.provenance.facts
    facts["video encoder"] = facts["text encoder"] = "from random weights"

    # The video encoder's weights
    if not new_video:
        network = model.get_submodule("video_encoder.network")
        load_strictly(network, video_tensors, options.video_encoder)
        facts["video encoder"] = describe_source(options.video_encoder)
    elif options.kaiming_init:
        for module in model.video_encoder.modules():
            if isinstance(module, Unit | nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    # The text encoder's weights
    if options.text_encoder == "word2vec":
        embeddings = model.get_submodule("text_encoder.table")
        load_strictly(embeddings, {"weight": table}, options.word2vec)
        facts["text encoder"] = describe_source(options.word2vec)
    elif options.text_encoder != "tiny":
        tensors = text_models.read_text_model(options.text_encoder)
        load_strictly(model.get_submodule("text_encoder.network"), tensors, options.text_encoder)
        facts["text encoder"] = describe_source(options.text_encoder)
    return model


def _word2vec(options: Any) -> tuple[Tensor, Dictionary]:
    if options.word2vec is None:
        raise UserError(
            "--text_encoder word2vec needs --word2vec: "
            "word2vec.pth, or a checkpoint that has the word embeddings"
        )
    path = Path(options.word2vec).expanduser()
    table = read_tensor(path, "text_module.word_embd.weight", "state_dict")
    return table, _dictionary(options.dictionary, path, len(table))


def _image_network(options: Any) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """Return the library of --video_encoder, its settings and its pretrained tensors."""
    folder = fetch_folder(options.video_encoder)
    stored = files.read_json(folder / "config.json")
    if isinstance(stored, dict) and "model_type" in stored and "pretrained_cfg" not in stored:
        return "transformers", *_backbone(options)
    return "timm", *_timm_network(options, folder)


def _backbone(options: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings of a `FrameBackbone` and its pretrained tensors."""
    needed = "a timm network or a transformers backbone (such as DINOv2) with this --video_stage"
    with opening(options.video_encoder, needed) as name:
        found = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(found) not in transformers.MODEL_FOR_BACKBONE_MAPPING:
            raise UserError(f"--video_encoder {name} is a `{found.model_type}`, not {needed}")
        found.out_indices = [options.video_stage or len(found.stage_names) - 1]

        # AutoBackbone would ask the Hub about a local folder.
        kind = transformers.MODEL_FOR_BACKBONE_MAPPING[type(found)]
        network, report = kind.from_pretrained(
            name, config=found, dtype="float32", output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    config = network.config.to_diff_dict() | {"model_type": network.config.model_type}
    settings = {
        "config": json.loads(json.dumps(config)),
        "frames_per_cell": options.frames_per_cell,
        "mean": list(processor.image_mean),
        "std": list(processor.image_std),
    }
    # Some backbones add a norm to each stage's output, which no classifier's file has.
    missing = [name for name in report["missing_keys"] if "hidden_states_norms" not in name]
    if missing:
        raise UserError(f"--video_encoder {options.video_encoder}: it lacks {min(missing)}")
    return settings, dict(network.state_dict())


def _timm_network(options: Any, folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the settings of a `FrameNetwork` and its pretrained tensors."""
    import timm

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
            f"--video_encoder {options.video_encoder}: "
            f"not a timm model with this stage ({first_line(error)})"
        ) from None
    return settings, dict(network.state_dict())
