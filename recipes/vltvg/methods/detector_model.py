"""A zero-shot detector, and a small ranker of its boxes that starts out changing nothing."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from accelerate.utils import send_to_device
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import nms

from common import text_models
from common.errors import UserError
from common.given import Images
from common.pretrained import Pretrained
from common.weights import describe_source, fetch_folder

from ..answer import locate_each
from ..boxes import Detections
from .detector_networks import (
    DEFAULT_DETECTOR,
    Candidates,
    GroundingDino,
    Owl,
    Preprocessor,
    Question,
    build_network,
    open_network,
    weights_digest,
)

NMS_IOU = 0.3
_NEVER = -1e4  # the logit of a box that lies outside its image

# Adam moves each weight by the same step, so a term with many weights would outrun the others and
# learn the training phrases by heart. These slow it down.
_PLACES_GAIN = 0.3
_WORDS_GAIN = 0.1


@dataclass(frozen=True)
class DetectorConfig:
    detector: str  # the Hub id or folder that it started from
    digest: str  # of those weights

    # Only a fine-tuned detector holds its network, and with it transformers' settings.
    network: dict[str, Any] | None = None
    image_processor: dict[str, Any] | None = None


class Ranked(NamedTuple):
    boxes: Tensor  # [P, K, 4] as x1, y1, x2, y2 in fractions of the image, not clipped
    logits: Tensor  # [P, K], the network's own
    ranks: Tensor  # [P, K], the ranker's logits

    def detections(self, position: int, size: tuple[int, int], nms_iou: float) -> Detections:
        """Return one phrase's distinct boxes, in the pixels of an image of `size`."""
        boxes = self.boxes[position].clamp(0, 1)
        ranks = self.ranks[position]
        scores = self.scores(position)

        kept = nms(boxes, ranks, nms_iou)
        is_inside = ranks[kept] > _NEVER
        is_inside[0] = True
        kept = kept[is_inside]
        return Detections(boxes[kept].double() * torch.tensor(size).tile(2), scores[kept])

    def scores(self, phrases: int | slice = slice(None)) -> Tensor:
        """Return the boxes' scores [..., K], from 0 to 1."""
        # The ranker learns which box is meant, but never meets a phrase that names nothing. So the
        # best box has the network's own best score, and a threshold keeps its meaning.
        ranks = self.ranks[phrases]
        best_logit = self.logits[phrases].amax(-1, keepdim=True)
        return (ranks - ranks.amax(-1, keepdim=True) + best_logit).sigmoid()

    def cpu(self) -> Ranked:
        return Ranked(*(part.cpu() for part in self))


