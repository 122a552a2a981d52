"""The grounding models as ONNX graphs. Row b of a batch asks phrase b of image b."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor
from torchvision.ops import box_convert

from common.errors import UserError
from common.onnx_export import Graph, Input, ProcessorInput, example_images, write_tokenizer

from .boxes import to_picture
from .methods.detector_model import NMS_IOU, Detector
from .methods.detector_networks import Candidates, Owl
from .model import Vltvg

_TOKENS = "the ids that tokenizer.json gives in the `tokenizers` package"
_CORNERS = "x1, y1, x2, y2 in fractions of the image's width and height"


def graphs(model: Vltvg | Detector) -> dict[str, Graph]:
    if isinstance(model, Vltvg):
        return {"model": _vltvg_graph(model)}
    if isinstance(model.network, Owl):
        return {"model": _owl_graph(model, model.network)}
    raise UserError(
        "Grounding DINO cannot be exported, as it is run on one phrase at a time, at each image's "
        "own size. OWL-ViT, OWLv2 and VLTVG can"
    )


def write_words(model: Vltvg | Detector, folder: Path) -> None:
    if isinstance(model, Vltvg):
        write_tokenizer(model.tokenizer, folder, model.config.max_tokens)
    else:
        reader = model.preprocessor
        write_tokenizer(reader.tokenizer, folder, reader.max_tokens, lowercase=True)


def _vltvg_graph(model: Vltvg) -> Graph:
    side = model.config.image_size

    def forward(images: Tensor, regions: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        boxes = model(images.permute(0, 3, 1, 2), regions, tokens, mask)[-1]
        return to_picture(boxes, torch.ones(2), regions, side).float()

    inset = side // 8
    regions = torch.tensor(
        [[inset, 0, side - 2 * inset, side], [0, inset, side, side - 2 * inset], [0, 0, side, side]]
    )
    mask = torch.arange(model.config.max_tokens) < torch.tensor([[4], [3], [9]])
    tokens = torch.arange(mask.numel()).view_as(mask) % len(model.tokenizer) * mask

    about = "RGB canvases: each image in the middle, its long side resized with Pillow's BILINEAR"
    inputs = {
        "images": Input(example_images(3, side, side), about),
        "regions": Input(regions, "the image's top, left, height and width on its canvas"),
        "tokens": Input(tokens, _TOKENS),
        "mask": Input(mask, "true at the real tokens: the encoding's `attention_mask`"),
    }
    return Graph(model, forward, inputs, {"box": _CORNERS})


def _owl_graph(model: Detector, network: Owl) -> Graph:
    reader = model.preprocessor
    processor = ProcessorInput(reader.image_processor)

    def forward(images: Tensor, tokens: Tensor, extents: Tensor | None = None) -> list[Tensor]:
        boxes, regions, scale, objectness = network.see(processor.pixels(images))
        phrases = network.embed(tokens)
        logits = (regions @ phrases[..., None])[..., 0] * scale + objectness

        corners = box_convert(boxes, "cxcywh", "xyxy")
        if extents is not None:
            corners = corners / extents.tile(2)[:, None]
        corners = corners.clamp(0, 1)
        ranked = model.ranker(Candidates(corners, regions, objectness, logits, phrases))
        return [corners, ranked.scores()]

    phrases = reader.tokenize(["a dog", "the red ball", "cup"], warn=False)
    tokens = torch.tensor([ids + [0] * (reader.max_tokens - len(ids)) for ids in phrases])
    inputs = {"images": processor.input("resized whole"), "tokens": Input(tokens, _TOKENS)}
    if reader.config.model_type == "owlv2":
        how = "padded to a square with black on the right and below, and resized"
        extents = torch.tensor([[1, 0.7], [0.6, 1], [1, 1]])
        inputs["images"] = processor.input(how)
        inputs["extents"] = Input(extents, "the image's width and height over its longer side")

    outputs = {
        "boxes": f"a candidate for each patch, as {_CORNERS}",
        "scores": "from 0 to 1. For several objects, suppress overlaps above `nms_iou`",
    }
    return Graph(model, forward, inputs, outputs, processor.notes | {"nms_iou": NMS_IOU})
