"""Tiny datasets in each layout that is read. Frame t of every image stream has a bright row t."""

import numpy as np
from PIL import Image
from scipy.io import savemat

from recipes.actionmae.demo import write_skeleton, write_video

LENGTH, SIDE = 5, 32


def pictures(length=LENGTH, seed=0):
    frames = (
        np.random.default_rng(seed)
        .integers(0, 60, (length, 1, 1, 3), np.uint8)
        .repeat(SIDE, 1)
        .repeat(SIDE, 2)
    )
    for index, frame in enumerate(frames):
        frame[4 * index % SIDE :][:4] = 250
    return frames


def depths(length=LENGTH):
    return np.where(pictures(length)[..., 0] == 250, 4000, 1000).astype(np.uint16) * (
        np.arange(SIDE) > 1
    )


def joints(length=LENGTH, count=25):
    return np.arange(1.0, length * count * 3 + 1).reshape(length, count, 3) / 100


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def frame_folder(folder, frames, name="frame{}.png"):
    for number, frame in enumerate(frames, 8):  # 8, 9, 10: not in the order of text
        Image.fromarray(frame).save(place(folder / name.format(number)))
    return folder


def ntu(root, names=("S001C001P001R001A001", "S001C002P003R001A002", "S018C003P045R001A061")):
    for name in names:
        write_video(place(root / f"nturgbd_rgb_{name[:4]}/nturgb+d_rgb/{name}_rgb.avi"), pictures())
        write_video(place(root / f"nturgb+d_ir/{name}_ir.avi"), pictures()[..., :1].repeat(3, 3))
        frame_folder(root / "nturgb+d_depth_masked" / name, depths(), "MDepth-{:08d}.png")
        write_skeleton(place(root / f"nturgb+d_skeletons/{name}.skeleton"), joints()[:, None])
    for stray in ("README.txt", "nturgb+d_skeletons/notes.txt", f"nturgb+d_ir/._{names[0]}_ir.avi"):
        (root / stray).write_text("stray")
    return root


def authors_ntu(root):
    for name in ("S001C001P001R001A001", "S001C002P003R001A002"):
        frame_folder(root / f"nturgb+d_rgb_s001/frames/{name}_rgb", pictures(), "output{:04d}.png")
        frame_folder(root / f"nturgb+d_ir_s001/frames/{name}_ir", pictures(), "output{:04d}.png")
        frame_folder(
            root / f"nturgb+d_depth_masked_s001/nturgb+d_depth_masked/{name}",
            pictures(),
            "MDepth-{:08d}.png",
        )
        place(root / f"raw_txt120/{name}.skeleton.npy").write_bytes(b"pickled")
    return root


def nw_ucla(root):
    for view, name in [(1, "a01_s01_e00"), (3, "a01_s01_e00"), (2, "a12_s02_e01")]:
        folder = root / f"multiview_action/view_{view}" / name
        frame_folder(folder, pictures(), "frame_{}_tc_900_rgb.jpg")
        frame_folder(folder, pictures()[..., 0], "frame_{}_tc_17_depth_vis.jpg")
        frame_folder(folder, depths(), "frame_{}_tc_17_depth.png")
        for number, frame in enumerate(joints(count=20), 8):
            lines = ["1", *(f"{x},{y},{z},1" for x, y, z in frame)]
            (folder / f"frame_{number}_tc_{99 - number}_skeletons.txt").write_text("\n".join(lines))
    return root


def uwa3d(root):
    for name in ("a01_s01_v01_e01", "a30_s02_v03_e01"):
        frame_folder(root / "UWA3DII_RGB/UWA3D-RGB" / name, pictures(), "{}.jpg")
        frame_folder(root / "UWA3DII_Depth_ROI/UWA3D-Depth" / name, pictures()[..., 0], "{}.png")
    return root


def utd_mhad(root):
    for name in ("a1_s1_t1", "a24_s1_t1", "a1_s2_t1", "a24_s2_t2"):
        savemat(place(root / f"Depth/{name}_depth.mat"), {"d_depth": np.moveaxis(depths(), 0, 2)})
        savemat(
            place(root / f"Skeleton/{name}_skeleton.mat"),
            {"d_skel": np.moveaxis(joints(count=20), 0, 2)},
        )
        savemat(place(root / f"Inertial/{name}_inertial.mat"), {"d_iner": np.zeros((9, 6))})
    return root


def class_folders(root):
    """Three ways to name modalities, a one-frame clip, and skeletons of 7 joints."""
    write_video(place(root / "wave/a.mp4"), pictures())
    np.save(root / "wave/a_skeleton.npy", joints(count=7))
    write_video(place(root / "wave/b é/RGB.avi"), pictures(seed=1))
    np.save(root / "wave/b é/skeleton.npy", joints(count=7)[..., :2])
    frame_folder(root / "rgb/<jump>/c", pictures(1))
    write_skeleton(place(root / "skeleton/<jump>/c.skeleton"), joints(1, 7)[:, None])
    Image.new("RGB", (8, 8)).save(root / "wave/cover.jpg")
    (root / "wave/Thumbs.db").write_text("stray")
    return root


def table(root):
    class_folders(root)
    lines = [
        "Label;Skeleton;RGB;Subject",
        "wave;wave/a_skeleton.npy;wave\\a.mp4;1",
        "wave;wave/b é/skeleton.npy;wave/b é/RGB.avi;2",
        "<jump>;skeleton/<jump>/c.skeleton;rgb/<jump>/c;2",
    ]
    (root / "list.csv").write_text("\r\n".join(lines), encoding="cp1252")
    return root / "list.csv"
