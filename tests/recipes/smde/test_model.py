import json
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

from common.errors import UserError
from recipes.depth_estimation import Options
from recipes.smde import checkpoint, inference, pictures
from recipes.smde.camera import Camera
from recipes.smde.cost import measure_cost
from recipes.smde.loss import Perceptual
from recipes.smde.methods import find_method
from recipes.smde.methods.monodepth2 import photometric_terms
from recipes.smde.model import DepthModel
from recipes.smde.stages import Plan, read_weights
from tests.reference import seeded

from . import layouts
from .test_geometry import plain_colour_error, plain_warp

CPU = torch.device("cpu")


def tiny(method, **settings):
    torch.manual_seed(0)
    kind = find_method(method)
    return kind(kind.config_class("tiny", 40, 96, **settings)).eval()


def authors_tensors(manifest):
    """Return a checkpoint's tensors in the authors' layout, with a real file's buffers."""
    layout = json.loads(
        (Path(seeded.__file__).parent / "cases/smde/weights" / f"{manifest}.json").read_text()
    )
    buffers = {
        name: torch.zeros(spec["shape"]).long()
        for name, spec in layout.items()
        if spec.get("computed")
    }
    return seeded.state_dict(layout, 1) | buffers


@pytest.mark.parametrize(
    ("method", "sizes"),
    [("sdfa_net", (27_520_698, 32_269_788)), ("tio_depth", (27_520_698, 35_734_492))],
)
def test_the_papers_sizes(method, sizes):
    kind = find_method(method)
    with torch.device("meta"):
        model = kind(kind.config_class())
    assert (
        tuple(sum(p.numel() for p in part.parameters()) for part in (model.encoder, model)) == sizes
    )
    rates = [block.stochastic_depth.p for stage in model.encoder.stages for block in stage]
    assert rates == pytest.approx(torch.linspace(0, 0.3, 12).tolist())


@pytest.mark.parametrize("variant", ["niantic", "toolbox"])
@pytest.mark.parametrize("tricks", [True, False], ids=["masked minimum", "plain mean"])
def test_monodepth2s_loss_has_the_plain_formulas_gradient(variant, tricks):
    model, niantic = (
        tiny("monodepth2", supervision="mono+stereo", variant=variant),
        variant == "niantic",
    )
    batch = {
        name: torch.rand(2, 3, 16, 24).double() for name in ("image", "previous", "next", "other")
    }
    batch |= {f"image_{scale}": F.avg_pool2d(batch["image"], 2**scale) for scale in (1, 2, 3)}
    batch |= {"intrinsics": Camera(0.6, 0.9, 0.5, 0.4).matrix(16, 24).double().repeat(2, 1, 1)}
    batch["baseline"] = torch.tensor([-0.54, 0.54]).double()
    sigmoids = [
        (0.2 * torch.rand(2, 1, 16 >> s, 24 >> s)).double().requires_grad_() for s in range(4)
    ]
    motions = {
        n: (torch.eye(3, 4) + 0.03 * torch.randn(2, 3, 4)).double().requires_grad_()
        for n in ("previous", "next")
    }
    plan = Plan(model.loss_weights, automask=tricks, min_reprojection=tricks, tie_noise=0)
    found = photometric_terms(model, plan, {"sigmoids": sigmoids, "motions": motions}, batch)[
        "loss"
    ]

    stereo, expected = torch.eye(3, 4).double().repeat(2, 1, 1), 0
    stereo[:, 0, 3] = batch["baseline"] / 5.4
    sources = motions | {"other": stereo}
    for scale, sigmoid in enumerate(sigmoids):
        depth = 1 / (0.01 + 9.99 * F.interpolate(sigmoid, (16, 24), mode="bilinear"))
        warped = [
            plain_warp(batch[name], batch["intrinsics"], motion, depth)
            for name, motion in sources.items()
        ]
        errors = torch.stack([plain_colour_error(image, batch["image"]) for image in warped])
        still = torch.stack(
            [plain_colour_error(batch[name], batch["image"]) for name in sources]
        ).amin(0)
        least = errors.amin(0)
        expected += (
            errors if not tricks else least.minimum(still) if niantic else least * (least < still)
        ).mean()
        values, image = (
            sigmoid / (sigmoid.mean((2, 3), True) + 1e-7),
            F.avg_pool2d(batch["image"], 2**scale),
        )
        for axis in (2, 3):
            steps = values.diff(dim=axis).abs() * torch.exp(
                -image.diff(dim=axis).abs().mean(1, True)
            )
            expected += 0.001 / 2**scale * steps.sum() / (steps if niantic else values).numel()
    inputs = [*sigmoids, *motions.values()]
    both = [
        (loss, torch.autograd.grad(loss, inputs))
        for loss in (found, expected / 4 if niantic else expected)
    ]
    torch.testing.assert_close(*both, rtol=1e-3, atol=1e-6)


