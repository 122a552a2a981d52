"""The frozen image and text encoders of a SigLIP or CLIP model from transformers."""

from __future__ import annotations

import json
import string
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from common.cache import ArrayCache
from common.errors import UserError
from common.hub_models import open_whole, opening
from common.samples import digest

MODEL_TYPES = ("siglip", "clip")  # SigLIP 2 at a fixed resolution is of the first
NEEDED = "an aligned image-text model (SigLIP, SigLIP 2 at a fixed resolution, or CLIP)"
_AT_ONCE = 32  # frames or sentences


class Towers:
    """Not a module: no backend shards or copies these weights, and no export holds them."""

    def __init__(self, source: str) -> None:
        opened = _tiny() if source == "tiny" else _open(source)
        self.network, self.tokenizer, processor = opened
        self.network.eval().requires_grad_(False)
        self.cache = ArrayCache(None)  # of embeddings, by the pixels or tokens that they are of

        config = self.network.config
        self.is_clip = config.model_type == "clip"
        self.width = config.projection_dim if self.is_clip else config.vision_config.hidden_size
        self.image_size = config.vision_config.image_size
        self.cells = self.image_size // config.vision_config.patch_size
        self.max_tokens = config.text_config.max_position_embeddings

        self.resample = Image.Resampling(int(processor.resample))
        self.statistics = [list(processor.image_mean), list(processor.image_std)]

        # Reading a gigabyte twice is cheap with CRC-32, and one for each tensor makes it strong.
        tensors = sorted(self.network.state_dict().items())
        self.checksum = digest(str(zlib.crc32(t.contiguous().numpy())) for _, t in tensors)
        layers = [
            (part.hidden_act, part.layer_norm_eps, part.num_attention_heads)
            for part in (config.vision_config, config.text_config)
        ]
        settings = json.dumps([layers, self.resample, self.statistics])
        self.fingerprint = digest([self.checksum, settings])

    def __deepcopy__(self, memo: Any) -> Towers:
        return self

    @torch.no_grad()
    def frames(self, frames: Tensor) -> Tensor:
        """[B, S, S, 3], uint8 -> unit vectors [B, D]."""
        return self._cached(frames, self._encode_frames)

    @torch.no_grad()
    def sentences(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """[N, L] -> unit vectors [N, D]."""
        # SigLIP was trained on text that is padded to its full length, with no attention mask.
        padded = tokens.where(mask, self.tokenizer.pad_token_id)
        if torch.compiler.is_exporting():  # the batch has no fixed size to split by
            return _unit(self._encode_sentences(padded))
        if not padded.is_cpu:  # a look in the cache would make each step wait for the GPU
            return torch.cat(
                [_unit(self._encode_sentences(part)) for part in padded.split(_AT_ONCE)]
            )
        # Rounding follows the batch, and processes race for the cache, so each is encoded alone.
        return self._cached(padded, self._encode_sentences, at_once=1)

    @torch.no_grad()
    def patches(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """[B, S, S, 3], uint8 -> unit vectors of the patches [B, h, w, D] and frames [B, D]."""
        vision = self.network.vision_model
        output = self._see(frames, output_hidden_states=self.is_clip)
        pooled = output.pooler_output

        # Each patch takes the way into the joint space that pooling would take it, but alone.
        if self.is_clip:
            last = vision.encoder.layers[-1]
            values = last.self_attn.v_proj(last.layer_norm1(output.hidden_states[-2][:, 1:]))
            patches = vision.post_layernorm(last.self_attn.out_proj(values))
            patches = self.network.visual_projection(patches)
            pooled = self.network.visual_projection(pooled)
        else:
            patches = vision.head(output.last_hidden_state.flatten(0, 1)[:, None])

        patches = patches.reshape(frames.shape[0], self.cells, self.cells, -1)
        return _unit(patches), _unit(pooled)

    def _on(self, device: torch.device) -> Any:
        # An exporter would trace a move that moves nothing, and take many minutes over it.
        if self.network.device != device:
            self.network.to(device)
        return self.network

    def _see(self, frames: Tensor, **settings: Any) -> Any:
        pixels = frames.float() / 255
        mean, std = pixels.new_tensor(self.statistics)
        pixels = ((pixels - mean) / std).permute(0, 3, 1, 2)
        return self._on(frames.device).vision_model(pixels, **settings)

    def _encode_frames(self, frames: Tensor) -> Tensor:
        pooled: Tensor = self._see(frames).pooler_output
        return self.network.visual_projection(pooled) if self.is_clip else pooled

    def _encode_sentences(self, tokens: Tensor) -> Tensor:
        pooled: Tensor = self._on(tokens.device).text_model(tokens).pooler_output
        return self.network.text_projection(pooled) if self.is_clip else pooled

    def _cached(
        self, inputs: Tensor, encode: Callable[[Tensor], Tensor], at_once: int = _AT_ONCE
    ) -> Tensor:
        """Return the unit vector of each input. Only those that the cache lacks are encoded."""
        if self.cache.folder is None:
            return torch.cat([_unit(encode(part)) for part in inputs.split(_AT_ONCE)])

        prefix = f"{self.fingerprint} {precision(inputs.device)}"
        keys = [digest([prefix, row.tobytes()]) for row in inputs.cpu().numpy()]
        found: dict[str, Any] = {key: self.cache.find(key, "") for key in keys}

        missing = {key: row for row, key in enumerate(keys) if found[key] is None}
        rows = list(missing.values())
        for first in range(0, len(rows), at_once):
            part = rows[first : first + at_once]
            vectors = _unit(encode(inputs[part])).cpu().numpy()
            for row, vector in zip(part, vectors, strict=True):
                found[keys[row]] = self.cache.put(keys[row], "", vector)
        return torch.from_numpy(np.stack([found[key] for key in keys])).to(inputs.device)


def precision(device: torch.device) -> str:
    """Return the name of the type that layers now compute in."""
    if torch.is_autocast_enabled(device.type):
        return str(torch.get_autocast_dtype(device.type))
    return str(torch.float32)


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)


def _open(source: str) -> Sequence[Any]:
    """Return the network, the tokenizer and the image processor."""
    with opening(source, NEEDED) as name:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in MODEL_TYPES:
            raise UserError(f"{source} is a `{config.model_type}` model; this needs {NEEDED}")

        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except ImportError:  # SigLIP's class needs sentencepiece, and its tokenizer.json does not
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
        # Transformers makes one up when the files are missing.
        if len(tokenizer) <= len(tokenizer.all_special_ids) or tokenizer.pad_token_id is None:
            raise UserError(f"{source} has no tokenizer with a vocabulary and a padding token")

        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        return open_whole(transformers.AutoModel, name), tokenizer, processor


def _tiny() -> Sequence[Any]:
    """Return the same of a random SigLIP that reads letters, for runs without a download."""
    import tokenizers

    letters = ["<pad>", "<end>", "<unknown>", *string.ascii_lowercase]
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    reader = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unknown>"))
    reader.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    reader.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=reader, pad_token="<pad>", eos_token="<end>", unk_token="<unknown>"
    )

    sizes = {"hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    marks = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.SiglipConfig(
        text_config=sizes | marks | {"vocab_size": len(letters)},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        network = transformers.SiglipModel(config)
    torch.nn.init.constant_(network.logit_scale, 2.0)
    return network, tokenizer, transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
