import dataclasses

import numpy as np
import pytest
import torch
import torchvision

from common.errors import UserError
from recipes.actionmae import metrics
from recipes.actionmae.checkpoint import start_encoders
from recipes.actionmae.config import ActionMaeConfig
from recipes.actionmae.loss import action_loss
from recipes.actionmae.model import ActionMae, position_codes

SMALL = ActionMaeConfig(
    tuple("abc"),
    ("rgb", "depth", "skeleton"),
    size="micro",
    width=16,
    heads=2,
    layers=1,
    dropout=0,
    drop_path=0,
)


def build(**changes):
    torch.manual_seed(0)
    return ActionMae(dataclasses.replace(SMALL, **changes))


def clips(model, count=2, frames=4, joints=25):
    generator = torch.Generator().manual_seed(1)
    shapes = {m: (joints, 3) if m == "skeleton" else (3, 16, 16) for m in model.config.modalities}
    return {
        m: torch.randn(count, frames, *shape, generator=generator) for m, shape in shapes.items()
    }


def gradients(model, inputs, **arguments):
    model.zero_grad()
    action_loss(model(inputs, **arguments), torch.tensor([0, 2]))["loss"].mean().backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"size": "tiny"}, 66_956_588),
        ({}, 97_281_068),
        ({"fusion": "transformer", "memory_tokens": 1}, 109_828_020),
        ({"model": "baseline"}, 84_404_268),
    ],
)
def test_the_authors_parameter_counts_less_their_unused_classifiers(settings, count):
    with torch.device("meta"):
        model = ActionMae(
            ActionMaeConfig(tuple(map(str, range(60))), ("rgb", "depth", "ir"), **settings)
        )
    assert sum(parameter.numel() for parameter in model.parameters()) == count - 3 * 513_000


@pytest.mark.parametrize(("size", "name"), [("large", "resnet101"), ("huge", "resnet152")])
def test_the_largest_sizes_are_the_standard_resnets(size, name):
    with torch.device("meta"):
        ours, theirs = (
            build(size=size, modalities=("ir",)).encoders["ir"].frames,
            torchvision.models.get_model(name),
        )
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()][:-2]


@pytest.mark.slow
def test_a_pretrained_resnet50_computes_what_torchvision_does(tmp_path):
    model, theirs = (
        build(size="base", modalities=("ir",)).eval(),
        torchvision.models.resnet50().eval(),
    )
    torch.save(theirs.state_dict(), tmp_path / "resnet.pth")
    assert start_encoders(model, [], str(tmp_path / "resnet.pth"), True) == ["ir"]
    theirs.fc, images = torch.nn.Identity(), torch.randn(2, 3, 40, 40)
    with torch.no_grad():
        torch.testing.assert_close(
            model.encoders["ir"].frames(images), theirs(images), rtol=1e-4, atol=1e-3
        )
        assert model({"ir": images[None]}).logits.shape == (1, 3)
    with pytest.raises(UserError, match=r"resnet\.pth does not fit"):
        start_encoders(build(), [], str(tmp_path / "resnet.pth"), True)


@pytest.mark.parametrize("wiring", ["repaired", "released"])
def test_only_the_repaired_wiring_sees_order_and_ignores_padding(wiring):
    model = build(wiring=wiring).eval()
    inputs = clips(model)
    logits, masks = model(inputs).logits, dict.fromkeys(inputs, torch.arange(6).expand(2, -1) < 4)
    backwards = model({m: clip.flip(1) for m, clip in inputs.items()}).logits
    padded = model(
        {m: torch.cat([clip, 0 * clip[:, :2]], 1) for m, clip in inputs.items()}, masks
    ).logits
    assert torch.allclose(logits, backwards, atol=1e-5) == (wiring == "released")
    assert torch.allclose(logits, padded, atol=1e-5) == (wiring == "repaired")
    predicted = model.autoencoder(model.encode(inputs), torch.tensor([[0], [0]]))
    assert torch.allclose(predicted[:, 1], predicted[:, 2], atol=1e-5) == (wiring == "released")


def test_position_codes():
    angles = torch.tensor([[1, 0.01], [2, 0.02]])
    torch.testing.assert_close(
        position_codes(torch.zeros(1, 2, 4)), torch.cat([angles.sin(), angles.cos()], 1)
    )


def test_the_repaired_wiring_fuses_kept_tokens_unchanged_and_in_order():
    model, fused = build().eval(), []
    model.fusion.register_forward_pre_hook(lambda module, arguments: fused.append(arguments[0]))
    tokens = model.encode(clips(model))
    assert not model.classify(tokens, torch.tensor([[2, 0, 1]] * 2)).reconstruction.any()
    assert model.classify(tokens, torch.tensor([[2, 0], [1, 2]])).reconstruction.all()
    assert torch.equal(fused[0], tokens)
    assert (fused[1] == tokens).all(2).tolist() == [[True, False, True], [False, True, True]]


@pytest.mark.parametrize("fusion", ["sum", "concat", "transformer"])
@pytest.mark.parametrize(
    "settings", [{}, {"wiring": "released"}, {"model": "baseline"}, {"memory_tokens": 0}]
)
def test_a_subset_scores_as_if_the_other_modalities_were_absent(fusion, settings):
    model = build(fusion=fusion, **settings).eval()
    inputs = clips(model)
    subsets = model.subsets(model.encode(inputs), list(inputs))
    assert list(subsets) == ["r", "d", "s", "rd", "rs", "ds", "rds"]
    model.encoders["rgb"].forward = None
    for name, modalities in {"s": ["skeleton"], "ds": ["skeleton", "depth"]}.items():
        torch.testing.assert_close(
            model({m: inputs[m] for m in modalities}).logits, subsets[name].logits
        )


