import torch
import torch.nn.functional as F

from recipes.smde import hints
from recipes.smde.loss import Perceptual, ResNetPerceptual
from recipes.smde.methods.epc_depth import graft
from recipes.smde.stages import Plan

from .smde import _batch, _gradient, _network, _thinned
from .smde_video import video_loss


def _step(network, batch, perceptual=None):
    """Run the one stage's survey, loss and backward pass."""
    (stage,) = network.train().stages(Plan(network.loss_weights, perceptual, tie_noise=0))
    if stage.survey:
        stage.survey(network, [batch], lambda rows: rows)
    terms = stage.loss(network, batch, 1)
    terms["loss"].backward()
    gradients = {f"grad_{part}": _gradient(network, part) for part in ("encoder", "decoder")}
    return terms | gradients | {"total": terms["loss"]}


def _drawn(inputs, prefix):
    return {name.removeprefix(prefix): v for name, v in inputs.items() if name.startswith(prefix)}


@torch.no_grad()
def fal_net_forward(config, weights, inputs):
    network, image = _network(config | {"encoder": "fal_net_b"}, weights), inputs["image"]
    logits = network.logits(image)
    maps = {"disparity": network.disparity_of(logits), "depth": network(image)}
    return _thinned(maps) | {"logits": logits[..., ::12, ::12]}


def fal_net_stage1_loss(config, weights, inputs, stage=1):
    network, batch = (
        _network(config | {"encoder": "fal_net_b"}, weights, stage=stage),
        _batch(inputs),
    )
    vgg = Perceptual()
    vgg.load_state_dict(_drawn(inputs, "vgg19."))
    outputs = _step(network, batch, vgg) | {"grad_head": _gradient(network, "decoder.head")}
    return outputs | {name.removesuffix("_both"): v for name, v in batch.get("by_view", {}).items()}


def fal_net_stage2_loss(config, weights, inputs):
    return fal_net_stage1_loss(config, weights, inputs, stage=2)


@torch.no_grad()
def ocfd_net_forward(config, weights, inputs):
    network, image = _network(config, weights), inputs["image"]
    coarse = network.focal_baseline / network.disparity_of(network(image, stage="depth")["logits"])
    return _thinned({"coarse_depth": coarse, "depth": network(image)})


def ocfd_net_loss(config, weights, inputs):
    network, resnet = _network(config, weights), ResNetPerceptual()
    resnet.load_trunk(_drawn(inputs, "resnet18."), "the case")
    outputs = _step(network, _batch(inputs), resnet)
    head = network.decoder.head.weight.grad
    norms = {"grad_logits": head[:-1].norm(), "grad_residual": head[-1].norm()}
    return outputs | norms | {"mask": outputs["visible"]}


def depth_hints_fusion(config, weights, inputs):
    other, is_left = inputs["texture"].floor(), config["target"] == "left"
    height, width = other.shape[1:]
    disparity = F.interpolate(inputs["disparity"][None, None].float(), (height, width))[0].long()
    columns = (torch.arange(width) + (-disparity if is_left else disparity)).clamp(0, width - 1)
    target = other.gather(2, columns.expand_as(other)) + inputs["noise"].floor()
    pair = target.byte(), other.byte(), is_left

    matched = [hints.match(*pair, block, reach) for block in (1, 2, 3) for reach in hints.REACHES]
    fused = hints.fuse(*pair, hints.REACHES)
    return {
        "found": (torch.stack(matched) > 0).float().mean((1, 2)),
        "valid": (fused > 0).float().mean(1),
        "row_disparity": fused.mean(1),
    }


def _hinted_step(network, config, inputs):
    known, margin = inputs["has_hint"] > 0, config["margin"]
    known[..., :margin] = known[..., -margin:] = False
    batch = _batch(inputs) | {"hints": inputs["hints"] * known}
    return _step(network, batch) | batch["by_scale"]


def depth_hints_loss(config, weights, inputs):
    return _hinted_step(_network(config, weights, method="depth_hints"), config, inputs)


@torch.no_grad()
def epc_depth_forward(config, weights, inputs):
    network, image = _network(config, weights), inputs["image"]
    maps = {f"sigmoid_{k}": v for k, v in enumerate(network.depth_pass(image)["sigmoids"])}
    large = {f"sigmoid_{k}": maps[f"sigmoid_{k}"] for k in (0, 1, 9)}
    return maps | _thinned(large | {"depth": network(image)})


def epc_depth_loss(config, weights, inputs):
    network = _network(config, weights, grafting=False)
    outputs = _hinted_step(network, config, inputs)
    return outputs | {"grad_encoder_heads": _gradient(network, "decoder.side_")}


def epc_depth_graft(config, weights, inputs):
    draws = torch.tensor(config["fifths"]), torch.tensor(config["swap"])
    partner = inputs["partner"]
    return {
        name: graft(inputs[name], inputs[name][partner], *draws) for name in ("target", "hints")
    }


@torch.no_grad()
def fsre_depth_forward(config, weights, inputs):
    network, image = _network(config, weights), inputs["image"]
    outputs = network.depth_pass(image)
    maps = {f"sigmoid_{scale}": values for scale, values in enumerate(outputs["sigmoids"])}
    maps |= {f"feature_{scale}": values[:, :4] for scale, values in enumerate(outputs["maps"], 1)}
    maps |= _thinned({"sigmoid_0": maps["sigmoid_0"], "depth": network(image)})
    return maps | {"class_logits": outputs["classes"][..., ::6, ::6]}


def fsre_depth_loss(config, weights, inputs):
    network = _network(config, weights)
    labels = F.interpolate(inputs["labels"].float(), inputs["target"].shape[-2:]).short()
    outputs = video_loss(network, config, inputs | {"labels": labels})
    attention = _gradient(network, "decoder.attentions", "decoder.class_attentions")
    return outputs | {"grad_attention": attention}
