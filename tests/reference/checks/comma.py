import numpy as np
import torch

from common.weights import load_strictly
from recipes.comma import captions, checkpoint, head, metrics, pointing, text
from recipes.comma.loss import share_out
from recipes.comma.model import NarrationConfig, NarrationModel


def _network(config, weights):
    network = checkpoint.from_authors(weights, "the case")
    assert network.config.video_encoder == ("s3d" if config["space_to_depth"] else "s3d_plain")
    assert (network.config.vocabulary_size, network.config.width) == (
        config["vocab_size"],
        config["embed_dim"],
    )
    return network


def _frames(inputs):
    return inputs["video"].permute(0, 2, 3, 4, 1).contiguous()


def _training_pass(network, inputs, **clips):
    network.freeze(video=True, words=True, norms=True)
    mask = inputs["mask"]
    video, words, _ = network.train()(inputs["token_ids"], mask, **clips)
    (share,) = share_out([(video, words)], [mask], network.head.score, lambda rows: rows)
    pooled = head.pooled_streams(*head.unpack(video), *head.unpack(words), mask)
    scores = network.head.score(video, words, mask)
    return {
        "video_pooled": pooled[0],
        "text_pooled": pooled[1],
        "scores": scores,
        "loss": share.loss(video, words),
    }


def encoders(config, weights, inputs):
    network, tokens = _network(config, weights), inputs["token_ids"]
    video, words, grid = network(tokens, tokens > 0, _frames(inputs))
    with torch.no_grad():  # which takes the CPU's own path
        torch.testing.assert_close(network.watch(_frames(inputs)), grid, atol=1e-4, rtol=1e-4)
    pooled = grid.mean((1, 2, 3))
    return {
        "grid": grid[..., ::8],
        "pooled": pooled,
        "video_embedding": video[:, 0],
        "text_embedding": words,
    }


def comma_pairs(config, weights, inputs):
    return _training_pass(_network(config, weights), inputs, video=_frames(inputs))


def comma_head(config, weights, inputs):
    network = NarrationModel(
        NarrationConfig(vocabulary_size=config["vocab_size"], width=config["embed_dim"])
    )
    trunk = network.video_encoder.state_dict(prefix="video_encoder.")
    load_strictly(network, checkpoint.convert(weights) | trunk, "the case")
    outputs = _training_pass(network, inputs, grid=inputs["grid"])
    outputs["loss"].backward()
    ours = network.head
    biases = (
        ours.video.bias,
        ours.text.bias,
        ours.video_attention.input_bias,
        ours.text_attention.input_bias,
    )
    names = "vis_proj", "lang_proj", "vis_attn_in_proj", "text_attn_in_proj"
    return outputs | {
        f"grad_{name}_bias": bias.grad for name, bias in zip(names, biases, strict=True)
    }


@torch.no_grad()
def comma_heatmap(config, weights, inputs):
    network, mask = _network(config, weights), inputs["mask"]
    words = network.head.encode_sentences(network.text_encoder(inputs["token_ids"], mask), mask)
    return {"heatmap": network.locate(network.watch(_frames(inputs)), words, mask)[0]}


def mil_nce_loss(config, weights, inputs):
    video, words = (inputs[name].requires_grad_() for name in ("video", "text"))
    parts = 2 - len(video) % 2  # as micro-batches
    codes = list(zip(video[:, None].chunk(parts), words.chunk(parts), strict=True))
    shares = share_out(
        codes, [torch.ones(len(words), 1)], head.DotProductHead.score, lambda rows: rows
    )
    loss = sum(share.loss(*pair) for share, pair in zip(shares, codes, strict=True))
    loss.backward()
    return {"loss": loss, "grad_video": video.grad, "grad_text": words.grad}


def pointing_game(config, weights, inputs):
    size, boxes = (config["width"], config["height"]), inputs["boxes"].tolist()
    points = pointing.points_at(
        inputs["heatmap"], config["frames_per_window"], inputs["frame_index"].tolist(), size
    )
    return {
        "hits": metrics.hits(points, boxes),
        "accuracy": 100 * metrics.pointing_accuracy(points, boxes),
    }


def retrieval(config, weights, inputs):
    scores = head.DotProductHead.score(inputs["video_windows"], inputs["text"], None).T.numpy()
    return metrics.retrieval(metrics.ranks(scores, np.arange(len(scores))))


def tokenise(config, weights, inputs):
    found = text.tokenise(
        text.Dictionary(config["dictionary"]),
        config["sentences"],
        config["max_words"],
        config["lowercase"],
    )
    return dict(zip(("token_ids", "mask"), found, strict=True))


def caption_sampling(config, weights, inputs):
    rows = [
        captions.Caption(*times, "")
        for times in zip(inputs["start"].tolist(), inputs["end"].tolist(), strict=True)
    ]
    return {
        "candidates": [
            captions.candidates(rows, drawn, config["num_candidates"]) for drawn in range(len(rows))
        ],
        "span": [captions.span(row, config["min_time"]) for row in rows],
    }
