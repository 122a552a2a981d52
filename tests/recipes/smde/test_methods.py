"""The toolbox's further methods: their sizes, checkpoints, hints, labels and grafting."""

import dataclasses
import json
import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from common.colour import jitter_of
from common.errors import UserError
from common.nn.convolution import plainly
from recipes.depth_estimation import Options
from recipes.smde import checkpoint, data, hints, inference, labels
from recipes.smde.camera import kitti_camera
from recipes.smde.criteria import Scoring
from recipes.smde.frame import Truth, read_depth_file
from recipes.smde.methods import find_method
from recipes.smde.methods.epc_depth import graft_batches
from recipes.smde.model import DepthModel, Needs
from recipes.smde.readers import Reading, read_data
from recipes.smde.scoring import Evaluator
from recipes.smde.stages import Plan
from recipes.smde.transforms import Augmentation, Recolouring, to_floats
from tests.reference import seeded

from . import layouts


def build(method, **settings):
    kind = find_method(method)
    return kind(kind.config_class(**settings)).eval()


def tiny(method, height=64, width=64, **settings):
    torch.manual_seed(0)
    return build(method, architecture="tiny", height=height, width=width, **settings)


def layout_of(manifest, device="meta"):
    """Return a toolbox checkpoint's tensors, as zeros."""
    (path,) = (Path(seeded.__file__).parent / "cases").glob(f"smde*/weights/{manifest}.json")
    layout = json.loads(path.read_text())
    specs = {name: layout[spec.get("same_as", name)] for name, spec in layout.items()}
    shapes = {name: spec.get("shape", np.shape(spec.get("values"))) for name, spec in specs.items()}
    return {name: torch.zeros((), device=device).expand(shape) for name, shape in shapes.items()}


def opened(tensors, **settings):
    with torch.device("meta"):
        return checkpoint.from_authors(tensors, "model.pth", **settings)


def frames_of(root):
    (frames,) = read_data(str(root), Reading(), root / "scratch").values()
    return frames


@pytest.mark.parametrize(
    ("manifest", "method", "parameters", "giga_multiply_adds"),
    [
        ("hr_depth", "hr_depth", 14_100_644 - 32_336, 11.2),  # less four blocks that never run
        ("diffnet", "diffnet", 10_869_100, 11.8),
        ("packnet", "packnet", 128_294_020, 205.2),
        ("r_msfm3", "r_msfm", 3_519_364, 13.6),
        ("r_msfm6", "r_msfm", 3_815_044, 23.9),
        ("r_msfm6x", "r_msfm", 5_240_452, 27.2),
        ("manydepth", "manydepth", 14_422_502 - 1_042, 8.3),  # less a layer, the bins and the zeros
        ("fal_net", "fal_net", 16_932_402, 34.3),
        ("ocfd_net", "ocfd_net", 36_881_778, 28.9),
        ("epc_depth", "epc_depth", 53_941_274, 19.7),
        ("fsre_depth", "fsre_depth", 25_249_079, 17.2),
    ],
)
def test_a_checkpoint_tells_its_method_and_has_the_papers_size(
    manifest, method, parameters, giga_multiply_adds
):
    model = opened(layout_of(manifest))
    assert model.model_type == method
    assert sum(p.numel() for n, p in model.named_parameters() if "pose" not in n) == parameters

    with FlopCounterMode(display=False) as counter, plainly(), torch.no_grad():
        model.to("meta")(torch.zeros(1, 3, 192, 640, device="meta"))
    assert counter.get_total_flops() / 2e9 == pytest.approx(giga_multiply_adds, abs=0.06)


@pytest.mark.parametrize(
    ("settings", "method", "unit", "max_depth"),
    [
        ({}, "monodepth2", "relative", 100),
        ({"method": "monodepth2"}, "monodepth2", "relative", 100),
        ({"supervision": "stereo"}, "monodepth2", "metres", 100),
        ({"method": "depth_hints"}, "depth_hints", "metres", 100),
        ({"method": "edge_of_depth"}, "edge_of_depth", "metres", 100),
        ({"method": "p2net"}, "p2net", "relative", 10),
    ],
)
def test_only_the_options_give_metres_to_monodepth2s_layout(settings, method, unit, max_depth):
    model = opened(layout_of("p2net"), **settings)
    assert (model.model_type, model.unit, model.config.max_depth) == (method, unit, max_depth)
    assert model.depth_scale == pytest.approx(5.4 if unit == "metres" else 1)
    assert not model.has_motion


