import pytest
import torch

from recipes.smde.stages import Plan

from .smde import _batch, _gradient, _network, _poses, _thinned


def _outputs(network, image):
    sigmoids = {f"sigmoid_{scale}": values for scale, values in enumerate(network.sigmoids(image))}
    return sigmoids | _thinned({"sigmoid_0": sigmoids["sigmoid_0"], "depth": network(image)})


@torch.no_grad()
def hr_depth_forward(config, weights, inputs):
    return _outputs(_network(config, weights), inputs["image"])


@torch.no_grad()
def diffnet_forward(config, weights, inputs):
    network, image = _network(config, weights), inputs["image"]
    return _outputs(network, image) | {"deepest": network.encode(image)[-1][0][:, :32]}


@torch.no_grad()
def packnet_forward(config, weights, inputs):
    network, image = _network(config, weights), inputs["image"]
    outputs = _outputs(network, image) | {"deepest": network.encode(image)[-1][:, :32]}
    return outputs | {
        f"inverse_depth_{s}": 1 / network.to_depth(outputs[f"sigmoid_{s}"]) for s in range(4)
    }


@torch.no_grad()
def r_msfm_forward(config, weights, inputs):
    network, image = _network(config, weights), inputs["image"]
    steps = enumerate(reversed(network.depth_pass(image)["sigmoids"]), 1)
    return _thinned(
        {f"sigmoid_step_{k}": values for k, values in steps} | {"depth": network(image)}
    )


@torch.no_grad()
def manydepth_matching(config, weights, inputs):
    network = _network(config, weights)
    depth, volume = network.match(*(inputs[name] for name in ("image", "previous", "K", "motion")))
    sigmoid = (1 / depth - network.config.far) / (network.config.near - network.config.far)
    maps = {"cost": volume[:, ::19], "confidence": (volume > 0).all(1)}
    return maps | _thinned({"depth": depth, "sigmoid_0": sigmoid})


def video_loss(network, config, inputs):
    assert config["frames"] == ["prev", "next"]
    batch, poses = _batch(inputs), _poses(network.train())
    weights = network.loss_weights | {"smoothness": config["smoothness_weight"]}
    (stage,) = network.stages(Plan(weights, tie_noise=0))
    if stage.survey:
        stage.survey(network, [batch], lambda rows: rows)
    terms = stage.loss(network, batch, 1)
    terms["loss"].backward()

    gradients = {
        f"grad_{part}": _gradient(network, part) for part in ("encoder", "decoder", "pose")
    }
    return terms | batch["by_scale"] | poses | gradients | {"total": terms["loss"]}


def hr_depth_loss(config, weights, inputs):
    return video_loss(_network(config, weights), config, inputs)


def r_msfm_loss(config, weights, inputs):
    network = _network(config | {"step_weights": "falling"}, weights)
    used = [network.scale_weight("photometric", scale) for scale in range(config["steps"])]
    assert used[::-1] == pytest.approx(config["step_weights"])
    outputs = video_loss(network, config, inputs)
    return outputs | {name: outputs[name].flip(0) for name in ("photometric", "smoothness")}


manydepth_forward = hr_depth_forward
diffnet_loss = packnet_loss = hr_depth_loss
