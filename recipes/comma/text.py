"""From sentences to ids: by MIL-NCE's dictionary, or by a transformers tokenizer."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import files, text_models
from common.errors import UserError, first_line


def _words(sentence: str) -> list[str]:
    plain = unicodedata.normalize("NFC", sentence).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return re.findall(r"[\w']+", plain)


class Dictionary:
    """A word's id is its place in the list plus one. Other words are dropped."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._ids = {word: number for number, word in enumerate(self.words, 1)}
        self._ids_in_lower_case = {
            word.lower(): number for word, number in reversed(self._ids.items())
        }

    @classmethod
    def read(cls, path: Path) -> Dictionary:
        """Open `s3d_dict.npy`, or a text file with a word on each line."""
        if path.suffix.lower() != ".npy" or not path.is_file():
            return cls([line.strip() for line in files.read_text(path).split("\n") if line.strip()])
        try:
            words = np.load(path, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{path}: not a NumPy array of words ({first_line(error)})") from None
        if words.ndim != 1 or words.dtype.kind not in "US":
            raise UserError(
                f"{path}: expected a list of words, found {words.dtype} of shape {words.shape}"
            )
        if words.dtype.kind == "S":
            return cls([word.decode(errors="replace") for word in words.tolist()])
        return cls(words.tolist())

    @classmethod
    def of(cls, sentences: Iterable[str], lowercase: bool, size: int = 20_000) -> Dictionary:
        """Return the most frequent words."""
        if lowercase:
            sentences = map(str.lower, sentences)
        counts = Counter(word for sentence in sentences for word in _words(sentence))
        return cls(sorted(counts, key=lambda word: (-counts[word], word))[:size])

    def find(self, word: str, any_case: bool) -> int | None:
        """Return a word's id. With `any_case`, an unlisted one is looked up in lower case."""
        if word in self._ids or not any_case:
            return self._ids.get(word)
        return self._ids.get(word.lower()) or self._ids_in_lower_case.get(word.lower())

    def ids(self, sentence: str, any_case: bool = False) -> list[int]:
        found = (self.find(word, any_case) for word in _words(sentence))
        return [number for number in found if number]


def tokenise(
    tokenizer: Any,
    sentences: Sequence[str],
    max_words: int,
    lowercase: bool,
    any_case: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return ids [N, max_words] padded with 0, and a mask of the real words and the first slot."""
    sentences = [sentence.lower() for sentence in sentences] if lowercase else sentences
    if isinstance(tokenizer, Dictionary):
        rows = [tokenizer.ids(sentence, any_case)[:max_words] for sentence in sentences]
    else:
        rows = [
            text_models.cut(ids, max_words) for ids in text_models.token_ids(tokenizer, sentences)
        ]

    tokens = torch.tensor([ids + [0] * (max_words - len(ids)) for ids in rows])
    lengths = torch.tensor([max(1, len(ids)) for ids in rows])
    return tokens, torch.arange(max_words) < lengths[:, None]


def dropped_words(
    tokenizer: Any, sentence: str, max_words: int, lowercase: bool, any_case: bool
) -> list[str]:
    """Return the words that `tokenise` loses: unknown ones, and those past `max_words`."""
    sentence = sentence.lower() if lowercase else sentence
    if isinstance(tokenizer, Dictionary):
        words = _words(sentence)
        known = [place for place, word in enumerate(words) if tokenizer.find(word, any_case)]
        kept = set(known[:max_words])
        return [word for place, word in enumerate(words) if place not in kept]

    sentence = text_models.encodable(sentence)
    (encoding,) = tokenizer([sentence], verbose=False).encodings
    unknown = getattr(tokenizer.backend_tokenizer.model, "unk_token", None)
    kept = set(text_models.cut(list(range(len(encoding))), max_words))
    lost = [
        word
        for place, (word, token) in enumerate(zip(encoding.word_ids, encoding.tokens, strict=True))
        if word is not None and (token == unknown or place not in kept)
    ]
    return [sentence[slice(*encoding.word_to_chars(word))].strip() for word in dict.fromkeys(lost)]


def save(tokenizer: Any, folder: Path) -> None:
    if isinstance(tokenizer, Dictionary):
        (folder / text_models.TOKENIZER_FILE).write_text(
            json.dumps({"words": tokenizer.words}), encoding="utf-8"
        )
    else:
        text_models.save_tokenizer(tokenizer, folder)


def load(folder: Path) -> Any:
    stored = files.read_json(folder / text_models.TOKENIZER_FILE)
    if isinstance(stored, dict) and isinstance(stored.get("words"), list):
        return Dictionary(stored["words"])
    return text_models.load_tokenizer(folder)
