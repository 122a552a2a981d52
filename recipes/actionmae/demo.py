"""Generated clips of a stick figure in NTU RGB+D's file formats, with a table of their classes.

Only motion tells the classes apart. They come in pairs, of a motion and its reverse.
"""

from __future__ import annotations

import csv
import json
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("raise arms", "lower arms", "sit down", "stand up", "lift a leg", "put a leg down")
_SIDE = 48

# Chains of Kinect's 25 joints
_SPINE = (0, 1, 20, 2, 3)
_ARMS = (4, 5, 6, 7, 21, 22), (8, 9, 10, 11, 23, 24)
_LEGS = (12, 13, 14, 15), (16, 17, 18, 19)


def generate(folder: Path, train: int, held_out: int) -> None:
    _write_all(folder, train, held_out, _write_clip)


def generate_sensors(folder: Path, train: int, held_out: int) -> None:
    """The same motions, for a camera, a pose estimator and two wearables. Each sometimes fails."""
    _write_all(folder, train, held_out, _write_wearer)


def _write_all(
    folder: Path, train: int, held_out: int, write: Callable[..., dict[str, str]]
) -> None:
    rows = []
    sizes = {"train": train, "val": held_out, "test": held_out}
    for setup, (split, count) in enumerate(sizes.items(), 1):
        for index in range(count):
            performer, action = divmod(index, len(CLASSES))
            name = f"S{setup:03d}C001P{performer + 1:03d}R001A{action + 1:03d}"
            paths = write(folder, name, action, np.random.default_rng([setup, index]))
            rows.append({"id": name, "label": CLASSES[action], "split": split, **paths})
    with (folder / "clips.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _write_clip(folder: Path, name: str, action: int, rng: np.random.Generator) -> dict[str, str]:
    paths = {
        "rgb": f"nturgb+d_rgb/{name}_rgb.avi",
        "depth": f"nturgb+d_depth_masked/{name}",
        "ir": f"nturgb+d_ir/{name}_ir.avi",
        "skeleton": f"nturgb+d_skeletons/{name}.skeleton",
    }
    for path in paths.values():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)

    joints, place = _motion(action, rng)
    bodies = np.array([_silhouette(pose) for pose in joints])[..., None]

    # What each sensor makes of it
    patches = Image.fromarray(rng.integers(0, 110, (3, 3, 3), np.uint8))
    wall = np.asarray(patches.resize((_SIDE, _SIDE)))
    write_video(folder / paths["rgb"], np.where(bodies, rng.integers(130, 256, 3, np.uint8), wall))

    heat = np.where(bodies, rng.uniform(140, 230), wall[..., :1] / 2)
    heat = heat + rng.normal(0, 5, bodies.shape)
    write_video(folder / paths["ir"], heat.clip(0, 255).astype(np.uint8).repeat(3, 3))

    (folder / paths["depth"]).mkdir()
    for number, body in enumerate(bodies[..., 0], 1):
        millimetres = body * (1000 * place[2] + rng.normal(0, 15, body.shape))
        image = Image.fromarray(millimetres.astype(np.uint16))
        image.save(folder / paths["depth"] / f"MDepth-{number:08d}.png")

    write_skeleton(folder / paths["skeleton"], joints[:, None])
    return paths


def _write_wearer(folder: Path, name: str, action: int, rng: np.random.Generator) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    joints, _ = _motion(action, rng)
    endings = {"rgb": "rgb.npy", "pose": "pose.json", "thigh": "thigh.npy", "wrist": "wrist.csv"}
    paths = {sensor: f"{name}_{ending}" for sensor, ending in endings.items()}

    bodies = np.array([_silhouette(pose) for pose in joints])
    np.save(folder / paths["rgb"], (200 * bodies).astype(np.uint8))

    pixels = joints[..., :2] * (200, -200) + (320, 240)
    keypoints = np.insert(pixels, 2, 0.9, axis=2).round(2).reshape(len(joints), -1).tolist()
    people = [{"image_id": frame, "keypoints": points} for frame, points in enumerate(keypoints)]
    (folder / paths["pose"]).write_text(json.dumps(people), encoding="utf-8")

    # Each wearable feels which way its limb points.
    thighs = joints[:, [13, 17]] - joints[:, [12, 16]]
    np.save(folder / paths["thigh"], thighs.reshape(len(joints), 6))
    readings = np.insert(joints[:, 6] - joints[:, 5], 0, np.arange(len(joints)) / 30, axis=1)
    np.savetxt(folder / paths["wrist"], readings, "%.4f", ",", header="time,x,y,z", comments="")

    for sensor in rng.permutation(list(paths))[: rng.integers(3)]:
        (folder / paths[sensor]).unlink()
        paths[sensor] = ""
    return paths


