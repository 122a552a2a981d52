"""transformers' zero-shot detectors behind one interface: images and phrases to candidate boxes."""

from __future__ import annotations

import json
import logging
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from common.errors import UserError
from common.hub_models import open_whole, opening
from common.samples import digest
from common.text_models import cut, token_ids

log = logging.getLogger(__name__)

DEFAULT_DETECTOR = "google/owlvit-base-patch32"
_NEEDED = "a zero-shot object detector (OWL-ViT, OWLv2 or Grounding DINO)"
_PHRASES_AT_ONCE = 256  # an image may come with any number of them
_LONGEST_SIDE = 2048  # above every input size. OWLv2 pads to a square before it resizes.
_WIDEST = 4  # Grounding DINO finds too few cells for its queries in a thinner strip


class Candidates(NamedTuple):
    """K boxes for each of P phrases. S is P, or 1 where an image's phrases share their boxes."""

    boxes: Tensor  # [S, K, 4] as x1, y1, x2, y2 in fractions of the image, not clipped
    regions: Tensor  # [S, K, D], each box's embedding, of unit length
    objectness: Tensor  # [S, K], the part of a logit that no phrase changes
    logits: Tensor  # [P, K]
    phrases: Tensor  # [P, D], each phrase's embedding, of unit length

    def of_phrase(self, position: int) -> Candidates:
        one = slice(position, position + 1)
        return Candidates(*(part if len(part) == 1 else part[one] for part in self))

    @staticmethod
    def join(single_phrases: Sequence[Candidates]) -> Candidates:
        return Candidates(*map(torch.cat, zip(*single_phrases, strict=True)))


class Question(NamedTuple):
    """One image and its phrases, as a network takes them."""

    pixels: Tensor  # [3, H, W]
    extent: Tensor  # [2], the fractions of W and H that the image fills
    tokens: list[Tensor]  # [L] for each phrase


class Owl(nn.Module):
    """OWL-ViT or OWLv2. The image tower never sees the text, so phrases share all of its work."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.width: int = network.config.text_config.hidden_size

        # transformers calls some layers from outside their parents, where FSDP has not gathered
        # them. So each part that is called here is a child of this module.
        towers = getattr(network, network.config.model_type)
        self.image_tower = towers.vision_model
        self.image_norm = self.image_tower.post_layernorm
        self.image_tower.post_layernorm = nn.Identity()
        self.text_tower = towers.text_model
        self.text_projection = towers.text_projection
        self.patch_norm = network.layer_norm
        self.region_projection = network.class_head.dense0
        self.logit_shift = network.class_head.logit_shift
        self.logit_scale = network.class_head.logit_scale
        self.box_head = network.box_head
        self.register_buffer("box_bias", network.box_bias.detach().clone(), persistent=False)

        if network.config.vision_config.hidden_act == "quick_gelu":
            for layer in self.image_tower.encoder.layers:
                layer.mlp.activation_fn = _QuickGelu()

    def forward(self, questions: Sequence[Question]) -> list[Candidates]:
        pixels = torch.stack([question.pixels for question in questions])
        boxes, regions, scale, objectness = self.see(pixels)
        embeddings = self._read([ids for question in questions for ids in question.tokens])
        by_image = embeddings.split([len(question.tokens) for question in questions])

        with torch.autocast(pixels.device.type, enabled=False):
            found = []
            for index, (question, phrases) in enumerate(zip(questions, by_image, strict=True)):
                one = slice(index, index + 1)
                logits = phrases @ regions[index].T * scale[one] + objectness[one]
                corners = _corners(boxes[one], question)
                found.append(Candidates(corners, regions[one], objectness[one], logits, phrases))
        return found

    def see(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the patches' boxes [B, K, 4] and embeddings [B, K, D], and two terms [B, K].

        A logit is the cosine with a phrase times the first term, plus the second.
        """
        states = self.image_norm(self.image_tower(pixel_values=pixels).last_hidden_state)
        patches = self.patch_norm(states[:, 1:] * states[:, :1]).float()  # times the class token

        # In fp32, as bf16 would move an edge by pixels.
        with torch.autocast(pixels.device.type, enabled=False):
            boxes = (self.box_head(patches) + self.box_bias).sigmoid()
            regions = F.normalize(self.region_projection(patches), dim=-1)
            scale = F.elu(self.logit_scale(patches))[..., 0] + 1
            return boxes, regions, scale, self.logit_shift(patches)[..., 0] * scale

    def embed(self, tokens: Tensor) -> Tensor:
        """[P, L] -> unit vectors [P, D]. Attention is causal, so padding needs no mask."""
        pooled = self.text_tower(input_ids=tokens).pooler_output
        return F.normalize(self.text_projection(pooled).float(), dim=-1)

    def _read(self, tokens: list[Tensor]) -> Tensor:
        chunks = pad_sequence(tokens, batch_first=True).split(_PHRASES_AT_ONCE)
        return torch.cat([self.embed(ids) for ids in chunks])


