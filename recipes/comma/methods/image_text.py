"""An aligned image-text model, such as SigLIP: it retrieves and points with no training.

Its encoders stay frozen. Training fits one linear layer on the sentence's embedding, which starts
as the identity.
"""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common import files, text_models
from common.errors import UserError
from common.pretrained import Pretrained
from common.samples import digest
from common.weights import describe_source, download, is_foreign_file, looks_like_hub_id

from .. import answer, text
from ..contract import Sentences
from ..head import DotProductHead
from .towers import NEEDED, Towers

log = logging.getLogger(__name__)

DEFAULT = "google/siglip2-base-patch16-224"
_MIN_SCORE = 1e-4  # SigLIP's probabilities are low even for a right match
# CLIP has no bias to say what a match is. This one puts `_MIN_SCORE` near a cosine of 0.23.
_CLIP_BIAS = -32.0


@dataclass(frozen=True)
class ImageTextConfig:
    """A window is one frame."""

    pretrained: str = DEFAULT  # a Hub id or a folder, which an export names and does not copy
    checksum: str = ""  # of its weights
    fps: float = 1.0
    image_size: int = 224
    resample: int = Image.Resampling.BILINEAR
    max_words: int = 64  # tokens

    num_frames: ClassVar[int] = 1
    lowercase: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.fps > 240:
            raise UserError(f"fps {self.fps:g} is past the limit of 240")

    @property
    def seconds(self) -> float:
        return 1 / self.fps


class Adapter(nn.Module):
    """Adds a linear function to a sentence's embedding. Frames' embeddings stay as they are."""

    score = staticmethod(DotProductHead.score)
    centre: Tensor  # the direction of the mean training frame

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, width))
        self.register_buffer("centre", torch.zeros(width))

    def forward(self, sentences: Tensor) -> Tensor:
        change = F.linear(sentences, self.weight).float()

        # The loss only ranks, and would let all scores drift away from `min_score`. So a
        # sentence's score for the mean frame stays what it was.
        along_centre = (change * self.centre).sum(-1, keepdim=True)
        return sentences + change - along_centre * self.centre

    def centre_on(self, frames: Iterable[Tensor]) -> None:
        """Take the mean of frames' embeddings [D], unless an earlier run has."""
        if not self.centre.any():
            self.centre.copy_(F.normalize(torch.stack(list(frames)).float().mean(0), dim=0))


