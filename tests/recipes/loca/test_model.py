import dataclasses

import pytest
import torch

from recipes.loca.data import collate
from recipes.loca.loss import counting_loss
from recipes.loca.model import Loca, LocaConfig
from recipes.loca.transforms import augment

SMALL = LocaConfig("tiny", 32, width=32, heads=4, encoder_layers=1, adaptation_steps=2, dropout=0.0)
BOXES = torch.tensor([[2.0, 3, 12, 15], [10, 8, 30, 20], [5, 20, 14, 31]])


def network(**changes):
    torch.manual_seed(0)
    model = Loca(dataclasses.replace(SMALL, **changes))
    for parameter in model.head.parameters():  # as initialised, it would flatten every difference
        torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize(("zero_shot", "count"), [(False, 11_371_203), (True, 9_978_115)])
def test_the_papers_parameter_count(zero_shot, count):
    with torch.device("meta"):
        model = Loca(LocaConfig(zero_shot=zero_shot))
    assert (
        sum(p.numel() for name, p in model.named_parameters() if not name.startswith("backbone."))
        == count
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"reduction": 16},
        {"encoder_layers": 0},
        {"adaptation_steps": 0},
        {"adaptation_steps": 0, "zero_shot": True},
        {"pre_norm": False},
        {"kernel": 5},
        {"architecture": "resnet18"},
    ],
    ids=str,
)
def test_every_variant_trains_all_its_parameters(changes):
    model = network(**changes)
    maps = model(torch.randn(2, 3, 32, 48), BOXES.expand(2, 3, 4), auxiliary=True)
    assert maps.shape == (2, max(1, model.config.adaptation_steps), 32, 48)
    maps.square().sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_a_batch_may_mix_exemplar_counts_and_sources():
    model, (a, b, empty, other) = network(), torch.randn(4, 3, 32, 32)
    samples = [
        {"image": a, "boxes": BOXES},
        {"image": empty, "boxes": BOXES[:2], "reference": other},
    ]
    samples.append({"image": b, "boxes": BOXES[1:2]})
    together = model(**collate([sample | {"index": 0} for sample in samples])["inputs"])
    alone = [
        model(a[None], BOXES[None]),
        model(empty[None], exemplars=model.describe(other, BOXES[:2])),
    ]
    torch.testing.assert_close(
        together, torch.cat([*alone, model(b[None], BOXES[None, 1:2])]), rtol=1e-4, atol=1e-4
    )
    assert not torch.allclose(
        together[1], model(empty[None], BOXES[None, :2])[0], rtol=1e-3, atol=1e-3
    )


def test_sums_stay_in_fp32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert network()(torch.randn(1, 3, 32, 32), BOXES[None]).dtype == torch.float32


def test_a_batch_without_objects_has_a_finite_loss():
    assert counting_loss(torch.ones(2, 3), torch.tensor(0.0), 0.5)["loss"] == 4


@pytest.mark.parametrize("tiling", [0.0, 1.0])
@pytest.mark.parametrize("seed", range(4))
def test_augmentation_keeps_boxes_and_density_on_their_object(tiling, seed):
    torch.manual_seed(seed)
    image = torch.zeros(3, 64, 64)
    image[:, 8:24, 4:20] = 1
    box = torch.tensor([[4.0, 8, 20, 24]])
    moved, density, boxes = augment(image, image[:1] / 256, box, tiling, jitter=0)
    x1, y1, x2, y2 = boxes[0].round().int().tolist()
    assert moved[:, y1:y2, x1:x2].mean() > 0.85
    assert density[:, y1:y2, x1:x2].sum().item() == pytest.approx(1, abs=0.15)
    assert not augment(image, torch.zeros(1, 64, 64), box[:0], tiling, jitter=1)[1].any()
