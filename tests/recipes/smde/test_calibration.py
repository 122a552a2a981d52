"""Other tools' calibration files, and the images that they rectify."""

import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from common.errors import UserError
from recipes.smde import data
from recipes.smde.camera import read_camera
from recipes.smde.model import Needs
from recipes.smde.readers import Reading, read_data

SIZE = 192, 96
K = np.array([[150.0, 0, 97], [0, 151, 47], [0, 0, 1]])
FLAT = "150, 0, 97, 0, 151, 47, 0, 0, 1"
P = "150 0 97 {} 0 151 47 0 0 0 1 0"


def ros(shift=0, distortion="0, 0, 0, 0, 0"):
    return (
        f"image_width: 192\nimage_height: 96\ncamera_matrix:\n  data: [{FLAT}]\n"
        f"distortion_model: plumb_bob\ndistortion_coefficients:\n  data: [{distortion}]\n"
        "rectification_matrix:\n  data: [1, 0, 0, 0, 1, 0, 0, 0, 1]\n"
        f"projection_matrix:\n  data: [{P.format(shift).replace(' ', ', ')}]\n"
    )


def opencv(path, **entries):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for name, value in entries.items():
        storage.write(name, value)
    storage.release()
    return path


def save(text, path):
    path.write_text(text)
    return path


def in_pixels(camera):
    return np.multiply(camera.intrinsics, [*SIZE, *SIZE]).tolist()


@pytest.mark.parametrize(
    ("text", "baseline"),
    [
        ("# a comment\n1 PINHOLE 192 96 150 151 97.5 47.5\n", None),
        ("7 OPENCV 384 192 300 302 194.5 94.5 0 0 0 0\n", None),
        (f"P0: {P.format(0)}\nP1: {P.format(-18)}\n", 0.12),
        (f"P0: {P.format(0)}\nP1: {P.format(-9)}\nP2: {P.format(6)}\nP3: {P.format(-12)}", 0.12),
        (
            "calib_time: 09-Jan-2012 13:57:47\nS_02: 200 80\nS_rect_02: 192 96\n"
            f"P_rect_02: {P.format(6)}\nP_rect_03: {P.format(-12)}\n",
            0.12,
        ),
        (ros(), None),
        (ros(-18, "-0.05, 0.01, 0, 0, 0"), 0.12),
        (f"width: 192\nheight: 96\nD: [0, 0, 0, 0, 0]\nK: [{FLAT}]\n---\n", None),
        (f'{{"camera_matrix": {K.tolist()}, "dist_coeff": [[0, 0, 0, 0, 0]]}}', None),
    ],
)
def test_files_of_pinhole_cameras(text, baseline, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    camera = read_camera(save(text, tmp_path / "calibration.txt"), SIZE)
    assert in_pixels(camera) == pytest.approx([150, 151, 97, 47])
    assert camera.baseline == pytest.approx(baseline) and not camera.lenses


@pytest.mark.parametrize("suffix", ["yaml", "xml", "json"])
def test_opencvs_own_files(suffix, tmp_path):
    distortion = np.array([[-0.2, 0.05, 0, 0.001, 0]])
    path = opencv(tmp_path / f"c.{suffix}", cameraMatrix=K, distCoeffs=distortion)
    camera = read_camera(path, SIZE)
    assert in_pixels(camera) == pytest.approx([150, 151, 97, 47])
    assert camera.lenses[0].distortion == pytest.approx(distortion[0])
    assert not read_camera(path, SIZE, raw=False).lenses


def test_a_ros_pair_has_a_file_for_each_camera(tmp_path):
    save(ros(0, "-0.1, 0, 0, 0, 0"), tmp_path / "left.yaml")
    right = save(ros(-18, "-0.2, 0, 0, 0, 0"), tmp_path / "right.yaml")
    camera = read_camera(right, SIZE)
    assert [lens.distortion[0] for lens in camera.lenses] == [-0.1, -0.2]
    assert camera == read_camera(tmp_path / "left.yaml", SIZE)
    assert camera.baseline == pytest.approx(0.12) and not read_camera(right, SIZE, False).lenses


def test_a_field_of_view_gives_the_focal_length(tmp_path):
    assert read_camera(save("fov: 90", tmp_path / "camera.yaml"), SIZE).fx == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 PINHOLE 640 480 500 500 320 240", "for 640x480 pixels, .* another shape, 192x96"),
        ("camera_matrix: [75, 0, 48, 0, 75, 24, 0, 0, 1]", "not well inside 192x96"),
        ("1 PINHOLE 192 96 150 151 97 47\n2 PINHOLE 192 96 99 99 97 47", "it has 2 cameras"),
        ("1 FOV 192 96 150 151 97 47 1", "its model FOV is none of"),
        (f"P0: {P.format(0)}\nP1: {P.format(18)}", "second camera is not to the right"),
        (f"P0: {P.format(0)}\nP1: {P.format(-18000)}", "give it in metres"),
        ("camera_matrix: [1, 2]", "not a readable calibration"),
        (f"M1: [{FLAT}]\nM2: [{FLAT}]", "this calibration lacks 'R'"),
        (f"K: [{FLAT}]\nlens_distortion: [0.1, 0, 0, 0]", "`lensdistortion`"),
    ],
)
def test_a_bad_calibration_is_named(text, message, tmp_path):
    with pytest.raises(UserError, match=f"calibration.txt: .*{message}"):
        read_camera(save(text, tmp_path / "calibration.txt"), SIZE)


