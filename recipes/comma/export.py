"""A model as three ONNX graphs, so that a clip or a sentence is encoded once for all pairs."""

from __future__ import annotations

import functools
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from common.onnx_export import Graph, Input, example_images, write_tokenizer

from . import text
from .head import AttentionHead, score_at_once
from .methods import Model

_CLIPS = {0: "clips"}
_SENTENCES = {0: "sentences"}


@torch.no_grad()
def graphs(model: Model) -> dict[str, Graph]:
    config = model.config
    model.eval()

    # Video
    clips = example_images(3, config.num_frames, config.image_size, config.image_size)
    about = "RGB frames at `fps`, each resized whole with Pillow's filter `resample`"
    video = Graph(
        model,
        model.watch,
        inputs={"video": Input(clips, about, _CLIPS)},
        outputs={"grid": "features over time, height and width, for match.onnx"},
        notes={"fps": config.fps, "resample": Image.Resampling(config.resample).name},
    )

    # Text
    lengths = torch.tensor([[3], [config.max_words], [1], [2]])
    mask = torch.arange(config.max_words) < lengths
    tokens = (torch.arange(mask.numel()).view_as(mask) % _known_ids(model) + 1) * mask
    masks = Input(mask, "true at the real tokens, and always at the first", _SENTENCES)
    words = Graph(
        model,
        model.encode_sentences,
        inputs={"tokens": Input(tokens, _about_tokens(model), _SENTENCES), "mask": masks},
        outputs={"embeddings": "for match.onnx"},
    )

    # Every pair
    pairs = Graph(
        model,
        functools.partial(_match, model),
        inputs={
            "grid": Input(model.watch(clips), "from video.onnx", _CLIPS),
            "embeddings": Input(model.encode_sentences(tokens, mask), "from text.onnx", _SENTENCES),
            "mask": masks,
        },
        outputs={
            "scores": "how well each clip matches each sentence, as logits",
            "heat": "where: each pair's map over time, height and width sums to 1",
        },
    )
    return {"video": video, "text": words, "match": pairs}


def write_words(model: Model, folder: Path) -> None:
    config = model.config
    if isinstance(model.tokenizer, text.Dictionary):
        text.save(model.tokenizer, folder)
    else:
        write_tokenizer(model.tokenizer, folder, config.max_words, config.lowercase)


def _match(model: Model, grid: Tensor, embeddings: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(model.head, AttentionHead):  # its own `score` loops over blocks of pairs
        scores = score_at_once(model.head.encode_clips(grid.flatten(1, 3)), embeddings, mask)
    else:
        scores = model.score(grid, embeddings, mask)
    return scores, model.locate(grid, embeddings, mask).transpose(0, 1)


def _known_ids(model: Model) -> int:
    if isinstance(model.tokenizer, text.Dictionary):
        return len(model.tokenizer.words)
    return len(model.tokenizer) - 1


def _about_tokens(model: Model) -> str:
    if not isinstance(model.tokenizer, text.Dictionary):
        return "the ids that tokenizer.json gives in the `tokenizers` package"
    case = "in lower case" if model.config.lowercase else "as written, or else in lower case"
    return (
        f"each word's place in the `words` of tokenizer.json, from 1. Look a word up {case}, "
        "leave out unknown ones, and pad with 0"
    )
