"""Small datasets in each layout that the depth recipe reads."""

import json

import av
import h5py
import numpy as np
from PIL import Image
from scipy.io import savemat

SIZE = 96, 40  # width, height
CAMERA = "fx: 60\ncx: 40\ncy: 18\nbaseline: 0.2\ndepth_scale: 256\n"
DRIVE = "2011_09_26/2011_09_26_drive_0001_sync"


def texture(seed, size=SIZE):
    coarse = np.random.default_rng(seed).integers(0, 256, (10, 24, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def save(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)
    return path


def constant(value, size=SIZE, dtype=np.uint16):
    return np.full(size[::-1], value, dtype)


def video(path, frames=6):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10)
        stream.width, stream.height = SIZE
        for number in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_image(texture(number))))
        container.mux(stream.encode())
    return path


def pairs(root, frames=6, first_seed=0):
    """A wall at 3 m: with CAMERA, every pixel of the right view is 4 columns to the left."""
    for number in range(frames):
        wall = texture(first_seed + number, (SIZE[0] + 4, SIZE[1]))
        save(wall.crop((0, 0, *SIZE)), root / "left" / f"{number}.png")
        save(wall.crop((4, 0, SIZE[0] + 4, SIZE[1])), root / "right" / f"{number}.png")
    save(CAMERA, root / "camera.yaml")
    return root


def kitti(root):
    """Frames 0 to 4. Each scan has a point 10 m ahead of the scanner, 0.5 m behind the camera."""
    day, drive = root / DRIVE.partition("/")[0], root / DRIVE
    projections = "".join(
        f"P_rect_0{n}: 60 0 48 {x} 0 60 20 0 0 0 1 0\n" for n, x in ((2, 0), (3, -32.4))
    )
    rectified = "calib_time: 09-Jan-2012 13:57:47\nS_rect_02: 96 40\nR_rect_00: 1 0 0 0 1 0 0 0 1\n"
    save(rectified + projections, day / "calib_cam_to_cam.txt")
    save("R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 -0.5\n", day / "calib_velo_to_cam.txt")
    (drive / "velodyne_points/data").mkdir(parents=True)
    for number in range(5):
        name = f"{number:010d}"
        np.float32([[10, 0, -0.95, 1], [-10, 0, 0, 1]]).tofile(
            drive / f"velodyne_points/data/{name}.bin"
        )
        for camera in (2, 3):
            save(texture(10 * number + camera), drive / f"image_0{camera}/data/{name}.png")
            improved = (
                root
                / "annotated/train"
                / drive.name
                / f"proj_depth/groundtruth/image_0{camera}/{name}.png"
            )
            save(constant(256 * (5 + camera)), improved)
    for split, lines in {"train": ["1 l", "2 r"], "val": ["3 r"], "test": ["4 l"]}.items():
        save("".join(f"{DRIVE} {line}\n" for line in lines), root / f"{split}_list.txt")
    return root


def kitti2015(root):
    for part, content in {
        "image_2": texture(0),
        "image_3": texture(1),
        "disp_occ_0": constant(256 * 20),
    }.items():
        save(content, root / "training" / part / "000000_10.png")
    return root


def cityscapes(root):
    size = 2048, 1024
    camera = {
        "intrinsic": {"fx": 2000, "fy": 2000, "u0": 1024, "v0": 512},
        "extrinsic": {"baseline": 0.22},
    }
    picture = np.zeros((1024, 2048, 3), np.uint8)
    picture[768:] = 255  # the bonnet
    parts = {
        "leftImg8bit": picture,
        "rightImg8bit": picture,
        "disparity": constant(256 * 44 + 1, size),
    }
    for split in ("train", "test"):
        for kind, content in parts.items():
            save(content, root / kind / split / "ulm" / f"ulm_000000_000019_{kind}.png")
        save(json.dumps(camera), root / "camera" / split / "ulm" / "ulm_000000_000019_camera.json")
    return root


def nyu(root):
    root.mkdir(parents=True, exist_ok=True)
    with h5py.File(root / "00001.h5", "w") as file:
        file["rgb"] = np.asarray(texture(0, (640, 480))).transpose(2, 0, 1)
        file["depth"] = np.pad(
            constant(2.5, (561, 427), np.float32), ((44, 9), (40, 39)), constant_values=9
        )
    return root


def make3d(root):
    save(texture(0, (1704, 2272)), root / "Test134" / "img-a1.jpg")
    grid = np.full((55, 305, 4), 60.0)
    grid[17:38, :, 3] = 12
    (root / "Gridlaserdata").mkdir()
    savemat(root / "Gridlaserdata" / "depth_sph_corr-a1.mat", {"Position3DGrid": grid})
    return root


def middlebury2003(root):
    size = 450, 375
    for name, content in {
        "im2": texture(0, size),
        "im6": texture(1, size),
        "disp2": constant(80, size, "u1"),
    }.items():
        save(content, root / "cones" / f"{name}.png")
    return root


def middlebury2014(root):
    disparity = constant(7.5, dtype=np.float32)
    disparity[0] = np.inf
    for name, content in {
        "im0.png": texture(0),
        "im1.png": texture(1),
        "disp0.pfm": disparity,
    }.items():
        save(content, root / "Piano" / name)
    return root
