"""Tiles, scale, matching points and the baseline, on discs whose places are known."""

import dataclasses

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from recipes.loca import pictures, tiles
from recipes.loca.baselines import fit_baselines, score_baselines
from recipes.loca.counts import match
from recipes.loca.scale import Scale, size_from_dots, view_by_exemplars, view_by_training
from recipes.loca.scene import Scene, check
from recipes.loca.views import Views

from .layouts import discs


def scenes_of_discs(folder, count, size=(120, 90), step=20, side=10):
    scenes = []
    for seed in range(count):
        image, points = discs(size, seed, step, side)
        image.save(folder / f"{seed}.png")
        scenes.append(check(Scene(f"{seed}.png", folder / f"{seed}.png", "", points)))
    return scenes


def darkness(pixels):
    return (230 - np.asarray(pixels, np.float32)[..., 1]) / 190


@pytest.mark.parametrize("zoom", [0.7, 1.9])
def test_each_object_is_found_once_across_seams(zoom):
    image, points = discs((1300, 120), 0)
    assert len(tiles.cores(tiles.zoomed_size(image, zoom))) > 1

    def respond(tile):
        heat = ndimage.gaussian_filter(darkness(tile), 3 * zoom)
        return heat, heat

    found = tiles.locate(image, zoom, respond, 0.3, margin=32, radius=2)
    assert found.total == len(points)
    assert (match(found.points, points, 1) >= 0).all()


@pytest.mark.parametrize("size", [(420, 260), (60, 40)], ids=["larger", "smaller"])
def test_densities_of_tiles_add_up_in_the_images_frame(size):
    image, points = discs(size, 0)
    area = darkness(image).sum() / len(points)
    summed = tiles.DensitySum(size, (120, 90), 0.5, keep_density=True)
    for corner, core in summed.tiles():
        tile = darkness(tiles.cut_view(image, corner, (120, 90)))
        smooth = Image.fromarray(ndimage.gaussian_filter(tile, 2)).resize((60, 60))
        summed.add(np.array(smooth) * 3 / area, corner, core, object_size=14)

    found = summed.count()
    assert found.total == pytest.approx(len(points), rel=0.01)
    assert found.density.shape == size[::-1]
    assert found.density.sum() == pytest.approx(found.total, rel=1e-4)
    assert len(found.points) == (match(found.points, points, 2) >= 0).sum() == len(points)


def test_points_are_matched_one_to_one_and_not_greedily():
    truth = np.array([[0.0, 0], [4, 0]])
    assert match(np.array([[1.0, 0], [-2, 0]]), truth, 3).tolist() == [1, 0]
    assert sorted(match(np.array([[0.0, 0], [0, 1]]), truth, 3)) == [-1, 0]


def test_an_image_is_seen_whole_only_if_it_is_like_those_of_training():
    scale = Scale(10, 10, [150, 160, 200], [100, 100, 100], [0.05, 0.1, 0.2], benchmark=False)
    assert view_by_training((180, 100), scale, None) is None
    assert view_by_training((6000, 4000), scale, None) == (160, 100)
    assert view_by_training((80, 50), scale, None) == (160, 100)
    assert view_by_training((360, 200), scale, object_size=20) is None
    assert view_by_training((180, 100), scale, object_size=20) == (320, 200)
    for unknown in (None, dataclasses.replace(scale, benchmark=True)):
        assert view_by_training((6000, 4000), unknown, None) is None

    assert view_by_exemplars((6000, 4000), scale, 500) is None
    assert view_by_exemplars((6000, 4000), scale, 20) == (253, 158)


@pytest.mark.parametrize(("step", "side"), [(12, 9), (100, 9), (100, 30)])
def test_dots_tell_the_size_of_crowded_and_of_scattered_objects(step, side, tmp_path):
    estimate = size_from_dots(scenes_of_discs(tmp_path, 2, (300, 300), step, side))
    assert 0.9 * side <= estimate <= 2 * side


def test_the_blob_filter_finds_plain_discs(tmp_path):
    scenes = scenes_of_discs(tmp_path, 3)
    baselines = fit_baselines(scenes[:2], object_size=12)
    boxed = dataclasses.replace(scenes[2], boxes=np.array([[0.0, 0, 12, 12]]))
    scores = score_baselines(baselines, [boxed])
    assert (scores["blob filter"]["mae"], scores["blob filter"]["f1"]) == (0, 1)
    assert baselines["mean_count"] == (len(scenes[0].points) + len(scenes[1].points)) / 2


def test_a_views_points_stay_on_their_objects(tmp_path):
    views = Views(scenes_of_discs(tmp_path, 2), 1.5, 6, seed=0, flip=0.5, jitter=0, blank=0)
    for index in range(len(views)):
        pixels, points = views[index]
        columns, rows = points.clip(0, len(pixels) - 1).astype(int).T
        assert len(points) > 50 and (darkness(pixels)[rows, columns] > 0.9).all()
    assert not len(dataclasses.replace(views, blank=1)[0][1])


def test_hits_misses_and_false_alarms_are_marked_on_an_untouched_image(tmp_path):
    Image.new("RGB", (300, 100), "gray").save(tmp_path / "a.png")
    truth = np.array([[50.0, 50], [150, 50]])
    scene = Scene("a", tmp_path / "a.png", "", truth, np.array([[40.0, 40, 60, 60]]))
    drawn = np.asarray(pictures.compared(scene, [[51, 50], [250, 50]], 0))

    for third, colour in enumerate([(0, 240, 80), (255, 216, 0), (255, 32, 224)]):
        colours = set(map(tuple, drawn[:, 100 * third : 100 * third + 100].reshape(-1, 3)))
        assert colours == {colour, (128, 128, 128), (0, 0, 0)}
    assert (drawn != 128).any(-1).mean() < 0.02