class _QuickGelu(nn.Module):
    """x * sigmoid(1.702 x). Without gradients it works in place, and saves three large tensors."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return F.silu(1.702 * x) / 1.702
        return F.silu(x.mul_(1.702), inplace=True).div_(1.702)


class GroundingDino(nn.Module):
    """Its encoder mixes image and text, so an image's phrases share only the backbone's work.

    Each phrase is asked alone: in one prompt, its boxes would depend on the others.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.width: int = network.config.d_model
        self.network = network
        self.network.model.backbone = _OncePerImage(network.model.backbone)

        # The decoder's layers share one box head, and a checkpoint cannot hold a tensor twice.
        for head in (*network.bbox_embed, *network.model.decoder.bbox_embed):
            for layer in head.layers:
                layer.weight = nn.Parameter(layer.weight.detach().clone())
                layer.bias = nn.Parameter(layer.bias.detach().clone())

    def forward(self, questions: Sequence[Question]) -> list[Candidates]:
        found = []
        for question in questions:
            try:
                found.append(Candidates.join([self._ask(question, ids) for ids in question.tokens]))
            finally:
                self.network.model.backbone.maps = None
        return found

    def _ask(self, question: Question, ids: Tensor) -> Candidates:
        output = self.network(pixel_values=question.pixels[None], input_ids=ids[None])
        words = slice(1, max(2, len(ids) - 2))  # between [CLS] and the closing ". [SEP]"
        logits = output.logits[..., words].float().amax(-1)
        phrase = output.encoder_last_hidden_state_text[:, words].float().mean(1)
        return Candidates(
            boxes=_corners(output.pred_boxes.float(), question),
            regions=F.normalize(output.last_hidden_state.float(), dim=-1),
            objectness=torch.zeros_like(logits),
            logits=logits,
            phrases=F.normalize(phrase, dim=-1),
        )


