"""Where first weights come from: an export, the authors' checkpoint, or a DETR and a BERT."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common import files, text_models
from common.errors import UserError
from common.nn.attention import split_stacked_projections
from common.nn.resnet import architecture_of, convert_resnet
from common.options import RunOptions
from common.weights import (
    describe_source,
    download,
    fetch_file,
    is_foreign_file,
    load_strictly,
    looks_like_hub_id,
    read_tensors,
    rename,
)

from . import text
from .model import Vltvg, VltvgConfig

log = logging.getLogger(__name__)

STOCK_DETR = {"resnet50": "facebook/detr-resnet-50", "resnet101": "facebook/detr-resnet-101"}
# No weight depends on these, so they may differ from those that an export was trained with.
_FREE = frozenset({"image_size", "max_tokens", "dropout", "mask_padding", "dilation"})

_TRUNK = "backbone.0.body."
_AUTHORS_NAMES: dict[str, str | None] = {
    r"^bert\.(pooler\.|embeddings\.position_ids)|\.pos_[xy]$": None,  # unused, or computed here
    r"^backbone\.1\.row_embed\.weight": "encoder.positions.rows",
    r"^backbone\.1\.col_embed\.weight": "encoder.positions.columns",
    r"^input_proj\.": "encoder.projection.",
    r"^trans_encoder\.": "",
    r"\.self_attn\.": ".attention.",
    r"\.norm1\.": ".attention_norm.",
    r"\.norm2\.": ".feed_forward_norm.",
    r"\.(linear1|ffn\.0)\.": ".feed_forward.0.",
    r"\.(linear2|ffn\.3)\.": ".feed_forward.3.",
    r"^bert_proj\.": "text_projection.",
    r"^trans_decoder\.decoder\.extra_encoder_layers\.0\.": "",
    r"^img2text_attn\.": "verification.attention.",
    r"^img_proj\.layers\.0\.": "verification.image_projection.",
    r"^text_proj\.layers\.0\.": "verification.text_projection.",
    r"^tf_": "verification.",
    r"^img2textcond_attn\.": "context.word_attention.",
    r"^img2img_attn\.": "context.cell_attention.",
    r"^norm_img\.": "context.visual_norm.",
    r"^norm_text_cond_img\.": "context.context_norm.",
    r"^trans_decoder\.": "",
    r"^decoder\.layers\.": "decoder.stages.",
    r"\.vis_query_embed\.weight": ".word_query",
    r"\.text_query_embed\.weight": ".cell_query",
    r"\.word_attn\.": ".word_attention.",
    r"\.img_attn\.": ".cell_attention.",
    r"\.norm\.0\.": ".word_norm.",
    r"\.norm\.1\.": ".cell_norm.",
    r"\.norm\.2\.": ".feed_forward_norm.",
    r"^bbox_embed\.": "box_head.",
}
# From DETR's own files, or from those of transformers, to the authors' names.
_DETR_NAMES: dict[str, str | None] = {
    r"^model\.": "",
    r"^backbone\.(conv_encoder\.)?model\.": _TRUNK,
    r"^(backbone\.)?position_embedding\.(row|col)(umn)?_embeddings": r"backbone.1.\2_embed",
    r"^input_projection\.": "input_proj.",
    r"^(transformer\.)?encoder\.": "trans_encoder.encoder.",
    r"^(?!backbone\.|input_proj\.|trans_encoder\.)": None,  # the detector's decoder and heads
    r"\.q_proj\.": ".query.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.": ".value.",
    r"\.o_proj\.": ".out_proj.",
    r"\.self_attn_layer_norm\.": ".norm1.",
    r"\.final_layer_norm\.": ".norm2.",
    r"(\.mlp)?\.fc(\d)\.": r".linear\2.",
}


def build_model(
    options: RunOptions, detr: str | None, text_encoder: str, phrases: Iterable[str] = ()
) -> Vltvg:
    """Return the model that the options describe, and write back to them what its weights decide.

    `phrases` give a `tiny` text encoder its vocabulary.
    """
    names = [f.name for f in dataclasses.fields(VltvgConfig) if hasattr(options, f.name)]
    asked = {name: getattr(options, name) for name in names}
    VltvgConfig(**asked)  # a bad option should not wait for a download

    source = options.resume_from or options.weights
    path = Path(source or "").expanduser()
    if source is None:
        exact_layers = "text_layers" in options.given
        model = _from_parts(detr, text_encoder, phrases, asked, exact_layers)
    elif is_foreign_file(path):
        tensors = read_tensors(path, "model")
        bert, tokenizer = text_models.describe_text_model(text_encoder)  # the file has neither
        model = from_authors(tensors, path, tokenizer, **asked, bert=bert)
    else:
        changes = {name: asked[name] for name in _FREE & options.given}
        model = Vltvg.from_pretrained(source, **changes)

    options.adopt({name: getattr(model.config, name) for name in names}, source or detr)
    return model


def stored_config(weights: str) -> dict[str, Any]:
    """Return an export's config.json, or nothing: whoever opens the model says what is wrong."""
    path = Path(weights).expanduser()
    with suppress(UserError):
        if not path.exists() and looks_like_hub_id(weights):
            path = download(weights, "config.json")
        config = files.read_json((path.parent if path.is_file() else path) / "config.json")
        if isinstance(config, dict):
            return config
    return {}


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the authors' tensors under our names."""
    backbone = {f"backbone.{name}": tensor for name, tensor in _trunk(tensors).items()}
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(_TRUNK)}
    return backbone | split_stacked_projections(rename(rest, _AUTHORS_NAMES))