class Ranker(nn.Module):
    """Adds three terms to a box's logit. Each is linear and starts at 0."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cues = nn.Linear(7, 1, bias=False)  # what this data's boxes are like
        self.places = nn.Linear(width, 3, bias=False)  # where a phrase points, and to what size
        self.words = nn.Linear(width, width, bias=False)  # what a phrase's objects look like
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, candidates: Candidates) -> Ranked:
        boxes, regions, objectness, logits, phrases = candidates
        boxes = boxes.expand(logits.shape[0], -1, -1)

        # Geometry is a cue only: no gradient should move a box to where it would rank well.
        start, end = boxes.detach().clamp(0, 1).chunk(2, -1)
        x, y = ((start + end) / 2 - 0.5).unbind(-1)
        area = (end - start).prod(-1)
        log_area = area.clamp(min=1e-6).log()

        with torch.autocast(logits.device.type, enabled=False):
            cosine = _products(regions, phrases)
            margin = logits - logits.amax(-1, keepdim=True)
            confidence = [margin, 10 * cosine, objectness.expand_as(logits) / 5]  # in like ranges
            cues = torch.stack([*confidence, log_area, area, x.abs(), y], -1)
            change = self.cues(cues)[..., 0]

            place = torch.stack([x, y, log_area / 10], -1)
            change = change + _PLACES_GAIN * _products(place, self.places(phrases))
            change = change + _WORDS_GAIN * _products(regions, self.words(phrases))

        outside = area == 0  # OWLv2 also looks at its padding
        ranks = (logits + change).masked_fill(outside, _NEVER)
        return Ranked(boxes, logits.masked_fill(outside, _NEVER), ranks)


def _products(of_boxes: Tensor, of_phrases: Tensor) -> Tensor:
    """[P or 1, K, D] and [P, D] -> [P, K]."""
    return torch.einsum("...kd,...d->...k", of_boxes, of_phrases)


class Detector(Pretrained):
    """A frozen network is no submodule, so no backend shards it and no export repeats it."""

    model_type = "zero_shot_grounder"
    config_class = DetectorConfig
    config: DetectorConfig
    network: Owl | GroundingDino

    def __init__(
        self, config: DetectorConfig, opened: tuple[Owl | GroundingDino, Preprocessor] | None = None
    ) -> None:
        super().__init__()
        self.config = config
        if config.network and config.image_processor:
            self.network, self.preprocessor = build_network(config.network, config.image_processor)
        else:
            network, self.preprocessor = opened or _reopen(config)
            vars(self)["network"] = network.requires_grad_(False)
        self.ranker = Ranker(self.network.width)

    @classmethod
    def zero_shot(cls, source: str = DEFAULT_DETECTOR) -> Self:
        """Open a transformers detector from its Hub id or folder, as it comes."""
        opened = open_network(source)
        model = cls(DetectorConfig(locator(source), weights_digest(opened[0])), opened)
        name = "tiny, untrained" if source == "tiny" else describe_source(source)
        model.provenance.facts["zero-shot detector"] = name
        return model.eval()

    @property
    def is_whole(self) -> bool:
        """Whether the network is trained and exported too."""
        return self.config.network is not None

    def unfreeze(self) -> None:
        if self.is_whole:
            return
        self.network = vars(self).pop("network").requires_grad_(True)
        settings = json.loads(self.preprocessor.config.to_json_string(use_diff=False))
        settings.pop("_name_or_path", None)

        # The source is now only a name, and a shared export should not give away its path.
        source = Path(self.config.detector)
        name = source.name if source.is_absolute() else self.config.detector
        image_settings = self.preprocessor.image_settings()
        self.config = DetectorConfig(name, self.config.digest, settings, image_settings)

    def forward(
        self, questions: Sequence[Question] = (), candidates: Candidates | None = None
    ) -> Ranked:
        """Rank the boxes of B `questions` of one phrase each, or `candidates` that are at hand."""
        if candidates is None:
            candidates = Candidates.join(self.network(questions))
        ranked: Ranked = self.ranker(candidates)
        return ranked

    def propose(self, questions: Sequence[Question]) -> list[Candidates]:
        """Return each image's candidates. A frozen network follows the questions' device."""
        if not self.is_whole:
            self.network.to(questions[0].pixels.device)
        found: list[Candidates] = self.network(questions)
        return found

    def locate(
        self,
        picture: Images,
        phrase: str | Sequence[str],
        top: int | None = None,
        threshold: float | None = None,
        nms_iou: float = NMS_IOU,
    ) -> Any:
        """Return a `Located`: the best box, or at most `top` boxes whose scores reach `threshold`.

        Several phrases give a dictionary of those, and several images a list.
        """

        @torch.no_grad()
        def find(image: Image.Image, phrases: list[str]) -> list[Detections]:
            question = self.preprocessor.question(image, self.preprocessor.tokenize(phrases))
            (candidates,) = self.propose([send_to_device(question, self.ranker.cues.weight.device)])
            ranked = self.ranker(candidates).cpu()
            return [
                ranked.detections(position, image.size, nms_iou).best(top, threshold)
                for position in range(len(phrases))
            ]

        return locate_each(self, picture, phrase, find)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "image": "by the detector's own image processor",
            "text": "in lower case, by the detector's own tokenizer",
            "max_tokens": self.preprocessor.max_tokens,
        }

    def card(self) -> str:
        held = "It holds the whole fine-tuned network."
        if not self.is_whole:
            held = "It holds only a ranker of the boxes, and opens the detector that it names."
        return (
            "# A zero-shot detector, adapted for visual grounding\n\n"
            f"Finds the boxes that a phrase names, each with a score. {held}\n\n"
            "    python recipes/visual_grounding.py --mode predict --weights THIS_FOLDER "
            '--input photo.jpg --phrase "a dog"\n\n'
            "The terms of its training data, and of the detector that it started from, apply.\n"
        )

    def save_config(self, folder: Path) -> None:
        super().save_config(folder)
        if self.is_whole:
            text_models.save_tokenizer(self.preprocessor.tokenizer, folder)

    @classmethod
    def from_pretrained(cls, source: str | Path, **changes: Any) -> Self:
        """`detector=FOLDER` says where a frozen network has moved to."""
        model = super().from_pretrained(source, **changes)
        if model.is_whole:
            folder = fetch_folder(str(source), text_models.TOKENIZER_FILE)
            model.preprocessor.tokenizer = text_models.load_tokenizer(folder)
        return model


def locator(source: str) -> str:
    """Return a name that opens the same detector from any working directory."""
    path = Path(source).expanduser()
    return str(path.resolve()) if source != "tiny" and path.is_dir() else source


def _reopen(config: DetectorConfig) -> tuple[Owl | GroundingDino, Preprocessor]:
    try:
        network, preprocessor = open_network(config.detector)
    except UserError as error:
        raise UserError(f"it adapts {error}; if that has moved, give it to --detector") from None
    if weights_digest(network) != config.digest:
        raise UserError(f"it was adapted from other weights than {config.detector} has")
    return network, preprocessor
