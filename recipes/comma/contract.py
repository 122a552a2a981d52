"""What evaluation and prediction ask of a model. Any model that has this can be scored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Sentences(NamedTuple):
    embeddings: Tensor  # [N, ...], in the model's own layout
    mask: Tensor  # [N, L], true at real words


class WindowFormat(Protocol):
    """A window is the frames that a model sees at once: T of them, each S pixels square."""

    @property
    def num_frames(self) -> int: ...
    @property
    def image_size(self) -> int: ...
    @property
    def fps(self) -> float: ...
    @property
    def resample(self) -> int: ...  # the PIL filter that resizes a frame
    @property
    def seconds(self) -> float: ...


class Grounder(Protocol):
    min_score: float | None  # the least `confidence` of a match, if the model can tell

    @property
    def config(self) -> WindowFormat: ...

    def read(self, sentences: Sequence[str], any_case: bool = True) -> Sentences:
        """Encode N sentences. With `any_case`, an unknown word is looked up in lower case."""

    def watch(self, video: Tensor) -> Tensor:
        """Encode windows: [B, T, S, S, 3], uint8 -> a grid of features [B, t, h, w, C]."""

    def embed(self, video: Tensor) -> Tensor:
        """Encode windows for `score` alone: [B, ...]. It is what caches and indexes store."""

    def video_fingerprint(self, crop: str) -> str:
        """Return a digest of the weights and settings that `embed`'s result depends on."""

    def score(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return how well each window matches each of `read`'s sentences: logits [B, N].

        grid: from `watch` or `embed`, or a mean of several windows' `embed`.
        """

    def confidence(self, scores: Tensor) -> Tensor:
        """Return logits as users see them: as probabilities, if the model is calibrated."""

    def locate(self, grid: Tensor, sentences: Tensor, mask: Tensor) -> Tensor:
        """Return where each window shows each of them: heat maps [N, B, t, h, w]."""

    def dropped_words(self, sentence: str, any_case: bool = True) -> list[str]:
        """Return the words that the model does not see."""

    def knows_a_word(self, sentence: str) -> bool:
        """Return whether anything of the sentence reaches the model."""
