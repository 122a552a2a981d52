"""Two encoders and a head: CoMMA with attention, or MIL-NCE with a dot product."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor

from common.errors import UserError
from common.nn.recompute import norm_layers
from common.pretrained import Pretrained
from common.samples import digest
from common.text_models import TOKENIZER_FILE
from common.weights import fetch_folder

from . import answer, text
from .contract import Sentences
from .encoders import FrameBackbone, FrameNetwork, TextModel, TinyText, TinyVideo, WordVectors
from .head import AttentionHead, DotProductHead
from .s3d import S3d

_CLIPS_AT_ONCE = 16  # through an encoder that keeps nothing for a backward pass
_SENTENCES_AT_ONCE = 256
_LIMITS = {"num_frames": 256, "fps": 240, "image_size": 1024, "max_words": 512, "width": 4096}


@dataclass(frozen=True)
class NarrationConfig:
    """CoMMA's by default. narration_grounding.py explains each entry."""

    model: str = "comma"
    video_encoder: str = "s3d"  # s3d, s3d_plain, tiny, timm or transformers
    text_encoder: str = "word2vec"  # word2vec, tiny or transformers
    vocabulary_size: int = 66_250
    width: int = 512
    num_frames: int = 16
    fps: float = 5.0
    image_size: int = 224
    max_words: int = 20
    lowercase: bool = False
    timm: dict[str, Any] = field(default_factory=dict)  # the image network, of either library
    transformers: dict[str, Any] = field(default_factory=dict)  # the text encoder

    resample: ClassVar[int] = Image.Resampling.BICUBIC

    def __post_init__(self) -> None:
        if self.video_encoder == "s3d" and (self.num_frames % 2 or self.image_size % 2):
            raise UserError("the s3d encoder needs an even num_frames and an even image_size")
        if self.image_size < 8:
            raise UserError("image_size must be at least 8")
        for name, most in _LIMITS.items():
            if getattr(self, name) > most:
                raise UserError(f"{name} {getattr(self, name):g} is past the limit of {most:,}")

    @property
    def seconds(self) -> float:
        """The length of a window: the frames that the model sees at once."""
        return self.num_frames / self.fps


