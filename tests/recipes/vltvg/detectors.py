"""Tiny random detectors of transformers' own classes, saved as the Hub's are."""

import string

import torch
import transformers

_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MAX_TOKENS = 16


def save(family, folder, seed=0):
    torch.manual_seed(seed)
    model, processor = _grounding_dino() if family == "grounding-dino" else _owl(family)
    for parameter in model.parameters():
        if parameter.ndim > 1:  # or all boxes and scores are alike
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _owl(family):
    prefix = {"owlvit": "OwlViT", "owlv2": "Owlv2"}[family]

    def named(suffix):
        return getattr(transformers, prefix + suffix)

    pieces = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    pieces = ["!", *pieces, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(
        vocabulary, [], unk_token="!", pad_token="!", model_max_length=MAX_TOKENS
    )
    text = {"vocab_size": len(pieces), "max_position_embeddings": MAX_TOKENS}
    text |= {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    config = named("Config")(
        text_config=_TOWER | text,
        vision_config=_TOWER | {"image_size": 64, "patch_size": 16},
        projection_dim=16,
    )
    images = named("ImageProcessor")(size={"height": 64, "width": 64})
    return named("ForObjectDetection")(config), named("Processor")(images, tokenizer)


def _grounding_dino():
    # The model knows its separators by their ids in BERT's vocabulary.
    pieces = [f"[unused{index}]" for index in range(1030)]
    letters = [start + letter for letter in string.ascii_lowercase for start in ("", "##")]
    pieces[200 : 200 + len(letters)] = letters
    known = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: "."}
    vocabulary = {known.get(index, piece): index for index, piece in enumerate(pieces)}

    backbone = transformers.SwinConfig(
        embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2, out_indices=[1, 2]
    )
    config = transformers.GroundingDinoConfig(
        backbone_config=backbone,
        text_config=_TOWER | {"model_type": "bert", "vocab_size": len(pieces)},
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        num_feature_levels=3,
        num_queries=10,
        max_text_len=MAX_TOKENS,
    )
    size = {"shortest_edge": 48, "longest_edge": 96}
    images = transformers.GroundingDinoImageProcessor(size=size)
    processor = transformers.GroundingDinoProcessor(images, transformers.BertTokenizer(vocabulary))
    return transformers.GroundingDinoForObjectDetection(config), processor
