import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from common.backbones import Backbone, find_backbone
from common.errors import UserError
from recipes.loca.methods.points import PointCounter
from recipes.loca.model import Loca
from tests.support import jobs

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "dinov2": lambda: transformers.Dinov2Config(**SMALL),
    "vit": lambda: transformers.ViTConfig(**SMALL, intermediate_size=16),
    "clip": lambda: transformers.CLIPConfig(
        vision_config=SMALL | {"intermediate_size": 16, "patch_size": 32},
        text_config=SMALL | {"intermediate_size": 16},
    ),
    "convnext": lambda: transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4),
    "bert": lambda: transformers.BertConfig(**SMALL, intermediate_size=16, vocab_size=8),
}


def saved(kind, folder):
    """Write a small random model as its library would."""
    if kind in CONFIGS:
        transformers.AutoModel.from_config(CONFIGS[kind]()).save_pretrained(folder)
        transformers.ViTImageProcessor().save_pretrained(folder)
        return str(folder)

    import timm

    model = timm.create_model(kind)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": kind, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "strides"),
    [
        ("dinov2", [16, 16]),
        ("vit", [16, 16]),
        ("clip", [16, 16]),
        ("convnext", [4, 8, 16, 32]),
        ("test_vit", [16, 16, 16]),
        ("test_efficientnet", [4, 8, 16, 32]),
    ],
)
def test_a_backbone_is_rebuilt_from_its_description(kind, strides, tmp_path):
    found = find_backbone(saved(kind, tmp_path), pretrained=True)
    backbone = Backbone(json.loads(json.dumps(found.description)))
    found.fill(backbone.network)
    assert str(tmp_path) not in json.dumps(found.description)

    maps = backbone.train()(torch.randn(2, 3, 96, 160))
    assert backbone.strides == strides and not backbone.network.training
    assert [level.shape for level in maps] == [
        (2, channels, 96 // stride, 160 // stride)
        for channels, stride in zip(backbone.channels, strides, strict=True)
    ]


def test_a_backbone_gets_its_own_normalisation_and_weights(tmp_path):
    found = find_backbone(saved("vit", tmp_path), pretrained=True)
    backbone = Backbone(found.description)
    found.fill(backbone.network)
    white = (1 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    ours = backbone(white[None, :, None, None].expand(1, 3, 224, 224))[-1]
    original = transformers.AutoModel.from_pretrained(tmp_path)
    states = original(torch.ones(1, 3, 224, 224), output_hidden_states=True).hidden_states
    torch.testing.assert_close(ours.flatten(2).mT, states[-1][:, 1:])


def test_a_text_model_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"--backbone .* gives no feature maps"):
        find_backbone(saved("bert", tmp_path), pretrained=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "test_efficientnet"])
def test_exports_open_without_their_backbones_files(kind, tmp_path):
    flags = ("--backbone", saved(kind, tmp_path / "backbone"), "--max_steps", 1)
    for preset in ("smoke", "smoke_points"):
        jobs.run("recipes.object_counting", "--config", preset, *flags, output=tmp_path / preset)
    shutil.rmtree(tmp_path / "backbone")

    image = Image.effect_noise((160, 160), 50)
    count, density = Loca.from_pretrained(tmp_path / "smoke/best").count(image, [[4, 4, 40, 40]])
    assert count == pytest.approx(float(density.sum())) and density.shape == (48, 48)
    found = PointCounter.from_pretrained(tmp_path / "smoke_points/best").count(image, threshold=0)
    assert found.total == len(found.points) > 0
