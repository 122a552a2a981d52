import pytest
import torch
import torchvision
import transformers

from common.nn.resnet import FrozenNormResNet, architecture_of, convert_resnet


def with_statistics(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.0) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    return model.eval()


def ours(theirs, architecture, dilated=False):
    tensors = convert_resnet(theirs.state_dict())
    assert architecture_of(tensors, "") == architecture
    model = FrozenNormResNet(architecture, dilated)
    model.load_state_dict(tensors)
    return model


@pytest.mark.parametrize("architecture", ["resnet18", "resnet34", "resnet50", "resnet101"])
@torch.no_grad()
def test_equals_torchvision(architecture):
    theirs, images = (
        with_statistics(torchvision.models.get_model(architecture)),
        torch.randn(1, 3, 40, 56),
    )
    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(images)
    found = ours(theirs, architecture)(images)[-1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * expected.max())


@torch.no_grad()
def test_a_dilated_last_stage_equals_torchvisions():
    theirs = with_statistics(
        torchvision.models.resnet50(replace_stride_with_dilation=[False, False, True])
    )
    images = torch.randn(1, 3, 64, 80)
    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(images)
    found = ours(theirs, "resnet50", dilated=True)(images)[-1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * expected.max())


@torch.no_grad()
def test_calibration_gives_batch_norms_output_and_then_stays_fixed():
    theirs, images = with_statistics(torchvision.models.resnet18()), torch.randn(4, 3, 64, 64)
    model = ours(theirs, "resnet18")
    model.calibrate(images)
    expected = torch.nn.Sequential(*list(theirs.children())[:-2]).train()(images)
    torch.testing.assert_close(model(images[:1])[-1], expected[:1], rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_equals_transformers():
    theirs = with_statistics(transformers.ResNetForImageClassification(transformers.ResNetConfig()))
    images = torch.randn(1, 3, 40, 56)
    expected = theirs.resnet(images).last_hidden_state
    torch.testing.assert_close(
        ours(theirs, "resnet50")(images)[-1], expected, rtol=1e-4, atol=1e-5 * expected.max()
    )