def test_tio_depths_groups_starts_and_rates():
    model = tiny("tio_depth")
    stages = model.stages(
        Plan(model.loss_weights, lr_drops=[20, 30, 40, 45], stereo_epoch=21, distill_epoch=31)
    )
    groups = [group for stage in stages for group in stage.groups]
    assert [(g.name, g.start, g.factor, list(g.drops)) for g in groups] == [
        ("mono", 1, 1, [20, 30, 40, 45]),
        ("stereo", 21, 1, [30, 40, 45]),
        ("stereo_shared", 21, 0.1, [30, 40, 45]),
        ("refine", 31, 1, [40, 45]),
        ("refine_shared", 31, 0.1, [40, 45]),
    ]
    assert {p for group in groups for p in group.parameters} == set(model.parameters())
    assert [stages[1].schedule(epoch, 0.5)(0)["stereo"] for epoch in (20, 21, 30, 31, 46)] == [
        0,
        1,
        1,
        0.5,
        0.125,
    ]
    with pytest.raises(UserError, match="must not come before --stereo_epoch"):
        model.stages(Plan(model.loss_weights, stereo_epoch=3, distill_epoch=2))


def test_loss_weights():
    weights = read_weights(find_method("sdfa_net").loss_weights, ["perceptual=0", "smooth = 1e-2"])
    assert [weights[name] for name in (*Perceptual.TERMS, "smooth", "smooth_distilled")] == [
        0,
        0,
        0,
        0.01,
        0.0016,
    ]
    with pytest.raises(UserError, match="with a name of synthesis"):
        read_weights(weights, ["sharpness=1"])


@pytest.mark.parametrize("method", ["monodepth2", "sdfa_net", "tio_depth"])
def test_any_size(method):
    model, image = tiny(method), torch.rand(1, 3, 37, 70)
    with torch.no_grad():
        assert all(model(image, image, output).shape == (1, 1, 37, 70) for output in model.outputs)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["monodepth2", "sdfa_net", "tio_depth"])
def test_a_graph_export(method):
    model, image = tiny(method), torch.rand(1, 3, 37, 70)
    with torch.no_grad():
        settings = {"output": model.outputs[-1]}
        exported = torch.export.export(model, (image,), settings).module()
        torch.testing.assert_close(
            exported(image.flip(-1), **settings), model(image.flip(-1), **settings)
        )


def test_an_output_that_training_has_not_reached_is_refused(tmp_path):
    model, picture = tiny("tio_depth"), layouts.texture(0)
    assert model.default_output() == "mono"
    with pytest.raises(UserError, match="from before that stage"):
        model.predict(picture, output="refine")
    model.reach("refine")
    model.save_pretrained(tmp_path / "export")
    opened = DepthModel.from_pretrained(tmp_path / "export")
    assert torch.equal(opened.predict(picture), model.predict(picture, output="refine"))


def test_another_camera_rescales_metres_only():
    camera, picture = Camera(0.5, 1, 0.5, 0.5, 0.2), layouts.texture(0, (120, 50))
    longer = Camera(1, 2, 0.5, 0.5, 0.6)
    for supervision, factor in {"stereo": 2, "mono": 1}.items():
        model = tiny("monodepth2", supervision=supervision, camera=camera)
        torch.testing.assert_close(
            model.predict(picture, camera=longer), factor * model.predict(picture)
        )
    model = tiny("tio_depth", camera=camera)
    model.reach("stereo")
    torch.testing.assert_close(
        model.predict(picture, picture, longer), 6 * model.predict(picture, picture)
    )


@torch.no_grad()
def test_post_processing_mirrors_back_and_undoes_its_zoom():
    model, image = tiny("sdfa_net"), torch.rand(1, 3, 36, 60)
    for mode in ("flip", "edge"):
        depth, mirrored = (
            inference.estimate(model, view, None, "raw", mode) for view in (image, image.flip(-1))
        )
        torch.testing.assert_close(depth, mirrored.flip(-1))
    model.forward = lambda image, *_: torch.full_like(
        image[:, :1], 600 / image.shape[-1]
    )  # smaller looks further
    torch.testing.assert_close(
        inference.estimate(model, image, None, "raw", "multiscale"), model(image)
    )


def test_the_cost_of_each_output():
    model = tiny("tio_depth")
    mono, stereo, refine = (measure_cost(model, output, 0) for output in model.outputs)
    assert (
        mono["parameters"]
        == refine["parameters"]
        == stereo["parameters"] - sum(map(torch.numel, model.matching.parameters()))
    )
    assert 0 < mono["multiply_adds"] == refine["multiply_adds"] < stereo["multiply_adds"] / 1.5


def test_every_style_draws():
    for style, channels in {
        "rgb": 3,
        "normals": 3,
        "vectors": 2,
        "mask": 1,
        "depth": 1,
        "signed": 1,
    }.items():
        assert len(pictures.draw(style, torch.rand(channels, 4, 6)).getcolors()) > 1
    grid = pictures.training_grid({"image": torch.zeros(1, 3, 30, 400)}, ["image", "mask"])
    assert (grid.getpixel((399, 29)), grid.getpixel((799, 29))) == ((0, 0, 0), (128, 128, 128))


