import io

import numpy as np
import torch
from PIL import Image

from recipes.loca import checkpoint, model, transforms
from recipes.loca.data import CountingDataset
from recipes.loca.loss import counting_loss, squared_errors
from recipes.loca.scene import Scene


def _network(config, weights):
    settings = {
        name: value for name, value in config.items() if name not in ("backbone", "aux_weight")
    }
    network = checkpoint.from_authors(weights, "the case", **settings, dropout=0.0)
    assert network.config.architecture == config["backbone"]
    return network


def _sample(pixels, size, **labels):
    """What the dataset makes of a picture [H, W, 3] and its labels."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    buffer.read_bytes = buffer.getvalue
    scene = Scene(
        "case", buffer, "case", **{name: value.double().numpy() for name, value in labels.items()}
    )
    return CountingDataset([scene], model.LocaConfig(image_size=size), num_exemplars=3)[0]


def forward(config, weights, inputs):
    network = _network(config, weights)
    with torch.no_grad():
        maps = network(inputs["image"], inputs.get("boxes"), auxiliary=True)
        assert torch.equal(network(inputs["image"], inputs.get("boxes")), maps[:, :1])
    return {"density": maps[:, :1]} | {
        f"aux_density_{i}": m[..., ::2, ::2] for i, m in enumerate(maps.split(1, 1)[1:])
    }


def loss(config, weights, inputs):
    maps = torch.cat([inputs[name] for name in ("density", "aux_density_0", "aux_density_1")], 1)
    errors, objects = squared_errors(maps, inputs["target"]), inputs["target"].sum()
    halves = [
        counting_loss(half, objects, config["aux_weight"])["loss"] for half in errors.chunk(2)
    ]
    return counting_loss(errors, objects, config["aux_weight"]) | {
        "loss_per_process": torch.stack(halves)
    }


def model_loss(config, weights, inputs):
    network = _network(config, weights).train()
    network.backbone.requires_grad_(False)
    maps = network(inputs["image"], inputs["boxes"], auxiliary=True)
    terms = counting_loss(
        squared_errors(maps, inputs["target"]), inputs["target"].sum(), config["aux_weight"]
    )
    terms["loss"].backward()
    gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    terms["grad_norm"] = torch.nn.utils.get_total_norm(gradients.values())
    for name, tensor in weights.items():
        ours = list(checkpoint.convert({name: tensor}))
        if ours and ours[0] in gradients:
            terms[f"grad.{name}"] = torch.cat([gradients[part] for part in ours])
    return terms


def position_encoding(config, weights, inputs):
    size = config["height"], config["width"]
    return {
        "encoding": model.position_encoding(
            config["channels"], *size, torch.device("cpu")
        ).T.unflatten(1, size)
    }


def density_map(config, weights, inputs):
    pixels = np.zeros((config["image_height"], config["image_width"], 3), np.uint8)
    return {"density": _sample(pixels, config["size"], **inputs)["target"][0]}


def preprocess(config, weights, inputs):
    return _sample(
        inputs["pixels"].byte().permute(1, 2, 0).numpy(), config["size"], boxes=inputs["boxes"]
    )


def tiling(config, weights, inputs):
    flipped = [flip for row in config["flipped"] for flip in row]
    layout = transforms.Layout(flipped, (config["tile_x"], config["tile_y"]))
    image, density = layout.arrange([inputs["image"]] * 4, inputs["density"])
    boxes = layout.move(inputs["boxes"], density.shape[-1])
    return {"image": image, "density": density, "boxes": boxes}