@pytest.mark.parametrize("joints", [1, 2, 17, 20, 21, 33])
def test_any_number_of_joints_even_in_one_frame_of_one_clip(joints):
    model = build(modalities=("skeleton", "ir"))
    inputs = clips(model, 1, 1, joints)
    assert model.config.modalities == ("ir", "skeleton") and model(inputs).logits.isfinite().all()
    before = model.eval()(inputs).logits
    inputs["skeleton"][0, 0, -1] += 100
    assert not torch.equal(model(inputs).logits, before)


def test_recomputing_stages_changes_neither_gradients_nor_statistics():
    plain, recomputing = build(), build(checkpoint_stages=True, channels_last=False)
    found, expected = gradients(recomputing, clips(plain)), gradients(plain, clips(plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(recomputing.state_dict(), plain.state_dict())


@pytest.mark.parametrize("fusion", ["sum", "concat"])
def test_modulation_scales_the_gradients_that_each_modality_owns(fusion):
    model, factors = (
        build(model="baseline", fusion=fusion, freeze_norm=True),
        torch.tensor([0.5, 1.5, 0.25]),
    )
    plain, found = (
        gradients(model, clips(model)),
        gradients(model, clips(model), modulate=lambda own: factors),
    )
    owned = (
        {"fusion.weight": factors.repeat_interleave(16), "fusion.bias": factors[:, None]}
        if fusion == "sum"
        else {}
    )
    for name, gradient in plain.items():
        own = (
            factors[SMALL.modalities.index(name.split(".")[1])]
            if name.startswith("encoders")
            else owned.get(name, 1)
        )
        torch.testing.assert_close(found[name], gradient * own, atol=1e-5, rtol=1e-4)


def test_a_warm_start_takes_frame_encoders_only(tmp_path):
    donors = {
        modality: build(modalities=(modality,), classes=("x", "y"))
        for modality in ("depth", "skeleton", "ir")
    }
    for modality, donor in donors.items():
        donor.save_pretrained(tmp_path / modality)
    model = build()
    assert (
        start_encoders(model, [str(tmp_path / "depth"), str(tmp_path / "skeleton")], None, True)
        == list(donors)[:2]
    )
    for modality in ("depth", "skeleton"):
        ours, theirs = model.encoders[modality], donors[modality].encoders[modality]
        torch.testing.assert_close(ours.frames.state_dict(), theirs.frames.state_dict())
        assert not torch.equal(ours.class_token, theirs.class_token)
    with pytest.raises(UserError, match="holds no encoder for any of rgb, depth, skeleton"):
        start_encoders(model, [str(tmp_path / "ir")], None, True)


def test_scores_by_subset_and_class():
    ranked = np.array([[[0, 1], [0, 1]], [[2, 0], [1, 0]], [[2, 1], [0, 2]]])
    scores = metrics.accuracy(ranked, [0, 1, 1], ["r", "rd"])
    thirds = {
        "top1": 2,
        "top5": 2,
        "top1_mean": 1.5,
        "top1_r": 1,
        "top1_rd": 2,
        "top5_r": 2,
        "top5_rd": 2,
    }
    assert scores == pytest.approx({name: value / 3 for name, value in thirds.items()})
    rows = metrics.per_class(ranked, [0, 1, 1], "abc", {"r": ["rgb"], "rd": ["rgb", "depth"]})
    assert rows[1] == {
        "number": 2,
        "class": "b",
        "clips": 2,
        "top1": 0.5,
        "top5": 0.5,
        "top1_r": 0,
        "mistaken_for": "a",
    }
    assert metrics.confusion(ranked[:, -1, 0], [0, 1, 1], 2).tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("settings", [{}, {"model": "baseline"}, {"memory_tokens": 0}])
@pytest.mark.parametrize("keep", [1, 2, 3])
def test_a_lacking_modality_is_neither_input_nor_target(keep, settings):
    model = build(**settings)  # with live batch statistics, which must not see it either
    present = torch.tensor([[True, False, True], [False, False, True]])
    masks = {m: present[:, [n]].expand(-1, 4) for n, m in enumerate(model.config.modalities)}
    kept = torch.tensor([[2, 0, 1], [2, 1, 0]])[:, :keep]

    def result(filler):
        inputs = clips(model)
        inputs["rgb"][1] = inputs["depth"][:] = filler
        found = gradients(model, inputs, masks=masks, kept=kept, present=present)
        return found, model(inputs, masks, kept, present=present)

    found, output = result(0)
    torch.testing.assert_close(result(99), (found, output), rtol=0, atol=0)
    assert not any(gradient.any() for name, gradient in found.items() if ".depth." in name)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    is_hidden = keep == 1 and "model" not in settings
    assert output.reconstruction.bool().tolist() == [is_hidden, False]

    # The clip scores as it would alone.
    inputs = clips(model.eval())
    alone = model({"skeleton": inputs["skeleton"][1:]}).logits
    torch.testing.assert_close(model(inputs, masks, kept, present=present).logits[1:], alone)
