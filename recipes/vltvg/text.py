"""BERT and its tokenizer, from transformers."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from common.errors import UserError, first_line

log = logging.getLogger(__name__)

TOKENIZER_FILE = "tokenizer.json"
_TINY = {"model_type": "bert", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY_WORDS = 4000


def build_bert(settings: dict[str, Any], dropout: float, layers_averaged: int, max_tokens: int) -> Any:
    """Return an untrained text encoder, without the pooler that nothing here uses."""
    config = transformers.AutoConfig.for_model(**settings)
    for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout"):
        if hasattr(config, name):
            setattr(config, name, dropout)
    if layers_averaged > config.num_hidden_layers:
        raise UserError(f"text_layers is {layers_averaged}, but the text encoder has {config.num_hidden_layers}")
    if max_tokens > config.max_position_embeddings:
        raise UserError(f"max_tokens is {max_tokens}, but the text encoder reads {config.max_position_embeddings}")
    bert = transformers.AutoModel.from_config(config, dtype="float32")
    bert.pooler = None
    return bert


def depth(settings: dict[str, Any]) -> int:
    """Return the number of layers, which each family of models stores under its own name."""
    return int(transformers.AutoConfig.for_model(**settings).num_hidden_layers)


def describe_bert(source: str) -> tuple[dict[str, Any], Any]:
    """Return the config and the tokenizer of a Hub id or a folder."""
    with _opening(source) as name:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes one up when the files are missing
        raise UserError(f"--text_encoder {source}: it has no vocabulary (vocab.txt or {TOKENIZER_FILE})")
    return config.to_diff_dict() | {"model_type": config.model_type}, tokenizer


def read_bert(source: str) -> dict[str, Tensor]:
    """Return the pretrained tensors of a Hub id or a folder."""
    with _opening(source) as name:
        bert, report = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    # Left out, the tensors that transformers has made up fail the strict load.
    made_up = ("pooler.", *report["missing_keys"])
    return {name: tensor for name, tensor in bert.state_dict().items() if not name.startswith(made_up)}


def tiny_bert(phrases: Iterable[str]) -> tuple[dict[str, Any], Any]:
    """Return the config of a BERT to train from scratch, and a tokenizer of the phrases' words and letters."""
    blank = transformers.BertTokenizer()
    backend = blank.backend_tokenizer
    counts = Counter(
        word
        for phrase in set(phrases)
        for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(_encodable(phrase)))
    )
    words = sorted(counts, key=lambda word: (-counts[word], word))[:_TINY_WORDS]
    letters = [prefix + letter for letter in sorted(set("".join(counts))) for prefix in ("", "##")]
    special = sorted(blank.get_vocab(), key=blank.get_vocab().get)
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys([*special, *words, *letters]))}
    sizes = {"vocab_size": len(vocabulary), "intermediate_size": 64, "max_position_embeddings": 64}
    return _TINY | sizes, transformers.BertTokenizer(vocabulary)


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


def tokenize(tokenizer: Any, phrases: Sequence[str], max_tokens: int, warn: bool = True) -> list[list[int]]:
    """Return each phrase's ids with [CLS] and [SEP]. Longer phrases than `max_tokens` lose their ends."""
    whole = tokenizer([_encodable(phrase) for phrase in phrases], verbose=False)["input_ids"]
    if warn and (cut := sum(len(ids) > max_tokens for ids in whole)):
        log.warning(f"{cut} of {len(whole)} phrases were cut to {max_tokens} tokens (--max_tokens)")
    return [ids if len(ids) <= max_tokens else ids[: max_tokens - 1] + ids[-1:] for ids in whole]


def _encodable(phrase: str) -> str:
    """JSON and command lines can hold half of a surrogate pair, which the tokenizer refuses."""
    return re.sub("[\ud800-\udfff]", "\ufffd", phrase)


@contextmanager
def _opening(source: str) -> Iterator[str]:
    """Silence the table of unused pretraining heads, and turn a failure into one line."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield str(Path(source).expanduser())
    except Exception as error:  # the Hub's and the library's errors have no common base
        raise UserError(
            f"--text_encoder {source}: not a BERT in a folder or on the Hub ({first_line(error)})"
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