class NarrationModel(Pretrained):
    """Training calls `forward`. Evaluation and prediction use it as a `contract.Grounder`."""

    model_type = "narration"
    config_class = NarrationConfig
    config: NarrationConfig
    min_score: float | None = None  # a contrastive loss ranks, and sets no level for a match

    def __init__(self, config: NarrationConfig, tokenizer: Any = None) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer
        self.video_frozen = self.text_frozen = self.norms_frozen = False

        self.video_encoder = _video_encoder(config)
        self.text_encoder = _text_encoder(config)
        sizes = self.video_encoder.channels, self.text_encoder.channels, config.width
        self.head: AttentionHead | DotProductHead
        if config.model == "comma":
            self.head = AttentionHead(*sizes)
        else:
            self.head = DotProductHead(*sizes, self.text_encoder.pools_padding)

    def freeze(self, video: bool, words: bool, norms: bool) -> None:
        """Freeze an encoder, which then runs as in evaluation, or just batch-norm statistics."""
        self.video_frozen, self.text_frozen, self.norms_frozen = video, words, norms
        if video:
            self.video_encoder.requires_grad_(False)
        if words:
            self.text_encoder.requires_grad_(False)

    def parameter_groups(self) -> list[dict[str, Any]]:
        projections = [*self.head.video.parameters(), *self.head.text.parameters()]
        attention = [p for name, p in self.head.named_parameters() if "attention" in name]
        encoders = [*self.video_encoder.parameters(), *self.text_encoder.parameters()]
        return [
            {"name": "projections", "params": projections},
            {"name": "attention", "params": attention},
            {"name": "encoders", "params": encoders},
        ]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.video_frozen:
            self.video_encoder.eval()
        if self.text_frozen:
            self.text_encoder.eval()

        # The layers are looked up now, because --sync_batchnorm replaces them after `freeze`.
        if self.norms_frozen:
            for layer in norm_layers(self):
                layer.eval()
        return self

    def forward(
        self, tokens: Tensor, mask: Tensor, video: Tensor | None = None, grid: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings of clips and sentences, for `head.score`, and the video's grid.

        tokens, mask: [N, L], from `tokenise`.
        video: [B, T, H, W, 3], uint8.
        grid: [B, t, h, w, C], in place of `video` when a frozen encoder has seen it already.
        """
        if grid is None:
            assert video is not None, "give `video` or `grid`"
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.video_frozen):
                grid = self.watch(video)

        regions = grid.flatten(1, 3).float()
        words = self.text_encoder(tokens, mask)
        clip_embeddings, sentence_embeddings = self.head(regions, words, mask)
        return clip_embeddings, sentence_embeddings, grid.detach()

    def watch(self, video: Tensor) -> Tensor:
        """[B, T, H, W, 3], uint8 or in 0..1 -> [B, t, h, w, C]."""
        whole = torch.is_grad_enabled() or self.video_encoder.training
        whole = whole or torch.compiler.is_exporting()  # where the batch has no fixed size
        parts = [video] if whole else video.split(_CLIPS_AT_ONCE)
        return torch.cat([self.video_encoder(part) for part in parts])

    def embed(self, video: Tensor) -> Tensor:
        return self.watch(video)

    def video_fingerprint(self, crop: str) -> str:
        config = self.config
        clip = config.fps, config.num_frames, config.image_size, crop
        tensors = self.video_encoder.state_dict().values()
        weights = (tensor.cpu().numpy().tobytes() for tensor in tensors)
        return digest([json.dumps([clip, config.timm], sort_keys=True), *weights])

    def tokenise(self, sentences: Sequence[str], any_case: bool = True) -> tuple[Tensor, Tensor]:
        return text.tokenise(
            self.tokenizer, sentences, self.config.max_words, self.config.lowercase, any_case
        )

    def dropped_words(self, sentence: str, any_case: bool = True) -> list[str]:
        """Return the words that the model does not see: unknown, or past `max_words`."""
        return text.dropped_words(
            self.tokenizer, sentence, self.config.max_words, self.config.lowercase, any_case
        )

    def knows_a_word(self, sentence: str) -> bool:
        if isinstance(self.tokenizer, text.Dictionary):
            tokens, _ = self.tokenise([sentence])
            return bool(tokens.any())
        return True

    def read(self, sentences: Sequence[str], any_case: bool = True) -> Sentences:
        device = self.head.video.weight.device
        tokens, mask = self.tokenise(sentences, any_case)
        tokens, mask = tokens.to(device), mask.to(device)

        embeddings = []
        for first in range(0, len(tokens), _SENTENCES_AT_ONCE):
            part = slice(first, first + _SENTENCES_AT_ONCE)
            embeddings.append(self.encode_sentences(tokens[part], mask[part]))
        return Sentences(torch.cat(embeddings), mask)

    def encode_sentences(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.head.encode_sentences(self.text_encoder(tokens, mask), mask)

    def score(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return how well each clip matches each sentence of `read`: [B, N], in fp32."""
        embeddings = self.head.encode_clips(grid.flatten(1, 3))
        with torch.autocast(grid.device.type, enabled=False):
            return self.head.score(embeddings.float(), sentences.float(), mask)

    def confidence(self, scores: Tensor) -> Tensor:
        return scores

    def locate(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return heat maps [N, B, t, h, w] in fp32, each of which sums to 1."""
        embeddings = self.head.encode_clips(grid.flatten(1, 3), for_locating=True)
        with torch.autocast(grid.device.type, enabled=False):
            maps = self.head.locate(embeddings.float(), sentences.float(), mask)
        return maps.transpose(0, 1).unflatten(-1, grid.shape[1:4])

    def point(self, video: Any, sentence: str, fps: float | None = None) -> Any:
        """Return the `Track` of what a sentence describes, in a file or in frames at `fps`."""
        return answer.point(self, video, sentence, fps)

    def preprocessing(self) -> dict[str, Any]:
        config = self.config
        return {
            "frames": config.num_frames,
            "fps": config.fps,
            "size": [config.image_size] * 2,
            "resize": "the whole frame, squashed; a benchmark's retrieval takes the central square",
            "scale": 1 / 255,
            "tokenizer": TOKENIZER_FILE,
        }

    def card(self) -> str:
        names = {
            "comma": "CoMMA (Tan et al., NeurIPS 2021)",
            "mil_nce": "MIL-NCE (Miech et al., CVPR 2020)",
        }
        return (
            f"# {names[self.config.model]}\n\n"
            "It points at what a sentence describes in a video, and ranks clips.\n\n"
            "```\npython recipes/narration_grounding.py --mode predict --weights THIS_FOLDER "
            '--input VIDEO --phrase "..."\n```\n\n'
            "In Python, `recipes.comma.load` opens this folder. "
            "The licences of the encoders and data that it was trained from apply.\n"
        )

    def save_config(self, folder: Path) -> None:
        super().save_config(folder)
        text.save(self.tokenizer, folder)

    @classmethod
    def from_pretrained(cls, source: str | Path, **changes: Any) -> Self:
        folder = fetch_folder(str(source), TOKENIZER_FILE)
        model = super().from_pretrained(folder, **changes)
        model.tokenizer = text.load(folder)
        return model


def _video_encoder(config: NarrationConfig) -> S3d | FrameNetwork | FrameBackbone | TinyVideo:
    if config.video_encoder in ("s3d", "s3d_plain"):
        return S3d(space_to_depth=config.video_encoder == "s3d")
    if config.video_encoder == "tiny":
        return TinyVideo(config.num_frames)
    if config.video_encoder == "transformers":
        return FrameBackbone(config.timm)
    return FrameNetwork(config.timm)


def _text_encoder(config: NarrationConfig) -> WordVectors | TinyText | TextModel:
    if config.text_encoder == "transformers":
        return TextModel(config.transformers, config.max_words)
    if config.text_encoder == "tiny":
        return TinyText(config.vocabulary_size)
    return WordVectors(config.vocabulary_size)