def test_a_file_that_names_no_method_is_relative_with_a_warning(tmp_path, caplog):
    path = tmp_path / "model.pth"
    torch.save({"model_params": layout_of("p2net", "cpu")}, path)
    with caplog.at_level(logging.WARNING):
        model = checkpoint.build_model(Options(mode="predict", weights=str(path)))
    assert model.unit == "relative" and "--method depth_hints, edge_of_depth" in caplog.text

    options = Options(mode="predict", weights=str(path), method="hr_depth")
    options.given.add("method")
    with pytest.raises(UserError, match="has method monodepth2, but the options ask for hr_depth"):
        checkpoint.build_model(options)


@pytest.mark.parametrize("manifest", ["hr_depth", "diffnet", "packnet", "r_msfm3", "fsre_depth"])
def test_weights_without_their_pose_network_stay_relative(manifest):
    model = opened({n: t for n, t in layout_of(manifest).items() if n.startswith(("0.", "1."))})
    assert (model.unit, model.has_motion) == ("relative", False)


def test_p2nets_own_file_has_one_head():
    lacking = tuple(f"1._convs.{index}." for index in (11, 12, 13))
    tensors = {n: t for n, t in layout_of("p2net").items() if not n.startswith(lacking)}
    assert opened(tensors, method="p2net").config.height == 288
    with pytest.raises(UserError, match=r"6 tensor\(s\) missing"):
        opened(tensors)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("imagenet") / "resnet.pth"
    tensors = torchvision.models.resnet18().state_dict()
    torch.save(tensors, path)
    return str(path), tensors


def test_diffnet_starts_from_two_imagenet_files(resnet, tmp_path):
    path, tensors = resnet
    hrnet = timm.create_model("hrnet_w18").state_dict()
    torch.save(hrnet, tmp_path / "hrnet.pth")
    options = Options(method="diffnet", backbone=str(tmp_path / "hrnet.pth"), pose_backbone=path)
    model = checkpoint.build_model(options)

    name = "stage4.2.fuse_layers.0.3.0.weight"
    assert torch.equal(model.encoder.get_parameter(name), hrnet[name])
    assert torch.equal(model.pose_encoder.layer4[1].conv2.weight, tensors["layer4.1.conv2.weight"])
    assert options.variant == "toolbox"
    with pytest.raises(UserError, match="does not hold an HRNet-W18"):
        checkpoint.build_model(Options(method="diffnet", backbone=path))


def test_r_msfm_takes_two_stages_of_the_file_that_starts_its_pose_network(resnet):
    path, tensors = resnet
    model = checkpoint.build_model(Options(method="r_msfm", backbone=path))
    assert torch.equal(model.encoder.layer2[1].conv2.weight, tensors["layer2.1.conv2.weight"])
    assert torch.equal(model.pose_encoder.layer4[1].conv2.weight, tensors["layer4.1.conv2.weight"])


def test_training_gives_a_pose_network_to_weights_without_one(resnet, tmp_path):
    path, tensors = resnet
    kept = {n: t for n, t in layout_of("r_msfm3", "cpu").items() if n.startswith(("0.", "1."))}
    torch.save({"model_params": kept}, tmp_path / "model.pth")
    model = checkpoint.build_model(Options(weights=str(tmp_path / "model.pth"), pose_backbone=path))
    assert torch.equal(model.pose_encoder.layer4[1].conv2.weight, tensors["layer4.1.conv2.weight"])
    assert not model.decoder.mask[0].weight.any()


def test_r_msfms_rising_weights_favour_the_last_step():
    model = tiny("r_msfm", recurrent_steps=3, step_weights="rising")
    assert [model.scale_weight("photometric", k) for k in range(3)] == pytest.approx([1, 0.9, 0.81])


@pytest.mark.parametrize("method", ["hr_depth", "diffnet", "packnet", "r_msfm", "epc_depth"])
@torch.no_grad()
def test_sides_must_be_multiples_and_multiscale_keeps_them_so(method):
    with pytest.raises(UserError, match=r"multiples of \d+, and 70x100 are not"):
        tiny(method, 70, 100)
    model = tiny(method, 96, 128)
    with pytest.raises(UserError, match="70x100 are not"):
        model(torch.rand(1, 3, 70, 100))
    depth = inference.estimate(model, torch.rand(1, 3, 96, 128), None, "mono", "multiscale")
    assert depth.shape == (1, 1, 96, 128)


