import torch
import torch.nn.functional as F

from recipes.smde import checkpoint, inference, kitti, metrics
from recipes.smde.loss import Perceptual
from recipes.smde.stages import Plan

_VIEWS = {"target": "image", "left": "image", "prev": "previous", "right": "other"}


def _network(config, weights, **settings):
    network = checkpoint.from_authors(weights, "the case", **config, **settings)
    assert network.config.architecture == config.get("encoder", "swin_t")
    return network


def _batch(inputs):
    """Return the case's inputs under the names that the training set gives them."""
    batch = {}
    for name, value in inputs.items():
        view, bar, rest = name.partition("_")
        batch["intrinsics" if name == "K" else _VIEWS.get(view, view) + bar + rest] = value
    return {"baseline_ratio": torch.ones(len(batch["image"]))} | batch


def _stages(network, inputs, **settings):
    vgg = Perceptual()
    vgg.load_state_dict(
        {name.removeprefix("vgg19."): v for name, v in inputs.items() if name.startswith("vgg19.")}
    )
    return network.stages(Plan(network.loss_weights, vgg, **settings))


def _norm(parameters):
    return torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])


def _gradient(network, *prefixes):
    return _norm(p for name, p in network.named_parameters() if name.startswith(prefixes))


def _poses(network):
    """Return a dictionary that the network's next pass fills with its 4x4 motions."""
    poses, corner = {}, F.pad(torch.ones(1, 1), (3, 0, 3, 0))

    def note(module, arguments, outputs):
        for name, motion in outputs["motions"].items():
            poses[f"pose_{name[:4]}"] = F.pad(motion, (0, 0, 0, 1)) + corner

    network.register_forward_hook(note)
    return poses


def _thinned(maps):
    return {name: values[..., ::3, ::3] for name, values in maps.items()}


def _stacked(rows):
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


def kitti_velodyne(config, weights, inputs):
    points = torch.stack(
        [inputs[name] for name in ("forward", "left", "up", "reflectance")], 1
    ).numpy()
    calibration = {name: value.numpy() for name, value in inputs.items()}
    calibration["S_rect_02"] = torch.tensor(config["size"][::-1]).numpy()
    views = {"left_forward": (2, True), "left_z": (2, False), "right_z": (3, False)}
    return {name: kitti.project_scan(points, calibration, *view) for name, view in views.items()}


def metric_depth(config, weights, inputs):
    protocol, pairs = (
        metrics.PROTOCOLS[config["protocol"]],
        zip(inputs["prediction"], inputs["truth"], strict=True),
    )
    return _stacked(
        [
            metrics.depth_errors(p[0], g[0].clamp(min=0), protocol, config["median_scaling"])
            for p, g in pairs
        ]
    )


def metric_stereo(config, weights, inputs):
    pairs = zip(inputs["prediction"], inputs["truth"], strict=True)
    scores = _stacked([metrics.disparity_errors(p[0], g[0].clamp(min=0)) for p, g in pairs])
    return scores | {"d1": 100 * scores["d1"]}


def metric_postprocess(config, weights, inputs):
    return {
        mode: inference.blend(inputs["direct"], inputs["second"], mode)
        for mode in ("flip", "edge", "multiscale")
    }


@torch.no_grad()
def monodepth2_forward(config, weights, inputs):
    network = _network(config, weights)
    sigmoids = {
        f"sigmoid_{scale}": values for scale, values in enumerate(network.sigmoids(inputs["image"]))
    }
    return sigmoids | {"depth": network(inputs["image"]) / network.depth_scale}


@torch.no_grad()
def monodepth2_loss(config, weights, inputs):
    assert config["frames"] == ["prev", "next", "other"]
    network = _network(config, weights, supervision="mono+stereo").train()
    batch, poses = _batch(inputs), _poses(network)
    (stage,) = network.stages(
        Plan(network.loss_weights | {"smoothness": config["smoothness_weight"]}, tie_noise=0)
    )
    total = stage.loss(network, batch, 1)["loss"]
    return poses | batch["by_scale"] | {"total": total}


@torch.no_grad()
def sdfa_forward(config, weights, inputs):
    network, image = _network(config, weights), inputs["image"]
    features = {
        f"encoder_{level}": values[:, :4] for level, values in enumerate(network.encode(image))
    }
    return _thinned(features | {"depth": network(image), "raw_depth": network(image, output="raw")})


def sdfa_loss(config, weights, inputs, epoch=26):
    network = _network(config, weights).train()
    (stage,) = _stages(network, inputs, distill_epoch=26)
    terms = stage.loss(network, _batch(inputs), epoch)
    terms["loss"].backward()
    parts = {"encoder": network.encoder, "decoder": network.decoder} | dict(
        network.decoder.named_children()
    )
    return (
        terms
        | {"total": terms["loss"]}
        | {f"grad_{name}": _norm(part.parameters()) for name, part in parts.items()}
    )


def sdfa_stage1_loss(config, weights, inputs):
    return sdfa_loss(config, weights, inputs, epoch=25)


@torch.no_grad()
def tio_forward(config, weights, inputs):
    network, left, right = _network(config, weights), inputs["left"], inputs["right"]
    maps = {
        f"{name}_disparity": network.focal_baseline / network(left, right, name)
        for name in network.outputs
    }
    logits, matches = network.match(
        network.encode(left), network.encode(right), left.shape[-2:], both=True
    )
    maps |= {
        f"match_disparity_{s}": network.expectation(m)
        for s, m in zip((8, 4, 2), matches, strict=True)
    }
    return _thinned(
        maps
        | {"refine_depth": network(left), "stereo_disparity_right": network.disparity_of(logits[1])}
    )


def tio_loss(config, weights, inputs):
    network, batch, outputs = _network(config, weights).train(), _batch(inputs), {}
    shared, distilled = network.decoder.parameter_sets()
    sets = {"shared": shared, "distilled": distilled}
    sets |= {
        name: list(network.get_submodule(name).parameters()) for name in ("encoder", "matching")
    }
    stages = _stages(
        network, inputs, shared_lr_factor=config.get("shared_lr_factor_steps_2_3", 0.1)
    )
    for number, stage in enumerate(stages, 1):
        network.zero_grad()
        terms = stage.loss(network, batch, 1)
        terms["loss"].backward()
        terms |= {"total": terms["loss"]} | {
            f"grad_{name}": _norm(parameters) for name, parameters in sets.items()
        }
        outputs |= {
            f"step{number}_{name.removesuffix('_stereo')}": value for name, value in terms.items()
        }
        if "lr" in config:
            stage.optimizer(config["lr"], config["betas"][0]).step()
    return outputs


tio_iteration = tio_loss
monodepth2_forward_niantic, monodepth2_loss_niantic = monodepth2_forward, monodepth2_loss