class ImageTextModel(Pretrained):
    """Training calls `forward`. Evaluation and prediction use it as a `contract.Grounder`."""

    model_type = "narration_image_text"
    config_class = ImageTextConfig
    config: ImageTextConfig
    min_score: float | None = _MIN_SCORE

    def __init__(self, config: ImageTextConfig) -> None:
        """Open `config.pretrained`, which decides all of the config but `fps`."""
        super().__init__()
        self.towers = towers = Towers(config.pretrained)
        if config.checksum not in ("", towers.checksum):
            raise UserError(f"{config.pretrained} has other weights than this model was adapted on")

        self.config = ImageTextConfig(
            pretrained=config.pretrained,
            checksum=towers.checksum,
            fps=config.fps,
            image_size=towers.image_size,
            resample=int(towers.resample),
            max_words=towers.max_tokens,
        )
        self.tokenizer = towers.tokenizer
        self.scale = float(towers.network.logit_scale.exp())
        self.bias = _CLIP_BIAS if towers.is_clip else float(towers.network.logit_bias)
        self.head = Adapter(towers.width)
        self.provenance.facts["image-text model"] = describe_source(config.pretrained)

    def freeze(self, video: bool, words: bool, norms: bool) -> None:
        if not (video and words):
            raise UserError(
                "an image-text model's encoders stay frozen: "
                "--freeze_video and --freeze_text must be true"
            )

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"name": "adapter", "params": list(self.head.parameters())}]

    def forward(self, tokens: Tensor, mask: Tensor, grid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the embeddings of clips [B, 1, D] and sentences [N, D], and `grid` itself.

        tokens, mask: [N, L]. grid: [B, D], from `embed`.
        """
        sentences = self.head(self.towers.sentences(tokens, mask))
        return grid.float()[:, None], self.scale * sentences, grid

    def read(self, sentences: Sequence[str], any_case: bool = True) -> Sentences:
        device = self.head.weight.device
        tokens, mask = text.tokenise(self.tokenizer, sentences, self.config.max_words, True)
        tokens, mask = tokens.to(device), mask.to(device)
        return Sentences(self.encode_sentences(tokens, mask), mask)

    def encode_sentences(self, tokens: Tensor, mask: Tensor) -> Tensor:
        embeddings: Tensor = self.head(self.towers.sentences(tokens, mask))
        return embeddings

    def point(self, video: Any, sentence: str, fps: float | None = None) -> Any:
        """Return the `Track` of what a sentence describes, in a file or in frames at `fps`."""
        return answer.point(self, video, sentence, fps)

    def embed(self, video: Tensor) -> Tensor:
        """[B, 1, S, S, 3], uint8 -> unit vectors [B, D]."""
        return self.towers.frames(video[:, 0])

    def watch(self, video: Tensor) -> Tensor:
        """[B, 1, S, S, 3], uint8 -> [B, 1, h, w, 2D]: each patch's vector, then its frame's."""
        patches, frames = self.towers.patches(video[:, 0])
        return torch.cat([patches, frames[:, None, None].expand_as(patches)], -1)[:, None]

    def score(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return the model's own logits [B, N]."""
        frames = grid.reshape(grid.shape[0], -1, grid.shape[-1])[:, 0, -self.towers.width :]
        with torch.autocast(grid.device.type, enabled=False):
            cosines = F.normalize(frames.float(), dim=-1) @ sentences.float().T
        return self.scale * cosines + self.bias

    def confidence(self, scores: Tensor) -> Tensor:
        return scores.double().sigmoid()

    def locate(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return heat maps [N, B, 1, h, w] in fp32, each of which sums to 1."""
        patches = grid[:, 0, :, :, : self.towers.width]
        with torch.autocast(grid.device.type, enabled=False):
            cosines = torch.einsum("nd,bhwd->nbhw", sentences.float(), patches.float())

        # Single patches are noisy. What lies outside the frame counts as an average patch.
        centred = cosines - cosines.mean((2, 3), keepdim=True)
        smooth = F.avg_pool2d(centred, 3, stride=1, padding=1)
        return (self.scale * smooth).flatten(2).softmax(-1).view_as(smooth)[:, :, None]

    def video_fingerprint(self, crop: str) -> str:
        return digest([self.towers.fingerprint, str(self.config.fps), crop])

    def dropped_words(self, sentence: str, any_case: bool = True) -> list[str]:
        """Return the words that the tokenizer does not know, or that lie past its last token."""
        words = sentence.split()

        def length_with(last: int) -> int:
            return len(self._ids(" ".join(words[: last + 1])))

        ids = self._ids(sentence)
        kept = len(words)
        if len(ids) > self.config.max_words:
            kept = bisect.bisect(range(len(words)), self.config.max_words, key=length_with)

        # CLIP can spell any word, and its unknown token is its end mark.
        unknown = self.tokenizer.unk_token_id
        if unknown not in ids or unknown == self.tokenizer.eos_token_id:
            return words[kept:]
        return [word for word in words[:kept] if unknown in self._ids(word)] + words[kept:]

    def knows_a_word(self, sentence: str) -> bool:
        return bool(set(self._ids(sentence)) - set(self.tokenizer.all_special_ids))

    def _ids(self, sentence: str) -> list[int]:
        return text_models.token_ids(self.tokenizer, [sentence.lower()])[0]

    def preprocessing(self) -> dict[str, Any]:
        mean, std = self.towers.statistics
        resize = f"the whole frame, squashed ({self.towers.resample.name.lower()})"
        size = [self.config.image_size] * 2
        return {"size": size, "resize": resize, "scale": 1 / 255, "mean": mean, "std": std}

    def card(self) -> str:
        return (
            "# An adapter for an image-text model\n\n"
            "It finds the moments of videos that a sentence describes, and points at them. "
            "This folder holds the adapter alone, and `config.json` names the model under it.\n\n"
            "```\npython recipes/narration_grounding.py --mode predict --weights THIS_FOLDER "
            '--input VIDEOS --phrase "..."\n```\n\n'
            "The licences of that model and of the training data apply.\n"
        )


def is_named_by(weights: str) -> bool:
    """Return whether `--weights` is this method's export, or a model of transformers' own."""
    stored = _stored_config(weights)
    if "format_version" in stored:
        return stored.get("model_type") == ImageTextModel.model_type
    return "model_type" in stored


def build(options: Any, sentences: Callable[[], Iterable[str]]) -> ImageTextModel:
    """Return the model that the options describe. `sentences` gives the training captions."""
    export = options.resume_from or options.weights
    named = options.image_text_model
    if export is not None and "format_version" not in _stored_config(export):
        options.refuse_flags(["image_text_model"], "--weights names the model")
        export, named = None, export

    if export is None:
        source = _absolute(named or DEFAULT)
        model = ImageTextModel(ImageTextConfig(source, fps=options.fps))
    else:
        # The model under an adapter may have moved. Its checksum tells whether it is the same.
        changes = {"pretrained": _absolute(named)} if named else {}
        if "fps" in options.given:
            changes["fps"] = options.fps
        model = ImageTextModel.from_pretrained(export, **changes)

    decided = "fps", "num_frames", "image_size", "max_words", "lowercase"
    options.adopt({name: getattr(model.config, name) for name in decided}, model.config.pretrained)
    state = "not adapted" if export is None else f"with the adapter of {export}"
    log.info(f"model: {model.config.pretrained}, {state}")

    captions = set(sentences())
    cut = sum(bool(model.dropped_words(caption)) for caption in captions)
    if cut:
        log.warning(f"{cut} of {len(captions)} training captions are cut, or have unknown words")
    return model


def _absolute(source: str) -> str:
    path = Path(source).expanduser()
    return str(path.resolve()) if source != "tiny" and path.exists() else source


def _stored_config(weights: str) -> dict[str, Any]:
    """Return the config.json of a folder or Hub id, or nothing if there is none to read."""
    path = Path(weights).expanduser()
    if is_foreign_file(path):
        return {}
    if path.is_file():
        path = path.parent
    if not path.exists() and looks_like_hub_id(weights):
        try:
            path = download(weights, "config.json").parent
        except UserError as error:
            raise UserError(f"{error}; --weights takes an export, or {NEEDED}") from None

    stored = None
    with suppress(UserError):  # whoever opens the model says what is wrong
        stored = files.read_json(path / "config.json")
    return stored if isinstance(stored, dict) else {}
