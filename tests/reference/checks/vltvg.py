import torch
from PIL import Image

from recipes.vltvg import boxes, checkpoint, transforms
from recipes.vltvg.loss import box_errors, grounding_loss
from recipes.vltvg.metrics import box_accuracy


def vltvg_forward(config, weights, inputs):
    assert (
        config["text_encoder"] == "bert-base-uncased"
    )  # the sizes that transformers gives a BERT by default
    same = ("width", "heads", "feedforward", "encoder_layers", "decoder_stages", "mask_padding")
    model = checkpoint.from_authors(
        weights,
        "the case",
        **{name: config[name] for name in same},
        decoder_heads=config["heads"],
        decoder_feedforward=config["feedforward"],
        text_layers=config["text_layers_averaged"],
        offset_period=config["max_offset"],
    )
    assert model.config.backbone == config["backbone"]
    seen, token_mask = {}, inputs["token_mask"].bool()
    for name in ("encoder", "text_projection", "verification", "decoder"):
        model.get_submodule(name).register_forward_hook(
            lambda _, arguments, output, name=name: seen.update(
                {name: output, f"{name}_input": arguments}
            )
        )
    with torch.no_grad():
        found = model(inputs["pixels"], inputs["picture"], inputs["token_ids"], token_mask)
    visual, positions = (tensor.flatten(1, 2) for tensor in seen["encoder"])
    keys, _, mask = seen["decoder_input"][:3]
    real = torch.ones(visual.shape[:2]) if mask is None else mask
    return {
        "boxes": found,
        "visual": visual[..., :8] * real[..., None],
        "text": seen["text_projection"][..., :8] * token_mask[..., None],
        "score": seen["verification"] * real,
        "fused": (keys - positions)[..., :8] * real[..., None],
    }


def vltvg_loss(config, weights, inputs):
    predicted = inputs["boxes"].requires_grad_()
    total = grounding_loss(predicted, inputs["target"], config["l1_weight"], config["giou_weight"])[
        "loss"
    ]
    total.backward()
    l1, giou = box_errors(predicted, inputs["target"])
    return {"l1": l1, "giou": giou, "total": total, "grad_boxes": predicted.grad}


def vltvg_metrics(config, weights, inputs):
    sizes, truths, canvas = (
        inputs["image_size"].flip(1),
        inputs["target_xyxy"].double(),
        config["canvas"],
    )
    regions = torch.stack(
        [transforms.centre(Image.new("RGB", size), canvas)[1] for size in sizes.tolist()]
    )
    found = boxes.to_picture(inputs["predicted"], sizes, regions, canvas)
    scores = box_accuracy(found, truths)
    return {
        "picture": regions,
        "target": boxes.to_canvas(truths, sizes, regions, canvas),
        "predicted_xyxy": found,
        "iou": boxes.overlap(found, truths)[0],
        "accuracy": [scores[f"accuracy_{threshold}"] for threshold in config["thresholds"]],
        "mean_iou": scores["mean_iou"],
    }
