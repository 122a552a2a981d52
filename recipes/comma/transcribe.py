"""Captions for videos that have none, from a Whisper model of transformers."""

from __future__ import annotations

import functools
import html
import itertools
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from common import files
from common.errors import UserError
from common.hub_models import open_whole, opening
from common.inspecting import content_digests
from common.run import Run
from common.video import opened

from .captions import Caption

log = logging.getLogger(__name__)

_NEEDED = "a Whisper model for speech recognition"
_RATE = 16_000  # samples a second
_PIECE = 20 * 60  # seconds that are held at once
_SILENCE = 1e-3  # the loudest sample of a track that has no sound, at -60 dB


class Transcriber:
    """Writes WebVTT files to the output folder's `transcripts/`, each of them once."""

    def __init__(self, run: Run, source: str, language: str | None) -> None:
        self.run, self.source, self.language = run, source, language

    def __call__(self, videos: Mapping[str, Path]) -> dict[Path, Path | UserError]:
        """Return the caption file of each named video, or its fault. Every process calls this."""
        folder = self.run.folder("transcripts")
        contents = content_digests(list(videos.values()))
        jobs = list(zip(videos.items(), contents, strict=True))

        accelerator = self.run.accelerator
        results: list[tuple[Path, Path | UserError]] = []
        for (name, video), content in jobs[accelerator.process_index :: accelerator.num_processes]:
            target = folder / f"{name}.vtt"
            header = f"WEBVTT\n\nNOTE {self.source} ({self.language or 'any language'}) {content}\n"
            if _begins_with(target, header):  # which keeps a user's corrections
                results.append((video, target))
                continue

            captions = self._captions(video)
            if isinstance(captions, UserError):
                results.append((video, captions))
            else:
                files.write_text(target, header + "".join(map(_cue, captions)))
                log.info(f"transcribed {name}: {len(captions)} caption(s) in {target}")
                results.append((video, target))

        found = dict(self.run.gather(results))
        count = sum(isinstance(result, Path) for result in found.values())
        if count:
            log.warning(f"the captions of {count} video(s) are transcripts by {self.source}")
        return found

    def _captions(self, video: Path) -> list[Caption] | UserError:
        whisper = self._whisper  # outside the `try`: a wrong model is not this video's fault
        captions: list[Caption] = []
        heard = False
        try:
            for offset, samples in _sound(video):
                if np.abs(samples).max() > _SILENCE:
                    heard = True
                    captions += self._listen(*whisper, samples, offset)
        except UserError as error:
            return UserError(str(error))

        if not heard:
            return UserError(f"{video}: it has no sound to transcribe (its track is silent)")
        return captions or UserError(f"{video}: {self.source} heard no speech in it")

    @functools.cached_property
    def _whisper(self) -> tuple[Any, Any]:
        """The model and its processor, which are opened only if a transcript is due."""
        with opening(self.source, _NEEDED) as name:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.model_type != "whisper":
                raise UserError(
                    f"{self.source} is a `{config.model_type}` model; --whisper needs {_NEEDED}"
                )
            processor = transformers.WhisperProcessor.from_pretrained(name)
            model = open_whole(transformers.WhisperForConditionalGeneration, name)

        known = getattr(model.generation_config, "lang_to_id", {})
        if self.language is not None and f"<|{self.language}|>" not in known:
            raise UserError(
                f"--language {self.language}: {self.source} does not have this code; "
                "give one such as en or de, or none for an English-only model"
            )
        return model.to(self.run.device).eval(), processor

    @torch.no_grad()
    def _listen(
        self, model: Any, processor: Any, samples: np.ndarray, offset: float
    ) -> Iterator[Caption]:
        # Whisper hears 30 seconds at a time, and goes on from its last timestamp.
        length = max(len(samples), processor.feature_extractor.n_samples)
        inputs = processor.feature_extractor(
            samples,
            sampling_rate=_RATE,
            padding="max_length",
            max_length=length,
            return_attention_mask=True,
            return_tensors="pt",
        )
        with opening(self.source, _NEEDED):  # which also quiets the library's advice
            output = model.generate(
                **inputs.to(model.device),
                language=self.language,
                return_timestamps=True,
                return_segments=True,
                # The authors' test for a stretch without speech, where it would make words up.
                temperature=0.0,
                no_speech_threshold=0.6,
                logprob_threshold=-1.0,
            )

        seconds = len(samples) / _RATE
        for segment in output["segments"][0]:
            words = processor.tokenizer.decode(
                segment["tokens"], skip_special_tokens=True, clean_up_tokenization_spaces=False
            ).split()
            start, end = float(segment["start"]), min(float(segment["end"]), seconds)
            if words and end > max(start, -offset):
                yield Caption(max(0.0, offset + start), offset + end, " ".join(words))


def _sound(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Yield long pieces of a video's first sound track in mono, each after its start time."""
    import av

    with opened(path) as picture:
        tracks = picture.container.streams.audio
        if not tracks:
            raise UserError(f"{path}: it has no sound to transcribe (there is no audio track)")

        frames = picture.container.decode(tracks[0])
        first = next(frames, None)
        if first is None:
            return

        # Times count from the first image, which the sound may precede or follow.
        offset = (first.time or 0.0) - float((picture.start_time or 0) * picture.time_base)

        resampler = av.AudioResampler("flt", "mono", _RATE, frame_size=_RATE)
        held: list[np.ndarray] = []  # a second each
        for frame in itertools.chain([first], frames):
            held += [second.to_ndarray()[0] for second in resampler.resample(frame)]
            if len(held) >= _PIECE:
                yield offset, np.concatenate(held)
                offset += len(held)
                held = []

        held += [rest.to_ndarray()[0] for rest in resampler.resample(None)]
        if held:
            yield offset, np.concatenate(held)


def _begins_with(path: Path, header: str) -> bool:
    with suppress(UserError):
        return files.read_text(path).startswith(header)
    return False


def _cue(caption: Caption) -> str:
    words = html.escape(caption.text, quote=False)
    return f"\n{_clock(caption.start)} --> {_clock(caption.end)}\n{words}\n"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