def _motion(action: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return joints [T, 25, 3], and where the figure stands."""
    progress = np.linspace(0, 1, rng.integers(8, 13)) ** rng.uniform(0.8, 1.25)
    progress = progress * rng.uniform(0.85, 1)
    if action % 2:
        progress = progress[::-1]
    side = int(rng.integers(2))
    size = rng.uniform(0.85, 1.05)
    place = rng.uniform((-0.2, -1, 2.5), (0.2, -0.9, 3.5))
    poses = [_pose(action // 2, amount, side) for amount in progress]
    return np.array(poses) * size + place + rng.normal(0, 0.008, (len(poses), 25, 3)), place


def _pose(motion: int, amount: float, kicking_side: int) -> np.ndarray:
    """Return joints [25, 3] in metres above the floor. `amount` runs from 0, standing, to 1."""
    joints = np.zeros((25, 3))
    bend = 1.2 * amount * (motion == 1)
    joints[list(_SPINE), 1] = 0.85 * np.cos(bend) + np.array([0, 0.27, 0.52, 0.6, 0.72])

    for side, sign in enumerate((-1, 1)):
        arm = 0.25 + 2.2 * amount * (motion == 0)
        shoulder = joints[20] + (0.17 * sign, 0, 0)
        reach = np.array([0, 0.27, 0.52, 0.58, 0.64, 0.61])[:, None]
        joints[list(_ARMS[side])] = shoulder + reach * (sign * np.sin(arm), -np.cos(arm), 0)

        kick = 1.4 * amount * (motion == 2 and side == kicking_side)
        thigh, shin = (
            np.array([sign * np.sin(angle), -np.cos(angle), 0])
            for angle in (kick + bend, kick - bend)
        )
        hip = joints[0] + (0.1 * sign, 0, 0)
        bones = [0 * shin, 0.42 * thigh, 0.38 * shin, 0.05 * shin]
        joints[list(_LEGS[side])] = hip + np.cumsum(bones, 0)
    return joints


def _silhouette(joints: np.ndarray) -> np.ndarray:
    points = ((joints[:, :2] * (1, -1) / 2.4 + 0.5) * _SIDE).tolist()
    image = Image.new("1", (_SIDE, _SIDE))
    draw = ImageDraw.Draw(image)
    for chain in (_SPINE, *((20, *arm) for arm in _ARMS), *((0, *leg) for leg in _LEGS)):
        for start, end in pairwise(chain):
            draw.line([*points[start], *points[end]], 1, 5 if chain is _SPINE else 3)
    draw.circle(points[3], 3, 1)
    return np.asarray(image)


def write_video(path: Path, frames: np.ndarray) -> None:
    """Write uint8 [T, H, W, 3] as MPEG-4."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 30)
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_skeleton(path: Path, frames: np.ndarray | list[np.ndarray]) -> None:
    """Write the bodies [B, J, 3] of each frame as `.skeleton` text."""
    lines = [str(len(frames))]
    for bodies in frames:
        lines.append(str(len(bodies)))
        for number, joints in enumerate(bodies):
            lines += [f"{72057594037931101 + number} 0 1 1 1 1 0 0.0 0.0 2", str(len(joints))]
            lines += [f"{x:.6f} {y:.6f} {z:.6f} 0 0 0 0 1 0 0 0 2" for x, y, z in joints.tolist()]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