def test_distortion_is_never_ignored_without_opencv(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UserError, match="pip install opencv-python-headless"):
        read_camera(save("fx: 150\nk1: -0.2", tmp_path / "camera.yaml"), SIZE)


def photograph(distortion, turn, place):
    """Return a real camera's image and depth of a textured wall, 3 m ahead of the rig."""
    texture = gaussian_filter(np.random.default_rng(0).normal(size=(600, 900)), 4)
    pixels = np.dstack(np.meshgrid(*map(np.arange, SIZE))).astype(float).reshape(-1, 1, 2)
    flat = cv2.undistortPoints(pixels, K, distortion).reshape(96, 192, 2)
    rays = np.dstack([flat, np.ones((96, 192))]) @ turn
    depth = 3 / rays[..., 2]
    x, y = (150 * (depth * rays[..., axis] + place * (axis == 0)) for axis in (0, 1))
    seen = cv2.remap(texture, np.float32(x + 450), np.float32(y + 300), cv2.INTER_LINEAR)
    return Image.fromarray(np.uint8((128 + 40 * seen / texture.std()).clip(0, 255))), depth


@pytest.fixture
def rig(tmp_path):
    lenses = np.array([-0.2, 0.05, 0.001, 0, 0]), np.array([-0.1, 0, 0, 0.002, 0])
    turns = [cv2.Rodrigues(np.array(v))[0] for v in ([0, 0.04, 0.01], [0.03, -0.02, -0.01])]
    left, depth = photograph(lenses[0], turns[0], 0)
    for name, image in {"left": left, "right": photograph(lenses[1], turns[1], 0.2)[0]}.items():
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "0.png")
    (tmp_path / "depth").mkdir()
    np.save(tmp_path / "depth" / "0.npy", depth)

    between = {"R": turns[1] @ turns[0].T, "T": turns[1] @ np.array([-0.2, 0, 0])}
    opencv(tmp_path / "camera.yaml", M1=K, D1=lenses[0], M2=K, D2=lenses[1], **between)
    return tmp_path


def frames_of(root, **how):
    frames = read_data(str(root), Reading(**how), root / "scratch")["train"]
    return data.trainable(frames, Needs(("other",)), skip_bad=False)


def test_a_raw_pair_and_its_depth_are_rectified(rig):
    (frame,) = frames_of(rig)
    assert frame.camera.baseline == pytest.approx(0.2)

    # By the rectified depth and camera, the right image rebuilds the left one.
    left, right = (np.float32(frame.load(path))[..., 0] for path in (frame.image, frame.other))
    depth = frame.truth.read()
    x, y = np.float32(np.meshgrid(*map(np.arange, SIZE)))
    disparity = frame.camera.fx * 192 * 0.2 / depth.clip(1)
    rebuilt = cv2.remap(right, x - np.float32(disparity), y, cv2.INTER_LINEAR)
    assert abs(rebuilt - left)[4:-4, 20:-4].mean() < 2 < 20 < abs(right - left).mean()
    assert np.ptp(depth[48, 4:-4]) < 0.01  # the wall is parallel to the baseline


def test_a_pair_that_is_not_rectified_is_refused(rig):
    save("fx: 150\nbaseline: 0.2", rig / "camera.yaml")
    with pytest.raises(UserError, match=r"not rectified: .* about [345] rows off"):
        frames_of(rig)


def test_exchanged_views_are_refused(rig):
    save("fx: 150\nbaseline: 0.2", rig / "camera.yaml")
    for name, place in {"left": 0.2, "right": 0}.items():
        photograph(np.zeros(5), np.eye(3), place)[0].save(rig / name / "0.png")
    with pytest.raises(UserError, match="left and right exchanged"):
        frames_of(rig)
