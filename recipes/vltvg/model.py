"""The VLTVG network: a DETR encoder and a BERT, verification, context, and a box decoder."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common import text_models
from common.errors import UserError
from common.given import Images
from common.images import IMAGENET_MEAN, IMAGENET_STD
from common.nn.attention import Attention
from common.nn.convolution import Conv
from common.nn.dropout import Dropout
from common.nn.resnet import ARCHITECTURES, FrozenNormResNet
from common.pretrained import Pretrained
from common.weights import fetch_folder

from . import text, transforms
from .answer import Scored, locate_each
from .boxes import to_picture
from .positions import LEARNED_CELLS, LearnedPositions, RelativeAttention, SinePositions


@dataclass(frozen=True)
class VltvgConfig:
    """The paper's model by default. visual_grounding.py explains each entry."""

    backbone: str = "resnet50"
    dilation: bool = False
    image_size: int = 640
    mask_padding: bool = False  # released weights depend on padding that counts as picture
    positions: str = "sine"
    width: int = 256
    heads: int = 8
    feedforward: int = 2048
    encoder_layers: int = 6
    pre_norm: bool = False
    decoder_stages: int = 6
    decoder_heads: int = 8
    decoder_feedforward: int = 2048
    offset_period: int = 20  # released weights depend on 20, whatever the grid
    corner_output: bool = False
    verification: bool = True
    verification_scale: float = 1.0
    verification_sigma: float = 0.5
    verification_power: float = 2.0
    text_layers: int = 4
    max_tokens: int = 40
    dropout: float = 0.1
    # A transformers config
    bert: dict[str, Any] = field(default_factory=lambda: {"model_type": "bert"})

    def __post_init__(self) -> None:
        counts = ["image_size", "width", "heads", "feedforward", "text_layers", "offset_period"]
        for name in [*counts, "decoder_stages", "decoder_heads", "decoder_feedforward"]:
            if getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 1")
        if self.backbone not in ARCHITECTURES:
            raise UserError(f"backbone must be one of {', '.join(ARCHITECTURES)}")
        if self.width % math.lcm(4, self.heads, self.decoder_heads):
            raise UserError("width must be a multiple of 4, of heads and of decoder_heads")
        largest = LEARNED_CELLS * (16 if self.dilation else 32)
        if self.positions == "learned" and self.image_size > largest:
            raise UserError(f"learned positions reach an image_size of {largest}")
        if self.verification_sigma <= 0 or self.verification_power < 1:
            raise UserError("verification_sigma must be above 0, and verification_power at least 1")
        if self.max_tokens < 3:
            raise UserError("max_tokens must be at least 3: it counts [CLS] and [SEP]")
        if not 0 <= self.dropout < 1:
            raise UserError("dropout must be below 1")


class Cells(NamedTuple):
    """Encoded pictures. They do not depend on the text, so any number of phrases can share them."""

    features: Tensor  # [B, H, W, C]
    positions: Tensor  # [B, H, W, C]
    mask: Tensor | None  # [B, H, W], true on the picture; None if padding is not masked

    def select(self, indices: Tensor) -> Cells:
        mask = None if self.mask is None else self.mask[indices]
        return Cells(self.features[indices], self.positions[indices], mask)


class Grounding(NamedTuple):
    """The last stage's box is the prediction."""

    boxes: Tensor  # [stages, B, 4] as cx, cy, w, h in fractions of the canvas
    verification: Tensor  # [B, H, W]
    attention: Tensor | None  # [stages, B, H, W], if asked for