def test_niantics_folder_loads_with_its_size_and_mode(tmp_path):
    tensors = authors_tensors("monodepth2_niantic")
    for stem in ("encoder", "depth", "pose_encoder", "pose"):
        content = {
            name.partition("/")[2]: t for name, t in tensors.items() if name.startswith(f"{stem}/")
        }
        facts = {"height": 320, "width": 1024, "use_stereo": True} if stem == "encoder" else {}
        torch.save(content | facts, tmp_path / f"{stem}.pth")
    model = checkpoint.open_model(tmp_path)
    assert (model.config.width, model.config.supervision, model.unit) == (
        1024,
        "mono+stereo",
        "metres",
    )
    assert torch.equal(model.pose_head[6].weight, tensors["pose/net.3.weight"])
    for stem in ("pose_encoder", "pose"):
        (tmp_path / f"{stem}.pth").unlink()
    assert checkpoint.open_model(tmp_path).config.supervision == "stereo"


def test_the_toolboxs_file_loads_strictly_and_tells_its_stage(tmp_path):
    tensors = authors_tensors("sdfa_net")
    tensors["1._convs.1.delta_gen3.3.conv.weight"].zero_()
    torch.save(
        {"model_params": tensors, "epoch": 25, ("optimizer", 0): {}}, tmp_path / "stage1.pth"
    )
    model = checkpoint.open_model(tmp_path / "stage1.pth")
    assert (model.model_type, model.trained_outputs()) == ("sdfa_net", ["raw"])
    del tensors["0.norm2.bias"]
    with pytest.raises(UserError, match=r"1 tensor\(s\) missing \(encoder.norms.2.bias"):
        checkpoint.from_authors(tensors, "cut.pth")
    with pytest.raises(UserError, match="not a checkpoint in the toolbox's or Niantic's"):
        checkpoint.from_authors({"weight": torch.ones(1)}, "other.pth")


@pytest.mark.parametrize("variant", ["niantic", "toolbox"])
def test_an_imagenet_resnet_starts_both_encoders(variant, tmp_path):
    tensors = torchvision.models.resnet18().state_dict()
    torch.save(tensors, tmp_path / "resnet.pth")
    model = checkpoint.build_model(Options(backbone=str(tmp_path / "resnet.pth"), variant=variant))
    for encoder in (model.encoder, model.pose_encoder):
        assert torch.equal(encoder.layer4[1].conv2.weight, tensors["layer4.1.conv2.weight"])
    assert torch.equal(model.pose_encoder.conv1.weight[:, 3:], tensors["conv1.weight"] / 2) == (
        variant == "niantic"
    )


@pytest.mark.parametrize("layout", ["microsoft", "timm"])
def test_an_imagenet_swin_loads(layout, tmp_path):
    if layout == "timm":
        tensors = timm.create_model("swin_tiny_patch4_window7_224").state_dict()
    else:
        stored = authors_tensors("sdfa_net").items()
        tensors = {
            name[2:]: t
            for name, t in stored
            if name.startswith("0.") and not name.startswith("0.norm")
        }
        tensors |= dict.fromkeys(
            ("norm.weight", "head.weight", "layers.0.blocks.1.attn_mask"), torch.rand(768)
        )
    torch.save({"model": tensors}, tmp_path / "swin.pth")
    encoder = checkpoint.build_model(
        Options(method="tio_depth", backbone=str(tmp_path / "swin.pth"))
    ).encoder
    merge = f"layers.{1 if layout == 'timm' else 0}.downsample.reduction.weight"
    assert torch.equal(encoder.merges[0].reduction.weight, tensors[merge])
    assert torch.equal(
        encoder.stages[2][5].mlp[3].weight, tensors["layers.2.blocks.5.mlp.fc2.weight"]
    )
    assert encoder.norms[3].weight.eq(1).all()


def test_vgg_loads_from_torchvisions_layout(tmp_path):
    features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["E"])
    torch.save(
        features.state_dict(prefix="features.") | {"classifier.0.bias": torch.ones(1)},
        tmp_path / "vgg.pth",
    )
    vgg = checkpoint.load_perceptual(str(tmp_path / "vgg.pth"), {"perceptual_1": 0.01}, CPU)
    image, target = torch.rand(2, 1, 3, 16, 16)
    expected = [
        F.mse_loss(features[:end](image), features[:end](target)).item() for end in (5, 10, 19)
    ]
    assert [term.item() for term in vgg(image, target).values()] == pytest.approx(
        expected, rel=1e-3
    )
    assert not any(parameter.requires_grad for parameter in vgg.parameters())


def test_missing_pretrained_weights_are_an_error(tmp_path):
    absent = str(tmp_path / "absent.pth")
    with pytest.raises(UserError, match=r"--backbone .*absent.pth: no such file"):
        checkpoint.build_model(Options(method="sdfa_net", backbone=absent))
    with pytest.raises(UserError, match=r"--vgg .*absent.pth: no such file"):
        checkpoint.load_perceptual(absent, {"perceptual_2": 0.01}, CPU)