@pytest.mark.parametrize("method", ["manydepth", "p2net", "edge_of_depth"])
def test_a_method_that_does_not_train_exports_and_predicts(method, tmp_path):
    model, picture = tiny(method), layouts.texture(0)
    model.save_pretrained(tmp_path / "export")
    reopened = DepthModel.from_pretrained(tmp_path / "export")
    assert torch.equal(reopened.predict(picture), model.predict(picture))
    with pytest.raises(UserError, match=r"by its authors' method.*--mode predict.*monodepth2"):
        checkpoint.build_trainable(Options(weights=str(tmp_path / "export")), None)


@pytest.mark.parametrize("mirror", ["flip", "swap"])
@pytest.mark.parametrize("crop", [None, 32])
def test_hints_are_in_the_metres_that_the_warp_uses(mirror, crop, tmp_path):
    """The wall is 4 columns of 96 further left in the right view, and holes are where it ends."""
    needs = Needs(("other",), hints=True)
    frames = data.trainable(frames_of(layouts.pairs(tmp_path, 1)), needs, False)
    config = tiny("depth_hints", 48, 64, camera=frames[0].camera).config
    samples = data.TrainingSet(frames, config, needs, Augmentation(mirror, "none", crop, crop))

    for sample in (samples[0] for _ in range(8)):
        known = sample["hints"][0] > 0
        disparity = sample["intrinsics"][0, 0] * sample["baseline"].abs() / sample["hints"][0]
        zoomed_width = sample["intrinsics"][0, 0].item() / frames[0].camera.fx
        assert disparity[known].median().item() == pytest.approx(4 * zoomed_width / 96, rel=0.02)
        if not crop:
            assert known.float().mean() > 0.7
            assert not known[:, 0 if sample["baseline"] < 0 else -1].any()


def test_hints_are_made_once_and_again_when_an_image_changes(tmp_path):
    (frame,) = frames_of(layouts.pairs(tmp_path / "data", 1))
    with mock.patch.object(hints, "fuse", wraps=hints.fuse) as fuse:
        first, second = (hints.load_hints(frame, frame.image, frame.other, tmp_path) for _ in "12")
        assert fuse.call_count == 1 and torch.equal(first, second)
        layouts.pairs(tmp_path / "data", 1, first_seed=5)
        hints.load_hints(frame, frame.image, frame.other, tmp_path)
        assert fuse.call_count == 2


def test_grafting_spans_the_global_batch_and_keeps_each_side():
    def grafted(sizes, cut):
        draws = torch.rand(8, 4, generator=torch.Generator().manual_seed(1))
        draws[0, :2] = torch.tensor([cut, 0.9])
        whole = {"draws": draws, "baseline": torch.tensor([-1.0, 1] * 4)}
        whole["image"] = whole["hints"] = torch.arange(8.0).view(8, 1, 1, 1).expand(8, 1, 10, 2)
        batches = [
            {name: t[part] for name, t in whole.items()} for part in torch.arange(8).split(sizes)
        ]
        graft_batches(None, batches, lambda rows: rows)
        assert all(torch.equal(batch["image"], batch["hints"]) for batch in batches)
        return torch.cat([batch["image"] for batch in batches])[:, 0, :, 0]

    own, rows = torch.arange(8.0)[:, None], grafted(8, cut=0.5)
    assert torch.equal(rows, grafted(2, cut=0.5))
    assert (rows[:, :4] == own).all() and (rows[:, 4:] == rows[:, 4:5]).all()
    assert sorted(rows[:, 4].tolist()) == list(range(8)) and (rows != own).any()
    assert (rows % 2 == own % 2).all()
    assert (grafted(8, cut=0.1) == own).all()


def test_kittis_labels_are_found_and_follow_the_mirroring(tmp_path):
    root = layouts.kitti(tmp_path / "segmentation" / "data")  # names that mean something below it
    ids = np.full(layouts.SIZE[::-1], 26, np.uint8)
    ids[:, :48], ids[0] = 7, 0
    layouts.save(Image.fromarray(ids), root / f"segmentation/{layouts.DRIVE}/image_02/{1:010d}.png")

    model = tiny("fsre_depth")
    frames = read_data(str(root), Reading(), tmp_path)["train"][:1]
    frames = data.trainable(frames, model.needs(), False)
    samples = data.TrainingSet(frames, model.config, model.needs(), Augmentation())
    for sample in (samples[0] for _ in range(8)):
        road_then_car = [0, 13] if sample["baseline"] < 0 else [13, 0]
        assert sample["labels"][0, 9, [0, -1]].tolist() == road_then_car
        assert (sample["labels"][0, 0] == labels.UNLABELLED).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no semantic labels. Give --labels"),
        (layouts.constant(7, (50, 50), np.uint8), "which is not the shape of"),
        (layouts.constant(90, dtype=np.uint8), "has the value 90"),
        (layouts.constant(2, dtype=np.uint8), "look like Cityscapes' train ids"),
        (layouts.texture(0), "labels need one 8-bit channel"),
        ("text", "not an image"),
    ],
)
def test_unusable_labels_are_refused(content, message, tmp_path):
    frames = data.readable(frames_of(layouts.pairs(tmp_path / "data", 1)), [], False)
    if content is not None:
        layouts.save(content, tmp_path / "labels" / "left" / "0.png")
    with pytest.raises(UserError, match=message):
        labels.with_labels(frames, None if content is None else str(tmp_path / "labels"), False)


