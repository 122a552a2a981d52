"""Frames as the model sees them: checked, resized, augmented and batched."""

from __future__ import annotations

import functools
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import default_collate

from common.cache import ArrayCache, stamp
from common.errors import UserError
from common.inspecting import content_digests
from common.samples import check_all, digest

from . import transforms
from .camera import Camera, rig_ratio
from .frame import Frame, check, inspect_pictures
from .model import DepthConfig, Needs
from .splits import FrameSplitter
from .transforms import Augmentation, to_bytes


def usual_camera(frames: Sequence[Frame]) -> Camera:
    """Return the camera of most frames of the first dataset, which the model's metres then refer to."""
    cameras = Counter(frame.camera for frame in frames if frame.protocol == frames[0].protocol)
    camera = cameras.most_common(1)[0][0]
    if camera is None:
        raise _no_camera(next(frame for frame in frames if frame.camera is None))
    return camera


def usual_size(frames: Sequence[Frame], camera: Camera) -> str:
    """Return WIDTHxHEIGHT of most of the checked frames from a camera, or "" if there are none."""
    sizes = Counter(
        f"{frame.size[0]}x{frame.size[1]}" for frame in frames if frame.camera == camera
    )
    return sizes.most_common(1)[0][0] if sizes else ""


def checked(frames: Sequence[Frame], sources: Sequence[str], skip_bad: bool) -> list[Frame]:
    """Return the frames that can be warped from `sources`. The ends of a sequence serve only as neighbours."""
    inner = [
        frame
        for frame in frames
        if all(getattr(frame, name) for name in sources if name != "other")
    ]
    if not inner:
        raise UserError(
            f"{frames[0].where}: learning from video needs sequences of over twice --frame_stride frames"
        )
    inspected = inspect_pictures(inner, sources)

    def check_warpable(frame: Frame) -> Frame:
        frame = check(frame, sources, inspected)
        if frame.camera is None:
            raise _no_camera(frame)
        if "other" in sources and frame.camera.baseline is None:
            raise UserError(
                f"{frame.where}: its camera file needs `baseline`, the metres between the two cameras"
            )
        return frame

    return check_all(inner, check_warpable, skip_bad)


def _no_camera(frame: Frame) -> UserError:
    return UserError(
        f"{frame.where}: no camera.yaml beside or above it, and no --camera. It needs `fx`, in pixels"
    )