class Vltvg(Pretrained):
    model_type = "vltvg"
    config_class = VltvgConfig
    config: VltvgConfig
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, config: VltvgConfig, tokenizer: Any = None) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer

        self.backbone = FrozenNormResNet(config.backbone, config.dilation)
        self.encoder = Encoder(config, self.backbone.channels[-1])
        self.bert = text.build_bert(
            config.bert, config.dropout, config.text_layers, config.max_tokens
        )
        self.text_projection = nn.Linear(self.bert.config.hidden_size, config.width)
        self.verification = Verification(config) if config.verification else nn.Identity()
        self.context = Context(config) if config.verification else nn.Identity()
        self.decoder = Decoder(config)
        self.box_head = BoxHead(config)

        # `Attention` has drawn its three input projections by Xavier's rule for their stack.
        drawn = (".query.weight", ".key.weight", ".value.weight")
        for part in (self.verification, self.context, self.decoder):
            for name, parameter in part.named_parameters():
                if parameter.ndim > 1 and not name.endswith(drawn):
                    nn.init.xavier_uniform_(parameter)

        for name, values in {"pixel_mean": IMAGENET_MEAN, "pixel_std": IMAGENET_STD}.items():
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(
        self,
        images: Tensor,
        regions: Tensor,
        tokens: Tensor,
        token_mask: Tensor,
        frozen: Collection[str] = (),
    ) -> Tensor:
        """Return boxes [stages, B, 4] as cx, cy, w, h in canvas fractions, one phrase per image.

        images: [B, 3, H, W] canvases, in uint8 or normalised already.
        regions: [B, 4], the top, left, height and width of the picture on each canvas.
        tokens, token_mask: [B, L], the mask true at real tokens.
        frozen: those of "backbone", "encoder" and "bert" that need no gradient in this pass.
        """
        cells = self.encode(images, regions, frozen)
        words = self.read(tokens, token_mask, frozen)
        return self.ground(cells, words, token_mask).boxes

    def locate(self, picture: Images, phrase: str | Sequence[str]) -> Any:
        """Return the box that `phrase` names as a `Located`: x1, y1, x2, y2 in the image's pixels.

        Several phrases give a dictionary of those, and several images a list.
        """
        return locate_each(self, picture, phrase, self._find)

    @torch.no_grad()
    def _find(self, image: Image.Image, phrases: list[str]) -> list[Scored]:
        side = self.config.image_size
        device = self.pixel_mean.device
        canvas, region = transforms.centre(image, side)
        cells = self.encode(canvas[None].to(device), region[None].to(device))

        found: list[Scored] = []
        for ids in text.tokenize(self.tokenizer, phrases, self.config.max_tokens):
            tokens = torch.tensor([ids], device=device)
            token_mask = torch.ones_like(tokens).bool()
            boxes = self.ground(cells, self.read(tokens, token_mask), token_mask).boxes[-1]
            found.append((to_picture(boxes.cpu(), torch.tensor(image.size), region, side), None))
        return found

    def normalise(self, images: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the backbone's input [B, 3, H, W], and a mask [B, 1, H, W], true on the image."""
        inside = transforms.on_picture(regions, *images.shape[-2:])
        if images.dtype == torch.uint8:
            images = (images - self.pixel_mean).div_(self.pixel_std)
        return images * inside, inside  # released weights depend on zeros after normalisation

    def encode(self, images: Tensor, regions: Tensor, frozen: Collection[str] = ()) -> Cells:
        pixels, inside = self.normalise(images, regions)
        with _gradients("backbone" not in frozen):
            maps = self.backbone(pixels)[-1]

        mask = None
        if self.config.mask_padding:
            mask = F.interpolate(inside.float(), maps.shape[-2:])[:, 0].bool()

        with _gradients("encoder" not in frozen or maps.requires_grad):
            features, positions = self.encoder(maps, mask)
        return Cells(features, positions, mask)

    def read(self, tokens: Tensor, token_mask: Tensor, frozen: Collection[str] = ()) -> Tensor:
        """[B, L] -> words [B, L, C]."""
        mask = token_mask
        if self.bert.config.model_type == "bert":
            # Given two dimensions, BERT reads the mask back from the device, to see if it matters.
            mask = token_mask.bool()[:, None, None]

        with _gradients("bert" not in frozen):
            output = self.bert(input_ids=tokens, attention_mask=mask, output_hidden_states=True)
        last_layers = torch.stack(output.hidden_states[-self.config.text_layers :])
        words: Tensor = self.text_projection(last_layers.mean(0))
        return words

    def ground(
        self, cells: Cells, words: Tensor, token_mask: Tensor, attention: bool = False
    ) -> Grounding:
        """Find phrase b of words [B, L, C] in picture b of `cells`."""
        grid = cells.features.shape[1:3]
        visual = cells.features.flatten(1, 2)
        positions = cells.positions.flatten(1, 2)
        mask = None if cells.mask is None else cells.mask.flatten(1)

        if self.config.verification:
            scores = self.verification(visual, words, token_mask)
            fused = self.context(visual, mask, grid, words, token_mask) * scores[..., None]
        else:
            scores, fused = visual.new_ones(visual.shape[:2], dtype=torch.float32), visual
        states, looks = self.decoder(fused + positions, visual, mask, words, token_mask, attention)

        maps = torch.stack(looks).unflatten(-1, grid) if looks else None
        return Grounding(self.box_head(states), scores.unflatten(-1, grid), maps)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "canvas": [self.config.image_size] * 2,
            "resize": (
                "the long side to the canvas, bilinear with antialiasing; "
                "centred on zeros after normalisation"
            ),
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
            "tokenizer": text_models.TOKENIZER_FILE,
            "max_tokens": self.config.max_tokens,
        }

    def card(self) -> str:
        return (
            "# VLTVG visual grounding\n\n"
            "Finds the box that a phrase names, by the method of Yang et al. "
            "(CVPR 2022, arXiv 2205.00272). "
            "It always gives one box, also for a phrase that names nothing in the picture.\n\n"
            "    python recipes/visual_grounding.py --mode predict --weights THIS_FOLDER "
            '--input photo.jpg --phrase "the dog on the left"\n\n'
            "The terms of its training data, and of the DETR and BERT weights "
            "that it started from, apply.\n"
        )

    def save_config(self, folder: Path) -> None:
        super().save_config(folder)
        if self.tokenizer is not None:
            text_models.save_tokenizer(self.tokenizer, folder)

    @classmethod
    def from_pretrained(cls, source: str | Path, **changes: Any) -> Self:
        folder = fetch_folder(str(source), text_models.TOKENIZER_FILE)
        model = super().from_pretrained(folder, **changes)
        model.tokenizer = text_models.load_tokenizer(folder)
        return model


