"""Text encoders and tokenizers from transformers, by Hub id or folder."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from .errors import UserError, first_line
from .hub_models import opening

TOKENIZER_FILE = "tokenizer.json"


def describe_text_model(source: str) -> tuple[dict[str, Any], Any]:
    """Return the config, as plain data, and the tokenizer."""
    with opening(source, "a text model") as name:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Transformers makes one up when the files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(
            f"--text_encoder {source}: it has no vocabulary (vocab.txt or {TOKENIZER_FILE})"
        )
    return config.to_diff_dict() | {"model_type": config.model_type}, tokenizer


def build_text_model(
    settings: Mapping[str, Any], max_tokens: int, dropout: float | None = None
) -> Any:
    """Return an untrained encoder, without a pooler. `dropout` replaces the config's rates."""
    config = transformers.AutoConfig.for_model(**settings)
    for name in (
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "dropout",
        "attention_dropout",
    ):
        if dropout is not None and hasattr(config, name):
            setattr(config, name, dropout)
    if config.is_encoder_decoder:
        raise UserError(
            f"the text encoder must be like BERT; {config.model_type} is an encoder and a decoder"
        )
    if max_tokens > getattr(config, "max_position_embeddings", max_tokens):
        raise UserError(
            f"{max_tokens} tokens are asked for, "
            f"but the text encoder reads {config.max_position_embeddings}"
        )
    model = transformers.AutoModel.from_config(config, dtype="float32")
    model.pooler = None
    return model


def read_text_model(source: str) -> dict[str, Tensor]:
    """Return the pretrained tensors."""
    with opening(source, "a text model") as name:
        model, report = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
    # Left out, the tensors that transformers has made up fail the strict load.
    made_up = ("pooler.", *report["missing_keys"])
    return {
        name: tensor for name, tensor in model.state_dict().items() if not name.startswith(made_up)
    }


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    (folder / TOKENIZER_FILE).write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")


def load_tokenizer(folder: Path) -> Any:
    path = folder / TOKENIZER_FILE
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path}: not a readable tokenizer ({first_line(error)})") from None


def token_ids(tokenizer: Any, sentences: Sequence[str]) -> list[list[int]]:
    """Return each whole sentence's ids, with the tokenizer's start and end marks."""
    ids: list[list[int]] = tokenizer(
        [encodable(sentence) for sentence in sentences], verbose=False
    )["input_ids"]
    return ids


def cut(ids: list[int], max_tokens: int) -> list[int]:
    """Shorten a sentence, keeping its end mark."""
    return ids if len(ids) <= max_tokens else ids[: max_tokens - 1] + ids[-1:]


def encodable(sentence: str) -> str:
    """JSON and command lines can hold half of a surrogate pair, which tokenizers refuse."""
    return re.sub("[\ud800-\udfff]", "\ufffd", sentence)
