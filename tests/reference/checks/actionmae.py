import tempfile
from pathlib import Path

import torch
from PIL import Image

from recipes.actionmae import checkpoint, data, transforms
from recipes.actionmae.config import ActionMaeConfig
from recipes.actionmae.encoders import RESNETS
from recipes.actionmae.loss import Modulation, action_loss
from recipes.actionmae.schedule import Schedule


def _network(config, weights, inputs):
    network = checkpoint.from_authors(weights, "the case", dropout=0.0, drop_path=0.0)
    found = network.config
    assert (found.model, found.fusion, list(found.modalities)) == (
        config["model"],
        config["fusion"],
        config["modalities"],
    )
    assert (RESNETS[found.size][0], len(found.classes)) == (
        config["backbone"],
        config["num_classes"],
    )
    assert found.memory_tokens == config.get("memory_tokens", 0)
    return network, {modality: inputs[modality] for modality in found.modalities}


@torch.no_grad()
def actionmae_baseline(config, weights, inputs):
    network, clips = _network(config, weights, inputs)
    output, results = network(clips), {}

    def modulate(own_logits):
        results.update(
            {f"unimodal_{name}": own for name, own in zip(clips, own_logits.unbind(1), strict=True)}
        )
        results["modulation"] = Modulation(config["modulation_alpha"], torch.clone).factors(
            inputs["labels"], own_logits
        )
        return results["modulation"]

    if config["fusion"] != "transformer":
        torch.testing.assert_close(network(clips, modulate=modulate).logits, output.logits)
    return results | {
        "logits": output.logits,
        "loss_label": action_loss(output, inputs["labels"])["label_loss"].mean(),
    }


@torch.no_grad()
def actionmae_subsets(config, weights, inputs):
    network, clips = _network(config, weights, inputs)
    results = {"tokens": network.encode(clips)}
    for name, output in network.subsets(results["tokens"], list(clips), first_slots=True).items():
        terms = action_loss(output, inputs["labels"])
        results[f"logits_{name}"] = output.logits
        results |= {
            f"loss_{term}_{name}": terms[f"{term}_loss"].mean() for term in ("label", "mask")
        }
    return results


def actionmae_training(config, weights, inputs):
    network, clips = _network(config, weights, inputs)
    output = network.train()(clips, kept=inputs["order"][:, : config["num_kept"]])
    terms = action_loss(output, inputs["labels"], config["label_weight"], config["mask_weight"])
    terms["loss"].mean().backward()
    results = {
        "logits": output.logits,
        "loss": terms["loss"].mean(),
        "loss_mask": output.reconstruction.mean(),
    }
    results["loss_label"] = action_loss(output, inputs["labels"])["label_loss"].mean()
    gradients = {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in network.named_parameters()
    }
    for name, tensor in weights.items():
        ours = list(checkpoint.convert({name: tensor}))
        if ours and ours[0] in gradients:
            results[f"grad.{name}"] = torch.cat([gradients[part] for part in ours])
    return results


def actionmae_eval_transform(config, weights, inputs):
    def shown(modality, framing):
        size, stride = config["image_size"], config["stride"]
        settings = ActionMaeConfig(
            ("a", "b"), image_size=size, crop_size=size, framing=framing, num_frames=1
        )
        with tempfile.TemporaryDirectory() as folder:
            Image.fromarray(inputs[modality].byte().permute(1, 2, 0).numpy()).save(
                Path(folder, "output0001.png")
            )
            batch = data.one_clip({modality: folder}, settings, torch.device("cpu"))
        return transforms.model_inputs(batch, settings)["inputs"][modality][
            0, 0, :, ::stride, ::stride
        ]

    return {
        "rgb_ntu60": shown("rgb", "ntu"),
        "rgb_ntu120": shown("rgb", "ntu_no_zoom"),
        "depth": shown("depth", "ntu"),
    }


def actionmae_frame_indices(config, weights, inputs):
    rows = [
        transforms.even_frames(length, config["num_frames"]).tolist()
        for length in inputs["lengths"].tolist()
    ]
    return {"indices": rows}


def actionmae_schedule(config, weights, inputs):
    # The authors' ActionMAE script scales by one process's batch, which is a larger --lr_batch_size
    # here.
    lr_batch_size = 32 * (config["processes"] if config["model"] == "actionmae" else 1)
    schedule = Schedule(
        config["steps_per_epoch"],
        config["batch_size_per_process"] * config["processes"] / lr_batch_size,
    )
    steps = inputs["epoch"] * config["steps_per_epoch"] + inputs["step"]
    return {
        "lr": torch.tensor(
            [config["lr"] * schedule(step) for step in steps.tolist()], dtype=torch.float64
        )
    }
