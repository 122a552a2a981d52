import dataclasses
from types import SimpleNamespace

import pytest
import torch
import transformers

from common.errors import UserError
from recipes.visual_grounding import Options
from recipes.vltvg import text
from recipes.vltvg.checkpoint import build_model
from recipes.vltvg.groups import PRETRAINED, idle_modules, parameter_groups
from recipes.vltvg.model import Vltvg, VltvgConfig
from recipes.vltvg.positions import RelativeAttention, sine

SMALL = {
    "width": 16,
    "heads": 2,
    "feedforward": 32,
    "encoder_layers": 1,
    "decoder_stages": 2,
    "decoder_heads": 2,
}
SMALL |= {"decoder_feedforward": 32, "image_size": 96, "dropout": 0.0}
RATES = {"head": 4.0, "backbone": 3.0, "encoder": 2.0, "bert": 1.0}


def tiny(**changes):
    torch.manual_seed(0)
    bert, tokenizer = text.tiny_bert(["left red cup"])
    return Vltvg(VltvgConfig("tiny", **SMALL | changes, text_layers=1, bert=bert), tokenizer)


def inputs(side=96):
    return {
        "images": torch.randint(256, (2, 3, side, side), dtype=torch.uint8),
        "regions": torch.tensor([[0, 0, side, side], [0, 0, side // 2, side]]),
        "tokens": torch.tensor([[2, 5, 6, 7, 3], [2, 6, 3, 0, 0]]),
        "token_mask": torch.arange(5) < torch.tensor([[5], [3]]),
    }


def test_the_papers_model_has_the_papers_size():
    with torch.device("meta"):
        model = Vltvg(VltvgConfig())
    pooler = 768 * 768 + 768  # the authors keep it, unused
    assert sum(parameter.numel() for parameter in model.parameters()) == 152_077_254 - pooler


@pytest.mark.parametrize(
    "changes",
    [
        {"image_size": 75},
        {"dilation": True, "mask_padding": True},
        {"positions": "learned", "pre_norm": True, "corner_output": True},
    ],
    ids=str,
)
def test_variants_train_every_weight_and_ignore_their_batch(changes):
    model = tiny(**changes)
    batch = inputs(model.config.image_size)
    boxes = model(**batch)
    boxes.sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    alone = model(
        batch["images"][1:],
        batch["regions"][1:],
        batch["tokens"][1:, :3],
        batch["token_mask"][1:, :3],
    )
    torch.testing.assert_close(alone[:, 0], boxes[:, 1])


def test_relative_attention_equals_the_plain_formula_on_any_grid():
    torch.manual_seed(0)
    layer, x = RelativeAttention(16, 2, 0.0, period=20), torch.randn(1, 3, 5, 16)
    torch.nn.init.normal_(layer.key.bias)
    cells, places = x.flatten(1, 2), torch.cartesian_prod(torch.arange(3), torch.arange(5))
    offsets = sine(places[:, None] - places, 20, 8).flatten(-2) @ layer.key.weight.T
    scores = (layer.query(cells)[0, :, None] * (layer.key(cells) + offsets)).unflatten(
        -1, (2, 8)
    ).sum(-1) / 8**0.5
    mixed = torch.einsum(
        "qkh,khd->qhd", scores.softmax(1), layer.value(cells)[0].unflatten(-1, (2, 8))
    )
    torch.testing.assert_close(layer(x, x, cells)[0], layer.output(mixed.flatten(1)))


@pytest.mark.parametrize("frozen", [PRETRAINED, ("backbone",), ("bert",)])
def test_frozen_modules_get_no_backward_pass(frozen):
    model = tiny()
    model(**inputs(), frozen=frozen).sum().backward()
    assert {
        name.partition(".")[0] for name, p in model.named_parameters() if p.grad is None
    } == set(frozen)


def test_groups_for_modules_single_parameters_and_a_rate_of_zero():
    model = tiny()
    groups = parameter_groups(model, RATES | {"backbone": 0}, ["bert", "verification.sigma"])
    assert [(g["name"], g["lr"], g["waits"]) for g in groups] == [
        ("head", 4, False),
        ("head_waiting", 4, True),
        ("encoder", 2, False),
        ("bert", 1, True),
    ]
    assert groups[1]["params"] == [model.verification.sigma] and idle_modules(groups) == {
        "backbone",
        "bert",
    }
    assert sum(len(g["params"]) for g in groups) == sum(p.requires_grad for p in model.parameters())
    with pytest.raises(UserError, match="--freeze ber: no such module"):
        parameter_groups(model, RATES, ["ber"])


@pytest.fixture(scope="module")
def detr():
    torch.manual_seed(0)
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    trunk = transformers.AutoConfig.for_model(
        "timm_backbone", backbone="resnet18", out_indices=[1, 2, 3, 4]
    )
    config = transformers.DetrConfig(
        backbone_config=trunk, encoder_attention_heads=2, init_std=0.3, **sizes
    )
    model = transformers.DetrForObjectDetection(config).eval()
    for parameter in model.model.backbone.parameters():
        torch.nn.init.kaiming_normal_(parameter)
    return model


@torch.no_grad()
@pytest.mark.slow
def test_a_detr_from_transformers_gives_its_own_features(detr, tmp_path):
    detr.save_pretrained(tmp_path)
    options = Options(**SMALL)
    model, batch = build_model(options, str(tmp_path), "tiny", ["cup"]).eval(), inputs()
    expected = detr(model.normalise(batch["images"], batch["regions"])[0]).encoder_last_hidden_state
    found = model.encode(batch["images"], batch["regions"]).features.flatten(1, 2)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert options.backbone == "resnet18"
    with pytest.raises(UserError, match=r"does not fit the model: 16 tensor\(s\) missing"):
        build_model(dataclasses.replace(options, encoder_layers=2), str(tmp_path), "tiny", ["cup"])


@pytest.mark.parametrize(
    "config",
    [
        SimpleNamespace(
            model_type="bert", hidden_size=8, num_hidden_layers=2, num_attention_heads=2
        ),
        SimpleNamespace(model_type="distilbert", dim=8, n_layers=2, n_heads=2),
    ],
    ids=lambda config: config.model_type,
)
@torch.no_grad()
def test_any_bert_loads_and_its_export_needs_nothing_else(config, tmp_path):
    bert = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(**vars(config), vocab_size=40)
    ).eval()
    bert.save_pretrained(tmp_path / "bert")
    options = Options(backbone="tiny", **SMALL)
    with pytest.raises(UserError, match=r"--text_encoder .*bert: it has no vocabulary"):
        build_model(options, "none", str(tmp_path / "bert"))
    tokenizer = text.tiny_bert(["left red cup"])[1]
    tokenizer.save_pretrained(tmp_path / "bert")
    build_model(options, "none", str(tmp_path / "bert")).save_pretrained(tmp_path / "export")
    (tmp_path / "bert").rename(tmp_path / "gone")

    model = Vltvg.from_pretrained(tmp_path / "export")
    tokens = torch.tensor(text.tokenize(model.tokenizer, ["Red CUP"], 40))
    assert tokens[0].tolist() == tokenizer("red cup")["input_ids"]
    _, first, second = bert(tokens, output_hidden_states=True).hidden_states
    torch.testing.assert_close(
        model.read(tokens, tokens >= 0), model.text_projection((first + second) / 2)
    )