class _OncePerImage(nn.Module):
    """A backbone that repeats its answer until `maps` is cleared."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.maps: Any = None

    @property
    def position_embedding(self) -> Any:
        return self.backbone.position_embedding

    def forward(self, pixels: Tensor, mask: Tensor) -> tuple[Any, list[Tensor]]:
        if self.maps is None:
            self.maps = self.backbone(pixels, mask)
        features, positions = self.maps
        return features, list(positions)  # the caller appends to it


def _corners(boxes: Tensor, question: Question) -> Tensor:
    """[..., 4] as cx, cy, w, h in fractions of the input -> corners in fractions of the image."""
    corners: Tensor = box_convert(boxes, "cxcywh", "xyxy") / question.extent.tile(2)
    return corners


FAMILIES: dict[str, type[Owl | GroundingDino]] = {
    "owlvit": Owl,
    "owlv2": Owl,
    "grounding-dino": GroundingDino,
}


@dataclass
class Preprocessor:
    """A detector's own image processor and tokenizer. It has no weights, so workers can hold it."""

    config: Any  # transformers'
    image_processor: Any
    tokenizer: Any

    @property
    def max_tokens(self) -> int:
        if self.config.model_type == "grounding-dino":
            return int(self.config.max_text_len)
        return int(self.config.text_config.max_position_embeddings)

    def image_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = json.loads(self.image_processor.to_json_string())
        return settings

    def tokenize(self, phrases: Sequence[str], warn: bool = True) -> list[list[int]]:
        texts = [phrase.lower().strip() for phrase in phrases]
        if self.config.model_type == "grounding-dino":  # it was trained on phrases that end so
            texts = [text.rstrip(". ") + "." for text in texts]

        whole = token_ids(self.tokenizer, texts)
        count = sum(len(ids) > self.max_tokens for ids in whole)
        if warn and count:
            log.warning(
                f"{count} of {len(whole)} phrases were cut to the {self.max_tokens} tokens "
                "that this detector reads"
            )
        return [self._cut(ids) for ids in whole]

    def _cut(self, ids: list[int]) -> list[int]:
        if self.config.model_type == "grounding-dino" and len(ids) > self.max_tokens:
            return ids[: self.max_tokens - 2] + ids[-2:]  # the full stop stays too
        return cut(ids, self.max_tokens)

    def question(self, image: Image.Image, tokens: Sequence[list[int]]) -> Question:
        size = torch.tensor(image.size)
        if self.config.model_type == "grounding-dino":
            size = size.clamp(max=_WIDEST * size.min())
        if size.max() > _LONGEST_SIDE:
            size = (size * _LONGEST_SIDE // size.max()).clamp(min=1)
        width, height = size.tolist()
        image = image.resize((width, height), Image.Resampling.BICUBIC)

        # OWLv2 pads to a square, on the right and below. The others only resize.
        extent = size / size.max() if self.config.model_type == "owlv2" else torch.ones(2)
        processed = self.image_processor(
            image, return_tensors="pt", input_data_format="channels_first"
        )
        return Question(processed["pixel_values"][0], extent, [torch.tensor(ids) for ids in tokens])


def open_network(source: str) -> tuple[Owl | GroundingDino, Preprocessor]:
    """Open a Hub id or a transformers folder, in eval mode. `tiny` is an untrained OWL-ViT."""
    if source == "tiny":
        return _tiny()

    with opening(source, _NEEDED) as name:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in FAMILIES:
            raise UserError(f"{source} is a {config.model_type} model, not {_NEEDED}")
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        network = open_whole(transformers.AutoModelForZeroShotObjectDetection, name)

    tokenizer = processor.tokenizer
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes one up
        raise UserError(f"{source}: its tokenizer's files are missing")
    preprocessor = Preprocessor(network.config, processor.image_processor, tokenizer)
    return FAMILIES[config.model_type](network).eval(), preprocessor


def build_network(
    settings: Mapping[str, Any], image_settings: Mapping[str, Any]
) -> tuple[Owl | GroundingDino, Preprocessor]:
    """Return a network with random weights and no tokenizer, for an export to fill."""
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    kind = transformers.AutoModelForZeroShotObjectDetection
    network = kind.from_config(config, dtype="float32")

    processor_class = getattr(transformers, image_settings["image_processor_type"])
    preprocessor = Preprocessor(config, processor_class.from_dict(dict(image_settings)), None)
    return FAMILIES[config.model_type](network), preprocessor


def weights_digest(network: nn.Module) -> str:
    """Tell networks apart by some values of each parameter, whatever transformers names them."""
    samples = []
    for parameter in network.parameters():
        values = parameter.detach().flatten()
        samples.append(values[:: max(1, len(values) // 64)].cpu().numpy().tobytes())
    return digest(sorted(samples))


def _tiny() -> tuple[Owl, Preprocessor]:
    pieces = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    pieces = ["<unk>", *pieces, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], unk_token="<unk>")

    tower = {"hidden_size": 16, "intermediate_size": 32}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    marks = {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    config = transformers.OwlViTConfig(
        text_config=tower | marks | {"vocab_size": len(pieces), "max_position_embeddings": 48},
        vision_config=tower | {"image_size": 48, "patch_size": 16},
        projection_dim=16,
    )

    # Its exports name it and do not hold it, so it must be the same under any seed.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Owl(transformers.OwlViTForObjectDetection(config))
        for parameter in network.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.1)

    image_processor = transformers.OwlViTImageProcessor(size={"height": 48, "width": 48})
    return network.eval(), Preprocessor(config, image_processor, tokenizer)