def from_authors(
    tensors: Mapping[str, Tensor], source: str | Path, tokenizer: Any = None, **settings: Any
) -> Vltvg:
    """The tensors tell the backbone, and `settings` give the rest."""
    if "bert_proj.weight" not in tensors:
        is_detr = "input_proj.weight" in rename(tensors, _DETR_NAMES)
        hint = "; a DETR file goes to --detr" if is_detr else ""
        raise UserError(
            f"{source}: not a VLTVG checkpoint in the authors' layout (no `bert_proj.weight`){hint}"
        )
    settings["backbone"] = architecture_of(_trunk(tensors), source)
    model = Vltvg(VltvgConfig(**settings), tokenizer)
    load_strictly(model, convert(tensors), source)
    model.provenance.facts["weights"] = (
        f"{describe_source(source)}. VLTVG's authors have published no licence for theirs"
    )
    return model.eval()


def _trunk(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return convert_resnet(
        {name.removeprefix(_TRUNK): t for name, t in tensors.items() if name.startswith(_TRUNK)}
    )


def _from_parts(
    detr: str | None,
    text_encoder: str,
    phrases: Iterable[str],
    asked: Mapping[str, Any],
    exact_layers: bool,
) -> Vltvg:
    settings = dict(asked)
    detr = detr or STOCK_DETR.get(settings["backbone"])
    if detr is None:
        raise UserError(
            f"there is no stock DETR with a {settings['backbone']} backbone: "
            "pass --detr FILE or none"
        )

    # The DETR decides the backbone, and the BERT the size of the text encoder.
    visual = None
    if detr != "none":
        try:
            visual = rename(read_tensors(fetch_file(detr), "model"), _DETR_NAMES)
            settings["backbone"] = architecture_of(_trunk(visual), detr)
        except UserError as error:
            raise UserError(f"--detr {error}") from None
    if text_encoder == "tiny":
        bert, tokenizer = text.tiny_bert(phrases)
    else:
        bert, tokenizer = text_models.describe_text_model(text_encoder)
    if not exact_layers:  # a small BERT may have fewer than the paper averages
        settings["text_layers"] = min(settings["text_layers"], text.depth(bert))

    model = Vltvg(VltvgConfig(**settings, bert=bert), tokenizer)
    if visual is not None:
        _load_detr(model, visual, detr)
    _load_text_encoder(model, text_encoder)

    origin = "random" if detr == "none" else detr
    log.info(f"{model.config.backbone} and encoder: {origin}; text: {text_encoder}")
    return model


def _load_detr(model: Vltvg, tensors: Mapping[str, Tensor], source: str) -> None:
    visual = nn.ModuleDict({"backbone": model.backbone, "encoder": model.encoder})
    load_strictly(visual, convert(tensors), source)

    model.provenance.facts["detector"] = describe_source(source)
    if source in STOCK_DETR.values():
        model.provenance.facts["detector"] += ", trained on RefCOCO's evaluation images too"


def _load_text_encoder(model: Vltvg, source: str) -> None:
    if source == "tiny":
        # At BERT's 0.02, position and segment embeddings are as loud as the words, and all
        # phrases start out alike.
        nn.init.normal_(model.bert.embeddings.word_embeddings.weight, std=0.2)
        return

    load_strictly(model.bert, text_models.read_text_model(source), source)
    model.provenance.facts["text encoder"] = describe_source(source)
