"""The ActionMAE network: a token per modality, an autoencoder for the missing ones, and fusion.

N clips, T frames, M modalities, K memory tokens, C classes, width W.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from common.images import IMAGENET_MEAN, IMAGENET_STD
from common.nn.attention import Attention
from common.nn.recompute import norm_layers
from common.pretrained import Pretrained, as_text

from . import data, transforms
from .answer import Probabilities, clips_in, with_frames_joined
from .config import ActionMaeConfig
from .encoders import RESNETS, ResNet, SkeletonEncoder
from .sensors import IMAGE_KINDS
from .sensors import subsets_of as subsets_of
from .sequences import FrozenFeatures, sequence_encoder

# Each modality's own logits [N, M, C] -> the factors [M] on its gradients.
Modulate = Callable[[Tensor], Tensor]

_DEPTH_RANGES = {
    "frame": "each frame from its minimum to its maximum",
    "clip": "all frames from 0 to the clip's farthest surface, "
    "as recipes.actionmae.depth.clip_range finds it",
}
_CLASSES_IN_CARD = 120


class Output(NamedTuple):
    logits: Tensor  # [N, C]
    reconstruction: (
        Tensor  # [N], the squared error of the predicted tokens; 0 where none is missing
    )


class ActionMae(Pretrained):
    """Also the baseline, which has no autoencoder and puts zeros in place of a missing token."""

    model_type = "actionmae"
    config_class = ActionMaeConfig
    config: ActionMaeConfig

    def __init__(self, config: ActionMaeConfig) -> None:
        super().__init__()
        self.config = config
        frozen = FrozenFeatures(config.frozen_network) if config.frozen_network else None
        features = frozen.channels if frozen else 0
        self.encoders = nn.ModuleDict(
            {modality: ClipEncoder(config, modality, features) for modality in config.modalities}
        )
        self.autoencoder = Autoencoder(config) if config.model == "actionmae" else None
        self.fusion = (
            TransformerFusion(config) if config.fusion == "transformer" else LinearFusion(config)
        )
        for name, layer in self.named_modules():
            set_as_one = name.endswith(("query", "key", "value"))
            if isinstance(layer, nn.Linear) and not set_as_one:
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        self.frozen = frozen  # which all the image sensors share
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in norm_layers(self) if self.config.freeze_norm else []:
            layer.eval()
        return self

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        masks: Mapping[str, Tensor] | None = None,
        kept: Tensor | None = None,
        modulate: Modulate | None = None,
        places: Mapping[str, Tensor] | None = None,
        present: Tensor | None = None,
    ) -> Output:
        """Classify clips from the modalities in `inputs`. The encoders of the others do not run.

        inputs: modality -> normalised frames [N, T, 3, H, W] or their frozen features [N, T, F],
            joints [N, T, J, 3], or a time series as `resampling.to_steps` gives it [N, T, 2 * C].
        masks: modality -> [N, T], false at the padding after a short clip; only where there is any.
        kept: [N, k], the indices of the modalities that each clip keeps (default: all given).
        places: modality -> where its flattened mask is true, which spares a wait for the device.
        present: [N, M], false where a clip lacks a modality. That one is no input and no target.
        """
        tokens = self.encode(inputs, masks, places)
        if kept is None:
            kept = self._indices(list(inputs), tokens)
        return self.classify(tokens, kept, modulate, present=present)

    def encode(
        self,
        inputs: Mapping[str, Tensor],
        masks: Mapping[str, Tensor] | None = None,
        places: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Return the modality tokens [N, M, W], with zeros for those that are not in `inputs`."""
        if not inputs or inputs.keys() - self.encoders.keys():
            raise ValueError(
                f"this model takes some of {self.config.modalities}, but was given {tuple(inputs)}"
            )

        found = {}
        for modality, encoder in self.encoders.items():
            if modality in inputs:
                clips = inputs[modality]
                if self.frozen and clips.ndim == 5:
                    clips = self.frozen(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
                padding = (masks or {}).get(modality), (places or {}).get(modality)
                found[modality] = encoder(clips, *padding)

        absent = torch.zeros_like(next(iter(found.values())))
        return torch.stack([found.get(modality, absent) for modality in self.encoders], 1)

    def classify(
        self,
        tokens: Tensor,
        kept: Tensor,
        modulate: Modulate | None = None,
        first_slots: bool = False,
        present: Tensor | None = None,
    ) -> Output:
        """Fuse the `kept` [N, k] of `tokens` [N, M, W]. The others are reconstruction targets."""
        count, released = tokens.shape[1], self.config.wiring == "released"
        visible = (kept[..., None] == torch.arange(count, device=kept.device)).any(1)  # [N, M]
        hidden = ~visible
        if present is not None:
            tokens = tokens * present[..., None]
            visible, hidden = visible & present, hidden & present

        error = tokens.new_zeros(tokens.shape[0], dtype=torch.float32)
        if self.autoencoder is None:
            slots = tokens * visible[..., None]
        elif kept.shape[1] < count or present is not None:
            predicted = self.autoencoder(tokens, kept, first_slots, present)
            variance, mean = torch.var_mean(tokens.float(), -1, keepdim=True)
            errors = (predicted - (tokens - mean) * torch.rsqrt(variance + 1e-6)).square().mean(-1)
            error = (errors * hidden).sum(1) / hidden.sum(1).clamp(min=1)
            # Released weights depend on predictions that replace the kept tokens too.
            slots = predicted if released else torch.where(visible[..., None], tokens, predicted)
        else:
            slots = self.autoencoder(tokens, kept) if released else tokens

        logits = self.fusion(slots) if modulate is None else self.fusion(slots, modulate)
        return Output(logits, error)

    def subsets(
        self,
        tokens: Tensor,
        modalities: Sequence[str],
        first_slots: bool = False,
        present: Tensor | None = None,
    ) -> dict[str, Output]:
        """Return the outputs for each subset of `modalities`, by initials, the whole set last."""
        return {
            name: self.classify(tokens, self._indices(subset, tokens), None, first_slots, present)
            for name, subset in subsets_of(modalities).items()
        }

    def predict(self, **sources: Any) -> Any:
        """Return one clip's `Probabilities`, the likeliest first: `predict(rgb="wave.mp4")`.

        Each sensor is a path, a NumPy array, a tensor or a list of frames. Lists of clips give a
        list.
        """
        clips = clips_in(sources, self.config)
        if clips is None:
            return self._predict(sources, 0)
        return [self._predict(clip, position) for position, clip in enumerate(clips)]

    @torch.no_grad()
    def _predict(self, sources: Mapping[str, Any], position: int) -> Probabilities:
        joined = with_frames_joined(sources, self.config)
        batch = data.one_clip(joined, self.config, next(self.parameters()).device)
        logits = self(**transforms.model_inputs(batch, self.config)).logits[0]
        return Probabilities(self.ranking(logits), joined, position, self.config)

    def ranking(self, logits: Tensor) -> list[tuple[str, float]]:
        """Return each class and its probability, the likeliest first, from logits [C]."""
        probabilities = logits.float().softmax(0).tolist()
        return sorted(
            zip(self.config.classes, probabilities, strict=True), key=lambda pair: -pair[1]
        )

    def preprocessing(self) -> dict[str, Any]:
        config = self.config
        return {
            "frames": f"round(i * length / {config.num_frames}), halves to even; "
            "shorter clips are padded",
            "crops": {
                m: dataclasses.asdict(transforms.geometry(config, m))
                for m in config.of_kind(*IMAGE_KINDS)
            },
            "sequences": {
                m: f"stretched to {config.steps(m)} steps, by recipes.actionmae.data.ClipDataset"
                for m in config.modalities
                if config.is_sequence(m)
            },
            "depth": f"{_DEPTH_RANGES[config.depth_range]}, in matplotlib's jet colours",
            "size": [config.image_size] * 2,
            "scale": 1 / 255,
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
        }

    def card(self) -> str:
        config = self.config
        classes = ", ".join(map(as_text, config.classes[:_CLASSES_IN_CARD]))
        if len(config.classes) > _CLASSES_IN_CARD:
            classes += ", and the others in config.json"
        backbones = RESNETS[config.size][0]
        if config.frozen_network:
            backbones = f"frozen {config.frozen_network['architecture']}"
        images = f"{backbones} backbones, " if config.of_kind(*IMAGE_KINDS) else ""
        return (
            f"# {'ActionMAE' if self.autoencoder else 'Baseline'} classifier "
            f"({', '.join(config.modalities)})\n\n"
            f"The model of arXiv 2211.13916 in the {config.wiring} wiring, "
            f"with {images}{config.fusion} fusion and {len(config.classes)} classes: {classes}.\n\n"
            "```\npython recipes/action_recognition.py "
            "--mode predict --weights THIS_FOLDER --input CLIP\n```\n\n"
            "In Python, `recipes.actionmae.load` opens this folder. "
            "The terms of the "
            "backbone and data that it was trained from apply.\n"
        )

    def _indices(self, modalities: Sequence[str], tokens: Tensor) -> Tensor:
        # Made on the device: copying a list there would wait for it.
        numbers = torch.arange(tokens.shape[1], device=tokens.device)
        indices = sorted(map(self.config.modalities.index, modalities))
        return torch.stack([numbers[index] for index in indices]).expand(tokens.shape[0], -1)


def position_codes(tokens: Tensor) -> Tensor:
    """Return [L, W] for tokens [N, L, W]: the sines, then the cosines, of the positions 1 to L."""
    _, length, width = tokens.shape
    frequencies = 10000.0 ** (-torch.arange(width // 2, device=tokens.device) / (width // 2))
    angles = torch.arange(1, length + 1, device=tokens.device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


def _learned(count: int, width: int, std: float = 0.02) -> nn.Parameter:
    return nn.Parameter(torch.randn(1, count, width) * std)


def _prepend(learned: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([learned.expand(tokens.shape[0], -1, -1), tokens], 1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, drop_path: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width, 1e-6), Attention(width, heads)
        self.feed_forward_norm = nn.LayerNorm(width, 1e-6)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.drop_path = StochasticDepth(drop_path, "row")

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        normed = self.attention_norm(tokens)
        tokens = tokens + self.drop_path(self.attention(normed, normed, normed, mask))
        return tokens + self.drop_path(self.feed_forward(self.feed_forward_norm(tokens)))


class Transformer(nn.Module):
    def __init__(
        self, config: ActionMaeConfig, layers: int, drop_path: float = 0.0, norm: bool = True
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            Block(config.width, config.heads, drop_path) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(config.width, 1e-6) if norm else nn.Identity()

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """[N, L, W] -> the same. `mask` [N, L] is false at tokens that must not be attended."""
        for block in self.blocks:
            tokens = block(tokens, mask)
        return self.norm(tokens)


class ClipEncoder(nn.Module):
    def __init__(self, config: ActionMaeConfig, modality: str, features: int = 0) -> None:
        super().__init__()
        self.released = config.wiring == "released"
        self.is_sequence = config.is_sequence(modality)
        if self.is_sequence:
            self.frames: Any = sequence_encoder(config, modality, features)
        elif config.sensors[modality].kind == "keypoints":
            self.frames = SkeletonEncoder(config)
        else:
            self.frames = ResNet(config)
        fits = self.frames.channels == config.width
        self.projection = nn.Identity() if fits else nn.Linear(self.frames.channels, config.width)
        self.class_token = _learned(1, config.width)
        self.temporal = Transformer(config, config.layers, config.drop_path)

    def forward(self, clips: Tensor, mask: Tensor | None, places: Tensor | None = None) -> Tensor:
        """[N, T, ...] and its mask [N, T] -> [N, W]. `places` are the mask's true entries."""
        if self.is_sequence:  # which is never padded
            features, mask = self.frames(clips), None
        elif self.released or mask is None:  # released weights depend on attended padding
            features = self._encode(clips.flatten(0, 1)).unflatten(0, clips.shape[:2])
            mask = None
        else:
            # Only real frames are encoded, so that batch norm sees nothing else.
            if places is None:
                places = mask.flatten().nonzero()[:, 0]
            real = self._encode(clips.flatten(0, 1).index_select(0, places))
            features = real.new_zeros(mask.numel(), real.shape[1]).index_copy(0, places, real)
            features = features.unflatten(0, mask.shape)
            mask = F.pad(mask, (1, 0), value=True)

        if not self.released:  # released weights depend on frames that have no order
            features = features + position_codes(features)
        return self.temporal(_prepend(self.class_token, features), mask)[:, 0]

    def _encode(self, frames: Tensor) -> Tensor:
        count = frames.shape[0]
        if self.training and count == 1:  # batch norm refuses a single value
            frames = torch.cat([frames, frames])
        return self.projection(self.frames(frames)[:count])


class Autoencoder(nn.Module):
    def __init__(self, config: ActionMaeConfig) -> None:
        super().__init__()
        self.released, self.memories = config.wiring == "released", config.memory_tokens
        self.memory = _learned(self.memories, config.width) if self.memories else None
        self.mask_token = _learned(1, config.width)
        self.encoder = Transformer(config, config.layers)
        self.decoder = Transformer(config, config.layers)
        self.prediction = nn.Linear(config.width, config.width)

    def forward(
        self, tokens: Tensor, kept: Tensor, first_slots: bool = False, present: Tensor | None = None
    ) -> Tensor:
        """Predict all of `tokens` [N, M, W] from the `kept` [N, k] that are `present` [N, M].

        `first_slots` repeats a fault of the authors' evaluation: kept tokens fill the first slots,
        not their own.
        """
        clips, count, width = tokens.shape
        visible = kept.shape[1]

        # Released weights depend on slots without codes.
        codes = 0.0 if self.released else position_codes(tokens)
        places = kept[..., None].expand(-1, -1, width)
        encoded = (tokens + codes).gather(1, places)
        mask = None
        if present is not None:
            usable = present.gather(1, kept)
            usable = usable | ~usable.any(1, keepdim=True)  # attention needs a key
            mask = F.pad(usable, (self.memories, 0), value=True)
        if self.memory is not None:
            encoded = _prepend(self.memory, encoded)
        encoded = self.encoder(encoded, mask)

        # Released weights depend on fusing the first outputs, memory tokens included.
        if visible == count and present is None:
            return encoded[:, :count]
        if first_slots:
            places = torch.arange(visible, device=kept.device)[:, None].expand_as(places)
        memory, encoded = encoded.split([self.memories, visible], 1)
        blanks = self.mask_token.to(encoded.dtype).expand(clips, count, -1)
        slots = blanks.scatter(1, places, encoded)
        if present is not None:
            slots = torch.where(present[..., None], slots, blanks)
        decoded = self.decoder(torch.cat([memory, slots + codes], 1))
        return self.prediction(decoded[:, self.memories :])


class LinearFusion(nn.Module):
    """`sum` and `concat` are one function. In `sum` each modality owns its weights and a bias."""

    def __init__(self, config: ActionMaeConfig) -> None:
        super().__init__()
        self.owned, count = config.fusion == "sum", len(config.modalities)
        self.weight = nn.Parameter(torch.empty(len(config.classes), count * config.width))
        self.bias = nn.Parameter(torch.zeros(count if self.owned else 1, len(config.classes)))
        for part in self.weight.detach().chunk(len(self.bias), 1):
            nn.init.xavier_uniform_(part)

    def forward(self, slots: Tensor, modulate: Modulate | None = None) -> Tensor:
        """[N, M, W] -> [N, C]."""
        if modulate is None:
            return F.linear(slots.flatten(1), self.weight, self.bias.sum(0))
        count, weight = slots.shape[1], self.weight.unflatten(1, slots.shape[1:])
        bias: Tensor = self.bias
        own_logits = torch.einsum("nmw,cmw->nmc", slots, weight) + bias / count
        factors = modulate(own_logits.detach())[:, None]

        # Scaling inside the graph works on every backend; editing gradients afterwards does not.
        if self.owned:
            weight, bias = _scale_gradient(weight, factors), _scale_gradient(bias, factors)
        return F.linear(_scale_gradient(slots, factors).flatten(1), weight.flatten(1), bias.sum(0))


def _scale_gradient(tensor: Tensor, factors: Tensor) -> Tensor:
    return tensor.detach() + factors * (tensor - tensor.detach())


class TransformerFusion(nn.Module):
    def __init__(self, config: ActionMaeConfig) -> None:
        super().__init__()
        self.class_token = _learned(1, config.width, std=0.0)
        self.transformer = Transformer(config, 2 * config.layers, norm=False)
        self.head = nn.Linear(config.width, len(config.classes))

    def forward(self, slots: Tensor) -> Tensor:
        """[N, M, W] -> [N, C]."""
        return self.head(self.transformer(_prepend(self.class_token, slots))[:, 0])
