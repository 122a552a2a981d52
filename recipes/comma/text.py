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
    return re.findall(r"[\w']+", unicodedata.normalize("NFC", sentence).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


class Dictionary:
    """A word's id is its place in the list plus one. Other words are dropped."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._ids = {word: number for number, word in enumerate(self.words, 1)}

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
            raise UserError(f"{path}: expected a list of words, found {words.dtype} of shape {words.shape}")
        return cls([word.decode(errors="replace") if isinstance(word, bytes) else word for word in words.tolist()])

    @classmethod
    def of(cls, sentences: Iterable[str], lowercase: bool, size: int = 20_000) -> Dictionary:
        """Return the most frequent words."""
        counts = Counter(word for text in sentences for word in _words(text.lower() if lowercase else text))
        return cls(sorted(counts, key=lambda word: (-counts[word], word))[:size])

    def ids(self, sentence: str) -> list[int]:
        return [self._ids[word] for word in _words(sentence) if word in self._ids]


def tokenise(tokenizer: Any, sentences: Sequence[str], max_words: int, lowercase: bool) -> tuple[Tensor, Tensor]:
    """Return ids [N, max_words] padded with 0, and a mask that is true at real words and always at the first slot."""
    sentences = [sentence.lower() for sentence in sentences] if lowercase else sentences
    if isinstance(tokenizer, Dictionary):
        rows = [tokenizer.ids(sentence)[:max_words] for sentence in sentences]
    else:
        rows = [text_models.cut(ids, max_words) for ids in text_models.token_ids(tokenizer, sentences)]
    lengths = torch.tensor([max(1, len(ids)) for ids in rows])
    return torch.tensor([ids + [0] * (max_words - len(ids)) for ids in rows]), torch.arange(max_words) < lengths[
        :, None
    ]


def save(tokenizer: Any, folder: Path) -> None:
    if isinstance(tokenizer, Dictionary):
        (folder / text_models.TOKENIZER_FILE).write_text(json.dumps({"words": tokenizer.words}), encoding="utf-8")
    else:
        text_models.save_tokenizer(tokenizer, folder)


def load(folder: Path) -> Any:
    stored = files.read_json(folder / text_models.TOKENIZER_FILE)
    if isinstance(stored, dict) and isinstance(stored.get("words"), list):
        return Dictionary(stored["words"])
    return text_models.load_tokenizer(folder)