def _gradients(wanted: bool) -> torch.set_grad_enabled:
    return torch.set_grad_enabled(wanted and torch.is_grad_enabled())


def _feed_forward(width: int, hidden: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, hidden), nn.ReLU(), Dropout(dropout), nn.Linear(hidden, width)
    )


class Encoder(nn.Module):
    """DETR's projection and transformer encoder."""

    def __init__(self, config: VltvgConfig, channels: int) -> None:
        super().__init__()
        self.projection = Conv(channels, config.width, 1)
        kinds = {"sine": SinePositions, "learned": LearnedPositions}
        self.positions = kinds[config.positions](config.width)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.norm = nn.LayerNorm(config.width) if config.pre_norm else nn.Identity()

    def forward(self, maps: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Maps [B, channels, H, W], mask [B, H, W] -> features and positions, each [B, H, W, C]."""
        grid = maps.shape[-2:]
        if mask is None:
            positions = self.positions(maps.new_ones(1, *grid, dtype=torch.bool))
        else:
            positions = self.positions(mask)
            mask = mask.flatten(1)

        x = self.projection(maps).flatten(2).mT
        for layer in self.layers:
            x = layer(x, positions.flatten(1, 2), mask)
        return self.norm(x).unflatten(1, grid), positions.expand(maps.shape[0], -1, -1, -1)


class EncoderLayer(nn.Module):
    def __init__(self, config: VltvgConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.attention = Attention(config.width, config.heads, config.dropout)
        self.attention_norm = nn.LayerNorm(config.width)
        self.feed_forward = _feed_forward(config.width, config.feedforward, config.dropout)
        self.feed_forward_norm = nn.LayerNorm(config.width)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor | None) -> Tensor:
        """[B, N, C] -> [B, N, C]."""

        def attend(values: Tensor) -> Any:
            placed = values + positions
            return self.attention(placed, placed, values, mask)

        if self.pre_norm:
            x = x + self.dropout(attend(self.attention_norm(x)))
            x = x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
        else:
            x = self.attention_norm(x + self.dropout(attend(x)))
            x = self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))
        return x


class Verification(nn.Module):
    """Scores each cell by how well it agrees with what it finds in the phrase."""

    def __init__(self, config: VltvgConfig) -> None:
        super().__init__()
        self.attention = Attention(config.width, config.decoder_heads, config.dropout)
        self.image_projection = nn.Linear(config.width, config.width)
        self.text_projection = nn.Linear(config.width, config.width)
        self.scale = nn.Parameter(torch.tensor([float(config.verification_scale)]))
        self.sigma = nn.Parameter(torch.tensor([float(config.verification_sigma)]))
        self.power = config.verification_power

    def forward(self, visual: Tensor, words: Tensor, token_mask: Tensor) -> Tensor:
        """[B, N] in fp32, from visual [B, N, C] and words [B, L, C]."""
        described = self.text_projection(self.attention(visual, words, words, token_mask))
        seen = self.image_projection(visual)

        seen = F.normalize(seen.float(), dim=-1)
        described = F.normalize(described.float(), dim=-1)
        cosine = (seen * described).sum(-1)
        distance = (1 - cosine).abs().pow(self.power)  # rounding can take a cosine past 1
        return self.scale * torch.exp(-distance / (2 * self.sigma.square()))


class Context(nn.Module):
    """Lets each cell gather from the cells that the phrase relates it to."""

    def __init__(self, config: VltvgConfig) -> None:
        super().__init__()
        self.word_attention = Attention(config.width, config.decoder_heads, config.dropout)
        self.cell_attention = RelativeAttention(
            config.width, config.decoder_heads, config.dropout, config.offset_period
        )
        self.visual_norm = nn.LayerNorm(config.width)
        self.context_norm = nn.LayerNorm(config.width)

    def forward(
        self,
        visual: Tensor,
        mask: Tensor | None,
        grid: torch.Size,
        words: Tensor,
        token_mask: Tensor,
    ) -> Tensor:
        """[B, N, C] from visual [B, N, C], which is a `grid` of cells, and words [B, L, C]."""
        guided = (visual + self.word_attention(visual, words, words, token_mask)).unflatten(1, grid)
        context = self.cell_attention(guided, guided, visual, mask)
        fused: Tensor = self.visual_norm(visual) + self.context_norm(context)
        return fused


class Decoder(nn.Module):
    def __init__(self, config: VltvgConfig) -> None:
        super().__init__()
        self.word_query = nn.Parameter(torch.zeros(1, config.width))
        self.cell_query = nn.Parameter(torch.zeros(1, config.width))
        self.stages = nn.ModuleList(DecoderStage(config) for _ in range(config.decoder_stages))
        self.norm = nn.LayerNorm(config.width)

    def forward(
        self,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        words: Tensor,
        token_mask: Tensor,
        attention: bool,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return each stage's state, [stages, B, C], and if asked its attention, [B, N] each."""
        state = torch.zeros(words.shape[0], 1, words.shape[-1], device=words.device)
        states, looks = [], []
        for stage in cast("Iterable[DecoderStage]", self.stages):
            state, query = stage(
                state, self.word_query, self.cell_query, keys, values, mask, words, token_mask
            )
            states.append(state[:, 0])
            if attention:
                looks.append(stage.cell_attention.probabilities(query, keys, mask)[:, 0])
        return self.norm(torch.stack(states)), looks


class DecoderStage(nn.Module):
    def __init__(self, config: VltvgConfig) -> None:
        super().__init__()
        self.word_attention = Attention(config.width, config.decoder_heads, config.dropout)
        self.cell_attention = Attention(config.width, config.decoder_heads, config.dropout)
        self.feed_forward = _feed_forward(config.width, config.decoder_feedforward, 0.0)
        self.word_norm = nn.LayerNorm(config.width)
        self.cell_norm = nn.LayerNorm(config.width)
        self.feed_forward_norm = nn.LayerNorm(config.width)

    def forward(
        self,
        state: Tensor,
        word_query: Tensor,
        cell_query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        words: Tensor,
        token_mask: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the next state and the query that read the picture, each [B, 1, C]."""
        # Released weights depend on this step having no residual, and on `values` that the phrase
        # has not touched.
        gathered = self.word_attention(state + word_query, words, words, token_mask)
        query = self.word_norm(gathered) + cell_query

        state = self.cell_norm(state + self.cell_attention(query, keys, values, mask))
        return self.feed_forward_norm(state + self.feed_forward(state)), query


class BoxHead(nn.Module):
    def __init__(self, config: VltvgConfig) -> None:
        super().__init__()
        self.corners = config.corner_output
        width = config.width
        self.layers = nn.ModuleList(nn.Linear(width, outputs) for outputs in (width, width, 4))

    def forward(self, states: Tensor) -> Tensor:
        """[..., C] -> [..., 4] as cx, cy, w, h. In fp32, as bf16 would move an edge by pixels."""
        first, second, last = self.layers
        with torch.autocast(states.device.type, enabled=False):
            boxes: Tensor = last(second(first(states.float()).relu()).relu()).sigmoid()
        if self.corners:
            start, end = boxes.chunk(2, -1)
            return torch.cat([(start + end) / 2, (end - start).abs()], -1)
        return boxes
