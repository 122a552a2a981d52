"""FSRE-Depth (Jung, Park and Yoo, ICCV 2021): Monodepth2, guided by semantic labels."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.convolution import Conv

from ..convolution import Conv3x3
from ..decoders import Block, apply_heads, sigmoid_heads, skip_at, skip_levels
from ..labels import CLASS_IDS, UNLABELLED
from ..model import Needs
from ..stages import Batch, Gather, Plan, Stage, Terms, show
from .monodepth2 import SCALES, TRUNK_NAMES, Monodepth2, RelativeConfig, decoder_names

ATTENDING = 2  # the finest level at which the two decoders attend to each other
_GROUPS = 4
_WINDOW, _MARGIN, _LEAST = 5, 0.3, 4  # the triplet term's, and the fewest pixels of either kind

_NAMES: dict[str, str | None] = {
    **decoder_names(r"1\.depth_decoder\._convs", "decoder.entries", "decoder.exits"),
    **decoder_names(r"1\.seg_decoder\._convs", "decoder.class_entries", "decoder.class_exits"),
    r"^1\.depth_decoder\._convs\.1(\d)\.conv\.": r"decoder.heads.\1.",
    r"^1\.seg_decoder\._convs\.10\.conv\.": "decoder.class_head.",
    **{rf"^1\.att_d_to_s\.{k + 1}\.": f"decoder.attentions.{k}." for k in range(3)},
    **{rf"^1\.att_s_to_d\.{k + 1}\.": f"decoder.class_attentions.{k}." for k in range(3)},
    r"\.(query|key|value)_conv\.": r".\1.",
    r"\.W\.": ".project.",
    r"\.fuse\.0\.conv\.": ".fuse.0.",
}


@dataclass(frozen=True)
class FsreDepthConfig(RelativeConfig):
    SIDE_MULTIPLE = 32


def count_pixels(model: Any, batches: list[Batch], gather: Gather) -> None:
    """Leave in each micro-batch its share of the pixels that the semantic terms are means over."""
    counts = []
    for batch in batches:
        labels = batch["labels"]
        batch["windows"] = [label_windows(labels, scale) for scale in range(1, SCALES)]
        masks = [labels != UNLABELLED, *(on_border for _, on_border in batch["windows"])]
        counts.append(torch.stack([mask.sum() for mask in masks]))

    everywhere = gather(torch.stack(counts))
    for batch in batches:
        batch["pixels"] = everywhere.sum(0).clamp(min=1) / len(everywhere)


def label_windows(labels: Tensor, scale: int) -> tuple[Tensor, Tensor]:
    """Labels [B, 1, H, W] -> which of each pixel's 25 neighbours share its class, at 1 / 2^scale.

    The second map [B, h, w] is true on borders between classes. The map's own border counts as one.
    """
    labels = labels[..., :: 2**scale, :: 2**scale]
    padded = F.pad(labels[:, 0], [_WINDOW // 2] * 4, value=-1)
    windows = padded.unfold(1, labels.shape[2], 1).unfold(2, labels.shape[3], 1)
    same = (windows == labels[:, None]).flatten(1, 2)

    count = same.sum(1)
    on_border = (count >= _LEAST) & (count <= _WINDOW**2 - _LEAST)
    return same, on_border & (labels[:, 0] != UNLABELLED)


def triplet_losses(features: Tensor, same: Tensor) -> Tensor:
    """[B, C, h, w] -> [B, h, w]: how far a pixel's class misses being nearest by a margin."""
    features = F.normalize(features.float(), dim=1)
    height, width = features.shape[2:]
    reach = _WINDOW // 2
    padded = F.pad(features, [reach] * 4)

    # A pixel's similarity to the neighbour on one side is that neighbour's to its opposite side.
    before, after = [], []
    for position in range(_WINDOW**2 // 2):
        top, left = divmod(position, _WINDOW)
        similarity = (features * padded[..., top : top + height, left : left + width]).sum(1)
        before.append(similarity)
        down, right = top - reach, left - reach
        after.append(F.pad(similarity, (right, -right, down, -down)))
    similarities = torch.stack([*before, torch.ones_like(before[0]), *after[::-1]], 1)

    distances = (2 - 2 * similarities).clamp(min=1e-9).sqrt()
    positive = (distances * same).sum(1) / same.sum(1)
    negative = (distances * ~same).sum(1) / (~same).sum(1).clamp(min=1)
    return F.relu(positive - negative + _MARGIN)


class Attention(nn.Module):
    """At each pixel, the other decoder's map chooses between four embeddings of this one's."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (Conv(width, 2 * _GROUPS * width, 1) for _ in range(3))
        self.project = nn.Sequential(Conv(2 * width, width, 1, bias=False), nn.BatchNorm2d(width))
        self.fuse = nn.Sequential(Block(2 * width, width), Conv(width, width, 1))

    def forward(self, own: Tensor, other: Tensor) -> Any:
        """Two of [B, C, h, w] -> [B, C, h, w]."""
        query, key, value = (
            maps.permute(0, 2, 3, 1).unflatten(3, (_GROUPS, -1))
            for maps in (self.query(other), self.key(own), self.value(own))
        )
        scores = (query * key).sum(4, keepdim=True) * self.key.out_channels**-0.5
        chosen = (scores.softmax(3) * value).sum(3).permute(0, 3, 1, 2)
        return self.fuse(torch.cat([own, self.project(chosen)], 1))


class TwinDecoder(nn.Module):
    """Two of Monodepth2's decoders, for depth and for classes, which run level by level."""

    def __init__(self, skips: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.entries, self.exits = skip_levels(skips, widths)
        self.heads = sigmoid_heads(widths[:SCALES])
        self.class_entries, self.class_exits = skip_levels(skips, widths)
        self.class_head = Conv3x3(widths[0], len(CLASS_IDS))
        self.attentions = nn.ModuleList(map(Attention, widths[ATTENDING:]))
        self.class_attentions = nn.ModuleList(map(Attention, widths[ATTENDING:]))

    def forward(
        self, features: list[Tensor], size: Sequence[int], scales: int, with_classes: bool = False
    ) -> dict[str, Any]:
        """The encoder's maps -> `sigmoids`, the `maps` that they come from, and any `classes`."""
        depth = classes = features[-1]
        maps: list[Tensor] = []
        for level in reversed(range(len(self.entries))):
            skip = skip_at(level, features, size)
            depth = self.exits[level](self.entries[level](depth), *skip)
            if with_classes or level >= ATTENDING:
                classes = self.class_exits[level](self.class_entries[level](classes), *skip)

            if level >= ATTENDING:
                unattended = depth
                depth = self.attentions[level - ATTENDING](depth, classes)
                if with_classes or level > ATTENDING:
                    classes = self.class_attentions[level - ATTENDING](classes, unattended)
            maps.insert(0, depth)

        outputs = {"sigmoids": apply_heads(self.heads, maps, scales), "maps": maps[1:SCALES]}
        return outputs | ({"classes": self.class_head(classes)} if with_classes else {})


class FsreDepth(Monodepth2):
    model_type = "fsre_depth"
    config_class = FsreDepthConfig
    paper = "FSRE-Depth"
    loss_weights: ClassVar = Monodepth2.loss_weights | {"semantic": 0.3, "triplet": 0.1}
    authors_names: ClassVar = TRUNK_NAMES | _NAMES
    authors_marks = ("1.att_d_to_s.1.query_conv.weight",)

    def build_depth_network(self) -> None:
        self.decoder = TwinDecoder(self.build_encoder(), self.widths)

    def needs(self) -> Needs:
        return dataclasses.replace(super().needs(), labels=True)

    def sigmoids(self, image: Tensor, scales: int = SCALES) -> Any:
        return self.decoder(self.encode(image), image.shape[-2:], scales)["sigmoids"]

    def depth_pass(self, image: Tensor) -> Any:
        return self.decoder(self.encode(image), image.shape[-2:], SCALES, with_classes=True)

    def scale_weight(self, term: str, scale: int) -> float:
        return 0.5**scale

    def further_terms(self, outputs: dict[str, Any], batch: Batch) -> Terms:
        """Return the `semantic` and `triplet` terms. `count_pixels` has seen the batch."""
        logits, labels = outputs["classes"].float(), batch["labels"][:, 0].long()
        errors = F.cross_entropy(logits, labels, ignore_index=UNLABELLED, reduction="none")
        show(batch, "disparity", classes=logits[:1].argmax(1, keepdim=True), labels=batch["labels"])

        sums = [
            (triplet_losses(features, same) * on_border).sum()
            for features, (same, on_border) in zip(outputs["maps"], batch["windows"], strict=True)
        ]
        triplets = torch.stack(sums) / batch["pixels"][1:]
        batch.setdefault("by_scale", {})["triplet"] = triplets.detach()
        attenuated = [term / 2**scale for scale, term in enumerate(triplets, 1)]
        return {
            "semantic": errors.sum() / batch["pixels"][0],
            "triplet": torch.stack(attenuated).sum(),
        }

    def stages(self, plan: Plan) -> list[Stage]:
        return [dataclasses.replace(stage, survey=count_pixels) for stage in super().stages(plan)]


MODEL = FsreDepth