@dataclass
class TrainingSet:
    """A sample holds `image` and each source, plain and as `_aug`, with `intrinsics` and the signed `baseline`.

    With `on_device` it holds a `recolouring` instead, from which `to_floats` makes the `_aug` views of a whole batch.
    """

    frames: list[Frame]
    config: DepthConfig
    needs: Needs
    augmentation: Augmentation
    cache: Path | None = None
    on_device: bool = False
    validation: Sequence[Frame] = ()

    def __post_init__(self) -> None:
        self.names = [frame.name for frame in self.frames]
        self.fingerprint = digest(frame.checksum for frame in self.frames)
        asked, needs, (height, width) = (
            self.augmentation,
            self.needs,
            (self.config.height, self.config.width),
        )
        self.cropped = bool(asked.crop_height or asked.crop_width)
        self.crop = asked.crop_height or height, asked.crop_width or width
        fits = self.crop[0] <= int(height * asked.min_zoom) and self.crop[1] <= int(
            width * asked.min_zoom
        )
        rules = {
            "--min_zoom must not exceed --max_zoom": asked.min_zoom <= asked.max_zoom,
            f"the crop does not fit into {height}x{width} pixels at --min_zoom {asked.min_zoom}": (
                fits or not self.cropped
            ),
            f"this method trains on sides that are multiples of {needs.crop_multiple} and at least "
            f"{needs.smallest_side}, not on {self.crop[0]}x{self.crop[1]}": all(
                side % needs.crop_multiple == 0 and side >= needs.smallest_side
                for side in self.crop
            ),
            "--mirror swap goes only with training on stereo pairs alone": (
                asked.mirror != "swap" or needs.sources == ("other",)
            ),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise UserError(broken[0])

    @functools.cached_property
    def contents(self) -> list[str]:
        """The digests of what an export counts as trained on."""

        def digests(*roles: str) -> set[str]:
            used = [role for role in roles if role in ("image", *self.needs.sources)]
            paths = dict.fromkeys(getattr(frame, role) for frame in self.frames for role in used)
            return set(filter(None, content_digests(list(paths))))

        # A validation frame next to a training frame is warped, but its own depth is never learned.
        neighbours = digests("previous", "next") - set(
            FrameSplitter().all_contents(self.validation)
        )
        in_order = digest(
            frame.content for frame in self.frames
        )  # so that a resume notices any change
        return [*sorted(digests("image", "other") | neighbours), in_order]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> dict[str, Any]:
        frame, asked, config = self.frames[index], self.augmentation, self.config
        assert frame.camera is not None
        paths = {name: getattr(frame, name) for name in ("image", *self.needs.sources)}
        mirrored = asked.mirror != "none" and random.random() < 0.5
        is_left = frame.is_left != mirrored
        if not is_left if self.needs.left_first else mirrored and asked.mirror == "swap":
            paths, is_left = {"image": paths["other"], "other": paths["image"]}, not is_left

        height, width, top, left = config.height, config.width, 0, 0
        if self.cropped:
            height, width, top, left = transforms.draw_crop(
                height, width, self.crop, (asked.min_zoom, asked.max_zoom)
            )
        intrinsics = frame.camera.matrix(height, width)
        intrinsics[0, 2] -= left
        intrinsics[1, 2] -= top
        views = {
            name: self._load(frame, path, height, width, top, left) for name, path in paths.items()
        }
        if mirrored:
            views = {
                name: view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
                for name, view in views.items()
            }
            intrinsics[0, 2] = self.crop[1] - 1 - intrinsics[0, 2]

        recolour = transforms.draw_colour(
            "jitter" if frame.always_jitter and asked.colour != "none" else asked.colour
        )
        if not self.on_device:
            views |= {f"{name}_aug": recolour(view) for name, view in views.items()}
        level = views["image"]
        for scale in range(1, self.needs.pyramid + 1):
            size = -(-level.width // 2), -(-level.height // 2)
            level = (level if self.needs.chained_pyramid else views["image"]).resize(
                size, Image.Resampling.LANCZOS
            )
            views[f"image_{scale}"] = level

        # A longer lens shows what the model's camera would see from nearer, so the model is taught that nearer depth.
        baseline = (frame.camera.baseline or 0.0) / rig_ratio(frame.camera.fx, config.camera.fx)
        numbers = {
            "baseline": (-baseline if is_left else baseline)
            * config.width
            / width,  # and likewise for a zoom
            "focal_baseline": frame.camera.fx
            * config.width
            * baseline,  # as in the original, this ignores the zoom
            "baseline_ratio": rig_ratio(frame.camera.baseline, config.camera.baseline),
        }
        sample = {name: to_bytes(view) for name, view in views.items()} | {"intrinsics": intrinsics}
        sample |= {name: torch.tensor(value) for name, value in numbers.items()}
        return sample | ({"recolouring": recolour} if self.on_device else {})

    def _load(
        self, frame: Frame, path: Path, height: int, width: int, top: int, left: int
    ) -> Image.Image:
        if self.cropped:  # resample only the part that is kept
            image = self._cached(path, "whole", lambda: frame.open(path))
            x, y, (rows, columns) = image.width / width, image.height / height, self.crop
            box = (
                left * x,
                top * y,
                min((left + columns) * x, image.width),
                min((top + rows) * y, image.height),
            )
            return image.resize((columns, rows), frame.resample, box)
        return self._cached(
            path,
            f"{height}x{width}",
            lambda: frame.open(path).resize((width, height), frame.resample),
        )

    def _cached(self, path: Path, form: str, make: Callable[[], Image.Image]) -> Image.Image:
        if self.cache is None:
            return make()
        key = f"{path.resolve()} {form}"
        return Image.fromarray(
            ArrayCache(self.cache).get(key, stamp([path]), lambda: np.asarray(make()))
        )


@dataclass
class EvaluationSet:
    """A sample holds `image` and each source at the model's size, and `truth` [H, W] at its own."""

    frames: list[Frame]
    size: tuple[int, int]  # height, width
    sources: Sequence[str] = ()
    labelled: bool = False

    def __post_init__(self) -> None:
        self.names = [frame.name for frame in self.frames]
        self.fingerprint = digest(frame.checksum for frame in self.frames)
        self.contents = [frame.content for frame in self.frames]

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> dict[str, Any]:
        frame, (height, width) = self.frames[index], self.size
        sample: dict[str, Any] = {"index": index}
        for name in ("image", *self.sources):
            image = frame.open(getattr(frame, name))
            if (
                frame.resample == Image.Resampling.NEAREST
            ):  # the benchmarks' kind, without Pillow's half-pixel shift
                sample[name] = F.interpolate(to_bytes(image)[None], self.size)[0]
            else:
                sample[name] = to_bytes(image.resize((width, height), frame.resample))
            del image  # a large one should be gone before the next is decoded
        return sample | {
            "truth": torch.from_numpy(frame.truth.read())
            if self.labelled and frame.truth
            else torch.zeros(0)
        }


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Stack an `EvaluationSet`'s samples. `truth` stays a list, because its size varies."""
    batch: dict[str, Any] = default_collate(
        [{k: v for k, v in s.items() if k != "truth"} for s in samples]
    )
    return batch | {"truth": [sample["truth"] for sample in samples]}
