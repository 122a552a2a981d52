"""BERT and its tokenizer, from transformers."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import transformers

from common.errors import UserError
from common.text_models import build_text_model, cut, encodable, token_ids

log = logging.getLogger(__name__)

_TINY = {"model_type": "bert", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TINY_WORDS = 4000


def build_bert(
    settings: dict[str, Any], dropout: float, layers_averaged: int, max_tokens: int
) -> Any:
    """Return an untrained text encoder, without the pooler that nothing here uses."""
    if layers_averaged > depth(settings):
        raise UserError(
            f"text_layers is {layers_averaged}, but the text encoder has {depth(settings)}"
        )
    return build_text_model(settings, max_tokens, dropout)


def depth(settings: dict[str, Any]) -> int:
    """Return the number of layers, which each family of models stores under its own name."""
    return int(transformers.AutoConfig.for_model(**settings).num_hidden_layers)


def tiny_bert(phrases: Iterable[str]) -> tuple[dict[str, Any], Any]:
    """Return an untrained BERT's config, and a tokenizer of the phrases' words and letters."""
    blank = transformers.BertTokenizer()
    backend = blank.backend_tokenizer
    counts: Counter[str] = Counter()
    for phrase in set(phrases):
        normalised = backend.normalizer.normalize_str(encodable(phrase))
        counts.update(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(normalised))

    special = sorted(blank.get_vocab(), key=blank.get_vocab().get)
    words = sorted(counts, key=lambda word: (-counts[word], word))[:_TINY_WORDS]
    letters = [prefix + letter for letter in sorted(set("".join(counts))) for prefix in ("", "##")]
    pieces = dict.fromkeys([*special, *words, *letters])
    vocabulary = {piece: index for index, piece in enumerate(pieces)}

    sizes = {"vocab_size": len(vocabulary), "intermediate_size": 64, "max_position_embeddings": 64}
    return _TINY | sizes, transformers.BertTokenizer(vocabulary)


def tokenize(
    tokenizer: Any, phrases: Sequence[str], max_tokens: int, warn: bool = True
) -> list[list[int]]:
    """Return each phrase's ids with [CLS] and [SEP], cut to `max_tokens`."""
    whole = token_ids(tokenizer, phrases)
    count = sum(len(ids) > max_tokens for ids in whole)
    if warn and count:
        log.warning(
            f"{count} of {len(whole)} phrases were cut to {max_tokens} tokens (--max_tokens)"
        )
    return [cut(ids, max_tokens) for ids in whole]
