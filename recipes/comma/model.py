"""A video encoder, a text encoder and a head: CoMMA with attention, or MIL-NCE with a dot product."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.pretrained import Pretrained
from common.text_models import TOKENIZER_FILE
from common.video import duration
from common.weights import fetch_folder

from . import clips, heat, text
from .encoders import FrameNetwork, TextModel, TinyText, TinyVideo, WordVectors
from .head import AttentionHead, DotProductHead
from .s3d import S3d

_CLIPS_AT_ONCE = 16  # through an encoder that keeps nothing for a backward pass
_LIMITS = {"num_frames": 256, "fps": 240, "image_size": 1024, "max_words": 512, "width": 4096}


@dataclass(frozen=True)
class NarrationConfig:
    """CoMMA's by default. narration_grounding.py explains each entry."""

    model: str = "comma"
    video_encoder: str = "s3d"  # s3d, s3d_plain, tiny or timm
    text_encoder: str = "word2vec"  # word2vec, tiny or transformers
    vocabulary_size: int = 66_250
    width: int = 512
    num_frames: int = 16
    fps: float = 5.0
    image_size: int = 224
    max_words: int = 20
    lowercase: bool = False
    timm: dict[str, Any] = field(default_factory=dict)
    transformers: dict[str, Any] = field(default_factory=dict)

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
    model_type = "narration"
    config_class = NarrationConfig
    config: NarrationConfig

    def __init__(self, config: NarrationConfig, tokenizer: Any = None) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.video_encoder, self.text_encoder = _video_encoder(config), _text_encoder(config)
        sizes = self.video_encoder.channels, self.text_encoder.channels, config.width
        self.head: AttentionHead | DotProductHead = (
            AttentionHead(*sizes)
            if config.model == "comma"
            else DotProductHead(*sizes, self.text_encoder.pools_padding)
        )
        self.video_frozen = False
        self._kept_in_eval: list[nn.Module] = []

    def freeze(self, video: bool, words: bool, norms: bool) -> None:
        """Stop training an encoder, which then runs as in evaluation, or fix just the batch-norm statistics."""
        self.video_frozen = video
        frozen = [
            encoder
            for encoder, chosen in [(self.video_encoder, video), (self.text_encoder, words)]
            if chosen
        ]
        for encoder in frozen:
            encoder.requires_grad_(False)
        self._kept_in_eval = frozen + [
            m for m in self.modules() if norms and isinstance(m, nn.BatchNorm2d)
        ]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._kept_in_eval:
            module.eval()
        return self

    def forward(
        self, tokens: Tensor, mask: Tensor, video: Tensor | None = None, grid: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the codes of clips and of sentences, for `head.score`, and the video encoder's grid.

        tokens, mask: [N, L], from `tokenise`.
        video: [B, T, H, W, 3], uint8.
        grid: [B, t, h, w, C], in place of `video` when a frozen encoder has seen it already.
        """
        if grid is None:
            assert video is not None, "give `video` or `grid`"
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.video_frozen):
                grid = self.watch(video)
        clip_codes, sentence_codes = self.head(
            grid.flatten(1, 3).float(), self.text_encoder(tokens, mask), mask
        )
        return clip_codes, sentence_codes, grid.detach()

    def watch(self, video: Tensor) -> Tensor:
        """[B, T, H, W, 3], uint8 or in 0..1 -> [B, t, h, w, C]."""
        whole = torch.is_grad_enabled() or self.video_encoder.training
        parts = [video] if whole else video.split(_CLIPS_AT_ONCE)
        return torch.cat([self.video_encoder(part) for part in parts])

    def tokenise(self, sentences: Sequence[str], any_case: bool = True) -> tuple[Tensor, Tensor]:
        return text.tokenise(
            self.tokenizer, sentences, self.config.max_words, self.config.lowercase, any_case
        )

    def dropped_words(self, sentence: str, any_case: bool = True) -> list[str]:
        """Return the words that the model does not see: unknown ones, and those past `max_words`."""
        return text.dropped_words(
            self.tokenizer, sentence, self.config.max_words, self.config.lowercase, any_case
        )

    def read(self, sentences: Sequence[str], any_case: bool = True) -> tuple[Tensor, Tensor]:
        """Return the sentences' codes and their mask."""
        tokens, mask = (
            tensor.to(self.head.video.weight.device)
            for tensor in self.tokenise(sentences, any_case)
        )
        parts = zip(tokens.split(256), mask.split(256), strict=True)
        return torch.cat(
            [self.head.encode_sentences(self.text_encoder(*part), part[1]) for part in parts]
        ), mask

    def score(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return how well each clip matches each sentence of `read`: [B, N], in fp32."""
        codes = self.head.encode_clips(grid.flatten(1, 3))
        with torch.autocast(grid.device.type, enabled=False):
            return self.head.score(codes.float(), sentences.float(), mask)

    def locate(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return heat maps [N, B, t, h, w] in fp32, each of which sums to 1."""
        codes = self.head.encode_clips(grid.flatten(1, 3), for_locating=True)
        with torch.autocast(grid.device.type, enabled=False):
            maps = self.head.locate(codes.float(), sentences.float(), mask)
        return maps.transpose(0, 1).unflatten(-1, grid.shape[1:4])

    @torch.no_grad()
    def point(self, video: str | Path, sentence: str) -> list[tuple[float, int, int]]:
        """Return the time, x and y of what a sentence describes, for each frame of a video at the model's rate."""
        path, config = Path(video).expanduser(), self.config
        codes, mask = self.read([sentence])

        def windows() -> Iterator[heat.Window]:
            for number in range(math.ceil(duration(path) / config.seconds - 1e-6)):
                start = number * config.seconds
                clip = clips.read(
                    path, start, config.fps, config.num_frames, config.image_size, "squash"
                )
                maps = self.locate(self.watch(clip.frames[None].to(codes.device)), codes, mask)[
                    0, 0
                ]
                yield heat.Window(maps, clip.count, clip.size)

        frames = heat.frame_by_frame(windows(), config.num_frames)
        return [
            (number / config.fps, *heat.peak(cells, size))
            for number, (cells, size) in enumerate(frames)
        ]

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
        name = {
            "comma": "CoMMA (Tan et al., NeurIPS 2021)",
            "mil_nce": "MIL-NCE (Miech et al., CVPR 2020)",
        }
        return (
            f"# {name[self.config.model]}\n\nIt points at what a sentence describes in a video, and ranks clips.\n\n"
            "```\npython recipes/narration_grounding.py --mode predict --weights THIS_FOLDER --input VIDEO "
            '--phrase "..."\n```\n\n'
            "In Python, `recipes.comma.model.NarrationModel.from_pretrained` opens this folder. The terms of the "
            "encoders and data that it was trained from apply.\n"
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


def _video_encoder(config: NarrationConfig) -> S3d | FrameNetwork | TinyVideo:
    if config.video_encoder in ("s3d", "s3d_plain"):
        return S3d(space_to_depth=config.video_encoder == "s3d")
    return (
        TinyVideo(config.num_frames)
        if config.video_encoder == "tiny"
        else FrameNetwork(config.timm)
    )


def _text_encoder(config: NarrationConfig) -> WordVectors | TinyText | TextModel:
    if config.text_encoder == "transformers":
        return TextModel(config.transformers, config.max_words)
    return (TinyText if config.text_encoder == "tiny" else WordVectors)(config.vocabulary_size)