def test_unlabelled_pixels_teach_nothing():
    model = tiny("fsre_depth")
    (stage,) = model.stages(Plan(model.loss_weights))
    batch = {"labels": torch.full((1, 1, 64, 64), labels.UNLABELLED).short()}
    stage.survey(model, [batch], lambda rows: rows)
    terms = model.further_terms(model.depth_pass(torch.rand(1, 3, 64, 64)), batch)
    assert terms == {"semantic": 0, "triplet": 0}


def test_fal_nets_repaired_mirror_term_treats_both_views_alike():
    image, other = torch.rand(2, 1, 3, 40, 48)

    def mirror_terms(left, right, toolbox_mirror):
        model = tiny("fal_net", stage=2, max_disparity=20, toolbox_mirror=toolbox_mirror)
        batch = {"image": left, "image_aug": left, "other": right, "other_aug": right}
        batch |= {"baseline_ratio": torch.ones(1), "focal_baseline": torch.tensor([30.0])}
        (stage,) = model.stages(Plan(model.loss_weights))
        stage.survey(model, [batch], lambda rows: rows)
        stage.loss(model, batch, 1)
        return batch["by_view"]["mirror"]

    repaired, toolbox = (mirror_terms(image, other, choice) for choice in (False, True))
    swapped = mirror_terms(other.flip(-1), image.flip(-1), False)
    torch.testing.assert_close(repaired, swapped.flip(0), rtol=1e-3, atol=0)
    assert toolbox[0] < repaired[0] / 2 and toolbox[1] == repaired[1]


def test_fal_net_is_scored_at_each_images_size_with_its_own_calibration(tmp_path):
    """Another day's images are 2% narrower, and its baseline is 1% longer."""
    model = tiny("fal_net", 40, 98, camera=kitti_camera((98, 40), 0.54))
    (frame,) = frames_of(layouts.pairs(tmp_path, 1))
    with torch.no_grad():
        disparity = model.disparity_of(
            model.logits(data.to_bytes(frame.load(frame.image))[None] / 255)
        )
    np.save(tmp_path / "truth.npy", (721.54 * 0.5454 / disparity)[0, 0].numpy())
    truth = Truth(tmp_path / "truth.npy", read_depth_file)
    frame = dataclasses.replace(frame, camera=kitti_camera((96, 40), 0.5454), truth=truth)

    evaluator = Evaluator([frame], "test", model, Scoring())
    with torch.no_grad():
        (row,) = evaluator.score(model, data.collate([evaluator.dataset[0]]))
    assert row["scores"]["mono"]["abs_rel"] == pytest.approx(0, abs=1e-5)


def test_a_gpus_route_has_the_cpus_loss_and_gradients():
    """Off the CPU, views are stacked, means are pooled, and padding keeps channels-last."""
    model = tiny("monodepth2", supervision="mono+stereo").train()
    names = "image", "previous", "next", "other", "image_1", "image_2", "image_3"
    sides = 64, 64, 64, 64, 32, 16, 8
    sample = {n: torch.rand(2, 3, s, s) for n, s in zip(names, sides, strict=True)}
    sample["intrinsics"] = model.config.camera.matrix(64, 64).repeat(2, 1, 1)
    sample["baseline"] = torch.tensor([-0.54, 0.54])
    draws = [[("hue", 0.1), ("contrast", 1.2)], [("brightness", 0.8)]]
    sample["recolouring"] = Recolouring(torch.stack(list(map(jitter_of, draws))), torch.ones(2, 5))
    (stage,) = model.stages(Plan(model.loss_weights, automask=False, min_reprojection=False))

    def gradients():
        loss = stage.loss(model, to_floats(dict(sample)), 1)["loss"]
        parts = torch.autograd.grad(loss, list(model.parameters()))
        return loss, torch.cat([part.flatten() for part in parts])

    loss, expected = gradients()
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        other_loss, found = gradients()
    assert other_loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert 0 < (found - expected).norm() < 1e-3 * expected.norm()
